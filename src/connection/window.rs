//! A stream's credit, as its receiver keeps it. Credit is memory that is already reserved.
//!
//! Offsets count each message as its length plus [`MESSAGE_BYTES`], and
//! `consumed <= received <= granted` always holds.

use std::time::Instant;

use super::common::CommonState;
use super::window_size::Sizer;
use super::{MESSAGE_BYTES, Sizing, StreamOptions, violation};
use crate::breaker::{Breaker, Class, Priority, Reservation};
use crate::failure::Failure;
use crate::util::saturating_usize;

/// A stream is granted at most this many times what it has sent or asked to send, so that one
/// which sends a little and falls silent does not keep a whole window.
const GROWTH: u64 = 8;

#[derive(Debug)]
pub(super) struct Window {
    /// The kind of traffic that its credit counts as.
    class: Class,
    /// The window, or the least that the `sizer` makes it.
    window_bytes: usize,
    sizer: Option<Sizer>,
    /// What the largest chunk costs.
    chunk_cost: usize,
    consumed: u64,
    received: u64,
    granted: u64,
    /// The furthest that the sender has sent, or has asked to.
    shown: u64,
    /// This and `unused` together reserve `granted - received`, except while the stream queues.
    /// First credit is kept apart, because the budget has a mark for it.
    unused_first: Option<Reservation>,
    unused: Reservation,
    /// The offset that a blocked sender waits for.
    need: Option<u64>,
    queueing: bool,
}

impl Window {
    /// A window that gives no credit unasked, until it is [opened](Window::open).
    pub(super) fn shut(budget: &Breaker, priority: Priority) -> Self {
        let is_urgent = priority == Priority::Urgent;
        let class = if is_urgent { Class::UrgentReadAhead } else { Class::ReadAhead };
        Self {
            class,
            window_bytes: 0,
            sizer: None,
            chunk_cost: 0,
            consumed: 0,
            received: 0,
            shown: 0,
            granted: 0,
            unused_first: None,
            unused: Reservation::empty_for(budget, class),
            need: None,
            queueing: false,
        }
    }

    /// Gives credit for one chunk of at most `first_bytes`, or none if the budget has no room for
    /// read-ahead. If that is a whole chunk, a window that its connection has grown is given at once.
    pub(super) fn open(&mut self, budget: &Breaker, sizes: StreamOptions, first_bytes: usize) {
        let StreamOptions { window_bytes, chunk_bytes, sizing } = sizes;
        self.window_bytes = window_bytes;
        // The reserve of urgent streams is too small to grow into.
        if let (Sizing::Automatic { learned_bytes }, Class::ReadAhead) = (sizing, self.class) {
            self.sizer = Some(Sizer::new(window_bytes, learned_bytes, budget.limit()));
        }
        self.chunk_cost = chunk_bytes.saturating_add(MESSAGE_BYTES).min(window_bytes);
        self.charge_to(budget);
        if self.need.is_some() {
            return;
        }
        let cost = self.chunk_cost.min(first_bytes.saturating_add(MESSAGE_BYTES));
        let class = if self.class == Class::ReadAhead { Class::FirstCredit } else { self.class };
        let grown_bytes = self.grown_bytes().filter(|_| cost == self.chunk_cost);
        self.unused_first = grown_bytes
            .and_then(|bytes| budget.read_ahead(Class::GrownFirstCredit, cost, bytes))
            .or_else(|| budget.read_ahead(class, cost, cost));
        self.granted += self.unused_first.as_ref().map_or(0, Reservation::bytes) as u64;
    }

    /// How far the sender may run ahead for now, if the budget has the room.
    pub(super) fn bytes(&self) -> usize {
        self.grown_bytes().unwrap_or(self.window_bytes)
    }

    /// Whether the sender has asked for credit that it has not got.
    pub(super) fn has_need(&self) -> bool {
        self.need.is_some()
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
    pub(super) fn consume(&mut self, common: &mut CommonState, now: Instant, cost: usize) -> bool {
        self.consumed += cost as u64;
        if let Some(sizer) = &mut self.sizer {
            sizer.note_read(common, now, cost, self.consumed);
        }
        self.read_ahead()
    }

    /// The consumer has nothing to read. If the sender is blocked, lets go of the unused credit
    /// and returns the cost of the whole message: no stream holds a part and waits for the rest.
    pub(super) fn note_reader_waiting(&mut self) -> Option<usize> {
        if let Some(sizer) = &mut self.sizer {
            sizer.note_wait(self.consumed);
        }
        let need = self.need?;
        self.queueing = true;
        self.unused_first = None;
        self.unused.shrink_to(0);
        Some(saturating_usize(need - self.received))
    }

    /// The queue has reserved what [`Window::note_reader_waiting`] asked for.
    pub(super) fn grant(&mut self, whole_message: Reservation) {
        self.charge_to(whole_message.budget());
        self.unused.merge(whole_message);
        self.granted = self.received + self.unused.bytes() as u64;
        (self.need, self.queueing) = (None, false);
        self.read_ahead();
    }

    /// A listener learns which budget a call belongs to only after its window was made.
    fn charge_to(&mut self, budget: &Breaker) {
        debug_assert_eq!(self.unused.bytes(), 0);
        self.unused = Reservation::empty_for(budget, self.class);
    }

    /// The window, if it has grown.
    fn grown_bytes(&self) -> Option<usize> {
        let bytes = self.sizer.as_ref()?.bytes();
        (bytes > self.window_bytes).then_some(bytes)
    }

    /// Grants credit ahead of the reader, and returns whether it has.
    ///
    /// The part by which a window has grown has a lower mark, so that other streams keep their
    /// usual window. A stream also holds no more than twice what it leaves free below that mark.
    /// Equally quick streams then come to equal parts, and one that pauses has not taken it all.
    fn read_ahead(&mut self) -> bool {
        let has_grown = self.grown_bytes().is_some_and(|bytes| {
            let room = self.unused.budget().room(Class::GrownReadAhead);
            let part = room.saturating_add(saturating_usize(self.granted - self.consumed)) / 3 * 2;
            self.fill(Class::GrownReadAhead, bytes.min(part))
        });
        self.fill(self.class, self.window_bytes) || has_grown
    }

    /// Grants credit towards a window of `window_bytes`. Returns whether it has.
    fn fill(&mut self, class: Class, window_bytes: usize) -> bool {
        let in_flight = saturating_usize(self.granted - self.consumed);
        let window_bytes = window_bytes.min(saturating_usize(self.shown.saturating_mul(GROWTH)));
        let open = window_bytes.saturating_sub(in_flight);
        let least = match self.need {
            _ if self.queueing => return false,
            Some(need) => saturating_usize(need - self.granted),
            // Each ACK costs both sides a system call, so it waits until it is worth one.
            None if open == 0 || open < window_bytes / 4 => return false,
            None => self.chunk_cost.min(open).max(1),
        };
        let more = self.unused.budget().read_ahead(class, least, open);
        let Some(more) = more else { return false };
        self.granted += more.bytes() as u64;
        self.unused.merge(more);
        self.need = None;
        true
    }
}
