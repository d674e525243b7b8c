//! What a router does for searches on a cluster with slow answers, beside the same without one.
//!
//! It runs on the simulated network, so its times do not depend on the machine.
//! `docs/performance.md` has the method.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use shardwire::search::{
    DataNode, Engine, FetchWindow, Query, Router, Search, Shard, ShardQuery, ShardResult, Sources,
    Total,
};
use shardwire::testing::Network;
use shardwire::{Client, Config, Failure, Server, message};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

const NODES: usize = 30;

/// In the overload, a node works on this many shards at once, which makes 200 searches a second.
const WORKERS: usize = 2;
const CAPACITY: u32 = 200;

message! { struct Count {} }

impl Query for Count {
    type Reducer = ();
    type FetchOptions = ();
}

struct Node {
    workers: Arc<Semaphore>,
    has_stragglers: bool,
    slowdown: AtomicU32,
    shard_queries: AtomicUsize,
}

impl Node {
    async fn work(&self) {
        self.shard_queries.fetch_add(1, Relaxed);
        let is_straggler = self.has_stragglers && fastrand::u8(..100) == 0;
        let millis = if is_straggler { 1000 } else { fastrand::u64(5..=15) };
        let time = Duration::from_millis(millis) * self.slowdown.load(Relaxed);
        let worker = self.workers.clone().acquire_owned().await;
        // Work that has begun is not stopped by a cancellation.
        let working = tokio::spawn(async move {
            sleep(time).await;
            drop(worker);
        });
        working.await.expect("sleeping does not panic");
    }
}

impl Engine for Node {
    type Query = Count;
    type Context = ();

    async fn query(
        &self,
        shards: Vec<ShardQuery<Count>>,
    ) -> Vec<Result<ShardResult<Count>, Failure>> {
        join_all(shards.iter().map(|_| self.work())).await;
        shards.iter().map(|shard| Ok(ShardResult::new(shard, Total::exact(1)))).collect()
    }

    async fn fetch(&self, _: FetchWindow<Count>, _: &mut Sources) -> Result<(), Failure> {
        unreachable!("the searches have no hits")
    }
}

struct Cluster {
    nodes: Vec<DataNode<Node>>,
    client: Client,
    router: Option<Router>,
}

impl Cluster {
    fn new(router: Option<Router>, workers: usize, has_stragglers: bool) -> Self {
        let network = Network::default();
        let start = |index: usize| {
            let workers = Arc::new(Semaphore::new(workers));
            let (slowdown, shard_queries) = (1.into(), 0.into());
            let node = DataNode::new(Node { workers, has_stragglers, slowdown, shard_queries });
            let server = node.register(Server::builder(Config::default())).build();
            network.node(&index.to_string()).serve(&server.expect("the defaults are valid"));
            node
        };
        let client = network.node("coordinator").client(Config::default()).build();
        let client = client.expect("the defaults are valid");
        Self { nodes: (0..NODES).map(start).collect(), client, router }
    }

    fn search(&self) -> Search<Count> {
        let shards = (0..NODES).map(|shard| Shard::new(shard as u32, [shard, (shard + 1) % NODES]));
        self.router.iter().fold(Search::new(&self.client, Count {}, shards), Search::router)
    }

    /// Searches one after the other.
    async fn measure(&self, searches: usize) -> Measured {
        let mut times = Vec::new();
        for _ in 0..searches {
            let started = Instant::now();
            let results = self.search().await.expect("every node answers");
            assert_eq!(results.total(), Total::exact(NODES as u64));
            times.push(started.elapsed());
        }
        times.sort_unstable();
        let per_search = |node: &DataNode<Node>| {
            node.engine().shard_queries.swap(0, Relaxed) as f64 / searches as f64
        };
        let loads = Vec::from_iter(self.nodes.iter().map(per_search));
        Measured {
            median: times[searches / 2],
            p99: times[searches * 99 / 100],
            load: loads.iter().sum::<f64>() / NODES as f64,
            load_of_first: loads[0],
        }
    }
}

/// A load of one is one shard query for each search and node.
struct Measured {
    median: Duration,
    p99: Duration,
    load: f64,
    load_of_first: f64,
}

fn report(phase: &str, Measured { median, p99, load, load_of_first }: Measured) {
    println!(
        "  {phase:<42} median {median:>6.0?}  p99 {p99:>6.0?}  load {load:.3}  on node 0 {load_of_first:.2}"
    );
}

async fn stragglers_and_a_slow_node(router: Option<Router>) {
    let cluster = Cluster::new(router, Semaphore::MAX_PERMITS, true);
    report("5,000 searches", cluster.measure(5000).await);
    cluster.nodes[0].engine().slowdown.store(10, Relaxed);
    report("node 0 ten times slower: the first 100", cluster.measure(100).await);
    report("the next 100", cluster.measure(100).await);
    cluster.nodes[0].engine().slowdown.store(1, Relaxed);
    report("node 0 well again: the first 100", cluster.measure(100).await);
    report("the next 500", cluster.measure(500).await);
}

/// How many searches finish in ten seconds of twice the capacity.
async fn overload(router: Option<Router>, timeout: Duration) -> usize {
    let (cluster, mut searches) = (Cluster::new(router, WORKERS, false), JoinSet::new());
    // The router learns what is usual, and saves up for backups.
    cluster.measure(200).await;
    let mut arrivals = tokio::time::interval(Duration::from_secs(1) / (2 * CAPACITY));
    for _ in 0..10 * 2 * CAPACITY {
        arrivals.tick().await;
        searches.spawn(cluster.search().timeout(timeout).into_future());
    }
    std::iter::from_fn(|| searches.try_join_next())
        .filter(|ended| matches!(ended, Ok(Ok(_))))
        .count()
}

fn simulate<T>(scenario: impl Future<Output = T>) -> T {
    fastrand::seed(1);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime needs nothing of the system").block_on(scenario)
}

fn main() {
    for (name, router) in [("without a router", None), ("with a router", Some(Router::new()))] {
        println!("{name}");
        simulate(stragglers_and_a_slow_node(router));
    }
    for timeout in [60, 3].map(Duration::from_secs) {
        let routers = [Some(Router::new()), Some(Router::new().backup_share(0.0)), None];
        let [hedged, unhedged, plain] = routers.map(|router| simulate(overload(router, timeout)));
        println!(
            "at twice the capacity, with a timeout of {timeout:?}: {hedged} searches finish with hedging, \
             {unhedged} without ({:.3}), and {plain} without a router ({:.3})",
            hedged as f64 / unhedged as f64,
            hedged as f64 / plain as f64,
        );
    }
}
