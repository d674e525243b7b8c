//! The task that runs one call's handler: its start, cancellation, panics, and sending the answer.
//!
//! The future is written out because tokio copies it several times to spawn it, and as an
//! `async fn` it is several times the size.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, ready};

use futures_util::FutureExt;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::connection::{ListenerConnection, ReadError};
use super::context::{CallContext, CallState, UploadState, was_cancelled};
use super::extras::{CallExtras, NamedEstimate};
use super::hooks::Hooks;
use super::interceptor::within;
use super::route::{Body, HandlerFuture, Route};
use super::setup::Setup;
use crate::breaker::waiter::{Purpose, Waiter};
use crate::breaker::{Admission, Breaker, Charged, Class, Priority, Reservation, Trip};
use crate::connection::Incoming;
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Kind, RequestHead};
use crate::rpc::receiving::RoomWait;
use crate::rpc::sending::{Encoded, Sendable, SendingCall};
use crate::send_budget::{NO_NAME, SMALL_ANSWER_BYTES, SendTerms, WantedClaim};
use crate::util::lock;
use crate::wire::detach;

/// A call's name and headers may keep a request of up to this length, of which they are slices.
const SHARED_BUFFER_BYTES: usize = 4 << 10;

/// What a copy of a name or a value costs beyond its length.
const COPY_BYTES: usize = 32;

pub(super) struct HandlerTask {
    stage: Stage,
    pub call: CallContext,
    hooks: Option<Box<Hooks>>,
}

enum Stage {
    New(PendingRequest),
    /// It waits for room for its request's body, and then for that.
    AwaitingBody(PendingRequest, RoomWait),
    /// It waits for room for its answer.
    Claiming(PendingRequest),
    Running(HandlerFuture, Arc<Route>),
    /// The reply waits behind a chunk whose `send` was given up.
    Replying(Box<Option<Encoded>>),
    Ended,
}

struct PendingRequest {
    route: Result<Arc<Route>, Failure>,
    body: Body,
    priority: Priority,
    /// Whether the body has yet to come.
    is_waiting: bool,
    /// Present if the application chooses the call's budget.
    movable: Option<(Arc<Setup>, Arc<Mutex<Reservation>>)>,
}

enum Outcome {
    Ran(Result<Encoded, Failure>),
    Refused(Failure),
}

impl HandlerTask {
    /// Runs none of the user's code, so the connection's lock may be held.
    pub(super) fn new(
        setup: &Arc<Setup>,
        connection: &Arc<ListenerConnection>,
        incoming: Incoming,
    ) -> Self {
        let Incoming {
            call: key,
            mut head,
            body,
            buffer_charge,
            deadline,
            admission,
            priority,
            mut charge,
            held_bytes,
        } = incoming;
        let route = setup.routes.find(&head).cloned();
        let serving = route.as_ref().ok().or_else(|| setup.routes.serving(head.action.as_bytes()));
        let (action, is_prefix) =
            serving.map_or(("", false), |it| (it.action.name, it.action.is_prefix));
        if body.len() > SHARED_BUFFER_BYTES {
            detach_head(&mut head, &mut charge);
        }
        let hooks = Hooks::of(setup);
        let extras = (hooks.is_some() || is_prefix).then(|| {
            let name = (is_prefix || serving.is_none()).then(|| head.action.clone());
            let estimate = serving
                .filter(|_| is_prefix)
                .map(|route| NamedEstimate::find(&setup.estimates, &head.action, &route.estimate));
            Box::new(CallExtras::new(name, estimate, body.len()))
        });
        let name = extras.as_ref().map_or(NO_NAME, |extras| extras.name_id());
        let chunk_bytes = head.stream.map(|terms| terms.chunk_bytes as usize);
        let is_waiting = head.waiting_bytes.is_some();
        let upload = head.upload.map(|terms| {
            let (first_chunk, is_declined) = Default::default();
            Box::new(UploadState { terms, first_chunk, is_declined })
        });
        let call = CallContext(Arc::new(CallState {
            connection: connection.clone(),
            sending: SendingCall {
                key,
                terms: SendTerms { action, name, admission, priority, request_bytes: held_bytes },
            },
            headers: Charged::map(head, |head| head.headers),
            deadline,
            chunk_bytes,
            upload,
            cancellation: Default::default(),
            charge: Mutex::new(charge),
            extras,
        }));
        connection.counters.call_began(call.0.counts_as_stream());
        let movable = buffer_charge.filter(|_| admission != Admission::Essential);
        let request = PendingRequest {
            route,
            body: Body { bytes: body, admission, held_bytes, own_budget: None },
            priority,
            is_waiting,
            movable: movable.map(|charge| (setup.clone(), charge)),
        };
        Self { stage: Stage::New(request), call, hooks }
    }

    /// `running_to_end` gets the task if it may outlive its connection.
    pub(super) fn spawn(self, running_to_end: &TaskTracker) {
        let span = tracing::debug_span!(
            "call",
            action = self.call.action(),
            id = self.call.0.sending.key.0
        );
        if matches!(&self.stage, Stage::New(PendingRequest { route: Ok(it), .. }) if it.action.runs_to_end)
        {
            running_to_end.spawn(self.instrument(span));
        } else if span.is_disabled() {
            tokio::spawn(self);
        } else {
            tokio::spawn(self.instrument(span));
        }
    }

    fn poll_call(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        match &mut self.stage {
            Stage::New(_) | Stage::AwaitingBody(..) | Stage::Claiming(_)
                if self.call.0.cancellation.is_set() =>
            {
                return Poll::Ready(());
            }
            Stage::Replying(reply) => return poll_reply(cx, &self.call, reply),
            _ => {}
        }
        let outcome = match catch_unwind(AssertUnwindSafe(|| self.poll_handler(cx))) {
            Ok(Poll::Ready(outcome)) => outcome,
            Ok(Poll::Pending) => return self.poll_cancellation(cx),
            Err(_) => {
                let action = self.call.action();
                let message =
                    format_args!("the handler for {action:?} panicked; see that node's log");
                Outcome::Ran(Err(Failure::permanent(Code::INTERNAL, message)))
            }
        };
        self.finish(cx, outcome)
    }

    fn poll_cancellation(&mut self, cx: &task::Context<'_>) -> Poll<()> {
        let cancelled = self.call.0.cancellation.poll(cx.waker());
        let upload = self.call.0.upload.as_ref();
        if upload.is_some_and(|upload| upload.is_declined.swap(false, SeqCst)) {
            self.decline_chunks();
        }
        ready!(cancelled);
        if matches!(&self.stage, Stage::Running(_, route) if route.action.runs_to_end) {
            return Poll::Pending;
        }
        tracing::debug!("call cancelled");
        Poll::Ready(())
    }

    #[inline]
    fn finish(&mut self, cx: &task::Context<'_>, outcome: Outcome) -> Poll<()> {
        drop(mem::replace(&mut self.stage, Stage::Ended));
        // Whatever the handler left running has nobody to work for.
        if Arc::strong_count(&self.call.0) > 1 {
            self.call.0.cancellation.set();
        }
        match outcome {
            Outcome::Ran(Ok(reply)) => {
                let mut reply = Some(reply);
                if poll_reply(cx, &self.call, &mut reply).is_pending() {
                    self.decline_chunks();
                    self.stage = Stage::Replying(Box::new(reply));
                    return Poll::Pending;
                }
            }
            Outcome::Ran(Err(failure)) => self.fail(failure, Flags::NONE),
            Outcome::Refused(failure) => self.fail(failure, Flags::NEVER_RAN),
        }
        Poll::Ready(())
    }

    fn poll_handler(&mut self, cx: &mut task::Context<'_>) -> Poll<Outcome> {
        if let Err(failure) = self.try_start(cx) {
            return Poll::Ready(Outcome::Refused(failure));
        }
        let Stage::Running(running, route) = &mut self.stage else { return Poll::Pending };
        let reply = ready!(running.poll_unpin(cx)).map(|reply| Encoded::new(Kind::Reply, reply));
        // The short reply that ends a stream says nothing of its chunks.
        let is_telling = |&bytes: &usize| !route.action.is_stream || bytes > SMALL_ANSWER_BYTES;
        if let Some(bytes) = reply.as_ref().ok().map(Encoded::cost).filter(is_telling) {
            self.call.0.estimate(&route.estimate).learn(bytes);
        }
        if route.action.is_prefix && reply.is_ok() {
            self.call.vouch_for_name();
        }
        if let Some(extras) = self.call.0.extras.as_ref().filter(|_| route.action.runs_to_end)
            && self.call.0.cancellation.is_set()
        {
            extras.replace_outcome(reply.as_ref().map(drop).map_err(Failure::clone));
        }
        Poll::Ready(Outcome::Ran(reply))
    }

    /// Starts the handler if its request has come, and its answer is likely to find room. An error
    /// means that it never runs.
    fn try_start(&mut self, cx: &mut task::Context<'_>) -> Result<(), Failure> {
        if matches!(self.stage, Stage::Running(..)) {
            return Ok(());
        }
        let call = &self.call;
        let (request, mut want) = match mem::replace(&mut self.stage, Stage::Ended) {
            Stage::New(mut request) => {
                request.move_to_own_budget(call)?;
                if request.is_waiting && request.route.is_ok() {
                    self.stage = Stage::AwaitingBody(request, RoomWait::default());
                    return self.try_start(cx);
                }
                let Some(want) = request.want(call) else { return self.start(request) };
                (request, Some(want))
            }
            Stage::AwaitingBody(mut request, mut room_wait) => {
                if request.poll_body(cx, call, &mut room_wait)?.is_pending() {
                    self.stage = Stage::AwaitingBody(request, room_wait);
                    return Ok(());
                }
                let Some(want) = request.want(call) else { return self.start(request) };
                (request, Some(want))
            }
            Stage::Claiming(request) => (request, None),
            Stage::Running(..) | Stage::Replying(_) | Stage::Ended => return Ok(()),
        };
        let claimed = call.0.connection.poll_claim(cx.waker(), call.0.sending.key, &mut want);
        match claimed.map_err(|trip| Failure::tripped("waiting for room to answer", &trip))? {
            Poll::Ready(Sendable::Open) => return self.start(request),
            // If the call has ended, its cancellation ends this task.
            Poll::Ready(Sendable::Stopped) | Poll::Pending => self.stage = Stage::Claiming(request),
        }
        Ok(())
    }

    /// The steps before a handler runs. An error means that it never does.
    fn start(
        &mut self,
        PendingRequest { route, mut body, .. }: PendingRequest,
    ) -> Result<(), Failure> {
        let route = route?;
        if let Some(upload) = &self.call.0.upload
            && let Some(bytes) = upload.terms.first_chunk_bytes
        {
            // The connection has checked that the body is as long.
            let request_bytes = body.bytes.len() - bytes as usize;
            *lock(&upload.first_chunk) = Some(body.bytes.split_off(request_bytes));
        }
        self.stage = Stage::Running(route.start(&self.call, &body)?, route);
        Ok(())
    }

    /// Tells a caller that is still sending that nobody will read its chunks.
    fn decline_chunks(&self) {
        let CallState { connection, sending, .. } = &*self.call.0;
        connection.update(|connection| connection.decline_chunks(sending.key));
    }

    fn fail(&self, failure: Failure, flags: Flags) {
        tracing::debug!(%failure, "call failed");
        self.call.0.record_outcome(|| {
            Err(failure.clone().with_never_ran(flags.contains(Flags::NEVER_RAN)))
        });
        self.call.0.connection.fail(self.call.0.sending, failure, flags);
    }
}

impl PendingRequest {
    /// The room to claim before the handler starts, if any.
    #[inline]
    fn want(&self, call: &CallContext) -> Option<WantedClaim> {
        let route =
            self.route.as_ref().ok().filter(|_| self.body.admission != Admission::Essential)?;
        let (action, unstarted_bytes) = (route.action.name, self.body.held_bytes);
        let estimate = call.0.estimate(&route.estimate);
        let (bytes, estimate) = (estimate.get()?, Some(estimate.clone()));
        let name = call.0.sending.terms.name;
        Some(WantedClaim {
            action,
            name,
            priority: self.priority,
            bytes,
            unstarted_bytes,
            estimate,
        })
    }

    fn poll_body(
        &mut self,
        cx: &mut task::Context<'_>,
        call: &CallContext,
        room_wait: &mut RoomWait,
    ) -> Poll<Result<(), Failure>> {
        let CallState { connection, sending, deadline, .. } = &*call.0;
        let budget = self.body.own_budget.as_ref().unwrap_or(&connection.config.budget);
        let purpose = deadline.map_or(Purpose::Request, |_| Purpose::RequestWithDeadline);
        let begin = |bytes| {
            Waiter::new(budget, bytes, self.priority, purpose).beside(self.body.held_bytes - bytes)
        };
        self.body.bytes = match ready!(connection.poll_read(cx, sending.key, room_wait, begin)) {
            Ok(Some(body)) => body,
            Err(ReadError::NoRoom(trip)) => return Poll::Ready(Err(no_room(trip))),
            Ok(None) | Err(ReadError::CallEnded) => return Poll::Ready(Err(was_cancelled())),
        };
        call.0.note_received(self.body.bytes.len());
        Poll::Ready(Ok(()))
    }

    /// Moves the call to the budget that the application chooses. This comes before any wait, so
    /// that a tenant's waiting calls count against that tenant.
    fn move_to_own_budget(&mut self, call: &CallContext) -> Result<(), Failure> {
        if let (Ok(_), Some((setup, buffer_charge))) = (&self.route, &self.movable)
            && let Some(budget) = setup.choose_budget.as_ref().and_then(|choose| choose(call))
        {
            charge_to(call, buffer_charge, &budget)?;
            self.body.own_budget = Some(budget);
        }
        Ok(())
    }
}

impl Future for HandlerTask {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<()> {
        let this = &mut *self;
        let Some(mut hooks) = this.hooks.take() else { return this.poll_call(cx) };
        let polled = match hooks.intercept(&this.call) {
            Ok(()) => within(&hooks.spans, || this.poll_call(cx)),
            Err(refusal) => this.finish(cx, Outcome::Refused(refusal)),
        };
        this.hooks = Some(hooks);
        polled
    }
}

impl Drop for HandlerTask {
    fn drop(&mut self) {
        if let Some(hooks) = &self.hooks {
            self.stage = Stage::Ended;
            hooks.notify_observers(&self.call);
        }
    }
}

/// Copies the name and the headers if there is room, so that the request is freed once it is decoded.
fn detach_head(head: &mut RequestHead, charge: &mut Reservation) {
    let headers = head.headers.iter().flat_map(|(name, value)| [name.as_bytes(), value]);
    let parts = headers.chain([head.action.as_bytes()]);
    let bytes = parts.map(|part| part.len() + COPY_BYTES).sum();
    if bytes <= 4 * SHARED_BUFFER_BYTES && charge.grow_if_room(Class::Call, bytes) {
        head.action = head.action.detached();
        for (name, value) in &mut head.headers {
            (*name, *value) = (name.detached(), detach(value));
        }
    }
}

#[inline]
fn poll_reply(cx: &task::Context<'_>, call: &CallContext, reply: &mut Option<Encoded>) -> Poll<()> {
    let bytes = reply.as_ref().map_or(0, Encoded::len);
    if ready!(call.poll_send(cx, reply)) == Sendable::Open {
        call.0.record_outcome(|| {
            call.0.note_sent(bytes);
            Ok(())
        });
    }
    Poll::Ready(())
}

/// Moves all that the call holds to `budget`.
fn charge_to(
    call: &CallContext,
    buffer_charge: &Mutex<Reservation>,
    budget: &Breaker,
) -> Result<(), Failure> {
    if !budget.is_within(&call.0.connection.config.budget) {
        let message = "charge_to chose a budget that is not the server's or a child of it";
        return Err(Failure::permanent(Code::INTERNAL, message));
    }
    let (mut charge, class) = (lock(&call.0.charge), call.0.sending.terms.admission.class());
    charge.move_to(budget, class, 0).map_err(no_room)?;
    lock(buffer_charge).move_to(budget, class, charge.bytes()).map_err(no_room)
}

fn no_room(trip: Trip) -> Failure {
    Failure::tripped("the request", &trip)
}
