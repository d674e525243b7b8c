//! The encoding of the types that messages are built from, but for the collections.

use std::any::type_name;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::schema::{Member, Schema};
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

fixed!(i8, u128, i128, f32, f64);
unsigned!(u16, u32, u64, usize);
signed!(i16, i32, i64);

impl Encode for u8 {
    #[inline]
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        Self::encode_all(&[*self], writer)
    }

    #[inline]
    fn encode_all(items: &[Self], writer: &mut Writer) -> Result<(), EncodeError> {
        writer.put_slice(items);
        Ok(())
    }
}

impl Decode for u8 {
    #[inline]
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        reader.array().map(|[byte]| byte)
    }

    fn schema() -> Schema {
        Schema::Named("u8")
    }

    fn decode_list(count: usize, reader: &mut Reader<'_>) -> Result<Vec<Self>, DecodeError> {
        reader.take(count).map(<[Self]>::to_vec)
    }

    #[inline]
    fn decode_array<const N: usize>(reader: &mut Reader<'_>) -> Result<[Self; N], DecodeError> {
        reader.array()
    }
}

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

/// A whole message as its bytes, with no length before them, for a relay or a tool that does not
/// know its type. Decoding takes all that is left, so nothing may follow it in a message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Raw(pub Bytes);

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

impl Encode for Duration {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        (self.as_secs(), self.subsec_nanos()).encode(writer)
    }
}

impl Decode for Duration {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        match Decode::decode(reader)? {
            (secs, nanos @ ..1_000_000_000) => Ok(Self::new(secs, nanos)),
            _ => Err(DecodeError::invalid("a duration's nanoseconds make a second or more")),
        }
    }

    fn schema() -> Schema {
        let members = || {
            vec![
                Member::new("secs", None, u64::schema()),
                Member::new("nanos", None, u32::schema()),
            ]
        };
        Schema::Struct(type_name::<Self>(), members, "")
    }
}

impl<T: Encode, const N: usize> Encode for [T; N] {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        T::encode_all(self, writer)
    }
}

impl<T: Decode, const N: usize> Decode for [T; N] {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        T::decode_array(reader)
    }

    fn schema() -> Schema {
        Schema::Array(Box::new(T::schema()), N)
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

impl<T: Encode, E: Encode> Encode for Result<T, E> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        match self {
            Ok(value) => (0_u32, value).encode(writer),
            Err(error) => (1_u32, error).encode(writer),
        }
    }
}

impl<T: Decode, E: Decode> Decode for Result<T, E> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        match u32::decode(reader)? {
            0 => T::decode(reader).map(Ok),
            1 => E::decode(reader).map(Err),
            other => Err(DecodeError::unknown_variant(other, "Result")),
        }
    }

    fn schema() -> Schema {
        let members = || {
            vec![Member::new("Ok", Some(0), T::schema()), Member::new("Err", Some(1), E::schema())]
        };
        Schema::Enum(type_name::<Self>(), members, "")
    }
}

/// Implements both traits for the tuple of these types, and for every shorter one.
macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Encode, $($rest: Encode),*> Encode for ($first, $($rest),*) {
            #[allow(non_snake_case, reason = "each item is named after its type")]
            fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
                let ($first, $($rest),*) = self;
                $first.encode(writer)?;
                $($rest.encode(writer)?;)*
                Ok(())
            }
        }

        impl<$first: Decode, $($rest: Decode),*> Decode for ($first, $($rest),*) {
            fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
                Ok(($first::decode(reader)?, $($rest::decode(reader)?),*))
            }

            fn schema() -> Schema {
                Schema::Tuple(vec![$first::schema(), $($rest::schema()),*])
            }
        }

        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L);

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

        impl Decode for $pointer<str> {
            fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
                let text = reader.text()?;
                reader.charge(text.len() + $header_bytes)?;
                Ok(text.into())
            }

            fn schema() -> Schema {
                String::schema()
            }
        }
    )*};
}

impl<T> Encode for PhantomData<T> {
    fn encode(&self, _: &mut Writer) -> Result<(), EncodeError> {
        Ok(())
    }
}

impl<T> Decode for PhantomData<T> {
    fn decode(_: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(Self)
    }

    fn schema() -> Schema {
        <()>::schema()
    }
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
        Schema::Nested(Box::new(T::schema()))
    }
}
