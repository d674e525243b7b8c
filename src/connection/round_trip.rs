//! How long a peer takes to answer a HELLO or a PING.

use std::time::{Duration, Instant};

/// Whoever reads a measure that is older than this has another taken.
const STALE_AFTER: Duration = Duration::from_secs(1);

/// A route may change, so the shortest measure gives way after this long.
const SHORTEST_LASTS: Duration = Duration::from_secs(60);

/// An answer has stood in no queue if the connection has carried less than this while it was awaited.
const UNQUEUED_BYTES: u64 = 32 << 10;

#[derive(Debug)]
pub(super) struct RoundTrip {
    /// When the oldest HELLO or PING was sent that has no response yet.
    asked: Option<Moment>,
    /// That of the latest measure. It wraps.
    probe_number: u16,
    latest: Duration,
    measured: Instant,
    /// The measure that has had the least time in queues, and when it was taken.
    shortest: Option<(Duration, Instant)>,
    has_had_pong: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Moment {
    pub time: Instant,
    /// All that the connection had read and written by then.
    pub carried_bytes: u64,
}

/// What a PING carries, and its PONG brings back. A peer may answer only the latest PING, so each
/// has the latest of both numbers.
#[derive(Clone, Copy)]
pub(super) struct PingToken {
    /// Which measure it is for, so that a late PONG is not taken for that of a later one.
    pub probe: u16,
    /// When the send budget last wanted a PING.
    pub tick: u64,
}

impl From<PingToken> for u64 {
    fn from(token: PingToken) -> Self {
        token.tick << u16::BITS | Self::from(token.probe)
    }
}

impl From<u64> for PingToken {
    fn from(token: u64) -> Self {
        Self { probe: token as u16, tick: token >> u16::BITS }
    }
}

/// What has come from the peer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PeerResponse {
    /// A listener's HELLO, which follows the caller's.
    Hello,
    /// The PONG for a probe.
    Pong,
    /// A frame that the peer may have sent before it had this side's, and which so says nothing of
    /// the shortest round trip.
    Other,
}

impl RoundTrip {
    /// The first measure runs from now until the peer's HELLO.
    pub(super) fn new(now: Instant) -> Self {
        Self {
            asked: Some(Moment { time: now, carried_bytes: 0 }),
            probe_number: 0,
            latest: Duration::ZERO,
            measured: now,
            shortest: None,
            has_had_pong: false,
        }
    }

    pub(super) fn asked(&mut self, now: Moment) {
        if self.asked.is_none() {
            (self.asked, self.probe_number) = (Some(now), self.probe_number.wrapping_add(1));
        }
    }

    pub(super) fn probe_number(&self) -> u16 {
        self.probe_number
    }

    pub(super) fn answered(&mut self, now: Moment, response: PeerResponse) {
        let Some(asked) = self.asked.take() else { return };
        (self.latest, self.measured) = (now.time.saturating_duration_since(asked.time), now.time);
        let was_queued = now.carried_bytes - asked.carried_bytes >= UNQUEUED_BYTES;
        let is_better = self.shortest.is_none_or(|(shortest, taken)| {
            let is_old = now.time.saturating_duration_since(taken) >= SHORTEST_LASTS;
            self.latest <= shortest || (is_old && !was_queued)
        });
        if is_better && response != PeerResponse::Other {
            self.shortest = Some((self.latest, now.time));
        }
        self.has_had_pong |= response == PeerResponse::Pong;
    }

    /// The round trip without queues. One HELLO does not tell, since a listener may be slow to accept.
    pub(super) fn shortest(&self) -> Option<Duration> {
        self.shortest.filter(|_| self.has_had_pong).map(|(shortest, _)| shortest)
    }

    /// Whether [`RoundTrip::shortest`] could do with another probe.
    pub(super) fn is_unsure(&self, now: Instant) -> bool {
        self.is_stale(now) || (self.asked.is_none() && !self.has_had_pong)
    }

    pub(super) fn is_stale(&self, now: Instant) -> bool {
        self.asked.is_none() && now.saturating_duration_since(self.measured) >= STALE_AFTER
    }

    /// The latest measure, or the time for which a response has been awaited, if that is longer.
    pub(super) fn get(&self, now: Instant) -> Duration {
        let open = self.asked.map(|asked| now.saturating_duration_since(asked.time));
        self.latest.max(open.unwrap_or_default())
    }
}
