//! What the inspector keeps of one call, and how it puts the call's messages together.

use bytes::{Bytes, BytesMut};

use super::{Direction, MAX_BUFFERED_BYTES};
use crate::connection::MESSAGE_BYTES;
use crate::frame::{Codec, Codecs, Frame, Kind, compressed};

#[derive(Debug, Default)]
pub(super) struct Followed {
    pub action: Option<&'static str>,
    /// Whether the caller's next chunk is its request's body.
    pub awaits_body: bool,
    halves: [Half; 2],
}

/// The messages that go one way.
#[derive(Debug, Default)]
pub(super) struct Half {
    /// Present if they travel under credit.
    pub credit: Option<Credit>,
    unfinished: Option<Unfinished>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Credit {
    pub sent: u64,
    pub limit: u64,
}

#[derive(Debug)]
struct Unfinished {
    kind: Kind,
    /// What has come, or why it is not kept.
    bytes: Result<BytesMut, String>,
}

/// What a frame has done for its message.
pub(super) enum Piece {
    /// So much of the message is still to come.
    Remaining(usize),
    Whole(Kind, Result<Bytes, String>),
}

impl Followed {
    pub(super) fn half(&mut self, direction: Direction) -> &mut Half {
        &mut self.halves[direction as usize]
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        let unfinished = self.halves.iter().flat_map(|half| &half.unfinished);
        unfinished.flat_map(|unfinished| &unfinished.bytes).map(BytesMut::len).sum()
    }
}

impl Half {
    /// Adds a frame to its message, beside what else is `buffered`.
    pub(super) fn add(&mut self, frame: &Frame, buffered_bytes: usize) -> Piece {
        let message_bytes = frame.header().message_bytes();
        if let (Kind::Chunk | Kind::Reply, Some(credit)) = (frame.kind(), &mut self.credit) {
            credit.sent = credit.sent.saturating_add((message_bytes + MESSAGE_BYTES) as u64);
        }
        let Unfinished { kind, bytes } = match (frame.kind(), self.unfinished.take()) {
            (Kind::More, Some(unfinished)) => unfinished,
            (Kind::More, None) => {
                Unfinished { kind: Kind::More, bytes: Err("its message has not begun".into()) }
            }
            (kind, _) => Unfinished { kind, bytes: Ok(BytesMut::new()) },
        };
        let (part_bytes, part) = part_of(frame);
        if frame.kind() != Kind::More && part_bytes == message_bytes {
            return Piece::Whole(kind, part);
        }
        let bytes = bytes.and_then(|mut bytes| {
            if buffered_bytes + bytes.len() + part_bytes > MAX_BUFFERED_BYTES {
                return Err("the message is too long to decode here".into());
            }
            bytes.extend_from_slice(&part?);
            Ok(bytes)
        });
        match message_bytes - part_bytes {
            0 => Piece::Whole(kind, bytes.map(BytesMut::freeze)),
            remaining => {
                self.unfinished = Some(Unfinished { kind, bytes });
                Piece::Remaining(remaining)
            }
        }
    }
}

/// The length of the part of its message that a frame holds, and that part.
pub(super) fn part_of(frame: &Frame) -> (usize, Result<Bytes, String>) {
    let (header, body) = (frame.header(), frame.body());
    let Some(codec) = Codec::of(frame.flags()) else { return (body.len(), Ok(body.clone())) };
    // A frame whose lengths make no sense ends its connection, and so its message.
    let part_bytes =
        compressed::split(header, body).map_or(header.message_bytes(), |parts| parts.0);
    if !Codecs::BUILT.has(codec) {
        return (part_bytes, Err(format!("inflating it needs the feature \"{}\"", codec.name())));
    }
    let mut part = Vec::new();
    let inflated = codec.inflate(header, body, &mut part).map_err(|error| error.to_string());
    (part_bytes, inflated.map(|()| part.into()))
}
