//! From an action's name to its handler, with the handler's types erased.

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::CallContext;
use crate::breaker::Class;
use crate::failure::{Code, Failure};
use crate::frame::RequestHead;
use crate::rpc::Message;
use crate::util::{Escaped, lock};
use crate::wire::{self, Payload, Reader};

/// How large a handler's future may be within the call's fixed cost.
const FREE_FUTURE_BYTES: usize = 256;

/// How much of an unknown action's name is quoted.
const QUOTED_CHARS: usize = 255;

pub(super) type Running = BoxFuture<'static, Result<Payload, Failure>>;
type Start = Box<dyn Fn(&CallContext, &Body) -> Result<Running, Failure> + Send + Sync>;

/// Sorted by name.
#[derive(Default)]
pub(super) struct Routes(pub Vec<Route>);

pub(super) struct Route {
    pub name: &'static str,
    pub is_essential: bool,
    is_stream: bool,
    /// Decodes the request and calls the handler. An error means that the handler never ran.
    pub start: Start,
}

/// A request that has yet to be decoded.
pub(super) struct Body {
    pub bytes: Bytes,
    pub class: Class,
    /// All that the call holds so far.
    pub held_bytes: usize,
}

impl Routes {
    /// Returns whether the name was free.
    pub(super) fn add(&mut self, route: Route) -> bool {
        let free = self.position(route.name.as_bytes()).err();
        free.map(|index| self.0.insert(index, route)).is_some()
    }

    /// The index of the route that can answer a request.
    pub(super) fn find(&self, head: &RequestHead) -> Result<usize, Failure> {
        let index = self.position(head.action.as_bytes()).map_err(|_| {
            let name: String = head.action.as_str().chars().take(QUOTED_CHARS).collect();
            let message = format!(
                "the node has no handler for \"{}\"; check the name, and the node's release",
                Escaped(&name)
            );
            Failure::permanent(Code::UNKNOWN_ACTION, message)
        })?;
        let Route { name, is_stream, .. } = self.0[index];
        if is_stream && head.stream.is_none() {
            let message = format_args!("{name:?} is a stream on this node; call it as one");
            return Err(Failure::permanent(Code::BAD_MESSAGE, message));
        }
        Ok(index)
    }

    fn position(&self, name: &[u8]) -> Result<usize, usize> {
        self.0.binary_search_by_key(&name, |route| route.name.as_bytes())
    }
}

impl Route {
    pub(super) fn new<Request, Reply, F>(
        name: &'static str,
        is_stream: bool,
        handler: impl Fn(Request, CallContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Request: Message,
        Reply: Message,
        F: Future<Output = Result<Reply, Failure>> + Send + 'static,
    {
        let start = move |call: &CallContext, body: &Body| {
            let (versions, budget) = (call.peer().versions(), call.budget());
            let max_depth = call.0.inbound.server.config.max_depth;
            let reader = Reader::new(&body.bytes, versions, Some(&budget));
            let decoded =
                reader.received(max_depth, body.class, body.held_bytes).finish::<Request>();
            let (request, decoding) = decoded
                .map_err(|error| {
                    Failure::undecodable(format_args!("the request for {name:?}"), &error)
                })?
                .into_parts();

            if let Some(decoding) = decoding {
                lock(&call.0.charge).merge(decoding);
            }
            if let Some(more) = size_of::<F>().checked_sub(FREE_FUTURE_BYTES) {
                let grown = lock(&call.0.charge).grow(body.class, more, body.bytes.len());
                grown.map_err(|trip| Failure::tripped("the request", &trip))?;
            }
            let encode = move |reply: Result<Reply, _>| Ok(wire::to_payload(&reply?, versions)?);
            Ok(handler(request, call.clone()).map(encode).boxed())
        };
        Self { name, is_stream, is_essential: false, start: Box::new(start) }
    }
}
