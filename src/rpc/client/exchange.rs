//! One call from its first attempt to its end, in bytes. Dropping it cancels the call.
//!
//! ```text
//!              there is a connection
//!    Unsent ──────────────────────────▶ Open ──▶ Ended
//!     ▲  │                               ▲ │
//!     │  └──▶ Dialling ──────────────────┘ │ it never ran, because its connection was going away
//!     └────────────────────────────────────┘
//! ```

use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::timeout_at;

use super::Remote;
use super::outbound::Owner;
use super::watchdog::{Alarm, Watchdog};
use crate::breaker::waiter::Waiter;
use crate::breaker::{Breaker, Charged};
use crate::connection::{CallOptions, Key, MESSAGE_BYTES, Received, timed_out};
use crate::failure::{Code, Failure};
use crate::rpc::driver::Endpoint;
use crate::rpc::io::lost;
use crate::rpc::receiving::RoomWait;
use crate::rpc::{current_runtime, now};
use crate::wire::{Decode, Encode, Reader, Version, Versions};

/// How often a request that never ran, because its connection went away, is sent on a new one.
const MAX_RESENDS: u8 = 2;

/// Where a call goes, and how.
pub(super) struct Plan {
    pub remote: Remote,
    pub options: CallOptions,
    /// Whether to do without credit where the peer has none.
    pub credit_is_optional: bool,
}

pub(super) enum Answer {
    Chunk(Bytes),
    Reply(Bytes),
}

pub(super) struct Exchange {
    pub plan: Plan,
    stage: Stage,
    resends: u8,
    /// Those of the last attempt.
    versions: Versions,
}

enum Stage {
    Unsent,
    Dialling(BoxFuture<'static, Result<Arc<Owner>, Failure>>),
    Open(Attempt),
    Ended,
}

/// The call on one connection.
struct Attempt {
    owner: Arc<Owner>,
    key: Key,
    room_wait: RoomWait,
    /// Present if the connection's task runs on another runtime.
    watchdog: Option<Box<Watchdog>>,
    is_stream: bool,
    has_ended: bool,
}

impl Exchange {
    pub(super) fn new(plan: Plan) -> Self {
        Self { plan, stage: Stage::Unsent, resends: 0, versions: Versions::ANY }
    }

    /// Picks the connection, and only then encodes the request, for that peer's versions.
    pub(super) fn poll_open(
        &mut self,
        cx: &mut Context<'_>,
        request: &dyn Encode,
    ) -> Poll<Result<(), Failure>> {
        loop {
            let owner = match &mut self.stage {
                Stage::Open(_) | Stage::Ended => return Poll::Ready(Ok(())),
                Stage::Dialling(dialling) => ready!(dialling.poll_unpin(cx)),
                Stage::Unsent => {
                    match self.plan.check_budgets().map(|()| self.plan.remote.current()) {
                        Ok(Some(owner)) => Ok(owner),
                        Ok(None) => {
                            self.stage = Stage::Dialling(self.plan.dial());
                            continue;
                        }
                        Err(failure) => Err(failure),
                    }
                }
            };
            self.stage = Stage::Ended;
            let owner = owner?;
            self.versions = owner.versions;
            match self.plan.send(&owner, request) {
                Ok(key) => self.stage = Stage::Open(Attempt::new(owner, key, &self.plan.options)),
                Err(failure) => self
                    .resend_or_fail(&owner, failure)
                    .inspect_err(|_| owner.outbound.counters().calls_refused(1))?,
            }
        }
    }

    /// The call's next message. Without its `request`, it cannot be sent again.
    pub(super) fn poll_answer(
        &mut self,
        cx: &mut Context<'_>,
        request: Option<&dyn Encode>,
    ) -> Poll<Result<Answer, Failure>> {
        loop {
            if let Some(request) = request {
                ready!(self.poll_open(cx, request))?;
            }
            let Stage::Open(attempt) = &mut self.stage else {
                return Poll::Ready(Err(Failure::permanent(Code::CANCELLED, "the call has ended")));
            };
            let failure = match ready!(attempt.poll_answer(cx, &self.plan)) {
                Err(failure) if request.is_some() => failure,
                answer => return Poll::Ready(answer),
            };
            if let Stage::Open(attempt) = mem::replace(&mut self.stage, Stage::Ended) {
                self.resend_or_fail(&attempt.owner, failure)?;
            }
        }
    }

    pub(super) fn is_waiting_for_room(&self) -> bool {
        matches!(&self.stage, Stage::Open(attempt) if attempt.room_wait.is_waiting())
    }

    pub(super) fn decode<T: Decode>(&self, bytes: &Bytes) -> Result<Charged<T>, Failure> {
        let Plan { remote, options, .. } = &self.plan;
        Reader::new(bytes, self.versions, Some(&options.budget))
            .received(
                remote.client.config().max_depth,
                options.admission,
                bytes.len() + MESSAGE_BYTES,
            )
            .finish()
            .map_err(|error| {
                Failure::undecodable(format_args!("the answer to {:?}", options.action), &error)
            })
    }

    /// The one place that decides whether a request goes out again.
    fn resend_or_fail(&mut self, owner: &Owner, failure: Failure) -> Result<(), Failure> {
        let is_going_away =
            failure.never_ran() && failure.is_temporary() && !owner.outbound.is_usable();
        if !is_going_away || self.resends == MAX_RESENDS {
            return Err(failure);
        }
        self.resends += 1;
        self.stage = Stage::Unsent;
        Ok(())
    }
}

impl Plan {
    fn check_budgets(&self) -> Result<(), Failure> {
        let is_foreign = |budget: &Breaker| !budget.is_within(self.remote.client.budget());
        if is_foreign(&self.options.budget) || self.options.keeps.as_ref().is_some_and(is_foreign) {
            let message = "a call's budget and tally must be its client's, or children of that";
            return Err(Failure::permanent(Code::INVALID_REQUEST, message).with_never_ran(true));
        }
        Ok(())
    }

    fn dial(&self) -> BoxFuture<'static, Result<Arc<Owner>, Failure>> {
        let (remote, CallOptions { action, deadline, .. }) = (self.remote.clone(), &self.options);
        let (action, deadline) = (*action, *deadline);
        Box::pin(async move {
            let Some(deadline) = deadline else { return remote.dial().await };
            timeout_at(deadline.into(), remote.dial()).await.unwrap_or_else(|_| {
                let context = format!("while connecting to {}", remote.address());
                Err(timed_out(action).with_context(context).with_never_ran(true))
            })
        })
    }

    fn send(&mut self, owner: &Owner, request: &dyn Encode) -> Result<Key, Failure> {
        if self.credit_is_optional && owner.versions.transport() < Version::STREAMS {
            self.options.stream = None;
        }
        let now = now();
        owner.outbound.open(now, self.options.prepare(now, owner.versions, request)?)
    }
}

impl Attempt {
    fn new(owner: Arc<Owner>, key: Key, options: &CallOptions) -> Self {
        let is_stream = options.stream.is_some();
        owner.outbound.counters().call_began(is_stream);
        Self {
            owner,
            key,
            room_wait: RoomWait::default(),
            watchdog: None,
            is_stream,
            has_ended: false,
        }
    }

    fn poll_answer(&mut self, cx: &mut Context<'_>, plan: &Plan) -> Poll<Result<Answer, Failure>> {
        let options = &plan.options;
        let ended = loop {
            match self.owner.outbound.read(self.key, cx.waker()) {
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
                        self.owner.outbound.cancel(self.key);
                        break Err(failure);
                    }
                },
            }
        };
        self.room_wait.give_up();
        self.has_ended = true;
        if let Err(failure) = &ended {
            tracing::debug!(action = options.action, %failure, "call failed");
            self.owner.outbound.counters().call_failed(failure.never_ran());
        }
        Poll::Ready(ended)
    }

    /// Ready if it has ended the call.
    fn poll_watchdog(&mut self, cx: &mut Context<'_>, plan: &Plan) -> Poll<()> {
        let (outbound, config) = (&*self.owner.outbound, plan.remote.client.config());
        // A call may move from one runtime to another.
        let Some(here) = current_runtime().filter(|&here| Some(here) != outbound.runtime) else {
            return Poll::Pending;
        };
        self.watchdog.take_if(|watchdog| watchdog.runtime != here);
        let watchdog = self.watchdog.get_or_insert_with(|| Box::new(Watchdog::new(here)));
        let failure =
            match ready!(watchdog.poll(cx, (outbound, self.key), config, plan.options.deadline)) {
                Alarm::DeadlinePassed => timed_out(plan.options.action),
                Alarm::Dormant => {
                    outbound.retire();
                    lost("the runtime that dialled it is not running; keep that runtime going")
                }
            };
        outbound.update(|connection| connection.interrupt(self.key, &failure));
        Poll::Ready(())
    }

    /// Queues for room for the message that the sender is blocked on, and grants it as credit.
    fn poll_grant(
        &mut self,
        cx: &mut Context<'_>,
        options: &CallOptions,
        bytes: usize,
    ) -> Poll<Result<(), Failure>> {
        let begin = || Waiter::new(&options.budget, bytes, options.keeps.as_ref());
        let reserved = self.room_wait.poll(cx, begin);
        let room = ready!(reserved).map_err(|trip| {
            let what = if options.keeps.is_some() { "keeping all of" } else { "a message of" };
            Failure::tripped(format_args!("{what} {:?}", options.action), &trip)
        })?;
        self.owner.outbound.update(|connection| connection.grant(self.key, room));
        Poll::Ready(Ok(()))
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        let outbound = &self.owner.outbound;
        outbound.counters().call_ended(self.is_stream);
        if !self.has_ended {
            outbound.counters().calls_cancelled_total.add(1);
            outbound.cancel(self.key);
        }
    }
}
