//! The caller's end of a stream.

use std::fmt;
use std::marker::PhantomData;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use futures_util::{Stream, StreamExt};

use super::exchange::{Answer, Exchange, Plan};
use crate::breaker::Charged;
use crate::failure::{Code, Failure};
use crate::rpc::Message;
use crate::wire::Encode;

type Request = Box<dyn Encode + Send + Sync>;

/// The chunks of a stream, and then its [reply](Streaming::reply).
///
/// The sender runs ahead of the reader by a window at most. A stream that ends without an error is
/// complete, and after an error it yields nothing more. Dropping it cancels the handler. Reading
/// is cancel safe: a read that is given up loses nothing.
#[must_use = "dropping a stream cancels it"]
pub struct Streaming<Chunk, Reply = ()> {
    state: State<Chunk, Reply>,
    chunk: PhantomData<fn() -> Chunk>,
}

enum State<Chunk, Reply> {
    /// The request is kept until an answer shows that it will not be sent again.
    Open(Box<Plan>, Exchange, Option<Request>),
    Reopening(BoxFuture<'static, Result<Streaming<Chunk, Reply>, Failure>>),
    Ended(Option<Result<Charged<Reply>, Failure>>),
}

impl<Chunk: Message, Reply: Message> Streaming<Chunk, Reply> {
    /// The reply that ends the stream. Chunks that were not read yet are read and dropped.
    /// Dropping the future cancels the call.
    ///
    /// # Errors
    /// If the call failed, even if the stream has yielded that failure already.
    pub async fn reply(mut self) -> Result<Charged<Reply>, Failure> {
        while self.next().await.is_some() {}
        match self.state {
            State::Ended(Some(end)) => end,
            _ => Err(Failure::permanent(Code::INTERNAL, "the stream panicked when it was read")),
        }
    }

    pub(super) async fn open(mut plan: Box<Plan>, request: Request) -> Result<Self, Failure> {
        let exchange = plan.open(&*request).await?;
        Ok(Self { state: State::Open(plan, exchange, Some(request)), chunk: PhantomData })
    }

    /// `Ok(None)` is the end.
    fn poll_chunk(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Charged<Chunk>>, Failure>> {
        loop {
            let (plan, exchange, request) = match &mut self.state {
                State::Open(plan, exchange, request) => (plan, exchange, request),
                State::Reopening(opening) => {
                    *self = ready!(opening.as_mut().poll(cx))?;
                    continue;
                }
                State::Ended(_) => return Poll::Ready(Ok(None)),
            };
            match (ready!(exchange.poll_answer(cx, &plan.options)), request.take()) {
                (Ok(Answer::Chunk(chunk)), _) => {
                    return Poll::Ready(exchange.decode(plan, &chunk).map(Some));
                }
                (Ok(Answer::Reply(reply)), _) => {
                    self.state = State::Ended(Some(Ok(exchange.decode(plan, &reply)?)));
                }
                (Err(failure), Some(request)) if plan.should_resend(&exchange.owner, &failure) => {
                    if let State::Open(plan, ..) = mem::replace(&mut self.state, State::Ended(None))
                    {
                        self.state = State::Reopening(Box::pin(Self::open(plan, request)));
                    }
                }
                (Err(failure), _) => return Poll::Ready(Err(failure)),
            }
        }
    }
}

impl<Chunk: Message, Reply: Message> Stream for Streaming<Chunk, Reply> {
    type Item = Result<Charged<Chunk>, Failure>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = ready!(self.poll_chunk(cx));
        if let Err(failure) = &next {
            self.state = State::Ended(Some(Err(failure.clone())));
        }
        Poll::Ready(next.transpose())
    }
}

// The reply is only stored, never pinned.
impl<Chunk, Reply> Unpin for Streaming<Chunk, Reply> {}

impl<Chunk, Reply> fmt::Debug for Streaming<Chunk, Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_ended = matches!(self.state, State::Ended(_));
        f.debug_struct("Streaming").field("has_ended", &has_ended).finish_non_exhaustive()
    }
}

/// A whole stream, kept.
#[derive(Debug)]
#[non_exhaustive]
pub struct Collected<Chunk, Reply = ()> {
    /// The chunks, in order.
    pub chunks: Charged<Vec<Charged<Chunk>>>,
    /// The reply that ended the stream.
    pub reply: Charged<Reply>,
}
