//! A fetch that loses its node: other copies, its clock, and going on without.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use shardwire::search::SearchError;
use shardwire::{Code, Config};
use tokio::time::{Instant, sleep, timeout};

use crate::support::cluster::{Cluster, all, number, read};
use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(10);

async fn without_contexts(nodes: usize) -> Cluster {
    let cluster = Cluster::simulated(&[3, 2, 3][..nodes], Config::default()).await;
    cluster.nodes.iter().for_each(|node| node.faults().keeps_no_context = true);
    cluster
}

fn set_reachable(cluster: &Cluster, node: &str, is_reachable: bool) {
    let simulated = cluster.network.node(node);
    if is_reachable {
        simulated.accept_dials()
    } else {
        simulated.refuse_dials()
    }
    if !is_reachable {
        cluster.network.link("coordinator", node).cut();
    }
}

/// FET-6
#[tokio::test(start_paused = true)]
async fn a_fetch_does_not_move_to_a_copy_that_has_failed_the_shard() {
    let cluster = without_contexts(3).await;
    cluster.nodes[0].faults().failing_shards = vec![0];
    let results = cluster.search_in(&[&[0, 1, 2]]).await.unwrap();
    set_reachable(&cluster, "1", false);
    assert_eq!(read(results.fetch(vec![9]), &[9]).await.unwrap(), all(60));
    set_reachable(&cluster, "2", false);
    assert_eq!(read(results.fetch(vec![9]), &[9]).await.unwrap_err().code(), Code::UNAVAILABLE);
    assert_eq!(cluster.nodes[0].toy().documents_read.load(SeqCst), 0);
    drop(results);
    cluster.finish().await;
}

/// FET-6
#[tokio::test(start_paused = true)]
async fn a_fetch_returns_to_a_copy_that_is_back_as_often_as_it_must() {
    let cluster = without_contexts(2).await;
    let mut fetch = cluster.search_in(&[&[0, 1]]).await.unwrap().fetch(vec![MIB]);
    for due in 0..60 {
        if due % 5 == 0 {
            set_reachable(&cluster, "0", due % 10 != 0);
            set_reachable(&cluster, "1", due % 10 == 0);
        }
        assert_eq!(number(&fetch.try_next().await.unwrap().unwrap()), due);
    }
    drop(fetch);
    cluster.finish().await;
}

/// FET-4
#[tokio::test(start_paused = true)]
async fn without_a_context_the_next_copy_serves_what_one_hangs_on_or_cannot_read() {
    let cluster = without_contexts(3).await;
    cluster.nodes[0].faults().fetch_hangs = true;
    cluster.nodes[1].faults().failing_document = Some(31);
    let results = cluster.search_in(&[&[0, 1], &[0, 1, 2]]).timeout(TIMEOUT).await.unwrap();
    assert_eq!(read(results.fetch(vec![9]), &[9]).await.unwrap(), all(60));
    drop(results);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_hung_fetch_times_out_for_a_reader_that_looks_in_now_and_then() {
    let cluster = Cluster::simulated(&[3], Config::default()).await;
    cluster.nodes[0].faults().fetch_hangs = true;
    let mut fetch = cluster.search(5).timeout(TIMEOUT).await.unwrap().fetch(vec![9]);
    let started = Instant::now();
    while timeout(Duration::from_secs(1), fetch.next()).await.is_err() {
        assert!(started.elapsed() < TIMEOUT);
        sleep(Duration::from_secs(3)).await;
    }
    assert_eq!(fetch.collect().await.unwrap_err().code(), Code::TIMED_OUT, "it stays failed");
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_always_comes_back_late_is_not_timed_out() {
    let cluster = Cluster::simulated(&[3], Config::default()).await;
    let mut fetch = cluster.search(3).timeout(TIMEOUT).await.unwrap().fetch(vec![2 * MIB]);
    cluster.network.link("coordinator", "0").cut();
    let mut numbers = Vec::new();
    while numbers.len() < 3 {
        numbers.extend(fetch.try_next().now_or_never().map(|next| number(&next.unwrap().unwrap())));
        sleep(3 * TIMEOUT).await;
    }
    assert_eq!(numbers, all(3));
    drop(fetch);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_partial_fetch_says_of_each_hit_that_it_lacks_why_and_passes_none_off_as_gone() {
    let cluster = Cluster::simulated(&[3, 3], Config::default()).await;
    let results = cluster.search(40).await.unwrap();
    cluster.nodes[0].faults().deleted_document = Some(4);
    cluster.nodes[0].faults().failing_document = Some(1);
    set_reachable(&cluster, "1", false);
    let hits: Vec<_> = results.fetch(vec![9]).allow_partial().try_collect().await.unwrap();
    assert_eq!(hits.len(), 40);
    for (index, hit) in hits.iter().enumerate() {
        let told = match hit {
            Ok(fetched) => Ok((fetched.hit().index(), fetched.source().is_some())),
            Err(missing) => Err((missing.hit().index(), missing.node(), missing.failure().code())),
        };
        let expected = match index % 4 {
            0 => Ok((index, index != 4)),
            1 => Err((index, "0", Code::CONNECTION_LOST)),
            _ => Err((index, "1", Code::UNAVAILABLE)),
        };
        assert_eq!(told, expected);
    }

    let mut failed = results.fetch(vec![9]);
    while failed.try_next().await.is_ok() {}
    let again = failed.allow_partial().next().await;
    assert!(matches!(again, Some(Err(SearchError::Fetch { .. }))), "{again:?}");
    set_reachable(&cluster, "1", true);
    drop((hits, results));
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_fetch_that_waits_for_its_own_budget_does_not_blame_the_node() {
    for version in [2, 3] {
        let cluster = Cluster::simulated(&[version], with_budget(4 * MIB)).await;
        let results = cluster.search(3).timeout(Duration::from_secs(2)).await.unwrap();
        let in_the_way = cluster.client.budget().try_reserve(3 * MIB).unwrap();
        let error = read(results.fetch(vec![2 * MIB]), &[2 * MIB]).await.unwrap_err();
        assert!(matches!(error, SearchError::Coordinator { .. }), "{error}");
        assert!(error.to_string().contains("budget"), "{error}");
        drop((results, in_the_way));
        cluster.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_query_that_waits_for_its_own_budget_does_not_blame_the_node() {
    let cluster = Cluster::simulated(&[3], with_budget(4 * MIB)).await;
    let in_the_way = cluster.client.budget().try_reserve(3 * MIB).unwrap();
    let error = cluster.search(3).timeout(Duration::from_secs(2)).await.unwrap_err();
    assert!(matches!(error, SearchError::Coordinator { .. }), "{error}");
    assert!(error.to_string().contains("this node's budget"), "{error}");
    drop(in_the_way);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_fetch_does_not_return_to_a_copy_that_it_has_given_up() {
    let cluster = without_contexts(3).await;
    cluster.nodes[0].faults().fetch_hangs = true;
    cluster.nodes[1].faults().failing_document = Some(30);
    let results = cluster.search_in(&[&[0, 1, 2]]).timeout(TIMEOUT).await.unwrap();
    let started = Instant::now();
    assert_eq!(read(results.fetch(vec![MIB]), &[MIB]).await.unwrap(), all(60));
    assert_eq!(started.elapsed().as_secs(), 10, "one wait for the copy that hangs");
}

/// FET-4
#[tokio::test(start_paused = true)]
async fn a_fetch_does_not_ask_a_node_again_whose_engine_failed_the_shard() {
    let cluster = without_contexts(3).await;
    cluster.nodes[0].faults().failing_document = Some(0);
    cluster.nodes[1].faults().failing_document = Some(30);
    let mut fetch = cluster.search_in(&[&[0, 1, 2]]).await.unwrap().fetch(vec![MIB]);
    fetch.try_next().await.unwrap();
    cluster.nodes[0].toy().documents_read.store(0, SeqCst);
    while fetch.try_next().await.unwrap().is_some() {}
    assert_eq!(cluster.nodes[0].toy().documents_read.load(SeqCst), 0);
}
