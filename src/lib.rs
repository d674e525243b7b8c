//! The wire format and transport that a sharded search or storage engine puts between its nodes.
//!
//! - **One number bounds a node's memory**: all that its peers send, and with
//!   [`Config::send_budget`] its unsent answers too.
//! - **No call stalls another**, however long a load lasts, and a call that is dropped stops the
//!   work behind it.
//! - **Old and new nodes talk**, so a cluster upgrades one node at a time.
//!
//! ```
//! use shardwire::{Action, Client, Config, Server};
//!
//! const LENGTH: Action<String, usize> = Action::new("text/length");
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let server = Server::builder(Config::default())
//!     .handle(LENGTH, |text, _call| async move { Ok(text.len()) })
//!     .build()?;
//! let address = server.listen("127.0.0.1:0").await?;
//!
//! let node = Client::new(Config::default())?.remote(address);
//! assert_eq!(*node.call(LENGTH, "shard".to_owned()).await?, 5);
//! # Ok(()) }
//! ```
//!
//! # Where things are
//!
//! | to | see |
//! | --- | --- |
//! | declare messages, and change them between releases | [`Message`](macro@Message), [`wire`] |
//! | answer calls and streams | [`Action`], [`StreamAction`], [`Server`], [`CallContext`] |
//! | make them | [`Client`], [`Remote`], [`Call`], [`Streaming`] |
//! | send a stream, alone or with one back | [`UploadAction`], [`DuplexAction`], [`Upload`], [`DuplexSender`], [`ChunkReceiver`] |
//! | keep consensus quick beside a load | [`Priority`], [`Call::queue_request`] |
//! | add auth, tracing or metrics to every call | [`ServerBuilder::intercept`], [`ClientBuilder::intercept`], [`EndedCall`] |
//! | set the budget and the limits | [`Config`], [`breaker`] |
//! | say what went wrong | [`Failure`], [`Code`] |
//! | search across shards | [`search`] |
//! | index pages of documents | [`bulk`] |
//! | check that replicas are current | [`replica`] |
//! | test nodes on a simulated network | `testing`, with the feature of that name |
//! | work on raw frames | [`frame`] |
//!
//! Everything that waits needs a tokio runtime with I/O and time enabled, of either flavour.
//!
//! # Features
//!
//! | feature | adds |
//! | --- | --- |
//! | `tls` | `ServerBuilder::tls` and `ClientBuilder::tls`, on rustls 0.23 |
//! | `lz4`, `zstd` | the codecs for [`Compression`]. zstd builds its C library. |
//! | `prost`, `json` | `wire::Prost` and `wire::Json`, which send prost's and serde's types |
//! | `schema` | the `schema` module: a server's description, and the check that a change breaks no peer |
//! | `metrics` | `Config::export_metrics` |
//! | `tower` | `Remote::service` and `ServerBuilder::handle_service` |
//! | `inspect` | the `inspect` module, which shows captured traffic and described messages as JSON |
//! | `testing` | the `testing` module: an in-memory network, and the arguments for a handler alone |
//!
//! Without TLS, anyone who reaches a node's port is trusted. The checksums catch accidents, and are
//! no defence against tampering.

#![warn(missing_docs, clippy::missing_errors_doc)]

// In the order in which they build on each other.
mod role;
mod util;

pub mod breaker;

mod send_budget;

pub mod wire;

#[cfg(feature = "schema")]
pub mod schema;

mod failure;
mod shard;

pub mod frame;

#[allow(missing_docs, clippy::missing_errors_doc, reason = "public only through `internals`")]
mod connection;

mod rpc;

pub mod bulk;
pub mod replica;
pub mod search;

#[cfg(feature = "inspect")]
pub mod inspect;
#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod internals;
#[cfg(feature = "testing")]
pub mod testing;

pub use bytes::Bytes;
#[doc = include_str!("wire/derive.md")]
pub use shardwire_derive::Message;
/// The release of rustls whose configurations the builders take.
#[cfg(feature = "tls")]
pub use tokio_rustls::rustls;

pub use crate::breaker::priority::Priority;
pub use crate::connection::{Compression, Config, ConfigError};
pub use crate::failure::{Code, Failure};
#[cfg(feature = "schema")]
pub use crate::rpc::DESCRIBE;
#[cfg(feature = "tower")]
pub use crate::rpc::RemoteService;
pub use crate::rpc::{
    Action, Call, CallContext, ChunkReceiver, ChunkSender, Client, ClientBuilder, Collected,
    DuplexAction, DuplexSender, EndedCall, FailedDial, HEALTH, Health, IncomingCall, Message,
    OutgoingCall, Peer, Remote, RemoteState, Server, ServerBuilder, StatefulBuilder, Stats,
    StreamAction, Streaming, Upload, UploadAction,
};
pub use crate::shard::ShardId;

/// Compiles and runs the Rust examples of the README and the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/tutorial.md")]
#[doc = include_str!("../docs/operations.md")]
#[doc = include_str!("../docs/writing-a-node.md")]
#[doc = include_str!("../docs/production.md")]
#[doc = include_str!("../docs/traffic.md")]
#[doc = include_str!("../docs/slow-nodes.md")]
#[doc = include_str!("../docs/memory.md")]
#[doc = include_str!("../docs/upgrades.md")]
struct Manual;
