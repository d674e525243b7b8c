//! Room that a connection's calls have waited for and got, and whose messages have yet to come.
//!
//! A slow link takes long to fill what it is promised, and meanwhile nobody else can use that
//! room. So each priority of a connection is promised no more than a part of the budget, and one
//! message. Its other calls are held back, and queue again when half of that has arrived.
//!
//! They then race for the room with the call whose message has just come, which could win every
//! time. So the oldest of them is excused: even if it loses, it is not held back again
//! until another has been excused.

use std::collections::BTreeMap;
use std::mem;

use crate::breaker::Priority;
use crate::connection::Key;

const PARTS_OF_BUDGET: usize = 4;

/// A call's place among those that are held back, which it keeps until it has its promise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HeldBackTicket(u64);

#[derive(Debug, Default)]
pub(super) struct Promises([PriorityPromises; Priority::ALL.len()]);

#[derive(Debug, Default)]
pub(super) struct PriorityPromises {
    promised_bytes: usize,
    /// Present while calls are held back. They may go on when `promised_bytes` has fallen to this.
    opens_at: Option<usize>,
    held_back: BTreeMap<HeldBackTicket, Key>,
    excused: Option<HeldBackTicket>,
    last_ticket: HeldBackTicket,
}

impl Promises {
    pub(super) fn of(&mut self, priority: Priority) -> &mut PriorityPromises {
        &mut self.0[priority as usize]
    }
}

impl PriorityPromises {
    /// Whether a call that wants room is held back. It keeps a `ticket` that it has already.
    pub(super) fn holds_back(&mut self, key: Key, ticket: &mut Option<HeldBackTicket>) -> bool {
        if self.opens_at.is_none() || (ticket.is_some() && *ticket == self.excused) {
            return false;
        }
        let ticket = ticket.get_or_insert_with(|| {
            self.last_ticket.0 += 1;
            self.last_ticket
        });
        self.held_back.insert(*ticket, key);
        true
    }

    pub(super) fn leave(&mut self, ticket: Option<HeldBackTicket>) {
        if let Some(ticket) = ticket {
            self.held_back.remove(&ticket);
        }
    }

    pub(super) fn promise(&mut self, bytes: usize, budget_bytes: usize) {
        self.promised_bytes += bytes;
        let most_bytes = budget_bytes / PARTS_OF_BUDGET;
        if self.promised_bytes >= most_bytes {
            self.opens_at = Some(most_bytes / 2);
        }
    }

    /// A promised message has come, or never will. Returns the calls that may go on, oldest first.
    pub(super) fn release(&mut self, bytes: usize) -> impl Iterator<Item = Key> + use<> {
        self.promised_bytes -= bytes;
        let opens = self.opens_at.take_if(|opens_at| self.promised_bytes <= *opens_at).is_some();
        let released = if opens { mem::take(&mut self.held_back) } else { BTreeMap::new() };
        self.excused = released.keys().next().copied().or(self.excused);
        released.into_values()
    }
}
