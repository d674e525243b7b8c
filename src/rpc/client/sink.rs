//! The caller's end of its own stream.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker, ready};
use std::time::Instant;

use bytes::Bytes;
use futures_util::Stream;
use futures_util::future::{Either, select};
use tokio::io::AsyncRead;

use super::Client;
use super::connection::{CallerConnection, ConnectionHandle};
use super::exchange::{Exchange, KeptRequest};
use super::watchdog::LazyWatchdog;
use crate::connection::MESSAGE_BYTES;
use crate::failure::{Code, Failure};
use crate::frame::Kind;
use crate::rpc::Message;
use crate::rpc::byte_streams::read_chunk;
use crate::rpc::sending::{Encoded, Sendable, SendingCall, pause_after};
use crate::send_budget::{Estimate, NO_NAME, SendTerms};
use crate::wire;

/// Where the caller of a [`DuplexAction`](crate::DuplexAction) sends its chunks.
///
/// [End](DuplexSender::end) it when there are no more. Dropping it before that cancels the call, so
/// that a stream that was cut never looks whole.
///
/// A handler that cannot get its answers out stops reading. So read them while you send, in
/// another task or with `join!`, unless each chunk is answered before the next.
#[must_use = "dropping it before it is ended cancels the call"]
pub struct DuplexSender<Chunk> {
    client: Client,
    handle: Arc<ConnectionHandle>,
    call: SendingCall,
    deadline: Option<Instant>,
    watchdog: LazyWatchdog,
    /// How long this stream's chunks are.
    estimate: Estimate,
    /// Whether the request has said that no chunks follow.
    had_only_chunk: bool,
    /// Present if the call is observed.
    sent_bytes: Option<Arc<AtomicU64>>,
    chunk: PhantomData<fn(Chunk)>,
}

impl<Chunk: Message> DuplexSender<Chunk> {
    /// Sends one chunk once this node's send budget has room for it, and waits until the node's credit
    /// and the connection have room for another. That does not say that it has arrived.
    ///
    /// If the future is dropped, the chunk is sent whole or not at all.
    ///
    /// # Errors
    /// With the call's failure, if it has failed. With [`Code::DECLINED`] if the handler takes no
    /// more chunks: its answers and its reply can then still be read.
    pub async fn send(&mut self, chunk: Chunk) -> Result<(), Failure> {
        if self.try_send(chunk).await? {
            return Ok(());
        }
        let action = self.call.terms.action;
        let message = format_args!("{action:?} takes no more chunks; read its reply");
        Err(Failure::permanent(Code::DECLINED, message))
    }

    /// Sends every chunk of `chunks`, and reads it no faster than the handler does. If the handler
    /// takes no more, this ends early and without an error: its reply says what it has done.
    ///
    /// If the future is dropped, the chunk that was last taken from `chunks` may be lost.
    ///
    /// # Errors
    /// If the call fails, or with the stream's first error, which cancels the call.
    pub async fn send_all(
        &mut self,
        chunks: impl Stream<Item = Result<Chunk, Failure>>,
    ) -> Result<(), Failure> {
        let mut chunks = pin!(chunks);
        let (handle, key) = (self.handle.clone(), self.call.key);
        while self.claim(self.estimate.get().unwrap_or_default()).await? {
            let next = poll_fn(|cx| {
                let next = chunks.as_mut().poll_next(cx);
                if next.is_pending() {
                    // The source may now be quiet for hours.
                    handle.connection.release_claim(key);
                }
                next.map(Option::transpose)
            });
            if !self.send_next(next).await? {
                break;
            }
        }
        Ok(())
    }

    /// The length to cut a run of bytes to: [`Config::chunk_bytes`](crate::Config::chunk_bytes), or
    /// the longest message that the node takes.
    pub fn chunk_bytes(&self) -> usize {
        self.client.config().chunk_bytes.min(self.handle.max_message_bytes)
    }

    /// Says that there are no more chunks. Those that were sent still arrive, and the call goes on.
    pub fn end(self) {
        let key = self.call.key;
        self.handle.connection.drop_sender(key, |connection| connection.end_stream(key));
    }

    /// Returns the `kept_request` too, if the call may yet have to be sent again.
    pub(super) async fn open(
        exchange: &mut Exchange,
        kept_request: KeptRequest,
    ) -> Result<(Self, Option<KeptRequest>), Failure> {
        let (handle, key) = poll_fn(|cx| exchange.poll_started(cx, kept_request.request())).await?;
        let options = &exchange.plan.options;
        let terms = SendTerms {
            action: options.action.declared,
            name: NO_NAME,
            admission: options.admission,
            priority: options.priority,
            request_bytes: 0,
        };
        let sink = Self {
            client: exchange.plan.remote.client.clone(),
            handle,
            call: SendingCall { key, terms },
            deadline: options.deadline,
            watchdog: LazyWatchdog::default(),
            estimate: Estimate::new(0, true),
            had_only_chunk: !options.sends_chunks(),
            sent_bytes: exchange.sent_bytes(),
            chunk: PhantomData,
        };
        Ok((sink, (!options.sends_chunks()).then_some(kept_request)))
    }

    /// Returns whether the handler still took chunks.
    async fn try_send(&mut self, chunk: Chunk) -> Result<bool, Failure> {
        let payload = wire::to_payload(&chunk, self.handle.versions)?;
        drop(chunk);
        let (call, bytes) = (self.call, payload.len());
        let chunk = Encoded::new(Kind::Chunk, payload);
        let (cost, mut chunk) = (chunk.cost(), Some(chunk));
        self.estimate.learn(cost);
        let has_room = |connection: &CallerConnection, waker: &Waker| {
            connection.poll_send(waker, call, &mut None)
        };
        // The chunk's length is known, so it claims its room first. Unlike a handler's answer, it
        // then never finds the budget full.
        let is_sent = self.while_open(has_room).await?
            && self.claim(cost).await?
            && self
                .while_open(|connection, waker| connection.poll_send(waker, call, &mut chunk))
                .await?;
        if let Some(sent_bytes) = self.sent_bytes.as_ref().filter(|_| is_sent) {
            sent_bytes.fetch_add(bytes as u64, Relaxed);
        }
        // A handler that has had the chunk may reply at once, which is no failure of this one.
        if is_sent && self.while_open(has_room).await? {
            pause_after(bytes).await;
        }
        Ok(is_sent)
    }

    /// Sends what a source gives next. Returns whether to go on. A source that is quiet is not
    /// waited for beyond the call's end.
    async fn send_next(
        &mut self,
        next: impl Future<Output = Result<Option<Chunk>, Failure>>,
    ) -> Result<bool, Failure> {
        let key = self.call.key;
        let next = {
            let stopped = self.while_open(|connection, waker| {
                connection.poll_stopped(waker, key).map(|()| Sendable::Stopped)
            });
            match select(pin!(next), pin!(stopped)).await {
                Either::Left((next, _)) => next,
                Either::Right((stopped, _)) => return stopped,
            }
        };
        let sent = match next {
            Ok(Some(chunk)) => self.try_send(chunk).await,
            Ok(None) => Ok(false),
            // It may be that of another call, which says nothing of whether this one ran.
            Err(failure) => Err(failure.with_never_ran(false)),
        };
        // The source has lost a chunk, so the stream must not be ended as if it were whole.
        sent.inspect_err(|failure| {
            self.handle.connection.update(|connection| connection.interrupt(key, failure));
        })
    }

    async fn claim(&mut self, bytes: usize) -> Result<bool, Failure> {
        let (key, mut want) = (self.call.key, Some(self.call.terms.want(bytes)));
        self.while_open(|connection, waker| connection.poll_claim(waker, key, &mut want)).await
    }

    /// Waits for `poll`, and returns whether the call still takes chunks. If it has failed, this
    /// returns its failure.
    async fn while_open(
        &mut self,
        mut poll: impl FnMut(&CallerConnection, &Waker) -> Poll<Sendable>,
    ) -> Result<bool, Failure> {
        let (connection, SendingCall { key, terms }) = (&*self.handle.connection, self.call);
        if self.had_only_chunk {
            let message = "only_chunk has ended this stream; use first_chunk to send more";
            return Err(Failure::permanent(Code::INVALID_REQUEST, message));
        }
        let sendable = poll_fn(|cx| {
            if let Poll::Ready(sendable) = poll(connection, cx.waker()) {
                return Poll::Ready(sendable);
            }
            let config = self.client.config();
            ready!(self.watchdog.poll(
                cx,
                (connection, key),
                config,
                (terms.action, self.deadline)
            ));
            Poll::Ready(Sendable::Stopped)
        });
        if sendable.await == Sendable::Open {
            return Ok(true);
        }
        connection.sender_failure(key).map_or(Ok(false), Err)
    }
}

impl DuplexSender<Bytes> {
    /// Like [`DuplexSender::send_all`] for a reader, such as a file, in chunks of up to
    /// [`Config::chunk_bytes`](crate::Config::chunk_bytes). Returns how many bytes it has read.
    ///
    /// # Errors
    /// If the call fails, or with the reader's first error, which cancels the call.
    pub async fn send_reader(&mut self, reader: impl AsyncRead) -> Result<u64, Failure> {
        let chunk_bytes = self.chunk_bytes();
        let (mut reader, mut total) = (pin!(reader), 0);
        while self.claim(chunk_bytes + MESSAGE_BYTES).await? {
            let next = async {
                let chunk = read_chunk(&mut reader, chunk_bytes).await?;
                Ok(chunk.inspect(|chunk| total += chunk.len() as u64))
            };
            if !self.send_next(next).await? {
                break;
            }
        }
        Ok(total)
    }
}

impl<Chunk> Drop for DuplexSender<Chunk> {
    fn drop(&mut self) {
        let SendingCall { key, terms } = self.call;
        self.handle.connection.drop_sender(key, |connection| {
            let action = terms.action;
            let message = format_args!("the stream of {action:?} was dropped before it was ended");
            connection.interrupt(key, &Failure::permanent(Code::CANCELLED, message));
        });
    }
}

impl<Chunk> fmt::Debug for DuplexSender<Chunk> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DuplexSender")
            .field("action", &self.call.terms.action)
            .finish_non_exhaustive()
    }
}
