//! The action that every server answers, to say whether it wants calls.

use crate::message;
use crate::rpc::Action;

/// Asks a node how it is. Every server answers it, even at a full budget. One of release 0.1.0
/// fails it with [`Code::UNKNOWN_ACTION`](crate::Code::UNKNOWN_ACTION).
pub const HEALTH: Action<(), Health> = Action::new("shardwire/health").essential();

message! {
    /// A node's answer to [`HEALTH`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub enum Health {
        /// It takes calls.
        0 => Serving,
        /// It has begun to shut down. It still answers, but callers should move to other nodes.
        1 => Draining,
    }
}
