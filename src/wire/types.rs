//! The encoding of the types that messages are built from.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use super::schema::Schema;
use super::{Decode, DecodeError, Encode, EncodeError, Reader, Writer, to_payload};

/// Implements both traits for a type that has no parameters.
macro_rules! scalar {
    ($type:ty, $name:expr, |$value:ident, $writer:ident| $encode:expr, |$reader:ident| $decode:expr) => {
        impl Encode for $type {
            #[inline]
            fn encode(&self, $writer: &mut Writer) -> Result<(), EncodeError> {
                let $value = self;
                $encode;
                Ok(())
            }
        }

        impl Decode for $type {
            #[inline]
            fn decode($reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
                $decode
            }

            fn schema() -> Schema {
                Schema::Named($name)
            }
        }
    };
}

macro_rules! fixed {
    ($($type:ty),*) => {$(
        scalar!($type, stringify!($type), |value, writer| writer.put_slice(&value.to_be_bytes()),
            |reader| reader.array().map(Self::from_be_bytes));
    )*};
}

macro_rules! unsigned {
    ($($type:ty),*) => {$(
        scalar!($type, stringify!($type), |value, writer| writer.put_varint(*value as u64),
            |reader| narrow(reader.varint()?));
    )*};
}

// Zigzag: 0, -1, 1, -2 and so on, so that small negative numbers stay short.
macro_rules! signed {
    ($($type:ty),*) => {$(
        scalar!($type, stringify!($type), |value, writer| {
            let wide = i64::from(*value);
            writer.put_varint(((wide << 1) ^ (wide >> 63)) as u64)
        }, |reader| {
            let folded = reader.varint()?;
            narrow((folded >> 1) as i64 ^ -((folded & 1) as i64))
        });
    )*};
}

fixed!(u8, i8, u128, i128, f32, f64);
unsigned!(u16, u32, u64, usize);
signed!(i16, i32, i64);

scalar!((), "unit", |_value, _writer| {}, |_reader| Ok(()));

scalar!(bool, "bool", |value, writer| writer.put_slice(&[u8::from(*value)]), |reader| {
    match reader.array()? {
        [0] => Ok(false),
        [1] => Ok(true),
        [other] => Err(DecodeError::invalid(format!("{other} is neither 0 nor 1"))),
    }
});

scalar!(String, "string", |value, writer| value.as_str().encode(writer)?, |reader| {
    let text = reader.text()?;
    reader.charge(text.len())?;
    Ok(text.to_owned())
});

scalar!(
    Bytes,
    "bytes",
    |value, writer| {
        writer.put_varint(value.len() as u64);
        writer.put_shared(value)
    },
    |reader| reader.shared()
);

/// All the bytes that are left: a stand-in for a user's message whose type is not known.
#[cfg(feature = "inspect")]
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Raw(pub Bytes);

#[cfg(feature = "inspect")]
scalar!(Raw, "raw", |value, writer| writer.put_shared(&value.0), |reader| {
    Ok(Self(reader.take_rest()))
});

fn narrow<Wide, Narrow: TryFrom<Wide>>(number: Wide) -> Result<Narrow, DecodeError> {
    Narrow::try_from(number).map_err(|_| DecodeError::invalid("a number is too large for its type"))
}

impl Encode for str {
    #[inline]
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        writer.put_varint(self.len() as u64);
        writer.put_slice(self.as_bytes());
        Ok(())
    }
}

impl<T: Encode + ?Sized> Encode for &T {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        T::encode(self, writer)
    }
}

impl<const N: usize> Encode for [u8; N] {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        writer.put_slice(self);
        Ok(())
    }
}

impl<const N: usize> Decode for [u8; N] {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        reader.array()
    }

    fn schema() -> Schema {
        Schema::FixedBytes(N)
    }
}

impl<T: Encode> Encode for Option<T> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        self.is_some().encode(writer)?;
        self.as_ref().map_or(Ok(()), |value| value.encode(writer))
    }
}

impl<T: Decode> Decode for Option<T> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        bool::decode(reader)?.then(|| T::decode(reader)).transpose()
    }

    fn schema() -> Schema {
        Schema::Option(Box::new(T::schema()))
    }
}

impl<A: Encode, B: Encode> Encode for (A, B) {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        self.0.encode(writer)?;
        self.1.encode(writer)
    }
}

impl<A: Decode, B: Decode> Decode for (A, B) {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok((A::decode(reader)?, B::decode(reader)?))
    }

    fn schema() -> Schema {
        Schema::Pair(Box::new([A::schema(), B::schema()]))
    }
}

impl<T: Encode> Encode for Vec<T> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        encode_list(writer, self.iter(), |item, writer| item.encode(writer))
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let count = reader.count()?;
        reader.charge(count.saturating_mul(size_of::<T>()))?;
        reader.descend(|reader| {
            let mut items = Self::with_capacity(count);
            for _ in 0..count {
                items.push(T::decode(reader)?);
            }
            Ok(items)
        })
    }

    fn schema() -> Schema {
        Schema::List(Box::new(T::schema()))
    }
}

impl<K: Encode, V: Encode> Encode for BTreeMap<K, V> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        encode_list(writer, self.iter(), |(key, value), writer| {
            key.encode(writer)?;
            value.encode(writer)
        })
    }
}

impl<K: Decode + Ord, V: Decode> Decode for BTreeMap<K, V> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        // A B-tree node has room for 11 entries and 12 links, and holds 5 entries or more.
        let node_bytes = 11 * (size_of::<K>() + size_of::<V>()) + 16 * size_of::<usize>();
        let count = reader.count()?;
        reader.charge(count.div_ceil(5).saturating_mul(node_bytes))?;
        reader.descend(|reader| {
            let mut map = Self::new();
            for _ in 0..count {
                let (key, value) = <(K, V)>::decode(reader)?;
                if map.last_key_value().is_some_and(|(last, _)| *last >= key) {
                    return Err(DecodeError::invalid("a map's keys do not ascend"));
                }
                map.insert(key, value);
            }
            Ok(map)
        })
    }

    fn schema() -> Schema {
        <Vec<(K, V)>>::schema()
    }
}

fn encode_list<T>(
    writer: &mut Writer,
    mut items: impl ExactSizeIterator<Item = T>,
    encode: impl Fn(T, &mut Writer) -> Result<(), EncodeError>,
) -> Result<(), EncodeError> {
    let count = items.len();
    writer.put_varint(count as u64);
    let start = writer.len();
    items.try_for_each(|item| encode(item, writer))?;
    if writer.len() - start < count {
        return Err(EncodeError::new("a list's items take no bytes; send their number instead"));
    }
    Ok(())
}

macro_rules! pointer {
    ($($pointer:ident + $header_bytes:expr),*) => {$(
        impl<T: Encode + ?Sized> Encode for $pointer<T> {
            fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
                (**self).encode(writer)
            }
        }

        impl<T: Decode> Decode for $pointer<T> {
            fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
                reader.charge(size_of::<T>() + $header_bytes)?;
                reader.descend(T::decode).map(Self::new)
            }

            fn schema() -> Schema {
                T::schema()
            }
        }
    )*};
}

pointer!(Box + 0, Arc + 2 * size_of::<usize>());

/// A user's message within a built-in one. It has a length, so that a reader who does not know
/// its type can step over it.
#[derive(Clone, Debug, PartialEq)]
pub struct Nested<T>(pub T);

impl<T: Encode> Encode for Nested<T> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        writer.put_payload(&to_payload(&self.0, writer.versions())?);
        Ok(())
    }
}

impl<T: Decode> Decode for Nested<T> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        reader.delimited(T::decode).map(Self)
    }

    fn schema() -> Schema {
        Schema::Named("nested")
    }
}
