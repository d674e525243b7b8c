//! Turns a call's options and its request into bytes, before the call has a connection.

use std::time::Instant;

use super::CallOptions;
use super::caller::{CALLER_BYTES, CallerCall, PreparedCall};
use super::framer::Outgoing;
use super::window::Window;
use crate::breaker::{Admission, Priority};
use crate::failure::{Code, Failure};
use crate::frame::{Flags, Kind, MAX_CONTROL_BYTES, RequestHead, StreamTerms, UploadTerms};
use crate::util::millis;
use crate::wire::{Encode, EncodeError, Payload, Version, Versions, Writer};

/// A body of up to this length never waits for room. It costs its listener about as much as the
/// waiting would.
const NEVER_WAITS_BYTES: usize = MAX_CONTROL_BYTES;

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

impl CallOptions {
    /// On an error, the request never ran.
    pub fn prepare(
        &self,
        now: Instant,
        versions: Versions,
        request: Request<'_>,
    ) -> Result<PreparedCall, Failure> {
        self.try_prepare(now, versions, request).map_err(|failure| failure.with_never_ran(true))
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
        let call = Box::new(CallerCall::new(self, window, charge));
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
