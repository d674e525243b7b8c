//! The name of a shard, which search, bulk and replica messages share.

use std::fmt;

use bytes::Bytes;

use crate::wire::schema::Schema;
use crate::wire::{Decode, DecodeError, Encode, EncodeError, Reader, Writer};

/// A shard's id: bytes that the application chooses.
///
/// Hits that tie go in the order of these bytes, so a `u32` is stored big-endian. Make the bytes
/// of any other number yourself: with a second conversion, a literal would not say which it is.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId(Bytes);

impl ShardId {
    /// The id's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The number that an id made from a `u32` holds. Any id of four bytes gives one.
    pub fn to_u32(&self) -> Option<u32> {
        self.as_bytes().try_into().ok().map(u32::from_be_bytes)
    }

    /// A copy that does not keep a received buffer alive.
    pub(crate) fn detached(&self) -> Self {
        Self(Bytes::copy_from_slice(&self.0))
    }
}

impl From<u32> for ShardId {
    fn from(number: u32) -> Self {
        Self(Bytes::copy_from_slice(&number.to_be_bytes()))
    }
}

impl From<&str> for ShardId {
    fn from(name: &str) -> Self {
        Self(Bytes::copy_from_slice(name.as_bytes()))
    }
}

impl From<String> for ShardId {
    fn from(name: String) -> Self {
        Self(name.into())
    }
}

impl From<Bytes> for ShardId {
    fn from(bytes: Bytes) -> Self {
        Self(bytes)
    }
}

/// Printable text as it is, four other bytes as their number, and anything else escaped.
impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_u32() {
            Some(number) if !self.0.iter().all(|byte| matches!(byte, b' '..=b'~')) => number.fmt(f),
            _ => self.0.escape_ascii().fmt(f),
        }
    }
}

impl fmt::Debug for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ShardId({self})")
    }
}

impl Encode for ShardId {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        self.0.encode(writer)
    }
}

impl Decode for ShardId {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Bytes::decode(reader).map(Self)
    }

    fn schema() -> Schema {
        Bytes::schema()
    }
}
