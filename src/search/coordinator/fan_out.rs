//! The query phase's shell: it makes the calls that [`Attempts`] and [`Rests`] ask for, and keeps
//! their answers.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::{AbortHandle, Abortable, Either, abortable};
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout_at;

use super::attempts::{AttemptId, Attempts, Step};
use super::copies::was_turned_away;
use super::lease::Lease;
use super::merger::{AnsweredShard, Checked, Fault, Merger, rank, wrong};
use super::nodes::Nodes;
use super::results::{Answered, Place, Session};
use super::second_round::{Rests, first_round_hits};
use super::{Search, SearchResults, Snapshots, now};
use crate::breaker::{Charged, Tally};
use crate::failure::{Code, Failure};
use crate::search::messages::{
    self, MORE_HITS, MoreHits, MoreHitsRequest, NodeQueryRequest, NodeQueryResponse, PARTIAL,
    QueryShard,
};
use crate::search::query::reduction_failed;
use crate::search::{Abilities, Aggregation, Attempt, AttemptOutcome, Query, Reducer, SearchError};
use crate::util::{after, millis};
use crate::wire::Version;

/// The end of a call.
enum Reply<Q: Query> {
    Query(AttemptId, Lease, Result<Charged<NodeQueryResponse<Aggregation<Q>>>, Failure>),
    /// With its place among the records of the second round.
    MoreHits(AttemptId, usize, Result<Charged<MoreHits>, Failure>),
}

/// Why a fan-out ends before its time.
enum Stop {
    /// This node cannot go on.
    Own(Failure),
    /// The node of this attempt did not give the hits that it had held back.
    SecondRound(AttemptId, Failure),
}

pub(super) async fn run<Q: Query>(mut search: Search<Q>) -> Result<SearchResults<Q>, SearchError> {
    search.check(false)?;
    search.shards.sort_by(|a, b| a.id.cmp(&b.id));
    if let Some(pair) = search.shards.windows(2).find(|pair| pair[0].id == pair[1].id) {
        let message =
            format_args!("shard {} is listed twice; list it once, with all its copies", pair[0].id);
        return Err(SearchError::coordinator(Failure::permanent(Code::INVALID_REQUEST, message)));
    }
    if let Snapshots::At(point) = &search.snapshots {
        for shard in &mut search.shards {
            shard.copies =
                Vec::from_iter(point.place_of(&shard.id).map(|(node, _)| node.to_string()));
        }
    }
    let timeout = search.settings.timeout;
    let mut fan_out = FanOut::new(search, timeout);
    loop {
        match fan_out.run().await {
            Ok(()) => return fan_out.finish(),
            Err(Stop::Own(failure)) => return Err(SearchError::coordinator(failure)),
            Err(Stop::SecondRound(..)) if fan_out.has_time_to_start_over(Duration::ZERO) => {
                fan_out = fan_out.start_over();
            }
            Err(Stop::SecondRound(id, failure)) => {
                return Err(SearchError::Fetch {
                    node: fan_out.address_of(id).to_string(),
                    failure,
                });
            }
        }
    }
}

struct FanOut<Q: Query> {
    search: Search<Q>,
    /// When the search began, which is before this did if it has started over.
    began: Instant,
    attempts: Attempts,
    kept: Arc<Tally>,
    /// For each attempt: its latest call.
    cancel: Vec<AbortHandle>,
    held: BTreeMap<AttemptId, (Checked<Q>, Lease)>,
    merger: Merger<Q>,
    rests: Rests,
    /// For each shard.
    answered: Vec<Option<Answered>>,
    leases: Vec<Lease>,
    /// The requests that `attempts` does not know of: second rounds, and all from before a new start.
    other_requests: Vec<Attempt>,
    /// The first, and its node unless it is this one. It is reported when the fan-out is complete.
    reduction_failure: Option<(Option<String>, Failure)>,
}

impl<Q: Query> FanOut<Q> {
    fn new(search: Search<Q>, timeout: Duration) -> Self {
        let Search { settings, shards, router, allow_partial, .. } = &search;
        let (nodes, copies) = Nodes::of(&settings.client, shards, router.clone());
        nodes.dial_those_down();
        let (kept, now) = (Arc::new(settings.budget.tally()), now());
        Self {
            began: now,
            attempts: Attempts::new(now, (nodes, copies), timeout, *allow_partial),
            merger: Merger::new(&search, &kept),
            kept,
            cancel: Vec::new(),
            held: BTreeMap::new(),
            rests: Rests::default(),
            answered: shards.iter().map(|_| None).collect(),
            leases: Vec::new(),
            other_requests: Vec::new(),
            reduction_failure: None,
            search,
        }
    }

    async fn run(&mut self) -> Result<(), Stop> {
        let mut calls = FuturesUnordered::new();
        loop {
            while let Some(step) = self.attempts.poll_step() {
                match step {
                    Step::Ask(id) => calls.push(Either::Left(self.ask(id))),
                    Step::Merge(id) => self.merge(id).map_err(Stop::Own)?,
                    Step::Discard(id) => self.discard(id),
                }
            }
            let is_finished = self.attempts.is_finished();
            if self.attempts.is_doomed() && (is_finished || self.search.fail_fast) {
                return Ok(());
            }
            if !self.rests.is_empty() && (is_finished || self.late() <= now()) {
                for (id, request) in self.rests.ask_needed(&self.merger.rankers[0]) {
                    calls.push(Either::Right(self.ask_more(id, request)));
                }
            }
            if is_finished && self.rests.is_empty() {
                return Ok(());
            }
            let last_chance = self.last_chance();
            if let Some((id, failure)) = self.rests.first_failure()
                && ((is_finished && !self.rests.has_asked())
                    || last_chance.is_some_and(|at| at <= now()))
            {
                return Err(Stop::SecondRound(id, failure.clone()));
            }

            let late = self.rests.has_unasked().then(|| self.late());
            let due = [self.attempts.poll_timeout(), late, last_chance];
            let next = match due.into_iter().flatten().min() {
                // A timeout polls the calls first, so that no answer which has come gets a backup.
                Some(due) => timeout_at(due.into(), calls.next()).await.ok(),
                None => Some(calls.next().await),
            };
            match next {
                Some(Some(Ok(Reply::Query(id, lease, response)))) => {
                    self.take(now(), id, lease, response).map_err(Stop::Own)?;
                }
                Some(Some(Ok(Reply::MoreHits(id, record, more)))) => {
                    self.take_more(id, record, more).map_err(Stop::Own)?;
                }
                Some(_aborted) => {}
                None => self.attempts.handle_timeout(now()),
            }
        }
    }

    /// From when a second round no longer waits for the first to end. That may take until the
    /// deadline, and leave it no time.
    fn late(&self) -> Instant {
        after(self.began, self.search.settings.timeout / 3)
    }

    /// Until when the answers that are still to come may show that a failed second round does no harm.
    /// A search that may be partial could wait for them up to its deadline, and then have no result.
    fn last_chance(&self) -> Option<Instant> {
        let applies = self.search.allow_partial
            && self.rests.first_failure().is_some()
            && self.has_time_to_start_over(Duration::ZERO);
        applies.then(|| after(self.began, self.search.settings.timeout / 4 * 3))
    }

    fn ask(&mut self, id: AttemptId) -> Abortable<impl Future<Output = Reply<Q>> + use<Q>> {
        let Search { allow_partial, settings, .. } = &self.search;
        let node = self.attempts.nodes.remote(self.attempts.node_of(id));
        let lease = Lease::start(&settings.client, node, self.search.lease);
        let request = self.request(id, &lease);
        let (needs, hits) = (request.needs(), request.first_round.unwrap_or(request.top) as usize);
        let call = settings
            .apply(node.call(messages::query::<Arc<Q>, _>(), request))
            .timeout(self.attempts.time_left(now()))
            .wait_for_room(self.expected_bytes(hits.saturating_mul(self.search.lists())))
            .keeping(&self.kept);
        let call = if *allow_partial { call.header(PARTIAL, "") } else { call };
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
                Snapshots::At(point) => point.place_of(&shard.id).map(|&(_, kept_by)| kept_by),
                Snapshots::ForFetch | Snapshots::Keep => None,
            },
        }));
        let part = shards.len() as f64 / search.shards.len() as f64;
        let first_round = (self.takes_two_rounds() && now() < self.late())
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

    fn takes_two_rounds(&self) -> bool {
        let search = &self.search;
        search.two_rounds_from.is_some_and(|hits| search.top() >= hits)
            && !search.is_collapsed
            && search.fusion.is_none()
    }

    /// A guess that is too low costs a round trip, and one that is too high some read-ahead.
    fn expected_bytes(&self, hits: usize) -> usize {
        hits.saturating_mul(64).saturating_add(8192).min(self.search.settings.chunk_bytes)
    }

    fn ask_more(
        &mut self,
        id: AttemptId,
        request: MoreHitsRequest,
    ) -> Abortable<impl Future<Output = Reply<Q>> + use<Q>> {
        let (elapsed, time_left) = (now() - self.began, self.attempts.time_left(now()));
        // No other copy has these hits, so the backup for a second round is to start over.
        let hedge = self
            .attempts
            .nodes
            .hedge_delay()
            .map(|delay| delay.saturating_add(elapsed).saturating_mul(2));
        let patience = hedge.unwrap_or(Duration::MAX).min(time_left / 3);
        let node = self.attempts.nodes.remote(self.attempts.node_of(id));
        let call = (self.search.settings.apply(node.call(MORE_HITS, request)))
            .timeout(if self.has_time_to_start_over(patience) { patience } else { time_left })
            .wait_for_room(self.expected_bytes(request.count as usize))
            .keeping(&self.kept);
        let shards = self.attempts.shards_of(id).map(|shard| self.search.shards[shard].id.clone());
        let record = self.other_requests.len();
        self.other_requests.push(Attempt::second_round(
            self.address_of(id).clone(),
            shards,
            elapsed,
        ));
        let (call, cancel) = abortable(async move { Reply::MoreHits(id, record, call.await) });
        self.cancel[id] = cancel;
        call
    }

    /// An error is this node's own, and ends the search at once.
    fn take(
        &mut self,
        now: Instant,
        id: AttemptId,
        mut lease: Lease,
        response: Result<Charged<NodeQueryResponse<Aggregation<Q>>>, Failure>,
    ) -> Result<(), Failure> {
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
        match checked.and_then(|checked| Ok(self.note_rest(id, &lease, checked)?)) {
            Ok(mut checked) => {
                self.attempts.handle_answer(now, id, mem::take(&mut checked.failures));
                self.held.insert(id, (checked, lease));
            }
            Err(Fault::Reduction(failure)) => {
                let node = self.address_of(id).to_string();
                self.reduction_failure.get_or_insert_with(|| (Some(node), failure.clone()));
                self.attempts.handle_reduction_failure(now, Some((id, failure)));
            }
            Err(Fault::Other(failure)) if failure.is_own_trip() => return Err(failure),
            Err(Fault::Other(failure)) => self.attempts.handle_failure(now, id, failure),
        }
        Ok(())
    }

    fn note_rest(
        &mut self,
        id: AttemptId,
        lease: &Lease,
        mut answer: Checked<Q>,
    ) -> Result<Checked<Q>, Failure> {
        if answer.held_back == 0 {
            return Ok(answer);
        }
        let (sent, count) = (&answer.lists[0], answer.held_back);
        if !self.takes_two_rounds() || count > self.search.top() - sent.count {
            return Err(wrong("it holds back hits that it may not"));
        }
        let numbers = mem::take(&mut answer.numbers);
        self.rests.add((id, lease.id), (sent, count), numbers, &self.merger.rankers[0])?;
        Ok(answer)
    }

    /// An error is this node's own, and ends the search at once.
    fn take_more(
        &mut self,
        id: AttemptId,
        record: usize,
        more: Result<Charged<MoreHits>, Failure>,
    ) -> Result<(), Failure> {
        if !self.rests.is_awaited(id) {
            return Ok(());
        }
        let received = more
            .and_then(|more| self.rests.receive(id, more.into_inner(), &self.merger.rankers[0]));
        let outcome =
            received.clone().map_or_else(AttemptOutcome::Failed, |()| AttemptOutcome::Answered);
        self.other_requests[record].end(now() - self.began, outcome);
        match received {
            Ok(()) if self.held.contains_key(&id) => Ok(()),
            Ok(()) => self.merge_more(id),
            Err(failure) if failure.is_own_trip() => Err(failure),
            Err(failure) => {
                self.rests.fail(id, failure);
                Ok(())
            }
        }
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
        self.merge_more(id)
    }

    fn merge_more(&mut self, id: AttemptId) -> Result<(), Failure> {
        self.rests.take(id).map_or(Ok(()), |run| self.merger.rankers[0].add(run))
    }

    fn discard(&mut self, id: AttemptId) {
        self.cancel[id].abort();
        self.held.remove(&id);
        self.rests.forget(id);
    }

    fn address_of(&self, id: AttemptId) -> &Arc<str> {
        self.attempts.nodes.address(self.attempts.node_of(id))
    }

    fn has_time_to_start_over(&self, after: Duration) -> bool {
        self.attempts.time_left(now()).saturating_sub(after) >= self.search.settings.timeout / 5
    }

    /// An answer that was merged cannot be taken out again, so all are asked for anew, in one round.
    fn start_over(self) -> Self {
        let Self { mut search, began, attempts, other_requests, .. } = self;
        let time_left = attempts.time_left(now());
        let (_, made, _) = attempts.finish(began, now(), &search.shards);
        let other_requests = made.into_iter().chain(other_requests).map(Attempt::unused).collect();
        search.two_rounds_from = None;
        Self { began, other_requests, ..Self::new(search, time_left) }
    }

    fn finish(self) -> Result<SearchResults<Q>, SearchError> {
        let mut search = self.search;
        let Merger { rankers, reducer, total, best_score, .. } = self.merger;
        let (nodes, mut attempts, mut missing) =
            self.attempts.finish(self.began, now(), &search.shards);
        if matches!(search.snapshots, Snapshots::At(_)) {
            missing.iter_mut().for_each(|shard| shard.needs_snapshot = true);
        }
        if !self.other_requests.is_empty() {
            attempts.splice(..0, self.other_requests);
            attempts.sort_by_key(|attempt| (attempt.started(), attempt.is_second_round()));
        }
        let is_enough =
            missing.is_empty() || (search.allow_partial && missing.len() < search.shards.len());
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
        let ranking = rank(rankers, &mut search, &self.kept).map_err(SearchError::coordinator)?;
        let session = Session {
            settings: search.settings,
            nodes,
            ranking: Arc::new(ranking),
            answered: self.answered,
            kept: self.kept,
            leases: Arc::new(self.leases),
        };
        let (session, snapshots) = (Arc::new(session), search.snapshots);
        let best_score = best_score.filter(|_| search.size > 0);
        Ok(SearchResults { session, total, best_score, aggregation, missing, attempts, snapshots })
    }
}

/// At version 1 a node can say so only by failing the call.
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
