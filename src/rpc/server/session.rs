//! The life of one accepted connection: finding room for it, its handshake, and its end.

use std::sync::Arc;

use tracing::Instrument;

use super::Shared;
use super::inbound::Inbound;
use super::registry::Spare;
use crate::breaker::{Class, Reservation, Trip};
use crate::failure::{Code, Failure};
use crate::rpc::connection_bytes;
use crate::rpc::driver::{self, Endpoint, Io, lost};

pub(super) async fn start(shared: &Arc<Shared>, io: Box<dyn Io>, address: String) {
    let charge = match find_room(shared).await {
        Ok(charge) => charge,
        Err(trip) => {
            shared.counters.handshakes_failed_total.add(1);
            let reason = trip.describe("it");
            return shared.warnings.warn("full", format_args!("turned {address} away: {reason}"));
        }
    };
    let span = tracing::debug_span!(parent: None, "connection", from = address);
    let inbound = Arc::new(Inbound::new(shared.clone(), address));
    let Some(id) = shared.registry.insert(inbound.clone(), charge) else { return };
    inbound.set_id(id);
    shared.counters.connections.add(1);
    shared.counters.connections_total.add(1);
    let task = shared.tasks.spawn(Session { inbound, id }.run(io).instrument(span));
    shared.registry.set_task(id, task);
}

async fn find_room(shared: &Shared) -> Result<Reservation, Trip> {
    #[cfg(feature = "tls")]
    let bytes = connection_bytes(shared.setup.tls.is_some());
    #[cfg(not(feature = "tls"))]
    let bytes = connection_bytes(false);
    let budget = &shared.config.budget;
    if let Ok(charge) = budget.reserve(Class::Connection, bytes, 0) {
        return Ok(charge);
    }
    match shared.registry.evict(Spare::Nobody).await {
        Some(inherited) => Ok(inherited),
        None => budget.reserve(Class::LastConnection, bytes, 0),
    }
}

/// A connection's task. However it ends, the handlers are cancelled and the charge is freed.
struct Session {
    inbound: Arc<Inbound>,
    id: u64,
}

impl Session {
    async fn run(self, io: Box<dyn Io>) {
        let reason = match self.secure(io).await {
            Ok(io) => driver::run(&self.inbound, io).await,
            Err(failure) => failure,
        };
        let address = &self.inbound.address;
        let kind = match reason.code() {
            _ if reason.is_remote() => None,
            Code::INCOMPATIBLE => Some(reason.detail("stranger").unwrap_or("incompatible")),
            Code::CORRUPT => Some("corrupt"),
            Code::PROTOCOL => Some("protocol"),
            Code::DENIED => Some("denied"),
            _ => None,
        };
        let message = format_args!("closed the connection from {address}: {reason}");
        match kind {
            Some(kind) => self.inbound.server.warnings.warn(kind, message),
            None => tracing::debug!("{message}"),
        }
    }

    #[cfg(feature = "tls")]
    async fn secure(&self, io: Box<dyn Io>) -> Result<Box<dyn Io>, Failure> {
        let server = &self.inbound.server;
        let Some(config) = server.setup.tls.clone() else { return Ok(io) };
        let accepting = Box::pin(crate::rpc::tls::accept(config, io));
        let accepting = tokio::time::timeout(server.config.connect_timeout, accepting);
        let Some(Ok(accepted)) = Box::pin(server.stopping.run_until_cancelled(accepting)).await
        else {
            return Err(lost("the TLS handshake did not finish in time"));
        };
        let (io, certificates) = accepted?;
        self.inbound.certificates.get_or_init(|| certificates);
        Ok(io)
    }

    #[cfg(not(feature = "tls"))]
    async fn secure(&self, io: Box<dyn Io>) -> Result<Box<dyn Io>, Failure> {
        Ok(io)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.inbound.drive(None, |connection| connection.handle_lost(lost("its task has ended")));
        let server = &self.inbound.server;
        if self.inbound.peer.get().is_none() {
            server.counters.handshakes_failed_total.add(1);
        }
        server.counters.connections.decrement();
        server.registry.remove(self.id);
    }
}
