//! The batch that is being written, and the clocks that run while the peer does not take it.
//!
//! ```text
//!           a batch is made             the stream takes no more
//!    Idle ──────────────────▶ Busy ────────────────────────────▶ Blocked ──▶ (closed)
//!     ▲                        │                                    │
//!     └────────────────────────┴──────────── it is written ─────────┘
//! ```

use std::mem;
use std::time::{Duration, Instant};

use super::Config;
use crate::util::after;

/// A peer that takes nothing for this part of the write timeout has stopped reading. Its new calls
/// are refused from then on, long before its connection is closed.
const PARTS_UNTIL_STOPPED: u32 = 10;

#[derive(Debug, Default)]
pub(super) enum Writing {
    #[default]
    Idle,
    Busy {
        bytes: usize,
    },
    Blocked(Blocked),
}

#[derive(Debug)]
pub(super) struct Blocked {
    bytes: usize,
    since: Instant,
    /// What was left when the peer last took anything, and when that was.
    left_bytes: usize,
    last_progress: Instant,
    has_stopped: bool,
    /// By `due`, the peer must have taken `owed_bytes` more.
    due: Instant,
    owed_bytes: usize,
}

impl Writing {
    pub(super) fn is_idle(&self) -> bool {
        matches!(self, Self::Idle)
    }

    /// The peer takes no more for now, and `left_bytes` of the batch are unwritten.
    pub(super) fn block(&mut self, config: &Config, now: Instant, left_bytes: usize) {
        match self {
            Self::Idle => {}
            &mut Self::Busy { bytes } => {
                *self = Self::Blocked(Blocked {
                    bytes,
                    since: now,
                    left_bytes,
                    last_progress: now,
                    has_stopped: false,
                    due: after(now, config.write_timeout),
                    owed_bytes: config.min_arrival_bytes,
                });
            }
            Self::Blocked(blocked) if left_bytes < blocked.left_bytes => {
                let taken = mem::replace(&mut blocked.left_bytes, left_bytes) - left_bytes;
                (blocked.last_progress, blocked.has_stopped) = (now, false);
                blocked.owed_bytes = blocked.owed_bytes.saturating_sub(taken);
                if blocked.owed_bytes == 0 {
                    self.restart_clock(config, now);
                }
            }
            Self::Blocked(_) => {}
        }
    }

    /// Returns the batch's length, and how long the peer kept it waiting.
    #[inline]
    pub(super) fn finish(&mut self, now: Instant) -> Option<(usize, Duration)> {
        match mem::take(self) {
            Self::Idle => None,
            Self::Busy { bytes } => Some((bytes, Duration::ZERO)),
            Self::Blocked(Blocked { bytes, since, .. }) => {
                Some((bytes, now.saturating_duration_since(since)))
            }
        }
    }

    /// The peer has done its part for now: it has read enough, or has a reason not to.
    #[inline]
    pub(super) fn restart_clock(&mut self, config: &Config, now: Instant) {
        if let Self::Blocked(blocked) = self {
            (blocked.last_progress, blocked.has_stopped) = (now, false);
            blocked.due = after(now, config.write_timeout);
            blocked.owed_bytes = config.min_arrival_bytes;
        }
    }

    /// Whether the peer has taken nothing at all for a tenth of the write timeout.
    pub(super) fn peer_has_stopped(&self) -> bool {
        matches!(self, Self::Blocked(Blocked { has_stopped: true, .. }))
    }

    /// When to call [`Writing::has_timed_out`].
    pub(super) fn deadline(&self, config: &Config) -> Option<Instant> {
        let Self::Blocked(blocked) = self else { return None };
        Some(if blocked.has_stopped { blocked.due } else { blocked.due.min(blocked.stops(config)) })
    }

    pub(super) fn has_timed_out(&mut self, config: &Config, now: Instant) -> bool {
        let Self::Blocked(blocked) = self else { return false };
        blocked.has_stopped = blocked.stops(config) <= now;
        blocked.due <= now
    }
}

impl Blocked {
    fn stops(&self, config: &Config) -> Instant {
        after(self.last_progress, config.write_timeout / PARTS_UNTIL_STOPPED)
    }
}
