//! Puts a server together from its handlers and hooks.

use std::fmt;
use std::future::ready;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;

use super::context::was_cancelled;
use super::route::Route;
use super::setup::Setup;
use super::shared::Shared;
use super::{CallContext, ChunkReceiver, ChunkSender, HEALTH, Health, IncomingCall, Server};
use crate::breaker::{Breaker, Priority};
use crate::connection::{Config, ConfigError};
use crate::failure::Failure;
use crate::rpc::action::Declaration;
use crate::rpc::{Action, DuplexAction, EndedCall, Message, Peer, StreamAction, UploadAction};
use crate::send_budget::Estimate;
use crate::wire::schema::Signature;

/// Makes a [`Server`].
#[must_use]
pub struct ServerBuilder {
    pub(super) config: Config,
    pub(super) setup: Setup,
    duplicate: Option<&'static str>,
}

impl ServerBuilder {
    /// Answers `action` with `handler`, which runs as a task of its own for each call.
    ///
    /// When the call is cancelled, the handler's future is dropped, unless the action
    /// [runs to its end](Action::runs_to_end). A panic fails that call alone.
    ///
    /// A handler must not block. One that does can hold up calls of any connection for as long,
    /// however many workers the runtime has. Use [`ServerBuilder::handle_blocking`].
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
        let signature = Signature::of::<Request, Reply>();
        self.route(Route::new((action.declaration(), signature), estimate, handler))
    }

    /// Answers `action` with a `handler` that blocks, on tokio's blocking threads.
    ///
    /// Nothing can stop it once it has started, so long work should poll
    /// [`CallContext::is_cancelled`]. Its call stays charged until it returns, and
    /// [`Server::drain`] waits for it.
    pub fn handle_blocking<Request: Message, Reply: Message>(
        self,
        action: Action<Request, Reply>,
        handler: impl Fn(Request, CallContext) -> Result<Reply, Failure> + Send + Sync + 'static,
    ) -> Self {
        let (handler, runs_to_end) = (Arc::new(handler), action.declaration().runs_to_end);
        let running = self.setup.running_to_end.clone();
        self.handle(action, move |request, call| {
            let (handler, span) = (handler.clone(), tracing::Span::current());
            let work = move || match call.0.cancellation.is_set() && !runs_to_end {
                true => Err(was_cancelled()),
                false => span.in_scope(|| handler(request, call.clone())),
            };
            running.spawn_blocking(work).map(|joined| match joined {
                Ok(reply) => reply,
                Err(error) => error
                    .try_into_panic()
                    .map_or_else(|_| Err(was_cancelled()), |panic| resume_unwind(panic)),
            })
        })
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
            handler(request, ChunkSender::new(call.clone(), &of_chunks), call)
        };
        let signature = Signature::of::<Request, Reply>().with_handler_chunk::<Chunk>();
        self.route(Route::new((action.declaration(), signature), estimate, handler))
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
        let estimate = new_estimate(action.declaration());
        let signature = Signature::of::<Request, Reply>().with_caller_chunk::<Chunk>();
        let declared = (action.declaration(), signature);
        self.route(Route::with_chunks(declared, estimate, ChunkReceiver::open, handler))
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
        let handler = move |request, chunks, call: CallContext| {
            let answers = ChunkSender::new(call.clone(), &of_chunks);
            handler(request, chunks, answers, call)
        };
        let signature = Signature::of::<Request, Reply>().with_caller_chunk::<Sent>();
        let declared = (action.declaration(), signature.with_handler_chunk::<Answer>());
        self.route(Route::with_chunks(declared, estimate, ChunkReceiver::open, handler))
    }

    /// Shows `interceptor` every call before its request is decoded: those of built-in actions, of
    /// actions that are added later, and of names that have no handler.
    ///
    /// If it fails a call, the handler [never runs](Failure::never_ran). Interceptors run in the
    /// order in which they were added, before [`charge_to`](Self::charge_to), and must not block.
    ///
    /// ```
    /// use shardwire::{Code, Config, Failure, Server};
    ///
    /// struct Tenant(String);
    ///
    /// let server = Server::builder(Config::default()).intercept(|call| {
    ///     let denied = || Failure::permanent(Code::DENIED, "name a tenant in the header \"tenant\"");
    ///     let tenant = call.header("tenant").ok_or_else(denied)?.to_owned();
    ///     call.insert_extension(Tenant(tenant));
    ///     Ok(())
    /// });
    /// ```
    pub fn intercept(
        mut self,
        interceptor: impl Fn(&mut IncomingCall<'_>) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.setup.interceptors.push(Box::new(interceptor));
        self
    }

    /// Tells `observer` of the end of every call that [`Stats::calls_total`](crate::Stats::calls_total)
    /// counts, refusals and requests that do not decode included. It must not block.
    pub fn observe(mut self, observer: impl Fn(&EndedCall<'_>) + Send + Sync + 'static) -> Self {
        self.setup.observers.add(observer);
        self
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
        #[cfg(feature = "schema")]
        self.finish_description();
        Ok(Server(Arc::new(Shared::new(self.config, self.setup))))
    }

    pub(super) fn new(config: Config) -> Self {
        let (priorities, has_priorities) =
            (config.priorities.clone(), !config.priorities.is_empty());
        #[cfg_attr(not(feature = "metrics"), expect(unused_mut))]
        let mut setup = Setup { priorities, has_priorities, ..Setup::default() };
        #[cfg(feature = "metrics")]
        crate::rpc::metrics::observe(&mut setup.observers, &config, &crate::rpc::metrics::SERVER);
        let is_draining = setup.has_begun_to_drain.clone();
        Self { config, setup, duplicate: None }.handle(HEALTH, move |(), _call| {
            ready(Ok(if is_draining.load(Relaxed) { Health::Draining } else { Health::Serving }))
        })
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
