//! A place in the rank order, from which a later search goes on.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use bytes::Bytes;

use crate::wire::{put_bytes, take_bytes};
use crate::{ShardId, message};

/// The first byte of a cursor's stored form.
const FORMAT: u8 = 1;

message! {
    /// A hit's place in the rank order. A search [after](super::Search::after) it skips no tie, and
    /// repeats none.
    ///
    /// It is a message, and as text it can be stored or handed to a user: see `Display` and `FromStr`.
    /// It means something only to searches with the same kind of sort key. The text is no secret and
    /// is not signed: its holder can read the hit's sort key and id, and can make up others.
    #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub struct Cursor {
        /// The hit's sort key.
        key: Bytes,
        /// Its shard.
        shard: ShardId,
        /// Its document's id.
        doc: Bytes,
    }
}

impl Cursor {
    /// Copies its parts, so that it keeps no received buffer.
    pub(crate) fn new(key: &[u8], shard: &ShardId, doc: &[u8]) -> Self {
        let [key, doc] = [key, doc].map(Bytes::copy_from_slice);
        Self { key, shard: shard.detached(), doc }
    }

    pub(super) fn seen_from(&self, shard: &ShardId) -> After<'_> {
        let ties = match shard.cmp(&self.shard) {
            Ordering::Less => Ties::None,
            Ordering::Equal => Ties::AfterDoc(&self.doc),
            Ordering::Greater => Ties::All,
        };
        After { key: &self.key, ties }
    }
}

/// In hex: the format, each part with its length, and a CRC-32 of all that.
impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = vec![FORMAT];
        for part in [&self.key[..], self.shard.as_bytes(), &self.doc] {
            put_bytes(&mut bytes, part);
        }
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        f.write_str(&hex::encode(bytes))
    }
}

impl FromStr for Cursor {
    type Err = CursorError;

    fn from_str(text: &str) -> Result<Self, CursorError> {
        let damaged = CursorError("this is no cursor, or not all of one; copy it as it was given");
        let bytes = hex::decode(text.trim()).map_err(|_| damaged)?;
        let (body, checksum) = bytes.split_last_chunk().ok_or(damaged)?;
        let mut rest = match body.split_first() {
            _ if crc32fast::hash(body).to_be_bytes() != *checksum => return Err(damaged),
            Some((&FORMAT, rest)) => rest,
            Some((&format, _)) if format > FORMAT => {
                return Err(CursorError("this cursor is of a later release; use that one"));
            }
            _ => return Err(damaged),
        };
        let mut part = || take_bytes(&mut rest).map(Bytes::copy_from_slice).map_err(|_| damaged);
        let cursor = Self { key: part()?, shard: part()?.into(), doc: part()? };
        if rest.is_empty() { Ok(cursor) } else { Err(damaged) }
    }
}

/// Text that is not a [`Cursor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CursorError(&'static str);

/// A cursor as one shard sees it.
#[derive(Clone, Copy, Debug)]
pub struct After<'a> {
    key: &'a [u8],
    ties: Ties<'a>,
}

/// Which of a shard's hits are wanted, of those whose sort key is the cursor's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ties<'a> {
    /// None of them: the cursor is in a later shard.
    None,
    /// Those whose id is above this, as bytes.
    AfterDoc(&'a [u8]),
    /// All of them: the cursor is in an earlier shard.
    All,
}

impl<'a> After<'a> {
    /// Whether a hit of this shard ranks after the cursor.
    pub fn admits(self, key: impl AsRef<[u8]>, doc: impl AsRef<[u8]>) -> bool {
        match (key.as_ref().cmp(self.key), self.ties) {
            (Ordering::Equal, Ties::AfterDoc(last)) => doc.as_ref() > last,
            (Ordering::Equal, ties) => ties == Ties::All,
            (order, _) => order == Ordering::Greater,
        }
    }

    /// The cursor's sort key, for an engine that seeks to it. It comes from a peer.
    pub fn sort_key(self) -> &'a [u8] {
        self.key
    }

    /// What to do with hits that have that same key.
    pub fn ties(self) -> Ties<'a> {
        self.ties
    }
}
