//! How quick the link is, and the sizes that follow from that.
//!
//! A receiver closes a connection on which an unfinished message arrives too slowly, and those of
//! release 0.1.0 count only that message's own bytes. So on a slow link frames shrink, fewer
//! messages are unfinished, and those have a larger share. The receiver's clock is taken to be set
//! as this node's is.

use std::array;
use std::time::Duration;

use super::PRIORITIES;
use crate::breaker::Priority;
use crate::connection::{Config, ConnectionTerms};

/// A batch is closed once it has this much, so a frame that comes later waits for little.
const MAX_BATCH_BYTES: usize = 192 << 10;

/// A frame should have crossed the link in this time, unless that would make it too small.
const FRAME_SECONDS: f64 = 0.05;

/// Below this, headers and system calls cost more than a shorter wait is worth.
const MIN_FRAME_BYTES: usize = 8 << 10;

/// A message of up to this many full frames may use a place that is kept for shorter messages.
const FEW_FRAMES: usize = 4;

/// An unfinished message is sent this many times as quickly as its receiver demands.
const ARRIVAL_MARGIN: f64 = 1.5;

/// Long messages get at least this share of the link, since its pace is only an estimate.
const LEAST_SHARE_OF_LONG: f64 = 1.0 / 8.0;

/// Less waiting than this counts as none, so that a quick link returns to the cheap path.
const NEGLIGIBLE_SECONDS: f64 = 1e-6;

/// Long messages get at most this share of the link, since other calls must move however slow it
/// is.
const MOST_SHARE_OF_LONG: f64 = 7.0 / 8.0;

/// The pace is judged by about this many of the last bytes, or by the last second of waiting.
const PACE_BYTES: f64 = (1 << 20) as f64;

/// The length of a message that takes several frames.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Length {
    /// It would fit one full frame, and takes several only because frames have shrunk.
    OneFullFrame,
    FewFrames,
    ManyFrames,
}

#[derive(Debug, Default)]
pub(crate) struct Limits {
    pub frame_bytes: usize,
    pub batch_bytes: usize,
    /// How many messages may be unfinished.
    pub places: usize,
    full_frame_bytes: usize,
    /// The part of the link that one unfinished message needs.
    arrival_share: f64,
}

impl Limits {
    pub(crate) fn new(config: &Config, terms: &ConnectionTerms, pace: &Pace) -> Self {
        let rate = pace.bytes_per_second();
        let demanded = config.min_arrival_bytes as f64 / config.arrival_period.as_secs_f64();
        let arrival_share = ARRIVAL_MARGIN * demanded / rate;
        let step_bytes = ((rate * FRAME_SECONDS) as usize).max(MIN_FRAME_BYTES);
        // The unfinished messages together should need no more than half the link. A second place
        // is allowed even if it takes all of it, since with one a short message waits for a long
        // one.
        let places = ((0.5 / arrival_share) as usize).max(if arrival_share <= 0.5 { 2 } else { 1 });
        Self {
            frame_bytes: step_bytes.min(terms.max_frame_bytes),
            batch_bytes: step_bytes.min(MAX_BATCH_BYTES),
            places: places.min(terms.max_unfinished),
            full_frame_bytes: terms.max_frame_bytes,
            arrival_share,
        }
    }

    pub(super) fn length_of(&self, message_bytes: usize) -> Length {
        match message_bytes.div_ceil(self.full_frame_bytes) {
            ..=1 => Length::OneFullFrame,
            2..=FEW_FRAMES => Length::FewFrames,
            _ => Length::ManyFrames,
        }
    }

    /// How many places messages of this length or more may have. One is kept for each shorter
    /// length that there can be.
    pub(super) fn places_for(&self, length: Length) -> usize {
        let have_shrunk = usize::from(self.frame_bytes < self.full_frame_bytes);
        let kept = match length {
            Length::OneFullFrame => 0,
            Length::FewFrames => have_shrunk,
            Length::ManyFrames => have_shrunk + 1,
        };
        self.places.saturating_sub(kept).max(1)
    }

    /// Each priority's part of the link: what its `unfinished` messages need, and of the rest what
    /// its weight gives it among those that are `waiting`.
    pub(super) fn parts_of_link(
        &self,
        waiting: [bool; PRIORITIES],
        unfinished: [usize; PRIORITIES],
    ) -> [f64; PRIORITIES] {
        let count = unfinished.iter().sum::<usize>().max(1) as f64;
        let for_each = (self.arrival_share / MOST_SHARE_OF_LONG).min(MOST_SHARE_OF_LONG / count);
        let needed = unfinished.map(|messages| messages as f64 * for_each);
        let rest = 1.0 - needed.iter().sum::<f64>();
        let weights = Priority::ALL.map(|priority| f64::from(priority.weight()));
        let all: f64 = (0..PRIORITIES).filter(|&at| waiting[at]).map(|at| weights[at]).sum();
        array::from_fn(|at| needed[at] + rest * weights[at] / all)
    }

    /// The least share that long messages get of a priority's `part` of the link.
    pub(super) fn least_share_of_long(&self, unfinished: usize, part: f64) -> f64 {
        (unfinished as f64 * self.arrival_share / part)
            .clamp(LEAST_SHARE_OF_LONG, MOST_SHARE_OF_LONG)
    }
}

/// The bytes that were lately written, and the time that was spent waiting to write them.
#[derive(Debug, Default)]
pub(crate) struct Pace {
    bytes: f64,
    seconds: f64,
}

impl Pace {
    /// Returns whether the pace may have changed. What compression has saved does not count for the
    /// pace, but does push out the past, or data that shrinks would never be found to flow freely.
    #[inline]
    pub(crate) fn wrote(&mut self, bytes: usize, saved_bytes: usize, waited: Duration) -> bool {
        if waited.is_zero() && self.seconds == 0.0 {
            self.bytes = PACE_BYTES.min(self.bytes + bytes as f64);
            return false;
        }
        let (bytes, seconds) = (bytes as f64, waited.as_secs_f64());
        let kept = (-(bytes + saved_bytes as f64) / PACE_BYTES - seconds).exp();
        (self.bytes, self.seconds) = (self.bytes * kept + bytes, self.seconds * kept + seconds);
        if self.seconds < NEGLIGIBLE_SECONDS {
            self.seconds = 0.0;
        }
        true
    }

    /// Infinite until a write has had to wait.
    pub(crate) fn bytes_per_second(&self) -> f64 {
        self.bytes.max(1.0) / self.seconds
    }
}
