//! What a server's interceptors see of a call, and can add to it.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use tracing::Span;

use super::context::CallContext;
use super::extras::Extensions;
use crate::failure::Failure;
use crate::rpc::Peer;

pub(super) type Interceptor =
    Box<dyn Fn(&mut IncomingCall<'_>) -> Result<(), Failure> + Send + Sync>;

/// A call whose request is yet to be decoded, as an [interceptor](crate::ServerBuilder::intercept)
/// has it.
pub struct IncomingCall<'a> {
    call: &'a CallContext,
    extensions: Extensions,
    spans: &'a mut Vec<Span>,
}

impl<'a> IncomingCall<'a> {
    /// See [`CallContext::peer`].
    pub fn peer(&self) -> &'a Peer {
        self.call.peer()
    }

    /// See [`CallContext::action`].
    pub fn action(&self) -> &'static str {
        self.call.action()
    }

    /// See [`CallContext::name`].
    pub fn name(&self) -> &'a str {
        self.call.name()
    }

    /// See [`CallContext::header`].
    pub fn header(&self, name: &str) -> Option<&'a str> {
        self.call.header(name)
    }

    /// See [`CallContext::headers`].
    pub fn headers(&self) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
        self.call.headers()
    }

    /// See [`CallContext::time_left`].
    pub fn time_left(&self) -> Option<Duration> {
        self.call.time_left()
    }

    /// Adds a value that the handler [gets](CallContext::extension) by its type, in place of any of the
    /// same type. The budget does not count it.
    pub fn insert_extension<T: Send + Sync + 'static>(&mut self, value: T) {
        self.extensions.insert(value);
    }

    /// The value of this type that an interceptor has inserted so far.
    pub fn extension<T: 'static>(&self) -> Option<&T> {
        self.extensions.get()
    }

    /// Runs later interceptors, the handler and the observers within `span`.
    pub fn instrument(&mut self, span: Span) {
        self.spans.push(span);
    }
}

impl fmt::Debug for IncomingCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("IncomingCall").field(self.call).finish()
    }
}

/// Runs the interceptors in order, up to the first that refuses.
pub(super) fn intercept(
    interceptors: &[Interceptor],
    call: &CallContext,
    spans: &mut Vec<Span>,
) -> Result<(), Failure> {
    let mut incoming = IncomingCall { call, extensions: Extensions::default(), spans };
    let verdict = catch_unwind(AssertUnwindSafe(|| {
        interceptors.iter().try_for_each(|interceptor| {
            let earlier = incoming.spans.clone();
            within(&earlier, || interceptor(&mut incoming))
        })
    }));
    // Observers see the extensions even of a call that was refused, or whose interceptor panicked.
    if let Some(extras) = &call.0.extras {
        extras.extensions.get_or_init(|| incoming.extensions);
    }
    verdict.unwrap_or_else(|panic| resume_unwind(panic))
}

pub(super) fn within<T>(spans: &[Span], work: impl FnOnce() -> T) -> T {
    match spans.split_first() {
        Some((outer, inner)) => {
            let _entered = outer.enter();
            within(inner, work)
        }
        None => work(),
    }
}
