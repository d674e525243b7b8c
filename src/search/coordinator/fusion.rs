//! Makes one ranking of several, once each has been merged over all shards.

use std::fmt;
use std::sync::Arc;

use super::Shard;
use super::ranking::{Ranker, Run};
use crate::failure::Failure;
use crate::search::packed::HitRef;
use crate::search::{Cursor, Order, SortKey};

/// What reciprocal rank fusion adds to each rank, so that no one list's first places decide alone.
const RANK_OFFSET: f64 = 60.0;

/// What fusing holds for each hit of each list: the hit, its mention, and a fused hit with its key.
const WORKING_BYTES: usize = 256;

/// How a search joins several ranked lists, such as those of a text query and a vector query.
///
/// It looks at the best [`window`](Fusion::window) hits of each list, whatever the page, so that
/// pages agree. A document in several lists is one hit, with the data of the first that has it. A
/// hit's sort key is its fused score, as a descending `f64`.
#[derive(Clone)]
pub struct Fusion {
    pub(super) lists: usize,
    pub(super) window: usize,
    score: Arc<dyn Fn(&Ranks<'_>) -> f64 + Send + Sync>,
}

impl Fusion {
    /// Scores a document by the sum of 1 / (60 + its rank) over the lists that have it.
    pub fn reciprocal_rank(lists: usize) -> Self {
        Self::new(lists, |places| {
            // In one order, so that the same ranks in other lists round to the same sum, and tie.
            let mut ranks = Vec::from_iter(places.mentions.iter().map(|mention| mention.rank));
            ranks.sort_unstable();
            ranks.into_iter().map(|rank| 1.0 / (RANK_OFFSET + rank as f64)).sum()
        })
    }

    /// Scores each document with `score`. Higher is better, and NaN goes last. Zero `lists` count as one.
    pub fn new(lists: usize, score: impl Fn(&Ranks<'_>) -> f64 + Send + Sync + 'static) -> Self {
        Self { lists: lists.max(1), window: 100, score: Arc::new(score) }
    }

    /// How many hits of each list count. Default: 100.
    #[must_use]
    pub fn window(mut self, hits: usize) -> Self {
        self.window = hits;
        self
    }

    /// All the fused hits that rank `after` the cursor.
    pub(super) fn fuse(
        &self,
        rankers: &[Ranker],
        after: Option<&Cursor>,
        shards: &[Shard],
    ) -> Result<Run, Failure> {
        let count: usize = rankers.iter().map(|ranker| ranker.best().count()).sum();
        let _working = rankers[0].reserve(count.saturating_mul(WORKING_BYTES))?;
        let list_of = |ranker| Vec::from_iter(Ranker::best(ranker).map(|merged| merged.hit_ref));
        let lists = Vec::from_iter(rankers.iter().map(list_of));
        let mut mentions = Vec::with_capacity(count);
        for (list, hits) in lists.iter().enumerate() {
            mentions.extend((1..).zip(hits).map(|(rank, hit)| Mention {
                document: (hit.shard, hit.doc),
                list,
                rank,
            }));
        }
        mentions.sort_unstable();
        // An engine that gave a document twice in one list has it counted at its better rank.
        mentions.dedup_by_key(|mention| (mention.document, mention.list));

        let mut fused = Vec::new();
        for mentions in mentions.chunk_by(|one, other| one.document == other.document) {
            let mut key = SortKey::new();
            key.f64(Some((self.score)(&Ranks { mentions, lists: &lists })), Order::DESCENDING);
            let hit = lists[mentions[0].list][mentions[0].rank - 1];
            if after
                .is_none_or(|after| after.seen_from(&shards[hit.shard].id).admits(&key, hit.doc))
            {
                fused.push((key, hit));
            }
        }
        // A stable sort, since the documents are in the order of their shards and ids already.
        fused.sort_by(|(one, _), (other, _)| one.as_ref().cmp(other.as_ref()));
        rankers[0].run_of(|| fused.iter().map(|(key, hit)| HitRef { key: key.as_ref(), ..*hit }))
    }
}

impl fmt::Debug for Fusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lists, window, .. } = self;
        f.debug_struct("Fusion")
            .field("lists", lists)
            .field("window", window)
            .finish_non_exhaustive()
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Mention<'a> {
    /// Its shard and its id.
    document: (usize, &'a [u8]),
    list: usize,
    rank: usize,
}

/// Where one document stands in the lists of a [`Fusion`].
#[derive(Debug)]
pub struct Ranks<'a> {
    mentions: &'a [Mention<'a>],
    lists: &'a [Vec<HitRef<'a>>],
}

impl Ranks<'_> {
    /// Its rank in a list, from 1, if it is within the window there.
    pub fn rank(&self, list: usize) -> Option<usize> {
        self.mentions.iter().find(|mention| mention.list == list).map(|mention| mention.rank)
    }

    /// Its sort key there.
    pub fn sort_key(&self, list: usize) -> Option<&[u8]> {
        self.rank(list).map(|rank| self.lists[list][rank - 1].key)
    }

    /// The best and the worst sort key within a list's window, by which scores can be scaled.
    pub fn key_range(&self, list: usize) -> Option<(&[u8], &[u8])> {
        let hits = self.lists.get(list)?;
        Some((hits.first()?.key, hits.last()?.key))
    }
}
