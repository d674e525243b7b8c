//! What the query phase found, from which any of the hits can be fetched.

use std::fmt;
use std::sync::Arc;

use super::finished_query::FinishedQuery;
use super::{Fetch, Hit, PointInTime, Snapshots};
use crate::ShardId;
use crate::search::{Aggregation, Attempt, Query, ShardFailure, Total};

/// The ranked hits of a search, its total and its aggregation.
///
/// The nodes keep their contexts until this and its fetches are dropped, so do not hold it longer
/// than you need it. The release is sent in the background: [`Client::close`](crate::Client::close)
/// waits for it.
pub struct SearchResults<Q: Query> {
    pub(super) query: Arc<FinishedQuery>,
    pub(super) total: Total,
    pub(super) best_score: Option<f32>,
    pub(super) aggregation: Aggregation<Q>,
    pub(super) missing: Vec<ShardFailure>,
    pub(super) attempts: Vec<Attempt>,
    pub(super) snapshots: Snapshots,
}

impl<Q: Query> SearchResults<Q> {
    /// The hits, best first. Ties go by shard id, then document id.
    pub fn hits(&self) -> impl ExactSizeIterator<Item = Hit> + DoubleEndedIterator {
        let ranking = &self.query.ranking;
        (0..ranking.len()).map(|index| Hit { ranking: ranking.clone(), index })
    }

    /// How many documents match in the shards that answered.
    pub fn total(&self) -> Total {
        self.total
    }

    /// The best score that any shard reported, or `None` if none did or no hits were asked for.
    pub fn best_score(&self) -> Option<f32> {
        self.best_score
    }

    /// The aggregation, finally reduced.
    pub fn aggregation(&self) -> &Aggregation<Q> {
        &self.aggregation
    }

    /// The shards that the results lack. Empty unless partial results were allowed.
    pub fn missing(&self) -> &[ShardFailure] {
        &self.missing
    }

    /// Every request that the query made, in order, with what came of it.
    pub fn attempts(&self) -> &[Attempt] {
        &self.attempts
    }

    /// The snapshots that the search has [kept](super::Search::keep_snapshots) or was
    /// [at](super::Search::at), if it was told to do either.
    pub fn point_in_time(&self) -> Option<PointInTime> {
        match &self.snapshots {
            Snapshots::ForFetch => None,
            Snapshots::Keep => Some(PointInTime::of(&self.query)),
            Snapshots::At(point) => Some(point.clone()),
        }
    }

    /// What the engine reported for each shard that answered.
    pub fn statistics(&self) -> impl Iterator<Item = (&ShardId, &[u8])> {
        let shards = self.query.ranking.shards.iter().zip(&self.query.answered);
        shards.filter_map(|(shard, answered)| Some((&shard.id, &answered.as_ref()?.statistics[..])))
    }

    /// The documents of all the hits, in rank order, as they arrive.
    pub fn fetch(&self, options: Q::FetchOptions) -> Fetch<Q> {
        Fetch::new(self.query.clone(), options, None)
    }

    /// The documents of the hits with these [indexes](Hit::index), in this order.
    ///
    /// # Panics
    /// If an index is not that of a hit.
    pub fn fetch_only(
        &self,
        indexes: impl IntoIterator<Item = usize>,
        options: Q::FetchOptions,
    ) -> Fetch<Q> {
        let count = self.query.ranking.len();
        let check =
            |index: &usize| assert!(*index < count, "there is no hit {index} among {count}");
        Fetch::new(self.query.clone(), options, Some(indexes.into_iter().inspect(check).collect()))
    }

    /// Lets go of the hits and the contexts, and keeps the aggregation.
    pub fn into_aggregation(self) -> Aggregation<Q> {
        self.aggregation
    }
}

impl<Q: Query> fmt::Debug for SearchResults<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SearchResults")
            .field("hits", &self.query.ranking.len())
            .field("total", &self.total)
            .field("missing", &self.missing)
            .finish_non_exhaustive()
    }
}
