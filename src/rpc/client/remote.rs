//! One address: its current connection, the dial that callers share, and the back-off.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture};
use tokio::runtime;
use tokio::task::AbortHandle;

use super::outbound::Owner;
use super::{Call, Client, Shared, dial};
use crate::failure::Failure;
use crate::rpc::io::lost;
use crate::rpc::{
    Action, DuplexAction, Message, Peer, StreamAction, UploadAction, current_runtime, now,
};
use crate::util::{after, lock};
use crate::wire::Versions;

const FIRST_BACKOFF: Duration = Duration::from_millis(20);

/// For this long after a failed dial, the pool remembers an address that nobody holds.
const REMEMBERED: Duration = Duration::from_secs(600);

/// A dial that is under way. Those who wait for it are woken in a fixed order, which tokio's
/// channels do not promise, and a simulation needs.
type Dialling = future::Shared<BoxFuture<'static, Result<Arc<Owner>, Failure>>>;

/// The node at one address, as a [`Client`] reaches it. Cheap to clone.
#[derive(Clone)]
pub struct Remote {
    pub(super) client: Client,
    slot: Arc<Slot>,
}

impl Remote {
    /// A call with a single reply. Await it for the reply, and drop that future to cancel it.
    pub fn call<Request: Message, Reply: Message>(
        &self,
        action: Action<Request, Reply>,
        request: Request,
    ) -> Call<Action<Request, Reply>, Request> {
        Call::new(self.clone(), action.declaration(), request)
    }

    /// A call that is answered by a stream. Await it to open the stream.
    ///
    /// That sends the request, and waits for no answer. If the node refuses it, the failure is the
    /// stream's first item.
    pub fn stream<Request: Message, Chunk: Message, Reply: Message>(
        &self,
        action: StreamAction<Request, Chunk, Reply>,
        request: Request,
    ) -> Call<StreamAction<Request, Chunk, Reply>, Request> {
        Call::new(self.clone(), action.declaration(), request)
    }

    /// A call that sends a stream, and gets a reply. Await it for the [`Upload`](super::Upload).
    ///
    /// That sends the request, and waits until the handler has started. So a refusal comes before
    /// any chunk has been handed over.
    pub fn upload<Request: Message, Chunk: Message, Reply: Message>(
        &self,
        action: UploadAction<Request, Chunk, Reply>,
        request: Request,
    ) -> Call<UploadAction<Request, Chunk, Reply>, Request> {
        Call::new(self.clone(), action.declaration(), request)
    }

    /// A call with a stream in each direction. Await it for its two halves, which can go to
    /// different tasks. Like an [upload](Remote::upload), it waits until the handler has started.
    pub fn duplex<Request: Message, Sent: Message, Answer: Message, Reply: Message>(
        &self,
        action: DuplexAction<Request, Sent, Answer, Reply>,
        request: Request,
    ) -> Call<DuplexAction<Request, Sent, Answer, Reply>, Request> {
        Call::new(self.clone(), action.declaration(), request)
    }

    /// Dials now, unless there is a connection, and says who answered. Calls do this by themselves.
    ///
    /// Cancel safe: the dial goes on for other callers.
    ///
    /// # Errors
    /// If the node cannot be reached within [`Config::connect_timeout`](crate::Config::connect_timeout),
    /// or the handshake fails.
    pub async fn connect(&self) -> Result<Peer, Failure> {
        let owner = self.dial().await?;
        Ok(Peer::new(self.address().to_owned(), owner.peer_node.clone(), owner.versions))
    }

    /// The address, as it was given.
    pub fn address(&self) -> &str {
        &self.slot.address
    }

    /// The versions of the connection that is open now, if there is one.
    pub fn versions(&self) -> Option<Versions> {
        self.current().map(|owner| owner.versions)
    }

    /// Whether the last dial failed so recently that a call would first wait out the back-off.
    /// Prefer another node then, if there is one.
    pub fn is_backing_off(&self) -> bool {
        self.slot.is_backing_off()
    }

    /// The last dial, if it failed. The node counts as down until another succeeds, and nothing
    /// dials it but a call or [`Remote::connect`].
    pub fn failed_dial(&self) -> Option<FailedDial> {
        let (failure, at) = lock(&self.slot.state).failed.clone()?;
        Some(FailedDial { failure, age: now().saturating_duration_since(at) })
    }

    pub(super) fn new(client: Client, slot: Arc<Slot>) -> Self {
        Self { client, slot }
    }

    pub(super) fn current(&self) -> Option<Arc<Owner>> {
        lock(&self.slot.state).usable()
    }

    /// The current connection, or the result of the one dial that all callers wait for.
    pub(super) async fn dial(&self) -> Result<Arc<Owner>, Failure> {
        let dialling = {
            let mut state = lock(&self.slot.state);
            if let Some(owner) = state.usable() {
                return Ok(owner);
            }
            // A dial that has ended without taking itself out is one whose runtime has shut down.
            state.dials.retain(|dial| !dial.task.is_finished());
            let runtime = current_runtime();
            match state.dials.iter().find(|dial| dial.runtime == runtime) {
                Some(dial) => dial.result.clone(),
                None => {
                    let dial = self.slot.clone().start_dial(self.client.0.shared.clone());
                    let result = dial.result.clone();
                    state.dials.push(dial);
                    result
                }
            }
        };
        dialling.await
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Remote").field(&self.address()).finish()
    }
}

/// A dial that did not lead to a connection. See [`Remote::failed_dial`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FailedDial {
    /// Why it did not.
    pub failure: Failure,
    /// How long ago it ended.
    pub age: Duration,
}

pub(super) struct Slot {
    pub address: Arc<str>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    current: Option<Arc<Owner>>,
    /// One for each runtime that waits, since any other may stand still.
    dials: Vec<Dial>,
    backoff: Option<ExponentialBackoff>,
    next_dial: Option<Instant>,
    /// How and when the last dial failed.
    failed: Option<(Failure, Instant)>,
}

struct Dial {
    runtime: Option<runtime::Id>,
    result: Dialling,
    task: AbortHandle,
}

impl State {
    fn usable(&self) -> Option<Arc<Owner>> {
        self.current.as_ref().filter(|owner| owner.outbound.is_usable()).cloned()
    }
}

impl Slot {
    pub(super) fn new(address: Arc<str>) -> Self {
        Self { address, state: Mutex::default() }
    }

    pub(super) fn is_in_use(&self) -> bool {
        let state = lock(&self.state);
        let is_down = state.next_dial.is_some_and(|due| now() < after(due, REMEMBERED));
        is_down || state.usable().is_some()
    }

    fn is_backing_off(&self) -> bool {
        lock(&self.state).next_dial.is_some_and(|due| now() < due)
    }

    /// The dial is a task of its own, so that it survives the caller that started it.
    fn start_dial(self: Arc<Self>, shared: Arc<Shared>) -> Dial {
        let runtime = current_runtime();
        let task = tokio::spawn(async move {
            let next_dial = lock(&self.state).next_dial;
            if let Some(due) = next_dial {
                tokio::time::sleep_until(due.into()).await;
            }
            let dialled = dial::connect(&shared, &self.address).await;
            let mut state = lock(&self.state);
            let backoff = state.backoff.take();
            state.dials.retain(|dial| dial.runtime != runtime);
            state.current = dialled.as_ref().ok().cloned().or(state.usable());
            (state.next_dial, state.failed) = (None, None);
            if state.current.is_none() {
                // A lack of room on this node says nothing of the other.
                let failure = dialled.as_ref().err().filter(|failure| !failure.is_own_trip());
                state.failed = failure.map(|failure| (failure.clone(), now()));
                let mut backoff =
                    backoff.unwrap_or_else(|| new_backoff(shared.config.max_dial_backoff));
                state.next_dial = backoff.next().map(|pause| after(now(), pause));
                state.backoff = Some(backoff);
            }
            dialled
        });
        let handle = task.abort_handle();
        let stopped = |_| Err(lost("the runtime is shutting down").with_never_ran(true));
        let result = task.map(move |joined| joined.unwrap_or_else(stopped)).boxed().shared();
        Dial { runtime, result, task: handle }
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
