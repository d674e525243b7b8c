//! Cuts messages into frames, and gathers frames into one write.

use std::mem;
use std::sync::Arc;

use super::CallId;
use super::compression::{AvailableCodecs, CallCompression};
use crate::breaker::Reservation;
use crate::frame::{Codec, Flags, Header, Kind};
use crate::send_budget::Room;
use crate::wire::Payload;

/// A frame with fewer bytes than this is not compressed, since starting a codec would cost more
/// than it saves.
const MIN_COMPRESSED_BYTES: usize = 1024;

/// What a call sends: a message, or a NEED, END or FAILURE that must stay behind the call's messages.
#[derive(Debug)]
pub struct Outgoing {
    /// The kind of the next frame, which is MORE once the message has begun.
    pub(super) kind: Kind,
    flags: Flags,
    /// What is not yet in a frame.
    pub(super) payload: Payload,
    pub(super) whole_bytes: usize,
    /// How much of the front of `payload` is a request's head, which is never compressed.
    head_bytes: u32,
    /// Whether its half sends nothing after it.
    pub(super) is_last: bool,
    /// Each batch that has a slice of the message keeps all of it in memory, and so shares this.
    pub(super) room: Option<Arc<Room>>,
}

impl Outgoing {
    pub(super) fn new(kind: Kind, flags: Flags, payload: Payload) -> Self {
        let is_last = matches!(kind, Kind::Reply | Kind::Failure | Kind::End);
        Self {
            kind,
            flags,
            whole_bytes: payload.len(),
            payload,
            head_bytes: 0,
            is_last,
            room: None,
        }
    }

    pub(super) fn with_head(self, head_bytes: u32) -> Self {
        Self { head_bytes, ..self }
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
    pub(super) codecs: AvailableCodecs,
    /// Frames that are in `bytes` as they are, for a [`Compressor`](super::Compressor) to replace.
    pub(super) compressible: Vec<Compressible>,
    pub(super) compressed_charge: Option<Reservation>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Compressible {
    /// Where its header is in the batch.
    pub offset: usize,
    pub header: Header,
    pub codec: Codec,
    pub plain_bytes: usize,
    pub lane: u8,
}

impl Transmit {
    pub(super) fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Payload::with_capacity(bytes), ..Self::default() }
    }

    pub fn has_compressible(&self) -> bool {
        !self.compressible.is_empty()
    }

    /// Takes a message's next frame, and returns the length of its body.
    #[inline]
    pub(super) fn push_frame(
        &mut self,
        call: CallId,
        message: &mut Outgoing,
        limit: usize,
        wanted: CallCompression,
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
        let plain_bytes = length.min(message.head_bytes as usize);
        message.head_bytes -= plain_bytes as u32;
        if length - plain_bytes >= MIN_COMPRESSED_BYTES
            && header.kind.carries_message()
            && let Some(codec) = self.codecs.codec_for(wanted)
        {
            let (offset, lane) = (self.bytes.len(), wanted.lane);
            self.compressible.push(Compressible { offset, header, codec, plain_bytes, lane });
        }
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
