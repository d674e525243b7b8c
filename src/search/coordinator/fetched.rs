//! What a fetch yields: a hit with its document, or with the reason why it has none.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::assembly::Slice;
use super::ranking::{Hit, Ranking};
use crate::failure::Failure;
use crate::search::SearchError;

/// A hit whose document could not be fetched. Unlike one that is gone, it may well still exist.
#[derive(Clone, Debug)]
pub struct MissingHit {
    pub(super) hit: Hit,
    pub(super) node: Arc<str>,
    pub(super) failure: Arc<Failure>,
}

impl MissingHit {
    /// The hit.
    pub fn hit(&self) -> Hit {
        self.hit.clone()
    }

    /// The address of the last node that was asked for it.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// How that node failed.
    pub fn failure(&self) -> &Failure {
        &self.failure
    }
}

impl fmt::Display for MissingHit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hit {} did not come from {}: {}", self.hit.index, self.node, self.failure)
    }
}

impl std::error::Error for MissingHit {}

impl From<MissingHit> for SearchError {
    fn from(missing: MissingHit) -> Self {
        Self::Fetch {
            node: missing.node.to_string(),
            failure: Arc::unwrap_or_clone(missing.failure),
        }
    }
}

/// A hit with its document.
///
/// It is a handle into a received chunk, all of which stays charged while any part is kept. Copy a
/// small document that you keep for long.
#[derive(Clone)]
pub struct Fetched {
    pub(super) document: Slice<Arc<Ranking>>,
    pub(super) index: usize,
}

impl Fetched {
    /// The hit.
    pub fn hit(&self) -> Hit {
        Hit { ranking: self.document.tag().clone(), index: self.index }
    }

    /// The document, or `None` if it is gone.
    #[inline]
    pub fn source(&self) -> Option<&[u8]> {
        self.document.get()
    }

    /// Like [`Fetched::source`], as a handle of its own to the chunk. Nothing is copied.
    pub fn source_bytes(&self) -> Option<Bytes> {
        self.document.to_bytes()
    }
}

impl fmt::Debug for Fetched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetched")
            .field("hit", &self.hit())
            .field("source", &self.source_bytes())
            .finish()
    }
}
