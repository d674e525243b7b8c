//! A dialled connection behind its lock, with the wakers of those who wait on it.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Instant;

use tokio::runtime;

use super::client_closed;
use crate::connection::{Caller, Config, Connection, IdMap, Key, PreparedCall, Received};
use crate::failure::Failure;
use crate::rpc::driver::{Endpoint, register};
use crate::rpc::roster::{Idle, Member, Parting, evict_if_idle};
use crate::rpc::stats::Counters;
use crate::rpc::{current_runtime, now};
use crate::util::lock;
use crate::wire::Versions;

pub(super) struct Outbound {
    state: Mutex<State>,
    counters: Arc<Counters>,
    /// Where its task runs.
    pub runtime: Option<runtime::Id>,
}

struct State {
    connection: Connection<Caller>,
    /// An entry for each call that has not been read to its end.
    readers: IdMap<Key, Option<Waker>>,
    awaits_hello: Option<Waker>,
    driver: Option<Waker>,
    /// How often the driver has been here.
    turns: u64,
    /// When a call first saw that it owes a request a turn, which it has not had since.
    neglected_since: Option<Instant>,
    /// Whether its task was found not to run. It then takes no new calls.
    is_retired: bool,
}

/// Who takes the lock. The driver need not be woken for the work that it makes itself.
#[derive(PartialEq)]
enum User {
    Driver,
    Call,
}

impl Outbound {
    pub(super) fn new(config: Arc<Config>, counters: Arc<Counters>) -> Self {
        let connection = Connection::dial(config, now());
        let state = State {
            connection,
            readers: IdMap::default(),
            awaits_hello: None,
            driver: None,
            turns: 0,
            neglected_since: None,
            is_retired: false,
        };
        Self { state: Mutex::new(state), counters, runtime: current_runtime() }
    }

    pub(super) fn is_usable(&self) -> bool {
        let state = lock(&self.state);
        state.connection.is_usable() && !state.is_retired
    }

    /// How many turns the driver has had. If it owes one to this request, which it has not begun,
    /// also since when it has owed any request one.
    pub(super) fn progress(&self, now: Instant, key: Key) -> (u64, Option<Instant>) {
        let mut state = lock(&self.state);
        let is_neglected = state.driver.is_none() && state.connection.is_unsent(key);
        (state.turns, is_neglected.then(|| *state.neglected_since.get_or_insert(now)))
    }

    /// Has later calls dial anew. Those that are open go on, if the task ever does.
    pub(super) fn retire(&self) {
        lock(&self.state).is_retired = true;
    }

    /// Like [`Endpoint::drive`], for everyone but the driver.
    pub(super) fn update<T>(&self, work: impl FnOnce(&mut Connection<Caller>) -> T) -> T {
        self.with_state(User::Call, |state| work(&mut state.connection))
    }

    pub(super) fn open(&self, now: Instant, call: PreparedCall) -> Result<Key, Failure> {
        self.with_state(User::Call, |state| {
            state.connection.open(now, call).inspect(|&key| state.readers.insert(key, None))
        })
    }

    pub(super) fn read(&self, key: Key, waker: &Waker) -> Received {
        self.with_state(User::Call, |state| {
            let received = state.connection.read(key);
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

    pub(super) fn cancel(&self, key: Key) {
        self.with_state(User::Call, |state| {
            state.connection.cancel(key);
            state.readers.remove(key)
        });
    }

    pub(super) fn close(&self) {
        self.update(|connection| connection.close(client_closed()));
    }

    fn with_state<T>(&self, user: User, work: impl FnOnce(&mut State) -> T) -> T {
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let result = work(state);
        let readers = state.connection.has_ready().then(|| state.take_readers());
        let connection = &state.connection;
        let awaits_hello = state.awaits_hello.take_if(|_| greeting(connection).is_ready());
        let driver = state.driver.take_if(|_| user == User::Call && connection.has_output());
        drop(guard);
        if let Some(readers) = readers {
            readers.into_iter().for_each(Waker::wake);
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
}

impl Member for Outbound {
    fn idle(&self) -> Option<Idle> {
        Idle::of(&lock(&self.state).connection)
    }

    fn evict(&self) -> Option<Parting> {
        self.update(evict_if_idle)
    }
}

impl Endpoint for Outbound {
    type Side = Caller;

    fn drive<T>(
        &self,
        driver: Option<&Waker>,
        work: impl FnOnce(&mut Connection<Caller>) -> T,
    ) -> T {
        self.with_state(User::Driver, |state| {
            (state.turns, state.neglected_since) = (state.turns + 1, None);
            register(&mut state.driver, driver);
            work(&mut state.connection)
        })
    }

    fn counters(&self) -> &Counters {
        &self.counters
    }
}

fn greeting(connection: &Connection<Caller>) -> Poll<Result<(Versions, String), Failure>> {
    match (connection.terms(), connection.closed()) {
        (Some(terms), _) => Poll::Ready(Ok((terms.versions, terms.peer_node.clone()))),
        (_, Some(close)) => Poll::Ready(Err(close.failure.clone())),
        _ => Poll::Pending,
    }
}

/// Keeps a connection open. The pool holds it while it is the current one, and so does each call.
pub(super) struct Owner {
    pub outbound: Arc<Outbound>,
    pub versions: Versions,
    pub peer_node: String,
}

impl Owner {
    pub(super) async fn after_handshake(outbound: Arc<Outbound>) -> Result<Arc<Self>, Failure> {
        // Made first, so that a handshake that is given up closes its connection.
        let mut owner = Self { outbound, versions: Versions::ANY, peer_node: String::new() };
        (owner.versions, owner.peer_node) = poll_fn(|cx| {
            let mut state = lock(&owner.outbound.state);
            register(&mut state.awaits_hello, Some(cx.waker()));
            greeting(&state.connection)
        })
        .await?;
        Ok(Arc::new(owner))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.outbound.close();
    }
}
