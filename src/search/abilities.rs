//! What an engine can do beyond one plain list of hits.

use std::fmt;
use std::ops::BitOr;

/// What an engine says that it does. A node fails a query that needs anything else with
/// [`Code::UNSUPPORTED`](crate::Code::UNSUPPORTED), since the result would be wrong without an error.
///
/// Join them with `|`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Abilities(u8);

impl Abilities {
    /// Plain searches only.
    pub const NONE: Self = Self(0);
    /// For [`Search::after`](super::Search::after). The engine leaves out the hits that the
    /// [cursor](super::ShardQuery::after) does not admit, before it picks its best.
    pub const CURSORS: Self = Self(1);
    /// For a [`PointInTime`](super::PointInTime). The engine gives a context with every result, and
    /// runs a query on its [snapshot](super::Engine::snapshot_of) if it has one.
    pub const SNAPSHOTS: Self = Self(2);
    /// For [`Search::collapse`](super::Search::collapse). In a
    /// [collapsed](super::ShardQuery::is_collapsed) query, the engine gives the best hit of each of
    /// the best groups.
    pub const GROUPS: Self = Self(4);
    /// For [`Search::fuse`](super::Search::fuse). The engine gives the best hits of each of a query's
    /// [lists](super::ShardQuery::lists).
    pub const LISTS: Self = Self(8);

    const NAMED: [(Self, &str, &str); 4] = [
        (Self::CURSORS, "CURSORS", "a cursor"),
        (Self::SNAPSHOTS, "SNAPSHOTS", "a point in time"),
        (Self::GROUPS, "GROUPS", "collapsing"),
        (Self::LISTS, "LISTS", "fusion"),
    ];

    /// The first of these that is not among `had`: its constant, and what a user calls it.
    pub(super) fn first_lacking(self, had: Self) -> Option<(&'static str, &'static str)> {
        let lacking = Self::NAMED.into_iter().find(|(one, ..)| self.0 & !had.0 & one.0 != 0);
        lacking.map(|(_, constant, words)| (constant, words))
    }
}

impl BitOr for Abilities {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Debug for Abilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let had = Self::NAMED.into_iter().filter(|(one, ..)| self.0 & one.0 != 0);
        f.debug_set().entries(had.map(|(_, constant, _)| constant)).finish()
    }
}
