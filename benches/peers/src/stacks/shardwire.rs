//! shardwire through its public API, with default settings. A fetch is the real search fetch: it
//! sends the id of every hit, and the engine looks each one up.

use anyhow::Result;
use bytes::Bytes;
use futures_util::TryStreamExt;
use shardwire::breaker::Breaker;
use shardwire::search::{
    DataNode, Engine, FetchWindow, Query, Search, SearchResults, Shard, ShardQuery, ShardResult,
    Sources, Total,
};
use shardwire::{Action, Client, Config, Failure, Remote, Server};

use crate::corpus;
use crate::job::{Consumer, Fetch, Peer, REPLY, REQUEST};

const CALL: Action<Bytes, Bytes> = Action::new("bench/call");

shardwire::message! {
    #[derive(Clone, Copy)]
    pub struct Everything {
        hits: usize,
        hit_bytes: usize,
        shards: usize,
    }
}

impl Query for Everything {
    type Reducer = ();
    type FetchOptions = Self;
}

struct InMemory;

impl Engine for InMemory {
    type Query = Everything;
    type Context = ();

    async fn query(
        &self,
        shards: Vec<ShardQuery<Everything>>,
    ) -> Vec<Result<ShardResult<Everything>, Failure>> {
        let answer = |shard: &ShardQuery<Everything>| {
            let Everything { hits, shards, .. } = *shard.query();
            let docs = (shard.shard().to_u32().unwrap_or(0)..hits as u32).step_by(shards);
            let mut result =
                ShardResult::new(shard, Total::exact(docs.len() as u64)).with_context(());
            docs.map(u32::to_be_bytes).for_each(|doc| result.push(doc, doc));
            Ok(result)
        };
        shards.iter().map(answer).collect()
    }

    async fn fetch(
        &self,
        window: FetchWindow<Everything>,
        sources: &mut Sources,
    ) -> Result<(), Failure> {
        let corpus = corpus::get(window.options().hits, window.options().hit_bytes);
        for wanted in window.documents() {
            let number = wanted.doc().try_into().map(u32::from_be_bytes);
            match number.ok().and_then(|number| corpus.hits.get(number as usize)) {
                Some(source) => sources.push_shared(source),
                None => sources.push_gone(),
            }
            if sources.has_enough() {
                break;
            }
        }
        Ok(())
    }
}

pub async fn serve() -> Result<()> {
    let server = Server::builder(Config::default())
        .handle(CALL, |_, _| async { Ok(Bytes::from_static(REPLY)) });
    let server = DataNode::new(InMemory).register(server).build()?;
    println!("{}", server.listen("127.0.0.1:0").await?);
    std::future::pending().await
}

#[derive(Clone)]
pub struct Connection(Client, Remote);

impl Peer for Connection {
    type Prepared = (SearchResults<Everything>, Everything);

    async fn connect(address: &str, count: usize, fetch: Fetch) -> Result<Vec<Self>> {
        let mut config = Config::default();
        if let Some(bytes) = fetch.budget_bytes {
            config = config.budget(Breaker::new(bytes));
        }
        if let Some(bytes) = fetch.window_bytes {
            config = config.window_bytes(bytes);
        }
        // A client has one connection for each address. These share one budget.
        let connection = |_| {
            let client = Client::new(config.clone())?;
            Ok(Self(client.clone(), client.remote(address)))
        };
        (0..count).map(connection).collect()
    }

    async fn call(&mut self) -> Result<usize> {
        Ok(self.1.call(CALL, Bytes::from_static(REQUEST)).await?.len())
    }

    async fn prepare(&mut self, fetch: Fetch) -> Result<Self::Prepared> {
        let query =
            Everything { hits: fetch.hits, hit_bytes: fetch.hit_bytes, shards: fetch.shards };
        let shards = (0..fetch.shards as u32).map(|shard| Shard::new(shard, [self.1.address()]));
        Ok((Search::new(&self.0, query, shards).size(fetch.hits).await?, query))
    }

    async fn fetch(
        &mut self,
        (results, options): &Self::Prepared,
        consumer: &mut Consumer,
    ) -> Result<()> {
        let mut fetch = results.fetch(*options);
        while let Some(fetched) = fetch.try_next().await? {
            if consumer.take(1, fetched.source().map_or(0, <[u8]>::len)) {
                consumer.pause().await;
            }
        }
        Ok(())
    }
}
