//! The hits that a node has held back for a second round.
//!
//! Holding them only saves bytes on the link, so they must never crowd out other work. The oldest
//! are dropped when their allowance is used up, and none are kept when the budget is over half
//! full.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::breaker::{Breaker, Reservation};
use crate::search::packed::{Items, Packed, RankedHit};
use crate::util::lock;

/// What a search costs that has nothing else on the node: its entry, and the lease's timer.
const HANDLE_BYTES: usize = 1536;

#[derive(Default)]
pub(super) struct HeldHits(Mutex<State>);

#[derive(Default)]
struct State {
    /// The key is the number of the handle, so the oldest hits are first.
    all: BTreeMap<u64, (Items, Reservation)>,
    last_number: u64,
    bytes: usize,
}

/// A search's handle to the hits that are held back for it. Dropping it frees them.
pub(super) struct HeldHitsHandle {
    held: Arc<HeldHits>,
    number: u64,
    pub count: usize,
    _charge: Reservation,
}

impl HeldHits {
    /// Leaves the `first` hits in `hits` and keeps the rest, unless there is no room for them.
    pub(super) fn hold_back(
        self: &Arc<Self>,
        hits: &mut Packed<RankedHit>,
        first: usize,
        budget: &Breaker,
        allowance_bytes: usize,
    ) -> Option<HeldHitsHandle> {
        let bytes = hits.bytes();
        if !(1..hits.count()).contains(&first) || bytes > allowance_bytes {
            return None;
        }
        lock(&self.0).evict_down_to(allowance_bytes - bytes);
        if budget.used() + bytes > budget.limit() / 2 {
            lock(&self.0).evict_down_to(0);
            return None;
        }
        let (charge, own_charge) =
            budget.try_reserve(bytes).ok().zip(budget.try_reserve(HANDLE_BYTES).ok())?;
        let mut rest = hits.clone().into_items();
        *hits = rest.split_ranked(first);
        let (count, state) = (rest.left, &mut *lock(&self.0));
        state.last_number += 1;
        state.bytes += bytes;
        state.all.insert(state.last_number, (rest, charge));
        Some(HeldHitsHandle {
            held: self.clone(),
            number: state.last_number,
            count,
            _charge: own_charge,
        })
    }
}

impl State {
    fn evict_down_to(&mut self, bytes: usize) {
        while let Some(&oldest) = self.all.keys().next().filter(|_| self.bytes > bytes) {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, number: u64) -> Option<(Items, Reservation)> {
        self.all.remove(&number).inspect(|(_, charge)| self.bytes -= charge.bytes())
    }
}

impl HeldHitsHandle {
    /// The hits and their charge, unless they were dropped to make room.
    pub(super) fn take_hits(self) -> Option<(Items, Reservation)> {
        lock(&self.held.0).remove(self.number)
    }
}

impl Drop for HeldHitsHandle {
    fn drop(&mut self) {
        lock(&self.held.0).remove(self.number);
    }
}
