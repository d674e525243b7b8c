//! Named nodes whose documents are numbers, for tests that give each copy its own contents.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use shardwire::search::{
    Abilities, Attempt, DataNode, Engine, FetchWindow, Query, Search, SearchResults, Shard,
    ShardQuery, ShardResult, Sources, Total,
};
use shardwire::testing::Network;
use shardwire::{Client, Code, Config, Failure, Server, ServerBuilder, ShardId, message};
use tokio::time::sleep;

message! {
    /// Matches every document. They rank by their numbers.
    pub struct All {}
}

impl Query for All {
    type Reducer = ();
    type FetchOptions = ();
}

/// An engine that fails the query of a shard that it lacks, and finds its documents gone.
#[derive(Clone, Default)]
pub struct Counting {
    pub shards: BTreeMap<ShardId, Vec<u32>>,
    pub delay: Duration,
    pub keeps_no_context: bool,
    pub unreadable: Option<u32>,
    /// The state of the index. It is a query's context, and the data of its hits.
    pub generation: Arc<AtomicU32>,
}

pub fn holding(shards: impl IntoIterator<Item = (u32, Range<u32>)>) -> Counting {
    let shards = shards.into_iter().map(|(id, docs)| (id.into(), docs.collect())).collect();
    Counting { shards, ..Counting::default() }
}

impl Counting {
    pub fn taking(self, seconds: f64) -> Self {
        Self { delay: secs(seconds), ..self }
    }

    fn query_one(&self, query: &ShardQuery<All>) -> Result<ShardResult<All, u32>, Failure> {
        let Some(docs) = self.shards.get(query.shard()) else {
            return Err(Failure::temporary(Code::UNAVAILABLE, "the shard is recovering"));
        };
        let seen = self.snapshot_of(query).copied().unwrap_or(self.generation.load(SeqCst));
        let mut result = ShardResult::new(query, Total::exact(docs.len() as u64));
        let ids = docs.iter().map(|doc| doc.to_be_bytes());
        let ids = ids.filter(|id| query.after().is_none_or(|after| after.admits(id, id)));
        ids.take(query.top()).for_each(|id| result.push_with_data(id, id, seen.to_be_bytes()));
        Ok(if self.keeps_no_context { result } else { result.with_context(seen) })
    }
}

impl Engine for Counting {
    type Query = All;
    type Context = u32;

    fn abilities(&self) -> Abilities {
        Abilities::CURSORS | Abilities::SNAPSHOTS | Abilities::LISTS
    }

    async fn query(
        &self,
        all: Vec<ShardQuery<All>>,
    ) -> Vec<Result<ShardResult<All, u32>, Failure>> {
        let work = async {
            sleep(self.delay).await;
            Ok(())
        };
        let waited = all[0].in_time(work).await;
        all.iter().map(|query| waited.clone().and_then(|()| self.query_one(query))).collect()
    }

    async fn fetch(&self, window: FetchWindow<All, u32>, out: &mut Sources) -> Result<(), Failure> {
        for wanted in window.documents() {
            if Some(number(wanted.doc())) == self.unreadable {
                return Err(Failure::permanent(Code::INTERNAL, "a bad block"));
            }
            match self.shards.contains_key(wanted.shard()) {
                true => out.push(wanted.doc()),
                false => out.push_gone(),
            }
        }
        Ok(())
    }
}

pub const COORDINATOR: &str = "coordinator";

pub struct Nodes {
    pub network: Network,
    pub client: Client,
    servers: Vec<Server>,
}

impl Nodes {
    pub fn new() -> Self {
        let network = Network::default();
        let client = network.node(COORDINATOR).client(Config::default()).build().unwrap();
        Self { network, client, servers: Vec::new() }
    }

    pub fn add<E: Engine>(&mut self, name: &str, engine: E) -> DataNode<E> {
        self.add_on(name, DataNode::new(engine), Server::builder(Config::default()))
    }

    pub fn add_on<E: Engine>(
        &mut self,
        name: &str,
        data: DataNode<E>,
        server: ServerBuilder,
    ) -> DataNode<E> {
        let server = data.register(server).build().unwrap();
        self.network.node(name).serve(&server);
        self.servers.push(server);
        data
    }

    pub async fn restart(&self, name: &str, engine: Counting) {
        let server = DataNode::new(engine).register(Server::builder(Config::default()));
        self.network.node(name).restart(&server.build().unwrap()).await;
    }

    /// A search of the shards from 0, whose copies are on these nodes.
    pub fn search(&self, copies: &[&[&str]]) -> Search<All> {
        let shards = (0u32..).zip(copies).map(|(id, copies)| Shard::new(id, copies.iter()));
        Search::new(&self.client, All {}, shards)
    }
}

/// Runs `search`, and has `fault` strike so many seconds into it.
pub async fn struck(
    search: Search<All>,
    seconds: f64,
    fault: impl Future<Output = ()>,
) -> SearchResults<All> {
    let (results, ()) = tokio::join!(search.into_future(), async {
        sleep(secs(seconds)).await;
        fault.await;
    });
    results.unwrap_or_else(|error| panic!("{error}{}", story(error.attempts())))
}

pub fn number(doc: &[u8]) -> u32 {
    u32::from_be_bytes(doc.try_into().unwrap())
}

pub fn ids(results: &SearchResults<All>) -> Vec<u32> {
    results.hits().map(|hit| number(hit.doc())).collect()
}

pub fn story(attempts: &[Attempt]) -> String {
    attempts.iter().map(|attempt| format!("\n  {attempt}")).collect()
}

pub fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}
