//! How large a window is that the application has not set.
//!
//! A stream moves one window in each round trip, so its window must hold what its reader takes in
//! that time. Each stream measures this for itself, and its connection remembers the result for
//! the streams that come later.

use std::time::{Duration, Instant};

use super::common::CommonState;

/// A window is this many times what its reader takes in a round trip. The margin covers the ACKs
/// that are not yet worth sending, and lets a reader that the window holds back show a higher pace.
const MARGIN: usize = 3;

/// A window grows to at most this part of its stream's budget.
const PARTS_OF_BUDGET: usize = 16;

/// A window that is too large keeps this part of itself in each round trip, so that one hiccup of its
/// reader costs little.
const KEPT_EACH_ROUND_TRIP: f64 = 7.0 / 8.0;

/// A stream has the round trip measured once it has brought this much. It may then be a long one,
/// and has not yet had the credit to build a queue for the probe to wait in.
const PROBE_AFTER_BYTES: u64 = 64 << 10;

/// Whether a window keeps the size that it is opened with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sizing {
    Fixed,
    /// It may be larger, and starts with what its connection has learned.
    Automatic {
        learned_bytes: usize,
    },
}

/// Sizes one stream's window. It measures in periods of a round trip or more.
#[derive(Debug)]
pub(super) struct Sizer {
    bytes: usize,
    least_bytes: usize,
    most_bytes: usize,
    period_began: Option<Instant>,
    period_bytes: usize,
    /// Whether the reader has had to wait for its sender in this period, and in how many before it
    /// without a gap.
    has_waited: bool,
    periods_waited: u8,
}

impl Sizer {
    pub(super) fn new(least_bytes: usize, learned_bytes: usize, budget_bytes: usize) -> Self {
        let most_bytes = least_bytes.max(budget_bytes / PARTS_OF_BUDGET);
        Self {
            bytes: learned_bytes.clamp(least_bytes, most_bytes),
            least_bytes,
            most_bytes,
            period_began: None,
            period_bytes: 0,
            has_waited: false,
            periods_waited: 0,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The reader has found nothing to read, after `consumed` bytes in all. Every reader waits for
    /// its first chunks, so that does not count.
    pub(super) fn note_wait(&mut self, consumed: u64) {
        self.has_waited |= consumed >= self.least_bytes as u64;
    }

    /// The reader has taken a message of this `cost`, and has now `consumed` so much in all.
    pub(super) fn note_read(
        &mut self,
        common: &mut CommonState,
        now: Instant,
        cost: usize,
        consumed: u64,
    ) {
        let has_begun = (consumed - cost as u64..consumed).contains(&PROBE_AFTER_BYTES);
        let needs_measure = has_begun || self.has_waited;
        if needs_measure && self.least_bytes < self.most_bytes && common.round_trip.is_unsure(now) {
            common.probe(now);
        }
        let Some(round_trip) = common.round_trip.shortest() else { return };
        let round_trip = round_trip.max(Duration::from_nanos(1));
        let elapsed = now.saturating_duration_since(*self.period_began.get_or_insert(now));
        let has_ended = elapsed >= round_trip;
        // A message that ends a period belongs to the next.
        let taken_bytes = self.period_bytes.saturating_add(if has_ended { 0 } else { cost });
        let round_trips = elapsed.div_duration_f64(round_trip).max(1.0);
        let needed_bytes = ((taken_bytes as f64 / round_trips) as usize).saturating_mul(MARGIN);
        let needed_bytes = needed_bytes.clamp(self.least_bytes, self.most_bytes);

        if needed_bytes > self.bytes && self.is_held_back() {
            self.bytes = needed_bytes;
        }
        if needed_bytes.min(self.bytes) > self.least_bytes {
            common.learned_window.note(now, needed_bytes.min(self.bytes));
        }
        self.period_bytes = taken_bytes;
        if has_ended {
            let kept_bytes = (self.bytes as f64 * KEPT_EACH_ROUND_TRIP.powf(round_trips)) as usize;
            self.bytes = needed_bytes.max(kept_bytes).min(self.bytes);
            (self.period_began, self.period_bytes) = (Some(now), cost);
            self.periods_waited =
                if self.has_waited { self.periods_waited.saturating_add(1) } else { 0 };
            self.has_waited = false;
        }
    }

    /// A reader that its window holds back waits in every round trip. One that reads in bursts does not.
    fn is_held_back(&self) -> bool {
        self.periods_waited.saturating_add(self.has_waited.into()) >= 2
    }
}
