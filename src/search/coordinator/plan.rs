//! The plan of a fetch: which source owes the next hit, and which shards each has. It makes no calls.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use super::batch::{self, FetchBatch, Listed};
use super::nodes::NodeId;
use super::ranking::{Ids, Route};
use super::results::{Place, Session};
use super::source::Source;
use super::{Fetched, Hit, MissingHit};
use crate::failure::{Code, Failure};
use crate::search::packed::{wanted_capacity, wanted_len};

pub(super) struct Plan {
    pub session: Arc<Session>,
    /// The hits to yield, if not all of them in rank order.
    order: Option<Vec<usize>>,
    count: usize,
    yielded: usize,
    /// Empty until [`Plan::begin`].
    pub sources: Vec<Source>,
    /// For each shard of the search that has a hit left.
    routes: Vec<Route>,
}

/// What becomes of a shard when its source is broken up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    FetchedAt(Place),
    LostAt(Place),
}

impl Plan {
    pub(super) fn new(session: Arc<Session>, order: Option<Vec<usize>>) -> Self {
        let count = order.as_ref().map_or(session.ranking.len(), Vec::len);
        let routes = vec![Route::default(); session.ranking.shards.len()];
        Self { session, order, count, yielded: 0, sources: Vec::new(), routes }
    }

    pub(super) fn left(&self) -> usize {
        self.count - self.yielded
    }

    /// Deals the hits out to the nodes that answered for them. No ids are [listed](Plan::list_ids) yet.
    pub(super) fn begin(&mut self) -> Result<(), Failure> {
        let session = self.session.clone();
        let answered = session.answered.iter().enumerate();
        let fates = answered.filter_map(|(shard, answered)| {
            Some((shard, Fate::FetchedAt(answered.as_ref()?.place)))
        });
        self.deal(fates, None)
    }

    /// The next hit, if it has arrived.
    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<Fetched> {
        let index = (self.yielded < self.count).then(|| self.hit_at(self.yielded))?;
        let source = self.source_of(index);
        let source = self.sources.get_mut(source)?;
        let document = source.assembly.take()?;
        source.delivered += 1;
        self.yielded += 1;
        Some(Fetched { document, index })
    }

    /// Adds the next hits that have arrived to an empty batch. Returns whether there were any.
    pub(super) fn take_batch(&mut self, batch: &mut FetchBatch) -> bool {
        batch.chunks.resize(self.sources.len(), None);
        for position in self.yielded..self.count.min(self.yielded + batch::MAX_HITS) {
            let index = self.hit_at(position);
            let number = self.source_of(index);
            let Some(source) = self.sources.get_mut(number) else { break };
            let Some(span) = source.assembly.take_span(&mut batch.chunks[number]) else { break };
            source.delivered += 1;
            batch.hits.push(Listed { index, source: number, span });
        }
        self.yielded += batch.hits.len();
        !batch.hits.is_empty()
    }

    /// The next hit, if it is known that it will not arrive.
    pub(super) fn take_missing(&mut self) -> Option<MissingHit> {
        let index = (self.yielded < self.count).then(|| self.hit_at(self.yielded))?;
        let source = self.sources.get(self.source_of(index))?;
        let missing = MissingHit {
            failure: source.lost.clone()?,
            node: self.session.nodes.address(source.place.node).clone(),
            hit: Hit { ranking: self.session.ranking.clone(), index },
        };
        self.yielded += 1;
        Some(missing)
    }

    /// The source that owes the next hit.
    pub(super) fn due(&self) -> usize {
        self.source_of(self.hit_at(self.yielded))
    }

    /// The shards of the source that is due which a failure of its is about.
    pub(super) fn blamed_for(&self, failure: &Failure) -> BTreeSet<usize> {
        let Session { ranking, answered, .. } = &*self.session;
        let all = self.sources[self.due()].shards.iter().copied();
        let is_named = |&shard: &usize| match failure.detail("shard") {
            // The contexts of one answer go together.
            Some(_) if failure.code() == Code::CONTEXT_LOST => {
                answered[shard].iter().any(|own| own.has_context)
            }
            Some(name) => ranking.shards[shard].id.to_string() == name,
            None => false,
        };
        let named: BTreeSet<_> = all.clone().filter(is_named).collect();
        if named.is_empty() { all.collect() } else { named }
    }

    /// If the next hit has a copy that `may_use` allows, moves all the shards of its source that do.
    /// Returns whether it has. That source's request is void then.
    pub(super) fn fail_over(
        &mut self,
        may_use: impl Fn(usize, NodeId) -> bool,
    ) -> Result<bool, Failure> {
        let (session, place) = (self.session.clone(), self.sources[self.due()].place);
        let elsewhere = |shard| other_copy(&session, shard, place, &may_use);
        if elsewhere(session.ranking.shard_of(self.hit_at(self.yielded))).is_none() {
            return Ok(false);
        }
        self.break_up(|shard| Fate::FetchedAt(elsewhere(shard).unwrap_or(place)), None)
            .map(|()| true)
    }

    /// Takes the `blamed` shards from the source that is due. Those without another copy are lost.
    /// That source's request is void then.
    pub(super) fn give_up(
        &mut self,
        blamed: &BTreeSet<usize>,
        failure: Failure,
        may_use: impl Fn(usize, NodeId) -> bool,
    ) -> Result<(), Failure> {
        let (session, place) = (self.session.clone(), self.sources[self.due()].place);
        let fate = |shard| match blamed.contains(&shard) {
            true => other_copy(&session, shard, place, &may_use)
                .map_or(Fate::LostAt(place), Fate::FetchedAt),
            false => Fate::FetchedAt(place),
        };
        self.break_up(fate, Some(Arc::new(failure)))
    }

    fn break_up(
        &mut self,
        fate: impl Fn(usize) -> Fate,
        loss: Option<Arc<Failure>>,
    ) -> Result<(), Failure> {
        let due = self.due();
        let vacant = Source::new(&self.session, self.sources[due].place);
        let shards = mem::replace(&mut self.sources[due], vacant).shards;
        self.deal(shards.into_iter().map(|shard| (shard, fate(shard))), loss)?;
        self.list_ids(usize::MAX);
        Ok(())
    }

    /// Gives the shards that share a fate a new source, which owes their hits that are left.
    fn deal(
        &mut self,
        fates: impl Iterator<Item = (usize, Fate)>,
        loss: Option<Arc<Failure>>,
    ) -> Result<(), Failure> {
        let (session, ids) = (self.session.clone(), self.count_ids());
        let mut groups = BTreeMap::<Fate, Vec<usize>>::new();
        for (shard, fate) in fates.filter(|&(shard, _)| ids[shard].hits > 0) {
            groups.entry(fate).or_default().push(shard);
        }
        for (fate, shards) in groups {
            let (Fate::FetchedAt(place) | Fate::LostAt(place)) = fate;
            let source = self.add_source(Source::new(&session, place), shards);
            if let Fate::LostAt(_) = fate {
                self.sources[source].lost = loss.clone();
                continue;
            }
            let (mut hits, mut bytes) = (0, 0);
            for &shard in &self.sources[source].shards {
                hits += ids[shard].hits;
                bytes += wanted_len(self.routes[shard].index, ids[shard].hits, ids[shard].bytes);
            }
            let charge = session.kept.try_reserve(wanted_capacity(bytes));
            let what = format_args!("fetching {} hits", self.count);
            self.sources[source].owe(hits, charge.map_err(|trip| Failure::tripped(what, &trip))?);
        }
        Ok(())
    }

    /// Gives the sources that lack them the ids of their hits, among the next `most` of the fetch.
    pub(super) fn list_ids(&mut self, most: usize) {
        let due = self.yielded..self.count.min(self.yielded.saturating_add(most));
        let is_all = due.end == self.count;
        let mut lists = Vec::from_iter(self.sources.iter().map(|source| source.new_list(is_all)));
        if lists.iter().all(|list| list.capacity() == 0) {
            return;
        }
        let ranking = &self.session.ranking;
        match &self.order {
            None => ranking.deal(due, &self.routes, &mut lists),
            Some(order) => ranking.deal(order[due].iter().copied(), &self.routes, &mut lists),
        }
        for (source, list) in self.sources.iter_mut().zip(lists).filter(|(_, it)| it.capacity() > 0)
        {
            source.set_list(list, is_all);
        }
    }

    /// Takes a vacant place if there is one, so that failing over again and again adds up to nothing.
    fn add_source(&mut self, mut source: Source, shards: Vec<usize>) -> usize {
        let vacant = self.sources.iter().position(|source| source.shards.is_empty());
        let number = vacant.unwrap_or(self.sources.len());
        for (index, &shard) in shards.iter().enumerate() {
            self.routes[shard] = Route { source: number as u32, index: index as u32 };
        }
        source.shards = shards;
        match self.sources.get_mut(number) {
            Some(vacant) => *vacant = source,
            None => self.sources.push(source),
        }
        number
    }

    fn count_ids(&self) -> Vec<Ids> {
        let ranking = &self.session.ranking;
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
    fn source_of(&self, hit: usize) -> usize {
        if self.sources.len() == 1 {
            return 0;
        }
        self.routes[self.session.ranking.shard_of(hit)].source as usize
    }
}

/// Only a shard without a context has one.
fn other_copy(
    session: &Session,
    shard: usize,
    from: Place,
    may_use: impl Fn(usize, NodeId) -> bool,
) -> Option<Place> {
    let copies = session.answered[shard].iter().flat_map(|answered| &answered.copies);
    let others = copies.copied().filter(|&copy| copy != from.node && may_use(shard, copy));
    others.min_by_key(|&copy| session.nodes.is_down(copy)).map(|node| Place { node, ..from })
}
