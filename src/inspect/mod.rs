//! For tools such as `shardwire tap` and `shardwire call`: an [`Inspector`] describes captured
//! traffic frame by frame, and a [`DescribedAction`] turns a server's messages into JSON and back.
//!
//! ```
//! use shardwire::inspect::{Direction, Inspector};
//!
//! let records = Inspector::new().feed(Direction::ToListener, b"GET / HTTP/1.1\r\n");
//! assert!(records[0].error().is_some_and(|error| error.contains("HTTP")));
//! ```

pub(crate) mod built_in;
mod described;
mod followed;
mod from_json;
#[allow(missing_docs, reason = "public only through `internals`")]
pub(crate) mod to_json;

use std::collections::BTreeMap;
use std::mem;
use std::sync::LazyLock;

use byteorder::{BigEndian, ByteOrder};
use bytes::{Bytes, BytesMut};
use serde_json::{Value, json};
use tokio_util::codec::Decoder;

use self::built_in::Body;
pub use self::described::{DescribedAction, DescribedMessage};
use self::followed::{Credit, Followed, Piece, part_of};
use crate::connection::handshake::negotiate;
use crate::failure::Failure;
use crate::frame::{
    Codec, Flags, Frame, FrameCodec, Goodbye, Greeting, Hello, Kind, RequestHead, decode_control,
};
use crate::schema::model::Type;
use crate::search::messages::{FETCH, FETCH_LONG, FETCH_PAGE};
use crate::wire::{DEFAULT_MAX_DEPTH, DecodeError, Reader, Version, Versions};

static HELLO: LazyLock<Body> = LazyLock::new(Body::of::<Hello>);
static GOODBYE: LazyLock<Body> = LazyLock::new(Body::of::<Goodbye>);
static FAILURE: LazyLock<Body> = LazyLock::new(Body::of::<Failure>);
static REQUEST_HEAD: LazyLock<Body> = LazyLock::new(Body::of::<RequestHead>);

/// How deeply described types may nest. Each level that a node counts is a few of these.
const MAX_DEPTH: usize = 4 * DEFAULT_MAX_DEPTH;
/// How much of a body that cannot be decoded is shown.
const HEX_BYTES: usize = 256;
/// The most that is buffered for one frame, and for all of a connection's unfinished messages.
const MAX_BUFFERED_BYTES: usize = 64 << 20;
/// The most calls that are followed at once. The frames of others are still listed.
const MAX_CALLS: usize = 65_536;

/// Which way bytes went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the side that dialled.
    ToListener,
    /// To it.
    ToCaller,
}

impl Direction {
    fn opposite(self) -> Self {
        match self {
            Self::ToListener => Self::ToCaller,
            Self::ToCaller => Self::ToListener,
        }
    }
}

/// One frame, or bytes that are none.
#[derive(Clone, Debug)]
pub struct Record {
    frame: Option<(Kind, u64)>,
    part: Option<&'static str>,
    bytes: usize,
    compression: Option<&'static str>,
    credit: Option<u64>,
    fields: Value,
    error: Option<String>,
}

impl Record {
    const EMPTY: Self = Self {
        frame: None,
        part: None,
        bytes: 0,
        compression: None,
        credit: None,
        fields: Value::Null,
        error: None,
    };

    /// The frame's kind, or `None` for bytes that are not frames.
    pub fn kind(&self) -> Option<Kind> {
        self.frame.map(|(kind, _)| kind)
    }

    /// `START`, `HITS` or `FINAL`, for the first frame of such a message of a fetch.
    pub fn fetch_part(&self) -> Option<&'static str> {
        self.part
    }

    /// The frame's call, or 0.
    pub fn call(&self) -> u64 {
        self.frame.map_or(0, |(_, call)| call)
    }

    /// The length of the frame's body, or of what could not be decoded.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// `lz4` or `zstd`, for a frame that is compressed.
    pub fn compression(&self) -> Option<&'static str> {
        self.compression
    }

    /// For a call under credit, how much of it is left after this frame. If both ends send under
    /// credit, it is that of the direction which the frame uses, grants or asks for.
    pub fn credit(&self) -> Option<u64> {
        self.credit
    }

    /// The decoded fields, with long lists and bytes cut short, or null. Those of a message in
    /// several frames come with its last. A body that cannot be decoded is there as `hex`, up to
    /// its 256th byte. Text in here is a peer's: escape it to print it.
    pub fn fields(&self) -> &Value {
        &self.fields
    }

    /// Why something could not be decoded.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }
}

/// Follows both directions of one connection, from its first byte.
///
/// It buffers at most 64 MiB for a frame and as much for unfinished messages.
#[derive(Debug)]
pub struct Inspector {
    /// `None` once a direction has stopped making sense.
    streams: [Option<(FrameCodec, BytesMut)>; 2],
    caller_hello: Option<Hello>,
    versions: Versions,
    calls: BTreeMap<u64, Followed>,
    unfinished_bytes: usize,
}

impl Default for Inspector {
    fn default() -> Self {
        Self::new()
    }
}

impl Inspector {
    /// An inspector for a new connection.
    pub fn new() -> Self {
        Self {
            streams: [(); 2].map(|()| Some((FrameCodec::new(MAX_BUFFERED_BYTES), BytesMut::new()))),
            caller_hello: None,
            versions: Versions::ANY,
            calls: BTreeMap::new(),
            unfinished_bytes: 0,
        }
    }

    /// Takes the next bytes of one direction, and describes the frames that they complete.
    pub fn feed(&mut self, direction: Direction, bytes: &[u8]) -> Vec<Record> {
        let undecodable = |bytes: &[u8], error: String| Record {
            bytes: bytes.len(),
            fields: in_hex(bytes),
            error: Some(error),
            ..Record::EMPTY
        };
        let Some((mut codec, mut buffer)) = self.streams[direction as usize].take() else {
            return vec![undecodable(bytes, "not decoded, after an earlier error".to_owned())];
        };
        buffer.extend_from_slice(bytes);
        let mut records = Vec::new();
        loop {
            match codec.decode(&mut buffer) {
                Ok(Some(frame)) => records.push(self.describe(direction, &frame)),
                Ok(None) => break self.streams[direction as usize] = Some((codec, buffer)),
                Err(error) => break records.push(undecodable(&buffer, error.to_string())),
            }
        }
        records
    }

    fn describe(&mut self, direction: Direction, frame: &Frame) -> Record {
        let (kind, id, body) = (frame.kind(), frame.call(), frame.body());
        if kind == Kind::Request && self.calls.len() < MAX_CALLS {
            self.calls.entry(id).or_default();
        }
        let mut call = self.calls.remove(&id);
        self.unfinished_bytes -= call.as_ref().map_or(0, Followed::buffered_bytes);
        let compression = Codec::of(frame.flags()).map(Codec::name);
        let mut record =
            Record { frame: Some((kind, id)), bytes: body.len(), compression, ..Record::EMPTY };
        let mut has_ended = matches!(kind, Kind::Failure | Kind::Cancel);
        // The direction of the messages whose credit the frame is about.
        let flow = match kind {
            Kind::Ack => direction.opposite(),
            Kind::Request | Kind::Failure | Kind::Cancel => Direction::ToCaller,
            Kind::End => Direction::ToListener,
            _ => direction,
        };
        let mut decoded = body.clone();
        let fields = match (kind, &mut call) {
            (Kind::Hello, _) => self.hello(direction, body),
            (Kind::Goodbye, _) => self.whole(&GOODBYE, body),
            (Kind::Failure, _) => self.whole(&FAILURE, body).map(|failure| {
                json!({ "never_ran": frame.flags().contains(Flags::NEVER_RAN), "failure": failure })
            }),
            (Kind::Ack | Kind::Need, call) => {
                let offset = BigEndian::read_u64(body);
                let credit = call.as_mut().and_then(|call| call.half(flow).credit.as_mut());
                if let (Kind::Ack, Some(credit)) = (kind, credit) {
                    credit.limit = offset;
                }
                Ok(json!({ "offset": offset }))
            }
            (Kind::Request | Kind::Chunk | Kind::Reply | Kind::More, Some(call)) => {
                let answered = call.action.filter(|_| direction == Direction::ToCaller);
                record.part = answered.and_then(|action| fetch_part(action, frame));
                match call.half(direction).add(frame, self.unfinished_bytes) {
                    Piece::Remaining(bytes) => Ok(json!({ "remaining": bytes })),
                    Piece::Whole(first, message) => {
                        has_ended = first == Kind::Reply;
                        match message {
                            Ok(bytes) => {
                                decoded = bytes;
                                self.message(call, (direction, first), &decoded)
                            }
                            Err(reason) => {
                                record.error = Some(reason);
                                Ok(Value::Null)
                            }
                        }
                    }
                }
            }
            _ => Ok(Value::Null),
        };
        match fields {
            Ok(fields) => record.fields = fields,
            Err(error) => {
                (record.fields, record.error) = (in_hex(&decoded), Some(error.to_string()))
            }
        }
        if let Some(mut call) = call {
            // A call that has credit in one direction only shows that with every frame.
            let credit = call.half(flow).credit.or(call.half(flow.opposite()).credit);
            record.credit = credit.map(|credit| credit.limit.saturating_sub(credit.sent));
            if !has_ended {
                self.unfinished_bytes += call.buffered_bytes();
                self.calls.insert(id, call);
            }
        }
        record
    }

    fn hello(&mut self, direction: Direction, body: &Bytes) -> Result<Value, DecodeError> {
        let Greeting { hello, offers } = decode_control(body)?;
        let mut fields = HELLO.read(&mut Reader::new(body, Versions::ANY, None))?;
        if hello.max_version >= Version::UPLOADS.get() {
            fields["codecs"] = offers.codecs.into();
        }
        match (direction, &self.caller_hello) {
            (Direction::ToCaller, Some(caller)) => {
                self.versions = negotiate(caller, &hello).unwrap_or(Versions::ANY);
                fields["agreed_version"] = self.versions.transport().get().into();
            }
            _ => self.caller_hello = Some(hello),
        }
        Ok(fields)
    }

    fn message(
        &self,
        call: &mut Followed,
        sent_as: (Direction, Kind),
        bytes: &Bytes,
    ) -> Result<Value, DecodeError> {
        let action = call.action.and_then(built_in::action).map(|(_, action)| action);
        match sent_as {
            (_, Kind::Request) => self.request(call, bytes),
            (Direction::ToListener, _) if mem::take(&mut call.awaits_body) => {
                Ok(json!({ "body": self.body(action.map(|action| &action.request), bytes)? }))
            }
            (Direction::ToListener, _) => {
                self.body(action.and_then(|action| action.caller_chunk.as_ref()), bytes)
            }
            (Direction::ToCaller, Kind::Chunk) => {
                self.body(action.and_then(|action| action.handler_chunk.as_ref()), bytes)
            }
            (Direction::ToCaller, _) => self.body(action.map(|action| &action.reply), bytes),
        }
    }

    fn request(&self, call: &mut Followed, bytes: &Bytes) -> Result<Value, DecodeError> {
        let mut reader = Reader::new(bytes, self.versions, None);
        let mut fields = REQUEST_HEAD.read(&mut reader)?;
        let first_credit = fields["stream"]["credit"].as_u64();
        call.half(Direction::ToCaller).credit = first_credit.map(|limit| Credit { sent: 0, limit });
        call.awaits_body = fields["waiting_bytes"].is_number();
        if call.awaits_body || fields["upload"].is_object() {
            call.half(Direction::ToListener).credit = Some(Credit::default());
        }
        let known = fields["action"].as_str().and_then(built_in::action);
        call.action = known.map(|(name, _)| name);
        if !call.awaits_body {
            let request = known.map(|(_, action)| &action.request);
            fields["body"] = self.body(request, &reader.take_rest())?;
        }
        Ok(fields)
    }

    /// A message of a call, whose type is known only if its action is built in.
    fn body(&self, of: Option<&Type>, bytes: &Bytes) -> Result<Value, DecodeError> {
        of.map_or_else(|| Ok(in_hex(bytes)), |of| built_in::message(of, bytes, self.versions))
    }

    fn whole(&self, body: &Body, bytes: &Bytes) -> Result<Value, DecodeError> {
        let mut reader = Reader::new(bytes, self.versions, None);
        let value = body.read(&mut reader)?;
        reader.expect_end().map(|()| value)
    }
}

fn in_hex(bytes: &[u8]) -> Value {
    match bytes.split_at_checked(HEX_BYTES) {
        Some((start, [_, ..])) => {
            json!({ "hex": format!("{}... {} bytes", hex::encode(start), bytes.len()) })
        }
        _ => json!({ "hex": hex::encode(bytes) }),
    }
}

fn undescribed(opaque: &Type) -> String {
    format!("is {opaque}, whose hand-written encoding has no description; give it `Decode::schema`")
}

/// Which part of a fetch a frame begins, if any.
fn fetch_part(action: &str, frame: &Frame) -> Option<&'static str> {
    match (action, frame.kind()) {
        (FETCH | FETCH_LONG, Kind::Chunk) => {
            ["START", "HITS"].get(usize::from(*part_of(frame).1.ok()?.first()?)).copied()
        }
        (FETCH | FETCH_LONG | FETCH_PAGE, Kind::Reply) => Some("FINAL"),
        _ => None,
    }
}
