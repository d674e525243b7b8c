//! A client's interceptors, and what a call keeps for its observers.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;

use super::Remote;
use crate::connection::{ActionName, CallOptions};
use crate::failure::{Code, Failure};
use crate::rpc::observers::GivenName;
use crate::rpc::{EndedCall, Peer, now};

pub(super) type Interceptor =
    Box<dyn Fn(&mut OutgoingCall<'_>) -> Result<(), Failure> + Send + Sync>;

/// A call that is about to be sent, as an [interceptor](crate::ClientBuilder::intercept) has it.
pub struct OutgoingCall<'a> {
    pub(super) remote: &'a Remote,
    pub(super) options: &'a mut CallOptions,
}

impl OutgoingCall<'_> {
    /// The name on the wire.
    pub fn name(&self) -> &str {
        &self.options.action
    }

    /// Where the call goes.
    pub fn address(&self) -> &str {
        self.remote.address()
    }

    /// The first header with this name, if it is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.options.headers.iter().find(|(known, _)| known.as_str() == name)?;
        str::from_utf8(value).ok()
    }

    /// Adds a header behind those that the call has.
    pub fn add_header(&mut self, name: impl Into<String>, value: impl Into<Bytes>) {
        self.options.headers.push((name.into().into(), value.into()));
    }

    /// Takes out every header with this name, as before adding one in its place.
    pub fn remove_header(&mut self, name: &str) {
        self.options.headers.retain(|(known, _)| known.as_str() != name);
    }
}

impl fmt::Debug for OutgoingCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OutgoingCall")
            .field("name", &self.name())
            .field("address", &self.address())
            .finish_non_exhaustive()
    }
}

/// What is known of an observed call so far.
pub(super) struct Observation {
    began: Instant,
    pub peer: Option<Arc<Peer>>,
    /// Shared with the call's sink.
    pub sent_bytes: Arc<AtomicU64>,
    pub received_bytes: u64,
    pub outcome: Option<Result<(), Failure>>,
}

impl Observation {
    pub(super) fn begin() -> Self {
        let (peer, sent_bytes, received_bytes, outcome) = Default::default();
        Self { began: now(), peer, sent_bytes, received_bytes, outcome }
    }

    pub(super) fn notify(self, remote: &Remote, options: &CallOptions) {
        let dropped = || Err(Failure::permanent(Code::CANCELLED, "the call was dropped"));
        let outcome = self.outcome.unwrap_or_else(dropped);
        let ended = EndedCall {
            action: options.action.declared,
            address: remote.address(),
            peer: self.peer.as_deref(),
            outcome: outcome.as_ref().copied(),
            duration: now().saturating_duration_since(self.began),
            sent_bytes: self.sent_bytes.load(Relaxed),
            received_bytes: self.received_bytes,
            context: None,
        };
        let shared = &remote.client.0.shared;
        let ActionName { given, is_vouched_for, .. } = &options.action;
        let given =
            given.as_deref().map(|name| GivenName { name, is_vouched_for: *is_vouched_for });
        shared.observers.notify(&shared.config, ended, given);
    }
}
