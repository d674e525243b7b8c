//! Picks the best hits out of runs that are each in rank order, for nodes and the coordinator alike.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, HashSet};

use super::packed::Entry;

/// Which hits are the best.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub top: usize,
    /// Whether a hit counts only if it is the first of its group. That comes before the cut to `top`.
    pub is_collapsed: bool,
}

/// A hit, and where it stands.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Merged<'a> {
    pub entry: Entry<'a>,
    pub run: usize,
    /// The bytes of its run from this hit on.
    pub from: usize,
    rest: &'a [u8],
}

/// Yields the best hits of all `runs` in rank order. `shard_of` maps a run's index, and the shard that
/// an entry of it names, to the shard that it ranks by.
pub(super) fn best<'a>(
    cut: Cut,
    runs: impl IntoIterator<Item = &'a [u8]>,
    shard_of: impl Fn(usize, usize) -> usize,
) -> impl Iterator<Item = Merged<'a>> {
    let head = move |run: usize, mut rest: &'a [u8]| {
        let from = rest.len();
        let mut entry = (from > 0).then(|| Entry::take(&mut rest).ok())??;
        entry.shard = shard_of(run, entry.shard);
        Some(Reverse(Merged { entry, run, from, rest }))
    };
    let mut heads: BinaryHeap<_> =
        runs.into_iter().enumerate().filter_map(|(run, bytes)| head(run, bytes)).collect();
    let mut groups = cut.is_collapsed.then(HashSet::new);
    std::iter::from_fn(move || {
        let mut first = heads.peek_mut()?;
        let merged = first.0;
        match head(merged.run, merged.rest) {
            Some(next) => *first = next,
            None => drop(PeekMut::pop(first)),
        }
        Some(merged)
    })
    .filter(move |merged| {
        groups
            .as_mut()
            .is_none_or(|seen| seen.insert(merged.entry.group_and_data().ok().map(|it| it.0)))
    })
    .take(cut.top)
}

/// Puts the hits of a run that this node wrote in rank order.
pub(super) fn sort(run: &mut Vec<u8>) {
    if !Entry::all(run).is_sorted() {
        let mut entries: Vec<_> = Entry::all(run).collect();
        entries.sort_unstable();
        let mut sorted = Vec::with_capacity(run.len());
        entries.into_iter().for_each(|entry| entry.put(&mut sorted));
        *run = sorted;
    }
}

pub(super) fn best_score(known: Option<f32>, other: Option<f32>) -> Option<f32> {
    known.into_iter().chain(other).filter(|score| !score.is_nan()).reduce(f32::max)
}
