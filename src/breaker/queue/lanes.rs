//! Waiters that need not wait their turn in the line, because they may use room that the others may
//! not. They are served first, in the order of their tickets.

use std::task::Waker;
use std::time::Instant;

use super::{Purpose, Queue, QueuedWaiter, WaiterState, WantedRoom};
use crate::breaker::class::Category;
use crate::breaker::ledger::Ledger;
use crate::breaker::{Class, Priority};
use crate::util::after;

/// Each pass over the queue tries this many waiters of each [`Lane`], which bounds its work.
const WAITERS_TRIED: usize = 64;

#[derive(Clone, Copy)]
pub(super) enum Lane {
    /// They have the urgent reserve.
    Urgent,
    /// They have the room above the streams' mark, and free a chunk below it once they are served.
    Decoding,
}

impl Queue {
    pub(super) fn offer_out_of_turn(
        &mut self,
        ledger: &mut Ledger,
        now: Instant,
        lane: Lane,
        wake: &mut Vec<Waker>,
    ) {
        let (waiters, class, category) = match lane {
            Lane::Urgent => (&self.urgent, Class::UrgentReserve, Category::Urgent),
            Lane::Decoding => (&self.decoding, Class::Call, Category::Received),
        };
        for ticket in Vec::from_iter(waiters.iter().copied().take(WAITERS_TRIED)) {
            let QueuedWaiter { want, missed_offers, .. } = self.entries[&ticket];
            if ledger.lacking(want.account, class, want.bytes).is_some() {
                continue;
            }
            let until = after(now, self.policy.offer_time(missed_offers));
            self.set_state(ledger, ticket, WaiterState::Offered { until, category }, wake);
            if self.policy.restarts_waits(now, missed_offers, self.last_trip) {
                self.pass_restart(ticket, Some(now));
                self.note_if_decoded(ledger, now, want);
            }
        }
    }

    /// A chunk that waits to be decoded has a late ticket, but got its own room before those who
    /// still wait for theirs. So for them, serving it is the queue moving. That does not hold for an
    /// urgent one, which may have got its room out of turn.
    pub(super) fn note_if_decoded(&mut self, ledger: &Ledger, now: Instant, served: WantedRoom) {
        if served.purpose == Purpose::Decoding && served.priority != Priority::Urgent {
            ledger.path(served.account).for_each(|budget| self.tickets.note_decoded(budget, now));
        }
    }
}
