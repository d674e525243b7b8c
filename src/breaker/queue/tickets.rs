//! Places in the queue, handed out so that each priority is served in order, and by its weight.
//!
//! Those who wait for room in one budget are a *contest*. While it has one priority, a newcomer goes
//! to the back of the whole line. Otherwise each priority counts on from its last ticket, in steps
//! that are the longer the less it weighs. One that has had no waiter for a while counts on from
//! the last ticket that was served, so it has saved nothing up.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::breaker::Priority;
use crate::breaker::ledger::AccountId;

/// A place in the queue. Lower tickets go first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::breaker) struct QueueTicket {
    rank: u64,
    /// Tells tickets of one rank apart.
    serial: u64,
}

impl QueueTicket {
    /// The lowest ticket that could come after this one.
    pub(super) fn successor(self) -> Self {
        Self { serial: self.serial + 1, ..self }
    }
}

#[derive(Default)]
pub(super) struct Tickets {
    highest_rank: u64,
    last_serial: u64,
    contests: BTreeMap<AccountId, Contest>,
}

#[derive(Default)]
struct Contest {
    waiters: [usize; Priority::ALL.len()],
    last_ranks: [u64; Priority::ALL.len()],
    served_rank: u64,
    /// A waiter with a lower ticket has seen a later stream get room.
    overtaken_below: QueueTicket,
    /// When a chunk in this budget last got the room to be decoded.
    decoded_at: Option<Instant>,
}

impl Tickets {
    pub(super) fn is_contested(&self, budget: AccountId) -> bool {
        self.contests.contains_key(&budget)
    }

    pub(super) fn issue(&mut self, budget: AccountId, priority: Priority) -> QueueTicket {
        let new = || Contest { served_rank: self.highest_rank, ..Contest::default() };
        let (contest, own) = (self.contests.entry(budget).or_insert_with(new), priority as usize);
        let has_rivals = contest.waiters.iter().sum::<usize>() > contest.waiters[own];
        let after = if has_rivals {
            contest.last_ranks[own].max(contest.served_rank)
        } else {
            self.highest_rank
        };
        let rank = after + u64::from(Priority::Urgent.weight() / priority.weight());
        contest.waiters[own] += 1;
        contest.last_ranks[own] = rank;
        (self.highest_rank, self.last_serial) = (self.highest_rank.max(rank), self.last_serial + 1);
        QueueTicket { rank, serial: self.last_serial }
    }

    pub(super) fn note_served(&mut self, budget: AccountId, ticket: QueueTicket) {
        if let Some(contest) = self.contests.get_mut(&budget) {
            contest.served_rank = contest.served_rank.max(ticket.rank);
        }
    }

    /// A place behind every ticket that has been issued.
    pub(super) fn behind_all(&self) -> QueueTicket {
        QueueTicket { rank: self.highest_rank, serial: self.last_serial }.successor()
    }

    /// A stream at this place has got room in these budgets, before those ahead of it.
    pub(super) fn note_overtaken(
        &mut self,
        budgets: impl Iterator<Item = AccountId>,
        by: QueueTicket,
    ) {
        for budget in budgets {
            if let Some(contest) = self.contests.get_mut(&budget) {
                contest.overtaken_below = contest.overtaken_below.max(by);
            }
        }
    }

    pub(super) fn note_decoded(&mut self, budget: AccountId, now: Instant) {
        if let Some(contest) = self.contests.get_mut(&budget) {
            contest.decoded_at = Some(now);
        }
    }

    /// When a chunk that came before this waiter's turn last got the room to be decoded. Once the
    /// waiter has been overtaken, there is no end to further chunks, and they do not count.
    pub(super) fn decoded_ahead_of(
        &self,
        budget: AccountId,
        ticket: QueueTicket,
    ) -> Option<Instant> {
        self.contests.get(&budget).filter(|contest| ticket >= contest.overtaken_below)?.decoded_at
    }

    /// A waiter has left, served or not.
    pub(super) fn retire(&mut self, budget: AccountId, priority: Priority) {
        let Some(contest) = self.contests.get_mut(&budget) else { return };
        contest.waiters[priority as usize] -= 1;
        if contest.waiters.iter().all(|&waiters| waiters == 0) {
            self.contests.remove(&budget);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn priorities_that_always_have_waiters_are_served_by_their_weights() {
        let (mut tickets, mut line, mut served) = (Tickets::default(), BTreeMap::new(), [0; 3]);
        for priority in [Priority::ALL; 50].concat() {
            assert_eq!(line.insert(tickets.issue(0, priority), priority), None);
        }
        for _ in 0..2100 {
            let (ticket, priority) = line.pop_first().unwrap();
            tickets.note_served(0, ticket);
            tickets.retire(0, priority);
            served[priority as usize] += 1;
            assert_eq!(line.insert(tickets.issue(0, priority), priority), None);
        }
        assert_eq!(served, [1600, 400, 100]);
    }

    #[test]
    fn a_priority_that_has_been_away_goes_to_the_front_whatever_other_budgets_do() {
        let mut tickets = Tickets::default();
        let bulk = [(); 100].map(|()| tickets.issue(0, Priority::Bulk));
        tickets.note_served(0, bulk[49]);
        for priority in Priority::ALL {
            let elsewhere = tickets.issue(1, priority);
            tickets.note_served(1, elsewhere);
        }
        let normal = [(); 100].map(|()| tickets.issue(0, Priority::Normal));
        assert_eq!(normal.iter().filter(|&&ticket| ticket < bulk[50]).count(), 3);
    }
}
