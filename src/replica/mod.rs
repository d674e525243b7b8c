//! Whether replicas are current, before an operation reads them as if they were primaries.
//!
//! A shrink reads whichever copies are on its node, and one that is behind loses documents without
//! a word. Block writes, pass the [`Gate`], and only then create anything. A primary answers the
//! gate by handling [`CHECKPOINT`].

mod gate;
mod messages;
mod report;

pub use self::gate::Gate;
pub use self::messages::{CHECKPOINT, Checkpoint, CheckpointRequest, PrimaryState};
pub use self::report::{NotCurrent, Reason, Report, ShardReport};
