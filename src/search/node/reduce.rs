//! Makes one answer of the results of a node's shards, and picks the contexts that it needs.

use std::mem;
use std::sync::Arc;

use tokio::time::Instant;

use super::contexts::OpenContext;
use super::engine::QueryJob;
use super::held_hits::HeldHitsHandle;
use super::{DataNode, Engine, ShardResult};
use crate::ShardId;
use crate::failure::{Code, Failure};
use crate::search::merge::{best, best_score};
use crate::search::messages::{NodeQueryRequest, QueryShard, Reduced, ShardAnswer, ShardOutcome};
use crate::search::packed::{Items, Packed, RankedHit};
use crate::search::{Aggregation, Query, Reducer, Stage, Total};
use crate::util::saturating_usize;
use crate::wire::{self, Nested};

/// Each round of admitting contexts costs a merge, so the last one admits those of all shards.
const ADMISSION_ROUNDS: usize = 8;

/// By default, the hits that are held back may take an eighth of the budget.
const HELD_HITS_BUDGET_DIVISOR: usize = 8;

/// An aggregation of up to this size is no reason to send all hits at once.
const SMALL_AGGREGATION_BYTES: usize = 4 << 10;

pub(super) type MaybeContext<E> = Option<Arc<OpenContext<<E as Engine>::Context>>>;
pub(super) type Results<Q, C> = Vec<Result<ShardResult<Q, C>, Failure>>;
type Reduction<Q> = Result<Reduced<Aggregation<Q>>, Failure>;

/// What came of each shard of a request, and what the node is to keep for its search.
pub(super) struct ReducedShards<C> {
    pub outcomes: Vec<ShardOutcome>,
    pub contexts: Vec<(ShardId, Arc<OpenContext<C>>)>,
    pub held_hits: Option<HeldHitsHandle>,
}

/// The node's best hits in each list, and for each shard whether its context is wanted.
struct BestHits {
    lists: Vec<Packed<RankedHit>>,
    is_wanted: Vec<bool>,
}

/// Merges the shards' results. `snapshots` has an item for each shard, or is empty if no shard is
/// queried on a snapshot.
pub(super) fn reduce<E: Engine>(
    node: &DataNode<E>,
    job: &QueryJob<E::Query>,
    mut results: Results<E::Query, E::Context>,
    snapshots: &[MaybeContext<E>],
) -> (ReducedShards<E::Context>, Reduction<E::Query>) {
    let request = &job.request;
    let mut opened = vec![None; results.len()];
    let shards = results.iter_mut().zip(&request.shards);
    let ranked = Vec::from_iter(shards.map(|(result, shard)| prepare(request, shard, result)));
    let mut top = BestHits::of(request, &results, &ranked);
    // A shard whose context finds no room drops out. Hits of other shards then move up, and their
    // contexts are needed in turn.
    for round in 1..=ADMISSION_ROUNDS {
        let is_chosen = |shard: usize| top.is_wanted[shard] || round == ADMISSION_ROUNDS;
        if admit(node, job, &mut results, snapshots, &mut opened, is_chosen)
            && round < ADMISSION_ROUNDS
        {
            break;
        }
        top = BestHits::of(request, &results, &ranked);
    }

    drop(ranked);
    let mut reduced = add_up(request, &mut results, top.lists);
    let held_hits = reduced.as_mut().ok().and_then(|reduced| hold_back(node, job, reduced));
    let mut shards = ReducedShards {
        outcomes: Vec::with_capacity(results.len()),
        contexts: Vec::new(),
        held_hits,
    };
    for (index, (result, open)) in results.into_iter().zip(opened).enumerate() {
        let kept = open.filter(|_| top.is_wanted[index] && reduced.is_ok());
        shards.outcomes.push(match result {
            Ok(ShardResult { statistics, .. }) => {
                ShardOutcome::Answered(ShardAnswer { has_context: kept.is_some(), statistics })
            }
            Err(failure) => ShardOutcome::Failed(failure),
        });
        shards.contexts.extend(kept.map(|open| (request.shards[index].id.detached(), open)));
    }
    (shards, reduced)
}

/// Takes a shard's lists out of its result, in rank order and from the cursor on. Fails the shard
/// if the query keeps snapshots and the engine gave no context.
fn prepare<Q: Query, C>(
    request: &NodeQueryRequest<Q>,
    shard: &QueryShard,
    outcome: &mut Result<ShardResult<Q, C>, Failure>,
) -> Vec<Items> {
    let Ok(result) = outcome else { return Vec::new() };
    let after = || request.after.as_ref().map(|cursor| cursor.seen_from(&shard.id));
    let lists = mem::take(&mut result.lists.made).into_iter().map(|hits| hits.into_ranked(after()));
    let lists = lists.collect();
    if shard.snapshot.is_none() && request.keeps_snapshots && result.context.is_none() {
        let message = "the engine gave no context for a point in time; use `with_context`";
        *outcome = Err(Failure::permanent(Code::INTERNAL, message));
    }
    lists
}

fn hold_back<E: Engine>(
    node: &DataNode<E>,
    job: &QueryJob<E::Query>,
    reduced: &mut Reduced<Aggregation<E::Query>>,
) -> Option<HeldHitsHandle> {
    if job.hold_back_until.is_some_and(|hold_back_until| hold_back_until <= Instant::now()) {
        return None;
    }
    let (first, budget) = (saturating_usize(job.request.first_round?), job.call.budget());
    // The coordinator keeps this answer unmerged until its second round. The aggregations of all
    // nodes together must then take no more room than their hits do.
    let sent_bytes =
        (reduced.hits.bytes().checked_div(reduced.hits.count())?).saturating_mul(first);
    let aggregation = wire::to_payload(&reduced.aggregation, job.call.peer().versions()).ok()?;
    if aggregation.len() > sent_bytes.max(SMALL_AGGREGATION_BYTES) {
        return None;
    }
    let allowance_bytes =
        node.max_held_hits_bytes.unwrap_or(budget.limit() / HELD_HITS_BUDGET_DIVISOR);
    let handle = node.held_hits.hold_back(&mut reduced.hits, first, &budget, allowance_bytes)?;
    reduced.held_back = handle.count as u64;
    Some(handle)
}

/// Counts and charges the contexts of the chosen shards, and fails a shard whose context finds no
/// room. Returns whether all did.
fn admit<E: Engine>(
    node: &DataNode<E>,
    job: &QueryJob<E::Query>,
    results: &mut Results<E::Query, E::Context>,
    snapshots: &[MaybeContext<E>],
    opened: &mut [MaybeContext<E>],
    is_chosen: impl Fn(usize) -> bool,
) -> bool {
    let mut all_fit = true;
    for (index, result) in results.iter_mut().enumerate().filter(|&(index, _)| is_chosen(index)) {
        let Some(answer) = result.as_mut().ok().filter(|_| opened[index].is_none()) else {
            continue;
        };
        let snapshot = snapshots.get(index).and_then(|open| Some(open.as_ref()?.context.clone()));
        let Some(context) = snapshot.or_else(|| answer.context.take().map(Arc::new)) else {
            continue;
        };
        let shard = &job.request.shards[index].id;
        match node.contexts.admit(context, shard, node.max_contexts, &job.call) {
            Ok(open) => opened[index] = Some(Arc::new(open)),
            Err(failure) => (*result, all_fit) = (Err(failure), false),
        }
    }
    all_fit
}

fn add_up<Q: Query, C>(
    request: &NodeQueryRequest<Q>,
    results: &mut Results<Q, C>,
    mut lists: Vec<Packed<RankedHit>>,
) -> Reduction<Q> {
    let mut reducer = Q::Reducer::new(request.query(), Stage::Partial);
    let (mut total, mut best) = (Total::exact(0), None);
    for result in results.iter_mut().flatten() {
        result.aggregation.take().map_or(Ok(()), |part| reducer.add(part))?;
        total = total.plus(result.total, request.count_up_to);
        best = best_score(best, result.best_score);
    }
    let (hits, aggregation) = (lists.remove(0), Nested(reducer.finish()?));
    Ok(Reduced { total, best_score: best, hits, aggregation, more_lists: lists, held_back: 0 })
}

impl BestHits {
    /// `ranked` has the lists of each shard, up to the last that has a hit.
    fn of<Q: Query, C>(
        request: &NodeQueryRequest<Q>,
        results: &Results<Q, C>,
        ranked: &[Vec<Items>],
    ) -> Self {
        let is_kept_anyway = |result: &Result<_, _>| request.keeps_snapshots && result.is_ok();
        let mut is_wanted = Vec::from_iter(results.iter().map(is_kept_anyway));
        let cut = request.cut();
        let merge = |list: usize| {
            let answered = (0..results.len()).filter(|&shard| results[shard].is_ok());
            let runs = answered.filter_map(|shard| Some((shard, ranked[shard].get(list)?)));
            let mut runs = runs.filter(|(_, run)| run.left > 0);
            if runs.clone().count() == 1
                && !cut.is_collapsed
                && let Some((shard, only)) = runs.next()
            {
                is_wanted[shard] |= cut.top > 0;
                return only.first_ranked(cut.top);
            }
            let mut hits = Packed::with_capacity(0);
            for merged in best(cut, runs.map(|(_, run)| &run.bytes[..])) {
                is_wanted[merged.hit_ref.shard] = true;
                hits.push_encoded(merged.encoded);
            }
            hits.sealed()
        };
        let lists = (0..=request.more_lists as usize).map(merge).collect();
        Self { lists, is_wanted }
    }
}
