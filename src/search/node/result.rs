//! What an engine gives back for one shard's query.

use std::fmt;

use bytes::Bytes;

use super::ShardQuery;
use super::hit_list::HitLists;
use crate::search::packed::HitRef;
use crate::search::{Aggregation, Query, Total};
use crate::util::saturating_usize;

/// One shard's answer to a query.
pub struct ShardResult<Q: Query, C = ()> {
    /// Where its shard stands in the request.
    pub(super) index: usize,
    pub(super) total: Total,
    pub(super) best_score: Option<f32>,
    pub(super) aggregation: Option<Aggregation<Q>>,
    pub(super) context: Option<C>,
    pub(super) statistics: Bytes,
    pub(super) lists: HitLists,
    selected_list: usize,
    is_collapsed: bool,
}

impl<Q: Query, C> ShardResult<Q, C> {
    /// The result for `shard`, with this total and no hits yet.
    pub fn new(shard: &ShardQuery<Q>, total: Total) -> Self {
        let (best_score, aggregation, context, statistics) = Default::default();
        let expected_hits = shard.top().min(saturating_usize(total.value()));
        Self {
            index: shard.index,
            total,
            best_score,
            aggregation,
            context,
            statistics,
            lists: HitLists::new(shard.lists(), expected_hits),
            selected_list: 0,
            is_collapsed: shard.is_collapsed(),
        }
    }

    /// Adds a hit, with its [sort key](crate::search::SortKey) and the id by which it is fetched.
    ///
    /// Hits may come in any order, and be more than are needed. In rank order they need no sorting.
    #[inline]
    pub fn push(&mut self, key: impl AsRef<[u8]>, doc: impl AsRef<[u8]>) {
        self.push_with_data(key, doc, []);
    }

    /// Adds a hit with data that the coordinator gets without a fetch.
    #[inline]
    pub fn push_with_data(
        &mut self,
        key: impl AsRef<[u8]>,
        doc: impl AsRef<[u8]>,
        data: impl AsRef<[u8]>,
    ) {
        self.push_in_group(None, key, doc, data);
    }

    /// Adds a hit with its group, which counts only if the query [is collapsed](ShardQuery::is_collapsed).
    /// All hits without a group are in one.
    #[inline(always)]
    pub fn push_in_group(
        &mut self,
        group: Option<&[u8]>,
        key: impl AsRef<[u8]>,
        doc: impl AsRef<[u8]>,
        data: impl AsRef<[u8]>,
    ) {
        let hit =
            HitRef { key: key.as_ref(), shard: self.index, doc: doc.as_ref(), data: data.as_ref() };
        if self.is_collapsed {
            return self.push_grouped(group, hit);
        }
        if let Some(list) = self.lists.get_mut(self.selected_list) {
            list.push(hit);
        }
    }

    /// Has the hits that are added from now on go to another of the query's lists. The first is 0.
    ///
    /// The caller chooses how many lists a query [has](ShardQuery::lists). Hits of any other are dropped.
    pub fn select_list(&mut self, list: usize) {
        self.selected_list = list;
    }

    /// Sets the best score of any match. NaN counts as none.
    #[must_use]
    pub fn with_best_score(mut self, score: f32) -> Self {
        self.best_score = Some(score);
        self
    }

    /// Sets the shard's aggregation. A shard without one adds nothing to the search's.
    #[must_use]
    pub fn with_aggregation(mut self, aggregation: Aggregation<Q>) -> Self {
        self.aggregation = Some(aggregation);
        self
    }

    /// Has the node keep `context` for the fetch, which then comes to this copy and no other.
    #[must_use]
    pub fn with_context(mut self, context: C) -> Self {
        self.context = Some(context);
        self
    }

    /// Sets what [`SearchResults::statistics`](crate::search::SearchResults::statistics) gives.
    #[must_use]
    pub fn with_statistics(mut self, statistics: impl Into<Bytes>) -> Self {
        self.statistics = statistics.into();
        self
    }

    /// How many documents matched.
    pub fn total(&self) -> Total {
        self.total
    }

    /// The aggregation, if one was set.
    pub fn aggregation(&self) -> Option<&Aggregation<Q>> {
        self.aggregation.as_ref()
    }

    #[cfg(feature = "testing")]
    pub(crate) fn ranked_docs(&self, list: usize) -> Vec<&[u8]> {
        let hits = self.lists.made.get(list).map(|list| list.sorted()).unwrap_or_default();
        hits.into_iter().map(|hit| hit.doc).collect()
    }

    #[inline(never)]
    fn push_grouped(&mut self, group: Option<&[u8]>, hit: HitRef<'_>) {
        let data = HitRef::data_in_group(group, hit.data);
        if let Some(list) = self.lists.get_mut(self.selected_list) {
            list.push(HitRef { data: &data, ..hit });
        }
    }
}

impl<Q: Query, C> fmt::Debug for ShardResult<Q, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardResult").field("total", &self.total).finish_non_exhaustive()
    }
}
