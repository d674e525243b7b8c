//! The messages of a bulk write.

use bytes::Bytes;

use crate::Priority;
use crate::failure::Failure;
use crate::rpc::Action;
use crate::{ShardId, message};

/// Stores documents. The handler answers for each item, and says that one is stored only once it
/// is durable. An item replaces the document with its id, so a request is safe to repeat, as long
/// as a [`CopyGuard`](super::CopyGuard) keeps the repeats in order.
pub const BULK: Action<BulkRequest, BulkResponse> =
    Action::new("shardwire/bulk").priority(Priority::Bulk);

message! {
    /// Documents for one node to store.
    #[derive(Clone, Debug, PartialEq)]
    pub struct BulkRequest {
        /// The application's own, for all the items.
        params: Bytes,
        /// To be stored in this order.
        items: Vec<Item>,
    }

    /// One document to store.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Item {
        /// The shard that it belongs in.
        shard: ShardId,
        /// The same each time that the document is sent.
        id: Bytes,
        /// The document.
        source: Bytes,
    }

    /// What became of each item of a request.
    #[derive(Clone, Debug, PartialEq)]
    pub struct BulkResponse {
        /// One for each item, in order: absent if it is stored.
        failures: Vec<Option<Failure>>,
    }
}

impl BulkRequest {
    /// A request to store `items`. What `params` mean is up to the application.
    pub fn new(params: Bytes, items: Vec<Item>) -> Self {
        Self { params, items }
    }

    /// What the sender says about all the items.
    pub fn params(&self) -> &Bytes {
        &self.params
    }

    /// The items, in the order in which to store them.
    pub fn items(&self) -> &[Item] {
        &self.items
    }
}

impl Item {
    /// A document. Its `id` must be the same each time that its page is read.
    pub fn new(shard: impl Into<ShardId>, id: impl Into<Bytes>, source: impl Into<Bytes>) -> Self {
        Self { shard: shard.into(), id: id.into(), source: source.into() }
    }

    /// The shard that it belongs in.
    pub fn shard(&self) -> &ShardId {
        &self.shard
    }

    /// Its id.
    pub fn id(&self) -> &Bytes {
        &self.id
    }

    /// The document.
    pub fn source(&self) -> &Bytes {
        &self.source
    }
}

impl BulkResponse {
    /// The outcome of each item, in order.
    pub fn outcomes(&self) -> impl ExactSizeIterator<Item = Result<(), &Failure>> {
        self.failures.iter().map(|failure| failure.as_ref().map_or(Ok(()), Err))
    }
}

/// From the outcome of each item, in order.
impl FromIterator<Result<(), Failure>> for BulkResponse {
    fn from_iter<I: IntoIterator<Item = Result<(), Failure>>>(outcomes: I) -> Self {
        Self { failures: outcomes.into_iter().map(Result::err).collect() }
    }
}
