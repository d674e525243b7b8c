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
use super::control::encode_control;
use super::deframer::Buffer;
use super::framer::Outgoing;
use super::link::{Link, Phase};
use super::send_half::SendHalf;
use super::timers::CallClock;
use super::{CallId, Cause, Config, Connection, IdMap, Key, Side, Transmit, handshake, violation};
use crate::breaker::Reservation;
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Goodbye, Header, Kind};
use crate::send_budget::Room;

/// Something that a running handler must hear of.
#[derive(Debug, PartialEq)]
pub enum AnswererEvent {
    /// Nobody wants this call's answer any more.
    Cancelled(Key),
    /// This call has failed here, and its handler's answer would come too late.
    Failed(Key, Failure),
    /// This call [has room](Connection::has_room) again, or more credit.
    Room(Key),
    /// This call has something new to [read](Connection::read).
    Readable(Key),
}

#[derive(Debug)]
pub struct Answerer {
    actions: Arc<dyn Actions>,
    /// From the first header until the last frame is in a batch. A call's key is its id.
    calls: IdMap<Key, Box<Call>>,
    /// Those of them whose last message is yet to be queued.
    open: usize,
    /// Handlers that have not ended, cancelled ones included.
    running: usize,
    last_seen: CallId,
    last_started: CallId,
    draining: bool,
    requests: Vec<Incoming>,
    /// How many of those were last taken at once. As many are expected, so that the list need not grow.
    last_requests: usize,
    events: Vec<AnswererEvent>,
    /// Calls that were refused since this was last taken.
    refused: usize,
    /// The same calls, if the listener [is observed](Actions::is_observed).
    observed_refusals: Vec<Refused>,
    promises: Promises,
}

#[derive(Debug)]
struct Call {
    /// Whether its request has come, and been handed over.
    has_started: bool,
    /// Present while the caller may send anything but its REQUEST.
    intake: Option<Box<Intake>>,
    sending: SendHalf,
    charge: Reservation,
    clock: CallClock,
}

impl Connection<Answerer> {
    pub fn listen(config: Arc<Config>, actions: Arc<dyn Actions>, now: Instant) -> Self {
        let side = Answerer {
            actions,
            calls: IdMap::default(),
            open: 0,
            running: 0,
            last_seen: CallId(0),
            last_started: CallId(0),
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
        matches!(self.link.phase, Phase::Greeting { .. }) && self.link.terms.is_some()
    }

    pub fn accept(&mut self) {
        if self.awaits_accept() {
            self.link.control.say(Kind::Hello, &handshake::greeting(&self.link.config));
            self.link.phase = Phase::Open;
        }
    }

    /// Takes no more calls, and closes once those that it has are answered.
    pub fn drain(&mut self) {
        let reason = Failure::temporary(Code::DRAINING, "the node is shutting down; use another");
        if !matches!(self.link.phase, Phase::Open) {
            self.finish(Cause::Drained.with(reason), true);
        } else if !mem::replace(&mut self.side.draining, true) {
            let goodbye = Goodbye { last_call: self.side.last_seen.0, reason };
            self.link.control.say(Kind::Goodbye, &goodbye);
        }
    }

    pub fn has_requests(&self) -> bool {
        !self.side.requests.is_empty()
    }

    /// Only input brings these. Take them before the events, which may be about them.
    pub fn take_requests(&mut self) -> Vec<Incoming> {
        self.side.last_requests = self.side.requests.len();
        mem::take(&mut self.side.requests)
    }

    /// How many calls were refused before they became requests.
    pub fn take_refused(&mut self) -> usize {
        mem::take(&mut self.side.refused)
    }

    /// Those calls, if the listener [is observed](Actions::is_observed). Only input brings these.
    pub fn take_observed_refusals(&mut self) -> Vec<Refused> {
        mem::take(&mut self.side.observed_refusals)
    }

    pub fn has_events(&self) -> bool {
        !self.side.events.is_empty()
    }

    pub fn take_events(&mut self) -> Vec<AnswererEvent> {
        mem::take(&mut self.side.events)
    }

    /// Ends a call with a failure, behind the chunks that are queued.
    pub fn fail(&mut self, key: Key, failure: &Failure, flags: Flags, room: Option<Room>) {
        self.side.fail(&mut self.link, key, failure, flags, room);
    }

    pub fn handler_ended(&mut self) {
        self.side.running -= 1;
    }
}

impl Answerer {
    /// Changes the sending half of an open call, and keeps the call's timer and the count of open
    /// calls in step with it.
    #[inline]
    fn change_sending<T>(
        &mut self,
        link: &mut Link,
        now: Instant,
        key: Key,
        change: impl FnOnce(&mut SendHalf, &mut Link) -> T,
    ) -> Option<T> {
        let call = self.calls.get_mut(key).filter(|call| call.sending.is_open())?;
        let result = change(&mut call.sending, link);
        if !call.sending.is_open() {
            call.clock.stop(&mut link.timers, key);
            self.open -= 1;
            if call.intake.is_some() {
                self.stop_intake(link, key);
            }
        } else if call.clock.note_blocked(&link.config, now, call.sending.is_blocked()) {
            call.set_timer(link, key);
        }
        Some(result)
    }

    fn fail(
        &mut self,
        link: &mut Link,
        key: Key,
        failure: &Failure,
        flags: Flags,
        room: Option<Room>,
    ) {
        let Some(call) = self.calls.get_mut(key).filter(|call| call.sending.is_open()) else {
            return;
        };
        let message = Outgoing::new(Kind::Failure, flags, encode_control(failure)).in_room(room);
        call.sending.fail(&mut link.scheduler, key, message);
        call.clock.stop(&mut link.timers, key);
        self.open -= 1;
        self.stop_intake(link, key);
    }

    /// Cancels the call's handler, if it has one.
    fn tell_handler(&mut self, event: impl FnOnce(Key) -> AnswererEvent, key: Key) {
        if self.calls.get(key).is_some_and(|call| call.has_handler()) {
            self.events.push(event(key));
        }
    }

    /// Drops a call with all that it was receiving or sending, and returns its charge.
    fn abandon(&mut self, link: &mut Link, key: Key) -> Option<Reservation> {
        self.stop_intake(link, key);
        let mut call = self.calls.remove(key)?;
        self.open -= usize::from(call.sending.is_open());
        call.sending.abandon(&mut link.scheduler);
        call.clock.stop(&mut link.timers, key);
        link.control.forget_ack(CallId(key.0));
        link.deframer.discard(CallId(key.0));
        Some(call.charge)
    }
}

impl Call {
    fn has_handler(&self) -> bool {
        self.has_started && self.sending.is_open()
    }

    fn set_timer(&mut self, link: &mut Link, key: Key) {
        let promise_due = self.intake.as_ref().and_then(|intake| intake.promise_due());
        self.clock.set(&mut link.timers, key, promise_due);
    }
}

impl Side for Answerer {
    const DIALS: bool = false;

    fn admit(
        &mut self,
        link: &mut Link,
        header: Header,
        arrived: bool,
    ) -> Result<Option<Reservation>, Failure> {
        match header.kind {
            Kind::Request => self.admit_request(link, header, arrived),
            _ => self.admit_chunk(header),
        }
    }

    fn glimpse(&mut self, header: Header, start: &[u8]) {
        self.name_last_refusal(header, start);
    }

    fn message(
        &mut self,
        link: &mut Link,
        now: Instant,
        header: Header,
        buffer: Buffer,
    ) -> Result<(), Failure> {
        match header.kind {
            Kind::Request => return self.take_request(link, now, header, buffer),
            _ => self.take_chunk(link, Key(header.call), buffer),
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
        self.is_open(CallId(header.call))?;
        let key = Key(header.call);
        match header.kind {
            Kind::Cancel => {
                self.tell_handler(AnswererEvent::Cancelled, key);
                self.abandon(link, key);
                return Ok(());
            }
            Kind::Need => return self.take_need(link, header, BigEndian::read_u64(body)),
            Kind::End => return self.take_end(link, header),
            _ => {}
        }
        let got_room = self.change_sending(link, now, key, |sending, link| {
            sending.acknowledge(&mut link.scheduler, key, BigEndian::read_u64(body))?;
            Ok::<_, Failure>(sending.has_room())
        });
        if got_room.transpose()? == Some(true) {
            self.events.push(AnswererEvent::Room(key));
        }
        Ok(())
    }

    fn sending(&self, key: Key) -> Option<&SendHalf> {
        self.calls.get(key).map(|call| &call.sending)
    }

    #[inline]
    fn send(&mut self, link: &mut Link, now: Instant, key: Key, message: Outgoing) {
        let is_reply = message.is_last;
        let is_blocked = self.change_sending(link, now, key, |sending, link| {
            sending.send(&mut link.scheduler, key, message);
            sending.is_blocked()
        });
        if is_reply && is_blocked == Some(true) {
            // A caller that waits to send may not be reading, and so never give the reply credit.
            self.decline_chunks(link, key);
        }
    }

    fn interrupt(&mut self, link: &mut Link, key: Key, failure: &Failure) {
        self.tell_handler(|key| AnswererEvent::Failed(key, failure.clone()), key);
        self.fail(link, key, failure, Flags::NONE, None);
    }

    fn is_open(&self, id: CallId) -> Result<bool, Failure> {
        if id > self.last_seen {
            return Err(violation("it sent a frame for a call that it never opened"));
        }
        let call = self.calls.get(Key(id.0)).filter(|call| call.sending.is_open());
        Ok(call.is_some_and(|call| !call.intake.as_ref().is_some_and(|intake| intake.is_stopped())))
    }

    fn goodbye(&mut self, _: &mut Link, _: &Goodbye) -> bool {
        false
    }

    fn expired(&mut self, link: &mut Link, now: Instant, key: Key) {
        let Some(call) = self.calls.get_mut(key) else { return };
        let has_passed = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        let message = if has_passed(call.clock.deadline) {
            "the call timed out on the node; allow it more time".to_owned()
        } else if has_passed(call.clock.gives_up) {
            format!(
                "the stream got no credit for {:?}; read it sooner, or raise the node's \
                 credit_timeout",
                link.config.credit_timeout
            )
        } else if call.intake.as_mut().is_some_and(|intake| intake.renew_promise(link, now)) {
            return call.set_timer(link, key);
        } else {
            "the node made room for a message, but it did not come; check the link".to_owned()
        };
        let failure = Failure::temporary(Code::TIMED_OUT, message);
        // Ahead of all messages, and so at once for one that is unfinished.
        let body = encode_control(&failure).into_bytes();
        link.control.push(Kind::Failure, Flags::NONE, CallId(key.0), &body);
        self.events.push(AnswererEvent::Failed(key, failure));
        if let Some(charge) = self.abandon(link, key) {
            link.control.keep(charge);
        }
    }

    fn closed(&mut self, _: &mut Link, _: &Failure) -> CallId {
        let calls = mem::take(&mut self.calls);
        let started = calls.iter().filter(|(_, call)| call.has_handler());
        self.events.extend(started.map(|(key, _)| AnswererEvent::Cancelled(key)));
        (self.open, self.promises) = Default::default();
        self.last_started
    }

    fn write_frame(&mut self, link: &mut Link, key: Key, batch: &mut Transmit) {
        let call = self.calls.get_mut(key).expect("a call leaves the scheduler when it is dropped");
        let had_room = call.sending.has_room();
        call.sending.write_frame(&mut link.scheduler, (key, CallId(key.0)), batch);
        if !had_room && call.sending.has_room() {
            self.events.push(AnswererEvent::Room(key));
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
