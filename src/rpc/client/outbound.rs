//! A dialled connection behind its lock, with the wakers of those who wait on it.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use super::client_closed;
use crate::connection::{Caller, Config, Connection, Key, Received};
use crate::failure::Failure;
use crate::rpc::driver::{Endpoint, register};
use crate::rpc::now;
use crate::rpc::stats::Counters;
use crate::util::lock;
use crate::wire::Versions;

pub(super) struct Outbound {
    state: Mutex<State>,
    counters: Arc<Counters>,
}

struct State {
    connection: Connection<Caller>,
    consumers: BTreeMap<Key, Waker>,
    dialler: Option<Waker>,
    driver: Option<Waker>,
}

impl Outbound {
    pub(super) fn new(config: Arc<Config>, counters: Arc<Counters>) -> Self {
        let connection = Connection::dial(config, now());
        let state = State { connection, consumers: BTreeMap::new(), dialler: None, driver: None };
        Self { state: Mutex::new(state), counters }
    }

    pub(super) fn is_usable(&self) -> bool {
        lock(&self.state).connection.is_usable()
    }

    /// Like [`Endpoint::drive`], for everyone but the driver.
    pub(super) fn update<T>(&self, work: impl FnOnce(&mut Connection<Caller>) -> T) -> T {
        self.with_state(true, |state| work(&mut state.connection))
    }

    pub(super) fn read(&self, key: Key, waker: &Waker) -> Received {
        self.with_state(true, |state| {
            let received = state.connection.read(key);
            if matches!(received, Received::Pending | Received::Wants(_)) {
                state.consumers.insert(key, waker.clone());
            }
            received
        })
    }

    pub(super) fn cancel(&self, key: Key) {
        self.with_state(true, |state| {
            state.connection.cancel(key);
            state.consumers.remove(&key)
        });
    }

    pub(super) fn close(&self) {
        self.update(|connection| connection.close(client_closed()));
    }

    fn with_state<T>(&self, wake_driver: bool, work: impl FnOnce(&mut State) -> T) -> T {
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let result = work(state);
        let ready = state.connection.take_ready().into_iter();
        let consumers: Vec<_> = ready.filter_map(|key| state.consumers.remove(&key)).collect();
        let connection = &state.connection;
        let dialler = state.dialler.take_if(|_| greeting(connection).is_ready());
        let driver = state.driver.take_if(|_| wake_driver && connection.has_output());
        drop(guard);
        consumers.into_iter().chain(dialler).chain(driver).for_each(Waker::wake);
        result
    }
}

impl Endpoint for Outbound {
    type Side = Caller;

    fn drive<T>(
        &self,
        driver: Option<&Waker>,
        work: impl FnOnce(&mut Connection<Caller>) -> T,
    ) -> T {
        self.with_state(false, |state| {
            register(&mut state.driver, driver);
            work(&mut state.connection)
        })
    }

    fn counters(&self) -> &Counters {
        &self.counters
    }
}

fn greeting(connection: &Connection<Caller>) -> Poll<Result<(Versions, String), Failure>> {
    match (connection.terms(), connection.close_reason()) {
        (Some(terms), _) => Poll::Ready(Ok((terms.versions, terms.peer_node.clone()))),
        (_, Some(reason)) => Poll::Ready(Err(reason.clone())),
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
            register(&mut state.dialler, Some(cx.waker()));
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
