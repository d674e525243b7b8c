//! The loads, and both of their ends.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use shardwire::breaker::Breaker;
use shardwire::search::{DataNode, Search, Shard};
use shardwire::{
    Action, Bytes, Client, Code, Compression, Config, Failure, Remote, Server, StreamAction,
    UploadAction,
};
use tokio::sync::Barrier;
use tokio::time::{sleep, timeout};

use crate::engine::{DOCUMENTS, Everything, Pages};
use crate::peers::misbehave;
use crate::{HEAP, tls};

pub const LIMIT: usize = 32 << 20;
pub const DEFAULT_LIMIT: usize = 256 << 20;
const CHUNK_BYTES: usize = 128 << 10;
pub const REPLY_BYTES: usize = 1 << 20;

/// The send side's bound for one blocked producer: one chunk, and what is queued before it.
pub const PRODUCER_BYTES: usize = CHUNK_BYTES + (32 << 10);

/// How long the measured side holds what it has received, so that the load piles up.
pub const HOLD: Duration = Duration::from_millis(300);

const KEEP: Action<Bytes, ()> = Action::new("keep");
const KEEP_WORDS: Action<Vec<Vec<String>>, ()> = Action::new("keep-words");
const BYTES: Action<usize, Bytes> = Action::new("bytes");
const WORDS: Action<(), Vec<Vec<String>>> = Action::new("words");
/// Replies after 50 ms with that many bytes, newly allocated.
pub const LATE: Action<usize, Bytes> = Action::new("late");
const WORD: Action<(), Bytes> = Action::new("word");
const FORGET_PEAK: Action<(), ()> = Action::new("forget-peak");
const FAIL: StreamAction<(), ()> = StreamAction::new("fail");
const CHUNKS: StreamAction<(usize, usize), Bytes> = StreamAction::new("chunks");
const FRESH_CHUNKS: StreamAction<(), Bytes> = StreamAction::new("fresh-chunks");
/// Keeps each chunk for a while.
const PUT: UploadAction<(), Bytes> = UploadAction::new("put");

#[derive(Clone, Copy, PartialEq)]
pub enum Measured {
    Server,
    Client,
    /// A server with a soft send budget, whose streams are never read.
    Producers,
    /// A server whose one budget covers both directions, and the length of its answers.
    BothWays(usize),
    /// A server with default settings, against its soft send budget.
    DefaultServer,
}

pub struct Case {
    pub name: &'static str,
    pub measured: Measured,
    /// How many calls, streams or peers there are at once.
    pub load: usize,
}

pub const CASES: [Case; 26] = [
    Case { name: "large requests", measured: Measured::Server, load: 40 },
    Case { name: "large replies", measured: Measured::Client, load: 40 },
    Case { name: "streams", measured: Measured::Client, load: 1000 },
    Case { name: "kept slices", measured: Measured::Client, load: 100 },
    Case { name: "unread failures", measured: Measured::Client, load: 1000 },
    Case { name: "inflating requests", measured: Measured::Server, load: 40 },
    Case { name: "inflating replies", measured: Measured::Client, load: 40 },
    Case { name: "small calls", measured: Measured::Server, load: 3000 },
    Case { name: "intercepted calls", measured: Measured::Server, load: 3000 },
    Case { name: "stalling peers", measured: Measured::Server, load: 300 },
    Case { name: "trickling peers", measured: Measured::Server, load: 100 },
    Case { name: "unreading peers", measured: Measured::Server, load: 8 },
    Case { name: "waiting requests", measured: Measured::Server, load: 30 },
    Case { name: "received uploads", measured: Measured::Server, load: 300 },
    Case { name: "sent uploads", measured: Measured::Client, load: 200 },
    Case { name: "zstd requests", measured: Measured::Server, load: 40 },
    Case { name: "zstd replies", measured: Measured::Client, load: 40 },
    Case { name: "blocked producers", measured: Measured::Producers, load: 100 },
    Case { name: "blocked fetches", measured: Measured::Producers, load: 30 },
    Case { name: "late replies", measured: Measured::BothWays(REPLY_BYTES), load: 2000 },
    Case { name: "unread streams", measured: Measured::BothWays(CHUNK_BYTES), load: 4000 },
    Case { name: "unread replies", measured: Measured::BothWays(REPLY_BYTES), load: 16 },
    Case { name: "unread fetches", measured: Measured::BothWays(CHUNK_BYTES), load: 100 },
    Case { name: "TLS calls", measured: Measured::BothWays(CHUNK_BYTES), load: 80 },
    Case { name: "TLS unread replies", measured: Measured::BothWays(REPLY_BYTES), load: 16 },
    Case { name: "lasting replies", measured: Measured::DefaultServer, load: 300 },
];

impl Case {
    pub fn has_tls(&self) -> bool {
        self.name.starts_with("TLS")
    }

    fn dial(&self, config: Config, address: &str) -> Remote {
        let client = Client::builder(config);
        let client = if self.has_tls() { client.tls(tls::client(), None) } else { client };
        client.build().unwrap().remote(address)
    }
}

pub fn bytes(length: usize) -> Bytes {
    static ZEROS: LazyLock<Bytes> = LazyLock::new(|| vec![0; 2 << 20].into());
    ZEROS.slice(..length)
}

/// 40 KB on the wire, and 1 MB in memory.
fn words() -> Vec<Vec<String>> {
    vec![vec![String::new(); 400]; 100]
}

pub async fn play(case: &'static Case, is_server: bool, load: usize, address: &str) {
    let is_measured = is_server != (case.measured == Measured::Client);
    let wait = if case.name == "kept slices" { HOLD } else { Breaker::DEFAULT_WAIT };
    let limit = match case.measured {
        _ if !is_measured => 4 << 30,
        Measured::DefaultServer => DEFAULT_LIMIT,
        _ => LIMIT,
    };
    let budget = Breaker::with_wait(limit, wait);
    let mut config = Config::default().budget(budget.clone());
    if case.name.starts_with("zstd") {
        config = config.compression(Compression::Zstd);
    }
    if matches!(case.measured, Measured::BothWays(_)) || case.name == "sent uploads" {
        config = config.send_budget(budget.clone());
    }
    bytes(0);
    let before = if is_server {
        serve(case, config, address).await
    } else {
        make_load(case, config, load, address).await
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
async fn serve(case: &Case, config: Config, address: &str) -> usize {
    let server = Server::builder(config)
        .handle(KEEP, |request, _| hold(request))
        .handle(KEEP_WORDS, |request, _| hold(request))
        .handle(BYTES, |length, _| async move { Ok(bytes(length)) })
        .handle(LATE, |length, _| async move {
            sleep(Duration::from_millis(50)).await;
            Ok(vec![0; length].into())
        })
        .handle(WORD, |(), _| async { Ok(bytes(2000)) })
        .handle(FORGET_PEAK, |(), _| async {
            HEAP.reset_peak_usage();
            Ok(())
        })
        .handle(WORDS, |(), _| async { Ok(words()) })
        .handle_upload(PUT, |(), chunks, _| {
            chunks.try_for_each(|chunk| async {
                sleep(HOLD / 10).await;
                drop(chunk);
                Ok(())
            })
        })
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
    let server = match case.name {
        "intercepted calls" => server.observe(|_| {}).intercept(|call| {
            call.insert_extension(0_u64);
            call.instrument(tracing::info_span!("call"));
            Ok(())
        }),
        _ => server,
    };
    let server = if case.has_tls() { server.tls(tls::server()) } else { server };
    let address =
        DataNode::new(Pages).register(server).build().unwrap().listen(address).await.unwrap();
    let before = start_measuring();
    println!("{address}");
    std::io::stdin().read_line(&mut String::new()).unwrap();
    before
}

async fn make_load(case: &'static Case, config: Config, load: usize, address: &str) -> usize {
    let (name, nodes) = (case.name, [(); 4].map(|()| case.dial(config.clone(), address)));
    if case.measured == Measured::DefaultServer {
        // The first wave is not foreseen. It is the load that goes on that must settle.
        try_join_all((0..300).map(|_| nodes[0].call(LATE, REPLY_BYTES).into_future()))
            .await
            .unwrap();
        nodes[0].call(FORGET_PEAK, ()).await.unwrap();
    }
    // The tasks are the application's own, so they are made before measuring starts.
    let start = Arc::new(Barrier::new(load + 1));
    let all_have_begun = Arc::new(Barrier::new(load));
    let tasks = nodes.iter().cycle().take(load).cloned().map(|node| {
        let (start, work) = (start.clone(), one(case, node, all_have_begun.clone()));
        tokio::spawn(async move {
            start.wait().await;
            work.await
        })
    });
    let tasks: Vec<_> = tasks.collect();
    let before = start_measuring();
    start.wait().await;
    if let Measured::BothWays(_) = case.measured {
        // While the burst arrives, each of its many connections is a new peer too, and their first
        // calls may take the last of the budget.
        sleep(2 * HOLD).await;
        for _ in 0..5 {
            sleep(HOLD).await;
            let newcomer = case.dial(Config::default(), address);
            let call = newcomer.call(WORD, ()).timeout(Duration::from_secs(10));
            call.await.expect("a new peer's small call is answered");
        }
    }
    let mut succeeded = 0;
    for task in tasks {
        succeeded += usize::from(task.await.unwrap());
    }
    assert!(succeeded > 0, "{succeeded} of {load} succeeded");
    assert!(
        !["streams", "waiting requests"].contains(&name) || succeeded == load,
        "{succeeded} of {load} succeeded"
    );
    before
}

/// Returns whether it succeeded. The budget is all that may keep it from that.
async fn one(case: &Case, node: Remote, all_have_begun: Arc<Barrier>) -> bool {
    let name = case.name;
    let outcome = async {
        match name {
            "large requests" | "zstd requests" => node.call(KEEP, bytes(2 << 20)).await.map(drop),
            "waiting requests" => node.call(KEEP, bytes(1 << 20)).queue_request().await.map(drop),
            "received uploads" | "sent uploads" => {
                let mut upload = node.upload(PUT, ()).await?;
                upload.send_reader(&bytes(500_000)[..]).await?;
                upload.finish().await.map(drop)
            }
            "small calls" | "intercepted calls" => node.call(KEEP, bytes(100)).await.map(drop),
            "inflating requests" => node.call(KEEP_WORDS, words()).await.map(drop),
            "large replies" | "zstd replies" => hold(node.call(BYTES, 2 << 20).await?).await,
            "inflating replies" => hold(node.call(WORDS, ()).await?).await,
            "unread failures" => hold(node.stream(FAIL, ()).await?).await,
            "blocked producers" => hold(node.stream(FRESH_CHUNKS, ()).await?).await,
            "late replies" => node.call(LATE, REPLY_BYTES).await.map(drop),
            "lasting replies" => {
                let calls = async {
                    loop {
                        node.call(LATE, REPLY_BYTES).await?;
                    }
                };
                timeout(10 * HOLD, calls).await.unwrap_or(Ok(()))
            }
            "unread streams" => {
                let _unread = node.stream(FRESH_CHUNKS, ()).await?;
                sleep(10 * HOLD).await;
                Ok(())
            }
            "TLS calls" => {
                // Those beyond the connections' quarter are turned away, or make way.
                let own = case.dial(Config::default(), node.address());
                let reply = own.call(LATE, CHUNK_BYTES).header("padding", bytes(40_000)).await;
                sleep(5 * HOLD).await;
                reply
                    .map(drop)
                    .or_else(|failure| if failure.never_ran() { Ok(()) } else { Err(failure) })
            }
            "blocked fetches" | "unread fetches" => {
                let config =
                    Config::default().chunk_bytes(CHUNK_BYTES).window_bytes(2 * CHUNK_BYTES);
                let client = Client::new(config).unwrap();
                let search = Search::new(&client, Everything {}, [Shard::new(0, [node.address()])]);
                let first_hit = async {
                    let mut fetch = search.size(DOCUMENTS.into()).await?.fetch(());
                    fetch.try_next().await.map(|_| fetch)
                };
                let _unread =
                    first_hit.await.map_err(|error| Failure::temporary(error.code(), error))?;
                sleep(10 * HOLD).await;
                Ok(())
            }
            "streams" => {
                // Only a stream that has begun is never refused. Beside busy ones, the budget has
                // room for the state of no more than half of these calls.
                let stream = node.stream(CHUNKS, (3, 32 << 10)).await;
                all_have_begun.wait().await;
                stream?.reply().await.map(drop)
            }
            "kept slices" => {
                let chunks = node.stream(CHUNKS, (8, 100 << 10)).await?;
                hold(chunks.map_ok(|chunk| chunk.slice(..1)).try_collect::<Vec<_>>().await?).await
            }
            _ => misbehave(case, node.address()).await.or(Ok(())),
        }
    };
    outcome
        .await
        .inspect_err(|failure| assert_eq!(failure.code(), Code::OVER_BUDGET, "{failure}"))
        .is_ok()
}
