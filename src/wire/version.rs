//! The two versions of a connection: the transport's, and the application's own.

use std::fmt;

/// A version of the transport and its built-in messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(u32);

impl Version {
    /// Version 1: calls, the batched node query, fetch as single replies, bulk and checkpoints.
    pub const CALLS: Self = Self(1);
    /// Version 2 adds the reduction failure in a node's answer to a query.
    pub const REDUCTION_FAILURE: Self = Self(2);
    /// Version 3 adds streams with credit, and the chunked fetch.
    pub const STREAMS: Self = Self(3);
    /// Version 4 adds streams from the caller, requests that wait for room, urgent calls and
    /// compression.
    pub const UPLOADS: Self = Self(4);
    /// Version 5 adds to the search: cursors, points in time, groups, several ranked lists, deep
    /// pages in two rounds, and a fetch whose ids come as they are needed.
    pub const CURSORS: Self = Self(5);
    /// The oldest version that this release speaks.
    pub const OLDEST: Self = Self::CALLS;
    /// The newest version that this release speaks.
    pub const LATEST: Self = Self::CURSORS;

    /// The version with this number, if this release speaks it.
    pub const fn new(number: u32) -> Option<Self> {
        if Self::OLDEST.0 <= number && number <= Self::LATEST.0 { Some(Self(number)) } else { None }
    }

    /// The version's number.
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A version of the application's own messages. What its numbers mean is up to the application.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AppVersion(u32);

impl AppVersion {
    /// Version 1, which a node speaks unless it is told otherwise.
    pub const FIRST: Self = Self(1);

    /// The version with this number.
    pub const fn new(number: u32) -> Self {
        Self(number)
    }

    /// The version's number.
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Display for AppVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The versions that two peers agreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Versions {
    transport: Version,
    application: AppVersion,
}

impl Versions {
    /// For the frames that are the same in every version.
    pub(crate) const ANY: Self = Self::new(Version::OLDEST, AppVersion::FIRST);

    /// Pairs the two.
    pub const fn new(transport: Version, application: AppVersion) -> Self {
        Self { transport, application }
    }

    /// The transport's version.
    pub const fn transport(self) -> Version {
        self.transport
    }

    /// The application's version.
    pub const fn application(self) -> AppVersion {
        self.application
    }
}

impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "transport version {}, application version {}", self.transport, self.application)
    }
}
