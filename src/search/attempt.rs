//! The record of one request that a search made of one node.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::listing::Listing;
use crate::ShardId;
use crate::failure::Failure;
use crate::util::Escaped;

/// One request that a search made of one node, for some of its shards. It prints as one line.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub(super) node: Arc<str>,
    pub(super) shards: Vec<(ShardId, Option<Arc<Failure>>)>,
    pub(super) kind: AttemptKind,
    pub(super) started: Duration,
    pub(super) elapsed: Duration,
    pub(super) outcome: AttemptOutcome,
}

/// Why an attempt was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AttemptKind {
    /// It asks the first copy of its shards, or the next after a failure.
    Regular,
    /// It runs beside an attempt that is late.
    Backup,
    /// It asks for hits that the node has held back.
    SecondRound,
}

/// How an [`Attempt`] ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum AttemptOutcome {
    /// Its answer is in the results, but for the [shards that failed](Attempt::failed_shards).
    Answered,
    /// The node answered, but another answer was taken instead, or its second round failed.
    Unused,
    /// It was cancelled, because other copies had answered or the search had failed.
    Cancelled,
    /// The request failed as a whole.
    Failed(Failure),
}

impl Attempt {
    /// The address of the node.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// The shards that the node was asked for.
    pub fn shards(&self) -> impl ExactSizeIterator<Item = &ShardId> {
        self.shards.iter().map(|(shard, _)| shard)
    }

    /// Those for which the node's answer had a failure.
    pub fn failed_shards(&self) -> impl Iterator<Item = (&ShardId, &Failure)> {
        self.shards.iter().filter_map(|(shard, failure)| Some((shard, failure.as_deref()?)))
    }

    /// Whether it was made because another attempt was late.
    pub fn is_backup(&self) -> bool {
        self.kind == AttemptKind::Backup
    }

    /// Whether it asked for hits that the node had held back from an earlier answer.
    pub fn is_second_round(&self) -> bool {
        self.kind == AttemptKind::SecondRound
    }

    /// How long after the start of the search it was made.
    pub fn started(&self) -> Duration {
        self.started
    }

    /// How long it ran.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// How it ended.
    pub fn outcome(&self) -> &AttemptOutcome {
        &self.outcome
    }

    /// The record of a second round that begins now. It counts as cancelled until it is
    /// [ended](Attempt::end).
    pub(super) fn second_round(
        node: Arc<str>,
        shards: impl Iterator<Item = ShardId>,
        started: Duration,
    ) -> Self {
        let shards = shards.map(|shard| (shard, None)).collect();
        let (elapsed, outcome) = (Duration::ZERO, AttemptOutcome::Cancelled);
        Self { node, shards, kind: AttemptKind::SecondRound, started, elapsed, outcome }
    }

    pub(super) fn end(&mut self, ended: Duration, outcome: AttemptOutcome) {
        (self.elapsed, self.outcome) = (ended - self.started, outcome);
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [started, elapsed] = [self.started, self.elapsed].map(|time| time.as_millis());
        let (node, shards) = (Escaped(&self.node), Listing::of_shards(self.shards()));
        let kind = match self.kind {
            AttemptKind::Regular => "",
            AttemptKind::Backup => " as a backup",
            AttemptKind::SecondRound => " in a second round",
        };
        write!(f, "at {started} ms, asked {node} for {shards}{kind}: ")?;
        match &self.outcome {
            AttemptOutcome::Answered => write!(f, "answered after {elapsed} ms"),
            AttemptOutcome::Unused => write!(f, "answered after {elapsed} ms, which was not used"),
            AttemptOutcome::Cancelled => write!(f, "cancelled after {elapsed} ms"),
            AttemptOutcome::Failed(failure) => write!(f, "failed after {elapsed} ms: {failure}"),
        }?;
        let Some((_, first)) = self.failed_shards().next() else { return Ok(()) };
        let failed = Listing::of_shards(self.failed_shards().map(|(shard, _)| shard));
        write!(f, ", without {failed}: {first}")
    }
}
