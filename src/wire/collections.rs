//! The encoding of lists, maps and sets.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, Hash};

use super::{Decode, DecodeError, Encode, EncodeError, Reader, Schema, Writer};

impl<T: Encode> Encode for [T] {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        encode_counted(writer, self.len(), |writer| T::encode_all(self, writer))
    }
}

impl<T: Encode> Encode for Vec<T> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        self.as_slice().encode(writer)
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let count = reader.count()?;
        reader.charge(count.saturating_mul(size_of::<T>()))?;
        reader.descend_into_list(count, |reader| T::decode_list(count, reader))
    }

    fn schema() -> Schema {
        Schema::List(Box::new(T::schema()))
    }
}

impl<K: Encode, V: Encode> Encode for BTreeMap<K, V> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        encode_each(writer, self.iter())
    }
}

impl<K: Decode + Ord, V: Decode> Decode for BTreeMap<K, V> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let (count, mut map) = (count_for_tree::<K, V>(reader)?, Self::new());
        decode_ascending(reader, count, |key, value| drop(map.insert(key, value)))?;
        Ok(map)
    }

    fn schema() -> Schema {
        Schema::Map(Box::new([K::schema(), V::schema()]))
    }
}

impl<T: Encode> Encode for BTreeSet<T> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        encode_each(writer, self.iter())
    }
}

impl<T: Decode + Ord> Decode for BTreeSet<T> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let (count, mut set) = (count_for_tree::<T, ()>(reader)?, Self::new());
        decode_ascending(reader, count, |item, ()| _ = set.insert(item))?;
        Ok(set)
    }

    fn schema() -> Schema {
        Schema::Set(Box::new(T::schema()))
    }
}

impl<K: Encode + Ord, V: Encode, S> Encode for HashMap<K, V, S> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        let mut entries = Vec::from_iter(self);
        entries.sort_unstable_by_key(|&(key, _)| key);
        entries.encode(writer)
    }
}

impl<K: Decode + Ord + Hash, V: Decode, S: BuildHasher + Default> Decode for HashMap<K, V, S> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let count = count_for_table::<(K, V)>(reader)?;
        let mut map = Self::with_capacity_and_hasher(count, S::default());
        decode_ascending(reader, count, |key, value| drop(map.insert(key, value)))?;
        Ok(map)
    }

    fn schema() -> Schema {
        <BTreeMap<K, V>>::schema()
    }
}

impl<T: Encode + Ord, S> Encode for HashSet<T, S> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        let mut items = Vec::from_iter(self);
        items.sort_unstable();
        items.encode(writer)
    }
}

impl<T: Decode + Ord + Hash, S: BuildHasher + Default> Decode for HashSet<T, S> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let count = count_for_table::<T>(reader)?;
        let mut set = Self::with_capacity_and_hasher(count, S::default());
        decode_ascending(reader, count, |item, ()| _ = set.insert(item))?;
        Ok(set)
    }

    fn schema() -> Schema {
        <BTreeSet<T>>::schema()
    }
}

fn encode_each(
    writer: &mut Writer,
    mut items: impl ExactSizeIterator<Item: Encode>,
) -> Result<(), EncodeError> {
    encode_counted(writer, items.len(), |writer| items.try_for_each(|item| item.encode(writer)))
}

fn encode_counted(
    writer: &mut Writer,
    count: usize,
    encode_items: impl FnOnce(&mut Writer) -> Result<(), EncodeError>,
) -> Result<(), EncodeError> {
    writer.put_varint(count as u64);
    let start = writer.len();
    encode_items(writer)?;
    if writer.len() - start < count {
        return Err(EncodeError::new("a list's items take no bytes; send their number instead"));
    }
    Ok(())
}

/// Reads a count, and charges for a B-tree of so many entries.
fn count_for_tree<K, V>(reader: &mut Reader<'_>) -> Result<usize, DecodeError> {
    // A node has room for 11 entries and 12 links, and holds 5 entries or more.
    let node_bytes = 11 * (size_of::<K>() + size_of::<V>()) + 16 * size_of::<usize>();
    let count = reader.count()?;
    reader.charge(count.div_ceil(5).saturating_mul(node_bytes))?;
    Ok(count)
}

/// Reads a count, and charges for a hash table of so many entries.
fn count_for_table<Entry>(reader: &mut Reader<'_>) -> Result<usize, DecodeError> {
    // A table's size is a power of two, and it is at most seven eighths full. Each place has a
    // control byte, and those of the first group are there twice.
    const GROUP: usize = 16;
    let count = reader.count()?;
    if count > 0 {
        let places = (count + count / 7 + 1).next_power_of_two().max(GROUP);
        reader.charge(places.saturating_mul(size_of::<Entry>() + 1).saturating_add(2 * GROUP))?;
    }
    Ok(count)
}

/// An entry is handed to `insert` only once the next key has been compared with its own.
fn decode_ascending<K: Decode + Ord, V: Decode>(
    reader: &mut Reader<'_>,
    count: usize,
    mut insert: impl FnMut(K, V),
) -> Result<(), DecodeError> {
    reader.descend_into_list(count, |reader| {
        let mut last: Option<(K, V)> = None;
        for _ in 0..count {
            let entry = <(K, V)>::decode(reader)?;
            if let Some((key, value)) = last.take() {
                if key >= entry.0 {
                    return Err(DecodeError::invalid("a map's or a set's keys do not ascend"));
                }
                insert(key, value);
            }
            last = Some(entry);
        }
        last.into_iter().for_each(|(key, value)| insert(key, value));
        Ok(())
    })
}
