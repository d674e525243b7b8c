//! What a seed decides about a cluster and its searches, and the plain answer to each.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::engine::Ranked;

#[derive(Debug)]
pub struct Plan {
    pub nodes: Vec<NodePlan>,
    pub shards: Vec<ShardPlan>,
    pub coordinator_version: u32,
    pub routing: Routing,
    pub timeout: Duration,
    pub searches: Vec<SearchPlan>,
}

#[derive(Debug)]
pub struct NodePlan {
    pub version: u32,
    pub link_delay: Duration,
    pub keeps_contexts: bool,
    /// In order, and apart from each other.
    pub faults: Vec<Fault>,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub from: Duration,
    pub until: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    /// Each query and each window of a fetch takes this long.
    Slow(Duration),
    /// This shard's queries do not finish until the fault ends.
    Hangs(u32),
    Frozen,
    Crashed,
    Draining,
}

#[derive(Debug)]
pub struct ShardPlan {
    pub copies: Vec<usize>,
    /// The copies that fail it for the whole run, and have none of its documents.
    pub recovering: Vec<usize>,
    /// Each document's sort key. Many are equal.
    pub keys: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
pub enum Routing {
    InOrder,
    Learned,
    HedgeAfter(Duration),
}

#[derive(Debug)]
pub struct SearchPlan {
    pub at: Duration,
    pub query: Ranked,
    pub skip: usize,
    pub size: usize,
    pub allows_partial: bool,
    pub fails_fast: bool,
    pub child_budget_bytes: Option<usize>,
    pub document_bytes: usize,
    pub reader_pause: Duration,
    /// When its caller loses interest.
    pub dropped_after: Option<Duration>,
}

/// What sorting all the documents gives.
#[derive(Debug, PartialEq)]
pub struct Answer {
    /// Each as its key, its shard and its document.
    pub hits: Vec<(u8, u32, u8)>,
    pub total: u64,
    pub counts: BTreeMap<u8, u64>,
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let timeout = Duration::from_secs(pick(random, [4, 10, 60]));
        let (node_count, shard_count) = (random.usize(2..=5), random.u32(1..=9));
        let nodes = (0..node_count).map(|_| NodePlan::new(random, timeout, shard_count)).collect();
        let shards = (0..shard_count).map(|_| ShardPlan::new(random, node_count)).collect();
        let hedge = Duration::from_millis(pick(random, [0, 5, 30, 250]));
        Self {
            nodes,
            shards,
            coordinator_version: pick(random, [1, 2, 3, 3]),
            routing: pick(random, [Routing::InOrder, Routing::Learned, Routing::HedgeAfter(hedge)]),
            timeout,
            searches: (0..16).map(|_| SearchPlan::new(random, timeout)).collect(),
        }
    }

    pub fn answer(&self, search: &SearchPlan, is_included: impl Fn(u32) -> bool) -> Answer {
        let (mut hits, mut counts) = (Vec::new(), BTreeMap::new());
        for (shard, plan) in (0..).zip(&self.shards).filter(|&(shard, _)| is_included(shard)) {
            for (doc, &key) in (0..).zip(&plan.keys).filter(|&(_, &key)| search.query.matches(key))
            {
                hits.push((key, shard, doc));
                *counts.entry(key).or_default() += 1;
            }
        }
        hits.sort_unstable();
        let total = hits.len() as u64;
        Answer {
            hits: hits.into_iter().skip(search.skip).take(search.size).collect(),
            total,
            counts,
        }
    }
}

impl NodePlan {
    fn new(random: &mut Rng, timeout: Duration, shards: u32) -> Self {
        let (mut faults, mut until) = (Vec::new(), Duration::ZERO);
        for _ in 0..pick(random, [0, 0, 1, 3]) {
            let from = until + timeout.mul_f64(random.f64() * 1.5);
            until = from + timeout.mul_f64(random.f64().powi(2) * 3.0);
            let slow = FaultKind::Slow(timeout.mul_f64(random.f64().powi(2) * 2.0));
            let hangs = FaultKind::Hangs(random.u32(..shards));
            let kinds = [slow, hangs, FaultKind::Frozen, FaultKind::Crashed, FaultKind::Draining];
            faults.push(Fault { kind: pick(random, kinds), from, until });
        }
        Self {
            version: pick(random, [1, 2, 3, 3]),
            link_delay: Duration::from_millis(pick(random, [0, 1, 20])),
            keeps_contexts: random.bool(),
            faults,
        }
    }
}

impl ShardPlan {
    fn new(random: &mut Rng, nodes: usize) -> Self {
        let mut copies = Vec::from_iter(0..nodes);
        random.shuffle(&mut copies);
        copies.truncate(pick(random, [1, 2, 2, 2, 3, 3, 4]));
        let recovering = copies.iter().copied().filter(|_| random.u8(..16) == 0).collect();
        Self { copies, recovering, keys: (0..random.u8(..20)).map(|_| random.u8(..12)).collect() }
    }
}

impl SearchPlan {
    fn new(random: &mut Rng, timeout: Duration) -> Self {
        let max_buckets = pick(random, [3, 9, 99, 99, 99, 99, 99, 99]);
        let some_time = timeout.mul_f64(random.f64().powi(4));
        Self {
            // Some come in bursts.
            at: timeout / 4 * random.u32(..16) + Duration::from_millis(random.u64(..100)),
            query: Ranked { search: random.u64(..), least_key: random.u8(..6), max_buckets },
            skip: pick(random, [0, 0, 3, 30]),
            size: pick(random, [0, 1, 10, 10, 200]),
            allows_partial: random.bool(),
            fails_fast: random.u8(..4) == 0,
            child_budget_bytes: pick(random, [None, None, Some(1 << 20), Some(12 << 10)]),
            document_bytes: pick(random, [1, 300, 3000]),
            reader_pause: pick(random, [Duration::ZERO, Duration::ZERO, timeout / 20, timeout * 2]),
            dropped_after: (random.u8(..8) == 0).then_some(some_time),
        }
    }
}

fn pick<T, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    random.choice(choices).unwrap()
}
