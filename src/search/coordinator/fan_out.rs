//! The query phase's shell: it makes the calls that [`Attempts`] and [`SecondRound`] ask for, and
//! keeps their answers.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::future::{AbortHandle, Abortable, Either, abortable};
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout_at;

use super::attempts::{AttemptId, Attempts, Step};
use super::copies::was_turned_away;
use super::finished_query::{FetchTarget, FinishedQuery, QueriedShard};
use super::lease::Lease;
use super::merger::{AnsweredShard, CheckedAnswer, Fault, Merger, rank};
use super::nodes::Nodes;
use super::second_round::{Decision, Progress, SecondRound, first_round_hits};
use super::{Search, SearchResults, Snapshots, now};
use crate::breaker::{Charged, Tally};
use crate::failure::{Code, Failure};
use crate::search::error::wrong_answer;
use crate::search::messages::{
    self, MORE_HITS, MoreHits, MoreHitsRequest, NodeQueryRequest, NodeQueryResponse,
    PARTIAL_HEADER, QueryShard,
};
use crate::search::query::reduction_failed;
use crate::search::timing::overdue_after;
use crate::search::{Abilities, Aggregation, Attempt, AttemptOutcome, Query, Reducer, SearchError};
use crate::util::{after, millis};
use crate::wire::Version;

/// A guess at the size of a hit in a node's answer.
const EXPECTED_HIT_BYTES: usize = 64;

/// A guess at the size of the rest of the answer: the shards' outcomes and the aggregation.
const EXPECTED_OTHER_BYTES: usize = 8 << 10;

/// Each list costs the coordinator a little before any node can refuse the query.
const MAX_LISTS: usize = 1 << 14;

/// The end of a call.
enum Reply<Q: Query> {
    Query(AttemptId, Lease, Result<Charged<NodeQueryResponse<Aggregation<Q>>>, Failure>),
    /// The number is the index of the request's record in `second_requests`.
    MoreHits(AttemptId, usize, Result<Charged<MoreHits>, Failure>),
}

struct ReductionFailure {
    /// The address of the node whose reducer failed, or `None` for the coordinator's own.
    node: Option<String>,
    failure: Failure,
}

pub(super) async fn run<Q: Query>(mut search: Search<Q>) -> Result<SearchResults<Q>, SearchError> {
    search.check_exact(search.after.is_some())?;
    if search.lists() > MAX_LISTS {
        let message = format_args!("a fusion may have at most {MAX_LISTS} lists");
        return Err(SearchError::coordinator(Failure::permanent(Code::INVALID_REQUEST, message)));
    }
    search.shards.sort_by(|a, b| a.id.cmp(&b.id));
    if let Some(pair) = search.shards.windows(2).find(|pair| pair[0].id == pair[1].id) {
        let message =
            format_args!("shard {} is listed twice; list it once, with all its copies", pair[0].id);
        return Err(SearchError::coordinator(Failure::permanent(Code::INVALID_REQUEST, message)));
    }
    if let Snapshots::At(point) = &search.snapshots {
        for shard in &mut search.shards {
            shard.copies =
                Vec::from_iter(point.snapshot_of(&shard.id).map(|at| at.node.to_string()));
        }
    }
    let mut fan_out = FanOut::new(search);
    fan_out.run().await.map_err(SearchError::coordinator)?;
    fan_out.finish()
}

struct FanOut<Q: Query> {
    search: Search<Q>,
    attempts: Attempts,
    kept: Arc<Tally>,
    /// Cancels each attempt's latest call.
    cancel: Vec<AbortHandle>,
    /// The answers that are neither merged nor discarded yet.
    held: BTreeMap<AttemptId, (CheckedAnswer<Q>, Lease)>,
    merger: Merger<Q>,
    second_round: SecondRound,
    /// One item for each shard, which is set when an answer for it is merged.
    answered: Vec<Option<QueriedShard>>,
    leases: Vec<Lease>,
    /// The records of the second rounds.
    second_requests: Vec<Attempt>,
    /// The first attempt that was made after a second round. From it on no hits may be held back,
    /// so that no shard needs more than one.
    one_round_from: Option<AttemptId>,
    /// The first reduction failure. It is reported only when the fan-out is complete.
    reduction_failure: Option<ReductionFailure>,
}

impl<Q: Query> FanOut<Q> {
    fn new(search: Search<Q>) -> Self {
        let Search { settings, shards, router, allow_partial, .. } = &search;
        let (nodes, copies) = Nodes::of(&settings.client, shards, router.clone());
        nodes.dial_those_down();
        let (kept, now) = (Arc::new(settings.budget.tally()), now());
        Self {
            attempts: Attempts::new(now, (nodes, copies), settings.timeout, *allow_partial),
            merger: Merger::new(&search, &kept),
            kept,
            cancel: Vec::new(),
            held: BTreeMap::new(),
            second_round: SecondRound::default(),
            answered: shards.iter().map(|_| None).collect(),
            leases: Vec::new(),
            second_requests: Vec::new(),
            one_round_from: None,
            reduction_failure: None,
            search,
        }
    }

    /// An error is the coordinator's own, and ends the search.
    async fn run(&mut self) -> Result<(), Failure> {
        let mut calls = FuturesUnordered::new();
        loop {
            while let Some(step) = self.attempts.poll_step() {
                match step {
                    Step::Ask(id) => calls.push(Either::Left(self.ask(id))),
                    Step::Merge(id) => self.take(id)?,
                    Step::Discard(id) => self.discard(id),
                }
            }
            let is_first_round_finished = self.attempts.is_first_round_finished();
            if self.attempts.must_fail() && (is_first_round_finished || self.search.fail_fast) {
                return Ok(());
            }
            let mut second_round_time = None;
            if !self.second_round.is_empty() {
                let is_late = self.second_round_time() <= now();
                let decisions = self.decide(is_first_round_finished, is_late);
                let has_decided = !decisions.is_empty();
                for (id, decision) in decisions {
                    match decision {
                        Decision::Ask(more) => calls.push(Either::Right(self.ask_more(id, more))),
                        Decision::Merge => self.settle(id)?,
                        Decision::Withdraw => self.attempts.withdraw(now(), id),
                    }
                }
                if has_decided {
                    continue;
                }
                second_round_time = (!is_late).then(|| self.second_round_time());
            } else if self.attempts.is_finished() {
                return Ok(());
            }

            let due = [self.attempts.poll_timeout(), second_round_time];
            let next = match due.into_iter().flatten().min() {
                // A timeout polls the calls first, so that no answer which has come gets a backup.
                Some(due) => timeout_at(due.into(), calls.next()).await.ok(),
                None => Some(calls.next().await),
            };
            match next {
                Some(Some(Ok(Reply::Query(id, lease, response)))) => {
                    self.handle_response(now(), id, lease, response)?;
                }
                Some(Some(Ok(Reply::MoreHits(id, record, more)))) => {
                    self.handle_more_hits(id, record, more)?;
                }
                Some(_aborted) => {}
                None => self.attempts.handle_timeout(now()),
            }
        }
    }

    /// From this time on, the second round no longer waits for the first to end. The first may take
    /// until the deadline, which would leave the second no time.
    fn second_round_time(&self) -> Instant {
        after(self.attempts.started(), overdue_after(self.search.settings.timeout))
    }

    fn decide(
        &mut self,
        is_first_round_finished: bool,
        is_late: bool,
    ) -> Vec<(AttemptId, Decision)> {
        let allows_partial = self.search.allow_partial;
        let progress = Progress { is_first_round_finished, is_late, allows_partial };
        self.second_round.decide(progress, &self.merger.rankers[0], |id| &self.held[&id].0.lists[0])
    }

    fn ask(&mut self, id: AttemptId) -> Abortable<impl Future<Output = Reply<Q>> + use<Q>> {
        let Search { allow_partial, settings, .. } = &self.search;
        let node = self.attempts.nodes.remote(self.attempts.node_of(id));
        let lease = Lease::start(settings, node, self.search.lease);
        let request = self.request(id, &lease);
        let (needs, hits) = (request.needs(), request.first_round.unwrap_or(request.top) as usize);
        let call = settings
            .apply(node.call(messages::query::<Arc<Q>, _>(), request))
            .timeout(self.attempts.time_left(now()))
            .wait_for_room(self.expected_bytes(hits.saturating_mul(self.search.lists())))
            .keeping(&self.kept);
        let call = if *allow_partial { call.header(PARTIAL_HEADER, "") } else { call };
        let call = if self.attempts.is_backup(id) { call.count_as_hedge() } else { call };
        let node = (needs != Abilities::NONE).then(|| node.clone());
        let (call, cancel) = abortable(async move {
            // The call is dropped before the lease, so that its CANCEL precedes the release.
            let response = call.await.map_err(|failure| {
                let version = node.and_then(|node| node.versions()).map(|it| it.transport());
                explain_old_version(failure, needs, version)
            });
            Reply::Query(id, lease, response)
        });
        self.cancel.push(cancel);
        call
    }

    fn request(&self, id: AttemptId, lease: &Lease) -> NodeQueryRequest<Arc<Q>> {
        let search = &self.search;
        let listed = self.attempts.shards_of(id).map(|shard| &search.shards[shard]);
        let shards = Vec::from_iter(listed.map(|shard| QueryShard {
            id: shard.id.clone(),
            params: shard.params.clone(),
            snapshot: match &search.snapshots {
                Snapshots::At(point) => point.snapshot_of(&shard.id).map(|at| at.search),
                Snapshots::ForFetch | Snapshots::Keep => None,
            },
        }));
        let part = shards.len() as f64 / search.shards.len() as f64;
        let first_round = (self.may_hold_back(id) && now() < self.second_round_time())
            .then(|| first_round_hits(search.top(), part));
        NodeQueryRequest {
            count_up_to: search.count_up_to,
            lease_ms: millis(search.lease),
            after: search.cursor_for_nodes().cloned(),
            keeps_snapshots: matches!(search.snapshots, Snapshots::Keep),
            is_collapsed: search.is_collapsed,
            more_lists: u32::try_from(search.lists() - 1).unwrap_or(u32::MAX),
            first_round: first_round.flatten().map(|hits| hits as u64),
            ..NodeQueryRequest::plain(lease.id, shards, search.query.clone(), search.cut().top)
        }
    }

    fn may_hold_back(&self, id: AttemptId) -> bool {
        let search = &self.search;
        search.top() >= search.two_rounds_from
            && self.one_round_from.is_none_or(|first| id < first)
            && !search.is_collapsed
            && search.fusion.is_none()
    }

    /// The room to wait for before asking for `hits`. A guess that is too low costs a round trip,
    /// and one that is too high costs some read-ahead.
    fn expected_bytes(&self, hits: usize) -> usize {
        let bytes = hits.saturating_mul(EXPECTED_HIT_BYTES).saturating_add(EXPECTED_OTHER_BYTES);
        bytes.min(self.search.settings.chunk_bytes)
    }

    fn ask_more(
        &mut self,
        id: AttemptId,
        request: MoreHitsRequest,
    ) -> Abortable<impl Future<Output = Reply<Q>> + use<Q>> {
        self.one_round_from.get_or_insert(self.cancel.len());
        let node = self.attempts.nodes.remote(self.attempts.node_of(id));
        let call = (self.search.settings.apply(node.call(MORE_HITS, request)))
            .timeout(self.attempts.time_left(now()))
            .wait_for_room(self.expected_bytes(request.count as usize))
            .keeping(&self.kept);
        let shards = self.attempts.shards_of(id).map(|shard| self.search.shards[shard].id.clone());
        let record = self.second_requests.len();
        self.second_requests.push(Attempt::second_round(
            self.address_of(id).clone(),
            shards,
            now() - self.attempts.started(),
        ));
        self.reopen_if_asked(id);
        let (call, cancel) = abortable(async move { Reply::MoreHits(id, record, call.await) });
        self.cancel[id] = cancel;
        call
    }

    /// Checks a node's answer and holds it. An error is the coordinator's own, and ends the search.
    fn handle_response(
        &mut self,
        now: Instant,
        id: AttemptId,
        mut lease: Lease,
        response: Result<Charged<NodeQueryResponse<Aggregation<Q>>>, Failure>,
    ) -> Result<(), Failure> {
        // The lease must send a release unless the node is known to keep nothing for this attempt.
        match &response {
            Ok(response) if response.needs_release() => lease.note_answer(),
            Err(failure) if !was_turned_away(failure) && !is_reduction_failure(failure) => {}
            _ => lease.forget(),
        }
        let shards = Vec::from_iter(self.attempts.shards_of(id));
        let checked = match response {
            Ok(response) => self.merger.check(&self.search, &shards, response),
            Err(failure) if is_reduction_failure(&failure) => Err(Fault::Reduction(failure)),
            Err(failure) => Err(Fault::Other(failure)),
        };
        match checked.and_then(|checked| Ok(self.note_held_back(id, &lease, checked)?)) {
            Ok(mut checked) => {
                self.attempts.handle_answer(now, id, mem::take(&mut checked.failures));
                self.held.insert(id, (checked, lease));
            }
            Err(Fault::Reduction(failure)) => {
                let node = self.address_of(id).to_string();
                self.reduction_failure.get_or_insert_with(|| ReductionFailure {
                    node: Some(node),
                    failure: failure.clone(),
                });
                self.attempts.handle_reduction_failure(now, Some((id, failure)));
            }
            Err(Fault::Other(failure)) if failure.is_own_trip() => return Err(failure),
            Err(Fault::Other(failure)) => self.attempts.handle_failure(now, id, failure),
        }
        Ok(())
    }

    fn note_held_back(
        &mut self,
        id: AttemptId,
        lease: &Lease,
        mut answer: CheckedAnswer<Q>,
    ) -> Result<CheckedAnswer<Q>, Failure> {
        if answer.held_back == 0 {
            return Ok(answer);
        }
        let (sent, count) = (&answer.lists[0], answer.held_back);
        if !self.may_hold_back(id) || count > self.search.top() - sent.count {
            return Err(wrong_answer("it holds back hits that it may not"));
        }
        let shard_indexes = mem::take(&mut answer.shard_indexes);
        self.second_round.add(id, lease.id, sent, count, shard_indexes, &self.merger.rankers[0])?;
        Ok(answer)
    }

    /// Takes in a second round's answer. An error is the coordinator's own, and ends the search.
    fn handle_more_hits(
        &mut self,
        id: AttemptId,
        record: usize,
        more: Result<Charged<MoreHits>, Failure>,
    ) -> Result<(), Failure> {
        if !self.second_round.lacks_hits(id) {
            return Ok(());
        }
        let received = more.and_then(|more| {
            self.second_round.receive(id, more.into_inner(), &self.merger.rankers[0])
        });
        let outcome =
            received.clone().map_or_else(AttemptOutcome::Failed, |()| AttemptOutcome::Answered);
        self.second_requests[record].end(now() - self.attempts.started(), outcome);
        let is_taken = self.second_round.is_taken(id);
        match received {
            Ok(()) if is_taken => self.settle(id)?,
            Ok(()) => {}
            Err(failure) if failure.is_own_trip() => return Err(failure),
            Err(failure) => {
                self.second_round.fail(id);
                self.attempts.handle_failed_second_round(now(), id, failure);
            }
        }
        Ok(())
    }

    /// An answer has won. It is merged now, unless it lacks hits that were held back.
    fn take(&mut self, id: AttemptId) -> Result<(), Failure> {
        if !self.second_round.lacks_hits(id) {
            return self.merge(id);
        }
        self.second_round.note_taken(id);
        self.reopen_if_asked(id);
        Ok(())
    }

    /// An attempt runs again once its answer is taken and its second round has begun, in any order.
    fn reopen_if_asked(&mut self, id: AttemptId) {
        if let Some(size_factor) = self.second_round.size_factor(id)
            && self.second_round.is_taken(id)
        {
            self.attempts.reopen(now(), id, size_factor);
        }
    }

    /// Merges a taken answer that needs no more of the hits that were held back.
    fn settle(&mut self, id: AttemptId) -> Result<(), Failure> {
        self.cancel[id].abort();
        self.attempts.settle(now(), id);
        self.merge(id)
    }

    /// Adds a held answer to the results. An error is the coordinator's own, and ends the search.
    fn merge(&mut self, id: AttemptId) -> Result<(), Failure> {
        let more_hits = self.second_round.remove(id);
        let Some((answer, lease)) =
            self.held.remove(&id).filter(|_| self.reduction_failure.is_none())
        else {
            return Ok(());
        };
        let shards = match self.merger.add(answer) {
            Ok(shards) => shards,
            Err(Fault::Reduction(failure)) => {
                self.reduction_failure = Some(ReductionFailure { node: None, failure });
                self.attempts.handle_reduction_failure(now(), None);
                return Ok(());
            }
            Err(Fault::Other(failure)) => return Err(failure),
        };
        let target = FetchTarget { node: self.attempts.node_of(id), attempt: id, search: lease.id };
        for AnsweredShard { shard, has_context, statistics } in shards {
            let copies = if has_context { Vec::new() } else { self.attempts.fit_for_fetch(shard) };
            self.answered[shard] = Some(QueriedShard { target, has_context, copies, statistics });
        }
        self.leases.push(lease);
        more_hits.map_or(Ok(()), |run| self.merger.rankers[0].add(run))
    }

    fn discard(&mut self, id: AttemptId) {
        self.cancel[id].abort();
        self.held.remove(&id);
        self.second_round.remove(id);
    }

    fn address_of(&self, id: AttemptId) -> &Arc<str> {
        self.attempts.nodes.address(self.attempts.node_of(id))
    }

    /// Refuses hits that those which a node has dropped could have displaced.
    fn check_second_rounds(&self) -> Result<(), SearchError> {
        match self.second_round.cut_too_short(&self.merger.rankers[0]) {
            Some(id) if !self.attempts.must_fail() => {
                let message = "it has dropped hits that came to matter when a copy with other \
                               documents stood in for another node; search again";
                let failure = Failure::temporary(Code::CONTEXT_LOST, message);
                Err(SearchError::Fetch { node: self.address_of(id).to_string(), failure })
            }
            _ => Ok(()),
        }
    }

    fn finish(self) -> Result<SearchResults<Q>, SearchError> {
        self.check_second_rounds()?;
        let mut search = self.search;
        let Merger { rankers, reducer, total, best_score, .. } = self.merger;
        let (nodes, mut attempts, mut missing) = self.attempts.finish(now(), &search.shards);
        if matches!(search.snapshots, Snapshots::At(_)) {
            missing.iter_mut().for_each(|shard| shard.needs_snapshot = true);
        }
        if !self.second_requests.is_empty() {
            attempts.splice(..0, self.second_requests);
            attempts.sort_by_key(|attempt| (attempt.started(), attempt.is_second_round()));
        }
        let is_enough =
            missing.is_empty() || (search.allow_partial && missing.len() < search.shards.len());
        let reduced = match self.reduction_failure {
            Some(first) => Err(first),
            None if !is_enough => return Err(SearchError::Shards { failed: missing, attempts }),
            None => reducer.finish().map_err(|failure| ReductionFailure { node: None, failure }),
        };
        let aggregation = match reduced {
            Ok(aggregation) => aggregation,
            Err(ReductionFailure { node, failure }) => {
                let failure = reduction_failed(failure);
                return Err(SearchError::Reduction { node, failure, attempts });
            }
        };
        let ranking = rank(rankers, &mut search, &self.kept).map_err(SearchError::coordinator)?;
        let query = FinishedQuery {
            settings: search.settings,
            nodes,
            ranking: Arc::new(ranking),
            answered: self.answered,
            kept: self.kept,
            leases: Arc::new(self.leases),
        };
        let (query, snapshots) = (Arc::new(query), search.snapshots);
        let best_score = best_score.filter(|_| search.size > 0);
        Ok(SearchResults { query, total, best_score, aggregation, missing, attempts, snapshots })
    }
}

/// At version 1, a node can report a reduction failure only by failing the whole call.
fn is_reduction_failure(failure: &Failure) -> bool {
    failure.code() == Code::REDUCTION_FAILED
}

/// The encoder's own failure names a field of the request, which means nothing to a user.
fn explain_old_version(failure: Failure, needs: Abilities, version: Option<Version>) -> Failure {
    let is_old =
        |version: &Version| *version < Version::CURSORS && failure.code() == Code::UNSUPPORTED;
    let Some((version, (_, what))) =
        version.filter(is_old).zip(needs.first_lacking(Abilities::NONE))
    else {
        return failure;
    };
    let message = format_args!(
        "{what} needs transport version {}, but the connection speaks version {version}; upgrade the \
         older node, or lift its pin",
        Version::CURSORS
    );
    Failure::permanent(Code::UNSUPPORTED, message).with_never_ran(true)
}
