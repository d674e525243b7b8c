//! One address: its connections, the dial that callers share, and the back-off.

use std::mem;
use std::pin::pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture, Either, ready, select};
use tokio::runtime;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::connection::ConnectionHandle;
use super::{Shared, client_closed, dial};
use crate::connection::{Config, ConnectionStatus};
use crate::failure::{Code, Failure};
use crate::rpc::io::lost;
use crate::rpc::{current_runtime, now};
use crate::util::{after, lock};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);

/// For this long after a failed dial, the pool remembers an address that nobody holds.
const REMEMBERED: Duration = Duration::from_secs(600);

type Dialled = Result<Arc<ConnectionHandle>, Failure>;

/// A dial that is under way. Those who wait for it are woken in a fixed order, which tokio's
/// channels do not promise, and a simulation needs.
type Dialling = future::Shared<BoxFuture<'static, Dialled>>;

/// What a client knows of the node at an address. See [`Remote::state`](super::Remote::state).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RemoteState {
    /// Nothing: it was never dialled, or its connection was given up in an orderly way.
    Idle,
    /// It is being dialled.
    Connecting,
    /// It has a connection that takes calls.
    Connected,
    /// It has said that it is shutting down, and still answers the calls that it had.
    Draining,
    /// Its connection was lost, or its last dial failed and none has succeeded since.
    Down,
}

pub(super) struct Slot {
    pub address: Arc<str>,
    /// Told whenever the [`RemoteState`] may have changed.
    pub changed: Arc<Notify>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    current: Option<Arc<ConnectionHandle>>,
    /// The current connection, and earlier ones that calls keep open.
    connections: Vec<Weak<ConnectionHandle>>,
    /// The dials that are under way. Each runtime that waits has its own, since any other may stand
    /// still.
    dials: Vec<Dial>,
    backoff: Option<ExponentialBackoff>,
    next_dial: Option<Instant>,
    /// How and when the last dial failed.
    failed: Option<(Failure, Instant)>,
    /// Cancelled when all of this state is thrown away.
    disconnected: CancellationToken,
}

struct Dial {
    runtime: Option<runtime::Id>,
    result: Dialling,
    began: Instant,
    /// This is dangling once the dial's task has ended, whether it finished, panicked or lost its
    /// runtime.
    is_running: Weak<()>,
}

/// A dial's task holds this. Dropping it marks the dial as ended, and tells the watchers.
struct DialGuard {
    token: Option<Arc<()>>,
    watchers: Arc<Notify>,
}

impl Drop for DialGuard {
    fn drop(&mut self) {
        self.token = None;
        self.watchers.notify_waiters();
    }
}

impl Slot {
    pub(super) fn new(address: Arc<str>) -> Self {
        Self { address, changed: Arc::default(), state: Mutex::default() }
    }

    pub(super) fn current(&self) -> Option<Arc<ConnectionHandle>> {
        lock(&self.state).usable()
    }

    pub(super) fn connections(&self) -> Vec<Arc<ConnectionHandle>> {
        lock(&self.state).connections.iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn failed_dial(&self) -> Option<(Failure, Instant)> {
        lock(&self.state).failed.clone()
    }

    pub(super) fn is_in_use(&self) -> bool {
        let state = lock(&self.state);
        let is_down = state.next_dial.is_some_and(|due| now() < after(due, REMEMBERED));
        is_down || state.usable().is_some()
    }

    pub(super) fn is_backing_off(&self) -> bool {
        lock(&self.state).next_dial.is_some_and(|due| now() < due)
    }

    pub(super) fn remote_state(&self) -> RemoteState {
        let is_draining = |handle: &Arc<ConnectionHandle>| {
            handle.connection.status() == ConnectionStatus::Draining
        };
        let has_draining = self.connections().iter().any(is_draining);
        let state = lock(&self.state);
        match state.current.as_ref().map(|handle| handle.connection.status()) {
            Some(ConnectionStatus::Open) => RemoteState::Connected,
            Some(ConnectionStatus::Draining) => RemoteState::Draining,
            _ if has_draining => RemoteState::Draining,
            _ if state.failed.is_some() => RemoteState::Down,
            _ if state.running_dials().next().is_some() => RemoteState::Connecting,
            Some(ConnectionStatus::Lost) => RemoteState::Down,
            _ => RemoteState::Idle,
        }
    }

    /// The last dial's failure, unless it is stale. It counts if it is recent, or was when the
    /// running dial began.
    pub(super) fn known_failure(&self, config: &Config) -> Option<Failure> {
        let state = lock(&self.state);
        let (failure, at) = state.failed.as_ref()?;
        let stale = after(*at, config.max_dial_backoff.saturating_mul(2));
        let asked = state.running_dials().map(|dial| dial.began).min().unwrap_or_else(now);
        (asked <= stale).then(|| failure.clone())
    }

    /// The current connection, or the one dial that all callers wait for. That has begun when this
    /// returns, and goes on whether or not it is awaited.
    pub(super) fn dial(
        self: &Arc<Self>,
        shared: &Arc<Shared>,
    ) -> impl Future<Output = Dialled> + use<> {
        let mut state = lock(&self.state);
        if let Some(handle) = state.usable() {
            return Either::Left(ready(Ok(handle)));
        }
        // A dial that has ended without taking itself out has panicked, or lost its runtime.
        state.dials.retain(|dial| dial.is_running.strong_count() > 0);
        let runtime = current_runtime();
        if let Some(dial) = state.dials.iter().find(|dial| dial.runtime == runtime) {
            return Either::Right(dial.result.clone());
        }
        let dial = self.clone().start_dial(shared.clone(), state.disconnected.clone());
        let result = dial.result.clone();
        state.dials.push(dial);
        drop(state);
        self.changed.notify_waiters();
        Either::Right(result)
    }

    pub(super) fn disconnect(&self) {
        let forgotten = {
            let mut state = lock(&self.state);
            // Under the lock, so that no dial can put its connection into the new state.
            state.disconnected.cancel();
            mem::take(&mut *state)
        };
        for handle in forgotten.connections.iter().filter_map(Weak::upgrade) {
            handle.connection.disconnect(self.was_disconnected());
        }
        self.changed.notify_waiters();
    }

    /// The dial is a task of its own, so that it survives the caller that started it.
    fn start_dial(self: Arc<Self>, shared: Arc<Shared>, disconnected: CancellationToken) -> Dial {
        let runtime = current_runtime();
        let token = Arc::new(());
        let is_running = Arc::downgrade(&token);
        let guard = DialGuard { token: Some(token), watchers: self.changed.clone() };
        let task = tokio::spawn(async move {
            let _guard = guard;
            let dialling = async {
                let next_dial = lock(&self.state).next_dial;
                if let Some(due) = next_dial {
                    tokio::time::sleep_until(due.into()).await;
                }
                dial::connect(&shared, &self.address, &self.changed).await
            };
            let until_closed = async {
                match select(Box::pin(dialling), pin!(shared.drivers.wait())).await {
                    Either::Left((dialled, _)) => dialled,
                    Either::Right(_) => Err(client_closed().with_never_ran(true)),
                }
            };
            let dialled = disconnected.run_until_cancelled(until_closed).await;
            let mut state = lock(&self.state);
            let Some(dialled) = dialled.filter(|_| !disconnected.is_cancelled()) else {
                return Err(self.was_disconnected().with_never_ran(true));
            };
            state.dials.retain(|dial| dial.runtime != runtime);
            state.take_dialled(&dialled, &shared.config);
            dialled
        });
        let stopped = |_| Err(lost("the runtime is shutting down").with_never_ran(true));
        let result = task.map(move |joined| joined.unwrap_or_else(stopped)).boxed().shared();
        Dial { runtime, result, began: now(), is_running }
    }

    fn was_disconnected(&self) -> Failure {
        let message = format_args!("this node has disconnected from {}; use another", self.address);
        Failure::temporary(Code::CONNECTION_LOST, message)
    }
}

impl State {
    fn usable(&self) -> Option<Arc<ConnectionHandle>> {
        self.current.as_ref().filter(|handle| handle.connection.is_usable()).cloned()
    }

    fn running_dials(&self) -> impl Iterator<Item = &Dial> {
        self.dials.iter().filter(|dial| dial.is_running.strong_count() > 0)
    }

    fn take_dialled(&mut self, dialled: &Dialled, config: &Config) {
        let backoff = self.backoff.take();
        self.current = dialled.as_ref().ok().cloned().or(self.usable());
        self.connections.retain(|handle| handle.strong_count() > 0);
        self.connections.extend(dialled.iter().map(Arc::downgrade));
        (self.next_dial, self.failed) = (None, None);
        if self.current.is_none() {
            // A lack of room on this node says nothing of the other.
            let failure = dialled.as_ref().err().filter(|failure| !failure.is_own_trip());
            self.failed = failure.map(|failure| (failure.clone(), now()));
            let mut backoff = backoff.unwrap_or_else(|| new_backoff(config.max_dial_backoff));
            self.next_dial = backoff.next().map(|pause| after(now(), pause));
            self.backoff = Some(backoff);
        }
    }
}

fn new_backoff(longest: Duration) -> ExponentialBackoff {
    // Jitter adds up to as much again.
    ExponentialBuilder::new()
        .with_min_delay(FIRST_BACKOFF.min(longest / 2))
        .with_max_delay(longest / 2)
        .with_jitter()
        .without_max_times()
        .build()
}
