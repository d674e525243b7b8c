//! What a data node asks of an engine, and what the engine gives back.

use std::fmt;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use tokio::time::{Instant, timeout_at};

use super::Sources;
use super::contexts::Open;
use super::turns::Turn;
use crate::ShardId;
use crate::failure::{Code, Failure};
use crate::rpc::CallContext;
use crate::search::messages::{EVERY_COPY, FetchShard, NodeQueryRequest};
use crate::search::packed::{Entry, take_checked_wanted};
use crate::search::{Aggregation, Query, Total};
use crate::util::{lock, saturating_usize};

/// A search engine that is asynchronous, or that gains from seeing many shards or documents at once.
///
/// Its futures run on the I/O threads and must not block. They are dropped when the call is
/// cancelled. An engine that simply blocks implements [`BlockingEngine`](super::BlockingEngine).
pub trait Engine: Send + Sync + 'static {
    /// The application's query.
    type Query: Query;
    /// A shard's snapshot, kept from query to fetch and then dropped, or `()`.
    type Context: Send + Sync + 'static;

    /// Queries all the shards that a search wants of this node. Gives one result for each, in the
    /// order of `shards`. In any other order, the call fails with [`Code::INTERNAL`].
    ///
    /// Run each shard [in time](ShardQuery::in_time), so that one which hangs does not cost a
    /// partial search the others.
    #[expect(clippy::type_complexity, reason = "an alias would hide what to return")]
    fn query(
        &self,
        shards: Vec<ShardQuery<Self::Query>>,
    ) -> impl Future<Output = Vec<Result<ShardResult<Self::Query, Self::Context>, Failure>>> + Send;

    /// Reads a window of documents, in whatever order suits, and adds them to `sources` in the
    /// window's.
    ///
    /// It may stop early, after one or more, and should once `sources`
    /// [has enough](Sources::has_enough). The rest comes again.
    ///
    /// # Errors
    /// If a document cannot be read. That ends the fetch from this node, in the name of the shard
    /// whose document was next.
    fn fetch(
        &self,
        window: FetchWindow<Self::Query, Self::Context>,
        sources: &mut Sources,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// What all the shards of one query have in common.
pub(super) struct QueryJob<Q> {
    pub request: NodeQueryRequest<Q>,
    pub call: CallContext,
    /// When to give up on shards, if the search may be partial.
    pub cutoff: Option<Instant>,
    /// Here, it lasts until the blocking work of a cancelled query has really ended.
    pub turn: Mutex<Option<Turn>>,
}

/// One shard's part of a query. Cheap to clone.
pub struct ShardQuery<Q> {
    pub(super) job: Arc<QueryJob<Q>>,
    pub(super) index: usize,
}

impl<Q> ShardQuery<Q> {
    /// The shard.
    pub fn shard(&self) -> &ShardId {
        &self.job.request.shards[self.index].id
    }

    /// What the coordinator gave as the shard's [parameters](crate::search::Shard::params).
    pub fn params(&self) -> &[u8] {
        &self.job.request.shards[self.index].params
    }

    /// The query.
    pub fn query(&self) -> &Q {
        self.job.request.query()
    }

    /// How many of its best hits the shard must give: the search's `skip` and `size` together.
    /// Among equal sort keys the lower document id is the better. A peer chose this number, so do
    /// not allocate by it.
    pub fn top(&self) -> usize {
        saturating_usize(self.job.request.top)
    }

    /// Where the shard may stop counting matches, if anywhere.
    pub fn count_up_to(&self) -> Option<u64> {
        self.job.request.count_up_to
    }

    /// The call, with its headers and its cancellation.
    pub fn call(&self) -> &CallContext {
        &self.job.call
    }

    /// Awaits this shard's `work`. If the search may be partial, gives it up shortly before the
    /// call's deadline, so that the node can still answer with the shards that have finished.
    ///
    /// # Errors
    /// That of `work`, or [`Code::TIMED_OUT`].
    pub async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let Some(cutoff) = self.job.cutoff else { return work.await };
        let finished = match Instant::now() < cutoff {
            true => timeout_at(cutoff, work).await.ok(),
            false => None,
        };
        let message = "the shard did not finish before the search's deadline; allow more time";
        finished.unwrap_or_else(|| Err(Failure::temporary(Code::TIMED_OUT, message)))
    }

    /// Marks a `failure` that every copy of the shard would give, such as a query's bad syntax. A
    /// coordinator that gets it as the shard's result tries no other copy.
    pub fn on_every_copy(&self, failure: Failure) -> Failure {
        failure.with_first_detail(EVERY_COPY, true)
    }

    /// A query of one shard, which no node has received.
    #[cfg(feature = "testing")]
    pub(crate) fn alone(call: CallContext, id: ShardId, query: Q, top: usize) -> Self {
        use crate::search::messages::{QueryShard, SearchId};
        let request = NodeQueryRequest {
            search: SearchId { id: [0; 16] },
            shards: vec![QueryShard { id, params: Bytes::new() }],
            query: crate::wire::Nested(query),
            top: top as u64,
            count_up_to: None,
            lease_ms: 0,
        };
        let job = QueryJob { request, call, cutoff: None, turn: Mutex::default() };
        Self { job: Arc::new(job), index: 0 }
    }
}

impl<Q> Clone for ShardQuery<Q> {
    fn clone(&self) -> Self {
        Self { job: self.job.clone(), index: self.index }
    }
}

impl<Q> fmt::Debug for ShardQuery<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardQuery").field("shard", self.shard()).finish_non_exhaustive()
    }
}

/// One shard's answer to a query.
pub struct ShardResult<Q: Query, C = ()> {
    /// Where its shard stands in the request.
    pub(super) index: usize,
    pub(super) total: Total,
    pub(super) best_score: Option<f32>,
    pub(super) aggregation: Option<Aggregation<Q>>,
    pub(super) context: Option<C>,
    pub(super) statistics: Bytes,
    pub(super) hits: Vec<u8>,
}

impl<Q: Query, C> ShardResult<Q, C> {
    /// The result for `shard`, with this total and no hits yet.
    pub fn new(shard: &ShardQuery<Q>, total: Total) -> Self {
        let (best_score, aggregation, context, statistics, hits) = Default::default();
        Self { index: shard.index, total, best_score, aggregation, context, statistics, hits }
    }

    /// Adds a hit, with its [sort key](crate::search::SortKey) and the id by which it is fetched.
    ///
    /// Hits may come in any order, and be more than are needed. In rank order they need no sorting.
    pub fn push(&mut self, key: impl AsRef<[u8]>, doc: impl AsRef<[u8]>) {
        self.push_with_data(key, doc, []);
    }

    /// Adds a hit with data that the coordinator gets without a fetch.
    pub fn push_with_data(
        &mut self,
        key: impl AsRef<[u8]>,
        doc: impl AsRef<[u8]>,
        data: impl AsRef<[u8]>,
    ) {
        Entry { key: key.as_ref(), shard: 0, doc: doc.as_ref(), data: data.as_ref() }
            .put(&mut self.hits);
    }

    /// Sets the best score of any match. NaN counts as none.
    #[must_use]
    pub fn with_best_score(mut self, score: f32) -> Self {
        self.best_score = Some(score);
        self
    }

    /// Sets the shard's aggregation. A shard without one adds nothing to the search's.
    #[must_use]
    pub fn with_aggregation(mut self, aggregation: Aggregation<Q>) -> Self {
        self.aggregation = Some(aggregation);
        self
    }

    /// Has the node keep `context` for the fetch, which then comes to this copy and no other.
    #[must_use]
    pub fn with_context(mut self, context: C) -> Self {
        self.context = Some(context);
        self
    }

    /// Sets what [`SearchResults::statistics`](crate::search::SearchResults::statistics) gives.
    #[must_use]
    pub fn with_statistics(mut self, statistics: impl Into<Bytes>) -> Self {
        self.statistics = statistics.into();
        self
    }

    /// How many documents matched.
    pub fn total(&self) -> Total {
        self.total
    }

    /// The ids of the hits, the best first.
    pub fn ranked_docs(&self) -> Vec<&[u8]> {
        let mut hits = Vec::from_iter(Entry::all(&self.hits));
        hits.sort_unstable();
        hits.into_iter().map(|hit| hit.doc).collect()
    }

    /// The aggregation, if one was set.
    pub fn aggregation(&self) -> Option<&Aggregation<Q>> {
        self.aggregation.as_ref()
    }
}

impl<Q: Query, C> fmt::Debug for ShardResult<Q, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardResult").field("total", &self.total).finish_non_exhaustive()
    }
}

/// What all the windows of one fetch have in common.
pub(super) struct FetchJob<Q: Query, C> {
    pub shards: Vec<(FetchShard, Option<Arc<Open<C>>>)>,
    pub options: Q::FetchOptions,
    pub call: CallContext,
    pub statistics: Mutex<Bytes>,
}

/// The next documents that a fetch wants. Cheap to clone.
pub struct FetchWindow<Q: Query, C = ()> {
    pub(super) job: Arc<FetchJob<Q, C>>,
    /// `count` packed items, which have been checked.
    pub(super) hits: Bytes,
    pub(super) count: usize,
}

impl<Q: Query, C> FetchWindow<Q, C> {
    /// The documents, in the order in which they are wanted. There is at least one.
    pub fn documents(&self) -> impl ExactSizeIterator<Item = Wanted<'_, Q, C>> {
        let mut rest = &self.hits[..];
        (0..self.count).map(move |_| {
            let (shard, doc) = take_checked_wanted(&mut rest);
            Wanted { job: &self.job, shard, doc }
        })
    }

    /// The fetch's options.
    pub fn options(&self) -> &Q::FetchOptions {
        &self.job.options
    }

    /// The call, with its headers and its cancellation.
    pub fn call(&self) -> &CallContext {
        &self.job.call
    }

    /// Sets what [`Fetch::statistics`](crate::search::Fetch::statistics) gives. The last one counts.
    pub fn set_statistics(&self, statistics: impl Into<Bytes>) {
        *lock(&self.job.statistics) = statistics.into();
    }
}

impl<Q: Query, C> Clone for FetchWindow<Q, C> {
    fn clone(&self) -> Self {
        Self { job: self.job.clone(), hits: self.hits.clone(), count: self.count }
    }
}

impl<Q: Query, C> fmt::Debug for FetchWindow<Q, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FetchWindow").field("count", &self.count).finish_non_exhaustive()
    }
}

/// One document that a fetch wants.
pub struct Wanted<'a, Q: Query, C = ()> {
    job: &'a FetchJob<Q, C>,
    shard: usize,
    doc: &'a [u8],
}

impl<'a, Q: Query, C> Wanted<'a, Q, C> {
    /// The document's id. It should be one that a query gave, but it comes from a peer.
    pub fn doc(&self) -> &'a [u8] {
        self.doc
    }

    /// Its shard.
    pub fn shard(&self) -> &'a ShardId {
        &self.job.shards[self.shard].0.id
    }

    /// What the coordinator gave as the shard's [parameters](crate::search::Shard::params).
    pub fn params(&self) -> &'a [u8] {
        &self.job.shards[self.shard].0.params
    }

    /// The context that the shard's query left, if it left one.
    pub fn context(&self) -> Option<&'a C> {
        self.job.shards[self.shard].1.as_ref().map(|open| &open.context)
    }

    /// The fetch's options.
    pub fn options(&self) -> &'a Q::FetchOptions {
        &self.job.options
    }

    /// The call, with its headers and its cancellation.
    pub fn call(&self) -> &'a CallContext {
        &self.job.call
    }
}

impl<Q: Query, C> fmt::Debug for Wanted<'_, Q, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wanted").field("shard", self.shard()).field("doc", &self.doc).finish()
    }
}
