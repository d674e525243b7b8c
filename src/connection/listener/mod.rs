//! The side that listened: its calls, and the answers that they send.
//!
//! [`admission`] decides which requests become calls, and [`intake`] has what a caller sends under
//! this side's credit.

mod admission;
mod intake;
mod promises;

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use byteorder::{BigEndian, ByteOrder};

pub use self::admission::{ActionTerms, Actions, Incoming, Refused};
use self::intake::Intake;
use self::promises::Promises;
use super::buffer::Buffer;
use super::common::{CommonState, Phase};
use super::control::encode_control;
use super::framer::Outgoing;
use super::send_half::SendHalf;
use super::timers::CallClock;
use super::{
    CallId, Cause, Config, Connection, IdMap, Key, Notice, Side, Transmit, handshake, violation,
};
use crate::breaker::{Admission, Reservation};
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Goodbye, Header, Kind};
use crate::role::Role;
use crate::send_budget::Room;

/// Something that a running handler must hear of.
#[derive(Debug, PartialEq)]
pub enum ListenerEvent {
    /// Nobody wants this call's answer any more.
    Cancelled(Key),
    /// This call has failed here, and its handler's answer would come too late.
    Failed(Key, Failure),
    /// This call [is ready to send](Connection::send_status) again, or more credit.
    Room(Key),
    /// This call has something new to [read](Connection::read).
    Readable(Key),
}

#[derive(Debug)]
pub struct Listener {
    actions: Arc<dyn Actions>,
    /// Each call is here from its first header until its last frame is in a batch. Its key is its
    /// id.
    calls: IdMap<Key, Box<ListenerCall>>,
    /// How many of `calls` have yet to queue their last message.
    open: usize,
    /// Handlers that have not ended, cancelled ones included.
    running: usize,
    /// The calls that were admitted as essential. Those that have ended are removed lazily.
    essential: Vec<Key>,
    last_seen: CallId,
    last_started: CallId,
    draining: bool,
    requests: Vec<Incoming>,
    /// How many requests were last taken at once. The next list starts with that capacity, so that
    /// it seldom has to grow.
    last_requests: usize,
    events: Vec<ListenerEvent>,
    /// Calls that were refused since this was last taken.
    refused: usize,
    /// The same calls, if the listener [is observed](Actions::is_observed).
    observed_refusals: Vec<Refused>,
    promises: Promises,
}

#[derive(Debug)]
struct ListenerCall {
    /// The terms on which it was admitted, before its action was known.
    claimed: Admission,
    /// Whether its request has come, and been handed over.
    has_started: bool,
    /// Present while the caller may send anything but its REQUEST.
    intake: Option<Box<Intake>>,
    sending: SendHalf,
    charge: Reservation,
    clock: CallClock,
}

impl Connection<Listener> {
    pub fn listen(config: Arc<Config>, actions: Arc<dyn Actions>, now: Instant) -> Self {
        let side = Listener {
            actions,
            calls: IdMap::default(),
            open: 0,
            running: 0,
            essential: Vec::new(),
            last_seen: CallId::NONE,
            last_started: CallId::NONE,
            draining: false,
            requests: Vec::new(),
            last_requests: 0,
            events: Vec::new(),
            refused: 0,
            observed_refusals: Vec::new(),
            promises: Promises::default(),
        };
        Self::new(config, now, side)
    }

    /// Whether the peer's HELLO is agreeable, and waits for [`Connection::accept`] or a close.
    pub fn awaits_accept(&self) -> bool {
        matches!(self.common.phase, Phase::Greeting { .. }) && self.common.terms.is_some()
    }

    pub fn accept(&mut self) {
        if self.awaits_accept() {
            self.common
                .control
                .push_hello_or_goodbye(Kind::Hello, &handshake::greeting(&self.common.config));
            self.common.phase = Phase::Open;
        }
    }

    /// Takes no more calls, and closes once those that it has are answered.
    pub fn drain(&mut self) {
        let reason = Failure::temporary(Code::DRAINING, "the node is shutting down; use another");
        if !matches!(self.common.phase, Phase::Open) {
            self.finish(Cause::Drained.with(reason), Notice::Goodbye);
        } else if !mem::replace(&mut self.side.draining, true) {
            let goodbye = Goodbye { last_call: self.side.last_seen.0, reason };
            self.common.control.push_hello_or_goodbye(Kind::Goodbye, &goodbye);
        }
    }

    pub fn has_requests(&self) -> bool {
        !self.side.requests.is_empty()
    }

    /// The requests that have arrived. Only input adds to them. Take them before the events, which
    /// may be about them.
    pub fn take_requests(&mut self) -> Vec<Incoming> {
        self.side.last_requests = self.side.requests.len();
        mem::take(&mut self.side.requests)
    }

    /// How many calls were refused before they became requests.
    pub fn take_refused(&mut self) -> usize {
        mem::take(&mut self.side.refused)
    }

    /// The calls that were refused, if the listener [is observed](Actions::is_observed). Only input
    /// adds to them.
    pub fn take_observed_refusals(&mut self) -> Vec<Refused> {
        mem::take(&mut self.side.observed_refusals)
    }

    pub fn has_events(&self) -> bool {
        !self.side.events.is_empty()
    }

    pub fn take_events(&mut self) -> Vec<ListenerEvent> {
        mem::take(&mut self.side.events)
    }

    /// Ends a call with a failure, behind the chunks that are queued.
    pub fn fail(&mut self, key: Key, failure: &Failure, flags: Flags, room: Option<Room>) {
        self.side.fail(&mut self.common, key, failure, flags, room);
    }

    pub fn handler_ended(&mut self) {
        self.side.running -= 1;
    }
}

impl Listener {
    /// Changes the sending half of an open call, and keeps the call's timer and the count of open
    /// calls in step with it.
    #[inline]
    fn change_sending<T>(
        &mut self,
        common: &mut CommonState,
        now: Instant,
        key: Key,
        change: impl FnOnce(&mut SendHalf, &mut CommonState) -> T,
    ) -> Option<T> {
        let call = self.calls.get_mut(key).filter(|call| call.sending.is_open())?;
        let result = change(&mut call.sending, common);
        if !call.sending.is_open() {
            call.clock.stop(&mut common.timers, key);
            self.open -= 1;
            if call.intake.is_some() {
                self.stop_intake(common, key);
            }
        } else if call.clock.note_blocked(&common.config, now, call.sending.is_blocked()) {
            call.set_timer(common, key);
        }
        Some(result)
    }

    fn fail(
        &mut self,
        common: &mut CommonState,
        key: Key,
        failure: &Failure,
        flags: Flags,
        room: Option<Room>,
    ) {
        let Some(call) = self.calls.get_mut(key).filter(|call| call.sending.is_open()) else {
            return;
        };
        let message = Outgoing::new(Kind::Failure, flags, encode_control(failure)).in_room(room);
        call.sending.fail(&mut common.scheduler, key, message);
        call.clock.stop(&mut common.timers, key);
        self.open -= 1;
        self.stop_intake(common, key);
    }

    /// Cancels the call's handler, if it has one.
    fn tell_handler(&mut self, event: impl FnOnce(Key) -> ListenerEvent, key: Key) {
        if self.calls.get(key).is_some_and(|call| call.has_handler()) {
            self.events.push(event(key));
        }
    }

    /// Drops a call with all that it was receiving or sending, and returns its charge.
    fn abandon(&mut self, common: &mut CommonState, key: Key) -> Option<Reservation> {
        self.stop_intake(common, key);
        let mut call = self.calls.remove(key)?;
        self.open -= usize::from(call.sending.is_open());
        call.sending.abandon(&mut common.scheduler);
        call.clock.stop(&mut common.timers, key);
        common.control.forget_ack(CallId(key.0));
        common.deframer.discard(CallId(key.0));
        Some(call.charge)
    }
}

impl ListenerCall {
    fn has_handler(&self) -> bool {
        self.has_started && self.sending.is_open()
    }

    fn set_timer(&mut self, common: &mut CommonState, key: Key) {
        let promise_due = self.intake.as_ref().and_then(|intake| intake.promise_due());
        self.clock.set(&mut common.timers, key, promise_due);
    }
}

impl Side for Listener {
    const ROLE: Role = Role::Listener;

    fn admit(
        &mut self,
        common: &mut CommonState,
        header: Header,
        arrived: bool,
    ) -> Result<Option<Reservation>, Failure> {
        match header.kind {
            Kind::Request => self.admit_request(common, header, arrived),
            _ => self.admit_chunk(header),
        }
    }

    fn note_refused(&mut self, header: Header, start: &[u8]) {
        self.name_last_refusal(header, start);
    }

    fn handle_message(
        &mut self,
        common: &mut CommonState,
        now: Instant,
        header: Header,
        buffer: Buffer,
    ) -> Result<(), Failure> {
        match header.kind {
            Kind::Request => return self.take_request(common, now, header, buffer),
            _ => self.take_chunk(common, Key(header.call), buffer),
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
        self.is_open(CallId(header.call))?;
        let key = Key(header.call);
        match header.kind {
            Kind::Cancel => {
                self.tell_handler(ListenerEvent::Cancelled, key);
                self.abandon(common, key);
                return Ok(());
            }
            Kind::Need => return self.take_need(common, header, BigEndian::read_u64(body)),
            Kind::End => return self.take_end(common, header),
            _ => {}
        }
        let got_room = self.change_sending(common, now, key, |sending, common| {
            sending.acknowledge(&mut common.scheduler, key, BigEndian::read_u64(body))?;
            Ok::<_, Failure>(sending.has_room())
        });
        if got_room.transpose()? == Some(true) {
            self.events.push(ListenerEvent::Room(key));
        }
        Ok(())
    }

    fn sending(&self, key: Key) -> Option<&SendHalf> {
        self.calls.get(key).map(|call| &call.sending)
    }

    #[inline]
    fn send(&mut self, common: &mut CommonState, now: Instant, key: Key, message: Outgoing) {
        let is_reply = message.is_last;
        let is_blocked = self.change_sending(common, now, key, |sending, common| {
            sending.send(&mut common.scheduler, key, message);
            sending.is_blocked()
        });
        if is_reply && is_blocked == Some(true) {
            // A caller that waits to send may not be reading, and so never give the reply credit.
            self.decline_chunks(common, key);
        }
    }

    fn interrupt(&mut self, common: &mut CommonState, key: Key, failure: &Failure) {
        self.tell_handler(|key| ListenerEvent::Failed(key, failure.clone()), key);
        self.fail(common, key, failure, Flags::NONE, None);
    }

    fn is_open(&self, id: CallId) -> Result<bool, Failure> {
        if id > self.last_seen {
            return Err(violation("it sent a frame for a call that it never opened"));
        }
        let call = self.calls.get(Key(id.0)).filter(|call| call.sending.is_open());
        Ok(call.is_some_and(|call| !call.intake.as_ref().is_some_and(|intake| intake.is_stopped())))
    }

    fn handle_goodbye(&mut self, _: &mut CommonState, _: &Goodbye) -> bool {
        false
    }

    fn handle_call_timeout(&mut self, common: &mut CommonState, now: Instant, key: Key) {
        let Some(call) = self.calls.get_mut(key) else { return };
        let has_passed = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        let message = if has_passed(call.clock.deadline) {
            "the call timed out on the node; allow it more time".to_owned()
        } else if has_passed(call.clock.gives_up) {
            format!(
                "the stream got no credit for {:?}; read it sooner, or raise the node's \
                 credit_timeout",
                common.config.credit_timeout
            )
        } else if call.intake.as_mut().is_some_and(|intake| intake.renew_promise(common, now)) {
            return call.set_timer(common, key);
        } else {
            "the node made room for a message, but it did not come; check the link".to_owned()
        };
        let failure = Failure::temporary(Code::TIMED_OUT, message);
        // The FAILURE goes ahead of all messages, so that it also ends one that is unfinished.
        let body = encode_control(&failure).into_bytes();
        common.control.push(Kind::Failure, Flags::NONE, CallId(key.0), &body);
        self.events.push(ListenerEvent::Failed(key, failure));
        if let Some(charge) = self.abandon(common, key) {
            common.control.keep(charge);
        }
    }

    fn handle_close(&mut self, _: &mut CommonState, _: &Failure) -> CallId {
        let calls = mem::take(&mut self.calls);
        let started = calls.iter().filter(|(_, call)| call.has_handler());
        self.events.extend(started.map(|(key, _)| ListenerEvent::Cancelled(key)));
        (self.open, self.promises) = Default::default();
        self.last_started
    }

    fn write_frame(&mut self, common: &mut CommonState, key: Key, batch: &mut Transmit) {
        let call = self.calls.get_mut(key).expect("a call leaves the scheduler when it is dropped");
        let had_room = call.sending.has_room();
        call.sending.write_frame(&mut common.scheduler, (key, CallId(key.0)), batch);
        if !had_room && call.sending.has_room() {
            self.events.push(ListenerEvent::Room(key));
        } else if call.sending.is_done()
            && let Some(call) = self.calls.remove(key)
        {
            batch.keep(call.charge);
        }
    }

    fn has_calls(&self) -> bool {
        debug_assert!(self.open <= self.calls.len());
        !self.calls.is_empty()
    }

    fn is_draining(&self) -> bool {
        self.draining
    }
}
