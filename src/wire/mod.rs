//! How values become bytes, at the versions that two peers agreed on.
//!
//! Declare messages with [`#[derive(Message)]`](macro@crate::Message). It builds on these types:
//!
//! | kind | types |
//! | --- | --- |
//! | plain | `bool`, the integers, `f32`, `f64`, `()`, `Duration` |
//! | text and bytes | `String`, `Box<str>`, `Arc<str>`, [`Bytes`], `Vec<u8>` |
//! | wrappers | `Option`, `Result`, `Box`, `Arc`, `PhantomData`, tuples of up to 12, arrays |
//! | collections | `Vec`, `BTreeMap`, `HashMap`, `BTreeSet`, `HashSet`. Keys need `Ord`, because they are sent in order. |
//! | other encodings | `Prost` and `Json`, with the features `prost` and `json`; [`Raw`] |
//!
//! Implement [`Encode`] and [`Decode`] by hand only for a type that none of these can express.

mod collections;
mod error;
#[cfg(any(feature = "json", feature = "prost"))]
mod foreign;
mod macros;
pub(crate) mod payload;
mod reader;
#[doc(hidden)]
pub mod schema;
mod types;
mod version;
mod writer;

use bytes::Bytes;

pub use self::error::{DecodeError, DecodeErrorKind, EncodeError};
#[cfg(feature = "json")]
pub use self::foreign::Json;
#[cfg(feature = "prost")]
pub use self::foreign::Prost;
pub(crate) use self::payload::Payload;
pub use self::reader::Reader;
pub(crate) use self::reader::{DEFAULT_MAX_DEPTH, take_bytes, take_varint};
pub use self::schema::Schema;
pub(crate) use self::types::Nested;
pub use self::types::Raw;
pub use self::version::{AppVersion, Version, Versions};
pub use self::writer::Writer;
pub(crate) use self::writer::{put_bytes, put_varint, varint_len};
use crate::breaker::{Breaker, Charged};

/// A value that can be sent.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a shardwire message",
    note = "add `#[derive(shardwire::Message)]` to it, or send it as `Prost<{Self}>` or `Json<{Self}>`"
)]
pub trait Encode {
    /// Appends the value, as [`Writer::versions`] has it.
    ///
    /// # Errors
    /// If those versions have no way to say it.
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError>;

    /// Writes the items of a list or an array. Bytes do that in one step.
    #[doc(hidden)]
    fn encode_all(items: &[Self], writer: &mut Writer) -> Result<(), EncodeError>
    where
        Self: Sized,
    {
        items.iter().try_for_each(|item| item.encode(writer))
    }
}

/// A value that can be received.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a shardwire message",
    note = "add `#[derive(shardwire::Message)]` to it, or send it as `Prost<{Self}>` or `Json<{Self}>`"
)]
pub trait Decode: Sized {
    /// Reads one value, as [`Reader::versions`] has it.
    ///
    /// The bytes come from a peer. An implementation must not panic on any of them, and calls
    /// [`Reader::charge`] before it allocates by itself.
    ///
    /// # Errors
    /// If the bytes are not such a value, or the budget has no room for it.
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError>;

    /// The type's shape on the wire, for a server's description.
    ///
    /// A hand-written type that is sent as another gives that one's, as in `u64::schema()`. If it
    /// does not, tools cannot read it, and a check for compatibility sees only its name.
    fn schema() -> Schema {
        Schema::Opaque(std::any::type_name::<Self>())
    }

    /// Reads the items of a list, for which the budget has been charged.
    #[doc(hidden)]
    fn decode_list(count: usize, reader: &mut Reader<'_>) -> Result<Vec<Self>, DecodeError> {
        let mut items = Vec::with_capacity(count);
        for _ in 0..count {
            items.push(Self::decode(reader)?);
        }
        Ok(items)
    }

    #[doc(hidden)]
    fn decode_array<const N: usize>(reader: &mut Reader<'_>) -> Result<[Self; N], DecodeError> {
        let mut items = [const { None }; N];
        for item in &mut items {
            *item = Some(Self::decode(reader)?);
        }
        Ok(items.map(|item| item.expect("each was read")))
    }
}

/// Encodes one whole message.
///
/// # Errors
/// If the value sets a field or uses a variant that `versions` lack.
pub fn to_bytes<T: Encode + ?Sized>(value: &T, versions: Versions) -> Result<Bytes, EncodeError> {
    Ok(to_payload(value, versions)?.into_bytes())
}

/// Decodes one whole message, and charges what that allocates to `budget`.
///
/// # Errors
/// If the bytes are not exactly one such message, or the budget has no room for it.
pub fn from_bytes<T: Decode>(
    bytes: &Bytes,
    versions: Versions,
    budget: &Breaker,
) -> Result<Charged<T>, DecodeError> {
    Reader::new(bytes, versions, Some(budget)).finish()
}

/// A copy of a received field that does not keep its message.
///
/// A [`Bytes`] field is a slice of the buffer that its message came in, and all of that buffer stays
/// charged for as long as the field is kept. Detach a small one before you store it. The copy is
/// yours, and no budget counts it. A field that is always stored can be declared as `Vec<u8>`
/// instead, which is the same on the wire.
pub fn detach(field: &Bytes) -> Bytes {
    Bytes::copy_from_slice(field)
}

pub(crate) fn to_payload<T: Encode + ?Sized>(
    value: &T,
    versions: Versions,
) -> Result<Payload, EncodeError> {
    let mut writer = Writer::new(versions);
    value.encode(&mut writer)?;
    Ok(writer.finish())
}
