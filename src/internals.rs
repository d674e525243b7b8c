//! The state machines and the message catalogue, for this repository's tests and fuzzers.
//!
//! Nothing here is covered by the compatibility promises.

#![allow(missing_docs, clippy::missing_errors_doc)]

use bytes::Bytes;

use crate::breaker::Breaker;
pub use crate::breaker::class::Admission;
pub use crate::connection::{
    ActionTerms, Actions, CONNECTION_BYTES, CallOptions, Caller, Compressor, Connection,
    HandlerStart, Incoming, Key, Listener, ListenerEvent, MESSAGE_BYTES, Received, Request,
    SendStatus, Side, Sizing, StreamOptions, Transmit, UploadOptions,
};
pub use crate::failure::CODES;
pub use crate::inspect::built_in::ACTIONS as BUILT_IN_ACTIONS;
use crate::inspect::to_json::Renderer;
pub use crate::inspect::to_json::Style;
use crate::schema::gather::Gatherer;
use crate::search::Shard;
pub use crate::search::coordinator::assembly::Assembly;
use crate::search::coordinator::ranking::Ranker;
use crate::search::merge::Cut;
use crate::search::messages as search;
use crate::search::packed::Items;
pub use crate::wire::payload::Payload;
use crate::wire::schema::Schema;
use crate::wire::{self, Decode, DecodeError, Encode, Raw, Reader, Versions};
use crate::{Failure, bulk, frame, replica};

/// Merges the packed hits of nodes with one shard each, as a coordinator does. Returns how many rank.
pub fn rank(answers: &[(usize, Bytes)], top: usize, budget: &Breaker) -> Result<usize, Failure> {
    let mut ranker = Ranker::new(budget.tally().into(), Cut { top, is_collapsed: false });
    for (shard, (count, bytes)) in answers.iter().enumerate() {
        ranker.add(ranker.check(&Items { left: *count, bytes: bytes.clone() }, &[Some(shard)])?)?;
    }
    Ok(ranker.finish(0, vec![Shard::new(0, [""; 0]); answers.len()])?.len())
}

pub fn to_json(
    schema: &Schema,
    bytes: &Bytes,
    versions: Versions,
    style: Style,
) -> Result<serde_json::Value, DecodeError> {
    let mut gatherer = Gatherer::default();
    let of = gatherer.describe(schema);
    Renderer { types: &gatherer.types, style }.whole(&of, &mut Reader::new(bytes, versions, None))
}

/// A built-in message that is a whole frame body, request or answer.
#[derive(Clone, Debug)]
pub struct BuiltIn {
    pub schema: Schema,
    /// Decodes the message into its type, and encodes that again.
    pub recode: fn(&Bytes, Versions, &Breaker) -> Result<Bytes, DecodeError>,
}

pub fn built_in_messages() -> Vec<BuiltIn> {
    fn entry<T: Encode + Decode>() -> BuiltIn {
        let recode = |bytes: &Bytes, versions, budget: &Breaker| {
            let value = wire::from_bytes::<T>(bytes, versions, budget)?;
            Ok(wire::to_bytes(&*value, versions).expect("what a version can read, it can write"))
        };
        BuiltIn { schema: T::schema(), recode }
    }
    vec![
        entry::<frame::Hello>(),
        entry::<frame::Goodbye>(),
        entry::<Failure>(),
        entry::<frame::RequestHead>(),
        entry::<search::NodeQueryRequest<Raw>>(),
        entry::<search::NodeQueryResponse<Raw>>(),
        entry::<search::FetchRequest<Raw>>(),
        entry::<search::FetchPageRequest<Raw>>(),
        entry::<search::FetchChunk>(),
        entry::<search::FetchFinal>(),
        entry::<search::SearchId>(),
        entry::<bulk::BulkRequest>(),
        entry::<bulk::BulkResponse>(),
        entry::<replica::CheckpointRequest>(),
        entry::<replica::PrimaryState>(),
        entry::<bulk::Status>(),
        entry::<replica::Report>(),
        entry::<frame::Offers>(),
        entry::<crate::Health>(),
        entry::<search::MoreHitsRequest>(),
        entry::<search::MoreHits>(),
        entry::<search::LongFetchRequest<Raw>>(),
        entry::<search::MoreIds>(),
    ]
}
