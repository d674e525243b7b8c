//! One connection as a state machine: no sockets, tasks, clocks or wakers.
//!
//! `handle_*` feeds it, `poll_*` drains it, and time is an argument. This file and [`input`] have what
//! both ends do alike: the handshake, frames in and out, timers and closing. [`Caller`] and
//! [`Answerer`] are what each end knows about calls, and each of their calls is a sending and a
//! receiving half.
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
mod compression;
mod compressor;
mod config;
mod control;
mod deframer;
mod framer;
pub(crate) mod handshake;
mod id_map;
mod ids;
mod input;
mod link;
mod liveness;
mod receive_half;
mod refusals;
mod request;
mod round_trip;
mod scheduler;
mod send_half;
mod timers;
mod window;
mod window_size;
mod writing;

use std::sync::Arc;
use std::time::Instant;
use std::{fmt, mem};

pub use self::answerer::{ActionTerms, Actions, Answerer, AnswererEvent, Incoming, Refused};
pub use self::caller::Caller;
pub(crate) use self::caller::timed_out;
pub use self::close::{Cause, Close, Standing};
pub use self::compression::Compression;
pub use self::compressor::Compressor;
pub use self::config::{Config, ConfigError};
pub(crate) use self::config::{MAX_NAME_BYTES, Priorities};
use self::deframer::Buffer;
use self::framer::Outgoing;
pub use self::framer::Transmit;
use self::handshake::Terms;
pub(crate) use self::id_map::IdMap;
pub use self::ids::{CallId, Key};
use self::link::{Link, Phase};
pub use self::receive_half::Received;
pub use self::request::{
    ActionName, CallOptions, PreparedCall, Request, StreamOptions, UploadOptions,
};
use self::send_half::SendHalf;
pub use self::window_size::Sizing;
use self::writing::Writing;
use crate::breaker::Reservation;
use crate::failure::{Code, Failure};
use crate::frame::{Goodbye, Header, Kind, decode_control};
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

    /// The message that was last refused begins with these bytes. No checksum has vouched for them.
    fn glimpse(&mut self, _header: Header, _start: &[u8]) {}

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

    /// The window that an automatic stream starts with, if that is above the least.
    pub fn learned_window_bytes(&self, now: Instant) -> usize {
        self.link.learned_window.bytes(now)
    }

    /// How often a message has had to wait for credit, since this was last taken.
    pub fn take_credit_waits(&mut self) -> usize {
        mem::take(&mut self.link.scheduler.credit_waits)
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
        batch.offer = link.offer;
        let control_bytes = batch.bytes.len();
        while let Some(key) = link.scheduler.next_turn(batch.bytes.len() - control_bytes) {
            self.side.write_frame(link, key, &mut batch);
            link.last_used = Some(now);
        }
        link.writing = Writing::Busy { bytes: batch.bytes.len() };
        Some(batch)
    }

    /// The last batch has been [compressed](Compressor::compress), and nothing of it is written yet.
    pub fn handle_compressed(&mut self, batch: &Transmit) {
        if let Writing::Busy { bytes } = &mut self.link.writing {
            self.link.saved_bytes = mem::replace(bytes, batch.bytes.len()) - batch.bytes.len();
        }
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
}

/// The peer broke a rule.
fn violation(what: impl fmt::Display) -> Failure {
    Failure::permanent(Code::PROTOCOL, format_args!("a peer broke the protocol: {what}"))
}

fn control_body<T: Decode>(header: Header, body: &[u8]) -> Result<T, Failure> {
    decode_control(body)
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
