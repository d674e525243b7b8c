//! Answers one `NodeQueryRequest`: queries the shards, reduces them, and keeps what a fetch needs.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use super::blocking::off_thread;
use super::contexts::context_lost;
use super::engine::QueryJob;
use super::held_hits::HeldHitsHandle;
use super::hit_list::HitList;
use super::reduce::{MaybeContext, ReducedShards, Results, reduce};
use super::{DataNode, Engine, ShardQuery, ShardResult};
use crate::failure::{Code, Failure};
use crate::rpc::CallContext;
use crate::search::messages::{
    MoreHits, MoreHitsRequest, NodeQueryRequest, NodeQueryResponse, PARTIAL_HEADER, QueryShard,
    Reduction,
};
use crate::search::query::reduction_failed;
use crate::search::timing::overdue_after;
use crate::search::{Aggregation, Query};
use crate::util::{after, lock, saturating_usize};
use crate::wire::{self, Version};

/// Merging more than this takes long enough to be felt by other calls on the same thread.
const INLINE_MERGE_BYTES: usize = 256 << 10;

/// A partial answer leaves a tenth of the call's time for reducing and sending, up to a limit.
const MARGIN_DIVISOR: u32 = 10;
const LONGEST_MARGIN: Duration = Duration::from_secs(2);

/// By default, the hits of running queries may take a quarter of the budget.
const QUERY_BUDGET_DIVISOR: usize = 4;

/// How long a cancelled query keeps its turn while its blocking work goes on. Most work ends within
/// that time, and work that hangs must not keep the healthy shards from their turns.
const CANCELLED_TURN_TIME: Duration = Duration::from_secs(1);

/// Answers a query. `searches` tracks the searches of the query's server, which its drain waits
/// for.
pub(super) async fn answer<E: Engine>(
    node: DataNode<E>,
    searches: TaskTracker,
    request: NodeQueryRequest<E::Query>,
    call: CallContext,
) -> Result<NodeQueryResponse<Aggregation<E::Query>>, Failure> {
    check_request(&node, &request)?;
    let hold = node.contexts.hold_for_query(request.search, &searches, request.uses_snapshots())?;
    let opened = find_snapshots(&node, &request);
    let (count, cutoff) = (request.shards.len(), cutoff(&call));
    let hold_back_until =
        call.time_left().map(|left| after(Instant::now().into_std(), overdue_after(left)).into());
    let allowance_bytes =
        node.max_query_bytes.unwrap_or_else(|| call.budget().limit() / QUERY_BUDGET_DIVISOR);
    let (lists, top) = (request.more_lists as usize + 1, saturating_usize(request.top));
    let turn = Mutex::new(node.turns.take(count, lists, top, allowance_bytes).await);
    let snapshots = opened.iter().map(|open| Some(open.as_ref()?.context.clone() as _)).collect();
    let job = Arc::new(QueryJob { request, snapshots, call, cutoff, hold_back_until, turn });
    let QueryJob { request, call, .. } = &*job;
    let _end_of_turn = TurnDeadline(job.clone());

    let results = query_shards(&*node.engine, &job).await?;
    let lists = results.iter().flatten().flat_map(|result| &result.lists.made);
    let hit_bytes: usize = lists.map(HitList::bytes).sum();
    let reducing = {
        let (node, job) = (node.clone(), job.clone());
        move || reduce(&node, &job, results, &opened)
    };
    let (ReducedShards { outcomes, contexts, held_hits }, reduced) =
        match hit_bytes > INLINE_MERGE_BYTES {
            true => off_thread(move || Ok(reducing())).await?,
            false => reducing(),
        };

    let reduction = match reduced.map_err(reduction_failed) {
        Ok(reduced) => {
            node.turns.learn(reduced.hits.count(), reduced.hits.bytes());
            let lease = Duration::from_millis(request.lease_ms).min(node.max_lease);
            hold.register(contexts, held_hits, lease, call);
            Reduction::Done(reduced)
        }
        Err(failure) if call.peer().versions().transport() < Version::REDUCTION_FAILURE => {
            return Err(failure);
        }
        Err(failure) => Reduction::Failed(failure),
    };
    let response = NodeQueryResponse { shards: outcomes, reduction };
    // Encoding only measures the response here. It shares the hits, and does not copy them.
    let bytes = wire::to_payload(&response, call.peer().versions())?.len();
    call.reserve_answer(bytes).await?;
    // The turn must end now, because an engine may keep the job alive in a context.
    drop(lock(&job.turn).take());
    Ok(response)
}

/// Ends a query's turn [`CANCELLED_TURN_TIME`] after it is dropped, unless the turn has ended by then.
struct TurnDeadline<Q: Query>(Arc<QueryJob<Q>>);

impl<Q: Query> Drop for TurnDeadline<Q> {
    fn drop(&mut self) {
        if lock(&self.0.turn).is_some()
            && let Ok(runtime) = Handle::try_current()
        {
            let job = Arc::downgrade(&self.0);
            runtime.spawn(async move {
                sleep(CANCELLED_TURN_TIME).await;
                drop(job.upgrade().and_then(|job| lock(&job.turn).take()));
            });
        }
    }
}

/// Answers a second round, once: what is not asked for then is dropped.
pub(super) async fn more_hits<E: Engine>(
    node: DataNode<E>,
    request: MoreHitsRequest,
    call: CallContext,
) -> Result<MoreHits, Failure> {
    let handle = node.contexts.hold(request.search).take_held_hits();
    let (mut held, _charge) = handle.and_then(HeldHitsHandle::take_hits).ok_or_else(|| {
        let message = "the hits that were held back have made way; search again, in one round";
        Failure::temporary(Code::CONTEXT_LOST, message)
    })?;
    let count = saturating_usize(request.count);
    call.reserve_answer(held.ranked_len(count)).await?;
    Ok(MoreHits { hits: held.split_ranked(count) })
}

/// A result for each shard of the request. The engine does not see those whose snapshot is gone.
async fn query_shards<E: Engine>(
    engine: &E,
    job: &Arc<QueryJob<E::Query>>,
) -> Result<Results<E::Query, E::Context>, Failure> {
    let shards = &job.request.shards;
    let is_lost = |index: usize| shards[index].snapshot.is_some() && job.snapshots[index].is_none();
    let indexes = || (0..shards.len()).filter(|&index| !is_lost(index));
    let mut queries = Vec::with_capacity(shards.len());
    queries.extend(indexes().map(|index| ShardQuery { job: job.clone(), index }));
    let count = queries.len();
    let results = if count == 0 { Vec::new() } else { engine.query(queries).await };
    check_results(&results, count, indexes())?;
    if count == shards.len() {
        return Ok(results);
    }
    let (mut results, lost) =
        (results.into_iter(), context_lost().with_context("a shard's snapshot"));
    let result_of = |index| if is_lost(index) { Some(Err(lost.clone())) } else { results.next() };
    Ok((0..shards.len()).filter_map(result_of).collect())
}

fn check_request<E: Engine>(
    node: &DataNode<E>,
    request: &NodeQueryRequest<E::Query>,
) -> Result<(), Failure> {
    if !request.shards.is_sorted_by(|a, b| a.id < b.id) {
        return Err(Failure::permanent(Code::BAD_MESSAGE, "the query's shard ids do not ascend"));
    }
    if let Some((constant, words)) = request.needs().first_lacking(node.engine.abilities()) {
        let message = format_args!(
            "the node's engine does not support {words}; it needs `Abilities::{constant}`"
        );
        return Err(Failure::permanent(Code::UNSUPPORTED, message));
    }
    if request.more_lists as usize >= node.max_lists {
        let most = node.max_lists;
        let message =
            format_args!("the query has over {most} lists, which is the node's max_lists");
        return Err(Failure::permanent(Code::INVALID_REQUEST, message));
    }
    Ok(())
}

/// For each shard, the context that it is to see, unless that is gone. It is empty if none is named.
fn find_snapshots<E: Engine>(
    node: &DataNode<E>,
    request: &NodeQueryRequest<E::Query>,
) -> Vec<MaybeContext<E>> {
    let find = |shard: &QueryShard| node.contexts.hold(shard.snapshot?).get(&shard.id);
    if request.uses_snapshots() { request.shards.iter().map(find).collect() } else { Vec::new() }
}

/// When to answer without the shards that have not finished, if the search may be partial.
fn cutoff(call: &CallContext) -> Option<Instant> {
    let left = call.header(PARTIAL_HEADER).and(call.time_left())?;
    Some(after(Instant::now().into_std(), left - LONGEST_MARGIN.min(left / MARGIN_DIVISOR)).into())
}

fn check_results<Q: Query, C>(
    results: &[Result<ShardResult<Q, C>, Failure>],
    shards: usize,
    indexes: impl Iterator<Item = usize>,
) -> Result<(), Failure> {
    if results.len() != shards {
        let message = format_args!("the engine gave {} results for {shards} shards", results.len());
        return Err(Failure::permanent(Code::INTERNAL, message));
    }
    let is_in_place = |(index, result): (usize, &Result<ShardResult<_, _>, _>)| {
        result.as_ref().ok().is_none_or(|result| result.index == index)
    };
    if !indexes.zip(results).all(is_in_place) {
        let message = "the engine's results are not in the order of their shards; keep that order";
        return Err(Failure::permanent(Code::INTERNAL, message));
    }
    Ok(())
}
