//! What a declaration says about itself. Descriptions and the tables in `spec/` follow from it.
//!
//! This is public for the sake of the derive macro alone, and may change in any release.

use std::fmt;

use super::{AppVersion, Decode, Version, Versions};

/// The shape of a type on the wire. See [`Decode::schema`](super::Decode::schema).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Schema {
    /// A type that `spec/encoding.md` has under this name.
    #[doc(hidden)]
    Named(&'static str),
    /// A hand-written type that says nothing but its Rust name.
    #[doc(hidden)]
    Opaque(&'static str),
    #[doc(hidden)]
    Array(Box<Schema>, usize),
    #[doc(hidden)]
    Option(Box<Schema>),
    #[doc(hidden)]
    List(Box<Schema>),
    #[doc(hidden)]
    Set(Box<Schema>),
    #[doc(hidden)]
    Map(Box<[Schema; 2]>),
    /// A count, a length in bytes, and the items.
    #[doc(hidden)]
    Packed(Box<Schema>),
    /// A length in bytes, and the value.
    #[doc(hidden)]
    Nested(Box<Schema>),
    #[doc(hidden)]
    Tuple(Vec<Schema>),
    /// Those of a variant.
    #[doc(hidden)]
    Fields(Vec<Member>),
    /// The Rust name, the members, and where it is declared, since two types can have one name.
    /// The members come from a function, because a type may contain itself.
    #[doc(hidden)]
    Struct(&'static str, fn() -> Vec<Member>, &'static str),
    #[doc(hidden)]
    Enum(&'static str, fn() -> Vec<Member>, &'static str),
}

/// The messages of one action. They come from functions, so that they cost nothing until asked for.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "schema"), expect(dead_code))]
pub(crate) struct Signature {
    pub request: fn() -> Schema,
    pub caller_chunk: Option<fn() -> Schema>,
    pub handler_chunk: Option<fn() -> Schema>,
    pub reply: fn() -> Schema,
}

impl Signature {
    pub(crate) fn of<Request: Decode, Reply: Decode>() -> Self {
        let (request, reply) = (Request::schema, Reply::schema);
        Self { request, caller_chunk: None, handler_chunk: None, reply }
    }

    pub(crate) fn with_caller_chunk<Chunk: Decode>(self) -> Self {
        Self { caller_chunk: Some(Chunk::schema), ..self }
    }

    pub(crate) fn with_handler_chunk<Chunk: Decode>(self) -> Self {
        Self { handler_chunk: Some(Chunk::schema), ..self }
    }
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
    /// One that exists at every version.
    pub(crate) fn new(name: &'static str, tag: Option<u32>, schema: Schema) -> Self {
        let schema = Some(schema);
        Self { name, tag, schema, since: None, until: None, ignorable: false, doc: "" }
    }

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
    pub(crate) const CURSORS: Self = Self::Transport(Version::CURSORS);

    #[inline]
    pub fn of(version: impl IsVersion) -> Self {
        version.into()
    }

    #[inline]
    pub fn reached(self, versions: Versions) -> bool {
        match self {
            Self::Transport(version) => versions.transport() >= version,
            Self::Application(version) => versions.application() >= version,
        }
    }
}

#[diagnostic::on_unimplemented(
    message = "#[since] and #[until] take an `AppVersion`, not `{Self}`",
    note = "declare one, as in `const FILTERS: AppVersion = AppVersion::new(2);`"
)]
pub trait IsVersion: Into<Threshold> {}

#[diagnostic::do_not_recommend]
impl<T: Into<Threshold>> IsVersion for T {}

#[diagnostic::on_unimplemented(
    message = "a field with #[since] or #[until] needs `Default` and `PartialEq`, and `{Self}` lacks one",
    note = "derive both, or make the field an `Option`"
)]
pub trait Omissible: Sized {
    /// What the field is where it does not exist.
    fn omitted() -> Self;

    fn is_omitted(&self) -> bool;
}

#[diagnostic::do_not_recommend]
impl<T: Default + PartialEq> Omissible for T {
    fn omitted() -> Self {
        Self::default()
    }

    fn is_omitted(&self) -> bool {
        *self == Self::default()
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
