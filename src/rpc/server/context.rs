//! What a handler holds: the facts of its call, and the sending end of its stream.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{Either, select};
use futures_util::{Stream, StreamExt};
use tokio::io::AsyncRead;

use super::cancellation::{Cancellable, Cancellation};
use super::connection::ListenerConnection;
use super::extras::CallExtras;
use crate::breaker::{Breaker, Charged, Reservation};
use crate::connection::{MESSAGE_BYTES, timed_out};
use crate::failure::{Code, Failure};
use crate::frame::{Kind, Name, UploadTerms};
use crate::rpc::byte_streams::read_chunk;
use crate::rpc::sending::{Encoded, Sendable, SendingCall, pause_after};
use crate::rpc::{Message, Peer, now};
use crate::send_budget::{Estimate, SMALL_ANSWER_BYTES};
use crate::util::lock;
use crate::wire;

/// However small a caller wants its chunks, a reader is not cut finer than this.
const MIN_READ_BYTES: usize = 1024;

/// A caller cancels its call at the deadline, and that races this side's own timer. A CANCEL that
/// comes so shortly before the deadline counts as a timeout.
const DEADLINE_JITTER: Duration = Duration::from_millis(10);

/// A handler's view of its call.
///
/// The call stays charged, and counts as running, until the last clone is dropped. Give blocking
/// work a clone: it can then see the cancellation, and is accounted for until it has really ended.
#[derive(Clone)]
pub struct CallContext(pub(super) Arc<CallState>);

pub(super) struct CallState {
    pub connection: Arc<ListenerConnection>,
    pub sending: SendingCall,
    pub headers: Charged<Vec<(Name, Bytes)>>,
    pub deadline: Option<Instant>,
    /// The largest chunk that the caller wants, if it gave credit.
    pub chunk_bytes: Option<usize>,
    /// Present if the caller sends chunks.
    pub upload: Option<Box<UploadState>>,
    pub cancellation: Cancellation,
    pub charge: Mutex<Reservation>,
    pub extras: Option<Box<CallExtras>>,
}

pub(super) struct UploadState {
    pub terms: UploadTerms,
    /// The chunk that came with the request, until the handler has it.
    pub first_chunk: Mutex<Option<Bytes>>,
    /// Set when the handler drops its receiver, and cleared when the caller has been told.
    pub is_declined: AtomicBool,
}

impl CallState {
    pub(super) fn counts_as_stream(&self) -> bool {
        self.chunk_bytes.is_some() || self.upload.is_some()
    }

    /// That of the call's name under a prefix, and else its action's.
    #[inline]
    pub(super) fn estimate<'a>(&'a self, of_action: &'a Arc<Estimate>) -> &'a Arc<Estimate> {
        let named = self.extras.as_ref().and_then(|extras| extras.estimate.as_ref());
        named.map_or(of_action, |named| &named.value)
    }

    #[inline]
    pub(super) fn note_sent(&self, bytes: usize) {
        self.extras.iter().for_each(|it| _ = it.sent_bytes.fetch_add(bytes as u64, Relaxed));
    }

    pub(super) fn note_received(&self, bytes: usize) {
        self.extras.iter().for_each(|it| _ = it.received_bytes.fetch_add(bytes as u64, Relaxed));
    }

    #[inline]
    pub(super) fn record_outcome(&self, outcome: impl FnOnce() -> Result<(), Failure>) {
        if let Some(extras) = &self.extras {
            extras.record_outcome(outcome);
        }
    }
}

impl CallContext {
    /// The caller, with the versions that the connection uses.
    pub fn peer(&self) -> &Peer {
        self.0.connection.peer.get().expect("a peer is admitted before its first call")
    }

    /// The name or the [prefix](crate::Action::prefix) that the action was declared with. An
    /// interceptor finds it empty for a call that no handler takes.
    pub fn action(&self) -> &'static str {
        self.0.sending.terms.action
    }

    /// The name that the caller gave. Under a prefix it may be any text of any length: check it
    /// before you keep it, and escape it to print it.
    pub fn name(&self) -> &str {
        let given = self.0.extras.as_ref().and_then(|extras| extras.name.as_ref());
        given.map_or(self.action(), Name::as_str)
    }

    /// Marks the call's [name](CallContext::name) as a real one. Observers and metrics then get it in
    /// place of the prefix, and the server learns how long its answers are.
    ///
    /// A successful reply does this by itself. Call it in a stream that may never reply.
    pub fn vouch_for_name(&self) {
        if let Some(extras) = &self.0.extras {
            extras.keep_name(&self.0.connection.config);
        }
    }

    /// The value of this type that an interceptor has [inserted](crate::IncomingCall::insert_extension).
    pub fn extension<T: 'static>(&self) -> Option<&T> {
        self.0.extras.as_ref()?.extensions.get()?.get()
    }

    /// The first header with this name, if it is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers()
            .find(|(known, _)| *known == name)
            .and_then(|(_, value)| str::from_utf8(value).ok())
    }

    /// Every header, in the order in which the caller added them.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.headers.iter().map(|(name, value)| (name.as_str(), &value[..]))
    }

    /// How long until the call's deadline, if it has one. Pass it on to the calls that this one makes.
    pub fn time_left(&self) -> Option<Duration> {
        self.0.deadline.map(|deadline| deadline.saturating_duration_since(now()))
    }

    /// Whether the answer is no longer wanted: the caller gave up, the deadline passed, the
    /// connection was lost, or the handler has returned. Blocking code should poll this.
    pub fn is_cancelled(&self) -> bool {
        self.0.cancellation.is_set() || self.time_left().is_some_and(|left| left.is_zero())
    }

    /// Finishes when the call [is cancelled](CallContext::is_cancelled). Cancel safe.
    pub async fn cancelled(&self) {
        self.0.cancellation.wait().await;
    }

    /// Finishes when the server [drains](crate::Server::drain), and waits for this call to end.
    ///
    /// A handler whose stream has no end of its own should then return. Its caller has been told
    /// to open no more calls on this connection. Cancel safe.
    pub async fn draining(&self) {
        self.0.connection.draining.cancelled().await;
    }

    /// Whether [`CallContext::draining`] has finished.
    pub fn is_draining(&self) -> bool {
        self.0.connection.draining.is_cancelled()
    }

    /// The budget that the call is charged to, for what the handler keeps on its behalf.
    pub fn budget(&self) -> Breaker {
        lock(&self.0.charge).budget().clone()
    }

    /// Waits until the server's send budget has room for an answer of `bytes`, and keeps it for
    /// this call's next chunk or reply.
    ///
    /// Ask before you build a large answer whose length you know. With a hard
    /// [send budget](crate::Config::send_budget) it is then not dropped for want of room, unless it
    /// takes over a second to build while others wait. For up to 4 KiB this does nothing: the last
    /// of the budget is kept for replies that short, and for chunks that are 256 bytes shorter. Hold
    /// no lock that other handlers need. Cancel safe.
    ///
    /// # Errors
    /// If the call is cancelled.
    pub async fn reserve_answer(&self, bytes: usize) -> Result<(), Failure> {
        if bytes <= SMALL_ANSWER_BYTES {
            return Ok(());
        }
        self.claim(bytes.saturating_add(MESSAGE_BYTES)).await
    }

    /// Sends `answer`, if any, once the call may. Gives whether the call was still open.
    pub(super) fn poll_send(
        &self,
        cx: &task::Context<'_>,
        answer: &mut Option<Encoded>,
    ) -> Poll<Sendable> {
        self.0.connection.poll_send(cx.waker(), self.0.sending, &self.0.cancellation, answer)
    }

    async fn claim(&self, bytes: usize) -> Result<(), Failure> {
        let SendingCall { key, terms } = self.0.sending;
        let mut want = Some(terms.want(bytes));
        self.while_open(|cx| {
            self.0
                .connection
                .poll_claim(cx.waker(), key, &mut want)
                .map(|claimed| claimed.unwrap_or(Sendable::Stopped))
        })
        .await
    }

    async fn send_chunk(&self, mut chunk: Option<Encoded>) -> Result<(), Failure> {
        self.while_open(|cx| self.poll_send(cx, &mut chunk)).await
    }

    /// A context or a sender may be in a task that outlives its handler, so a wait ends with the call.
    async fn while_open(
        &self,
        poll: impl FnMut(&mut task::Context<'_>) -> Poll<Sendable> + Unpin,
    ) -> Result<(), Failure> {
        match select(poll_fn(poll), pin!(self.cancelled())).await {
            Either::Left((Sendable::Open, _)) => Ok(()),
            _ => Err(was_cancelled()),
        }
    }
}

pub(super) fn was_cancelled() -> Failure {
    Failure::permanent(Code::CANCELLED, "the call was cancelled")
}

impl Cancellable for CallState {
    fn cancel(&self, failure: Option<&Failure>) {
        let is_due = |deadline| deadline <= now() + DEADLINE_JITTER;
        self.record_outcome(|| match failure {
            Some(failure) => Err(failure.clone()),
            None if self.deadline.is_some_and(is_due) => Err(timed_out(self.sending.terms.action)),
            None => Err(was_cancelled()),
        });
        self.cancellation.set();
    }
}

impl Drop for CallState {
    fn drop(&mut self) {
        self.connection.counters.call_ended(self.counts_as_stream());
        self.connection.handler_ended(self.sending.key);
    }
}

impl fmt::Debug for CallContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallContext")
            .field("action", &self.action())
            .field("peer", self.peer())
            .finish_non_exhaustive()
    }
}

/// Where a stream's handler sends its chunks.
pub struct ChunkSender<Chunk> {
    call: CallContext,
    /// How long this stream's chunks are, and those of all the action's streams.
    estimate: Estimate,
    action_estimate: Arc<Estimate>,
    chunk: PhantomData<fn(Chunk)>,
}

impl<Chunk: Message> ChunkSender<Chunk> {
    /// Sends one chunk, and waits until the caller's credit, the connection and the server's send
    /// budget have room for another of about its length.
    ///
    /// If the future is dropped, the chunk is sent whole or not at all.
    ///
    /// # Errors
    /// If the call is cancelled, or the peer's versions cannot express the chunk. A hard
    /// [send budget](crate::Config::send_budget) that has no room for the chunk ends the call too.
    pub async fn send(&mut self, chunk: Chunk) -> Result<(), Failure> {
        let payload = wire::to_payload(&chunk, self.call.peer().versions())?;
        drop(chunk);
        let bytes = payload.len();
        let chunk = Encoded::new(Kind::Chunk, payload);
        self.action_estimate.learn(chunk.cost());
        self.estimate.learn(chunk.cost());
        self.call.send_chunk(Some(chunk)).await?;
        self.call.0.note_sent(bytes);
        self.call.send_chunk(None).await?;
        self.call.claim(self.estimate.get().unwrap_or_default()).await?;
        pause_after(bytes).await;
        Ok(())
    }

    /// Sends every chunk of `chunks`, and reads it no faster than the caller does.
    ///
    /// If the future is dropped, the chunk that was last taken from `chunks` may be lost.
    ///
    /// # Errors
    /// The stream's first error, or that of [`ChunkSender::send`].
    pub async fn send_all(
        &mut self,
        chunks: impl Stream<Item = Result<Chunk, Failure>>,
    ) -> Result<(), Failure> {
        let mut chunks = pin!(chunks);
        while let Some(chunk) = chunks.next().await {
            self.send(chunk?).await?;
        }
        Ok(())
    }

    /// Gives back the room that is kept for the next chunk. Call this when none may come for long,
    /// as in a stream of changes, and [`CallContext::reserve_answer`] when one has.
    ///
    /// Otherwise the room is kept until it has held up others for a second.
    pub fn release_reserved(&mut self) {
        self.call.0.connection.release_claim(self.call.0.sending.key);
    }

    /// The largest chunk that the caller wants. A larger one passes too, if its budget has room.
    pub fn chunk_bytes(&self) -> usize {
        self.call.0.chunk_bytes.unwrap_or_default()
    }

    pub(super) fn new(call: CallContext, of_action: &Arc<Estimate>) -> Self {
        let action_estimate = call.0.estimate(of_action).clone();
        Self {
            call,
            estimate: action_estimate.without_history(),
            action_estimate,
            chunk: PhantomData,
        }
    }
}

impl ChunkSender<Bytes> {
    /// Sends all of a reader, such as a file, and returns how many bytes it had.
    ///
    /// If the future is dropped, what was last read may be lost.
    ///
    /// # Errors
    /// The reader's first error, or that of [`ChunkSender::send`].
    pub async fn send_reader(&mut self, reader: impl AsyncRead) -> Result<u64, Failure> {
        // The caller's wish must not decide how much is allocated.
        let chunk_bytes =
            self.chunk_bytes().max(MIN_READ_BYTES).min(self.call.0.connection.config.chunk_bytes);
        let (mut reader, mut total) = (pin!(reader), 0);
        loop {
            self.call.reserve_answer(chunk_bytes).await?;
            let Some(chunk) = read_chunk(&mut reader, chunk_bytes).await? else { return Ok(total) };
            total += chunk.len() as u64;
            self.send(chunk).await?;
        }
    }
}

impl<Chunk> fmt::Debug for ChunkSender<Chunk> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChunkSender").field(&self.call).finish()
    }
}
