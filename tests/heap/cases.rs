//! The loads, and both of their ends.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::BytesMut;
use futures_util::{StreamExt, TryStreamExt};
use shardwire::breaker::Breaker;
use shardwire::frame::{Frame, FrameCodec, Kind};
use shardwire::search::{DataNode, Search, Shard};
use shardwire::wire::{self, AppVersion, Encode, Version, Versions};
use shardwire::{Action, Bytes, Client, Code, Config, Failure, Remote, Server, StreamAction};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Barrier;
use tokio::time::{sleep, timeout};
use tokio_util::codec::Encoder;

use crate::HEAP;
use crate::engine::{DOCUMENTS, Everything, Pages};

pub const LIMIT: usize = 32 << 20;
const CHUNK_BYTES: usize = 128 << 10;

/// The send side's bound for one blocked producer: one chunk, and what is queued before it.
pub const PRODUCER_BYTES: usize = CHUNK_BYTES + (32 << 10);

/// How long the measured side holds what it has received, so that the load piles up.
const HOLD: Duration = Duration::from_millis(300);

const KEEP: Action<Bytes, ()> = Action::new("keep");
const KEEP_WORDS: Action<Vec<Vec<String>>, ()> = Action::new("keep-words");
const BYTES: Action<usize, Bytes> = Action::new("bytes");
const WORDS: Action<(), Vec<Vec<String>>> = Action::new("words");
const FAIL: StreamAction<(), ()> = StreamAction::new("fail");
const CHUNKS: StreamAction<(usize, usize), Bytes> = StreamAction::new("chunks");
const FRESH_CHUNKS: StreamAction<(), Bytes> = StreamAction::new("fresh-chunks");

#[derive(PartialEq)]
pub enum Measured {
    Server,
    Client,
    /// The server, against the send side's bound.
    Producers,
}

pub struct Case {
    pub name: &'static str,
    pub measured: Measured,
    /// How many calls, streams or peers there are at once.
    pub load: usize,
}

pub const CASES: [Case; 13] = [
    Case { name: "large requests", measured: Measured::Server, load: 40 },
    Case { name: "large replies", measured: Measured::Client, load: 40 },
    Case { name: "streams", measured: Measured::Client, load: 1000 },
    Case { name: "kept slices", measured: Measured::Client, load: 100 },
    Case { name: "unread failures", measured: Measured::Client, load: 1000 },
    Case { name: "inflating requests", measured: Measured::Server, load: 40 },
    Case { name: "inflating replies", measured: Measured::Client, load: 40 },
    Case { name: "small calls", measured: Measured::Server, load: 3000 },
    Case { name: "stalling peers", measured: Measured::Server, load: 300 },
    Case { name: "trickling peers", measured: Measured::Server, load: 100 },
    Case { name: "unreading peers", measured: Measured::Server, load: 8 },
    Case { name: "blocked producers", measured: Measured::Producers, load: 100 },
    Case { name: "blocked fetches", measured: Measured::Producers, load: 30 },
];

fn bytes(length: usize) -> Bytes {
    static ZEROS: LazyLock<Bytes> = LazyLock::new(|| vec![0; 2 << 20].into());
    ZEROS.slice(..length)
}

/// 40 KB on the wire, and 1 MB in memory.
fn words() -> Vec<Vec<String>> {
    vec![vec![String::new(); 400]; 100]
}

pub async fn play(case: &Case, is_server: bool, load: usize, address: &str) {
    let is_measured = is_server != (case.measured == Measured::Client);
    let wait = if case.name == "kept slices" { HOLD } else { Breaker::DEFAULT_WAIT };
    let budget = Breaker::with_wait(if is_measured { LIMIT } else { 1 << 30 }, wait);
    let config = Config::default().budget(budget.clone());
    bytes(0);
    let before = if is_server {
        serve(config, address).await
    } else {
        make_load(case.name, config, load, address).await
    };
    println!("{} {}", HEAP.peak_usage() - before, budget.peak());
}

fn start_measuring() -> usize {
    HEAP.reset_peak_usage();
    HEAP.current_usage()
}

async fn hold<T>(value: T) -> Result<(), Failure> {
    sleep(HOLD).await;
    drop(value);
    Ok(())
}

/// Serves until standard input closes.
async fn serve(config: Config, address: &str) -> usize {
    let server = Server::builder(config)
        .handle(KEEP, |request, _| hold(request))
        .handle(KEEP_WORDS, |request, _| hold(request))
        .handle(BYTES, |length, _| async move { Ok(bytes(length)) })
        .handle(WORDS, |(), _| async { Ok(words()) })
        .handle_stream(FAIL, |(), _, _| async {
            let long = "x".repeat(1000);
            Err(Failure::permanent(Code::INTERNAL, &long).with_detail("long", &long))
        })
        .handle_stream(CHUNKS, |(count, length), mut chunks, _| async move {
            chunks.send_all(futures_util::stream::repeat(Ok(bytes(length))).take(count)).await
        })
        .handle_stream(FRESH_CHUNKS, |(), mut chunks, _| async move {
            chunks
                .send_all(futures_util::stream::repeat_with(|| Ok(vec![1; CHUNK_BYTES].into())))
                .await
        });
    let address =
        DataNode::new(Pages).register(server).build().unwrap().listen(address).await.unwrap();
    let before = start_measuring();
    println!("{address}");
    std::io::stdin().read_line(&mut String::new()).unwrap();
    before
}

async fn make_load(name: &'static str, config: Config, load: usize, address: &str) -> usize {
    let nodes = [(); 4].map(|()| Client::new(config.clone()).unwrap().remote(address));
    // The tasks are the application's own, so they are made before measuring starts.
    let start = Arc::new(Barrier::new(load + 1));
    let tasks = nodes.iter().cycle().take(load).cloned().map(|node| {
        let (start, work) = (start.clone(), one(name, node));
        tokio::spawn(async move {
            start.wait().await;
            work.await
        })
    });
    let tasks: Vec<_> = tasks.collect();
    let before = start_measuring();
    start.wait().await;
    let mut succeeded = 0;
    for task in tasks {
        succeeded += usize::from(task.await.unwrap());
    }
    assert!(
        succeeded > 0 && (name != "streams" || succeeded == load),
        "{succeeded} of {load} succeeded"
    );
    before
}

/// Returns whether it succeeded. The budget is all that may keep it from that.
async fn one(name: &str, node: Remote) -> bool {
    let outcome = async {
        match name {
            "large requests" => node.call(KEEP, bytes(2 << 20)).await.map(drop),
            "small calls" => node.call(KEEP, bytes(100)).await.map(drop),
            "inflating requests" => node.call(KEEP_WORDS, words()).await.map(drop),
            "large replies" => hold(node.call(BYTES, 2 << 20).await?).await,
            "inflating replies" => hold(node.call(WORDS, ()).await?).await,
            "unread failures" => hold(node.stream(FAIL, ()).await?).await,
            "blocked producers" => hold(node.stream(FRESH_CHUNKS, ()).await?).await,
            "blocked fetches" => {
                let config =
                    Config::default().chunk_bytes(CHUNK_BYTES).window_bytes(2 * CHUNK_BYTES);
                let client = Client::new(config).unwrap();
                let search = Search::new(&client, Everything {}, [Shard::new(0, [node.address()])]);
                let mut fetch = search.size(DOCUMENTS.into()).await.unwrap().fetch(());
                fetch.next().await.unwrap().unwrap();
                sleep(10 * HOLD).await;
                Ok(())
            }
            "streams" => node.stream(CHUNKS, (3, 32 << 10)).await?.reply().await.map(drop),
            "kept slices" => {
                let chunks = node.stream(CHUNKS, (8, 100 << 10)).await?;
                hold(chunks.map_ok(|chunk| chunk.slice(..1)).try_collect::<Vec<_>>().await?).await
            }
            _ => misbehave(name, node.address()).await.or(Ok(())),
        }
    };
    outcome
        .await
        .inspect_err(|failure| assert_eq!(failure.code(), Code::OVER_BUDGET, "{failure}"))
        .is_ok()
}

/// Being closed is what such a peer has coming, so an error is no failure of the case.
async fn misbehave(name: &str, address: &str) -> std::io::Result<()> {
    fn encode(value: &impl Encode) -> Bytes {
        wire::to_bytes(value, Versions::new(Version::CALLS, AppVersion::FIRST)).unwrap()
    }
    let mut codec = FrameCodec::new(1 << 20);
    let mut send = async |socket: &mut TcpStream, frames: Vec<Frame>| {
        let mut wire = BytesMut::new();
        frames.into_iter().for_each(|frame| codec.encode(frame, &mut wire).unwrap());
        socket.write_all(&wire).await
    };
    let request = |call, action: &str| {
        Frame::new(Kind::Request, call, encode(&((action.to_owned(), [0u8; 2]), 200usize)))
    };

    let socket = TcpSocket::new_v4()?;
    socket.set_recv_buffer_size(4096)?;
    let socket = &mut socket.connect(address.parse().unwrap()).await?;
    let hello =
        (([1u8; 4], ("shardwire".to_owned(), String::new())), (4096u32, (1u32 << 30, 4u32)));
    send(socket, vec![Frame::new(Kind::Hello, 0, encode(&hello))]).await?;
    socket.read_u8().await?;
    if name == "unreading peers" {
        let flood = async {
            for batch in 0..40 {
                let calls = (batch * 1000 + 1..=batch * 1000 + 1000)
                    .map(|call| request(call, ["bytes", "unknown"][call as usize % 2]));
                send(socket, calls.collect()).await?;
            }
            Ok(())
        };
        return timeout(10 * HOLD, flood).await.unwrap_or(Ok(()));
    }
    send(socket, (1..=4).map(|call| request(call, "keep").with_remaining(100_000)).collect())
        .await?;
    for sent in 1..=30 {
        sleep(HOLD / 10).await;
        if name == "trickling peers" {
            send(socket, vec![Frame::new(Kind::More, 1, bytes(1)).with_remaining(100_000 - sent)])
                .await?;
        }
    }
    Ok(())
}
