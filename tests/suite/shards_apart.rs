//! What befalls one shard of a node does not befall its others, and each is counted.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, mpsc};

use futures_util::TryStreamExt;
use shardwire::search::{
    Blocking, BlockingEngine, DataNode, Fusion, Search, SearchResults, Shard, ShardQuery,
    ShardResult, Total, Wanted,
};
use shardwire::{Bytes, Code, Config, Failure, Server, ShardId};
use tokio::time::Instant;

use crate::support::MIB;
use crate::support::counting::*;

#[tokio::test(start_paused = true)]
async fn a_search_at_a_point_that_also_keeps_snapshots_sees_that_point() {
    let mut nodes = Nodes::new();
    let node = nodes.add("a", holding([(0, 0..1)]));
    let point = nodes.search(&[&["a"]]).keep_snapshots().await.unwrap().point_in_time().unwrap();
    node.engine().generation.store(1, SeqCst);
    let results = nodes.search(&[&["a"]]).at(&point).keep_snapshots().await.unwrap();
    assert_eq!(number(results.hits().next().unwrap().data()), 0);
}

/// OPT-3. Shard 0's snapshot goes with a restart of "a". Shard 1's is made on "a" after that.
#[tokio::test(start_paused = true)]
async fn one_lost_snapshot_does_not_cost_a_node_its_others() {
    let (mut nodes, engine) = (Nodes::new(), holding([(0, 0..3), (1, 3..6)]));
    nodes.add("a", engine.clone());
    nodes.add("b", holding([(2, 6..9)]).taking(2.0));
    let search = || nodes.search(&[&["a"], &["b", "a"], &["b"]]);
    let first = struck(search().keep_snapshots(), 0.5, nodes.restart("a", engine)).await;
    let results = search().at(&first.point_in_time().unwrap()).allow_partial(true).await.unwrap();
    assert_eq!(ids(&results), Vec::from_iter(3..9));
    assert_eq!(results.missing()[0].failure().code(), Code::CONTEXT_LOST);
}

async fn not_fetched(results: &SearchResults<All>) -> Vec<u32> {
    let all: Vec<_> = results.fetch(()).allow_partial().try_collect().await.unwrap();
    all.into_iter().filter_map(Result::err).map(|it| number(it.hit().doc())).collect()
}

/// FET-4
#[tokio::test(start_paused = true)]
async fn a_fetch_tells_the_shard_7_from_the_shard_named_7() {
    let mut nodes = Nodes::new();
    let shards = BTreeMap::from([(ShardId::from(7), vec![0, 1]), (ShardId::from("7"), vec![2, 3])]);
    let listed = Vec::from_iter(shards.keys().map(|id| Shard::new(id.clone(), ["a"])));
    nodes.add("a", Counting { shards, unreadable: Some(0), ..Counting::default() });
    let results = Search::new(&nodes.client, All {}, listed).await.unwrap();
    assert_eq!(not_fetched(&results).await, [0, 1]);
}

/// Even documents are in shard 0, and odd ones in shard 1. Reading document 1 panics. The query of
/// shard 2 blocks until the channel is closed.
struct Troubled(Mutex<mpsc::Receiver<()>>);

impl BlockingEngine for Troubled {
    type Query = All;
    type Context = ();

    fn query(&self, query: &ShardQuery<All>) -> Result<ShardResult<All>, Failure> {
        let shard = query.shard().to_u32().unwrap();
        if shard == 2 {
            self.0.lock().unwrap().recv().ok();
        }
        let mut result = ShardResult::new(query, Total::exact(3));
        (shard..6).step_by(2).map(u32::to_be_bytes).for_each(|doc| result.push(doc, doc));
        Ok(result)
    }

    fn fetch(&self, wanted: &Wanted<'_, All>) -> Result<Option<Bytes>, Failure> {
        assert_ne!(number(wanted.doc()), 1, "the engine's own bug");
        Ok(Some(Bytes::new()))
    }
}

fn troubled_node() -> (Nodes, mpsc::Sender<()>) {
    let (mut nodes, (blocker, blocked)) = (Nodes::new(), mpsc::channel());
    nodes.add("a", Blocking::new(Troubled(Mutex::new(blocked))));
    (nodes, blocker)
}

#[tokio::test]
async fn a_panic_in_a_blocking_fetch_is_blamed_on_its_own_shard() {
    let (nodes, _blocker) = troubled_node();
    let results = nodes.search(&[&["a"], &["a"]]).await.unwrap();
    assert_eq!(not_fetched(&results).await, [1, 3, 5]);
}

#[tokio::test]
async fn a_blocking_shard_that_was_given_up_leaves_the_healthy_ones_their_turn() {
    let (nodes, blocker) = troubled_node();
    let deepest = |shards| nodes.search(&[&["a"][..]; 3][..shards]).size(usize::MAX);
    let partial = deepest(3).allow_partial(true).timeout(secs(3.0)).await.unwrap();
    assert_eq!(partial.missing().len(), 1);
    deepest(1).timeout(secs(10.0)).await.unwrap();
    drop(blocker);
}

#[tokio::test]
async fn a_blocking_shard_whose_query_was_cancelled_keeps_its_turn_only_for_a_while() {
    let (nodes, blocker) = troubled_node();
    let deepest = |shards| nodes.search(&[&["a"][..]; 3][..shards]).size(usize::MAX);
    assert_eq!(deepest(3).timeout(secs(0.5)).await.unwrap_err().code(), Code::TIMED_OUT);
    deepest(1).timeout(secs(10.0)).await.unwrap();
    drop(blocker);
}

#[tokio::test(start_paused = true)]
async fn queries_of_many_lists_take_turns_even_if_they_want_no_hits() {
    const SHARDS: u32 = 200;
    let (mut nodes, engine) = (Nodes::new(), holding((0..SHARDS).map(|shard| (shard, 0..0))));
    let node = DataNode::new(engine.taking(1.0)).max_query_bytes(MIB);
    nodes.add_on("a", node, Server::builder(Config::default()));
    for (lists, seconds) in [(1, 1), (64, 2)] {
        let search = || {
            let search = nodes.search(&[&["a"][..]; SHARDS as usize]).size(0);
            search.fuse(Fusion::reciprocal_rank(lists)).into_future()
        };
        let started = Instant::now();
        tokio::try_join!(search(), search()).unwrap();
        assert_eq!(started.elapsed().as_secs(), seconds, "{lists} lists");
    }
}
