//! The data node: answers queries and fetches from an engine, and keeps their contexts.
//!
//! # Locks
//!
//! A thread that needs several locks takes them in this order, and holds none across an `await`:
//!
//! 1. The table of searches in [`contexts`].
//! 2. The state of [`held_hits`]. A search's entry owns the handle to its hits, so releasing or
//!    removing the entry takes this lock under the first.
//! 3. The budget's own locks, which are taken whenever a reservation is dropped.
//!
//! The `turn` of a query and the `statistics` of a fetch each have a mutex that guards only that
//! value. Neither is held together with the first two.

mod blocking;
mod contexts;
mod engine;
mod fetch;
mod held_hits;
mod hit_list;
mod query;
mod reduce;
mod result;
mod sources;
mod turns;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::TaskTracker;

pub use self::blocking::{Blocking, BlockingEngine};
use self::contexts::Contexts;
#[cfg(feature = "testing")]
pub(crate) use self::engine::Snapshot;
pub use self::engine::{Engine, FetchWindow, ShardQuery, Wanted};
use self::held_hits::HeldHits;
pub use self::result::ShardResult;
pub use self::sources::Sources;
use self::turns::Turns;
use super::messages;
use crate::rpc::ServerBuilder;

/// Serves searches from an [`Engine`]. Clones share the engine and its contexts.
///
/// A server that drains first refuses new queries, and serves fetches and releases until the
/// contexts of its searches are gone. On any other server, the node goes on.
pub struct DataNode<E: Engine> {
    engine: Arc<E>,
    contexts: Arc<Contexts<E::Context>>,
    turns: Arc<Turns>,
    held_hits: Arc<HeldHits>,
    max_query_bytes: Option<usize>,
    max_held_hits_bytes: Option<usize>,
    max_lists: usize,
    max_contexts: usize,
    max_lease: Duration,
    max_chunk_bytes: usize,
}

impl<E: Engine> DataNode<E> {
    /// A node for `engine`. Wrap a [`BlockingEngine`] in [`Blocking`].
    pub fn new(engine: E) -> Self {
        Self {
            engine: Arc::new(engine),
            contexts: Arc::default(),
            turns: Arc::default(),
            held_hits: Arc::default(),
            max_query_bytes: None,
            max_held_hits_bytes: None,
            max_lists: 64,
            max_contexts: 65_536,
            max_lease: Duration::from_secs(3600),
            max_chunk_bytes: 4 << 20,
        }
    }

    /// How many contexts may be open. A shard that would need another fails for now. Default: 65,536.
    #[must_use]
    pub fn max_contexts(mut self, count: usize) -> Self {
        self.max_contexts = count;
        self
    }

    /// How much the hits of the queries that run at once may take, by an estimate. Further queries
    /// wait their turn, and one that needs over half of this is the only such to run.
    /// Default: a quarter of the call's budget.
    #[must_use]
    pub fn max_query_bytes(mut self, bytes: usize) -> Self {
        self.max_query_bytes = Some(bytes);
        self
    }

    /// The memory for the hits that a deep search leaves here between its two rounds. When that is
    /// full the oldest are dropped, and their shards are queried again. Default: an eighth of the call's budget.
    #[must_use]
    pub fn max_held_hits_bytes(mut self, bytes: usize) -> Self {
        self.max_held_hits_bytes = Some(bytes);
        self
    }

    /// How many ranked lists one query may have. Zero counts as one. Default: 64.
    #[must_use]
    pub fn max_lists(mut self, count: usize) -> Self {
        self.max_lists = count.max(1);
        self
    }

    /// The longest lease to grant, whatever a query asks for. Default: 1 hour.
    ///
    /// Less than 30 s counts as 30 s, which coordinators rely on when they renew.
    #[must_use]
    pub fn max_lease(mut self, lease: Duration) -> Self {
        self.max_lease = lease.max(messages::GUARANTEED_LEASE);
        self
    }

    /// The largest chunk of several hits to build, whatever a fetch asks for. Default: 4 MiB.
    #[must_use]
    pub fn max_chunk_bytes(mut self, bytes: usize) -> Self {
        self.max_chunk_bytes = bytes;
        self
    }

    /// Adds the handlers for query, fetch and release to a server.
    ///
    /// A server can have one data node. For several kinds of query, make the query an enum.
    pub fn register(&self, server: ServerBuilder) -> ServerBuilder {
        let querying = self.clone();
        let [renewing, releasing] = [(); 2].map(|()| self.contexts.clone());
        let searches = TaskTracker::new();
        let draining = searches.clone();
        server
            .handle(messages::query(), move |request, call| {
                query::answer(querying.clone(), searches.clone(), request, call)
            })
            .with_state(self.clone())
            .handle(messages::MORE_HITS, query::more_hits)
            .handle_stream(messages::fetch(), fetch::stream)
            .handle_duplex(messages::fetch_long(), fetch::long_stream)
            .handle(messages::fetch_page(), fetch::page)
            .into_builder()
            .handle(messages::RENEW, move |search, _| {
                drop(renewing.hold(search));
                async { Ok(()) }
            })
            .handle(messages::RELEASE, move |search, _| {
                releasing.release(search);
                async { Ok(()) }
            })
            .before_drain(move || {
                let searches = draining.clone();
                searches.close();
                async move { searches.wait().await }
            })
    }

    /// The engine.
    pub fn engine(&self) -> &E {
        &self.engine
    }

    /// How many contexts are open now.
    pub fn open_contexts(&self) -> usize {
        self.contexts.open()
    }
}

impl<E: Engine> Clone for DataNode<E> {
    fn clone(&self) -> Self {
        Self {
            engine: self.engine.clone(),
            contexts: self.contexts.clone(),
            turns: self.turns.clone(),
            held_hits: self.held_hits.clone(),
            ..*self
        }
    }
}

impl<E: Engine> fmt::Debug for DataNode<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataNode")
            .field("open_contexts", &self.open_contexts())
            .finish_non_exhaustive()
    }
}
