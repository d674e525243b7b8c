//! How a router chooses copies, and when it sends backups.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use shardwire::Config;
use shardwire::search::{Attempt, Router};
use tokio::time::sleep;

use crate::support::cluster::Cluster;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

async fn with_delays(delays: &[u64]) -> Cluster {
    let cluster = Cluster::simulated(&vec![3; delays.len()], Config::default()).await;
    cluster.nodes.iter().zip(delays).for_each(|(node, &delay)| node.faults().delay = ms(delay));
    cluster
}

/// Searches one shard that every node has, and returns how many queries each got.
async fn queries(cluster: &Cluster, router: &Router, searches: usize) -> Vec<usize> {
    let copies = Vec::from_iter(0..cluster.nodes.len());
    for _ in 0..searches {
        cluster.search_in(&[&copies]).size(0).router(router).await.unwrap();
    }
    cluster.nodes.iter().map(|node| node.toy().queries.swap(0, SeqCst)).collect()
}

#[tokio::test(start_paused = true)]
async fn equal_copies_share_the_load_and_one_that_is_slow_or_fails_is_only_tried_now_and_then() {
    for is_slow in [true, false] {
        let (cluster, router) = (with_delays(&[10; 3]).await, Router::new());
        assert_eq!(queries(&cluster, &router, 90).await, [30; 3]);
        match is_slow {
            true => cluster.nodes[0].faults().delay = ms(100),
            false => cluster.nodes[0].faults().failing_shards = vec![0],
        }
        let tries = queries(&cluster, &router, 300).await[0];
        assert!((3..=9).contains(&tries), "{tries}");

        *cluster.nodes[0].faults() = Default::default();
        cluster.nodes[0].faults().delay = ms(10);
        queries(&cluster, &router, 100).await;
        assert_eq!(queries(&cluster, &router, 90).await, [30; 3]);
        cluster.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn calls_in_flight_count_against_a_node() {
    let (cluster, router) = (with_delays(&[1000; 2]).await, Router::new());
    let only_there = |_| cluster.search_in(&[&[0]]).router(&router).into_future();
    let either = |_| cluster.search_in(&[&[0, 1]]).router(&router).into_future();
    drop(tokio::join!(biased; join_all((0..20).map(only_there)), join_all((0..10).map(either))));
    assert_eq!(queries(&cluster, &router, 0).await, [20, 10]);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_preferred_copy_is_left_only_when_it_is_far_slower() {
    let (cluster, router) =
        (with_delays(&[10, 20]).await, Router::new().prefer(|node| node == "1"));
    assert_eq!(queries(&cluster, &router, 200).await, [0, 200]);
    cluster.nodes[1].faults().delay = ms(1000);
    assert!(queries(&cluster, &router, 100).await[1] < 10);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn one_slow_node_does_not_change_what_counts_as_late() {
    let (cluster, router) = (with_delays(&[500, 20, 20]).await, Router::new());
    for _ in 0..50 {
        cluster.search_in(&[&[0], &[1], &[2]]).router(&router).await.unwrap();
    }
    cluster.nodes[1].faults().delay = ms(500);
    let results = cluster.search_in(&[&[1, 2]]).router(&router).await.unwrap();
    let backup = &results.attempts()[1];
    assert!(backup.is_backup());
    assert!((ms(25)..ms(30)).contains(&backup.started()), "{backup}");
    drop(results);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn backups_keep_to_their_share_when_every_answer_is_late() {
    for (share, expected) in [(0.05, 20), (0.0, 0), (f64::INFINITY, 400)] {
        let cluster = with_delays(&[100; 2]).await;
        let router = Router::new().hedge_after(ms(10)).backup_share(share);
        let backups = queries(&cluster, &router, 400).await.iter().sum::<usize>() - 400;
        assert!((expected..=expected + 1).contains(&backups), "{backups} for {share}");
        assert_eq!(cluster.client.stats().hedges_total, backups as u64);
        cluster.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_third_of_the_time_earns_a_free_backup_unless_the_other_copy_is_as_slow_just_then() {
    let (cluster, router) = (with_delays(&[2000; 2]).await, Router::new().backup_share(0.0));
    let backups_after = async |pause| {
        sleep(pause).await;
        let search = cluster.search_in(&[&[0, 1], &[1, 0]]).timeout(ms(3000)).router(&router);
        search.await.unwrap().attempts().iter().filter(|&one| Attempt::is_backup(one)).count()
    };
    let under_load = join_all((0..60).map(|search| backups_after(ms(100) * search))).await;
    assert_eq!(under_load[20..], [0; 40]);

    cluster.nodes[0].faults().delay = ms(60_000);
    cluster.nodes[1].faults().delay = ms(10);
    assert_eq!(backups_after(ms(5000)).await, 1);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn two_preferred_copies_that_are_far_slower_are_left() {
    let (cluster, router) =
        (with_delays(&[10, 10, 10]).await, Router::new().prefer(|node| node != "2"));
    // The router knows all three.
    for _ in 0..10 {
        cluster.search_in(&[&[0], &[1], &[2]]).size(0).router(&router).await.unwrap();
    }
    cluster.nodes[..2].iter().for_each(|node| node.faults().delay = ms(1000));
    queries(&cluster, &router, 50).await;
    let asked = queries(&cluster, &router, 100).await;
    assert!(asked[2] > 80, "{asked:?}");
}

#[tokio::test(start_paused = true)]
async fn a_preferred_copy_that_always_fails_is_left() {
    let (cluster, router) =
        (with_delays(&[10, 60]).await, Router::new().prefer(|node| node == "0"));
    queries(&cluster, &router, 20).await;
    cluster.nodes[0].faults().failing_shards = vec![0];
    queries(&cluster, &router, 50).await;
    let asked = queries(&cluster, &router, 200).await;
    assert!(asked[0] < 20, "{asked:?}");
}

#[tokio::test(start_paused = true)]
async fn one_shards_slow_copy_does_not_cost_another_shard_its_free_backup() {
    let (cluster, router) = (with_delays(&[60_000, 900, 0]).await, Router::new().backup_share(0.0));
    let search = cluster.search_in(&[&[0, 1], &[0, 2], &[1]]).timeout(ms(3000)).router(&router);
    let results = search.await.unwrap();
    let backup = results.attempts().iter().find(|attempt| attempt.is_backup()).unwrap();
    assert_eq!((backup.node(), backup.started().as_secs()), ("2", 1));
}
