//! Checks the nodes' answers, and adds up those that are taken.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;

use super::Search;
use super::ranking::{Ranker, Ranking, Run};
use crate::breaker::{Charged, Tally};
use crate::failure::{Code, Failure};
use crate::search::error::wrong_answer;
use crate::search::merge::{Cut, best_score};
use crate::search::messages::{NodeQueryResponse, Reduction, ShardOutcome};
use crate::search::{Aggregation, Query, Reducer, Stage, Total};
use crate::util::saturating_usize;

pub(super) struct Merger<Q: Query> {
    /// One ranker for each list of the query.
    pub rankers: Vec<Ranker>,
    pub reducer: Q::Reducer,
    pub total: Total,
    pub best_score: Option<f32>,
    count_up_to: Option<u64>,
}

/// An answer that is sound, and can be merged.
pub(super) struct CheckedAnswer<Q: Query> {
    pub shards: Vec<AnsweredShard>,
    /// One item for each shard of the request, which is `None` if the shard answered.
    pub failures: Vec<Option<Failure>>,
    /// For each shard of the request, its index in the search, or `None` if it failed.
    pub shard_indexes: Vec<Option<usize>>,
    pub lists: Vec<Run>,
    pub held_back: usize,
    total: Total,
    best_score: Option<f32>,
    aggregation: Aggregation<Q>,
    /// What decoding the aggregation was charged.
    _decoded: Charged<()>,
}

pub(super) struct AnsweredShard {
    /// Its index in the search.
    pub shard: usize,
    pub has_context: bool,
    pub statistics: Charged<Bytes>,
}

/// What can keep an answer out of the results.
pub(super) enum Fault {
    /// A reducer's failure.
    Reduction(Failure),
    /// An answer that is wrong, or one that the budget has no room for.
    Other(Failure),
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self::Other(failure)
    }
}

impl<Q: Query> Merger<Q> {
    pub(super) fn new(search: &Search<Q>, kept: &Arc<Tally>) -> Self {
        Self {
            rankers: (0..search.lists()).map(|_| Ranker::new(kept.clone(), search.cut())).collect(),
            reducer: Q::Reducer::new(&search.query, Stage::Final),
            total: Total::exact(0),
            best_score: None,
            count_up_to: search.count_up_to,
        }
    }

    /// Copies what is needed out of the response to a request for `shards`.
    pub(super) fn check(
        &self,
        search: &Search<Q>,
        shards: &[usize],
        response: Charged<NodeQueryResponse<Aggregation<Q>>>,
    ) -> Result<CheckedAnswer<Q>, Fault> {
        let (NodeQueryResponse { shards: outcomes, reduction }, decoded) = split(response);
        if outcomes.len() != shards.len() {
            let message =
                format_args!("it answered for {} shards of {}", outcomes.len(), shards.len());
            return Err(Failure::permanent(Code::BAD_MESSAGE, message).into());
        }
        let reduced = match reduction {
            Reduction::Done(reduced) => reduced,
            Reduction::Failed(failure) => return Err(Fault::Reduction(failure)),
        };
        let shard_indexes: Vec<_> = (outcomes.iter().zip(shards))
            .map(|(outcome, &shard)| matches!(outcome, ShardOutcome::Answered(_)).then_some(shard))
            .collect();
        if reduced.more_lists.len() + 1 != self.rankers.len() {
            return Err(wrong_answer("it has another number of lists than was asked for").into());
        }
        let lists = [reduced.hits].into_iter().chain(reduced.more_lists).zip(&self.rankers);
        let lists = lists.map(|(hits, ranker)| ranker.check(&hits.into_items(), &shard_indexes));
        let lists = lists.collect::<Result<Vec<_>, _>>()?;
        if let Some((cursor, first)) = search.cursor_for_nodes().zip(lists[0].first())
            && !cursor.seen_from(&search.shards[first.shard].id).admits(first.key, first.doc)
        {
            return Err(wrong_answer("a hit does not rank after the cursor").into());
        }
        let mut checked = CheckedAnswer {
            shards: Vec::new(),
            failures: Vec::with_capacity(shards.len()),
            shard_indexes,
            lists,
            held_back: saturating_usize(reduced.held_back),
            total: reduced.total,
            best_score: reduced.best_score,
            aggregation: reduced.aggregation.0,
            _decoded: decoded,
        };
        for (outcome, &shard) in outcomes.into_iter().zip(shards) {
            checked.failures.push(match outcome {
                ShardOutcome::Failed(failure) => Some(failure),
                ShardOutcome::Answered(answer) => {
                    // A copy, because a slice would keep the whole answer.
                    let charge = self.rankers[0].reserve(answer.statistics.len())?;
                    let statistics = charge.pay_for(Bytes::copy_from_slice(&answer.statistics));
                    checked.shards.push(AnsweredShard {
                        shard,
                        has_context: answer.has_context,
                        statistics,
                    });
                    None
                }
            });
        }
        Ok(checked)
    }

    /// Merges an answer into the results, and returns the shards that it covers.
    pub(super) fn add(&mut self, answer: CheckedAnswer<Q>) -> Result<Vec<AnsweredShard>, Fault> {
        if !answer.shards.is_empty() {
            self.total = self.total.plus(answer.total, self.count_up_to);
            self.best_score = best_score(self.best_score, answer.best_score);
            self.reducer.add(answer.aggregation).map_err(Fault::Reduction)?;
            self.rankers
                .iter_mut()
                .zip(answer.lists)
                .try_for_each(|(ranker, run)| ranker.add(run))?;
        }
        Ok(answer.shards)
    }
}

/// The hits that the search returns.
pub(super) fn rank<Q>(
    mut rankers: Vec<Ranker>,
    search: &mut Search<Q>,
    kept: &Arc<Tally>,
) -> Result<Ranking, Failure> {
    let ranker = match &search.fusion {
        None => rankers.remove(0),
        Some(fusion) => {
            let fused = fusion.fuse(&rankers, search.after.as_ref(), &search.shards)?;
            let mut ranker =
                Ranker::new(kept.clone(), Cut { top: search.top(), is_collapsed: false });
            drop(rankers);
            ranker.add(fused).map(|()| ranker)?
        }
    };
    ranker.finish(search.from, mem::take(&mut search.shards))
}

fn split<T>(charged: Charged<T>) -> (T, Charged<()>) {
    let mut value = None;
    let charge = Charged::map(charged, |taken| value = Some(taken));
    (value.expect("`map` calls its function"), charge)
}
