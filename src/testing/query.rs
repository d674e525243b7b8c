//! What an engine gets and gives for one shard, so that it can be tested alone.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use crate::search::messages::{NodeQueryRequest, QueryShard, SearchId};
use crate::search::{Cursor, Query, ShardQuery, ShardResult, Snapshot};
use crate::{CallContext, ShardId};

/// As many as a search asks for by default.
const DEFAULT_TOP: usize = 10;

/// Says what a [`ShardQuery`] is to be like. [`OpenCall::query`](super::OpenCall::query) makes one.
#[must_use]
pub struct TestQuery<Q> {
    call: CallContext,
    request: NodeQueryRequest<Q>,
    snapshot: Option<Snapshot>,
}

impl<Q> TestQuery<Q> {
    /// Sets [`ShardQuery::top`]. Default: 10.
    pub fn top(mut self, hits: usize) -> Self {
        self.request.top = hits as u64;
        self
    }

    /// Sets [`ShardQuery::params`].
    pub fn params(mut self, params: impl Into<Bytes>) -> Self {
        self.request.shards[0].params = params.into();
        self
    }

    /// Sets [`ShardQuery::count_up_to`]. By default all matches are counted.
    pub fn count_up_to(mut self, matches: u64) -> Self {
        self.request.count_up_to = Some(matches);
        self
    }

    /// Sets [`ShardQuery::after`] to the hit with this sort key, shard and document id.
    pub fn after(
        mut self,
        key: impl AsRef<[u8]>,
        shard: impl Into<ShardId>,
        doc: impl AsRef<[u8]>,
    ) -> Self {
        self.request.after = Some(Cursor::new(key.as_ref(), &shard.into(), doc.as_ref()));
        self
    }

    /// Sets what [`Engine::snapshot_of`](crate::search::Engine::snapshot_of) gives. That panics unless
    /// `context` has the type of the engine's `Context`.
    pub fn snapshot(mut self, context: impl Send + Sync + 'static) -> Self {
        self.snapshot = Some(Arc::new(context));
        self
    }

    /// Sets [`ShardQuery::is_collapsed`].
    pub fn collapse(mut self) -> Self {
        self.request.is_collapsed = true;
        self
    }

    /// Sets [`ShardQuery::lists`]. Zero counts as one, which is the default.
    pub fn lists(mut self, count: u32) -> Self {
        self.request.more_lists = count.saturating_sub(1);
        self
    }

    /// What the engine gets.
    pub fn build(self) -> ShardQuery<Q> {
        ShardQuery::alone(self.call, self.request, self.snapshot)
    }

    pub(super) fn new(call: CallContext, id: ShardId, query: Q) -> Self {
        let shards = vec![QueryShard { id, params: Bytes::new(), snapshot: None }];
        let request = NodeQueryRequest::plain(SearchId { id: [0; 16] }, shards, query, DEFAULT_TOP);
        Self { call, request, snapshot: None }
    }
}

impl<Q> fmt::Debug for TestQuery<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shard = &self.request.shards[0].id;
        f.debug_struct("TestQuery").field("shard", shard).finish_non_exhaustive()
    }
}

/// The ids of all the hits that an engine has added to one list of `result`, the best first. The
/// first list is 0.
pub fn ranked_docs<Q: Query, C>(result: &ShardResult<Q, C>, list: usize) -> Vec<&[u8]> {
    result.ranked_docs(list)
}
