//! One attempt at a call on one connection, in bytes. Dropping it cancels the call.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::time::{sleep_until, timeout_at};

use super::Remote;
use super::outbound::Owner;
use crate::breaker::waiter::{QueueTimer, Waiter};
use crate::breaker::{Breaker, Charged, Class};
use crate::connection::{CallOptions, Key, MESSAGE_BYTES, Received, timed_out};
use crate::failure::{Code, Failure};
use crate::rpc::driver::Endpoint;
use crate::rpc::now;
use crate::wire::{Decode, Encode, Reader, Version};

/// How often a request that never ran, because its connection went away, is sent on a new one.
const MAX_RESENDS: u8 = 2;

/// A call, with all that it takes to send it again.
pub(super) struct Plan {
    pub remote: Remote,
    pub options: CallOptions,
    /// Whether to do without credit where the peer has none.
    pub credit_is_optional: bool,
    pub resends: u8,
}

pub(super) enum Answer {
    Chunk(Bytes),
    Reply(Bytes),
}

pub(super) struct Exchange {
    pub owner: Arc<Owner>,
    key: Key,
    waiter: Option<Waiter>,
    is_stream: bool,
    has_ended: bool,
}

impl Plan {
    /// Picks the connection, and only then encodes the request, for that peer's versions.
    pub(super) async fn open(
        &mut self,
        request: &(impl Encode + Sync + ?Sized),
    ) -> Result<Exchange, Failure> {
        let is_foreign = |budget: &Breaker| !budget.is_within(self.remote.client.budget());
        if is_foreign(&self.options.budget) || self.options.keeps.as_ref().is_some_and(is_foreign) {
            let message = "a call's budget and tally must be its client's, or children of that";
            return Err(Failure::permanent(Code::INVALID_REQUEST, message).with_never_ran(true));
        }
        loop {
            let owner = match self.remote.current() {
                Some(owner) => owner,
                // Boxed, so that the rare dial does not make every call's future larger.
                None => Box::pin(self.dial()).await?,
            };
            if self.credit_is_optional && owner.versions.transport() < Version::STREAMS {
                self.options.stream = None;
            }
            let now = now();
            let prepared = self.options.prepare(now, owner.versions, request)?;
            match owner.outbound.open(now, prepared) {
                Ok(key) => {
                    let is_stream = self.options.stream.is_some();
                    owner.outbound.counters().call_began(is_stream);
                    return Ok(Exchange { owner, key, waiter: None, is_stream, has_ended: false });
                }
                Err(failure) if self.should_resend(&owner, &failure) => {}
                Err(failure) => return Err(failure),
            }
        }
    }

    async fn dial(&self) -> Result<Arc<Owner>, Failure> {
        let Some(deadline) = self.options.deadline else { return self.remote.dial().await };
        timeout_at(deadline.into(), self.remote.dial()).await.unwrap_or_else(|_| {
            let context = format!("while connecting to {}", self.remote.address());
            Err(timed_out(self.options.action).with_context(context).with_never_ran(true))
        })
    }

    pub(super) fn should_resend(&mut self, owner: &Owner, failure: &Failure) -> bool {
        self.resends += 1;
        failure.never_ran()
            && failure.is_temporary()
            && !owner.outbound.is_usable()
            && self.resends <= MAX_RESENDS
    }
}

impl Exchange {
    pub(super) fn poll_answer(
        &mut self,
        cx: &mut Context<'_>,
        options: &CallOptions,
    ) -> Poll<Result<Answer, Failure>> {
        let outbound = &self.owner.outbound;
        let ended = loop {
            let bytes = match outbound.read(self.key, cx.waker()) {
                Received::Pending => return Poll::Pending,
                Received::Chunk(chunk) => return Poll::Ready(Ok(Answer::Chunk(chunk))),
                Received::Reply(reply) => break Ok(Answer::Reply(reply)),
                Received::Failed(failure) => break Err(failure),
                Received::Wants(bytes) => bytes,
            };
            let new_waiter = || Waiter::new(&options.budget, bytes, options.keeps.as_ref());
            let waiter = self.waiter.get_or_insert_with(new_waiter);
            let reserved = waiter.poll(now(), cx.waker());
            if reserved.is_pending()
                && let Some(timer) = waiter.timer()
            {
                tokio::spawn(serve_queue(timer));
            }
            match ready!(reserved) {
                Ok(message) => outbound.update(|connection| connection.grant(self.key, message)),
                Err(trip) => {
                    outbound.cancel(self.key);
                    let what =
                        if options.keeps.is_some() { "keeping all of" } else { "a message of" };
                    break Err(Failure::tripped(
                        format_args!("{what} {:?}", options.action),
                        &trip,
                    ));
                }
            }
            self.waiter = None;
        };
        (self.waiter, self.has_ended) = (None, true);
        if let Err(failure) = &ended {
            tracing::debug!(action = options.action, %failure, "call failed");
            outbound.counters().calls_failed_total.add(1);
        }
        Poll::Ready(ended)
    }

    pub(super) fn decode<T: Decode>(
        &self,
        plan: &Plan,
        bytes: &Bytes,
    ) -> Result<Charged<T>, Failure> {
        let Plan { remote, options, .. } = plan;
        let class = if options.essential { Class::Essential } else { Class::Call };
        Reader::new(bytes, self.owner.versions, Some(&options.budget))
            .received(remote.client.config().max_depth, class, bytes.len() + MESSAGE_BYTES)
            .finish()
            .map_err(|error| {
                Failure::undecodable(format_args!("the answer to {:?}", options.action), &error)
            })
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let outbound = &self.owner.outbound;
        outbound.counters().call_ended(self.is_stream);
        if !self.has_ended {
            outbound.counters().calls_cancelled_total.add(1);
            outbound.cancel(self.key);
        }
    }
}

/// Moves a budget's queue along, for as long as anyone is in it.
async fn serve_queue(mut timer: QueueTimer) {
    let mut sleep = pin!(sleep_until(now().into()));
    poll_fn(|cx| {
        while let Some(deadline) = timer.poll(now(), cx.waker()) {
            sleep.as_mut().reset(deadline.into());
            ready!(sleep.as_mut().poll(cx));
        }
        Poll::Ready(())
    })
    .await;
}
