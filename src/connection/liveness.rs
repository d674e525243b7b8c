//! When to ping a quiet peer, and when to give it up.

use std::time::Instant;

use super::Config;
use crate::util::after;

#[derive(Debug)]
pub(super) struct Liveness {
    last_heard: Instant,
    last_sent: Instant,
    /// When the ping went out that no byte has followed yet.
    pinged: Option<Instant>,
}

impl Liveness {
    pub(super) fn new(now: Instant) -> Self {
        Self { last_heard: now, last_sent: now, pinged: None }
    }

    pub(super) fn heard(&mut self, now: Instant) {
        self.last_heard = now;
        self.pinged = None;
    }

    pub(super) fn sent(&mut self, now: Instant) {
        self.last_sent = now;
    }

    /// Quiet in either direction calls for a ping. A peer that is sending a long message over a
    /// slow link has its own ping stuck behind it, and needs to hear from this side unasked.
    pub(super) fn deadline(&self, config: &Config) -> Instant {
        match self.pinged {
            Some(pinged) => after(pinged, config.ping_timeout),
            None => after(self.last_heard.min(self.last_sent), config.ping_interval),
        }
    }

    /// Call at the deadline. Returns whether to ping; if not, the peer is dead.
    pub(super) fn expire(&mut self, now: Instant) -> bool {
        self.last_sent = now;
        self.pinged.replace(now).is_none()
    }
}
