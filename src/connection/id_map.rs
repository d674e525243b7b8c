//! A map for ids that mostly come in rising order and go in about the same, as those of calls do.
//!
//! It is a queue sorted by id, in which a removed entry leaves a gap until it reaches the front. An
//! id is then usually as far from the front as it is above the first id, and otherwise found by
//! bisection. Unlike a hash map it gives memory back, and no choice of ids makes a lookup slow.

use std::collections::VecDeque;

/// What a map may keep for reuse, however empty it is.
const SPARE_BYTES: usize = 768;

/// An id that is a number.
pub(crate) trait Id: Copy + Ord {
    fn number(self) -> u64;
}

impl Id for u64 {
    fn number(self) -> u64 {
        self
    }
}

#[derive(Debug)]
pub(crate) struct IdMap<K, V> {
    /// The first is never a gap.
    slots: VecDeque<(K, Option<V>)>,
    len: usize,
}

impl<K, V> Default for IdMap<K, V> {
    fn default() -> Self {
        Self { slots: VecDeque::new(), len: 0 }
    }
}

impl<K: Id, V> IdMap<K, V> {
    const SPARE_SLOTS: usize = SPARE_BYTES / size_of::<(K, Option<V>)>();

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn get(&self, id: K) -> Option<&V> {
        self.slots[self.position(id).ok()?].1.as_ref()
    }

    pub(crate) fn get_mut(&mut self, id: K) -> Option<&mut V> {
        let index = self.position(id).ok()?;
        self.slots[index].1.as_mut()
    }

    pub(crate) fn first(&self) -> Option<(K, &V)> {
        self.slots.front().and_then(|(id, value)| Some((*id, value.as_ref()?)))
    }

    /// In the order of the ids.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (K, &V)> {
        self.slots.iter().filter_map(|(id, value)| Some((*id, value.as_ref()?)))
    }

    /// An id that is not the highest so far moves other entries, so that must be rare.
    pub(crate) fn insert(&mut self, id: K, value: V) {
        self.len += 1;
        if self.slots.back().is_none_or(|&(last, _)| last < id) {
            return self.slots.push_back((id, Some(value)));
        }
        match self.position(id) {
            Ok(index) => self.len -= usize::from(self.slots[index].1.replace(value).is_some()),
            Err(index) => self.slots.insert(index, (id, Some(value))),
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, id: K) -> Option<V> {
        let index = self.position(id).ok()?;
        let value = self.slots[index].1.take()?;
        self.len -= 1;
        self.tidy();
        Some(value)
    }

    #[inline]
    pub(crate) fn pop_first(&mut self) -> Option<(K, V)> {
        let (id, value) = self.slots.pop_front()?;
        self.len -= 1;
        self.tidy();
        Some((id, value?))
    }

    #[inline]
    fn position(&self, id: K) -> Result<usize, usize> {
        let first = self.slots.front().ok_or(0_usize)?.0;
        let guess = id.number().checked_sub(first.number()).ok_or(0_usize)? as usize;
        match self.slots.get(guess) {
            Some(&(found, _)) if found == id => Ok(guess),
            _ => self.bisect(id),
        }
    }

    #[inline(never)]
    fn bisect(&self, id: K) -> Result<usize, usize> {
        self.slots.binary_search_by_key(&id, |&(id, _)| id)
    }

    /// Keeps the memory within four slots for each entry, and the spare ones.
    #[inline]
    fn tidy(&mut self) {
        while self.slots.front().is_some_and(|(_, value)| value.is_none()) {
            self.slots.pop_front();
        }
        if self.has_many_gaps() || self.is_oversized() {
            self.compact();
        }
    }

    #[cold]
    fn compact(&mut self) {
        if self.has_many_gaps() {
            self.slots.retain(|(_, value)| value.is_some());
        }
        if self.is_oversized() {
            self.slots.shrink_to(self.len + self.len / 2 + Self::SPARE_SLOTS / 2);
        }
    }

    fn has_many_gaps(&self) -> bool {
        self.slots.len() > 2 * self.len + Self::SPARE_SLOTS / 2
    }

    fn is_oversized(&self) -> bool {
        self.slots.capacity() > 4 * self.len + Self::SPARE_SLOTS
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_tree_and_gives_memory_back() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut map, mut model, mut next) = (IdMap::default(), BTreeMap::new(), 0);
            for step in 0..2000_u64 {
                let old = next - random.u64(..=next.min(1 << (seed % 10)));
                // Phases in which it grows take turns with phases in which it empties.
                if random.u8(..10) < if step / 500 % 2 == 0 { 8 } else { 1 } {
                    next += random.u64(1..=1 + seed % 3);
                    let id = if random.u8(..20) == 0 { old } else { next };
                    map.insert(id, step);
                    model.insert(id, step);
                } else {
                    let id = model.range(..=old).next_back().map_or(old, |(&id, _)| id);
                    assert_eq!(map.remove(id), model.remove(&id), "seed {seed}");
                }
                assert_eq!((map.get(old), map.len()), (model.get(&old), model.len()));
                assert_eq!(map.first(), model.first_key_value().map(|(&id, value)| (id, value)));
                assert!(map.slots.capacity() <= 4 * map.len() + IdMap::<u64, u64>::SPARE_SLOTS);
            }
            assert!(map.iter().eq(model.iter().map(|(&id, value)| (id, value))), "seed {seed}");
        }
    }
}
