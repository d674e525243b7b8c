//! The ranked lists of one shard, as its engine adds to them.

use crate::search::After;
use crate::search::packed::{HitRef, Items, key_prefix};

/// At its first hit, a list makes room for all that it expects, as if none took more than this. That
/// is within what the query has [waited for](super::turns).
const FORESEEN_HIT_BYTES: usize = 64;
const MOST_FORESEEN_BYTES: usize = 1 << 20;

/// Spare capacity up to this is not worth a reallocation.
const SPARE_BYTES: usize = 256;

/// A shard's lists. A peer chooses how many there are, so each is made only when it is needed.
pub(super) struct HitLists {
    /// The lists up to the last that has a hit.
    pub made: Vec<HitList>,
    count: usize,
    expected_hits: usize,
}

/// Packed hits. The list checks their order as they are pushed, so it is sorted only if it has to
/// be.
#[derive(Clone, Default)]
pub(super) struct HitList {
    bytes: Vec<u8>,
    count: usize,
    expected_hits: usize,
    last_start: usize,
    last_prefix: u64,
    needs_sorting: bool,
}

impl HitLists {
    pub(super) fn new(count: usize, expected_hits: usize) -> Self {
        Self { made: Vec::new(), count, expected_hits }
    }

    /// The list to push a hit to, unless the query has no such list.
    #[inline(always)]
    pub(super) fn get_mut(&mut self, list: usize) -> Option<&mut HitList> {
        if list >= self.made.len() {
            self.make_up_to(list);
        }
        self.made.get_mut(list)
    }

    #[cold]
    fn make_up_to(&mut self, list: usize) {
        if list < self.count {
            let empty = HitList { expected_hits: self.expected_hits, ..HitList::default() };
            self.made.reserve_exact(list + 1 - self.made.len());
            self.made.resize(list + 1, empty);
        }
    }
}

impl HitList {
    #[inline(always)]
    pub(super) fn push(&mut self, hit: HitRef<'_>) {
        let (prefix, start) = (key_prefix(hit.key), self.bytes.len());
        if start == 0 {
            self.make_room(hit.encoded_len());
        }
        hit.put(&mut self.bytes);
        if prefix <= self.last_prefix && start > 0 {
            self.check_order();
        }
        (self.count, self.last_start, self.last_prefix) = (self.count + 1, start, prefix);
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn sorted(&self) -> Vec<HitRef<'_>> {
        let mut hits = Vec::from_iter(HitRef::all(&self.bytes));
        hits.sort_unstable();
        hits
    }

    /// The hits in rank order, from the cursor on.
    pub(super) fn into_ranked(mut self, after: Option<After<'_>>) -> Items {
        if self.needs_sorting {
            let mut sorted = Vec::with_capacity(self.bytes.len());
            self.sorted().into_iter().for_each(|hit| hit.put(&mut sorted));
            self.bytes = sorted;
        }
        if let Some(after) = after {
            let passed = HitRef::all(&self.bytes).take_while(|hit| !after.admits(hit.key, hit.doc));
            let (hits, bytes) =
                passed.fold((0, 0), |(hits, bytes), hit| (hits + 1, bytes + hit.encoded_len()));
            self.count -= hits;
            self.bytes.drain(..bytes);
        }
        // The list may be sent as it is. The send budget then counts its length, but not its
        // capacity.
        if self.bytes.capacity() - self.bytes.len() > SPARE_BYTES {
            self.bytes.shrink_to_fit();
        }
        Items { left: self.count, bytes: self.bytes.into() }
    }

    fn make_room(&mut self, hit_bytes: usize) {
        let bytes = self.expected_hits.saturating_mul(hit_bytes.min(FORESEEN_HIT_BYTES));
        self.bytes.reserve(bytes.min(MOST_FORESEEN_BYTES));
    }

    /// Compares the hit that was just written with the one before it.
    fn check_order(&mut self) {
        self.needs_sorting =
            self.needs_sorting || !HitRef::all(&self.bytes[self.last_start..]).is_sorted();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::search::merge::{Cut, best};

    /// Keys that a prefix of eight bytes cannot tell apart, or takes for the end of a run.
    fn awkward_key(random: &mut fastrand::Rng) -> Vec<u8> {
        let mut key = vec![[0, 0xff][random.usize(..2)]; [0, 1, 7, 8, 9, 200][random.usize(..6)]];
        key.extend((0..random.usize(..3)).map(|_| [0, 1, 0xff][random.usize(..3)]));
        key
    }

    #[test]
    fn lists_take_no_memory_until_they_have_hits() {
        let mut lists = HitLists::new(64, 10);
        assert!(lists.get_mut(64).is_none());
        assert_eq!(lists.made.capacity(), 0);
        assert!(lists.get_mut(1).is_some());
        assert_eq!(lists.made.len(), 2);
    }

    #[test]
    fn lists_in_any_order_merge_as_a_plain_sort_of_all_their_hits() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut all, mut runs) = (Vec::new(), Vec::new());
            for shard in (120..).take(random.usize(..14)) {
                let count = random.usize(..6);
                let hit = |_| (awkward_key(&mut random), shard, [random.u8(..3)]);
                let mut hits = Vec::from_iter((0..count).map(hit));
                if random.bool() {
                    hits.sort();
                }
                let mut list = HitList::default();
                for (key, _, doc) in &hits {
                    list.push(HitRef { key, shard, doc, data: &[] });
                }
                runs.push(list.into_ranked(None));
                all.extend(hits);
            }
            all.sort();
            let cut = Cut { top: usize::MAX, is_collapsed: false };
            let merged = best(cut, runs.iter().map(|run| &run.bytes[..])).map(|hit| hit.hit_ref);
            let merged = merged.map(|hit| (hit.key.to_vec(), hit.shard, [hit.doc[0]]));
            assert_eq!(Vec::from_iter(merged), all, "seed {seed}");
        }
    }
}
