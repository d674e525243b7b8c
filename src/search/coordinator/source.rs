//! The hits that one node owes a fetch, and how many of them to ask for next. It makes no calls.

use std::mem;
use std::sync::Arc;

use super::assembly::Assembly;
use super::ranking::Ranking;
use super::results::{Place, Session};
use crate::breaker::Reservation;
use crate::failure::Failure;
use crate::search::messages::{FetchFinal, FetchRequest, FetchShard};
use crate::search::packed::Items;
use crate::wire::{Nested, Version};

/// How many hits the first page asks for. Later ones go by how many came.
const FIRST_PAGE_HITS: usize = 256;

/// How many hits a squeezed fetch asks for at first. After each answer it asks for twice as many.
const FIRST_SQUEEZED_HITS: usize = 16;

pub(super) struct Source {
    pub place: Place,
    /// The search's numbers of its shards. Without any, the source is free for another node.
    pub shards: Vec<usize>,
    /// Why its hits will not come.
    pub lost: Option<Arc<Failure>>,
    /// The hits that it owes, in the order in which they are due, after the first `delivered`.
    owed: Items,
    owed_charge: Option<Reservation>,
    pub delivered: usize,
    pub assembly: Assembly<Arc<Ranking>>,
    /// How many hits to ask for at once.
    most_hits: usize,
    asked_hits: usize,
    /// How many hits the last request that was answered in full had.
    answered_hits: usize,
    /// Whether the node turned out to have no streams.
    is_paged: bool,
}

impl Source {
    pub(super) fn new(session: &Session, place: Place) -> Self {
        let mut source = Self {
            place,
            shards: Vec::new(),
            lost: None,
            owed: Items::default(),
            owed_charge: None,
            delivered: 0,
            assembly: Assembly::new(session.ranking.clone(), 0),
            most_hits: usize::MAX,
            asked_hits: 0,
            answered_hits: 0,
            is_paged: false,
        };
        let versions = session.nodes.remote(place.node).versions();
        if versions.is_some_and(|versions| versions.transport() < Version::STREAMS) {
            source.use_pages();
        }
        source
    }

    pub(super) fn owe(&mut self, hits: Items, charge: Reservation) {
        (self.owed, self.owed_charge) = (hits, Some(charge));
    }

    pub(super) fn is_paged(&self) -> bool {
        self.is_paged
    }

    pub(super) fn use_pages(&mut self) {
        (self.is_paged, self.most_hits) = (true, self.most_hits.min(FIRST_PAGE_HITS));
    }

    /// Asks for half as much from now on. Returns whether there is such a thing.
    pub(super) fn halve(&mut self) -> bool {
        self.most_hits = self.asked_hits / 2;
        self.most_hits > 0
    }

    /// The next request, from the first hit that was not delivered. A request's chunks never grow,
    /// so a fetch whose share `is_squeezed` asks for its hits in several.
    pub(super) fn request<O>(
        &mut self,
        session: &Session,
        options: O,
        is_squeezed: bool,
    ) -> FetchRequest<O> {
        let Session { settings, ranking, answered, .. } = session;
        self.owed.split_wanted(mem::take(&mut self.delivered), usize::MAX);
        let most_hits = match is_squeezed {
            true => {
                self.most_hits.min(self.answered_hits.saturating_mul(2).max(FIRST_SQUEEZED_HITS))
            }
            false => self.most_hits,
        };
        let hits = self.owed.clone().split_wanted(most_hits, settings.max_request_bytes.max(1));
        self.asked_hits = hits.count();
        self.assembly = Assembly::new(ranking.clone(), self.asked_hits);
        let shards = self.shards.iter().map(|&shard| FetchShard {
            id: ranking.shards[shard].id.clone(),
            params: ranking.shards[shard].params.clone(),
            has_context: answered[shard].as_ref().is_some_and(|answered| answered.has_context),
        });
        FetchRequest {
            search: self.place.search,
            shards: shards.collect(),
            options: Nested(options),
            hits,
        }
    }

    /// Takes the reply that ends a request.
    pub(super) fn handle_final(&mut self, last: FetchFinal) -> Result<(), Failure> {
        if self.is_paged {
            self.most_hits = last.hits.count().saturating_mul(2);
        }
        self.assembly.push_final(last, self.is_paged)?;
        self.answered_hits = self.asked_hits;
        Ok(())
    }
}
