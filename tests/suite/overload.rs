//! Overload refuses calls, says why, and ends nothing else.

use std::time::Duration;

use futures_util::future::join_all;
use shardwire::breaker::Breaker;
use shardwire::frame::{Flags, Kind};
use shardwire::testing::Shape;
use shardwire::{Action, Code, Config, Failure};
use tokio::time::sleep;

use crate::support::script::{Script, request};
use crate::support::*;

const NAP: Action<(), ()> = Action::new("nap");

fn napping(config: Config) -> shardwire::ServerBuilder {
    service(config).handle(NAP, |(), _| async {
        sleep(Duration::from_secs(3)).await;
        Ok(())
    })
}

fn number(failure: &Failure, name: &str) -> usize {
    failure.detail(name).unwrap().parse().unwrap()
}

/// CALL-3
#[tokio::test(start_paused = true)]
async fn a_burst_far_beyond_the_budget_is_refused_call_by_call_and_counted() {
    let shape = Shape::default().rate(10_000_000).buffer_bytes(16 * KIB);
    let link = Link::shaped(napping(with_budget(MIB)), Config::default(), shape);
    let calls = (0..20_000).map(|_| tokio::spawn(link.node.call(NAP, ()).into_future()));
    let ends = join_all(calls).await.into_iter().map(Result::unwrap);
    let refusals: Vec<_> = ends.filter_map(Result::err).collect();
    assert!((15_000..19_900).contains(&refusals.len()), "{}", refusals.len());
    for refusal in &refusals {
        assert_eq!((refusal.code(), refusal.never_ran()), (Code::OVER_BUDGET, true), "{refusal}");
    }
    assert_eq!(link.network.connections_total(), 1);
    for stats in [link.server.stats(), link.client.stats()] {
        let counted = (stats.calls_total, stats.calls_failed_total, stats.calls_refused_total);
        assert_eq!(counted, (20_000, refusals.len() as u64, refusals.len() as u64));
    }
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn one_peers_flood_leaves_room_for_another_peers_call() {
    let link = Link::simulated(napping(with_budget(4 * MIB)), Config::default());
    let flood: Vec<_> =
        (0..3000).map(|_| tokio::spawn(link.node.call(NAP, ()).into_future())).collect();
    sleep(Duration::from_secs(1)).await;
    assert!(link.server.stats().calls_refused_total > 0);
    let other = link.network.node("other").client(Config::default()).build().unwrap();
    assert_eq!(*other.remote("server").call(ECHO, bytes(KIB)).await.unwrap(), bytes(KIB));
    other.close().await;
    join_all(flood).await;
    link.finish().await;
}

#[test]
fn refusals_that_the_budget_cannot_pay_for_are_still_delivered() {
    let mut script = Script::listener(Config::default());
    let mut full = vec![script.budget.try_reserve(4 * MIB / 128 * 126).unwrap()];
    // Essential calls take all the rest, and the others are of a thousand lengths.
    let essential = |call| request(call, "a", None, &()).with_flags(Flags::ESSENTIAL);
    script.send((1..=30).map(essential));
    script.send((31..=5000).map(|call| request(call, "a", None, &bytes(call as usize % 1000))));
    let admitted = script.requests();
    assert!(script.budget.used() > 4 * MIB - 512);

    let refused = script.sent_kinds();
    let expected = (admitted.len() as u64 + 1..=5000).map(|call| (Kind::Failure, call));
    assert_eq!(refused, expected.collect::<Vec<_>>());
    script.assert_open();
    full.clear();
}

/// CALL-3
#[tokio::test(start_paused = true)]
async fn the_numbers_of_a_refusal_show_that_it_did_not_fit() {
    let link = Link::simulated(service(with_budget(16 * MIB)), Config::default());
    let never = link.node.call(ECHO, bytes(15 * MIB + MIB / 2)).await.unwrap_err();
    assert_eq!((never.code(), number(&never, "limit")), (Code::TOO_LARGE, 16 * MIB));
    assert!(number(&never, "wanted") > number(&never, "allowed"), "{never:?}");

    let in_the_way = link.server.budget().try_reserve(10 * MIB).unwrap();
    let later = link.node.call(ECHO, bytes(5 * MIB + MIB / 2)).await.unwrap_err();
    assert_eq!(later.code(), Code::OVER_BUDGET);
    assert!(number(&later, "wanted") + number(&later, "used") > number(&later, "allowed"));
    drop(in_the_way);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_request_that_only_idle_connections_keep_out_is_refused_for_now() {
    let link =
        Link::simulated(service(Config::default().budget(Breaker::new(MIB))), Config::default());
    let idle =
        [(); 24].map(|()| link.network.node("idle").client(Config::default()).build().unwrap());
    for client in &idle {
        client.remote("server").connect().await.unwrap();
    }
    let failure = link.node.call(ECHO, bytes(850 * KIB)).await.unwrap_err();
    assert_eq!((failure.code(), failure.is_temporary()), (Code::OVER_BUDGET, true));
    join_all(idle.iter().map(|client| client.close())).await;
    settle().await;
    link.node.call(ECHO, bytes(850 * KIB)).await.unwrap();
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn many_streams_of_small_chunks_do_not_keep_a_listener_from_reading() {
    let shape = Shape::default().rate(1_000_000).buffer_bytes(16 * KIB);
    let link = Link::shaped(service(with_budget(4 * MIB)), Config::default(), shape);
    let mut unread = Vec::new();
    for _ in 0..100 {
        unread.push(link.node.stream(CHUNKS, vec![2 * KIB; 100]).await.unwrap());
    }
    sleep(Duration::from_secs(1)).await;
    link.node.call(BYTES, 1).timeout(Duration::from_secs(1)).await.unwrap();
    drop(unread);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn refusals_by_the_callers_own_budget_are_counted() {
    let link = Link::simulated(service(Config::default()), with_budget(MIB));
    link.node.connect().await.unwrap();
    let ends = join_all((0..2000).map(|_| link.node.call(BYTES, 1).into_future())).await;
    let is_refusal = |end: &Failure| end.code() == Code::OVER_BUDGET && end.never_ran();
    let refused = ends.into_iter().filter_map(Result::err).filter(is_refusal).count();
    assert!(refused > 1000, "{refused}");
    assert_eq!(link.client.stats().calls_refused_total, refused as u64);
}
