//! The hits that a node has held back for a second round.
//!
//! They only save bytes on the link, so they give way: to newer ones when their allowance is used
//! up, and to anything else, by not being kept, when the budget is half full.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::breaker::{Breaker, Reservation};
use crate::search::packed::{Items, Packed, RankedHit};
use crate::util::lock;

/// What a search costs that has nothing else on the node: its entry, and the lease's timer.
const TICKET_BYTES: usize = 1536;

#[derive(Default)]
pub(super) struct HeldHits(Mutex<State>);

#[derive(Default)]
struct State {
    /// By the numbers of their tickets, so the oldest is first.
    all: BTreeMap<u64, (Items, Reservation)>,
    last_number: u64,
    bytes: usize,
}

/// One search's claim to its hits, which are freed with it.
pub(super) struct Ticket {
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
        (budget, allowance_bytes): (&Breaker, usize),
    ) -> Option<Ticket> {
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
            budget.try_reserve(bytes).ok().zip(budget.try_reserve(TICKET_BYTES).ok())?;
        let mut rest = hits.clone().into_items();
        *hits = rest.split_ranked(first);
        let (count, state) = (rest.left, &mut *lock(&self.0));
        state.last_number += 1;
        state.bytes += bytes;
        state.all.insert(state.last_number, (rest, charge));
        Some(Ticket { held: self.clone(), number: state.last_number, count, _charge: own_charge })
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

impl Ticket {
    /// The hits and their charge, unless they have given way.
    pub(super) fn redeem(self) -> Option<(Items, Reservation)> {
        lock(&self.held.0).remove(self.number)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.held.0).remove(self.number);
    }
}
