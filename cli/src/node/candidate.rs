//! A match in the numbers of its segment, which compare in rank order without a sort key.

use tantivy::DocId;

use crate::protocol::{MAX_SORT_FIELDS, SortField};

/// A match that may be among the best. Candidates of one segment compare in rank order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    /// The [`oriented`] value of each sort field. The items beyond those are all equal.
    pub values: [SortValue<u64>; MAX_SORT_FIELDS],
    /// The ordinal of the document's id, which breaks ties.
    pub id: u64,
    pub doc: DocId,
}

/// An optional number that, unlike an `Option`, sorts last when it is missing.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SortValue<N> {
    is_missing: bool,
    number: N,
}

impl<N: Default> SortValue<N> {
    pub fn new(number: Option<N>) -> Self {
        Self { is_missing: number.is_none(), number: number.unwrap_or_default() }
    }

    pub fn get(self) -> Option<N> {
        (!self.is_missing).then_some(self.number)
    }
}

/// Inverts the value of a descending field, so that lower is always better. It is its own inverse.
pub fn oriented(value: u64, field: &SortField) -> u64 {
    if field.descending { !value } else { value }
}
