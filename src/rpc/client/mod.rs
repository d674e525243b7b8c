//! The client: a pool of connections by address, and the calls that are made on them.

mod call;
mod connection;
mod dial;
mod exchange;
mod expiry;
mod hooks;
mod plan;
mod remote;
mod sink;
mod slot;
mod socket;
mod streaming;
mod upload;
mod watchdog;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use futures_util::FutureExt;
use slab::Slab;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::call::Call;
use self::connection::CallerConnection;
use self::dial::Dialer;
use self::hooks::Interceptor;
pub use self::hooks::OutgoingCall;
pub use self::remote::{FailedDial, Remote};
pub use self::sink::DuplexSender;
pub use self::slot::RemoteState;
use self::slot::Slot;
pub use self::streaming::{Collected, Streaming};
pub use self::upload::Upload;
use super::io::Io;
#[cfg(feature = "metrics")]
use super::metrics;
use super::observers::{EndedCall, Observers};
use super::stats::{Counters, Stats};
use crate::breaker::Breaker;
use crate::connection::{Config, ConfigError};
use crate::failure::{Code, Failure};
use crate::util::lock;

/// Makes calls to other nodes, over one connection for each address.
///
/// Clones share the connections. An address is dialled when it is first needed, once for all the
/// callers that need it, and again with back-off after a failure. Connections close when the last
/// clone and the last call are dropped, or on [`Client::close`].
#[derive(Clone)]
pub struct Client(Arc<ConnectionPool>);

struct ConnectionPool {
    shared: Arc<Shared>,
    slots: Mutex<HashMap<Arc<str>, Arc<Slot>>>,
}

/// What the client's tasks need. They do not hold the pool, so that dropping it ends them.
struct Shared {
    config: Arc<Config>,
    dialer: Dialer,
    interceptors: Vec<Interceptor>,
    observers: Observers,
    #[cfg(feature = "metrics")]
    sampler: metrics::Sampler,
    counters: Arc<Counters>,
    /// `None` once the client is closed.
    connections: Mutex<Option<Slab<Arc<CallerConnection>>>>,
    drivers: TaskTracker,
    closing: CancellationToken,
    owed: TaskTracker,
}

impl Client {
    /// A client for TCP addresses (`host:port`) and, on Unix, socket paths (`unix:PATH`).
    ///
    /// # Errors
    /// If a setting cannot work.
    pub fn new(config: Config) -> Result<Self, ConfigError> {
        Self::builder(config).build()
    }

    /// Begins a client with TLS, or with its own way to dial.
    pub fn builder(config: Config) -> ClientBuilder {
        let (dialer, interceptors, observers) = Default::default();
        ClientBuilder { config, dialer, interceptors, observers }
    }

    /// The node at `address`. Nothing is dialled yet.
    pub fn remote(&self, address: impl ToString) -> Remote {
        let address = address.to_string();
        let mut slots = lock(&self.0.slots);
        let slot = slots.get(address.as_str()).cloned().unwrap_or_else(|| {
            // Before the map grows, forget the addresses that are no longer in use.
            if slots.len() == slots.capacity() {
                slots.retain(|_, slot| Arc::strong_count(slot) > 1 || slot.is_in_use());
            }
            let slot = Arc::new(Slot::new(address.into()));
            slots.insert(slot.address.clone(), slot.clone());
            slot
        });
        Remote::new(self.clone(), slot)
    }

    /// The budget that replies are charged to, unless a call names another.
    pub fn budget(&self) -> &Breaker {
        &self.config().budget
    }

    /// The settings that the client was built with. A clone of them shares its budget.
    pub fn config(&self) -> &Config {
        &self.0.shared.config
    }

    /// The client's counters.
    pub fn stats(&self) -> Stats {
        self.0.shared.counters.snapshot(self.config())
    }

    /// Spawns a task that [`Client::close`] waits for, such as one that owes other nodes a call.
    /// It should finish soon after [`Client::closing`] does.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.shared.owed.spawn(task);
    }

    /// Finishes when [`Client::close`] has been called. Calls still work until the tasks from
    /// [`Client::spawn`] have ended. Cancel safe.
    pub async fn closing(&self) {
        self.0.shared.closing.cancelled().await;
    }

    /// Sends what the client still owes, such as the release of search contexts, and then closes
    /// every connection. Calls that are open then fail, on every clone, and so do later ones.
    ///
    /// Await this before the process exits. It is cancel safe: call it again to go on.
    pub async fn close(&self) {
        let shared = &self.0.shared;
        shared.closing.cancel();
        shared.owed.close();
        shared.owed.wait().await;
        let connections = lock(&shared.connections).take();
        for (_, connection) in connections.into_iter().flatten() {
            connection.close();
        }
        shared.drivers.close();
        shared.drivers.wait().await;
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("config", self.config()).finish_non_exhaustive()
    }
}

/// Makes a [`Client`].
#[must_use]
pub struct ClientBuilder {
    config: Config,
    dialer: Dialer,
    interceptors: Vec<Interceptor>,
    observers: Observers,
}

impl ClientBuilder {
    /// Reaches addresses through `dial`, which may return any byte stream.
    ///
    /// With [`Server::pipe`](crate::Server::pipe), a test needs no port. A tokio `TcpStream` gets
    /// the client's socket options. If you wrap one, set `TCP_NODELAY` on it first, or small calls
    /// wait about 40 ms for Nagle's algorithm.
    pub fn dialer<F, S>(mut self, dial: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<S>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        let boxed = |stream: io::Result<S>| stream.map(|stream| Box::new(stream) as Box<dyn Io>);
        self.dialer.custom = Some(Box::new(move |address| dial(address).map(boxed).boxed()));
        self
    }

    /// Speaks TLS on every connection. For mutual TLS, give `config` a client certificate.
    ///
    /// A node's certificate must be valid for `server_name`, or without one for the host in the
    /// address that was dialled.
    #[cfg(feature = "tls")]
    pub fn tls(
        mut self,
        config: Arc<super::tls::ClientConfig>,
        server_name: Option<super::tls::ServerName<'static>>,
    ) -> Self {
        self.dialer.tls = Some(super::tls::Connector { config, server_name });
        self
    }

    /// Shows `interceptor` every call before it is sent: built-in ones too, such as a search's
    /// queries, fetches, renewals and releases. It can add headers, or fail the call.
    ///
    /// It runs once for a call, where that is first polled, and so within the caller's span. It
    /// must not block.
    ///
    /// ```
    /// # use shardwire::{Client, Config};
    /// let client = Client::builder(Config::default()).intercept(|call| {
    ///     call.add_header("tenant", "a");
    ///     Ok(())
    /// });
    /// ```
    pub fn intercept(
        mut self,
        interceptor: impl Fn(&mut OutgoingCall<'_>) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.interceptors.push(Box::new(interceptor));
        self
    }

    /// Tells `observer` of the end of every call that was awaited, once however often its request
    /// was sent. It must not block.
    pub fn observe(mut self, observer: impl Fn(&EndedCall<'_>) + Send + Sync + 'static) -> Self {
        self.observers.add(observer);
        self
    }

    /// Finishes the client.
    ///
    /// # Errors
    /// If a setting cannot work.
    pub fn build(self) -> Result<Client, ConfigError> {
        self.config.validate()?;
        #[cfg_attr(not(feature = "metrics"), expect(unused_mut))]
        let (config, counters, mut observers) =
            (Arc::new(self.config), Arc::default(), self.observers);
        #[cfg(feature = "metrics")]
        metrics::observe(&mut observers, &config, &metrics::CLIENT);
        let shared = Arc::new(Shared {
            #[cfg(feature = "metrics")]
            sampler: metrics::Sampler::new(&config, &counters, &metrics::CLIENT),
            config,
            dialer: self.dialer,
            interceptors: self.interceptors,
            observers,
            counters,
            connections: Mutex::new(Some(Slab::new())),
            drivers: TaskTracker::new(),
            closing: CancellationToken::new(),
            owed: TaskTracker::new(),
        });
        Ok(Client(Arc::new(ConnectionPool { shared, slots: Mutex::default() })))
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder").field("config", &self.config).finish_non_exhaustive()
    }
}

fn client_closed() -> Failure {
    Failure::permanent(Code::CANCELLED, "the client was closed")
}
