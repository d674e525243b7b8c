//! A stream's credit, as its receiver keeps it. Credit is memory that is already reserved.
//!
//! Offsets count each message as its length plus [`MESSAGE_BYTES`], and
//! `consumed <= received <= granted` always holds.

use super::{MESSAGE_BYTES, violation};
use crate::breaker::{Breaker, Reservation};
use crate::failure::Failure;
use crate::util::saturating_usize;

#[derive(Debug)]
pub(super) struct Window {
    window_bytes: usize,
    /// What the largest chunk costs.
    chunk_cost: usize,
    consumed: u64,
    received: u64,
    granted: u64,
    /// Backs `granted - received`, except while the stream queues.
    unused: Reservation,
    /// The offset that a blocked sender waits for.
    need: Option<u64>,
    queueing: bool,
}

impl Window {
    /// Opens with one chunk of credit, or none if the budget has no room for read-ahead.
    pub(super) fn open(budget: &Breaker, window_bytes: usize, chunk_bytes: usize) -> Self {
        let chunk_cost = chunk_bytes.saturating_add(MESSAGE_BYTES).min(window_bytes);
        let unused = budget.read_ahead(chunk_cost, chunk_cost);
        let unused = unused.unwrap_or_else(|| Reservation::empty(budget));
        Self {
            window_bytes,
            chunk_cost,
            consumed: 0,
            received: 0,
            granted: unused.bytes() as u64,
            unused,
            need: None,
            queueing: false,
        }
    }

    pub(super) fn granted(&self) -> u64 {
        self.granted
    }

    /// Pays for a message out of the credit.
    pub(super) fn admit(&mut self, cost: usize) -> Result<Reservation, Failure> {
        if cost > self.unused.bytes() || self.need.is_some() {
            return Err(violation("it sent a message that its credit does not cover"));
        }
        self.received += cost as u64;
        Ok(self.unused.split(cost))
    }

    /// Notes a NEED. Returns the cost of the blocked message, unless an ACK crossed with it.
    pub(super) fn note_need(&mut self, offset: u64) -> Result<Option<usize>, Failure> {
        if self.need.is_some() {
            return Err(violation("it sent a second NEED for one message"));
        }
        self.need = Some(offset).filter(|&offset| offset > self.granted);
        Ok(self.need.map(|offset| saturating_usize(offset - self.received)))
    }

    /// The consumer took a message. Returns whether there is new credit to announce.
    pub(super) fn consume(&mut self, cost: usize) -> bool {
        self.consumed += cost as u64;
        self.read_ahead()
    }

    /// The consumer has nothing to read. If the sender is blocked, lets go of the unused credit
    /// and returns the cost of the whole message: no stream holds a part and waits for the rest.
    pub(super) fn starve(&mut self) -> Option<usize> {
        let need = self.need?;
        self.queueing = true;
        self.unused.shrink_to(0);
        Some(saturating_usize(need - self.received))
    }

    /// The queue has reserved what [`Window::starve`] asked for.
    pub(super) fn grant(&mut self, whole_message: Reservation) {
        self.unused.merge(whole_message);
        self.granted = self.received + self.unused.bytes() as u64;
        (self.need, self.queueing) = (None, false);
        self.read_ahead();
    }

    fn read_ahead(&mut self) -> bool {
        let in_flight = saturating_usize(self.granted - self.consumed);
        let open = self.window_bytes.saturating_sub(in_flight);
        let least = match self.need {
            _ if self.queueing => return false,
            Some(need) => saturating_usize(need - self.granted),
            // Each ACK costs both sides a system call, so it waits until it is worth one.
            None if open < self.window_bytes / 4 => return false,
            None => self.chunk_cost.min(open).max(1),
        };
        let Some(more) = self.unused.budget().read_ahead(least, open) else { return false };
        self.granted += more.bytes() as u64;
        self.unused.merge(more);
        self.need = None;
        true
    }
}
