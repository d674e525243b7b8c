//! An accepted connection behind its lock, with the means to reach the handlers that run on it.

use std::mem;
use std::pin::pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::{Poll, Waker};

use tokio::sync::Notify;

use super::context::CallState;
use super::handler::Task;
use super::{Peer, Shared};
use crate::connection::{Answerer, AnswererEvent, Connection, IdMap};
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
    /// Calls whose handlers ended while `state` was locked, and whether there may be any.
    ended: Mutex<Vec<u64>>,
    has_ended: AtomicBool,
    is_evicted: AtomicBool,
    /// A copy of what the state machine says, so that a handler can look without the lock.
    send_queue_is_full: AtomicBool,
    send_queue_has_room: Notify,
}

struct State {
    connection: Connection<Answerer>,
    handlers: IdMap<Handler>,
    driver: Option<Waker>,
}

struct Handler {
    call: Weak<CallState>,
    waiting_for_room: Option<Waker>,
}

/// What the connection's events call for once its lock is released.
#[derive(Default)]
struct Errands {
    cancelled: Vec<Arc<CallState>>,
    started: Vec<Task>,
    wakers: Vec<Waker>,
}

impl Inbound {
    pub(super) fn new(server: Arc<Shared>, address: String) -> Self {
        let mut connection = Connection::listen(server.config.clone(), now());
        if server.setup.choose_budget.is_some() {
            connection.let_charges_move();
        }
        Self {
            server,
            address,
            peer: OnceLock::new(),
            #[cfg(feature = "tls")]
            certificates: OnceLock::new(),
            id: AtomicU64::new(0),
            state: Mutex::new(State { connection, handlers: IdMap::default(), driver: None }),
            ended: Mutex::default(),
            has_ended: AtomicBool::new(false),
            is_evicted: AtomicBool::new(false),
            send_queue_is_full: AtomicBool::new(false),
            send_queue_has_room: Notify::new(),
        }
    }

    pub(super) fn set_id(&self, id: u64) {
        self.id.store(id, Relaxed);
    }

    pub(super) fn drain(self: &Arc<Self>) {
        self.with_state(true, |state| state.connection.drain());
    }

    /// Closes the connection unless that would interrupt a call, and then returns whether there is
    /// a GOODBYE to write.
    pub(super) fn evict_if_idle(self: &Arc<Self>) -> Option<bool> {
        self.with_state(true, |State { connection, .. }| {
            connection.is_idle().then(|| {
                let was_open = connection.close_reason().is_none();
                let message = "the node closed an idle connection to make room";
                self.is_evicted.store(true, Relaxed);
                connection.close(Failure::temporary(Code::DRAINING, message));
                was_open
            })
        })
    }

    /// Waits until the replies that are queued leave room for another handler's.
    pub(super) async fn send_queue_room(self: Arc<Self>) {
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
        CallState { id: call, cancellation, .. }: &CallState,
        message: &mut Option<(Kind, Payload)>,
    ) -> Poll<bool> {
        let (call, is_reply) = (*call, matches!(message, Some((Kind::Reply, _))));
        self.with_state(true, |state| {
            // Checked under the lock, so that a late chunk never takes the place of the reply's waker.
            let is_wanted = is_reply || !cancellation.is_set();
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
            if let Some(handler) = state.handlers.get_mut(call) {
                register(&mut handler.waiting_for_room, Some(waker));
            }
            Poll::Pending
        })
    }

    pub(super) fn fail(self: &Arc<Self>, call: u64, failure: &Failure, never_ran: bool) {
        self.with_state(true, |state| state.connection.fail(call, failure, never_ran));
    }

    /// The last handle to a call is gone.
    ///
    /// This cannot wait for the lock, which this very thread may hold: the handle may have been in
    /// the owner of some `Bytes` that the connection has just thrown away.
    pub(super) fn handler_ended(&self, call: u64) {
        if let Ok(mut state) = self.state.try_lock() {
            return state.forget_handler(call);
        }
        lock(&self.ended).push(call);
        self.has_ended.store(true, SeqCst);
    }

    fn with_state<T>(self: &Arc<Self>, wake_driver: bool, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        if self.has_ended.load(SeqCst) {
            self.has_ended.store(false, SeqCst);
            let ended = mem::take(&mut *lock(&self.ended));
            ended.into_iter().for_each(|call| state.forget_handler(call));
        }
        // A driver that has left no waker is running, or about to.
        let deadline =
            (wake_driver && state.driver.is_some()).then(|| state.connection.first_call_timeout());
        let result = work(&mut state);

        let errands = state.connection.has_events().then(|| self.take_errands(&mut state));
        let connection = &state.connection;
        let has_work = deadline.is_some_and(|deadline| {
            connection.has_output()
                || connection.close_reason().is_some()
                || connection.first_call_timeout() != deadline
        });
        let is_full = connection.is_send_queue_full();
        let was_full = self.send_queue_is_full.load(Relaxed);
        if is_full != was_full {
            self.send_queue_is_full.store(is_full, SeqCst);
        }
        let driver = state.driver.take_if(|_| has_work);
        drop(state);

        if let Some(errands) = errands {
            self.run_errands(errands);
        }
        if let Some(driver) = driver {
            driver.wake();
        }
        if was_full && !is_full {
            self.send_queue_has_room.notify_waiters();
        }
        result
    }

    fn take_errands(self: &Arc<Self>, state: &mut State) -> Errands {
        let events = state.connection.take_events();
        let mut errands = Errands::default();
        let mut left = events.len();
        for event in events {
            left -= 1;
            let (call, is_cancelled) = match event {
                AnswererEvent::Request(incoming) => {
                    let task = Task::new(self, incoming);
                    let handler =
                        Handler { call: Arc::downgrade(&task.call.0), waiting_for_room: None };
                    state.handlers.insert(task.call.0.id, handler);
                    errands.started.reserve_exact(left + 1);
                    errands.started.push(task);
                    continue;
                }
                AnswererEvent::Cancelled(call) => (call, true),
                AnswererEvent::Room(call) => (call, false),
            };
            if let Some(handler) = state.handlers.get_mut(call) {
                errands.wakers.extend(handler.waiting_for_room.take());
                errands.cancelled.extend(is_cancelled.then(|| handler.call.upgrade()).flatten());
            }
        }
        errands
    }

    fn run_errands(&self, Errands { cancelled, started, wakers }: Errands) {
        // Cancelling comes first: a call must be seen as cancelled by every call that follows it.
        for call in cancelled {
            self.server.counters.calls_cancelled_total.add(1);
            call.cancellation.set();
        }
        started.into_iter().for_each(Task::spawn);
        wakers.into_iter().for_each(Waker::wake);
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

impl State {
    fn forget_handler(&mut self, call: u64) {
        self.connection.handler_ended();
        self.handlers.remove(call);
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
