//! An accepted connection behind its lock, with the means to reach the handlers that run on it.

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::cancellation::{Cancellable, Cancellation};
use crate::breaker::Trip;
use crate::breaker::waiter::Waiter;
use crate::connection::{
    Actions, Config, Connection, IdMap, Incoming, Key, Listener, ListenerEvent, Received,
    SendStatus,
};
use crate::failure::Failure;
use crate::frame::{Flags, Kind};
use crate::role::Role;
use crate::rpc::driver::register;
use crate::rpc::receiving::RoomWait;
use crate::rpc::roster::{AfterEviction, Idle, Member, evict_if_idle};
use crate::rpc::sending::{self, Encoded, FREE_ANSWER_BYTES, SendState, Sendable, SendingCall};
use crate::rpc::stats::Counters;
use crate::rpc::{Peer, now};
use crate::send_budget::{Account, AccountOwner, Command, PeerReading, WantedClaim};
use crate::util::lock;

pub(super) struct ListenerConnection {
    pub config: Arc<Config>,
    pub counters: Arc<Counters>,
    /// Set once the peer is admitted, which is before any call.
    pub peer: OnceLock<Peer>,
    pub draining: CancellationToken,
    account: Account,
    /// The connection's runtime, which a sender or a reader borrows if it has a thread of its own.
    pub runtime: Handle,
    state: Mutex<State>,
    /// Calls whose handlers ended while `state` was locked, and whether there may be any.
    ended: Mutex<Vec<Key>>,
    has_ended: AtomicBool,
}

struct State {
    connection: Connection<Listener>,
    handlers: IdMap<Key, Handler>,
    driver: Option<Waker>,
    /// What the send budget was last told of the peer.
    peer: PeerReading,
}

struct Handler {
    call: Weak<dyn Cancellable>,
    send_state: SendState,
    /// Who waits for the caller's next message.
    reader: Option<Waker>,
}

pub(super) enum ReadError {
    NoRoom(Trip),
    CallEnded,
}

impl ListenerConnection {
    pub(super) fn new(
        config: Arc<Config>,
        counters: Arc<Counters>,
        actions: Arc<dyn Actions>,
        draining: CancellationToken,
    ) -> Arc<Self> {
        let connection = Connection::listen(config.clone(), actions, now());
        let state = State {
            connection,
            handlers: IdMap::default(),
            driver: None,
            peer: PeerReading::default(),
        };
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            account: config.shared_send_budget().open_account(this.clone(), Role::Listener),
            config,
            counters,
            peer: OnceLock::new(),
            draining,
            runtime: Handle::current(),
            state: Mutex::new(state),
            ended: Mutex::default(),
            has_ended: AtomicBool::new(false),
        })
    }

    /// Runs the driver's `work` under the lock. For each request that it brings, `prepare` makes the
    /// call, still under the lock, so that no cancellation can pass it by.
    pub(super) fn drive<T, Task>(
        &self,
        driver: Option<&Waker>,
        work: impl FnOnce(&mut Connection<Listener>) -> T,
        mut prepare: impl FnMut(Incoming) -> (Weak<dyn Cancellable>, Task),
    ) -> (T, Vec<Task>) {
        let mut state = self.lock();
        register(&mut state.driver, driver);
        let result = work(&mut state.connection);
        self.counters.calls_refused(state.connection.take_refused());
        self.counters.waited_for_credit(state.connection.take_credit_waits());
        let mut calls = Vec::new();
        if state.connection.has_requests() {
            let requests = state.connection.take_requests();
            calls.reserve_exact(requests.len());
            for incoming in requests {
                let key = incoming.call;
                let (call, prepared) = prepare(incoming);
                state
                    .handlers
                    .insert(key, Handler { call, send_state: SendState::default(), reader: None });
                calls.push(prepared);
            }
        }
        self.unlock(state);
        (result, calls)
    }

    /// Runs anyone else's `work` under the lock, and wakes the driver if that gave it some.
    pub(super) fn update<T>(&self, work: impl FnOnce(&mut Connection<Listener>) -> T) -> T {
        self.update_state(|state| work(&mut state.connection))
    }

    /// See [`SendState::poll_claim`].
    pub(super) fn poll_claim(
        &self,
        waker: &Waker,
        key: Key,
        want: &mut Option<WantedClaim>,
    ) -> Poll<Result<Sendable, Trip>> {
        let claimed = self.update_state(|State { connection, handlers, .. }| {
            let Some(handler) = handlers.get_mut(key) else {
                return Poll::Ready(Ok(Sendable::Stopped));
            };
            handler.send_state.poll_claim((connection, &self.account), waker, key, want)
        });
        if claimed.is_pending() {
            sending::run_budget_clock(&self.account, &self.runtime);
        }
        claimed
    }

    pub(super) fn release_claim(&self, key: Key) {
        self.update_state(|State { handlers, .. }| {
            handlers.get_mut(key).map(|handler| handler.send_state.release_claim())
        });
    }

    /// See [`SendState::poll_send`].
    pub(super) fn poll_send(
        &self,
        waker: &Waker,
        call: SendingCall,
        cancellation: &Cancellation,
        answer: &mut Option<Encoded>,
    ) -> Poll<Sendable> {
        let is_reply = matches!(answer, Some(Encoded { kind: Kind::Reply, .. }));
        self.update_state(|State { connection, handlers, .. }| {
            // Checked under the lock, so that a late chunk never takes the place of the reply's waker.
            let is_wanted = is_reply || !cancellation.is_set();
            let Some(handler) = handlers.get_mut(call.key).filter(|_| is_wanted) else {
                return Poll::Ready(Sendable::Stopped);
            };
            handler.send_state.poll_send((connection, &self.account), waker, call, answer)
        })
    }

    /// The caller's next message, or `None` at its END. If there is no room for it, this queues
    /// as the waiter that `begin` makes for so many bytes.
    pub(super) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        key: Key,
        room_wait: &mut RoomWait,
        begin: impl Fn(usize) -> Waiter,
    ) -> Poll<Result<Option<Bytes>, ReadError>> {
        loop {
            let received = self.update_state(|State { connection, handlers, .. }| {
                let received = connection.read(now, key);
                if let (Received::Pending | Received::Wants(_), Some(handler)) =
                    (&received, handlers.get_mut(key))
                {
                    register(&mut handler.reader, Some(cx.waker()));
                }
                received
            });
            let read = match received {
                Received::Wants(bytes) => {
                    let room = ready!(room_wait.poll(cx, &self.runtime, || begin(bytes)));
                    let room = room.map_err(ReadError::NoRoom)?;
                    self.update(|connection| connection.grant(now(), key, room));
                    continue;
                }
                Received::Pending => Poll::Pending,
                Received::Chunk(chunk) => Poll::Ready(Ok(Some(chunk))),
                Received::Reply(_) => Poll::Ready(Ok(None)),
                Received::Failed(_) => Poll::Ready(Err(ReadError::CallEnded)),
            };
            room_wait.give_up();
            return read;
        }
    }

    /// Ends a call with a failure. One that a hard send budget has no room for is cut short.
    pub(super) fn fail(&self, call: SendingCall, mut failure: Failure, flags: Flags) {
        self.update_state(|State { connection, handlers, .. }| {
            let claim =
                handlers.get_mut(call.key).and_then(|handler| handler.send_state.claim.take());
            if connection.send_status(call.key) == SendStatus::Closed {
                return;
            }
            let bytes = failure.sent_bytes();
            let room = (bytes > FREE_ANSWER_BYTES)
                .then(|| self.account.hold(claim, call.terms, bytes))
                .and_then(|room| room.inspect_err(|_| failure.abridge(FREE_ANSWER_BYTES)).ok());
            self.counters.call_failed(flags.contains(Flags::NEVER_RAN));
            connection.fail(call.key, &failure, flags, room);
        });
    }

    /// The last handle to a call is gone.
    ///
    /// This cannot wait for the lock, which this very thread may hold: the handle may have been in
    /// the owner of some `Bytes` that the connection has just thrown away.
    pub(super) fn handler_ended(&self, key: Key) {
        if let Ok(mut state) = self.state.try_lock() {
            return state.forget_handler(key);
        }
        lock(&self.ended).push(key);
        self.has_ended.store(true, SeqCst);
    }

    fn update_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        // A driver that has left no waker is running, or about to.
        let deadline = state.driver.is_some().then(|| state.connection.first_call_timeout());
        let result = work(&mut state);
        let connection = &state.connection;
        let has_work = deadline.is_some_and(|deadline| {
            connection.has_output()
                || connection.closed().is_some()
                || connection.first_call_timeout() != deadline
        });
        let driver = state.driver.take_if(|_| has_work);
        self.unlock(state);
        if let Some(driver) = driver {
            driver.wake();
        }
        result
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        if self.has_ended.load(SeqCst) {
            self.has_ended.store(false, SeqCst);
            let ended = mem::take(&mut *lock(&self.ended));
            ended.into_iter().for_each(|key| state.forget_handler(key));
        }
        state
    }

    /// Releases the lock, and only then tells the handlers what has happened under it.
    fn unlock(&self, mut state: MutexGuard<'_, State>) {
        let peer = state.connection.peer_reading();
        if peer != mem::replace(&mut state.peer, peer) {
            self.account.set_peer(peer);
        }
        if !state.connection.has_events() {
            return;
        }
        let (mut cancelled, mut wakers) = (Vec::new(), Vec::new());
        let State { connection, handlers, .. } = &mut *state;
        for event in connection.take_events() {
            let (key, end) = match event {
                ListenerEvent::Readable(key) => {
                    wakers.extend(handlers.get_mut(key).and_then(|handler| handler.reader.take()));
                    continue;
                }
                ListenerEvent::Room(key) => {
                    let handler = handlers.get_mut(key);
                    wakers.extend(handler.and_then(|it| it.send_state.update(connection, key)));
                    continue;
                }
                ListenerEvent::Cancelled(key) => {
                    self.counters.calls_cancelled_total.add(1);
                    (key, None)
                }
                ListenerEvent::Failed(key, failure) => {
                    self.counters.calls_failed_total.add(1);
                    (key, Some(failure))
                }
            };
            let Some(handler) = handlers.get_mut(key) else { continue };
            wakers.extend(handler.send_state.update(connection, key));
            wakers.extend(handler.reader.take());
            cancelled.extend(handler.call.upgrade().map(|call| (call, end)));
        }
        let closed = connection.closed().map(|close| close.failure.clone());
        drop(state);
        for (call, failure) in cancelled {
            call.cancel(failure.as_ref().or(closed.as_ref()));
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Member for ListenerConnection {
    fn idle(&self) -> Option<Idle> {
        self.update(|connection| Idle::of(connection))
    }

    fn evict(&self) -> Option<AfterEviction> {
        self.update(evict_if_idle)
    }
}

impl AccountOwner for ListenerConnection {
    fn handle_command(&self, command: Command) {
        self.update(|connection| sending::handle_command(connection, &command));
    }
}

impl State {
    fn forget_handler(&mut self, key: Key) {
        self.connection.handler_ended();
        self.handlers.remove(key);
    }
}
