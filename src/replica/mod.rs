//! Whether replicas are current, before an operation reads them as if they were primaries.
//!
//! A shrink reads whichever copies are on its node, and one that is behind loses documents without
//! a word. Block writes, pass the [`Gate`], and only then create anything. A primary answers the
//! gate by handling [`CHECKPOINT`].
//!
//! ```
//! use shardwire::replica::{CHECKPOINT, Checkpoint, Gate, PrimaryState};
//! use shardwire::{Client, Config, Server};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let term = 1;
//! let server = Server::builder(Config::default())
//!     .handle(CHECKPOINT, move |_shard, _call| async move {
//!         Ok(PrimaryState::blocked(Checkpoint::new(term, 8), 0))
//!     })
//!     .build()?;
//! let primary = Client::new(Config::default())?.remote(server.listen("127.0.0.1:0").await?);
//!
//! let replica_at = |version| {
//!     Gate::new(move |_shard| async move { Ok(Checkpoint::new(term, version)) })
//!         .shard(0, primary.clone(), term)
//! };
//! assert!(replica_at(7).pass().await.is_err());
//! replica_at(8).pass().await?;
//! # Ok(()) }
//! ```

mod gate;
mod messages;
mod report;

pub use self::gate::Gate;
pub use self::messages::{CHECKPOINT, Checkpoint, CheckpointRequest, PrimaryState};
pub use self::report::{NotCurrent, Reason, Report, ShardReport};
