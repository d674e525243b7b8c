//! Calls on tokio: the driver that joins a connection to a byte stream, the client and the server.
//!
//! Each connection's state machine sits behind one lock, which its driver task and its calls share.
//! Nothing holds that lock during I/O or while a user's code runs, and wakers are called after it
//! is released.

mod action;
mod client;
mod driver;
mod server;
mod stats;
#[cfg(feature = "tls")]
mod tls;

use std::time::Instant;

pub use self::action::{Action, Message, StreamAction};
pub use self::client::{Call, Client, ClientBuilder, Collected, Remote, Streaming};
pub use self::server::{ChunkSender, Context, Peer, Server, ServerBuilder};
pub use self::stats::Stats;

/// tokio's clock, which tests and simulators can stop.
pub(crate) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
