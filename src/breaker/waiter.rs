//! The two handles to the queue: a stream's place in it, and the timer that moves it along.

use std::collections::btree_map::Entry;
use std::task::{Poll, Waker};
use std::time::Instant;

pub(crate) use super::queue::{Purpose, RuntimeId};
use super::queue::{QueueTicket, WantedRoom};
use super::{Breaker, Class, Priority, Reservation, Tree, Trip};

/// A wait for room for one whole message. Dropping it gives up its place in the queue.
#[derive(Debug)]
pub(crate) struct Waiter {
    budget: Breaker,
    bytes: usize,
    held_bytes: usize,
    priority: Priority,
    purpose: Purpose,
    tally: Option<Breaker>,
    ticket: Option<QueueTicket>,
}

impl Waiter {
    pub(crate) fn new(
        budget: &Breaker,
        bytes: usize,
        priority: Priority,
        purpose: Purpose,
    ) -> Self {
        Self {
            budget: budget.clone(),
            bytes,
            held_bytes: 0,
            priority,
            purpose,
            tally: None,
            ticket: None,
        }
    }

    /// Says what the call holds already, which decides whether its message could ever fit.
    pub(crate) fn beside(mut self, held_bytes: usize) -> Self {
        self.held_bytes = held_bytes;
        self
    }

    /// Marks the waiter as a collector's. `tally` is the budget, of the same tree, that holds what
    /// the collector has kept so far.
    pub(crate) fn keeping(mut self, tally: Option<&Breaker>) -> Self {
        debug_assert!(tally.is_none_or(|tally| tally.shares_tree_with(&self.budget)));
        self.tally = tally.cloned();
        self
    }

    /// Takes the bytes if it is this waiter's turn. While this is pending, a [`QueueTimer`] must run.
    pub(crate) fn poll(&mut self, now: Instant, waker: &Waker) -> Poll<Result<Reservation, Trip>> {
        let Self { bytes, held_bytes, priority, purpose, .. } = *self;
        // A request of over half the budget would seldom fit below the streams' mark, or never, so
        // it starts with a higher one.
        let is_huge_request = purpose.is_request() && bytes > self.budget.limit() / 2;
        let class = match purpose {
            Purpose::Decoding => Class::Call,
            _ if is_huge_request => Class::Unfinished,
            _ => Class::Stream,
        };
        let tally = self.tally.as_ref().map(|tally| tally.0.id);
        let want = WantedRoom {
            account: self.budget.0.id,
            bytes,
            held_bytes,
            class,
            priority,
            purpose,
            tally,
        };
        let taken = with_tree(&self.budget, |Tree { ledger, queue, .. }, wake| {
            let ticket = match self.ticket.take() {
                Some(ticket) => ticket,
                None => match queue.try_skip(ledger, want) {
                    Some(category) => return Poll::Ready(Ok(category)),
                    None => queue.join(ledger, now, want)?,
                },
            };
            let taken = queue.poll(ledger, now, ticket, waker, wake);
            self.ticket = taken.is_pending().then_some(ticket);
            taken
        });
        taken.map_ok(|category| Reservation::adopt(self.budget.clone(), category, self.bytes))
    }

    /// The queue's timer for a runtime, unless someone there is running it already.
    pub(crate) fn timer(&self, runtime: RuntimeId) -> Option<QueueTimer> {
        match self.budget.tree().queue.timers.0.entry(runtime) {
            Entry::Occupied(_) => return None,
            Entry::Vacant(vacant) => vacant.insert(None),
        };
        Some(QueueTimer { budget: self.budget.clone(), runtime, finished: false })
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            with_tree(&self.budget, |tree, wake| tree.queue.leave(&mut tree.ledger, ticket, wake));
        }
    }
}

/// The timer of one tree's queue. Whoever holds it must poll it for as long as anyone is in line.
#[derive(Debug)]
pub(crate) struct QueueTimer {
    budget: Breaker,
    runtime: RuntimeId,
    finished: bool,
}

impl QueueTimer {
    /// Serves the queue. Call it again at the returned time, or when woken. `None` means that
    /// nobody is in line, and the timer is no longer needed.
    pub(crate) fn poll(&mut self, now: Instant, waker: &Waker) -> Option<Instant> {
        with_tree(&self.budget, |Tree { ledger, queue, .. }, wake| {
            let deadline = queue.serve(ledger, now, wake);
            self.finished = deadline.is_none();
            match deadline {
                Some(_) => queue.timers.0.insert(self.runtime, Some(waker.clone())),
                None => queue.timers.0.remove(&self.runtime),
            };
            deadline
        })
    }
}

impl Drop for QueueTimer {
    fn drop(&mut self) {
        // The timer's runtime has shut down. Waiters that have moved to another start a new one.
        if !self.finished {
            with_tree(&self.budget, |tree, wake| {
                tree.queue.timers.0.remove(&self.runtime);
                tree.queue.wake_all(wake);
            });
        }
    }
}

/// Wakers run outside the lock: waking or dropping one may drop a reservation.
fn with_tree<T>(budget: &Breaker, work: impl FnOnce(&mut Tree, &mut Vec<Waker>) -> T) -> T {
    let mut wake = Vec::new();
    let result = work(&mut budget.tree(), &mut wake);
    wake.into_iter().for_each(Waker::wake);
    result
}
