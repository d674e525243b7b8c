//! One direction of a simulated byte stream: it is slow, has little room, splits reads, and may fail.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes};
use fastrand::Rng;
use shardwire::internals::{Connection, Side, Transmit};
use shardwire::{Code, Failure};

use crate::plan::size;

/// A frame as it was written: its kind, its call, the length of the message that it begins, the
/// offset in its body if that is one, and where in the stream it ends.
pub struct Written {
    pub kind: u8,
    pub call: u64,
    pub message_bytes: u64,
    pub offset: u64,
    pub ends_at: usize,
}

pub struct Channel {
    delay: Duration,
    capacity: usize,
    /// At which byte, and whether it is a cut rather than a flipped bit.
    fault: Option<(usize, bool)>,
    batch: Option<(Transmit, Bytes)>,
    in_flight: VecDeque<(Instant, Bytes)>,
    written: usize,
    pub read: usize,
    is_closed: bool,
}

impl Channel {
    pub fn new(random: &mut Rng, calm: bool) -> Self {
        Self {
            delay: Duration::from_micros(size(random, 4000) as u64),
            capacity: (16 << 10) + size(random, 1 << 20),
            fault: (!calm && random.u8(..4) == 0).then(|| (size(random, 2 << 20), random.bool())),
            batch: None,
            in_flight: VecDeque::new(),
            written: 0,
            read: 0,
            is_closed: false,
        }
    }

    pub fn next_arrival(&self, now: Instant) -> Option<Instant> {
        self.in_flight.front().map(|(due, _)| *due).filter(|&due| due > now)
    }

    /// Returns whether anything happened.
    pub fn write<S: Side>(
        &mut self,
        now: Instant,
        end: &mut Connection<S>,
        mut see: impl FnMut(Written),
    ) -> bool {
        let mut is_new = false;
        if self.batch.is_none()
            && let Some(mut batch) = end.poll_transmit(now)
        {
            let bytes = batch.bytes.copy_to_bytes(batch.bytes.remaining());
            frames(&bytes, self.written, &mut see);
            (self.batch, is_new) = (Some((batch, bytes)), true);
        }
        let Some((batch, bytes)) = &mut self.batch else {
            return end.close_reason().is_some() && !std::mem::replace(&mut self.is_closed, true);
        };
        let mut piece = bytes.split_to(bytes.len().min(self.capacity - (self.written - self.read)));
        let (start, moved) = (self.written, !piece.is_empty());
        self.written += piece.len();
        match self.fault.take_if(|(at, _)| *at < self.written) {
            _ if self.is_closed => piece.clear(),
            Some((at, true)) => {
                piece.truncate(at - start);
                self.is_closed = true;
            }
            Some((at, false)) => {
                let mut flipped = piece.to_vec();
                flipped[at - start] ^= 1 << (at % 8);
                piece = flipped.into();
            }
            None => {}
        }
        self.in_flight.extend((!piece.is_empty()).then_some((now + self.delay, piece)));
        // A closed connection's last words get one try.
        if bytes.is_empty() || end.close_reason().is_some() {
            self.batch = None;
            return true;
        }
        end.handle_blocked(now, batch);
        is_new || moved
    }

    /// Returns whether anything happened.
    pub fn read<S: Side>(
        &mut self,
        now: Instant,
        end: &mut Connection<S>,
        random: &mut Rng,
    ) -> bool {
        if end.close_reason().is_some() || !end.wants_input() {
            return false;
        }
        let Some((due, bytes)) = self.in_flight.front_mut() else {
            if self.is_closed {
                end.handle_lost(Failure::temporary(Code::CONNECTION_LOST, "the stream ended"));
            }
            return self.is_closed;
        };
        if *due > now {
            return false;
        }
        let mut length = bytes.len().min(1 + size(random, 1 << 20));
        if let Some(mut lent) = end.lend() {
            length = length.min(lent.space().remaining_mut());
            lent.space().put_slice(&bytes[..length]);
            end.handle_lent(now, lent, true);
        } else {
            end.handle_input(now, &bytes[..length]);
        }
        bytes.advance(length);
        self.read += length;
        if bytes.is_empty() {
            self.in_flight.pop_front();
        }
        true
    }
}

/// Reads the headers by the specification, and not with the code that is being tested.
fn frames(batch: &[u8], start: usize, see: &mut impl FnMut(Written)) {
    let mut rest = &batch[if start == 0 { 8 } else { 0 }..];
    while !rest.is_empty() {
        let (kind, _, call, length, remaining) =
            (rest.get_u8(), rest.get_u8(), rest.get_u64(), rest.get_u32(), rest.get_u32());
        rest.advance(8);
        let offset = if length == 8 { (&rest[..8]).get_u64() } else { 0 };
        rest.advance(length as usize);
        let message_bytes = u64::from(length) + u64::from(remaining);
        see(Written {
            kind,
            call,
            message_bytes,
            offset,
            ends_at: start + batch.len() - rest.len(),
        });
    }
}
