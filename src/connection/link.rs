//! The parts of a connection that both of its sides work with: queues, timers and the phase.

use std::sync::Arc;
use std::time::Instant;

use super::control::Control;
use super::deframer::Deframer;
use super::liveness::Liveness;
use super::scheduler::Scheduler;
use super::timers::Timers;
use super::{CallId, Close, Config, Terms, Transmit};
use crate::breaker::{Class, Reservation, Trip};
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Kind};
use crate::util::{after, size};
use crate::wire::Versions;

/// Unwritten control frames up to this size are part of the connection's fixed cost.
const FREE_BACKLOG_BYTES: usize = 1024;

/// A listener stops reading when this many small answers wait behind a blocked write.
const MAX_BLOCKED_ANSWERS: usize = 64;

#[derive(Debug)]
pub(super) enum Phase {
    /// Until both HELLOs are out. A listener that has terms waits to be told to accept.
    Greeting {
        due: Instant,
    },
    Open,
    Closed(Close),
}

#[derive(Debug)]
pub struct Link {
    pub(super) config: Arc<Config>,
    pub(super) phase: Phase,
    pub(super) terms: Option<Terms>,
    pub(super) deframer: Deframer,
    pub(super) control: Control,
    pub(super) scheduler: Scheduler,
    pub(super) liveness: Liveness,
    pub(super) timers: Timers,
    /// Whether a batch was made, and is not yet written.
    pub(super) is_writing: bool,
    blocked: Option<Blocked>,
}

/// A batch that the peer is slow to read.
#[derive(Debug)]
struct Blocked {
    since: Instant,
    /// Pays for the refusals that wait: their calls were never admitted, so nothing else does.
    backlog: Reservation,
    is_refusing: bool,
}

impl Link {
    pub(super) fn new(config: Arc<Config>, now: Instant, phase: Phase) -> Self {
        Self {
            config,
            phase,
            terms: None,
            deframer: Deframer::new(),
            control: Control::default(),
            scheduler: Scheduler::default(),
            liveness: Liveness::new(now),
            timers: Timers::default(),
            is_writing: false,
            blocked: None,
        }
    }

    pub(super) fn versions(&self) -> Versions {
        self.terms.as_ref().map_or(Versions::ANY, |terms| terms.versions)
    }

    pub(super) fn peer_max_message_bytes(&self) -> usize {
        self.terms.as_ref().map_or(0, |terms| terms.max_message_bytes)
    }

    pub(super) fn block(&mut self, now: Instant, batch: &Transmit) -> Result<(), Trip> {
        let blocked = self.blocked.get_or_insert_with(|| Blocked {
            since: now,
            backlog: Reservation::empty(&self.config.budget),
            is_refusing: false,
        });
        blocked.is_refusing = now >= after(blocked.since, self.config.write_timeout / 10);
        // A growing buffer may be twice as large as its contents.
        let backlog = 2 * (batch.control_bytes + self.control.backlog_bytes());
        match backlog.saturating_sub(2 * FREE_BACKLOG_BYTES + blocked.backlog.bytes()) {
            0 => Ok(()),
            more => blocked.backlog.grow(Class::Essential, more, 0),
        }
    }

    pub(super) fn written(&mut self) {
        (self.is_writing, self.blocked) = (false, None);
    }

    pub(super) fn is_backed_up(&self) -> bool {
        self.blocked.is_some()
            && (self.control.backlog_bytes() > FREE_BACKLOG_BYTES
                || self.scheduler.small_messages() > MAX_BLOCKED_ANSWERS)
    }

    /// Whether the peer has left a write unread for so long that it gets no new work.
    pub(super) fn peer_stopped_reading(&self) -> bool {
        self.blocked.as_ref().is_some_and(|blocked| blocked.is_refusing)
    }

    pub(super) fn write_deadline(&self) -> Option<Instant> {
        self.blocked.as_ref().map(|blocked| after(blocked.since, self.config.write_timeout))
    }

    pub(super) fn check_timeouts(&mut self, now: Instant) -> Result<(), Failure> {
        let config = &self.config;
        let passed = |deadline: Option<Instant>| deadline.is_some_and(|due| due <= now);
        let reason = match self.phase {
            Phase::Greeting { due } if due <= now => format!(
                "the peer sent no HELLO within {:?}; check that it is a shardwire node, and running",
                config.connect_timeout
            ),
            Phase::Greeting { .. } | Phase::Closed(_) => return Ok(()),
            _ if passed(self.write_deadline()) => {
                format!("a peer left what was sent to it unread for {:?}", config.write_timeout)
            }
            _ if passed(self.deframer.deadline()) => format!(
                "less than {} of a message arrived in {:?}; check the link, or lower \
                 min_arrival_bytes",
                size(config.min_arrival_bytes),
                config.arrival_period
            ),
            _ if self.liveness.deadline(config) > now => return Ok(()),
            _ if self.liveness.expire(now) => {
                self.control.push(Kind::Ping, Flags::NONE, CallId(0), &[0; 8]);
                return Ok(());
            }
            _ => format!(
                "a ping went unanswered for {:?}; the link or the peer is down",
                config.ping_timeout
            ),
        };
        Err(Failure::temporary(Code::CONNECTION_LOST, reason))
    }

    /// Lets go of all that the calls held.
    pub(super) fn clear(&mut self) {
        self.deframer.discard_all();
        self.scheduler.clear();
        self.control.close();
        self.timers = Timers::default();
    }
}
