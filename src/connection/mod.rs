//! One connection as a state machine: no sockets, tasks, clocks or wakers.
//!
//! `handle_*` feeds it, `poll_*` drains it, and time is an argument. This file has what both ends
//! do alike: the handshake, frames in and out, timers and closing. [`Caller`] and [`Answerer`] are
//! what each end knows about calls.

mod answerer;
mod caller;
mod config;
pub(crate) mod handshake;
mod id_map;
mod inbound;
mod link;
mod liveness;
mod outbox;
mod timers;
mod window;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use byteorder::{BigEndian, ByteOrder};

pub use self::answerer::{Answerer, AnswererEvent, Incoming};
pub(crate) use self::caller::timed_out;
pub use self::caller::{CallOptions, Caller, PreparedCall, Received};
pub use self::config::{Config, ConfigError};
use self::handshake::Terms;
pub(crate) use self::id_map::IdMap;
use self::inbound::{Buffer, Lent, Step};
use self::link::{Link, Phase};
pub use self::outbox::{Key, Transmit};
use crate::breaker::{Class, Reservation};
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Goodbye, HEADER_BYTES, Header, Kind, MAX_CONTROL_BYTES, decode_control};
use crate::util::{after, size};
use crate::wire::{Decode, Version};

/// What a message costs beyond its length, in credit and in the budget.
pub const MESSAGE_BYTES: usize = 256;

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

    fn message(&mut self, link: &mut Link, now: Instant, header: Header, body: Buffer);

    /// A FAILURE, CANCEL, ACK or NEED.
    fn control(&mut self, link: &mut Link, header: Header, body: &[u8]) -> Result<(), Failure>;

    /// Whether a call goes on. Fails for one that was never opened.
    fn is_open(&self, call: u64) -> Result<bool, Failure>;

    /// Returns whether the connection goes on.
    fn goodbye(&mut self, link: &mut Link, goodbye: &Goodbye) -> bool;

    fn expired(&mut self, link: &mut Link, now: Instant, key: Key);

    /// Ends every call, and returns the last one that may have run.
    fn closed(&mut self, link: &mut Link, reason: &Failure) -> u64;

    fn call_id(&mut self, key: Key) -> u64;

    /// Whether it is draining, and has nothing left to do.
    fn is_drained(&self, link: &Link) -> bool;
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
    pub fn close_reason(&self) -> Option<&Failure> {
        match &self.link.phase {
            Phase::Closed(reason) => Some(reason),
            _ => None,
        }
    }

    /// Takes in all of `input`, and returns how many messages it completed.
    pub fn handle_input(&mut self, now: Instant, mut input: &[u8]) -> usize {
        let mut messages = 0;
        if !input.is_empty() {
            self.link.liveness.heard(now);
        }
        while self.close_reason().is_none() {
            let handled = match self.link.inbound.next(&self.link.config, now, &mut input) {
                Ok(None) => break,
                Ok(Some(Step::Header(header))) => self
                    .handle_header(now, header, &mut input)
                    .map(|whole| messages += usize::from(whole)),
                Ok(Some(Step::Control(header, body))) => self.handle_control(header, &body),
                Ok(Some(Step::Message(header, body))) => {
                    self.side.message(&mut self.link, now, header, body);
                    messages += 1;
                    Ok(())
                }
                Err(failure) => Err(failure),
            };
            if let Err(failure) = handled {
                self.close(failure);
            }
        }
        messages
    }

    /// The buffer that a large body is due in. Give it back before any other input.
    pub fn lend(&mut self) -> Option<Lent> {
        self.link.inbound.lend()
    }

    /// Takes in what was read into a lent buffer, if `anything` was.
    pub fn handle_lent(&mut self, now: Instant, lent: Lent, anything: bool) {
        if anything {
            self.link.liveness.heard(now);
        }
        let mut spill = [0; HEADER_BYTES];
        let spill = self.link.inbound.give_back(&self.link.config, now, lent, &mut spill);
        self.handle_input(now, spill);
    }

    /// Whether to read. A listener that cannot get its answers out takes no more questions. A
    /// caller always reads, so the two cannot wait for each other.
    pub fn wants_input(&self) -> bool {
        S::DIALS || !self.link.is_backed_up()
    }

    /// Whether [`Connection::poll_transmit`] has work.
    pub fn has_output(&self) -> bool {
        !self.link.outbox.is_empty() || self.side.is_drained(&self.link)
    }

    /// The next batch of frames. Call it only when the last one is written.
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Transmit> {
        self.handle_written();
        if self.close_reason().is_none() && self.side.is_drained(&self.link) {
            self.finish(Failure::temporary(Code::DRAINING, "the connection was drained"), S::DIALS);
        }
        if self.link.outbox.is_empty() {
            return None;
        }
        self.link.liveness.sent(now);
        self.link.is_writing = true;
        let Link { outbox, terms, .. } = &mut self.link;
        Some(outbox.next_batch(terms.as_ref(), |key| self.side.call_id(key)))
    }

    /// The last batch is written. [`Connection::poll_transmit`] says so too.
    pub fn handle_written(&mut self) {
        self.link.written();
    }

    /// The peer does not take all of `batch` for now.
    pub fn handle_blocked(&mut self, now: Instant, batch: &Transmit) {
        if let Err(trip) = self.link.block(now, batch) {
            self.handle_lost(Failure::tripped("a peer's unread refusals", &trip));
        }
    }

    /// When to call [`Connection::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        let link = &self.link;
        let own = match link.phase {
            Phase::Closed(_) => return None,
            Phase::Greeting { due } => due,
            Phase::Open => link.liveness.deadline(&link.config),
        };
        let earlier =
            |due: Instant, other: Option<Instant>| other.map_or(due, |other| other.min(due));
        let transfers = earlier(earlier(own, link.write_deadline()), link.inbound.deadline());
        Some(earlier(transfers, self.first_call_timeout()))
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
        self.finish(reason, false);
    }

    /// Ends every call, and tells the peer why.
    pub fn close(&mut self, reason: Failure) {
        let is_stranger = reason.detail("stranger").is_some();
        self.finish(reason, !is_stranger);
    }

    fn new(config: Arc<Config>, now: Instant, side: S) -> Self {
        let due = after(now, config.connect_timeout);
        Self { link: Link::new(config, now, Phase::Greeting { due }), side }
    }

    fn finish(&mut self, reason: Failure, say_goodbye: bool) {
        if self.close_reason().is_some() {
            return;
        }
        let last_call = self.side.closed(&mut self.link, &reason);
        self.link.clear();
        if say_goodbye {
            self.link.say(Kind::Goodbye, &Goodbye { last_call, reason: reason.clone() });
        }
        self.link.phase = Phase::Closed(reason);
    }

    /// Returns whether it took the whole message from `input` too.
    fn handle_header(
        &mut self,
        now: Instant,
        header: Header,
        input: &mut &[u8],
    ) -> Result<bool, Failure> {
        let link = &mut self.link;
        let is_open = matches!(link.phase, Phase::Open);
        let has_streams = link.versions().transport() >= Version::STREAMS;
        let allowed = match header.kind {
            Kind::Goodbye => true,
            Kind::Hello => link.terms.is_none(),
            _ if !is_open => false,
            Kind::More | Kind::Ping | Kind::Pong => true,
            Kind::Request | Kind::Cancel => !S::DIALS,
            Kind::Reply | Kind::Failure => S::DIALS,
            Kind::Ack => !S::DIALS && has_streams,
            Kind::Chunk | Kind::Need => S::DIALS && has_streams,
        };
        if !allowed {
            return Err(violation(format_args!("it may not send {} here", header.kind)));
        }
        if header.kind == Kind::More {
            if self.side.is_open(header.call)? && !link.inbound.is_receiving(header.call) {
                return Err(violation("it continued a message that it had not begun"));
            }
        } else if header.kind.carries_message() {
            let arrived = header.remaining == 0 && header.length as usize <= input.len();
            match self.side.admit(link, header, arrived)? {
                Some(charge) if arrived => {
                    let body = link.inbound.accept_whole(header, charge, input)?;
                    self.side.message(link, now, header, body);
                    return Ok(true);
                }
                Some(charge) => link.inbound.accept(&link.config, now, header, charge),
                None => {}
            }
        }
        Ok(false)
    }

    fn handle_control(&mut self, header: Header, body: &[u8]) -> Result<(), Failure> {
        let link = &mut self.link;
        match header.kind {
            Kind::Hello => {
                let hello = control_body(header, body)?;
                link.terms = Some(handshake::agree(&link.config, &hello, S::DIALS)?);
                if S::DIALS {
                    link.phase = Phase::Open;
                }
            }
            Kind::Goodbye => {
                let goodbye: Goodbye = control_body(header, body)?;
                if !self.side.goodbye(link, &goodbye) {
                    self.finish(goodbye.reason, false);
                }
            }
            Kind::Ping => link.outbox.pong = Some(BigEndian::read_u64(body)),
            Kind::Pong => {}
            _ => self.side.control(link, header, body)?,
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

/// The kind of traffic that a request or a single reply is.
fn whole_message_class(header: Header, essential: bool, arrived: bool) -> Class {
    match header.message_bytes() {
        bytes if essential && bytes <= MAX_CONTROL_BYTES => Class::Essential,
        // A small call is not refused for the bad luck of straddling two reads.
        bytes if arrived || bytes <= 1024 => Class::Call,
        bytes if bytes <= 32 << 10 => Class::SmallUnfinished,
        _ => Class::Unfinished,
    }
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

fn is_essential(header: Header) -> bool {
    header.flags.contains(Flags::ESSENTIAL)
}
