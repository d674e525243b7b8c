//! What the two ends send each other. shardwire's `spec/grpc.md` has the rules.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use shardwire::wire::{Decode, DecodeError, Encode, EncodeError, Raw, Reader, Schema, Writer};
use shardwire::{DuplexAction, Message};

/// The action for every gRPC method. The caller's chunks are the request's body, and the answers
/// are the response.
pub const METHOD: DuplexAction<(), Raw, Part, Part> = DuplexAction::prefix("/");

/// The request headers that every gRPC call has, and that are therefore not sent.
pub const IMPLIED_HEADERS: [(HeaderName, HeaderValue); 2] = [
    (http::header::TE, HeaderValue::from_static("trailers")),
    (http::header::CONTENT_TYPE, HeaderValue::from_static("application/grpc")),
];

pub const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// The most entries in the headers, and in the trailers. tonic puts both into one map, and panics
/// if that outgrows 24,576. Its own transport takes 16 KiB of either, which is at most 512 entries.
pub const MAX_METADATA_ENTRIES: usize = 4096;

/// The most that tags and lengths add to a part, to metadata or to one of its entries.
const LENGTHS_BYTES: usize = 8;

/// As much of a response as was ready at one time. A small one is a single part.
#[derive(Message, Debug, Default)]
pub struct Part {
    /// Present in the first part, and only there.
    pub head: Option<Head>,
    pub data: Bytes,
    /// Present in the last part, and only there. It is empty if the response has no trailers.
    pub trailers: Option<Metadata>,
}

#[derive(Message, Debug)]
pub struct Head {
    pub http_status: u16,
    pub headers: Metadata,
}

/// Headers or trailers. The map is boxed, so that a part is small.
#[derive(Debug, Default)]
pub struct Metadata(pub Box<HeaderMap>);

impl Part {
    pub fn is_empty(&self) -> bool {
        self.head.is_none() && self.data.is_empty()
    }

    /// A bound on its encoded length.
    pub fn most_bytes(&self) -> usize {
        let head_bytes = self.head.as_ref().map_or(0, |head| head.headers.most_bytes());
        let trailer_bytes = self.trailers.as_ref().map_or(0, Metadata::most_bytes);
        LENGTHS_BYTES + head_bytes + self.data.len() + trailer_bytes
    }
}

impl Metadata {
    /// A bound on its encoded length.
    pub fn most_bytes(&self) -> usize {
        let entries = self.0.iter().map(|(name, value)| name.as_str().len() + value.len());
        LENGTHS_BYTES + entries.map(|text_bytes| LENGTHS_BYTES + text_bytes).sum::<usize>()
    }
}

impl From<HeaderMap> for Metadata {
    fn from(map: HeaderMap) -> Self {
        Self(Box::new(map))
    }
}

impl Encode for Metadata {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        self.0.len().encode(writer)?;
        self.0.iter().try_for_each(|(name, value)| (name.as_str(), value.as_bytes()).encode(writer))
    }
}

impl Decode for Metadata {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        /// What an entry takes beside its text, in a map that has just grown.
        const ENTRY_BYTES: usize = 256;
        let mut map = HeaderMap::new();
        let count = usize::decode(reader)?;
        if count > MAX_METADATA_ENTRIES {
            let message = format!("its metadata has over {MAX_METADATA_ENTRIES} entries");
            return Err(DecodeError::invalid(message));
        }
        for _ in 0..count {
            let (name, value) = <(Bytes, Bytes)>::decode(reader)?;
            reader.charge(ENTRY_BYTES + name.len() + value.len())?;
            append(&mut map, &name, &value)
                .map_err(|error| DecodeError::invalid(format!("its metadata has {error}")))?;
        }
        Ok(map.into())
    }

    fn schema() -> Schema {
        <Vec<(String, Bytes)>>::schema()
    }
}

/// Adds copies, so that metadata which is kept does not keep the message that it came in.
pub fn append(map: &mut HeaderMap, name: &[u8], value: &[u8]) -> Result<(), http::Error> {
    // Every successful response has these two, which then need no copy.
    let (name, value) = match (name, value) {
        (b"content-type", b"application/grpc") => {
            const {
                (
                    HeaderName::from_static("content-type"),
                    HeaderValue::from_static("application/grpc"),
                )
            }
        }
        (b"grpc-status", b"0") => const { (GRPC_STATUS, HeaderValue::from_static("0")) },
        _ => (HeaderName::from_lowercase(name)?, HeaderValue::from_bytes(value)?),
    };
    map.try_append(name, value)?;
    Ok(())
}

/// Takes the next chunk off the front of `data`. What is left of a buffer just over `most_bytes` is
/// then short, and shares a write with the next.
pub fn next_chunk(data: &mut Bytes, most_bytes: usize) -> Bytes {
    data.split_to(data.len().min(most_bytes))
}
