//! How values become bytes, at the versions that two peers agreed on.
//!
//! Declare messages with [`message!`](crate::message). The types that it builds on are `bool`,
//! the integers, `f32`, `f64`, `String`, [`Bytes`], `[u8; N]`, `()`, pairs, `Option`, `Vec`,
//! `BTreeMap`, `Box` and `Arc`. Implement [`Encode`] and [`Decode`] by hand only for a type that
//! none of these can express.

mod error;
mod macros;
pub(crate) mod payload;
mod reader;
#[doc(hidden)]
pub mod schema;
pub(crate) mod types;
mod version;
mod writer;

use bytes::Bytes;

pub use self::error::{DecodeError, DecodeErrorKind, EncodeError};
pub(crate) use self::payload::Payload;
pub use self::reader::Reader;
pub(crate) use self::reader::{DEFAULT_MAX_DEPTH, take_bytes, take_varint};
pub(crate) use self::types::Nested;
#[cfg(feature = "inspect")]
pub(crate) use self::types::Raw;
pub use self::version::{AppVersion, Version, Versions};
pub use self::writer::Writer;
pub(crate) use self::writer::{put_bytes, put_varint, varint_len};
use crate::breaker::{Breaker, Charged};

/// A value that can be sent.
pub trait Encode {
    /// Appends the value, as [`Writer::versions`] has it.
    ///
    /// # Errors
    /// If those versions have no way to say it.
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError>;
}

/// A value that can be received.
pub trait Decode: Sized {
    /// Reads one value, as [`Reader::versions`] has it.
    ///
    /// The bytes come from a peer. An implementation must not panic on any of them, and calls
    /// [`Reader::charge`] before it allocates by itself.
    ///
    /// # Errors
    /// If the bytes are not such a value, or the budget has no room for it.
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError>;

    #[doc(hidden)]
    fn schema() -> schema::Schema {
        schema::Schema::Named(std::any::type_name::<Self>())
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

pub(crate) fn to_payload<T: Encode + ?Sized>(
    value: &T,
    versions: Versions,
) -> Result<Payload, EncodeError> {
    let mut writer = Writer::new(versions);
    value.encode(&mut writer)?;
    Ok(writer.finish())
}
