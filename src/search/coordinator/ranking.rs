//! The hits of a search in rank order, packed, and charged to its budget.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, mem};

use super::Shard;
use crate::ShardId;
use crate::breaker::{Reservation, Tally};
use crate::failure::{Code, Failure};
use crate::search::Cursor;
use crate::search::merge::{Cut, Merged, best};
use crate::search::packed::{HitRef, Items, put_wanted, wanted_doc_len};
use crate::wire::DecodeError;

/// Runs that take no more than this in all are not cut to the best hits, since that would free too
/// little.
const SMALL_BYTES: usize = 4 << 10;

/// Gathers the nodes' hits as they arrive.
pub(crate) struct Ranker {
    /// Holds all that the search keeps.
    kept: Arc<Tally>,
    cut: Cut,
    runs: Vec<Run>,
    count: usize,
}

/// Hits in rank order, with their shards numbered as in the whole search.
pub(crate) struct Run {
    bytes: Vec<u8>,
    pub(super) count: usize,
    /// Where the last hit begins, if this is a node's.
    last_start: usize,
    _charge: Reservation,
}

impl Run {
    pub(super) fn first(&self) -> Option<HitRef<'_>> {
        HitRef::all(&self.bytes).next()
    }

    pub(super) fn last(&self) -> Option<HitRef<'_>> {
        HitRef::all(&self.bytes[self.last_start..]).next()
    }
}

impl Ranker {
    pub(crate) fn new(kept: Arc<Tally>, cut: Cut) -> Self {
        Self { kept, cut, runs: Vec::new(), count: 0 }
    }

    /// Checks a node's hits, and copies them out of the received buffer. `shards` has the search's
    /// number for each shard of the node's request, or `None` for one that failed.
    pub(crate) fn check(&self, hits: &Items, shards: &[Option<usize>]) -> Result<Run, Failure> {
        let bad = |error: DecodeError| Failure::undecodable("a node's list of hits", &error);
        let invalid = |reason| bad(DecodeError::invalid(reason));
        if hits.left > self.cut.top {
            return Err(invalid("it has more hits than were asked for"));
        }
        let highest_shard = shards.iter().flatten().max().copied().unwrap_or(0);
        let mut run = self.new_run(hits.left, hits.renumbered_len(highest_shard))?;
        let (mut rest, mut previous) = (&hits.bytes[..], HitRef::default());
        for _ in 0..hits.left {
            let before = rest;
            let mut hit_ref = HitRef::take(&mut rest).map_err(bad)?;
            let shard = shards.get(hit_ref.shard).copied().flatten();
            hit_ref.shard =
                shard.ok_or_else(|| invalid("a hit is of a shard that did not answer"))?;
            if hit_ref.ranks_before(previous) {
                return Err(invalid("the hits are not in rank order"));
            }
            if self.cut.is_collapsed {
                hit_ref.group_and_data().map_err(bad)?;
            }
            run.last_start = run.bytes.len();
            hit_ref.put_renumbered(&before[..before.len() - rest.len()], &mut run.bytes);
            previous = hit_ref;
        }
        if rest.is_empty() { Ok(run) } else { Err(bad(DecodeError::trailing(rest.len()))) }
    }

    pub(crate) fn add(&mut self, run: Run) -> Result<(), Failure> {
        self.count += run.count;
        self.runs.push(run);
        let _groups = self.reserve_for_groups()?;
        // Cutting only when a third can go keeps the work linear in the hits that arrive.
        let is_worth_cutting = self.count > self.cut.top.saturating_add(self.cut.top / 2)
            && self.runs.iter().map(|run| run.bytes.len() + size_of::<Run>()).sum::<usize>()
                > SMALL_BYTES;
        if is_worth_cutting {
            let run = self.run_of(|| self.best().map(|merged| merged.hit_ref))?;
            (self.count, self.runs) = (run.count, vec![run]);
        }
        Ok(())
    }

    /// Ranks the hits after the first `from`. They stay where they are, and get an index.
    pub(crate) fn finish(self, from: usize, shards: Vec<Shard>) -> Result<Ranking, Failure> {
        let _groups = self.reserve_for_groups()?;
        let is_collapsed = self.cut.is_collapsed;
        let all = if is_collapsed { self.best().count() } else { self.count.min(self.cut.top) };
        let count = all.saturating_sub(from);
        let charge = self.reserve(count * size_of::<Slot>())?;
        let mut slots = Vec::with_capacity(count);
        slots.extend(self.best().skip(from).map(|Merged { hit_ref, run, bytes_left, .. }| {
            let start = self.runs[run].bytes.len() - bytes_left;
            let doc = hit_ref.doc_range();
            let doc = (start + doc.start) as u32..(start + doc.end) as u32;
            Slot { shard: hit_ref.shard as u32, run: run as u32, start: start as u32, doc }
        }));
        let mut ranking = Ranking {
            shards,
            is_collapsed,
            runs: self.runs,
            slots,
            all_ids: Vec::new(),
            _charge: charge,
        };
        ranking.all_ids = ranking.count_ids(0..count);
        Ok(ranking)
    }

    pub(super) fn reserve(&self, bytes: usize) -> Result<Reservation, Failure> {
        let reserved = self.kept.try_reserve(bytes);
        reserved.map_err(|trip| {
            Failure::tripped(format_args!("ranking up to {} hits", self.cut.top), &trip)
        })
    }

    /// For each of `hits`, which ascend, how many of the best could still come after it, if the
    /// `unmerged` runs were added.
    pub(super) fn ranks_left_after<'a>(
        &'a self,
        hits: &[HitRef<'_>],
        unmerged: impl Iterator<Item = &'a Run>,
    ) -> Vec<usize> {
        let runs = self.runs.iter().chain(unmerged).map(|run| &run.bytes[..]);
        let (mut best, mut ranks_left) = (best(self.cut, runs).peekable(), self.cut.top);
        let behind = |&hit: &HitRef<'_>| {
            while best.next_if(|ahead| !hit.ranks_before(ahead.hit_ref)).is_some() {
                ranks_left -= 1;
            }
            ranks_left
        };
        hits.iter().map(behind).collect()
    }

    /// A run of the hits that `hits` gives, in rank order and the same each time.
    pub(super) fn run_of<'a, I: Iterator<Item = HitRef<'a>>>(
        &self,
        hits: impl Fn() -> I,
    ) -> Result<Run, Failure> {
        let (count, bytes) =
            hits().fold((0, 0), |(count, bytes), hit| (count + 1, bytes + hit.encoded_len()));
        let mut run = self.new_run(count, bytes)?;
        hits().for_each(|hit| hit.put(&mut run.bytes));
        Ok(run)
    }

    /// A merge that collapses keeps a table of the groups that it has seen.
    fn reserve_for_groups(&self) -> Result<Option<Reservation>, Failure> {
        const GROUP_BYTES: usize = 96;
        let bytes = self.count.min(self.cut.top).saturating_mul(GROUP_BYTES);
        self.cut.is_collapsed.then(|| self.reserve(bytes)).transpose()
    }

    pub(super) fn best(&self) -> impl Iterator<Item = Merged<'_>> {
        best(self.cut, self.runs.iter().map(|run| &run.bytes[..]))
    }

    fn new_run(&self, count: usize, bytes: usize) -> Result<Run, Failure> {
        if u32::try_from(bytes).is_err() {
            let message = "the hits' keys and ids take more than 4 GiB; ask for fewer at a time";
            return Err(Failure::permanent(Code::TOO_LARGE, message));
        }
        let charge = self.reserve(bytes + 2 * size_of::<Run>())?;
        Ok(Run { bytes: Vec::with_capacity(bytes), count, last_start: 0, _charge: charge })
    }
}

pub(crate) struct Ranking {
    /// In the order of their ids.
    pub(super) shards: Vec<Shard>,
    is_collapsed: bool,
    runs: Vec<Run>,
    slots: Vec<Slot>,
    /// [`Ranking::count_ids`] of all the hits, which most fetches want.
    pub(super) all_ids: Vec<IdTotals>,
    _charge: Reservation,
}

/// Which node fetch has a shard, and the shard's index in that one's requests.
#[derive(Clone, Copy, Default)]
pub(super) struct Route {
    pub node_fetch: u32,
    pub shard_index: u32,
}

/// How many hits of one shard are left, and what their ids take in a request.
#[derive(Clone, Copy, Default)]
pub(super) struct IdTotals {
    pub hits: usize,
    pub bytes: usize,
}

/// Where one ranked hit is: its run, and its offsets in the bytes of that run.
struct Slot {
    shard: u32,
    run: u32,
    start: u32,
    doc: Range<u32>,
}

impl Ranking {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub(super) fn shard_of(&self, hit: usize) -> usize {
        self.slots[hit].shard as usize
    }

    #[inline]
    pub(super) fn doc(&self, hit: usize) -> &[u8] {
        let Slot { run, doc, .. } = &self.slots[hit];
        &self.runs[*run as usize].bytes[doc.start as usize..doc.end as usize]
    }

    /// For each shard, how many of `hits` it has, and the bytes that their ids take in a request.
    pub(super) fn count_ids(&self, hits: impl Iterator<Item = usize>) -> Vec<IdTotals> {
        let mut counts = vec![IdTotals::default(); self.shards.len()];
        for Slot { shard, doc, .. } in hits.map(|hit| &self.slots[hit]) {
            let IdTotals { hits, bytes } = &mut counts[*shard as usize];
            *hits += 1;
            *bytes += wanted_doc_len(doc.len());
        }
        counts
    }

    /// Appends each hit, as a `WantedHit`, to the list of its node fetch. A list without capacity
    /// is left empty.
    pub(super) fn append_ids(
        &self,
        hits: impl Iterator<Item = usize>,
        routes: &[Route],
        lists: &mut [Vec<u8>],
    ) {
        let (slots, runs) = (&self.slots[..], &self.runs[..]);
        let (mut current, mut list) = (0, lists.first_mut().map(mem::take).unwrap_or_default());
        for Slot { shard, run, doc, .. } in hits.map(|hit| &slots[hit]) {
            let Route { node_fetch, shard_index: shard } = routes[*shard as usize];
            if node_fetch as usize != current {
                lists[current] = list;
                current = node_fetch as usize;
                list = mem::take(&mut lists[current]);
            }
            if list.capacity() > 0 {
                let doc = doc.start as usize..doc.end as usize;
                put_wanted(&mut list, shard, &runs[*run as usize].bytes, doc);
            }
        }
        if let Some(slot) = lists.get_mut(current) {
            *slot = list;
        }
    }

    pub(super) fn hit_ref(&self, hit: usize) -> HitRef<'_> {
        let slot = &self.slots[hit];
        // This node wrote the run, so the hit is whole.
        HitRef::take(&mut &self.runs[slot.run as usize].bytes[slot.start as usize..])
            .unwrap_or_default()
    }
}

/// One hit of a search, without its document.
///
/// It is a handle into its search's ranking, all of which stays charged while any hit is kept.
#[derive(Clone)]
pub struct Hit {
    pub(super) ranking: Arc<Ranking>,
    pub(super) index: usize,
}

impl Hit {
    /// Where it stands in [`SearchResults::hits`](super::SearchResults::hits), from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Its shard.
    pub fn shard(&self) -> &ShardId {
        &self.ranking.shards[self.ranking.shard_of(self.index)].id
    }

    /// The document's id within its shard.
    pub fn doc(&self) -> &[u8] {
        self.ranking.doc(self.index)
    }

    /// Its sort key, which a [`SortKeyReader`](crate::search::SortKeyReader) turns back into values.
    pub fn sort_key(&self) -> &[u8] {
        self.ranking.hit_ref(self.index).key
    }

    /// What the engine [added](crate::search::ShardResult::push_with_data), or nothing.
    pub fn data(&self) -> &[u8] {
        self.group_and_data().1
    }

    /// The group that it is the best of, in a [collapsed](super::Search::collapse) search.
    pub fn group(&self) -> Option<&[u8]> {
        self.group_and_data().0
    }

    /// Its place in the rank order, for a search [after](super::Search::after) it.
    pub fn cursor(&self) -> Cursor {
        Cursor::new(self.sort_key(), self.shard(), self.doc())
    }

    fn group_and_data(&self) -> (Option<&[u8]>, &[u8]) {
        let hit_ref = self.ranking.hit_ref(self.index);
        // The group was checked when the hit arrived, so reading it cannot fail.
        if self.ranking.is_collapsed {
            hit_ref.group_and_data().unwrap_or_default()
        } else {
            (None, hit_ref.data)
        }
    }
}

impl fmt::Debug for Hit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hit")
            .field("index", &self.index)
            .field("shard", self.shard())
            .field("doc", &format_args!("{}", self.doc().escape_ascii()))
            .finish()
    }
}
