//! The query phase's shell: it makes the calls that [`Attempts`] asks for, and keeps their answers.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::future::{AbortHandle, Abortable, abortable};
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout_at;

use super::attempts::{AttemptId, Attempts, Step};
use super::copies::was_turned_away;
use super::lease::Lease;
use super::merger::{AnsweredShard, Checked, Fault, Merger};
use super::nodes::Nodes;
use super::results::{Answered, Place, Session};
use super::{Search, SearchResults, now};
use crate::breaker::{Charged, Tally};
use crate::failure::{Code, Failure};
use crate::search::messages::{self, NodeQueryRequest, NodeQueryResponse, PARTIAL, QueryShard};
use crate::search::query::reduction_failed;
use crate::search::{Aggregation, Query, Reducer, SearchError};
use crate::util::millis;
use crate::wire::Nested;

/// The end of an attempt's call.
struct Reply<Q: Query> {
    id: AttemptId,
    lease: Lease,
    response: Result<Charged<NodeQueryResponse<Aggregation<Q>>>, Failure>,
}

pub(super) async fn run<Q: Query>(mut search: Search<Q>) -> Result<SearchResults<Q>, SearchError> {
    search.shards.sort_by(|a, b| a.id.cmp(&b.id));
    if let Some(pair) = search.shards.windows(2).find(|pair| pair[0].id == pair[1].id) {
        let message =
            format_args!("shard {} is listed twice; list it once, with all its copies", pair[0].id);
        return Err(SearchError::coordinator(Failure::permanent(Code::INVALID_REQUEST, message)));
    }
    let (mut fan_out, mut calls) = (FanOut::new(search), FuturesUnordered::new());
    loop {
        while let Some(step) = fan_out.attempts.poll_step() {
            match step {
                Step::Ask(id) => calls.push(fan_out.ask(id)),
                Step::Merge(id) => fan_out.merge(id).map_err(SearchError::coordinator)?,
                Step::Discard(id) => fan_out.discard(id),
            }
        }
        let attempts = &mut fan_out.attempts;
        if attempts.is_finished() || (fan_out.search.fail_fast && attempts.is_doomed()) {
            break;
        }
        let next = match attempts.poll_timeout() {
            // A timeout polls the calls first, so that no answer which has come gets a backup.
            Some(due) => timeout_at(due.into(), calls.next()).await.ok(),
            None => Some(calls.next().await),
        };
        match next {
            Some(Some(Ok(reply))) => {
                fan_out.take(now(), reply).map_err(SearchError::coordinator)?
            }
            Some(_aborted) => {}
            None => attempts.handle_timeout(now()),
        }
    }
    drop(calls);
    fan_out.finish()
}

struct FanOut<Q: Query> {
    search: Search<Q>,
    attempts: Attempts,
    kept: Arc<Tally>,
    top: usize,
    /// For each attempt.
    cancel: Vec<AbortHandle>,
    held: BTreeMap<AttemptId, (Checked<Q>, Lease)>,
    merger: Merger<Q>,
    /// For each shard.
    answered: Vec<Option<Answered>>,
    leases: Vec<Lease>,
    /// The first, and its node unless it is this one. It is reported when the fan-out is complete.
    reduction_failure: Option<(Option<String>, Failure)>,
}

impl<Q: Query> FanOut<Q> {
    fn new(mut search: Search<Q>) -> Self {
        let Search { settings, shards, router, .. } = &mut search;
        let (nodes, copies) = Nodes::of(&settings.client, shards, router.take());
        nodes.dial_those_down();
        let kept = Arc::new(settings.budget.tally());
        let top = if search.size == 0 { 0 } else { search.from.saturating_add(search.size) };
        Self {
            attempts: Attempts::new(
                now(),
                (nodes, copies),
                search.settings.timeout,
                search.allow_partial,
            ),
            merger: Merger::new(&*search.query, kept.clone(), top, search.count_up_to),
            kept,
            top,
            cancel: Vec::new(),
            held: BTreeMap::new(),
            answered: search.shards.iter().map(|_| None).collect(),
            leases: Vec::new(),
            reduction_failure: None,
            search,
        }
    }

    fn ask(&mut self, id: AttemptId) -> Abortable<impl Future<Output = Reply<Q>> + use<Q>> {
        let Search { query, shards, count_up_to, allow_partial, settings, .. } = &self.search;
        let node = self.attempts.nodes.remote(self.attempts.node_of(id));
        let lease = Lease::start(&settings.client, node, self.search.lease);
        let listed = self.attempts.shards_of(id).map(|shard| &shards[shard]);
        let request = NodeQueryRequest {
            search: lease.id,
            shards: listed
                .map(|shard| QueryShard { id: shard.id.clone(), params: shard.params.clone() })
                .collect(),
            query: Nested(query.clone()),
            top: self.top as u64,
            count_up_to: *count_up_to,
            lease_ms: millis(self.search.lease),
        };
        // A guess that is too low costs a round trip, and one that is too high some read-ahead.
        let expected_bytes =
            self.top.saturating_mul(64).saturating_add(8192).min(settings.chunk_bytes);
        let call = settings
            .apply(node.call(messages::query::<Arc<Q>, _>(), request))
            .timeout(self.attempts.time_left(now()))
            .wait_for_room(expected_bytes)
            .keeping(&self.kept);
        let call = if *allow_partial { call.header(PARTIAL, "") } else { call };
        let call = if self.attempts.is_backup(id) { call.hedge() } else { call };
        let (call, cancel) = abortable(async move {
            // The call is dropped before the lease, so that its CANCEL precedes the release.
            let response = call.await;
            Reply { id, lease, response }
        });
        self.cancel.push(cancel);
        call
    }

    /// An error is this node's own, and ends the search at once.
    fn take(&mut self, now: Instant, reply: Reply<Q>) -> Result<(), Failure> {
        let Reply { id, mut lease, response } = reply;
        match &response {
            Ok(response) if response.has_contexts() => lease.note_answer(),
            Err(failure) if !was_turned_away(failure) && !is_reduction_failure(failure) => {}
            _ => lease.forget(),
        }
        let shards = Vec::from_iter(self.attempts.shards_of(id));
        let checked = match response {
            Ok(response) => self.merger.check(&shards, response),
            Err(failure) if is_reduction_failure(&failure) => Err(Fault::Reduction(failure)),
            Err(failure) => Err(Fault::Other(failure)),
        };
        match checked {
            Ok(mut checked) => {
                self.attempts.handle_answer(now, id, mem::take(&mut checked.failures));
                self.held.insert(id, (checked, lease));
            }
            Err(Fault::Reduction(failure)) => {
                let node = self.attempts.nodes.address(self.attempts.node_of(id)).to_string();
                self.reduction_failure.get_or_insert_with(|| (Some(node), failure.clone()));
                self.attempts.handle_reduction_failure(now, Some((id, failure)));
            }
            Err(Fault::Other(failure)) if failure.is_own_trip() => return Err(failure),
            Err(Fault::Other(failure)) => self.attempts.handle_failure(now, id, failure),
        }
        Ok(())
    }

    /// An error is this node's own, and ends the search at once.
    fn merge(&mut self, id: AttemptId) -> Result<(), Failure> {
        let Some((answer, lease)) =
            self.held.remove(&id).filter(|_| self.reduction_failure.is_none())
        else {
            return Ok(());
        };
        let shards = match self.merger.add(answer) {
            Ok(shards) => shards,
            Err(Fault::Reduction(failure)) => {
                self.reduction_failure = Some((None, failure));
                self.attempts.handle_reduction_failure(now(), None);
                return Ok(());
            }
            Err(Fault::Other(failure)) => return Err(failure),
        };
        let place = Place { node: self.attempts.node_of(id), attempt: id, search: lease.id };
        for AnsweredShard { shard, has_context, statistics } in shards {
            let copies = if has_context { Vec::new() } else { self.attempts.fit_for_fetch(shard) };
            self.answered[shard] = Some(Answered { place, has_context, copies, statistics });
        }
        self.leases.push(lease);
        Ok(())
    }

    fn discard(&mut self, id: AttemptId) {
        self.cancel[id].abort();
        self.held.remove(&id);
    }

    fn finish(self) -> Result<SearchResults<Q>, SearchError> {
        let Search { shards, from, size, allow_partial, settings, .. } = self.search;
        let Merger { ranker, reducer, total, best_score, .. } = self.merger;
        let (nodes, attempts, missing) = self.attempts.finish(now(), &shards);
        let is_enough = missing.is_empty() || (allow_partial && missing.len() < shards.len());
        let reduced = match self.reduction_failure {
            Some(first) => Err(first),
            None if !is_enough => return Err(SearchError::Shards { failed: missing, attempts }),
            None => reducer.finish().map_err(|failure| (None, failure)),
        };
        let aggregation = match reduced {
            Ok(aggregation) => aggregation,
            Err((node, failure)) => {
                let failure = reduction_failed(failure);
                return Err(SearchError::Reduction { node, failure, attempts });
            }
        };
        let session = Session {
            settings,
            nodes,
            ranking: Arc::new(ranker.finish(from, shards).map_err(SearchError::coordinator)?),
            answered: self.answered,
            kept: self.kept,
            _leases: self.leases,
        };
        let (session, best_score) = (Arc::new(session), best_score.filter(|_| size > 0));
        Ok(SearchResults { session, total, best_score, aggregation, missing, attempts })
    }
}

/// At version 1 a node can say so only by failing the call.
fn is_reduction_failure(failure: &Failure) -> bool {
    failure.code() == Code::REDUCTION_FAILED
}
