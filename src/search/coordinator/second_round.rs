//! Deep pages in two rounds: how much each node sends at first, and who is asked for more. It makes
//! no calls.
//!
//! A node's hits that were held back all rank after the last that it sent. So no more of them can
//! matter than there are places behind that hit among the best, and asking for so many is exact.

use std::collections::BTreeMap;

use super::attempts::AttemptId;
use super::ranking::{Ranker, Run};
use crate::failure::Failure;
use crate::search::error::wrong_answer;
use crate::search::messages::{MoreHits, MoreHitsRequest, SearchId};
use crate::search::packed::HitRef;

/// How many standard deviations a node sends beyond its share. If hits fall on shards by chance, one
/// node in two thousand then has more.
const MARGIN: f64 = 3.3;

/// How many of the `top` hits a node with this `part` of the shards sends at first, if that saves much.
pub(super) fn first_round_hits(top: usize, part: f64) -> Option<usize> {
    let share = top as f64 * part;
    let hits = (share + MARGIN * (share * (1.0 - part)).sqrt()) as usize;
    let hits = hits.saturating_add(2);
    // A second round may cost a round trip, which is worth it only to save a third of the hits.
    let most_hits = top / 3 * 2;
    (hits <= most_hits).then_some(hits)
}

/// What the nodes have held back, by the attempts whose answers are held or merged.
#[derive(Default)]
pub(super) struct SecondRound(BTreeMap<AttemptId, HeldBack>);

struct HeldBack {
    search: SearchId,
    /// For each shard of the node's request, its index in the search, or `None` if it failed.
    shard_indexes: Vec<Option<usize>>,
    /// The last hit that the node sent.
    last: Run,
    count: usize,
    state: State,
}

enum State {
    NotAsked,
    /// The node was asked for this many hits.
    Asked(usize),
    /// The hits have come, and wait for their attempt to be merged.
    Received(Run),
    /// The request failed. That does no harm if it turns out that the hits cannot be among the
    /// best.
    Failed(Failure),
}

impl SecondRound {
    /// An attempt has answered with `sent`, and has `count` more.
    pub(super) fn add(
        &mut self,
        id: AttemptId,
        search: SearchId,
        sent: &Run,
        count: usize,
        shard_indexes: Vec<Option<usize>>,
        ranker: &Ranker,
    ) -> Result<(), Failure> {
        let last =
            sent.last().ok_or_else(|| wrong_answer("it holds hits back, but has sent none"))?;
        let last = ranker.run_of(|| [last].into_iter())?;
        self.0.insert(id, HeldBack { search, shard_indexes, last, count, state: State::NotAsked });
        Ok(())
    }

    pub(super) fn forget(&mut self, id: AttemptId) {
        self.0.remove(&id);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_unasked(&self) -> bool {
        self.0.values().any(|held_back| matches!(held_back.state, State::NotAsked))
    }

    pub(super) fn has_asked(&self) -> bool {
        self.0.values().any(|held_back| matches!(held_back.state, State::Asked(_)))
    }

    pub(super) fn first_failure(&self) -> Option<(AttemptId, &Failure)> {
        self.0.iter().find_map(|(&id, held_back)| match &held_back.state {
            State::Failed(failure) => Some((id, failure)),
            _ => None,
        })
    }

    pub(super) fn fail(&mut self, id: AttemptId, failure: Failure) {
        self.0.entry(id).and_modify(|held_back| held_back.state = State::Failed(failure));
    }

    /// Forgets the hits that cannot be among the best, and gives the requests for those that can.
    /// While answers are still to be merged, a request may ask for more than is needed, but never
    /// for less.
    pub(super) fn ask_needed(&mut self, ranker: &Ranker) -> Vec<(AttemptId, MoreHitsRequest)> {
        let lasts =
            self.0.iter().filter_map(|(&id, held_back)| Some((held_back.last.first()?, id)));
        let mut lasts = Vec::from_iter(lasts);
        lasts.sort_unstable();
        let (hits, ids): (Vec<HitRef<'_>>, Vec<_>) = lasts.into_iter().unzip();
        let mut requests = Vec::new();
        for (ranks_left, id) in ranker.ranks_left_after(&hits).into_iter().zip(ids) {
            match self.0.get_mut(&id) {
                _ if ranks_left == 0 => self.forget(id),
                Some(held_back @ HeldBack { state: State::NotAsked, .. }) => {
                    requests.push((id, held_back.ask(ranks_left)))
                }
                _ => {}
            }
        }
        requests
    }

    pub(super) fn is_awaited(&self, id: AttemptId) -> bool {
        self.0.contains_key(&id)
    }

    /// Checks a second round's answer, and keeps it.
    pub(super) fn receive(
        &mut self,
        id: AttemptId,
        more: MoreHits,
        ranker: &Ranker,
    ) -> Result<(), Failure> {
        let Some(held_back) = self.0.get_mut(&id) else { return Ok(()) };
        let run = ranker.check(&more.hits.into_items(), &held_back.shard_indexes)?;
        let goes_back = run
            .first()
            .zip(held_back.last.first())
            .is_some_and(|(next, last)| next.ranks_before(last));
        if goes_back || !matches!(held_back.state, State::Asked(count) if count == run.count) {
            return Err(wrong_answer("its second round does not go on from its first"));
        }
        held_back.state = State::Received(run);
        Ok(())
    }

    /// The hits of an attempt's second round, if they have come.
    pub(super) fn take(&mut self, id: AttemptId) -> Option<Run> {
        self.0.get(&id).filter(|held_back| matches!(held_back.state, State::Received(_)))?;
        match self.0.remove(&id)?.state {
            State::Received(run) => Some(run),
            _ => None,
        }
    }
}

impl HeldBack {
    fn ask(&mut self, most: usize) -> MoreHitsRequest {
        let count = self.count.min(most);
        self.state = State::Asked(count);
        MoreHitsRequest { search: self.search, count: count as u64 }
    }
}
