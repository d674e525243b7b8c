//! One connection as a state machine: no sockets, tasks, clocks or wakers.
//!
//! `handle_*` feeds it, `poll_*` drains it, and time is an argument. This file has what both ends
//! do alike: the handshake, frames in and out, timers and closing. [`Caller`] and [`Answerer`] are
//! what each end knows about calls, and each of their calls is a sending and a receiving half.
//!
//! ```text
//!   input ─▶ Deframer ─▶ Side ─▶ ReceiveHalf ─▶ reader
//!                          │
//!  output ◀─ Transmit ◀─ Scheduler ◀─ SendHalf ◀─ writer
//!               ▲
//!            Control
//! ```

mod answerer;
mod caller;
mod calls;
mod close;
mod config;
mod control;
mod deframer;
mod framer;
pub(crate) mod handshake;
mod id_map;
mod ids;
mod link;
mod liveness;
mod receive_half;
mod refusals;
mod request;
mod scheduler;
mod send_half;
mod timers;
mod window;
mod writing;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use byteorder::{BigEndian, ByteOrder};

pub use self::answerer::{ActionTerms, Actions, Answerer, AnswererEvent, Incoming};
pub use self::caller::Caller;
pub(crate) use self::caller::timed_out;
pub use self::close::{Cause, Close};
pub use self::config::{Config, ConfigError};
use self::deframer::{Buffer, Lent, Step};
use self::framer::Outgoing;
pub use self::framer::Transmit;
use self::handshake::Terms;
pub(crate) use self::id_map::IdMap;
pub use self::ids::{CallId, Key};
use self::link::{Link, Phase};
pub use self::receive_half::Received;
pub use self::request::{CallOptions, PreparedCall, Request, StreamOptions, UploadOptions};
use self::send_half::SendHalf;
use self::writing::Writing;
use crate::breaker::Reservation;
use crate::failure::{Code, Failure};
use crate::frame::{Goodbye, HEADER_BYTES, Header, Kind, decode_control};
use crate::util::{after, size};
use crate::wire::Decode;

/// What a message costs beyond its length, in credit and in the budget.
pub const MESSAGE_BYTES: usize = 256;

/// What a call costs its listener until its answer is written: its state, and a small answer.
const ANSWER_BYTES: usize = 1024;

/// What a connection costs: its task, its state, and one control frame in each direction.
pub const CONNECTION_BYTES: usize = 8 << 10;

/// What one end knows about calls. An `Err` closes the connection.
pub trait Side {
    const DIALS: bool;

    /// A message begins. Returns its memory, or `None` to have it skipped. `arrived` says that
    /// all of it has been read from the socket already.
    fn admit(
        &mut self,
        link: &mut Link,
        header: Header,
        arrived: bool,
    ) -> Result<Option<Reservation>, Failure>;

    fn message(
        &mut self,
        link: &mut Link,
        now: Instant,
        header: Header,
        body: Buffer,
    ) -> Result<(), Failure>;

    /// A FAILURE, CANCEL, ACK, NEED or END.
    fn control(
        &mut self,
        link: &mut Link,
        now: Instant,
        header: Header,
        body: &[u8],
    ) -> Result<(), Failure>;

    fn sending(&self, key: Key) -> Option<&SendHalf>;

    /// Hands a message to the sending half of a call, if that is open.
    fn send(&mut self, link: &mut Link, now: Instant, key: Key, message: Outgoing);

    fn interrupt(&mut self, link: &mut Link, key: Key, failure: &Failure);

    /// Whether a call takes more frames. Fails for one that was never opened.
    fn is_open(&self, id: CallId) -> Result<bool, Failure>;

    /// Returns whether the connection goes on.
    fn goodbye(&mut self, link: &mut Link, goodbye: &Goodbye) -> bool;

    fn expired(&mut self, link: &mut Link, now: Instant, key: Key);

    /// Ends every call, and returns the last one that may have run.
    fn closed(&mut self, link: &mut Link, reason: &Failure) -> CallId;

    /// It is this call's turn to add a frame to the batch.
    fn write_frame(&mut self, link: &mut Link, key: Key, batch: &mut Transmit);

    /// Whether any call has something left to send or to receive.
    fn has_calls(&self) -> bool;

    fn is_draining(&self) -> bool;
}

/// One end of a connection.
#[derive(Debug)]
pub struct Connection<S> {
    link: Link,
    side: S,
}

impl<S: Side> Connection<S> {
    pub fn config(&self) -> &Arc<Config> {
        &self.link.config
    }

    /// What the HELLOs agreed on, once the peer's has come.
    pub fn terms(&self) -> Option<&Terms> {
        self.link.terms.as_ref()
    }

    /// Why the connection ended. It may still have a GOODBYE to transmit.
    pub fn closed(&self) -> Option<&Close> {
        match &self.link.phase {
            Phase::Closed(close) => Some(close),
            _ => None,
        }
    }

    /// Takes in all of `input`, and returns how many messages it completed or refused.
    pub fn handle_input(&mut self, now: Instant, mut input: &[u8]) -> usize {
        let (mut messages, mut has_failure) = (0, false);
        if !input.is_empty() {
            self.link.heard(now, input.len());
        }
        while self.closed().is_none() {
            let handled = match self.link.deframer.next(&self.link.config, now, &mut input) {
                Ok(None) => break,
                Ok(Some(Step::Header(header))) => self
                    .handle_header(now, header, &mut input)
                    .map(|whole| messages += usize::from(whole)),
                Ok(Some(Step::Control(header, body))) => {
                    has_failure |= header.kind == Kind::Failure;
                    self.handle_control(now, header, &body).map_err(Close::from)
                }
                Ok(Some(Step::Message(header, body))) => {
                    messages += 1;
                    self.side.message(&mut self.link, now, header, body).map_err(Close::from)
                }
                Err(close) => Err(close),
            };
            if let Err(close) = handled {
                self.close(close);
            }
        }
        if S::DIALS && (messages > 0 || has_failure) {
            // A listener may stop reading for as long as it has answers to send.
            self.link.writing.restart_clock(&self.link.config, now);
        }
        messages
    }

    /// The buffer that a large body is due in. Give it back before any other input.
    pub fn lend(&mut self) -> Option<Lent> {
        self.link.deframer.lend()
    }

    /// Takes in what was read into a lent buffer, if anything.
    pub fn handle_lent(&mut self, now: Instant, lent: Lent) {
        if lent.read_bytes() > 0 {
            self.link.heard(now, lent.read_bytes());
        }
        let mut spill = [0; HEADER_BYTES];
        let spill = self.link.deframer.give_back(&self.link.config, now, lent, &mut spill);
        self.handle_input(now, spill);
    }

    /// Whether to read. A listener that cannot get its answers out takes no more questions. A
    /// caller always reads, so the two cannot wait for each other.
    pub fn wants_input(&self) -> bool {
        self.link.is_reading()
    }

    /// Whether [`Connection::poll_transmit`] has work.
    pub fn has_output(&self) -> bool {
        self.link.has_output() || self.is_drained()
    }

    /// Since when closing would have interrupted nothing, if it would not now.
    pub fn idle_since(&self) -> Option<Instant> {
        let is_idle = !self.has_calls() && self.link.writing.is_idle();
        is_idle.then(|| self.last_used().unwrap_or(self.link.began))
    }

    /// When a call last had a frame written, if any ever had.
    pub fn last_used(&self) -> Option<Instant> {
        self.link.last_used
    }

    /// The next batch of frames. Call it only when the last one is written.
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Transmit> {
        self.handle_written(now);
        if self.is_drained() {
            let reason = Failure::temporary(Code::DRAINING, "the connection was drained");
            self.finish(Cause::Drained.with(reason), S::DIALS);
        }
        if !self.has_output() {
            return None;
        }
        let link = &mut self.link;
        link.liveness.sent(now);
        let mut batch = link.control.begin_batch(link.scheduler.copied_bytes());
        if !link.refusals.is_empty() {
            link.last_used = Some(now);
            link.refusals.write(
                &link.config.budget,
                link.scheduler.limits.batch_bytes / 4,
                &mut batch,
            );
        }
        let control_bytes = batch.bytes.len();
        while let Some(key) = link.scheduler.next_turn(batch.bytes.len() - control_bytes) {
            self.side.write_frame(link, key, &mut batch);
            link.last_used = Some(now);
        }
        link.writing = Writing::Busy { bytes: batch.bytes.len() };
        Some(batch)
    }

    /// The last batch is written. [`Connection::poll_transmit`] says so too.
    pub fn handle_written(&mut self, now: Instant) {
        self.link.written(now);
    }

    /// The peer does not take all of `batch` for now.
    pub fn handle_blocked(&mut self, now: Instant, batch: &Transmit) {
        let link = &mut self.link;
        link.writing.block(&link.config, now, batch.bytes.len());
        link.set_reading(now, S::DIALS || !link.is_backed_up());
    }

    /// When to call [`Connection::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        let own = match self.link.phase {
            Phase::Closed(_) => return None,
            Phase::Greeting { due } => Some(due),
            Phase::Open => self.link.deadline(),
        };
        own.into_iter().chain(self.first_call_timeout()).min()
    }

    /// The earliest of the calls' own timeouts.
    pub fn first_call_timeout(&self) -> Option<Instant> {
        self.link.timers.first().map(|(due, _)| due)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if let Err(failure) = self.link.check_timeouts(now) {
            return self.close(failure);
        }
        while let Some(key) = self.link.timers.pop(now) {
            self.side.expired(&mut self.link, now, key);
        }
    }

    /// The byte stream has ended or failed.
    pub fn handle_lost(&mut self, reason: Failure) {
        self.finish(Cause::Lost.with(reason), false);
    }

    /// Ends every call, and tells the peer why, unless it is a stranger.
    pub fn close(&mut self, close: impl Into<Close>) {
        let close = close.into();
        let says_goodbye = !matches!(close.cause, Cause::Stranger(_));
        self.finish(close, says_goodbye);
    }

    fn new(config: Arc<Config>, now: Instant, side: S) -> Self {
        let due = after(now, config.connect_timeout);
        Self { link: Link::new(config, now, Phase::Greeting { due }), side }
    }

    fn is_drained(&self) -> bool {
        self.side.is_draining() && !self.has_calls() && self.closed().is_none()
    }

    fn has_calls(&self) -> bool {
        self.side.has_calls() || !self.link.refusals.is_empty()
    }

    fn finish(&mut self, close: Close, says_goodbye: bool) {
        if self.closed().is_some() {
            return;
        }
        let last_call = self.side.closed(&mut self.link, &close.failure).0;
        self.link.clear();
        if says_goodbye {
            self.link
                .control
                .say(Kind::Goodbye, &Goodbye { last_call, reason: close.failure.clone() });
        }
        self.link.phase = Phase::Closed(close);
    }

    /// Returns whether it has dealt with a message: taken all of it from `input`, or refused it.
    fn handle_header(
        &mut self,
        now: Instant,
        header: Header,
        input: &mut &[u8],
    ) -> Result<bool, Close> {
        let link = &mut self.link;
        let is_open = matches!(link.phase, Phase::Open);
        let allowed = match header.kind {
            Kind::Goodbye => true,
            Kind::Hello => link.terms.is_none(),
            _ if !is_open || link.versions().transport() < header.since(!S::DIALS) => false,
            Kind::Request | Kind::Cancel => !S::DIALS,
            Kind::Reply | Kind::Failure => S::DIALS,
            Kind::Chunk | Kind::Ack | Kind::Need | Kind::End => true,
            Kind::More | Kind::Ping | Kind::Pong => true,
        };
        if !allowed {
            return Err(violation(format_args!("it may not send {} here", header.kind)).into());
        }
        if header.kind == Kind::More {
            if self.side.is_open(CallId(header.call))?
                && !link.deframer.is_receiving(CallId(header.call))
            {
                return Err(violation("it continued a message that it had not begun").into());
            }
        } else if header.kind.carries_message() {
            let arrived = header.remaining == 0 && header.length as usize <= input.len();
            match self.side.admit(link, header, arrived)? {
                Some(charge) if arrived => {
                    let body = link.deframer.accept_whole(header, charge, input)?;
                    self.side.message(link, now, header, body)?;
                    return Ok(true);
                }
                Some(charge) => link.deframer.accept(&link.config, now, header, charge),
                None => return Ok(true),
            }
        }
        Ok(false)
    }

    fn handle_control(&mut self, now: Instant, header: Header, body: &[u8]) -> Result<(), Failure> {
        let link = &mut self.link;
        match header.kind {
            Kind::Hello => {
                let hello = control_body(header, body)?;
                let terms = handshake::agree(&link.config, &hello, S::DIALS)?;
                link.set_terms(terms);
                if S::DIALS {
                    link.phase = Phase::Open;
                }
            }
            Kind::Goodbye => {
                let goodbye: Goodbye = control_body(header, body)?;
                if !self.side.goodbye(link, &goodbye) {
                    self.finish(Cause::PeerLeft.with(goodbye.reason), false);
                }
            }
            Kind::Ping => link.control.push_pong(BigEndian::read_u64(body)),
            Kind::Pong => link.answered_ping = link.answered_ping.max(BigEndian::read_u64(body)),
            _ => self.side.control(link, now, header, body)?,
        }
        Ok(())
    }
}

/// The peer broke a rule.
fn violation(what: impl fmt::Display) -> Failure {
    Failure::permanent(Code::PROTOCOL, format_args!("a peer broke the protocol: {what}"))
}

fn control_body<T: Decode>(header: Header, body: &[u8]) -> Result<T, Failure> {
    decode_control(header.kind, body)
        .map_err(|error| violation(format_args!("its {} does not decode: {error}", header.kind)))
}

fn check_length(what: impl fmt::Display, bytes: usize, limit: usize) -> Result<(), Failure> {
    if bytes <= limit {
        return Ok(());
    }
    let message = format_args!(
        "{what} has {}, but its receiver's max_message_bytes is {}; send it in smaller parts, or \
         raise that limit",
        size(bytes),
        size(limit)
    );
    let failure = Failure::permanent(Code::TOO_LARGE, message);
    Err(failure.with_detail("wanted", bytes).with_detail("allowed", limit))
}
