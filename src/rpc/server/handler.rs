//! The task that runs one call's handler: its start, cancellation, panics, and sending the answer.
//!
//! The future is written out because tokio copies it several times to spawn it, and as an
//! `async fn` it is several times the size.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tracing::Instrument;

use super::context::{CallContext, CallState};
use super::inbound::Inbound;
use super::route::{Body, Route, Running};
use super::setup::Setup;
use crate::breaker::{Admission, Breaker, Charged, Reservation};
use crate::connection::Incoming;
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Kind};
use crate::util::lock;
use crate::wire::Payload;

pub(super) struct Task {
    stage: Stage,
    pub call: CallContext,
}

enum Stage {
    /// With the wait for room in the send queue, if there is one.
    New(Request, Option<BoxFuture<'static, ()>>),
    Running(Running),
    /// The reply waits behind a chunk whose `send` was given up.
    Replying(Box<Option<(Kind, Payload)>>),
    Ended,
}

struct Request {
    route: Result<Arc<Route>, Failure>,
    body: Body,
    /// Present if the application chooses the call's budget.
    movable: Option<(Arc<Setup>, Arc<Mutex<Reservation>>)>,
}

enum Outcome {
    Ran(Result<Payload, Failure>),
    Refused(Failure),
}

impl Task {
    /// Runs none of the user's code, so the connection's lock may be held.
    pub(super) fn new(setup: &Arc<Setup>, inbound: &Arc<Inbound>, incoming: Incoming) -> Self {
        let Incoming {
            call: key,
            head,
            body,
            buffer_charge,
            deadline,
            admission,
            charge,
            held_bytes,
        } = incoming;
        let route = setup.routes.find(&head).cloned();
        let chunk_bytes = head.stream.map(|terms| terms.chunk_bytes as usize);
        inbound.counters.call_began(chunk_bytes.is_some());
        let call = CallContext(Arc::new(CallState {
            inbound: inbound.clone(),
            key,
            action: route.as_ref().map_or("", |route| route.action.name),
            headers: Charged::map(head, |head| head.headers),
            deadline,
            chunk_bytes,
            cancellation: Default::default(),
            charge: Mutex::new(charge),
        }));
        let movable = buffer_charge.filter(|_| admission == Admission::Ordinary);
        let request = Request {
            route,
            body: Body { bytes: body, admission, held_bytes },
            movable: movable.map(|charge| (setup.clone(), charge)),
        };
        Self { stage: Stage::New(request, None), call }
    }

    pub(super) fn spawn(self) {
        let span =
            tracing::debug_span!("call", action = self.call.action(), id = self.call.0.key.0);
        if span.is_disabled() {
            tokio::spawn(self);
        } else {
            tokio::spawn(self.instrument(span));
        }
    }

    fn poll_handler(&mut self, cx: &mut task::Context<'_>) -> Poll<Outcome> {
        if let Stage::New(request, room) = &mut self.stage {
            let inbound = &self.call.0.inbound;
            let takes_turns =
                request.route.is_ok() && request.body.admission == Admission::Ordinary;
            if takes_turns && room.is_none() && inbound.is_send_queue_full() {
                *room = Some(inbound.clone().send_queue_room().boxed());
            }
            if let Some(room) = room {
                ready!(room.poll_unpin(cx));
            }
            match start(&self.call, request) {
                Ok(running) => self.stage = Stage::Running(running),
                Err(failure) => return Poll::Ready(Outcome::Refused(failure)),
            }
        }
        let Stage::Running(running) = &mut self.stage else { return Poll::Pending };
        running.poll_unpin(cx).map(Outcome::Ran)
    }

    fn fail(&self, failure: &Failure, flags: Flags) {
        tracing::debug!(%failure, "call failed");
        let CallState { inbound, key, .. } = &*self.call.0;
        inbound.counters.call_failed(flags.contains(Flags::NEVER_RAN));
        inbound.update(|connection| connection.fail(*key, failure, flags));
    }
}

impl Future for Task {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<()> {
        let this = &mut *self;
        match &mut this.stage {
            Stage::New(..) if this.call.0.cancellation.is_set() => return Poll::Ready(()),
            Stage::Replying(reply) => return this.call.poll_send(cx, reply).map(drop),
            _ => {}
        }
        let outcome = match catch_unwind(AssertUnwindSafe(|| this.poll_handler(cx))) {
            Ok(Poll::Ready(outcome)) => outcome,
            Ok(Poll::Pending) => {
                ready!(this.call.0.cancellation.poll(cx.waker()));
                tracing::debug!("call cancelled");
                return Poll::Ready(());
            }
            Err(_) => {
                let action = this.call.action();
                let message =
                    format_args!("the handler for {action:?} panicked; see that node's log");
                Outcome::Ran(Err(Failure::permanent(Code::INTERNAL, message)))
            }
        };
        drop(mem::replace(&mut this.stage, Stage::Ended));
        // Whatever the handler left running has nobody to work for.
        if Arc::strong_count(&this.call.0) > 1 {
            this.call.0.cancellation.set();
        }
        match outcome {
            Outcome::Ran(Ok(reply)) => {
                let mut reply = Some((Kind::Reply, reply));
                if this.call.poll_send(cx, &mut reply).is_pending() {
                    this.stage = Stage::Replying(Box::new(reply));
                    return Poll::Pending;
                }
            }
            Outcome::Ran(Err(failure)) => this.fail(&failure, Flags::NONE),
            Outcome::Refused(failure) => this.fail(&failure, Flags::NEVER_RAN),
        }
        Poll::Ready(())
    }
}

/// The steps before a handler runs. An error means that it never does.
fn start(call: &CallContext, request: &Request) -> Result<Running, Failure> {
    let route = request.route.as_ref().map_err(Failure::clone)?;
    if let Some((setup, buffer_charge)) = &request.movable
        && let Some(budget) = setup.choose_budget.as_ref().and_then(|choose| choose(call))
    {
        charge_to(call, buffer_charge, &budget)?;
    }
    route.start(call, &request.body)
}

/// Moves all that the call holds to `budget`.
fn charge_to(
    call: &CallContext,
    buffer_charge: &Mutex<Reservation>,
    budget: &Breaker,
) -> Result<(), Failure> {
    if !budget.is_within(&call.0.inbound.config.budget) {
        let message = "charge_to chose a budget that is not the server's or a child of it";
        return Err(Failure::permanent(Code::INTERNAL, message));
    }
    let refused = |trip| Failure::tripped("the request", &trip);
    let mut charge = lock(&call.0.charge);
    charge.move_to(budget, 0).map_err(refused)?;
    lock(buffer_charge).move_to(budget, charge.bytes()).map_err(refused)
}
