//! Why a value could not be written, or read.

use std::borrow::Cow;
use std::fmt;

use super::Versions;
use crate::breaker::Trip;
use crate::util::Escaped;

/// A value that cannot be said at the peer's versions. The fault is on the sending side.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct EncodeError(Cow<'static, str>);

impl EncodeError {
    /// An error of a hand-written [`Encode`](super::Encode).
    pub fn new(reason: impl Into<Cow<'static, str>>) -> Self {
        Self(reason.into())
    }

    #[doc(hidden)]
    pub fn absent(place: &'static str, versions: Versions) -> Self {
        Self::new(format!(
            "{place} does not exist at {versions}, which the two nodes agreed on; do not use it \
             until both are upgraded and their `Config::app_versions` include it"
        ))
    }
}

/// Bytes that are not the expected message, or that the budget has no room to decode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DecodeError(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Details {
    kind: DecodeErrorKind,
    reason: Cow<'static, str>,
    place: Option<&'static str>,
    trip: Option<Trip>,
    /// With a trip: what decoding had built, and what it wanted next.
    needed_bytes: usize,
}

/// What was wrong with the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DecodeErrorKind {
    /// They end before the value does.
    Truncated,
    /// They go on after the value.
    TrailingBytes,
    /// They name a variant that the agreed versions lack.
    UnknownVariant,
    /// They hold a value that its type does not allow.
    Invalid,
    /// They nest deeper than the limit.
    TooDeep,
    /// The budget has no room for what they decode to.
    OverBudget,
}

impl DecodeError {
    /// An error of a hand-written [`Decode`](super::Decode).
    #[cold]
    pub fn invalid(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(DecodeErrorKind::Invalid, reason)
    }

    /// What was wrong.
    pub fn kind(&self) -> DecodeErrorKind {
        self.0.kind
    }

    #[doc(hidden)]
    #[cold]
    pub fn unknown_variant(tag: u32, name: &str) -> Self {
        Self::new(DecodeErrorKind::UnknownVariant, format!("{name} has no variant {tag}"))
    }

    /// Names the field, unless a field within it is named already.
    #[doc(hidden)]
    #[cold]
    pub fn within(mut self, place: &'static str) -> Self {
        self.0.place.get_or_insert(place);
        self
    }

    #[cold]
    pub(crate) fn new(kind: DecodeErrorKind, reason: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Details {
            kind,
            reason: reason.into(),
            place: None,
            trip: None,
            needed_bytes: 0,
        }))
    }

    #[cold]
    pub(crate) fn truncated() -> Self {
        Self::new(DecodeErrorKind::Truncated, "the message ends too early")
    }

    #[cold]
    pub(crate) fn trailing(bytes: usize) -> Self {
        Self::new(DecodeErrorKind::TrailingBytes, format!("{bytes} bytes are left over"))
    }

    #[cold]
    pub(super) fn over_budget(trip: Trip, needed_bytes: usize) -> Self {
        let mut error = Self::new(DecodeErrorKind::OverBudget, trip.describe("decoding"));
        (error.0.trip, error.0.needed_bytes) = (Some(trip), needed_bytes);
        error
    }

    /// The least room with which another try could get further, if waiting for room can help.
    pub(crate) fn room_to_wait_for(&self) -> Option<usize> {
        self.trip().filter(|trip| trip.is_temporary()).map(|_| self.0.needed_bytes)
    }

    pub(crate) fn trip(&self) -> Option<&Trip> {
        self.0.trip.as_ref()
    }
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.place {
            Some(place) => write!(f, "in {place}, {}", Escaped(&self.0.reason)),
            None => Escaped(&self.0.reason).fmt(f),
        }
    }
}

impl std::error::Error for DecodeError {}
