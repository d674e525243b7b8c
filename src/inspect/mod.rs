//! Describes captured traffic frame by frame, for tools such as `shardwire tap`.
//!
//! ```
//! use shardwire::inspect::{Direction, Inspector};
//!
//! let records = Inspector::new().feed(Direction::ToListener, b"GET / HTTP/1.1\r\n");
//! assert!(records[0].error().is_some_and(|error| error.contains("HTTP")));
//! ```

#[allow(missing_docs, clippy::missing_errors_doc, reason = "public only through `internals`")]
pub(crate) mod json;

use std::collections::BTreeMap;

use byteorder::{BigEndian, ByteOrder};
use bytes::{Bytes, BytesMut};
use serde_json::{Value, json};
use tokio_util::codec::Decoder;

use self::json::{Style, render};
use crate::bulk::{BULK, BulkRequest, BulkResponse};
use crate::connection::MESSAGE_BYTES;
use crate::connection::handshake::negotiate;
use crate::failure::Failure;
use crate::frame::{Flags, Frame, FrameCodec, Goodbye, Hello, Kind, RequestHead, decode_control};
use crate::replica::{CHECKPOINT, CheckpointRequest, PrimaryState};
use crate::search::messages::{
    FETCH, FETCH_PAGE, FetchChunk, FetchFinal, FetchPageRequest, FetchRequest, NodeQueryRequest,
    NodeQueryResponse, QUERY, RELEASE, RENEW, SearchId,
};
use crate::wire::schema::Schema;
use crate::wire::{Decode, DecodeError, Raw, Reader, Versions};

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

/// One frame, or bytes that are none.
#[derive(Clone, Debug)]
pub struct Record {
    frame: Option<(Kind, u64)>,
    part: Option<&'static str>,
    bytes: usize,
    credit: Option<u64>,
    fields: Value,
    error: Option<String>,
}

impl Record {
    const EMPTY: Self =
        Self { frame: None, part: None, bytes: 0, credit: None, fields: Value::Null, error: None };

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

    /// For a call under credit, how much of it is left after this frame.
    pub fn credit(&self) -> Option<u64> {
        self.credit
    }

    /// The decoded fields, with long lists and bytes cut short, or null. Those of a message in
    /// several frames come with its last. Text in here is a peer's: escape it to print it.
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

#[derive(Debug, Default)]
struct Followed {
    action: Option<&'static str>,
    /// What the stream has sent, and up to where it may.
    credit: Option<(u64, u64)>,
    unfinished: Option<(Kind, BytesMut)>,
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
        let undecodable =
            |bytes, error: String| Record { bytes, error: Some(error), ..Record::EMPTY };
        let Some((mut codec, mut buffer)) = self.streams[direction as usize].take() else {
            return vec![undecodable(
                bytes.len(),
                "not decoded, after an earlier error".to_owned(),
            )];
        };
        buffer.extend_from_slice(bytes);
        let mut records = Vec::new();
        loop {
            match codec.decode(&mut buffer) {
                Ok(Some(frame)) => records.push(self.describe(direction, &frame)),
                Ok(None) => break self.streams[direction as usize] = Some((codec, buffer)),
                Err(error) => break records.push(undecodable(buffer.len(), error.to_string())),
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
        let mut record = Record { frame: Some((kind, id)), bytes: body.len(), ..Record::EMPTY };
        let mut has_ended = matches!(kind, Kind::Failure | Kind::Cancel);
        let fields = match (kind, &mut call) {
            (Kind::Hello, _) => self.hello(direction, body),
            (Kind::Goodbye, _) => self.whole(&Goodbye::schema(), body),
            (Kind::Failure, _) => self.whole(&Failure::schema(), body).map(|failure| {
                json!({ "never_ran": frame.flags().contains(Flags::NEVER_RAN), "failure": failure })
            }),
            (Kind::Ack | Kind::Need, call) => {
                let offset = BigEndian::read_u64(body);
                let credit = call.as_mut().and_then(|call| call.credit.as_mut());
                credit.into_iter().filter(|_| kind == Kind::Ack).for_each(|credit| credit.1 = offset);
                Ok(json!({ "offset": offset }))
            }
            (Kind::Request | Kind::Chunk | Kind::Reply | Kind::More, Some(call)) => {
                record.part = call.begin(frame);
                let first = call.unfinished.as_ref().map_or(kind, |(first, _)| *first);
                has_ended = first == Kind::Reply && frame.remaining() == 0;
                self.piece(call, first, frame)
            }
            _ => Ok(Value::Null),
        };
        match fields {
            Ok(fields) => record.fields = fields,
            Err(error) => record.error = Some(error.to_string()),
        }
        if let Some(call) = call {
            record.credit = call.credit.map(|(sent, limit)| limit.saturating_sub(sent));
            if has_ended {
                self.unfinished_bytes -= call.unfinished.map_or(0, |(_, bytes)| bytes.len());
            } else {
                self.calls.insert(id, call);
            }
        }
        record
    }

    fn hello(&mut self, direction: Direction, body: &Bytes) -> Result<Value, DecodeError> {
        let hello: Hello = decode_control(Kind::Hello, body)?;
        let mut fields =
            render(&Hello::schema(), &mut Reader::new(body, Versions::ANY, None), Style::Brief)?;
        match (direction, &self.caller_hello) {
            (Direction::ToCaller, Some(caller)) => {
                self.versions = negotiate(caller, &hello).unwrap_or(Versions::ANY);
                fields["agreed_version"] = self.versions.transport().get().into();
            }
            _ => self.caller_hello = Some(hello),
        }
        Ok(fields)
    }

    /// Adds a frame to its message, and decodes that once it is whole.
    fn piece(
        &mut self,
        call: &mut Followed,
        first: Kind,
        frame: &Frame,
    ) -> Result<Value, DecodeError> {
        if frame.kind() != Kind::More && frame.remaining() == 0 {
            return self.message(call, first, frame.body());
        }
        let (_, mut bytes) = call.unfinished.take().unwrap_or((first, BytesMut::new()));
        self.unfinished_bytes -= bytes.len();
        let is_kept = frame.kind() != Kind::More || !bytes.is_empty();
        if is_kept && self.unfinished_bytes + bytes.len() + frame.body().len() <= MAX_BUFFERED_BYTES
        {
            bytes.extend_from_slice(frame.body());
        } else {
            bytes = BytesMut::new();
        }
        match frame.remaining() {
            0 if bytes.is_empty() => {
                Err(DecodeError::invalid("the message is too long to decode here"))
            }
            0 => self.message(call, first, &bytes.freeze()),
            remaining => {
                self.unfinished_bytes += bytes.len();
                call.unfinished = Some((first, bytes));
                Ok(json!({ "remaining": remaining }))
            }
        }
    }

    fn message(
        &self,
        call: &mut Followed,
        kind: Kind,
        bytes: &Bytes,
    ) -> Result<Value, DecodeError> {
        if kind != Kind::Request {
            let schemas = call.action.and_then(built_in);
            let schema =
                schemas.map(
                    |(_, _, reply)| if kind == Kind::Chunk { FetchChunk::schema() } else { reply },
                );
            return schema.map_or(Ok(Value::Null), |schema| self.whole(&schema, bytes));
        }
        let mut reader = Reader::new(bytes, self.versions, None);
        let mut fields = render(&RequestHead::schema(), &mut reader, Style::Brief)?;
        call.credit = fields["stream"]["credit"].as_u64().map(|credit| (0, credit));
        if let Some((action, request, _)) = fields["action"].as_str().and_then(built_in) {
            call.action = Some(action);
            fields["body"] = self.whole(&request, &reader.take_rest())?;
        }
        Ok(fields)
    }

    fn whole(&self, schema: &Schema, bytes: &Bytes) -> Result<Value, DecodeError> {
        json::whole(schema, bytes, self.versions, Style::Brief)
    }
}

impl Followed {
    /// Charges the credit for a message that begins, and says which part of a fetch it is.
    fn begin(&mut self, frame: &Frame) -> Option<&'static str> {
        if let (Kind::Chunk | Kind::Reply, Some((sent, _))) = (frame.kind(), &mut self.credit) {
            *sent += (frame.body().len() + MESSAGE_BYTES) as u64 + u64::from(frame.remaining());
        }
        match (self.action?, frame.kind(), frame.body().first()) {
            (FETCH, Kind::Chunk, Some(0)) => Some("START"),
            (FETCH, Kind::Chunk, Some(1)) => Some("HITS"),
            (FETCH | FETCH_PAGE, Kind::Reply, _) => Some("FINAL"),
            _ => None,
        }
    }
}

/// A built-in action's name, and the schemas of its request and its reply.
fn built_in(action: &str) -> Option<(&'static str, Schema, Schema)> {
    let all = [
        (QUERY, NodeQueryRequest::<Raw>::schema(), NodeQueryResponse::<Raw>::schema()),
        (FETCH, FetchRequest::<Raw>::schema(), FetchFinal::schema()),
        (FETCH_PAGE, FetchPageRequest::<Raw>::schema(), FetchFinal::schema()),
        (RENEW.name(), SearchId::schema(), <()>::schema()),
        (RELEASE.name(), SearchId::schema(), <()>::schema()),
        (BULK.name(), BulkRequest::schema(), BulkResponse::schema()),
        (CHECKPOINT.name(), CheckpointRequest::schema(), PrimaryState::schema()),
    ];
    all.into_iter().find(|(name, ..)| *name == action)
}
