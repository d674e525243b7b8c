//! A real server against a caller that keeps the protocol, but does not do its part.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use shardwire::frame::{Flags, Frame, FrameCodec, Kind};
use shardwire::{Action, Client, Config, HEALTH, Priority, Server, UploadAction};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::{advance, sleep, timeout};
use tokio_util::codec::{Decoder, Encoder};

use crate::support::script::{Head, encode, hello_offering};
use crate::support::*;

const VOTE: Action<(), ()> = Action::new("vote").priority(Priority::Urgent);
const DECLINE: UploadAction<(), Bytes, ()> = UploadAction::new("test");

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn named(action: &str, call: u64, credit: Option<u64>, body: &[u8]) -> Frame {
    Head { credit, ..Head::default() }.request_for(action, call, body)
}

fn serve(config: Config) -> Server {
    let server = service(config).handle(VOTE, async |(), _| Ok(()));
    let server = server.handle_upload(DECLINE, async |(), chunks, _| {
        drop(chunks);
        sleep(ms(1000)).await;
        Ok(())
    });
    server.build().unwrap()
}

/// A caller that the test drives frame by frame, over an in-memory pipe.
struct RawCaller {
    io: DuplexStream,
    codec: FrameCodec,
    input: BytesMut,
}

impl RawCaller {
    async fn connect(server: &Server, pipe_bytes: usize) -> Self {
        let (io, far) = tokio::io::duplex(pipe_bytes);
        server.accept(far, "raw").await;
        let mut raw = Self { io, codec: FrameCodec::new(usize::MAX), input: BytesMut::new() };
        raw.send([hello_offering(0)]).await;
        assert_eq!(raw.frames().await[0].kind(), Kind::Hello);
        raw
    }

    async fn send(&mut self, frames: impl IntoIterator<Item = Frame>) {
        let mut wire = BytesMut::new();
        frames.into_iter().for_each(|frame| self.codec.encode(frame, &mut wire).unwrap());
        self.io.write_all(&wire).await.unwrap();
    }

    /// All that comes until the server is quiet.
    async fn frames(&mut self) -> Vec<Frame> {
        while let Ok(Ok(1..)) = timeout(ms(2), self.io.read_buf(&mut self.input)).await {}
        std::iter::from_fn(|| self.codec.decode(&mut self.input).unwrap()).collect()
    }
}

/// CALL-9
#[tokio::test(start_paused = true)]
async fn one_peers_essential_calls_without_credit_leave_room_for_others() {
    let server = serve(with_budget(MIB).max_calls(100));
    let mut raw = RawCaller::connect(&server, 256 * KIB).await;
    let mut waiting = 0;
    for call in 1..=1200 {
        let health = named("shardwire/health", call, Some(0), &[]);
        raw.send([health.with_flags(Flags::ESSENTIAL)]).await;
        waiting += raw.frames().await.iter().filter(|it| it.kind() == Kind::Need).count();
    }
    assert_eq!(waiting, 100);
    let client = Client::builder(Config::default()).dialer(move |_| server.pipe());
    let other = client.build().unwrap().remote("server");
    other.call(HEALTH, ()).await.unwrap();
    other.call(VOTE, ()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_listener_stops_reading_when_end_frames_pile_up_behind_a_blocked_write() {
    let server = serve(with_budget(MIB));
    let mut raw = RawCaller::connect(&server, 4 * KIB).await;
    for round in 0..20 {
        let calls = round * 50 + 1..=round * 50 + 50;
        let requests = calls.clone().map(|id| Head::UPLOAD.request(id, &[]));
        let cancels = calls.map(|id| Frame::new(Kind::Cancel, id, Bytes::new()));
        let sending = async {
            raw.send(requests).await;
            sleep(ms(1)).await;
            raw.send(cancels).await;
        };
        if timeout(ms(100), sending).await.is_err() {
            assert!(raw.frames().await.iter().any(|it| it.kind() == Kind::End));
            return;
        }
        sleep(ms(1)).await;
    }
    panic!("the listener has queued a thousand END frames, and reads on");
}

#[tokio::test(start_paused = true)]
async fn a_node_that_stood_still_does_not_blame_a_peer_whose_bytes_are_all_there() {
    let server = serve(Config::default());
    let mut raw = RawCaller::connect(&server, MIB).await;
    let mut long = named("echo", 1, None, &encode(&bytes(200 * KIB))).body().clone();
    let first = Frame::new(Kind::Request, 1, long.split_to(70 * KIB));
    raw.send([first.with_remaining(long.len() as u32)]).await;
    sleep(ms(1)).await;
    // More small calls than one turn reads come before the rest of the long one.
    let small = (2..22).map(|call| named("echo", call, None, &encode(&bytes(10))));
    raw.send(small.chain([Frame::new(Kind::More, 1, long)])).await;
    advance(ms(11_000)).await;
    let frames = raw.frames().await;
    assert!(frames.iter().any(|it| (it.kind(), it.call()) == (Kind::Reply, 1)));
}
