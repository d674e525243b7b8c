//! The life of one accepted connection: finding room for it, its handshake, and its end.

use std::sync::Arc;
use std::task::Waker;

use tracing::Instrument;

use super::connection::ListenerConnection;
use super::handler::HandlerTask;
use super::hooks::notify_observers_of_refusals;
use super::shared::Shared;
use crate::connection::{Cause, Close, Connection, Listener};
use crate::failure::{Code, Failure};
use crate::role::Role;
use crate::rpc::driver::{self, Endpoint};
use crate::rpc::io::{Io, lost, tune};
use crate::rpc::roster::{Roster, Seat};
use crate::rpc::stats::Counters;
use crate::rpc::{Peer, connection_bytes};

pub(super) async fn start(shared: &Arc<Shared>, io: Box<dyn Io>, address: String) {
    let Shared { config, counters, setup, .. } = &**shared;
    tune(&*io, config);
    #[cfg(feature = "metrics")]
    shared.sampler.keep_running();
    let bytes = connection_bytes(setup.has_tls());
    let seat = match Roster::of(&config.budget).seat(&config.budget, bytes).await {
        Ok(seat) => seat,
        Err(trip) => {
            counters.handshakes_failed_total.add(1);
            let reason = trip.describe("it");
            return shared.warnings.warn("full", format_args!("turned {address} away: {reason}"));
        }
    };
    let span = tracing::debug_span!(parent: None, "connection", from = address);
    let connection = ListenerConnection::new(
        config.clone(),
        counters.clone(),
        setup.clone(),
        shared.draining.clone(),
    );
    let Some(id) = shared.registry.insert(connection.clone()) else { return };
    counters.connections.add(1);
    counters.connections_total.add(1);
    seat.spawn(Role::Listener, |seat| {
        let task = ListenerTask {
            server: shared.clone(),
            connection,
            id,
            seat,
            address,
            #[cfg(feature = "tls")]
            certificates: Vec::new(),
        };
        let task = shared.tasks.spawn(task.run(io).instrument(span)).abort_handle();
        shared.registry.set_task(id, task.clone());
        task
    });
}

/// A connection's task. However it ends, the handlers are cancelled and the charge is freed.
struct ListenerTask {
    server: Arc<Shared>,
    connection: Arc<ListenerConnection>,
    id: u64,
    seat: Seat,
    address: String,
    #[cfg(feature = "tls")]
    certificates: Vec<crate::rpc::tls::CertificateDer<'static>>,
}

impl ListenerTask {
    async fn run(mut self, io: Box<dyn Io>) {
        let Close { cause, failure } = match self.secure(io).await {
            Ok(io) => driver::run(&self, io).await,
            Err(close) => close,
        };
        let kind = match (cause, failure.code()) {
            (Cause::PeerLeft, _) => None,
            (Cause::Stranger(stranger), _) => Some(stranger.to_string()),
            (_, code @ (Code::INCOMPATIBLE | Code::CORRUPT | Code::PROTOCOL | Code::DENIED)) => {
                Some(code.to_string())
            }
            _ => None,
        };
        let message = format_args!("closed the connection from {}: {failure}", self.address);
        match kind {
            Some(kind) => self.server.warnings.warn(&kind, message),
            None => tracing::debug!("{message}"),
        }
    }

    #[cfg(feature = "tls")]
    async fn secure(&mut self, io: Box<dyn Io>) -> Result<Box<dyn Io>, Close> {
        let server = &self.server;
        let Some(config) = server.setup.tls.clone() else { return Ok(io) };
        let accepting = Box::pin(crate::rpc::tls::accept(config, io));
        let accepting = tokio::time::timeout(server.config.connect_timeout, accepting);
        let Some(Ok(accepted)) = Box::pin(server.stopping.run_until_cancelled(accepting)).await
        else {
            return Err(lost("the TLS handshake did not finish in time").into());
        };
        let (io, certificates) = accepted?;
        self.certificates = certificates;
        Ok(io)
    }

    #[cfg(not(feature = "tls"))]
    async fn secure(&mut self, io: Box<dyn Io>) -> Result<Box<dyn Io>, Close> {
        Ok(io)
    }

    /// Lets the user's hook decide on a peer whose HELLO is agreeable.
    fn greet(&self, peer: Peer) {
        #[cfg(feature = "tls")]
        let peer = peer.with_certificates(self.certificates.clone());
        let verdict: Result<(), Failure> =
            self.server.setup.admit.as_ref().map_or(Ok(()), |admit| admit(&peer));
        if let Err(refusal) = verdict {
            return self.connection.update(|connection| connection.close(refusal));
        }
        tracing::debug!(node = ?peer.node(), versions = %peer.versions(), "connected");
        self.connection.peer.get_or_init(|| peer);
        self.seat.establish(Arc::downgrade(&self.connection) as _);
        self.connection.update(Connection::accept);
    }
}

impl Endpoint for ListenerTask {
    type Side = Listener;

    fn drive<T>(
        &self,
        driver: Option<&Waker>,
        work: impl FnOnce(&mut Connection<Listener>) -> T,
    ) -> T {
        let mut refusals = Vec::new();
        let work = |connection: &mut Connection<Listener>| {
            let result = work(connection);
            if !self.server.setup.observers.is_empty() {
                refusals = connection.take_observed_refusals();
            }
            let terms = connection.terms().filter(|_| connection.awaits_accept());
            (result, terms.map(|terms| (terms.peer_node.clone(), terms.versions)))
        };
        let ((result, hello), tasks) = self.connection.drive(driver, work, |incoming| {
            let task = HandlerTask::new(&self.server.setup, &self.connection, incoming);
            (Arc::downgrade(&task.call.0) as _, task)
        });
        // The tasks are spawned only after the lock is released. By then, the calls that were
        // cancelled in the same read have been told, which every later call must be able to see.
        tasks.into_iter().for_each(|task| task.spawn(&self.server.setup.running_to_end));
        if !refusals.is_empty() {
            notify_observers_of_refusals(&self.server.setup, &self.connection, &refusals);
        }
        if let Some((node, versions)) = hello {
            self.greet(Peer::new(self.address.clone(), node, versions));
        }
        result
    }

    fn counters(&self) -> &Counters {
        &self.connection.counters
    }
}

impl Drop for ListenerTask {
    fn drop(&mut self) {
        self.connection.update(|connection| connection.handle_lost(lost("its task has ended")));
        if self.connection.peer.get().is_none() {
            self.server.counters.handshakes_failed_total.add(1);
        }
        self.server.counters.connections.decrement();
        self.server.registry.remove(self.id);
    }
}
