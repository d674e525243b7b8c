//! The two ways to name a call, as types that cannot be mixed up.

use super::id_map::Id;

/// A call, as its own side knows it. A caller has it from the start, before the call has an id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(pub u64);

/// A call, as the wire knows it. It is given when the call's first frame is written, so that ids
/// rise although requests overtake each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

impl CallId {
    /// No call has this id. It marks the frames of the connection itself, and means "none so far".
    pub(super) const NONE: Self = Self(0);
}

impl Id for Key {
    fn number(self) -> u64 {
        self.0
    }
}

impl Id for CallId {
    fn number(self) -> u64 {
        self.0
    }
}
