//! The declared bodies of HELLO, GOODBYE and REQUEST.

use bytes::Bytes;

use crate::failure::Failure;
use crate::message;
use crate::wire::schema::{Schema, Threshold};
use crate::wire::{
    self, AppVersion, Decode, DecodeError, Encode, EncodeError, Reader, Version, Versions, Writer,
};

message! {
    #[derive(Clone, Debug, PartialEq)]
    pub struct Hello {
        /// The oldest transport version that the sender speaks.
        pub min_version: u32,
        /// The newest.
        pub max_version: u32,
        /// The oldest application version that the sender speaks.
        pub min_app_version: u32,
        /// The newest.
        pub max_app_version: u32,
        /// The cluster's name, which must be the same on both sides.
        pub cluster: String,
        /// The sender's name for itself.
        pub node: String,
        /// The longest frame body that the sender accepts. At least 4,096.
        pub max_frame_bytes: u32,
        /// The longest message that the sender accepts.
        pub max_message_bytes: u32,
        /// How many messages may be unfinished on their way to the sender. At least 1.
        pub max_unfinished: u32,
    }

    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    pub struct Offers {
        /// The codecs that the sender can inflate, as a sum: 1 for LZ4, and 2 for zstd.
        #[since(Threshold::UPLOADS)]
        pub codecs: u32,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub struct Goodbye {
        /// No call with a higher id has run or will run. From the dialling side, 0.
        pub last_call: u64,
        /// Why. With the code DRAINING from a listener, the other calls go on.
        pub reason: Failure,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub struct RequestHead {
        /// Which handler is meant.
        pub action: Name,
        /// How long the caller will wait, in milliseconds from the arrival of the whole request.
        pub timeout_ms: Option<u64>,
        /// Names and values. A receiver ignores those that it does not know.
        pub headers: Vec<(Name, Bytes)>,
        /// Present if the answer travels under credit.
        #[since(Threshold::STREAMS)]
        pub stream: Option<StreamTerms>,
        /// Present if the caller sends chunks.
        #[since(Threshold::UPLOADS)]
        pub upload: Option<UploadTerms>,
        /// Present if the request's body waits for room, and then its length.
        #[since(Threshold::UPLOADS)]
        pub waiting_bytes: Option<u32>,
        /// How to compress the answers: 1 where that helps, 2 with LZ4, 3 with zstd, and else not.
        #[since(Threshold::UPLOADS)]
        #[ignorable]
        pub compression: u32,
    }

    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct UploadTerms {
        /// Present if the request's body ends with the first chunk, and then that chunk's length.
        pub first_chunk_bytes: Option<u32>,
        /// Whether the caller's stream ends with the request.
        pub has_ended: bool,
    }

    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct StreamTerms {
        /// The first credit: the offset up to which the stream may send without an ACK.
        pub credit: u64,
        /// The longest message that the caller wants, where the answering side has a choice.
        pub chunk_bytes: u32,
    }
}

/// The body of a HELLO. It is read before there is a version, so its sender's newest decides what
/// follows the fields that all versions have.
#[derive(Clone, Debug)]
pub(crate) struct Greeting {
    pub hello: Hello,
    pub offers: Offers,
}

impl Greeting {
    fn versions(hello: &Hello) -> Versions {
        let newest = Version::new(hello.max_version.min(Version::LATEST.get()));
        Versions::new(newest.unwrap_or(Version::OLDEST), AppVersion::FIRST)
    }
}

impl Encode for Greeting {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        self.hello.encode(writer)?;
        writer.put_slice(&wire::to_bytes(&self.offers, Self::versions(&self.hello))?);
        Ok(())
    }
}

impl Decode for Greeting {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let hello = Hello::decode(reader)?;
        let rest = reader.take_rest();
        if rest.is_empty() {
            return Ok(Self { hello, offers: Offers::default() });
        }
        let offers = Offers::decode(&mut Reader::new(&rest, Self::versions(&hello), None))?;
        Ok(Self { hello, offers })
    }
}

/// Decodes the body of a HELLO, GOODBYE or FAILURE. The frame limit keeps these small, and they
/// do not depend on the connection's version.
pub(crate) fn decode_control<T: Decode>(body: &[u8]) -> Result<T, DecodeError> {
    let body = Bytes::copy_from_slice(body);
    let mut reader = Reader::new(&body, Versions::ANY, None);
    let value = T::decode(&mut reader)?;
    reader.expect_end()?;
    Ok(value)
}

/// A string that is a slice of the received buffer, so that routing a call allocates nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Name(Bytes);

impl Name {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }

    /// A copy that does not keep the received buffer.
    pub(crate) fn detached(&self) -> Self {
        Self(wire::detach(&self.0))
    }
}

impl From<&'static str> for Name {
    fn from(name: &'static str) -> Self {
        Self(name.into())
    }
}

impl From<String> for Name {
    fn from(name: String) -> Self {
        Self(name.into())
    }
}

impl Encode for Name {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        self.0.encode(writer)
    }
}

impl Decode for Name {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let bytes = reader.shared()?;
        str::from_utf8(&bytes).map_err(|_| DecodeError::invalid("a name is not UTF-8"))?;
        Ok(Self(bytes))
    }

    fn schema() -> Schema {
        String::schema()
    }
}
