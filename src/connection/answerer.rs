//! The side that listened: it admits or refuses requests, and sends answers within their credit.

use std::mem;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use byteorder::{BigEndian, ByteOrder};
use bytes::Bytes;

use super::inbound::Buffer;
use super::link::{Link, Phase, encode_control};
use super::outbox::{LANE_ROOM_BYTES, Outgoing};
use super::{
    Config, Connection, IdMap, Key, MESSAGE_BYTES, Side, check_length, handshake, is_essential,
    violation, whole_message_class,
};
use crate::breaker::{Charged, Class, Reservation};
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Goodbye, Header, Kind, RequestHead};
use crate::util::after;
use crate::wire::{Payload, Reader};

/// What a call costs until its answer is written: its state here, and a small answer.
const ANSWER_BYTES: usize = 1024;

/// What a call costs until its handler has ended: the task, its context, and a small future.
pub const HANDLER_BYTES: usize = 1536;

/// Something that whoever runs the handlers must act on.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub enum AnswererEvent {
    /// Start a handler, and call [`Connection::handler_ended`] when it has really ended.
    Request(Incoming),
    /// Nobody wants this call's answer any more.
    Cancelled(u64),
    /// This call [has room](Connection::has_room) again.
    Room(u64),
}

/// A request that was admitted and has arrived.
#[derive(Debug)]
pub struct Incoming {
    pub call: u64,
    pub head: Charged<RequestHead>,
    pub body: Bytes,
    /// The charge for the buffer that the head and the body are slices of, if it may have to move.
    pub buffer_charge: Option<Arc<Mutex<Reservation>>>,
    pub deadline: Option<Instant>,
    /// If its caller holds it to be essential, what would have become of an ordinary call.
    pub essential: Option<Result<(), Failure>>,
    /// The handler's part of the call's cost.
    pub charge: Reservation,
    /// All that the call holds before its body is decoded.
    pub held_bytes: usize,
}

#[derive(Debug, Default)]
pub struct Answerer {
    /// From the first header until the last message is queued.
    calls: IdMap<Call>,
    last_seen: u64,
    last_started: u64,
    /// Handlers that have not ended, cancelled ones included.
    running: usize,
    draining: bool,
    moves_charges: bool,
    events: Vec<AnswererEvent>,
}

#[derive(Debug)]
struct Call {
    charge: Reservation,
    started: bool,
    deadline: Option<Instant>,
    timer: Option<Instant>,
    credit: Option<Box<Credit>>,
}

#[derive(Debug)]
struct Credit {
    sent: u64,
    limit: u64,
    /// The message for which NEED went out.
    blocked: Option<(Kind, Payload)>,
}

impl Connection<Answerer> {
    pub fn listen(config: Arc<Config>, now: Instant) -> Self {
        Self::new(config, now, Answerer::default())
    }

    /// Gives every request a [`Incoming::buffer_charge`]. Otherwise only essential ones have it.
    pub fn let_charges_move(&mut self) {
        self.side.moves_charges = true;
    }

    /// Whether the peer's HELLO is agreeable, and waits for [`Connection::accept`] or a close.
    pub fn awaits_accept(&self) -> bool {
        matches!(self.link.phase, Phase::Greeting { .. }) && self.link.terms.is_some()
    }

    pub fn accept(&mut self) {
        if self.awaits_accept() {
            let hello = handshake::hello(&self.link.config);
            self.link.say(Kind::Hello, &hello);
            self.link.phase = Phase::Open;
        }
    }

    /// Takes no more calls, and closes once those that it has are answered.
    pub fn drain(&mut self) {
        let reason = Failure::temporary(Code::DRAINING, "the node is shutting down; use another");
        if !matches!(self.link.phase, Phase::Open) {
            self.close(reason);
        } else if !mem::replace(&mut self.side.draining, true) {
            self.link.say(Kind::Goodbye, &Goodbye { last_call: self.side.last_seen, reason });
        }
    }

    /// Whether closing would interrupt nothing.
    pub fn is_idle(&self) -> bool {
        self.side.calls.is_empty() && !self.link.outbox.has_messages() && !self.link.is_writing
    }

    pub fn has_events(&self) -> bool {
        !(self.side.events.is_empty() && self.link.outbox.relieved.is_empty())
    }

    pub fn take_events(&mut self) -> Vec<AnswererEvent> {
        for call in mem::take(&mut self.link.outbox.relieved) {
            self.side.events.push(AnswererEvent::Room(call));
        }
        mem::take(&mut self.side.events)
    }

    /// Whether the call may [send](Connection::send), or `None` if it has ended.
    pub fn has_room(&self, call: u64) -> Option<bool> {
        let Some(credit) = &self.side.calls.get(call)?.credit else { return Some(true) };
        Some(credit.blocked.is_none() && self.link.outbox.lane_bytes(call) <= LANE_ROOM_BYTES)
    }

    /// Whether so many replies wait to be written that no handler should start.
    pub fn is_send_queue_full(&self) -> bool {
        self.link.outbox.weight >= self.link.config.send_queue_bytes
    }

    /// Sends a CHUNK or the REPLY of a call that has room, now or when its credit covers it.
    pub fn send(&mut self, now: Instant, id: u64, kind: Kind, payload: Payload) {
        let (link, side) = (&mut self.link, &mut self.side);
        if let Err(failure) =
            check_length("an answer", payload.len(), link.peer_max_message_bytes())
        {
            side.cancelled(id);
            return self.fail(id, &failure, false);
        }
        let Some(call) = side.calls.get_mut(id) else { return };
        match &mut call.credit {
            Some(credit) if credit.offset_after(&payload) > credit.limit => {
                let mut need = Payload::default();
                need.put_slice(&credit.offset_after(&payload).to_be_bytes());
                link.send(id, Outgoing::new(Kind::Need, Flags::NONE, need));
                credit.blocked = Some((kind, payload));
                let due = after(now, link.config.credit_timeout);
                link.timers.set(
                    id,
                    &mut call.timer,
                    Some(call.deadline.map_or(due, |d| d.min(due))),
                );
            }
            _ => side.queue(link, id, Outgoing::new(kind, Flags::NONE, payload)),
        }
    }

    /// Ends a call with a failure, behind the chunks that are queued. It needs no credit.
    pub fn fail(&mut self, id: u64, failure: &Failure, never_ran: bool) {
        let flags = Flags::NEVER_RAN.when(never_ran);
        let message = Outgoing::new(Kind::Failure, flags, encode_control(failure));
        self.side.queue(&mut self.link, id, message);
    }

    pub fn handler_ended(&mut self) {
        self.side.running -= 1;
    }
}

impl Credit {
    fn offset_after(&self, payload: &Payload) -> u64 {
        self.sent.saturating_add((payload.len() + MESSAGE_BYTES) as u64)
    }
}

impl Answerer {
    /// Hands a message to the outbox. The last one takes the call's charge with it.
    fn queue(&mut self, link: &mut Link, id: u64, mut message: Outgoing) {
        if message.kind == Kind::Chunk {
            let Some(credit) = self.calls.get_mut(id).and_then(|call| call.credit.as_mut()) else {
                return;
            };
            credit.sent = credit.offset_after(&message.payload);
        } else {
            let Some(mut call) = self.calls.remove(id) else { return };
            link.timers.set(id, &mut call.timer, None);
            message.charge = Some(call.charge);
            message.weight = message.payload.len().min(link.config.send_queue_bytes.div_ceil(8));
        }
        link.send(id, message);
    }

    /// Tells the handler, if the call has one.
    fn cancelled(&mut self, id: u64) {
        if self.calls.get(id).is_some_and(|call| call.started) {
            self.events.push(AnswererEvent::Cancelled(id));
        }
    }

    /// Drops a call with all that it was receiving or sending.
    fn abandon(&mut self, link: &mut Link, id: u64) {
        self.cancelled(id);
        if let Some(mut call) = self.calls.remove(id) {
            link.timers.set(id, &mut call.timer, None);
        }
        link.inbound.discard(id);
        link.outbox.abandon(id);
    }

    fn try_admit(
        &self,
        link: &Link,
        header: Header,
        arrived: bool,
    ) -> Result<Reservation, Failure> {
        let config = &link.config;
        let bytes = header.message_bytes();
        check_length("the request", bytes, config.max_message_bytes)?;
        let class = whole_message_class(header, is_essential(header), arrived);
        if class != Class::Essential {
            self.check_capacity(link, self.calls.len())?;
        }
        let cost = bytes + MESSAGE_BYTES + ANSWER_BYTES + HANDLER_BYTES;
        config.budget.reserve(class, cost, 0).map_err(|trip| Failure::tripped("the request", &trip))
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
        if link.peer_stopped_reading() {
            let message = "the caller is not reading its answers; retry when it has caught up";
            return Err(Failure::temporary(Code::OVER_BUDGET, message));
        }
        Ok(())
    }

    fn acknowledge(&mut self, link: &mut Link, id: u64, offset: u64) -> Result<(), Failure> {
        let Some(call) = self.calls.get_mut(id) else { return Ok(()) };
        let Some(credit) = call.credit.as_mut().filter(|credit| offset >= credit.limit) else {
            return Err(violation("it sent an ACK that goes back, or for a call without credit"));
        };
        credit.limit = offset;
        let covered =
            matches!(&credit.blocked, Some((_, payload)) if credit.offset_after(payload) <= offset);
        if let Some((kind, payload)) = credit.blocked.take_if(|_| covered) {
            link.timers.set(id, &mut call.timer, call.deadline);
            self.queue(link, id, Outgoing::new(kind, Flags::NONE, payload));
            if link.outbox.lane_bytes(id) <= LANE_ROOM_BYTES {
                self.events.push(AnswererEvent::Room(id));
            }
        }
        Ok(())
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
        if header.call <= self.last_seen {
            return Err(violation("its call ids do not rise"));
        }
        self.last_seen = header.call;
        if self.draining {
            // GOODBYE has told the caller that this one never runs.
            return Ok(None);
        }
        match self.try_admit(link, header, arrived) {
            Ok(mut whole) => {
                let charge = whole.split(ANSWER_BYTES + HANDLER_BYTES);
                let call =
                    Call { charge, started: false, deadline: None, timer: None, credit: None };
                self.calls.insert(header.call, call);
                Ok(Some(whole))
            }
            Err(refusal) => {
                fail_at_once(link, header.call, &refusal, Flags::NEVER_RAN);
                Ok(None)
            }
        }
    }

    fn message(&mut self, link: &mut Link, now: Instant, header: Header, buffer: Buffer) {
        let (bytes, buffer_charge) = if self.moves_charges || is_essential(header) {
            let (bytes, charge) = buffer.into_movable();
            (bytes, Some(charge))
        } else {
            (Bytes::from_owner(buffer), None)
        };
        let id = header.call;
        let class = whole_message_class(header, is_essential(header), true);
        let essential = (class == Class::Essential)
            .then(|| self.check_capacity(link, self.calls.len().saturating_sub(1)));
        let Some(call) = self.calls.get_mut(id) else { return };
        let held_bytes = bytes.len() + MESSAGE_BYTES + call.charge.bytes();
        let config = &link.config;
        let reader = Reader::new(&bytes, link.versions(), Some(&config.budget));
        let (head, body) = match reader.received(config.max_depth, class, held_bytes).split() {
            Ok(parts) => parts,
            Err(error) => {
                self.abandon(link, id);
                let failure = Failure::undecodable("the request's head", &error);
                return fail_at_once(link, id, &failure, Flags::NEVER_RAN);
            }
        };
        let RequestHead { timeout_ms, stream, .. } = *head;
        let deadline = timeout_ms.map(|ms| after(now, Duration::from_millis(ms)));
        link.timers.set(id, &mut call.timer, deadline);
        call.deadline = deadline;
        call.started = true;
        call.credit =
            stream.map(|terms| Box::new(Credit { sent: 0, limit: terms.credit, blocked: None }));
        self.running += 1;
        self.last_started = self.last_started.max(id);
        self.events.push(AnswererEvent::Request(Incoming {
            call: id,
            head,
            body,
            buffer_charge,
            deadline,
            essential,
            charge: call.charge.split(HANDLER_BYTES),
            held_bytes,
        }));
    }

    fn control(&mut self, link: &mut Link, header: Header, body: &[u8]) -> Result<(), Failure> {
        self.is_open(header.call)?;
        if header.kind == Kind::Ack {
            return self.acknowledge(link, header.call, BigEndian::read_u64(body));
        }
        self.abandon(link, header.call);
        Ok(())
    }

    fn is_open(&self, call: u64) -> Result<bool, Failure> {
        if call > self.last_seen {
            return Err(violation("it sent a frame for a call that it never opened"));
        }
        Ok(self.calls.get(call).is_some())
    }

    fn goodbye(&mut self, _: &mut Link, _: &Goodbye) -> bool {
        false
    }

    fn expired(&mut self, link: &mut Link, now: Instant, id: Key) {
        let Some(call) = self.calls.get(id) else { return };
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
        self.abandon(link, id);
        fail_at_once(link, id, &Failure::temporary(Code::TIMED_OUT, message), Flags::NONE);
    }

    fn closed(&mut self, _: &mut Link, _: &Failure) -> u64 {
        let calls = mem::take(&mut self.calls);
        let started = calls.iter().filter(|(_, call)| call.started);
        self.events.extend(started.map(|(id, _)| AnswererEvent::Cancelled(id)));
        self.last_started
    }

    fn call_id(&mut self, key: Key) -> u64 {
        key
    }

    fn is_drained(&self, link: &Link) -> bool {
        self.draining && self.calls.is_empty() && !link.outbox.has_messages()
    }
}

fn fail_at_once(link: &mut Link, id: u64, failure: &Failure, flags: Flags) {
    link.outbox.push_control(Kind::Failure, flags, id, &encode_control(failure).into_bytes());
}
