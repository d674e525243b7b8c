//! What searches count against a node's limits, and against a coordinator's.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use shardwire::breaker::Breaker;
use shardwire::search::{DataNode, Search, Shard, Total};
use shardwire::{Config, Server};
use tokio::time::Instant;

use crate::support::cluster::{Cluster, Numbers, Toy};
use crate::support::*;

/// CTX-1
#[tokio::test(start_paused = true)]
async fn only_contexts_that_are_kept_count_against_the_limit() {
    let node = DataNode::new(Toy::default()).max_contexts(4);
    let link =
        Link::simulated(node.register(Server::builder(Config::default())), Config::default());
    for (size, total) in [(0, 50), (4, 50), (5, 40)] {
        let shards = (0..5).map(|shard| Shard::new(shard, ["server"]));
        let query = Numbers { documents: 50, shards: 5, ..Numbers::default() };
        let results =
            Search::new(&link.client, query, shards).size(size).allow_partial(true).await.unwrap();
        assert_eq!((results.total(), results.hits().len()), (Total::exact(total), size));
        drop(results);
        settle().await;
    }
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn queries_take_turns_by_the_size_of_their_answers() {
    // A quarter of the budget holds 65,536 hits by the estimate.
    for (skip, at_once) in [(999_990, 1), (9990, 6), (0, 30)] {
        let cluster = Cluster::start(vec![with_budget(16 * MIB)], Config::default(), false).await;
        cluster.nodes[0].faults().delay = Duration::from_millis(1500);
        let search = |_| cluster.search_in(&[&[0]]).skip(skip).size(10).into_future();
        join_all((0..30).map(search)).await.into_iter().for_each(|results| drop(results.unwrap()));
        assert_eq!(cluster.nodes[0].toy().most_running.load(SeqCst), at_once, "skip {skip}");
        cluster.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn other_queries_go_on_beside_a_line_of_huge_ones() {
    let cluster = Cluster::start(vec![with_budget(16 * MIB)], Config::default(), false).await;
    cluster.nodes[0].faults().delay = Duration::from_secs(1);
    let search = |size| cluster.search_in(&[&[0]]).size(size).into_future();
    let huge: Vec<_> = (0..10).map(|_| tokio::spawn(search(1_000_000))).collect();
    settle().await;
    let started = Instant::now();
    search(10_000).await.unwrap();
    assert_eq!(started.elapsed().as_secs(), 1);
    drop(join_all(huge).await);
    cluster.finish().await;
}

#[test]
fn shares_of_child_budgets_come_out_of_their_parents_allowance() {
    let node = Breaker::new(64 * MIB);
    let take = || Vec::from_iter((0..50).map(|_| node.child("tenant", 64 * MIB).share(8 * MIB)));
    for _ in 0..2 {
        let shares = take();
        assert_eq!(shares[0].bytes(), 8 * MIB);
        assert!(shares.iter().map(|share| share.bytes()).sum::<usize>() <= 16 * MIB);
    }
}

#[test]
fn shares_that_earlier_ones_have_left_nothing_borrow_equal_parts_and_give_them_back() {
    let budget = Breaker::new(256 * MIB);
    for _ in 0..2 {
        let mut shares = Vec::from_iter((0..2000).map(|_| budget.share(256 * KIB)));
        assert!(shares[1999].bytes() < 2 * KIB);
        shares.iter_mut().for_each(|share| share.grow());
        let least_bytes = shares.iter().map(|share| share.bytes()).min();
        assert_eq!(least_bytes, Some(48 * MIB / 2000));
        assert!(shares.iter().map(|share| share.bytes()).sum::<usize>() <= (64 + 48) * MIB);
    }
}
