//! The handler's end of a caller's stream.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::Stream;
use tokio::io::AsyncBufRead;

use super::connection::ReadError;
use super::context::{CallContext, CallState, UploadState, was_cancelled};
use super::route::{Body, reader};
use crate::breaker::waiter::{Purpose, Waiter};
use crate::breaker::{Breaker, Charged};
use crate::connection::MESSAGE_BYTES;
use crate::failure::Failure;
use crate::rpc::byte_streams::ChunkReader;
use crate::rpc::receiving::{RoomWait, UndecodedChunk};
use crate::rpc::{Message, now};
use crate::util::lock;
use crate::wire::DecodeError;

/// The chunks that a caller sends, in order.
///
/// The caller runs ahead of the reader by a window at most. The stream ends without an error only
/// if the caller has ended it, so an upload that was cut never looks whole. An error fails the
/// call, and nothing follows it. Reading is cancel safe.
///
/// Dropping it, or returning from the handler, tells the caller to send no more.
#[must_use = "dropping it tells the caller to send no more"]
pub struct ChunkReceiver<Chunk> {
    call: CallContext,
    budget: Breaker,
    first_chunk: Option<Charged<Chunk>>,
    undecoded: Option<Box<UndecodedChunk>>,
    state: State,
}

/// No chunk is ever pinned.
impl<Chunk> Unpin for ChunkReceiver<Chunk> {}

enum State {
    Open(RoomWait),
    Ended,
    Failed(Failure),
}

impl<Chunk: Message> ChunkReceiver<Chunk> {
    /// Tells the caller that the handler has started, unless the first chunk cannot be decoded.
    ///
    /// That chunk was admitted as part of the request, above the streams' mark. If such chunks
    /// waited to be decoded, they could hold the very room that they wait for.
    pub(super) fn open(call: &CallContext, request: &Body) -> Result<Self, Failure> {
        let (budget, upload) = (call.budget(), upload_of(&call.0));
        let first_bytes = lock(&upload.first_chunk).take();
        let first_chunk = first_bytes
            .map(|bytes| reader(call, &budget, &bytes, request.held_bytes).finish())
            .transpose();
        let first_chunk = first_chunk.map_err(|error| undecodable(call, &error))?;
        let state = if upload.terms.has_ended {
            State::Ended
        } else {
            let key = call.0.sending.key;
            call.0.connection.update(|connection| connection.open_intake(now(), key, &budget));
            State::Open(RoomWait::default())
        };
        Ok(Self { call: call.clone(), budget, first_chunk, undecoded: None, state })
    }

    fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Failure>> {
        let State::Open(room_wait) = &mut self.state else { return Poll::Ready(Ok(None)) };
        let (call, priority) = (&self.call.0, self.call.0.sending.terms.priority);
        let begin = |bytes| Waiter::new(&self.budget, bytes, priority, Purpose::Chunk);
        let read = ready!(call.connection.poll_read(cx, call.sending.key, room_wait, begin));
        match &read {
            Ok(Some(chunk)) => call.note_received(chunk.len()),
            Ok(None) => self.state = State::Ended,
            Err(_) => {}
        }
        Poll::Ready(read.map_err(|error| match error {
            ReadError::NoRoom(trip) => self.fail_call(Failure::tripped(
                format_args!("a chunk of {:?}", self.call.action()),
                &trip,
            )),
            ReadError::CallEnded => was_cancelled(),
        }))
    }

    /// A handler that overlooks the error must not be able to reply as if all had come.
    fn fail_call(&self, failure: Failure) -> Failure {
        let CallState { connection, sending, .. } = &*self.call.0;
        connection.update(|connection| connection.interrupt(sending.key, &failure));
        failure
    }

    /// `Ok(None)` is the end.
    fn poll_chunk(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Charged<Chunk>>, Failure>> {
        if let Some(chunk) = self.first_chunk.take() {
            return Poll::Ready(Ok(Some(chunk)));
        }
        let error = loop {
            let (bytes, room) = if let Some(undecoded) = &mut self.undecoded {
                let CallState { connection, sending, .. } = &*self.call.0;
                let priority = sending.terms.priority;
                let begin = |bytes| Waiter::new(&self.budget, bytes, priority, Purpose::Decoding);
                match ready!(undecoded.poll_room(cx, &connection.runtime, begin)) {
                    Ok(room) => (undecoded.bytes.clone(), Some(room)),
                    Err(_) => break undecoded.error.clone(),
                }
            } else {
                let Some(bytes) = ready!(self.poll_bytes(cx))? else {
                    return Poll::Ready(Ok(None));
                };
                (bytes, None)
            };
            self.undecoded = None;
            let reader = reader(&self.call, &self.budget, &bytes, bytes.len() + MESSAGE_BYTES);
            let decoded = reader.with_room(room).finish();
            match decoded.map_err(|error| UndecodedChunk::new(bytes, error)) {
                Ok(chunk) => return Poll::Ready(Ok(Some(chunk))),
                Err(Ok(undecoded)) => self.undecoded = Some(undecoded),
                Err(Err(error)) => break error,
            }
        };
        self.undecoded = None;
        Poll::Ready(Err(self.fail_call(undecodable(&self.call, &error))))
    }
}

impl ChunkReceiver<Bytes> {
    /// The chunks as one run of bytes, for [`tokio::io::copy_buf`] or anything else that reads.
    ///
    /// A failure becomes an I/O error, and `?` in a handler turns that back into it.
    pub fn into_reader(self) -> impl AsyncBufRead + Send + Unpin + 'static {
        let failure = match &self.state {
            State::Failed(failure) => Some(failure.clone()),
            State::Open(_) | State::Ended => None,
        };
        ChunkReader::new(self, failure)
    }
}

impl<Chunk: Message> Stream for ChunkReceiver<Chunk> {
    type Item = Result<Charged<Chunk>, Failure>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = ready!(self.poll_chunk(cx)).transpose();
        if let Some(Err(failure)) = &next {
            self.state = State::Failed(failure.clone());
        }
        Poll::Ready(next)
    }
}

impl<Chunk> Drop for ChunkReceiver<Chunk> {
    fn drop(&mut self) {
        // The handler's task tells the caller, unless the handler has an answer that says more.
        if matches!(self.state, State::Open(_)) {
            upload_of(&self.call.0).is_declined.store(true, SeqCst);
            self.call.0.cancellation.wake_task();
        }
    }
}

impl<Chunk> fmt::Debug for ChunkReceiver<Chunk> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChunkReceiver").field(&self.call).finish()
    }
}

fn undecodable(call: &CallContext, error: &DecodeError) -> Failure {
    Failure::undecodable(format_args!("a chunk of {:?}", call.action()), error)
}

fn upload_of(call: &CallState) -> &UploadState {
    call.upload.as_ref().expect("only a call that sends chunks is routed to such a handler")
}
