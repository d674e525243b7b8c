//! Whole searches on tuned tonic: a query of every node, a k-way merge, a fetch from the nodes that
//! have a hit on the page, and releases that the search does not wait for.
//!
//! It has no deadlines, leases, retries or checks of its answers, and its keys and ids are numbers.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use futures_util::future::{join_all, try_join_all};
use tokio::sync::Semaphore;
use tonic::service::Routes;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use self::generated::data_node_client::DataNodeClient;
use self::generated::data_node_server::{DataNode, DataNodeServer};
use self::generated::{
    FetchRequest, FetchResponse, Hit, QueryRequest, QueryResponse, ReleaseRequest, Released,
};
use super::Stack;
use super::transports::{Http2, Transport};
use crate::index::{self, MATCHES, Match, NODES, PAGE_HITS};
use crate::job::{Coordinator, Setup};

mod generated {
    include!(concat!(env!("OUT_DIR"), "/search.rs"));
}

/// So that releases cannot fall behind, and go unmeasured.
const MOST_UNRELEASED: usize = 64;

struct Node {
    has_columns: bool,
    contexts: Mutex<HashSet<u64>>,
}

#[tonic::async_trait]
impl DataNode for Node {
    async fn query(
        &self,
        request: Request<QueryRequest>,
    ) -> Result<Response<QueryResponse>, Status> {
        let QueryRequest { search, shard, term, top } = request.into_inner();
        self.contexts.lock().unwrap().insert(search);
        let best = index::best(term as usize, shard as usize, top as usize).iter();
        let mut response = QueryResponse { total: MATCHES as u64, ..QueryResponse::default() };
        if self.has_columns {
            response.keys = best.clone().map(|found| found.key).collect();
            response.docs = best.map(|found| found.doc).collect();
        } else {
            response.hits = best.map(|&Match { key, doc }| Hit { key, doc }).collect();
        }
        Ok(Response::new(response))
    }

    async fn fetch(
        &self,
        request: Request<FetchRequest>,
    ) -> Result<Response<FetchResponse>, Status> {
        let FetchRequest { search, docs } = request.into_inner();
        if !self.contexts.lock().unwrap().contains(&search) {
            return Err(Status::not_found("the context is gone"));
        }
        let sources = docs.into_iter().map(|doc| index::document(doc).cloned().unwrap_or_default());
        Ok(Response::new(FetchResponse { sources: sources.collect() }))
    }

    async fn release(
        &self,
        request: Request<ReleaseRequest>,
    ) -> Result<Response<Released>, Status> {
        self.contexts.lock().unwrap().remove(&request.into_inner().search);
        Ok(Response::new(Released {}))
    }
}

pub async fn serve(setup: Setup) -> Result<()> {
    let serve = |listener| {
        let node =
            Node { has_columns: setup.stack == Stack::TonicColumns, contexts: Mutex::default() };
        Http2::<true>::serve(listener, Routes::new(DataNodeServer::new(node)))
    };
    try_join_all(setup.link.listen(NODES)?.into_iter().map(serve)).await.map(drop)
}

#[derive(Clone)]
pub struct Cluster {
    nodes: Vec<DataNodeClient<Channel>>,
    last_search: Arc<AtomicU64>,
    unreleased: Arc<Semaphore>,
}

impl Coordinator for Cluster {
    async fn connect(addresses: &[&str], setup: Setup) -> Result<Self> {
        let mut nodes = Vec::new();
        for address in addresses {
            let channels = Http2::<true>::connect(address, 1, setup).await?;
            nodes.extend(channels.into_iter().map(DataNodeClient::new));
        }
        let unreleased = Arc::new(Semaphore::new(MOST_UNRELEASED));
        Ok(Self { nodes, last_search: Arc::default(), unreleased })
    }

    async fn search(
        &mut self,
        term: usize,
        skip: usize,
        check: &mut (impl FnMut(&[u8]) + Send),
    ) -> Result<()> {
        let permit = self.unreleased.clone().acquire_owned().await?;
        let search = self.last_search.fetch_add(1, Relaxed);
        let (term, top) = (term as u32, (skip + PAGE_HITS) as u32);
        let mut queries = Vec::with_capacity(NODES);
        for (shard, node) in (0..).zip(&mut self.nodes) {
            queries.push(node.query(QueryRequest { search, shard, term, top }));
        }
        let page = merge(&try_join_all(queries).await?, skip);

        let (mut fetches, mut place_of) = (Vec::with_capacity(NODES), [0; NODES]);
        for (shard, node) in self.nodes.iter_mut().enumerate() {
            let docs = Vec::from_iter(page.iter().filter(|hit| hit.0 == shard).map(|hit| hit.1));
            if !docs.is_empty() {
                place_of[shard] = fetches.len();
                fetches.push(node.fetch(FetchRequest { search, docs }));
            }
        }
        let fetched = try_join_all(fetches).await?;
        let mut sources = Vec::from_iter(fetched.iter().map(|from| from.get_ref().sources.iter()));
        for (shard, _) in page {
            check(sources[place_of[shard]].next().context("a document is missing")?);
        }

        let mut nodes = self.nodes.clone();
        tokio::spawn(async move {
            let mut releases = Vec::with_capacity(NODES);
            for node in &mut nodes {
                releases.push(node.release(ReleaseRequest { search }));
            }
            join_all(releases).await;
            drop(permit);
        });
        Ok(())
    }
}

/// The shard and the id of each hit on the page.
fn merge(answers: &[Response<QueryResponse>], skip: usize) -> Vec<(usize, u32)> {
    let head = |shard: usize, place: usize| {
        let QueryResponse { hits, keys, docs, .. } = answers[shard].get_ref();
        let found = match hits.get(place) {
            Some(hit) => (hit.key, hit.doc),
            None => (*keys.get(place)?, *docs.get(place)?),
        };
        Some(Reverse((found.0, shard, found.1, place)))
    };
    let mut heads = BinaryHeap::from_iter((0..answers.len()).filter_map(|shard| head(shard, 0)));
    let ranked = std::iter::from_fn(|| {
        let mut best = heads.peek_mut()?;
        let Reverse((_, shard, doc, place)) = *best;
        match head(shard, place + 1) {
            Some(next) => *best = next,
            None => drop(PeekMut::pop(best)),
        }
        Some((shard, doc))
    });
    ranked.skip(skip).take(PAGE_HITS).collect()
}
