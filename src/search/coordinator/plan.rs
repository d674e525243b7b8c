//! The plan of a fetch: which [`NodeFetch`] has which shards, and which owes the next hit. That one
//! is called *due*. The plan makes no calls.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use super::batch::{self, BatchHit, FetchBatch};
use super::fetched::{Fetched, MissingHit};
use super::finished_query::{FetchTarget, FinishedQuery};
use super::node_fetch::NodeFetch;
use super::nodes::NodeId;
use super::ranking::{Hit, IdTotals, Route};
use crate::failure::{Code, Failure};
use crate::search::messages::{SHARD_DETAIL, SHARD_INDEX_DETAIL};
use crate::search::packed::{wanted_capacity, wanted_len};

pub(super) struct FetchPlan {
    pub query: Arc<FinishedQuery>,
    /// The hits to yield, if not all of them in rank order.
    order: Option<Vec<usize>>,
    count: usize,
    yielded: usize,
    /// This is empty until [`FetchPlan::begin`].
    pub node_fetches: Vec<NodeFetch>,
    /// One item for each shard of the search. It is valid while the shard has a hit left.
    routes: Vec<Route>,
}

/// Where a shard's remaining hits are fetched, or where they were lost.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Assignment {
    Fetch(FetchTarget),
    Lost(FetchTarget),
}

impl FetchPlan {
    pub(super) fn new(query: Arc<FinishedQuery>, order: Option<Vec<usize>>) -> Self {
        let count = order.as_ref().map_or(query.ranking.len(), Vec::len);
        let routes = vec![Route::default(); query.ranking.shards.len()];
        Self { query, order, count, yielded: 0, node_fetches: Vec::new(), routes }
    }

    pub(super) fn left(&self) -> usize {
        self.count - self.yielded
    }

    /// Assigns the shards to the nodes that answered for them. No ids are
    /// [listed](FetchPlan::list_ids) yet.
    pub(super) fn begin(&mut self) -> Result<(), Failure> {
        let query = self.query.clone();
        let answered = query.answered.iter().enumerate();
        let assignments = answered.filter_map(|(shard, answered)| {
            Some((shard, Assignment::Fetch(answered.as_ref()?.target)))
        });
        self.assign(assignments, None)
    }

    /// The next hit, if it has arrived.
    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<Fetched> {
        let index = (self.yielded < self.count).then(|| self.hit_at(self.yielded))?;
        let slot = self.node_fetch_of(index);
        let node_fetch = self.node_fetches.get_mut(slot)?;
        let document = node_fetch.assembly.take()?;
        node_fetch.delivered += 1;
        self.yielded += 1;
        Some(Fetched { document, index })
    }

    /// Adds the next hits that have arrived to an empty batch. Returns whether there were any.
    pub(super) fn take_batch(&mut self, batch: &mut FetchBatch) -> bool {
        batch.chunks.resize(self.node_fetches.len(), None);
        for position in self.yielded..self.count.min(self.yielded + batch::MAX_HITS) {
            let index = self.hit_at(position);
            let slot = self.node_fetch_of(index);
            let Some(node_fetch) = self.node_fetches.get_mut(slot) else { break };
            let Some(span) = node_fetch.assembly.take_span(&mut batch.chunks[slot]) else { break };
            node_fetch.delivered += 1;
            batch.hits.push(BatchHit { index, node_fetch: slot, span });
        }
        self.yielded += batch.hits.len();
        !batch.hits.is_empty()
    }

    /// The next hit, if it is known that it will not arrive.
    pub(super) fn take_missing(&mut self) -> Option<MissingHit> {
        let index = (self.yielded < self.count).then(|| self.hit_at(self.yielded))?;
        let node_fetch = self.node_fetches.get(self.node_fetch_of(index))?;
        let missing = MissingHit {
            failure: node_fetch.lost.clone()?,
            node: self.query.nodes.address(node_fetch.target.node).clone(),
            hit: Hit { ranking: self.query.ranking.clone(), index },
        };
        self.yielded += 1;
        Some(missing)
    }

    /// The index of the node fetch that owes the next hit.
    pub(super) fn due(&self) -> usize {
        self.node_fetch_of(self.hit_at(self.yielded))
    }

    /// The shards that a failure of the due node fetch is about: those that it names, or else all.
    pub(super) fn blamed_for(&self, failure: &Failure) -> BTreeSet<usize> {
        let FinishedQuery { ranking, answered, .. } = &*self.query;
        let all = self.node_fetches[self.due()].shards.iter().copied();
        let is_named = |&shard: &usize| match failure.detail(SHARD_DETAIL) {
            // The contexts of one answer go together.
            Some(_) if failure.code() == Code::CONTEXT_LOST => {
                answered[shard].iter().any(|own| own.has_context)
            }
            Some(name) => ranking.shards[shard].id.to_string() == name,
            None => false,
        };
        let named: BTreeSet<_> = all.clone().filter(is_named).collect();
        let index = failure.detail(SHARD_INDEX_DETAIL).and_then(|index| index.parse().ok());
        match index.and_then(|index| all.clone().nth(index)) {
            Some(shard) if named.contains(&shard) && failure.code() != Code::CONTEXT_LOST => {
                BTreeSet::from([shard])
            }
            _ if named.is_empty() => all.collect(),
            _ => named,
        }
    }

    /// If the next hit has another copy that `may_use` allows, moves every shard of the due node
    /// fetch that has one, and returns true. The caller must then drop that node fetch's request.
    pub(super) fn fail_over(
        &mut self,
        may_use: impl Fn(usize, NodeId) -> bool,
    ) -> Result<bool, Failure> {
        let (query, target) = (self.query.clone(), self.node_fetches[self.due()].target);
        let elsewhere = |shard| other_copy(&query, shard, target, &may_use);
        if elsewhere(query.ranking.shard_of(self.hit_at(self.yielded))).is_none() {
            return Ok(false);
        }
        self.reassign_due(|shard| Assignment::Fetch(elsewhere(shard).unwrap_or(target)), None)
            .map(|()| true)
    }

    /// Moves the `blamed` shards of the due node fetch to other copies. Those without one are lost.
    /// The caller must drop that node fetch's request.
    pub(super) fn give_up(
        &mut self,
        blamed: &BTreeSet<usize>,
        failure: Failure,
        may_use: impl Fn(usize, NodeId) -> bool,
    ) -> Result<(), Failure> {
        let (query, target) = (self.query.clone(), self.node_fetches[self.due()].target);
        let assignment = |shard| match blamed.contains(&shard) {
            true => other_copy(&query, shard, target, &may_use)
                .map_or(Assignment::Lost(target), Assignment::Fetch),
            false => Assignment::Fetch(target),
        };
        self.reassign_due(assignment, Some(Arc::new(failure)))
    }

    /// Replaces the due node fetch by new ones, according to the `assignment` of each of its
    /// shards.
    fn reassign_due(
        &mut self,
        assignment: impl Fn(usize) -> Assignment,
        loss: Option<Arc<Failure>>,
    ) -> Result<(), Failure> {
        let due = self.due();
        let vacant = NodeFetch::new(&self.query, self.node_fetches[due].target);
        let shards = mem::replace(&mut self.node_fetches[due], vacant).shards;
        self.assign(shards.into_iter().map(|shard| (shard, assignment(shard))), loss)?;
        self.list_ids(usize::MAX);
        Ok(())
    }

    /// Makes one node fetch for each group of shards with the same assignment. It owes their
    /// remaining hits.
    fn assign(
        &mut self,
        assignments: impl Iterator<Item = (usize, Assignment)>,
        loss: Option<Arc<Failure>>,
    ) -> Result<(), Failure> {
        let (query, ids) = (self.query.clone(), self.count_ids());
        let mut groups = BTreeMap::<Assignment, Vec<usize>>::new();
        for (shard, assignment) in assignments.filter(|&(shard, _)| ids[shard].hits > 0) {
            groups.entry(assignment).or_default().push(shard);
        }
        for (assignment, shards) in groups {
            let (Assignment::Fetch(target) | Assignment::Lost(target)) = assignment;
            let slot = self.add_node_fetch(NodeFetch::new(&query, target), shards);
            if let Assignment::Lost(_) = assignment {
                self.node_fetches[slot].lost = loss.clone();
                continue;
            }
            let (mut hits, mut bytes) = (0, 0);
            for &shard in &self.node_fetches[slot].shards {
                hits += ids[shard].hits;
                bytes +=
                    wanted_len(self.routes[shard].shard_index, ids[shard].hits, ids[shard].bytes);
            }
            let charge = query.kept.try_reserve(wanted_capacity(bytes));
            let what = format_args!("fetching {} hits", self.count);
            self.node_fetches[slot]
                .owe(hits, charge.map_err(|trip| Failure::tripped(what, &trip))?);
        }
        Ok(())
    }

    /// Lists the ids of the next `most` hits, for the node fetches that do not have theirs yet.
    pub(super) fn list_ids(&mut self, most: usize) {
        let due = self.yielded..self.count.min(self.yielded.saturating_add(most));
        let is_all = due.end == self.count;
        let mut lists =
            Vec::from_iter(self.node_fetches.iter().map(|node_fetch| node_fetch.new_list(is_all)));
        if lists.iter().all(|list| list.capacity() == 0) {
            return;
        }
        let ranking = &self.query.ranking;
        match &self.order {
            None => ranking.append_ids(due, &self.routes, &mut lists),
            Some(order) => ranking.append_ids(order[due].iter().copied(), &self.routes, &mut lists),
        }
        for (node_fetch, list) in
            self.node_fetches.iter_mut().zip(lists).filter(|(_, it)| it.capacity() > 0)
        {
            node_fetch.set_list(list, is_all);
        }
    }

    /// Reuses a vacant slot if there is one, so that repeated failovers do not grow the plan.
    fn add_node_fetch(&mut self, mut node_fetch: NodeFetch, shards: Vec<usize>) -> usize {
        let vacant = self.node_fetches.iter().position(|node_fetch| node_fetch.shards.is_empty());
        let slot = vacant.unwrap_or(self.node_fetches.len());
        for (index, &shard) in shards.iter().enumerate() {
            self.routes[shard] = Route { node_fetch: slot as u32, shard_index: index as u32 };
        }
        node_fetch.shards = shards;
        match self.node_fetches.get_mut(slot) {
            Some(vacant) => *vacant = node_fetch,
            None => self.node_fetches.push(node_fetch),
        }
        slot
    }

    fn count_ids(&self) -> Vec<IdTotals> {
        let ranking = &self.query.ranking;
        if self.order.is_none() && self.yielded == 0 {
            return ranking.all_ids.clone();
        }
        ranking.count_ids((self.yielded..self.count).map(|at| self.hit_at(at)))
    }

    #[inline]
    fn hit_at(&self, position: usize) -> usize {
        self.order.as_ref().map_or(position, |order| order[position])
    }

    #[inline]
    fn node_fetch_of(&self, hit: usize) -> usize {
        if self.node_fetches.len() == 1 {
            return 0;
        }
        self.routes[self.query.ranking.shard_of(hit)].node_fetch as usize
    }
}

/// Another copy to fetch the shard from, preferring one that is up. A shard with a context has
/// none.
fn other_copy(
    query: &FinishedQuery,
    shard: usize,
    from: FetchTarget,
    may_use: impl Fn(usize, NodeId) -> bool,
) -> Option<FetchTarget> {
    let copies = query.answered[shard].iter().flat_map(|answered| &answered.copies);
    let others = copies.copied().filter(|&copy| copy != from.node && may_use(shard, copy));
    others.min_by_key(|&copy| query.nodes.is_down(copy)).map(|node| FetchTarget { node, ..from })
}
