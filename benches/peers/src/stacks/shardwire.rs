//! shardwire through its public API, with default settings. A fetch is the real search fetch: it
//! sends the id of every hit, and the engine looks each one up.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use bytes::Bytes;
use metrics_exporter_prometheus::PrometheusBuilder;
use shardwire::breaker::Breaker;
use shardwire::search::{
    DataNode, Engine, FetchWindow, Query, Search, SearchResults, Shard, ShardQuery, ShardResult,
    Sources, Total,
};
use shardwire::{Action, Client, Code, Config, EndedCall, Failure, Remote, Server};

use crate::corpus;
use crate::job::{Consumer, Fetch, Peer, REPLY, REQUEST};

const CALL: Action<Bytes, Bytes> = Action::new("bench/call");
const TOKEN: &str = "Bearer 0123456789abcdef0123456789abcdef";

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

/// What both sides have around each call.
#[derive(Clone, Copy, PartialEq)]
pub enum Hook {
    /// The client adds a token, and the server checks it and inserts a value.
    Interceptor,
    /// Each side adds up the bytes.
    Observer,
    /// Each side exports to Prometheus's recorder.
    Metrics,
}

/// That of this process, if it has one.
pub static HOOK: OnceLock<Hook> = OnceLock::new();

fn add_up(call: &EndedCall<'_>) {
    static BYTES: AtomicU64 = AtomicU64::new(0);
    BYTES.fetch_add(call.sent_bytes(), Ordering::Relaxed);
}

fn config() -> Result<Config> {
    if HOOK.get() != Some(&Hook::Metrics) {
        return Ok(Config::default());
    }
    PrometheusBuilder::new().install_recorder()?;
    Ok(Config::default().export_metrics())
}

pub fn client_config(fetch: Fetch) -> Result<Config> {
    let mut config = config()?;
    if let Some(bytes) = fetch.budget_bytes {
        config = config.budget(Breaker::new(bytes));
    }
    if let Some(bytes) = fetch.window_bytes {
        config = config.window_bytes(bytes);
    }
    Ok(config)
}

pub async fn serve() -> Result<()> {
    let server =
        Server::builder(config()?).handle(CALL, |_, _| async { Ok(Bytes::from_static(REPLY)) });
    let server = match HOOK.get() {
        Some(Hook::Interceptor) => server.intercept(|call| {
            let is_known = call.header("authorization") == Some(TOKEN);
            call.insert(is_known);
            is_known.then_some(()).ok_or_else(|| Failure::permanent(Code::DENIED, "no token"))
        }),
        Some(Hook::Observer) => server.observe(add_up),
        _ => server,
    };
    let server = DataNode::new(InMemory).register(server).build()?;
    println!("{}", server.listen("127.0.0.1:0").await?);
    std::future::pending().await
}

#[derive(Clone)]
pub struct Connection(Client, Remote);

impl Peer for Connection {
    type Prepared = (SearchResults<Everything>, Everything);

    async fn connect(address: &str, count: usize, fetch: Fetch) -> Result<Vec<Self>> {
        let config = client_config(fetch)?;
        // A client has one connection for each address. These share one budget.
        let connection = |_| {
            let client = Client::builder(config.clone());
            let client = match HOOK.get() {
                Some(Hook::Interceptor) => client.intercept(|call| {
                    call.add_header("authorization", TOKEN);
                    Ok(())
                }),
                Some(Hook::Observer) => client.observe(add_up),
                _ => client,
            };
            let client = client.build()?;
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
        while let Some(batch) = fetch.next_batch().await? {
            for hit in batch.iter() {
                if consumer.take(1, hit.source().map_or(0, <[u8]>::len)) {
                    consumer.pause().await;
                }
            }
        }
        Ok(())
    }
}
