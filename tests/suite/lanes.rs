//! Urgent chunks and chunks that wait to be decoded are served out of turn. That must neither
//! prolong the wait of one that is stuck, nor fail those who wait behind them.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, TryStreamExt, stream};
use shardwire::breaker::Breaker;
use shardwire::{
    Bytes, ChunkReceiver, Code, Config, Failure, Message, Priority, Remote, ServerBuilder,
    UploadAction,
};
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

/// The request says how long the handler keeps each chunk. The reply is the number of chunks.
type Work<Chunk> = UploadAction<Duration, Chunk, usize>;

/// A chunk of these decodes to eight times its length.
const NUMBERS: Work<Vec<u64>> = UploadAction::new("numbers");
/// A chunk of these, all `None`, decodes to 64 times its length.
const GAPS: Work<Vec<Option<[u8; 63]>>> = UploadAction::new("gaps");
const PLAIN: Work<Bytes> = UploadAction::new("plain");
const URGENT: Work<Bytes> = UploadAction::new("urgent").priority(Priority::Urgent);

const MOMENT: Duration = Duration::from_millis(100);
const SECOND: Duration = Duration::from_secs(1);

async fn work<Chunk: Message>(
    each: Duration,
    mut chunks: ChunkReceiver<Chunk>,
) -> Result<usize, Failure> {
    sleep(MOMENT).await;
    let mut count = 0;
    while let Some(_kept) = chunks.try_next().await? {
        sleep(each).await;
        count += 1;
    }
    Ok(count)
}

fn serve(config: Config) -> ServerBuilder {
    service(config)
        .handle_upload(NUMBERS, |each, chunks, _| work(each, chunks))
        .handle_upload(GAPS, |each, chunks, _| work(each, chunks))
        .handle_upload(PLAIN, |each, chunks, _| work(each, chunks))
        .handle_upload(URGENT, |each, chunks, _| work(each, chunks))
}

/// A node of its own for each caller, so that no connection's share sets the order.
fn caller(link: &Link, name: usize) -> Remote {
    let client = link.network.node(&name.to_string()).client(Config::default());
    client.build().unwrap().remote("server")
}

async fn put<Chunk: Message + Clone>(
    node: Remote,
    (action, each): (Work<Chunk>, Duration),
    chunk: Chunk,
    count: usize,
) -> Result<usize, Failure> {
    let mut upload = node.upload(action, each).await?;
    upload.send_all(stream::iter(0..count).map(|_| Ok(chunk.clone()))).await?;
    Ok(*upload.finish().await?)
}

#[tokio::test(start_paused = true)]
async fn a_stuck_urgent_chunk_holds_others_up_briefly_and_fails_although_later_ones_are_served() {
    let link = Link::simulated(serve(with_budget(4 * MIB)), Config::default());
    let _held = link.server.budget().try_reserve(2 * MIB).unwrap();
    let stuck = tokio::spawn(put(caller(&link, 0), (URGENT, MOMENT), bytes(3 * MIB / 2), 1));
    sleep(2 * MOMENT).await;
    for name in 1..=3 {
        let node = caller(&link, name);
        tokio::spawn(async move {
            while put(node.clone(), (URGENT, 5 * MOMENT), bytes(300 * KIB), 1).await.is_ok() {}
        });
    }
    sleep(2 * MOMENT).await;
    let small = put(caller(&link, 4), (PLAIN, Duration::ZERO), bytes(KIB), 3);
    timeout(3 * SECOND, small).await.unwrap().unwrap();
    let stuck = timeout(11 * SECOND, stuck).await.unwrap().unwrap();
    assert_eq!(stuck.unwrap_err().code(), Code::OVER_BUDGET);
}

#[tokio::test(start_paused = true)]
async fn a_chunk_that_cannot_be_decoded_fails_although_those_of_another_tenant_are_served() {
    let root = Breaker::new(64 * MIB);
    let (full, busy) = (root.child("full", MIB), root.child("busy", MIB));
    let _held = full.try_reserve(700 * KIB).unwrap();
    let server = serve(Config::default().budget(root))
        .charge_to(move |call| Some(call.header("full").map_or(&busy, |_| &full).clone()));
    let link = Link::simulated(server, Config::default());
    for name in 0..8 {
        tokio::spawn(put(caller(&link, name), (NUMBERS, 2 * SECOND), vec![1; 20_000], 1000));
    }
    let mut stuck = link.node.upload(NUMBERS, MOMENT).header("full", "").await.unwrap();
    stuck.send(vec![1; 45_000]).await.unwrap();
    let stuck = timeout(30 * SECOND, stuck.finish()).await.unwrap();
    assert_eq!(stuck.unwrap_err().code(), Code::OVER_BUDGET);
}

#[tokio::test(start_paused = true)]
async fn streams_wait_for_as_long_as_the_chunks_before_them_are_decoded() {
    let link = Link::simulated(serve(with_budget(4 * MIB)), Config::default());
    let callers = Vec::from_iter((0..8).map(|name| caller(&link, name)));
    let upload = |node: &Remote| put(node.clone(), (NUMBERS, 2 * SECOND), vec![1; 90_000], 2);
    let began = Instant::now();
    let counts = try_join_all(callers.iter().cycle().take(60).map(upload)).await.unwrap();
    assert_eq!(counts, [2; 60]);
    assert!(began.elapsed() > 2 * Breaker::DEFAULT_WAIT, "nobody had to wait long");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_has_been_overtaken_fails_although_later_chunks_are_decoded() {
    let link = Link::simulated(serve(with_budget(4 * MIB)), Config::default());
    let _held = link.server.budget().try_reserve(MIB / 2).unwrap();
    for name in 0..12 {
        tokio::spawn(put(caller(&link, name), (NUMBERS, SECOND), vec![1; 90_000], 1000));
    }
    let stuck = put(link.node.clone(), (PLAIN, MOMENT), bytes(2800 * KIB), 1);
    let stuck = timeout(60 * SECOND, stuck).await.unwrap();
    assert_eq!(stuck.unwrap_err().code(), Code::OVER_BUDGET);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_a_tenant_has_overtaken_fails_although_its_chunks_are_decoded() {
    let root = Breaker::new(8 * MIB);
    let (tenant, _held) = (root.child("tenant", MIB), root.try_reserve(9 * MIB / 2).unwrap());
    let server = serve(Config::default().budget(root))
        .charge_to(move |call| (call.action() == "numbers").then(|| tenant.clone()));
    let link = Link::simulated(server, Config::default());
    for name in 0..8 {
        tokio::spawn(put(caller(&link, name), (NUMBERS, SECOND), vec![1; 20_000], 1000));
    }
    sleep(2 * SECOND).await;
    let stuck = put(link.node.clone(), (PLAIN, MOMENT), bytes(2 * MIB), 1);
    let stuck = timeout(60 * SECOND, stuck).await.unwrap();
    assert_eq!(stuck.unwrap_err().code(), Code::OVER_BUDGET);
}

#[tokio::test(start_paused = true)]
async fn a_first_chunk_that_could_never_be_decoded_beside_its_request_is_too_large() {
    const BOTH: UploadAction<Bytes, Vec<u64>, usize> = UploadAction::new("both");
    let server =
        serve(with_budget(4 * MIB)).handle_upload(BOTH, |_, chunks, _| work(MOMENT, chunks));
    let link = Link::simulated(server, Config::default());
    let upload = link.node.upload(BOTH, bytes(2 * MIB)).first_chunk(vec![1; 300_000]);
    assert_eq!(upload.await.unwrap_err().code(), Code::TOO_LARGE);
}

#[tokio::test(start_paused = true)]
async fn a_first_chunk_without_room_to_be_decoded_is_refused_and_never_waits() {
    let link = Link::simulated(serve(with_budget(4 * MIB)), Config::default());
    let upload = async |_| {
        let upload = link.node.upload(NUMBERS, MOMENT).only_chunk(vec![1; 40_000]).await?;
        upload.finish().await.map(drop)
    };
    let ended = timeout(5 * SECOND, join_all((0..120).map(upload))).await.unwrap();
    let refusals = Vec::from_iter(ended.into_iter().filter_map(Result::err));
    assert!((1..120).contains(&refusals.len()), "{} were refused", refusals.len());
    assert!(refusals.iter().all(Failure::never_ran), "{refusals:?}");
}

#[tokio::test(start_paused = true)]
async fn urgent_streams_take_turns_in_the_reserve() {
    let link = Link::simulated(serve(with_budget(4 * MIB)), Config::default());
    let _held = link.server.budget().try_reserve(3 * MIB).unwrap();
    let upload = |name| put(caller(&link, name), (URGENT, 2 * SECOND), bytes(300 * KIB), 10);
    assert_eq!(try_join_all((0..2).map(upload)).await.unwrap(), [10; 2]);
}

/// Every handler gives its chunk back within a third of the queue's wait, so the queue never stands
/// still, however long it is.
#[tokio::test(start_paused = true)]
async fn no_upload_of_a_random_crowd_fails_while_its_handlers_keep_working() {
    const BUDGET_BYTES: usize = 2 * MIB;
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let link = Link::simulated(serve(with_budget(BUDGET_BYTES)), Config::default());
        let callers = Vec::from_iter((0..random.usize(1..6)).map(|name| caller(&link, name)));
        let kinds = random.u8(..3)..4;
        let uploads = callers.iter().cycle().take(random.usize(10..100)).map(|node| {
            let (node, each) = (node.clone(), Duration::from_millis(random.u64(..3000)));
            let (length, count) = (random.usize(1..BUDGET_BYTES / 10), random.usize(1..4));
            match random.u8(kinds.clone()) {
                0 => tokio::spawn(put(node, (URGENT, each), bytes(length), count)),
                1 => tokio::spawn(put(node, (PLAIN, each), bytes(length), count)),
                2 => tokio::spawn(put(node, (NUMBERS, each), vec![1; length / 8], count)),
                _ => tokio::spawn(put(node, (GAPS, each), vec![None; length / 64], count)),
            }
        });
        for ended in try_join_all(uploads).await.unwrap() {
            ended.unwrap_or_else(|failure| panic!("seed {seed}: {failure}"));
        }
    }
}
