//! The hits that one node owes a fetch, and how many of them to ask for next. It makes no calls.

use std::mem;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::assembly::Assembly;
use super::feeder::{PART_BYTES, Unsent};
use super::ranking::Ranking;
use super::results::{Place, Session};
use crate::breaker::Reservation;
use crate::failure::Failure;
use crate::search::messages::{FetchFinal, FetchRequest, FetchShard};
use crate::search::packed::{Items, count_wanted};
use crate::wire::{Nested, Version, Versions};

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
    /// How many it owes, while `owed` has only the first of them.
    unlisted: Option<usize>,
    /// The request that was made meanwhile, which waits for the ids after so many.
    waiting: Option<(oneshot::Sender<Items>, usize)>,
    pub delivered: usize,
    pub assembly: Assembly<Arc<Ranking>>,
    /// How many hits to ask for at once.
    most_hits: usize,
    asked_hits: usize,
    /// How many hits the last request that was answered in full had.
    answered_hits: usize,
    pub way: Way,
    /// Whether its last request was a long one.
    pub is_fed: bool,
}

/// The best way to fetch that the node is thought to have.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Way {
    Pages,
    Stream,
    /// A stream, whose ids come as they are needed if they are many.
    LongStream,
}

impl Source {
    pub(super) fn new(session: &Session, place: Place) -> Self {
        let mut source = Self {
            place,
            shards: Vec::new(),
            lost: None,
            owed: Items::default(),
            owed_charge: None,
            unlisted: None,
            waiting: None,
            delivered: 0,
            assembly: Assembly::new(session.ranking.clone(), 0),
            most_hits: usize::MAX,
            asked_hits: 0,
            answered_hits: 0,
            way: Way::LongStream,
            is_fed: false,
        };
        let version = session.nodes.remote(place.node).versions().map(Versions::transport);
        for needed in [Version::CURSORS, Version::STREAMS] {
            if version.is_some_and(|version| version < needed) {
                source.use_older_way();
            }
        }
        source
    }

    /// `charge` is for the list of their ids.
    pub(super) fn owe(&mut self, hits: usize, charge: Reservation) {
        (self.unlisted, self.owed_charge) = (Some(hits), Some(charge));
    }

    /// Room for all its ids or for the first, or none if it has them.
    pub(super) fn new_list(&self, is_all: bool) -> Vec<u8> {
        let charge = self.owed_charge.as_ref().filter(|_| self.unlisted.is_some());
        let most_bytes = if is_all { usize::MAX } else { PART_BYTES };
        Vec::with_capacity(charge.map_or(0, Reservation::bytes).min(most_bytes))
    }

    pub(super) fn set_list(&mut self, list: Vec<u8>, is_all: bool) {
        let left = self.unlisted.take_if(|_| is_all).unwrap_or_else(|| count_wanted(&list));
        self.owed = Items { left, bytes: list.into() };
        if let Some((request, sent_hits)) = self.waiting.take() {
            let mut rest = self.owed.clone();
            rest.split_wanted(sent_hits, usize::MAX);
            request.send(rest).ok();
        }
    }

    pub(super) fn is_paged(&self) -> bool {
        self.way == Way::Pages
    }

    pub(super) fn use_older_way(&mut self) {
        match self.way {
            Way::LongStream => self.way = Way::Stream,
            _ => (self.way, self.most_hits) = (Way::Pages, self.most_hits.min(FIRST_PAGE_HITS)),
        }
    }

    /// Asks for half as much from now on. Returns whether there is such a thing.
    pub(super) fn halve(&mut self) -> bool {
        self.most_hits = self.asked_hits / 2;
        self.most_hits > 0
    }

    /// The next request, from the first hit that was not delivered. A request's chunks never grow,
    /// so a fetch whose share `is_squeezed` asks for its hits in several.
    ///
    /// If it is a long one, this also gives the ids that are to follow, and their number.
    pub(super) fn request<O>(
        &mut self,
        session: &Session,
        options: O,
        is_squeezed: bool,
    ) -> (FetchRequest<O>, Option<(Unsent, usize)>) {
        let Session { settings, ranking, answered, .. } = session;
        self.owed.split_wanted(mem::take(&mut self.delivered), usize::MAX);
        let most_hits = match is_squeezed {
            true => {
                self.most_hits.min(self.answered_hits.saturating_mul(2).max(FIRST_SQUEEZED_HITS))
            }
            false => self.most_hits,
        };
        let (mut ids, most_bytes) = (self.owed.clone(), settings.max_request_bytes.max(1));
        let (hits, unsent) = if self.way == Way::LongStream {
            let part_bytes = most_bytes.min(PART_BYTES).min(settings.chunk_bytes);
            let mut ids = ids.split_wanted(most_hits, usize::MAX).into_items();
            self.asked_hits = self.unlisted.unwrap_or(ids.left);
            let first = ids.split_wanted(usize::MAX, part_bytes);
            let unsent = (first.count() < self.asked_hits)
                .then(|| self.unsent(ids, first.count(), part_bytes));
            (first, unsent)
        } else {
            let hits = ids.split_wanted(most_hits, most_bytes);
            self.asked_hits = hits.count();
            (hits, None)
        };
        self.is_fed = unsent.is_some();
        let unsent = unsent.map(|unsent| (unsent, self.asked_hits - hits.count()));
        self.assembly = Assembly::new(ranking.clone(), self.asked_hits);
        let shards = self.shards.iter().map(|&shard| FetchShard {
            id: ranking.shards[shard].id.clone(),
            params: ranking.shards[shard].params.clone(),
            has_context: answered[shard].as_ref().is_some_and(|answered| answered.has_context),
        });
        let (search, shards, options) = (self.place.search, shards.collect(), Nested(options));
        (FetchRequest { search, shards, options, hits }, unsent)
    }

    fn unsent(&mut self, rest: Items, sent_hits: usize, part_bytes: usize) -> Unsent {
        let (request, ids) = oneshot::channel();
        match self.unlisted {
            Some(_) => self.waiting = Some((request, sent_hits)),
            None => drop(request.send(rest)),
        }
        Unsent { ids, sent_hits, part_bytes }
    }

    /// Takes the reply that ends a request.
    pub(super) fn handle_final(&mut self, last: FetchFinal) -> Result<(), Failure> {
        if self.is_paged() {
            self.most_hits = last.hits.count().saturating_mul(2);
        }
        self.assembly.push_final(last, self.is_paged())?;
        self.answered_hits = self.asked_hits;
        Ok(())
    }
}
