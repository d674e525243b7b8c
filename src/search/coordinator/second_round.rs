//! Deep pages in two rounds: how much each node sends at first, and who is asked for more. It makes
//! no calls.
//!
//! A node's hits that were held back all rank after the last that it sent. So no more of them can
//! matter than there are places behind that hit among the best, and asking for so many is exact.

use std::collections::BTreeMap;

use super::attempts::AttemptId;
use super::merger::wrong;
use super::ranking::{Ranker, Run};
use crate::failure::Failure;
use crate::search::messages::{MoreHits, MoreHitsRequest, SearchId};
use crate::search::packed::Entry;

/// How many standard deviations a node sends beyond its share. If hits fall on shards by chance, one
/// node in two thousand then has more.
const MARGIN: f64 = 3.3;

/// How many of the `top` hits a node with this `part` of the shards sends at first, if that saves much.
pub(super) fn first_round_hits(top: usize, part: f64) -> Option<usize> {
    let share = top as f64 * part;
    let hits = (share + MARGIN * (share * (1.0 - part)).sqrt()) as usize;
    let hits = hits.saturating_add(2);
    (hits <= top / 3 * 2).then_some(hits)
}

/// What the nodes have held back, by the attempts whose answers are held or merged.
#[derive(Default)]
pub(super) struct Rests(BTreeMap<AttemptId, Rest>);

struct Rest {
    search: SearchId,
    /// The search's number for each shard of the node's request.
    numbers: Vec<Option<usize>>,
    /// The last hit that the node sent.
    last: Run,
    count: usize,
    state: State,
}

enum State {
    Kept,
    /// For so many.
    Asked(usize),
    /// They wait for their attempt to be merged.
    Came(Run),
    /// That does no harm if it turns out that they cannot matter.
    Failed(Failure),
}

impl Rests {
    /// An attempt has answered with `sent`, and has `count` more.
    pub(super) fn add(
        &mut self,
        (id, search): (AttemptId, SearchId),
        (sent, count): (&Run, usize),
        numbers: Vec<Option<usize>>,
        ranker: &Ranker,
    ) -> Result<(), Failure> {
        let last = sent.last().ok_or_else(|| wrong("it holds hits back, but has sent none"))?;
        let last = ranker.run_of(|| [last].into_iter())?;
        self.0.insert(id, Rest { search, numbers, last, count, state: State::Kept });
        Ok(())
    }

    pub(super) fn forget(&mut self, id: AttemptId) {
        self.0.remove(&id);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_unasked(&self) -> bool {
        self.0.values().any(|rest| matches!(rest.state, State::Kept))
    }

    pub(super) fn has_asked(&self) -> bool {
        self.0.values().any(|rest| matches!(rest.state, State::Asked(_)))
    }

    pub(super) fn first_failure(&self) -> Option<(AttemptId, &Failure)> {
        self.0.iter().find_map(|(&id, rest)| match &rest.state {
            State::Failed(failure) => Some((id, failure)),
            _ => None,
        })
    }

    pub(super) fn fail(&mut self, id: AttemptId, failure: Failure) {
        self.0.entry(id).and_modify(|rest| rest.state = State::Failed(failure));
    }

    /// Forgets what cannot matter, and gives the requests for what can. Before every answer is merged
    /// they ask for more than is needed, and never for less.
    pub(super) fn ask_needed(&mut self, ranker: &Ranker) -> Vec<(AttemptId, MoreHitsRequest)> {
        let lasts = self.0.iter().filter_map(|(&id, rest)| Some((rest.last.first()?, id)));
        let mut lasts = Vec::from_iter(lasts);
        lasts.sort_unstable();
        let (hits, ids): (Vec<Entry<'_>>, Vec<_>) = lasts.into_iter().unzip();
        let mut requests = Vec::new();
        for (places, id) in ranker.places_behind(&hits).into_iter().zip(ids) {
            match self.0.get_mut(&id) {
                _ if places == 0 => self.forget(id),
                Some(rest @ Rest { state: State::Kept, .. }) => {
                    requests.push((id, rest.ask(places)))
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
        let Some(rest) = self.0.get_mut(&id) else { return Ok(()) };
        let run = ranker.check(&more.hits.into_items(), &rest.numbers)?;
        let goes_back =
            run.first().zip(rest.last.first()).is_some_and(|(next, last)| next.ranks_before(last));
        if goes_back || !matches!(rest.state, State::Asked(count) if count == run.count) {
            return Err(wrong("its second round does not go on from its first"));
        }
        rest.state = State::Came(run);
        Ok(())
    }

    /// The hits of an attempt's second round, if they have come.
    pub(super) fn take(&mut self, id: AttemptId) -> Option<Run> {
        self.0.get(&id).filter(|rest| matches!(rest.state, State::Came(_)))?;
        match self.0.remove(&id)?.state {
            State::Came(run) => Some(run),
            _ => None,
        }
    }
}

impl Rest {
    fn ask(&mut self, most: usize) -> MoreHitsRequest {
        let count = self.count.min(most);
        self.state = State::Asked(count);
        MoreHitsRequest { search: self.search, count: count as u64 }
    }
}
