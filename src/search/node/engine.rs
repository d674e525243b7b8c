//! What a data node asks of an engine.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use tokio::time::{Instant, timeout_at};

use super::contexts::OpenContext;
use super::turns::Turn;
use super::{ShardResult, Sources};
use crate::ShardId;
use crate::failure::{Code, Failure};
use crate::rpc::CallContext;
use crate::search::messages::{EVERY_COPY_DETAIL, FetchShard, NodeQueryRequest};
use crate::search::packed::take_wanted;
use crate::search::{Abilities, After, Query};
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

/// An engine's `Context`, which a [`ShardQuery`] cannot name.
pub(crate) type Snapshot = Arc<dyn Any + Send + Sync>;

/// What all the shards of one query have in common.
pub(super) struct QueryJob<Q> {
    pub request: NodeQueryRequest<Q>,
    /// For each shard, the context that the query is to see, if it names any.
    pub snapshots: Vec<Option<Snapshot>>,
    pub call: CallContext,
    /// When to give up on shards, if the search may be partial.
    pub cutoff: Option<Instant>,
    /// After this time no hits are held back, since the search may have no time for a second round.
    pub hold_back_until: Option<Instant>,
    /// The query's turn. It is kept here so that it lasts for a while as the blocking work of a
    /// cancelled query goes on.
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

    /// The cursor that the hits must rank after. The node drops those that do not, but an engine must
    /// not count them towards its [best](ShardQuery::top). Totals and aggregations are of all matches.
    ///
    /// Only an engine with [`Abilities::CURSORS`] ever gets one.
    pub fn after(&self) -> Option<After<'_>> {
        Some(self.job.request.after.as_ref()?.seen_from(self.shard()))
    }

    /// Whether hits are [pushed in groups](ShardResult::push_in_group). The shard must then give the
    /// best hit of each of its [best](ShardQuery::top) groups, and so collapse before it cuts. More
    /// hits do no harm.
    ///
    /// Only an engine with [`Abilities::GROUPS`] ever sees `true`.
    pub fn is_collapsed(&self) -> bool {
        self.job.request.is_collapsed
    }

    /// How many ranked [lists](ShardResult::select_list) are wanted, each of the
    /// [best](ShardQuery::top) hits. What they are is for the query to say.
    ///
    /// Only an engine with [`Abilities::LISTS`] ever sees more than one.
    pub fn lists(&self) -> usize {
        self.job.request.more_lists as usize + 1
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
    #[must_use]
    pub fn without_failover(&self, failure: Failure) -> Failure {
        failure.with_first_detail(EVERY_COPY_DETAIL, true)
    }

    pub(super) fn snapshot<C: 'static>(&self) -> Option<&C> {
        let snapshot = self.job.snapshots.get(self.index)?.as_ref()?;
        Some(snapshot.downcast_ref().expect("a snapshot has the type of its engine's `Context`"))
    }

    /// A query of one shard, which no node has received.
    #[cfg(feature = "testing")]
    pub(crate) fn alone(
        call: CallContext,
        request: NodeQueryRequest<Q>,
        snapshot: Option<Snapshot>,
    ) -> Self {
        let (snapshots, turn) = (vec![snapshot], Mutex::default());
        let job = QueryJob { request, snapshots, call, cutoff: None, hold_back_until: None, turn };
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

/// What all the windows of one fetch have in common.
pub(super) struct FetchJob<Q: Query, C> {
    pub shards: Vec<ShardToFetch<C>>,
    pub options: Q::FetchOptions,
    pub call: CallContext,
    pub statistics: Mutex<Bytes>,
}

/// A shard of a fetch, with the context that its query left, if any.
pub(super) struct ShardToFetch<C> {
    pub shard: FetchShard,
    pub context: Option<Arc<OpenContext<C>>>,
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
            let (shard, doc) = take_wanted(&mut rest).unwrap_or_default();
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
    /// The index of its shard in the request.
    pub(super) shard: usize,
    doc: &'a [u8],
}

impl<'a, Q: Query, C> Wanted<'a, Q, C> {
    /// The document's id. It should be one that a query gave, but it comes from a peer.
    pub fn doc(&self) -> &'a [u8] {
        self.doc
    }

    /// Its shard.
    pub fn shard(&self) -> &'a ShardId {
        &self.job.shards[self.shard].shard.id
    }

    /// What the coordinator gave as the shard's [parameters](crate::search::Shard::params).
    pub fn params(&self) -> &'a [u8] {
        &self.job.shards[self.shard].shard.params
    }

    /// The context that the shard's query left, if it left one.
    pub fn context(&self) -> Option<&'a C> {
        self.job.shards[self.shard].context.as_ref().map(|open| &*open.context)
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
