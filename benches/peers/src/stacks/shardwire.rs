//! shardwire through its public API, with default settings. A fetch is the real search fetch: it
//! sends the id of every hit, and the engine looks each one up.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use bytes::Bytes;
use futures_util::TryStreamExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use shardwire::breaker::Breaker;
use shardwire::search::{
    DataNode, Engine, FetchWindow, Query, Search, SearchResults, Shard, ShardQuery, ShardResult,
    Sources, Total,
};
use shardwire::{
    Action, Client, Code, Compression, Config, EndedCall, Failure, Remote, Server, UploadAction,
};
use tokio::net::TcpListener;

use super::Stack;
use crate::corpus;
use crate::job::{Consumer, Fetch, Peer, REPLY, REQUEST, Setup};

const CALL: Action<Bytes, Bytes> = Action::new("bench/call");
const UPLOAD: UploadAction<(), Bytes, usize> = UploadAction::new("bench/upload");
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

fn add_up(call: &EndedCall<'_>) {
    static BYTES: AtomicU64 = AtomicU64::new(0);
    BYTES.fetch_add(call.sent_bytes(), Ordering::Relaxed);
}

fn config(stack: Stack) -> Result<Config> {
    if stack != Stack::Metrics {
        return Ok(Config::default());
    }
    PrometheusBuilder::new().install_recorder()?;
    Ok(Config::default().export_metrics())
}

pub fn client_config(setup: Setup) -> Result<Config> {
    let (mut config, fetch) = (config(setup.stack)?, setup.job.fetch());
    if fetch.may_compress || setup.stack == Stack::ShardwireAuto {
        config = config.compression(Compression::Auto);
    }
    if let Some(bytes) = fetch.budget_bytes {
        config = config.budget(Breaker::new(bytes));
    }
    if let Some(bytes) = fetch.window_bytes {
        config = config.window_bytes(bytes);
    }
    Ok(config)
}

pub async fn serve(setup: Setup) -> Result<()> {
    let server = Server::builder(config(setup.stack)?)
        .handle(CALL, |_, _| async { Ok(Bytes::from_static(REPLY)) })
        .handle_upload(UPLOAD, |(), chunks, _| {
            chunks.try_fold(0, async |bytes, chunk| Ok(bytes + chunk.len()))
        });
    let server = match setup.stack {
        Stack::Intercepted => server.intercept(|call| {
            let is_known = call.header("authorization") == Some(TOKEN);
            call.insert_extension(is_known);
            is_known.then_some(()).ok_or_else(|| Failure::permanent(Code::DENIED, "no token"))
        }),
        Stack::Observed => server.observe(add_up),
        _ => server,
    };
    accept_all(DataNode::new(InMemory).register(server).build()?, setup.link.listen_once()?).await
}

pub async fn accept_all(server: Server, listener: TcpListener) -> Result<()> {
    loop {
        let (stream, address) = listener.accept().await?;
        server.accept(stream, address.to_string()).await;
    }
}

#[derive(Clone)]
pub struct Connection(Client, Remote);

impl Peer for Connection {
    type Prepared = (SearchResults<Everything>, Everything);

    async fn connect(address: &str, count: usize, setup: Setup) -> Result<Vec<Self>> {
        let config = client_config(setup)?;
        // A client has one connection for each address. These share one budget.
        let connection = |_| {
            let client = Client::builder(config.clone());
            let client = match setup.stack {
                Stack::Intercepted => client.intercept(|call| {
                    call.add_header("authorization", TOKEN);
                    Ok(())
                }),
                Stack::Observed => client.observe(add_up),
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

    async fn upload(&mut self, chunks: &'static [Bytes]) -> Result<usize> {
        let mut upload = self.1.upload(UPLOAD, ()).await?;
        for chunk in chunks {
            upload.send(chunk.clone()).await?;
        }
        Ok(*upload.finish().await?)
    }
}
