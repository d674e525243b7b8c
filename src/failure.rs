//! The one typed failure that crosses the wire.

use std::{fmt, io};

use crate::breaker::Trip;
use crate::message;
use crate::util::Escaped;
use crate::wire::schema::Schema;
use crate::wire::{Decode, DecodeError, Encode, EncodeError, Reader, Writer};

/// Ends a text that was cut to its limit.
const CUT_MARK: &str = "…";

/// Why a call, a shard or an item failed.
///
/// A failure says by itself whether it [is temporary](Failure::is_temporary): that never follows
/// from its code. Whether the request [never ran](Failure::never_ran) is a separate fact, which
/// only the transport can state.
///
/// ```
/// use shardwire::{Code, Failure};
///
/// const QUOTA: Code = Code::application(1);
/// let failure = Failure::temporary(QUOTA, "over quota; retry tomorrow").with_detail("tenant", "a");
/// assert_eq!(failure.detail("tenant"), Some("a"));
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Failure(Box<Inner>);

#[derive(Clone, PartialEq, Eq)]
struct Inner {
    sent: fields::Failure,
    remote: bool,
    never_ran: bool,
    /// Whether a budget of this node is the cause.
    is_own_trip: bool,
}

mod fields {
    super::message! {
        #[derive(Clone, PartialEq, Eq)]
        pub struct Failure {
            /// What kind of failure it is.
            pub code: super::Code,
            /// Whether the same request can succeed later, unchanged.
            pub temporary: bool,
            /// For people. At most 1,024 bytes.
            pub message: String,
            /// Names and values for programs. At most 16, of 1,024 bytes in all.
            pub details: Vec<(String, String)>,
        }
    }
}

impl Failure {
    /// The longest message. A longer one is cut, and ends in `…`.
    pub const MAX_MESSAGE_BYTES: usize = 1024;
    /// The most that the details' names and values take together.
    pub const MAX_DETAIL_BYTES: usize = 1024;
    /// The most details.
    pub const MAX_DETAILS: usize = 16;

    /// A failure that the same request would meet again.
    pub fn permanent(code: Code, message: impl fmt::Display) -> Self {
        Self::new(code, false, message.to_string())
    }

    /// A failure after which the same request can succeed, unchanged.
    pub fn temporary(code: Code, message: impl fmt::Display) -> Self {
        Self::new(code, true, message.to_string())
    }

    /// Adds a fact for programs to read. A value is cut to the room that is left, and then ends
    /// in `…`. A detail for which there is no room is left out.
    #[must_use]
    pub fn with_detail(mut self, name: &str, value: impl fmt::Display) -> Self {
        let room = Self::MAX_DETAIL_BYTES.checked_sub(self.detail_bytes() + name.len());
        let details = &mut self.0.sent.details;
        let value = value.to_string();
        let fits = |&room: &usize| room >= value.len().min(CUT_MARK.len());
        if let Some(room) = room.filter(fits).filter(|_| details.len() < Self::MAX_DETAILS) {
            details.push((name.to_owned(), cut(value, room)));
        }
        self
    }

    /// What kind of failure it is.
    pub fn code(&self) -> Code {
        self.0.sent.code
    }

    /// What happened, as its author wrote it. `Display` gives the same with control characters
    /// escaped, and is the one to print.
    pub fn message(&self) -> &str {
        &self.0.sent.message
    }

    /// The value of the first detail with this name.
    pub fn detail(&self, name: &str) -> Option<&str> {
        self.details().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    /// The details, as names and values.
    pub fn details(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.sent.details.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Whether the same request can succeed later, unchanged.
    pub fn is_temporary(&self) -> bool {
        self.0.sent.temporary
    }

    /// Whether the handler is known not to have started, so that any request is safe to send again.
    ///
    /// This describes one call. A handler that returns a failure from a call of its own does not
    /// pass the flag on.
    pub fn never_ran(&self) -> bool {
        self.0.never_ran
    }

    /// Whether a peer sent the failure, rather than this node finding it.
    pub fn is_remote(&self) -> bool {
        self.0.remote
    }

    /// A budget's refusal of `what`.
    pub(crate) fn tripped(what: impl fmt::Display, trip: &Trip) -> Self {
        let code = if trip.is_temporary() { Code::OVER_BUDGET } else { Code::TOO_LARGE };
        let mut failure = Self::new(code, trip.is_temporary(), trip.describe(what));
        failure.0.is_own_trip = true;
        failure
            .with_detail("wanted", trip.wanted())
            .with_detail("used", trip.used())
            .with_detail("allowed", trip.allowed())
            .with_detail("limit", trip.limit())
            .with_detail("budget", trip.budget())
    }

    pub(crate) fn undecodable(what: impl fmt::Display, error: &DecodeError) -> Self {
        match error.trip() {
            Some(trip) => Self::tripped(format_args!("decoding {what}"), trip),
            None => Self::permanent(
                Code::BAD_MESSAGE,
                format_args!(
                    "{what} does not decode: {error}; check that both nodes declare it alike"
                ),
            ),
        }
    }

    /// For a call that timed out while its answer was ready.
    pub(crate) fn for_want_of_own_room(mut self) -> Self {
        self.0.is_own_trip = true;
        self.with_context("while its answer waited for room in this node's budget")
    }

    /// Whether this node's own budget refused something, or had no room for it in time.
    pub(crate) fn is_own_trip(&self) -> bool {
        self.0.is_own_trip
    }

    pub(crate) fn with_never_ran(mut self, never_ran: bool) -> Self {
        self.0.never_ran = never_ran;
        self
    }

    pub(crate) fn with_code(mut self, code: Code) -> Self {
        self.0.sent.code = code;
        self
    }

    pub(crate) fn into_permanent(mut self) -> Self {
        self.0.sent.temporary = false;
        self
    }

    /// Adds a detail that must not be left out, even if others then are.
    pub(crate) fn with_first_detail(mut self, name: &str, value: impl fmt::Display) -> Self {
        let others = std::mem::take(&mut self.0.sent.details).into_iter();
        others
            .fold(self.with_detail(name, value), |all, (name, value)| all.with_detail(&name, value))
    }

    pub(crate) fn with_context(mut self, context: impl fmt::Display) -> Self {
        let message = format!("{context}: {}", self.message());
        self.0.sent.message = cut(message, Self::MAX_MESSAGE_BYTES);
        self
    }

    /// Names the node that it came from, unless it does so already.
    pub(crate) fn on_node(self, address: &str) -> Self {
        if self.names_node(address) {
            return self;
        }
        self.with_context(format_args!("on {address}"))
    }

    /// Whether the message has the address as its context, as that of a failed dial does.
    pub(crate) fn names_node(&self, address: &str) -> bool {
        ["to", "on"].iter().any(|word| self.message().contains(&format!("{word} {address}: ")))
    }

    /// What the text takes on the heap.
    pub(crate) fn text_bytes(&self) -> usize {
        let details = self.0.sent.details.len() * size_of::<(String, String)>();
        self.message().len() + self.detail_bytes() + details
    }

    /// About what it takes on the wire.
    pub(crate) fn sent_bytes(&self) -> usize {
        self.message().len() + self.detail_bytes()
    }

    /// Keeps the start of the message and the facts that take no room.
    pub(crate) fn abridge(&mut self, bytes: usize) {
        self.0.sent.message = cut(self.message().to_owned(), bytes);
        self.0.sent.details = Vec::new();
    }

    fn new(code: Code, temporary: bool, message: String) -> Self {
        let message = cut(message, Self::MAX_MESSAGE_BYTES);
        let sent = fields::Failure { code, temporary, message, details: Vec::new() };
        Self(Box::new(Inner { sent, remote: false, never_ran: false, is_own_trip: false }))
    }

    fn detail_bytes(&self) -> usize {
        self.details().map(|(name, value)| name.len() + value.len()).sum()
    }
}

fn cut(mut text: String, bytes: usize) -> String {
    if text.len() > bytes {
        let end = (0..=bytes - CUT_MARK.len()).rev().find(|&end| text.is_char_boundary(end));
        text.truncate(end.unwrap_or(0));
        text.push_str(CUT_MARK);
    }
    text.shrink_to_fit();
    text
}

impl From<Trip> for Failure {
    fn from(trip: Trip) -> Self {
        Self::tripped("a reservation", &trip)
    }
}

/// For the reading and writing around a stream. An error that holds a failure, as one from
/// [`ChunkReceiver::into_reader`](crate::ChunkReceiver::into_reader) does, gives that back. Any other
/// is `NOT_FOUND`, a temporary `TIMED_OUT` or `UNAVAILABLE`, or `INTERNAL`, by its kind.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => Self::permanent(Code::NOT_FOUND, error),
            io::ErrorKind::TimedOut => Self::temporary(Code::TIMED_OUT, error),
            io::ErrorKind::ConnectionRefused
            | io::ErrorKind::ConnectionReset
            | io::ErrorKind::ConnectionAborted
            | io::ErrorKind::HostUnreachable
            | io::ErrorKind::NetworkUnreachable => Self::temporary(Code::UNAVAILABLE, error),
            _ => Self::permanent(Code::INTERNAL, error),
        })
    }
}

impl From<EncodeError> for Failure {
    fn from(error: EncodeError) -> Self {
        Self::permanent(Code::UNSUPPORTED, error)
    }
}

impl From<DecodeError> for Failure {
    fn from(error: DecodeError) -> Self {
        Self::undecodable("a message", &error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Escaped(self.message()).fmt(f)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure")
            .field("code", &self.code())
            .field("message", &self.message())
            .field("details", &self.0.sent.details)
            .field("temporary", &self.is_temporary())
            .field("never_ran", &self.never_ran())
            .field("remote", &self.is_remote())
            .finish()
    }
}

impl std::error::Error for Failure {}

impl Encode for Failure {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        self.0.sent.encode(writer)
    }
}

impl Decode for Failure {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        reader.charge(size_of::<Inner>())?;
        let sent = fields::Failure::decode(reader)?;
        let failure =
            Self(Box::new(Inner { sent, remote: true, never_ran: false, is_own_trip: false }));
        if failure.message().len() > Self::MAX_MESSAGE_BYTES
            || failure.0.sent.details.len() > Self::MAX_DETAILS
            || failure.detail_bytes() > Self::MAX_DETAIL_BYTES
        {
            return Err(DecodeError::invalid("a failure's text is over its limit"));
        }
        Ok(failure)
    }

    fn schema() -> Schema {
        fields::Failure::schema()
    }
}

/// What kind of failure it is. The set is open: a code that this release does not know keeps its
/// number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Code(u32);

macro_rules! codes {
    ($($(#[doc = $doc:literal])+ $number:literal => $name:ident,)+) => {
        impl Code {
            $($(#[doc = $doc])+ pub const $name: Self = Self($number);)+
        }

        /// Each built-in code, with its name and its meaning.
        pub const CODES: &[(Code, &str, &str)] =
            &[$((Code::$name, stringify!($name), concat!($($doc),+))),+];
    };
}

codes! {
    /// A fault in the node itself, such as a handler that panicked.
    1 => INTERNAL,
    /// The caller gave up.
    2 => CANCELLED,
    /// The deadline passed, or a wait ran out.
    3 => TIMED_OUT,
    /// A budget or a limit has no room for now.
    4 => OVER_BUDGET,
    /// The message could never fit the receiver.
    5 => TOO_LARGE,
    /// The node has no handler for the action.
    6 => UNKNOWN_ACTION,
    /// A body does not decode, or contradicts what was asked.
    7 => BAD_MESSAGE,
    /// The agreed versions have no way to say or do this.
    8 => UNSUPPORTED,
    /// The node or shard cannot be reached, or is not ready.
    9 => UNAVAILABLE,
    /// The connection ended, or went silent.
    10 => CONNECTION_LOST,
    /// A checksum did not match.
    11 => CORRUPT,
    /// The peer broke a rule of the protocol.
    12 => PROTOCOL,
    /// The peer is of another cluster, shares no version, or is no shardwire node.
    13 => INCOMPATIBLE,
    /// The peer or the caller is not allowed.
    14 => DENIED,
    /// The node is shutting down in an orderly way.
    15 => DRAINING,
    /// The request is well formed but wrong, such as a query with bad syntax.
    16 => INVALID_REQUEST,
    /// What the request names does not exist.
    17 => NOT_FOUND,
    /// The request conflicts with what is stored.
    18 => CONFLICT,
    /// Shard results could not be reduced to one.
    19 => REDUCTION_FAILED,
    /// The snapshot that a fetch needs is gone.
    20 => CONTEXT_LOST,
    /// A document does not fit the index's mapping.
    21 => INVALID_DOCUMENT,
    /// Writes are blocked.
    22 => BLOCKED,
    /// The handler takes no more chunks. The call has not failed, and its reply can be read.
    /// A caller that gets this code in a FAILURE reports `INTERNAL` instead.
    23 => DECLINED,
}

impl Code {
    /// One of the application's own codes. These never collide with built-in ones, now or later.
    pub const fn application(number: u16) -> Self {
        Self(0x1_0000 + number as u32)
    }

    /// The code's number on the wire.
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Debug for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match CODES.iter().find(|(code, ..)| code == self) {
            Some((_, name, _)) => f.write_str(name),
            None => write!(f, "Code({})", self.0),
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Encode for Code {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        self.0.encode(writer)
    }
}

impl Decode for Code {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        u32::decode(reader).map(Self)
    }

    fn schema() -> Schema {
        u32::schema()
    }
}
