//! The snapshots of all of a search's shards, kept for later searches.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::lease::Lease;
use super::results::Session;
use crate::ShardId;
use crate::search::messages::SearchId;

/// Each shard as an earlier search saw it. A search [at](super::Search::at) it sees the same.
///
/// A snapshot lives on the one node that answered, so no other copy can stand in for it. The nodes
/// keep them until this and its clones are dropped. Unlike a cursor it has no stored form, so it cannot
/// be handed to another process.
#[derive(Clone)]
pub struct PointInTime(Arc<Kept>);

struct Kept {
    /// For each shard, its node's address and the id under which that keeps it.
    places: BTreeMap<ShardId, (Arc<str>, SearchId)>,
    _leases: Arc<Vec<Lease>>,
}

impl PointInTime {
    pub(super) fn of(session: &Session) -> Self {
        let shards = session.ranking.shards.iter().zip(&session.answered);
        let places = shards.filter_map(|(shard, answered)| {
            let place = answered.as_ref()?.place;
            Some((shard.id.clone(), (session.nodes.address(place.node).clone(), place.search)))
        });
        Self(Arc::new(Kept { places: places.collect(), _leases: session.leases.clone() }))
    }

    pub(super) fn place_of(&self, shard: &ShardId) -> Option<&(Arc<str>, SearchId)> {
        self.0.places.get(shard)
    }
}

impl fmt::Debug for PointInTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PointInTime").field("shards", &self.0.places.len()).finish()
    }
}
