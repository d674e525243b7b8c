//! A call before it is sent: its options, and the future that it becomes.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;

use super::exchange::{Exchange, KeptRequest};
use super::plan::CallPlan;
use super::{Collected, DuplexSender, Remote, Streaming, Upload};
use crate::breaker::{Admission, Breaker, Charged, Reservation, Tally};
use crate::connection::{
    self, CallOptions, Compression, MESSAGE_BYTES, Sizing, StreamOptions, UploadOptions,
};
use crate::failure::Failure;
use crate::rpc::action::Declaration;
use crate::rpc::{Action, DuplexAction, Message, StreamAction, UploadAction, now};
use crate::util::after;
use crate::wire::Encode;

/// A call that is ready to be sent. Set its options, then await it.
///
/// Dropping the future, or the stream, cancels the handler. The client sends a request again by
/// itself only if it [never ran](Failure::never_ran) because its connection was going away.
#[must_use = "a call is not sent until it is awaited"]
pub struct Call<A, Request> {
    plan: CallPlan,
    timeout: Option<Duration>,
    /// Present if the call has a window of its own.
    window_bytes: Option<usize>,
    chunk_bytes: usize,
    request: Request,
    first_chunk: Option<Box<dyn Encode + Send + Sync>>,
    action: PhantomData<A>,
}

impl<A, Request> Call<A, Request> {
    /// Fails the call, on both nodes, if it has not ended this long after it was awaited.
    ///
    /// A single reply has [`Config::call_timeout`](crate::Config::call_timeout) by default, and a
    /// stream no deadline.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Adds a header, such as a trace context or a tenant.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.plan.options.headers.push((name.into().into(), value.into()));
        self
    }

    /// Calls `name` instead of the action's own, with the same types. This is how an action that is
    /// a [prefix](Action::prefix) is called. Give the whole name.
    pub fn named(mut self, name: impl Into<Arc<str>>) -> Self {
        self.plan.options.action.given = Some(name.into());
        self
    }

    /// Marks the call's [name](Call::named) as safe to use as a label of metrics. Without this,
    /// observers see only the prefix until a call of that name has succeeded. Never use it for a name
    /// that comes from untrusted input.
    pub fn vouch_for_name(mut self) -> Self {
        self.plan.options.action.is_vouched_for = true;
        self
    }

    /// Fails at once if the node's last dial has failed, instead of waiting for the next.
    ///
    /// The failure is that dial's, and the call [never ran](Failure::never_ran). The node is dialled
    /// in the background meanwhile, so calls pass again soon after it is back. A failure that is
    /// older than twice [`Config::max_dial_backoff`](crate::Config::max_dial_backoff) does not count.
    pub fn fail_fast(mut self) -> Self {
        self.plan.fails_fast = true;
        self
    }

    /// Counts the call in [`Stats::hedges_total`](crate::Stats::hedges_total), as a second try that
    /// is sent because the first is slow.
    pub fn count_as_hedge(mut self) -> Self {
        self.plan.is_hedge = true;
        self
    }

    /// Charges the call and its answers to `budget`, which must be a child of the client's.
    /// With any other, the call fails with [`Code::INVALID_REQUEST`](crate::Code::INVALID_REQUEST).
    pub fn budget(mut self, budget: &Breaker) -> Self {
        self.plan.options.budget = budget.clone();
        self
    }

    /// Says that the caller keeps all that is charged to `kept` until this call has ended.
    ///
    /// The call then fails at once when a message cannot fit beside that, instead of waiting for
    /// room that will not come. [`Call::collect`] does this by itself.
    pub fn keeping(mut self, kept: &Tally) -> Self {
        self.plan.options.tally = Some(kept.budget().clone());
        self
    }

    /// How the call is compressed, in both directions, instead of
    /// [`Config::compression`](crate::Config::compression).
    pub fn compression(mut self, compression: Compression) -> Self {
        self.plan.options.compression = compression;
        self
    }

    /// Has the request wait here until its node has reserved room for it, instead of crossing the
    /// link and being refused. Requests get their room in order, and wait until the call's deadline.
    ///
    /// That costs a round trip. Calls of [`Priority::Bulk`](crate::Priority::Bulk) always do it. A request of up to 4 KiB
    /// never waits, and nor does any below [`Version::UPLOADS`](crate::wire::Version::UPLOADS).
    pub fn queue_request(mut self) -> Self {
        self.plan.options.waits_for_room = true;
        self
    }

    pub(super) fn new(remote: Remote, action: Declaration, request: Request) -> Self {
        let config = remote.client.config();
        let chunk_bytes = config.chunk_bytes;
        let options = CallOptions {
            admission: action.admission(),
            priority: action.priority,
            compression: config.compression,
            upload: action.is_upload.then(UploadOptions::default),
            ..CallOptions::new(action.name, config.budget.clone())
        };
        let plan = CallPlan {
            remote,
            options,
            credit_is_optional: false,
            fails_fast: false,
            is_hedge: false,
        };
        Self {
            plan,
            timeout: None,
            window_bytes: None,
            chunk_bytes,
            request,
            first_chunk: None,
            action: PhantomData,
        }
    }

    fn set_first_chunk(mut self, chunk: impl Message, has_ended: bool) -> Self {
        self.first_chunk = Some(Box::new(chunk));
        self.plan.options.upload = Some(UploadOptions { has_ended });
        self
    }

    /// For a call with chunks in either direction, which has no deadline unless it sets one.
    fn into_exchange(self, is_stream: bool) -> (Box<Exchange>, KeptRequest)
    where
        Request: Message,
    {
        let Self { mut plan, timeout, window_bytes, chunk_bytes, request, first_chunk, .. } = self;
        let config = plan.remote.client.config();
        let sizing = if window_bytes.is_some() { Sizing::Fixed } else { config.sizing(0) };
        let window_bytes = window_bytes.unwrap_or(config.window_bytes);
        let chunk_bytes = chunk_bytes.min(window_bytes.saturating_sub(MESSAGE_BYTES));
        plan.options.deadline = timeout.map(|timeout| after(now(), timeout));
        plan.options.stream =
            is_stream.then_some(StreamOptions { window_bytes, chunk_bytes, sizing });
        (Box::new(Exchange::new(plan)), KeptRequest { body: Box::new(request), first_chunk })
    }
}

impl<Request: Message, Reply: Message> Call<Action<Request, Reply>, Request> {
    /// Has the reply wait on its node until the budget has room, instead of being refused. A reply
    /// of up to `expected_bytes` costs no extra round trip while the budget is mostly free.
    ///
    /// Below [`Version::STREAMS`](crate::wire::Version::STREAMS) this does nothing.
    pub fn wait_for_room(mut self, expected_bytes: usize) -> Self {
        self.plan.options.stream = Some(StreamOptions {
            window_bytes: expected_bytes.saturating_add(MESSAGE_BYTES),
            chunk_bytes: expected_bytes,
            sizing: Sizing::Fixed,
        });
        self.plan.credit_is_optional = true;
        self
    }
}

impl<Request: Message, Reply: Message> IntoFuture for Call<Action<Request, Reply>, Request> {
    type Output = Result<Charged<Reply>, Failure>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { mut plan, timeout, request, .. } = self;
        let timeout = timeout.unwrap_or(plan.remote.client.config().call_timeout);
        plan.options.deadline = Some(after(now(), timeout));
        let mut exchange = Exchange::new(plan);
        Box::pin(async move {
            poll_fn(|cx| exchange.poll_reply(cx, Some(connection::Request::of(&request)))).await
        })
    }
}

impl<Request: Message, Chunk: Message, Reply: Message>
    Call<StreamAction<Request, Chunk, Reply>, Request>
{
    /// Fixes how far the stream may run ahead of its consumer, instead of
    /// [`Config::window_bytes`](crate::Config::window_bytes). A larger message still passes, alone.
    pub fn window_bytes(mut self, bytes: usize) -> Self {
        self.window_bytes = Some(bytes);
        self
    }

    /// The largest chunk to ask for, instead of [`Config::chunk_bytes`](crate::Config::chunk_bytes).
    /// The handler reads it from [`ChunkSender::chunk_bytes`](crate::ChunkSender::chunk_bytes).
    /// It is cut to fit the window.
    pub fn chunk_bytes(mut self, bytes: usize) -> Self {
        self.chunk_bytes = bytes;
        self
    }

    /// Reads the whole stream and keeps it. Dropping the future cancels the call.
    ///
    /// # Errors
    /// If the call fails, and at once if the result outgrows the budget.
    pub async fn collect(self) -> Result<Collected<Chunk, Reply>, Failure> {
        let tally = self.plan.options.budget.tally();
        let kept = tally.budget();
        let mut stream = self.budget(kept).keeping(&tally).await?;
        let (mut chunks, mut charge) = (Vec::new(), Reservation::empty(kept));
        while let Some(chunk) = stream.try_next().await? {
            if chunks.len() == chunks.capacity() {
                let more = chunks.len().max(4);
                let bytes = more * size_of::<Charged<Chunk>>();
                let grown = charge.grow(Admission::Ordinary.class(), bytes, kept.used());
                grown.map_err(|trip| stream.give_up(trip.into()))?;
                chunks.reserve_exact(more);
            }
            chunks.push(chunk);
        }
        let chunks = Charged::new(chunks, Some(charge));
        Ok(Collected { chunks, reply: stream.reply().await? })
    }
}

impl<Request: Message, Chunk: Message, Reply: Message> IntoFuture
    for Call<StreamAction<Request, Chunk, Reply>, Request>
{
    type Output = Result<Streaming<Chunk, Reply>, Failure>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        let (mut exchange, kept_request) = self.into_exchange(true);
        Box::pin(async move {
            poll_fn(|cx| exchange.poll_open(cx, kept_request.request())).await?;
            Ok(Streaming::new(exchange, Some(kept_request)))
        })
    }
}

impl<Request: Message, Chunk: Message, Reply: Message>
    Call<UploadAction<Request, Chunk, Reply>, Request>
{
    /// Sends the first chunk with the request, which saves it the round trip for credit. There is
    /// room for one, so this replaces any that was set before.
    pub fn first_chunk(self, chunk: Chunk) -> Self {
        self.set_first_chunk(chunk, false)
    }

    /// Like `first_chunk`, and ends the stream too, so that the call takes one round trip.
    pub fn only_chunk(self, chunk: Chunk) -> Self {
        self.set_first_chunk(chunk, true)
    }
}

impl<Request: Message, Chunk: Message, Reply: Message> IntoFuture
    for Call<UploadAction<Request, Chunk, Reply>, Request>
{
    type Output = Result<Upload<Chunk, Reply>, Failure>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        let (mut exchange, kept_request) = self.into_exchange(false);
        Box::pin(async move {
            let (sink, kept_request) = DuplexSender::open(&mut exchange, kept_request).await?;
            Ok(Upload::new(sink, exchange, kept_request))
        })
    }
}

impl<Request: Message, Sent: Message, Answer: Message, Reply: Message>
    Call<DuplexAction<Request, Sent, Answer, Reply>, Request>
{
    /// Sends the first chunk with the request, which saves it the round trip for credit. There is
    /// room for one, so this replaces any that was set before.
    pub fn first_chunk(self, chunk: Sent) -> Self {
        self.set_first_chunk(chunk, false)
    }

    /// Like `first_chunk`, and ends the caller's stream too. Awaiting the call then waits for no
    /// answer, and a refusal is the first item that comes back.
    pub fn only_chunk(self, chunk: Sent) -> Self {
        self.set_first_chunk(chunk, true)
    }

    /// Fixes how far the answers may run ahead of their consumer, instead of
    /// [`Config::window_bytes`](crate::Config::window_bytes).
    pub fn window_bytes(mut self, bytes: usize) -> Self {
        self.window_bytes = Some(bytes);
        self
    }

    /// How many bytes the handler may send before this side grants more. They are reserved when the
    /// call opens, and a longer first answer costs one more round trip. Default: a whole chunk.
    ///
    /// Lower it for calls that are many, and mostly have one small answer: first credit takes at most
    /// an eighth of the budget, and a call that finds none left pays that round trip too.
    pub fn first_credit_bytes(mut self, bytes: usize) -> Self {
        self.plan.options.first_credit_bytes = bytes;
        self
    }

    /// The largest answer to ask for, instead of [`Config::chunk_bytes`](crate::Config::chunk_bytes).
    pub fn chunk_bytes(mut self, bytes: usize) -> Self {
        self.chunk_bytes = bytes;
        self
    }
}

impl<Request: Message, Sent: Message, Answer: Message, Reply: Message> IntoFuture
    for Call<DuplexAction<Request, Sent, Answer, Reply>, Request>
{
    type Output = Result<(DuplexSender<Sent>, Streaming<Answer, Reply>), Failure>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        let (mut exchange, kept_request) = self.into_exchange(true);
        Box::pin(async move {
            let (sink, kept_request) = DuplexSender::open(&mut exchange, kept_request).await?;
            Ok((sink, Streaming::new(exchange, kept_request)))
        })
    }
}

impl<A, Request> fmt::Debug for Call<A, Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("action", &self.plan.options.action)
            .field("remote", &self.plan.remote)
            .finish_non_exhaustive()
    }
}
