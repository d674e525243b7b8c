//! What a seed decides about a cluster and its searches, and the plain answer to each.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;

use super::engine::{Ranked, group, key_in_list};

/// By chance alone, a fault seldom strikes between the two rounds of a deep page.
const DEEP_PAGES_ONE_IN: u64 = 4;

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
    pub kind: Kind,
    pub two_rounds_from: usize,
    pub max_request_bytes: usize,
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Plain,
    After(Place),
    Collapsed,
    /// Of two lists, with this window.
    Fused(usize),
    /// Every match, in pages of this many hits.
    Pages(usize),
}

/// A hit's key, its shard and its document.
pub type Place = (u8, u32, u8);

/// What sorting all the documents gives.
#[derive(Debug, PartialEq)]
pub struct Answer {
    /// A fused hit has the key 0.
    pub hits: Vec<Place>,
    pub total: u64,
    pub counts: BTreeMap<u8, u64>,
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let mut plan = Self::mixed(random);
        if seed.is_multiple_of(DEEP_PAGES_ONE_IN) {
            plan.aim_at_second_rounds(random);
        }
        plan
    }

    /// Has a fault strike soon after each deep page begins, while one slow node keeps their rounds apart.
    fn aim_at_second_rounds(&mut self, random: &mut Rng) {
        self.coordinator_version = 5;
        self.nodes.iter_mut().for_each(|node| node.version = 5);
        let slow = FaultKind::Slow(self.timeout.mul_f64(0.1 + random.f64() * 0.6));
        self.nodes[0].faults =
            vec![Fault { kind: slow, from: Duration::ZERO, until: self.timeout * 40 }];
        for shard in self.shards.iter_mut().filter(|shard| shard.copies.len() > 2) {
            shard.recovering = Vec::from_iter(random.bool().then_some(shard.copies[0]));
        }
        let others = self.nodes.len() - 1;
        self.nodes[1..].iter_mut().for_each(|node| node.faults.clear());
        for (index, search) in self.searches.iter_mut().enumerate() {
            search.at = self.timeout * 2 * index as u32;
            (search.kind, search.two_rounds_from) = (Kind::Plain, 0);
            (search.skip, search.size) = (pick(random, [30, 60]), 10);
            let from = search.at + self.timeout / 20;
            let until = from + self.timeout.mul_f64(random.f64());
            let kind = pick(random, [FaultKind::Crashed, FaultKind::Frozen]);
            self.nodes[1 + index % others].faults.push(Fault { kind, from, until });
        }
    }

    fn mixed(random: &mut Rng) -> Self {
        let timeout = Duration::from_secs(pick(random, [4, 10, 60]));
        let (node_count, shard_count) = (random.usize(2..=5), random.u32(1..=9));
        let nodes = (0..node_count).map(|_| NodePlan::new(random, timeout, shard_count)).collect();
        let shards = (0..shard_count).map(|_| ShardPlan::new(random, node_count)).collect();
        let hedge = Duration::from_millis(pick(random, [0, 5, 30, 250]));
        Self {
            nodes,
            shards,
            coordinator_version: pick(random, [1, 2, 3, 4, 5, 5, 5, 5]),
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
        let mut groups = BTreeSet::new();
        match search.kind {
            Kind::Plain => {}
            Kind::After(cursor) => hits.retain(|&hit| hit > cursor),
            Kind::Collapsed => hits.retain(|&(_, _, doc)| groups.insert(group(doc))),
            Kind::Fused(window) => hits = fused(&hits, window),
            Kind::Pages(_) => return Answer { hits, total, counts },
        }
        Answer {
            hits: hits.into_iter().skip(search.skip).take(search.size).collect(),
            total,
            counts,
        }
    }
}

fn fused(hits: &[Place], window: usize) -> Vec<Place> {
    let mut scores = BTreeMap::<Place, f64>::new();
    for list in 0..2 {
        let mut hits = hits.to_vec();
        hits.sort_by_key(|&(key, shard, doc)| (key_in_list(list, key, doc), shard, doc));
        for (rank, (_, shard, doc)) in (1..).zip(hits).take(window) {
            *scores.entry((0, shard, doc)).or_default() += 1.0 / f64::from(60 + rank);
        }
    }
    let mut scores = Vec::from_iter(scores);
    scores.sort_by(|a, b| b.1.total_cmp(&a.1));
    scores.into_iter().map(|(hit, _)| hit).collect()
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
            version: pick(random, [1, 2, 3, 4, 5, 5, 5, 5, 5, 5]),
            link_delay: Duration::from_millis(pick(random, [0, 1, 20])),
            keeps_contexts: random.u8(..3) > 0,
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
        // Some shards have many more of the best hits than their share.
        let (most, least_key) = (pick(random, [20, 20, 120]), pick(random, [0, 6, 9]));
        let keys = (0..random.u8(..most)).map(|_| random.u8(least_key..12)).collect();
        Self { copies, recovering, keys }
    }
}

impl SearchPlan {
    fn new(random: &mut Rng, timeout: Duration) -> Self {
        let max_buckets = pick(random, [3, 9, 99, 99, 99, 99, 99, 99]);
        let some_time = timeout.mul_f64(random.f64().powi(4));
        let cursor = (random.u8(..12), random.u32(..9), random.u8(..20));
        let special = [Kind::After(cursor), Kind::Collapsed, Kind::Fused(15), Kind::Pages(40)];
        let kind = if random.bool() { Kind::Plain } else { pick(random, special) };
        Self {
            kind,
            two_rounds_from: pick(random, [0, 0, 256]),
            max_request_bytes: pick(random, [12, 4 << 20]),
            // Some come in bursts.
            at: timeout / 4 * random.u32(..16) + Duration::from_millis(random.u64(..100)),
            query: Ranked { search: random.u64(..), least_key: random.u8(..6), max_buckets },
            skip: if matches!(kind, Kind::Pages(_)) { 0 } else { pick(random, [0, 0, 3, 30, 60]) },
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
