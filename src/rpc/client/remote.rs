//! The handle to the node at one address.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::connection::ConnectionHandle;
use super::slot::{RemoteState, Slot};
use super::{Call, Client};
use crate::failure::Failure;
use crate::rpc::{Action, DuplexAction, Message, Peer, StreamAction, UploadAction, now};
use crate::wire::Versions;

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
        Ok(Peer::clone(&self.dial().await?.peer))
    }

    /// Closes the connection, stops any dial, and forgets all that was known of the node.
    ///
    /// Use it for a node that has left. Its open calls fail at once, with a temporary
    /// [`Code::CONNECTION_LOST`](crate::Code::CONNECTION_LOST). A later call dials again.
    pub fn disconnect(&self) {
        self.slot.disconnect();
    }

    /// What the client knows of the node now. Nothing dials it but a call or [`Remote::connect`].
    pub fn state(&self) -> RemoteState {
        self.slot.remote_state()
    }

    /// Waits until the [state](Remote::state) is another than `known`, and gives that. One that
    /// passes quickly may be missed. Cancel safe.
    ///
    /// ```
    /// async fn watch(node: shardwire::Remote) {
    ///     let mut state = node.state();
    ///     loop {
    ///         state = node.state_changed(state).await;
    ///         println!("{} is {state:?}", node.address());
    ///     }
    /// }
    /// ```
    pub async fn state_changed(&self, known: RemoteState) -> RemoteState {
        loop {
            // This hears every change from the moment that it is made.
            let changed = self.slot.changed.notified();
            match self.state() {
                state if state == known => changed.await,
                state => return state,
            }
        }
    }

    /// How long the node last took to answer a ping, if there is a connection. That includes any
    /// wait behind other traffic, and grows while a ping goes unanswered.
    ///
    /// The first measure is the handshake's. Reading one that is a second old has a new one taken.
    pub fn round_trip(&self) -> Option<Duration> {
        Some(self.current()?.connection.update(|connection| connection.round_trip(now())))
    }

    /// How many of this client's calls the node has yet to end. Those that wait for a dial do not count.
    pub fn calls_in_flight(&self) -> usize {
        let connections = self.slot.connections();
        connections.iter().map(|handle| handle.connection.update(|it| it.open_calls())).sum()
    }

    /// The address, as it was given.
    pub fn address(&self) -> &str {
        &self.slot.address
    }

    /// The versions of the connection that is open now, if there is one.
    pub fn versions(&self) -> Option<Versions> {
        self.current().map(|handle| handle.versions)
    }

    /// Whether the last dial failed so recently that a call would first wait out the back-off.
    /// Prefer another node then, if there is one.
    pub fn is_backing_off(&self) -> bool {
        self.slot.is_backing_off()
    }

    /// The last dial, if it failed. The node counts as down until another succeeds, and nothing
    /// dials it but a call or [`Remote::connect`].
    pub fn failed_dial(&self) -> Option<FailedDial> {
        let (failure, at) = self.slot.failed_dial()?;
        Some(FailedDial { failure, age: now().saturating_duration_since(at) })
    }

    pub(super) fn new(client: Client, slot: Arc<Slot>) -> Self {
        Self { client, slot }
    }

    pub(super) fn current(&self) -> Option<Arc<ConnectionHandle>> {
        self.slot.current()
    }

    pub(super) async fn dial(&self) -> Result<Arc<ConnectionHandle>, Failure> {
        self.slot.dial(&self.client.0.shared).await
    }

    /// Fails if the node is known to be down, and then has it dialled, to learn when it is back.
    pub(super) fn check_not_down(&self) -> Result<(), Failure> {
        let Some(failure) = self.slot.known_failure(self.client.config()) else { return Ok(()) };
        drop(self.slot.dial(&self.client.0.shared));
        Err(failure)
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
