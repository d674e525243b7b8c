//! The side that listened: it admits or refuses requests, and sends their answers.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use byteorder::{BigEndian, ByteOrder};
use bytes::Bytes;

use super::control::encode_control;
use super::deframer::Buffer;
use super::framer::Outgoing;
use super::link::{Link, Phase};
use super::receive_half::ReceiveHalf;
use super::send_half::SendHalf;
use super::{
    ANSWER_BYTES, CallId, Cause, Config, Connection, IdMap, Key, MESSAGE_BYTES, Side, Transmit,
    check_length, handshake, violation,
};
use crate::breaker::{Admission, Charged, Class, Reservation};
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Goodbye, Header, Kind, RequestHead};
use crate::send_budget::Room;
use crate::util::{after, lock};
use crate::wire::Reader;

/// A connection with more calls than this leaves the last of the budget to other peers.
const CROWDED_CALLS: usize = 64;

/// What a call costs until its handler has ended: the task, its context, and a small future.
pub const HANDLER_BYTES: usize = 1536;

/// What a listener must know of its actions to admit their calls. This runs under its lock.
pub trait Actions: fmt::Debug + Send + Sync {
    /// The terms that the listener gives an action, if it has one of that name.
    fn admission_of(&self, action: &[u8]) -> Option<Admission>;

    /// Whether calls may move to other budgets, and so need an [`Incoming::buffer_charge`].
    fn moves_charges(&self) -> bool;
}

/// Something that a running handler must hear of.
#[derive(Debug, PartialEq)]
pub enum AnswererEvent {
    /// Nobody wants this call's answer any more.
    Cancelled(Key),
    /// This call has failed here, and its handler's answer would come too late.
    Failed(Key),
    /// This call [has room](Connection::has_room) again, or more credit.
    Room(Key),
}

/// A request that was admitted and has arrived. Start a handler for it, and call
/// [`Connection::handler_ended`] when that has really ended.
#[derive(Debug)]
pub struct Incoming {
    pub call: Key,
    pub head: Charged<RequestHead>,
    pub body: Bytes,
    /// The charge for the buffer that the head and the body are slices of, if it may have to move.
    pub buffer_charge: Option<Arc<Mutex<Reservation>>>,
    pub deadline: Option<Instant>,
    pub admission: Admission,
    /// The handler's part of the call's cost.
    pub charge: Reservation,
    /// All that the call holds before its body is decoded.
    pub held_bytes: usize,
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
    events: Vec<AnswererEvent>,
    /// Calls that were refused since this was last taken.
    refused: usize,
}

#[derive(Debug)]
struct Call {
    receiving: ReceiveHalf,
    sending: SendHalf,
    charge: Reservation,
    deadline: Option<Instant>,
    timer: Option<Instant>,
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
            events: Vec::new(),
            refused: 0,
        };
        Self::new(config, now, side)
    }

    /// Whether the peer's HELLO is agreeable, and waits for [`Connection::accept`] or a close.
    pub fn awaits_accept(&self) -> bool {
        matches!(self.link.phase, Phase::Greeting { .. }) && self.link.terms.is_some()
    }

    pub fn accept(&mut self) {
        if self.awaits_accept() {
            self.link.control.say(Kind::Hello, &handshake::hello(&self.link.config));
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
        mem::take(&mut self.side.requests)
    }

    /// How many calls were refused before they became requests.
    pub fn take_refused(&mut self) -> usize {
        mem::take(&mut self.side.refused)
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
        let was_blocked = call.sending.is_blocked();
        let result = change(&mut call.sending, link);
        if !call.sending.is_open() {
            link.timers.set(key, &mut call.timer, None);
            self.open -= 1;
        } else if was_blocked != call.sending.is_blocked() {
            let gives_up = (!was_blocked).then(|| after(now, link.config.credit_timeout));
            link.timers.set(key, &mut call.timer, call.deadline.into_iter().chain(gives_up).min());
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
        link.timers.set(key, &mut call.timer, None);
        self.open -= 1;
    }

    /// Cancels the call's handler, if it has one.
    fn tell_handler(&mut self, event: fn(Key) -> AnswererEvent, key: Key) {
        if self.calls.get(key).is_some_and(|call| call.has_handler()) {
            self.events.push(event(key));
        }
    }

    /// Drops a call with all that it was receiving or sending, and returns its charge.
    fn abandon(&mut self, link: &mut Link, key: Key) -> Option<Reservation> {
        let mut call = self.calls.remove(key)?;
        self.open -= usize::from(call.sending.is_open());
        call.sending.abandon(&mut link.scheduler);
        link.timers.set(key, &mut call.timer, None);
        link.deframer.discard(CallId(key.0));
        Some(call.charge)
    }

    fn refuse(&mut self, link: &mut Link, id: CallId, refusal: &Failure) -> Result<(), Failure> {
        self.refused += 1;
        link.refusals.push(&link.config.budget, id, refusal)
    }

    fn try_admit(
        &self,
        link: &Link,
        header: Header,
        arrived: bool,
    ) -> Result<Reservation, Failure> {
        let (config, bytes, claimed) = (&link.config, header.message_bytes(), claim_of(header));
        check_length("the request", bytes, config.max_message_bytes)?;
        if claimed == Admission::Ordinary {
            self.check_capacity(link, self.open)?;
        }
        let cost = bytes + MESSAGE_BYTES + ANSWER_BYTES + HANDLER_BYTES;
        let class = self.unless_crowded(claimed.class_of_message(bytes, arrived));
        let reserved = config.budget.reserve(class, cost, 0);
        reserved.map_err(|trip| Failure::tripped("the request", &trip))
    }

    fn unless_crowded(&self, class: Class) -> Class {
        let is_crowded = self.running.max(self.calls.len()) > CROWDED_CALLS;
        if is_crowded && class != Class::Essential { Class::Crowded } else { class }
    }

    /// Whether the connection takes an ordinary call, beside `open` others.
    fn check_capacity(&self, link: &Link, open: usize) -> Result<(), Failure> {
        // A reply that waits for credit outlives its handler, and holds memory as one does.
        let running = self.running.max(open);
        if running >= link.config.max_calls {
            let message = format_args!(
                "the connection has {running} calls running, which is the node's max_calls; retry later"
            );
            return Err(Failure::temporary(Code::OVER_BUDGET, message));
        }
        if link.writing.peer_has_stopped() {
            let message = "the caller is not reading its answers; retry when it has caught up";
            return Err(Failure::temporary(Code::OVER_BUDGET, message));
        }
        Ok(())
    }

    /// Reads the head of a request that has arrived, and settles the call's admission.
    fn start(
        &mut self,
        link: &mut Link,
        now: Instant,
        header: Header,
        buffer: Buffer,
    ) -> Result<(), Failure> {
        let (key, config, claimed) = (Key(header.call), &link.config, claim_of(header));
        let (bytes, buffer_charge) = match claimed {
            Admission::Ordinary if !self.actions.moves_charges() => {
                (Bytes::from_owner(buffer), None)
            }
            _ => buffer.into_movable(),
        };
        let held_bytes = bytes.len() + MESSAGE_BYTES + ANSWER_BYTES + HANDLER_BYTES;
        let (head, body) = Reader::new(&bytes, link.versions(), Some(&config.budget))
            .received(config.max_depth, claimed, held_bytes)
            .split::<RequestHead>()
            .map_err(|error| Failure::undecodable("the request's head", &error))?;
        let admission = match claimed {
            Admission::Ordinary => claimed,
            Admission::Essential => {
                self.actions.admission_of(head.action.as_bytes()).unwrap_or(claimed)
            }
        };
        if let Some(buffer_charge) = buffer_charge.as_ref().filter(|_| admission != claimed) {
            // Only its caller holds the call to be essential, so it must fit as any other does.
            self.check_capacity(link, self.open - 1)?;
            let moved = lock(buffer_charge).move_to(
                &config.budget,
                self.unless_crowded(Class::Call),
                ANSWER_BYTES + HANDLER_BYTES,
            );
            moved.map_err(|trip| Failure::tripped("the request", &trip))?;
        }

        let Some(call) = self.calls.get_mut(key) else { return Ok(()) };
        call.receiving.hand_over();
        call.deadline = head.timeout_ms.map(|ms| after(now, Duration::from_millis(ms)));
        link.timers.set(key, &mut call.timer, call.deadline);
        if let Some(terms) = head.stream {
            call.sending.limit_to(terms.credit);
        }
        self.running += 1;
        self.last_started = self.last_started.max(CallId(header.call));
        self.requests.push(Incoming {
            call: key,
            head,
            body,
            buffer_charge,
            deadline: call.deadline,
            admission,
            charge: call.charge.split(HANDLER_BYTES),
            held_bytes,
        });
        Ok(())
    }
}

impl Call {
    fn has_handler(&self) -> bool {
        !self.receiving.is_open() && self.sending.is_open()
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
        let id = CallId(header.call);
        if id <= self.last_seen {
            return Err(violation("its call ids do not rise"));
        }
        self.last_seen = id;
        if self.draining {
            // GOODBYE has told the caller that this one never runs.
            return Ok(None);
        }
        match self.try_admit(link, header, arrived) {
            Ok(mut whole) => {
                let call = Call {
                    receiving: ReceiveHalf::new(None),
                    sending: SendHalf::default(),
                    charge: whole.split(ANSWER_BYTES + HANDLER_BYTES),
                    deadline: None,
                    timer: None,
                };
                self.calls.insert(Key(id.0), Box::new(call));
                self.open += 1;
                Ok(Some(whole))
            }
            Err(refusal) => self.refuse(link, id, &refusal).map(|()| None),
        }
    }

    fn message(
        &mut self,
        link: &mut Link,
        now: Instant,
        header: Header,
        buffer: Buffer,
    ) -> Result<(), Failure> {
        self.start(link, now, header, buffer).or_else(|refusal| {
            self.abandon(link, Key(header.call));
            self.refuse(link, CallId(header.call), &refusal)
        })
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
        if header.kind == Kind::Cancel {
            self.tell_handler(AnswererEvent::Cancelled, key);
            self.abandon(link, key);
            return Ok(());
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
        self.change_sending(link, now, key, |sending, link| {
            sending.send(&mut link.scheduler, key, message);
        });
    }

    fn interrupt(&mut self, link: &mut Link, key: Key, failure: &Failure) {
        self.tell_handler(AnswererEvent::Failed, key);
        self.fail(link, key, failure, Flags::NONE, None);
    }

    fn is_open(&self, id: CallId) -> Result<bool, Failure> {
        if id > self.last_seen {
            return Err(violation("it sent a frame for a call that it never opened"));
        }
        Ok(self.calls.get(Key(id.0)).is_some_and(|call| call.sending.is_open()))
    }

    fn goodbye(&mut self, _: &mut Link, _: &Goodbye) -> bool {
        false
    }

    fn expired(&mut self, link: &mut Link, now: Instant, key: Key) {
        let Some(call) = self.calls.get(key) else { return };
        let message = match call.deadline {
            Some(deadline) if deadline <= now => {
                "the call timed out on the node; allow it more time".to_owned()
            }
            _ => format!(
                "the stream got no credit for {:?}; read it sooner, or raise the node's \
                 credit_timeout",
                link.config.credit_timeout
            ),
        };
        self.events.push(AnswererEvent::Failed(key));
        // Ahead of all messages, and so at once for one that is unfinished.
        let failure = encode_control(&Failure::temporary(Code::TIMED_OUT, message)).into_bytes();
        link.control.push(Kind::Failure, Flags::NONE, CallId(key.0), &failure);
        if let Some(charge) = self.abandon(link, key) {
            link.control.keep(charge);
        }
    }

    fn closed(&mut self, _: &mut Link, _: &Failure) -> CallId {
        let calls = mem::take(&mut self.calls);
        let started = calls.iter().filter(|(_, call)| call.has_handler());
        self.events.extend(started.map(|(key, _)| AnswererEvent::Cancelled(key)));
        self.open = 0;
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

/// The terms that a request asks for. Whether it gets them is known only once its head is read.
fn claim_of(header: Header) -> Admission {
    match header.flags.contains(Flags::ESSENTIAL) {
        true => Admission::Essential.for_message(header.message_bytes()),
        false => Admission::Ordinary,
    }
}
