//! Calls on tokio: the driver that joins a connection to a byte stream, the client and the server.
//!
//! Each connection's state machine sits behind one lock, which its driver task and its calls share.
//! Nothing holds that lock during I/O or while a user's code runs, and its calls are woken after it
//! is released. A message that is thrown away unsent is the exception: that runs the `Drop` of a
//! user's [`Bytes`](bytes::Bytes) owner, and wakes those who waited for its room.
//!
//! Locks are taken in this order, and never against it:
//!
//! 1. a client's map of addresses, and then one address's state; or a server's registry; or a roster
//! 2. a connection
//! 3. a call's charges, or a connection's list of handlers that have ended
//! 4. the send budget
//! 5. a tree of budgets

mod action;
mod byte_streams;
mod client;
mod driver;
mod io;
#[cfg(feature = "metrics")]
mod metrics;
mod observers;
mod peer;
mod receiving;
mod roster;
mod sending;
mod served_names;
mod server;
mod stats;
#[cfg(feature = "tls")]
mod tls;
#[cfg(feature = "tower")]
mod tower;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Instant;

use tokio::runtime::{self, Handle};

pub use self::action::{Action, DuplexAction, Message, StreamAction, UploadAction};
pub use self::client::{
    Call, Client, ClientBuilder, Collected, DuplexSender, FailedDial, OutgoingCall, Remote,
    RemoteState, Streaming, Upload,
};
pub use self::observers::EndedCall;
pub use self::peer::Peer;
#[cfg(feature = "schema")]
pub use self::server::DESCRIBE;
pub use self::server::{
    CallContext, ChunkReceiver, ChunkSender, HEALTH, Health, IncomingCall, Server, ServerBuilder,
    StatefulBuilder,
};
pub use self::stats::Stats;
#[cfg(feature = "tower")]
pub use self::tower::RemoteService;
use crate::breaker::waiter::RuntimeId;
use crate::connection::CONNECTION_BYTES;

/// What a TLS session may hold: a handshake message of up to 64 KiB while it starts, and later a
/// record and its plain text coming in and a send buffer going out.
const TLS_SESSION_BYTES: usize = 88 << 10;

fn connection_bytes(has_tls: bool) -> usize {
    CONNECTION_BYTES + if has_tls { TLS_SESSION_BYTES } else { 0 }
}

/// tokio's clock, which tests and simulators can stop.
pub(crate) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// The runtime that polls the caller, if it is tokio's.
fn current_runtime() -> Option<runtime::Id> {
    Handle::try_current().ok().map(|runtime| runtime.id())
}

/// The same, for the layers that do not know tokio.
fn current_runtime_number() -> RuntimeId {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(current_runtime())
}
