//! An accepted connection behind its lock, with the means to reach the handlers that run on it.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Poll, Waker};

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{Peer, Shared, handler};
use crate::connection::{Answerer, AnswererEvent, Connection};
use crate::failure::{Code, Failure};
use crate::frame::Kind;
use crate::rpc::driver::{Endpoint, register};
use crate::rpc::now;
use crate::rpc::stats::Counters;
use crate::util::lock;
use crate::wire::Payload;

pub(super) struct Inbound {
    pub server: Arc<Shared>,
    pub address: String,
    /// Set once the peer is admitted, which is before any call.
    pub peer: OnceLock<Peer>,
    #[cfg(feature = "tls")]
    pub certificates: OnceLock<Vec<crate::rpc::tls::CertificateDer<'static>>>,
    id: AtomicU64,
    state: Mutex<State>,
    is_evicted: AtomicBool,
    /// A copy of what the state machine says, so that a handler can look without the lock.
    send_queue_is_full: AtomicBool,
    send_queue_has_room: Notify,
}

struct State {
    connection: Connection<Answerer>,
    handlers: BTreeMap<u64, Handler>,
    driver: Option<Waker>,
}

struct Handler {
    token: CancellationToken,
    waiting_for_room: Option<Waker>,
}

impl Inbound {
    pub(super) fn new(server: Arc<Shared>, address: String) -> Self {
        let connection = Connection::listen(server.config.clone(), now());
        Self {
            server,
            address,
            peer: OnceLock::new(),
            #[cfg(feature = "tls")]
            certificates: OnceLock::new(),
            id: AtomicU64::new(0),
            state: Mutex::new(State { connection, handlers: BTreeMap::new(), driver: None }),
            is_evicted: AtomicBool::new(false),
            send_queue_is_full: AtomicBool::new(false),
            send_queue_has_room: Notify::new(),
        }
    }

    pub(super) fn set_id(&self, id: u64) {
        self.id.store(id, Relaxed);
    }

    pub(super) fn is_idle(&self) -> bool {
        lock(&self.state).connection.is_idle()
    }

    pub(super) fn drain(self: &Arc<Self>) {
        self.with_state(true, |state| state.connection.drain());
    }

    /// Returns whether there is a GOODBYE to write.
    pub(super) fn evict(self: &Arc<Self>) -> bool {
        self.is_evicted.store(true, Relaxed);
        let reason =
            Failure::temporary(Code::DRAINING, "the node closed an idle connection to make room");
        self.with_state(true, |state| {
            let was_open = state.connection.close_reason().is_none();
            state.connection.close(reason);
            was_open
        })
    }

    /// Waits until the replies that are queued leave room for another handler's.
    pub(super) async fn send_queue_room(&self) {
        while self.send_queue_is_full.load(SeqCst) {
            let room = pin!(self.send_queue_has_room.notified());
            if self.send_queue_is_full.load(SeqCst) {
                room.await;
            }
        }
    }

    pub(super) fn is_send_queue_full(&self) -> bool {
        self.send_queue_is_full.load(SeqCst)
    }

    /// Once the call has room, sends what is in `message`, if anything. Gives `false` if the call
    /// has ended.
    pub(super) fn poll_send(
        self: &Arc<Self>,
        waker: &Waker,
        call: u64,
        message: &mut Option<(Kind, Payload)>,
        unless: Option<&CancellationToken>,
    ) -> Poll<bool> {
        self.with_state(true, |state| {
            // Checked under the lock, so that a late chunk never takes the place of the reply's waker.
            let is_wanted = !unless.is_some_and(CancellationToken::is_cancelled);
            match state.connection.has_room(call).filter(|_| is_wanted) {
                None => return Poll::Ready(false),
                Some(false) => {}
                Some(true) => {
                    if let Some((kind, payload)) = message.take() {
                        state.connection.send(now(), call, kind, payload);
                    }
                    return Poll::Ready(true);
                }
            }
            if let Some(handler) = state.handlers.get_mut(&call) {
                register(&mut handler.waiting_for_room, Some(waker));
            }
            Poll::Pending
        })
    }

    pub(super) fn fail(self: &Arc<Self>, call: u64, failure: &Failure, never_ran: bool) {
        self.with_state(true, |state| state.connection.fail(call, failure, never_ran));
    }

    /// The last handle to a call is gone.
    pub(super) fn handler_ended(&self, call: u64) {
        let mut state = lock(&self.state);
        state.connection.handler_ended();
        let handler = state.handlers.remove(&call);
        drop(state);
        drop(handler);
    }

    fn with_state<T>(self: &Arc<Self>, wake_driver: bool, work: impl FnOnce(&mut State) -> T) -> T {
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let deadline = state.connection.first_call_timeout();
        let result = work(state);

        let events = state.connection.take_events();
        let (mut started, mut cancelled, mut wakers) = (Vec::new(), Vec::new(), Vec::new());
        for event in events {
            let (call, is_cancelled) = match event {
                AnswererEvent::Request(incoming) => {
                    let token = CancellationToken::new();
                    let handler = Handler { token: token.clone(), waiting_for_room: None };
                    state.handlers.insert(incoming.call, handler);
                    started.push((incoming, token));
                    continue;
                }
                AnswererEvent::Cancelled(call) => (call, true),
                AnswererEvent::Room(call) => (call, false),
            };
            if let Some(handler) = state.handlers.get_mut(&call) {
                wakers.extend(handler.waiting_for_room.take());
                cancelled.extend(is_cancelled.then(|| handler.token.clone()));
            }
        }
        let connection = &state.connection;
        let has_work = connection.has_output()
            || connection.close_reason().is_some()
            || connection.first_call_timeout() != deadline;
        let driver = state.driver.take_if(|_| wake_driver && has_work);
        let is_full = connection.is_send_queue_full();
        let was_full = self.send_queue_is_full.load(Relaxed);
        if is_full != was_full {
            self.send_queue_is_full.store(is_full, SeqCst);
        }
        drop(guard);

        // Cancelling comes first: a call must be seen as cancelled by every call that follows it.
        self.server.counters.calls_cancelled_total.add(cancelled.len());
        cancelled.iter().for_each(CancellationToken::cancel);
        started.into_iter().for_each(|(incoming, token)| handler::spawn(self, incoming, token));
        wakers.into_iter().chain(driver).for_each(Waker::wake);
        if was_full && !is_full {
            self.send_queue_has_room.notify_waiters();
        }
        result
    }

    /// Lets the user's hook decide on a peer whose HELLO is agreeable.
    fn greet(self: &Arc<Self>, peer: Peer) {
        #[cfg(feature = "tls")]
        let peer = {
            let mut peer = peer;
            peer.certificates = self.certificates.get().cloned().unwrap_or_default();
            peer
        };
        if let Some(Err(refusal)) = self.server.setup.admit.as_ref().map(|admit| admit(&peer)) {
            return self.with_state(false, |state| state.connection.close(refusal));
        }
        tracing::debug!(node = ?peer.node(), versions = %peer.versions(), "connected");
        self.peer.get_or_init(|| peer);
        self.server.registry.establish(self.id.load(Relaxed));
        self.with_state(false, |state| state.connection.accept());
    }
}

impl Endpoint for Arc<Inbound> {
    type Side = Answerer;

    fn drive<T>(
        &self,
        driver: Option<&Waker>,
        work: impl FnOnce(&mut Connection<Answerer>) -> T,
    ) -> T {
        let (result, greeted) = self.with_state(false, |state| {
            register(&mut state.driver, driver);
            let result = work(&mut state.connection);
            let terms = state.connection.terms().filter(|_| state.connection.awaits_accept());
            (result, terms.map(|terms| (terms.peer_node.clone(), terms.versions)))
        });
        if let Some((node, versions)) = greeted {
            self.greet(Peer::new(self.address.clone(), node, versions));
        }
        result
    }

    fn counters(&self) -> &Counters {
        &self.server.counters
    }

    fn is_evicted(&self) -> bool {
        self.is_evicted.load(Relaxed)
    }
}
