//! The side that dialled: it opens calls, grants credit, and holds answers until they are read.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use byteorder::{BigEndian, ByteOrder};
use bytes::Bytes;

use super::deframer::Buffer;
use super::framer::Outgoing;
use super::link::{Link, Phase};
use super::receive_half::{ReceiveHalf, Received};
use super::send_half::SendHalf;
use super::window::Window;
use super::{
    CallId, Config, Connection, IdMap, Key, MESSAGE_BYTES, Side, Transmit, check_length,
    control_body, handshake, violation,
};
use crate::breaker::{Admission, Breaker, Class, Reservation};
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Goodbye, Header, Kind, Name, RequestHead, StreamTerms};
use crate::util::millis;
use crate::wire::{Encode, Payload, Version, Versions, Writer};

/// What an open call costs its caller.
pub const CALLER_BYTES: usize = 1536;

/// How much of a failure's text [`CALLER_BYTES`] pays for: enough for a refusal with its numbers.
const FREE_FAILURE_BYTES: usize = 512;

/// How to make one call.
#[derive(Clone, Debug)]
pub struct CallOptions {
    pub action: &'static str,
    pub admission: Admission,
    pub deadline: Option<Instant>,
    pub headers: Vec<(Name, Bytes)>,
    pub budget: Breaker,
    /// For a collector, the budget that holds what it keeps.
    pub keeps: Option<Breaker>,
    /// Present if the answer travels under credit.
    pub stream: Option<StreamOptions>,
}

#[derive(Clone, Copy, Debug)]
pub struct StreamOptions {
    pub window_bytes: usize,
    pub chunk_bytes: usize,
}

#[derive(Debug, Default)]
pub struct Caller {
    /// Until the reader has had the call's end.
    calls: IdMap<Key, Box<Call>>,
    /// The calls that the peer knows of and that have not ended.
    on_the_wire: IdMap<CallId, Key>,
    last_key: Key,
    last_id: CallId,
    /// Calls that have not ended, whether or not their request was written.
    open: usize,
    ready: Vec<Key>,
    draining: Option<Failure>,
}

#[derive(Debug)]
struct Call {
    sending: SendHalf,
    receiving: ReceiveHalf,
    id: Option<CallId>,
    action: &'static str,
    admission: Admission,
    timer: Option<Instant>,
    charge: Reservation,
    keeps: Option<Breaker>,
}

impl Connection<Caller> {
    pub fn dial(config: Arc<Config>, now: Instant) -> Self {
        let mut connection = Self::new(config, now, Caller::default());
        let hello = handshake::hello(&connection.link.config);
        connection.link.control.say(Kind::Hello, &hello);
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
            (Phase::Closed(close), _) => Err(close.failure.clone()),
            (_, Some(reason)) => Err(reason.clone()),
            _ if deadline.is_some_and(|deadline| deadline <= now) => Err(timed_out(call.action)),
            _ => {
                let what = format_args!("the request for {:?}", call.action);
                check_length(what, payload.len(), link.peer_max_message_bytes())
            }
        }
        .map_err(|failure| failure.with_never_ran(true))?;

        side.last_key.0 += 1;
        side.open += 1;
        let key = side.last_key;
        let flags = Flags::ESSENTIAL.when(call.admission == Admission::Essential);
        call.sending.send(&mut link.scheduler, key, Outgoing::new(Kind::Request, flags, payload));
        link.timers.set(key, &mut call.timer, deadline);
        side.calls.insert(key, call);
        Ok(key)
    }

    /// Takes a call's next message. Asking is what tells the connection that its reader waits.
    pub fn read(&mut self, key: Key) -> Received {
        let Some(call) = self.side.calls.get_mut(key) else { return Received::after_the_end() };
        let (received, ack) = call.receiving.read();
        if let (Some(id), Some(offset)) = (call.id, ack) {
            self.link.control.push_ack(id, offset);
        }
        if matches!(received, Received::Reply(_) | Received::Failed(_)) {
            self.side.calls.remove(key);
        }
        received
    }

    /// Hands over what [`Received::Wants`] asked for.
    pub fn grant(&mut self, key: Key, whole_message: Reservation) {
        let Some(call) = self.side.calls.get_mut(key) else { return };
        if let (Some(id), Some(offset)) = (call.id, call.receiving.grant(whole_message)) {
            self.link.control.push_ack(id, offset);
        }
    }

    /// Forgets a call, and stops the work behind it.
    pub fn cancel(&mut self, key: Key) {
        self.side.detach(&mut self.link, key, EndedBy::Caller);
        self.side.calls.remove(key);
    }

    /// Whether nothing of the call's request is in a batch yet.
    pub fn is_unsent(&self, key: Key) -> bool {
        self.side.calls.get(key).is_some_and(|call| call.id.is_none())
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
        let Self { action, admission, deadline, .. } = *self;
        if self.stream.is_some() && versions.transport() < Version::STREAMS {
            let message = format_args!(
                "{action:?} is a stream, which needs transport version {}, but the connection \
                 speaks version {}; upgrade the older node, or lift its pin",
                Version::STREAMS,
                versions.transport()
            );
            return Err(Failure::permanent(Code::UNSUPPORTED, message));
        }
        let charge = self.budget.reserve(admission.class(), CALLER_BYTES, 0);
        let charge =
            charge.map_err(|trip| Failure::tripped(format_args!("calling {action:?}"), &trip))?;
        let window = self
            .stream
            .map(|stream| Window::open(&self.budget, stream.window_bytes, stream.chunk_bytes));
        let head = RequestHead {
            action: action.into(),
            timeout_ms: deadline.map(|deadline| millis(deadline.saturating_duration_since(now))),
            headers: self.headers.clone(),
            stream: window.as_ref().zip(self.stream).map(|(window, stream)| StreamTerms {
                credit: window.granted(),
                chunk_bytes: u32::try_from(stream.chunk_bytes).unwrap_or(u32::MAX),
            }),
        };
        let mut writer = Writer::new(versions);
        head.encode(&mut writer)?;
        request.encode(&mut writer)?;
        let call = Box::new(Call {
            sending: SendHalf::default(),
            receiving: ReceiveHalf::new(window),
            id: None,
            action,
            admission,
            timer: None,
            charge,
            keeps: self.keeps.clone(),
        });
        Ok(PreparedCall { call, payload: writer.finish(), deadline })
    }
}

/// Who has ended a call. If the caller has, it must tell the listener.
#[derive(Clone, Copy, PartialEq)]
enum EndedBy {
    Caller,
    Listener,
}

impl Caller {
    /// The call that a frame is for, unless it has ended.
    fn find(&mut self, header: Header) -> Result<Option<(Key, &mut Call)>, Failure> {
        let id = CallId(header.call);
        let Some(&key) = self.on_the_wire.get(id) else { return self.is_open(id).map(|_| None) };
        Ok(self.calls.get_mut(key).map(|call| (key, &mut **call)))
    }

    /// Ends a call, unless it has ended.
    fn end(&mut self, link: &mut Link, key: Key, end: Result<Bytes, Failure>, by: EndedBy) {
        if let Some(call) = self.detach(link, key, by) {
            let end = end.map_err(|failure| call.keep_failure(failure));
            call.receiving.end(end);
            self.ready.push(key);
        }
    }

    /// Takes a call off the wire and returns it, unless it has ended.
    fn detach(&mut self, link: &mut Link, key: Key, by: EndedBy) -> Option<&mut Call> {
        let call = self.calls.get_mut(key).filter(|call| call.receiving.is_open())?;
        self.open -= 1;
        link.timers.set(key, &mut call.timer, None);
        call.sending.abandon(&mut link.scheduler);
        if let Some(id) = call.id {
            self.on_the_wire.remove(id);
            link.deframer.discard(id);
            link.control.forget_ack(id);
            if by == EndedBy::Caller {
                link.control.push(Kind::Cancel, Flags::NONE, id, &[]);
            }
        }
        Some(call)
    }

    /// Fails the calls that `affected` picks by their id.
    fn fail_all(
        &mut self,
        link: &mut Link,
        reason: &Failure,
        affected: impl Fn(Option<CallId>) -> bool,
    ) {
        let calls = self.calls.iter().filter(|(_, call)| affected(call.id));
        for key in calls.map(|(key, _)| key).collect::<Vec<_>>() {
            self.end(link, key, Err(reason.clone()), EndedBy::Listener);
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
        let class = self.admission.class_of_message(header.message_bytes(), arrived);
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
        let Some((key, call)) = self.find(header)? else { return Ok(None) };
        let credit = call.receiving.admit(header)?;
        let admitted = call
            .check_length(link, header.message_bytes())
            .and_then(|()| credit.map_or_else(|| call.admit_whole(header, arrived), Ok));
        Ok(admitted.map_err(|refusal| self.end(link, key, Err(refusal), EndedBy::Caller)).ok())
    }

    fn message(
        &mut self,
        link: &mut Link,
        _: Instant,
        header: Header,
        body: Buffer,
    ) -> Result<(), Failure> {
        let body = Bytes::from_owner(body);
        let Some((key, call)) = self.find(header)? else { return Ok(()) };
        if header.kind == Kind::Reply {
            self.end(link, key, Ok(body), EndedBy::Listener);
        } else if call.receiving.push_chunk(body) {
            self.ready.push(key);
        }
        Ok(())
    }

    fn control(
        &mut self,
        link: &mut Link,
        _: Instant,
        header: Header,
        body: &[u8],
    ) -> Result<(), Failure> {
        let Some((key, call)) = self.find(header)? else { return Ok(()) };
        if header.kind == Kind::Failure {
            let failure: Failure = control_body(header, body)?;
            let never_ran = header.flags.contains(Flags::NEVER_RAN);
            self.end(link, key, Err(failure.with_never_ran(never_ran)), EndedBy::Listener);
        } else if let Some(length) = call.receiving.note_need(BigEndian::read_u64(body))? {
            match call.check_length(link, length) {
                Ok(()) => self.ready.push(key),
                Err(refusal) => self.end(link, key, Err(refusal), EndedBy::Caller),
            }
        }
        Ok(())
    }

    fn sending(&self, key: Key) -> Option<&SendHalf> {
        self.calls.get(key).map(|call| &call.sending)
    }

    fn send(&mut self, link: &mut Link, _: Instant, key: Key, message: Outgoing) {
        if let Some(call) = self.calls.get_mut(key) {
            call.sending.send(&mut link.scheduler, key, message);
        }
    }

    fn interrupt(&mut self, link: &mut Link, key: Key, failure: &Failure) {
        self.end(link, key, Err(failure.clone()), EndedBy::Caller);
    }

    fn is_open(&self, id: CallId) -> Result<bool, Failure> {
        if id > self.last_id {
            return Err(violation("it answered a call that was never made"));
        }
        Ok(self.on_the_wire.get(id).is_some())
    }

    fn goodbye(&mut self, link: &mut Link, goodbye: &Goodbye) -> bool {
        let never_ran = goodbye.reason.clone().with_never_ran(true);
        self.fail_all(link, &never_ran, |id| id.is_none_or(|id| id.0 > goodbye.last_call));
        self.draining = Some(goodbye.reason.clone());
        goodbye.reason.code() == Code::DRAINING && matches!(link.phase, Phase::Open)
    }

    fn expired(&mut self, link: &mut Link, _: Instant, key: Key) {
        if let Some(call) = self.calls.get(key) {
            self.end(link, key, Err(timed_out(call.action)), EndedBy::Caller);
        }
    }

    fn closed(&mut self, link: &mut Link, reason: &Failure) -> CallId {
        self.fail_all(link, reason, |_| true);
        CallId(0)
    }

    fn write_frame(&mut self, link: &mut Link, key: Key, batch: &mut Transmit) {
        let call = self.calls.get_mut(key).expect("a call leaves the scheduler when it is dropped");
        let id = *call.id.get_or_insert_with(|| {
            self.last_id.0 += 1;
            self.on_the_wire.insert(self.last_id, key);
            self.last_id
        });
        call.sending.write_frame(&mut link.scheduler, (key, id), batch);
    }

    fn has_calls(&self) -> bool {
        debug_assert!(self.on_the_wire.len() <= self.open);
        self.open > 0
    }

    fn is_draining(&self) -> bool {
        self.draining.is_some()
    }
}

pub(crate) fn timed_out(action: &str) -> Failure {
    let message = format_args!("{action:?} timed out; check the node, or allow the call more time");
    Failure::temporary(Code::TIMED_OUT, message)
}
