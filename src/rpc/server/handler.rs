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
use super::route::{Body, Running};
use crate::breaker::{Breaker, Charged, Class, Reservation};
use crate::connection::Incoming;
use crate::failure::{Code, Failure};
use crate::frame::Kind;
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
    route: Result<usize, Failure>,
    body: Body,
    buffer_charge: Option<Arc<Mutex<Reservation>>>,
    /// Whether only its caller holds it to be essential.
    is_pretender: bool,
}

enum Outcome {
    Ran(Result<Payload, Failure>),
    Refused(Failure),
}

impl Task {
    /// Runs none of the user's code, so the connection's lock may be held.
    pub(super) fn new(inbound: &Arc<Inbound>, incoming: Incoming) -> Self {
        let routes = &inbound.server.setup.routes;
        let route = routes.find(&incoming.head);
        let known = route.as_ref().ok().map(|&index| &routes.0[index]);
        let (route, class, is_pretender) = match incoming.essential {
            None => (route, Class::Call, false),
            Some(_) if known.is_none_or(|route| route.is_essential) => {
                (route, Class::Essential, false)
            }
            Some(as_ordinary) => (as_ordinary.and(route), Class::Call, true),
        };
        let chunk_bytes = incoming.head.stream.map(|terms| terms.chunk_bytes as usize);
        inbound.server.counters.call_began(chunk_bytes.is_some());
        let call = CallContext(Arc::new(CallState {
            inbound: inbound.clone(),
            id: incoming.call,
            action: known.map_or("", |route| route.name),
            headers: Charged::map(incoming.head, |head| head.headers),
            deadline: incoming.deadline,
            chunk_bytes,
            cancellation: Default::default(),
            charge: Mutex::new(incoming.charge),
        }));
        let body = Body { bytes: incoming.body, class, held_bytes: incoming.held_bytes };
        let request = Request { route, body, buffer_charge: incoming.buffer_charge, is_pretender };
        Self { stage: Stage::New(request, None), call }
    }

    pub(super) fn spawn(self) {
        let span = tracing::debug_span!("call", action = self.call.action(), id = self.call.0.id);
        if span.is_disabled() {
            tokio::spawn(self);
        } else {
            tokio::spawn(self.instrument(span));
        }
    }

    fn poll_handler(&mut self, cx: &mut task::Context<'_>) -> Poll<Outcome> {
        if let Stage::New(request, room) = &mut self.stage {
            let inbound = &self.call.0.inbound;
            let takes_turns = request.route.is_ok() && request.body.class != Class::Essential;
            // A call that only its caller holds to be essential must fit as any other does.
            if mem::take(&mut request.is_pretender)
                && let Err(failure) = charge_to(&self.call, request, &inbound.server.config.budget)
            {
                return Poll::Ready(Outcome::Refused(failure));
            }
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

    fn fail(&self, failure: &Failure, never_ran: bool) {
        tracing::debug!(%failure, "call failed");
        let CallState { inbound, id, .. } = &*self.call.0;
        inbound.server.counters.calls_failed_total.add(1);
        inbound.fail(*id, failure, never_ran);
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
            Outcome::Ran(Err(failure)) => this.fail(&failure, false),
            Outcome::Refused(failure) => this.fail(&failure, true),
        }
        Poll::Ready(())
    }
}

fn start(call: &CallContext, request: &Request) -> Result<Running, Failure> {
    let server = &call.0.inbound.server;
    let route = &server.setup.routes.0[request.route.clone()?];
    let is_essential = request.body.class == Class::Essential;
    let choose = server.setup.choose_budget.as_ref().filter(|_| !is_essential);
    if let Some(budget) = choose.and_then(|choose| choose(call)) {
        if !budget.is_within(&server.config.budget) {
            let message = "charge_to chose a budget that is not the server's or a child of it";
            return Err(Failure::permanent(Code::INTERNAL, message));
        }
        charge_to(call, request, &budget)?;
    }
    (route.start)(call, &request.body)
}

/// Moves all that the call holds to `budget`, as an ordinary call's.
fn charge_to(call: &CallContext, request: &Request, budget: &Breaker) -> Result<(), Failure> {
    let refused = |trip| Failure::tripped("the request", &trip);
    let mut charge = lock(&call.0.charge);
    charge.move_to(budget, 0).map_err(refused)?;
    if let Some(buffer_charge) = &request.buffer_charge {
        lock(buffer_charge).move_to(budget, charge.bytes()).map_err(refused)?;
    }
    Ok(())
}
