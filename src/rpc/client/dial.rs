//! From an address to an open connection.

use std::future::pending;
use std::io;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{BoxFuture, Either, select};
use tokio::sync::Notify;
use tokio::time::timeout;
use tracing::Instrument;

use super::connection::{CallerConnection, ConnectionHandle};
use super::{Shared, client_closed, expiry, socket};
use crate::connection::Config;
use crate::failure::{Code, Failure};
use crate::role::Role;
use crate::rpc::connection_bytes;
use crate::rpc::driver::{self, Endpoint};
use crate::rpc::io::{Io, is_out_of_descriptors, lost, tune};
use crate::rpc::roster::{Roster, Seat};
use crate::util::lock;

type Dial = Box<dyn Fn(String) -> BoxFuture<'static, io::Result<Box<dyn Io>>> + Send + Sync>;

#[derive(Default)]
pub(super) struct Dialer {
    pub custom: Option<Dial>,
    #[cfg(feature = "tls")]
    pub tls: Option<crate::rpc::tls::Connector>,
}

impl Dialer {
    async fn open(&self, address: &str, config: &Config) -> Result<Box<dyn Io>, Failure> {
        let mut opened = self.open_stream(address).await;
        if opened.as_ref().is_err_and(is_out_of_descriptors)
            && Roster::of(&config.budget).free_a_socket().await
        {
            opened = self.open_stream(address).await;
        }
        let io = opened.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput => Failure::permanent(
                Code::INVALID_REQUEST,
                format_args!("{error}; write the address as HOST:PORT"),
            ),
            _ => Failure::temporary(
                Code::UNAVAILABLE,
                format_args!("{error}; check the address, and that the node is running"),
            ),
        })?;
        tune(&*io, config);
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            return tls.connect(address, io).await;
        }
        Ok(io)
    }

    async fn open_stream(&self, address: &str) -> io::Result<Box<dyn Io>> {
        match &self.custom {
            Some(dial) => dial(address.to_owned()).await,
            None => socket::open(address).await,
        }
    }

    fn has_tls(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }
}

/// Dials, starts the driver, and waits for the peer's HELLO. `changed` hears when the connection
/// stops taking calls, and when it ends.
pub(super) async fn connect(
    shared: &Arc<Shared>,
    address: &str,
    changed: &Arc<Notify>,
) -> Result<Arc<ConnectionHandle>, Failure> {
    let patience = shared.config.connect_timeout;
    shared.counters.connections_total.add(1);
    #[cfg(feature = "metrics")]
    shared.sampler.keep_running();
    let connected = timeout(patience, handshake(shared, address, changed)).await.unwrap_or_else(|_| {
        let message = format_args!(
            "no answer within {patience:?}; check the address, and that a shardwire node runs there"
        );
        Err(Failure::temporary(Code::UNAVAILABLE, message))
    });
    connected.map_err(|failure| {
        shared.counters.handshakes_failed_total.add(1);
        tracing::debug!(address, %failure, "dial failed");
        failure.with_context(format_args!("cannot connect to {address}")).with_never_ran(true)
    })
}

async fn handshake(
    shared: &Arc<Shared>,
    address: &str,
    changed: &Arc<Notify>,
) -> Result<Arc<ConnectionHandle>, Failure> {
    if lock(&shared.connections).is_none() {
        return Err(client_closed());
    }
    let (budget, bytes) = (&shared.config.budget, connection_bytes(shared.dialer.has_tls()));
    let seat = Roster::of(budget).seat(budget, bytes).await;
    let seat = seat.map_err(|trip| Failure::tripped("a connection", &trip))?;
    let io = shared.dialer.open(address, &shared.config).await?;

    let connection =
        CallerConnection::new(shared.config.clone(), shared.counters.clone(), changed.clone());
    let key =
        lock(&shared.connections).as_mut().ok_or_else(client_closed)?.insert(connection.clone());
    shared.counters.connections.add(1);
    let span = tracing::debug_span!(parent: None, "connection", to = address);
    seat.establish(Arc::downgrade(&connection) as _);
    seat.spawn(Role::Caller, |seat| {
        let task =
            CallerTask { shared: shared.clone(), connection: connection.clone(), key, _seat: seat };
        shared.drivers.spawn(task.run(io).instrument(span)).abort_handle()
    });
    ConnectionHandle::after_handshake(connection, address).await
}

/// A connection's task. If its runtime shuts down, the calls learn of it.
struct CallerTask {
    shared: Arc<Shared>,
    connection: Arc<CallerConnection>,
    key: usize,
    _seat: Seat,
}

impl CallerTask {
    async fn run(self, io: Box<dyn Io>) {
        let (connection, config) = (&*self.connection, &self.shared.config);
        let expiry = match expiry::is_wanted(config) {
            true => Either::Left(Box::pin(expiry::watch(connection, config))),
            false => Either::Right(pending()),
        };
        let driving = pin!(driver::run(connection, io));
        let reason = select(driving, expiry).await.factor_first().0.failure;
        match reason.code() {
            Code::CORRUPT | Code::PROTOCOL => tracing::warn!(%reason, "connection closed"),
            _ => tracing::debug!(%reason, "connection closed"),
        }
    }
}

impl Drop for CallerTask {
    fn drop(&mut self) {
        self.connection
            .drive(None, |connection| connection.handle_lost(lost("its task has ended")));
        if let Some(connections) = &mut *lock(&self.shared.connections) {
            connections.remove(self.key);
        }
        self.shared.counters.connections.decrement();
    }
}
