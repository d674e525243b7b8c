//! An accepted connection behind its lock, with the means to reach the handlers that run on it.

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::task::{Poll, Waker};

use tokio::runtime::Handle;

use super::cancellation::{Cancellable, Cancellation};
use crate::breaker::Trip;
use crate::connection::{
    Actions, Answerer, AnswererEvent, Cause, Config, Connection, IdMap, Incoming, Key,
    MESSAGE_BYTES,
};
use crate::failure::Failure;
use crate::frame::{Flags, Kind};
use crate::rpc::driver::register;
use crate::rpc::roster::{Idle, Member, Parting, evict_if_idle};
use crate::rpc::stats::Counters;
use crate::rpc::{Peer, now};
use crate::send_budget::{
    Account, Clock, Order, Owner, PeerState, Room, SendBudget, TICK, Terms, Want,
};
use crate::util::lock;
use crate::wire::Payload;

/// A reply or a failure of up to this length is paid for by its call, and needs no room.
const FREE_ANSWER_BYTES: usize = 512;

pub(super) struct Inbound {
    pub config: Arc<Config>,
    pub counters: Arc<Counters>,
    /// Set once the peer is admitted, which is before any call.
    pub peer: OnceLock<Peer>,
    account: Account,
    /// The connection's, for a producer that has a thread of its own.
    runtime: Handle,
    state: Mutex<State>,
    /// Calls whose handlers ended while `state` was locked, and whether there may be any.
    ended: Mutex<Vec<Key>>,
    has_ended: AtomicBool,
}

struct State {
    connection: Connection<Answerer>,
    handlers: IdMap<Key, Handler>,
    driver: Option<Waker>,
    /// What the send budget was last told of the peer.
    peer: PeerState,
}

struct Handler {
    call: Weak<dyn Cancellable>,
    /// Who waits for the call's own queue or credit.
    sender: Option<Waker>,
    /// The room for the call's next answer.
    claim: Option<Room>,
}

/// Which call is meant, and on what terms it answers.
#[derive(Clone, Copy)]
pub(super) struct Answering {
    pub key: Key,
    pub terms: Terms,
}

/// A chunk or a reply that has been made, and is not yet with the connection.
pub(super) struct Answer {
    kind: Kind,
    payload: Payload,
    room: Option<Room>,
    /// Whether it stands behind a chunk that waits for credit, and so does that itself.
    is_blocked: bool,
}

impl Answer {
    pub(super) fn new(kind: Kind, mut payload: Payload) -> Self {
        payload.trim();
        Self { kind, payload, room: None, is_blocked: false }
    }

    /// What it counts for in the send budget, and in an estimate.
    pub(super) fn cost(&self) -> usize {
        self.payload.len() + if self.kind == Kind::Chunk { MESSAGE_BYTES } else { 0 }
    }

    fn set_blocked(&mut self, key: Key, is_blocked: bool) {
        match (&self.room, mem::replace(&mut self.is_blocked, is_blocked), is_blocked) {
            (Some(room), false, true) => room.block(key.0, true),
            (Some(room), true, false) => room.unblock(),
            _ => {}
        }
    }

    fn lacks_room(&self) -> bool {
        self.room.is_none() && (self.kind == Kind::Chunk || self.cost() > FREE_ANSWER_BYTES)
    }
}

impl Inbound {
    pub(super) fn new(
        config: Arc<Config>,
        counters: Arc<Counters>,
        actions: Arc<dyn Actions>,
        send_budget: &SendBudget,
    ) -> Arc<Self> {
        let connection = Connection::listen(config.clone(), actions, now());
        let state = State {
            connection,
            handlers: IdMap::default(),
            driver: None,
            peer: PeerState::default(),
        };
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            config,
            counters,
            peer: OnceLock::new(),
            account: send_budget.open_account(this.clone()),
            runtime: Handle::current(),
            state: Mutex::new(state),
            ended: Mutex::default(),
            has_ended: AtomicBool::new(false),
        })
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
                state.handlers.insert(key, Handler { call, sender: None, claim: None });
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

    /// Claims the room in `want`, if anything is there, and waits for the call's claim. Gives
    /// `false` if the call has ended, and fails if it has not started and may not wait.
    pub(super) fn poll_claim(
        &self,
        waker: &Waker,
        key: Key,
        want: &mut Option<Want>,
    ) -> Poll<Result<bool, Trip>> {
        let claimed = self.update_state(|State { connection, handlers, .. }| {
            let handler = handlers.get_mut(key).filter(|_| connection.has_room(key).is_some());
            let Some(Handler { claim, .. }) = handler else { return Poll::Ready(Ok(false)) };
            if let Some(want) = want.take() {
                let has_credit = has_credit(connection, key, want.bytes);
                *claim = Some(self.account.claim(claim.take(), want, has_credit)?);
            }
            claim.as_ref().map_or(Poll::Ready(()), |claim| claim.poll(waker)).map(|()| Ok(true))
        });
        if claimed.is_pending()
            && let Some(clock) = self.account.clock()
        {
            Handle::try_current().as_ref().unwrap_or(&self.runtime).spawn(run_clock(clock));
        }
        claimed
    }

    /// Once the call's own queue and credit allow, sends what is in `answer`, if anything. Gives
    /// `false` if the call has ended, as it has if a hard send budget has no room for the answer.
    pub(super) fn poll_send(
        &self,
        waker: &Waker,
        Answering { key, terms }: Answering,
        cancellation: &Cancellation,
        answer: &mut Option<Answer>,
    ) -> Poll<bool> {
        let is_reply = matches!(answer, Some(Answer { kind: Kind::Reply, .. }));
        self.update_state(|State { connection, handlers, .. }| {
            // Checked under the lock, so that a late chunk never takes the place of the reply's waker.
            let is_wanted = is_reply || !cancellation.is_set();
            let (Some(may_send), Some(handler)) =
                (connection.has_room(key).filter(|_| is_wanted), handlers.get_mut(key))
            else {
                return Poll::Ready(false);
            };
            if let Some(answer) = answer {
                let claim = handler.claim.take();
                if answer.lacks_room() {
                    match self.account.hold(claim, terms, answer.cost()) {
                        Ok(room) => answer.room = Some(room),
                        Err(trip) => {
                            let what = format_args!("an answer to {:?}", terms.action);
                            connection.interrupt(key, &Failure::tripped(what, &trip));
                            return Poll::Ready(false);
                        }
                    }
                }
                answer.set_blocked(key, !may_send && connection.waits_for_credit(key));
            }
            if !may_send {
                register(&mut handler.sender, Some(waker));
                return Poll::Pending;
            }
            if let Some(Answer { kind, payload, room, .. }) = answer.take() {
                connection.send(now(), key, kind, payload, room);
            }
            Poll::Ready(true)
        })
    }

    /// Ends a call with a failure. One that a hard send budget has no room for is cut short.
    pub(super) fn fail(&self, call: Answering, mut failure: Failure, flags: Flags) {
        self.update_state(|State { connection, handlers, .. }| {
            let claim = handlers.get_mut(call.key).and_then(|handler| handler.claim.take());
            if connection.has_room(call.key).is_none() {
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
        let peer = state.connection.peer_state();
        if peer != mem::replace(&mut state.peer, peer) {
            self.account.set_peer(peer);
        }
        if !state.connection.has_events() {
            return;
        }
        let (mut cancelled, mut wakers) = (Vec::new(), Vec::new());
        let State { connection, handlers, .. } = &mut *state;
        for event in connection.take_events() {
            let (key, counter) = match event {
                AnswererEvent::Room(key) => (key, None),
                AnswererEvent::Cancelled(key) => (key, Some(&self.counters.calls_cancelled_total)),
                AnswererEvent::Failed(key) => (key, Some(&self.counters.calls_failed_total)),
            };
            counter.inspect(|counter| counter.add(1));
            let Some(handler) = handlers.get_mut(key) else { continue };
            wakers.extend(handler.sender.take());
            if counter.is_some() {
                handler.claim = None;
                cancelled.extend(handler.call.upgrade());
            } else if let Some(claim) = &handler.claim {
                claim.note_credit(|bytes| has_credit(connection, key, bytes));
            }
        }
        drop(state);
        for call in cancelled {
            call.cancellation().set();
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Member for Inbound {
    fn idle(&self) -> Option<Idle> {
        self.update(|connection| Idle::of(connection))
    }

    fn evict(&self) -> Option<Parting> {
        self.update(evict_if_idle)
    }
}

impl Owner for Inbound {
    fn obey(&self, order: Order) {
        let failure =
            |what: &str, trip| Failure::tripped("what waits for room", trip).with_context(what);
        self.update(|connection| match &order {
            &Order::Ping(token) => connection.ping(token),
            Order::DropAnswer { call, trip } if connection.waits_for_credit(Key(*call)) => {
                let what = "the node dropped an answer that was not being read";
                connection.interrupt(Key(*call), &failure(what, trip));
            }
            Order::Close(trip) if connection.peer_state().has_stopped_reading => {
                let what = "the node closed a connection whose answers were not being read";
                connection.close(Cause::Evicted.with(failure(what, trip)));
            }
            Order::DropAnswer { .. } | Order::Close(_) => {}
        });
    }
}

impl State {
    fn forget_handler(&mut self, key: Key) {
        self.connection.handler_ended();
        self.handlers.remove(key);
    }
}

/// Whether the call's credit covers an answer of about this cost.
fn has_credit(connection: &Connection<Answerer>, key: Key, cost: usize) -> bool {
    connection.has_credit_for(key, cost.saturating_sub(MESSAGE_BYTES))
}

async fn run_clock(mut clock: Clock) {
    loop {
        tokio::time::sleep(TICK).await;
        if !clock.tick() {
            return;
        }
    }
}
