//! The attempts of one query, as a state machine: which node is asked for which shards, and which
//! answers are taken. `handle_*` feeds it, `poll_*` drains it, and time is an argument.
//!
//! ```text
//!              it answers          no other attempt on its shards is running
//!    Running ─────────────▶ Held ────────────────────────────────────────────▶ Answered
//!     │   │                  └──▶ Unused      it overlaps answers that have more shards
//!     │   └──▶ Cancelled          others have answered for all its shards
//!     └──▶ Failed
//! ```
//!
//! An answer is reduced over its shards, so it is taken whole or not at all. A backup that is split
//! over several nodes therefore wins only with all its parts, and until then they are held. No two
//! answers that are held or taken have a shard in common, so each shard counts once.
//!
//! A running attempt is *overtaken* once others have answered for some of its shards. One of those
//! may be what holds it up, so the rest are asked for apart, and it runs on beside that.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Shard;
use super::copies::{Copies, Standing};
use super::failures::Failures;
use super::nodes::{NodeId, Nodes};
use crate::failure::{Code, Failure};
use crate::search::messages::EVERY_COPY;
use crate::search::router::{Flight, Verdict};
use crate::search::{Attempt, AttemptOutcome, ShardFailure};
use crate::util::after;

/// A failed dial of this age says little of a node. A partial search then gives the new dial a
/// moment, or each search after a pause would lack a node that has long been back.
const STALE_DIAL: Duration = Duration::from_secs(10);
const MOMENT: Duration = Duration::from_millis(100);

/// Attempts are numbered in the order in which they are made, so a lower one is older.
pub(super) type AttemptId = usize;

/// The shards for each node, both by their places in the search.
type Batches = BTreeMap<NodeId, Vec<usize>>;

/// What the shell must do.
pub(super) enum Step {
    Ask(AttemptId),
    /// Take its answer into the results.
    Merge(AttemptId),
    /// Cancel it, or drop its answer.
    Discard(AttemptId),
}

pub(super) struct Attempts {
    pub nodes: Nodes,
    started: Instant,
    timeout: Duration,
    allows_partial: bool,
    /// Once a reduction has failed, no other copy can change the outcome.
    may_ask: bool,
    shards: Vec<Progress>,
    /// How many shards will not be answered.
    lost: usize,
    all: Vec<Entry>,
    running: BTreeMap<AttemptId, Clocks>,
    steps: VecDeque<Step>,
    failures: Failures,
}

struct Progress {
    copies: Copies,
    /// The oldest is first.
    attempts: Vec<AttemptId>,
    state: ShardState,
}

#[derive(Clone, Copy, PartialEq)]
enum ShardState {
    Open,
    /// By an answer that is held or taken.
    Answered(AttemptId),
    Lost,
}

struct Entry {
    node: NodeId,
    /// In ascending order, each with its own failure if the answer had one.
    shards: Vec<(usize, Option<Arc<Failure>>)>,
    /// How many of them are answered, by any attempt.
    answered: usize,
    is_backup: bool,
    started: Instant,
    ended: Instant,
    state: State,
}

enum State {
    Running(Option<Flight>),
    Held,
    Ended(AttemptOutcome),
}

struct Clocks {
    /// From when it deserves a backup.
    late: Instant,
    /// When to think of one next.
    backup: Option<Instant>,
    /// When it has used up its part of the search's time.
    overdue: Instant,
    /// From when a partial search does without it, if its node is down.
    optional: Option<Instant>,
}

impl Attempts {
    pub(super) fn new(
        now: Instant,
        (nodes, copies): (Nodes, Vec<Vec<NodeId>>),
        timeout: Duration,
        allows_partial: bool,
    ) -> Self {
        let progress = |copies| Progress {
            copies: Copies::new(copies),
            attempts: Vec::new(),
            state: ShardState::Open,
        };
        let mut attempts = Self {
            nodes,
            started: now,
            timeout,
            allows_partial,
            may_ask: true,
            shards: copies.into_iter().map(progress).collect(),
            lost: 0,
            all: Vec::new(),
            running: BTreeMap::new(),
            steps: VecDeque::new(),
            failures: Failures::default(),
        };
        attempts.ask_next_copies(now, 0..attempts.shards.len());
        attempts
    }

    pub(super) fn node_of(&self, id: AttemptId) -> NodeId {
        self.all[id].node
    }

    pub(super) fn is_backup(&self, id: AttemptId) -> bool {
        self.all[id].is_backup
    }

    pub(super) fn shards_of(&self, id: AttemptId) -> impl ExactSizeIterator<Item = usize> {
        self.all[id].shards.iter().map(|&(shard, _)| shard)
    }

    pub(super) fn time_left(&self, now: Instant) -> Duration {
        self.timeout.saturating_sub(now.saturating_duration_since(self.started))
    }

    pub(super) fn is_finished(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn is_doomed(&self) -> bool {
        !self.may_ask || (self.lost > 0 && !self.allows_partial)
    }

    /// The node has answered. `failures` has one item for each of the attempt's shards.
    pub(super) fn handle_answer(
        &mut self,
        now: Instant,
        id: AttemptId,
        failures: Vec<Option<Failure>>,
    ) {
        let (node, mut answered, mut is_at_fault) = (self.node_of(id), Vec::new(), false);
        for (place, failure) in failures.into_iter().enumerate() {
            let shard = self.all[id].shards[place].0;
            let Some(failure) = failure else {
                answered.push(shard);
                continue;
            };
            let is_final = failure.detail(EVERY_COPY).is_some();
            let kept = self.failures.of_shard(self.nodes.address(node), failure);
            self.all[id].shards[place].1 = Some(kept.failure.clone());
            self.shards[shard].copies.fail(node, Standing::Unfit, &kept);
            is_at_fault |= !is_final;
            if is_final && self.shards[shard].state == ShardState::Open {
                self.set_state(shard, ShardState::Lost);
            }
        }
        let verdict =
            if is_at_fault { Verdict::Failed } else { Verdict::Answered(self.age(now, id)) };
        self.stop_running(now, id, State::Held, verdict);

        let rivals = BTreeSet::from_iter(answered.iter().filter_map(|&shard| self.owner(shard)));
        let theirs: usize = rivals.iter().map(|&rival| self.owned_by(rival).count()).sum();
        if rivals.is_empty() || answered.len() > theirs {
            rivals.iter().for_each(|&rival| self.discard(now, rival, Verdict::Unknown));
            answered.into_iter().for_each(|shard| self.set_state(shard, ShardState::Answered(id)));
        } else {
            self.discard(now, id, Verdict::Unknown);
        }
        self.settle(now, rivals.into_iter().chain([id]).collect());
    }

    /// The request has failed as a whole.
    pub(super) fn handle_failure(&mut self, now: Instant, id: AttemptId, failure: Failure) {
        self.fail(now, id, Standing::after(&failure), failure);
        self.settle(now, vec![id]);
    }

    /// A reducer has failed: on the node of this attempt, or else on the coordinator.
    pub(super) fn handle_reduction_failure(
        &mut self,
        now: Instant,
        on: Option<(AttemptId, Failure)>,
    ) {
        self.may_ask = false;
        let Some((id, failure)) = on else { return };
        for shard in Vec::from_iter(self.shards_of(id)) {
            if self.shards[shard].state == ShardState::Open {
                self.set_state(shard, ShardState::Lost);
            }
        }
        self.stop_running(now, id, State::Ended(AttemptOutcome::Failed(failure)), Verdict::Unknown);
        self.settle(now, vec![id]);
    }

    pub(super) fn poll_step(&mut self) -> Option<Step> {
        self.steps.pop_front()
    }

    /// When to call [`Attempts::handle_timeout`]. The requests keep the deadline themselves.
    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        let backups = self.running.values().filter_map(|clocks| clocks.backup);
        backups.chain(self.all_optional_from()).min()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        let late = self.running.iter().filter(|(_, clocks)| is_due(clocks.backup));
        for id in Vec::from_iter(late.map(|(&id, _)| id)) {
            self.back_up(now, id);
        }
        if is_due(self.all_optional_from()) {
            self.give_up_on_nodes_down(now);
        }
    }

    /// The copies that a fetch of the shard may turn to, if it has no context.
    pub(super) fn fit_for_fetch(&self, shard: usize) -> Vec<NodeId> {
        let Progress { copies, attempts, .. } = &self.shards[shard];
        copies.fit_for_fetch(|node| {
            let mut on_node = attempts.iter().map(|&id| &self.all[id]).filter(|on| on.node == node);
            on_node.any(|entry| matches!(entry.state, State::Ended(AttemptOutcome::Cancelled)))
        })
    }

    /// The record of all attempts, with their times from when the search `began`, and the shards that
    /// were lost.
    pub(super) fn finish(
        self,
        began: Instant,
        now: Instant,
        shards: &[Shard],
    ) -> (Nodes, Vec<Attempt>, Vec<ShardFailure>) {
        let attempts = self.all.into_iter().map(|entry| {
            let (ended, outcome) = match entry.state {
                State::Running(_) => (now, AttemptOutcome::Cancelled),
                State::Held => (entry.ended, AttemptOutcome::Unused),
                State::Ended(outcome) => (entry.ended, outcome),
            };
            let named = |(shard, failure): (usize, _)| (shards[shard].id.clone(), failure);
            Attempt {
                node: self.nodes.address(entry.node).clone(),
                shards: entry.shards.into_iter().map(named).collect(),
                is_backup: entry.is_backup,
                is_second_round: false,
                started: entry.started - began,
                elapsed: ended - entry.started,
                outcome,
            }
        });
        let attempts = attempts.collect();
        let lost = (self.shards.into_iter().zip(shards))
            .filter(|(progress, _)| progress.state == ShardState::Lost)
            .map(|(lost, shard)| ShardFailure {
                shard: shard.id.clone(),
                copies: lost.copies.failures,
                needs_snapshot: false,
            });
        let lost = lost.collect();
        (self.nodes, attempts, lost)
    }

    /// Draws the consequences for all that share a shard with the attempts that have `changed`.
    fn settle(&mut self, now: Instant, mut changed: Vec<AttemptId>) {
        let mut touched = BTreeSet::new();
        while let Some(id) = changed.pop() {
            touched.extend(self.shards_of(id));
            let neighbours = self.shards_of(id).flat_map(|shard| &self.shards[shard].attempts);
            for other in BTreeSet::from_iter(neighbours.copied()) {
                match self.all[other].state {
                    State::Running(_) if !self.has_open_shard(other) => {
                        let was_late =
                            self.shards_of(other).any(|shard| self.youngest(shard) != Some(other));
                        let late = Verdict::Late(self.age(now, other));
                        self.discard(now, other, if was_late { late } else { Verdict::Unknown });
                        changed.push(other);
                    }
                    State::Running(_) if self.is_overtaken(other) => {
                        touched.extend(self.shards_of(other));
                    }
                    State::Held if !self.has_running_rival(other) => {
                        self.all[other].state = State::Ended(AttemptOutcome::Answered);
                        self.steps.push_back(Step::Merge(other));
                    }
                    _ => {}
                }
            }
        }
        self.ask_next_copies(now, touched);
    }

    /// For those of `shards` that are open, and whose youngest attempt has ended or is overtaken.
    fn ask_next_copies(&mut self, now: Instant, shards: impl IntoIterator<Item = usize>) {
        // Whoever were asked after the deadline would get the blame for it.
        let may_ask = self.may_ask && (self.all.is_empty() || !self.time_left(now).is_zero());
        let (mut batches, mut apart) = (Batches::new(), Batches::new());
        for shard in shards {
            let is_on_course = |id| self.running.contains_key(&id) && !self.is_overtaken(id);
            if self.shards[shard].state != ShardState::Open {
                continue;
            }
            if let Some(id) = self.youngest(shard).filter(|&id| is_on_course(id)) {
                // A copy that was busy when this attempt began may have become free for a backup.
                self.running.entry(id).and_modify(|clocks| {
                    clocks.backup.get_or_insert(clocks.late);
                });
                continue;
            }
            match may_ask.then(|| self.next_copy(shard)).flatten() {
                Some(node) => batches.entry(node).or_default().push(shard),
                None if self.running_on(shard).next().is_none() => {
                    self.set_state(shard, ShardState::Lost);
                }
                None if may_ask && !self.running_on(shard).any(is_on_course) => {
                    let up = self.shards[shard].copies.left().filter(|&at| !self.nodes.is_down(at));
                    up.for_each(|busy| apart.entry(busy).or_default().push(shard));
                }
                None => {}
            }
        }
        batches.into_iter().for_each(|(node, shards)| self.ask(now, node, shards, false));
        apart.into_iter().for_each(|(node, shards)| self.ask(now, node, shards, true));
    }

    fn back_up(&mut self, now: Instant, id: AttemptId) {
        let (waited, overdue) = (self.age(now, id), self.running[&id].overdue);
        if overdue <= now {
            let free = self.backups(now, id, |copy| !self.nodes.is_as_slow(copy, waited));
            free.into_iter().for_each(|(node, shards)| self.ask(now, node, shards, true));
        }
        let batches = self.backups(now, id, |_| true);
        let may_go = batches.is_empty()
            || self.nodes.is_down(self.node_of(id))
            || self.nodes.pay_for_backup(batches.values().map(Vec::len).sum());

        let later = after(now, (waited / 2).max(Duration::from_millis(1)));
        let retry = if now < overdue { later.min(overdue) } else { later };
        self.running.entry(id).and_modify(|clocks| clocks.backup = (!may_go).then_some(retry));
        if may_go {
            batches.into_iter().for_each(|(node, shards)| self.ask(now, node, shards, true));
        }
    }

    /// Where the attempt's open shards could go that have no backup yet.
    fn backups(&self, now: Instant, id: AttemptId, may_use: impl Fn(NodeId) -> bool) -> Batches {
        let mut batches = Batches::new();
        let may_ask = self.may_ask && !self.time_left(now).is_zero();
        for shard in self.shards_of(id).filter(|_| may_ask) {
            let Progress { copies, attempts, state } = &self.shards[shard];
            let is_out = |copy| self.is_busy(shard, copy) || !may_use(copy);
            if (*state, attempts.last()) == (ShardState::Open, Some(&id))
                && let Some(copy) = copies.next(&self.nodes, is_out)
            {
                batches.entry(copy).or_default().push(shard);
            }
        }
        batches
    }

    fn ask(&mut self, now: Instant, node: NodeId, shards: Vec<usize>, is_backup: bool) {
        let id = self.all.len();
        shards.iter().for_each(|&shard| self.shards[shard].attempts.push(id));
        self.all.push(Entry {
            node,
            shards: shards.into_iter().map(|shard| (shard, None)).collect(),
            answered: 0,
            is_backup,
            started: now,
            ended: now,
            state: State::Running(self.nodes.begin_attempt(node)),
        });
        self.running.insert(id, self.new_clocks(now, id));
        self.steps.push_back(Step::Ask(id));
    }

    fn new_clocks(&self, now: Instant, id: AttemptId) -> Clocks {
        let node = self.node_of(id);
        let spare_copies = self.shards_of(id).map(|shard| {
            let is_spare = |&copy: &NodeId| copy != node && !self.is_busy(shard, copy);
            self.shards[shard].copies.left().filter(is_spare).count()
        });
        let spare_copies = spare_copies.max().unwrap_or(0);
        // A third of the time, or less if the other copies would not all get a turn.
        let parts = u32::try_from(spare_copies + 1).unwrap_or(u32::MAX);
        let part = (self.timeout / 3).min(self.time_left(now) / parts);
        let failed_dial = self.nodes.failed_dial(node);
        let delay = match failed_dial {
            Some(_) => Duration::ZERO,
            None => self.nodes.hedge_delay().map_or(part, |delay| delay.min(part)),
        };
        let optional = failed_dial.filter(|_| self.allows_partial);
        Clocks {
            late: after(now, delay),
            backup: (spare_copies > 0).then(|| after(now, delay)),
            overdue: after(now, part),
            optional: optional.map(|dial| if dial.age < STALE_DIAL { now } else { now + MOMENT }),
        }
    }

    /// From when there are results, and nothing to wait for but nodes that were down.
    fn all_optional_from(&self) -> Option<Instant> {
        let mut from = None;
        for clocks in self.running.values() {
            from = from.max(Some(clocks.optional?));
        }
        let is_answered = |shard: &Progress| matches!(shard.state, ShardState::Answered(_));
        from.filter(|_| self.shards.iter().any(is_answered))
    }

    fn give_up_on_nodes_down(&mut self, now: Instant) {
        let mut failed = Vec::new();
        for id in Vec::from_iter(self.running.keys().copied()) {
            match self.nodes.failed_dial(self.node_of(id)) {
                Some(dial) => {
                    self.fail(now, id, Standing::Unreachable, dial.failure);
                    self.steps.push_back(Step::Discard(id));
                    failed.push(id);
                }
                None => drop(self.running.entry(id).and_modify(|clocks| clocks.optional = None)),
            }
        }
        self.settle(now, failed);
    }

    fn fail(&mut self, now: Instant, id: AttemptId, standing: Standing, failure: Failure) {
        let node = self.node_of(id);
        tracing::debug!(node = &**self.nodes.address(node), %failure, "an attempt failed");
        let kept = Failures::of_request(self.nodes.address(node), failure.clone());
        for &(shard, _) in &self.all[id].shards {
            self.shards[shard].copies.fail(node, standing, &kept);
        }
        let verdict = match failure.code() {
            Code::TIMED_OUT => Verdict::Late(self.age(now, id)),
            _ => Verdict::Failed,
        };
        self.stop_running(now, id, State::Ended(AttemptOutcome::Failed(failure)), verdict);
    }

    /// Does nothing to an attempt that has ended.
    fn discard(&mut self, now: Instant, id: AttemptId, verdict: Verdict) {
        match self.all[id].state {
            State::Running(_) => {
                self.stop_running(now, id, State::Ended(AttemptOutcome::Cancelled), verdict)
            }
            State::Held => self.all[id].state = State::Ended(AttemptOutcome::Unused),
            State::Ended(_) => return,
        }
        for shard in Vec::from_iter(self.owned_by(id)) {
            self.set_state(shard, ShardState::Open);
        }
        self.steps.push_back(Step::Discard(id));
    }

    fn stop_running(&mut self, now: Instant, id: AttemptId, state: State, verdict: Verdict) {
        let was_running = self.running.remove(&id).is_some();
        debug_assert!(was_running);
        self.all[id].ended = now;
        if let State::Running(Some(flight)) = std::mem::replace(&mut self.all[id].state, state) {
            flight.end(verdict);
        }
    }

    fn set_state(&mut self, shard: usize, state: ShardState) {
        let old = std::mem::replace(&mut self.shards[shard].state, state);
        self.lost += usize::from(state == ShardState::Lost);
        self.lost -= usize::from(old == ShardState::Lost);
        for &id in &self.shards[shard].attempts {
            self.all[id].answered += usize::from(matches!(state, ShardState::Answered(_)));
            self.all[id].answered -= usize::from(matches!(old, ShardState::Answered(_)));
        }
    }

    fn next_copy(&self, shard: usize) -> Option<NodeId> {
        self.shards[shard].copies.next(&self.nodes, |copy| self.is_busy(shard, copy))
    }

    fn is_busy(&self, shard: usize, copy: NodeId) -> bool {
        self.running_on(shard).any(|id| self.node_of(id) == copy)
    }

    fn running_on(&self, shard: usize) -> impl Iterator<Item = AttemptId> {
        self.shards[shard].attempts.iter().copied().filter(|id| self.running.contains_key(id))
    }

    fn youngest(&self, shard: usize) -> Option<AttemptId> {
        self.shards[shard].attempts.last().copied()
    }

    fn has_open_shard(&self, id: AttemptId) -> bool {
        self.shards_of(id).any(|shard| self.shards[shard].state == ShardState::Open)
    }

    fn has_running_rival(&self, id: AttemptId) -> bool {
        self.owned_by(id).any(|shard| self.running_on(shard).next().is_some())
    }

    fn is_overtaken(&self, running: AttemptId) -> bool {
        self.all[running].answered > 0
    }

    /// The attempt whose answer for the shard is held or taken.
    fn owner(&self, shard: usize) -> Option<AttemptId> {
        match self.shards[shard].state {
            ShardState::Answered(id) => Some(id),
            ShardState::Open | ShardState::Lost => None,
        }
    }

    fn owned_by(&self, id: AttemptId) -> impl Iterator<Item = usize> {
        self.shards_of(id).filter(move |&shard| self.owner(shard) == Some(id))
    }

    fn age(&self, now: Instant, id: AttemptId) -> Duration {
        now.saturating_duration_since(self.all[id].started)
    }
}
