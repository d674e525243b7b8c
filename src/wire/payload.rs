//! Bytes on their way out: small pieces are copied together, large ones are passed by reference.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::mem;

use bytes::{Buf, Bytes};

/// A sequence of bytes in several pieces.
#[derive(Clone, Debug, Default)]
pub struct Payload {
    /// None of these is empty.
    sealed: VecDeque<Bytes>,
    sealed_len: usize,
    /// The last piece, from `open_start` on. Copies are appended to it.
    open: Vec<u8>,
    open_start: usize,
}

impl Payload {
    /// From this size on, an entry of its own in a vectored write costs less than a copy.
    pub(crate) const BY_REFERENCE_BYTES: usize = 4096;

    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self { open: Vec::with_capacity(bytes), ..Self::default() }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.sealed_len + self.open.len() - self.open_start
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where to append.
    #[inline]
    pub(crate) fn end(&mut self) -> &mut Vec<u8> {
        &mut self.open
    }

    #[inline]
    pub(crate) fn put_slice(&mut self, bytes: &[u8]) {
        self.open.extend_from_slice(bytes);
    }

    #[inline]
    pub(crate) fn put_shared(&mut self, bytes: &Bytes) {
        if bytes.len() < Self::BY_REFERENCE_BYTES {
            self.put_slice(bytes);
        } else {
            self.seal_exactly();
            self.push_piece(bytes.clone());
        }
    }

    pub(crate) fn append(&mut self, other: &Self) {
        other.sealed.iter().for_each(|piece| self.put_shared(piece));
        self.put_slice(&other.open[other.open_start..]);
    }

    /// Closes the open piece, so that [`Payload::append`] passes it by reference too.
    pub(crate) fn seal(&mut self) {
        // A few bytes between two large pieces are not worth giving the buffer up for.
        self.seal_copying_below(self.open.capacity() / 8);
    }

    /// Closes the open piece with no room to spare, since a message may have any number of them.
    fn seal_exactly(&mut self) {
        let copied_below = Self::BY_REFERENCE_BYTES.max(self.open.capacity() / 8);
        if self.open.len() >= copied_below {
            self.open.shrink_to_fit();
        }
        self.seal_copying_below(copied_below);
    }

    fn seal_copying_below(&mut self, bytes: usize) {
        let piece = match &self.open[self.open_start..] {
            [] => return,
            few if few.len() < bytes => Bytes::copy_from_slice(few),
            _ => Bytes::from(mem::take(&mut self.open)).split_off(self.open_start),
        };
        self.open.clear();
        self.open_start = 0;
        self.sealed_len += piece.len();
        self.sealed.push_back(piece);
    }

    /// Gives back what a buffer that grew by doubling has to spare, so that the length is the cost.
    pub(crate) fn trim(&mut self) {
        if self.open.capacity() - self.open.len() > (self.open.len() / 32).max(512) {
            self.open.shrink_to_fit();
        }
    }

    /// Moves the first `bytes` to the end of `target`.
    pub(crate) fn move_to(&mut self, mut bytes: usize, target: &mut Self) {
        if bytes >= Self::BY_REFERENCE_BYTES {
            self.seal();
        }
        while bytes > 0 {
            let step = bytes.min(self.chunk().len());
            match self.sealed.front() {
                Some(piece) if step >= Self::BY_REFERENCE_BYTES => {
                    target.push_piece(piece.slice(..step))
                }
                _ => target.put_slice(&self.chunk()[..step]),
            }
            self.advance(step);
            bytes -= step;
        }
    }

    /// The CRC32 of the first `bytes`.
    pub(crate) fn checksum(&self, mut bytes: usize) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for piece in self.pieces() {
            let step = bytes.min(piece.len());
            hasher.update(&piece[..step]);
            bytes -= step;
            if bytes == 0 {
                break;
            }
        }
        hasher.finalize()
    }

    /// All the bytes in one piece, copied only if they are in several.
    pub(crate) fn into_bytes(mut self) -> Bytes {
        self.seal();
        if self.sealed.len() == 1 {
            mem::take(&mut self.sealed[0])
        } else {
            self.copy_to_bytes(self.len())
        }
    }

    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let open = Some(&self.open[self.open_start..]).filter(|open| !open.is_empty());
        self.sealed.iter().map(|piece| &piece[..]).chain(open)
    }

    fn push_piece(&mut self, piece: Bytes) {
        self.seal();
        self.sealed_len += piece.len();
        self.sealed.push_back(piece);
    }
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        let mut payload = Self::default();
        if !bytes.is_empty() {
            payload.push_piece(bytes);
        }
        payload
    }
}

impl PartialEq for Payload {
    fn eq(&self, other: &Self) -> bool {
        self.pieces().flatten().eq(other.pieces().flatten())
    }
}

impl Buf for Payload {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn chunk(&self) -> &[u8] {
        self.sealed.front().map_or(&self.open[self.open_start..], |piece| piece)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let pairs = slices.iter_mut().zip(self.pieces());
        pairs.map(|(slice, piece)| *slice = IoSlice::new(piece)).count()
    }

    fn advance(&mut self, mut bytes: usize) {
        while let Some(piece) = self.sealed.front_mut() {
            let step = bytes.min(piece.len());
            self.sealed_len -= step;
            bytes -= step;
            if step < piece.len() {
                return piece.advance(step);
            }
            self.sealed.pop_front();
        }
        self.open_start += bytes;
    }
}
