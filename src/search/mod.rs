//! Query, then fetch: one search over shards on many nodes.
//!
//! The application describes its query with [`Query`]. A data node puts an [`Engine`], or a
//! [`BlockingEngine`], behind a [`DataNode`]. A coordinator runs a [`Search`], which asks each node
//! once for all its shards and merges the answers into [`SearchResults`], and then reads the
//! documents as a [`Fetch`]. Searches that share a [`Router`] avoid slow copies.
//!
//! A search can also go on after a [`Cursor`], see a [`PointInTime`], read every match in [`Pages`],
//! [collapse](Search::collapse) its hits into groups, or join several ranked lists by a [`Fusion`].
//! An engine opts into each of those with its [`Abilities`].
//!
//! ```
#![doc = include_str!("../../examples/nearest.rs")]
//! ```

mod abilities;
mod attempt;
pub(crate) mod coordinator;
mod cursor;
mod error;
mod listing;
pub(crate) mod merge;
pub mod messages;
mod node;
pub(crate) mod packed;
mod query;
mod router;
mod sort_key;
mod timing;

pub use self::abilities::Abilities;
pub use self::attempt::{Attempt, AttemptOutcome};
pub use self::coordinator::{
    BorrowedHit, Fetch, FetchBatch, Fetched, Fusion, Hit, MissingHit, Pages, PartialFetch,
    PointInTime, Ranks, Search, SearchResults, Shard,
};
pub use self::cursor::{After, Cursor, CursorError, Ties};
pub use self::error::{SearchError, ShardFailure};
#[cfg(feature = "testing")]
pub(crate) use self::node::Snapshot;
pub use self::node::{
    Blocking, BlockingEngine, DataNode, Engine, FetchWindow, ShardQuery, ShardResult, Sources,
    Wanted,
};
pub use self::query::{Aggregation, Query, Reducer, Stage, Total};
pub use self::router::Router;
pub use self::sort_key::{Order, SortKey, SortKeyError, SortKeyReader};
