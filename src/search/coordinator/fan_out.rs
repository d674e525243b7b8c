//! The query phase: one request for each node, other copies for what fails, and one outcome.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::Instant;

use super::lease::Lease;
use super::ranking::{Ranker, Run};
use super::results::{Answered, Session};
use super::{Search, SearchResults};
use crate::breaker::{Charged, Tally};
use crate::failure::{Code, Failure};
use crate::rpc::Remote;
use crate::search::merge::best_score;
use crate::search::messages::{
    self, NodeQueryRequest, NodeQueryResponse, QueryShard, Reduction, ShardOutcome,
};
use crate::search::query::reduction_failed;
use crate::search::{Aggregation, Query, Reducer, SearchError, ShardFailure, Stage, Total};
use crate::util::millis;
use crate::wire::Nested;

type Answer<Q> = Result<Charged<NodeQueryResponse<Aggregation<Q>>>, Failure>;

pub(super) async fn run<Q: Query>(mut search: Search<Q>) -> Result<SearchResults<Q>, SearchError> {
    search.shards.sort_by(|a, b| a.id.cmp(&b.id));
    if let Some(pair) = search.shards.windows(2).find(|pair| pair[0].id == pair[1].id) {
        let message =
            format_args!("shard {} is listed twice; list it once, with all its copies", pair[0].id);
        return Err(SearchError::coordinator(Failure::permanent(Code::INVALID_REQUEST, message)));
    }
    let mut fan_out = FanOut::new(search);
    // Dropped before `fan_out` and its lease, so that each query's CANCEL precedes the release.
    let mut queries = FuturesUnordered::new();
    loop {
        for (node, shards) in fan_out.assign() {
            queries.push(fan_out.ask(node, shards));
        }
        if fan_out.search.fail_fast && fan_out.is_doomed() {
            break;
        }
        let Some((node, shards, answer)) = queries.next().await else { break };
        fan_out.take_answer(&node, &shards, answer).map_err(SearchError::coordinator)?;
    }
    drop(queries);
    fan_out.finish()
}

struct FanOut<Q: Query> {
    search: Search<Q>,
    started: Instant,
    lease: Lease,
    kept: Arc<Tally>,
    top: usize,
    progress: Vec<Progress>,
    /// The shards that wait for a copy to be picked.
    unassigned: Vec<usize>,
    /// How many shards have run out of copies.
    lost: usize,
    ranker: Ranker,
    reducer: Q::Reducer,
    total: Total,
    best_score: Option<f32>,
    /// The first reduction failure. It is held until the fan-out is complete.
    held: Option<SearchError>,
}

/// How far one shard has come.
struct Progress {
    /// Its copies that are left, and whether each has had a try already.
    untried: VecDeque<(Remote, bool)>,
    is_second_try: bool,
    /// How the last copy failed, once none is left.
    lost: Option<Failure>,
    last_failure: Option<Failure>,
    answered: Option<Answered>,
}

impl<Q: Query> FanOut<Q> {
    fn new(search: Search<Q>) -> Self {
        let client = &search.settings.client;
        let progress = search.shards.iter().map(|shard| Progress {
            untried: shard.copies.iter().map(|address| (client.remote(address), false)).collect(),
            is_second_try: false,
            lost: None,
            last_failure: None,
            answered: None,
        });
        let kept = Arc::new(search.settings.budget.tally());
        let top = if search.size == 0 { 0 } else { search.from.saturating_add(search.size) };
        Self {
            started: Instant::now(),
            lease: Lease::start(client, search.lease),
            top,
            progress: progress.collect(),
            unassigned: (0..search.shards.len()).collect(),
            lost: 0,
            ranker: Ranker::new(kept.clone(), top),
            kept,
            reducer: Q::Reducer::new(&search.query, Stage::Final),
            total: Total::exact(0),
            best_score: None,
            held: None,
            search,
        }
    }

    fn is_doomed(&self) -> bool {
        self.held.is_some() || (self.lost > 0 && !self.search.allow_partial)
    }

    /// Picks a copy for each shard that needs one, and groups them by node.
    fn assign(&mut self) -> Vec<(Remote, Vec<usize>)> {
        let mut nodes = BTreeMap::new();
        // After a reduction failure, no other copy can change the outcome.
        for shard in mem::take(&mut self.unassigned).into_iter().filter(|_| self.held.is_none()) {
            let progress = &mut self.progress[shard];
            let ready = progress.untried.iter().position(|(node, _)| !node.is_backing_off());
            if let Some((node, is_second_try)) = progress.untried.remove(ready.unwrap_or(0)) {
                progress.is_second_try = is_second_try;
                nodes.entry(node.address().to_owned()).or_insert((node, Vec::new())).1.push(shard);
            } else {
                let no_copy = || {
                    Failure::temporary(Code::UNAVAILABLE, "no node that holds it is known or up")
                };
                progress.lost = Some(progress.last_failure.take().unwrap_or_else(no_copy));
                self.lost += 1;
            }
        }
        nodes.into_values().collect()
    }

    fn ask(
        &self,
        node: Remote,
        shards: Vec<usize>,
    ) -> impl Future<Output = (Remote, Vec<usize>, Answer<Q>)> + use<Q> {
        let Search { query, count_up_to, lease, settings, .. } = &self.search;
        let listed = shards.iter().map(|&shard| &self.search.shards[shard]);
        let request = NodeQueryRequest {
            search: self.lease.id,
            shards: listed
                .map(|shard| QueryShard { id: shard.id.clone(), params: shard.params.clone() })
                .collect(),
            query: Nested(query.clone()),
            top: self.top as u64,
            count_up_to: *count_up_to,
            lease_ms: millis(*lease),
        };
        // A guess that is too low costs a round trip, and one that is too high some read-ahead.
        let expected_bytes =
            self.top.saturating_mul(64).saturating_add(8192).min(settings.chunk_bytes);
        self.lease.may_hold(&node);
        let call = settings
            .apply(node.call(messages::query::<Arc<Q>, _>(), request))
            .timeout(settings.timeout.saturating_sub(self.started.elapsed()))
            .wait_for_room(expected_bytes)
            .keeping(&self.kept)
            .into_future();
        async move { (node, shards, call.await) }
    }

    /// An error is this node's own, and ends the search at once.
    fn take_answer(
        &mut self,
        node: &Remote,
        shards: &[usize],
        answer: Answer<Q>,
    ) -> Result<(), Failure> {
        let failure = match answer.and_then(|response| {
            Charged::map(response, |response| self.merge(node, shards, response)).into_inner()
        }) {
            Ok(hits) => return hits.map_or(Ok(()), |hits| self.ranker.add(hits)),
            Err(failure) if failure.is_own_trip() => return Err(failure),
            Err(failure) => failure,
        };
        let was_turned_away = failure.never_ran() || failure.code() == Code::DRAINING;
        if was_turned_away {
            self.lease.holds_none(node);
        }
        if failure.code() == Code::REDUCTION_FAILED {
            self.hold(Some(node), failure);
            return Ok(());
        }
        for &shard in shards {
            // A node that is restarting may be back by the time the other copies have been tried.
            if was_turned_away && failure.is_temporary() && !self.progress[shard].is_second_try {
                self.progress[shard].untried.push_back((node.clone(), true));
            }
            self.retry(shard, node, failure.clone());
        }
        Ok(())
    }

    /// Takes in an answer whole, or on an error not at all. Returns its hits, if they still matter.
    fn merge(
        &mut self,
        node: &Remote,
        shards: &[usize],
        response: NodeQueryResponse<Aggregation<Q>>,
    ) -> Result<Option<Run>, Failure> {
        let NodeQueryResponse { shards: outcomes, reduction } = response;
        if outcomes.len() != shards.len() {
            let message =
                format_args!("it answered for {} shards of {}", outcomes.len(), shards.len());
            return Err(Failure::permanent(Code::BAD_MESSAGE, message));
        }
        let answers = || {
            outcomes.iter().map(|outcome| match outcome {
                ShardOutcome::Answered(answer) => Some(answer),
                ShardOutcome::Failed(_) => None,
            })
        };
        if !answers().flatten().any(|answer| answer.has_context) {
            self.lease.holds_none(node);
        }
        let reduced = match reduction {
            Reduction::Done(_) if self.held.is_some() => return Ok(None),
            Reduction::Done(reduced) => reduced,
            Reduction::Failed(failure) => {
                self.hold(Some(node), failure);
                return Ok(None);
            }
        };
        let numbers: Vec<_> =
            answers().zip(shards).map(|(answer, &shard)| answer.map(|_| shard)).collect();
        let run = self.ranker.check(&reduced.hits.into_cursor(), &numbers)?;

        for (outcome, &shard) in outcomes.into_iter().zip(shards) {
            match outcome {
                ShardOutcome::Failed(failure) => self.retry(shard, node, failure),
                ShardOutcome::Answered(answer) => {
                    // A copy, because a slice would keep the whole answer.
                    let charge = self.ranker.reserve(answer.statistics.len())?;
                    let statistics = charge.pay_for(Bytes::copy_from_slice(&answer.statistics));
                    let answered = Answered {
                        node: node.clone(),
                        has_context: answer.has_context,
                        statistics,
                    };
                    self.progress[shard].answered = Some(answered);
                }
            }
        }
        if numbers.iter().any(Option::is_some) {
            self.total = self.total.plus(reduced.total, self.search.count_up_to);
            self.best_score = best_score(self.best_score, reduced.best_score);
            if let Err(failure) = self.reducer.add(reduced.aggregation.0) {
                self.hold(None, failure);
            }
        }
        Ok(Some(run))
    }

    fn retry(&mut self, shard: usize, node: &Remote, failure: Failure) {
        tracing::debug!(shard = %self.search.shards[shard].id, node = node.address(), %failure, "a copy failed");
        self.progress[shard].last_failure = Some(failure.on_node(node.address()));
        self.unassigned.push(shard);
    }

    fn hold(&mut self, node: Option<&Remote>, failure: Failure) {
        self.held.get_or_insert_with(|| reduction_error(node, failure));
    }

    fn finish(self) -> Result<SearchResults<Q>, SearchError> {
        let Search { shards, from, size, allow_partial, settings, .. } = self.search;
        if let Some(error) = self.held {
            return Err(error);
        }
        let (mut missing, mut answered) = (Vec::new(), Vec::new());
        for (progress, shard) in self.progress.into_iter().zip(&shards) {
            missing.extend(
                progress.lost.map(|failure| ShardFailure { shard: shard.id.clone(), failure }),
            );
            answered.push(progress.answered);
        }
        if !missing.is_empty() && (!allow_partial || missing.len() == shards.len()) {
            return Err(SearchError::Shards { failed: missing });
        }
        let aggregation =
            self.reducer.finish().map_err(|failure| reduction_error(None, failure))?;
        let ranking = Arc::new(self.ranker.finish(from, shards).map_err(SearchError::coordinator)?);
        let session = Session { settings, ranking, answered, kept: self.kept, lease: self.lease };
        let best_score = self.best_score.filter(|_| size > 0);
        Ok(SearchResults {
            session: Arc::new(session),
            total: self.total,
            best_score,
            aggregation,
            missing,
        })
    }
}

fn reduction_error(node: Option<&Remote>, failure: Failure) -> SearchError {
    let node = node.map(|node| node.address().to_owned());
    SearchError::Reduction { node, failure: reduction_failed(failure) }
}
