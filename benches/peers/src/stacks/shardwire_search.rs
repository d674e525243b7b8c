//! Whole searches on shardwire's `Search` and `DataNode`, with default settings.

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use shardwire::search::{
    DataNode, Engine, FetchWindow, Query, Search, Shard, ShardQuery, ShardResult, Sources, Total,
};
use shardwire::{Client, Config, Failure, Server};

use super::shardwire::accept_all;
use crate::index::{self, MATCHES, NODES, PAGE_HITS};
use crate::job::{Coordinator, Setup};

shardwire::message! {
    pub struct Term {
        number: usize,
    }
}

impl Query for Term {
    type Reducer = ();
    type FetchOptions = ();
}

struct Node {
    shard: usize,
}

impl Engine for Node {
    type Query = Term;
    type Context = ();

    async fn query(
        &self,
        shards: Vec<ShardQuery<Term>>,
    ) -> Vec<Result<ShardResult<Term>, Failure>> {
        let answer = |shard: &ShardQuery<Term>| {
            let mut result = ShardResult::new(shard, Total::exact(MATCHES as u64)).with_context(());
            for found in index::best(shard.query().number, self.shard, shard.top()) {
                result.push(found.key.to_be_bytes(), found.doc.to_be_bytes());
            }
            Ok(result)
        };
        shards.iter().map(answer).collect()
    }

    async fn fetch(&self, window: FetchWindow<Term>, sources: &mut Sources) -> Result<(), Failure> {
        for wanted in window.documents() {
            match wanted.doc().try_into().ok().map(u32::from_be_bytes).and_then(index::document) {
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

pub async fn serve(setup: Setup) -> Result<()> {
    let mut nodes = Vec::new();
    for (shard, listener) in setup.link.listen(NODES)?.into_iter().enumerate() {
        let server = DataNode::new(Node { shard }).register(Server::builder(Config::default()));
        nodes.push(accept_all(server.build()?, listener));
    }
    try_join_all(nodes).await.map(drop)
}

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    shards: Vec<Shard>,
}

impl Coordinator for Cluster {
    async fn connect(addresses: &[&str], _: Setup) -> Result<Self> {
        let shards = (0..).zip(addresses).map(|(shard, address)| Shard::new(shard, [address]));
        Ok(Self { client: Client::new(Config::default())?, shards: shards.collect() })
    }

    async fn search(
        &mut self,
        number: usize,
        skip: usize,
        check: &mut (impl FnMut(&[u8]) + Send),
    ) -> Result<()> {
        let search = Search::new(&self.client, Term { number }, self.shards.clone());
        let mut fetch = search.skip(skip).size(PAGE_HITS).await?.fetch(());
        while let Some(fetched) = fetch.try_next().await? {
            check(fetched.source().context("a document is gone")?);
        }
        Ok(())
    }
}
