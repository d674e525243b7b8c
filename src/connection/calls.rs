//! What the owner of a call can do with its sending half, whichever end it is on.

use std::time::Instant;

use super::framer::Outgoing;
use super::link::Phase;
use super::send_half::SendHalf;
use super::{Connection, Key, Side, check_length};
use crate::failure::Failure;
use crate::frame::{Flags, Kind};
use crate::send_budget::{PeerReading, Room};
use crate::wire::Payload;

impl<S: Side> Connection<S> {
    /// Whether the call may [send](Connection::send), or `None` if it never may again.
    pub fn has_room(&self, key: Key) -> Option<bool> {
        let sending = self.side.sending(key)?;
        sending.is_open().then(|| sending.has_room())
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
        let what = if S::DIALS { "a chunk" } else { "an answer" };
        if let Err(failure) = check_length(what, payload.len(), self.link.peer_max_message_bytes())
        {
            return self.interrupt(key, &failure);
        }
        let message = Outgoing::new(kind, Flags::NONE, payload).in_room(room);
        self.side.send(&mut self.link, now, key, message);
    }

    /// Fails a call on both nodes, although its handler or its reader may still be at work.
    pub fn interrupt(&mut self, key: Key, failure: &Failure) {
        self.side.interrupt(&mut self.link, key, failure);
    }

    pub fn peer_state(&self) -> PeerReading {
        let has_stopped_reading = self.link.writing.peer_has_stopped();
        PeerReading { has_stopped_reading, answered_ping: self.link.answered_ping }
    }

    /// Sends a PING behind all that is in a batch by now. Tokens must rise.
    pub fn ping(&mut self, token: u64) {
        if matches!(self.link.phase, Phase::Open) {
            self.link.control.push_ping(token);
        }
    }
}
