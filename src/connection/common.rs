//! The parts of a connection that both of its sides work with: queues, clocks and the phase.
//!
//! A clock that blames the peer runs only while the peer could have made progress. So those for
//! its silence and for slow arrival stand still while this side does not read.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use super::compression::{AvailableCodecs, CallCompression};
use super::control::Control;
use super::deframer::Deframer;
use super::learned_window::LearnedWindow;
use super::liveness::Liveness;
use super::refusals::Refusals;
use super::round_trip::{Moment, PeerResponse, PingToken, RoundTrip};
use super::scheduler::{Limits, Pace, Scheduler};
use super::timers::Timers;
use super::writing::Writing;
use super::{ANSWER_BYTES, Close, Config, ConnectionTerms};
use crate::breaker::Class;
use crate::failure::{Code, Failure};
use crate::frame::MAX_PART_BYTES;
use crate::util::size;
use crate::wire::Versions;

/// Small replies never wait for room, so a listener stops reading when they pile up behind a
/// blocked write: once they are more than this many, and take more than this part of what is free.
const MAX_BLOCKED_ANSWERS: usize = 64;
const PARTS_OF_FREE_BUDGET: usize = 64;

#[derive(Debug)]
pub(super) enum Phase {
    /// The HELLOs have not both been sent. A listener that has agreed on terms stays here until it
    /// is told to accept.
    Greeting {
        due: Instant,
    },
    Open,
    Closed(Close),
}

#[derive(Debug)]
pub struct CommonState {
    pub(super) config: Arc<Config>,
    pub(super) phase: Phase,
    pub(super) terms: Option<ConnectionTerms>,
    pub(super) deframer: Deframer,
    pub(super) control: Control,
    pub(super) refusals: Refusals,
    pub(super) scheduler: Scheduler,
    pub(super) writing: Writing,
    pub(super) liveness: Liveness,
    pub(super) round_trip: RoundTrip,
    pub(super) learned_window: LearnedWindow,
    pub(super) timers: Timers,
    pub(super) began: Instant,
    /// When a frame of a call was last made ready to be written.
    pub(super) last_used: Option<Instant>,
    /// The latest tick of the send budget that a PING has had, and the highest that a PONG has.
    pinged_tick: u64,
    pub(super) answered_ping: u64,
    /// How many bytes have been read and written in all.
    pub(super) carried_bytes: u64,
    pub(super) codecs: AvailableCodecs,
    /// What compression has taken off the batch that is being written.
    pub(super) saved_bytes: usize,
    pace: Pace,
    is_reading: bool,
}

impl CommonState {
    pub(super) fn new(config: Arc<Config>, now: Instant, phase: Phase) -> Self {
        Self {
            config,
            phase,
            terms: None,
            deframer: Deframer::new(),
            control: Control::default(),
            refusals: Refusals::default(),
            scheduler: Scheduler::default(),
            writing: Writing::Idle,
            liveness: Liveness::new(now),
            round_trip: RoundTrip::new(now),
            learned_window: LearnedWindow::default(),
            timers: Timers::default(),
            began: now,
            last_used: None,
            pinged_tick: 0,
            answered_ping: 0,
            carried_bytes: 0,
            codecs: AvailableCodecs::default(),
            saved_bytes: 0,
            pace: Pace::default(),
            is_reading: true,
        }
    }

    pub(super) fn set_terms(&mut self, terms: ConnectionTerms) {
        self.terms = Some(terms);
        self.adjust_to_pace();
    }

    /// Lowers the frame limit to what a compressed frame may hold, once any call wants compression.
    #[inline]
    pub(super) fn prepare_for(&mut self, wanted: CallCompression) {
        let terms = self.terms.as_mut().filter(|terms| !wanted.is_off() && terms.codecs.0 != 0);
        if let Some(terms) = terms.filter(|terms| terms.max_frame_bytes > MAX_PART_BYTES) {
            terms.max_frame_bytes = MAX_PART_BYTES;
            self.adjust_to_pace();
        }
    }

    fn adjust_to_pace(&mut self) {
        if let Some(terms) = &self.terms {
            self.scheduler.limits = Limits::new(&self.config, terms, &self.pace);
            self.codecs = AvailableCodecs::new(terms.codecs, self.pace.bytes_per_second());
        }
    }

    pub(super) fn versions(&self) -> Versions {
        self.terms.as_ref().map_or(Versions::ANY, |terms| terms.versions)
    }

    pub(super) fn peer_max_message_bytes(&self) -> usize {
        self.terms.as_ref().map_or(0, |terms| terms.max_message_bytes)
    }

    pub(super) fn has_output(&self) -> bool {
        !(self.scheduler.is_empty() && self.control.is_empty() && self.refusals.is_empty())
    }

    /// The peer has sent `bytes` more.
    #[inline]
    pub(super) fn heard(&mut self, now: Instant, bytes: usize) {
        self.liveness.heard(now);
        self.carried_bytes += bytes as u64;
        self.deframer.carried(&self.config, now, bytes);
    }

    #[inline]
    pub(super) fn written(&mut self, now: Instant) {
        let Some((bytes, waited)) = self.writing.finish(now) else { return };
        self.carried_bytes += bytes as u64;
        if self.pace.wrote(bytes, mem::take(&mut self.saved_bytes), waited) {
            self.adjust_to_pace();
        }
        self.set_reading(now, true);
    }

    pub(super) fn is_reading(&self) -> bool {
        self.is_reading
    }

    pub(super) fn set_reading(&mut self, now: Instant, is_reading: bool) {
        if is_reading && !self.is_reading {
            self.liveness.heard(now);
            self.deframer.restart_clocks(&self.config, now);
        }
        self.is_reading = is_reading;
    }

    /// Whether so many answers wait that reading more requests would only add to them. Chunks are
    /// left out: streams replace theirs without any reading, so the pause would never end.
    pub(super) fn is_backed_up(&self) -> bool {
        let (answers, bytes) = self.scheduler.small_ends();
        let allowed = || self.config.budget.room(Class::Call) / PARTS_OF_FREE_BUDGET;
        self.refusals.is_backed_up()
            || self.control.is_backed_up()
            || (answers > MAX_BLOCKED_ANSWERS && answers * ANSWER_BYTES + bytes > allowed())
    }

    /// When to call [`CommonState::check_timeouts`], once the connection is open.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let writing = self.writing.deadline(&self.config);
        if !self.is_reading {
            return writing;
        }
        let reading = [Some(self.liveness.deadline(&self.config)), self.deframer.deadline()];
        reading.into_iter().chain([writing]).flatten().min()
    }

    pub(super) fn check_timeouts(&mut self, now: Instant) -> Result<(), Failure> {
        let config = &self.config;
        let reason = match self.phase {
            Phase::Greeting { due } if due <= now => format!(
                "the peer sent no HELLO within {:?}; check that it is a shardwire node, and running",
                config.connect_timeout
            ),
            Phase::Greeting { .. } | Phase::Closed(_) => return Ok(()),
            _ if self.writing.has_timed_out(config, now) => {
                format!("a peer left what was sent to it unread for {:?}", config.write_timeout)
            }
            _ if !self.is_reading => return Ok(()),
            _ if self.deframer.deadline().is_some_and(|due| due <= now) => format!(
                "less than {} of a message arrived in {:?}; check the link, or lower \
                 min_arrival_bytes",
                size(config.min_arrival_bytes),
                config.arrival_period
            ),
            _ if self.liveness.deadline(config) > now => return Ok(()),
            _ if self.liveness.expire(now) => {
                self.probe(now);
                return Ok(());
            }
            _ => format!(
                "a ping went unanswered for {:?}; the link or the peer is down",
                config.ping_timeout
            ),
        };
        Err(Failure::temporary(Code::CONNECTION_LOST, reason))
    }

    pub(super) fn probe(&mut self, now: Instant) {
        self.round_trip.asked(Moment { time: now, carried_bytes: self.carried_bytes });
        self.ping(self.pinged_tick);
    }

    pub(super) fn ping(&mut self, tick: u64) {
        self.pinged_tick = tick;
        self.control.push_ping(PingToken { probe: self.round_trip.probe_number(), tick }.into());
    }

    pub(super) fn handle_pong(&mut self, now: Instant, token: PingToken) {
        self.answered_ping = self.answered_ping.max(token.tick);
        if token.probe == self.round_trip.probe_number() {
            self.answered(now, PeerResponse::Pong);
        }
    }

    pub(super) fn answered(&mut self, now: Instant, answer: PeerResponse) {
        self.round_trip.answered(Moment { time: now, carried_bytes: self.carried_bytes }, answer);
    }

    /// Lets go of all that the calls held.
    pub(super) fn clear(&mut self) {
        self.deframer.discard_all();
        self.control.close();
        (self.scheduler, self.refusals, self.timers) = Default::default();
    }
}
