//! Answers one `NodeQueryRequest`: queries the shards, reduces them, and keeps what a fetch needs.

use std::sync::Arc;
use std::time::Duration;

use super::blocking::off_thread;
use super::{DataNode, Engine, ShardQuery, ShardResult};
use crate::failure::{Code, Failure};
use crate::rpc::CallContext;
use crate::search::merge::{self, best_score, sort};
use crate::search::messages::{
    NodeQueryRequest, NodeQueryResponse, Reduced, Reduction, ShardAnswer, ShardOutcome,
};
use crate::search::packed::{Packed, RankedHit};
use crate::search::query::reduction_failed;
use crate::search::{Aggregation, Query, Reducer, Stage, Total};
use crate::util::saturating_usize;
use crate::wire::{self, Nested, Version};

/// Merging more than this takes long enough to be felt by other calls on the same thread.
const INLINE_MERGE_BYTES: usize = 256 << 10;

pub(super) async fn answer<E: Engine>(
    node: DataNode<E>,
    request: NodeQueryRequest<E::Query>,
    call: CallContext,
) -> Result<NodeQueryResponse<Aggregation<E::Query>>, Failure> {
    if !request.shards.is_sorted_by(|a, b| a.id < b.id) {
        return Err(Failure::permanent(Code::BAD_MESSAGE, "the query's shard ids do not ascend"));
    }
    let hold = node.contexts.hold_for_query(request.search)?;
    let shared = Arc::new((request, call));
    let (request, call) = &*shared;
    let count = request.shards.len();
    let queries = (0..count).map(|index| ShardQuery { request: shared.clone(), index });
    let results = node.engine.query(queries.collect()).await;
    if results.len() != count {
        let message = format_args!("the engine gave {} results for {count} shards", results.len());
        return Err(Failure::permanent(Code::INTERNAL, message));
    }
    let is_in_place = |(index, result): (usize, &Result<ShardResult<_, _>, _>)| {
        result.as_ref().ok().is_none_or(|result| result.index == index)
    };
    if !results.iter().enumerate().all(is_in_place) {
        let message = "the engine's results are not in the order of their shards; keep that order";
        return Err(Failure::permanent(Code::INTERNAL, message));
    }

    let (mut outcomes, mut answered, mut contexts) = (Vec::new(), Vec::new(), Vec::new());
    for (index, (result, shard)) in results.into_iter().zip(&request.shards).enumerate() {
        let admitted = result.and_then(|mut result| {
            let admit = |context| node.contexts.admit(context, &shard.id, node.max_contexts, call);
            Ok((result.context.take().map(admit).transpose()?, result))
        });
        outcomes.push(match admitted {
            Ok((context, result)) => {
                contexts.extend(context.map(|context| (index, context)));
                let answer =
                    ShardAnswer { has_context: false, statistics: result.statistics.clone() };
                answered.push((index, result));
                ShardOutcome::Answered(answer)
            }
            Err(failure) => ShardOutcome::Failed(failure),
        });
    }

    let reduced = if answered.iter().map(|(_, result)| result.hits.len()).sum::<usize>()
        > INLINE_MERGE_BYTES
    {
        let shared = shared.clone();
        off_thread(move || Ok(reduce(&shared.0, answered))).await?
    } else {
        reduce(request, answered)
    };
    let reduction = match reduced.map_err(reduction_failed) {
        Ok((reduced, has_hits)) => {
            let needed =
                contexts.into_iter().filter(|(index, _)| has_hits[*index]).map(|(index, open)| {
                    if let ShardOutcome::Answered(answer) = &mut outcomes[index] {
                        answer.has_context = true;
                    }
                    (request.shards[index].id.detached(), Arc::new(open))
                });
            let lease = Duration::from_millis(request.lease_ms).min(node.max_lease);
            hold.register(needed.collect(), lease, call);
            Reduction::Done(reduced)
        }
        Err(failure) if call.peer().versions().transport() < Version::REDUCTION_FAILURE => {
            return Err(failure);
        }
        Err(failure) => Reduction::Failed(failure),
    };
    let response = NodeQueryResponse { shards: outcomes, reduction };
    // The hits are not copied for this.
    let bytes = wire::to_payload(&response, call.peer().versions())?.len();
    call.wait_for_room(bytes).await?;
    Ok(response)
}

/// Returns the node's share of the result, and for each shard whether a hit of it is in there.
fn reduce<Q: Query, C>(
    request: &NodeQueryRequest<Q>,
    mut answered: Vec<(usize, ShardResult<Q, C>)>,
) -> Result<(Reduced<Aggregation<Q>>, Vec<bool>), Failure> {
    let mut reducer = Q::Reducer::new(request.query(), Stage::Partial);
    let (mut total, mut best) = (Total::exact(0), None);
    for (_, result) in &mut answered {
        result.aggregation.take().map_or(Ok(()), |part| reducer.add(part))?;
        total = total.plus(result.total, request.count_up_to);
        best = best_score(best, result.best_score);
        sort(&mut result.hits);
    }
    let aggregation = Nested(reducer.finish()?);

    let mut has_hits = vec![false; request.shards.len()];
    let mut hits = Packed::<RankedHit>::with_capacity(0);
    let runs = answered.iter().map(|(_, result)| &result.hits[..]);
    for merged in merge::best(saturating_usize(request.top), runs, |run, _| answered[run].0) {
        has_hits[merged.entry.shard] = true;
        hits.push(merged.entry);
    }
    Ok((Reduced { total, best_score: best, hits: hits.sealed(), aggregation }, has_hits))
}
