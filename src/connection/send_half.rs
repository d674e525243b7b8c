//! The half of a call that sends: its queue of messages, and the credit that it has been given.
//!
//! ```text
//!                  no credit for the next message: NEED
//!           Open ────────────────────────────────────────▶ Blocked
//!            │   ◀────────────────────────────────────────    │
//!            │             an ACK covers it                   │ a failure, or an ACK
//!            │ the last message is queued                     │ that covers the last message
//!            ▼                                                │
//!          Ending ◀───────────────────────────────────────────┘
//!            │ its last frame is taken, or the call is abandoned in any state
//!            ▼
//!           Done
//! ```

use std::collections::VecDeque;
use std::mem;

use super::compression::CallCompression;
use super::framer::{Outgoing, Transmit};
use super::scheduler::{Scheduler, TurnTicket};
use super::{CallId, Key, MESSAGE_BYTES, violation};
use crate::breaker::Priority;
use crate::failure::Failure;
use crate::frame::{Flags, Kind};
use crate::send_budget::Need;
use crate::wire::Payload;

/// A stream's producer may go on while its call has no more than this queued.
const QUEUE_ROOM_BYTES: usize = 32 << 10;

#[derive(Debug, Default)]
pub struct SendHalf {
    state: State,
    pub(super) priority: Priority,
    pub(super) compression: CallCompression,
    credit: Option<Credit>,
    /// The queue's front stands apart, so that a call with one message allocates nothing.
    first: Option<Outgoing>,
    later: VecDeque<Outgoing>,
    queued_bytes: usize,
    /// The call's place in the scheduler, which it has exactly while anything is queued.
    ticket: Option<TurnTicket>,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Open,
    Blocked(Box<Blocked>),
    Ending,
    Done,
}

#[derive(Debug)]
struct Blocked {
    message: Outgoing,
    /// Whether the stream has been ended meanwhile, so that an END must follow the message.
    is_followed_by_end: bool,
}

/// Offsets, which count each message as its length plus [`MESSAGE_BYTES`].
#[derive(Clone, Copy, Debug)]
struct Credit {
    sent: u64,
    limit: u64,
}

impl Credit {
    fn offset_after(&self, bytes: usize) -> u64 {
        self.sent.saturating_add(bytes.saturating_add(MESSAGE_BYTES) as u64)
    }
}

impl SendHalf {
    /// Has all messages from now on travel under credit, which starts at `limit`.
    pub(super) fn limit_to(&mut self, limit: u64) {
        self.credit = Some(Credit { sent: 0, limit });
    }

    pub(super) fn new(priority: Priority) -> Self {
        Self { priority, ..Self::default() }
    }

    /// Whether the last message is yet to be queued.
    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open | State::Blocked(_))
    }

    pub(super) fn is_blocked(&self) -> bool {
        matches!(self.state, State::Blocked(_))
    }

    pub(super) fn has_queued(&self) -> bool {
        self.first.is_some()
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// Whether the next message may be [sent](SendHalf::send).
    pub(super) fn has_room(&self) -> bool {
        matches!(self.state, State::Open) && self.queued_bytes <= QUEUE_ROOM_BYTES
    }

    /// Whether a message of this length could go without waiting for credit.
    pub(super) fn has_credit_for(&self, bytes: usize) -> bool {
        self.credit.is_none_or(|credit| credit.offset_after(bytes) <= credit.limit)
    }

    /// Queues a message, or keeps it and asks for credit.
    #[inline]
    pub(super) fn send(&mut self, scheduler: &mut Scheduler, key: Key, message: Outgoing) {
        let is_covered = self.has_credit_for(message.whole_bytes);
        match (&self.state, &mut self.credit) {
            (State::Open, Some(credit)) if !is_covered => {
                scheduler.credit_waits += 1;
                let mut need = Payload::default();
                need.put_slice(&credit.offset_after(message.whole_bytes).to_be_bytes());
                self.push(scheduler, key, Outgoing::new(Kind::Need, Flags::NONE, need));
                message.room.iter().for_each(|room| room.block(key.0, Need::Queued));
                self.block(message);
            }
            (State::Open, Some(credit)) => {
                credit.sent = credit.offset_after(message.whole_bytes);
                self.push(scheduler, key, message);
            }
            (State::Open, None) if message.kind != Kind::Chunk => {
                self.push(scheduler, key, message)
            }
            _ => {}
        }
    }

    /// Keeps a message until an ACK covers it. The peer must have been told how long it is.
    pub(super) fn block(&mut self, message: Outgoing) {
        self.state = State::Blocked(Box::new(Blocked { message, is_followed_by_end: false }));
    }

    /// Ends a caller's stream behind all its chunks. That needs no credit.
    pub(super) fn end_stream(&mut self, scheduler: &mut Scheduler, key: Key) {
        match &mut self.state {
            State::Open => {
                self.push(scheduler, key, Outgoing::new(Kind::End, Flags::NONE, Payload::default()))
            }
            State::Blocked(blocked) => blocked.is_followed_by_end = true,
            State::Ending | State::Done => {}
        }
    }

    /// Ends the half with a FAILURE, behind what is queued. It needs no credit, and takes the place
    /// of a message that waits for some.
    pub(super) fn fail(&mut self, scheduler: &mut Scheduler, key: Key, failure: Outgoing) {
        if self.is_open() {
            self.push(scheduler, key, failure);
        }
    }

    /// Takes an ACK.
    pub(super) fn acknowledge(
        &mut self,
        scheduler: &mut Scheduler,
        key: Key,
        offset: u64,
    ) -> Result<(), Failure> {
        let Some(credit) = self.credit.as_mut().filter(|credit| offset >= credit.limit) else {
            return Err(violation("it sent an ACK that goes back, or for a call without credit"));
        };
        credit.limit = offset;
        match mem::take(&mut self.state) {
            State::Blocked(blocked) if self.has_credit_for(blocked.message.whole_bytes) => {
                let Blocked { message, is_followed_by_end } = *blocked;
                message.room.iter().for_each(|room| room.unblock());
                self.send(scheduler, key, message);
                if is_followed_by_end {
                    self.end_stream(scheduler, key);
                }
            }
            unchanged => self.state = unchanged,
        }
        Ok(())
    }

    /// Takes the turn that the scheduler has just given this call.
    #[inline]
    pub(super) fn write_frame(
        &mut self,
        scheduler: &mut Scheduler,
        (key, id): (Key, CallId),
        batch: &mut Transmit,
    ) {
        let message = self.first.as_mut().expect("only a call with something queued has a turn");
        let length = batch.push_frame(id, message, scheduler.limits.frame_bytes, self.compression);
        scheduler.end_turn(length);
        self.queued_bytes -= length;
        if message.payload.is_empty() {
            if let (State::Blocked(blocked), true) = (&self.state, self.later.is_empty()) {
                // That was its NEED.
                blocked.message.room.iter().for_each(|room| room.block(key.0, Need::Written));
            }
            self.queued_bytes -= MESSAGE_BYTES;
            self.first = self.later.pop_front();
            if self.later.is_empty() {
                self.later = VecDeque::new();
            }
        }
        self.ticket = self.first.as_ref().map(|next| scheduler.push(key, self.priority, next));
        debug_assert_eq!(self.first.is_none(), self.queued_bytes == 0);
        if self.first.is_none() && matches!(self.state, State::Ending) {
            self.state = State::Done;
        }
    }

    /// Drops all that is not yet in a batch.
    pub(super) fn abandon(&mut self, scheduler: &mut Scheduler) {
        if let Some(ticket) = self.ticket {
            scheduler.remove(self.priority, ticket);
        }
        if !self.is_done() {
            *self = Self { state: State::Done, ..Self::new(self.priority) };
        }
    }

    #[inline]
    fn push(&mut self, scheduler: &mut Scheduler, key: Key, message: Outgoing) {
        if message.is_last {
            self.state = State::Ending;
        }
        self.queued_bytes += message.whole_bytes + MESSAGE_BYTES;
        if self.first.is_some() {
            return self.later.push_back(message);
        }
        self.ticket = Some(scheduler.push(key, self.priority, &message));
        self.first = Some(message);
    }
}
