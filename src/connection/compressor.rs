//! The work of compressing and inflating frames, which the driver does outside the connection's lock.

use std::mem;

use bytes::{Buf, Bytes};

use super::Transmit;
use super::buffer::Buffer;
use super::framer::Compressible;
use crate::breaker::{Breaker, Class, Reservation};
use crate::frame::{Codec, FrameError, HEADER_BYTES, Header, Kind};
use crate::wire::Payload;

/// How many actions, and how many calls, have a back-off of their own. Beyond that, they share one.
const LANES: usize = 16;

/// The back-off stops growing after this many frames in a row have not shrunk. One frame in 64 is
/// then tried.
const MOST_MISSES: u8 = 7;

/// Compresses a connection's batches, and remembers where that was of no use.
#[derive(Debug, Default)]
pub struct Compressor {
    /// The back-offs for the first frames of requests and replies, by their action's lane.
    by_action: [Backoff; LANES],
    /// The back-offs for all other frames, each with the id of its call. A call that takes over the
    /// lane of an earlier one starts afresh.
    by_call: [(u64, Backoff); LANES],
}

#[derive(Clone, Copy, Debug, Default)]
struct Backoff {
    misses: u8,
    frames_to_skip: u8,
}

impl Backoff {
    /// Records whether a frame has shrunk. A single miss skips no frame, so that data which
    /// alternates is never passed over.
    fn note(&mut self, has_shrunk: bool) {
        self.misses = if has_shrunk { 0 } else { MOST_MISSES.min(self.misses + 1) };
        self.frames_to_skip = (1 << self.misses.saturating_sub(1)) - 1;
    }
}

impl Compressor {
    /// Replaces the frames that shrink. One goes as it is if `budget` has no room for the work.
    pub fn compress(&mut self, batch: &mut Transmit, budget: &Breaker) {
        let (mut plain, mut position) = (mem::take(&mut batch.bytes), 0);
        let mut charge = Reservation::empty_for(budget, Class::Compressed);
        for frame in mem::take(&mut batch.compressible) {
            let Compressible { offset, header, .. } = frame;
            plain.move_to(offset - position, &mut batch.bytes);
            plain.advance(HEADER_BYTES);
            let mut part = Payload::default();
            plain.move_to(header.length as usize, &mut part);
            position = offset + HEADER_BYTES + part.len();

            let (header, mut body) =
                self.compress_frame(frame, &part, &mut charge).unwrap_or((header, part));
            batch.bytes.put_slice(&header.to_bytes());
            body.move_to(body.len(), &mut batch.bytes);
        }
        plain.move_to(plain.len(), &mut batch.bytes);
        batch.compressed_charge = Some(charge);
    }

    /// `charge` grows by what the new body holds.
    fn compress_frame(
        &mut self,
        Compressible { header, codec, plain_bytes, lane, .. }: Compressible,
        part: &Payload,
        charge: &mut Reservation,
    ) -> Option<(Header, Payload)> {
        let backoff = self.backoff_for(header, lane);
        if backoff.frames_to_skip > 0 {
            backoff.frames_to_skip -= 1;
            return None;
        }
        // The part may have to be copied into one piece, and the output starts out a little longer.
        let work_bytes = codec.compressor_bytes(part.len()) + part.len() * 9 / 4;
        let (kept_bytes, mut work) = (charge.bytes(), Reservation::for_sending(charge.budget()));
        let has_room = work.grow_if_room(Class::Crowded, work_bytes)
            && charge.grow_if_room(Class::Compressed, part.len());
        if !has_room {
            return None;
        }
        let body = codec.compress(&part.clone().into_bytes(), plain_bytes);
        charge.shrink_to(kept_bytes + body.as_ref().map_or(0, Vec::len));
        backoff.note(body.is_some());

        let body = body?;
        let header = Header {
            remaining: (header.message_bytes() - body.len()) as u32,
            ..Header::whole(header.kind, header.flags.with(codec.flag()), header.call, &body)
        };
        Some((header, Bytes::from(body).into()))
    }

    fn backoff_for(&mut self, header: Header, action_lane: u8) -> &mut Backoff {
        if matches!(header.kind, Kind::Request | Kind::Reply) {
            return &mut self.by_action[usize::from(action_lane) % LANES];
        }
        let (call, backoff) = &mut self.by_call[header.call as usize % LANES];
        if mem::replace(call, header.call) != header.call {
            *backoff = Backoff::default();
        }
        backoff
    }
}

/// A message's buffer, whose end is the body of a compressed frame that has passed its checksum.
///
/// The body is shorter than what it inflates to, so it waits in the room that is reserved for that.
#[derive(Debug)]
pub struct Deflated {
    pub(super) header: Header,
    pub(super) codec: Codec,
    pub(super) buffer: Buffer,
    pub(super) budget: Breaker,
}

/// The same buffer with the frame's part in it, for [`Connection::handle_inflated`](super::Connection::handle_inflated).
#[derive(Debug)]
pub struct Inflated {
    pub(super) header: Header,
    pub(super) buffer: Buffer,
    pub(super) part_bytes: Result<usize, FrameError>,
}

impl Deflated {
    pub fn inflate(self) -> Inflated {
        let Self { header, codec, mut buffer, budget } = self;
        // The message has been admitted, so even a full budget must not stop it. The work is then
        // not charged. It never waits, so each thread has at most one such piece of work.
        let mut charge = Reservation::empty(&budget);
        charge.grow_if_room(Class::Call, header.length as usize + codec.decompressor_bytes());
        let message = &mut buffer.bytes;
        let start = message.len() - header.length as usize;
        let body = message[start..].to_vec();
        message.truncate(start);
        let part_bytes = codec.inflate(header, &body, message).map(|()| message.len() - start);
        Inflated { header, buffer, part_bytes }
    }
}

impl Inflated {
    /// By how much the frame has grown.
    pub fn saved_bytes(&self) -> usize {
        self.part_bytes.as_ref().map_or(0, |&bytes| bytes - self.header.length as usize)
    }
}
