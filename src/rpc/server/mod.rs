//! The server: its listeners, and how it stops.

// Each imports only from those before it.
mod cancellation;
mod extras;
mod health;

mod connection;

mod context;

mod interceptor;
mod receiver;

mod route;

mod setup;

mod hooks;

mod handler;

mod registry;
mod warnings;

mod shared;

mod listener_task;

mod accept;

mod builder;

#[cfg(feature = "schema")]
mod describe;
mod stateful;

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, io};

use futures_util::future::join_all;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio::net::ToSocketAddrs;
use tokio::time::{timeout, timeout_at};

use self::accept::{ListeningSocket, accept_forever};
pub use self::builder::ServerBuilder;
pub use self::context::{CallContext, ChunkSender};
#[cfg(feature = "schema")]
pub use self::describe::DESCRIBE;
pub use self::health::{HEALTH, Health};
pub use self::interceptor::IncomingCall;
pub use self::receiver::ChunkReceiver;
use self::shared::Shared;
pub use self::stateful::StatefulBuilder;
use super::now;
use super::stats::Stats;
use crate::breaker::Breaker;
use crate::connection::Config;
use crate::util::after;

const PIPE_BYTES: usize = 256 << 10;

/// Answers calls from other nodes. Clones are handles to the same server.
///
/// It runs until [`Server::drain`] or [`Server::abort`], whether or not a handle is kept.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

impl Server {
    /// Begins a server.
    pub fn builder(config: Config) -> ServerBuilder {
        ServerBuilder::new(config)
    }

    /// Serves TCP connections in the background, and returns the address with its real port.
    /// That goes on until [`drain`](Self::drain) or [`abort`](Self::abort), even if this is dropped.
    ///
    /// A server may listen on several addresses. Without TLS, anyone who reaches one is trusted.
    ///
    /// # Errors
    /// If the address cannot be bound, or the server has stopped.
    pub async fn listen(&self, address: impl ToSocketAddrs) -> io::Result<SocketAddr> {
        self.check_running()?;
        let socket = accept::bind(address).await?;
        let address = socket.local_addr()?;
        self.accept_from(socket);
        Ok(address)
    }

    /// Serves a Unix socket in the background. Clients reach it as `unix:PATH`.
    ///
    /// # Errors
    /// If the path cannot be bound, as when it exists, or the server has stopped. The server never
    /// removes the path.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    #[cfg(unix)]
    pub fn listen_unix(&self, path: impl AsRef<std::path::Path>) -> io::Result<()> {
        self.check_running()?;
        self.accept_from(tokio::net::UnixListener::bind(path)?);
        Ok(())
    }

    /// Serves one byte stream in the background. `address` is what [`Peer::address`](crate::Peer::address) will say.
    ///
    /// This returns once the budget has room for the connection, which may mean closing an idle
    /// one. If there is none, or the future is dropped first, the stream is closed.
    ///
    /// A tokio `TcpStream` gets the server's socket options. If you wrap one, set `TCP_NODELAY` on
    /// it first, or small calls wait about 40 ms for Nagle's algorithm.
    pub async fn accept(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        address: impl Into<String>,
    ) {
        listener_task::start(&self.0, Box::new(stream), address.into()).await;
    }

    /// An in-memory connection to this server, for [`ClientBuilder::dialer`](crate::ClientBuilder::dialer).
    ///
    /// ```
    /// # use shardwire::{Client, Config, Server};
    /// let server = Server::builder(Config::default()).build()?;
    /// let client = Client::builder(Config::default()).dialer(move |_| server.pipe()).build()?;
    /// # Ok::<(), shardwire::ConfigError>(())
    /// ```
    ///
    /// # Errors
    /// None: the result only has the shape that a dialer needs.
    pub fn pipe(&self) -> impl Future<Output = io::Result<DuplexStream>> + Send + use<> {
        let server = self.clone();
        async move {
            let (near, far) = tokio::io::duplex(PIPE_BYTES);
            server.accept(far, "pipe").await;
            Ok(near)
        }
    }

    /// The budget that requests are charged to.
    pub fn budget(&self) -> &Breaker {
        &self.0.config.budget
    }

    /// The server's counters.
    pub fn stats(&self) -> Stats {
        self.0.counters.snapshot(&self.0.config)
    }

    /// Stops taking work and finishes what it has. Returns whether all did finish in `patience`.
    ///
    /// [`HEALTH`] says so from the start. First the [`before_drain`](ServerBuilder::before_drain)
    /// hooks run, for at most three quarters of the time. Then the listeners close and each
    /// connection gets a GOODBYE, so that every call either finishes or fails as
    /// [never run](crate::Failure::never_ran), and handlers see that their server
    /// [is draining](CallContext::draining). What is left at the end is [aborted](Server::abort).
    /// Cancel safe: call it again to go on.
    pub async fn drain(&self, patience: Duration) -> bool {
        let shared = &self.0;
        let deadline = after(now(), patience);
        tracing::info!(?patience, "draining");
        shared.setup.has_begun_to_drain.store(true, Relaxed);
        let hooks = join_all(shared.setup.before_drain.iter().map(|hook| hook()));
        let hooks_finished = timeout(patience - patience / 4, hooks).await.is_ok();
        self.stop();
        shared.registry.drain_all();
        shared.draining.cancel();
        let calls = async {
            shared.tasks.wait().await;
            shared.setup.running_to_end.wait().await;
        };
        let calls_finished = timeout_at(deadline.into(), calls).await.is_ok();
        self.abort().await;
        hooks_finished && calls_finished
    }

    /// Closes the listeners and cuts every connection, which cancels its handlers but for those that
    /// [run to their end](crate::Action::runs_to_end). When this returns, the addresses can be bound
    /// again. Cancel safe.
    pub async fn abort(&self) {
        self.stop();
        self.0.registry.abort_all();
        self.0.tasks.wait().await;
    }

    fn check_running(&self) -> io::Result<()> {
        if self.0.stopping.is_cancelled() {
            return Err(io::Error::other("the server was drained or aborted; build a new one"));
        }
        Ok(())
    }

    fn stop(&self) {
        self.0.stopping.cancel();
        self.0.tasks.close();
        self.0.setup.running_to_end.close();
    }

    fn accept_from(&self, socket: impl ListeningSocket) {
        let shared = self.0.clone();
        #[cfg(feature = "metrics")]
        shared.sampler.keep_running();
        self.0.tasks.spawn(async move {
            let accepting = pin!(accept_forever(&shared, socket));
            shared.stopping.run_until_cancelled(accepting).await;
        });
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("config", &self.0.config).finish_non_exhaustive()
    }
}
