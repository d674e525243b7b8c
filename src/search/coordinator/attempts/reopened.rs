//! Attempts that run again, because their answer was taken but lacks hits that were held back.
//!
//! ```text
//!              reopen               settle
//!    Answered ────────▶ Running ─────────────▶ Answered
//!                          └──▶ Unused         it is withdrawn, or backups have answered first
//! ```
//!
//! A second round is thus hedged like any other request. It is never cancelled for being slow, and
//! when it fails, only its own shards are asked for again.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use super::{AttemptId, AttemptState, Attempts, ShardState, TrackedAttempt};
use crate::failure::{Code, Failure};
use crate::search::AttemptOutcome;
use crate::search::coordinator::copies::CopyState;
use crate::search::coordinator::failures::Failures;
use crate::search::router::Verdict;

/// What a reopened attempt keeps of its first round, for the record.
pub(super) struct FirstRound {
    ended: Instant,
    /// The shards that its answer failed, in which it takes no further part.
    failed_shards: Vec<(usize, Option<Arc<Failure>>)>,
    /// Whether its second round has failed. It then counts as running, but has no call.
    is_stranded: bool,
}

impl Attempts {
    /// Whether every attempt that still runs is in its second round.
    pub(in crate::search::coordinator) fn is_first_round_finished(&self) -> bool {
        self.running.keys().all(|&id| self.all[id].first_round.is_some())
    }

    /// Has an attempt whose answer was taken run again, for a second round with `size_factor` times
    /// as many hits as its first.
    pub(in crate::search::coordinator) fn reopen(
        &mut self,
        now: Instant,
        id: AttemptId,
        size_factor: u32,
    ) {
        let (answered, failed_shards): (Vec<_>, Vec<_>) =
            mem::take(&mut self.all[id].shards).into_iter().partition(|(_, it)| it.is_none());
        for &(shard, _) in answered.iter().chain(&failed_shards) {
            self.shards[shard].attempts.retain(|&other| other != id);
        }
        for &(shard, _) in &answered {
            debug_assert_eq!(self.answering_attempt(shard), Some(id));
            self.set_state(shard, ShardState::Open);
            // Only a shard's youngest attempt gets backups.
            self.shards[shard].attempts.push(id);
        }
        let attempt = &mut self.all[id];
        attempt.first_round =
            Some(FirstRound { ended: attempt.ended, failed_shards, is_stranded: false });
        (attempt.shards, attempt.answered) = (answered, 0);
        attempt.state = AttemptState::Running(None);
        self.running.insert(id, self.new_timers(now, id, size_factor));
    }

    /// Takes a reopened attempt's answer for good, and discards its backups. Does nothing to
    /// another attempt.
    pub(in crate::search::coordinator) fn settle(&mut self, now: Instant, id: AttemptId) {
        if !self.running.contains_key(&id) {
            return;
        }
        self.stop_running(now, id, AttemptState::Ended(AttemptOutcome::Answered), Verdict::Unknown);
        let mut changed = vec![id];
        for shard in Vec::from_iter(self.shards_of(id)) {
            let backups = self.running_on(shard).chain(self.answering_attempt(shard));
            for backup in Vec::from_iter(backups) {
                self.discard(now, backup, Verdict::Unknown);
                changed.push(backup);
            }
            self.set_state(shard, ShardState::Answered(id));
        }
        self.propagate(now, changed);
    }

    /// The attempt's second round has failed, so its shards are asked for again at once. Its own node
    /// may be asked too, since it did answer the query.
    ///
    /// An answer that was taken stays meanwhile, because its missing hits may turn out not to matter.
    pub(in crate::search::coordinator) fn handle_failed_second_round(
        &mut self,
        now: Instant,
        id: AttemptId,
        failure: Failure,
    ) {
        let node = self.node_of(id);
        let copy_state = match failure.code() {
            Code::CONTEXT_LOST => CopyState::Fresh,
            _ => CopyState::TurnedAway,
        };
        let kept = Failures::of_request(self.nodes.address(node), failure);
        for &(shard, _) in self.all[id].shards.iter().filter(|(_, failure)| failure.is_none()) {
            self.shards[shard].copies.fail(node, copy_state, &kept);
        }
        match &mut self.all[id].first_round {
            Some(first_round) => first_round.is_stranded = true,
            None => self.discard(now, id, Verdict::Unknown),
        }
        self.propagate(now, vec![id]);
    }

    /// Discards a stranded answer, whose missing hits do matter.
    pub(in crate::search::coordinator) fn withdraw(&mut self, now: Instant, id: AttemptId) {
        self.discard(now, id, Verdict::Unknown);
        self.propagate(now, vec![id]);
    }

    /// Whether a stranded answer gives way, although copies have answered for only some of its
    /// shards. Its node may be gone, so a partial search would rather lack the others than be unable
    /// to fetch from any.
    pub(super) fn is_replaced(&self, id: AttemptId) -> bool {
        self.allows_partial && self.is_stranded(id) && self.is_overtaken(id)
    }

    pub(super) fn is_stranded(&self, id: AttemptId) -> bool {
        self.all[id].first_round.as_ref().is_some_and(|first_round| first_round.is_stranded)
    }
}

impl TrackedAttempt {
    /// Makes this the record of the first round again. The second has a record of its own.
    pub(super) fn restore_first_round(&mut self) {
        let Some(FirstRound { ended, failed_shards, .. }) = self.first_round.take() else { return };
        self.ended = ended;
        self.shards.extend(failed_shards);
        self.shards.sort_unstable_by_key(|&(shard, _)| shard);
        if !matches!(self.state, AttemptState::Ended(AttemptOutcome::Answered)) {
            self.state = AttemptState::Ended(AttemptOutcome::Unused);
        }
    }
}
