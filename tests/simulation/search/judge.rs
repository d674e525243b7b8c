//! Runs one search, and holds what comes of it against the plan.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use shardwire::ShardId;
use shardwire::search::{
    Attempt, AttemptOutcome, Cursor, Fusion, Hit, MissingHit, Pages, Search, SearchError,
    SearchResults, Shard, ShardFailure,
};
use tokio::time::{sleep, sleep_until, timeout};

use super::engine::{Ranked, document};
use super::plan::{Answer, FaultKind, Kind, Place, SearchPlan};
use super::{Cluster, TENANT_HEADER};
use crate::report::Violation;

/// How long after a fault its node may still be held against it: a dial's back-off and a round trip.
const AFTERMATH: Duration = Duration::from_millis(1200);

struct Judge<'a> {
    cluster: &'a Cluster,
    search: &'a SearchPlan,
    /// The nodes whose last dial had failed, which a partial search need not wait for.
    known_down: BTreeSet<usize>,
}

pub async fn search(cluster: &Cluster, search: &SearchPlan) {
    sleep_until(cluster.started + search.at).await;
    let is_down = |&node: &usize| {
        search.allows_partial && cluster.client.remote(node).failed_dial().is_some()
    };
    let judge =
        Judge { cluster, search, known_down: (0..cluster.lives.len()).filter(is_down).collect() };
    // Far longer than all that its timeouts and pauses allow.
    let hangs_after = cluster.plan.timeout * 1000;
    match (
        timeout(search.dropped_after.unwrap_or(hangs_after), judge.run()).await,
        search.dropped_after,
    ) {
        (Ok(()), _) => {}
        (Err(_), Some(_)) => cluster.count("dropped"),
        (Err(_), None) => judge.violate(Violation::Starvation, "it hangs"),
    }
}

impl Judge<'_> {
    async fn run(&self) {
        if let Kind::Pages(hits) = self.search.kind {
            return self.read_pages(self.build().pages(hits)).await;
        }
        let outcome = self.build().await;
        let Cluster { plan, started, .. } = self.cluster;
        if started.elapsed() > self.search.at + plan.timeout + Duration::from_millis(5) {
            self.violate(Violation::Starvation, "its query outlasted its timeout");
        }
        match outcome {
            Ok(results) => {
                self.check_results(&results);
                self.check_fetch(&results).await;
            }
            Err(error) => self.check_error(&error),
        }
    }

    /// A shard that is lost on the way has had its hits up to there, and has none after.
    async fn read_pages(&self, mut pages: Pages<Ranked>) {
        let (mut last, mut missing) = (None, BTreeSet::new());
        let rest = |last, missing: &BTreeSet<u32>| {
            let all = self.cluster.plan.answer(self.search, |shard| !missing.contains(&shard));
            all.hits.into_iter().filter(move |&hit| Some(hit) > last)
        };
        loop {
            let page = match pages.next().await {
                Ok(Some(page)) => page,
                Ok(None) => break,
                // Only the node that has a shard's snapshot can go on with it.
                Err(SearchError::Shards { failed, .. }) if last.is_some() => {
                    return self.check_snapshots_lost(&failed);
                }
                Err(error) => return self.check_error(&error),
            };
            match last {
                None => self.check_lost(page.missing(), page.attempts()),
                Some(_) => self.check_snapshots_lost(&page.missing()[missing.len()..]),
            }
            missing = page.missing().iter().map(number).collect();
            let hits = Vec::from_iter(page.hits().map(|hit| self.place(&hit)));
            if !rest(last, &missing).take(hits.len()).eq(hits.iter().copied()) {
                return self.violate(Violation::WrongData, format_args!("{hits:?} after {last:?}"));
            }
            self.check_fetch(&page).await;
            last.inspect(|_| self.cluster.count("a later page"));
            last = hits.last().copied().or(last);
        }
        if rest(last, &missing).next().is_some()
            || !(missing.is_empty() || self.search.allows_partial)
        {
            self.violate(Violation::WrongData, format_args!("no page after {last:?}"));
        }
    }

    fn check_snapshots_lost(&self, lost: &[ShardFailure]) {
        for shard in lost {
            self.cluster.count("a snapshot was lost");
            if shard.copies().any(|(node, _)| self.is_healthy(node.parse().unwrap(), number(shard)))
            {
                self.violate(Violation::FailureWithoutCause, shard);
            }
        }
    }

    fn place(&self, hit: &Hit) -> Place {
        let key = if matches!(self.search.kind, Kind::Fused(_)) { 0 } else { hit.sort_key()[0] };
        (key, hit.shard().to_u32().unwrap(), hit.doc()[0])
    }

    fn build(&self) -> Search<Ranked> {
        let (Cluster { plan, client, router, .. }, planned) = (self.cluster, self.search);
        let shards = (0..).zip(&plan.shards).map(|(id, shard)| Shard::new(id, &shard.copies));
        let mut search = Search::new(client, planned.query.clone(), shards)
            .header(TENANT_HEADER, "simulation")
            .skip(planned.skip)
            .size(planned.size)
            .allow_partial(planned.allows_partial)
            .fail_fast(planned.fails_fast)
            .two_rounds_from(planned.two_rounds_from)
            .max_request_bytes(planned.max_request_bytes)
            .timeout(plan.timeout);
        search = match planned.kind {
            Kind::Plain | Kind::Pages(_) => search,
            Kind::After(place) => search.after(cursor(place)),
            Kind::Collapsed => search.collapse(),
            Kind::Fused(window) => search.fuse(Fusion::reciprocal_rank(2).window(window)),
        };
        if let Some(bytes) = planned.child_budget_bytes {
            search = search.budget(&client.budget().child("tenant", bytes));
        }
        router.iter().fold(search, Search::router)
    }

    fn check_results(&self, results: &SearchResults<Ranked>) {
        let missing = BTreeSet::from_iter(results.missing().iter().map(number));
        self.cluster.count(if missing.is_empty() { "whole" } else { "partial" });
        let expected = self.cluster.plan.answer(self.search, |shard| !missing.contains(&shard));
        let hits = results.hits().map(|hit| self.place(&hit));
        self.cluster.count(match self.search.kind {
            Kind::Plain | Kind::Pages(_) => "plain",
            Kind::After(_) => "after a cursor",
            Kind::Collapsed => "collapsed",
            Kind::Fused(_) => "fused",
        });
        let got = Answer {
            hits: hits.collect(),
            total: results.total().value(),
            counts: results.aggregation().clone(),
        };
        if got != expected || (!missing.is_empty() && !self.search.allows_partial) {
            self.violate(Violation::WrongData, format_args!("{got:?} without {missing:?}"));
        }
        self.check_lost(results.missing(), results.attempts());
        self.check_last_resorts(results.attempts());
        for attempt in results.attempts() {
            match attempt.outcome() {
                AttemptOutcome::Answered if attempt.is_second_round() => {
                    self.cluster.count("a second round")
                }
                _ if attempt.is_second_round() => self.cluster.count("a second round was lost"),
                AttemptOutcome::Answered if attempt.is_backup() => {
                    self.cluster.count("a backup won")
                }
                AttemptOutcome::Unused => self.cluster.count("an answer was not used"),
                _ => {}
            }
            // A node may run out of time for a shard, and answer a backup for it.
            let answers = |shard| answerer(results, shard) == Some(attempt.node());
            for (shard, _) in attempt.failed_shards().filter(|(shard, _)| !answers(shard)) {
                let lives =
                    self.cluster.lives[attempt.node().parse::<usize>().unwrap()].lock().unwrap();
                let (search, shard) = (self.search.query.search, shard.to_u32().unwrap());
                lives.iter().for_each(|(data, _)| data.engine().note_refusal(search, shard));
            }
        }
    }

    fn check_error(&self, error: &SearchError) {
        let all_buckets = self.cluster.plan.answer(self.search, |_| true).counts.len();
        let has_tiny_budget = self.search.child_budget_bytes.is_some_and(|bytes| bytes < 1 << 20);
        match error {
            SearchError::Shards { failed, attempts, .. } => {
                self.cluster.count("failed for its shards");
                self.check_lost(failed, attempts);
                if self.search.allows_partial && failed.len() < self.cluster.plan.shards.len() {
                    self.violate(Violation::FailureWithoutCause, error);
                }
            }
            SearchError::Reduction { .. } if all_buckets > self.search.query.max_buckets => {
                self.cluster.count("failed to reduce");
            }
            SearchError::Coordinator { failure, .. }
                if has_tiny_budget && failure.message().contains("budget") =>
            {
                self.cluster.count("failed for its budget");
            }
            _ => self.violate(Violation::FailureWithoutCause, error),
        }
    }

    /// Each lost shard must have had no healthy copy, and must name one that has failed.
    fn check_lost(&self, lost: &[ShardFailure], attempts: &[Attempt]) {
        self.check_repeats(attempts);
        // Six calls at once leave no room for an answer in the smallest budget, until one ends.
        let is_crowded = self.search.child_budget_bytes.is_some_and(|bytes| bytes <= 12 << 10)
            && attempts.iter().filter(|it| it.elapsed() > self.cluster.plan.timeout / 2).count()
                >= 6;
        for shard in lost.iter().filter(|_| !is_crowded) {
            if self.has_healthy_copy(number(shard)) || shard.copies().len() == 0 {
                let story = Vec::from_iter(attempts.iter().map(Attempt::to_string));
                self.violate(Violation::HealthyCopyUnused, format_args!("{shard}: {story:#?}"));
            }
        }
    }

    /// A copy that has failed a shard is not asked for it again. Nor is work thrown away: unless
    /// it has a rival, an answer goes unused only if a second round for one of its shards has failed.
    fn check_repeats(&self, attempts: &[Attempt]) {
        for attempt in attempts.iter().filter(|it| !it.is_second_round()) {
            let ended = attempt.started() + attempt.elapsed();
            let on_node = || attempts.iter().filter(|other| other.node() == attempt.node());
            let is_asked_again = |(shard, _)| {
                let mut later =
                    on_node().filter(|it| !it.is_second_round() && it.started() > ended);
                later.any(|other| other.shards().any(|own| own == shard))
            };
            let has_failed = |it: &Attempt| {
                it.is_second_round() && !matches!(it.outcome(), AttemptOutcome::Answered)
            };
            let is_wasted = matches!(attempt.outcome(), AttemptOutcome::Unused)
                && !attempts.iter().any(|other| are_rivals(attempt, other))
                && !attempts.iter().any(|other| has_failed(other) && share_a_shard(attempt, other));
            if is_wasted || attempt.failed_shards().any(is_asked_again) {
                let story = Vec::from_iter(attempts.iter().map(Attempt::to_string));
                self.violate(Violation::HealthyCopyUnused, format_args!("{attempt}: {story:#?}"));
            }
        }
    }

    /// An answer whose second round has failed may be of a node that is gone, which a fetch would find.
    /// So it is not used in place of a query that is still under way, nor of any answer if the search
    /// may be partial.
    fn check_last_resorts(&self, attempts: &[Attempt]) {
        let ended = |it: &Attempt| it.started() + it.elapsed();
        let (seconds, queries): (Vec<_>, Vec<_>) =
            attempts.iter().partition(|it| it.is_second_round());
        for failed in seconds.iter().filter(|it| matches!(it.outcome(), AttemptOutcome::Failed(_)))
        {
            let on_its_shards = || queries.iter().filter(|it| share_a_shard(it, failed));
            let is_used = on_its_shards().any(|it| {
                it.node() == failed.node()
                    && ended(it) <= failed.started()
                    && matches!(it.outcome(), AttemptOutcome::Answered)
                    && it.shards().eq(failed.shards())
            });
            let was_cut_off = on_its_shards().any(|it| {
                it.started() >= ended(failed) && matches!(it.outcome(), AttemptOutcome::Cancelled)
            });
            let was_replaced = on_its_shards().any(|it| {
                it.started() >= ended(failed) && matches!(it.outcome(), AttemptOutcome::Unused)
            });
            let had_better = if was_replaced { self.search.allows_partial } else { was_cut_off };
            if is_used && had_better {
                let story = Vec::from_iter(attempts.iter().map(Attempt::to_string));
                self.violate(Violation::HealthyCopyUnused, format_args!("{failed}: {story:#?}"));
            }
        }
    }

    async fn check_fetch(&self, results: &SearchResults<Ranked>) {
        let SearchPlan { query, document_bytes, reader_pause, .. } = self.search;
        let mut fetch = results.fetch((query.search, *document_bytes)).allow_partial();
        for hit in results.hits() {
            let shard = hit.shard().to_u32().unwrap();
            let node: usize = answerer(results, hit.shard()).unwrap().parse().unwrap();
            match fetch.next().await {
                Some(Ok(Ok(fetched))) if fetched.hit().index() == hit.index() => {
                    if fetched.source() != Some(&document(shard, hit.doc()[0], *document_bytes)) {
                        return self.violate(Violation::WrongData, format_args!("{fetched:?}"));
                    }
                    let is_healthy = self.is_healthy(node, shard);
                    self.cluster.count(if is_healthy {
                        "fetched"
                    } else {
                        "fetched past a faulty node"
                    });
                }
                Some(Ok(Err(missing))) if missing.hit().index() == hit.index() => {
                    self.check_missing(&missing, shard, node);
                }
                Some(Err(error)) => return self.check_error(&error),
                other => {
                    return self
                        .violate(Violation::WrongData, format_args!("{other:?} for {hit:?}"));
                }
            }
            if hit.index() % 40 == 1 {
                sleep(*reader_pause).await;
            }
        }
    }

    fn check_missing(&self, missing: &MissingHit, shard: u32, answered_by: usize) {
        self.cluster.count("a hit was missing");
        let had_context = self.cluster.plan.nodes[answered_by].keeps_contexts;
        if self.is_healthy(missing.node().parse().unwrap(), shard)
            || (!had_context && self.has_healthy_copy(shard))
        {
            self.violate(Violation::HealthyCopyUnused, missing);
        }
    }

    fn has_healthy_copy(&self, shard: u32) -> bool {
        self.cluster.plan.shards[shard as usize]
            .copies
            .iter()
            .any(|&node| self.is_healthy(node, shard))
    }

    /// Whether this copy can serve the search, and nothing has been wrong with it since that began.
    fn is_healthy(&self, node: usize, shard: u32) -> bool {
        let plan = &self.cluster.plan;
        let is_new = plan.nodes[node].version.min(plan.coordinator_version) >= 5;
        let is_able = match self.search.kind {
            Kind::Plain => true,
            Kind::Pages(_) => is_new && plan.nodes[node].keeps_contexts,
            _ => is_new,
        };
        is_able
            && self.faults_of(node).next().is_none()
            && !plan.shards[shard as usize].recovering.contains(&node)
            && !self.known_down.contains(&node)
    }

    /// Since the search began.
    fn faults_of(&self, node: usize) -> impl Iterator<Item = FaultKind> {
        let now = self.cluster.started.elapsed();
        (self.cluster.plan.nodes[node].faults.iter())
            .filter(move |fault| fault.from <= now && self.search.at <= fault.until + AFTERMATH)
            .map(|fault| fault.kind)
    }

    fn violate(&self, violation: Violation, sign: impl std::fmt::Display) {
        self.cluster.violate(violation, || format!("the search at {:?}: {sign}", self.search.at));
    }
}

/// Whether `other` ran beside the query `one` on one of its shards, and is not its second round.
fn are_rivals(one: &Attempt, other: &Attempt) -> bool {
    let has_begun_by_end = |a: &Attempt, b: &Attempt| a.started() <= b.started() + b.elapsed();
    !std::ptr::eq(one, other)
        && (!other.is_second_round() || other.started() <= one.started())
        && has_begun_by_end(one, other)
        && has_begun_by_end(other, one)
        && share_a_shard(one, other)
}

fn share_a_shard(one: &Attempt, other: &Attempt) -> bool {
    one.shards().any(|shard| other.shards().any(|own| own == shard))
}

/// The node whose answer was taken for the shard.
fn answerer<'a>(results: &'a SearchResults<Ranked>, shard: &ShardId) -> Option<&'a str> {
    let taken = results.attempts().iter().find(|attempt| {
        matches!(attempt.outcome(), AttemptOutcome::Answered)
            && !attempt.is_second_round()
            && attempt.shards().any(|own| own == shard)
            && attempt.failed_shards().all(|(failed, _)| failed != shard)
    });
    taken.map(Attempt::node)
}

fn number(failure: &ShardFailure) -> u32 {
    failure.shard().to_u32().unwrap()
}

fn cursor((key, shard, doc): Place) -> Cursor {
    let body = [&[1, 1, key, 4][..], &shard.to_be_bytes(), &[1, doc]].concat();
    format!("{}{:08x}", hex::encode(&body), crc32fast::hash(&body)).parse().unwrap()
}
