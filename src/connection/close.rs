//! Why a connection ended.

use crate::failure::Failure;
use crate::frame::{FrameError, Stranger};

/// How a connection ended, and what its calls are told.
#[derive(Clone, Debug)]
pub struct Close {
    pub cause: Cause,
    pub failure: Failure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The byte stream ended or failed.
    Lost,
    /// The peer is not a shardwire node.
    Stranger(Stranger),
    /// The peer said GOODBYE.
    PeerLeft,
    /// A drain left nothing to do.
    Drained,
    /// The connection was idle, and its room or its socket was wanted.
    Evicted,
    /// This side ended it: for a broken rule, a timeout, a refusal, or because it has no more use.
    Ended,
}

/// What a connection tells its caller about the node at its other end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ConnectionStatus {
    #[default]
    Greeting,
    Open,
    /// The node has said that it drains, and still has calls to answer.
    Draining,
    /// It ended without warning.
    Lost,
    /// It is ending or has ended, and that says nothing of the node.
    Retired,
}

/// What a connection tells its peer as it closes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notice {
    Goodbye,
    /// The peer knows already, or could not read a GOODBYE.
    Silent,
}

impl Cause {
    pub(crate) fn with(self, failure: Failure) -> Close {
        Close { cause: self, failure }
    }
}

impl From<Failure> for Close {
    fn from(failure: Failure) -> Self {
        Cause::Ended.with(failure)
    }
}

impl From<FrameError> for Close {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::Stranger(stranger) => Cause::Stranger(stranger).with(error.into()),
            _ => Cause::Ended.with(error.into()),
        }
    }
}
