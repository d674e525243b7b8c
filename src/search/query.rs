//! What an application tells the search about its own types.

use crate::failure::{Code, Failure};
use crate::message;
use crate::rpc::Message;

/// The application's query: a message that a coordinator sends and an engine runs.
///
/// ```
/// shardwire::message! {
///     pub struct Prefix { pub text: String }
/// }
///
/// impl shardwire::search::Query for Prefix {
///     type Reducer = ();
///     type FetchOptions = ();
/// }
/// ```
pub trait Query: Message {
    /// What adds up the shards' aggregations, or `()` if there are none.
    type Reducer: Reducer<Self>;
    /// What a fetch tells the engine, such as which fields to return, or `()`.
    type FetchOptions: Message;
}

/// The aggregation that a query's shards give and its reducer adds up.
pub type Aggregation<Q> = <<Q as Query>::Reducer as Reducer<Q>>::Aggregation;

/// Adds up aggregations: those of its shards on each node, and those of the nodes on the coordinator.
///
/// They come in any order. A failure is a reduction failure: it fails the whole search, once, and
/// is neither tried on other copies nor hidden by allowing partial results. What a reducer holds is
/// outside the budget, so give it a limit of its own.
pub trait Reducer<Q>: Sized + Send + 'static {
    /// A shard's, a node's or the whole search's aggregation.
    type Aggregation: Message;

    /// An empty accumulator.
    fn new(query: &Q, stage: Stage) -> Self;

    /// Takes in one more aggregation.
    ///
    /// # Errors
    /// If the result would be wrong or too large.
    fn add(&mut self, part: Self::Aggregation) -> Result<(), Failure>;

    /// The sum of what was added, which may be nothing.
    ///
    /// # Errors
    /// If the result would be wrong or too large.
    fn finish(self) -> Result<Self::Aggregation, Failure>;
}

impl<Q> Reducer<Q> for () {
    type Aggregation = ();

    fn new(_: &Q, _: Stage) {}

    fn add(&mut self, (): ()) -> Result<(), Failure> {
        Ok(())
    }

    fn finish(self) -> Result<(), Failure> {
        Ok(())
    }
}

/// Whether more reducing will follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// On a data node. Nothing may be cut that another node's share could still make matter.
    Partial,
    /// On the coordinator. The result goes to the caller.
    Final,
}

message! {
    /// How many documents match.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Total {
        /// The count.
        value: u64,
        /// If false, at least that many match.
        exact: bool,
    }
}

impl Total {
    /// Exactly `value` match.
    pub const fn exact(value: u64) -> Self {
        Self { value, exact: true }
    }

    /// `value` or more match.
    pub const fn at_least(value: u64) -> Self {
        Self { value, exact: false }
    }

    /// The count.
    pub const fn value(self) -> u64 {
        self.value
    }

    /// Whether the count is exact, rather than a lower bound.
    pub const fn is_exact(self) -> bool {
        self.exact
    }

    pub(super) fn plus(self, other: Self, count_up_to: Option<u64>) -> Self {
        let cap = count_up_to.unwrap_or(u64::MAX);
        match self.value.checked_add(other.value) {
            Some(value) if value <= cap => Self { value, exact: self.exact && other.exact },
            _ => Self::at_least(cap),
        }
    }
}

/// Gives a reducer's failure the one code by which a version 1 coordinator can tell it from a
/// failed node, so that it reads the same at every version.
pub(super) fn reduction_failed(failure: Failure) -> Failure {
    failure.with_code(Code::REDUCTION_FAILED)
}
