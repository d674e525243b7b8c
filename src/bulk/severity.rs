//! What a failure of an item makes the indexer do.

use crate::failure::{Code, Failure};

/// The variants are in rising order. Of the failures of an item's copies the greatest is kept, since
/// that decides what happens next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Severity {
    /// The page is tried again.
    Temporary,
    /// A budget had no room, as opposed to an engine that is busy. If that goes on, batches shrink.
    Refused,
    /// The page is tried again in smaller batches.
    TimedOut,
    /// The job fails.
    Permanent,
    /// A smaller batch is sent at once.
    TooLarge,
}

impl Severity {
    pub(super) fn of(failure: &Failure) -> Self {
        match failure.code() {
            Code::TOO_LARGE => Self::TooLarge,
            _ if !failure.is_temporary() => Self::Permanent,
            Code::TIMED_OUT => Self::TimedOut,
            Code::OVER_BUDGET if failure.detail("wanted").is_some() => Self::Refused,
            _ => Self::Temporary,
        }
    }
}
