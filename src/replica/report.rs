//! The verdict on each replica, and its reasons.

use std::fmt;

use super::{Checkpoint, PrimaryState};
use crate::ShardId;
use crate::failure::{Code, Failure};

/// How many shards a refusal's text describes. Its report has them all.
const DESCRIBED_SHARDS: usize = 8;

/// What one check found, for each shard.
#[derive(Clone, Debug)]
pub struct Report(pub(super) Vec<ShardReport>);

impl Report {
    /// Whether every replica is known to be current. A gate that was given no shard knows nothing,
    /// so that a lookup that found none cannot open it.
    pub fn is_current(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|shard| shard.reason.is_none())
    }

    /// The shards, in the order in which the gate was given them.
    pub fn shards(&self) -> &[ShardReport] {
        &self.0
    }
}

/// What one check found for one shard.
#[derive(Clone, Debug)]
pub struct ShardReport {
    shard: ShardId,
    expected_term: u64,
    primary: Option<Checkpoint>,
    replica: Option<Checkpoint>,
    reason: Option<Reason>,
}

/// Why a replica is not known to be current.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Reason {
    /// The primary did not say where it stands.
    PrimaryUnknown(Failure),
    /// The replica's own checkpoint could not be read.
    ReplicaUnknown(Failure),
    /// The primary or the replica is in another term than the expected one, so their versions say
    /// nothing of each other.
    OtherTerm,
    /// The primary still takes writes.
    WritesNotBlocked,
    /// The primary has acknowledged writes that its checkpoint lacks.
    UncoveredWrites,
    /// The replica's version is below the primary's.
    Behind,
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
        self.primary.as_ref()
    }

    /// The replica's checkpoint, if it could be read.
    pub fn replica(&self) -> Option<&Checkpoint> {
        self.replica.as_ref()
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
        let primary = primary.ok().map(|state| state.checkpoint().clone());
        Self { shard, expected_term, primary, replica: replica.ok(), reason }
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
            Some(Reason::UncoveredWrites) => f.write_str("the primary has writes to commit"),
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
    pub(super) recheck: String,
}

impl NotCurrent {
    /// The last check, with every shard.
    pub fn report(&self) -> &Report {
        &self.report
    }
}

impl fmt::Display for NotCurrent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.report.0.is_empty() {
            return f.write_str("the gate has no shards to check; add them with `Gate::shard`");
        }
        // The advice comes before the list, whose end a failure's message may have no room for.
        write!(f, "not every replica is known to be current; check again with `{}`", self.recheck)?;
        let mut doubtful = self.report.0.iter().filter(|shard| shard.reason.is_some());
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
        if error.report.0.is_empty() {
            Self::permanent(Code::INVALID_REQUEST, error)
        } else {
            Self::temporary(Code::UNAVAILABLE, error)
        }
    }
}
