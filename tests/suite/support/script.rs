//! One end of a connection as a state machine, under a simulated clock, with the test as its peer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use shardwire::breaker::Breaker;
use shardwire::frame::{Frame, FrameCodec, Kind};
use shardwire::internals::{
    CallOptions, Caller, Connection, Incoming, Key, Listener, Request, SendStatus, Side, Sizing,
    StreamOptions,
};
use shardwire::wire::{self, AppVersion, Encode, Version, Versions};
use shardwire::{Code, Config, Failure};
use tokio_util::codec::{Decoder, Encoder};

use crate::fuzz_targets::connection::NoActions;

pub const LATEST: Versions = Versions::new(Version::LATEST, AppVersion::FIRST);

pub fn encode(value: &impl Encode) -> Bytes {
    wire::to_bytes(value, LATEST).unwrap()
}

pub fn hello_with(max_version: u32, max_frame_bytes: u32, max_unfinished: u32) -> Frame {
    let versions = ((1u32, max_version), (1u32, 1u32));
    let names = ("shardwire".to_owned(), "script".to_owned());
    Frame::new(
        Kind::Hello,
        0,
        encode(&((versions, names), (max_frame_bytes, (1u32 << 30, max_unfinished)))),
    )
}

pub fn hello() -> Frame {
    hello_with(3, 4096, 2)
}

/// A HELLO of version 4, with these codecs.
pub fn hello_offering(codecs: u8) -> Frame {
    Frame::new(Kind::Hello, 0, [hello_with(4, 4096, 2).body(), &[codecs][..]].concat().into())
}

/// The fields that version 4 adds to a request's head.
#[derive(Clone, Copy, Default)]
pub struct Head {
    pub credit: Option<u64>,
    /// The first chunk's length, and whether the stream has ended.
    pub upload: Option<(Option<u32>, bool)>,
    pub waiting_bytes: Option<u32>,
}

impl Head {
    pub const UPLOAD: Self =
        Self { credit: None, upload: Some((None, false)), waiting_bytes: None };

    pub fn request(self, call: u64, body: &[u8]) -> Frame {
        self.request_for("test", call, body)
    }

    pub fn request_for(self, action: &str, call: u64, body: &[u8]) -> Frame {
        let old = request(call, action, self.credit, &());
        let new = encode(&((self.upload, self.waiting_bytes), 0u32));
        Frame::new(Kind::Request, call, [old.body(), &new[..], body].concat().into())
    }
}

pub fn goodbye(last_call: u64, code: Code) -> Frame {
    Frame::new(Kind::Goodbye, 0, encode(&(last_call, Failure::temporary(code, "goodbye"))))
}

/// A request without headers or a deadline.
pub fn request(call: u64, action: &str, credit: Option<u64>, body: &impl Encode) -> Frame {
    let head = ((action.to_owned(), None::<u64>), (0u32, credit.map(|credit| (credit, 4096u32))));
    Frame::new(Kind::Request, call, [encode(&head), encode(body)].concat().into())
}

pub fn data(kind: Kind, call: u64, length: usize) -> Frame {
    Frame::new(kind, call, super::bytes(length))
}

pub fn offset(kind: Kind, call: u64, offset: u64) -> Frame {
    Frame::new(kind, call, offset.to_be_bytes().to_vec().into())
}

/// The preamble and `frames`, as bytes.
pub fn opening(frames: impl IntoIterator<Item = Frame>) -> BytesMut {
    let (mut codec, mut wire) = (FrameCodec::new(usize::MAX), BytesMut::new());
    frames.into_iter().for_each(|frame| codec.encode(frame, &mut wire).unwrap());
    wire
}

pub struct Script<S> {
    pub end: Connection<S>,
    pub budget: Breaker,
    pub now: Instant,
    codec: FrameCodec,
}

impl<S: Side> Script<S> {
    pub fn send(&mut self, frames: impl IntoIterator<Item = Frame>) {
        let mut wire = BytesMut::new();
        frames.into_iter().for_each(|frame| self.codec.encode(frame, &mut wire).unwrap());
        self.end.handle_input(self.now, &wire);
    }

    pub fn next_batch(&mut self) -> Option<Vec<Frame>> {
        let mut batch = self.end.poll_transmit(self.now)?;
        let mut wire = BytesMut::from(batch.bytes.copy_to_bytes(batch.bytes.remaining()));
        Some(std::iter::from_fn(|| self.codec.decode(&mut wire).unwrap()).collect())
    }

    pub fn sent(&mut self) -> Vec<Frame> {
        std::iter::from_fn(|| self.next_batch()).flatten().collect()
    }

    pub fn sent_kinds(&mut self) -> Vec<(Kind, u64)> {
        self.sent().iter().map(|frame| (frame.kind(), frame.call())).collect()
    }

    pub fn advance(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        if self.end.poll_timeout().is_some_and(|due| due <= self.now) {
            self.end.handle_timeout(self.now);
        }
    }

    #[track_caller]
    pub fn assert_open(&self) {
        assert!(self.end.closed().is_none(), "{:?}", self.end.closed());
    }

    #[track_caller]
    pub fn assert_closed(&mut self, code: Code, words: &str) {
        let reason = self.end.closed().expect("the connection is open").failure.clone();
        assert_eq!(reason.code(), code, "{reason:?}");
        assert!(reason.message().contains(words), "{reason:?}");
        assert_eq!(self.sent_kinds().last(), Some(&(Kind::Goodbye, 0)));
    }

    #[track_caller]
    pub fn assert_nothing_reserved(self) {
        self.assert_open();
        assert_eq!(self.budget.used(), 0);
    }

    fn new(config: Config, make: fn(Arc<Config>, Instant) -> Connection<S>) -> Self {
        let (budget, now) = (Breaker::new(4 << 20), Instant::now());
        let end = make(Arc::new(config.budget(budget.clone())), now);
        Self { end, budget, now, codec: FrameCodec::new(usize::MAX) }
    }
}

impl Script<Listener> {
    pub fn listening(config: Config) -> Self {
        Self::new(config, |config, now| Connection::listen(config, Arc::new(NoActions), now))
    }

    pub fn listener(config: Config) -> Self {
        Self::listener_with(config, hello())
    }

    pub fn listener_with(config: Config, hello: Frame) -> Self {
        let mut script = Self::listening(config);
        script.send([hello]);
        script.end.accept();
        assert_eq!(script.sent_kinds(), [(Kind::Hello, 0)]);
        script
    }

    pub fn requests(&mut self) -> Vec<Incoming> {
        self.end.take_requests()
    }

    pub fn answer(&mut self, call: u64, kind: Kind, length: usize) {
        assert_eq!(self.end.send_status(Key(call)), SendStatus::Ready);
        self.end.send(self.now, Key(call), kind, super::bytes(length).into(), None);
    }
}

impl Script<Caller> {
    pub fn caller(config: Config) -> Self {
        Self::caller_with(config, hello())
    }

    pub fn caller_with(config: Config, hello: Frame) -> Self {
        let mut script = Self::new(config, Connection::dial);
        assert_eq!(script.sent_kinds(), [(Kind::Hello, 0)]);
        script.send([hello]);
        script
    }

    /// Opens a call. A stream has a window and a largest chunk.
    pub fn open(&mut self, length: usize, stream: Option<(usize, usize)>) -> Key {
        let options = CallOptions {
            stream: stream.map(|(window_bytes, chunk_bytes)| StreamOptions {
                window_bytes,
                chunk_bytes,
                sizing: Sizing::Fixed,
            }),
            ..CallOptions::new("test", self.budget.clone())
        };
        self.open_with(&options, length)
    }

    pub fn open_with(&mut self, options: &CallOptions, length: usize) -> Key {
        let prepared = options
            .prepare(
                self.now,
                self.end.terms().unwrap().versions,
                Request::of(&super::bytes(length)),
            )
            .unwrap();
        self.end.open(self.now, prepared).unwrap()
    }
}
