//! Second rounds, snapshots and pages on nodes that are slow, small or gone.

use std::time::Duration;

use futures_util::TryStreamExt;
use shardwire::search::{DataNode, Router, Search, Shard};
use shardwire::testing::Shape;
use shardwire::{Code, Config, Failure, Server};
use tokio::time::sleep;

use crate::support::cluster::{Cluster, Numbers, all, pinned, read};
use crate::support::shelf::{Book, Library, Shelf};
use crate::support::*;

fn books(count: u32, shard_of: impl Fn(u32) -> u32) -> Vec<Book> {
    let book = |id| Book { shard: shard_of(id), id, values: [Some(id.into()); 3], group: None };
    (0..count).map(book).collect()
}

fn replace_first_node(
    library: &mut Library,
    config: Config,
    change: impl FnOnce(DataNode<Shelf>) -> DataNode<Shelf>,
) {
    let data = change(library.nodes[0].0.clone());
    let server = data.register(Server::builder(config)).build().unwrap();
    library.network.node("0").serve(&server);
    library.nodes[0] = (data, server);
}

#[test]
fn a_second_round_that_fails_while_the_search_seems_doomed_does_not_spin() {
    let (done, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().start_paused(true).build().unwrap().block_on(async {
            let cluster = Cluster::simulated(&[5, 5, 5], pinned(5)).await;
            cluster.nodes[0].faults().delay = Duration::from_secs(12);
            cluster.nodes[1].faults().failing_shards = vec![0];
            cluster.nodes[1].faults().failure = Some(|shard| {
                shard.without_failover(Failure::permanent(Code::INVALID_REQUEST, "no such field"))
            });
            // Node 2 has all the matches that matter, since the fourth shard is not searched.
            let shards = [Shard::new(1000, [0]), Shard::new(0, [0, 1]), Shard::new(1, [2])];
            let query = Numbers { documents: 900, shards: 4, ..Numbers::default() };
            let search = Search::new(&cluster.client, query, shards)
                .size(300)
                .timeout(Duration::from_secs(30))
                .router(&Router::new().hedge_after(Duration::from_millis(50)).backup_share(1e9));
            let (outcome, ()) = tokio::join!(search.into_future(), async {
                sleep(Duration::from_secs(1)).await;
                cluster.network.node("2").crash().await;
            });
            done.send(outcome.map(drop).map_err(|error| error.code())).ok();
        });
    });
    let outcome = ended.recv_timeout(Duration::from_secs(60)).expect("the search never ends");
    // The slow copy answers for the shard that its backup refused, so only the crashed node's is lost.
    assert_eq!(outcome, Err(Code::UNAVAILABLE));
}

#[tokio::test(start_paused = true)]
async fn the_largest_size_does_not_panic() {
    let library = Library::open(books(5, |_| 0), vec![0], &[0], Config::default());
    assert_eq!(library.search().size(usize::MAX).await.unwrap().hits().len(), 5);
}

#[tokio::test(start_paused = true)]
async fn searches_at_a_point_are_charged_and_counted_on_the_node() {
    let mut library = Library::open(books(5, |_| 0), vec![0], &[0], Config::default());
    replace_first_node(&mut library, with_budget(MIB), |data| data.max_contexts(2));
    let point = library.search().keep_snapshots().await.unwrap().point_in_time().unwrap();
    settle().await;
    let (before, mut kept) = (library.nodes[0].1.budget().used(), Vec::new());
    for _ in 0..20 {
        kept.extend(library.search().at(&point).lease(Duration::from_secs(3600)).await.ok());
    }
    settle().await;
    let grown = library.nodes[0].1.budget().used().saturating_sub(before);
    assert_eq!(kept.len(), 1, "{} leases are charged {grown} bytes", kept.len());
    assert!(grown >= 1536, "{} leases are charged {grown} bytes", kept.len());
}

#[tokio::test(start_paused = true)]
async fn a_partial_deep_page_survives_a_hanging_shard() {
    for version in [4, 5] {
        let cluster = Cluster::simulated(&[5, 5, 5, 5], pinned(version)).await;
        cluster.search(10).await.unwrap();
        let slow = Shape::default().delay(Duration::from_millis(30));
        cluster.requests_to_first_node().set_shape(slow);
        cluster.answers_of_first_node().set_shape(slow);
        cluster.nodes[0].faults().hanging_shards = vec![1];
        // Node 0 has the matches, in shard 0. The shards from 5000 have none.
        let shards = [(0, 0), (1, 0), (5000, 1), (5001, 1), (5002, 2), (5003, 2), (5004, 3)];
        let shards = shards.map(|(shard, node): (u32, u32)| Shard::new(shard, [node]));
        let query = Numbers { documents: 4000, shards: 2, ..Numbers::default() };
        let search = Search::new(&cluster.client, query, shards).size(300).allow_partial(true);
        let results = search.timeout(Duration::from_secs(1)).await;
        let results = results.unwrap_or_else(|error| panic!("version {version}: {error}"));
        assert_eq!((results.hits().len(), results.missing().len()), (300, 1));
    }
}

/// No node fails, and none of the held hits can matter.
#[tokio::test(start_paused = true)]
async fn held_hits_that_made_way_do_not_cost_a_slow_node_its_answer() {
    for version in [4, 5] {
        let cluster = Cluster::simulated(&[5, 5], pinned(version)).await;
        let data = cluster.nodes[0].data.clone().max_held_hits_bytes(30_000);
        let server = data.register(Server::builder(Config::default())).build().unwrap();
        cluster.network.node("0").serve(&server);
        cluster.nodes[1].faults().delay = Duration::from_secs(21);
        let deep = || {
            let shards = [Shard::new(0, [1]), Shard::new(5000, [0])];
            let query = Numbers { documents: 9000, shards: 1, ..Numbers::default() };
            let search = Search::new(&cluster.client, query, shards).skip(990);
            search.timeout(Duration::from_secs(30)).into_future()
        };
        for results in futures_util::future::join_all([deep(), deep(), deep()]).await {
            let results = results.unwrap_or_else(|error| panic!("version {version}: {error}"));
            assert_eq!(results.hits().len(), 10);
        }
    }
}

async fn read_all_pages(library: &Library, partial: bool, max_hits: usize) -> usize {
    let (mut pages, mut count) = (library.search().allow_partial(partial).pages(max_hits), 0);
    while let Some(page) = pages.next().await.unwrap_or_else(|it| panic!("after {count}: {it}")) {
        assert!(page.missing().is_empty(), "after {count}: {}", page.missing()[0]);
        count += page.hits().len();
    }
    count
}

#[tokio::test(start_paused = true)]
async fn pages_do_not_outgrow_the_largest_message() {
    let config = Config::default().max_message_bytes(256 * KIB);
    let library = Library::open(books(20_000, |_| 0), vec![0], &[0], config);
    assert_eq!(read_all_pages(&library, false, 4000).await, 20_000);
    assert_eq!(read_all_pages(&library, false, 100_000).await, 20_000);
    let library = Library::open(
        books(20_000, |id| u32::from(id == 0)),
        vec![0, 1],
        &[0, 0],
        Config::default().max_message_bytes(256 * KIB),
    );
    assert_eq!(read_all_pages(&library, true, 100_000).await, 20_000);
}

#[tokio::test(start_paused = true)]
async fn pages_do_not_outgrow_a_node_with_a_smaller_budget() {
    let shard_of = |id| u32::from(id == 0);
    let mut library =
        Library::open(books(80_000, shard_of), vec![0, 1], &[0, 0], Config::default());
    replace_first_node(&mut library, with_budget(MIB), |data| data);
    assert_eq!(read_all_pages(&library, true, 16_000).await, 80_000);
    assert_eq!(read_all_pages(&library, true, 100_000).await, 80_000);
}

#[tokio::test(start_paused = true)]
async fn a_long_fetch_survives_a_long_pause() {
    let config = pinned(5).chunk_bytes(16 * KIB).window_bytes(64 * KIB);
    let cluster = Cluster::simulated(&[5, 5], config).await;
    let mut fetch = cluster.search(60_000).await.unwrap().fetch(vec![0]);
    fetch.try_next().await.unwrap();
    sleep(Duration::from_secs(900)).await;
    assert_eq!(read(fetch, &[0]).await.unwrap(), all(60_000)[1..]);
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_snapshot_does_not_hide_behind_a_missing_copy() {
    let library = Library::open(books(6, |id| id % 2), vec![0, 1], &[0, 0], Config::default());
    library.network.node("1").crash().await;
    let first = library.search().keep_snapshots().allow_partial(true).await.unwrap();
    let error = library.search().at(&first.point_in_time().unwrap()).await.unwrap_err().to_string();
    assert!(error.contains("snapshot") || error.contains("point in time"), "{error}");
}

/// Node 0 answers at once, with hits that cannot matter, and then dies.
#[tokio::test(start_paused = true)]
async fn a_second_round_that_was_never_needed_does_not_fail_the_search() {
    for (version, seconds) in [(4, 11), (5, 9), (5, 11)] {
        let cluster = Cluster::simulated(&[5, 5], pinned(version)).await;
        cluster.nodes[1].faults().delay = Duration::from_secs(seconds);
        let shards = [Shard::new(0, [1]), Shard::new(5000, [0])];
        let query = Numbers { documents: 9000, shards: 1, ..Numbers::default() };
        let search = Search::new(&cluster.client, query, shards).skip(990);
        let search = search.timeout(Duration::from_secs(30)).into_future();
        let (results, ()) = tokio::join!(search, async {
            sleep(Duration::from_secs(1)).await;
            cluster.network.node("0").crash().await;
        });
        results.unwrap_or_else(|error| panic!("version {version}, {seconds} s: {error}"));
    }
}
