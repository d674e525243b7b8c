//! From an action's name to its handler, and the steps from a request's bytes to its reply's.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::context::{CallContext, CallState};
use crate::breaker::{Admission, Breaker};
use crate::failure::{Code, Failure};
use crate::frame::RequestHead;
use crate::rpc::Message;
use crate::rpc::action::Declaration;
use crate::send_budget::Estimate;
use crate::util::{Escaped, lock, prefix_covers};
use crate::wire::schema::Signature;
use crate::wire::{self, Payload, Reader, Versions};

/// How large a handler's future may be within the call's fixed cost.
const FREE_FUTURE_BYTES: usize = 256;

/// How much of an unknown action's name is quoted.
const QUOTED_CHARS: usize = 255;

/// A handler that has started, and the encoding of its reply.
pub(super) type HandlerFuture = BoxFuture<'static, Result<Payload, Failure>>;

type Start = Box<dyn Fn(&CallContext, &Body) -> Result<HandlerFuture, Failure> + Send + Sync>;

/// Sorted by the length of the name, which is quicker to compare, and then by the name.
#[derive(Default)]
pub(super) struct Routes {
    all: Vec<Arc<Route>>,
    /// Those of them that are prefixes.
    prefixes: Vec<Arc<Route>>,
}

pub(super) struct Route {
    pub action: Declaration,
    #[cfg_attr(not(feature = "schema"), expect(dead_code))]
    pub signature: Signature,
    pub estimate: Arc<Estimate>,
    start: Start,
}

/// A request that has yet to be decoded.
pub(super) struct Body {
    pub bytes: Bytes,
    pub admission: Admission,
    /// All that the call holds so far.
    pub held_bytes: usize,
    /// The call's budget, if that is not the server's.
    pub own_budget: Option<Breaker>,
}

impl Routes {
    /// Returns whether the name was free.
    pub(super) fn add(&mut self, route: Route) -> bool {
        let Err(index) = self.position(route.action.name.as_bytes()) else { return false };
        self.all.insert(index, Arc::new(route));
        self.prefixes = self.all.iter().filter(|route| route.action.is_prefix).cloned().collect();
        true
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Route> {
        self.all.iter().map(|route| &**route)
    }

    #[inline]
    pub(super) fn named(&self, name: &[u8]) -> Option<&Arc<Route>> {
        self.position(name).ok().map(|index| &self.all[index])
    }

    /// The route of that name, or else of its longest prefix.
    #[inline]
    pub(super) fn serving(&self, name: &[u8]) -> Option<&Arc<Route>> {
        let covers = |route: &&Arc<Route>| prefix_covers(route.action.name, name);
        self.named(name).or_else(|| self.prefixes.iter().rfind(covers))
    }

    /// The route that can answer a request.
    pub(super) fn find(&self, head: &RequestHead) -> Result<&Arc<Route>, Failure> {
        let route = self.serving(head.action.as_bytes()).ok_or_else(|| {
            let name: String = head.action.as_str().chars().take(QUOTED_CHARS).collect();
            let message = format!(
                "the node has no handler for \"{}\"; check the name, and the node's release",
                Escaped(&name)
            );
            Failure::permanent(Code::UNKNOWN_ACTION, message)
        })?;
        let Declaration { name, is_stream, is_upload, .. } = route.action;
        let mismatch = match (is_upload, head.upload.is_some()) {
            (true, false) => "takes chunks on this node; call it as an upload or a duplex stream",
            (false, true) => "takes no chunks on this node; call it without",
            _ if is_stream && head.stream.is_none() => "is a stream on this node; call it as one",
            _ => return Ok(route),
        };
        Err(Failure::permanent(Code::BAD_MESSAGE, format_args!("{name:?} {mismatch}")))
    }

    fn position(&self, name: &[u8]) -> Result<usize, usize> {
        let key = |route: &Arc<Route>| (route.action.name.len(), route.action.name.as_bytes());
        self.all.binary_search_by_key(&(name.len(), name), key)
    }
}

impl Route {
    pub(super) fn new<Request, Reply, F>(
        (action, signature): (Declaration, Signature),
        estimate: Arc<Estimate>,
        handler: impl Fn(Request, CallContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Request: Message,
        Reply: Message,
        F: Future<Output = Result<Reply, Failure>> + Send + 'static,
    {
        let handler = move |request, (), call| handler(request, call);
        Self::with_chunks((action, signature), estimate, |_, _| Ok(()), handler)
    }

    /// `open_chunks` makes the handler's end of the caller's stream, or refuses the call.
    pub(super) fn with_chunks<Request, Chunks, Reply, F>(
        (action, signature): (Declaration, Signature),
        estimate: Arc<Estimate>,
        open_chunks: impl Fn(&CallContext, &Body) -> Result<Chunks, Failure> + Send + Sync + 'static,
        handler: impl Fn(Request, Chunks, CallContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Request: Message,
        Reply: Message,
        F: Future<Output = Result<Reply, Failure>> + Send + 'static,
    {
        let start = move |call: &CallContext, body: &Body| {
            let request = decode_request(call, body)?;
            charge_for_future(call, body, size_of::<F>())?;
            let chunks = open_chunks(call, body)?;
            let versions = call.peer().versions();
            let encode = move |reply: Result<Reply, Failure>| encode_reply(&reply?, versions);
            // Allocated first, so that the future is made in its place and not copied there.
            let running =
                Box::write(Box::new_uninit(), handler(request, chunks, call.clone()).map(encode));
            Ok(Box::into_pin(running) as HandlerFuture)
        };
        Self { action, signature, estimate, start: Box::new(start) }
    }

    /// Decodes the request and calls the handler. An error means that the handler never ran.
    pub(super) fn start(&self, call: &CallContext, body: &Body) -> Result<HandlerFuture, Failure> {
        (self.start)(call, body)
    }
}

/// For a call's request or one of its chunks. `held_bytes` is what the call cannot do without
/// while that is decoded.
#[inline]
pub(super) fn reader<'a>(
    call: &CallContext,
    budget: &'a Breaker,
    bytes: &'a Bytes,
    held_bytes: usize,
) -> Reader<'a> {
    let CallState { connection, sending, .. } = &*call.0;
    let reader = Reader::new(bytes, call.peer().versions(), Some(budget));
    reader.received(connection.config.max_depth, sending.terms.admission, held_bytes)
}

/// What decoding builds stays charged until the handler has ended.
fn decode_request<Request: Message>(call: &CallContext, body: &Body) -> Result<Request, Failure> {
    let budget = body.own_budget.as_ref().unwrap_or(&call.0.connection.config.budget);
    let decoded = reader(call, budget, &body.bytes, body.held_bytes).finish::<Request>();
    let undecodable =
        |error| Failure::undecodable(format_args!("the request for {:?}", call.action()), &error);
    let (request, charge) = decoded.map_err(undecodable)?.into_parts();
    if let Some(charge) = charge {
        lock(&call.0.charge).merge(charge);
    }
    Ok(request)
}

#[inline]
fn charge_for_future(call: &CallContext, body: &Body, bytes: usize) -> Result<(), Failure> {
    let Some(more) = bytes.checked_sub(FREE_FUTURE_BYTES) else { return Ok(()) };
    let grown = lock(&call.0.charge).grow(body.admission.class(), more, body.bytes.len());
    grown.map_err(|trip| Failure::tripped("the request", &trip))
}

fn encode_reply(reply: &impl Message, versions: Versions) -> Result<Payload, Failure> {
    Ok(wire::to_payload(reply, versions)?)
}
