//! The side that dialled: it opens calls, grants credit, and holds answers until they are read.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use byteorder::{BigEndian, ByteOrder};
use bytes::Bytes;

use super::compression::Wish;
use super::deframer::Buffer;
use super::framer::Outgoing;
use super::link::{Link, Phase};
use super::receive_half::{ReceiveHalf, Received};
use super::send_half::SendHalf;
use super::timers::CallClock;
use super::window::Window;
use super::{
    ActionName, CallId, CallOptions, Close, Config, Connection, IdMap, Key, MESSAGE_BYTES,
    PreparedCall, Side, Standing, Transmit, check_length, control_body, handshake, violation,
};
use crate::breaker::{Admission, Breaker, Class, Reservation};
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Goodbye, Header, Kind};

/// What an open call costs its caller.
pub const CALLER_BYTES: usize = 1536;

/// How much of a failure's text [`CALLER_BYTES`] pays for: enough for a refusal with its numbers.
const FREE_FAILURE_BYTES: usize = 512;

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
    writable: Vec<Key>,
    draining: Option<Failure>,
    /// Whether closing has failed any call.
    has_cut_calls: bool,
}

#[derive(Debug)]
pub(super) struct Call {
    sending: SendHalf,
    receiving: ReceiveHalf,
    stage: Stage,
    sends_chunks: bool,
    id: Option<CallId>,
    action: ActionName,
    admission: Admission,
    clock: CallClock,
    charge: Reservation,
    keeps: Option<Breaker>,
}

/// How far a call is with what it sends under the listener's credit.
///
/// ```text
///                an ACK covers it             it is in a batch               an ACK, or END
///    AwaitsRoom ─────────────────▶ SendsBody ─────────────────▶ AwaitsStart ───────────────▶ Started
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// It sends nothing but a whole REQUEST.
    WithoutCredit,
    AwaitsRoom,
    SendsBody,
    AwaitsStart,
    Started,
}

impl Connection<Caller> {
    pub fn dial(config: Arc<Config>, now: Instant) -> Self {
        let mut connection = Self::new(config, now, Caller::default());
        let hello = handshake::greeting(&connection.link.config);
        connection.link.control.say(Kind::Hello, &hello);
        connection
    }

    /// Whether new calls can be opened.
    pub fn is_usable(&self) -> bool {
        matches!(self.link.phase, Phase::Open) && self.side.draining.is_none()
    }

    #[inline]
    pub fn standing(&self) -> Standing {
        match (&self.link.phase, &self.side.draining) {
            (Phase::Greeting { .. }, _) => Standing::Greeting,
            (Phase::Open, None) => Standing::Open,
            (Phase::Open, Some(reason)) if reason.is_remote() => Standing::Draining,
            (Phase::Closed(close), _) if !self.was_closed_in_order(close) => Standing::Lost,
            _ => Standing::Retired,
        }
    }

    /// Opens no more calls, and closes once those that it has have ended.
    pub fn retire(&mut self) {
        let reason = || Failure::temporary(Code::DRAINING, "the connection was retired");
        self.side.draining.get_or_insert_with(reason);
    }

    /// The calls that have not ended.
    pub fn open_calls(&self) -> usize {
        self.side.open
    }

    /// The latest measure. If that is old, a PING goes out for the next.
    pub fn round_trip(&mut self, now: Instant) -> Duration {
        if self.link.round_trip.is_stale(now) && self.is_usable() {
            self.link.probe(now);
        }
        self.link.round_trip.get(now)
    }

    /// Queues a request. On an error, it never ran.
    pub fn open(&mut self, now: Instant, prepared: PreparedCall) -> Result<Key, Failure> {
        let PreparedCall { mut call, request, waiting, .. } = prepared;
        let is_late = call.clock.deadline.is_some_and(|deadline| deadline <= now);
        let (link, side) = (&mut self.link, &mut self.side);
        match (&link.phase, &side.draining) {
            (Phase::Closed(close), _) => Err(close.failure.clone()),
            (_, Some(reason)) => Err(reason.clone()),
            _ if is_late => Err(timed_out(&call.action)),
            _ => {
                let what = format_args!("the request for {:?}", call.action);
                let bytes =
                    request.whole_bytes + waiting.as_ref().map_or(0, |body| body.whole_bytes);
                check_length(what, bytes, link.peer_max_message_bytes())
            }
        }
        .map_err(|failure| failure.with_never_ran(true))?;

        side.last_key.0 += 1;
        side.open += 1;
        let key = side.last_key;
        link.prepare_for(call.sending.compression);
        call.sending.send(&mut link.scheduler, key, request);
        if call.sending.is_open() {
            call.sending.limit_to(0);
            call.stage = if waiting.is_some() { Stage::AwaitsRoom } else { Stage::AwaitsStart };
            waiting.into_iter().for_each(|body| call.sending.block(*body));
            call.clock.note_blocked(&link.config, now, call.waits_for_credit());
        }
        call.clock.set(&mut link.timers, key, None);
        side.calls.insert(key, call);
        Ok(key)
    }

    /// Takes a call's next message. Asking is what tells the connection that its reader waits.
    /// The clock is read only for a chunk.
    pub fn read(&mut self, now: impl FnOnce() -> Instant, key: Key) -> Received {
        let Some(call) = self.side.calls.get_mut(key) else { return Received::after_the_end() };
        let (received, ack) = call.receiving.read(&mut self.link, now);
        if let (Some(id), Some(offset)) = (call.id, ack) {
            self.link.control.push_ack(id, offset);
        }
        if matches!(received, Received::Reply(_) | Received::Failed(_)) {
            self.side.calls.remove(key);
        }
        received
    }

    /// The window of a stream that has not ended.
    pub fn window_bytes(&mut self, key: Key) -> Option<usize> {
        Some(self.side.calls.get_mut(key)?.receiving.window()?.bytes())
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

    /// Ends the caller's stream behind its chunks. The answers go on.
    pub fn end_stream(&mut self, key: Key) {
        if let Some(call) = self.side.calls.get_mut(key) {
            call.sending.end_stream(&mut self.link.scheduler, key);
        }
    }

    /// Whether the listener has started the handler of a call that sends chunks. `None` means that
    /// the call has ended without word of that.
    pub fn has_started(&self, key: Key) -> Option<bool> {
        let call = self.side.calls.get(key)?;
        let has_started = call.stage == Stage::Started;
        (has_started || call.receiving.is_open()).then_some(has_started)
    }

    /// The failure that has ended a call, until that is read.
    pub fn failure(&self, key: Key) -> Option<&Failure> {
        self.side.calls.get(key)?.receiving.failure()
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

    pub fn has_writable(&self) -> bool {
        !self.side.writable.is_empty()
    }

    /// The calls with chunks to send that have more room or credit, or can send no more.
    pub fn take_writable(&mut self) -> Vec<Key> {
        mem::take(&mut self.side.writable)
    }

    fn was_closed_in_order(&self, close: &Close) -> bool {
        let reason = self.side.draining.as_ref().filter(|_| !self.side.has_cut_calls);
        let reason = reason.unwrap_or(&close.failure);
        matches!(reason.code(), Code::DRAINING | Code::CANCELLED)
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
        self.writable.extend(call.sends_chunks.then_some(key));
        call.clock.stop(&mut link.timers, key);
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

    /// Takes an ACK or an END, which are about what the caller sends.
    fn steer_sending(
        &mut self,
        link: &mut Link,
        now: Instant,
        header: Header,
        body: &[u8],
    ) -> Result<(), Failure> {
        let Some((key, call)) = self.find(header)? else { return Ok(()) };
        let stage = call.stage;
        match (header.kind, stage) {
            (_, Stage::WithoutCredit) | (Kind::End, Stage::AwaitsRoom | Stage::SendsBody) => {
                let kind = header.kind;
                return Err(violation(format_args!(
                    "it sent {kind} for a call that sends no chunks"
                )));
            }
            (Kind::End, _) => call.sending.abandon(&mut link.scheduler),
            _ if !call.sending.is_open() => {}
            _ => call.sending.acknowledge(&mut link.scheduler, key, BigEndian::read_u64(body))?,
        }
        call.stage = match stage {
            Stage::AwaitsRoom if call.sending.is_blocked() => Stage::AwaitsRoom,
            Stage::AwaitsRoom | Stage::SendsBody => Stage::SendsBody,
            _ => Stage::Started,
        };
        call.keep_time(link, now, key);
        if call.sends_chunks {
            let has_just_started = call.stage == Stage::Started && stage != Stage::Started;
            self.ready.extend(has_just_started.then_some(key));
            self.writable.push(key);
        }
        Ok(())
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
    pub(super) fn new(options: &CallOptions, window: Option<Window>, charge: Reservation) -> Self {
        let (mut sending, mut clock) = (SendHalf::new(options.priority), CallClock::default());
        sending.compression = Wish::new(options.compression, options.action.as_bytes());
        clock.deadline = options.deadline;
        Self {
            sending,
            receiving: ReceiveHalf::new(window),
            stage: Stage::WithoutCredit,
            sends_chunks: options.sends_chunks(),
            id: None,
            action: options.action.clone(),
            admission: options.admission,
            clock,
            charge,
            keeps: options.keeps.clone(),
        }
    }

    /// Whether it waits for credit, with nothing but the credit timeout to end that.
    fn waits_for_credit(&self) -> bool {
        match self.stage {
            Stage::WithoutCredit | Stage::SendsBody | Stage::AwaitsStart => false,
            Stage::AwaitsRoom => self.clock.deadline.is_none(),
            Stage::Started => self.sending.is_blocked(),
        }
    }

    fn keep_time(&mut self, link: &mut Link, now: Instant, key: Key) {
        if self.clock.note_blocked(&link.config, now, self.waits_for_credit()) {
            self.clock.set(&mut link.timers, key, None);
        }
    }

    /// Pays for a failure's text, or cuts it down to what the call has paid for.
    fn keep_failure(&mut self, mut failure: Failure) -> Failure {
        let beyond = failure.text_bytes().saturating_sub(FREE_FAILURE_BYTES);
        if beyond > 0 && self.charge.grow(Class::Essential, beyond, 0).is_err() {
            failure.abridge(FREE_FAILURE_BYTES);
        }
        let never_ran = failure.never_ran()
            || self.id.is_none()
            || matches!(self.stage, Stage::AwaitsRoom | Stage::SendsBody);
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
        now: Instant,
        header: Header,
        body: &[u8],
    ) -> Result<(), Failure> {
        if matches!(header.kind, Kind::Ack | Kind::End) {
            return self.steer_sending(link, now, header, body);
        }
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

    fn send(&mut self, link: &mut Link, now: Instant, key: Key, message: Outgoing) {
        if let Some(call) = self.calls.get_mut(key).filter(|call| call.sending.is_open()) {
            call.sending.send(&mut link.scheduler, key, message);
            call.keep_time(link, now, key);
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

    fn expired(&mut self, link: &mut Link, now: Instant, key: Key) {
        let Some(call) = self.calls.get(key) else { return };
        let action = &call.action;
        let failure = if call.stage == Stage::AwaitsRoom {
            let message = format_args!(
                "{action:?} timed out while it waited for room in the node's budget; retry later, \
                 or allow the call more time"
            );
            Failure::temporary(Code::TIMED_OUT, message)
        } else if call.clock.deadline.is_some_and(|deadline| deadline <= now) {
            timed_out(action)
        } else {
            let message = format_args!(
                "{action:?} got no credit for {:?}; check that its handler reads its chunks, or \
                 raise credit_timeout",
                link.config.credit_timeout
            );
            Failure::temporary(Code::TIMED_OUT, message)
        };
        self.end(link, key, Err(failure), EndedBy::Caller);
    }

    fn closed(&mut self, link: &mut Link, reason: &Failure) -> CallId {
        self.has_cut_calls = self.open > 0;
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
        let had_room = call.sending.has_room();
        call.sending.write_frame(&mut link.scheduler, (key, id), batch);
        if call.stage == Stage::SendsBody && !call.sending.has_queued() {
            call.stage = Stage::AwaitsStart;
        }
        if !had_room && call.sending.has_room() {
            self.writable.push(key);
        }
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
