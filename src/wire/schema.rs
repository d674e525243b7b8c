//! What a declaration says about itself. The tables in `spec/` and the inspector follow from it.
//!
//! This is public for the sake of `message!` alone, and may change in any release.

use std::fmt;

use super::{AppVersion, Version, Versions};

/// The shape of a type on the wire.
#[derive(Clone, Debug)]
pub enum Schema {
    /// A type that is described elsewhere, under this name.
    Named(&'static str),
    FixedBytes(usize),
    Option(Box<Schema>),
    List(Box<Schema>),
    /// A count, a length in bytes, and the items.
    Packed(Box<Schema>),
    Pair(Box<[Schema; 2]>),
    /// The members come from a function, because a type may contain itself.
    Struct(&'static str, fn() -> Vec<Member>),
    Enum(&'static str, fn() -> Vec<Member>),
}

/// A field, or a variant.
#[derive(Clone, Debug)]
pub struct Member {
    pub name: &'static str,
    /// A variant's number. Fields have none.
    pub tag: Option<u32>,
    /// `None` for a variant without a payload.
    pub schema: Option<Schema>,
    pub since: Option<Threshold>,
    pub until: Option<Threshold>,
    pub ignorable: bool,
    pub doc: &'static str,
}

impl Member {
    pub fn exists_at(&self, versions: Versions) -> bool {
        self.since.is_none_or(|threshold| threshold.reached(versions))
            && !self.until.is_some_and(|threshold| threshold.reached(versions))
    }
}

/// The version at which a member comes or goes.
#[derive(Clone, Copy, Debug)]
pub enum Threshold {
    Transport(Version),
    Application(AppVersion),
}

impl Threshold {
    // Only built-in messages go by these. With `Version::LATEST`, an application's message would
    // change its layout whenever this crate is updated.
    pub(crate) const REDUCTION_FAILURE: Self = Self::Transport(Version::REDUCTION_FAILURE);
    pub(crate) const STREAMS: Self = Self::Transport(Version::STREAMS);
    pub(crate) const UPLOADS: Self = Self::Transport(Version::UPLOADS);

    #[inline]
    pub fn reached(self, versions: Versions) -> bool {
        match self {
            Self::Transport(version) => versions.transport() >= version,
            Self::Application(version) => versions.application() >= version,
        }
    }
}

impl From<AppVersion> for Threshold {
    fn from(version: AppVersion) -> Self {
        Self::Application(version)
    }
}

impl fmt::Display for Threshold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transport(version) => write!(f, "{version}"),
            Self::Application(version) => write!(f, "application {version}"),
        }
    }
}

impl fmt::Display for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) | Self::Struct(name, _) | Self::Enum(name, _) => f.write_str(name),
            Self::FixedBytes(length) => write!(f, "fixed({length})"),
            Self::Option(inner) => write!(f, "option({inner})"),
            Self::List(inner) => write!(f, "list({inner})"),
            Self::Packed(inner) => write!(f, "packed({inner})"),
            Self::Pair(both) => write!(f, "pair({}, {})", both[0], both[1]),
        }
    }
}
