//! One node's part of a fetch: the hits that it owes, and how many of them to ask for next. It
//! makes no calls.

use std::mem;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::assembly::Assembly;
use super::feeder::{PART_BYTES, UnsentIds};
use super::finished_query::{FetchTarget, FinishedQuery};
use super::ranking::Ranking;
use crate::breaker::Reservation;
use crate::failure::Failure;
use crate::search::messages::{FetchFinal, FetchRequest, FetchShard};
use crate::search::packed::{Items, count_wanted};
use crate::wire::{Nested, Version, Versions};

/// How many hits the first page asks for. Later ones go by how many came.
const FIRST_PAGE_HITS: usize = 256;

/// How many hits a squeezed fetch asks for at first. After each answer it asks for twice as many.
const FIRST_SQUEEZED_HITS: usize = 16;

pub(super) struct NodeFetch {
    pub target: FetchTarget,
    /// The indexes of its shards. If there are none, its slot in the plan is vacant.
    pub shards: Vec<usize>,
    /// If its hits will not come, this is why.
    pub lost: Option<Arc<Failure>>,
    /// The ids of its hits, in the order in which they are due. The first `delivered` are done.
    owed: Items,
    owed_charge: Option<Reservation>,
    listing: IdListing,
    /// How many hits of the current request were yielded to the reader.
    pub delivered: usize,
    pub assembly: Assembly<Arc<Ranking>>,
    /// How many hits to ask for at once.
    most_hits: usize,
    asked_hits: usize,
    /// How many hits the last request that was answered in full had.
    answered_hits: usize,
    pub method: FetchMethod,
    /// Whether its last request was a long fetch, whose ids follow in parts.
    pub has_feeder: bool,
}

/// Whether a [`NodeFetch`] has the ids of all the hits that it owes.
enum IdListing {
    /// It has only the first ids of so many `hits`. A long fetch starts like this, so that the node
    /// works while the coordinator lists the rest.
    Partial {
        hits: usize,
        waiting: Option<WaitingFeeder>,
    },
    Complete,
}

/// The feeder of a request that went out before all its ids were listed.
struct WaitingFeeder {
    ids: oneshot::Sender<Items>,
    /// How many ids went with the request.
    sent_hits: usize,
}

/// The newest way to fetch that the node is thought to support.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FetchMethod {
    Pages,
    Stream,
    /// A stream, whose ids come as they are needed if they are many.
    LongStream,
}

impl NodeFetch {
    pub(super) fn new(query: &FinishedQuery, target: FetchTarget) -> Self {
        let mut node_fetch = Self {
            target,
            shards: Vec::new(),
            lost: None,
            owed: Items::default(),
            owed_charge: None,
            listing: IdListing::Complete,
            delivered: 0,
            assembly: Assembly::new(query.ranking.clone(), 0),
            most_hits: usize::MAX,
            asked_hits: 0,
            answered_hits: 0,
            method: FetchMethod::LongStream,
            has_feeder: false,
        };
        let version = query.nodes.remote(target.node).versions().map(Versions::transport);
        for needed in [Version::CURSORS, Version::STREAMS] {
            if version.is_some_and(|version| version < needed) {
                node_fetch.use_older_method();
            }
        }
        node_fetch
    }

    /// Sets how many hits it owes. `charge` pays for the list of their ids, which is made later.
    pub(super) fn owe(&mut self, hits: usize, charge: Reservation) {
        self.listing = IdListing::Partial { hits, waiting: None };
        self.owed_charge = Some(charge);
    }

    /// An empty list with room for all its ids, or for the first part. The list has no capacity if
    /// the ids are all listed already.
    pub(super) fn new_list(&self, is_all: bool) -> Vec<u8> {
        let charge =
            self.owed_charge.as_ref().filter(|_| matches!(self.listing, IdListing::Partial { .. }));
        let most_bytes = if is_all { usize::MAX } else { PART_BYTES };
        Vec::with_capacity(charge.map_or(0, Reservation::bytes).min(most_bytes))
    }

    pub(super) fn set_list(&mut self, list: Vec<u8>, is_all: bool) {
        let (all_hits, waiting) = match &mut self.listing {
            IdListing::Partial { hits, waiting } => (is_all.then_some(*hits), waiting.take()),
            IdListing::Complete => (None, None),
        };
        if is_all {
            self.listing = IdListing::Complete;
        }
        let left = all_hits.unwrap_or_else(|| count_wanted(&list));
        self.owed = Items { left, bytes: list.into() };
        if let Some(WaitingFeeder { ids, sent_hits }) = waiting {
            let mut rest = self.owed.clone();
            rest.split_wanted(sent_hits, usize::MAX);
            ids.send(rest).ok();
        }
    }

    pub(super) fn is_paged(&self) -> bool {
        self.method == FetchMethod::Pages
    }

    pub(super) fn use_older_method(&mut self) {
        match self.method {
            FetchMethod::LongStream => self.method = FetchMethod::Stream,
            _ => {
                (self.method, self.most_hits) =
                    (FetchMethod::Pages, self.most_hits.min(FIRST_PAGE_HITS))
            }
        }
    }

    /// Asks for half as many hits from now on. Returns false if that would be none.
    pub(super) fn halve(&mut self) -> bool {
        self.most_hits = self.asked_hits / 2;
        self.most_hits > 0
    }

    /// The next request, from the first hit that was not delivered. A request's chunks never grow,
    /// so a fetch whose share `is_squeezed` asks for its hits in several.
    ///
    /// If it is a long one, this also gives the ids that are to follow.
    pub(super) fn request<O>(
        &mut self,
        query: &FinishedQuery,
        options: O,
        is_squeezed: bool,
    ) -> (FetchRequest<O>, Option<UnsentIds>) {
        let FinishedQuery { settings, ranking, answered, .. } = query;
        self.owed.split_wanted(mem::take(&mut self.delivered), usize::MAX);
        let most_hits = match is_squeezed {
            true => {
                self.most_hits.min(self.answered_hits.saturating_mul(2).max(FIRST_SQUEEZED_HITS))
            }
            false => self.most_hits,
        };
        let (mut ids, most_bytes) = (self.owed.clone(), settings.max_request_bytes.max(1));
        let (hits, unsent) = if self.method == FetchMethod::LongStream {
            let part_bytes = most_bytes.min(PART_BYTES).min(settings.chunk_bytes);
            let mut ids = ids.split_wanted(most_hits, usize::MAX).into_items();
            self.asked_hits = match self.listing {
                IdListing::Partial { hits, .. } => hits,
                IdListing::Complete => ids.left,
            };
            let first = ids.split_wanted(usize::MAX, part_bytes);
            let unsent = (first.count() < self.asked_hits)
                .then(|| self.unsent(ids, first.count(), part_bytes));
            (first, unsent)
        } else {
            let hits = ids.split_wanted(most_hits, most_bytes);
            self.asked_hits = hits.count();
            (hits, None)
        };
        self.has_feeder = unsent.is_some();
        self.assembly = Assembly::new(ranking.clone(), self.asked_hits);
        let shards = self.shards.iter().map(|&shard| FetchShard {
            id: ranking.shards[shard].id.clone(),
            params: ranking.shards[shard].params.clone(),
            has_context: answered[shard].as_ref().is_some_and(|answered| answered.has_context),
        });
        let (search, shards, options) = (self.target.search, shards.collect(), Nested(options));
        (FetchRequest { search, shards, options, hits }, unsent)
    }

    fn unsent(&mut self, rest: Items, sent_hits: usize, part_bytes: usize) -> UnsentIds {
        let (sender, ids) = oneshot::channel();
        match &mut self.listing {
            IdListing::Partial { waiting, .. } => {
                *waiting = Some(WaitingFeeder { ids: sender, sent_hits })
            }
            IdListing::Complete => drop(sender.send(rest)),
        }
        UnsentIds { ids, sent_hits, more_hits: self.asked_hits - sent_hits, part_bytes }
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
