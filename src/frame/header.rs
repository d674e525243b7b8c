//! The fixed header of every frame, and the rules that can be checked from it alone.

use std::fmt;

use byteorder::{BigEndian, ByteOrder};

use super::compressed::PREFIX_BYTES;
use super::{Codec, FrameError, MAX_PART_BYTES};
use crate::role::Role;
use crate::wire::Version;

// Where each field of a header begins. `spec/frames.md` has the layout.
const KIND_AT: usize = 0;
const FLAGS_AT: usize = 1;
const CALL_AT: usize = 2;
const LENGTH_AT: usize = 10;
const REMAINING_AT: usize = 14;
const BODY_CRC_AT: usize = 18;
/// The header's own checksum comes last, and covers all the bytes before it.
const HEADER_CRC_AT: usize = 22;

pub const HEADER_BYTES: usize = 26;

/// The longest body of a HELLO, GOODBYE or FAILURE, and the lowest frame limit that a peer may set.
pub const MAX_CONTROL_BYTES: usize = 4096;

/// What a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// Opens the connection.
    Hello = 1,
    /// Drains or closes the connection.
    Goodbye = 2,
    /// Opens a call.
    Request = 3,
    /// One message of a stream.
    Chunk = 4,
    /// The last or only message of a call.
    Reply = 5,
    /// Continues a message that is longer than one frame.
    More = 6,
    /// Ends a call from the answering side.
    Failure = 7,
    /// Ends a call from the calling side.
    Cancel = 8,
    /// The offset up to which a stream may send.
    Ack = 9,
    /// The offset that a stream's next message needs.
    Need = 10,
    /// Asks for a sign of life.
    Ping = 11,
    /// Gives one.
    Pong = 12,
    /// Ends the caller's stream. From the listener, it says that no more of that is wanted.
    // 13 stays unknown for ever, since a frozen vector says that it is.
    End = 14,
}

impl Kind {
    fn from_byte(byte: u8) -> Option<Self> {
        use Kind::*;
        let first =
            [Hello, Goodbye, Request, Chunk, Reply, More, Failure, Cancel, Ack, Need, Ping, Pong];
        let known = first.get(usize::from(byte).checked_sub(1)?).copied();
        known.or((byte == End as u8).then_some(End))
    }

    /// Whether the body is all or part of a message, which the budget must admit.
    pub(crate) fn carries_message(self) -> bool {
        matches!(self, Self::Request | Self::Chunk | Self::Reply | Self::More)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// A frame's flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Flags(u8);

impl Flags {
    /// No flag.
    pub const NONE: Self = Self(0);
    /// On a REQUEST: it is small, and passes at a full budget.
    pub const ESSENTIAL: Self = Self(1);
    /// On a FAILURE: the handler never started.
    pub const NEVER_RAN: Self = Self(2);
    /// On a REQUEST: its caller holds the action to be urgent.
    // 4 stays unknown for ever, since a frozen vector says that it is.
    pub const URGENT: Self = Self(8);
    /// On any frame of a message: its body is compressed with LZ4.
    pub const LZ4: Self = Self(16);
    /// The same, with zstd.
    pub const ZSTD: Self = Self(32);

    /// Whether every flag of `other` is set.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// The flags as they are sent.
    pub const fn bits(self) -> u8 {
        self.0
    }

    pub(crate) const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(crate) fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub flags: Flags,
    pub call: u64,
    pub length: u32,
    /// How much of the message comes after this frame, and what compressing this one has saved.
    pub remaining: u32,
    pub body_crc: u32,
}

impl Header {
    /// The header of a frame that holds all of `body`.
    pub(crate) fn whole(kind: Kind, flags: Flags, call: u64, body: &[u8]) -> Self {
        // A length that does not fit fails every frame limit.
        let length = u32::try_from(body.len()).unwrap_or(u32::MAX);
        Self { kind, flags, call, length, remaining: 0, body_crc: crc32fast::hash(body) }
    }

    pub(crate) fn to_bytes(self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        bytes[KIND_AT] = self.kind as u8;
        bytes[FLAGS_AT] = self.flags.0;
        BigEndian::write_u64(&mut bytes[CALL_AT..], self.call);
        BigEndian::write_u32(&mut bytes[LENGTH_AT..], self.length);
        BigEndian::write_u32(&mut bytes[REMAINING_AT..], self.remaining);
        BigEndian::write_u32(&mut bytes[BODY_CRC_AT..], self.body_crc);
        let crc = crc32fast::hash(&bytes[..HEADER_CRC_AT]);
        BigEndian::write_u32(&mut bytes[HEADER_CRC_AT..], crc);
        bytes
    }

    /// No field is looked at before the checksum has vouched for it.
    pub(crate) fn parse(bytes: &[u8; HEADER_BYTES], limit: usize) -> Result<Self, FrameError> {
        if crc32fast::hash(&bytes[..HEADER_CRC_AT]) != BigEndian::read_u32(&bytes[HEADER_CRC_AT..])
        {
            return Err(FrameError::HeaderChecksum);
        }
        let header = Self {
            kind: Kind::from_byte(bytes[KIND_AT]).ok_or(FrameError::UnknownKind(bytes[KIND_AT]))?,
            flags: Flags(bytes[FLAGS_AT]),
            call: BigEndian::read_u64(&bytes[CALL_AT..]),
            length: BigEndian::read_u32(&bytes[LENGTH_AT..]),
            remaining: BigEndian::read_u32(&bytes[REMAINING_AT..]),
            body_crc: BigEndian::read_u32(&bytes[BODY_CRC_AT..]),
        };
        header.check(limit)?;
        Ok(header)
    }

    pub(crate) fn check(&self, limit: usize) -> Result<(), FrameError> {
        use Kind::*;
        let Self { kind, flags, call, remaining, .. } = *self;
        let length = self.length as usize;
        let codec = Codec::of(flags).filter(|_| kind.carries_message());
        let limit = match codec {
            Some(_) => limit.min(MAX_PART_BYTES),
            None if kind.carries_message() => limit,
            None => MAX_CONTROL_BYTES,
        };
        let allowed = match kind {
            Request => Flags::ESSENTIAL.with(Flags::URGENT),
            Failure => Flags::NEVER_RAN,
            _ => Flags::NONE,
        };
        let fixed_length = match kind {
            Cancel | End => Some(0),
            Ack | Need | Ping | Pong => Some(8),
            _ => None,
        };
        let rule = if !allowed.with(codec.map_or(Flags::NONE, Codec::flag)).contains(flags) {
            "has a flag that its kind does not"
        } else if (call == 0) != matches!(kind, Hello | Goodbye | Ping | Pong) {
            "has a call id that its kind cannot"
        } else if remaining > 0 && !kind.carries_message() {
            "cannot be continued"
        } else if length == 0 && (remaining > 0 || kind == More) {
            "is an empty part of a message"
        } else if codec.is_some() && (length <= PREFIX_BYTES || remaining == 0) {
            "is compressed, but holds nothing or saves nothing"
        } else if fixed_length.is_some_and(|fixed| fixed != length) {
            "has the wrong length"
        } else if length > limit {
            return Err(FrameError::TooLong { length, limit });
        } else {
            return Ok(());
        };
        Err(FrameError::Malformed { kind, rule })
    }

    /// The oldest transport version that has such a frame, from the caller or from the listener.
    pub(crate) fn since(&self, sender: Role) -> Version {
        let oldest_flags = Flags::ESSENTIAL.with(Flags::NEVER_RAN);
        match (self.kind, sender) {
            _ if !oldest_flags.contains(self.flags) => Version::UPLOADS,
            (Kind::Chunk | Kind::Need, Role::Listener) | (Kind::Ack, Role::Caller) => {
                Version::STREAMS
            }
            (Kind::Chunk | Kind::Need | Kind::Ack | Kind::End, _) => Version::UPLOADS,
            _ => Version::CALLS,
        }
    }

    /// The length of the whole message that this frame begins.
    pub(crate) fn message_bytes(&self) -> usize {
        (self.length as usize).saturating_add(self.remaining as usize)
    }
}
