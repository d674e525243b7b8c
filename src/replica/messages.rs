//! What a replica asks its primary, and the answer.

use std::fmt;

use crate::rpc::Action;
use crate::{ShardId, message};

/// Asks a primary where it stands. A node that is not the shard's primary fails the call.
pub const CHECKPOINT: Action<CheckpointRequest, PrimaryState> = Action::new("shardwire/checkpoint");

message! {
    /// The question for one shard.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct CheckpointRequest {
        /// The shard.
        shard: ShardId,
    }

    /// How far one copy of a shard has come.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Checkpoint {
        /// The primary term that the copy is in.
        term: u64,
        /// The version of its last commit. Within a term, a higher one has all that a lower one has.
        version: u64,
    }

    /// Where a primary stands. All of it must be read at one moment.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct PrimaryState {
        /// Its latest checkpoint.
        checkpoint: Checkpoint,
        /// Whether it refuses writes, and none is still in progress.
        writes_blocked: bool,
        /// How many writes it has acknowledged that the checkpoint lacks.
        uncovered_writes: u64,
    }
}

impl CheckpointRequest {
    /// The question for `shard`.
    pub fn new(shard: impl Into<ShardId>) -> Self {
        Self { shard: shard.into() }
    }

    /// The shard.
    pub fn shard(&self) -> &ShardId {
        &self.shard
    }
}

impl Checkpoint {
    /// A copy that is in primary term `term`, and whose last commit has `version`.
    pub const fn new(term: u64, version: u64) -> Self {
        Self { term, version }
    }

    /// The primary term that the copy is in.
    pub const fn term(&self) -> u64 {
        self.term
    }

    /// The version of its last commit.
    pub const fn version(&self) -> u64 {
        self.version
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "term {} version {}", self.term, self.version)
    }
}

impl PrimaryState {
    /// A primary that still takes writes, or has one in progress.
    pub const fn writable(checkpoint: Checkpoint) -> Self {
        Self { checkpoint, writes_blocked: false, uncovered_writes: 0 }
    }

    /// A primary that takes no writes, and has acknowledged `uncovered_writes` since `checkpoint`.
    pub const fn blocked(checkpoint: Checkpoint, uncovered_writes: u64) -> Self {
        Self { checkpoint, writes_blocked: true, uncovered_writes }
    }

    /// Its latest checkpoint.
    pub const fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Whether it refuses writes.
    pub const fn writes_blocked(&self) -> bool {
        self.writes_blocked
    }

    /// How many writes it has acknowledged that the checkpoint lacks.
    pub const fn uncovered_writes(&self) -> u64 {
        self.uncovered_writes
    }
}
