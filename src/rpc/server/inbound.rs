//! An accepted connection behind its lock, with the means to reach the handlers that run on it.

use std::mem;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::task::{Poll, Waker};

use tokio::sync::Notify;

use super::cancellation::{Cancellable, Cancellation};
use crate::connection::{
    Actions, Answerer, AnswererEvent, Config, Connection, IdMap, Incoming, Key,
};
use crate::frame::Kind;
use crate::rpc::driver::register;
use crate::rpc::stats::Counters;
use crate::rpc::{Peer, now};
use crate::util::lock;
use crate::wire::Payload;

pub(super) struct Inbound {
    pub config: Arc<Config>,
    pub counters: Arc<Counters>,
    /// Set once the peer is admitted, which is before any call.
    pub peer: OnceLock<Peer>,
    state: Mutex<State>,
    /// Calls whose handlers ended while `state` was locked, and whether there may be any.
    ended: Mutex<Vec<Key>>,
    has_ended: AtomicBool,
    /// A copy of what the state machine says, so that a handler can look without the lock.
    send_queue_is_full: AtomicBool,
    send_queue_has_room: Notify,
}

struct State {
    connection: Connection<Answerer>,
    handlers: IdMap<Key, Handler>,
    driver: Option<Waker>,
}

struct Handler {
    call: Weak<dyn Cancellable>,
    waiting_for_room: Option<Waker>,
}

impl Inbound {
    pub(super) fn new(
        config: Arc<Config>,
        counters: Arc<Counters>,
        actions: Arc<dyn Actions>,
    ) -> Self {
        let connection = Connection::listen(config.clone(), actions, now());
        Self {
            config,
            counters,
            peer: OnceLock::new(),
            state: Mutex::new(State { connection, handlers: IdMap::default(), driver: None }),
            ended: Mutex::default(),
            has_ended: AtomicBool::new(false),
            send_queue_is_full: AtomicBool::new(false),
            send_queue_has_room: Notify::new(),
        }
    }

    /// Runs the driver's `work` under the lock. For each request that it brings, `prepare` makes the
    /// call, still under the lock, so that no cancellation can pass it by.
    pub(super) fn drive<T, Call>(
        &self,
        driver: Option<&Waker>,
        work: impl FnOnce(&mut Connection<Answerer>) -> T,
        mut prepare: impl FnMut(Incoming) -> (Weak<dyn Cancellable>, Call),
    ) -> (T, Vec<Call>) {
        let mut state = self.lock();
        register(&mut state.driver, driver);
        let result = work(&mut state.connection);
        self.counters.calls_refused(state.connection.take_refused());
        let mut calls = Vec::new();
        if state.connection.has_requests() {
            let requests = state.connection.take_requests();
            calls.reserve_exact(requests.len());
            for incoming in requests {
                let key = incoming.call;
                let (call, prepared) = prepare(incoming);
                state.handlers.insert(key, Handler { call, waiting_for_room: None });
                calls.push(prepared);
            }
        }
        self.unlock(state);
        (result, calls)
    }

    /// Runs anyone else's `work` under the lock, and wakes the driver if that gave it some.
    pub(super) fn update<T>(&self, work: impl FnOnce(&mut Connection<Answerer>) -> T) -> T {
        self.update_state(|state| work(&mut state.connection))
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
        &self,
        waker: &Waker,
        key: Key,
        cancellation: &Cancellation,
        message: &mut Option<(Kind, Payload)>,
    ) -> Poll<bool> {
        let is_reply = matches!(message, Some((Kind::Reply, _)));
        self.update_state(|state| {
            // Checked under the lock, so that a late chunk never takes the place of the reply's waker.
            let is_wanted = is_reply || !cancellation.is_set();
            match state.connection.has_room(key).filter(|_| is_wanted) {
                None => return Poll::Ready(false),
                Some(false) => {}
                Some(true) => {
                    if let Some((kind, payload)) = message.take() {
                        state.connection.send(now(), key, kind, payload);
                    }
                    return Poll::Ready(true);
                }
            }
            if let Some(handler) = state.handlers.get_mut(key) {
                register(&mut handler.waiting_for_room, Some(waker));
            }
            Poll::Pending
        })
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
        let is_full = state.connection.is_send_queue_full();
        if is_full != self.send_queue_is_full.load(Relaxed) {
            self.send_queue_is_full.store(is_full, SeqCst);
            self.send_queue_has_room.notify_waiters();
        }
        if !state.connection.has_events() {
            return;
        }
        let (mut cancelled, mut wakers) = (Vec::new(), Vec::new());
        for event in state.connection.take_events() {
            let (key, counter) = match event {
                AnswererEvent::Room(key) => (key, None),
                AnswererEvent::Cancelled(key) => (key, Some(&self.counters.calls_cancelled_total)),
                AnswererEvent::Failed(key) => (key, Some(&self.counters.calls_failed_total)),
            };
            counter.inspect(|counter| counter.add(1));
            let Some(handler) = state.handlers.get_mut(key) else { continue };
            wakers.extend(handler.waiting_for_room.take());
            if counter.is_some() {
                cancelled.extend(handler.call.upgrade());
            }
        }
        drop(state);
        for call in cancelled {
            call.cancellation().set();
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl State {
    fn forget_handler(&mut self, key: Key) {
        self.connection.handler_ended();
        self.handlers.remove(key);
    }
}
