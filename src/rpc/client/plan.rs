//! Where a call goes and how, and the steps that take it to a connection.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::timeout_at;

use super::Remote;
use super::connection::ConnectionHandle;
use super::hooks::OutgoingCall;
use crate::breaker::{Admission, Breaker, Priority};
use crate::connection::{CallOptions, Key, Request, Sizing, StreamOptions, timed_out};
use crate::failure::{Code, Failure};
use crate::rpc::now;
use crate::wire::Version;

pub(super) struct CallPlan {
    pub remote: Remote,
    pub options: CallOptions,
    /// Whether to do without credit where the peer has none.
    pub credit_is_optional: bool,
    pub fails_fast: bool,
    pub is_hedge: bool,
}

impl CallPlan {
    /// Settles the options, once for a call. An error means that it is never sent.
    pub(super) fn finish(&mut self) -> Result<(), Failure> {
        let Self { remote, options, .. } = self;
        let shared = &remote.client.0.shared;
        if self.is_hedge {
            shared.counters.hedges_total.add(1);
        }
        if !shared.config.priorities.is_empty()
            && let Some(priority) = shared.config.priorities.of(options.action.as_bytes())
        {
            let is_essential = options.admission == Admission::Essential;
            (options.admission, options.priority) =
                (Admission::of(is_essential, priority), priority);
        }
        options.waits_for_room |= options.priority == Priority::Bulk;
        let is_foreign = |budget: &Breaker| !budget.is_within(&shared.config.budget);
        if is_foreign(&options.budget) || options.tally.as_ref().is_some_and(is_foreign) {
            let message = "a call's budget and tally must be its client's, or children of that";
            return Err(Failure::permanent(Code::INVALID_REQUEST, message).with_never_ran(true));
        }
        let mut call = OutgoingCall { remote, options };
        let intercepted = shared.interceptors.iter().try_for_each(|intercept| intercept(&mut call));
        intercepted.map_err(|refusal| refusal.with_never_ran(true))
    }

    pub(super) fn dial(
        &self,
    ) -> Result<BoxFuture<'static, Result<Arc<ConnectionHandle>, Failure>>, Failure> {
        if self.fails_fast {
            self.remote.check_not_down()?;
        }
        let (remote, CallOptions { action, deadline, .. }) = (self.remote.clone(), &self.options);
        let (action, deadline) = (action.clone(), *deadline);
        Ok(Box::pin(async move {
            let Some(deadline) = deadline else { return remote.dial().await };
            timeout_at(deadline.into(), remote.dial()).await.unwrap_or_else(|_| {
                let context = format!("while connecting to {}", remote.address());
                Err(timed_out(&action).with_context(context).with_never_ran(true))
            })
        }))
    }

    /// Returns the call's key, and the length of its request's body.
    pub(super) fn send(
        &mut self,
        handle: &ConnectionHandle,
        request: Request<'_>,
    ) -> Result<(Key, usize), Failure> {
        if self.credit_is_optional && handle.versions.transport() < Version::STREAMS {
            self.options.stream = None;
        }
        self.options.check_version(handle.versions.transport()).map_err(|failure| {
            let (node, address) = (handle.peer.node(), self.remote.address());
            failure.with_context(format_args!("node {node:?} on {address}"))
        })?;
        let now = now();
        if let Some(StreamOptions { sizing: Sizing::Automatic { learned_bytes }, .. }) =
            &mut self.options.stream
        {
            *learned_bytes = handle.connection.learned_window_bytes(now);
        }
        let prepared = self.options.prepare(now, handle.versions, request)?;
        let body_bytes = prepared.body_bytes();
        Ok((handle.connection.open(now, prepared)?, body_bytes))
    }
}
