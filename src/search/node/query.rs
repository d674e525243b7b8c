//! Answers one `NodeQueryRequest`: queries the shards, reduces them, and keeps what a fetch needs.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::blocking::off_thread;
use super::engine::QueryJob;
use super::reduce::{Shards, reduce};
use super::{DataNode, Engine, ShardQuery, ShardResult};
use crate::failure::{Code, Failure};
use crate::rpc::CallContext;
use crate::search::messages::{NodeQueryRequest, NodeQueryResponse, PARTIAL, Reduction};
use crate::search::query::reduction_failed;
use crate::search::{Aggregation, Query};
use crate::util::{after, lock, saturating_usize};
use crate::wire::{self, Version};

/// Merging more than this takes long enough to be felt by other calls on the same thread.
const INLINE_MERGE_BYTES: usize = 256 << 10;

/// A partial answer leaves a tenth of the call's time, and at most this, for reducing and sending.
const LONGEST_MARGIN: Duration = Duration::from_secs(2);

/// `searches` are those that came in through the same server.
pub(super) async fn answer<E: Engine>(
    node: DataNode<E>,
    searches: TaskTracker,
    request: NodeQueryRequest<E::Query>,
    call: CallContext,
) -> Result<NodeQueryResponse<Aggregation<E::Query>>, Failure> {
    if !request.shards.is_sorted_by(|a, b| a.id < b.id) {
        return Err(Failure::permanent(Code::BAD_MESSAGE, "the query's shard ids do not ascend"));
    }
    let hold = node.contexts.hold_for_query(request.search, &searches)?;
    let (count, cutoff) = (request.shards.len(), cutoff(&call));
    let allowance_bytes = node.query_bytes.unwrap_or_else(|| call.budget().limit() / 4);
    let most_hits = saturating_usize(request.top).saturating_mul(count);
    let turn = Mutex::new(node.turns.take(most_hits, allowance_bytes).await);
    let job = Arc::new(QueryJob { request, call, cutoff, turn });
    let QueryJob { request, call, .. } = &*job;

    let queries = (0..count).map(|index| ShardQuery { job: job.clone(), index });
    let results = node.engine.query(queries.collect()).await;
    check_results(&results, count)?;
    let hit_bytes: usize = results.iter().flatten().map(|result| result.hits.len()).sum();
    let reducing = {
        let (node, job) = (node.clone(), job.clone());
        move || reduce(&node, &job, results)
    };
    let (Shards { outcomes, contexts }, reduced) = match hit_bytes > INLINE_MERGE_BYTES {
        true => off_thread(move || Ok(reducing())).await?,
        false => reducing(),
    };

    let reduction = match reduced.map_err(reduction_failed) {
        Ok(reduced) => {
            node.turns.learn(reduced.hits.count(), reduced.hits.bytes());
            let lease = Duration::from_millis(request.lease_ms).min(node.max_lease);
            hold.register(contexts, lease, call);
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
    // An engine may keep the job in a context, long after this.
    drop(lock(&job.turn).take());
    Ok(response)
}

/// When to answer without the shards that have not finished, if the search may be partial.
fn cutoff(call: &CallContext) -> Option<Instant> {
    let left = call.header(PARTIAL).and(call.time_left())?;
    Some(after(Instant::now().into_std(), left - LONGEST_MARGIN.min(left / 10)).into())
}

fn check_results<Q: Query, C>(
    results: &[Result<ShardResult<Q, C>, Failure>],
    shards: usize,
) -> Result<(), Failure> {
    if results.len() != shards {
        let message = format_args!("the engine gave {} results for {shards} shards", results.len());
        return Err(Failure::permanent(Code::INTERNAL, message));
    }
    let is_in_place = |(index, result): (usize, &Result<ShardResult<_, _>, _>)| {
        result.as_ref().ok().is_none_or(|result| result.index == index)
    };
    if !results.iter().enumerate().all(is_in_place) {
        let message = "the engine's results are not in the order of their shards; keep that order";
        return Err(Failure::permanent(Code::INTERNAL, message));
    }
    Ok(())
}
