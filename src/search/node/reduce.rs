//! Makes one answer of the results of a node's shards, and picks the contexts that it needs.

use std::sync::Arc;

use super::contexts::Open;
use super::engine::QueryJob;
use super::{DataNode, Engine, ShardResult};
use crate::ShardId;
use crate::failure::Failure;
use crate::search::merge::{best, best_score, sort};
use crate::search::messages::{NodeQueryRequest, Reduced, ShardAnswer, ShardOutcome};
use crate::search::packed::{Packed, RankedHit};
use crate::search::{Aggregation, Query, Reducer, Stage, Total};
use crate::util::saturating_usize;
use crate::wire::Nested;

/// Each round of admitting contexts costs a merge, so the last one admits those of all shards.
const ROUNDS: usize = 8;

type Results<Q, C> = Vec<Result<ShardResult<Q, C>, Failure>>;
type Reduction<Q> = Result<Reduced<Aggregation<Q>>, Failure>;

/// What came of each shard of a request, and the contexts of those that have a hit in the answer.
pub(super) struct Shards<C> {
    pub outcomes: Vec<ShardOutcome>,
    pub contexts: Vec<(ShardId, Arc<Open<C>>)>,
}

/// The node's best hits, and for each shard whether one of them is its.
struct Top {
    hits: Packed<RankedHit>,
    has_hit: Vec<bool>,
}

pub(super) fn reduce<E: Engine>(
    node: &DataNode<E>,
    job: &QueryJob<E::Query>,
    mut results: Results<E::Query, E::Context>,
) -> (Shards<E::Context>, Reduction<E::Query>) {
    let request = &job.request;
    results.iter_mut().flatten().for_each(|result| sort(&mut result.hits));
    let mut opened: Vec<_> = results.iter().map(|_| None).collect();
    let mut top = Top::of(request, &results);
    // Another shard may have a hit in place of one that drops out, and then needs its context.
    for round in 1..=ROUNDS {
        let is_chosen = |shard: usize| top.has_hit[shard] || round == ROUNDS;
        if admit(node, job, &mut results, &mut opened, is_chosen) && round < ROUNDS {
            break;
        }
        top = Top::of(request, &results);
    }

    let reduced = add_up(request, &mut results, top.hits);
    let mut shards = Shards { outcomes: Vec::with_capacity(results.len()), contexts: Vec::new() };
    for (index, (result, open)) in results.into_iter().zip(opened).enumerate() {
        let kept = open.filter(|_| top.has_hit[index] && reduced.is_ok());
        shards.outcomes.push(match result {
            Ok(ShardResult { statistics, .. }) => {
                ShardOutcome::Answered(ShardAnswer { has_context: kept.is_some(), statistics })
            }
            Err(failure) => ShardOutcome::Failed(failure),
        });
        shards
            .contexts
            .extend(kept.map(|open| (request.shards[index].id.detached(), Arc::new(open))));
    }
    (shards, reduced)
}

/// Counts and charges the contexts of the chosen shards, and fails a shard whose context finds no
/// room. Returns whether all did.
fn admit<E: Engine>(
    node: &DataNode<E>,
    job: &QueryJob<E::Query>,
    results: &mut Results<E::Query, E::Context>,
    opened: &mut [Option<Open<E::Context>>],
    is_chosen: impl Fn(usize) -> bool,
) -> bool {
    let mut all_fit = true;
    for (index, result) in results.iter_mut().enumerate().filter(|&(index, _)| is_chosen(index)) {
        let Some(context) = result.as_mut().ok().and_then(|result| result.context.take()) else {
            continue;
        };
        let shard = &job.request.shards[index].id;
        match node.contexts.admit(context, shard, node.max_contexts, &job.call) {
            Ok(open) => opened[index] = Some(open),
            Err(failure) => (*result, all_fit) = (Err(failure), false),
        }
    }
    all_fit
}

fn add_up<Q: Query, C>(
    request: &NodeQueryRequest<Q>,
    results: &mut Results<Q, C>,
    hits: Packed<RankedHit>,
) -> Reduction<Q> {
    let mut reducer = Q::Reducer::new(request.query(), Stage::Partial);
    let (mut total, mut best) = (Total::exact(0), None);
    for result in results.iter_mut().flatten() {
        result.aggregation.take().map_or(Ok(()), |part| reducer.add(part))?;
        total = total.plus(result.total, request.count_up_to);
        best = best_score(best, result.best_score);
    }
    Ok(Reduced { total, best_score: best, hits, aggregation: Nested(reducer.finish()?) })
}

impl Top {
    fn of<Q: Query, C>(request: &NodeQueryRequest<Q>, results: &Results<Q, C>) -> Self {
        let (mut hits, mut has_hit) = (Packed::with_capacity(0), vec![false; results.len()]);
        let runs = results.iter().map(|result| result.as_ref().map_or(&[][..], |ok| &ok.hits));
        for merged in best(saturating_usize(request.top), runs, |run, _| run) {
            has_hit[merged.entry.shard] = true;
            hits.push(merged.entry);
        }
        Self { hits: hits.sealed(), has_hit }
    }
}
