//! A dialled connection behind its lock, with the wakers of those who wait on it.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::mem;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, Waker};
use std::time::Instant;

use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::client_closed;
use crate::connection::handshake::ConnectionTerms;
use crate::connection::{
    Caller, Config, Connection, ConnectionStatus, HandlerStart, IdMap, Key, PreparedCall, Received,
    SendStatus,
};
use crate::failure::{Code, Failure};
use crate::role::Role;
use crate::rpc::driver::{Endpoint, register};
use crate::rpc::roster::{AfterEviction, Idle, Member, evict_if_idle};
use crate::rpc::sending::{self, Encoded, SendState, Sendable, SendingCall};
use crate::rpc::stats::Counters;
use crate::rpc::{Peer, now};
use crate::send_budget::{self, Account, Command, PeerReading, WaitingRequests, WantedClaim};
use crate::util::lock;
use crate::wire::Versions;

pub(super) struct CallerConnection {
    state: Mutex<State>,
    counters: Arc<Counters>,
    /// Where its task runs.
    pub runtime: Handle,
    account: Account,
    /// Hears when the connection's standing changes.
    watchers: Arc<Notify>,
}

struct State {
    connection: Connection<Caller>,
    /// An entry for each call that has not been read to its end.
    readers: IdMap<Key, Option<Waker>>,
    /// An entry for each call whose caller may still send chunks.
    senders: BTreeMap<Key, Sender>,
    /// What the send budget was last told of the peer.
    peer: PeerReading,
    waiting_requests: WaitingRequests,
    awaits_hello: Option<Waker>,
    driver: Option<Waker>,
    /// How often the driver has been here.
    turns: u64,
    /// When a call first saw that the driver was woken for a request and has not run since.
    neglected_since: Option<Instant>,
    /// Whether its task was found not to run. It then takes no new calls.
    is_retired: bool,
    /// Whether the application has closed it, and so wants no request of it sent again.
    was_disconnected: bool,
    /// What the watchers last heard of.
    status: ConnectionStatus,
}

#[derive(Default)]
struct Sender {
    send_state: SendState,
    /// What ended the call. It is kept here too, since the call's reader takes it away.
    failure: Option<Failure>,
}

pub(super) struct DriverActivity {
    /// How many turns the driver has had.
    pub turns: u64,
    /// Present if the driver was woken for the call's request and has not begun it. It is the time
    /// at which any call first saw that.
    pub neglected_since: Option<Instant>,
}

/// Who takes the lock. The driver need not be woken for the work that it makes itself.
#[derive(PartialEq)]
enum LockHolder {
    Driver,
    Call,
}

impl CallerConnection {
    pub(super) fn new(
        config: Arc<Config>,
        counters: Arc<Counters>,
        watchers: Arc<Notify>,
    ) -> Arc<Self> {
        let connection = Connection::dial(config.clone(), now());
        let state = State {
            connection,
            readers: IdMap::default(),
            senders: BTreeMap::new(),
            peer: PeerReading::default(),
            waiting_requests: WaitingRequests::default(),
            awaits_hello: None,
            driver: None,
            turns: 0,
            neglected_since: None,
            is_retired: false,
            was_disconnected: false,
            status: ConnectionStatus::Greeting,
        };
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            state: Mutex::new(state),
            counters,
            runtime: Handle::current(),
            watchers,
            account: config.shared_send_budget().open_account(this.clone(), Role::Caller),
        })
    }

    pub(super) fn is_usable(&self) -> bool {
        let state = lock(&self.state);
        state.connection.is_usable() && !state.is_retired
    }

    /// Whether its requests that never ran belong on a new connection.
    pub(super) fn is_going_away(&self) -> bool {
        !self.is_usable() && !lock(&self.state).was_disconnected
    }

    pub(super) fn status(&self) -> ConnectionStatus {
        let state = lock(&self.state);
        if state.is_retired { ConnectionStatus::Retired } else { state.connection.status() }
    }

    /// Reports whether the driver is running, for the watchdog of the call `key`.
    pub(super) fn driver_activity(&self, now: Instant, key: Key) -> DriverActivity {
        let mut state = lock(&self.state);
        let is_neglected = state.driver.is_none() && state.connection.is_unsent(key);
        let neglected_since = is_neglected.then(|| *state.neglected_since.get_or_insert(now));
        DriverActivity { turns: state.turns, neglected_since }
    }

    /// Makes later calls dial anew, because the driver does not run. Open calls go on if it ever
    /// does.
    pub(super) fn retire(&self) {
        lock(&self.state).is_retired = true;
        self.watchers.notify_waiters();
    }

    /// Makes later calls dial anew, and closes the connection when its open calls have ended.
    pub(super) fn expire(&self) {
        self.update(Connection::retire);
        self.watchers.notify_waiters();
    }

    /// Like [`Endpoint::drive`], for everyone but the driver.
    pub(super) fn update<T>(&self, work: impl FnOnce(&mut Connection<Caller>) -> T) -> T {
        self.with_state(LockHolder::Call, |state| work(&mut state.connection))
    }

    pub(super) fn learned_window_bytes(&self, now: Instant) -> usize {
        lock(&self.state).connection.learned_window_bytes(now)
    }

    pub(super) fn window_bytes(&self, key: Key) -> Option<usize> {
        lock(&self.state).connection.window_bytes(key)
    }

    pub(super) fn open(&self, now: Instant, call: PreparedCall) -> Result<Key, Failure> {
        self.with_state(LockHolder::Call, |state| {
            state.connection.open(now, call).inspect(|&key| state.readers.insert(key, None))
        })
    }

    pub(super) fn read(&self, key: Key, waker: &Waker) -> Received {
        self.with_state(LockHolder::Call, |state| {
            let received = state.connection.read(now, key);
            match received {
                Received::Chunk(_) => {}
                Received::Reply(_) | Received::Failed(_) => drop(state.readers.remove(key)),
                Received::Pending | Received::Wants(_) => {
                    if let Some(reader) = state.readers.get_mut(key) {
                        register(reader, Some(waker));
                    }
                }
            }
            received
        })
    }

    /// Waits until the listener has started a call that sends chunks, and then makes its sender.
    /// Gives `Stopped` if the call has ended without that.
    pub(super) fn poll_started(&self, key: Key, waker: &Waker) -> Poll<Sendable> {
        self.with_state(LockHolder::Call, |State { connection, readers, senders, .. }| {
            match connection.handler_start(key) {
                HandlerStart::Awaited => {
                    readers
                        .get_mut(key)
                        .into_iter()
                        .for_each(|reader| register(reader, Some(waker)));
                    Poll::Pending
                }
                HandlerStart::EndedFirst if connection.failure(key).is_some() => {
                    Poll::Ready(Sendable::Stopped)
                }
                HandlerStart::Confirmed | HandlerStart::EndedFirst => {
                    let failure = connection.failure(key).cloned();
                    senders.insert(key, Sender { failure, ..Sender::default() });
                    Poll::Ready(Sendable::Open)
                }
            }
        })
    }

    /// Waits for the call to time out, for a reader that is not reading.
    pub(super) fn poll_timed_out(&self, key: Key, waker: &Waker) -> Poll<Failure> {
        let State { connection, readers, .. } = &mut *lock(&self.state);
        let is_own_timeout = |it: &&Failure| it.code() == Code::TIMED_OUT && !it.is_remote();
        if let Some(failure) = connection.failure(key).filter(is_own_timeout) {
            return Poll::Ready(failure.clone());
        }
        readers.get_mut(key).into_iter().for_each(|reader| register(reader, Some(waker)));
        Poll::Pending
    }

    /// Gives back the room that a sender has claimed for its next chunk.
    pub(super) fn release_claim(&self, key: Key) {
        self.with_state(LockHolder::Call, |State { senders, .. }| {
            senders.get_mut(&key).map(|sender| sender.send_state.release_claim())
        });
    }

    /// See [`SendState::poll_claim`].
    pub(super) fn poll_claim(
        &self,
        waker: &Waker,
        key: Key,
        want: &mut Option<WantedClaim>,
    ) -> Poll<Sendable> {
        let claimed = self.with_state(LockHolder::Call, |State { connection, senders, .. }| {
            let Some(sender) = senders.get_mut(&key) else {
                return Poll::Ready(Ok(Sendable::Stopped));
            };
            sender.send_state.poll_claim((connection, &self.account), waker, key, want)
        });
        if claimed.is_pending() {
            sending::run_budget_clock(&self.account, &self.runtime);
        }
        claimed.map(|claimed| claimed.unwrap_or(Sendable::Stopped))
    }

    /// See [`SendState::poll_send`].
    pub(super) fn poll_send(
        &self,
        waker: &Waker,
        call: SendingCall,
        chunk: &mut Option<Encoded>,
    ) -> Poll<Sendable> {
        self.with_state(LockHolder::Call, |State { connection, senders, .. }| {
            let Some(sender) = senders.get_mut(&call.key) else {
                return Poll::Ready(Sendable::Stopped);
            };
            sender.send_state.poll_send((connection, &self.account), waker, call, chunk)
        })
    }

    pub(super) fn poll_stopped(&self, waker: &Waker, key: Key) -> Poll<()> {
        let State { connection, senders, .. } = &mut *lock(&self.state);
        let sender =
            senders.get_mut(&key).filter(|_| connection.send_status(key) != SendStatus::Closed);
        let Some(sender) = sender else { return Poll::Ready(()) };
        sender.send_state.wake_on_change(waker);
        Poll::Pending
    }

    /// Why a call can send no more, if that is a failure.
    pub(super) fn sender_failure(&self, key: Key) -> Option<Failure> {
        lock(&self.state).senders.get(&key)?.failure.clone()
    }

    /// Forgets a call's sender. If the call still takes chunks, `end_call` must end its stream or it.
    pub(super) fn drop_sender(&self, key: Key, end_call: impl FnOnce(&mut Connection<Caller>)) {
        self.with_state(LockHolder::Call, |State { connection, senders, .. }| {
            let sender = senders.remove(&key);
            if sender.is_some() && connection.send_status(key) != SendStatus::Closed {
                end_call(connection);
            }
            sender
        });
    }

    pub(super) fn cancel(&self, key: Key) {
        self.with_state(LockHolder::Call, |state| {
            if let Some(sender) = state.senders.get_mut(&key) {
                let cancelled =
                    Failure::permanent(Code::CANCELLED, "the call's reader has ended it");
                sender.failure.get_or_insert(cancelled);
            }
            state.connection.cancel(key);
            state.readers.remove(key)
        });
    }

    pub(super) fn close(&self) {
        self.update(|connection| connection.close(client_closed()));
    }

    pub(super) fn disconnect(&self, reason: Failure) {
        self.with_state(LockHolder::Call, |state| {
            state.was_disconnected = true;
            state.connection.close(reason);
        });
    }

    fn with_state<T>(&self, holder: LockHolder, work: impl FnOnce(&mut State) -> T) -> T {
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let result = work(state);
        let readers = state.connection.has_ready().then(|| state.take_readers());
        let senders = state.connection.has_writable().then(|| state.take_senders());
        let mut has_changed = false;
        if holder == LockHolder::Driver {
            let status = state.connection.status();
            has_changed = status != mem::replace(&mut state.status, status);
            self.counters.waited_for_credit(state.connection.take_credit_waits());
            let peer = state.connection.peer_reading();
            if peer != mem::replace(&mut state.peer, peer) {
                self.account.set_peer(peer);
            }
            let requests = state.connection.waiting_requests();
            if requests != mem::replace(&mut state.waiting_requests, requests) {
                self.account.set_waiting_requests(requests);
            }
        }
        let connection = &state.connection;
        let awaits_hello = state.awaits_hello.take_if(|_| greeting(connection).is_ready());
        let driver =
            state.driver.take_if(|_| holder == LockHolder::Call && connection.has_output());
        drop(guard);
        if let Some(readers) = readers {
            readers.into_iter().for_each(Waker::wake);
        }
        if let Some(senders) = senders {
            senders.into_iter().for_each(Waker::wake);
        }
        if has_changed {
            self.watchers.notify_waiters();
        }
        if let Some(awaits_hello) = awaits_hello {
            awaits_hello.wake();
        }
        if let Some(driver) = driver {
            driver.wake();
        }
        result
    }
}

impl State {
    fn take_readers(&mut self) -> Vec<Waker> {
        let ready = self.connection.take_ready();
        let mut wakers = Vec::with_capacity(ready.len());
        wakers.extend(ready.into_iter().filter_map(|key| self.readers.get_mut(key)?.take()));
        wakers
    }

    fn take_senders(&mut self) -> Vec<Waker> {
        let Self { connection, senders, .. } = self;
        let writable = connection.take_writable();
        let update = |key| {
            let sender = senders.get_mut(&key)?;
            sender.failure = sender.failure.take().or_else(|| connection.failure(key).cloned());
            sender.send_state.update(connection, key)
        };
        writable.into_iter().filter_map(update).collect()
    }
}

impl send_budget::AccountOwner for CallerConnection {
    fn handle_command(&self, command: Command) {
        self.update(|connection| sending::handle_command(connection, &command));
    }
}

impl Member for CallerConnection {
    fn idle(&self) -> Option<Idle> {
        Idle::of(&lock(&self.state).connection)
    }

    fn evict(&self) -> Option<AfterEviction> {
        self.update(evict_if_idle)
    }
}

impl Endpoint for CallerConnection {
    type Side = Caller;

    fn drive<T>(
        &self,
        driver: Option<&Waker>,
        work: impl FnOnce(&mut Connection<Caller>) -> T,
    ) -> T {
        self.with_state(LockHolder::Driver, |state| {
            (state.turns, state.neglected_since) = (state.turns + 1, None);
            register(&mut state.driver, driver);
            work(&mut state.connection)
        })
    }

    fn counters(&self) -> &Counters {
        &self.counters
    }
}

fn greeting(connection: &Connection<Caller>) -> Poll<Result<&ConnectionTerms, Failure>> {
    match (connection.terms(), connection.closed()) {
        (Some(terms), _) => Poll::Ready(Ok(terms)),
        (_, Some(close)) => Poll::Ready(Err(close.failure.clone())),
        _ => Poll::Pending,
    }
}

/// Keeps a connection open. The pool holds it while it is the current one, and so does each call.
pub(super) struct ConnectionHandle {
    pub connection: Arc<CallerConnection>,
    pub versions: Versions,
    pub peer: Arc<Peer>,
    /// The longest message that the peer accepts.
    pub max_message_bytes: usize,
}

impl ConnectionHandle {
    pub(super) async fn after_handshake(
        connection: Arc<CallerConnection>,
        address: &str,
    ) -> Result<Arc<Self>, Failure> {
        let peer = |node, versions| Arc::new(Peer::new(address.to_owned(), node, versions));
        // The handle is made first, so that a handshake that is given up closes its connection.
        let mut handle = Self {
            connection,
            versions: Versions::ANY,
            peer: peer(String::new(), Versions::ANY),
            max_message_bytes: 0,
        };
        let terms = poll_fn(|cx| {
            let mut state = lock(&handle.connection.state);
            register(&mut state.awaits_hello, Some(cx.waker()));
            greeting(&state.connection).map_ok(ConnectionTerms::clone)
        })
        .await?;
        (handle.versions, handle.peer) = (terms.versions, peer(terms.peer_node, terms.versions));
        handle.max_message_bytes = terms.max_message_bytes;
        Ok(Arc::new(handle))
    }
}

impl Drop for ConnectionHandle {
    fn drop(&mut self) {
        self.connection.close();
    }
}
