//! Decides which frame goes out next.
//!
//! Control frames go first, then small messages that are all that their call has left to say. The
//! rest take turns, a frame at a time, and only a few messages are unfinished at once. One call's
//! frames keep their order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;

use super::{IdMap, MESSAGE_BYTES, Terms};
use crate::breaker::Reservation;
use crate::frame::{Flags, HEADER_BYTES, Header, Kind, MAX_CONTROL_BYTES};
use crate::wire::Payload;

/// A batch is closed once it has this much, so a frame that comes later waits for little.
const BATCH_BYTES: usize = 192 << 10;

/// How much of a batch small messages may take.
const QUICK_BYTES: usize = 64 << 10;

/// A stream's producer may go on while its call has no more than this queued.
pub(super) const LANE_ROOM_BYTES: usize = 32 << 10;

/// A call, as its own side knows it.
pub type Key = u64;

/// A message, or a NEED or FAILURE that must stay behind its call's messages.
#[derive(Debug)]
pub(super) struct Outgoing {
    pub kind: Kind,
    pub flags: Flags,
    pub payload: Payload,
    /// Held until the last byte is written.
    pub charge: Option<Reservation>,
    /// What it counts for against the send queue's limit.
    pub weight: usize,
}

impl Outgoing {
    pub(super) fn new(kind: Kind, flags: Flags, payload: Payload) -> Self {
        Self { kind, flags, payload, charge: None, weight: 0 }
    }
}

/// Whole frames that are ready for one vectored write.
#[derive(Debug, Default)]
pub struct Transmit {
    pub bytes: Payload,
    pub(super) control_bytes: usize,
    charge: Option<Reservation>,
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// Encoded frames.
    control: Vec<u8>,
    /// Only the latest ACK of a call and the latest PONG matter, so neither can pile up.
    acks: BTreeMap<u64, u64>,
    pub pong: Option<u64>,
    /// A request is under its key, so that it can be taken back. Answers come in any order, and
    /// are numbered: one whose call is cancelled now still goes out, and is skipped.
    quick: IdMap<(Key, Outgoing)>,
    answers: u64,
    lanes: BTreeMap<Key, Lane>,
    /// Lanes whose next message fits one frame.
    short: Turns,
    /// Lanes whose next message does not, and has not begun.
    long: Turns,
    unfinished: Turns,
    unfinished_is_next: bool,
    pub weight: usize,
    /// Lanes that have fallen to [`LANE_ROOM_BYTES`] since this was last taken.
    pub relieved: Vec<Key>,
}

#[derive(Debug, Default)]
struct Lane {
    queue: VecDeque<Outgoing>,
    bytes: usize,
}

/// Keys that are served round robin.
#[derive(Debug, Default)]
struct Turns {
    keys: BTreeSet<Key>,
    last: Key,
}

impl Turns {
    fn take_next(&mut self) -> Option<Key> {
        let later = self.keys.range(self.last.saturating_add(1)..).next();
        self.last = *later.or(self.keys.first())?;
        self.keys.take(&self.last)
    }
}

impl Outbox {
    pub(super) fn push_raw(&mut self, bytes: &[u8]) {
        self.control.extend_from_slice(bytes);
    }

    pub(super) fn push_control(&mut self, kind: Kind, flags: Flags, call: u64, body: &[u8]) {
        self.push_raw(&Header::whole(kind, flags, call, body).to_bytes());
        self.push_raw(body);
    }

    pub(super) fn push_ack(&mut self, call: u64, offset: u64) {
        self.acks.insert(call, offset);
    }

    pub(super) fn forget_ack(&mut self, call: u64) {
        self.acks.remove(&call);
    }

    pub(super) fn push(&mut self, terms: &Terms, key: Key, message: Outgoing) {
        self.weight += message.weight;
        let is_last = !matches!(message.kind, Kind::Chunk | Kind::Need);
        if is_last && message.payload.len() <= MAX_CONTROL_BYTES && !self.lanes.contains_key(&key) {
            self.answers += 1;
            let place = if message.kind == Kind::Request { key } else { self.answers };
            self.quick.insert(place, (key, message));
            return;
        }
        let lane = self.lanes.entry(key).or_default();
        lane.bytes += message.payload.len() + MESSAGE_BYTES;
        lane.queue.push_back(message);
        if lane.queue.len() == 1 {
            self.schedule(terms, key);
        }
    }

    /// Drops whatever a call has not yet handed to a batch, but for a small answer.
    pub(super) fn abandon(&mut self, key: Key) {
        if self.quick.get(key).is_some_and(|(_, message)| message.kind == Kind::Request) {
            self.quick.remove(key);
        }
        let Some(lane) = self.lanes.remove(&key) else { return };
        self.weight -= lane.queue.iter().map(|message| message.weight).sum::<usize>();
        for turns in [&mut self.short, &mut self.long, &mut self.unfinished] {
            turns.keys.remove(&key);
        }
    }

    /// Drops everything but the encoded control frames.
    pub(super) fn abandon_all(&mut self) {
        *self = Self { control: mem::take(&mut self.control), ..Self::default() };
    }

    pub(super) fn lane_bytes(&self, key: Key) -> usize {
        self.lanes.get(&key).map_or(0, |lane| lane.bytes)
    }

    pub(super) fn control_bytes(&self) -> usize {
        self.control.len()
    }

    pub(super) fn quick_messages(&self) -> usize {
        self.quick.len()
    }

    pub(super) fn has_messages(&self) -> bool {
        !(self.quick.is_empty() && self.lanes.is_empty())
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_messages()
            && self.control.is_empty()
            && self.acks.is_empty()
            && self.pong.is_none()
    }

    /// Makes the next batch. `call_id` gives a key's id on the wire, as its frame is written.
    pub(super) fn next_batch(
        &mut self,
        terms: Option<&Terms>,
        mut call_id: impl FnMut(Key) -> u64,
    ) -> Transmit {
        while let Some((call, offset)) = self.acks.pop_first() {
            self.push_control(Kind::Ack, Flags::NONE, call, &offset.to_be_bytes());
        }
        if let Some(token) = self.pong.take() {
            self.push_control(Kind::Pong, Flags::NONE, 0, &token.to_be_bytes());
        }
        let control = mem::take(&mut self.control);
        let first = self.quick.first().map_or(0, |(_, (_, first))| first.payload.len());
        let guess = (self.quick.len() * (HEADER_BYTES + first)).min(QUICK_BYTES);
        let mut batch = Transmit {
            bytes: Payload::with_capacity(control.len() + guess + HEADER_BYTES),
            control_bytes: control.len(),
            charge: None,
        };
        batch.bytes.put_slice(&control);
        let Some(terms) = terms else { return batch };

        while batch.bytes.len() < QUICK_BYTES {
            let Some((key, mut message)) = self.quick.pop_first() else { break };
            write_frame(&mut batch, terms, call_id(key), &mut message);
            self.retire(&mut batch, message);
        }
        // Lanes get a turn in every batch, so that a flood of small calls cannot starve them.
        while !self.lanes.is_empty()
            && let Some(key) = self.next_lane(terms)
        {
            self.serve_lane(&mut batch, terms, key, call_id(key));
            if batch.bytes.len() >= BATCH_BYTES {
                break;
            }
        }
        batch
    }

    /// Unfinished messages get every other turn: the receiver holds memory for them, and a clock.
    fn next_lane(&mut self, terms: &Terms) -> Option<Key> {
        while self.unfinished.keys.len() < terms.max_unfinished {
            let Some(key) = self.long.take_next() else { break };
            self.unfinished.keys.insert(key);
        }
        self.unfinished_is_next = !self.unfinished_is_next;
        if self.unfinished_is_next {
            self.unfinished.take_next().or_else(|| self.short.take_next())
        } else {
            self.short.take_next().or_else(|| self.unfinished.take_next())
        }
    }

    fn serve_lane(&mut self, batch: &mut Transmit, terms: &Terms, key: Key, call: u64) {
        let Some(lane) = self.lanes.get_mut(&key) else { return };
        let Some(mut message) = lane.queue.pop_front() else { return };
        let before = lane.bytes;
        lane.bytes -= write_frame(batch, terms, call, &mut message);
        let finished = message.payload.is_empty();
        lane.bytes -= if finished { MESSAGE_BYTES } else { 0 };
        if before > LANE_ROOM_BYTES && lane.bytes <= LANE_ROOM_BYTES {
            self.relieved.push(key);
        }
        if finished {
            self.retire(batch, message);
            self.schedule(terms, key);
        } else {
            lane.queue.push_front(message);
            self.unfinished.keys.insert(key);
        }
    }

    /// Gives a lane a turn for the message at its front, or removes it if there is none.
    fn schedule(&mut self, terms: &Terms, key: Key) {
        match self.lanes.get(&key).and_then(|lane| lane.queue.front()) {
            Some(next) if next.payload.len() > terms.max_frame_bytes => self.long.keys.insert(key),
            Some(_) => self.short.keys.insert(key),
            None => self.lanes.remove(&key).is_some(),
        };
    }

    fn retire(&mut self, batch: &mut Transmit, message: Outgoing) {
        self.weight -= message.weight;
        match (&mut batch.charge, message.charge) {
            (Some(charge), Some(more)) => charge.merge(more),
            (charge @ None, more) => *charge = more,
            (Some(_), None) => {}
        }
    }
}

/// Moves a message's next frame into the batch, and returns the length of its body.
fn write_frame(batch: &mut Transmit, terms: &Terms, call: u64, message: &mut Outgoing) -> usize {
    // Frames of equal size, so that a message just over the limit does not end in a sliver.
    let frames = message.payload.len().div_ceil(terms.max_frame_bytes).max(1);
    let length = message.payload.len().div_ceil(frames);
    let header = Header {
        kind: mem::replace(&mut message.kind, Kind::More),
        flags: mem::take(&mut message.flags),
        call,
        // Both fit: no message longer than the peer's limit, a u32, gets here.
        length: length as u32,
        remaining: (message.payload.len() - length) as u32,
        body_crc: message.payload.checksum(length),
    };
    batch.bytes.put_slice(&header.to_bytes());
    message.payload.move_to(length, &mut batch.bytes);
    length
}
