//! The side that dialled: it opens calls, grants credit, and holds answers until they are read.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use byteorder::{BigEndian, ByteOrder};
use bytes::Bytes;

use super::inbound::Buffer;
use super::link::{Link, Phase};
use super::outbox::Outgoing;
use super::window::Window;
use super::{
    Config, Connection, IdMap, Key, MESSAGE_BYTES, Side, check_length, control_body, handshake,
    violation, whole_message_class,
};
use crate::breaker::{Breaker, Class, Reservation};
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Goodbye, Header, Kind, Name, RequestHead, StreamTerms};
use crate::util::millis;
use crate::wire::{Encode, Payload, Version, Versions, Writer};

/// What an open call costs its caller.
pub const CALLER_BYTES: usize = 1536;

/// How much of a failure's text [`CALLER_BYTES`] pays for.
const FREE_FAILURE_BYTES: usize = 320;

/// How to make one call.
#[derive(Clone, Debug)]
pub struct CallOptions {
    pub action: &'static str,
    pub essential: bool,
    pub deadline: Option<Instant>,
    pub headers: Vec<(Name, Bytes)>,
    pub budget: Breaker,
    /// For a collector, the budget that holds what it keeps.
    pub keeps: Option<Breaker>,
    /// The window and the largest chunk, if the answer travels under credit.
    pub stream: Option<(usize, usize)>,
}

/// What a call has for its consumer. A reply or a failure is its last.
#[derive(Debug)]
pub enum Received {
    Chunk(Bytes),
    Reply(Bytes),
    Failed(Failure),
    /// Nothing, until the call's key is among [`Connection::take_ready`].
    Pending,
    /// The sender is blocked. Queue for this many bytes, then [`Connection::grant`] them.
    Wants(usize),
}

#[derive(Debug, Default)]
pub struct Caller {
    calls: IdMap<Box<Call>>,
    /// The calls that the peer knows of and that have not ended, by their id.
    open: IdMap<Key>,
    last_key: Key,
    last_id: u64,
    /// Calls that have not ended, whether or not their request was written.
    live: usize,
    ready: Vec<Key>,
    draining: Option<Failure>,
}

#[derive(Debug)]
struct Call {
    /// Given when the first frame is written, so that ids rise even when requests overtake.
    id: Option<u64>,
    action: &'static str,
    essential: bool,
    timer: Option<Instant>,
    charge: Reservation,
    keeps: Option<Breaker>,
    window: Option<Window>,
    chunks: VecDeque<Bytes>,
    end: Option<Result<Bytes, Failure>>,
}

impl Connection<Caller> {
    pub fn dial(config: Arc<Config>, now: Instant) -> Self {
        let mut connection = Self::new(config, now, Caller::default());
        let hello = handshake::hello(&connection.link.config);
        connection.link.say(Kind::Hello, &hello);
        connection
    }

    /// Whether new calls can be opened.
    pub fn is_usable(&self) -> bool {
        matches!(self.link.phase, Phase::Open) && self.side.draining.is_none()
    }

    /// Queues a request. On an error, it never ran.
    pub fn open(&mut self, now: Instant, request: PreparedCall) -> Result<Key, Failure> {
        let PreparedCall { mut call, payload, deadline } = request;
        let (link, side) = (&mut self.link, &mut self.side);
        match (&link.phase, &side.draining) {
            (Phase::Closed(reason), _) | (_, Some(reason)) => Err(reason.clone()),
            _ if deadline.is_some_and(|deadline| deadline <= now) => Err(timed_out(call.action)),
            _ => {
                let what = format_args!("the request for {:?}", call.action);
                check_length(what, payload.len(), link.peer_max_message_bytes())
            }
        }
        .map_err(|failure| failure.with_never_ran(true))?;

        side.last_key += 1;
        side.live += 1;
        let key = side.last_key;
        let flags = Flags::ESSENTIAL.when(call.essential);
        link.send(key, Outgoing::new(Kind::Request, flags, payload));
        link.timers.set(key, &mut call.timer, deadline);
        side.calls.insert(key, call);
        Ok(key)
    }

    /// Takes a call's next message. Asking is what tells the connection that its consumer waits.
    pub fn read(&mut self, key: Key) -> Received {
        let Some(call) = self.side.calls.get_mut(key) else {
            return Received::Failed(Failure::permanent(Code::CANCELLED, "the call has ended"));
        };
        if let Some(chunk) = call.chunks.pop_front() {
            if call.chunks.is_empty() {
                call.chunks.shrink_to(4);
            }
            if let (Some(window), Some(id)) = (&mut call.window, call.id)
                && window.consume(chunk.len() + MESSAGE_BYTES)
            {
                self.link.outbox.push_ack(id, window.granted());
            }
            return Received::Chunk(chunk);
        }
        if let Some(end) = call.end.take() {
            self.side.calls.remove(key);
            return end.map_or_else(Received::Failed, Received::Reply);
        }
        call.window.as_mut().and_then(Window::starve).map_or(Received::Pending, Received::Wants)
    }

    /// Hands over what [`Received::Wants`] asked for.
    pub fn grant(&mut self, key: Key, whole_message: Reservation) {
        let Some(call) = self.side.calls.get_mut(key) else { return };
        if let (Some(window), Some(id)) = (&mut call.window, call.id) {
            window.grant(whole_message);
            self.link.outbox.push_ack(id, window.granted());
        }
    }

    /// Forgets a call, and stops the work behind it.
    pub fn cancel(&mut self, key: Key) {
        self.side.detach(&mut self.link, key, true);
        self.side.calls.remove(key);
    }

    pub fn has_ready(&self) -> bool {
        !self.side.ready.is_empty()
    }

    /// The calls that have something new for [`Connection::read`].
    pub fn take_ready(&mut self) -> Vec<Key> {
        mem::take(&mut self.side.ready)
    }
}

/// A call with its memory reserved and its request encoded. Making one needs no connection, so
/// that no lock is held while a user's encoder runs.
#[derive(Debug)]
pub struct PreparedCall {
    call: Box<Call>,
    payload: Payload,
    deadline: Option<Instant>,
}

impl CallOptions {
    /// On an error, the request never ran.
    pub fn prepare(
        &self,
        now: Instant,
        versions: Versions,
        request: &(impl Encode + ?Sized),
    ) -> Result<PreparedCall, Failure> {
        self.try_prepare(now, versions, request).map_err(|failure| failure.with_never_ran(true))
    }

    fn try_prepare(
        &self,
        now: Instant,
        versions: Versions,
        request: &(impl Encode + ?Sized),
    ) -> Result<PreparedCall, Failure> {
        let Self { action, essential, deadline, .. } = *self;
        if self.stream.is_some() && versions.transport() < Version::STREAMS {
            let message = format_args!(
                "{action:?} is a stream, which needs transport version {}, but the connection \
                 speaks version {}; upgrade the older node, or lift its pin",
                Version::STREAMS,
                versions.transport()
            );
            return Err(Failure::permanent(Code::UNSUPPORTED, message));
        }
        let class = if essential { Class::Essential } else { Class::Call };
        let charge = self.budget.reserve(class, CALLER_BYTES, 0);
        let charge =
            charge.map_err(|trip| Failure::tripped(format_args!("calling {action:?}"), &trip))?;
        let window = self.stream.map(|(window, chunk)| Window::open(&self.budget, window, chunk));
        let head = RequestHead {
            action: action.into(),
            timeout_ms: deadline.map(|deadline| millis(deadline.saturating_duration_since(now))),
            headers: self.headers.clone(),
            stream: window.as_ref().zip(self.stream).map(|(window, (_, chunk))| StreamTerms {
                credit: window.granted(),
                chunk_bytes: u32::try_from(chunk).unwrap_or(u32::MAX),
            }),
        };
        let mut writer = Writer::new(versions);
        head.encode(&mut writer)?;
        request.encode(&mut writer)?;
        let call = Box::new(Call {
            id: None,
            action,
            essential,
            timer: None,
            charge,
            keeps: self.keeps.clone(),
            window,
            chunks: VecDeque::new(),
            end: None,
        });
        Ok(PreparedCall { call, payload: writer.finish(), deadline })
    }
}

impl Caller {
    /// The call with this id, unless it has ended.
    fn find(&mut self, id: u64) -> Result<Option<(Key, &mut Call)>, Failure> {
        let Some(&key) = self.open.get(id) else { return self.is_open(id).map(|_| None) };
        Ok(self.calls.get_mut(key).map(|call| (key, &mut **call)))
    }

    /// Ends a call, unless it has ended. Its consumer still gets the chunks that came before.
    fn end(&mut self, link: &mut Link, key: Key, end: Result<Bytes, Failure>, cancel: bool) {
        if let Some(call) = self.detach(link, key, cancel) {
            call.end = Some(end.map_err(|failure| call.keep_failure(failure)));
            self.ready.push(key);
        }
    }

    /// Takes a call off the wire and returns it, unless it has ended.
    fn detach(&mut self, link: &mut Link, key: Key, cancel: bool) -> Option<&mut Call> {
        let call = self.calls.get_mut(key).filter(|call| call.end.is_none())?;
        self.live -= 1;
        call.window = None;
        link.timers.set(key, &mut call.timer, None);
        link.outbox.abandon(key);
        if let Some(id) = call.id {
            self.open.remove(id);
            link.inbound.discard(id);
            link.outbox.forget_ack(id);
            if cancel {
                link.outbox.push_control(Kind::Cancel, Flags::NONE, id, &[]);
            }
        }
        Some(call)
    }

    /// Fails the calls that `affected` picks by their id.
    fn fail_all(
        &mut self,
        link: &mut Link,
        reason: &Failure,
        affected: impl Fn(Option<u64>) -> bool,
    ) {
        let calls = self.calls.iter().filter(|(_, call)| affected(call.id));
        for key in calls.map(|(key, _)| key).collect::<Vec<_>>() {
            self.end(link, key, Err(reason.clone()), false);
        }
    }
}

impl Call {
    /// Pays for a failure's text, or cuts it down to what the call has paid for.
    fn keep_failure(&mut self, mut failure: Failure) -> Failure {
        let beyond = failure.text_bytes().saturating_sub(FREE_FAILURE_BYTES);
        if beyond > 0 && self.charge.grow(Class::Essential, beyond, 0).is_err() {
            failure.abridge(FREE_FAILURE_BYTES);
        }
        let never_ran = failure.never_ran() || self.id.is_none();
        failure.with_never_ran(never_ran)
    }

    fn admit_whole(&self, header: Header, arrived: bool) -> Result<Reservation, Failure> {
        let class = whole_message_class(header, self.essential, arrived);
        let cost = header.message_bytes().saturating_add(MESSAGE_BYTES);
        let held = self.keeps.as_ref().map_or(0, Breaker::used).max(self.charge.bytes());
        let charge = self.charge.budget().reserve(class, cost, held);
        charge
            .map_err(|trip| Failure::tripped(format_args!("the reply to {:?}", self.action), &trip))
    }

    fn check_length(&self, link: &Link, bytes: usize) -> Result<(), Failure> {
        let what = format_args!("an answer to {:?}", self.action);
        check_length(what, bytes, link.config.max_message_bytes)
    }
}

impl Side for Caller {
    const DIALS: bool = true;

    fn admit(
        &mut self,
        link: &mut Link,
        header: Header,
        arrived: bool,
    ) -> Result<Option<Reservation>, Failure> {
        let Some((key, call)) = self.find(header.call)? else { return Ok(None) };
        let allowed = call.check_length(link, header.message_bytes());
        let admitted = match &mut call.window {
            Some(window) => {
                let charge = window.admit(header.message_bytes().saturating_add(MESSAGE_BYTES))?;
                allowed.map(|()| charge)
            }
            None if header.kind == Kind::Chunk => {
                return Err(violation("it sent a CHUNK for a call that is not a stream"));
            }
            None => allowed.and_then(|()| call.admit_whole(header, arrived)),
        };
        Ok(admitted.map_err(|refusal| self.end(link, key, Err(refusal), true)).ok())
    }

    fn message(&mut self, link: &mut Link, _: Instant, header: Header, body: Buffer) {
        let body = Bytes::from_owner(body);
        let Ok(Some((key, call))) = self.find(header.call) else { return };
        if header.kind == Kind::Reply {
            return self.end(link, key, Ok(body), false);
        }
        call.chunks.push_back(body);
        if call.chunks.len() == 1 {
            self.ready.push(key);
        }
    }

    fn control(&mut self, link: &mut Link, header: Header, body: &[u8]) -> Result<(), Failure> {
        let Some((key, call)) = self.find(header.call)? else { return Ok(()) };
        if header.kind == Kind::Failure {
            let failure: Failure = control_body(header, body)?;
            let never_ran = header.flags.contains(Flags::NEVER_RAN);
            self.end(link, key, Err(failure.with_never_ran(never_ran)), false);
            return Ok(());
        }
        let Some(window) = &mut call.window else {
            return Err(violation("it sent NEED for a call that is not a stream"));
        };
        if let Some(cost) = window.note_need(BigEndian::read_u64(body))? {
            match call.check_length(link, cost.saturating_sub(MESSAGE_BYTES)) {
                Ok(()) => self.ready.push(key),
                Err(refusal) => self.end(link, key, Err(refusal), true),
            }
        }
        Ok(())
    }

    fn is_open(&self, call: u64) -> Result<bool, Failure> {
        if call > self.last_id {
            return Err(violation("it answered a call that was never made"));
        }
        Ok(self.open.get(call).is_some())
    }

    fn goodbye(&mut self, link: &mut Link, goodbye: &Goodbye) -> bool {
        let never_ran = goodbye.reason.clone().with_never_ran(true);
        self.fail_all(link, &never_ran, |id| id.is_none_or(|id| id > goodbye.last_call));
        self.draining = Some(goodbye.reason.clone());
        goodbye.reason.code() == Code::DRAINING && matches!(link.phase, Phase::Open)
    }

    fn expired(&mut self, link: &mut Link, _: Instant, key: Key) {
        if let Some(call) = self.calls.get(key) {
            self.end(link, key, Err(timed_out(call.action)), true);
        }
    }

    fn closed(&mut self, link: &mut Link, reason: &Failure) -> u64 {
        self.fail_all(link, reason, |_| true);
        0
    }

    fn call_id(&mut self, key: Key) -> u64 {
        let call = self.calls.get_mut(key).expect("a call's frames are dropped when it is");
        *call.id.get_or_insert_with(|| {
            self.last_id += 1;
            self.open.insert(self.last_id, key);
            self.last_id
        })
    }

    fn is_drained(&self, _: &Link) -> bool {
        self.draining.is_some() && self.live == 0
    }
}

pub(crate) fn timed_out(action: &str) -> Failure {
    let message = format_args!("{action:?} timed out; check the node, or allow the call more time");
    Failure::temporary(Code::TIMED_OUT, message)
}
