//! Puts a server together from its handlers and hooks.

use std::fmt;
use std::sync::Arc;

use futures_util::FutureExt;

use super::route::Route;
use super::setup::Setup;
use super::shared::Shared;
use super::{CallContext, ChunkReceiver, ChunkSender, Server};
use crate::breaker::{Breaker, Priority};
use crate::connection::{Config, ConfigError};
use crate::failure::Failure;
use crate::rpc::action::Declaration;
use crate::rpc::{Action, DuplexAction, Message, Peer, StreamAction, UploadAction};
use crate::send_budget::Estimate;

/// Makes a [`Server`].
#[must_use]
pub struct ServerBuilder {
    config: Config,
    setup: Setup,
    duplicate: Option<&'static str>,
}

impl ServerBuilder {
    /// Answers `action` with `handler`, which runs as a task of its own for each call.
    ///
    /// When the call is cancelled, the handler's future is dropped. A panic fails that call alone.
    ///
    /// A handler must not block. One that does can hold up calls of any connection for as long,
    /// however many workers the runtime has. Use [`tokio::task::spawn_blocking`].
    pub fn handle<Request, Reply, F>(
        self,
        action: Action<Request, Reply>,
        handler: impl Fn(Request, CallContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Request: Message,
        Reply: Message,
        F: Future<Output = Result<Reply, Failure>> + Send + 'static,
    {
        let estimate = new_estimate(action.declaration());
        self.route(Route::new(action.declaration(), estimate, handler))
    }

    /// Answers `action` with a `handler` that sends chunks and then returns the reply.
    pub fn handle_stream<Request, Chunk, Reply, F>(
        self,
        action: StreamAction<Request, Chunk, Reply>,
        handler: impl Fn(Request, ChunkSender<Chunk>, CallContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Request: Message,
        Chunk: Message,
        Reply: Message,
        F: Future<Output = Result<Reply, Failure>> + Send + 'static,
    {
        let estimate = new_estimate(action.declaration());
        let of_chunks = estimate.clone();
        let handler = move |request, call: CallContext| {
            handler(request, ChunkSender::new(call.clone(), of_chunks.clone()), call)
        };
        self.route(Route::new(action.declaration(), estimate, handler))
    }

    /// Answers `action` with a `handler` that reads the caller's chunks and returns the reply.
    ///
    /// ```
    /// use shardwire::{Bytes, Config, Server, UploadAction};
    ///
    /// const COUNT: UploadAction<(), Bytes, u64> = UploadAction::new("bytes/count");
    ///
    /// let server = Server::builder(Config::default()).handle_upload(COUNT, |(), chunks, _call| async {
    ///     Ok(tokio::io::copy_buf(&mut chunks.into_reader(), &mut tokio::io::sink()).await?)
    /// });
    /// ```
    pub fn handle_upload<Request, Chunk, Reply, F>(
        self,
        action: UploadAction<Request, Chunk, Reply>,
        handler: impl Fn(Request, ChunkReceiver<Chunk>, CallContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Request: Message,
        Chunk: Message,
        Reply: Message,
        F: Future<Output = Result<Reply, Failure>> + Send + 'static,
    {
        let handler = move |request, call: CallContext| {
            handler(request, ChunkReceiver::open(call.clone()), call)
        };
        self.route(Route::new(action.declaration(), new_estimate(action.declaration()), handler))
    }

    /// Answers `action` with a `handler` that reads the caller's chunks, sends its own, and then
    /// returns the reply. Returning ends both streams.
    pub fn handle_duplex<Request, Sent, Answer, Reply, F>(
        self,
        action: DuplexAction<Request, Sent, Answer, Reply>,
        handler: impl Fn(Request, ChunkReceiver<Sent>, ChunkSender<Answer>, CallContext) -> F
        + Send
        + Sync
        + 'static,
    ) -> Self
    where
        Request: Message,
        Sent: Message,
        Answer: Message,
        Reply: Message,
        F: Future<Output = Result<Reply, Failure>> + Send + 'static,
    {
        let estimate = new_estimate(action.declaration());
        let of_chunks = estimate.clone();
        let handler = move |request, call: CallContext| {
            let answers = ChunkSender::new(call.clone(), of_chunks.clone());
            handler(request, ChunkReceiver::open(call.clone()), answers, call)
        };
        self.route(Route::new(action.declaration(), estimate, handler))
    }

    /// Asks `admit` about each peer at its handshake. A peer that it fails gets that failure and
    /// no connection. It must not block.
    pub fn admit(
        mut self,
        admit: impl Fn(&Peer) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.setup.admit = Some(Box::new(admit));
        self
    }

    /// Charges each call to the child of the server's budget that `choose` picks for it.
    ///
    /// A request counts against the node's budget while it arrives, and moves before it is decoded.
    /// If the chosen budget has no room, the call is refused and never runs. Essential calls stay.
    /// A body that waits for room, and a caller's chunks, wait for room in the chosen budget.
    pub fn charge_to(
        mut self,
        choose: impl Fn(&CallContext) -> Option<Breaker> + Send + Sync + 'static,
    ) -> Self {
        self.setup.choose_budget = Some(Box::new(choose));
        self
    }

    /// Has [`Server::drain`] run `hook` first, while the server still takes calls. This is for work
    /// that spans several calls, as a search does.
    pub fn before_drain<F>(mut self, hook: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.setup.before_drain.push(Box::new(move || hook().boxed()));
        self
    }

    /// Speaks TLS on every connection. For mutual TLS, give `config` a client verifier.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, config: Arc<crate::rpc::tls::ServerConfig>) -> Self {
        self.setup.tls = Some(config);
        self
    }

    /// Finishes the server. It listens nowhere yet.
    ///
    /// # Errors
    /// If a setting cannot work, or an action has two handlers.
    pub fn build(self) -> Result<Server, ConfigError> {
        self.config.validate()?;
        if let Some(name) = self.duplicate {
            let advice = if name.starts_with("shardwire/") {
                "register it once, with a request or a query that covers every case"
            } else {
                "rename or remove one"
            };
            return Err(ConfigError(format!("action {name:?} has two handlers; {advice}")));
        }
        Ok(Server(Arc::new(Shared::new(self.config, self.setup))))
    }

    pub(super) fn new(config: Config) -> Self {
        Self { config, setup: Setup::default(), duplicate: None }
    }

    fn route(mut self, route: Route) -> Self {
        let name = route.action.name;
        self.setup.has_priorities |= route.action.priority != Priority::Normal;
        if !self.setup.routes.add(route) {
            self.duplicate = Some(name);
        }
        self
    }
}

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder")
            .field("config", &self.config)
            .field("actions", &self.setup)
            .finish_non_exhaustive()
    }
}

fn new_estimate(action: Declaration) -> Arc<Estimate> {
    Arc::new(Estimate::new(action.answer_bytes, action.is_stream))
}
