//! A call before it has a connection: its options, and its request as bytes.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::caller::{CALLER_BYTES, Call};
use super::framer::Outgoing;
use super::window::Window;
use super::{Compression, Sizing};
use crate::breaker::{Admission, Breaker, Priority};
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Kind, MAX_CONTROL_BYTES, Name, RequestHead, StreamTerms, UploadTerms};
use crate::util::millis;
use crate::wire::{Encode, EncodeError, Payload, Version, Versions, Writer};

/// A body of up to this length never waits for room. It costs its listener about as much as the
/// waiting would.
const NEVER_WAITS_BYTES: usize = MAX_CONTROL_BYTES;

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
    pub keeps: Option<Breaker>,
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

/// What a call begins with.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations, reason = "a message need not be `Debug`")]
pub struct Request<'a> {
    pub body: &'a dyn Encode,
    pub first_chunk: Option<&'a dyn Encode>,
}

impl<'a> Request<'a> {
    pub fn of(body: &'a dyn Encode) -> Self {
        Self { body, first_chunk: None }
    }

    /// Returns the length of the first chunk.
    fn write(self, writer: &mut Writer) -> Result<Option<u32>, EncodeError> {
        self.body.encode(writer)?;
        let start = writer.len();
        self.first_chunk.map(|chunk| chunk.encode(writer)).transpose()?;
        Ok(self.first_chunk.map(|_| narrow(writer.len() - start)))
    }
}

/// A call with its memory reserved and its request encoded. Making one needs no connection, so
/// that no lock is held while a user's encoder runs.
#[derive(Debug)]
pub struct PreparedCall {
    pub(super) call: Box<Call>,
    pub(super) request: Outgoing,
    head_bytes: usize,
    /// The request's body, if that waits for room.
    pub(super) waiting: Option<Box<Outgoing>>,
}

impl PreparedCall {
    /// The length of the request and of any first chunk, without the head.
    pub fn body_bytes(&self) -> usize {
        let waiting_bytes = self.waiting.as_ref().map_or(0, |body| body.whole_bytes);
        self.request.whole_bytes - self.head_bytes + waiting_bytes
    }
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
            keeps: None,
            stream: None,
            first_credit_bytes: usize::MAX,
            upload: None,
            waits_for_room: false,
        }
    }

    /// On an error, the request never ran.
    pub fn prepare(
        &self,
        now: Instant,
        versions: Versions,
        request: Request<'_>,
    ) -> Result<PreparedCall, Failure> {
        self.try_prepare(now, versions, request).map_err(|failure| failure.with_never_ran(true))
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

    fn try_prepare(
        &self,
        now: Instant,
        versions: Versions,
        request: Request<'_>,
    ) -> Result<PreparedCall, Failure> {
        self.check_version(versions.transport())?;
        self.compression.check_built().map_err(|why| Failure::permanent(Code::UNSUPPORTED, why))?;
        let charge = self.budget.reserve(self.admission.class(), CALLER_BYTES, 0);
        let charge = charge
            .map_err(|trip| Failure::tripped(format_args!("calling {:?}", self.action), &trip))?;
        let window = self.stream.map(|stream| {
            let mut window = Window::shut(&self.budget, self.priority);
            window.open(&self.budget, stream, self.first_credit_bytes);
            window
        });
        let mut head = self.head(now, window.as_ref());
        let mut message = Writer::new(versions);
        let body = self.encode_head(&mut head, request, &mut message)?;
        let head_bytes = narrow(message.len());
        let (message, waiting) = match body {
            Some(body) if head.waiting_bytes.is_some() => (message.finish(), Some(body)),
            Some(mut body) => {
                let mut message = message.finish();
                body.move_to(body.len(), &mut message);
                (message, None)
            }
            None => {
                request.write(&mut message)?;
                (message.finish(), None)
            }
        };

        let request = Outgoing::new(Kind::Request, self.flags(versions.transport()), message)
            .with_head(head_bytes)
            .last_if(waiting.is_none() && !self.sends_chunks());
        let waiting = waiting.map(|body| {
            Box::new(Outgoing::new(Kind::Chunk, Flags::NONE, body).last_if(!self.sends_chunks()))
        });
        let call = Box::new(Call::new(self, window, charge));
        Ok(PreparedCall { call, request, head_bytes: head_bytes as usize, waiting })
    }

    fn head(&self, now: Instant, window: Option<&Window>) -> RequestHead {
        RequestHead {
            action: match &self.action.given {
                Some(name) => name.to_string().into(),
                None => self.action.declared.into(),
            },
            timeout_ms: (self.deadline)
                .map(|deadline| millis(deadline.saturating_duration_since(now))),
            headers: self.headers.clone(),
            stream: window.zip(self.stream).map(|(window, stream)| StreamTerms {
                credit: window.granted(),
                chunk_bytes: narrow(stream.chunk_bytes),
            }),
            upload: (self.upload)
                .map(|upload| UploadTerms { first_chunk_bytes: None, has_ended: upload.has_ended }),
            waiting_bytes: None,
            compression: self.compression.number(),
        }
    }

    fn flags(&self, version: Version) -> Flags {
        let is_urgent = self.priority == Priority::Urgent && version >= Version::UPLOADS;
        let essential = Flags::ESSENTIAL.when(self.admission == Admission::Essential);
        essential.with(Flags::URGENT.when(is_urgent))
    }

    /// Writes the head. If that gives lengths, the body must be encoded first, and is returned.
    fn encode_head(
        &self,
        head: &mut RequestHead,
        request: Request<'_>,
        message: &mut Writer,
    ) -> Result<Option<Payload>, EncodeError> {
        let may_wait = self.waits_for_room && message.versions().transport() >= Version::UPLOADS;
        if !may_wait && request.first_chunk.is_none() {
            return head.encode(message).map(|()| None);
        }
        let mut body = Writer::new(message.versions());
        let first_chunk_bytes = request.write(&mut body)?;
        head.upload = head.upload.map(|upload| UploadTerms { first_chunk_bytes, ..upload });
        head.waiting_bytes =
            (may_wait && body.len() > NEVER_WAITS_BYTES).then(|| narrow(body.len()));
        head.encode(message).map(|()| Some(body.finish()))
    }
}

/// A length that does not fit fails every limit on a message before it is sent.
fn narrow(bytes: usize) -> u32 {
    u32::try_from(bytes).unwrap_or(u32::MAX)
}
