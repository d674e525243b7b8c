//! A stream's credit, as its receiver keeps it. Credit is memory that is already reserved.
//!
//! Offsets count each message as its length plus [`MESSAGE_BYTES`], and
//! `consumed <= received <= granted` always holds.

use super::{MESSAGE_BYTES, violation};
use crate::breaker::{Breaker, Class, Reservation};
use crate::failure::Failure;
use crate::util::saturating_usize;

/// A stream is granted at most this many times what it has sent or asked to send, so that one
/// which sends a little and falls silent does not keep a whole window.
const GROWTH: u64 = 8;

#[derive(Debug)]
pub(super) struct Window {
    window_bytes: usize,
    /// What the largest chunk costs.
    chunk_cost: usize,
    consumed: u64,
    received: u64,
    granted: u64,
    /// The furthest that the sender has sent, or has asked to.
    shown: u64,
    /// These two back `granted - received`, except while the stream queues.
    unused_first: Option<Reservation>,
    unused: Reservation,
    /// The offset that a blocked sender waits for.
    need: Option<u64>,
    queueing: bool,
}

impl Window {
    /// Opens with one chunk of credit, or none if the budget has no room for read-ahead.
    pub(super) fn open(budget: &Breaker, window_bytes: usize, chunk_bytes: usize) -> Self {
        let chunk_cost = chunk_bytes.saturating_add(MESSAGE_BYTES).min(window_bytes);
        let unused_first = budget.read_ahead(Class::FirstCredit, chunk_cost, chunk_cost);
        Self {
            window_bytes,
            chunk_cost,
            consumed: 0,
            received: 0,
            shown: 0,
            granted: unused_first.as_ref().map_or(0, Reservation::bytes) as u64,
            unused_first,
            unused: Reservation::empty(budget),
            need: None,
            queueing: false,
        }
    }

    pub(super) fn granted(&self) -> u64 {
        self.granted
    }

    /// Pays for a message out of the credit.
    pub(super) fn admit(&mut self, cost: usize) -> Result<Reservation, Failure> {
        if let Some(first) = &mut self.unused_first {
            self.unused.draw_from(first, cost);
            self.unused_first.take_if(|first| first.bytes() == 0);
        }
        if cost > self.unused.bytes() || self.need.is_some() {
            return Err(violation("it sent a message that its credit does not cover"));
        }
        self.received += cost as u64;
        self.shown = self.shown.max(self.received);
        Ok(self.unused.split(cost))
    }

    /// Notes a NEED. Returns the cost of the blocked message, unless an ACK crossed with it.
    pub(super) fn note_need(&mut self, offset: u64) -> Result<Option<usize>, Failure> {
        if self.need.is_some() {
            return Err(violation("it sent a second NEED for one message"));
        }
        self.shown = self.shown.max(offset);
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
        self.unused_first = None;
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
        let window_bytes =
            self.window_bytes.min(saturating_usize(self.shown.saturating_mul(GROWTH)));
        let open = window_bytes.saturating_sub(in_flight);
        let least = match self.need {
            _ if self.queueing => return false,
            Some(need) => saturating_usize(need - self.granted),
            // Each ACK costs both sides a system call, so it waits until it is worth one.
            None if open < window_bytes / 4 => return false,
            None => self.chunk_cost.min(open).max(1),
        };
        let more = self.unused.budget().read_ahead(Class::ReadAhead, least, open);
        let Some(more) = more else { return false };
        self.granted += more.bytes() as u64;
        self.unused.merge(more);
        self.need = None;
        true
    }
}
