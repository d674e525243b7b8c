//! Why a search failed.

use std::fmt;

use crate::ShardId;
use crate::failure::{Code, Failure};

/// Why a search failed. Each prints as one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum SearchError {
    /// A reducer failed. If several did, this is the first that the coordinator heard of.
    #[non_exhaustive]
    Reduction {
        /// The address of the node, or `None` for the coordinator's own reducer.
        node: Option<String>,
        /// The reducer's failure, with the code [`Code::REDUCTION_FAILED`].
        failure: Failure,
    },
    /// No copy of these shards answered, and partial results were not allowed or there were none.
    #[non_exhaustive]
    Shards {
        /// At least one, in the order of their ids.
        failed: Vec<ShardFailure>,
    },
    /// The coordinator itself could not go on: its budget tripped, or the search is malformed.
    #[non_exhaustive]
    Coordinator {
        /// What went wrong.
        failure: Failure,
    },
    /// A node did not deliver its hits.
    #[non_exhaustive]
    Fetch {
        /// The address of the node.
        node: String,
        /// What went wrong. An engine's failure names its shard in the detail `shard`.
        failure: Failure,
    },
}

impl SearchError {
    /// Whether the same search can succeed later.
    pub fn is_temporary(&self) -> bool {
        match self {
            Self::Shards { failed } => failed.iter().all(|shard| shard.failure.is_temporary()),
            Self::Reduction { failure, .. }
            | Self::Fetch { failure, .. }
            | Self::Coordinator { failure } => failure.is_temporary(),
        }
    }

    /// The code of the failure behind this, or of the first if there are several.
    pub fn code(&self) -> Code {
        match self {
            Self::Shards { failed } => {
                failed.first().map_or(Code::INTERNAL, |shard| shard.failure.code())
            }
            Self::Reduction { failure, .. }
            | Self::Fetch { failure, .. }
            | Self::Coordinator { failure } => failure.code(),
        }
    }

    pub(super) fn coordinator(failure: Failure) -> Self {
        Self::Coordinator { failure }
    }
}

impl fmt::Display for SearchError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reduction { node, failure } => {
                let node = node.as_deref().unwrap_or("the coordinator");
                write!(f, "the results could not be reduced on {node}: {failure}")
            }
            Self::Coordinator { failure } => failure.fmt(f),
            Self::Fetch { node, failure } => write!(f, "the fetch from {node} failed: {failure}"),
            Self::Shards { failed } => {
                // Shards mostly fail together, for one reason, which is said once.
                let alike = failed.chunk_by(|a, b| a.failure.message() == b.failure.message());
                for (index, group) in alike.enumerate() {
                    let ids: Vec<_> = group.iter().map(|failed| failed.shard.to_string()).collect();
                    let separator = if index == 0 { "" } else { ". Also, " };
                    write!(
                        f,
                        "{separator}shard {} failed: {}",
                        ids.join(", shard "),
                        group[0].failure
                    )?;
                }
                Ok(())
            }
        }
    }
}

impl std::error::Error for SearchError {}

/// For a handler that coordinates a search and passes its error on.
impl From<SearchError> for Failure {
    fn from(error: SearchError) -> Self {
        if error.is_temporary() {
            Self::temporary(error.code(), error)
        } else {
            Self::permanent(error.code(), error)
        }
    }
}

/// A shard of which no copy answered.
#[derive(Clone, Debug)]
pub struct ShardFailure {
    pub(super) shard: ShardId,
    pub(super) failure: Failure,
}

impl ShardFailure {
    /// The shard.
    pub fn shard(&self) -> &ShardId {
        &self.shard
    }

    /// How the last copy that was tried failed.
    pub fn failure(&self) -> &Failure {
        &self.failure
    }
}

impl fmt::Display for ShardFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shard {} failed: {}", self.shard, self.failure)
    }
}
