//! One call from its first attempt to its end, in bytes. Dropping it cancels the call.
//!
//! ```text
//!                      there is a connection
//!    New ──▶ Unsent ──────────────────────────▶ Open ──▶ Ended
//!             ▲  │                               ▲ │
//!             │  └──▶ Dialling ──────────────────┘ │ it never ran, and its connection was going away
//!             └────────────────────────────────────┘
//! ```

use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::connection::ConnectionHandle;
use super::hooks::Observation;
use super::plan::CallPlan;
use super::watchdog::LazyWatchdog;
use crate::breaker::waiter::{Purpose, Waiter};
use crate::breaker::{Charged, Reservation};
use crate::connection::{CallOptions, Key, MESSAGE_BYTES, Received, Request};
use crate::failure::{Code, Failure};
use crate::rpc::driver::Endpoint;
use crate::rpc::receiving::{RoomWait, UndecodedChunk};
use crate::rpc::sending::Sendable;
use crate::wire::{Decode, DecodeError, Encode, Reader, Versions};

/// How often a request that never ran, because its connection went away, is sent on a new one.
const MAX_RESENDS: u8 = 2;

/// A request that is kept, so that it can be sent again.
pub(super) struct KeptRequest {
    pub body: Box<dyn Encode + Send + Sync>,
    pub first_chunk: Option<Box<dyn Encode + Send + Sync>>,
}

impl KeptRequest {
    pub(super) fn request(&self) -> Request<'_> {
        Request {
            body: &*self.body,
            first_chunk: self.first_chunk.as_deref().map(|chunk| chunk as _),
        }
    }
}

pub(super) enum Answer {
    Chunk(Bytes),
    Reply(Bytes),
}

pub(super) struct Exchange {
    pub plan: CallPlan,
    stage: Stage,
    resends: u8,
    /// The versions of the connection on which the request was last sent.
    versions: Versions,
    /// Present if the client has observers.
    observation: Option<Box<Observation>>,
}

enum Stage {
    New,
    Unsent,
    Dialling(BoxFuture<'static, Result<Arc<ConnectionHandle>, Failure>>),
    Open(OpenCall),
    Ended,
}

/// The call on one connection.
struct OpenCall {
    handle: Arc<ConnectionHandle>,
    key: Key,
    room_wait: RoomWait,
    watchdog: LazyWatchdog,
    is_stream: bool,
    has_ended: bool,
}

impl Exchange {
    pub(super) fn new(plan: CallPlan) -> Self {
        Self { plan, stage: Stage::New, resends: 0, versions: Versions::ANY, observation: None }
    }

    /// Picks the connection, and only then encodes the request, for that peer's versions.
    pub(super) fn poll_open(
        &mut self,
        cx: &mut Context<'_>,
        request: Request<'_>,
    ) -> Poll<Result<(), Failure>> {
        loop {
            if matches!(self.stage, Stage::Open(_) | Stage::Ended) {
                return Poll::Ready(Ok(()));
            }
            if let Err(failure) = ready!(self.poll_step(cx, request)) {
                self.stage = Stage::Ended;
                return Poll::Ready(Err(self.note_failure(failure)));
            }
        }
    }

    /// The call's next message. Without its `request`, it cannot be sent again.
    pub(super) fn poll_answer(
        &mut self,
        cx: &mut Context<'_>,
        request: Option<Request<'_>>,
    ) -> Poll<Result<Answer, Failure>> {
        loop {
            if let Some(request) = request {
                ready!(self.poll_open(cx, request))?;
            }
            let Stage::Open(open_call) = &mut self.stage else {
                return Poll::Ready(Err(has_ended()));
            };
            match ready!(open_call.poll_answer(cx, &self.plan)) {
                Ok(answer) => return Poll::Ready(Ok(self.note_answer(answer))),
                Err(failure) if request.is_some() => self.end_open_call(failure)?,
                Err(failure) => return Poll::Ready(Err(self.note_failure(failure))),
            }
        }
    }

    /// Opens a call that sends chunks, and waits until its handler has started. Up to then no chunk
    /// has been taken from the caller, so the request can be sent again.
    pub(super) fn poll_started(
        &mut self,
        cx: &mut Context<'_>,
        request: Request<'_>,
    ) -> Poll<Result<(Arc<ConnectionHandle>, Key), Failure>> {
        loop {
            ready!(self.poll_open(cx, request))?;
            let Stage::Open(open_call) = &mut self.stage else {
                return Poll::Ready(Err(has_ended()));
            };
            if !self.plan.options.sends_chunks() {
                return Poll::Ready(Ok((open_call.handle.clone(), open_call.key)));
            }
            match open_call.handle.connection.poll_started(open_call.key, cx.waker()) {
                Poll::Pending => ready!(open_call.poll_watchdog(cx, &self.plan)),
                Poll::Ready(Sendable::Open) => {
                    return Poll::Ready(Ok((open_call.handle.clone(), open_call.key)));
                }
                Poll::Ready(Sendable::Stopped) => {
                    // A listener sends no chunk before its first ACK. Any that it did are dropped.
                    if let Err(failure) = ready!(open_call.poll_answer(cx, &self.plan)) {
                        self.end_open_call(failure)?;
                    }
                }
            }
        }
    }

    /// The reply of a call that has no chunks coming back.
    pub(super) fn poll_reply<Reply: Decode>(
        &mut self,
        cx: &mut Context<'_>,
        request: Option<Request<'_>>,
    ) -> Poll<Result<Charged<Reply>, Failure>> {
        Poll::Ready(match ready!(self.poll_answer(cx, request))? {
            Answer::Reply(reply) => self.decode(&reply),
            Answer::Chunk(_) => {
                let action = &self.plan.options.action;
                let message = format_args!("{action:?} is a stream on that node; call it as one");
                let failure = Failure::permanent(Code::BAD_MESSAGE, message);
                Err(self.note_failure(failure))
            }
        })
    }

    pub(super) fn is_waiting_for_room(&self) -> bool {
        matches!(&self.stage, Stage::Open(open_call) if open_call.room_wait.is_waiting())
    }

    pub(super) fn window_bytes(&self) -> Option<usize> {
        let Stage::Open(open_call) = &self.stage else { return None };
        open_call.handle.connection.window_bytes(open_call.key)
    }

    /// Where the call's sink adds the lengths of its chunks, if anyone observes them.
    pub(super) fn sent_bytes(&self) -> Option<Arc<AtomicU64>> {
        self.observation.as_ref().map(|observation| observation.sent_bytes.clone())
    }

    pub(super) fn decode<T: Decode>(&mut self, bytes: &Bytes) -> Result<Charged<T>, Failure> {
        self.try_decode(bytes, None).map_err(|error| self.note_undecodable(&error))
    }

    /// Decodes a chunk, or else keeps it in `undecoded` if it has to wait for room.
    pub(super) fn decode_chunk<T: Decode>(
        &mut self,
        bytes: Bytes,
        room: Option<Reservation>,
        undecoded: &mut Option<Box<UndecodedChunk>>,
    ) -> Result<Option<Charged<T>>, Failure> {
        *undecoded = None;
        let kept = match self.try_decode(&bytes, room) {
            Ok(chunk) => return Ok(Some(chunk)),
            Err(error) => UndecodedChunk::new(bytes, error),
        };
        *undecoded = Some(kept.map_err(|error| self.note_undecodable(&error))?);
        Ok(None)
    }

    /// Waits for the room to decode a chunk again. The call's deadline holds until its reply has
    /// arrived, and after that only the queue's wait does.
    pub(super) fn poll_room_to_decode(
        &mut self,
        cx: &mut Context<'_>,
        chunk: &mut UndecodedChunk,
    ) -> Poll<Result<Reservation, Failure>> {
        let Stage::Open(open_call) = &self.stage else { return Poll::Ready(Err(has_ended())) };
        let (connection, options) = (&open_call.handle.connection, &self.plan.options);
        let begin = |bytes| {
            let waiter = Waiter::new(&options.budget, bytes, options.priority, Purpose::Decoding);
            waiter.keeping(options.tally.as_ref())
        };
        Poll::Ready(match chunk.poll_room(cx, &connection.runtime, begin) {
            Poll::Ready(Ok(room)) => Ok(room),
            Poll::Ready(Err(_)) => Err(self.note_undecodable(&chunk.error)),
            Poll::Pending => {
                let timed_out = ready!(connection.poll_timed_out(open_call.key, cx.waker()));
                Err(self.note_failure(timed_out.for_want_of_own_room()))
            }
        })
    }

    fn try_decode<T: Decode>(
        &self,
        bytes: &Bytes,
        room: Option<Reservation>,
    ) -> Result<Charged<T>, DecodeError> {
        let CallPlan { remote, options, .. } = &self.plan;
        Reader::new(bytes, self.versions, Some(&options.budget))
            .received(
                remote.client.config().max_depth,
                options.admission,
                bytes.len() + MESSAGE_BYTES,
            )
            .with_room(room)
            .finish()
    }

    fn note_undecodable(&mut self, error: &DecodeError) -> Failure {
        let what = format_args!("the answer to {:?}", self.plan.options.action);
        let failure = Failure::undecodable(what, error);
        self.note_failure(failure)
    }

    /// Takes a call that is not open yet to its next stage.
    #[inline]
    fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        request: Request<'_>,
    ) -> Poll<Result<(), Failure>> {
        if let Stage::New = self.stage {
            if !self.plan.remote.client.0.shared.observers.is_empty() {
                self.observation = Some(Box::new(Observation::begin()));
            }
            self.plan.finish()?;
        }
        let handle = match &mut self.stage {
            Stage::Dialling(dialling) => ready!(dialling.poll_unpin(cx))?,
            _ => match self.plan.remote.current() {
                Some(handle) => handle,
                None => {
                    self.stage = Stage::Dialling(self.plan.dial()?);
                    return Poll::Ready(Ok(()));
                }
            },
        };
        (self.stage, self.versions) = (Stage::Ended, handle.versions);
        let sent = self.plan.send(&handle, request);
        if let Some(observation) = &mut self.observation {
            observation.peer = Some(handle.peer.clone());
            observation.sent_bytes.store(sent.as_ref().map_or(0, |sent| sent.1 as u64), Relaxed);
        }
        match sent {
            Ok((key, _)) => {
                self.stage = Stage::Open(OpenCall::new(handle, key, &self.plan.options))
            }
            Err(failure) => self
                .resend_or_fail(&handle, failure)
                .inspect_err(|_| handle.connection.counters().calls_refused(1))?,
        }
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn note_answer(&mut self, answer: Answer) -> Answer {
        if let Some(observation) = &mut self.observation {
            let (Answer::Chunk(bytes) | Answer::Reply(bytes)) = &answer;
            observation.received_bytes += bytes.len() as u64;
            observation.outcome = matches!(answer, Answer::Reply(_)).then_some(Ok(()));
        }
        answer
    }

    pub(super) fn note_failure(&mut self, failure: Failure) -> Failure {
        if let Some(observation) = &mut self.observation {
            observation.outcome = Some(Err(failure.clone()));
        }
        failure
    }

    fn end_open_call(&mut self, failure: Failure) -> Result<(), Failure> {
        let ended = match mem::replace(&mut self.stage, Stage::Ended) {
            Stage::Open(open_call) => self.resend_or_fail(&open_call.handle, failure),
            _ => Err(failure),
        };
        ended.map_err(|failure| self.note_failure(failure))
    }

    /// The one place that decides whether a request goes out again.
    fn resend_or_fail(
        &mut self,
        handle: &ConnectionHandle,
        failure: Failure,
    ) -> Result<(), Failure> {
        let is_going_away =
            failure.never_ran() && failure.is_temporary() && handle.connection.is_going_away();
        if !is_going_away || self.resends == MAX_RESENDS {
            return Err(failure);
        }
        self.resends += 1;
        self.stage = Stage::Unsent;
        Ok(())
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let Some(mut observation) = self.observation.take() else { return };
        // A sender that has met the call's failure has no reason to read it too.
        if let (Stage::Open(open_call), None) = (&self.stage, &observation.outcome) {
            let failure =
                open_call.handle.connection.update(|it| it.failure(open_call.key).cloned());
            observation.outcome = failure.map(Err);
        }
        self.stage = Stage::Ended;
        observation.notify(&self.plan.remote, &self.plan.options);
    }
}

impl OpenCall {
    fn new(handle: Arc<ConnectionHandle>, key: Key, options: &CallOptions) -> Self {
        let is_stream = options.stream.is_some() || options.upload.is_some();
        handle.connection.counters().call_began(is_stream);
        Self {
            handle,
            key,
            room_wait: RoomWait::default(),
            watchdog: LazyWatchdog::default(),
            is_stream,
            has_ended: false,
        }
    }

    fn poll_answer(
        &mut self,
        cx: &mut Context<'_>,
        plan: &CallPlan,
    ) -> Poll<Result<Answer, Failure>> {
        let options = &plan.options;
        let ended = loop {
            match self.handle.connection.read(self.key, cx.waker()) {
                Received::Pending => ready!(self.poll_watchdog(cx, plan)),
                Received::Chunk(chunk) => return Poll::Ready(Ok(Answer::Chunk(chunk))),
                Received::Reply(reply) => break Ok(Answer::Reply(reply)),
                Received::Failed(failure)
                    if self.room_wait.is_waiting() && failure.code() == Code::TIMED_OUT =>
                {
                    break Err(failure.for_want_of_own_room());
                }
                Received::Failed(failure) => break Err(failure),
                Received::Wants(bytes) => match self.poll_grant(cx, options, bytes) {
                    Poll::Pending => ready!(self.poll_watchdog(cx, plan)),
                    Poll::Ready(Ok(())) => {}
                    Poll::Ready(Err(failure)) => {
                        self.handle.connection.cancel(self.key);
                        break Err(failure);
                    }
                },
            }
        };
        self.room_wait.give_up();
        self.has_ended = true;
        if let Err(failure) = &ended {
            tracing::debug!(action = &*options.action, %failure, "call failed");
            self.handle.connection.counters().call_failed(failure.never_ran());
        }
        Poll::Ready(ended)
    }

    /// Is ready once the watchdog has failed the call.
    fn poll_watchdog(&mut self, cx: &mut Context<'_>, plan: &CallPlan) -> Poll<()> {
        let CallPlan { remote, options, .. } = plan;
        let call = (&*self.handle.connection, self.key);
        self.watchdog.poll(cx, call, remote.client.config(), (&options.action, options.deadline))
    }

    /// Queues for room for the message that the sender is blocked on, and grants it as credit.
    fn poll_grant(
        &mut self,
        cx: &mut Context<'_>,
        options: &CallOptions,
        bytes: usize,
    ) -> Poll<Result<(), Failure>> {
        let begin = || {
            let waiter = Waiter::new(&options.budget, bytes, options.priority, Purpose::Chunk);
            waiter.keeping(options.tally.as_ref())
        };
        let reserved = self.room_wait.poll(cx, &self.handle.connection.runtime, begin);
        let room = ready!(reserved).map_err(|trip| {
            let what = if options.tally.is_some() { "keeping all of" } else { "a message of" };
            Failure::tripped(format_args!("{what} {:?}", options.action), &trip)
        })?;
        self.handle.connection.update(|connection| connection.grant(self.key, room));
        Poll::Ready(Ok(()))
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        let connection = &self.handle.connection;
        connection.counters().call_ended(self.is_stream);
        if !self.has_ended {
            connection.counters().calls_cancelled_total.add(1);
            connection.cancel(self.key);
        }
    }
}

fn has_ended() -> Failure {
    Failure::permanent(Code::CANCELLED, "the call has ended")
}
