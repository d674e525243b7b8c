//! The freshness gate.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardwire::replica::{CHECKPOINT, Checkpoint, Gate, PrimaryState, Reason, Report};
use shardwire::{Action, Code, Config, Server};
use tokio::time::Instant;

use crate::support::Link;

const TERM: u64 = 2;

/// Each shard's primary and replica.
type Copies = Arc<Mutex<Vec<(PrimaryState, Checkpoint)>>>;

fn at(version: u64) -> Checkpoint {
    Checkpoint::new(TERM, version)
}

fn gate(shards: &[(PrimaryState, Checkpoint)]) -> (Link, Gate, Copies) {
    let copies = Copies::new(Mutex::new(shards.to_vec()));
    let (primaries, replicas) = (copies.clone(), copies.clone());
    let server = Server::builder(Config::default()).handle(CHECKPOINT, move |request, _| {
        std::future::ready(Ok(primaries.lock().unwrap()
            [request.shard().to_u32().unwrap() as usize]
            .0
            .clone()))
    });
    let link = Link::simulated(server, Config::default());
    let gate = Gate::new(move |shard| {
        std::future::ready(Ok(replicas.lock().unwrap()[shard.to_u32().unwrap() as usize].1.clone()))
    });
    let gate = (0..shards.len() as u32)
        .fold(gate, |gate, shard| gate.shard(shard, link.node.clone(), TERM));
    (link, gate, copies)
}

async fn verdict(primary: PrimaryState, replica: Checkpoint) -> Option<Reason> {
    let (link, gate, _) = gate(&[(primary, replica)]);
    let report = gate.check().await;
    assert_eq!(gate.pass().await.is_ok(), report.is_current());
    link.finish().await;
    report.shards()[0].reason().cloned()
}

/// REP-1
#[tokio::test]
async fn a_replica_that_never_got_the_latest_checkpoint_is_behind() {
    assert!(matches!(verdict(PrimaryState::blocked(at(8), 0), at(7)).await, Some(Reason::Behind)));
    for version in [8, 9] {
        assert!(verdict(PrimaryState::blocked(at(8), 0), at(version)).await.is_none());
    }
}

/// REP-1
#[tokio::test]
async fn another_term_on_either_side_is_not_known_to_be_current() {
    for (primary, replica) in [(1, 2), (3, 2), (2, 1), (2, 3), (1, 1), (3, 3)] {
        let reason = verdict(
            PrimaryState::blocked(Checkpoint::new(primary, 8), 0),
            Checkpoint::new(replica, 99),
        )
        .await;
        assert!(matches!(reason, Some(Reason::OtherTerm)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_times_out_names_each_shard_and_how_to_check_again() {
    let blocked = PrimaryState::blocked(at(8), 0);
    let (link, gate, _) =
        gate(&[(blocked.clone(), at(7)), (blocked, at(8)), (PrimaryState::writable(at(3)), at(3))]);
    let started = Instant::now();
    assert!(gate.pass().await.unwrap_err().to_string().contains("; try again when they have"));
    assert_eq!(started.elapsed(), Duration::ZERO);
    let error = gate
        .wait(Duration::from_secs(30))
        .recheck_command("engine status")
        .pass()
        .await
        .unwrap_err();
    assert_eq!(started.elapsed(), Duration::from_secs(30));
    assert_eq!(
        error.to_string(),
        "not every replica is known to be current; check again with `engine status`; \
         shard 0: the replica is behind (primary: term 2 version 8, replica: term 2 version 7); \
         shard 2: the primary still takes writes (primary: term 2 version 3, replica: term 2 version 3)"
    );
    link.finish().await;
}

/// REP-1
#[tokio::test]
async fn a_primary_that_is_away_writable_or_ahead_of_its_checkpoint_proves_nothing() {
    assert!(matches!(
        verdict(PrimaryState::writable(at(8)), at(8)).await,
        Some(Reason::WritesNotBlocked)
    ));
    assert!(matches!(
        verdict(PrimaryState::blocked(at(8), 1), at(8)).await,
        Some(Reason::UncoveredWrites)
    ));
    let (link, gate, _) = gate(&[(PrimaryState::blocked(at(8), 0), at(8))]);
    let gate = gate.wait(Duration::ZERO);
    gate.pass().await.unwrap();
    link.server.abort().await;
    let error = gate.pass().await.unwrap_err();
    assert!(
        matches!(error.report().shards()[0].reason(), Some(Reason::PrimaryUnknown(_))),
        "an old answer is not trusted"
    );
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn the_gate_passes_when_the_replica_catches_up_and_not_at_the_deadline() {
    let (link, gate, copies) = gate(&[(PrimaryState::blocked(at(8), 0), at(7))]);
    let (gate, started) = (gate.wait(Duration::from_secs(600)), Instant::now());
    let catch_up = async {
        tokio::time::sleep(Duration::from_secs(5)).await;
        copies.lock().unwrap()[0].1 = at(8);
    };
    assert!(tokio::join!(gate.pass(), catch_up).0.unwrap().is_current());
    assert!((5000..=5251).contains(&started.elapsed().as_millis()));
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_is_never_read_is_not_known_to_be_current() {
    let (link, ..) = gate(&[(PrimaryState::blocked(at(8), 0), at(8))]);
    let gate = Gate::new(|_| std::future::pending()).shard(0, link.node.clone(), TERM);
    let gate = gate.timeout(Duration::from_secs(2));
    let report = tokio::time::timeout(Duration::from_secs(3), gate.check()).await.unwrap();
    assert!(!report.is_current());
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_gate_without_shards_does_not_pass() {
    let (link, gate, _) = gate(&[]);
    let started = Instant::now();
    let error = gate.wait(Duration::from_secs(60)).pass().await.unwrap_err();
    assert!(error.to_string().contains("no shards"), "{error}");
    assert!(started.elapsed().is_zero(), "{error}");
    assert!(!shardwire::Failure::from(error).is_temporary());
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_is_passed_on_keeps_its_advice_however_many_replicas_are_behind() {
    let (link, gate, _) = gate(&vec![(PrimaryState::blocked(at(8), 0), at(7)); 200]);
    let refusal = gate.recheck_command("GET /replicas").pass().await.unwrap_err();
    assert!(refusal.to_string().ends_with("; and 192 more"), "{refusal}");
    assert_eq!(refusal.report().shards().len(), 200);
    let failure = shardwire::Failure::from(refusal);
    assert!(failure.message().contains("GET /replicas"), "{failure}");
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_gate_keeps_to_its_wait_however_many_shards_hang() {
    let server = shardwire::Server::builder(shardwire::Config::default())
        .handle(shardwire::replica::CHECKPOINT, |_, _| std::future::pending());
    let (link, started) = (Link::simulated(server, shardwire::Config::default()), Instant::now());
    let gate = Gate::new(|_| std::future::pending()).wait(Duration::from_secs(5));
    let gate = (0..1024).fold(gate, |gate, shard| gate.shard(shard, link.node.clone(), TERM));
    let refusal = gate.pass().await.unwrap_err();
    assert_eq!(started.elapsed().as_secs(), 5);
    let shards = refusal.report().shards();
    assert!(shards.iter().map(|report| report.shard().to_u32().unwrap()).eq(0..1024));
    assert!(shards[1023].to_string().contains("before it was asked"), "{}", shards[1023]);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_node_can_serve_the_report_with_each_shards_lag_and_uncovered_writes() {
    const FRESHNESS: Action<(), Report> = Action::new("freshness");
    let (_primaries, gate, _) = gate(&[
        (PrimaryState::blocked(at(8), 0), at(9)),
        (PrimaryState::blocked(at(8), 4), at(5)),
        (PrimaryState::writable(at(8)), Checkpoint::new(1, 5)),
    ]);
    let checked = gate.check().await;
    let server = Server::builder(Config::default())
        .handle(FRESHNESS, move |(), _| std::future::ready(Ok(checked.clone())));
    let link = Link::simulated(server, Config::default());
    let report = link.node.call(FRESHNESS, ()).await.unwrap();
    let figures = report.shards().iter().map(|shard| (shard.lag(), shard.uncovered_writes()));
    assert_eq!(Vec::from_iter(figures), [(Some(0), Some(0)), (Some(3), Some(4)), (None, None)]);
    assert!(matches!(report.shards()[1].reason(), Some(Reason::UncoveredWrites)));
}

#[tokio::test(start_paused = true)]
async fn a_gate_sends_its_headers_and_charges_its_own_budget() {
    let server = Server::builder(Config::default()).handle(CHECKPOINT, |_, call| {
        let version = call.header("version").map_or(0, |text| text.parse().unwrap());
        std::future::ready(Ok(PrimaryState::blocked(at(version), 0)))
    });
    let link = Link::simulated(server, Config::default());
    let gate = || Gate::new(|_| std::future::ready(Ok(at(5)))).shard(0, link.node.clone(), TERM);
    assert_eq!(gate().header("version", "7").check().await.shards()[0].lag(), Some(2));
    let report = gate().budget(&link.client.budget().child("gate", 1)).check().await;
    let Some(Reason::PrimaryUnknown(failure)) = report.shards()[0].reason() else { panic!() };
    assert!([Code::OVER_BUDGET, Code::TOO_LARGE].contains(&failure.code()), "{failure}");
}
