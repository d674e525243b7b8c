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
//!
//! In a deep page, an answered attempt can be [`reopened`] for its second round.

mod nodes_down;
mod reopened;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::nodes_down::optional_from;
use self::reopened::FirstRound;
use super::Shard;
use super::copies::{Copies, CopyState};
use super::failures::Failures;
use super::nodes::{NodeId, Nodes};
use crate::failure::{Code, Failure};
use crate::search::attempt::AttemptKind;
use crate::search::messages::EVERY_COPY_DETAIL;
use crate::search::router::{InFlight, Verdict};
use crate::search::timing::overdue_after;
use crate::search::{Attempt, AttemptOutcome, ShardFailure};
use crate::util::after;

/// A backup that the router refuses is offered again no sooner than this, so the timer cannot spin.
const MIN_BACKUP_RETRY: Duration = Duration::from_millis(1);

/// Attempts are numbered in the order in which they are made, so a lower one is older.
pub(super) type AttemptId = usize;

/// The indexes of the shards to ask each node for.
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
    /// This is false once a reduction has failed, because no other copy can then change the
    /// outcome.
    may_ask: bool,
    shards: Vec<TrackedShard>,
    /// How many shards will not be answered.
    lost: usize,
    all: Vec<TrackedAttempt>,
    running: BTreeMap<AttemptId, Timers>,
    steps: VecDeque<Step>,
    failures: Failures,
}

struct TrackedShard {
    copies: Copies,
    /// The attempts that have asked for the shard, oldest first.
    attempts: Vec<AttemptId>,
    state: ShardState,
}

#[derive(Clone, Copy, PartialEq)]
enum ShardState {
    Open,
    /// This attempt's answer, which is held or taken, covers the shard.
    Answered(AttemptId),
    Lost,
}

struct TrackedAttempt {
    node: NodeId,
    /// The indexes of its shards in ascending order, each with its failure if the answer had one.
    shards: Vec<(usize, Option<Arc<Failure>>)>,
    /// How many of them are answered, by any attempt.
    answered: usize,
    kind: AttemptKind,
    started: Instant,
    ended: Instant,
    state: AttemptState,
    /// It is set once the attempt has been reopened.
    first_round: Option<FirstRound>,
}

enum AttemptState {
    Running(Option<InFlight>),
    Held,
    Ended(AttemptOutcome),
}

struct Timers {
    /// From this time on, the attempt deserves a backup.
    late: Instant,
    /// When to try to send a backup next. It is `None` while there is no copy to send one to.
    backup: Option<Instant>,
    /// From this time on, it has used up its part of the search's time. A backup then costs nothing
    /// of the router's budget, unless its copy is known to be as slow.
    overdue: Instant,
    /// If its node is down, a partial search may do without it from this time on.
    optional: Option<Instant>,
}

impl Attempts {
    pub(super) fn new(
        now: Instant,
        (nodes, copies): (Nodes, Vec<Vec<NodeId>>),
        timeout: Duration,
        allows_partial: bool,
    ) -> Self {
        let tracked = |copies| TrackedShard {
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
            shards: copies.into_iter().map(tracked).collect(),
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
        self.all[id].kind == AttemptKind::Backup
    }

    pub(super) fn shards_of(&self, id: AttemptId) -> impl ExactSizeIterator<Item = usize> {
        self.all[id].shards.iter().map(|&(shard, _)| shard)
    }

    pub(super) fn started(&self) -> Instant {
        self.started
    }

    pub(super) fn time_left(&self, now: Instant) -> Duration {
        self.timeout.saturating_sub(now.saturating_duration_since(self.started))
    }

    pub(super) fn is_finished(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn must_fail(&self) -> bool {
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
        for (index, failure) in failures.into_iter().enumerate() {
            let shard = self.all[id].shards[index].0;
            let Some(failure) = failure else {
                answered.push(shard);
                continue;
            };
            let is_on_every_copy = failure.detail(EVERY_COPY_DETAIL).is_some();
            let kept = self.failures.of_shard(self.nodes.address(node), failure);
            self.all[id].shards[index].1 = Some(kept.failure.clone());
            self.shards[shard].copies.fail(node, CopyState::Unfit, &kept);
            is_at_fault |= !is_on_every_copy;
            if is_on_every_copy && self.shards[shard].state == ShardState::Open {
                self.set_state(shard, ShardState::Lost);
            }
        }
        let verdict =
            if is_at_fault { Verdict::Failed } else { Verdict::Answered(self.age(now, id)) };
        self.stop_running(now, id, AttemptState::Held, verdict);

        // Of answers that overlap, those that cover more shards are kept. On a tie the earlier
        // stay.
        let rivals =
            BTreeSet::from_iter(answered.iter().filter_map(|&shard| self.answering_attempt(shard)));
        let rival_shards: usize =
            rivals.iter().map(|&rival| self.shards_answered_by(rival).count()).sum();
        if rivals.is_empty() || answered.len() > rival_shards {
            rivals.iter().for_each(|&rival| self.discard(now, rival, Verdict::Unknown));
            answered.into_iter().for_each(|shard| self.set_state(shard, ShardState::Answered(id)));
        } else {
            self.discard(now, id, Verdict::Unknown);
        }
        self.propagate(now, rivals.into_iter().chain([id]).collect());
    }

    /// The request has failed as a whole.
    pub(super) fn handle_failure(&mut self, now: Instant, id: AttemptId, failure: Failure) {
        self.fail(now, id, CopyState::after(&failure), failure);
        self.propagate(now, vec![id]);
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
        self.stop_running(
            now,
            id,
            AttemptState::Ended(AttemptOutcome::Failed(failure)),
            Verdict::Unknown,
        );
        self.propagate(now, vec![id]);
    }

    pub(super) fn poll_step(&mut self) -> Option<Step> {
        self.steps.pop_front()
    }

    /// When to call [`Attempts::handle_timeout`]. The requests keep the deadline themselves.
    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        let backups = self.running.values().filter_map(|timers| timers.backup);
        backups.chain(self.give_up_time()).min()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        let late = self.running.iter().filter(|(_, timers)| is_due(timers.backup));
        for id in Vec::from_iter(late.map(|(&id, _)| id)) {
            self.back_up(now, id);
        }
        if is_due(self.give_up_time()) {
            self.give_up_on_nodes_down(now);
        }
    }

    /// The copies that a fetch of the shard may turn to, if it has no context.
    pub(super) fn fit_for_fetch(&self, shard: usize) -> Vec<NodeId> {
        let TrackedShard { copies, attempts, .. } = &self.shards[shard];
        copies.fit_for_fetch(|node| {
            let mut on_node = attempts.iter().map(|&id| &self.all[id]).filter(|on| on.node == node);
            on_node.any(|attempt| {
                matches!(attempt.state, AttemptState::Ended(AttemptOutcome::Cancelled))
            })
        })
    }

    /// The record of all attempts, and the shards that were lost.
    pub(super) fn finish(
        self,
        now: Instant,
        shards: &[Shard],
    ) -> (Nodes, Vec<Attempt>, Vec<ShardFailure>) {
        let attempts = self.all.into_iter().map(|mut attempt| {
            attempt.restore_first_round();
            let (ended, outcome) = match attempt.state {
                AttemptState::Running(_) => (now, AttemptOutcome::Cancelled),
                AttemptState::Held => (attempt.ended, AttemptOutcome::Unused),
                AttemptState::Ended(outcome) => (attempt.ended, outcome),
            };
            let named = |(shard, failure): (usize, _)| (shards[shard].id.clone(), failure);
            Attempt {
                node: self.nodes.address(attempt.node).clone(),
                shards: attempt.shards.into_iter().map(named).collect(),
                kind: attempt.kind,
                started: attempt.started - self.started,
                elapsed: ended - attempt.started,
                outcome,
            }
        });
        let attempts = attempts.collect();
        let lost = (self.shards.into_iter().zip(shards))
            .filter(|(tracked, _)| tracked.state == ShardState::Lost)
            .map(|(lost, shard)| ShardFailure {
                shard: shard.id.clone(),
                copies: lost.copies.failures,
                needs_snapshot: false,
            });
        let lost = lost.collect();
        (self.nodes, attempts, lost)
    }

    /// Updates every attempt that shares a shard with one that has `changed`: cancels those that
    /// are no longer needed, and takes the held answers that have no running rival left. Then asks
    /// other copies for the shards that are still open.
    fn propagate(&mut self, now: Instant, mut changed: Vec<AttemptId>) {
        let mut touched = BTreeSet::new();
        while let Some(id) = changed.pop() {
            touched.extend(self.shards_of(id));
            let neighbours = self.shards_of(id).flat_map(|shard| &self.shards[shard].attempts);
            for other in BTreeSet::from_iter(neighbours.copied()) {
                match self.all[other].state {
                    AttemptState::Running(_)
                        if !self.has_open_shard(other) || self.is_replaced(other) =>
                    {
                        let was_late =
                            self.shards_of(other).any(|shard| self.youngest(shard) != Some(other));
                        let late = Verdict::Late(self.age(now, other));
                        self.discard(now, other, if was_late { late } else { Verdict::Unknown });
                        changed.push(other);
                    }
                    AttemptState::Running(_) if self.is_overtaken(other) => {
                        touched.extend(self.shards_of(other));
                    }
                    AttemptState::Held if !self.has_running_rival(other) => {
                        self.all[other].state = AttemptState::Ended(AttemptOutcome::Answered);
                        self.steps.push_back(Step::Merge(other));
                    }
                    _ => {}
                }
            }
        }
        self.ask_next_copies(now, touched);
    }

    /// Asks another copy for each of `shards` that is open, and whose youngest attempt has ended or
    /// is overtaken. A shard with no copy left and no attempt running is lost.
    fn ask_next_copies(&mut self, now: Instant, shards: impl IntoIterator<Item = usize>) {
        // A node that was asked after the deadline would be blamed for the timeout.
        let may_ask = self.may_ask && (self.all.is_empty() || !self.time_left(now).is_zero());
        let (mut batches, mut apart) = (Batches::new(), Batches::new());
        for shard in shards {
            let is_on_course = |id| {
                self.running.contains_key(&id) && !self.is_overtaken(id) && !self.is_stranded(id)
            };
            if self.shards[shard].state != ShardState::Open {
                continue;
            }
            if let Some(id) = self.youngest(shard).filter(|&id| is_on_course(id)) {
                // A copy that was busy when this attempt began may have become free for a backup.
                self.running.entry(id).and_modify(|timers| {
                    timers.backup.get_or_insert(timers.late);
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
        self.ask_all(now, batches, AttemptKind::Regular);
        self.ask_all(now, apart, AttemptKind::Backup);
    }

    /// Sends backups for a late attempt if the router's budget allows, and else tries again later.
    fn back_up(&mut self, now: Instant, id: AttemptId) {
        let (waited, overdue) = (self.age(now, id), self.running[&id].overdue);
        if overdue <= now {
            let free = self.backups(now, id, |copy| !self.nodes.is_as_slow(copy, waited));
            self.ask_all(now, free, AttemptKind::Backup);
        }
        let batches = self.backups(now, id, |_| true);
        let may_go = batches.is_empty()
            || self.nodes.is_down(self.node_of(id))
            || self.nodes.pay_for_backup(batches.values().map(Vec::len).sum());

        let later = after(now, (waited / 2).max(MIN_BACKUP_RETRY));
        let retry = if now < overdue { later.min(overdue) } else { later };
        self.running.entry(id).and_modify(|timers| timers.backup = (!may_go).then_some(retry));
        if may_go {
            self.ask_all(now, batches, AttemptKind::Backup);
        }
    }

    /// Chooses a copy for each of the attempt's open shards that has no backup yet.
    fn backups(&self, now: Instant, id: AttemptId, may_use: impl Fn(NodeId) -> bool) -> Batches {
        let mut batches = Batches::new();
        let may_ask = self.may_ask && !self.time_left(now).is_zero();
        for shard in self.shards_of(id).filter(|_| may_ask) {
            let TrackedShard { copies, attempts, state } = &self.shards[shard];
            let is_out = |copy| self.is_busy(shard, copy) || !may_use(copy);
            if (*state, attempts.last()) == (ShardState::Open, Some(&id))
                && let Some(copy) = copies.next(&self.nodes, is_out)
            {
                batches.entry(copy).or_default().push(shard);
            }
        }
        batches
    }

    fn ask_all(&mut self, now: Instant, batches: Batches, kind: AttemptKind) {
        batches.into_iter().for_each(|(node, shards)| self.ask(now, node, shards, kind));
    }

    fn ask(&mut self, now: Instant, node: NodeId, shards: Vec<usize>, kind: AttemptKind) {
        let id = self.all.len();
        shards.iter().for_each(|&shard| self.shards[shard].attempts.push(id));
        self.all.push(TrackedAttempt {
            node,
            shards: shards.into_iter().map(|shard| (shard, None)).collect(),
            answered: 0,
            kind,
            started: now,
            ended: now,
            state: AttemptState::Running(self.nodes.begin_attempt(node)),
            first_round: None,
        });
        self.running.insert(id, self.new_timers(now, id, 1));
        self.steps.push_back(Step::Ask(id));
    }

    /// `size_factor` is how many times as long as a usual answer this one may take.
    fn new_timers(&self, now: Instant, id: AttemptId, size_factor: u32) -> Timers {
        let node = self.node_of(id);
        let spare_copies = self.shards_of(id).map(|shard| {
            let is_spare = |&copy: &NodeId| copy != node && !self.is_busy(shard, copy);
            self.shards[shard].copies.left().filter(is_spare).count()
        });
        let spare_copies = spare_copies.max().unwrap_or(0);
        // The attempt's part of the time is smaller if the other copies would not all get a turn.
        let parts = u32::try_from(spare_copies + 1).unwrap_or(u32::MAX);
        let part = (overdue_after(self.timeout)).min(self.time_left(now) / parts);
        let failed_dial = self.nodes.failed_dial(node);
        let delay = match failed_dial {
            Some(_) => Duration::ZERO,
            None => {
                self.nodes.hedge_delay().map_or(part, |it| it.saturating_mul(size_factor).min(part))
            }
        };
        Timers {
            late: after(now, delay),
            backup: (spare_copies > 0).then(|| after(now, delay)),
            overdue: after(now, part),
            optional: failed_dial
                .filter(|_| self.allows_partial)
                .map(|dial| optional_from(now, &dial)),
        }
    }

    fn fail(&mut self, now: Instant, id: AttemptId, copy_state: CopyState, failure: Failure) {
        let node = self.node_of(id);
        tracing::debug!(node = &**self.nodes.address(node), %failure, "an attempt failed");
        let kept = Failures::of_request(self.nodes.address(node), failure.clone());
        for &(shard, _) in &self.all[id].shards {
            self.shards[shard].copies.fail(node, copy_state, &kept);
        }
        let verdict = match failure.code() {
            Code::TIMED_OUT => Verdict::Late(self.age(now, id)),
            _ => Verdict::Failed,
        };
        self.stop_running(now, id, AttemptState::Ended(AttemptOutcome::Failed(failure)), verdict);
    }

    /// Does nothing to an attempt that has ended.
    fn discard(&mut self, now: Instant, id: AttemptId, verdict: Verdict) {
        match self.all[id].state {
            AttemptState::Running(_) => {
                self.stop_running(now, id, AttemptState::Ended(AttemptOutcome::Cancelled), verdict)
            }
            AttemptState::Held => self.all[id].state = AttemptState::Ended(AttemptOutcome::Unused),
            AttemptState::Ended(_) => return,
        }
        for shard in Vec::from_iter(self.shards_answered_by(id)) {
            self.set_state(shard, ShardState::Open);
        }
        self.steps.push_back(Step::Discard(id));
    }

    fn stop_running(&mut self, now: Instant, id: AttemptId, state: AttemptState, verdict: Verdict) {
        let was_running = self.running.remove(&id).is_some();
        debug_assert!(was_running);
        self.all[id].ended = now;
        if let AttemptState::Running(Some(in_flight)) =
            std::mem::replace(&mut self.all[id].state, state)
        {
            in_flight.end(verdict);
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
        self.running_on(shard).any(|id| self.node_of(id) == copy && !self.is_stranded(id))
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
        self.shards_answered_by(id).any(|shard| self.running_on(shard).next().is_some())
    }

    fn is_overtaken(&self, running: AttemptId) -> bool {
        self.all[running].answered > 0
    }

    /// The attempt whose answer for the shard is held or taken.
    fn answering_attempt(&self, shard: usize) -> Option<AttemptId> {
        match self.shards[shard].state {
            ShardState::Answered(id) => Some(id),
            ShardState::Open | ShardState::Lost => None,
        }
    }

    fn shards_answered_by(&self, id: AttemptId) -> impl Iterator<Item = usize> {
        self.shards_of(id).filter(move |&shard| self.answering_attempt(shard) == Some(id))
    }

    fn age(&self, now: Instant, id: AttemptId) -> Duration {
        now.saturating_duration_since(self.all[id].started)
    }
}
