//! What the query phase leaves for the fetches: the ranking, and where each shard's documents are.

use std::sync::Arc;

use bytes::Bytes;

use super::Settings;
use super::attempts::AttemptId;
use super::lease::Lease;
use super::nodes::{NodeId, Nodes};
use super::ranking::Ranking;
use crate::breaker::{Charged, Tally};
use crate::search::messages::SearchId;

/// What a fetch needs of its search. It holds the leases, so the contexts live as long as it does.
pub(super) struct FinishedQuery {
    pub settings: Settings,
    pub nodes: Nodes,
    pub ranking: Arc<Ranking>,
    /// One item for each of the ranking's shards, which is `None` if no copy answered.
    pub answered: Vec<Option<QueriedShard>>,
    /// Everything that the search keeps in memory is charged to this.
    pub kept: Arc<Tally>,
    pub leases: Arc<Vec<Lease>>,
}

/// A shard for which an answer was merged.
pub(super) struct QueriedShard {
    pub target: FetchTarget,
    pub has_context: bool,
    /// The copies that can serve its fetch. It is empty if the shard has a context, which only the
    /// target holds.
    pub copies: Vec<NodeId>,
    pub statistics: Charged<Bytes>,
}

/// Where a shard's documents are fetched: a node, and the search id of the merged attempt.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FetchTarget {
    pub node: NodeId,
    /// Orders the targets on one node. The random search id would order them differently in each
    /// run.
    pub attempt: AttemptId,
    pub search: SearchId,
}
