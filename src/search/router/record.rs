//! What a router knows of one node, and of a typical one.
//!
//! It goes by medians throughout: of a node's last few times, so that one pause does not condemn
//! it, and over the nodes, so that a slow one does not change what counts as late.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// How many of a node's times are kept, and by how many of the latest its speed is judged.
const KEPT_TIMES: usize = 64;
const RECENT_TIMES: usize = 5;

/// With fewer times than this, a node has no say in what is late.
const ENOUGH_TIMES: usize = 4;

/// An answer is late at this many times the 95th percentile. Without the margin, one in twenty of
/// the ordinary answers would use up the budget for backups.
const LATE_MARGIN: f64 = 1.25;

/// The clock has no finer steps, so quicker answers count as taking this long.
const SHORTEST: Duration = Duration::from_millis(1);

/// How much of the failure rate the latest attempt makes up, and how many answers a failure costs
/// as much as. One failure makes a node lose to an equal, even if it is preferred.
const FAILURE_WEIGHT: f64 = 0.25;
const FAILURE_COST: f64 = 16.0;

/// What an attempt has shown of its node.
#[derive(Clone, Copy)]
pub(in crate::search) enum Verdict {
    Answered(Duration),
    /// It was given up after this long.
    Late(Duration),
    Failed,
    Unknown,
}

#[derive(Default)]
pub(super) struct NodeRecord {
    pub in_flight: usize,
    /// The last search that could have asked it.
    pub last_named: u64,
    /// The latest is last.
    times: VecDeque<Duration>,
    /// When the latest was added.
    last_timed: Option<Instant>,
    /// How many of the last times still speak for its speed.
    recent: usize,
    failure_rate: f64,
    /// In how many searches it has lost since it was last asked, and the last of them.
    losses: u32,
    last_lost: Option<u64>,
}

#[derive(Default)]
pub(super) struct TypicalNode {
    /// The median of the nodes' recent times.
    pub latency: Option<Duration>,
    /// An answer that takes longer than this is later than nearly all, and deserves a backup.
    pub late: Option<Duration>,
}

impl NodeRecord {
    fn latency(&self) -> Option<Duration> {
        median(self.times.iter().rev().take(self.recent).copied().collect())
    }

    /// The latest time, if it was taken within the last `age`.
    pub(super) fn latest_within(&self, age: Duration) -> Option<Duration> {
        self.times.back().copied().filter(|_| self.last_timed.is_some_and(|at| at.elapsed() <= age))
    }

    /// What one answer costs, with the failures that come before it. A node that has yet to answer
    /// counts as `typical`.
    pub(super) fn cost(&self, typical: Option<Duration>) -> f64 {
        let latency = self.latency().or(typical).unwrap_or(SHORTEST);
        let failures_per_answer = self.failure_rate / (1.0 - self.failure_rate).max(f64::EPSILON);
        latency.as_secs_f64() * (1.0 + FAILURE_COST * failures_per_answer)
    }

    /// Notes that another copy was chosen, and returns in how many searches in a row that has
    /// happened.
    pub(super) fn lose(&mut self, search: u64) -> u32 {
        if self.last_lost.replace(search) != Some(search) {
            self.losses = self.losses.saturating_add(1);
        }
        self.losses
    }

    /// Counts an attempt that begins. If the node has lost `stale_losses` searches in a row, its
    /// history is out of date, and this attempt alone decides how it is judged.
    pub(super) fn begin(&mut self, stale_losses: u32) {
        if self.losses >= stale_losses {
            (self.recent, self.failure_rate) = (0, 0.0);
        }
        self.losses = 0;
        self.in_flight += 1;
    }

    pub(super) fn end(&mut self, verdict: Verdict) {
        self.in_flight -= 1;
        match verdict {
            Verdict::Answered(time) => {
                self.failure_rate *= 1.0 - FAILURE_WEIGHT;
                self.add_time(time);
            }
            // It would have taken longer, and nobody knows by how much.
            Verdict::Late(time) => self.add_time(time.saturating_mul(2)),
            Verdict::Failed => self.failure_rate += (1.0 - self.failure_rate) * FAILURE_WEIGHT,
            Verdict::Unknown => {}
        }
    }

    fn add_time(&mut self, time: Duration) {
        if self.times.len() == KEPT_TIMES {
            self.times.pop_front();
        }
        self.times.push_back(time.max(SHORTEST));
        self.last_timed = Some(Instant::now());
        self.recent = RECENT_TIMES.min(self.recent + 1);
    }

    fn percentile_95(&self) -> Option<Duration> {
        let mut times = Vec::from_iter(self.times.iter().copied());
        let rank = times.len() - times.len() / 20;
        (times.len() >= ENOUGH_TIMES).then(|| *times.select_nth_unstable(rank - 1).1)
    }
}

impl TypicalNode {
    pub(super) fn of<'a>(nodes: impl Iterator<Item = &'a NodeRecord> + Clone) -> Self {
        let late = median(nodes.clone().filter_map(NodeRecord::percentile_95).collect());
        Self {
            latency: median(nodes.filter_map(NodeRecord::latency).collect()),
            late: late.map(|late| late.mul_f64(LATE_MARGIN)),
        }
    }
}

/// With an even number of times, this is the lower of the two in the middle.
fn median(mut times: Vec<Duration>) -> Option<Duration> {
    let middle = times.len().checked_sub(1)? / 2;
    Some(*times.select_nth_unstable(middle).1)
}
