//! Runs one call's handler: decoding, cancellation, panics, and sending the answer.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, select};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::context::{CallState, Context};
use super::inbound::Inbound;
use crate::breaker::{Class, Reservation};
use crate::connection::Incoming;
use crate::failure::{Code, Failure};
use crate::frame::Kind;
use crate::rpc::Message;
use crate::util::{Escaped, lock};
use crate::wire::{self, Payload, Reader};

/// How large a handler's future may be within the call's fixed cost.
const FREE_FUTURE_BYTES: usize = 256;

type Running = BoxFuture<'static, Result<Payload, Failure>>;
type Start = Box<dyn Fn(&Context, Request) -> Result<Running, Failure> + Send + Sync>;

/// A handler, with its types erased.
pub(super) struct Route {
    is_stream: bool,
    pub is_essential: bool,
    /// An error from this means that the handler never ran.
    start: Start,
}

struct Request {
    body: Bytes,
    buffer_charge: Arc<Mutex<Reservation>>,
    class: Class,
    is_pretender: bool,
    held_bytes: usize,
}

impl Route {
    pub(super) fn new<Body, Reply, F>(
        is_stream: bool,
        handler: impl Fn(Body, Context) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Body: Message,
        Reply: Message,
        F: Future<Output = Result<Reply, Failure>> + Send + 'static,
    {
        let start = move |call: &Context, Request { body, class, held_bytes, .. }| {
            let (versions, budget) = (call.peer().versions(), call.budget());
            let max_depth = call.0.inbound.server.config.max_depth;
            let reader =
                Reader::new(&body, versions, Some(&budget)).received(max_depth, class, held_bytes);
            let decoded = reader.finish::<Body>().map_err(|error| {
                Failure::undecodable(format_args!("the request for {:?}", call.action()), &error)
            });
            let (request, decoding) = decoded?.into_parts();

            let mut charge = lock(&call.0.charge);
            decoding.into_iter().for_each(|decoding| charge.merge(decoding));
            if let Some(more) = size_of::<F>().checked_sub(FREE_FUTURE_BYTES) {
                let grown = charge.grow(class, more, body.len());
                grown.map_err(|trip| Failure::tripped("the request", &trip))?;
            }
            drop(charge);
            let encode = move |reply: Result<Reply, _>| Ok(wire::to_payload(&reply?, versions)?);
            Ok(handler(request, call.clone()).map(encode).boxed())
        };
        Self { is_stream, is_essential: false, start: Box::new(start) }
    }
}

pub(super) fn spawn(inbound: &Arc<Inbound>, incoming: Incoming, token: CancellationToken) {
    let Incoming { call: id, head, body, buffer_charge, deadline, essential, charge, held_bytes } =
        incoming;
    let route = inbound.server.setup.routes.get_key_value(head.action.as_str());
    let action = route.map_or("", |(name, _)| name);
    let refusal = match route {
        Some((_, route)) if !route.is_stream || head.stream.is_some() => None,
        Some(_) => Some(Failure::permanent(
            Code::BAD_MESSAGE,
            format_args!("{action:?} is a stream on this node; call it as one"),
        )),
        None => Some(Failure::permanent(
            Code::UNKNOWN_ACTION,
            format_args!(
                "the node has no handler for \"{}\"; check the name, and the node's release",
                Escaped(&head.action.as_str().chars().take(255).collect::<String>())
            ),
        )),
    };
    let chunk_bytes = head.stream.map(|terms| terms.chunk_bytes as usize);
    inbound.server.counters.call_began(chunk_bytes.is_some());
    let call = Context(Arc::new(CallState {
        inbound: inbound.clone(),
        id,
        action,
        headers: head.map(|head| head.headers),
        deadline,
        chunk_bytes,
        token,
        charge: Mutex::new(charge),
    }));
    if let Some(refusal) = refusal {
        return fail(&call, &refusal, true);
    }
    let is_pretender = essential && route.is_some_and(|(_, route)| !route.is_essential);
    let class = if essential && !is_pretender { Class::Essential } else { Class::Call };
    let span = tracing::debug_span!("call", action, id);
    tokio::spawn(
        run(call, Request { body, buffer_charge, class, is_pretender, held_bytes })
            .instrument(span),
    );
}

async fn run(call: Context, request: Request) {
    let token = &call.0.token;
    if token.is_cancelled() {
        return;
    }
    let outcome = {
        let answering = pin!(AssertUnwindSafe(answer(&call, request)).catch_unwind());
        match select(answering, pin!(token.cancelled())).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right(_) => return tracing::debug!("call cancelled"),
        }
    };
    // Whatever the handler left running has nobody to work for.
    token.cancel();
    match outcome {
        Ok(Ok(reply)) => drop(call.send(Some((Kind::Reply, reply))).await),
        Ok(Err((failure, never_ran))) => fail(&call, &failure, never_ran),
        Err(_) => {
            let message =
                format_args!("the handler for {:?} panicked; see that node's log", call.action());
            fail(&call, &Failure::permanent(Code::INTERNAL, message), false);
        }
    }
}

/// The reply, or a failure and whether it came before the handler did.
async fn answer(call: &Context, request: Request) -> Result<Payload, (Failure, bool)> {
    let inbound = &call.0.inbound;
    if request.class != Class::Essential && inbound.is_send_queue_full() {
        Box::pin(inbound.send_queue_room()).await;
    }
    let started = start(call, request).map_err(|failure| (failure, true))?;
    started.await.map_err(|failure| (failure, false))
}

fn start(call: &Context, request: Request) -> Result<Running, Failure> {
    let server = &call.0.inbound.server;
    let choose = server.setup.choose_budget.as_ref().filter(|_| request.class != Class::Essential);
    let chosen = choose.and_then(|choose| choose(call));
    // A call that only its caller holds to be essential must fit as any other does.
    if let Some(budget) = chosen.as_ref().or(request.is_pretender.then_some(&server.config.budget))
    {
        if !budget.is_within(&server.config.budget) {
            let message = "charge_to chose a budget that is not the server's or a child of it";
            return Err(Failure::permanent(Code::INTERNAL, message));
        }
        let refused = |trip| Failure::tripped("the request", &trip);
        let mut charge = lock(&call.0.charge);
        charge.move_to(budget, 0).map_err(refused)?;
        lock(&request.buffer_charge).move_to(budget, charge.bytes()).map_err(refused)?;
    }
    (server.setup.routes[call.action()].start)(call, request)
}

fn fail(call: &Context, failure: &Failure, never_ran: bool) {
    tracing::debug!(%failure, "call failed");
    call.0.inbound.server.counters.calls_failed_total.add(1);
    call.0.inbound.fail(call.0.id, failure, never_ran);
}
