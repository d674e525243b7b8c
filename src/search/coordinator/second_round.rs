//! Deep pages in two rounds: how much each node sends at first, and who is asked for more. It makes
//! no calls.
//!
//! A node's hits that were held back all rank after the last that it sent. So no more of them can
//! matter than there are places behind that hit among the best, and asking for so many is exact.
//!
//! A merge cannot be undone. So an answer with hits held back stays unmerged until those have come,
//! or until no answer's can matter. If they matter and cannot be had, the answer is withdrawn.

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

/// What the nodes have held back, by the attempts whose answers are not merged yet.
#[derive(Default)]
pub(super) struct SecondRound {
    unmerged: BTreeMap<AttemptId, HeldBack>,
    /// The last hit of each second round that did not ask for all. Its node has dropped the rest.
    cut_after: Vec<(AttemptId, Run)>,
}

/// How far the search has come.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub is_first_round_finished: bool,
    /// Whether the second round can no longer wait for the first.
    pub is_late: bool,
    pub allows_partial: bool,
}

/// What the shell must do about an attempt.
pub(super) enum Decision {
    Ask(MoreHitsRequest),
    /// Merge its answer without the hits that were held back.
    Merge,
    Withdraw,
}

struct HeldBack {
    search: SearchId,
    /// For each shard of the node's request, its index in the search, or `None` if it failed.
    shard_indexes: Vec<Option<usize>>,
    /// The last hit that the node sent, and how many it sent.
    last: Run,
    sent_count: usize,
    count: usize,
    /// Whether the answer has won against the other attempts on its shards.
    is_taken: bool,
    state: State,
}

enum State {
    NotAsked,
    /// The node was asked for this many hits.
    Asked(usize),
    /// The hits have come, and wait for their answer to be taken.
    Received(Run),
    /// The request failed. That does no harm if another answer takes this one's place, or if it
    /// turns out that the hits cannot be among the best.
    Failed,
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
        let held_back = HeldBack {
            search,
            shard_indexes,
            last: ranker.run_of(|| [last].into_iter())?,
            sent_count: sent.count,
            count,
            is_taken: false,
            state: State::NotAsked,
        };
        self.unmerged.insert(id, held_back);
        Ok(())
    }

    /// Forgets an attempt, and gives the hits of its second round if they have come.
    pub(super) fn remove(&mut self, id: AttemptId) -> Option<Run> {
        match self.unmerged.remove(&id)?.state {
            State::Received(run) => Some(run),
            _ => None,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unmerged.is_empty()
    }

    /// Whether the attempt's answer must wait for hits that were held back.
    pub(super) fn lacks_hits(&self, id: AttemptId) -> bool {
        self.unmerged.get(&id).is_some_and(|it| !matches!(it.state, State::Received(_)))
    }

    pub(super) fn is_taken(&self, id: AttemptId) -> bool {
        self.unmerged.get(&id).is_some_and(|held_back| held_back.is_taken)
    }

    pub(super) fn note_taken(&mut self, id: AttemptId) {
        self.unmerged.entry(id).and_modify(|held_back| held_back.is_taken = true);
    }

    /// While the attempt's second round runs, how many times as many hits it has as the first.
    pub(super) fn size_factor(&self, id: AttemptId) -> Option<u32> {
        let held_back = self.unmerged.get(&id)?;
        let State::Asked(count) = held_back.state else { return None };
        Some(u32::try_from(count.div_ceil(held_back.sent_count)).unwrap_or(u32::MAX))
    }

    pub(super) fn fail(&mut self, id: AttemptId) {
        self.unmerged.entry(id).and_modify(|held_back| held_back.state = State::Failed);
    }

    /// Says what to do now. `first_hits` gives the hits of an answer that is not merged.
    pub(super) fn decide<'a>(
        &mut self,
        progress: Progress,
        ranker: &'a Ranker,
        first_hits: impl Fn(AttemptId) -> &'a Run,
    ) -> Vec<(AttemptId, Decision)> {
        let may_ask = progress.is_first_round_finished || progress.is_late;
        if !may_ask && self.unmerged.values().all(|it| matches!(it.state, State::NotAsked)) {
            return Vec::new();
        }
        let taken = self.unmerged.iter().filter(|(_, held_back)| held_back.is_taken);
        let lasts = taken.clone().map(|(&id, held_back)| (id, &held_back.last));
        let ranks_left = ranks_left(ranker, lasts, taken.map(|(&id, _)| first_hits(id)));

        // Each answer's hits may be what makes the others' needless, so all are merged together.
        // One whose second round has failed is the last resort, since its node may be gone, and its
        // contexts with it. It waits for the queries that may replace it.
        let has_failed = |&(id, _): &(_, _)| matches!(self.unmerged[&id].state, State::Failed);
        let may_merge = progress.is_first_round_finished || !ranks_left.iter().any(has_failed);
        let mut decisions = Vec::new();
        if may_merge && !ranks_left.is_empty() && ranks_left.iter().all(|&(_, left)| left == 0) {
            decisions.extend(ranks_left.iter().map(|&(id, _)| (id, Decision::Merge)));
            return decisions;
        }
        if may_ask {
            self.ask_needed(progress, &ranks_left, &mut decisions);
        }
        let needed = ranks_left.iter().filter(|&&(_, left)| left > 0);
        let needed = needed.map(|&(id, _)| (id, &self.unmerged[&id].state));
        let failed = needed.map(|(id, state)| match state {
            State::Failed => Some((id, Decision::Withdraw)),
            _ => None,
        });
        // Any hits that are still to come may show that the missing ones do not matter.
        if progress.is_first_round_finished {
            decisions.extend(failed.collect::<Option<Vec<_>>>().unwrap_or_default());
        }
        decisions
    }

    /// Checks a second round's answer, and keeps it.
    pub(super) fn receive(
        &mut self,
        id: AttemptId,
        more: MoreHits,
        ranker: &Ranker,
    ) -> Result<(), Failure> {
        let Some(held_back) = self.unmerged.get_mut(&id) else { return Ok(()) };
        let run = ranker.check(&more.hits.into_items(), &held_back.shard_indexes)?;
        let goes_back = run
            .first()
            .zip(held_back.last.first())
            .is_some_and(|(next, last)| next.ranks_before(last));
        if goes_back || !matches!(held_back.state, State::Asked(count) if count == run.count) {
            return Err(wrong_answer("its second round does not go on from its first"));
        }
        if let Some(last) = run.last().filter(|_| run.count < held_back.count) {
            self.cut_after.push((id, ranker.run_of(|| [last].into_iter())?));
        }
        held_back.state = State::Received(run);
        Ok(())
    }

    /// Once all is merged, an attempt that was asked for too few hits. That happens only if its
    /// request counted on an answer that was then replaced by one with fewer of the best hits.
    pub(super) fn cut_too_short(&self, ranker: &Ranker) -> Option<AttemptId> {
        if self.cut_after.is_empty() {
            return None;
        }
        let lasts = self.cut_after.iter().map(|(id, last)| (*id, last));
        let ranks_left = ranks_left(ranker, lasts, std::iter::empty());
        ranks_left.into_iter().find_map(|(id, left)| (left > 0).then_some(id))
    }

    /// A node can be asked only once. A partial search may yet lose any answer that is not merged,
    /// so it asks a node for all its hits, and asks every node once time is short.
    fn ask_needed(
        &mut self,
        progress: Progress,
        ranks_left: &[(AttemptId, usize)],
        decisions: &mut Vec<(AttemptId, Decision)>,
    ) {
        let needs = ranks_left.iter().map(|&(id, left)| match progress.allows_partial {
            true if left > 0 || progress.is_late => (id, usize::MAX),
            _ => (id, left),
        });
        // An answer may be taken as late as the deadline, and must be whole by then.
        let not_taken = self.unmerged.iter().filter(|(_, it)| !it.is_taken && progress.is_late);
        for (id, most) in Vec::from_iter(needs.chain(not_taken.map(|(&id, _)| (id, usize::MAX)))) {
            if let Some(held_back @ HeldBack { state: State::NotAsked, .. }) =
                self.unmerged.get_mut(&id).filter(|_| most > 0)
            {
                decisions.push((id, Decision::Ask(held_back.ask(most))));
            }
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

/// For each attempt, how many places among the best are behind its last hit. Those with the most
/// come first.
fn ranks_left<'a, 'b>(
    ranker: &'a Ranker,
    lasts: impl Iterator<Item = (AttemptId, &'b Run)>,
    unmerged: impl Iterator<Item = &'a Run>,
) -> Vec<(AttemptId, usize)> {
    let mut lasts = Vec::from_iter(lasts.filter_map(|(id, last)| Some((last.first()?, id))));
    lasts.sort_unstable();
    let (hits, ids): (Vec<HitRef<'_>>, Vec<_>) = lasts.into_iter().unzip();
    ids.into_iter().zip(ranker.ranks_left_after(&hits, unmerged)).collect()
}
