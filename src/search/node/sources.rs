//! Where an engine puts the documents of a fetch: straight into the chunks that will carry them.

use std::collections::VecDeque;
use std::{fmt, mem};

use bytes::Bytes;

use crate::search::packed::{Document, Packed};
use crate::wire::Payload;

/// The most that a chunk's own fields take, statistics aside.
pub(super) const ENVELOPE_BYTES: usize = 48;

/// What a closed chunk holds beyond its documents. Without it, tiny chunks would seem to be free.
const CHUNK_STATE_BYTES: usize = 256;

/// The first window is small, because nothing is known yet of how large the documents are.
const FIRST_WINDOW_HITS: usize = 16;
const MAX_WINDOW_HITS: usize = 4096;

/// A visit to the engine is worth this much, however small the chunks are.
const MIN_WINDOW_BYTES: usize = 16 << 10;

/// Takes the sources of a [`FetchWindow`](super::FetchWindow)'s documents, in the window's order.
pub struct Sources {
    full: VecDeque<Packed<Document>>,
    open: Packed<Document>,
    room_bytes: usize,
    /// What this window has brought, and what would be enough.
    count: usize,
    bytes: usize,
    enough_bytes: usize,
}

impl Sources {
    /// Adds the next document, by copying it.
    #[inline]
    pub fn push(&mut self, source: &[u8]) {
        self.chunk_for(source.len()).push_copy(source);
    }

    /// Adds the next document. From 4 KiB on it is not copied, but held until it is written.
    #[inline(always)]
    pub fn push_shared(&mut self, source: &Bytes) {
        self.chunk_for(source.len()).push_shared(source);
    }

    /// Says that the next document is gone.
    pub fn push_gone(&mut self) {
        self.chunk_for(0).push_gone();
    }

    /// Whether to stop for now. The node holds all that it is given until the coordinator has room
    /// for it, and asks again for the rest of the window.
    #[inline]
    pub fn has_enough(&self) -> bool {
        self.bytes >= self.enough_bytes
    }

    pub(super) fn new(chunk_bytes: usize) -> Self {
        Self {
            full: VecDeque::new(),
            open: Packed::with_capacity(0),
            room_bytes: chunk_bytes.saturating_sub(ENVELOPE_BYTES),
            count: 0,
            bytes: 0,
            enough_bytes: 0,
        }
    }

    /// Begins a window, and says how many of the hits that are `left` it should have: by the size
    /// of the last window's documents, enough to close the open chunk.
    pub(super) fn begin_window(&mut self, left: usize) -> usize {
        let mean_bytes = self.bytes.checked_div(self.count).map(|bytes| bytes.max(1));
        let free_bytes = self.room_bytes.saturating_sub(self.open.bytes());
        (self.count, self.bytes, self.enough_bytes) = (0, 0, free_bytes.max(MIN_WINDOW_BYTES));
        let Some(mean_bytes) = mean_bytes else { return left.min(FIRST_WINDOW_HITS) };
        if mean_bytes < Payload::BY_REFERENCE_BYTES {
            self.open.reserve(free_bytes.min(left.saturating_mul(2 * mean_bytes)));
        }
        left.min(self.enough_bytes / mean_bytes + 1).min(MAX_WINDOW_HITS)
    }

    /// How many documents this window has brought.
    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// The next chunk that has room for no more, or if `is_all`, for which no more will come.
    pub(super) fn take_chunk(&mut self, is_all: bool) -> Option<Packed<Document>> {
        let is_closed = self.open.count() > 0 && self.open.bytes() >= self.room_bytes;
        self.full.pop_front().or_else(|| (is_all || is_closed).then(|| self.take_open()))
    }

    #[inline]
    fn chunk_for(&mut self, length: usize) -> &mut Packed<Document> {
        if self.open.bytes() + length + Packed::<Document>::OVERHEAD_BYTES > self.room_bytes {
            self.close_chunk();
        }
        self.count += 1;
        self.bytes += length;
        &mut self.open
    }

    #[cold]
    fn close_chunk(&mut self) {
        if self.open.count() > 0 {
            let chunk = self.take_open();
            self.full.push_back(chunk);
            self.bytes += CHUNK_STATE_BYTES;
        }
    }

    fn take_open(&mut self) -> Packed<Document> {
        mem::replace(&mut self.open, Packed::with_capacity(0)).sealed()
    }
}

impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sources").field("count", &self.count).finish_non_exhaustive()
    }
}
