//! Tells the application's observers of each call's end, on a client or a server.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::served_names::ServedNames;
use super::{CallContext, Peer};
use crate::connection::Config;
use crate::failure::Failure;

/// A call that has ended, as an observer hears of it.
///
/// On a server a call ends when its last answer is queued, or its handler is dropped. On a client
/// it ends when its reply or failure has been read, or it is dropped.
#[derive(Clone, Copy, Debug)]
pub struct EndedCall<'a> {
    pub(super) action: &'a str,
    pub(super) address: &'a str,
    pub(super) peer: Option<&'a Peer>,
    pub(super) outcome: Result<(), &'a Failure>,
    pub(super) duration: Duration,
    pub(super) sent_bytes: u64,
    pub(super) received_bytes: u64,
    pub(super) context: Option<&'a CallContext>,
}

impl<'a> EndedCall<'a> {
    /// The action's name, which is safe as a label: a stranger cannot make up new ones.
    ///
    /// It is empty if the server has no such action, or refused the request before its name had
    /// come. Under a [prefix](crate::Action::prefix) it is that prefix, until a call of the name has
    /// succeeded or was [vouched for](CallContext::vouch_for_name). See [`Config::max_prefix_names`].
    pub fn action(&self) -> &'a str {
        self.action
    }

    /// Where the call went to or came from.
    pub fn address(&self) -> &'a str {
        self.address
    }

    /// The node at the other end, unless the call never had a connection.
    pub fn peer(&self) -> Option<&'a Peer> {
        self.peer
    }

    /// How it ended. Calls that a server refuses in one moment with one code share the first's
    /// failure. A handler that [runs to its end](crate::Action::runs_to_end) has its own outcome,
    /// although its caller has gone.
    ///
    /// # Errors
    /// The call's failure. One that its caller gave up has [`Code::CANCELLED`](crate::Code::CANCELLED).
    pub fn outcome(&self) -> Result<(), &'a Failure> {
        self.outcome
    }

    /// The time since it was awaited, or on a server since its request came.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// The lengths of the messages that this node sent, without headers or compression.
    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    /// The same for those that it has read.
    pub fn received_bytes(&self) -> u64 {
        self.received_bytes
    }

    /// On a server, the value of this type that an interceptor has
    /// [inserted](crate::IncomingCall::insert_extension), unless the call was refused before that.
    pub fn extension<T: 'static>(&self) -> Option<&'a T> {
        self.context?.extension()
    }
}

pub(super) struct GivenName<'a> {
    pub name: &'a str,
    pub is_vouched_for: bool,
}

type Observer = Box<dyn Fn(&EndedCall<'_>) + Send + Sync>;

#[derive(Default)]
pub(super) struct Observers {
    all: Vec<Observer>,
    served: ServedNames<()>,
}

impl Observers {
    pub(super) fn add(&mut self, observer: impl Fn(&EndedCall<'_>) + Send + Sync + 'static) {
        self.all.push(Box::new(observer));
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// `call` has the name that was declared, and `given` any that it had at run time.
    pub(super) fn notify<'a>(
        &self,
        config: &Config,
        mut call: EndedCall<'a>,
        given: Option<GivenName<'a>>,
    ) {
        if let Some(GivenName { name, is_vouched_for }) = given {
            let is_real = is_vouched_for || call.outcome.is_ok();
            let keep = || is_real && self.served.keep(name.as_bytes(), (), config);
            if self.served.get(name.as_bytes()).is_some() || keep() {
                call.action = name;
            }
        }
        for observer in &self.all {
            // This runs in destructors and in a connection's task, which must both survive.
            catch_unwind(AssertUnwindSafe(|| observer(&call))).ok();
        }
    }
}
