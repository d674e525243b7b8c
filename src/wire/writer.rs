//! The writing half of the encoding.

use bytes::Bytes;

use super::schema::Omissible;
use super::{EncodeError, Payload, Versions};

/// Most requests and replies fit this without a second allocation.
const FIRST_CAPACITY_BYTES: usize = 320;

/// A message being written. Write to it with the [`Encode`](super::Encode) of other types.
#[derive(Debug)]
pub struct Writer {
    payload: Payload,
    versions: Versions,
}

impl Writer {
    /// The versions that the receiver reads.
    pub fn versions(&self) -> Versions {
        self.versions
    }

    pub(crate) fn new(versions: Versions) -> Self {
        Self { payload: Payload::with_capacity(FIRST_CAPACITY_BYTES), versions }
    }

    pub(crate) fn finish(self) -> Payload {
        self.payload
    }

    pub(crate) fn len(&self) -> usize {
        self.payload.len()
    }

    #[inline]
    pub(crate) fn put_varint(&mut self, number: u64) {
        put_varint(self.payload.end(), number);
    }

    #[inline]
    pub(crate) fn put_slice(&mut self, bytes: &[u8]) {
        self.payload.put_slice(bytes);
    }

    #[inline]
    pub(crate) fn put_shared(&mut self, bytes: &Bytes) {
        self.payload.put_shared(bytes);
    }

    /// Writes the payload's length, then the payload.
    pub(crate) fn put_payload(&mut self, payload: &Payload) {
        self.put_varint(payload.len() as u64);
        self.payload.append(payload);
    }

    /// Leaves out a field that these versions lack, if that loses nothing that matters.
    #[doc(hidden)]
    pub fn omit<T: Omissible>(
        &self,
        value: &T,
        ignorable: bool,
        place: &'static str,
    ) -> Result<(), EncodeError> {
        if ignorable || value.is_omitted() {
            return Ok(());
        }
        Err(EncodeError::absent(place, self.versions))
    }
}

/// Seven bits a byte, lowest first; the high bit says that more follow.
#[inline]
pub(crate) fn put_varint(buffer: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        buffer.push(number as u8 | 0x80);
        number >>= 7;
    }
    buffer.push(number as u8);
}

/// A length, then that many bytes.
#[inline]
pub(crate) fn put_bytes(buffer: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(buffer, bytes.len() as u64);
    buffer.extend_from_slice(bytes);
}

#[inline]
pub(crate) fn varint_len(number: u64) -> usize {
    (number | 1).ilog2() as usize / 7 + 1
}
