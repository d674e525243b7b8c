//! The descriptions of what every node has: the bodies of frames, and the built-in actions.

use std::sync::LazyLock;

use bytes::Bytes;
use serde_json::Value;

use super::to_json::{Renderer, Style};
use crate::bulk::{BULK, BulkRequest, BulkResponse};
use crate::replica::{CHECKPOINT, CheckpointRequest, PrimaryState};
use crate::rpc::{DESCRIBE, HEALTH, Health};
use crate::schema::Description;
use crate::schema::gather::Gatherer;
use crate::schema::model::{Action, Type, Types};
use crate::search::messages::{
    FETCH, FETCH_LONG, FETCH_PAGE, FetchChunk, FetchFinal, FetchPageRequest, FetchRequest,
    LongFetchRequest, MORE_HITS, MoreHits, MoreHitsRequest, MoreIds, NodeQueryRequest,
    NodeQueryResponse, QUERY, RELEASE, RENEW, SearchId,
};
use crate::wire::schema::Signature;
use crate::wire::{Decode, DecodeError, Raw, Reader, Version, Versions};

/// The application's own parts of them are `raw`.
pub static ACTIONS: LazyLock<Description> = LazyLock::new(|| {
    let actions = [
        (QUERY, Signature::of::<NodeQueryRequest<Raw>, NodeQueryResponse<Raw>>()),
        (
            FETCH,
            Signature::of::<FetchRequest<Raw>, FetchFinal>().with_handler_chunk::<FetchChunk>(),
        ),
        (FETCH_PAGE, Signature::of::<FetchPageRequest<Raw>, FetchFinal>()),
        (
            FETCH_LONG,
            Signature::of::<LongFetchRequest<Raw>, FetchFinal>()
                .with_caller_chunk::<MoreIds>()
                .with_handler_chunk::<FetchChunk>(),
        ),
        (MORE_HITS.name(), Signature::of::<MoreHitsRequest, MoreHits>()),
        (RENEW.name(), Signature::of::<SearchId, ()>()),
        (RELEASE.name(), Signature::of::<SearchId, ()>()),
        (BULK.name(), Signature::of::<BulkRequest, BulkResponse>()),
        (CHECKPOINT.name(), Signature::of::<CheckpointRequest, PrimaryState>()),
        (HEALTH.name(), Signature::of::<(), Health>()),
        (DESCRIBE.name(), Signature::of::<(), Description>()),
    ];
    let versions = [[Version::OLDEST.get(), Version::LATEST.get()], [1, 1]];
    Description::new(versions, actions.map(|(name, signature)| (name, signature, false)))
});

/// The built-in action of that name, with its name as it is kept here.
pub(super) fn action(name: &str) -> Option<(&'static str, &'static Action)> {
    ACTIONS.0.actions.get_key_value(name).map(|(name, action)| (name.as_str(), action))
}

/// One of a built-in action's messages, in brief.
pub(super) fn message(of: &Type, bytes: &Bytes, versions: Versions) -> Result<Value, DecodeError> {
    let renderer = Renderer { types: &ACTIONS.0.types, style: Style::Brief };
    renderer.whole(of, &mut Reader::new(bytes, versions, None))
}

/// The type of a frame's body.
pub(super) struct Body {
    types: Types,
    of: Type,
}

impl Body {
    pub(super) fn of<T: Decode>() -> Self {
        let mut gatherer = Gatherer::default();
        Self { of: gatherer.describe(&T::schema()), types: gatherer.types }
    }

    /// Reads it in brief, and leaves what follows.
    pub(super) fn read(&self, reader: &mut Reader<'_>) -> Result<Value, DecodeError> {
        Renderer { types: &self.types, style: Style::Brief }.value(&self.of, reader)
    }
}
