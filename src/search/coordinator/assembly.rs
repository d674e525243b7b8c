//! Puts one node's answer to one fetch request together, and checks that it is whole and in order.

use bytes::Bytes;

use crate::failure::{Code, Failure};
use crate::search::messages::{FetchChunk, FetchFinal};
use crate::search::packed::{Cursor, Document, Packed};

/// Give it a message only when it has no hits left, and none after [`Assembly::is_complete`].
#[derive(Debug, Default)]
pub struct Assembly {
    /// How many hits were asked for.
    asked: u64,
    /// How many the messages so far have brought.
    position: u64,
    is_complete: bool,
    hits: Cursor,
}

impl Assembly {
    pub fn new(asked: usize) -> Self {
        Self { asked: asked as u64, ..Self::default() }
    }

    #[inline]
    pub fn has_hits(&self) -> bool {
        self.hits.left > 0
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// The next document, of which there must be one. Its chunk is let go with the last.
    #[inline]
    pub fn take(&mut self) -> Result<Option<Bytes>, Failure> {
        self.hits.take_document().map_err(|error| Failure::undecodable("a fetched hit", &error))
    }

    pub fn push_chunk(&mut self, chunk: FetchChunk) -> Result<(), Failure> {
        let (position, hits) = match chunk {
            FetchChunk::Start(start) if start.total == self.asked => (0, start.hits),
            FetchChunk::Start(start) => return Err(self.miscount("START announces", start.total)),
            FetchChunk::Hits(_) if self.position == 0 => return Err(bad("HITS came before START")),
            FetchChunk::Hits(chunk) => (chunk.position, chunk.hits),
        };
        if hits.count() == 0 {
            return Err(bad("a chunk has no hits"));
        }
        self.push(position, hits)
    }

    /// A page may stop short of what was asked, after one hit or more. A stream may not.
    pub fn push_final(&mut self, last: FetchFinal, is_page: bool) -> Result<(), Failure> {
        let end = last.position.saturating_add(last.hits.count() as u64);
        if last.count != end {
            return Err(bad(format_args!("FINAL counts {} hits, but {end} came", last.count)));
        }
        if end != self.asked && !(is_page && end > 0) {
            return Err(self.miscount("FINAL ends after", end));
        }
        self.push(last.position, last.hits)?;
        self.is_complete = true;
        Ok(())
    }

    fn push(&mut self, position: u64, hits: Packed<Document>) -> Result<(), Failure> {
        if position != self.position {
            return Err(bad(format_args!(
                "hit {position} came where hit {} was due",
                self.position
            )));
        }
        let end = position + hits.count() as u64;
        if end > self.asked {
            return Err(self.miscount("it goes on to", end));
        }
        (self.position, self.hits) = (end, hits.into_cursor());
        Ok(())
    }

    fn miscount(&self, what: &str, count: u64) -> Failure {
        bad(format_args!("{what} {count} hits, but {} were asked for", self.asked))
    }
}

fn bad(what: impl std::fmt::Display) -> Failure {
    Failure::permanent(Code::BAD_MESSAGE, format_args!("the node's answer is wrong: {what}"))
}
