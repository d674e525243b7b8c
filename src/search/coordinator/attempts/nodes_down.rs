//! A search that may be partial does not wait for nodes that are known to be down.

use std::time::{Duration, Instant};

use super::{AttemptId, Attempts, ShardState, Step, Timers, TrackedShard};
use crate::rpc::FailedDial;
use crate::search::coordinator::copies::CopyState;

/// A failed dial this old says little about its node. A partial search then waits [`REDIAL_GRACE`]
/// for the new dial, or the first search after a pause would lack a node that has long been back.
const STALE_DIAL_AGE: Duration = Duration::from_secs(10);
const REDIAL_GRACE: Duration = Duration::from_millis(100);

/// From when a partial search may do without an attempt on a node whose last dial has failed.
pub(super) fn optional_from(now: Instant, dial: &FailedDial) -> Instant {
    if dial.age < STALE_DIAL_AGE { now } else { now + REDIAL_GRACE }
}

impl Attempts {
    /// When a partial search stops waiting. There is such a time only if some shard is answered,
    /// and every running attempt is on a node that was down.
    pub(super) fn give_up_time(&self) -> Option<Instant> {
        let mut from = None;
        for (_, timers) in self.calls() {
            from = from.max(Some(timers.optional?));
        }
        let is_answered = |shard: &TrackedShard| matches!(shard.state, ShardState::Answered(_));
        from.filter(|_| self.shards.iter().any(is_answered))
    }

    pub(super) fn give_up_on_nodes_down(&mut self, now: Instant) {
        let mut failed = Vec::new();
        for id in Vec::from_iter(self.calls().map(|(&id, _)| id)) {
            match self.nodes.failed_dial(self.node_of(id)) {
                Some(dial) => {
                    self.fail(now, id, CopyState::Unreachable, dial.failure);
                    self.steps.push_back(Step::Discard(id));
                    failed.push(id);
                }
                None => drop(self.running.entry(id).and_modify(|timers| timers.optional = None)),
            }
        }
        self.propagate(now, failed);
    }

    /// The running attempts that have a call. A stranded one has none to wait for or to give up.
    fn calls(&self) -> impl Iterator<Item = (&AttemptId, &Timers)> {
        self.running.iter().filter(|&(&id, _)| !self.is_stranded(id))
    }
}
