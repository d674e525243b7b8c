//! The side that dialled: it opens calls, grants credit, and holds answers until they are read.

mod call;

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use byteorder::{BigEndian, ByteOrder};
use bytes::Bytes;

pub use self::call::PreparedCall;
use self::call::Stage;
pub(super) use self::call::{CALLER_BYTES, CallerCall};
use super::buffer::Buffer;
use super::common::{CommonState, Phase};
use super::framer::Outgoing;
use super::receive_half::Received;
use super::send_half::SendHalf;
use super::{
    CallId, Close, Config, Connection, ConnectionStatus, IdMap, Key, Side, Transmit, check_length,
    control_body, handshake, violation,
};
use crate::breaker::{Priority, Reservation};
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Goodbye, Header, Kind};
use crate::role::Role;
use crate::send_budget::WaitingRequests;

#[derive(Debug, Default)]
pub struct Caller {
    /// Each call is here until its reader has taken its reply or its failure.
    calls: IdMap<Key, Box<CallerCall>>,
    /// The calls that the peer knows of and that have not ended.
    on_the_wire: IdMap<CallId, Key>,
    last_key: Key,
    last_id: CallId,
    /// The newest call whose request has had to wait for room.
    last_waiting_request: Key,
    /// For each priority, the calls whose requests have got room, and are not yet written. Those
    /// that have failed are removed lazily.
    promised_requests: [BTreeSet<Key>; Priority::ALL.len()],
    /// Calls that have not ended, whether or not their request was written.
    open: usize,
    ready: Vec<Key>,
    writable: Vec<Key>,
    draining: Option<Failure>,
    /// Whether closing has failed any call.
    has_cut_calls: bool,
}

/// What a caller that sends chunks knows of its handler's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandlerStart {
    Awaited,
    /// The listener has sent the ACK or the END that only a started handler causes.
    Confirmed,
    /// The call ended before any such frame came.
    EndedFirst,
}

impl Connection<Caller> {
    pub fn dial(config: Arc<Config>, now: Instant) -> Self {
        let mut connection = Self::new(config, now, Caller::default());
        let hello = handshake::greeting(&connection.common.config);
        connection.common.control.push_hello_or_goodbye(Kind::Hello, &hello);
        connection
    }

    /// Whether new calls can be opened.
    pub fn is_usable(&self) -> bool {
        matches!(self.common.phase, Phase::Open) && self.side.draining.is_none()
    }

    #[inline]
    pub fn status(&self) -> ConnectionStatus {
        match (&self.common.phase, &self.side.draining) {
            (Phase::Greeting { .. }, _) => ConnectionStatus::Greeting,
            (Phase::Open, None) => ConnectionStatus::Open,
            (Phase::Open, Some(reason)) if reason.is_remote() => ConnectionStatus::Draining,
            (Phase::Closed(close), _) if !self.was_closed_in_order(close) => ConnectionStatus::Lost,
            _ => ConnectionStatus::Retired,
        }
    }

    /// How far the requests that wait for room have got.
    #[inline]
    pub fn waiting_requests(&mut self) -> WaitingRequests {
        let Caller { calls, promised_requests, last_waiting_request, .. } = &mut self.side;
        let is_unsent = |key| calls.get(key).is_some_and(|call| call.sending.has_queued());
        let oldest_promised = promised_requests.each_mut().map(|requests| {
            while requests.first().is_some_and(|&key| !is_unsent(key)) {
                requests.pop_first();
            }
            requests.first().map(|key| key.0)
        });
        WaitingRequests { newest: last_waiting_request.0, oldest_promised }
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

    /// The latest measure of the round trip. If that is stale, a PING goes out to take a new one.
    pub fn round_trip(&mut self, now: Instant) -> Duration {
        if self.common.round_trip.is_stale(now) && self.is_usable() {
            self.common.probe(now);
        }
        self.common.round_trip.get(now)
    }

    /// Queues a request. On an error, it never ran.
    pub fn open(&mut self, now: Instant, prepared: PreparedCall) -> Result<Key, Failure> {
        let PreparedCall { mut call, request, waiting, .. } = prepared;
        let is_late = call.clock.deadline.is_some_and(|deadline| deadline <= now);
        let (common, side) = (&mut self.common, &mut self.side);
        match (&common.phase, &side.draining) {
            (Phase::Closed(close), _) => Err(close.failure.clone()),
            (_, Some(reason)) => Err(reason.clone()),
            _ if is_late => Err(timed_out(&call.action)),
            _ => {
                let what = format_args!("the request for {:?}", call.action);
                let bytes =
                    request.whole_bytes + waiting.as_ref().map_or(0, |body| body.whole_bytes);
                check_length(what, bytes, common.peer_max_message_bytes())
            }
        }
        .map_err(|failure| failure.with_never_ran(true))?;

        side.last_key.0 += 1;
        side.open += 1;
        let key = side.last_key;
        common.prepare_for(call.sending.compression);
        call.sending.send(&mut common.scheduler, key, request);
        if call.sending.is_open() {
            call.sending.limit_to(0);
            call.stage = if waiting.is_some() { Stage::AwaitsRoom } else { Stage::AwaitsStart };
            if let Some(body) = waiting {
                call.sending.block(*body);
                side.last_waiting_request = key;
            }
            call.clock.note_blocked(&common.config, now, call.waits_for_credit());
        }
        call.clock.set(&mut common.timers, key, None);
        side.calls.insert(key, call);
        Ok(key)
    }

    /// Takes a call's next message. Asking is what tells the connection that its reader waits.
    /// The clock is read only for a chunk.
    pub fn read(&mut self, now: impl FnOnce() -> Instant, key: Key) -> Received {
        let Some(call) = self.side.calls.get_mut(key) else { return Received::after_the_end() };
        let (received, ack) = call.receiving.read(&mut self.common, now);
        if let (Some(id), Some(offset)) = (call.id, ack) {
            self.common.control.push_ack(id, offset);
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
            self.common.control.push_ack(id, offset);
        }
    }

    /// Forgets a call, and stops the work behind it.
    pub fn cancel(&mut self, key: Key) {
        self.side.detach(&mut self.common, key, EndedBy::Caller);
        self.side.calls.remove(key);
    }

    /// Ends the caller's stream behind its chunks. The answers go on.
    pub fn end_stream(&mut self, key: Key) {
        if let Some(call) = self.side.calls.get_mut(key) {
            call.sending.end_stream(&mut self.common.scheduler, key);
        }
    }

    /// Whether the listener has started the handler of a call that sends chunks.
    pub fn handler_start(&self, key: Key) -> HandlerStart {
        match self.side.calls.get(key) {
            Some(call) if call.stage == Stage::Started => HandlerStart::Confirmed,
            Some(call) if call.receiving.is_open() => HandlerStart::Awaited,
            _ => HandlerStart::EndedFirst,
        }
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
    fn find(&mut self, header: Header) -> Result<Option<(Key, &mut CallerCall)>, Failure> {
        let id = CallId(header.call);
        let Some(&key) = self.on_the_wire.get(id) else { return self.is_open(id).map(|_| None) };
        Ok(self.calls.get_mut(key).map(|call| (key, &mut **call)))
    }

    /// Ends a call, unless it has ended.
    fn end(
        &mut self,
        common: &mut CommonState,
        key: Key,
        end: Result<Bytes, Failure>,
        by: EndedBy,
    ) {
        if let Some(call) = self.detach(common, key, by) {
            let end = end.map_err(|failure| call.keep_failure(failure));
            call.receiving.end(end);
            self.ready.push(key);
        }
    }

    /// Takes a call off the wire and returns it, unless it has ended.
    fn detach(
        &mut self,
        common: &mut CommonState,
        key: Key,
        by: EndedBy,
    ) -> Option<&mut CallerCall> {
        let call = self.calls.get_mut(key).filter(|call| call.receiving.is_open())?;
        self.open -= 1;
        self.writable.extend(call.sends_chunks.then_some(key));
        call.clock.stop(&mut common.timers, key);
        call.sending.abandon(&mut common.scheduler);
        if let Some(id) = call.id {
            self.on_the_wire.remove(id);
            common.deframer.discard(id);
            common.control.forget_ack(id);
            if by == EndedBy::Caller {
                common.control.push(Kind::Cancel, Flags::NONE, id, &[]);
            }
        }
        Some(call)
    }

    /// Takes an ACK or an END, which are about what the caller sends.
    fn handle_ack_or_end(
        &mut self,
        common: &mut CommonState,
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
            (Kind::End, _) => call.sending.abandon(&mut common.scheduler),
            _ if !call.sending.is_open() => {}
            _ => call.sending.acknowledge(&mut common.scheduler, key, BigEndian::read_u64(body))?,
        }
        call.stage = match stage {
            Stage::AwaitsRoom if call.sending.is_blocked() => Stage::AwaitsRoom,
            Stage::AwaitsRoom | Stage::SendsBody => Stage::SendsBody,
            _ => Stage::Started,
        };
        call.update_timer(common, now, key);
        let (next_stage, sends_chunks) = (call.stage, call.sends_chunks);
        if next_stage == Stage::SendsBody {
            let priority = call.sending.priority;
            self.promised_requests[priority as usize].insert(key);
        }
        if sends_chunks {
            let has_just_started = next_stage == Stage::Started && stage != Stage::Started;
            self.ready.extend(has_just_started.then_some(key));
            self.writable.push(key);
        }
        Ok(())
    }

    /// Fails the calls that `affected` picks by their id.
    fn fail_all(
        &mut self,
        common: &mut CommonState,
        reason: &Failure,
        affected: impl Fn(Option<CallId>) -> bool,
    ) {
        let calls = self.calls.iter().filter(|(_, call)| affected(call.id));
        for key in calls.map(|(key, _)| key).collect::<Vec<_>>() {
            self.end(common, key, Err(reason.clone()), EndedBy::Listener);
        }
    }
}

impl Side for Caller {
    const ROLE: Role = Role::Caller;

    fn admit(
        &mut self,
        common: &mut CommonState,
        header: Header,
        arrived: bool,
    ) -> Result<Option<Reservation>, Failure> {
        let Some((key, call)) = self.find(header)? else { return Ok(None) };
        let credit = call.receiving.admit(header)?;
        let admitted = call
            .check_length(common, header.message_bytes())
            .and_then(|()| credit.map_or_else(|| call.admit_whole(header, arrived), Ok));
        Ok(admitted.map_err(|refusal| self.end(common, key, Err(refusal), EndedBy::Caller)).ok())
    }

    fn handle_message(
        &mut self,
        common: &mut CommonState,
        _: Instant,
        header: Header,
        body: Buffer,
    ) -> Result<(), Failure> {
        let body = Bytes::from_owner(body);
        let Some((key, call)) = self.find(header)? else { return Ok(()) };
        if header.kind == Kind::Reply {
            self.end(common, key, Ok(body), EndedBy::Listener);
        } else if call.receiving.push_chunk(body) {
            self.ready.push(key);
        }
        Ok(())
    }

    fn handle_control(
        &mut self,
        common: &mut CommonState,
        now: Instant,
        header: Header,
        body: &[u8],
    ) -> Result<(), Failure> {
        if matches!(header.kind, Kind::Ack | Kind::End) {
            return self.handle_ack_or_end(common, now, header, body);
        }
        let Some((key, call)) = self.find(header)? else { return Ok(()) };
        if header.kind == Kind::Failure {
            let mut failure: Failure = control_body(header, body)?;
            if failure.code() == Code::DECLINED {
                // A handler has passed on what an upload of its own was told. To this caller it
                // would say that the call has not failed.
                failure = failure.with_code(Code::INTERNAL);
            }
            let never_ran = header.flags.contains(Flags::NEVER_RAN);
            self.end(common, key, Err(failure.with_never_ran(never_ran)), EndedBy::Listener);
        } else if let Some(length) = call.receiving.note_need(BigEndian::read_u64(body))? {
            match call.check_length(common, length) {
                Ok(()) => self.ready.push(key),
                Err(refusal) => self.end(common, key, Err(refusal), EndedBy::Caller),
            }
        }
        Ok(())
    }

    fn sending(&self, key: Key) -> Option<&SendHalf> {
        self.calls.get(key).map(|call| &call.sending)
    }

    fn send(&mut self, common: &mut CommonState, now: Instant, key: Key, message: Outgoing) {
        if let Some(call) = self.calls.get_mut(key).filter(|call| call.sending.is_open()) {
            call.sending.send(&mut common.scheduler, key, message);
            call.update_timer(common, now, key);
        }
    }

    fn interrupt(&mut self, common: &mut CommonState, key: Key, failure: &Failure) {
        self.end(common, key, Err(failure.clone()), EndedBy::Caller);
    }

    fn is_open(&self, id: CallId) -> Result<bool, Failure> {
        if id > self.last_id {
            return Err(violation("it answered a call that was never made"));
        }
        Ok(self.on_the_wire.get(id).is_some())
    }

    fn handle_goodbye(&mut self, common: &mut CommonState, goodbye: &Goodbye) -> bool {
        let never_ran = goodbye.reason.clone().with_never_ran(true);
        self.fail_all(common, &never_ran, |id| id.is_none_or(|id| id.0 > goodbye.last_call));
        self.draining = Some(goodbye.reason.clone());
        goodbye.reason.code() == Code::DRAINING && matches!(common.phase, Phase::Open)
    }

    fn handle_call_timeout(&mut self, common: &mut CommonState, now: Instant, key: Key) {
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
                common.config.credit_timeout
            );
            Failure::temporary(Code::TIMED_OUT, message)
        };
        self.end(common, key, Err(failure), EndedBy::Caller);
    }

    fn handle_close(&mut self, common: &mut CommonState, reason: &Failure) -> CallId {
        self.has_cut_calls = self.open > 0;
        self.fail_all(common, reason, |_| true);
        CallId::NONE
    }

    fn write_frame(&mut self, common: &mut CommonState, key: Key, batch: &mut Transmit) {
        let call = self.calls.get_mut(key).expect("a call leaves the scheduler when it is dropped");
        let id = *call.id.get_or_insert_with(|| {
            self.last_id.0 += 1;
            self.on_the_wire.insert(self.last_id, key);
            self.last_id
        });
        let had_room = call.sending.has_room();
        call.sending.write_frame(&mut common.scheduler, (key, id), batch);
        if call.stage == Stage::SendsBody && !call.sending.has_queued() {
            call.stage = Stage::AwaitsStart;
            self.promised_requests[call.sending.priority as usize].remove(&key);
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
