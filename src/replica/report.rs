//! The verdict on each replica, and its reasons.

use std::fmt;

use super::{Checkpoint, PrimaryState};
use crate::failure::{Code, Failure};
use crate::{ShardId, message};

/// How many shards a refusal's text describes. Its report has them all.
const DESCRIBED_SHARDS: usize = 8;

message! {
    /// What one check found, for each shard.
    ///
    /// It is a message, so a node can serve it to an operator as the reply of an action.
    #[derive(Clone, Debug)]
    pub struct Report {
        /// In the order in which the gate was given them.
        pub(super) shards: Vec<ShardReport>,
    }

    /// What one check found for one shard.
    #[derive(Clone, Debug)]
    pub struct ShardReport {
        /// The shard.
        shard: ShardId,
        /// The primary term that the cluster says it is in.
        expected_term: u64,
        /// Absent if the primary did not answer.
        primary: Option<PrimaryState>,
        /// Absent if the replica could not be read.
        replica: Option<Checkpoint>,
        /// Absent if the replica is current.
        reason: Option<Reason>,
    }

    /// Why a replica is not known to be current.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub enum Reason {
        /// The primary did not say where it stands.
        0 => PrimaryUnknown(Failure),
        /// The replica's own checkpoint could not be read.
        1 => ReplicaUnknown(Failure),
        /// The primary or the replica is in another term than the expected one, so their versions
        /// say nothing of each other.
        2 => OtherTerm,
        /// The primary still takes writes.
        3 => WritesNotBlocked,
        /// The primary has acknowledged writes that its checkpoint lacks.
        4 => UncoveredWrites,
        /// The replica's version is below the primary's.
        5 => Behind,
    }
}

impl Report {
    /// Whether every replica is known to be current. A gate that was given no shard knows nothing,
    /// so that a lookup that found none cannot open it.
    pub fn is_current(&self) -> bool {
        !self.shards.is_empty() && self.shards.iter().all(|shard| shard.reason.is_none())
    }

    /// The shards, in the order in which the gate was given them.
    pub fn shards(&self) -> &[ShardReport] {
        &self.shards
    }
}

impl ShardReport {
    /// The shard.
    pub fn shard(&self) -> &ShardId {
        &self.shard
    }

    /// Why the replica is not known to be current, or `None` if it is.
    pub fn reason(&self) -> Option<&Reason> {
        self.reason.as_ref()
    }

    /// The primary's checkpoint, if it answered.
    pub fn primary(&self) -> Option<&Checkpoint> {
        self.primary.as_ref().map(PrimaryState::checkpoint)
    }

    /// The replica's checkpoint, if it could be read.
    pub fn replica(&self) -> Option<&Checkpoint> {
        self.replica.as_ref()
    }

    /// By how many versions the replica is behind its primary, if both are known and in one term.
    pub fn lag(&self) -> Option<u64> {
        let (primary, replica) = (self.primary()?, self.replica()?);
        let lag = primary.version().saturating_sub(replica.version());
        (primary.term() == replica.term()).then_some(lag)
    }

    /// How many writes the primary has acknowledged that its checkpoint lacks, if it answered and
    /// has blocked writes. Until then it does not count them.
    pub fn uncovered_writes(&self) -> Option<u64> {
        let blocked = self.primary.as_ref().filter(|primary| primary.writes_blocked());
        blocked.map(PrimaryState::uncovered_writes)
    }

    pub(super) fn judge(
        shard: ShardId,
        expected_term: u64,
        primary: Result<PrimaryState, Failure>,
        replica: Result<Checkpoint, Failure>,
    ) -> Self {
        let reason = match (&primary, &replica) {
            (Err(failure), _) => Some(Reason::PrimaryUnknown(failure.clone())),
            (_, Err(failure)) => Some(Reason::ReplicaUnknown(failure.clone())),
            (Ok(primary), Ok(replica)) => match primary.checkpoint() {
                latest if [latest.term(), replica.term()] != [expected_term; 2] => {
                    Some(Reason::OtherTerm)
                }
                _ if !primary.writes_blocked() => Some(Reason::WritesNotBlocked),
                _ if primary.uncovered_writes() > 0 => Some(Reason::UncoveredWrites),
                latest => (replica.version() < latest.version()).then_some(Reason::Behind),
            },
        };
        Self { shard, expected_term, primary: primary.ok(), replica: replica.ok(), reason }
    }
}

impl fmt::Display for ShardReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shard {}: ", self.shard)?;
        match &self.reason {
            None => f.write_str("the replica is current"),
            Some(Reason::PrimaryUnknown(failure)) => {
                write!(f, "the primary did not answer: {failure}")
            }
            Some(Reason::ReplicaUnknown(failure)) => {
                write!(f, "the replica could not be read: {failure}")
            }
            Some(Reason::OtherTerm) => {
                write!(f, "both copies must be in term {}", self.expected_term)
            }
            Some(Reason::WritesNotBlocked) => f.write_str("the primary still takes writes"),
            Some(Reason::UncoveredWrites) => {
                let count = self.uncovered_writes().unwrap_or_default();
                write!(f, "the primary has writes to commit, {count} in all")
            }
            Some(Reason::Behind) => f.write_str("the replica is behind"),
        }?;
        let [primary, replica] = [self.primary(), self.replica()]
            .map(|checkpoint| checkpoint.map_or("unknown".to_owned(), |known| known.to_string()));
        write!(f, " (primary: {primary}, replica: {replica})")
    }
}

/// The gate did not pass. It says how to check again, and describes the first shards that are not
/// known to be current.
#[derive(Clone, Debug)]
pub struct NotCurrent {
    pub(super) report: Report,
    pub(super) recheck: Option<String>,
}

impl NotCurrent {
    /// The last check, with every shard.
    pub fn report(&self) -> &Report {
        &self.report
    }
}

impl fmt::Display for NotCurrent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.report.shards.is_empty() {
            return f.write_str("the gate has no shards to check; add them with `Gate::shard`");
        }
        // The advice comes before the list, whose end a failure's message may have no room for.
        f.write_str("not every replica is known to be current; ")?;
        match &self.recheck {
            Some(command) => write!(f, "check again with `{command}`")?,
            None => f.write_str("try again when they have caught up")?,
        }
        let mut doubtful = self.report.shards.iter().filter(|shard| shard.reason.is_some());
        doubtful.by_ref().take(DESCRIBED_SHARDS).try_for_each(|shard| write!(f, "; {shard}"))?;
        match doubtful.count() {
            0 => Ok(()),
            more => write!(f, "; and {more} more"),
        }
    }
}

impl std::error::Error for NotCurrent {}

/// For a handler that runs the gate and passes its error on.
impl From<NotCurrent> for Failure {
    fn from(error: NotCurrent) -> Self {
        if error.report.shards.is_empty() {
            Self::permanent(Code::INVALID_REQUEST, error)
        } else {
            Self::temporary(Code::UNAVAILABLE, error)
        }
    }
}
