//! An engine over the plan's documents, which is as slow and as broken as the plan says.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use shardwire::search::{
    Abilities, Engine, FetchWindow, Query, Reducer, ShardQuery, ShardResult, Sources, Stage, Total,
};
use shardwire::{Code, Failure, message};
use tokio::time::{Instant, sleep, sleep_until};

use super::plan::{Fault, FaultKind, Plan};

message! {
    /// Ranks by key, and counts the matches of each key.
    #[derive(Clone, Debug)]
    pub struct Ranked {
        pub search: u64,
        pub least_key: u8,
        pub max_buckets: usize,
    }
}

impl Ranked {
    pub fn matches(&self, key: u8) -> bool {
        key >= self.least_key
    }
}

impl Query for Ranked {
    type Reducer = Counts;
    /// The search, and the length of each document.
    type FetchOptions = (u64, usize);
}

pub struct Counts(BTreeMap<u8, u64>, usize);

impl Reducer<Ranked> for Counts {
    type Aggregation = BTreeMap<u8, u64>;

    fn new(query: &Ranked, _: Stage) -> Self {
        Self(BTreeMap::new(), query.max_buckets)
    }

    fn add(&mut self, part: Self::Aggregation) -> Result<(), Failure> {
        part.into_iter().for_each(|(key, count)| *self.0.entry(key).or_default() += count);
        match self.0.len() > self.1 {
            true => Err(Failure::permanent(Code::application(1), "too many buckets")),
            false => Ok(()),
        }
    }

    fn finish(self) -> Result<Self::Aggregation, Failure> {
        Ok(self.0)
    }
}

pub fn document(shard: u32, doc: u8, length: usize) -> Vec<u8> {
    [shard as u8, doc].repeat(length)
}

pub fn group(doc: u8) -> Option<u8> {
    Some(doc % 16).filter(|&group| group > 2)
}

pub fn key_in_list(list: usize, key: u8, doc: u8) -> u8 {
    if list == 0 { key } else { doc % 5 }
}

pub struct Planned {
    plan: Arc<Plan>,
    node: usize,
    started: Instant,
    /// The searches and shards that it has failed for recovering.
    refused: Mutex<BTreeSet<(u64, u32)>>,
}

impl Planned {
    pub fn new(plan: Arc<Plan>, node: usize, started: Instant) -> Self {
        Self { plan, node, started, refused: Mutex::default() }
    }

    async fn work(&self, on_shard: Option<u32>) -> Result<(), Failure> {
        let now = self.started.elapsed();
        let mut faults = self.plan.nodes[self.node].faults.iter();
        match faults.find(|fault| (fault.from..fault.until).contains(&now)) {
            Some(&Fault { kind: FaultKind::Slow(time), until, .. }) => {
                sleep(time.min(until - now)).await
            }
            Some(&Fault { kind: FaultKind::Hangs(shard), until, .. })
                if on_shard == Some(shard) =>
            {
                sleep_until(self.started + until).await;
            }
            _ => sleep(Duration::from_millis(fastrand::u64(..10))).await,
        }
        Ok(())
    }

    fn is_recovering(&self, shard: u32) -> bool {
        self.plan.shards[shard as usize].recovering.contains(&self.node)
    }

    async fn query_one(
        &self,
        request: &ShardQuery<Ranked>,
    ) -> Result<ShardResult<Ranked, u64>, Failure> {
        let (shard, query) = (request.shard().to_u32().unwrap(), request.query());
        request.in_time(self.work(Some(shard))).await?;
        if self.is_recovering(shard) {
            return Err(recovering());
        }
        let keys = &self.plan.shards[shard as usize].keys;
        let matches = Vec::from_iter((0..).zip(keys).filter(|&(_, &key)| query.matches(key)));
        let mut result = ShardResult::new(request, Total::exact(matches.len() as u64));
        let mut counts = BTreeMap::new();
        matches.iter().for_each(|&(_, &key)| *counts.entry(key).or_default() += 1);
        assert!(self.snapshot_of(request).is_none_or(|&own| own == query.search));
        for list in 0..request.lists() {
            result.select_list(list);
            for &(doc, &key) in &matches {
                let group = group(doc).map(|group| [group]);
                let group = group.as_ref().map(|group| &group[..]);
                result.push_in_group(group, [key_in_list(list, key, doc)], [doc], []);
            }
        }
        let result = result.with_aggregation(counts);
        Ok(if self.plan.nodes[self.node].keeps_contexts {
            result.with_context(query.search)
        } else {
            result
        })
    }

    /// The coordinator has seen it fail this shard, and must not come back for its documents.
    pub fn note_refusal(&self, search: u64, shard: u32) {
        self.refused.lock().unwrap().insert((search, shard));
    }
}

impl Engine for Planned {
    type Query = Ranked;
    type Context = u64;

    fn abilities(&self) -> Abilities {
        let without_contexts = Abilities::CURSORS | Abilities::GROUPS | Abilities::LISTS;
        match self.plan.nodes[self.node].keeps_contexts {
            true => without_contexts | Abilities::SNAPSHOTS,
            false => without_contexts,
        }
    }

    async fn query(
        &self,
        shards: Vec<ShardQuery<Ranked>>,
    ) -> Vec<Result<ShardResult<Ranked, u64>, Failure>> {
        join_all(shards.iter().map(|shard| self.query_one(shard))).await
    }

    async fn fetch(
        &self,
        window: FetchWindow<Ranked, u64>,
        sources: &mut Sources,
    ) -> Result<(), Failure> {
        self.work(None).await?;
        let &(search, length) = window.options();
        for wanted in window.documents() {
            let shard = wanted.shard().to_u32().unwrap();
            let is_foreign = wanted.context().is_some_and(|&own| own != search);
            if is_foreign || self.refused.lock().unwrap().contains(&(search, shard)) {
                sources.push_gone();
            } else if self.is_recovering(shard) {
                return Err(recovering());
            } else {
                sources.push(&document(shard, wanted.doc()[0], length));
            }
        }
        Ok(())
    }
}

fn recovering() -> Failure {
    Failure::temporary(Code::UNAVAILABLE, "the shard is recovering")
}
