//! Turns received bytes into frames and whole messages.
//!
//! There is no read buffer. A header is gathered in place, and a body goes straight into the
//! allocation that was reserved for its message, or is skipped.

use std::mem;
use std::time::Instant;

use bytes::BufMut;
use crc32fast::Hasher;

use super::buffer::Buffer;
use super::compressor::{Deflated, Inflated};
use super::{CallId, Close, Config, violation};
use crate::breaker::Reservation;
use crate::failure::Failure;
use crate::frame::{Codec, FrameError, HEADER_BYTES, Header, Kind, PREAMBLE, check_preamble};
use crate::util::after;

/// A body with at least this much to come is read straight into its buffer, since a read of its own
/// then costs less than a copy.
const LEND_BYTES: usize = 8 << 10;

/// TLS fills a buffer in many small reads. A larger one could use up the turn that tokio gives a
/// task, after which a write to a socket with room would look blocked.
const MAX_READ_BYTES: usize = 256 << 10;

/// While an unfinished message waits for its turn, the bytes of others show that the link is alive.
/// They count for it for this many rounds of turns, so that a peer cannot hold its memory for ever.
const MAX_ROUNDS_PASSED_OVER: usize = 16;

/// What the next bytes completed.
pub(super) enum Step {
    /// A header. If it begins a message, [accept](Deframer::accept) that, or it is skipped.
    Header(Header),
    Control(Header, Vec<u8>),
    /// A whole message, under the header of its first frame.
    Message(Header, Buffer),
    /// A compressed frame. Inflate it and [give it back](Deframer::take_inflated) before any more input.
    Deflated(Deflated),
}

#[derive(Debug)]
pub(super) struct Deframer {
    state: State,
    /// The messages that were admitted and are not complete. There are only ever a few.
    partial: Vec<UnfinishedMessage>,
}

#[derive(Debug)]
enum State {
    Preamble { seen: usize },
    Header { bytes: [u8; HEADER_BYTES], filled: usize },
    Body { header: Header, left: usize, hasher: Hasher, control: Vec<u8> },
}

#[derive(Debug)]
struct UnfinishedMessage {
    first: Header,
    /// What the frames after the latest header must bring.
    remaining: u32,
    /// `None` while it is lent out.
    buffer: Option<Buffer>,
    /// By `due`, `owed_bytes` more must have come.
    due: Instant,
    owed_bytes: usize,
    /// What the connection has carried since the message last brought what it owed.
    passed_over_bytes: usize,
    /// Whether it has had a second period since then, because input was waiting to be read.
    was_excused: bool,
}

/// A message's buffer, lent to the driver so that it can read into it without a copy or a lock.
#[derive(Debug)]
pub struct Lent {
    buffer: Buffer,
    start: usize,
    body_bytes: usize,
}

impl Lent {
    pub(super) fn read_bytes(&self) -> usize {
        self.buffer.bytes.len() - self.start
    }

    /// The space to read into. It covers the rest of the frame and the next header, which saves a
    /// read.
    pub fn space(&mut self) -> impl BufMut {
        let end = self.start + self.body_bytes.min(MAX_READ_BYTES) + HEADER_BYTES;
        let room = end - self.buffer.bytes.len();
        (&mut self.buffer.bytes).limit(room)
    }
}

impl Deframer {
    const NO_HEADER: State = State::Header { bytes: [0; HEADER_BYTES], filled: 0 };

    pub(super) fn new() -> Self {
        Self { state: State::Preamble { seen: 0 }, partial: Vec::new() }
    }

    /// Consumes input up to the next thing that it completes. `None` means that all is consumed.
    pub(super) fn next(
        &mut self,
        config: &Config,
        now: Instant,
        input: &mut &[u8],
    ) -> Result<Option<Step>, Close> {
        loop {
            match &mut self.state {
                State::Body { left: 0, .. } => {
                    if let Some(step) = self.finish_frame(config)? {
                        return Ok(Some(step));
                    }
                }
                _ if input.is_empty() => return Ok(None),
                State::Preamble { seen } => {
                    *seen += take(input, check_preamble(*seen, input)?).len();
                    if *seen == PREAMBLE.len() {
                        self.state = Self::NO_HEADER;
                    }
                }
                State::Header { bytes, filled } => {
                    let piece = take(input, HEADER_BYTES - *filled);
                    bytes[*filled..][..piece.len()].copy_from_slice(piece);
                    *filled += piece.len();
                    if *filled == HEADER_BYTES {
                        let header = Header::parse(bytes, config.max_frame_bytes)?;
                        self.begin_frame(config, header)?;
                        return Ok(Some(Step::Header(header)));
                    }
                }
                State::Body { header, left, hasher, control } => {
                    let piece = take(input, *left);
                    *left -= piece.len();
                    hasher.update(piece);
                    if !header.kind.carries_message() {
                        control.extend_from_slice(piece);
                    } else if let Some(partial) = find(&mut self.partial, header.call) {
                        partial.arrived(config, now, piece.len());
                        if let Some(buffer) = &mut partial.buffer {
                            buffer.bytes.extend_from_slice(piece);
                        }
                    }
                }
            }
        }
    }

    /// Allocates for the message that `first` begins.
    pub(super) fn accept(
        &mut self,
        config: &Config,
        now: Instant,
        first: Header,
        charge: Reservation,
    ) {
        let bytes = Vec::with_capacity(first.message_bytes() + HEADER_BYTES);
        self.partial.push(UnfinishedMessage {
            first,
            remaining: first.remaining,
            buffer: Some(Buffer { bytes, charge }),
            due: after(now, config.arrival_period),
            owed_bytes: config.min_arrival_bytes,
            passed_over_bytes: 0,
            was_excused: false,
        });
    }

    /// Like [`Deframer::accept`], for a message of one frame that is all at the front of `input`.
    pub(super) fn accept_whole(
        &mut self,
        header: Header,
        charge: Reservation,
        input: &mut &[u8],
    ) -> Result<Buffer, FrameError> {
        self.state = Self::NO_HEADER;
        let body = take(input, header.length as usize);
        if crc32fast::hash(body) != header.body_crc {
            return Err(FrameError::BodyChecksum);
        }
        Ok(Buffer { bytes: body.to_vec(), charge })
    }

    pub(super) fn is_receiving(&self, call: CallId) -> bool {
        self.partial.iter().any(|partial| partial.first.call == call.0)
    }

    /// Frees a call's unfinished message. What is left of it will be skipped.
    pub(super) fn discard(&mut self, call: CallId) {
        if self.is_receiving(call) {
            self.partial.retain(|partial| partial.first.call != call.0);
        }
    }

    pub(super) fn discard_all(&mut self) {
        self.partial = Vec::new();
    }

    /// When the slowest unfinished message is overdue.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.partial.iter().map(|partial| partial.due).min()
    }

    /// The connection has carried `bytes` more, of whatever frames.
    #[inline]
    pub(super) fn carried(&mut self, config: &Config, now: Instant, bytes: usize) {
        for partial in &mut self.partial {
            let step = config.min_arrival_bytes;
            let round = config.max_unfinished.saturating_mul(config.max_frame_bytes.max(step));
            let before = partial.passed_over_bytes;
            partial.passed_over_bytes = before.saturating_add(bytes);
            let has_stepped = partial.passed_over_bytes / step > before / step;
            if has_stepped && before / MAX_ROUNDS_PASSED_OVER < round {
                partial.due = after(now, config.arrival_period);
            }
        }
    }

    /// Gives each overdue message one more period. It gets no third, or a peer could keep one
    /// unfinished for ever behind a flood of other frames.
    pub(super) fn excuse_overdue(&mut self, config: &Config, now: Instant) {
        for partial in self.partial.iter_mut().filter(|it| it.due <= now && !it.was_excused) {
            (partial.due, partial.was_excused) = (after(now, config.arrival_period), true);
        }
    }

    pub(super) fn restart_clocks(&mut self, config: &Config, now: Instant) {
        for partial in &mut self.partial {
            partial.due = after(now, config.arrival_period);
        }
    }

    pub(super) fn lend(&mut self) -> Option<Lent> {
        let State::Body { header, left, .. } = self.state else { return None };
        if left < LEND_BYTES {
            return None;
        }
        let buffer = find(&mut self.partial, header.call)?.buffer.take()?;
        Some(Lent { start: buffer.bytes.len(), body_bytes: left, buffer })
    }

    /// Takes a buffer back. Returns what was read beyond the frame, at the front of `spill`.
    pub(super) fn give_back<'a>(
        &mut self,
        config: &Config,
        now: Instant,
        lent: Lent,
        spill: &'a mut [u8; HEADER_BYTES],
    ) -> &'a [u8] {
        let Lent { mut buffer, start, body_bytes } = lent;
        let State::Body { header, left, hasher, .. } = &mut self.state else { return &[] };
        let mut read = &buffer.bytes[start..];
        let body = take(&mut read, body_bytes);
        hasher.update(body);
        *left -= body.len();
        let spill = &mut spill[..read.len()];
        spill.copy_from_slice(read);
        // The call may have ended meanwhile.
        if let Some(partial) = find(&mut self.partial, header.call) {
            let arrived = body.len();
            partial.arrived(config, now, arrived);
            buffer.bytes.truncate(start + arrived);
            partial.buffer = Some(buffer);
        }
        spill
    }

    /// Takes a buffer back with its last frame inflated. Returns the message, if that completed it.
    pub(super) fn take_inflated(
        &mut self,
        config: &Config,
        now: Instant,
        Inflated { header, buffer, part_bytes }: Inflated,
    ) -> Result<Option<(Header, Buffer)>, Close> {
        let saved_bytes = part_bytes? - header.length as usize;
        self.carried(config, now, saved_bytes);
        // The call may have ended meanwhile.
        let Some(partial) = find(&mut self.partial, header.call) else { return Ok(None) };
        partial.remaining -= saved_bytes as u32;
        partial.buffer = Some(buffer);
        partial.arrived(config, now, saved_bytes);
        let message = self.take_if_complete(header.call);
        if self.partial.len() > config.max_unfinished {
            return Err(too_many_unfinished().into());
        }
        Ok(message)
    }

    fn begin_frame(&mut self, config: &Config, header: Header) -> Result<(), Failure> {
        let unfinished = self.partial.len();
        match (header.kind, find(&mut self.partial, header.call)) {
            (Kind::More, Some(partial)) => {
                if header.message_bytes() != partial.remaining as usize {
                    return Err(violation("a MORE frame does not add up to its message"));
                }
                partial.remaining = header.remaining;
            }
            (Kind::Request | Kind::Chunk | Kind::Reply | Kind::Need, Some(_)) => {
                return Err(violation("it broke into a call's unfinished message"));
            }
            (Kind::Request | Kind::Chunk | Kind::Reply, None)
                if header.remaining > 0
                    && unfinished >= config.max_unfinished
                    // Whether a compressed frame is its message's last shows once it is inflated.
                    && Codec::of(header.flags).is_none() =>
            {
                return Err(too_many_unfinished());
            }
            _ => {}
        }
        let left = header.length as usize;
        let control = Vec::with_capacity(if header.kind.carries_message() { 0 } else { left });
        self.state = State::Body { header, left, hasher: Hasher::new(), control };
        Ok(())
    }

    fn finish_frame(&mut self, config: &Config) -> Result<Option<Step>, FrameError> {
        let State::Body { header, hasher, control, .. } =
            mem::replace(&mut self.state, Self::NO_HEADER)
        else {
            return Ok(None);
        };
        if hasher.finalize() != header.body_crc {
            return Err(FrameError::BodyChecksum);
        }
        if !header.kind.carries_message() {
            return Ok(Some(Step::Control(header, control)));
        }
        let Some(codec) = Codec::of(header.flags) else {
            let message = self.take_if_complete(header.call);
            return Ok(message.map(|(first, buffer)| Step::Message(first, buffer)));
        };
        let buffer = find(&mut self.partial, header.call).and_then(|partial| partial.buffer.take());
        let deflated = |buffer| Deflated { header, codec, buffer, budget: config.budget.clone() };
        Ok(buffer.map(deflated).map(Step::Deflated))
    }

    fn take_if_complete(&mut self, call: u64) -> Option<(Header, Buffer)> {
        let is_complete =
            |partial: &UnfinishedMessage| partial.first.call == call && partial.remaining == 0;
        let index = self.partial.iter().position(is_complete)?;
        let UnfinishedMessage { first, buffer, .. } = self.partial.swap_remove(index);
        Some((first, buffer?))
    }
}

impl UnfinishedMessage {
    fn arrived(&mut self, config: &Config, now: Instant, bytes: usize) {
        self.owed_bytes = self.owed_bytes.saturating_sub(bytes);
        if self.owed_bytes == 0 {
            (self.owed_bytes, self.passed_over_bytes) = (config.min_arrival_bytes, 0);
            self.was_excused = false;
            self.due = after(now, config.arrival_period);
        }
    }
}

fn too_many_unfinished() -> Failure {
    violation("it has too many messages unfinished")
}

fn find(partial: &mut [UnfinishedMessage], call: u64) -> Option<&mut UnfinishedMessage> {
    partial.iter_mut().find(|partial| partial.first.call == call)
}

/// Splits off up to `most` bytes.
fn take<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (piece, rest) = input.split_at(most.min(input.len()));
    *input = rest;
    piece
}
