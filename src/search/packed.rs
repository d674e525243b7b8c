//! Lists of hits that stay in the buffer they came in. No other file knows how a hit is laid out.
//!
//! A packed list has a count and a length, so decoding one only takes a slice. Its items are
//! checked as they are used, and none of them allocates.

use std::marker::PhantomData;
use std::ops::Range;

use bytes::{Buf, Bytes};

use crate::message;
use crate::util::saturating_usize;
use crate::wire::schema::Schema;
use crate::wire::{
    Decode, DecodeError, Encode, EncodeError, Payload, Reader, Writer, put_bytes, put_varint,
    take_bytes, take_varint, varint_len,
};

/// What [`put_wanted`] writes at once for a short id, and so needs beyond the end of a list.
const SLACK_BYTES: usize = 24;

// These two say what the items look like. The code below reads and writes the same in place.
message! {
    #[derive(Clone, Debug, PartialEq)]
    pub struct RankedHit {
        /// The index of its shard in the request.
        pub shard: u32,
        /// Bytes that compare in rank order.
        pub key: Bytes,
        /// The document's id within its shard.
        pub doc: Bytes,
        /// The engine's own. Empty if there is none.
        pub data: Bytes,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub struct WantedHit {
        /// The index of its shard in the request.
        pub shard: u32,
        /// The document's id within its shard.
        pub doc: Bytes,
    }
}

/// A document's source, or that it is gone: its length plus one and its bytes, or zero.
#[derive(Clone, Debug, PartialEq)]
pub struct Document;

pub trait Item {
    fn schema() -> Schema;
}

impl<T: Decode> Item for T {
    fn schema() -> Schema {
        <T as Decode>::schema()
    }
}

impl Item for Document {
    fn schema() -> Schema {
        Schema::Named("document")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Packed<T> {
    count: usize,
    bytes: Payload,
    item: PhantomData<T>,
}

impl<T> Packed<T> {
    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self { count: 0, bytes: Payload::with_capacity(bytes), item: PhantomData }
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.count
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Call when the list is complete, so that encoding it does not copy it. This gives back the room
    /// that the list has to spare, since only its length is charged.
    pub(crate) fn sealed(mut self) -> Self {
        self.bytes.trim();
        self.bytes.seal();
        self
    }

    pub(crate) fn into_items(self) -> Items {
        Items { left: self.count, bytes: self.bytes.into_bytes() }
    }
}

impl Packed<RankedHit> {
    /// Adds a hit as another list has it.
    #[inline]
    pub(crate) fn push_encoded(&mut self, hit: &[u8]) {
        self.count += 1;
        self.bytes.put_slice(hit);
    }
}

impl Packed<Document> {
    /// The most that a document takes beyond its source.
    pub(crate) const OVERHEAD_BYTES: usize = 5;

    #[inline]
    pub(crate) fn push_copy(&mut self, source: &[u8]) {
        self.begin(source.len() + 1).put_slice(source);
    }

    #[inline]
    pub(crate) fn push_shared(&mut self, source: &Bytes) {
        self.begin(source.len() + 1).put_shared(source);
    }

    pub(crate) fn push_gone(&mut self) {
        self.begin(0);
    }

    pub(crate) fn reserve(&mut self, bytes: usize) {
        self.bytes.end().reserve_exact(bytes);
    }

    #[inline]
    fn begin(&mut self, prefix: usize) -> &mut Payload {
        self.count += 1;
        put_varint(self.bytes.end(), prefix as u64);
        &mut self.bytes
    }
}

impl<T> Encode for Packed<T> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        writer.put_varint(self.count as u64);
        writer.put_payload(&self.bytes);
        Ok(())
    }
}

impl<T: Item> Decode for Packed<T> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let (count, bytes) = (reader.count()?, reader.shared()?);
        if count > bytes.len() || (count == 0) != bytes.is_empty() {
            return Err(DecodeError::invalid("a packed list's count does not fit its length"));
        }
        Ok(Self { count, bytes: bytes.into(), item: PhantomData })
    }

    fn schema() -> Schema {
        Schema::Packed(Box::new(<T as Item>::schema()))
    }
}

/// The items of a packed list that have yet to be read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Items {
    pub left: usize,
    pub bytes: Bytes,
}

impl Items {
    /// Takes up to `count` hits of a list that this node wrote, as a copy.
    pub(crate) fn split_ranked(&mut self, count: usize) -> Packed<RankedHit> {
        let (count, bytes) = (count.min(self.left), self.ranked_len(count));
        self.left -= count;
        let bytes = Bytes::copy_from_slice(&self.bytes.split_to(bytes));
        Packed { count, bytes: bytes.into(), item: PhantomData }
    }

    /// The first `count` hits of a list that this node wrote. Only a part of a list is copied.
    pub(crate) fn first_ranked(&self, count: usize) -> Packed<RankedHit> {
        if count < self.left {
            return self.clone().split_ranked(count);
        }
        Packed { count: self.left, bytes: self.bytes.clone().into(), item: PhantomData }
    }

    /// The bytes that the first `count` hits take.
    pub(crate) fn ranked_len(&self, count: usize) -> usize {
        let mut rest = &self.bytes[..];
        for _ in 0..count.min(self.left) {
            HitRef::take(&mut rest).ok();
        }
        self.bytes.len() - rest.len()
    }

    /// Steps over `count` items that take `bytes`. After the last, the buffer is let go.
    #[inline]
    pub(crate) fn advance(&mut self, count: usize, bytes: usize) -> Result<(), DecodeError> {
        self.left -= count;
        self.bytes.advance(bytes);
        match (self.left, self.bytes.len()) {
            (0, 0) => self.bytes = Bytes::new(),
            (0, extra) => return Err(DecodeError::trailing(extra)),
            _ => {}
        }
        Ok(())
    }

    /// The most that these ranked hits take once their shards have other numbers.
    pub(crate) fn renumbered_len(&self, highest_shard: usize) -> usize {
        self.bytes.len() + self.left * (varint_len(highest_shard as u64) - 1)
    }

    /// Steps over up to `count` wanted hits that this node packed itself, and stops early once it
    /// has `bytes` of them. Returns them as a list.
    pub(crate) fn split_wanted(&mut self, count: usize, bytes: usize) -> Packed<WantedHit> {
        let (mut taken, mut rest) = (self.left, &[][..]);
        if count < self.left || bytes < self.bytes.len() {
            rest = &self.bytes[..bytes.min(self.bytes.len())];
            let most_bytes = rest.len();
            taken = skip_alike(&mut rest, count, usize::MAX);
            rest = &self.bytes[most_bytes - rest.len()..];
            while taken < count
                && self.bytes.len() - rest.len() < bytes
                && take_wanted(&mut rest).is_ok()
            {
                taken += 1;
            }
        }
        self.left -= taken;
        let bytes = self.bytes.split_to(self.bytes.len() - rest.len());
        Packed { count: taken, bytes: bytes.into(), item: PhantomData }
    }
}

/// A [`Document`] in place.
#[inline(always)]
pub(crate) fn take_document<'a>(rest: &mut &'a [u8]) -> Result<Option<&'a [u8]>, DecodeError> {
    let Some(length) = take_varint(rest)?.checked_sub(1) else { return Ok(None) };
    rest.split_off(..saturating_usize(length)).map(Some).ok_or_else(DecodeError::truncated)
}

/// A [`WantedHit`] in place: its shard's index and its document id. Short ids in the first 128
/// shards take the path that is inlined.
#[inline(always)]
pub(crate) fn take_wanted<'a>(rest: &mut &'a [u8]) -> Result<ShardAndId<'a>, DecodeError> {
    if let &[shard @ ..0x80, length @ ..0x80, ref tail @ ..] = *rest
        && let Some((doc, tail)) = tail.split_at_checked(length.into())
    {
        *rest = tail;
        return Ok((shard.into(), doc));
    }
    let (wanted, after) = take_long_wanted(rest)?;
    *rest = after;
    Ok(wanted)
}

/// The index of a wanted hit's shard, and the hit's id.
type ShardAndId<'a> = (usize, &'a [u8]);

/// It takes the slice by value, so that its callers can keep theirs in registers.
#[cold]
fn take_long_wanted(mut rest: &[u8]) -> Result<(ShardAndId<'_>, &[u8]), DecodeError> {
    Ok(((saturating_usize(take_varint(&mut rest)?), take_bytes(&mut rest)?), rest))
}

/// Steps over up to `most` wanted hits for as long as they are as short as the first, and of one of
/// so many `shards`. Returns how many those were.
///
/// Ids mostly have one length. Where each begins is then known without reading those before it,
/// which makes this several times quicker than [`take_wanted`].
pub(crate) fn skip_alike(rest: &mut &[u8], most: usize, shards: usize) -> usize {
    let &[_, length @ ..0x80, ..] = *rest else { return 0 };
    let (hit_bytes, shards) = (2 + usize::from(length), shards.min(0x80));
    let is_alike = |hit: &&[u8]| usize::from(hit[0]) < shards && hit[1] == length;
    let count = rest.chunks_exact(hit_bytes).take(most).take_while(is_alike).count();
    *rest = &rest[count * hit_bytes..];
    count
}

/// Appends a [`WantedHit`] whose id is at `doc` in a `run` of ranked hits.
///
/// No node works until its list is made, so it is worth sparing a call to `memcpy` for each id.
#[inline(always)]
pub(crate) fn put_wanted(list: &mut Vec<u8>, shard: u32, run: &[u8], doc: Range<usize>) {
    // The length of a short id is the byte before it.
    match run[doc.start - 1..].first_chunk::<{ SLACK_BYTES - 1 }>() {
        Some(short) if shard < 0x80 && doc.len() < short.len() => {
            let end = list.len() + 2 + doc.len();
            list.push(shard as u8);
            list.extend_from_slice(short);
            list.truncate(end);
        }
        _ => {
            put_varint(list, shard.into());
            put_bytes(list, &run[doc]);
        }
    }
}

/// What an id of this length takes in a [`WantedHit`].
#[inline]
pub(crate) fn wanted_doc_len(length: usize) -> usize {
    varint_len(length as u64) + length
}

/// What so many wanted `hits` of one shard take, if their ids take `doc_bytes`.
pub(crate) fn wanted_len(shard: u32, hits: usize, doc_bytes: usize) -> usize {
    hits * varint_len(shard.into()) + doc_bytes
}

/// The capacity with which a list of `bytes` never grows in [`put_wanted`].
pub(crate) fn wanted_capacity(bytes: usize) -> usize {
    bytes + SLACK_BYTES
}

/// A [`RankedHit`] in place. The order of the fields is the rank order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HitRef<'a> {
    pub key: &'a [u8],
    pub shard: usize,
    pub doc: &'a [u8],
    pub data: &'a [u8],
}

impl<'a> HitRef<'a> {
    #[inline(always)]
    pub(crate) fn take(rest: &mut &'a [u8]) -> Result<Self, DecodeError> {
        let shard = saturating_usize(take_varint(rest)?);
        Ok(Self { shard, key: take_bytes(rest)?, doc: take_bytes(rest)?, data: take_bytes(rest)? })
    }

    /// The hits of a run that this node wrote itself.
    pub(crate) fn all(mut run: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || (!run.is_empty()).then(|| Self::take(&mut run).ok())?)
    }

    /// The key of the first hit of a run that this node wrote.
    #[inline(always)]
    pub(crate) fn first_key(mut run: &'a [u8]) -> Option<&'a [u8]> {
        if run.is_empty() {
            return None;
        }
        take_varint(&mut run).and_then(|_shard| take_bytes(&mut run)).ok()
    }

    /// Engines mostly give keys and ids of a fixed length. Once inlined, this is then a few stores.
    #[inline(always)]
    pub(crate) fn put(self, buffer: &mut Vec<u8>) {
        let Self { key, shard, doc, data } = self;
        if shard | key.len() | doc.len() | data.len() >= 0x80 {
            return self.put_long(buffer);
        }
        let start = buffer.len();
        buffer.resize(start + 4 + key.len() + doc.len() + data.len(), 0);
        let (first, mut rest) = buffer[start..].split_at_mut(1);
        first[0] = shard as u8;
        for field in [key, doc, data] {
            let (place, after) = rest.split_at_mut(1 + field.len());
            place[0] = field.len() as u8;
            place[1..].copy_from_slice(field);
            rest = after;
        }
    }

    /// Like [`HitRef::put`], for a hit that is `encoded` already but for the number of its shard.
    #[inline(always)]
    pub(crate) fn put_renumbered(self, mut encoded: &[u8], buffer: &mut Vec<u8>) {
        take_varint(&mut encoded).ok();
        put_varint(buffer, self.shard as u64);
        buffer.extend_from_slice(encoded);
    }

    fn put_long(self, buffer: &mut Vec<u8>) {
        put_varint(buffer, self.shard as u64);
        [self.key, self.doc, self.data].iter().for_each(|field| put_bytes(buffer, field));
    }

    #[inline]
    pub(crate) fn encoded_len(self) -> usize {
        let length = |field: &[u8]| varint_len(field.len() as u64) + field.len();
        varint_len(self.shard as u64) + length(self.key) + length(self.doc) + length(self.data)
    }

    /// Where its document id is, from the start of the encoded hit.
    #[inline]
    pub(crate) fn doc_range(self) -> Range<usize> {
        let end = self.encoded_len() - self.data.len() - varint_len(self.data.len() as u64);
        end - self.doc.len()..end
    }

    /// The two parts of the data of a hit in a collapsed query.
    pub(crate) fn group_and_data(self) -> Result<(Option<&'a [u8]>, &'a [u8]), DecodeError> {
        let mut data = self.data;
        Ok((take_document(&mut data)?, data))
    }

    /// The inverse of [`HitRef::group_and_data`].
    pub(crate) fn data_in_group(group: Option<&[u8]>, data: &[u8]) -> Vec<u8> {
        let mut both = Vec::new();
        put_varint(&mut both, group.map_or(0, |group| group.len() as u64 + 1));
        both.extend_from_slice(group.unwrap_or_default());
        both.extend_from_slice(data);
        both
    }

    #[inline(always)]
    pub(crate) fn ranks_before(self, other: Self) -> bool {
        match (key_prefix(self.key), key_prefix(other.key)) {
            (ours, theirs) if ours != theirs => ours < theirs,
            _ => (self.key, self.shard, self.doc) < (other.key, other.shard, other.doc),
        }
    }
}

/// The start of a sort key as a number. Two keys whose prefixes differ are in the order of those.
#[inline(always)]
pub(crate) fn key_prefix(key: &[u8]) -> u64 {
    match key.first_chunk() {
        Some(&prefix) => u64::from_be_bytes(prefix),
        None => (key.iter().zip((0..8).rev()))
            .fold(0, |prefix, (&byte, place)| prefix | u64::from(byte) << (8 * place)),
    }
}

/// How many hits a list has that this node wrote.
pub(crate) fn count_wanted(mut list: &[u8]) -> usize {
    std::iter::from_fn(|| (!list.is_empty()).then(|| take_wanted(&mut list).ok())?).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_skipped_together_only_while_they_are_alike() {
        let skipped =
            |mut list: &[u8], most, shards| (skip_alike(&mut list, most, shards), list.len());
        let list = [0, 1, 7, 2, 1, 7, 1, 1, 7, 0, 2, 7, 7];
        assert_eq!(skipped(&list, 9, 3), (3, 4), "another length");
        assert_eq!(skipped(&list, 2, 3), (2, 7), "as many as were wanted");
        assert_eq!(skipped(&list, 9, 2), (1, 10), "a shard that is not listed");
        assert_eq!(skipped(&list[..8], 9, 3), (2, 2), "an id that is cut short");
        assert_eq!(skipped(&[0x80, 1, 1, 7], 9, 999), (0, 4), "a shard of two bytes");
    }

    /// A chunk is charged by its length, and its room is reserved by a guess.
    #[test]
    fn a_sealed_list_has_no_room_to_spare() {
        let mut documents = Packed::<Document>::with_capacity(256 << 10);
        documents.push_copy(&[0; 64 << 10]);
        let bytes = documents.sealed().into_items().bytes.try_into_mut().unwrap();
        assert_eq!(bytes.capacity(), bytes.len());
    }
}
