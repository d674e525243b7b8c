//! What a failed search says, and how much.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use shardwire::search::{Fusion, SearchError, ShardFailure, ShardQuery};
use shardwire::{Code, Config, Failure};

use crate::support::cluster::{Cluster, Numbers, all};
use crate::support::counting::Nodes;

fn failed(error: &SearchError) -> &[ShardFailure] {
    let SearchError::Shards { failed, .. } = error else { panic!("{error}") };
    failed
}

async fn failing(
    nodes: usize,
    shards: u32,
    failure: fn(&ShardQuery<Numbers>) -> Failure,
) -> Cluster {
    let cluster = Cluster::simulated(&vec![3; nodes], Config::default()).await;
    for node in &cluster.nodes {
        node.faults().failing_shards = all(shards);
        node.faults().failure = Some(failure);
    }
    cluster
}

#[tokio::test(start_paused = true)]
async fn each_copy_keeps_its_own_failure_and_none_is_asked_after_the_deadline() {
    let cluster = failing(2, 1, |_| Failure::permanent(Code::NOT_FOUND, "no such shard")).await;
    cluster.nodes[0].toy().is_held.send_replace(true);
    let error = cluster.search_in(&[&[0, 1]]).timeout(Duration::from_secs(3)).await.unwrap_err();
    let copies = failed(&error)[0].copies().map(|(node, failure)| (node, failure.code()));
    assert_eq!(Vec::from_iter(copies), [("1", Code::NOT_FOUND), ("0", Code::TIMED_OUT)]);
    assert!(error.is_temporary(), "the slow copy may answer next time");
    assert!(
        error.to_string().starts_with("no such shard (shard 0 failed on 1). Also, "),
        "{error}"
    );
    assert_eq!(error.attempts().len(), 2);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn the_cause_comes_first_and_once_however_many_shards_share_it() {
    let cluster =
        failing(2, 300, |_| Failure::temporary(Code::UNAVAILABLE, "the disk is full")).await;
    let error = cluster.search_in(&[&[0_usize, 1][..]; 300]).await.unwrap_err();
    assert_eq!(
        Failure::from(error).message(),
        "the disk is full (shard 0, shard 1, shard 2, shard 3, shard 4, shard 5, shard 6, shard 7 \
         and 292 more failed on 0, 1)"
    );
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_error_holds_little_text_however_many_shards_fail_in_their_own_words() {
    let own_words = |shard: &ShardQuery<_>| {
        Failure::temporary(Code::BLOCKED, format!("{:1000}", shard.shard().to_string()))
    };
    let cluster = failing(1, 5000, own_words).await;
    let error = cluster.search_in(&[&[0_usize][..]; 5000]).await.unwrap_err();
    let failures =
        failed(&error).iter().flat_map(|shard| [shard.failure(), shard.copies().next().unwrap().1]);
    let of_attempts = error.attempts()[0].failed_shards().map(|(_, failure)| failure);
    let texts: BTreeSet<_> = (failures.chain(of_attempts))
        .inspect(|failure| {
            assert_eq!((failure.code(), failure.is_temporary()), (Code::BLOCKED, true))
        })
        .map(|failure| (failure.message().as_ptr(), failure.message().len()))
        .collect();
    let text_bytes: usize = texts.iter().map(|&(_, length)| length).sum();
    assert_eq!(failed(&error).len(), 5000);
    assert!(text_bytes < 150_000, "{text_bytes}");
    assert!(error.to_string().len() < 5000, "{error}");
    cluster.finish().await;
}

/// QRY-7
#[tokio::test(start_paused = true)]
async fn a_query_that_is_wrong_on_every_copy_is_tried_on_one() {
    let wrong = |shard: &ShardQuery<_>| {
        shard.without_failover(Failure::permanent(Code::INVALID_REQUEST, "bad syntax"))
    };
    let cluster = failing(3, 2, wrong).await;
    let error = cluster.search_in(&[&[0, 2], &[1, 2]]).await.unwrap_err();
    assert_eq!(error.to_string(), "bad syntax (shard 0, shard 1 failed on 0, 1)");
    assert_eq!(cluster.nodes[2].toy().queries.load(SeqCst), 0);
    cluster.finish().await;
}

#[test]
fn an_error_whose_text_is_cut_says_that_it_is() {
    let failure =
        Failure::permanent(Code::INTERNAL, "é".repeat(600)).with_detail("a", "x".repeat(1472));
    assert_eq!(failure.message(), "é".repeat(510) + "…");
    assert_eq!(failure.detail("a").unwrap(), "x".repeat(1020) + "…");
    let almost_full = Failure::permanent(Code::INTERNAL, "").with_detail("a", "x".repeat(1020));
    assert_eq!(almost_full.with_detail("b", "long").detail("b"), None);
}

#[tokio::test(start_paused = true)]
async fn the_one_shard_that_is_lost_keeps_its_cause_after_others_have_failed_over() {
    let cluster = Cluster::simulated(&[3, 3], Config::default()).await;
    cluster.nodes[0].faults().failing_shards = all(100);
    cluster.nodes[0].faults().failure = Some(|shard| {
        Failure::temporary(Code::UNAVAILABLE, format!("shard {} is recovering", shard.shard()))
    });
    cluster.nodes[1].faults().failing_shards = vec![99];
    cluster.nodes[1].faults().failure =
        Some(|_| Failure::permanent(Code::INTERNAL, "segment 7 is corrupt"));
    let error = cluster.search_in(&[&[0_usize, 1][..]; 100]).await.unwrap_err();
    assert!(error.to_string().contains("segment 7 is corrupt"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn absurdly_many_lists_are_refused_before_they_are_allocated() {
    let fusion = Fusion::reciprocal_rank(usize::MAX);
    let error = Nodes::new().search(&[&["a"]]).fuse(fusion).await.unwrap_err();
    assert_eq!(error.code(), Code::INVALID_REQUEST);
}
