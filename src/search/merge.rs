//! Picks the best hits out of runs that are each in rank order, for nodes and the coordinator alike.

use std::collections::HashSet;
use std::hint::select_unpredictable;

use super::packed::{HitRef, key_prefix};

/// Which hits are the best.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub top: usize,
    /// Whether a hit counts only if it is the first of its group. That comes before the cut to `top`.
    pub is_collapsed: bool,
}

/// A hit, and where it stands.
#[derive(Clone, Copy)]
pub(crate) struct Merged<'a> {
    pub hit_ref: HitRef<'a>,
    pub run: usize,
    /// The hit as its run has it.
    pub encoded: &'a [u8],
    /// How many bytes its run has from the start of this hit on.
    pub bytes_left: usize,
}

/// Yields the best hits of all `runs` in rank order.
pub(super) fn best<'a>(
    cut: Cut,
    runs: impl IntoIterator<Item = &'a [u8]>,
) -> impl Iterator<Item = Merged<'a>> {
    let mut groups = cut.is_collapsed.then(HashSet::new);
    let is_first_of_group = move |merged: &Merged<'a>| {
        let group = || merged.hit_ref.group_and_data().ok().map(|(group, _)| group);
        groups.as_mut().is_none_or(|seen| seen.insert(group()))
    };
    Tournament::new(runs).filter(is_first_of_group).take(cut.top)
}

/// A tree of losers over the first hit that each run has left. The next hit then takes one
/// comparison for each level, which is mostly of two numbers, and without a branch to mispredict.
struct Tournament<'a> {
    /// What is left of each run.
    runs: Vec<&'a [u8]>,
    /// The winner, and then who lost at each node. The children of node `n` are `2n` and `2n + 1`,
    /// and the runs follow the last node.
    tree: Vec<Player>,
}

#[derive(Clone, Copy, Default)]
struct Player {
    /// The prefix of the key of the run's first hit. An empty run has the highest, so that it
    /// loses.
    prefix: u64,
    run: usize,
}

impl<'a> Tournament<'a> {
    fn new(runs: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let runs = Vec::from_iter(runs);
        let mut tournament = Self { tree: vec![Player::default(); runs.len()], runs };
        if !tournament.runs.is_empty() {
            tournament.tree[0] = tournament.play_below(1);
        }
        tournament
    }

    /// Returns the winner below `node`.
    fn play_below(&mut self, node: usize) -> Player {
        if let Some(run) = node.checked_sub(self.runs.len()) {
            return self.player(run);
        }
        let (left, right) = (self.play_below(2 * node), self.play_below(2 * node + 1));
        let (winner, loser) = if self.beats(left, right) { (left, right) } else { (right, left) };
        self.tree[node] = loser;
        winner
    }

    #[inline(always)]
    fn player(&self, run: usize) -> Player {
        Player { prefix: HitRef::first_key(self.runs[run]).map_or(u64::MAX, key_prefix), run }
    }

    #[inline(always)]
    fn beats(&self, one: Player, other: Player) -> bool {
        if one.prefix == other.prefix {
            self.wins_tie(one, other)
        } else {
            one.prefix < other.prefix
        }
    }

    fn wins_tie(&self, one: Player, other: Player) -> bool {
        match [one, other].map(|player| HitRef::all(self.runs[player.run]).next()) {
            [Some(ours), Some(theirs)] => (ours, one.run) < (theirs, other.run),
            [ours, _] => ours.is_some(),
        }
    }
}

impl<'a> Iterator for Tournament<'a> {
    type Item = Merged<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Merged<'a>> {
        let run = self.tree.first()?.run;
        let (before, mut rest) = (self.runs[run], self.runs[run]);
        let hit_ref = (!rest.is_empty()).then(|| HitRef::take(&mut rest).ok())??;
        self.runs[run] = rest;
        let (mut winner, mut node) = (self.player(run), (self.runs.len() + run) / 2);
        while node > 0 {
            let rival = self.tree[node];
            let is_beaten = self.beats(rival, winner);
            self.tree[node] = select_unpredictable(is_beaten, winner, rival);
            winner = select_unpredictable(is_beaten, rival, winner);
            node /= 2;
        }
        self.tree[0] = winner;
        let encoded = &before[..before.len() - rest.len()];
        Some(Merged { hit_ref, run, encoded, bytes_left: before.len() })
    }
}

pub(super) fn best_score(known: Option<f32>, other: Option<f32>) -> Option<f32> {
    known.into_iter().chain(other).filter(|score| !score.is_nan()).reduce(f32::max)
}
