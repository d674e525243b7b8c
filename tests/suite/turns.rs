//! Every call gets its share of a link, however long the load beside it lasts.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::StreamExt;
use shardwire::testing::Shape;
use shardwire::{Action, Bytes, Config, StreamAction};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::support::*;

const NOTHING: Action<(), ()> = Action::new("nothing");
const UPLOAD: Action<Bytes, ()> = Action::new("upload");
/// Sends this many short chunks, and then nothing for ever.
const TAIL: StreamAction<usize, Bytes> = StreamAction::new("tail");

fn link(shape: Shape) -> Link {
    let server = service(Config::default())
        .handle(NOTHING, |(), _| async { Ok(()) })
        .handle(UPLOAD, |_, _| async { Ok(()) })
        .handle_stream(TAIL, |count, mut chunks, _| async move {
            for _ in 0..count {
                chunks.send(bytes(10)).await?;
            }
            std::future::pending().await
        });
    Link::shaped(server, Config::default(), shape)
}

fn rate(bytes_per_second: u64) -> Shape {
    Shape::default().rate(bytes_per_second).buffer_bytes(64 * KIB)
}

async fn time<T>(work: impl IntoFuture<Output = Result<T, shardwire::Failure>>) -> Duration {
    let started = Instant::now();
    work.await.unwrap();
    started.elapsed()
}

/// FRM-10
#[tokio::test(start_paused = true)]
async fn newer_calls_do_not_overtake_a_stream_for_ever() {
    for reply_bytes in [3 * KIB, 100 * KIB, 300 * KIB] {
        let link = link(rate(100_000_000));
        let mut stream = link.node.stream(CHUNKS, vec![64 * KIB; 1000]).await.unwrap();
        let (answered, mut callers) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
        for _ in 0..200 {
            let (node, answered) = (link.node.clone(), answered.clone());
            callers.spawn(async move {
                loop {
                    answered.fetch_add(node.call(BYTES, reply_bytes).await.unwrap().len(), SeqCst);
                }
            });
        }
        for _ in 0..8 {
            let before = answered.load(SeqCst);
            stream.next().await.unwrap().unwrap();
            // An equal share is a chunk for each 200 × 64 KiB.
            let overtaken = answered.load(SeqCst) - before;
            assert!(overtaken < 2 * 200 * 64 * KIB, "{overtaken} in replies of {reply_bytes}");
        }
        callers.shutdown().await;
        drop(stream);
        link.finish().await;
    }
}

/// FRM-10
#[tokio::test(start_paused = true)]
async fn a_message_of_two_frames_has_a_place_beside_far_longer_ones() {
    const LONG: Action<(), Bytes> = Action::new("long");
    let server = service(Config::default())
        .handle(UPLOAD, |_, _| async { Ok(()) })
        .handle(LONG, |(), _| async { Ok(bytes(20 * MIB)) });
    let link = Link::shaped(server, Config::default(), rate(125_000_000));
    let mut long = JoinSet::new();
    for _ in 0..6 {
        long.spawn(time(link.node.call(LONG, ())));
        long.spawn(time(link.node.call(UPLOAD, bytes(20 * MIB))));
    }
    sleep(Duration::from_millis(20)).await;
    let reply = time(link.node.call(BYTES, 300_000)).await;
    let request = time(link.node.call(UPLOAD, bytes(300_000))).await;
    assert!(reply.as_millis() < 30, "{reply:?}");
    assert!(request.as_millis() < 30, "{request:?}");
    long.join_all().await;
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_empty_call_does_not_queue_behind_large_replies() {
    let link = link(rate(10_000_000));
    let mut large = JoinSet::new();
    (0..300).for_each(|_| drop(large.spawn(time(link.node.call(BYTES, MIB)))));
    sleep(Duration::from_millis(100)).await;
    assert!(link.server.stats().send_budget.waiters > 200);
    let waited = time(link.node.call(NOTHING, ())).await;
    assert!(waited.as_millis() < 50, "{waited:?}");
    large.shutdown().await;
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn on_a_slow_link_a_small_call_waits_for_less_than_a_full_frame() {
    let link = link(rate(100_000).buffer_bytes(8 * KIB));
    let large = tokio::spawn(time(link.node.call(BYTES, 4 * MIB)));
    sleep(Duration::from_secs(5)).await;
    for _ in 0..20 {
        let waited = time(link.node.call(NOTHING, ())).await;
        assert!(waited.as_millis() < 400, "{waited:?}");
    }
    large.await.unwrap();
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn idle_streams_do_not_slow_a_busy_one() {
    let mut times = Vec::new();
    for (idle_streams, chunks_before_idling) in [(0, 0), (1000, 0), (1000, 1)] {
        let link = link(rate(125_000_000).delay(Duration::from_millis(1)));
        let mut idle = JoinSet::new();
        for _ in 0..idle_streams {
            idle.spawn(link.node.stream(TAIL, chunks_before_idling).await.unwrap().count());
        }
        sleep(Duration::from_secs(1)).await;
        let busy = link.node.stream(CHUNKS, vec![16 * KIB; 1024]).await.unwrap();
        times.push(time(busy.reply()).await);
        idle.shutdown().await;
        link.finish().await;
    }
    assert!(times.iter().all(|&time| time < times[0].mul_f64(1.2)), "{times:?}");
}

/// FRM-10
#[tokio::test(start_paused = true)]
async fn a_message_that_is_long_only_because_frames_have_shrunk_has_a_place_kept() {
    // The link's rate, how many replies of what length are ahead, and the reply's own length.
    let cases = [(30_000, 1, 8 * MIB, 10_000), (1_000_000, 25, 1_000_000, 80_000)];
    for (bytes_per_second, others, other_bytes, own_bytes) in cases {
        let (link, mut ahead) = (link(rate(bytes_per_second)), JoinSet::new());
        for _ in 0..others {
            ahead.spawn(link.node.call(BYTES, other_bytes).into_future());
        }
        sleep(Duration::from_secs(if others == 1 { 20 } else { 2 })).await;
        let waited = time(link.node.call(BYTES, own_bytes)).await;
        assert!(waited.as_secs() < 5, "{waited:?} at {bytes_per_second}");
    }
}
