//! Puts one node's answer to one fetch request together, and checks that it is whole and in order.

use std::sync::Arc;

use bytes::Bytes;

use crate::failure::Failure;
use crate::search::error::wrong_answer;
use crate::search::messages::{FetchChunk, FetchFinal};
use crate::search::packed::{Document, Items, Packed, take_document};
use crate::wire::DecodeError;

/// Reads the documents out of one request's messages. Give it a message only when it has no hits
/// left, and none after a FINAL.
///
/// Each chunk carries a clone of the `tag`, so a document reaches the tag through its chunk and
/// needs no reference count of its own for it.
#[derive(Debug)]
pub struct Assembly<Tag> {
    tag: Tag,
    /// How many hits were asked for.
    asked: u64,
    /// How many the messages so far have brought.
    position: u64,
    /// The chunk that is being read, how many hits it has left, and where the next begins.
    chunk: Option<Arc<Chunk<Tag>>>,
    left: usize,
    offset: usize,
}

#[derive(Debug)]
pub(super) struct Chunk<Tag> {
    bytes: Bytes,
    pub tag: Tag,
}

/// Where a document is in its chunk. A message is shorter than 4 GiB, so the offsets fit 32 bits.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    start: u32,
    end: u32,
}

impl Span {
    /// The start of a document that is gone. It lies beyond every end, so the range selects
    /// nothing. An `Option` would make a [`Slice`] longer than two words.
    const GONE: u32 = u32::MAX;
}

/// One document. It is two words, because millions pass by value.
#[derive(Clone, Debug)]
pub struct Slice<Tag> {
    chunk: Arc<Chunk<Tag>>,
    span: Span,
}

impl<Tag: Clone> Assembly<Tag> {
    pub fn new(tag: Tag, asked: usize) -> Self {
        Self { tag, asked: asked as u64, position: 0, chunk: None, left: 0, offset: 0 }
    }

    pub fn has_hits(&self) -> bool {
        self.left > 0
    }

    /// The next document, if one has come and is well formed. Its chunk is let go with the last.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Slice<Tag>> {
        let span = self.advance()?;
        let chunk = if self.left == 0 { self.chunk.take() } else { self.chunk.clone() }?;
        Some(Slice { chunk, span })
    }

    /// Like [`Assembly::take`], for a reader that keeps one handle to the chunk, in `kept`.
    #[inline(always)]
    pub(super) fn take_span(&mut self, kept: &mut Option<Arc<Chunk<Tag>>>) -> Option<Span> {
        let span = self.advance()?;
        if self.left == 0 {
            *kept = self.chunk.take();
        } else if kept.is_none() {
            kept.clone_from(&self.chunk);
        }
        Some(span)
    }

    /// Fails if the next document is the reason why [`Assembly::take`] gives none.
    pub fn check(&self) -> Result<(), Failure> {
        self.measure().map(drop).map_err(|error| Failure::undecodable("a fetched hit", &error))
    }

    pub fn push_chunk(&mut self, chunk: FetchChunk) -> Result<(), Failure> {
        let (position, hits) = match chunk {
            FetchChunk::Start(start) if start.total == self.asked => (0, start.hits),
            FetchChunk::Start(start) => return Err(self.miscount("START announces", start.total)),
            FetchChunk::Hits(_) if self.position == 0 => {
                return Err(wrong_answer("HITS came before START"));
            }
            FetchChunk::Hits(chunk) => (chunk.position, chunk.hits),
        };
        if hits.count() == 0 {
            return Err(wrong_answer("a chunk has no hits"));
        }
        // Only FINAL may bring the last hit, so that no reader stops before the count is checked.
        if position.saturating_add(hits.count() as u64) >= self.asked {
            return Err(
                self.miscount("before FINAL came", position.saturating_add(hits.count() as u64))
            );
        }
        self.push(position, hits)
    }

    /// A page may stop short of what was asked, after one hit or more. A stream may not.
    pub fn push_final(&mut self, last: FetchFinal, is_page: bool) -> Result<(), Failure> {
        let end = last.position.saturating_add(last.hits.count() as u64);
        if last.count != end {
            return Err(wrong_answer(format_args!(
                "FINAL counts {} hits, but {end} came",
                last.count
            )));
        }
        if end != self.asked && !(is_page && (1..self.asked).contains(&end)) {
            return Err(self.miscount("FINAL ends after", end));
        }
        self.push(last.position, last.hits)
    }

    #[inline(always)]
    fn advance(&mut self) -> Option<Span> {
        let (length, end) = self.measure().ok()??;
        self.left -= 1;
        self.offset = end;
        Some(Span {
            start: length.map_or(Span::GONE, |length| (end - length) as u32),
            end: end as u32,
        })
    }

    /// The length of the next document unless it is gone, and where it ends.
    #[inline(always)]
    fn measure(&self) -> Result<Option<(Option<usize>, usize)>, DecodeError> {
        let Some(chunk) = &self.chunk else { return Ok(None) };
        let mut rest = &chunk.bytes[self.offset..];
        let length = take_document(&mut rest)?.map(<[u8]>::len);
        if self.left == 1 && !rest.is_empty() {
            return Err(DecodeError::trailing(rest.len()));
        }
        Ok(Some((length, chunk.bytes.len() - rest.len())))
    }

    fn push(&mut self, position: u64, hits: Packed<Document>) -> Result<(), Failure> {
        if position != self.position {
            return Err(wrong_answer(format_args!(
                "hit {position} came where hit {} was due",
                self.position
            )));
        }
        let Items { left, bytes } = hits.into_items();
        self.chunk = (left > 0).then(|| Arc::new(Chunk { bytes, tag: self.tag.clone() }));
        (self.position, self.left, self.offset) = (position + left as u64, left, 0);
        Ok(())
    }

    fn miscount(&self, what: &str, count: u64) -> Failure {
        wrong_answer(format_args!("{what} {count} hits, but {} were asked for", self.asked))
    }
}

impl<Tag> Slice<Tag> {
    pub fn tag(&self) -> &Tag {
        &self.chunk.tag
    }

    #[inline]
    pub fn get(&self) -> Option<&[u8]> {
        self.chunk.get(self.span)
    }

    pub fn to_bytes(&self) -> Option<Bytes> {
        self.get().map(|document| self.chunk.bytes.slice_ref(document))
    }
}

impl<Tag> Chunk<Tag> {
    #[inline]
    pub(super) fn get(&self, span: Span) -> Option<&[u8]> {
        self.bytes.get(span.start as usize..span.end as usize)
    }
}
