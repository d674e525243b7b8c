//! Runs one search, and holds what comes of it against the plan.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use shardwire::ShardId;
use shardwire::search::{
    Attempt, MissingHit, Outcome, Search, SearchError, SearchResults, Shard, ShardFailure,
};
use tokio::time::{sleep, sleep_until, timeout};

use super::Cluster;
use super::engine::{Ranked, document};
use super::plan::{Answer, SearchPlan};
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

    fn build(&self) -> Search<Ranked> {
        let (Cluster { plan, client, router, .. }, planned) = (self.cluster, self.search);
        let shards = (0..).zip(&plan.shards).map(|(id, shard)| Shard::new(id, &shard.copies));
        let mut search = Search::new(client, planned.query.clone(), shards)
            .skip(planned.skip)
            .size(planned.size)
            .allow_partial(planned.allows_partial)
            .fail_fast(planned.fails_fast)
            .timeout(plan.timeout);
        if let Some(bytes) = planned.child_budget_bytes {
            search = search.budget(&client.budget().child("tenant", bytes));
        }
        router.iter().fold(search, Search::router)
    }

    fn check_results(&self, results: &SearchResults<Ranked>) {
        let missing = BTreeSet::from_iter(results.missing().iter().map(number));
        self.cluster.count(if missing.is_empty() { "whole" } else { "partial" });
        let expected = self.cluster.plan.answer(self.search, |shard| !missing.contains(&shard));
        let hits = results
            .hits()
            .map(|hit| (hit.sort_key()[0], hit.shard().to_u32().unwrap(), hit.doc()[0]));
        let got = Answer {
            hits: hits.collect(),
            total: results.total().value(),
            counts: results.aggregation().clone(),
        };
        if got != expected || (!missing.is_empty() && !self.search.allows_partial) {
            self.violate(Violation::WrongData, format_args!("{got:?} without {missing:?}"));
        }
        self.check_lost(results.missing(), results.attempts());
        for attempt in results.attempts() {
            match attempt.outcome() {
                Outcome::Answered if attempt.is_backup() => self.cluster.count("a backup won"),
                Outcome::Unused => self.cluster.count("an answer was not used"),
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
        for shard in lost {
            if self.has_healthy_copy(number(shard)) || shard.copies().len() == 0 {
                let story = Vec::from_iter(attempts.iter().map(Attempt::to_string));
                self.violate(Violation::HealthyCopyUnused, format_args!("{shard}: {story:#?}"));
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

    /// Whether nothing has been wrong with this copy since the search began.
    fn is_healthy(&self, node: usize, shard: u32) -> bool {
        let (plan, now) = (&self.cluster.plan, self.cluster.started.elapsed());
        let mut faults = plan.nodes[node].faults.iter();
        !faults.any(|fault| fault.from <= now && self.search.at <= fault.until + AFTERMATH)
            && !plan.shards[shard as usize].recovering.contains(&node)
            && !self.known_down.contains(&node)
    }

    fn violate(&self, violation: Violation, sign: impl std::fmt::Display) {
        self.cluster.violate(violation, || format!("the search at {:?}: {sign}", self.search.at));
    }
}

/// The node whose answer was taken for the shard.
fn answerer<'a>(results: &'a SearchResults<Ranked>, shard: &ShardId) -> Option<&'a str> {
    let taken = results.attempts().iter().find(|attempt| {
        matches!(attempt.outcome(), Outcome::Answered)
            && attempt.shards().any(|own| own == shard)
            && attempt.failed_shards().all(|(failed, _)| failed != shard)
    });
    taken.map(Attempt::node)
}

fn number(failure: &ShardFailure) -> u32 {
    failure.shard().to_u32().unwrap()
}
