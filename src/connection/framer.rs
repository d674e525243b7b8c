//! Cuts messages into frames, and gathers frames into one write.

use std::mem;
use std::sync::Arc;

use super::CallId;
use crate::breaker::Reservation;
use crate::frame::{Flags, Header, Kind};
use crate::send_budget::Room;
use crate::wire::Payload;

/// What a call sends: a message, or a NEED, END or FAILURE that must stay behind the call's messages.
#[derive(Debug)]
pub struct Outgoing {
    /// The kind of the next frame, which is MORE once the message has begun.
    pub(super) kind: Kind,
    flags: Flags,
    /// What is not yet in a frame.
    pub(super) payload: Payload,
    pub(super) whole_bytes: usize,
    /// Whether its half sends nothing after it.
    pub(super) is_last: bool,
    /// Each batch that has a slice of the message keeps all of it in memory, and so shares this.
    pub(super) room: Option<Arc<Room>>,
}

impl Outgoing {
    pub(super) fn new(kind: Kind, flags: Flags, payload: Payload) -> Self {
        let is_last = matches!(kind, Kind::Reply | Kind::Failure | Kind::End);
        Self { kind, flags, whole_bytes: payload.len(), payload, is_last, room: None }
    }

    pub(super) fn last_if(self, is_last: bool) -> Self {
        Self { is_last, ..self }
    }

    pub(super) fn in_room(self, room: Option<Room>) -> Self {
        Self { room: room.map(Arc::new), ..self }
    }

    pub(super) fn has_begun(&self) -> bool {
        self.kind == Kind::More
    }
}

/// Whole frames that are ready for one vectored write.
#[derive(Debug, Default)]
pub struct Transmit {
    pub bytes: Payload,
    /// Pays for these frames until they are written.
    charge: Option<Reservation>,
    rooms: Vec<Arc<Room>>,
}

impl Transmit {
    pub(super) fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Payload::with_capacity(bytes), ..Self::default() }
    }

    /// Takes a message's next frame, and returns the length of its body.
    #[inline]
    pub(super) fn push_frame(
        &mut self,
        call: CallId,
        message: &mut Outgoing,
        limit: usize,
    ) -> usize {
        let left = message.payload.len();
        // Frames of equal size, so that a message just over the limit does not end in a sliver.
        let length = if left <= limit { left } else { left.div_ceil(left.div_ceil(limit)) };
        let header = Header {
            kind: mem::replace(&mut message.kind, Kind::More),
            flags: mem::take(&mut message.flags),
            call: call.0,
            // Both fit: no message longer than the peer's limit, a u32, gets here.
            length: length as u32,
            remaining: (left - length) as u32,
            body_crc: message.payload.checksum(length),
        };
        self.bytes.put_slice(&header.to_bytes());
        message.payload.move_to(length, &mut self.bytes);
        if let Some(room) = &message.room {
            self.rooms.push(room.clone());
        }
        length
    }

    /// Holds a reservation of the connection's budget until the batch is dropped.
    pub(super) fn keep(&mut self, more: Reservation) {
        Reservation::gather(&mut self.charge, more);
    }
}
