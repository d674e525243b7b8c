//! The methods on a call's sending half that the caller and the listener share.

use std::time::Instant;

use super::common::Phase;
use super::framer::Outgoing;
use super::send_half::SendHalf;
use super::{Connection, Key, Side, check_length};
use crate::failure::Failure;
use crate::frame::{Flags, Kind};
use crate::send_budget::{PeerReading, Room};
use crate::wire::Payload;

/// Whether a call can take its next message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendStatus {
    /// The next message may be [sent](Connection::send).
    Ready,
    /// The call must wait, because its queue is full or a message lacks credit.
    Blocked,
    /// The call has sent its last message, or has ended.
    Closed,
}

impl<S: Side> Connection<S> {
    pub fn send_status(&self, key: Key) -> SendStatus {
        match self.side.sending(key) {
            Some(sending) if sending.has_room() => SendStatus::Ready,
            Some(sending) if sending.is_open() => SendStatus::Blocked,
            _ => SendStatus::Closed,
        }
    }

    /// Whether a message of this length could go without waiting for credit.
    pub fn has_credit_for(&self, key: Key, bytes: usize) -> bool {
        self.side.sending(key).is_some_and(|sending| sending.has_credit_for(bytes))
    }

    pub fn waits_for_credit(&self, key: Key) -> bool {
        self.side.sending(key).is_some_and(SendHalf::is_blocked)
    }

    /// Sends a CHUNK or the REPLY of a call that has room, now or when its credit covers it.
    pub fn send(
        &mut self,
        now: Instant,
        key: Key,
        kind: Kind,
        payload: Payload,
        room: Option<Room>,
    ) {
        let what = if S::IS_CALLER { "a chunk" } else { "an answer" };
        if let Err(failure) =
            check_length(what, payload.len(), self.common.peer_max_message_bytes())
        {
            return self.interrupt(key, &failure);
        }
        let message = Outgoing::new(kind, Flags::NONE, payload).in_room(room);
        self.side.send(&mut self.common, now, key, message);
    }

    /// Fails a call on both nodes, although its handler or its reader may still be at work.
    pub fn interrupt(&mut self, key: Key, failure: &Failure) {
        self.side.interrupt(&mut self.common, key, failure);
    }

    pub fn peer_reading(&self) -> PeerReading {
        let has_stopped_reading = self.common.writing.peer_has_stopped();
        PeerReading { has_stopped_reading, answered_ping: self.common.answered_ping }
    }

    /// Sends a PING behind all that is in a batch by now. Tokens must rise.
    pub fn ping(&mut self, token: u64) {
        if matches!(self.common.phase, Phase::Open) {
            self.common.ping(token);
        }
    }
}
