//! Chooses among a shard's copies, and says when a query is late enough for a backup.

mod record;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, iter, mem};

pub(super) use self::record::Verdict;
use self::record::{NodeRecord, TypicalNode};
use crate::util::lock;

/// Copies whose costs are within this factor count as equal, and take turns. Below it, the
/// difference is mostly noise.
const NOTABLY_BETTER: f64 = 1.5;

/// A preferred copy is left only for one that is this many times better.
const PREFERENCE: f64 = 4.0;

/// A node that has lost in this many searches in a row is tried again.
const SEARCHES_BETWEEN_TRIALS: u32 = 64;

/// The budget keeps what this many shard queries earn, for a burst of late answers.
const SAVED_QUERIES: f64 = 2000.0;

/// A node that no search has named for this many is forgotten.
const REMEMBERED_SEARCHES: u64 = 100_000;

/// Sends searches to the copies that have lately been quick, and backs up queries that are late.
///
/// Make one, and give it to each search with [`Search::router`](super::Search::router). Clones share
/// what it has learned. It judges nodes by their times, so use a router of its own for each kind of
/// query that takes much longer than the others.
///
/// ```
/// let router = shardwire::search::Router::new().prefer(|address| address.starts_with("zone-a."));
/// ```
#[derive(Clone)]
pub struct Router {
    state: Arc<Mutex<State>>,
    hedge_after: Option<Duration>,
    backup_share: f64,
    is_preferred: Arc<dyn Fn(&str) -> bool + Send + Sync>,
}

#[derive(Default)]
struct State {
    nodes: BTreeMap<Arc<str>, NodeRecord>,
    searches: u64,
    /// How many shards may be backed up. One large backup may take it below zero.
    balance: f64,
    typical: TypicalNode,
    /// How many attempts may end before `typical` is worked out anew.
    attempts_until_refresh: usize,
}

/// A copy that a search could ask.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub address: &'a Arc<str>,
    pub is_preferred: bool,
}

impl Router {
    /// A router that knows nothing yet.
    pub fn new() -> Self {
        Self {
            state: Arc::default(),
            hedge_after: None,
            backup_share: 0.05,
            is_preferred: Arc::new(|_| false),
        }
    }

    /// Sends a backup after this fixed time. Default: when an answer is later than nearly all the
    /// recent ones of a typical node.
    #[must_use]
    pub fn hedge_after(mut self, delay: Duration) -> Self {
        self.hedge_after = Some(delay);
        self
    }

    /// How many shard queries may be backups, as a part of those that are not. Zero turns hedging
    /// off, and infinity its limit. Default: 0.05.
    ///
    /// A copy that has used up a third of a search's time gets its backup regardless, unless the
    /// other copy has meanwhile been seen to be about as slow.
    #[must_use]
    pub fn backup_share(mut self, share: f64) -> Self {
        self.backup_share = share.max(0.0);
        self
    }

    /// Prefers the copies at these addresses, such as those in this node's zone, unless they fail
    /// or are four times as slow as another was when last asked. While a preferred copy wins, the
    /// others get no trials, and one that was never asked counts as typical.
    #[must_use]
    pub fn prefer(mut self, is_preferred: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.is_preferred = Arc::new(is_preferred);
        self
    }

    /// Numbers a search, from 0, and adds what its shards earn to the budget for backups.
    pub(super) fn begin_search(&self, shards: usize) -> u64 {
        let mut state = lock(&self.state);
        let earned = self.backup_share * shards.max(1) as f64;
        state.balance = (state.balance + earned).min(earned.max(self.backup_share * SAVED_QUERIES));
        state.searches += 1;
        state.searches - 1
    }

    pub(super) fn is_preferred(&self, address: &str) -> bool {
        (self.is_preferred)(address)
    }

    /// The index of the better of two `candidates`. Which two, and which wins a tie, goes round from
    /// search to search, so that the load spreads, while a search's shards stay on few nodes.
    pub(super) fn choose(&self, search: u64, candidates: &[Candidate<'_>]) -> usize {
        let mut order: Vec<_> = (0..candidates.len()).collect();
        order.sort_by_key(|&index| !candidates[index].is_preferred);
        let preferred = candidates.iter().filter(|candidate| candidate.is_preferred).count();
        let (near, far) = order.split_at_mut(preferred);
        for group in [near, far].into_iter().filter(|group| !group.is_empty()) {
            group.rotate_left((search % group.len() as u64) as usize);
        }
        let &[mut winner, second, ..] = &order[..] else { return 0 };
        // The better of two preferred copies must still stand up to one that is not.
        let outsider = order.get(preferred).copied().filter(|_| preferred >= 2);

        let mut state = lock(&self.state);
        for mut loser in iter::once(second).chain(outsider) {
            if state.is_notably_better(search, candidates[loser], candidates[winner]) {
                mem::swap(&mut winner, &mut loser);
            }
            let may_be_tried = candidates[loser].is_preferred || !candidates[winner].is_preferred;
            let record = state.record(search, candidates[loser].address);
            let is_due = record.lose(search) >= SEARCHES_BETWEEN_TRIALS && record.in_flight == 0;
            if may_be_tried && is_due {
                return loser;
            }
        }
        winner
    }

    /// How long an answer may take before it gets a backup, if that is known.
    pub(super) fn hedge_delay(&self) -> Option<Duration> {
        self.hedge_after
            .or_else(|| lock(&self.state).typical.late)
            .filter(|_| self.backup_share > 0.0)
    }

    /// Takes a backup of so many shards out of the budget, unless that is used up.
    pub(super) fn pay_for_backup(&self, shards: usize) -> bool {
        let mut state = lock(&self.state);
        let can_pay = state.balance > 0.0;
        if can_pay {
            state.balance -= shards as f64;
        }
        can_pay
    }

    /// Whether the node has shown, during a wait of this length for another, that it takes at least
    /// half as long itself. What it did before says too little to lose a search by.
    pub(super) fn is_as_slow(&self, address: &str, waited: Duration) -> bool {
        let state = lock(&self.state);
        let latest = state.nodes.get(address).and_then(|record| record.latest_within(waited));
        latest.is_some_and(|own| own >= waited / 2)
    }

    pub(super) fn begin_attempt(&self, search: u64, address: &Arc<str>) -> InFlight {
        lock(&self.state).record(search, address).begin(SEARCHES_BETWEEN_TRIALS);
        InFlight { state: self.state.clone(), address: address.clone(), verdict: Verdict::Unknown }
    }
}

impl Default for Router {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Router")
            .field("hedge_delay", &self.hedge_delay())
            .field("backup_share", &self.backup_share)
            .finish_non_exhaustive()
    }
}

impl State {
    fn record(&mut self, search: u64, address: &Arc<str>) -> &mut NodeRecord {
        let record = self.nodes.entry(address.clone()).or_default();
        record.last_named = record.last_named.max(search);
        record
    }

    fn is_notably_better(&mut self, search: u64, one: Candidate<'_>, other: Candidate<'_>) -> bool {
        let typical = self.typical.latency;
        // Counting calls in flight would send every burst away from the preferred copies.
        let counts_load = one.is_preferred == other.is_preferred;
        let [own, others] = [one, other].map(|candidate| {
            let record = self.record(search, candidate.address);
            record.cost(typical) * if counts_load { 1.0 + record.in_flight as f64 } else { 1.0 }
        });
        own * if counts_load { NOTABLY_BETTER } else { PREFERENCE } < others
    }

    /// Forgets old nodes and works out the typical one. That looks at every node, so it is done
    /// only once in as many attempts as there are nodes.
    fn refresh(&mut self) {
        if self.attempts_until_refresh == 0 {
            let oldest = self.searches.saturating_sub(REMEMBERED_SEARCHES);
            self.nodes.retain(|_, record| record.in_flight > 0 || record.last_named >= oldest);
            (self.typical, self.attempts_until_refresh) =
                (TypicalNode::of(self.nodes.values()), self.nodes.len());
        }
        self.attempts_until_refresh = self.attempts_until_refresh.saturating_sub(1);
    }
}

/// Counts an attempt among its node's load. Dropping it reports the verdict to the router.
pub(super) struct InFlight {
    state: Arc<Mutex<State>>,
    address: Arc<str>,
    verdict: Verdict,
}

impl InFlight {
    pub(super) fn end(mut self, verdict: Verdict) {
        self.verdict = verdict;
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        if let Some(record) = state.nodes.get_mut(&self.address) {
            record.end(self.verdict);
        }
        state.refresh();
    }
}
