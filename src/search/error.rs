//! Why a search failed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, LazyLock};

use super::Attempt;
use super::listing::Listing;
use super::messages::EVERY_COPY_DETAIL;
use crate::ShardId;
use crate::failure::{Code, Failure};

/// How many different causes an error's text gives.
const DESCRIBED_CAUSES: usize = 4;

/// Why a search failed. Each prints as one line of bounded length, with the cause first.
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
        /// Every request that the query made.
        attempts: Vec<Attempt>,
    },
    /// No copy of these shards answered, and partial results were not allowed or there were none.
    #[non_exhaustive]
    Shards {
        /// At least one, in the order of their ids.
        failed: Vec<ShardFailure>,
        /// Every request that the query made.
        attempts: Vec<Attempt>,
    },
    /// The coordinator itself could not go on: its budget tripped, or the search is malformed.
    #[non_exhaustive]
    Coordinator {
        /// What went wrong.
        failure: Failure,
    },
    /// A node did not deliver its hits: in a fetch, or after a second round that asked for too few.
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
            Self::Shards { failed, .. } => failed.iter().all(ShardFailure::is_temporary),
            Self::Reduction { failure, .. }
            | Self::Fetch { failure, .. }
            | Self::Coordinator { failure } => failure.is_temporary(),
        }
    }

    /// The code of the failure behind this, or of the first if there are several.
    pub fn code(&self) -> Code {
        match self {
            Self::Shards { failed, .. } => {
                failed.first().map_or(Code::INTERNAL, |shard| shard.failure().code())
            }
            Self::Reduction { failure, .. }
            | Self::Fetch { failure, .. }
            | Self::Coordinator { failure } => failure.code(),
        }
    }

    /// Every request that the query made, if a shard or a reducer is what failed.
    pub fn attempts(&self) -> &[Attempt] {
        match self {
            Self::Shards { attempts, .. } | Self::Reduction { attempts, .. } => attempts,
            Self::Coordinator { .. } | Self::Fetch { .. } => &[],
        }
    }

    pub(super) fn coordinator(failure: Failure) -> Self {
        Self::Coordinator { failure }
    }
}

impl fmt::Display for SearchError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reduction { node, failure, .. } => {
                let node = node.as_deref().unwrap_or("the coordinator");
                write!(f, "the results could not be reduced on {node}: {failure}")
            }
            Self::Coordinator { failure } => failure.fmt(f),
            Self::Fetch { node, failure } => write!(f, "the fetch from {node} failed: {failure}"),
            Self::Shards { failed, .. } => describe(failed, f),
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
    /// Empty if the shard has no copy.
    pub(super) copies: Vec<Arc<CopyFailure>>,
    /// Whether the search is at a point in time, so that only a copy with the snapshot counts.
    pub(super) needs_snapshot: bool,
}

/// How one copy of a shard failed. Shards that failed alike on a node share one.
#[derive(Debug)]
pub(super) struct CopyFailure {
    pub node: Arc<str>,
    pub failure: Arc<Failure>,
    /// The same, with the node's address in its message.
    pub with_node: Failure,
}

impl ShardFailure {
    /// The shard.
    pub fn shard(&self) -> &ShardId {
        &self.shard
    }

    /// How the last copy that was tried failed.
    pub fn failure(&self) -> &Failure {
        self.copies.last().map_or_else(|| self.no_copy(), |copy| &copy.with_node)
    }

    /// The address and the failure of each copy that was tried, in the order in which they failed.
    pub fn copies(&self) -> impl ExactSizeIterator<Item = (&str, &Failure)> {
        self.copies.iter().map(|copy| (&*copy.node, &*copy.failure))
    }

    /// Whether any copy may answer later.
    fn is_temporary(&self) -> bool {
        let is_final = |failure: &Failure| failure.detail(EVERY_COPY_DETAIL).is_some();
        match self.copies().find(|(_, failure)| is_final(failure)) {
            Some((_, verdict)) => verdict.is_temporary(),
            None if self.copies.is_empty() => self.no_copy().is_temporary(),
            None => self.copies().any(|(_, cause)| cause.is_temporary()),
        }
    }

    fn no_copy(&self) -> &'static Failure {
        static NO_NODE: LazyLock<Failure> = LazyLock::new(|| {
            Failure::temporary(Code::UNAVAILABLE, "no node that holds it is known or up")
        });
        static NO_SNAPSHOT: LazyLock<Failure> = LazyLock::new(|| {
            let message = "the point in time has no snapshot of it; keep new snapshots";
            Failure::permanent(Code::CONTEXT_LOST, message)
        });
        if self.needs_snapshot { &NO_SNAPSHOT } else { &NO_NODE }
    }
}

impl fmt::Display for ShardFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe(std::slice::from_ref(self), f)
    }
}

/// The failure for a node's answer that breaks a rule of the search protocol.
pub(super) fn wrong_answer(what: impl fmt::Display) -> Failure {
    Failure::permanent(Code::BAD_MESSAGE, format_args!("the node's answer is wrong: {what}"))
}

/// The shards that failed with one message, and where.
struct Cause<'a> {
    failure: &'a Failure,
    nodes: BTreeSet<&'a str>,
    shards: Listing,
    last_shard: Option<&'a ShardId>,
}

/// Shards mostly fail together and for one reason, which is said once.
fn describe(failed: &[ShardFailure], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let (mut causes, mut by_message) = (Vec::new(), BTreeMap::new());
    for lost @ ShardFailure { shard, copies, .. } in failed {
        let tried = copies.iter().map(|copy| (Some(&*copy.node), &*copy.failure));
        for (node, failure) in tried.chain(copies.is_empty().then(|| (None, lost.no_copy()))) {
            let index = *by_message.entry(failure.message()).or_insert_with(|| {
                let (nodes, shards, last_shard) = Default::default();
                causes.push(Cause { failure, nodes, shards, last_shard });
                causes.len() - 1
            });
            let cause: &mut Cause<'_> = &mut causes[index];
            cause.nodes.extend(node);
            if cause.last_shard.replace(shard) != Some(shard) {
                cause.shards.push_shard(shard);
            }
        }
    }
    for (index, cause) in causes.iter().take(DESCRIBED_CAUSES).enumerate() {
        let separator = if index == 0 { "" } else { ". Also, " };
        write!(f, "{separator}{} ({} failed", cause.failure, cause.shards)?;
        let mut nodes = Listing::default();
        cause.nodes.iter().for_each(|node| nodes.push(node));
        if cause.nodes.is_empty() { f.write_str(")") } else { write!(f, " on {nodes})") }?;
    }
    match causes.len().saturating_sub(DESCRIBED_CAUSES) {
        0 => Ok(()),
        more => write!(f, ". There are {more} more causes, and {} shards failed", failed.len()),
    }
}
