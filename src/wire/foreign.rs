//! Messages that another library encodes.

use std::ops::{Deref, DerefMut};

use bytes::Bytes;

use super::{Decode, DecodeError, Encode, EncodeError, Reader, Schema, Writer};
#[cfg(feature = "json")]
use crate::util::start_of;

/// More than a failure's message can hold.
#[cfg(feature = "json")]
const MAX_REASON_BYTES: usize = 2048;

/// A prost message as a request, a chunk, a reply or a field. On the wire it is a [`Bytes`].
///
/// The budget counts the encoded message, and as much again for what decoding builds. prost does
/// not say what it allocates, and a list of tiny nested messages takes many times its length, which
/// is not counted. Fields that prost keeps as `Bytes` are slices of the received buffer.
///
/// ```
/// use shardwire::{Action, wire::Prost};
///
/// #[derive(prost::Message)]
/// struct Lookup {
///     #[prost(string, tag = "1")]
///     key: String,
/// }
///
/// const LOOKUP: Action<Prost<Lookup>, bool> = Action::new("store/lookup");
/// ```
#[cfg(feature = "prost")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Prost<T>(pub T);

#[cfg(feature = "prost")]
impl<T: prost::Message> Encode for Prost<T> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        Bytes::from(self.0.encode_to_vec()).encode(writer)
    }
}

#[cfg(feature = "prost")]
impl<T: prost::Message + Default> Decode for Prost<T> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let bytes = reader.shared()?;
        reader.charge(bytes.len())?;
        T::decode(bytes).map(Self).map_err(|error| DecodeError::invalid(error.to_string()))
    }

    fn schema() -> Schema {
        Schema::Named("protobuf")
    }
}

/// A serde type as a request, a chunk, a reply or a field. On the wire it is a `String` of JSON.
///
/// The budget counts the text, and as much again for what decoding builds. serde does not say what
/// it allocates, and a tree of tiny values takes many times its length, which is not counted.
///
/// JSON has no infinity and no NaN. serde writes them as `null`, which an `Option` reads as `None`
/// and a plain float refuses.
///
/// ```
/// use shardwire::{Action, wire::Json};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Settings {
///     replicas: u32,
/// }
///
/// const CONFIGURE: Action<Json<Settings>, ()> = Action::new("index/configure");
/// ```
#[cfg(feature = "json")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Json<T>(pub T);

#[cfg(feature = "json")]
impl<T: serde::Serialize> Encode for Json<T> {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        let text = serde_json::to_vec(&self.0)
            .map_err(|error| EncodeError::new(format!("the value has no JSON form: {error}")))?;
        // Only its length is charged, so it must have no room to spare.
        Bytes::from(text.into_boxed_slice()).encode(writer)
    }
}

#[cfg(feature = "json")]
impl<T: serde::de::DeserializeOwned> Decode for Json<T> {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let text = reader.text()?;
        reader.charge(text.len())?;
        let parsed = serde_json::from_str(text);
        // The error may quote a whole string.
        parsed.map(Self).map_err(|error| {
            DecodeError::invalid(start_of(format_args!("in its JSON, {error}"), MAX_REASON_BYTES))
        })
    }

    fn schema() -> Schema {
        Schema::Named("json")
    }
}

macro_rules! wrapper {
    ($name:ident) => {
        impl<T> From<T> for $name<T> {
            fn from(value: T) -> Self {
                Self(value)
            }
        }

        impl<T> Deref for $name<T> {
            type Target = T;

            fn deref(&self) -> &T {
                &self.0
            }
        }

        impl<T> DerefMut for $name<T> {
            fn deref_mut(&mut self) -> &mut T {
                &mut self.0
            }
        }
    };
}

#[cfg(feature = "prost")]
wrapper!(Prost);
#[cfg(feature = "json")]
wrapper!(Json);
