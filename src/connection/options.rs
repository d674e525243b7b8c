//! The options of one call, as its caller sets them.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::{Compression, Sizing};
use crate::breaker::{Admission, Breaker, Priority};
use crate::failure::{Code, Failure};
use crate::frame::Name;
use crate::wire::Version;

/// How to make one call.
#[derive(Clone, Debug)]
pub struct CallOptions {
    pub action: ActionName,
    pub admission: Admission,
    pub priority: Priority,
    pub compression: Compression,
    pub deadline: Option<Instant>,
    pub headers: Vec<(Name, Bytes)>,
    pub budget: Breaker,
    /// For a collector, the budget that holds what it keeps.
    pub tally: Option<Breaker>,
    /// Present if the answer travels under credit.
    pub stream: Option<StreamOptions>,
    /// The longest first answer that needs no more credit, if that is less than a chunk.
    pub first_credit_bytes: usize,
    /// Present if the caller sends chunks.
    pub upload: Option<UploadOptions>,
    /// Whether the request's body waits for room, where the listener lets it.
    pub waits_for_room: bool,
}

/// The name that a call has on the wire, to which it dereferences.
#[derive(Clone)]
pub struct ActionName {
    /// Its action's name or prefix.
    pub declared: &'static str,
    /// Present if it was named at run time.
    pub given: Option<Arc<str>>,
    /// Whether the application has said that `given` is no stranger's.
    pub is_vouched_for: bool,
}

impl Deref for ActionName {
    type Target = str;

    fn deref(&self) -> &str {
        self.given.as_deref().unwrap_or(self.declared)
    }
}

impl fmt::Debug for ActionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        str::fmt(self, f)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct StreamOptions {
    /// The window, or the least that an automatic one has.
    pub window_bytes: usize,
    pub chunk_bytes: usize,
    pub sizing: Sizing,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct UploadOptions {
    /// Whether the caller's stream ends with the request.
    pub has_ended: bool,
}

impl CallOptions {
    /// Options with nothing but what every call needs.
    pub fn new(action: &'static str, budget: Breaker) -> Self {
        Self {
            action: ActionName { declared: action, given: None, is_vouched_for: false },
            admission: Admission::Ordinary,
            priority: Priority::Normal,
            compression: Compression::Off,
            deadline: None,
            headers: Vec::new(),
            budget,
            tally: None,
            stream: None,
            first_credit_bytes: usize::MAX,
            upload: None,
            waits_for_room: false,
        }
    }

    /// Whether chunks may follow the request.
    pub(crate) fn sends_chunks(&self) -> bool {
        self.upload.is_some_and(|upload| !upload.has_ended)
    }

    /// Fails if the connection's version is too old for such a call.
    pub(crate) fn check_version(&self, version: Version) -> Result<(), Failure> {
        let (what, needed) = match (self.upload, self.stream) {
            (Some(_), _) => ("a stream from the caller", Version::UPLOADS),
            (None, Some(_)) => ("a stream", Version::STREAMS),
            (None, None) => return Ok(()),
        };
        if version >= needed {
            return Ok(());
        }
        let message = format_args!(
            "{:?} is {what}, which needs transport version {needed}, but the connection speaks \
             version {version}; upgrade the older node, or lift its pin",
            self.action
        );
        Err(Failure::permanent(Code::UNSUPPORTED, message).with_never_ran(true))
    }
}
