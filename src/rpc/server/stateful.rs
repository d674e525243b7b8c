//! Adds handlers that take shared state as their first argument.

use std::fmt;

use super::{CallContext, ChunkReceiver, ChunkSender, Server, ServerBuilder};
use crate::connection::ConfigError;
use crate::failure::Failure;
use crate::rpc::{Action, DuplexAction, Message, StreamAction, UploadAction};

/// A [`ServerBuilder`] whose handlers get a clone of some state, usually an `Arc`, with each call.
///
/// ```
/// # use std::sync::{Arc, atomic::{AtomicU64, Ordering}};
/// # use shardwire::{Action, CallContext, Config, Failure, Server};
/// const ADD: Action<u64, u64> = Action::new("counter/add");
///
/// async fn add(sum: Arc<AtomicU64>, amount: u64, _call: CallContext) -> Result<u64, Failure> {
///     Ok(sum.fetch_add(amount, Ordering::Relaxed))
/// }
///
/// let server = Server::builder(Config::default()).with_state(Arc::default()).handle(ADD, add).build()?;
/// # Ok::<(), shardwire::ConfigError>(())
/// ```
#[must_use]
pub struct StatefulBuilder<S> {
    builder: ServerBuilder,
    state: S,
}

impl ServerBuilder {
    /// Goes on with handlers that take a clone of `state` as their first argument.
    pub fn with_state<S: Clone + Send + Sync + 'static>(self, state: S) -> StatefulBuilder<S> {
        StatefulBuilder { builder: self, state }
    }
}

impl<S: Clone + Send + Sync + 'static> StatefulBuilder<S> {
    /// Like [`ServerBuilder::handle`].
    pub fn handle<Request: Message, Reply: Message, F>(
        self,
        action: Action<Request, Reply>,
        handler: impl Fn(S, Request, CallContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Reply, Failure>> + Send + 'static,
    {
        self.add(|builder, state| {
            builder.handle(action, move |request, call| handler(state.clone(), request, call))
        })
    }

    /// Like [`ServerBuilder::handle_blocking`].
    pub fn handle_blocking<Request: Message, Reply: Message>(
        self,
        action: Action<Request, Reply>,
        handler: impl Fn(S, Request, CallContext) -> Result<Reply, Failure> + Send + Sync + 'static,
    ) -> Self {
        self.add(|builder, state| {
            builder
                .handle_blocking(action, move |request, call| handler(state.clone(), request, call))
        })
    }

    /// Like [`ServerBuilder::handle_stream`].
    pub fn handle_stream<Request: Message, Chunk: Message, Reply: Message, F>(
        self,
        action: StreamAction<Request, Chunk, Reply>,
        handler: impl Fn(S, Request, ChunkSender<Chunk>, CallContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Reply, Failure>> + Send + 'static,
    {
        self.add(|builder, state| {
            builder.handle_stream(action, move |request, chunks, call| {
                handler(state.clone(), request, chunks, call)
            })
        })
    }

    /// Like [`ServerBuilder::handle_upload`].
    pub fn handle_upload<Request: Message, Chunk: Message, Reply: Message, F>(
        self,
        action: UploadAction<Request, Chunk, Reply>,
        handler: impl Fn(S, Request, ChunkReceiver<Chunk>, CallContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Reply, Failure>> + Send + 'static,
    {
        self.add(|builder, state| {
            builder.handle_upload(action, move |request, chunks, call| {
                handler(state.clone(), request, chunks, call)
            })
        })
    }

    /// Like [`ServerBuilder::handle_duplex`].
    pub fn handle_duplex<Request: Message, Sent: Message, Answer: Message, Reply: Message, F>(
        self,
        action: DuplexAction<Request, Sent, Answer, Reply>,
        handler: impl Fn(S, Request, ChunkReceiver<Sent>, ChunkSender<Answer>, CallContext) -> F
        + Send
        + Sync
        + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Reply, Failure>> + Send + 'static,
    {
        self.add(|builder, state| {
            builder.handle_duplex(action, move |request, sent, answers, call| {
                handler(state.clone(), request, sent, answers, call)
            })
        })
    }

    /// Goes on without the state, to add other handlers or hooks.
    pub fn into_builder(self) -> ServerBuilder {
        self.builder
    }

    /// Finishes the server.
    ///
    /// # Errors
    /// Those of [`ServerBuilder::build`].
    pub fn build(self) -> Result<Server, ConfigError> {
        self.builder.build()
    }

    fn add(self, add: impl FnOnce(ServerBuilder, S) -> ServerBuilder) -> Self {
        Self { builder: add(self.builder, self.state.clone()), state: self.state }
    }
}

impl<S> fmt::Debug for StatefulBuilder<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StatefulBuilder").field(&self.builder).finish()
    }
}
