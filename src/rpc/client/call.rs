//! A call before it is sent: its options, and the future that it becomes.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;

use super::exchange::{Answer, Exchange, Plan};
use super::{Collected, Remote, Streaming};
use crate::breaker::{Admission, Breaker, Charged, Reservation, Tally};
use crate::connection::{CallOptions, MESSAGE_BYTES, StreamOptions};
use crate::failure::{Code, Failure};
use crate::rpc::action::Declaration;
use crate::rpc::{Action, Message, StreamAction, now};
use crate::util::after;

/// A call that is ready to be sent. Set its options, then await it.
///
/// Dropping the future, or the stream, cancels the handler. The client sends a request again by
/// itself only if it [never ran](Failure::never_ran) because its connection was going away.
#[must_use = "a call is not sent until it is awaited"]
pub struct Call<A, Request> {
    plan: Plan,
    timeout: Option<Duration>,
    window_bytes: usize,
    chunk_bytes: usize,
    request: Request,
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

    /// Charges the call and its answers to `budget`, which must be a child of the client's.
    /// With any other, the call fails with [`Code::INVALID_REQUEST`].
    pub fn budget(mut self, budget: &Breaker) -> Self {
        self.plan.options.budget = budget.clone();
        self
    }

    /// Says that the caller keeps all that is charged to `kept` until this call has ended.
    ///
    /// The call then fails at once when a message cannot fit beside that, instead of waiting for
    /// room that will not come. [`Call::collect`] does this by itself.
    pub fn keeping(mut self, kept: &Tally) -> Self {
        self.plan.options.keeps = Some(kept.budget().clone());
        self
    }

    pub(super) fn new(remote: Remote, action: Declaration, request: Request) -> Self {
        let config = remote.client.config();
        let (window_bytes, chunk_bytes) = (config.window_bytes, config.chunk_bytes);
        let options = CallOptions {
            action: action.name,
            admission: action.admission,
            deadline: None,
            headers: Vec::new(),
            budget: config.budget.clone(),
            keeps: None,
            stream: None,
        };
        let plan = Plan { remote, options, credit_is_optional: false };
        Self { plan, timeout: None, window_bytes, chunk_bytes, request, action: PhantomData }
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
            match poll_fn(|cx| exchange.poll_answer(cx, Some(&request))).await? {
                Answer::Reply(reply) => exchange.decode(&reply),
                Answer::Chunk(_) => {
                    let action = exchange.plan.options.action;
                    let message =
                        format_args!("{action:?} is a stream on that node; call it as one");
                    Err(Failure::permanent(Code::BAD_MESSAGE, message))
                }
            }
        })
    }
}

impl<Request: Message, Chunk: Message, Reply: Message>
    Call<StreamAction<Request, Chunk, Reply>, Request>
{
    /// How far the stream may run ahead of its consumer, instead of
    /// [`Config::window_bytes`](crate::Config::window_bytes). A larger message still passes, alone.
    pub fn window_bytes(mut self, bytes: usize) -> Self {
        self.window_bytes = bytes;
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
                charge.grow(
                    Admission::Ordinary.class(),
                    more * size_of::<Charged<Chunk>>(),
                    kept.used(),
                )?;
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
        let Self { mut plan, timeout, window_bytes, chunk_bytes, request, .. } = self;
        let chunk_bytes = chunk_bytes.min(window_bytes.saturating_sub(MESSAGE_BYTES));
        plan.options.deadline = timeout.map(|timeout| after(now(), timeout));
        plan.options.stream = Some(StreamOptions { window_bytes, chunk_bytes });
        Box::pin(Streaming::open(Box::new(Exchange::new(plan)), Box::new(request)))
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
