//! The send budget: what waits for it, what it bounds, and why no wait for it lasts for ever.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use shardwire::breaker::{Breaker, BudgetStats};
use shardwire::testing::Shape;
use shardwire::{Action, Bytes, Client, Code, Config, Failure, Server, StreamAction};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::support::cluster::{Cluster, all, read};
use crate::support::*;

/// Replies with that many bytes after 50 ms.
const LATE: Action<usize, Bytes> = Action::new("late");
const DECLARED: Action<usize, Bytes> = Action::new("declared").large_answers(MIB + 8);
const ASKS: Action<usize, Bytes> = Action::new("asks");
/// Sends so many chunks of that length.
const FLOW: StreamAction<(usize, usize), Bytes> = StreamAction::new("flow");

/// Counts the answers that are in memory, without asking the budget.
#[derive(Clone, Default)]
struct Held(Arc<(AtomicUsize, AtomicUsize)>);

struct Lent(Bytes, Held);

impl Held {
    fn bytes(&self, length: usize) -> Bytes {
        self.0.1.fetch_max(self.0.0.fetch_add(length, SeqCst) + length, SeqCst);
        Bytes::from_owner(Lent(bytes(length), self.clone()))
    }

    fn peak(&self) -> usize {
        self.0.1.load(SeqCst)
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.1.0.0.fetch_sub(self.0.len(), SeqCst);
    }
}

fn soft(limit: usize) -> Config {
    with_budget(limit).send_queue_bytes(limit)
}

fn one_number(limit: usize) -> Config {
    let budget = Breaker::new(limit);
    Config::default().budget(budget.clone()).send_budget(budget)
}

fn link(config: Config) -> (Link, Held) {
    let held = Held::default();
    let late = |held: Held, asks: bool| {
        move |length, call: shardwire::CallContext| {
            let held = held.clone();
            async move {
                sleep(Duration::from_millis(50)).await;
                call.reserve_answer(if asks { length + 8 } else { 0 }).await?;
                Ok(held.bytes(length))
            }
        }
    };
    let chunks_held = held.clone();
    let server = service(config)
        .handle(LATE, late(held.clone(), false))
        .handle(DECLARED, late(held.clone(), false))
        .handle(ASKS, late(held.clone(), true))
        .handle_stream(FLOW, move |(count, length), mut chunks, _| {
            let held = chunks_held.clone();
            async move {
                for _ in 0..count {
                    chunks.send(held.bytes(length)).await?;
                }
                Ok(())
            }
        });
    (Link::shaped(server, Config::default(), Shape::default().rate(1_000_000_000)), held)
}

fn send_stats(server: &Server) -> BudgetStats {
    server.stats().send_budget
}

fn other_client(link: &Link, name: &str) -> Client {
    link.network.node(name).client(Config::default()).build().unwrap()
}

async fn failures_of(link: &Link, action: Action<usize, Bytes>, calls: usize) -> Vec<Failure> {
    let call = |_| async { link.node.call(action, MIB).await.err() };
    join_all((0..calls).map(call)).await.into_iter().flatten().collect()
}

#[tokio::test(start_paused = true)]
async fn large_replies_wait_for_room_once_their_length_is_learned_declared_or_asked_for() {
    for config in [soft, one_number] {
        for action in [LATE, DECLARED, ASKS] {
            let (link, held) = link(config(16 * MIB));
            if action.name() == LATE.name() {
                link.node.call(LATE, MIB).await.unwrap();
            }
            assert_eq!(failures_of(&link, action, 200).await, []);
            assert!((4 * MIB..=16 * MIB).contains(&held.peak()), "{action:?}: {}", held.peak());
            assert!(send_stats(&link.server).peak_bytes >= held.peak());
            assert_eq!(send_stats(&link.server).used_bytes, 0);
            link.finish().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn unforeseen_replies_are_kept_by_a_soft_budget_and_dropped_by_a_hard_one() {
    let (kept, held) = link(soft(16 * MIB));
    assert_eq!(failures_of(&kept, LATE, 100).await, []);
    assert!(held.peak() > 90 * MIB);
    kept.finish().await;

    let (dropped, held) = link(one_number(16 * MIB));
    let failures = failures_of(&dropped, LATE, 100).await;
    assert!((80..100).contains(&failures.len()), "{}", failures.len());
    for failure in &failures {
        let facts = (failure.code(), failure.is_temporary(), failure.never_ran());
        assert_eq!(
            (facts, failure.detail("budget")),
            ((Code::OVER_BUDGET, true, false), Some("send"))
        );
    }
    assert!(held.peak() <= 13 * MIB);
    assert_eq!(dropped.server.stats().calls_failed_total, failures.len() as u64);
    dropped.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_could_never_fit_goes_alone() {
    let (link, held) = link(Config::default().send_budget(Breaker::new(MIB)));
    link.node.call(LATE, 5 * MIB).await.unwrap();
    for reply in join_all((0..5).map(|_| link.node.call(LATE, 5 * MIB).into_future())).await {
        reply.unwrap();
    }
    assert_eq!(held.peak(), 5 * MIB);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn what_finished_streams_leave_behind_counts_against_their_connection() {
    let (link, held) = link(Config::default().send_queue_bytes(MIB));
    link.to_client().set_shape(Shape::default().rate(1_000_000).buffer_bytes(64 * KIB));
    let stream = |_| async {
        link.node.stream(FLOW, (1, 30 * KIB)).chunk_bytes(32 * KIB).await?.reply().await
    };
    for reply in join_all((0..500).map(stream)).await {
        reply.unwrap();
    }
    assert!(held.peak() < MIB + 100 * KIB, "{}", held.peak());
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn neither_slow_readers_nor_unread_streams_hold_up_a_quick_reader() {
    for config in [soft, one_number] {
        let (link, _) = link(config(32 * MIB));
        let (slow, mut waiting) = (other_client(&link, "slow"), JoinSet::new());
        link.network.link("server", "slow").set_shape(Shape::default().rate(100_000));
        let mut unread = Vec::new();
        for _ in 0..200 {
            waiting.spawn(slow.remote("server").call(DECLARED, MIB).into_future());
            unread.push(link.node.stream(FLOW, (9, 300 * KIB)).await.unwrap());
        }
        sleep(Duration::from_millis(200)).await;
        assert!(send_stats(&link.server).waiters > 200);

        let started = Instant::now();
        for _ in 0..5 {
            link.node.call(DECLARED, MIB).await.unwrap();
        }
        assert!(started.elapsed().as_millis() < 300, "{:?}", started.elapsed());
        waiting.shutdown().await;
        drop((unread, slow));
        link.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn handlers_that_hold_all_the_room_can_still_call_each_other() {
    const NESTED: Action<u8, Bytes> = Action::new("nested").large_answers(MIB);
    for config in [soft, one_number] {
        let network = shardwire::testing::Network::default();
        let client = network.node("node").client(Config::default()).build().unwrap();
        let own = client.remote("node");
        let server = Server::builder(config(8 * MIB)).handle(NESTED, move |depth, _| {
            let own = own.clone();
            async move {
                if depth > 0 {
                    own.call(NESTED, depth - 1).await?;
                }
                Ok(bytes(10))
            }
        });
        network.node("node").serve(&server.build().unwrap());
        for reply in
            join_all((0..20).map(|_| client.remote("node").call(NESTED, 2).into_future())).await
        {
            reply.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_can_have_the_first_chunk_of_more_streams_than_a_soft_budget_holds() {
    let (link, _) = link(soft(16 * MIB));
    let mut streams = Vec::new();
    for _ in 0..2000 {
        let stream =
            link.node.stream(FLOW, (3, 32 * KIB)).chunk_bytes(33 * KIB).window_bytes(34 * KIB);
        streams.push(stream.await.unwrap());
    }
    for _ in 0..3 {
        for stream in &mut streams {
            assert_eq!(stream.next().await.unwrap().unwrap().len(), 32 * KIB);
        }
    }
    drop(streams);
    link.finish().await;
}

/// CRED-2
#[tokio::test(start_paused = true)]
async fn a_hard_budget_drops_the_answer_that_has_waited_longest_and_only_for_a_waiter() {
    let (link, held) = link(one_number(16 * MIB));
    let mut unread = Vec::new();
    for _ in 0..3 {
        unread.push(link.node.stream(FLOW, (1, MIB)).await.unwrap());
        sleep(Duration::from_secs(100)).await;
    }
    assert_eq!((held.peak(), link.server.stats().calls_failed_total), (3 * MIB, 0));

    let started = Instant::now();
    link.node.stream(FLOW, (1, MIB)).await.unwrap().reply().await.unwrap();
    assert!((1000..1600).contains(&started.elapsed().as_millis()), "{:?}", started.elapsed());
    let ends = join_all(unread.into_iter().map(|stream| stream.reply())).await;
    let codes: Vec<_> = ends.iter().map(|end| end.as_ref().err().map(Failure::code)).collect();
    assert_eq!(codes, [Some(Code::OVER_BUDGET), None, None]);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_credit_that_a_long_round_trip_explains_drops_nothing() {
    let (link, _) = link(one_number(16 * MIB));
    link.node.connect().await.unwrap();
    link.to_server().set_shape(Shape::default().delay(Duration::from_secs(3)));
    let stream = |_| async { link.node.stream(FLOW, (2, MIB)).await?.reply().await };
    for reply in join_all((0..10).map(stream)).await {
        reply.unwrap();
    }
    link.finish().await;
}

/// CON-8
#[tokio::test(start_paused = true)]
async fn a_hard_budget_closes_peers_that_do_not_read_when_others_wait_for_their_room() {
    let (link, _) = link(one_number(16 * MIB));
    let mut stalled = JoinSet::new();
    for name in (0..8).map(|index| index.to_string()) {
        let node = other_client(&link, &name).remote("server");
        node.connect().await.unwrap();
        let back = link.network.link("server", &name);
        back.set_shape(Shape::default().buffer_bytes(64 * KIB));
        back.stall();
        stalled.spawn(node.call(DECLARED, MIB).into_future());
    }
    sleep(Duration::from_millis(100)).await;
    let started = Instant::now();
    link.node.call(DECLARED, MIB).await.unwrap();
    assert!((2..5).contains(&started.elapsed().as_secs()), "{:?}", started.elapsed());
    assert!(link.server.stats().connections < 9);
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_a_hard_budget_take_only_a_share_of_the_node() {
    let (link, _) = link(one_number(4 * MIB));
    let failures = failures_of(&link, DECLARED, 1000).await;
    assert!((300..600).contains(&failures.len()), "{}", failures.len());
    for failure in &failures {
        assert_eq!((failure.detail("budget"), failure.never_ran()), (Some("waiting calls"), true));
    }
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn two_full_nodes_that_stream_to_each_other_both_finish() {
    let network = shardwire::testing::Network::new(Shape::default().rate(100_000_000));
    let mut streams = JoinSet::new();
    for (own, other) in [("a", "b"), ("b", "a")] {
        let config = one_number(8 * MIB);
        network.node(own).serve(&service(config.clone()).build().unwrap());
        let node = network.node(own).client(config).build().unwrap().remote(other);
        for _ in 0..50 {
            let stream = node.stream(CHUNKS, vec![MIB; 3]);
            streams.spawn(async { stream.await?.reply().await.map(|count| *count) });
        }
    }
    assert_eq!(streams.join_all().await, vec![Ok(3); 100]);
}

#[tokio::test(start_paused = true)]
async fn a_fetch_whose_chunk_was_dropped_goes_on_when_its_reader_does() {
    let cluster = Cluster::start(vec![one_number(2 * MIB)], Config::default(), false).await;
    let mut fetches = Vec::new();
    for _ in 0..12 {
        let mut fetch = cluster.search(300).await.unwrap().fetch(vec![10 * KIB]);
        fetch.next().await.unwrap().unwrap();
        fetches.push(fetch);
    }
    sleep(Duration::from_secs(5)).await;
    assert!(send_stats(&cluster.nodes[0].server).trips > 0);
    for fetch in fetches {
        assert_eq!(read(fetch, &[10 * KIB]).await.unwrap(), all(300)[1..]);
    }
    cluster.finish().await;
}
