//! Places in the queue, handed out so that each priority is served in order, and by its weight.
//!
//! Each priority counts on from its last ticket, in steps that are the longer the less it weighs. One
//! that has had no waiter for a while counts on from the last ticket that was served, so it has
//! saved nothing up. Every ticket is overtaken by a bounded number of later ones.

use crate::breaker::Priority;

/// A place in the queue. Lower tickets go first.
pub(in crate::breaker) type Ticket = u64;

/// Steps are multiples of this, and each priority has its own remainder, so no two tickets are equal.
const LANES: u64 = Priority::ALL.len() as u64;

#[derive(Default)]
pub(super) struct Tickets {
    last: [Ticket; Priority::ALL.len()],
    served: Ticket,
}

impl Tickets {
    pub(super) fn next(&mut self, priority: Priority) -> Ticket {
        let step = u64::from(Priority::Urgent.weight() / priority.weight());
        let last = &mut self.last[priority as usize];
        *last = ((*last).max(self.served) / LANES + step) * LANES + priority as u64;
        *last
    }

    /// Only for the front of the line. One that has gone out of turn says nothing of where that is.
    pub(super) fn note_served(&mut self, ticket: Ticket) {
        self.served = self.served.max(ticket);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn priorities_that_always_have_waiters_are_served_by_their_weights() {
        let (mut tickets, mut line, mut served) = (Tickets::default(), BTreeMap::new(), [0; 3]);
        for priority in [Priority::ALL; 50].concat() {
            assert_eq!(line.insert(tickets.next(priority), priority), None);
        }
        for _ in 0..2100 {
            let (ticket, priority) = line.pop_first().unwrap();
            tickets.note_served(ticket);
            served[priority as usize] += 1;
            assert_eq!(line.insert(tickets.next(priority), priority), None);
        }
        assert_eq!(served, [1600, 400, 100]);
    }

    #[test]
    fn a_priority_that_has_been_away_goes_to_the_front_but_has_saved_nothing_up() {
        let mut tickets = Tickets::default();
        let bulk = [(); 100].map(|()| tickets.next(Priority::Bulk));
        tickets.note_served(bulk[49]);
        let normal = [(); 100].map(|()| tickets.next(Priority::Normal));
        assert_eq!(normal.iter().filter(|&&ticket| ticket < bulk[50]).count(), 4);
    }
}
