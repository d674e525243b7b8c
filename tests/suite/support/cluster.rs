//! Data nodes over a small engine whose every answer can be worked out, and made to go wrong.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::TryStreamExt;
use shardwire::search::{
    DataNode, Engine, Fetch, FetchWindow, Fetched, Order, Query, Reducer, Search, SearchError,
    Shard, ShardQuery, ShardResult, SortKey, Sources, Stage, Total,
};
use shardwire::testing::{self, Network};
use shardwire::wire::Version;
use shardwire::{Bytes, Client, Code, Config, Failure, Server, message};
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::recorder::Recorder;
use super::{assert_idle, bytes, until};

message! {
    /// Matches the documents 0 to `documents`, which rank by their number and are dealt out to the
    /// shards in turn.
    #[derive(Clone, Debug, Default)]
    pub struct Numbers {
        pub documents: u32,
        pub shards: u32,
        /// Reducing fails on more buckets than this, unless it is 0. A shard has one of its own.
        pub max_buckets: usize,
        pub fails_at_the_end: bool,
    }
}

impl Query for Numbers {
    type Reducer = Counts;
    /// The sizes of the documents, in turn.
    type FetchOptions = Vec<usize>;
}

pub struct Counts(BTreeMap<u32, u64>, Numbers, Stage);

impl Reducer<Numbers> for Counts {
    type Aggregation = BTreeMap<u32, u64>;

    fn new(query: &Numbers, stage: Stage) -> Self {
        Self(BTreeMap::new(), query.clone(), stage)
    }

    fn add(&mut self, part: Self::Aggregation) -> Result<(), Failure> {
        part.into_iter().for_each(|(bucket, count)| *self.0.entry(bucket).or_default() += count);
        match self.1.max_buckets {
            limit @ 1.. if self.0.len() > limit => {
                Err(Failure::permanent(Code::application(1), "too many buckets"))
            }
            _ => Ok(()),
        }
    }

    fn finish(self) -> Result<Self::Aggregation, Failure> {
        if self.1.fails_at_the_end && self.2 == Stage::Final {
            return Err(Failure::permanent(Code::application(1), "the last step failed"));
        }
        Ok(self.0)
    }
}

#[derive(Default)]
pub struct Faults {
    pub failing_shards: Vec<u32>,
    pub failing_document: Option<u32>,
    pub deleted_document: Option<u32>,
    /// Has every window answered with this many documents, whatever it asks for.
    pub gone_in_each_window: Option<usize>,
    pub keeps_no_context: bool,
    pub reverses_results: bool,
    /// How long a query takes.
    pub delay: Duration,
    /// These never finish, unless the node gives up on them.
    pub hanging_shards: Vec<u32>,
    /// How the failing shards fail, if not by recovering.
    pub failure: Option<fn(&ShardQuery<Numbers>) -> Failure>,
    pub fetch_hangs: bool,
}

#[derive(Default)]
pub struct Toy {
    pub faults: Mutex<Faults>,
    /// Queries wait while this is true.
    pub is_held: watch::Sender<bool>,
    pub queries: AtomicUsize,
    pub documents_read: AtomicUsize,
    /// The most queries that were in their delay at once, each of which holds a clone of `running`.
    pub most_running: AtomicUsize,
    running: Arc<()>,
    /// Every snapshot holds a clone.
    pub snapshots: Arc<()>,
}

impl Engine for Toy {
    type Query = Numbers;
    type Context = Arc<()>;

    async fn query(
        &self,
        shards: Vec<ShardQuery<Numbers>>,
    ) -> Vec<Result<ShardResult<Numbers, Arc<()>>, Failure>> {
        self.queries.fetch_add(1, SeqCst);
        self.is_held.subscribe().wait_for(|is_held| !is_held).await.unwrap();
        let (delay, hanging) = {
            let faults = self.faults.lock().unwrap();
            (faults.delay, faults.hanging_shards.clone())
        };
        if !delay.is_zero() {
            let running = self.running.clone();
            self.most_running.fetch_max(Arc::strong_count(&running) - 1, SeqCst);
            tokio::time::sleep(delay).await;
        }
        let mut given_up = BTreeMap::new();
        for request in
            shards.iter().filter(|request| hanging.contains(&request.shard().to_u32().unwrap()))
        {
            let never = request.in_time(std::future::pending::<Result<(), _>>());
            given_up.insert(request.shard(), never.await.unwrap_err());
        }
        let faults = self.faults.lock().unwrap();
        let answer = |request: &ShardQuery<Numbers>| {
            let (shard, query) = (request.shard().to_u32().unwrap(), request.query());
            if let Some(failure) = given_up.get(request.shard()) {
                return Err(failure.clone());
            }
            if faults.failing_shards.contains(&shard) {
                let recovering =
                    || Failure::temporary(Code::UNAVAILABLE, "the shard is recovering");
                return Err(faults.failure.map_or_else(recovering, |failure| failure(request)));
            }
            let numbers = (shard..query.documents).step_by(query.shards as usize);
            let count = numbers.len() as u64;
            let mut result = ShardResult::new(request, Total::exact(count))
                .with_aggregation([(shard, count)].into());
            for number in numbers.take(request.top()) {
                result.push_with_data(
                    SortKey::new().u64(Some(number.into()), Order::ASCENDING),
                    number.to_be_bytes(),
                    request.params(),
                );
            }
            let result = result
                .with_statistics(request.call().header("trace").unwrap_or_default().to_owned());
            Ok(if faults.keeps_no_context {
                result
            } else {
                result.with_context(self.snapshots.clone())
            })
        };
        if faults.reverses_results {
            return shards.iter().rev().map(answer).collect();
        }
        shards.iter().map(answer).collect()
    }

    async fn fetch(
        &self,
        window: FetchWindow<Numbers, Arc<()>>,
        sources: &mut Sources,
    ) -> Result<(), Failure> {
        if self.faults.lock().unwrap().fetch_hangs {
            std::future::pending::<()>().await;
        }
        let faults = self.faults.lock().unwrap();
        self.documents_read.fetch_add(window.documents().len(), SeqCst);
        if let Some(trace) = window.call().header("trace") {
            window.set_statistics(trace.to_owned());
        }
        if let Some(count) = faults.gone_in_each_window {
            (0..count).for_each(|_| sources.push_gone());
            return Ok(());
        }
        for wanted in window.documents() {
            assert_eq!(wanted.context().is_none(), faults.keeps_no_context);
            let number = u32::from_be_bytes(wanted.doc().try_into().unwrap());
            if Some(number) == faults.failing_document {
                return Err(Failure::temporary(Code::CONNECTION_LOST, "the disk is gone"));
            } else if Some(number) == faults.deleted_document {
                sources.push_gone();
            } else if number % 2 == 0 {
                sources.push(&source(number, window.options()));
            } else {
                sources.push_shared(&source(number, window.options()));
            }
        }
        Ok(())
    }
}

pub fn source(number: u32, sizes: &[usize]) -> Bytes {
    bytes(sizes[number as usize % sizes.len()] + number as usize % 7)
}

pub struct Node {
    pub data: DataNode<Toy>,
    pub server: Server,
    address: Option<String>,
}

impl Node {
    async fn start(config: Config, is_tcp: bool) -> Self {
        let data = DataNode::new(Toy::default());
        let server = data.register(Server::builder(config)).build().unwrap();
        let address = if is_tcp {
            Some(server.listen("127.0.0.1:0").await.unwrap().to_string())
        } else {
            None
        };
        Self { data, server, address }
    }

    pub fn toy(&self) -> &Toy {
        self.data.engine()
    }

    pub fn faults(&self) -> std::sync::MutexGuard<'_, Faults> {
        self.toy().faults.lock().unwrap()
    }

    pub fn holds_nothing(&self) -> bool {
        self.data.open_contexts() == 0 && Arc::strong_count(&self.toy().snapshots) == 1
    }
}

/// Nodes whose addresses are their indexes, and a coordinator that reaches them over TCP or a
/// simulated network.
pub struct Cluster {
    pub nodes: Vec<Arc<Node>>,
    pub client: Client,
    /// These two see nothing over TCP.
    pub network: Network,
    pub recorder: Recorder,
}

pub fn pinned(version: u32) -> Config {
    Config::default().max_version(Version::new(version).unwrap())
}

impl Cluster {
    pub async fn tcp(versions: &[u32], coordinator: Config) -> Self {
        Self::start(versions.iter().copied().map(pinned).collect(), coordinator, true).await
    }

    pub async fn simulated(versions: &[u32], coordinator: Config) -> Self {
        Self::start(versions.iter().copied().map(pinned).collect(), coordinator, false).await
    }

    pub async fn start(configs: Vec<Config>, coordinator: Config, is_tcp: bool) -> Self {
        let mut nodes = Vec::new();
        for config in configs {
            nodes.push(Arc::new(Node::start(config, is_tcp).await));
        }
        let network = Network::default();
        let client = if is_tcp {
            let known = nodes.clone();
            Client::builder(coordinator).dialer(move |index: String| {
                let address = known[index.parse::<usize>().unwrap()].address.clone().unwrap();
                async move {
                    let stream = TcpStream::connect(address).await?;
                    stream.set_nodelay(true).map(|()| stream)
                }
            })
        } else {
            for (index, node) in nodes.iter().enumerate() {
                network.node(&index.to_string()).serve(&node.server);
            }
            network.node("coordinator").client(coordinator)
        };
        Self {
            nodes,
            client: client.build().unwrap(),
            recorder: Recorder::watch(&network),
            network,
        }
    }

    pub fn requests_to_first_node(&self) -> testing::Link {
        self.network.link("coordinator", "0")
    }

    pub fn answers_of_first_node(&self) -> testing::Link {
        self.network.link("0", "coordinator")
    }

    /// A search for all `documents`, over two shards on each node, with one copy of each.
    pub fn search(&self, documents: u32) -> Search<Numbers> {
        self.search_for(Numbers { documents, ..Numbers::default() }, 1)
    }

    /// A shard's further copies are on the nodes after its first.
    pub fn search_for(&self, query: Numbers, copies: usize) -> Search<Numbers> {
        let (nodes, size) = (self.nodes.len(), query.documents as usize);
        let shards = (0..2 * nodes).map(|shard| {
            Shard::new(shard as u32, (0..copies).map(|copy| (shard / 2 + copy) % nodes))
        });
        Search::new(&self.client, Numbers { shards: 2 * nodes as u32, ..query }, shards).size(size)
    }

    /// A search for 60 documents, over shards whose copies are on these nodes.
    pub fn search_in(&self, copies: &[&[usize]]) -> Search<Numbers> {
        let query = Numbers { documents: 60, shards: copies.len() as u32, ..Numbers::default() };
        let shards = (0..).zip(copies).map(|(shard, copies)| Shard::new(shard, *copies));
        Search::new(&self.client, query, shards).size(60)
    }

    pub async fn assert_no_contexts(&self) {
        until("no context is open", || self.nodes.iter().all(|node| node.holds_nothing())).await;
    }

    /// Shows that the contexts go without any help, and that in the end nothing is reserved.
    pub async fn finish(self) {
        self.assert_no_contexts().await;
        self.client.close().await;
        for node in &self.nodes {
            assert_idle(&node.server).await;
        }
        until("the coordinator holds nothing", || self.client.budget().used() == 0).await;
    }
}

pub fn number(fetched: &Fetched) -> u32 {
    u32::from_be_bytes(fetched.hit().doc().try_into().unwrap())
}

/// Reads a fetch, checks each document, and returns their numbers.
pub async fn read(mut fetch: Fetch<Numbers>, sizes: &[usize]) -> Result<Vec<u32>, SearchError> {
    let mut numbers = Vec::new();
    while let Some(fetched) = fetch.try_next().await? {
        assert!(
            fetched.source() == Some(&source(number(&fetched), sizes)),
            "{} is wrong",
            number(&fetched)
        );
        numbers.push(number(&fetched));
    }
    Ok(numbers)
}

/// Runs a search and its fetch.
pub async fn run(search: Search<Numbers>, sizes: &[usize]) -> Result<Vec<u32>, SearchError> {
    let fetch = search.await?.fetch(sizes.to_vec());
    read(fetch, sizes).await
}

pub fn all(documents: u32) -> Vec<u32> {
    (0..documents).collect()
}
