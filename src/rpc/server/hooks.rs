//! Runs a server's interceptors before a call, and tells its observers of the end.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tracing::Span;

use super::connection::ListenerConnection;
use super::context::{CallContext, was_cancelled};
use super::interceptor::{intercept, within};
use super::setup::Setup;
use crate::connection::Refused;
use crate::failure::{Code, Failure};
use crate::rpc::observers::GivenName;
use crate::rpc::{EndedCall, now};

/// The hooks' state for one call. Only a server with an interceptor or an observer makes it.
pub(super) struct Hooks {
    setup: Arc<Setup>,
    pub spans: Vec<Span>,
    has_intercepted: bool,
}

impl Hooks {
    #[inline]
    pub(super) fn of(setup: &Arc<Setup>) -> Option<Box<Self>> {
        let is_needed = !setup.interceptors.is_empty() || !setup.observers.is_empty();
        let new = || Self { setup: setup.clone(), spans: Vec::new(), has_intercepted: false };
        is_needed.then(|| Box::new(new()))
    }

    /// Does nothing after the first time. An error means that the handler must not run.
    pub(super) fn intercept(&mut self, call: &CallContext) -> Result<(), Failure> {
        if std::mem::replace(&mut self.has_intercepted, true) {
            return Ok(());
        }
        let run = AssertUnwindSafe(|| intercept(&self.setup.interceptors, call, &mut self.spans));
        catch_unwind(run).unwrap_or_else(|_| {
            Err(Failure::permanent(Code::INTERNAL, "an interceptor panicked; see that node's log"))
        })
    }

    pub(super) fn notify_observers(&self, call: &CallContext) {
        let observers = &self.setup.observers;
        let Some(extras) = call.0.extras.as_ref().filter(|_| !observers.is_empty()) else {
            return;
        };
        let outcome = extras.take_outcome().unwrap_or_else(|| Err(was_cancelled()));
        let ended = EndedCall {
            action: call.action(),
            address: call.peer().address(),
            peer: Some(call.peer()),
            outcome: outcome.as_ref().copied(),
            duration: now().saturating_duration_since(extras.began),
            sent_bytes: extras.sent_bytes.load(Relaxed),
            received_bytes: extras.received_bytes.load(Relaxed),
            context: Some(call),
        };
        let is_vouched_for = extras.is_vouched_for.load(Relaxed);
        let given =
            extras.name.as_ref().map(|name| GivenName { name: name.as_str(), is_vouched_for });
        within(&self.spans, || observers.notify(&call.0.connection.config, ended, given));
    }
}

/// Tells the observers of the calls that their connection has refused, and that so never had a
/// task.
pub(super) fn notify_observers_of_refusals(
    setup: &Setup,
    connection: &ListenerConnection,
    refusals: &[Refused],
) {
    let Some(peer) = connection.peer.get() else { return };
    for Refused { action, failure, .. } in refusals {
        let ended = EndedCall {
            action,
            address: peer.address(),
            peer: Some(peer),
            outcome: Err(failure),
            duration: Duration::ZERO,
            sent_bytes: 0,
            received_bytes: 0,
            context: None,
        };
        setup.observers.notify(&connection.config, ended, None);
    }
}
