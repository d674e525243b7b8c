//! How long a peer takes to answer a HELLO or a PING.

use std::time::{Duration, Instant};

/// Whoever reads a measure that is older than this has another taken.
const STALE_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct RoundTrip {
    /// When the oldest question was queued that has no answer yet.
    asked: Option<Instant>,
    latest: Duration,
    measured: Instant,
}

impl RoundTrip {
    /// The first question is the HELLO.
    pub(super) fn new(now: Instant) -> Self {
        Self { asked: Some(now), latest: Duration::ZERO, measured: now }
    }

    pub(super) fn asked(&mut self, now: Instant) {
        self.asked.get_or_insert(now);
    }

    pub(super) fn answered(&mut self, now: Instant) {
        if let Some(asked) = self.asked.take() {
            (self.latest, self.measured) = (now.saturating_duration_since(asked), now);
        }
    }

    pub(super) fn is_stale(&self, now: Instant) -> bool {
        self.asked.is_none() && now.saturating_duration_since(self.measured) >= STALE_AFTER
    }

    /// A question that has been open for longer than the latest took counts in its place.
    pub(super) fn get(&self, now: Instant) -> Duration {
        let open = self.asked.map(|asked| now.saturating_duration_since(asked));
        self.latest.max(open.unwrap_or_default())
    }
}
