//! Runs a plain blocking engine shard by shard, off the I/O threads.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::{Engine, FetchWindow, ShardQuery, ShardResult, Sources, Wanted};
use crate::failure::{Code, Failure};
use crate::rpc::CallContext;
use crate::search::{Abilities, Query};

/// A search engine that blocks, and sees one shard or one document at a time.
///
/// Serve it as `DataNode::new(Blocking::new(engine))`.
pub trait BlockingEngine: Send + Sync + 'static {
    /// The application's query.
    type Query: Query;
    /// A shard's snapshot, kept from query to fetch and then dropped, or `()`.
    type Context: Send + Sync + 'static;

    /// Queries one shard. Long work should poll `shard.call().is_cancelled()`.
    ///
    /// # Errors
    /// If the shard cannot answer. The coordinator then tries another copy, unless the failure
    /// is marked [to be tried on none](ShardQuery::without_failover).
    fn query(
        &self,
        shard: &ShardQuery<Self::Query>,
    ) -> Result<ShardResult<Self::Query, Self::Context>, Failure>;

    /// What it does beyond plain searches. Default: nothing.
    fn abilities(&self) -> Abilities {
        Abilities::NONE
    }

    /// The context of an earlier query, which the query of `shard` is to see in place of the shard's
    /// present state. The fetch gets the same, whatever context this query's result has.
    ///
    /// Only an engine with [`Abilities::SNAPSHOTS`] ever gets one. Call this, and do not override it.
    fn snapshot_of<'a>(&self, shard: &'a ShardQuery<Self::Query>) -> Option<&'a Self::Context> {
        shard.snapshot()
    }

    /// Reads one document's source, or gives `None` if it is gone.
    ///
    /// # Errors
    /// If it cannot be read. That ends the fetch.
    fn fetch(
        &self,
        wanted: &Wanted<'_, Self::Query, Self::Context>,
    ) -> Result<Option<Bytes>, Failure>;
}

/// Makes an [`Engine`] of a [`BlockingEngine`], which then runs on tokio's blocking threads.
///
/// In a search that may be partial, it gives up on shards that do not finish
/// [in time](ShardQuery::in_time).
#[derive(Debug)]
pub struct Blocking<E> {
    engine: Arc<E>,
    parallel_shards: usize,
}

impl<E: BlockingEngine> Blocking<E> {
    /// Wraps `engine`.
    pub fn new(engine: E) -> Self {
        Self { engine: Arc::new(engine), parallel_shards: 4 }
    }

    /// How many shards of one query run at once. Zero counts as one. Default: 4.
    ///
    /// A shard that blocks keeps its place, so this many of them hold up the rest of their query.
    #[must_use]
    pub fn parallel_shards(mut self, count: usize) -> Self {
        self.parallel_shards = count.max(1);
        self
    }

    /// The engine within.
    pub fn get_ref(&self) -> &E {
        &self.engine
    }
}

impl<E: BlockingEngine> Engine for Blocking<E> {
    type Query = E::Query;
    type Context = E::Context;

    async fn query(
        &self,
        shards: Vec<ShardQuery<E::Query>>,
    ) -> Vec<Result<ShardResult<E::Query, E::Context>, Failure>> {
        let queries = stream::iter(shards.into_iter().enumerate()).map(|(index, shard)| {
            let (engine, lent) = (self.engine.clone(), shard.clone());
            let work = move || still_wanted(lent.call()).and_then(|()| engine.query(&lent));
            async move { (index, shard.in_time(off_thread(work)).await) }
        });
        // In any order, so that a shard which hangs takes up only its own place.
        let mut results: Vec<_> = queries.buffer_unordered(self.parallel_shards).collect().await;
        results.sort_unstable_by_key(|&(index, _)| index);
        results.into_iter().map(|(_, result)| result).collect()
    }

    fn abilities(&self) -> Abilities {
        self.engine.abilities()
    }

    async fn fetch(
        &self,
        window: FetchWindow<E::Query, E::Context>,
        sources: &mut Sources,
    ) -> Result<(), Failure> {
        let (engine, mut lent) = (self.engine.clone(), mem::replace(sources, Sources::new(0)));
        let work = move || {
            // The documents before a panic must come back, since they show whose shard it was.
            let read = catch_unwind(AssertUnwindSafe(|| read_window(&*engine, &window, &mut lent)));
            Ok((read.unwrap_or_else(|_| Err(panicked())), lent))
        };
        let read;
        (read, *sources) = off_thread(work).await?;
        read
    }
}

fn read_window<E: BlockingEngine>(
    engine: &E,
    window: &FetchWindow<E::Query, E::Context>,
    sources: &mut Sources,
) -> Result<(), Failure> {
    for wanted in window.documents() {
        still_wanted(window.call())?;
        match engine.fetch(&wanted)? {
            Some(source) => sources.push_shared(&source),
            None => sources.push_gone(),
        }
        if sources.has_enough() {
            break;
        }
    }
    Ok(())
}

pub(super) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let span = tracing::Span::current();
    let ended = tokio::task::spawn_blocking(move || span.in_scope(work)).await;
    ended.unwrap_or_else(|_| Err(panicked()))
}

fn panicked() -> Failure {
    Failure::permanent(Code::INTERNAL, "the engine panicked; see that node's log")
}

fn still_wanted(call: &CallContext) -> Result<(), Failure> {
    if call.is_cancelled() {
        return Err(Failure::temporary(Code::CANCELLED, "the call was cancelled or timed out"));
    }
    Ok(())
}
