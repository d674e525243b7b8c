//! What a caller sends under its listener's credit: a request's body that waits for room, and the
//! chunks of its stream.
//!
//! ```text
//!             the body is read            the handler starts: ACK           END
//!     Body ─────────────────────▶ Shut ───────────────────────────▶ Open ─────────▶ Ended
//!       │                          │                                 │               │
//!       └──────────────────────────┴──── the call ends, or wants no more ────────────┴─▶ Stopped
//! ```

use std::time::Instant;

use bytes::Bytes;

use super::promises::HeldBackTicket;
use super::{Listener, ListenerEvent};
use crate::breaker::{Breaker, Class, Priority, Reservation, Trip};
use crate::connection::buffer::Buffer;
use crate::connection::common::CommonState;
use crate::connection::receive_half::ReceiveHalf;
use crate::connection::window::Window;
use crate::connection::{
    CallId, Config, Connection, Key, MESSAGE_BYTES, Received, Side, StreamOptions, check_length,
    violation,
};
use crate::failure::Failure;
use crate::frame::{Flags, Header, Kind, RequestHead};
use crate::util::after;

/// What a call costs more if it sends under credit: this state, and its place in the queue.
pub(super) const INTAKE_BYTES: usize = 1024;

#[derive(Debug)]
pub(super) struct Intake {
    stage: Stage,
    receiving: ReceiveHalf,
    promise: Option<Promise>,
    held_back: Option<HeldBackTicket>,
    _charge: Reservation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Body { has_chunks: bool },
    Shut,
    Open,
    Ended,
    Stopped,
}

/// Room that the queue has given for one message, which the caller has said that it has ready.
#[derive(Debug)]
struct Promise {
    cost: usize,
    /// Whether the message has begun to arrive. From then on, the deframer's arrival clock watches
    /// it.
    has_begun: bool,
    /// By `due`, the connection must have carried something since it had `carried_bytes`.
    due: Instant,
    carried_bytes: u64,
    /// However busy the connection is, the room is not kept beyond this.
    ends: Instant,
}

impl Intake {
    /// Returns `None` for a call that has sent all that it has.
    #[inline]
    pub(super) fn for_request(
        budget: &Breaker,
        cost: usize,
        head: &RequestHead,
        priority: Priority,
    ) -> Result<Option<Box<Self>>, Trip> {
        let has_chunks = head.upload.is_some_and(|upload| !upload.has_ended);
        let stage = match head.waiting_bytes {
            Some(_) => Stage::Body { has_chunks },
            None if has_chunks => Stage::Shut,
            None => return Ok(None),
        };
        let class = if priority == Priority::Urgent { Class::Urgent } else { Class::Intake };
        let charge = budget.reserve(class, cost, 0)?;
        let mut window = Window::shut(budget, priority);
        if let Some(bytes) = head.waiting_bytes {
            let needed = window.note_need(u64::from(bytes) + MESSAGE_BYTES as u64);
            debug_assert!(needed.is_ok());
        }
        let receiving = ReceiveHalf::new(Some(window));
        Ok(Some(Box::new(Self {
            stage,
            receiving,
            promise: None,
            held_back: None,
            _charge: charge,
        })))
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stage == Stage::Stopped
    }

    pub(super) fn promise_due(&self) -> Option<Instant> {
        let promise = self.promise.as_ref().filter(|promise| !promise.has_begun)?;
        Some(promise.due.min(promise.ends))
    }

    /// Handles a promised message that is overdue. Returns whether the promise goes on, which it
    /// does if the link has been too busy for the caller to be blamed.
    pub(super) fn renew_promise(&mut self, common: &CommonState, now: Instant) -> bool {
        let Some(promise) = self.promise.as_mut().filter(|promise| !promise.has_begun) else {
            return true;
        };
        let carried = common.carried_bytes - promise.carried_bytes;
        (promise.due, promise.carried_bytes) =
            (after(now, common.config.write_timeout), common.carried_bytes);
        let was_busy =
            carried >= common.config.min_arrival_bytes as u64 || !common.writing.is_idle();
        was_busy && now < promise.ends
    }
}

impl Connection<Listener> {
    /// Tells the caller that its handler has started, and gives its chunks their first credit.
    pub fn open_intake(&mut self, now: Instant, key: Key, budget: &Breaker) {
        let intake = self.side.calls.get_mut(key).and_then(|call| call.intake.as_mut());
        let Some(intake) = intake.filter(|intake| intake.stage == Stage::Shut) else { return };
        let Some(window) = intake.receiving.window() else { return };
        let Config { window_bytes, chunk_bytes, .. } = *self.common.config;
        let sizing = self.common.config.sizing(self.common.learned_window.bytes(now));
        window.open(budget, StreamOptions { window_bytes, chunk_bytes, sizing }, chunk_bytes);
        self.common.control.push_ack(CallId(key.0), window.granted());
        intake.stage = Stage::Open;
    }

    /// Takes the caller's next message. Asking is what tells the connection that its reader waits.
    pub fn read(&mut self, now: impl FnOnce() -> Instant, key: Key) -> Received {
        let Some(call) = self.side.calls.get_mut(key) else { return Received::after_the_end() };
        let Some(intake) = &mut call.intake else { return Received::after_the_end() };
        let promises = self.side.promises.of(call.sending.priority);
        if intake.receiving.is_stalled_on_credit()
            && promises.holds_back(key, &mut intake.held_back)
        {
            return Received::Pending;
        }
        let (received, ack) = intake.receiving.read(&mut self.common, now);
        if let Some(offset) = ack {
            self.common.control.push_ack(CallId(key.0), offset);
        }
        match (intake.stage, &received) {
            (Stage::Body { has_chunks: true }, Received::Chunk(_)) => intake.stage = Stage::Shut,
            (Stage::Body { has_chunks: false }, Received::Chunk(_)) => call.intake = None,
            _ => {}
        }
        received
    }

    /// Hands over what [`Received::Wants`] asked for.
    pub fn grant(&mut self, now: Instant, key: Key, whole_message: Reservation) {
        let (common, cost) = (&mut self.common, whole_message.bytes());
        let Some(call) = self.side.calls.get_mut(key) else { return };
        let Some(intake) = &mut call.intake else { return };
        let Some(offset) = intake.receiving.grant(whole_message) else { return };
        common.control.push_ack(CallId(key.0), offset);
        intake.promise = Some(Promise {
            cost,
            has_begun: false,
            due: after(now, common.config.write_timeout),
            carried_bytes: common.carried_bytes,
            ends: after(now, common.config.credit_timeout.max(common.config.call_timeout)),
        });
        let promises = self.side.promises.of(call.sending.priority);
        promises.leave(intake.held_back.take());
        promises.promise(cost, common.config.budget.limit());
        call.set_timer(common, key);
    }

    /// Drops what the caller has sent, and tells it to send no more. The call goes on.
    pub fn decline_chunks(&mut self, key: Key) {
        self.side.decline_chunks(&mut self.common, key);
    }
}

impl Listener {
    pub(super) fn admit_chunk(&mut self, header: Header) -> Result<Option<Reservation>, Failure> {
        let Some(intake) = self.intake_for(header)? else { return Ok(None) };
        let cost = header.message_bytes().saturating_add(MESSAGE_BYTES);
        if intake.promise.as_ref().is_some_and(|promise| promise.cost != cost) {
            return Err(violation("it sent another message than the one that it wanted room for"));
        }
        intake.promise.iter_mut().for_each(|promise| promise.has_begun = true);
        intake.receiving.admit(header)
    }

    pub(super) fn take_chunk(&mut self, common: &mut CommonState, key: Key, buffer: Buffer) {
        // Those that were held back are woken before this call, which may want room again at once.
        self.end_promise(common, key);
        let intake = self.calls.get_mut(key).and_then(|call| call.intake.as_mut());
        if intake.is_some_and(|intake| intake.receiving.push_chunk(Bytes::from_owner(buffer))) {
            self.events.push(ListenerEvent::Readable(key));
        }
    }

    pub(super) fn take_need(
        &mut self,
        common: &mut CommonState,
        header: Header,
        offset: u64,
    ) -> Result<(), Failure> {
        let Some(intake) = self.intake_for(header)? else { return Ok(()) };
        let Some(bytes) = intake.receiving.note_need(offset)? else { return Ok(()) };
        if intake.promise.is_some() {
            return Err(violation("it sent NEED before the message that it had room for"));
        }
        let key = Key(header.call);
        match check_length("a chunk", bytes, common.config.max_message_bytes) {
            Ok(()) => self.events.push(ListenerEvent::Readable(key)),
            Err(refusal) => self.interrupt(common, key, &refusal),
        }
        Ok(())
    }

    pub(super) fn take_end(&mut self, common: &CommonState, header: Header) -> Result<(), Failure> {
        let Some(intake) = self.intake_for(header)? else { return Ok(()) };
        let has_need = intake.receiving.window().is_some_and(|window| window.has_need());
        if has_need || intake.promise.is_some() || common.deframer.is_receiving(CallId(header.call))
        {
            return Err(violation("it ended its stream without a chunk that it had announced"));
        }
        intake.stage = Stage::Ended;
        intake.receiving.end(Ok(Bytes::new()));
        self.events.push(ListenerEvent::Readable(Key(header.call)));
        Ok(())
    }

    pub(super) fn decline_chunks(&mut self, common: &mut CommonState, key: Key) {
        let intake = self.calls.get(key).and_then(|call| call.intake.as_ref());
        if intake.is_some_and(|intake| intake.stage == Stage::Open) {
            common.control.push(Kind::End, Flags::NONE, CallId(key.0), &[]);
        }
        self.stop_intake(common, key);
    }

    /// Frees all that the caller has sent or may send, and skips what is on its way.
    pub(super) fn stop_intake(&mut self, common: &mut CommonState, key: Key) {
        let Some(call) = self.calls.get_mut(key) else { return };
        let Some(intake) = call.intake.as_mut().filter(|intake| !intake.is_stopped()) else {
            return;
        };
        intake.stage = Stage::Stopped;
        intake.receiving.abandon();
        common.deframer.discard(CallId(key.0));
        self.promises.of(call.sending.priority).leave(intake.held_back.take());
        self.events.push(ListenerEvent::Readable(key));
        self.end_promise(common, key);
    }

    /// The intake that a CHUNK, NEED or END is for. It is `None` if the intake stopped while the
    /// frame was on its way.
    fn intake_for(&mut self, header: Header) -> Result<Option<&mut Intake>, Failure> {
        if !self.is_open(CallId(header.call))? {
            return Ok(None);
        }
        let intake = self.calls.get_mut(Key(header.call)).and_then(|call| call.intake.as_mut());
        let is_due = |intake: &&mut Box<Intake>| match intake.stage {
            Stage::Body { .. } => header.kind == Kind::Chunk,
            stage => stage == Stage::Open,
        };
        let unexpected =
            || violation(format_args!("it sent {} for a call that takes no chunks", header.kind));
        intake.filter(is_due).map(|intake| Some(&mut **intake)).ok_or_else(unexpected)
    }

    fn end_promise(&mut self, common: &mut CommonState, key: Key) {
        let Some(call) = self.calls.get_mut(key) else { return };
        let Some(promise) = call.intake.as_mut().and_then(|intake| intake.promise.take()) else {
            return;
        };
        if call.sending.is_open() {
            call.set_timer(common, key);
        }
        let may_go_on = self.promises.of(call.sending.priority).release(promise.cost);
        self.events.extend(may_go_on.map(ListenerEvent::Readable));
    }
}
