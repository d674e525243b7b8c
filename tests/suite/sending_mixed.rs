//! The send budget under mixed loads: estimates that are wrong, idle streams and slow neighbours.

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use shardwire::breaker::{Breaker, BudgetStats};
use shardwire::testing::Shape;
use shardwire::{Action, Bytes, CallContext, Config, Remote, Server, StreamAction};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

/// Replies with that many bytes after that many milliseconds.
const GET: Action<(usize, u64), Bytes> = Action::new("get");
/// Asks for room for the first length, and replies with the second.
const ASKS: Action<(usize, usize), Bytes> = Action::new("asks");
/// Sends one small chunk, and then has nothing to say.
const WATCH: StreamAction<(), Bytes> = StreamAction::new("watch");

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn one_number(limit: usize) -> Config {
    let budget = Breaker::new(limit);
    Config::default().budget(budget.clone()).send_budget(budget)
}

fn node(config: Config) -> shardwire::ServerBuilder {
    service(config)
        .handle(GET, |(length, delay), _| async move {
            if delay > 0 {
                sleep(ms(delay)).await;
            }
            Ok(bytes(length))
        })
        .handle(ASKS, |(asked, length), call: CallContext| async move {
            call.reserve_answer(asked).await?;
            Ok(bytes(length))
        })
        .handle_stream(WATCH, |(), mut chunks, _| async move {
            chunks.send(bytes(100)).await?;
            std::future::pending().await
        })
}

fn send_stats(server: &Server) -> BudgetStats {
    server.stats().send_budget
}

fn slow_peer(link: &Link, name: &str, rate: u64) -> Remote {
    link.network.link("server", name).set_shape(Shape::default().rate(rate));
    link.network.node(name).client(Config::default()).build().unwrap().remote("server")
}

#[tokio::test(start_paused = true)]
async fn one_large_reply_does_not_fail_a_later_burst_of_small_calls() {
    let link = Link::simulated(node(Config::default()), Config::default());
    link.node.call(GET, (16 * MIB, 0)).await.unwrap();
    let started = Instant::now();
    let replies = join_all((0..2000).map(|_| link.node.call(GET, (10, 500)).into_future())).await;
    let failures: Vec<_> = replies.into_iter().filter_map(Result::err).collect();
    let elapsed = started.elapsed();
    assert!(failures.is_empty(), "{} failed in {elapsed:?}: {}", failures.len(), failures[0]);
    assert!(elapsed < ms(5000), "{elapsed:?}");
}

#[tokio::test(start_paused = true)]
async fn send_queue_bytes_caps_a_slow_connection_while_another_peer_gets_small_replies() {
    let link = Link::simulated(node(Config::default()), Config::default());
    let (slow, mut calls) = (slow_peer(&link, "slow", 1_000_000), JoinSet::new());
    for _ in 0..100 {
        calls.spawn(slow.call(GET, (MIB, 0)).into_future());
        settle().await;
        for _ in 0..50 {
            link.node.call(GET, (10, 0)).await.unwrap();
        }
    }
    let stats = send_stats(&link.server);
    assert!(stats.peak_bytes < 40 * MIB, "one connection has {} MiB", stats.peak_bytes / MIB);
}

#[tokio::test(start_paused = true)]
async fn slow_readers_do_not_hold_up_a_quick_one_that_has_an_idle_stream() {
    let link = Link::simulated(node(Config::default()), Config::default());
    link.node.call(GET, (8 * MIB, 0)).await.unwrap();
    let mut idle = link.node.stream(WATCH, ()).await.unwrap();
    idle.next().await.unwrap().unwrap();
    let mut load = JoinSet::new();
    for index in 0..24 {
        let slow = slow_peer(&link, &format!("slow{index}"), 500_000 + index * 10_000);
        for _ in 0..2 {
            let slow = slow.clone();
            load.spawn(async move { while slow.call(GET, (8 * MIB, 0)).await.is_ok() {} });
        }
    }
    sleep(ms(500)).await;
    let first = timeout(ms(3000), async {
        link.node.stream(WATCH, ()).await.unwrap().next().await.unwrap().unwrap()
    });
    assert!(first.await.is_ok(), "no chunk of 100 bytes in 3 s: {:?}", send_stats(&link.server));
}

#[tokio::test(start_paused = true)]
async fn a_send_that_was_given_up_does_not_block_its_connection() {
    const FEED: StreamAction<(), Bytes> = StreamAction::new("feed");
    let server = node(Config::default()).handle_stream(FEED, move |(), mut chunks, _| async move {
        timeout(ms(100), chunks.send(bytes(4 * MIB))).await.ok();
        chunks.send(bytes(4 * MIB)).await
    });
    let link = Link::simulated(server, Config::default());
    let mut unread = Vec::new();
    for _ in 0..8 {
        unread.push(link.node.stream(FEED, ()).await.unwrap());
    }
    sleep(ms(1000)).await;
    let first = timeout(ms(5000), async {
        link.node.stream(FEED, ()).await.unwrap().next().await.unwrap().unwrap()
    });
    assert!(first.await.is_ok(), "no first chunk in 5 s: {:?}", send_stats(&link.server));
}

#[tokio::test(start_paused = true)]
async fn a_producer_on_a_thread_of_its_own_does_not_panic() {
    const THREAD: StreamAction<(), Bytes, bool> = StreamAction::new("thread");
    let server = node(Config::default()).handle_stream(THREAD, |(), mut chunks, _| async move {
        sleep(ms(100)).await;
        // The first poll of what any `block_on` would do there.
        let producer = std::thread::spawn(move || drop(chunks.send(bytes(100)).now_or_never()));
        Ok(producer.join().is_err())
    });
    let link = Link::shaped(server, Config::default(), Shape::default().rate(10_000_000));
    let large = join_all((0..10).map(|_| link.node.call(GET, (4 * MIB, 50)).into_future()));
    let stream = async { *link.node.stream(THREAD, ()).await.unwrap().reply().await.unwrap() };
    let (_, has_panicked) = tokio::join!(large, stream);
    assert!(!has_panicked);
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_cannot_fit_beside_its_request_goes_alone() {
    let link = Link::simulated(node(one_number(16 * MIB)), Config::default());
    // The first is unforeseen, and the second waits for a claim.
    for _ in 0..2 {
        assert_eq!(*link.node.call(ECHO, bytes(8 * MIB)).await.unwrap(), bytes(8 * MIB));
    }
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_answer_made_at_once_after_its_reservation_is_not_dropped() {
    const HOLD: Action<Bytes, ()> = Action::new("hold");
    let server = node(one_number(16 * MIB)).handle(HOLD, |request, _| async move {
        sleep(ms(3000)).await;
        drop(request);
        Ok(())
    });
    let link = Link::simulated(server, Config::default());
    let holding = tokio::spawn(link.node.call(HOLD, bytes(12 * MIB)).into_future());
    sleep(ms(500)).await;
    let started = Instant::now();
    let reply = link.node.call(ASKS, (4 * MIB + 8, 4 * MIB)).await;
    assert!(reply.is_ok(), "after {:?}: {:?}", started.elapsed(), reply.err());
    holding.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_could_never_fit_waits_while_another_is_outside_the_budget() {
    const HOLD: Action<Bytes, ()> = Action::new("hold");
    let server = node(one_number(16 * MIB)).handle(HOLD, |request, _| async move {
        sleep(ms(3000)).await;
        drop(request);
        Ok(())
    });
    let link = Link::simulated(server, Config::default());
    link.to_client().set_shape(shardwire::testing::Shape::default().rate(1_000_000));
    let holding = tokio::spawn(link.node.call(HOLD, bytes(12 * MIB)).into_future());
    sleep(ms(500)).await;
    let outside = tokio::spawn(link.node.call(ASKS, (5 * MIB + 8, 5 * MIB)).into_future());
    holding.await.unwrap().unwrap();
    let too_large = tokio::spawn(link.node.call(ASKS, (13 * MIB + 8, 13 * MIB)).into_future());
    sleep(ms(500)).await;
    assert!(!outside.is_finished());
    assert_eq!(link.server.stats().send_budget.waiters, 1);
    outside.await.unwrap().unwrap();
    too_large.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn asking_for_a_huge_amount_of_room_leaves_the_books_in_order() {
    let link = Link::simulated(node(Config::default()), Config::default());
    let mut watch = link.node.stream(WATCH, ()).await.unwrap();
    watch.next().await.unwrap().unwrap();
    let reply = link.node.call(ASKS, (usize::MAX, 10)).await;
    assert!(reply.is_ok(), "{:?}", reply.err());
}

#[tokio::test(start_paused = true)]
async fn a_large_waiter_does_not_let_slow_readers_hold_up_small_streams() {
    let config = with_budget(32 * MIB);
    let link = Link::simulated(node(config), Config::default());
    link.node.stream(CHUNKS, vec![100]).await.unwrap().reply().await.unwrap();
    let mut load = JoinSet::new();
    for name in ["a", "b"] {
        load.spawn(slow_peer(&link, name, 200_000).call(GET, (10 * MIB, 50)).into_future());
    }
    sleep(ms(500)).await;
    load.spawn(slow_peer(&link, "c", 1 << 30).call(GET, (10 * MIB, 0)).into_future());
    sleep(ms(11_000)).await;
    let started = Instant::now();
    link.node.stream(CHUNKS, vec![100]).await.unwrap().reply().await.unwrap();
    assert!(started.elapsed() < ms(2000), "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_room_count_against_their_tenant() {
    let budget = Breaker::new(64 * MIB);
    let tenant = budget.child("tenant", MIB);
    let server = node(Config::default().budget(budget)).charge_to(move |_| Some(tenant.clone()));
    let link = Link::simulated(server, Config::default());
    link.node.call(GET, (8 * MIB, 0)).await.unwrap();
    let mut calls = JoinSet::new();
    for _ in 0..100 {
        calls.spawn(
            link.node.call(GET, (8 * MIB, 900)).header("pad", bytes(100 * KIB)).into_future(),
        );
    }
    sleep(ms(100)).await;
    assert!(link.server.budget().used() < 2 * MIB, "{}", link.server.budget().used());
}

#[tokio::test(start_paused = true)]
async fn answers_that_requests_leave_no_room_for_go_one_by_one_and_none_is_dropped() {
    for (held_bytes, answer_bytes) in [(1400 * KIB, 5 * MIB), (2 * MIB, 2 * MIB)] {
        let declared = Action::<(), Bytes>::new("declared").large_answers(answer_bytes);
        let server = node(one_number(4 * MIB))
            .handle(declared, move |(), _| async move { Ok(bytes(answer_bytes)) });
        let link = Link::simulated(server, Config::default());
        link.to_client().set_shape(Shape::default().rate(MIB as u64));
        let _held = link.server.budget().try_reserve(held_bytes).unwrap();
        for answer in join_all((0..4).map(|_| link.node.call(declared, ()).into_future())).await {
            assert_eq!(answer.unwrap().len(), answer_bytes);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_for_the_answer_outside_the_budget_and_counts_on_no_room_from_its_request() {
    const KEEP: Action<Bytes, Bytes> = Action::new("keep").large_answers(1200 * KIB);
    let server = node(one_number(4 * MIB)).handle(KEEP, async |request, _| Ok(request));
    let link = Link::simulated(server, Config::default());
    link.to_client().set_shape(Shape::default().rate(200 * KIB as u64));
    let _held = link.server.budget().try_reserve(2 * MIB).unwrap();
    let outside = tokio::spawn(link.node.call(ASKS, (2 * MIB + 8, 2 * MIB)).into_future());
    sleep(ms(1500)).await;
    link.node.call(KEEP, bytes(1200 * KIB)).await.unwrap();
    outside.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_answer_of_many_pieces_needs_no_more_room_than_its_length_has_reserved() {
    const LIST: Action<(), Vec<Bytes>> = Action::new("list");
    let server = node(one_number(16 * MIB)).handle(LIST, async |(), call| {
        call.reserve_answer(256 * (4096 + 2) + 2).await?;
        let budget = call.budget();
        let all = Vec::from_iter(std::iter::from_fn(|| budget.try_reserve(KIB).ok()));
        tokio::spawn(sleep(ms(100)).map(|()| drop(all)));
        Ok(vec![bytes(4096); 256])
    });
    let link = Link::simulated(server, Config::default());
    assert_eq!(link.node.call(LIST, ()).await.unwrap().len(), 256);
}
