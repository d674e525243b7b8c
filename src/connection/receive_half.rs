//! The half of a call that receives: the credit that it gives, and what has come and is not yet read.
//!
//! ```text
//!     Whole ───────────────┐
//!                          │ the last message has come,        it is read, after
//!                          │ or the call has failed            all the chunks
//!                          ├─────────────────────────▶ Ended ───────────────────▶ Done
//!     UnderCredit ─────────┘
//!       ▲       │ CHUNK, NEED
//!       └───────┘
//! ```

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use bytes::Bytes;

use super::common::CommonState;
use super::window::Window;
use super::{MESSAGE_BYTES, violation};
use crate::breaker::Reservation;
use crate::failure::{Code, Failure};
use crate::frame::{Header, Kind};

/// What a call has for its reader. A reply or a failure is its last, and on a listener the caller's
/// END reads as an empty reply.
#[derive(Debug)]
pub enum Received {
    Chunk(Bytes),
    Reply(Bytes),
    Failed(Failure),
    /// Nothing, until the connection lists the call as ready.
    Pending,
    /// The sender is blocked. Queue for this many bytes, and then grant them.
    Wants(usize),
}

impl Received {
    pub(super) fn after_the_end() -> Self {
        Self::Failed(Failure::permanent(Code::CANCELLED, "the call has ended"))
    }
}

#[derive(Debug)]
pub(super) struct ReceiveHalf {
    state: State,
    chunks: VecDeque<Bytes>,
}

#[derive(Debug)]
enum State {
    /// One message is due, which the budget admits whole or not at all.
    Whole,
    UnderCredit(Box<Window>),
    Ended(Result<Bytes, Failure>),
    Done,
}

impl ReceiveHalf {
    pub(super) fn new(window: Option<Window>) -> Self {
        let state = window.map_or(State::Whole, |window| State::UnderCredit(Box::new(window)));
        Self { state, chunks: VecDeque::new() }
    }

    pub(super) fn window(&mut self) -> Option<&mut Window> {
        match &mut self.state {
            State::UnderCredit(window) => Some(window),
            _ => None,
        }
    }

    /// Whether the reader has read all that has come, and the sender waits for credit.
    pub(super) fn is_stalled_on_credit(&self) -> bool {
        self.chunks.is_empty()
            && matches!(&self.state, State::UnderCredit(window) if window.has_need())
    }

    /// The failure that ended the call, until it has been read.
    pub(super) fn failure(&self) -> Option<&Failure> {
        match &self.state {
            State::Ended(Err(failure)) => Some(failure),
            _ => None,
        }
    }

    /// Whether more is to come.
    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Whole | State::UnderCredit(_))
    }

    /// A message begins. Returns the credit that pays for it, or `None` if the budget must.
    pub(super) fn admit(&mut self, header: Header) -> Result<Option<Reservation>, Failure> {
        match &mut self.state {
            State::UnderCredit(window) => {
                window.admit(header.message_bytes().saturating_add(MESSAGE_BYTES)).map(Some)
            }
            _ if header.kind == Kind::Chunk => {
                Err(violation("it sent a CHUNK for a call that is not a stream"))
            }
            _ => Ok(None),
        }
    }

    /// Returns whether the reader had nothing before.
    pub(super) fn push_chunk(&mut self, chunk: Bytes) -> bool {
        self.chunks.push_back(chunk);
        self.chunks.len() == 1
    }

    /// Takes a NEED. Returns the length of the blocked message, unless an ACK crossed with it.
    pub(super) fn note_need(&mut self, offset: u64) -> Result<Option<usize>, Failure> {
        let State::UnderCredit(window) = &mut self.state else {
            return Err(violation("it sent NEED for a call that is not a stream"));
        };
        Ok(window.note_need(offset)?.map(|cost| cost.saturating_sub(MESSAGE_BYTES)))
    }

    /// Gives back the unused credit. The reader still gets the chunks that came before.
    pub(super) fn end(&mut self, end: Result<Bytes, Failure>) {
        debug_assert!(self.is_open());
        self.state = State::Ended(end);
    }

    /// Drops all that has come, and gives back the unused credit.
    pub(super) fn abandon(&mut self) {
        *self = Self { state: State::Done, chunks: VecDeque::new() };
    }

    /// Takes the next message, and returns with it the offset of an ACK if one is due. Asking is
    /// what tells the half that its reader waits.
    pub(super) fn read(
        &mut self,
        common: &mut CommonState,
        now: impl FnOnce() -> Instant,
    ) -> (Received, Option<u64>) {
        if let Some(chunk) = self.chunks.pop_front() {
            if self.chunks.is_empty() {
                self.chunks.shrink_to(4);
            }
            let State::UnderCredit(window) = &mut self.state else {
                return (Received::Chunk(chunk), None);
            };
            let ack = window
                .consume(common, now(), chunk.len() + MESSAGE_BYTES)
                .then(|| window.granted());
            return (Received::Chunk(chunk), ack);
        }
        let received = match &mut self.state {
            State::Whole => Received::Pending,
            State::UnderCredit(window) => {
                window.note_reader_waiting().map_or(Received::Pending, Received::Wants)
            }
            State::Ended(_) | State::Done => match mem::replace(&mut self.state, State::Done) {
                State::Ended(end) => end.map_or_else(Received::Failed, Received::Reply),
                _ => Received::after_the_end(),
            },
        };
        (received, None)
    }

    /// Hands over what [`Received::Wants`] asked for. Returns the offset to ACK.
    pub(super) fn grant(&mut self, whole_message: Reservation) -> Option<u64> {
        let window = self.window()?;
        window.grant(whole_message);
        Some(window.granted())
    }
}
