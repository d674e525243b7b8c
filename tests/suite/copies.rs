//! A query outlives copies that are slow, frozen or dead, and counts each shard once.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use futures_util::future::join_all;
use shardwire::search::{
    Attempt, AttemptOutcome, Blocking, BlockingEngine, DataNode, Search, SearchResults, Shard,
    ShardQuery, ShardResult, Total, Wanted,
};
use shardwire::{Bytes, Code, Config, Failure, Server};
use tokio::time::{Instant, sleep};

use crate::support::cluster::{Cluster, Numbers, all, read};
use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(30);
const NEVER: Duration = Duration::from_secs(1000);

/// Each attempt as its second, its node, its shards and its outcome.
fn story(attempts: &[Attempt]) -> Vec<String> {
    let tell = |attempt: &Attempt| {
        let shards: String = attempt.shards().map(|shard| shard.to_string()).collect();
        let outcome = match attempt.outcome() {
            AttemptOutcome::Failed(failure) => failure.code().to_string(),
            other => format!("{other:?}"),
        };
        format!("{}s {} [{shards}] {outcome}", attempt.started().as_secs(), attempt.node())
    };
    attempts.iter().map(tell).collect()
}

fn missing(results: &SearchResults<Numbers>) -> Vec<u32> {
    results.missing().iter().map(|missing| missing.shard().to_u32().unwrap()).collect()
}

/// Shows that each document counts once and can be fetched, and returns the search's story.
async fn assert_whole(search: Search<Numbers>) -> Vec<String> {
    let results = search.timeout(TIMEOUT).await.unwrap();
    assert_eq!((results.total(), results.aggregation().values().sum()), (Total::exact(60), 60));
    assert_eq!(read(results.fetch(vec![9]), &[9]).await.unwrap(), all(60));
    story(results.attempts())
}

async fn with_delays(delays: &[Duration]) -> Cluster {
    let cluster = Cluster::simulated(&[3, 1, 2, 3][..delays.len()], Config::default()).await;
    cluster.nodes.iter().zip(delays).for_each(|(node, &delay)| node.faults().delay = delay);
    cluster
}

/// QRY-8
#[tokio::test(start_paused = true)]
async fn a_copy_that_has_used_a_third_of_the_time_gets_a_backup_and_every_copy_a_turn() {
    let cluster = with_delays(&[NEVER, NEVER, NEVER, Duration::ZERO]).await;
    let two = assert_whole(cluster.search_in(&[&[0, 3]])).await;
    assert_eq!(two, ["0s 0 [0] Cancelled", "10s 3 [0] Answered"]);
    let four = assert_whole(cluster.search_in(&[&[0, 1, 2, 3]])).await;
    assert_eq!(four[3], "22s 3 [0] Answered");
    assert_eq!(cluster.nodes[0].server.stats().calls_cancelled_total, 2);
    cluster.finish().await;
}

/// QRY-8
#[tokio::test(start_paused = true)]
async fn a_backup_that_is_split_over_nodes_wins_only_with_all_its_parts() {
    let cluster = with_delays(&[Duration::from_secs(15), Duration::ZERO, NEVER]).await;
    let search = || cluster.search_in(&[&[0, 1], &[0, 2]]);
    let lost = assert_whole(search()).await;
    assert_eq!(lost, ["0s 0 [01] Answered", "10s 1 [0] Unused", "10s 2 [1] Cancelled"]);
    cluster.nodes[2].faults().delay = Duration::from_secs(1);
    let won = assert_whole(search()).await;
    assert_eq!(won, ["0s 0 [01] Cancelled", "10s 1 [0] Answered", "10s 2 [1] Answered"]);
    cluster.finish().await;
}

/// CTX-2
#[tokio::test(start_paused = true)]
async fn a_node_that_loses_one_attempt_and_wins_another_keeps_just_the_winners_contexts() {
    let cluster = with_delays(&[Duration::from_secs(15), Duration::ZERO, NEVER]).await;
    let search = cluster.search_in(&[&[0, 1], &[0, 2], &[1]]).timeout(TIMEOUT);
    let results = search.await.unwrap();
    settle().await;
    assert_eq!(story(results.attempts())[1..3], ["0s 1 [2] Answered", "10s 1 [0] Unused"]);
    assert_eq!(cluster.nodes[1].data.open_contexts(), 1);
    assert_eq!(read(results.fetch(vec![9]), &[9]).await.unwrap(), all(60));
    drop(results);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_shard_without_another_copy_is_asked_for_apart_from_one_that_hangs() {
    let cluster = with_delays(&[Duration::ZERO; 2]).await;
    cluster.nodes[0].faults().hanging_shards = vec![1];
    let story = assert_whole(cluster.search_in(&[&[0], &[0, 1]])).await;
    assert_eq!(story, ["0s 0 [01] Cancelled", "10s 1 [1] Answered", "10s 0 [0] Answered"]);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_late_answer_that_lacks_a_shard_gives_way_to_its_backup_or_is_completed_by_that_copy() {
    let cluster = with_delays(&[Duration::from_secs(12), Duration::from_secs(5)]).await;
    cluster.nodes[0].faults().failing_shards = vec![1];
    let story = assert_whole(cluster.search_in(&[&[0, 1], &[0, 1]])).await;
    assert_eq!(story, ["0s 0 [01] Unused", "10s 1 [01] Answered", "12s 1 [1] Cancelled"]);
    cluster.nodes[1].faults().hanging_shards = vec![0];
    let story = assert_whole(cluster.search_in(&[&[0, 1], &[0, 1]])).await;
    assert_eq!(story, ["0s 0 [01] Answered", "10s 1 [01] Cancelled", "12s 1 [1] Answered"]);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_silent_node_goes_last_from_its_first_failed_dial_until_one_succeeds() {
    let cluster = with_delays(&[Duration::ZERO; 2]).await;
    cluster.network.node("0").freeze();
    let search = async |number: u64| {
        sleep(Duration::from_millis(100 * number)).await;
        let started = Instant::now();
        cluster.search_in(&[&[0, 1]]).await.unwrap();
        started.elapsed()
    };
    let times = join_all((0..200).map(search)).await;
    assert_eq!(times[51..], [Duration::ZERO; 149], "only the first dial is waited for");

    cluster.network.node("0").thaw();
    search(0).await;
    sleep(Duration::from_secs(2)).await;
    assert_eq!(assert_whole(cluster.search_in(&[&[0, 1]])).await, ["0s 0 [0] Answered"]);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn of_two_copies_that_were_down_the_one_that_is_back_answers_at_once() {
    let cluster = with_delays(&[Duration::ZERO; 2]).await;
    ["0", "1"].iter().for_each(|node| cluster.network.node(node).freeze());
    cluster.search_in(&[&[0, 1]]).await.unwrap_err();
    cluster.network.node("1").thaw();
    let story = assert_whole(cluster.search_in(&[&[0, 1]])).await;
    assert_eq!(story, ["0s 0 [0] Cancelled", "0s 1 [0] Answered"]);
}

#[tokio::test(start_paused = true)]
async fn a_partial_search_does_not_wait_for_a_node_that_is_down_and_sees_it_come_back() {
    for is_silent in [false, true] {
        let cluster = with_delays(&[Duration::ZERO; 2]).await;
        let node = cluster.network.node("1");
        if is_silent {
            node.freeze()
        } else {
            node.refuse_dials()
        }
        let search = || cluster.search_in(&[&[0], &[1]]).allow_partial(true);
        search().await.unwrap();
        for _ in 0..200 {
            let started = Instant::now();
            let results = search().await.unwrap();
            assert_eq!((missing(&results), started.elapsed()), (vec![1], Duration::ZERO));
            assert_eq!(results.missing()[0].failure().code(), Code::UNAVAILABLE);
            sleep(Duration::from_millis(100)).await;
        }
        sleep(Duration::from_secs(60)).await;
        node.thaw();
        node.accept_dials();
        cluster.nodes[1].faults().delay = Duration::from_secs(1);
        cluster
            .network
            .link("coordinator", "1")
            .set_shape(shardwire::testing::Shape::default().delay(Duration::from_millis(10)));
        assert_eq!(missing(&search().await.unwrap()), [0; 0]);
        cluster.finish().await;
    }
}

/// QRY-9
#[tokio::test(start_paused = true)]
async fn a_shard_that_never_finishes_costs_a_partial_search_only_itself() {
    let cluster = with_delays(&[Duration::ZERO]).await;
    cluster.nodes[0].faults().hanging_shards = vec![2];
    let search = || cluster.search_in(&[&[0_usize][..]; 4]).timeout(Duration::from_secs(10));
    let started = Instant::now();
    let results = search().allow_partial(true).await.unwrap();
    assert_eq!((missing(&results), results.total()), (vec![2], Total::exact(45)));
    assert_eq!(results.missing()[0].failure().code(), Code::TIMED_OUT);
    assert_eq!(started.elapsed().as_secs(), 9);

    let started = Instant::now();
    search().await.unwrap_err();
    assert_eq!(started.elapsed().as_secs(), 10, "a whole search gives the shard all its time");
    drop(results);
    cluster.finish().await;
}

/// QRY-9
#[tokio::test]
async fn a_blocking_engine_answers_a_partial_search_without_the_shard_that_blocks() {
    struct Blocks(Mutex<Receiver<()>>);
    impl BlockingEngine for Blocks {
        type Query = Numbers;
        type Context = ();

        fn query(&self, shard: &ShardQuery<Numbers>) -> Result<ShardResult<Numbers>, Failure> {
            if shard.shard().to_u32() == Some(0) {
                self.0.lock().unwrap().recv().ok();
            }
            Ok(ShardResult::new(shard, Total::exact(1)))
        }

        fn fetch(&self, _: &Wanted<'_, Numbers>) -> Result<Option<Bytes>, Failure> {
            Ok(None)
        }
    }
    let (unblock, blocked) = channel();
    let node = DataNode::new(Blocking::new(Blocks(Mutex::new(blocked))));
    let link =
        Link::tcp(node.register(Server::builder(Config::default())), Config::default()).await;
    let shards = (0..20).map(|shard| Shard::new(shard, [link.node.address()]));
    let search = Search::new(&link.client, Numbers::default(), shards).allow_partial(true);
    let results = search.timeout(Duration::from_secs(5)).await.unwrap();
    assert_eq!((missing(&results), results.total()), (vec![0], Total::exact(19)));
    drop((results, unblock));
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn closing_does_not_wait_to_release_on_a_node_that_never_answered() {
    let cluster = with_delays(&[Duration::ZERO; 2]).await;
    cluster.client.remote("0").connect().await.unwrap();
    cluster.network.node("0").freeze();
    assert_whole(cluster.search_in(&[&[0, 1]])).await;
    let started = Instant::now();
    cluster.client.close().await;
    assert!(started.elapsed().as_millis() <= 201, "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_shard_whose_other_copy_is_dead_is_asked_for_apart_from_one_that_hangs() {
    let cluster = with_delays(&[Duration::ZERO; 3]).await;
    cluster.nodes[0].faults().hanging_shards = vec![0];
    cluster.network.node("2").refuse_dials();
    assert_whole(cluster.search_in(&[&[0, 1], &[0, 2]])).await;
}

#[tokio::test(start_paused = true)]
async fn a_shard_that_the_backup_fails_is_asked_for_apart_from_one_that_hangs() {
    let cluster = with_delays(&[Duration::ZERO; 2]).await;
    cluster.nodes[0].faults().hanging_shards = vec![0];
    cluster.nodes[1].faults().failing_shards = vec![1];
    assert_whole(cluster.search_in(&[&[0, 1], &[0, 1]])).await;
}

#[tokio::test(start_paused = true)]
async fn a_partial_search_does_not_lose_a_shard_that_a_backup_has_answered() {
    let cluster = with_delays(&[0, 3].map(Duration::from_secs)).await;
    cluster.nodes[0].faults().hanging_shards = vec![1, 2];
    let search = cluster.search_in(&[&[0, 1], &[0, 1], &[0]]).allow_partial(true);
    let results = search.timeout(TIMEOUT).await.unwrap();
    assert_eq!(missing(&results), [2], "{:#?}", results.attempts());
}

#[tokio::test(start_paused = true)]
async fn a_copy_whose_answer_was_not_used_is_free_for_a_backup() {
    let cluster = with_delays(&[Duration::from_secs(12), Duration::ZERO, NEVER]).await;
    let search = assert_whole(cluster.search_in(&[&[0, 1], &[0, 1], &[0, 2]]));
    let recovering = async {
        cluster.nodes[0].faults().failing_shards = vec![0];
        sleep(Duration::from_secs(13)).await;
        cluster.nodes[0].faults().delay = Duration::ZERO;
    };
    let story = tokio::join!(recovering, search).1;
    assert!(story.contains(&"0s 0 [012] Unused".to_owned()), "{story:?}");
    assert!(story.last().unwrap().ends_with(" 0 [2] Answered"), "{story:?}");
}
