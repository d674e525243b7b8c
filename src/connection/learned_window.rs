//! What a connection remembers of its streams' windows, so that a new stream need not grow its own
//! from the start.

use std::time::{Duration, Instant};

/// What a connection has learned halves in this time, unless a stream needs as much again.
const HALF_LIFE: Duration = Duration::from_secs(5);

/// The largest window that a connection's streams have lately needed.
#[derive(Debug, Default)]
pub(super) struct LearnedWindow(Option<(usize, Instant)>);

impl LearnedWindow {
    pub(super) fn bytes(&self, now: Instant) -> usize {
        let Some((bytes, at)) = self.0 else { return 0 };
        let halvings = now.saturating_duration_since(at).div_duration_f32(HALF_LIFE) as u32;
        bytes.checked_shr(halvings).unwrap_or(0)
    }

    pub(super) fn note(&mut self, now: Instant, bytes: usize) {
        if bytes >= self.bytes(now) {
            self.0 = Some((bytes, now));
        }
    }
}
