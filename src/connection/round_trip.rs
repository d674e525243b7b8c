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
    /// The least of all measures, which has no time in queues.
    shortest: Option<Duration>,
}

impl RoundTrip {
    /// The first question is the HELLO.
    pub(super) fn new(now: Instant) -> Self {
        Self { asked: Some(now), latest: Duration::ZERO, measured: now, shortest: None }
    }

    pub(super) fn asked(&mut self, now: Instant) {
        self.asked.get_or_insert(now);
    }

    /// `is_exact` says that this is the answer to that very question, and not something that the peer
    /// might have sent before it had the question.
    pub(super) fn answered(&mut self, now: Instant, is_exact: bool) {
        let Some(asked) = self.asked.take() else { return };
        (self.latest, self.measured) = (now.saturating_duration_since(asked), now);
        if is_exact {
            self.shortest = Some(self.shortest.map_or(self.latest, |known| known.min(self.latest)));
        }
    }

    pub(super) fn is_asked(&self) -> bool {
        self.asked.is_some()
    }

    pub(super) fn shortest(&self) -> Option<Duration> {
        self.shortest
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
