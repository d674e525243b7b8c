//! The caller's end of a stream.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::io::AsyncBufRead;

use super::exchange::{Answer, Exchange, KeptRequest};
use crate::breaker::Charged;
use crate::failure::Failure;
use crate::rpc::Message;
use crate::rpc::byte_streams::ChunkReader;
use crate::rpc::receiving::UndecodedChunk;

/// The chunks of a stream, and then its [reply](Streaming::reply).
///
/// The sender runs ahead of the reader by a window at most. A stream that ends without an error is
/// complete, and after an error it yields nothing more. Dropping it cancels the handler. Reading
/// is cancel safe: a read that is given up loses nothing.
#[must_use = "dropping a stream cancels it"]
pub struct Streaming<Chunk, Reply = ()> {
    state: State<Reply>,
    undecoded: Option<Box<UndecodedChunk>>,
    chunk: PhantomData<fn() -> Chunk>,
}

enum State<Reply> {
    /// The request is kept until an answer shows that it will not be sent again.
    Open(Box<Exchange>, Option<KeptRequest>),
    Ended(Result<Charged<Reply>, Failure>),
}

impl<Chunk: Message, Reply: Message> Streaming<Chunk, Reply> {
    /// The reply that ends the stream. Chunks that were not read yet are read and dropped.
    /// Dropping the future cancels the call.
    ///
    /// # Errors
    /// If the call failed, even if the stream has yielded that failure already.
    pub async fn reply(mut self) -> Result<Charged<Reply>, Failure> {
        loop {
            if let State::Ended(end) = self.state {
                return end;
            }
            self.next().await;
        }
    }

    /// Whether the next chunk is ready, and waits for room in this node's budget. A reader that
    /// keeps its own time can then tell that the sender is not to blame.
    pub fn is_waiting_for_room(&self) -> bool {
        self.undecoded.is_some()
            || matches!(&self.state, State::Open(exchange, _) if exchange.is_waiting_for_room())
    }

    /// How far the sender may run ahead for now, or zero once it has sent everything. See
    /// [`Config::window_bytes`](crate::Config::window_bytes).
    pub fn window_bytes(&self) -> usize {
        let State::Open(exchange, _) = &self.state else { return 0 };
        exchange.window_bytes().unwrap_or(0)
    }

    /// With its `kept_request`, the call can still be sent again.
    pub(super) fn new(exchange: Box<Exchange>, kept_request: Option<KeptRequest>) -> Self {
        Self { state: State::Open(exchange, kept_request), undecoded: None, chunk: PhantomData }
    }

    /// The reader has met a failure of its own, and is about to drop the stream for it.
    pub(super) fn give_up(&mut self, failure: Failure) -> Failure {
        match &mut self.state {
            State::Open(exchange, _) => exchange.note_failure(failure),
            State::Ended(_) => failure,
        }
    }

    /// `Ok(None)` is the end.
    fn poll_chunk(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Charged<Chunk>>, Failure>> {
        let State::Open(exchange, request) = &mut self.state else { return Poll::Ready(Ok(None)) };
        loop {
            let mut room = None;
            let answer = match &mut self.undecoded {
                Some(undecoded) => {
                    room = Some(ready!(exchange.poll_room_to_decode(cx, undecoded))?);
                    Answer::Chunk(undecoded.bytes.clone())
                }
                None => {
                    ready!(exchange.poll_answer(cx, request.as_ref().map(KeptRequest::request)))?
                }
            };
            *request = None;
            match answer {
                Answer::Chunk(bytes) => {
                    if let Some(chunk) = exchange.decode_chunk(bytes, room, &mut self.undecoded)? {
                        return Poll::Ready(Ok(Some(chunk)));
                    }
                }
                Answer::Reply(reply) => {
                    self.state = State::Ended(Ok(exchange.decode(&reply)?));
                    return Poll::Ready(Ok(None));
                }
            }
        }
    }
}

impl<Reply: Message> Streaming<Bytes, Reply> {
    /// The chunks as one run of bytes, for [`tokio::io::copy_buf`] or anything else that reads.
    /// Its end is the call's success. The reply is dropped.
    ///
    /// A failure becomes an I/O error, which `Failure::from` turns back into it.
    pub fn into_reader(self) -> impl AsyncBufRead + Send + Unpin + 'static {
        let failure = match &self.state {
            State::Ended(Err(failure)) => Some(failure.clone()),
            State::Open(..) | State::Ended(Ok(_)) => None,
        };
        ChunkReader::new(self, failure)
    }
}

impl<Chunk: Message, Reply: Message> Stream for Streaming<Chunk, Reply> {
    type Item = Result<Charged<Chunk>, Failure>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = ready!(self.poll_chunk(cx));
        if let Err(failure) = &next {
            (self.state, self.undecoded) = (State::Ended(Err(failure.clone())), None);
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
