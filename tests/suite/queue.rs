//! The rules for streams that wait for room, each under the load that needs it.

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use shardwire::breaker::{Breaker, Charged};
use shardwire::{Bytes, Code, Config, Failure, Streaming};
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

const WAIT: Duration = Breaker::DEFAULT_WAIT;

fn link(limit: usize) -> Link {
    Link::simulated(service(Config::default()), with_budget(limit))
}

async fn open(link: &Link, sizes: &[usize]) -> Streaming<Bytes, usize> {
    link.node.stream(CHUNKS, sizes.to_vec()).await.unwrap()
}

/// One message of a stream that is charged to `budget`, and how long it took.
async fn message(
    link: &Link,
    budget: &Breaker,
    size: usize,
) -> (Result<Charged<Bytes>, Failure>, Duration) {
    let started = Instant::now();
    let mut stream = link.node.stream(CHUNKS, vec![size]).budget(budget).await.unwrap();
    (stream.next().await.unwrap(), started.elapsed())
}

#[tokio::test(start_paused = true)]
async fn idle_streams_leave_room_for_a_large_message() {
    let link = link(16 * MIB);
    let mut idle = Vec::new();
    for _ in 0..100 {
        idle.push(open(&link, &[120 * KIB; 20]).await);
    }
    settle().await;
    assert_eq!(message(&link, link.client.budget(), 7 * MIB).await.0.unwrap().len(), 7 * MIB);
    drop(idle);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn busy_streams_leave_room_for_a_single_reply() {
    let link = link(16 * MIB);
    let busy = (0..40).map(|_| async {
        let held = message(&link, link.client.budget(), MIB).await.0.unwrap();
        sleep(Duration::from_secs(1)).await;
        drop(held);
    });
    let reply = async {
        settle().await;
        assert!(link.client.budget().used() > 11 * MIB);
        link.node.call(BYTES, 3 * MIB).await.unwrap().len()
    };
    assert_eq!(tokio::join!(join_all(busy), reply).1, 3 * MIB);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_thousand_healthy_streams_are_served_in_order_however_long_the_line() {
    let link = link(8 * MIB);
    link.node.connect().await.unwrap();
    let streams = (0..1000).map(|_| async {
        let (held, waited) = message(&link, link.client.budget(), 150 * KIB).await;
        sleep(Duration::from_secs(1)).await;
        held.map(|_| waited)
    });
    let waits: Vec<_> = join_all(streams).await.into_iter().collect::<Result<_, _>>().unwrap();
    assert!(waits.is_sorted());
    assert!(waits[999] > 2 * WAIT);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_in_a_trip_and_room_that_a_trip_made_restarts_nobodys() {
    let link = link(16 * MIB);
    let budget = link.client.budget();
    let in_the_way = budget.try_reserve(7 * MIB).unwrap();
    let freed_by_trip = budget.try_reserve(4 * MIB).unwrap();
    let late = |size| {
        let link = &link;
        async move {
            sleep(WAIT / 2).await;
            message(link, budget, size).await
        }
    };
    let first = async {
        let tripped = message(&link, budget, 6 * MIB).await;
        drop(freed_by_trip);
        tripped
    };
    let (first, second, third) = tokio::join!(first, late(3 * MIB), late(4 * MIB));
    let failure = first.0.unwrap_err();
    assert_eq!((failure.code(), failure.is_temporary(), first.1), (Code::OVER_BUDGET, true, WAIT));
    assert!(second.0.is_ok());
    assert!(third.0.is_err());
    assert_eq!((second.1, third.1), (WAIT / 2, WAIT));
    drop((in_the_way, second));
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_does_not_fit_holds_up_later_ones_for_a_tenth_of_the_wait() {
    let link = link(16 * MIB);
    let budget = link.client.budget();
    let in_the_way = budget.try_reserve(8 * MIB).unwrap();
    let (large, small) =
        tokio::join!(message(&link, budget, 6 * MIB), message(&link, budget, 200 * KIB));
    assert_eq!((large.0.is_err(), small.0.is_ok(), small.1), (true, true, WAIT / 10));
    drop((in_the_way, small));
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_full_child_budget_with_waiters_does_not_delay_its_sibling() {
    let link = link(64 * MIB);
    let [full, sibling] = ["a", "b"].map(|name| link.client.budget().child(name, 4 * MIB));
    let in_the_way = full.try_reserve(3 * MIB).unwrap();
    let waiters = join_all((0..10).map(|_| message(&link, &full, MIB)));
    let (waiters, served) = tokio::join!(waiters, message(&link, &sibling, MIB));
    assert_eq!((served.0.is_ok(), served.1), (true, Duration::ZERO));
    assert!(
        waiters
            .iter()
            .all(|(waited, _)| waited.as_ref().unwrap_err().detail("budget") == Some("a"))
    );
    drop((in_the_way, served));
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn abandoned_waiters_are_passed_over_and_can_come_back() {
    let link = link(16 * MIB);
    let in_the_way = link.client.budget().try_reserve(12 * MIB).unwrap();
    let mut abandoned = Vec::new();
    for _ in 0..50 {
        let mut stream = open(&link, &[MIB]).await;
        timeout(Duration::from_millis(1), stream.next()).await.unwrap_err();
        abandoned.push(stream);
    }
    drop(in_the_way);
    let (bystander, waited) = message(&link, link.client.budget(), 7 * MIB).await;
    assert!(bystander.is_ok(), "{waited:?}");
    assert!(waited < WAIT / 100, "{waited:?}");
    drop(bystander);
    sleep(3 * WAIT).await;
    assert!(link.client.budget().used() < MIB);
    for stream in abandoned {
        assert_eq!(*stream.reply().await.unwrap(), 1);
    }
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_only_looks_in_now_and_then_is_not_starved() {
    let link = link(4 * MIB);
    let busy = (0..6).map(|_| async {
        loop {
            let held = message(&link, link.client.budget(), MIB).await.0.unwrap();
            sleep(Duration::from_millis(70)).await;
            drop(held);
        }
    });
    let polling = async {
        settle().await;
        let mut stream = open(&link, &[MIB]).await;
        while stream.next().now_or_never().map(|chunk| chunk.unwrap().unwrap()).is_none() {
            sleep(Duration::from_millis(333)).await;
        }
    };
    tokio::select! {
        _ = join_all(busy) => unreachable!(),
        served = timeout(WAIT, polling) => served.unwrap(),
    }
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn small_collectors_wait_their_turn() {
    let link = link(4 * MIB);
    let collectors = (0..200).map(|_| async {
        let collected = link.node.stream(CHUNKS, vec![300 * KIB]).collect().await?;
        sleep(Duration::from_millis(100)).await;
        Ok::<_, Failure>((collected.chunks.len(), *collected.reply))
    });
    assert!(join_all(collectors).await.into_iter().all(|collected| collected.unwrap() == (1, 1)));
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_collector_that_cannot_fit_trips_at_once_and_stalls_no_bystander() {
    let link = link(16 * MIB);
    let started = Instant::now();
    let collector = async { link.node.stream(CHUNKS, vec![MIB; 20]).collect().await.unwrap_err() };
    let bystander = async {
        settle().await;
        message(&link, link.client.budget(), 2 * MIB).await.0.map(drop)
    };
    let (failure, bystander) = tokio::join!(collector, bystander);
    assert_eq!((failure.code(), bystander), (Code::TOO_LARGE, Ok(())));
    assert!(started.elapsed() < WAIT / 100);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_waits_for_room_is_delayed_and_not_refused() {
    let link = link(4 * MIB);
    let in_the_way = link.client.budget().try_reserve(3 * MIB).unwrap();
    assert_eq!(link.node.call(BYTES, 2 * MIB).await.unwrap_err().code(), Code::OVER_BUDGET);
    let make_room = async {
        sleep(WAIT / 2).await;
        drop(in_the_way);
    };
    let waiting = link.node.call(BYTES, 2 * MIB).wait_for_room(KIB).into_future();
    assert_eq!(tokio::join!(waiting, make_room).0.unwrap().len(), 2 * MIB);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_wait_without_end_holds_others_up_no_longer_than_the_default_one() {
    let budget = Breaker::with_wait(8 * MIB, Duration::MAX);
    let link =
        Link::simulated(service(Config::default()), Config::default().budget(budget.clone()));
    let in_the_way = budget.try_reserve(3 * MIB).unwrap();
    let small = async {
        settle().await;
        let (received, took) = timeout(WAIT, message(&link, &budget, MIB)).await.unwrap();
        drop((received.unwrap(), in_the_way));
        took
    };
    let (large, took) = tokio::join!(message(&link, &budget, 5 * MIB), small);
    assert!(large.0.is_ok(), "{took:?}");
    assert!(took < WAIT / 9, "{took:?}");
    drop(large);
    link.finish().await;
}
