//! Urgent, normal and bulk calls, on a link and in a budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::{TryStreamExt, stream};
use shardwire::testing::Shape;
use shardwire::{
    Action, Bytes, Code, Config, DuplexAction, Failure, Priority, Remote, Server, ServerBuilder,
    UploadAction,
};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::support::*;

const PRIORITIES: [Priority; 3] = [Priority::Urgent, Priority::Normal, Priority::Bulk];
const NAMES: [&str; 3] = ["urgent", "normal", "bulk"];
const APPEND: Action<Bytes, ()> = Action::new("append").priority(Priority::Urgent);
const APPENDS: DuplexAction<(), Bytes, ()> =
    DuplexAction::new("appends").priority(Priority::Urgent);
const KEEP: Action<Bytes, ()> = Action::new("keep");

fn upload(index: usize) -> UploadAction<(), Bytes> {
    UploadAction::new(NAMES[index]).priority(PRIORITIES[index])
}

/// A server whose handlers keep each chunk for a while, and the bytes that each priority has brought.
fn counting(config: Config, keeps: Duration) -> (ServerBuilder, Arc<[AtomicUsize; 3]>) {
    let counts = Arc::<[AtomicUsize; 3]>::default();
    let server = (0..3).fold(Server::builder(config), |server, index| {
        let (counts, calls) = (counts.clone(), AtomicUsize::new(0));
        server.handle_upload(upload(index), move |(), mut chunks, _| {
            let counts = counts.clone();
            let mut random = fastrand::Rng::with_seed(calls.fetch_add(1, Relaxed) as u64);
            async move {
                while let Some(chunk) = chunks.try_next().await? {
                    counts[index].fetch_add(chunk.len(), Relaxed);
                    if !keeps.is_zero() {
                        sleep(keeps.mul_f64(0.5 + random.f64())).await;
                    }
                }
                Ok(())
            }
        })
    });
    let server = server
        .handle(APPEND, |_, _| async { Ok(()) })
        .handle_duplex(APPENDS, |(), chunks, mut acks, _| async move {
            acks.send_all(chunks.map_ok(drop)).await
        })
        .handle(KEEP, |data, _| async move {
            sleep(Duration::from_secs(30)).await;
            drop(data);
            Ok(())
        });
    (server, counts)
}

/// Starts so many endless uploads of each priority.
fn flood(node: &Remote, uploads: [usize; 3], chunk_bytes: usize) -> JoinSet<Result<(), Failure>> {
    let indexes = (0..3).flat_map(|index| vec![index; uploads[index]]);
    let send = |index| {
        let call = node.upload(upload(index), ());
        async move { call.await?.send_all(stream::repeat(Ok(bytes(chunk_bytes)))).await }
    };
    indexes.map(send).collect()
}

async fn shares_in(time: Duration, counts: &[AtomicUsize; 3]) -> [f64; 3] {
    sleep(time).await;
    counts.iter().for_each(|count| count.store(0, Relaxed));
    sleep(time).await;
    let counts = counts.each_ref().map(|count| count.load(Relaxed) as f64);
    counts.map(|count| count / counts.iter().sum::<f64>())
}

async fn stop(link: Link, mut uploads: JoinSet<Result<(), Failure>>) {
    assert!(uploads.try_join_next().is_none(), "an upload has failed");
    uploads.shutdown().await;
    assert_eq!(link.network.connections_total(), 1);
    link.finish().await;
}

/// CALL-11
#[tokio::test(start_paused = true)]
async fn the_priorities_share_a_link_by_their_weights_however_many_calls_each_has() {
    for chunk_bytes in [3000, 100 * KIB, 600 * KIB] {
        let (server, counts) = counting(Config::default(), Duration::ZERO);
        let link = Link::shaped(server, Config::default(), Shape::default().rate(20_000_000));
        let uploads = flood(&link.node, [8, 8, 20], chunk_bytes);
        let seconds = if chunk_bytes < 4 * KIB { 1 } else { 10 };
        let shares = shares_in(Duration::from_secs(seconds), &counts).await;
        for (share, weight) in shares.into_iter().zip([16.0, 4.0, 1.0]) {
            assert!((0.7..1.4).contains(&(share * 21.0 / weight)), "{shares:?} with {chunk_bytes}");
        }
        stop(link, uploads).await;
    }
}

/// FRM-9
#[tokio::test(start_paused = true)]
async fn no_priority_starves_on_a_slow_link_or_for_want_of_a_place() {
    for (rate, places) in [(50_000, 4), (100_000, 4), (1_000_000, 1), (1_000_000, 2)] {
        let (server, counts) = counting(Config::default().max_unfinished(places), Duration::ZERO);
        let link = Link::shaped(server, Config::default(), Shape::default().rate(rate));
        let uploads = flood(&link.node, [4, 4, 4], 300 * KIB);
        let shares = shares_in(Duration::from_secs(20_000_000 / rate), &counts).await;
        assert!(shares.iter().all(|&share| share > 0.02), "{shares:?} at {rate} with {places}");
        stop(link, uploads).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_priorities_share_a_full_budget_by_their_weights() {
    let (server, counts) = counting(with_budget(4 * MIB), Duration::from_millis(20));
    let link = Link::simulated(server, Config::default());
    let uploads = flood(&link.node, [40; 3], 200 * KIB);
    let [urgent, normal, bulk] = shares_in(Duration::from_secs(2), &counts).await;
    assert!(urgent > 3.0 * normal, "{urgent} against {normal}");
    assert!((3.0..5.0).contains(&(normal / bulk)), "{normal} against {bulk}");
    stop(link, uploads).await;
}

/// CALL-11
#[tokio::test(start_paused = true)]
async fn an_urgent_call_of_any_ordinary_size_is_quick_while_bulk_fills_the_link_and_the_budget() {
    for (chunk_bytes, keeps_millis) in [(255 * KIB, 200), (MIB, 0), (4 * MIB, 0), (4 * MIB, 900)] {
        let (server, _) = counting(with_budget(16 * MIB), Duration::from_millis(keeps_millis));
        let link = Link::shaped(server, Config::default(), Shape::default().rate(125_000_000));
        let uploads = flood(&link.node, [0, 0, 64], chunk_bytes);
        sleep(Duration::from_secs(1)).await;
        let (mut sink, mut acks) = link.node.duplex(APPENDS, ()).await.unwrap();
        for length in [[100, 100_000, 400_000, 1_500_000]; 5].concat() {
            let allowed = Duration::from_millis(12 + length as u64 / 100_000);
            let started = Instant::now();
            link.node.call(APPEND, bytes(length)).await.unwrap();
            assert!(started.elapsed() <= allowed, "{:?} for {length}", started.elapsed());
            let started = Instant::now();
            sink.send(bytes(length)).await.unwrap();
            acks.try_next().await.unwrap();
            assert!(started.elapsed() <= 2 * allowed, "{:?} for {length}", started.elapsed());
        }
        drop((sink, acks));
        stop(link, uploads).await;
    }
}

/// CALL-11
#[tokio::test(start_paused = true)]
async fn only_what_the_listener_holds_to_be_urgent_passes_at_a_full_budget_or_connection() {
    for (config, length) in [(with_budget(16 * MIB), 100_000), (Config::default().max_calls(5), 1)]
    {
        let link = Link::simulated(counting(config, Duration::ZERO).0, Config::default());
        let keep = |_| link.node.call(KEEP, bytes(length)).into_future();
        let mut kept: JoinSet<_> = (0..200).map(keep).collect();
        sleep(Duration::from_secs(1)).await;
        let pretender = link.node.call(KEEP.priority(Priority::Urgent), bytes(3 * length));
        let refusal = pretender.await.unwrap_err();
        assert_eq!((refusal.code(), refusal.never_ran()), (Code::OVER_BUDGET, true));
        link.node.call(APPEND, bytes(3 * length)).await.unwrap();
        kept.shutdown().await;
        link.finish().await;
    }
}
