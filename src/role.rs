//! The two ends of a connection.

/// Which end of a connection a node is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It dialled the connection, and opens all of its calls.
    Caller,
    /// It accepted the connection, and answers the calls.
    Listener,
}

impl Role {
    /// The role of the node at the other end.
    pub(crate) const fn peer(self) -> Self {
        match self {
            Self::Caller => Self::Listener,
            Self::Listener => Self::Caller,
        }
    }
}
