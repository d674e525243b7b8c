//! One connection as a state machine: no sockets, tasks, clocks or wakers.
//!
//! `handle_*` feeds it, `poll_*` drains it, and time is an argument. This file and [`input`] have what
//! both ends do alike: the handshake, frames in and out, timers and closing. [`Caller`] and
//! [`Listener`] are what each end knows about calls, and each of their calls is a sending and a
//! receiving half.
//!
//! ```text
//!   input ─▶ Deframer ─▶ Side ─▶ ReceiveHalf ─▶ reader
//!                          │
//!  output ◀─ Transmit ◀─ Scheduler ◀─ SendHalf ◀─ writer
//!               ▲
//!            Control
//! ```

mod buffer;
mod caller;
mod calls;
mod close;
mod common;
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
mod learned_window;
mod listener;
mod liveness;
mod options;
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

use self::buffer::Buffer;
pub(crate) use self::caller::timed_out;
pub use self::caller::{Caller, HandlerStart, PreparedCall};
pub use self::calls::SendStatus;
use self::close::Notice;
pub use self::close::{Cause, Close, ConnectionStatus};
use self::common::{CommonState, Phase};
pub use self::compression::Compression;
pub use self::compressor::Compressor;
pub use self::config::{Config, ConfigError};
pub(crate) use self::config::{MAX_NAME_BYTES, Priorities};
use self::framer::Outgoing;
pub use self::framer::Transmit;
use self::handshake::ConnectionTerms;
pub(crate) use self::id_map::IdMap;
pub use self::ids::{CallId, Key};
pub use self::listener::{ActionTerms, Actions, Incoming, Listener, ListenerEvent, Refused};
pub use self::options::{ActionName, CallOptions, StreamOptions, UploadOptions};
pub use self::receive_half::Received;
pub use self::request::Request;
use self::send_half::SendHalf;
pub use self::window_size::Sizing;
use self::writing::Writing;
use crate::breaker::Reservation;
use crate::failure::{Code, Failure};
use crate::frame::{Goodbye, Header, Kind, decode_control};
use crate::role::Role;
use crate::util::{after, size};
use crate::wire::Decode;

/// What a message costs beyond its length, in credit and in the budget.
pub const MESSAGE_BYTES: usize = 256;

/// What a call costs its listener until its answer is written: its state, and a small answer.
const ANSWER_BYTES: usize = 1024;

/// What a connection costs: its task, its state, and one control frame in each direction.
pub const CONNECTION_BYTES: usize = 8 << 10;

/// The part of a connection that differs between the caller and the listener: its calls. An `Err`
/// from any method closes the connection.
pub trait Side {
    const ROLE: Role;
    const IS_CALLER: bool = matches!(Self::ROLE, Role::Caller);

    /// A message begins. Returns its memory, or `None` to have it skipped. `arrived` says that
    /// all of it has been read from the socket already.
    fn admit(
        &mut self,
        common: &mut CommonState,
        header: Header,
        arrived: bool,
    ) -> Result<Option<Reservation>, Failure>;

    /// Shows the first bytes of the message that was just refused, so that observers can be told
    /// its action. No checksum has vouched for them.
    fn note_refused(&mut self, _header: Header, _start: &[u8]) {}

    fn handle_message(
        &mut self,
        common: &mut CommonState,
        now: Instant,
        header: Header,
        body: Buffer,
    ) -> Result<(), Failure>;

    /// Handles a FAILURE, CANCEL, ACK, NEED or END.
    fn handle_control(
        &mut self,
        common: &mut CommonState,
        now: Instant,
        header: Header,
        body: &[u8],
    ) -> Result<(), Failure>;

    fn sending(&self, key: Key) -> Option<&SendHalf>;

    /// Hands a message to the sending half of a call, if that is open.
    fn send(&mut self, common: &mut CommonState, now: Instant, key: Key, message: Outgoing);

    fn interrupt(&mut self, common: &mut CommonState, key: Key, failure: &Failure);

    /// Whether a call takes more frames. Fails for one that was never opened.
    fn is_open(&self, id: CallId) -> Result<bool, Failure>;

    /// Returns whether the connection goes on.
    fn handle_goodbye(&mut self, common: &mut CommonState, goodbye: &Goodbye) -> bool;

    fn handle_call_timeout(&mut self, common: &mut CommonState, now: Instant, key: Key);

    /// Ends every call, and returns the last one that may have run.
    fn handle_close(&mut self, common: &mut CommonState, reason: &Failure) -> CallId;

    /// It is this call's turn to add a frame to the batch.
    fn write_frame(&mut self, common: &mut CommonState, key: Key, batch: &mut Transmit);

    /// Whether any call has something left to send or to receive.
    fn has_calls(&self) -> bool;

    fn is_draining(&self) -> bool;
}

/// One end of a connection.
#[derive(Debug)]
pub struct Connection<S> {
    common: CommonState,
    side: S,
}

impl<S: Side> Connection<S> {
    pub fn config(&self) -> &Arc<Config> {
        &self.common.config
    }

    /// What the HELLOs agreed on, once the peer's has come.
    pub fn terms(&self) -> Option<&ConnectionTerms> {
        self.common.terms.as_ref()
    }

    /// Why the connection ended. It may still have a GOODBYE to transmit.
    pub fn closed(&self) -> Option<&Close> {
        match &self.common.phase {
            Phase::Closed(close) => Some(close),
            _ => None,
        }
    }

    /// Whether to read. A listener that cannot get its answers out takes no more questions. A
    /// caller always reads, so the two cannot wait for each other.
    pub fn wants_input(&self) -> bool {
        self.common.is_reading()
    }

    /// Whether [`Connection::poll_transmit`] has work.
    pub fn has_output(&self) -> bool {
        self.common.has_output() || self.is_drained()
    }

    /// Since when the connection has had no call and nothing to write. It is `None` while it has
    /// either.
    pub fn idle_since(&self) -> Option<Instant> {
        let is_idle = !self.has_calls() && self.common.writing.is_idle();
        is_idle.then(|| self.last_used().unwrap_or(self.common.began))
    }

    /// When a call last had a frame written, if any ever had.
    pub fn last_used(&self) -> Option<Instant> {
        self.common.last_used
    }

    /// The window that an automatic stream starts with, if that is above the least.
    pub fn learned_window_bytes(&self, now: Instant) -> usize {
        self.common.learned_window.bytes(now)
    }

    /// How often a message has had to wait for credit, since this was last taken.
    pub fn take_credit_waits(&mut self) -> usize {
        mem::take(&mut self.common.scheduler.credit_waits)
    }

    /// The next batch of frames. Call it only when the last one is written.
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Transmit> {
        self.handle_written(now);
        if self.is_drained() {
            let reason = Failure::temporary(Code::DRAINING, "the connection was drained");
            // A listener sent its GOODBYE when it began to drain.
            let notice = if S::IS_CALLER { Notice::Goodbye } else { Notice::Silent };
            self.finish(Cause::Drained.with(reason), notice);
        }
        if !self.has_output() {
            return None;
        }
        let common = &mut self.common;
        common.liveness.sent(now);
        let mut batch = common.control.begin_batch(common.scheduler.copied_bytes());
        if !common.refusals.is_empty() {
            common.last_used = Some(now);
            common.refusals.write(
                &common.config.budget,
                common.scheduler.limits.batch_bytes / 4,
                &mut batch,
            );
        }
        batch.codecs = common.codecs;
        let control_bytes = batch.bytes.len();
        while let Some(key) = common.scheduler.next_turn(batch.bytes.len() - control_bytes) {
            self.side.write_frame(common, key, &mut batch);
            common.last_used = Some(now);
        }
        common.writing = Writing::Busy { bytes: batch.bytes.len() };
        Some(batch)
    }

    /// The last batch has been [compressed](Compressor::compress), and nothing of it is written yet.
    pub fn handle_compressed(&mut self, batch: &Transmit) {
        if let Writing::Busy { bytes } = &mut self.common.writing {
            self.common.saved_bytes = mem::replace(bytes, batch.bytes.len()) - batch.bytes.len();
        }
    }

    /// The last batch is written. [`Connection::poll_transmit`] says so too.
    pub fn handle_written(&mut self, now: Instant) {
        self.common.written(now);
    }

    /// The peer does not take all of `batch` for now.
    pub fn handle_blocked(&mut self, now: Instant, batch: &Transmit) {
        let common = &mut self.common;
        common.writing.block(&common.config, now, batch.bytes.len());
        common.set_reading(now, S::IS_CALLER || !common.is_backed_up());
    }

    /// When to call [`Connection::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        let own = match self.common.phase {
            Phase::Closed(_) => return None,
            Phase::Greeting { due } => Some(due),
            Phase::Open => self.common.deadline(),
        };
        own.into_iter().chain(self.first_call_timeout()).min()
    }

    /// The earliest of the calls' own timeouts.
    pub fn first_call_timeout(&self) -> Option<Instant> {
        self.common.timers.first().map(|(due, _)| due)
    }

    /// Call before [`Connection::handle_timeout`] if input is waiting to be read. This node may have
    /// stood still, and what a message lacks may be in that input.
    pub fn handle_unread_input(&mut self, now: Instant) {
        self.common.deframer.excuse_overdue(&self.common.config, now);
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if let Err(failure) = self.common.check_timeouts(now) {
            return self.close(failure);
        }
        while let Some(key) = self.common.timers.pop(now) {
            self.side.handle_call_timeout(&mut self.common, now, key);
        }
    }

    /// The byte stream has ended or failed.
    pub fn handle_lost(&mut self, reason: Failure) {
        self.finish(Cause::Lost.with(reason), Notice::Silent);
    }

    /// Ends every call, and tells the peer why, unless it is a stranger.
    pub fn close(&mut self, close: impl Into<Close>) {
        let close = close.into();
        let is_stranger = matches!(close.cause, Cause::Stranger(_));
        self.finish(close, if is_stranger { Notice::Silent } else { Notice::Goodbye });
    }

    fn new(config: Arc<Config>, now: Instant, side: S) -> Self {
        let due = after(now, config.connect_timeout);
        Self { common: CommonState::new(config, now, Phase::Greeting { due }), side }
    }

    fn is_drained(&self) -> bool {
        self.side.is_draining() && !self.has_calls() && self.closed().is_none()
    }

    fn has_calls(&self) -> bool {
        self.side.has_calls() || !self.common.refusals.is_empty()
    }

    fn finish(&mut self, close: Close, notice: Notice) {
        if self.closed().is_some() {
            return;
        }
        let last_call = self.side.handle_close(&mut self.common, &close.failure).0;
        self.common.clear();
        if notice == Notice::Goodbye {
            self.common.control.push_hello_or_goodbye(
                Kind::Goodbye,
                &Goodbye { last_call, reason: close.failure.clone() },
            );
        }
        self.common.phase = Phase::Closed(close);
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
