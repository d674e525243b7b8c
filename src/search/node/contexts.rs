//! The snapshots that a node keeps from query to fetch, as leases.
//!
//! An engine's context may be slow to drop, so none is dropped under the lock.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::held_hits::HeldHitsHandle;
use crate::ShardId;
use crate::breaker::Reservation;
use crate::failure::{Code, Failure};
use crate::rpc::CallContext;
use crate::search::messages::SearchId;
use crate::util::{after, lock};

/// What keeping one context costs the node, if it is its search's only one: two map nodes and the
/// lease's timer. What the context itself holds is the engine's.
const CONTEXT_BYTES: usize = 1536;

/// A shorter lease would have the timer spin while a fetch holds the search.
const MIN_LEASE: Duration = Duration::from_millis(10);

pub(super) struct Contexts<C> {
    searches: Mutex<BTreeMap<SearchId, LeasedSearch<C>>>,
    open: Arc<AtomicUsize>,
}

/// All that the node keeps under one search id.
struct LeasedSearch<C> {
    contexts: BTreeMap<ShardId, Arc<OpenContext<C>>>,
    held_hits: Option<HeldHitsHandle>,
    /// Queries and fetches that are running. The lease does not run out under them.
    holders: usize,
    /// A query that is still running when the release comes must not register anything.
    is_released: bool,
    lease: Duration,
    expires: Instant,
    timer: Option<AbortOnDropHandle<()>>,
    /// Keeps the server that its query came through from finishing a drain.
    on_server: Option<TaskTrackerToken>,
}

/// A context that is counted and charged for as long as anything uses it.
pub(super) struct OpenContext<C> {
    /// Searches at one point in time share it, and each is counted and charged.
    pub context: Arc<C>,
    _counted: Counted,
    _charge: Reservation,
}

struct Counted(Arc<AtomicUsize>);

/// Keeps a search's lease from running out during a query or a fetch. Dropping it renews the lease.
pub(super) struct SearchGuard<C> {
    contexts: Arc<Contexts<C>>,
    id: SearchId,
}

impl<C> Default for Contexts<C> {
    fn default() -> Self {
        Self { searches: Mutex::default(), open: Arc::default() }
    }
}

impl<C> Contexts<C> {
    pub(super) fn open(&self) -> usize {
        self.open.load(SeqCst)
    }

    /// Counts and charges a context that a query has made, or has run on.
    pub(super) fn admit(
        &self,
        context: Arc<C>,
        shard: &ShardId,
        limit: usize,
        call: &CallContext,
    ) -> Result<OpenContext<C>, Failure> {
        let counted = Counted(self.open.clone());
        if self.open.fetch_add(1, SeqCst) >= limit {
            let message = format_args!(
                "the node has {limit} contexts open, which is its max_contexts; retry later"
            );
            return Err(Failure::temporary(Code::OVER_BUDGET, message));
        }
        let charge =
            call.budget().try_reserve(CONTEXT_BYTES + size_of::<C>() + shard.as_bytes().len());
        let charge = charge.map_err(|trip| Failure::tripped("a context", &trip))?;
        Ok(OpenContext { context, _counted: counted, _charge: charge })
    }

    pub(super) fn hold(self: &Arc<Self>, id: SearchId) -> SearchGuard<C> {
        lock(&self.searches).entry(id).or_insert_with(LeasedSearch::new).holders += 1;
        SearchGuard { contexts: self.clone(), id }
    }

    /// Like [`Contexts::hold`], but refuses the query if its server is draining. `on_server` counts
    /// that server's searches, and is closed by the drain. A query that `uses_snapshots` is let in
    /// all the same, because it continues a search that the drain waits for.
    pub(super) fn hold_for_query(
        self: &Arc<Self>,
        id: SearchId,
        on_server: &TaskTracker,
        uses_snapshots: bool,
    ) -> Result<SearchGuard<C>, Failure> {
        // In this order, a drain either sees the token or is seen here.
        let token = on_server.token();
        if on_server.is_closed() && !uses_snapshots {
            let message = "the node is shutting down; use another copy";
            return Err(Failure::temporary(Code::DRAINING, message));
        }
        let hold = self.hold(id);
        self.update(id, |search| search.on_server = Some(token));
        Ok(hold)
    }

    pub(super) fn release(&self, id: SearchId) {
        self.update(id, |search| {
            (search.is_released, search.held_hits) = (true, None);
            mem::take(&mut search.contexts)
        });
    }

    /// Changes a search's entry, and removes it if nothing is left in it.
    fn update<T>(&self, id: SearchId, change: impl FnOnce(&mut LeasedSearch<C>) -> T) -> Option<T> {
        let mut searches = lock(&self.searches);
        let search = searches.get_mut(&id)?;
        let result = change(search);
        if search.holders == 0 && search.contexts.is_empty() && search.held_hits.is_none() {
            searches.remove(&id);
        }
        Some(result)
    }
}

impl<C> LeasedSearch<C> {
    fn new() -> Self {
        Self {
            contexts: BTreeMap::new(),
            held_hits: None,
            holders: 0,
            is_released: false,
            lease: Duration::ZERO,
            expires: Instant::now(),
            timer: None,
            on_server: None,
        }
    }

    fn renew(&mut self) {
        let lease = self.lease.max(MIN_LEASE);
        self.expires = after(Instant::now().into_std(), lease).into();
    }
}

impl<C: Send + Sync + 'static> SearchGuard<C> {
    /// Keeps the contexts, unless the query's caller has stopped wanting them.
    pub(super) fn register(
        &self,
        mut opened: Vec<(ShardId, Arc<OpenContext<C>>)>,
        held_hits: Option<HeldHitsHandle>,
        lease: Duration,
        call: &CallContext,
    ) {
        let _replaced = self.contexts.update(self.id, |search| {
            // The release follows the query's CANCEL, and takes this lock: it either finds these
            // contexts, or comes after the cancellation that is seen here.
            let is_empty = opened.is_empty() && held_hits.is_none();
            if is_empty || search.is_released || call.is_cancelled() {
                return Vec::new();
            }
            (search.held_hits, search.lease) = (held_hits, search.lease.max(lease));
            search.timer.get_or_insert_with(|| {
                AbortOnDropHandle::new(tokio::spawn(expire(
                    Arc::downgrade(&self.contexts),
                    self.id,
                )))
            });
            opened
                .drain(..)
                .filter_map(|(shard, open)| search.contexts.insert(shard, open))
                .collect()
        });
    }

    pub(super) fn take_held_hits(&self) -> Option<HeldHitsHandle> {
        self.contexts.update(self.id, |search| search.held_hits.take())?
    }

    pub(super) fn get(&self, shard: &ShardId) -> Option<Arc<OpenContext<C>>> {
        self.contexts.update(self.id, |search| search.contexts.get(shard).cloned())?
    }
}

impl<C> Drop for SearchGuard<C> {
    fn drop(&mut self) {
        self.contexts.update(self.id, |search| {
            search.holders -= 1;
            search.renew();
        });
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

pub(super) fn context_lost() -> Failure {
    let message = "its context is gone, as its lease ran out or the node restarted; search again";
    Failure::temporary(Code::CONTEXT_LOST, message)
}

/// Drops a search's contexts when its lease runs out. It is aborted if they go sooner.
async fn expire<C>(contexts: Weak<Contexts<C>>, id: SearchId) {
    let check = |search: &mut LeasedSearch<C>| {
        if search.holders > 0 {
            search.renew();
        }
        let has_expired = search.holders == 0 && search.expires <= Instant::now();
        search.held_hits.take_if(|_| has_expired);
        (search.expires, has_expired.then(|| mem::take(&mut search.contexts)))
    };
    while let Some((expires, expired)) =
        contexts.upgrade().and_then(|contexts| contexts.update(id, check))
    {
        if let Some(expired) = expired {
            return tracing::info!(contexts = expired.len(), "a search's lease ran out");
        }
        sleep_until(expires).await;
    }
}
