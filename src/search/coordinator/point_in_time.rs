//! The snapshots of all of a search's shards, kept for later searches.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::finished_query::FinishedQuery;
use super::lease::Lease;
use crate::ShardId;
use crate::search::messages::SearchId;

/// Each shard as an earlier search saw it. A search [at](super::Search::at) it sees the same.
///
/// A snapshot lives on the one node that answered, so no other copy can stand in for it. The nodes
/// keep them until this and its clones are dropped. Unlike a cursor it has no stored form, so it cannot
/// be handed to another process.
#[derive(Clone)]
pub struct PointInTime(Arc<KeptSnapshots>);

struct KeptSnapshots {
    locations: BTreeMap<ShardId, SnapshotLocation>,
    _leases: Arc<Vec<Lease>>,
}

/// The node that keeps a shard's snapshot, and the search id under which it does.
pub(super) struct SnapshotLocation {
    pub node: Arc<str>,
    pub search: SearchId,
}

impl PointInTime {
    pub(super) fn of(query: &FinishedQuery) -> Self {
        let shards = query.ranking.shards.iter().zip(&query.answered);
        let locations = shards.filter_map(|(shard, answered)| {
            let target = answered.as_ref()?.target;
            let node = query.nodes.address(target.node).clone();
            Some((shard.id.clone(), SnapshotLocation { node, search: target.search }))
        });
        Self(Arc::new(KeptSnapshots {
            locations: locations.collect(),
            _leases: query.leases.clone(),
        }))
    }

    pub(super) fn snapshot_of(&self, shard: &ShardId) -> Option<&SnapshotLocation> {
        self.0.locations.get(shard)
    }
}

impl fmt::Debug for PointInTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PointInTime").field("shards", &self.0.locations.len()).finish()
    }
}
