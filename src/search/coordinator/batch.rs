//! The fetched hits that are there at one time, borrowed from their chunks.

use std::fmt;
use std::sync::Arc;

use super::Hit;
use super::assembly::{Chunk, Span};
use super::ranking::Ranking;

/// A batch has at most this many hits, so that its list stays small and in the cache.
pub(super) const MAX_HITS: usize = 1024;

/// Some hits of a fetch with their documents, in order. See [`Fetch::next_batch`](super::Fetch::next_batch).
pub struct FetchBatch {
    /// At most one chunk for each node fetch, so a batch ends where the one that is due needs its
    /// next chunk.
    pub(super) chunks: Vec<Option<Arc<Chunk<Arc<Ranking>>>>>,
    pub(super) hits: Vec<BatchHit>,
}

pub(super) struct BatchHit {
    pub index: usize,
    pub node_fetch: usize,
    pub span: Span,
}

impl FetchBatch {
    /// The hits. There is at least one.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = BorrowedHit<'_>> {
        self.hits.iter().map(|&BatchHit { index, node_fetch, span }| {
            let chunk =
                self.chunks[node_fetch].as_deref().expect("a batch has the chunks of its hits");
            BorrowedHit { ranking: &chunk.tag, index, source: chunk.get(span) }
        })
    }

    pub(super) fn empty() -> Self {
        Self { chunks: Vec::new(), hits: Vec::new() }
    }

    pub(super) fn clear(&mut self) {
        self.chunks.clear();
        self.hits.clear();
    }
}

impl fmt::Debug for FetchBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// A hit with its document, for as long as its [`FetchBatch`] is there.
#[derive(Clone, Copy)]
pub struct BorrowedHit<'a> {
    ranking: &'a Arc<Ranking>,
    index: usize,
    source: Option<&'a [u8]>,
}

impl<'a> BorrowedHit<'a> {
    /// The hit, as a handle of its own.
    pub fn hit(self) -> Hit {
        Hit { ranking: self.ranking.clone(), index: self.index }
    }

    /// The document, or `None` if it is gone.
    #[inline]
    pub fn source(self) -> Option<&'a [u8]> {
        self.source
    }
}

impl fmt::Debug for BorrowedHit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BorrowedHit").field("hit", &self.hit()).finish_non_exhaustive()
    }
}
