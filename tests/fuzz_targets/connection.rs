//! Either end of a connection, against a peer that sends well-checksummed nonsense.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use shardwire::breaker::Breaker;
use shardwire::frame::{Flags, FrameCodec, Kind, PREAMBLE};
use shardwire::internals::{
    ActionTerms, Actions, Admission, CallOptions, Compressor, Connection, HandlerStart, Key,
    Received, Request, SendStatus, Side, Sizing, StreamOptions, UploadOptions,
};
use shardwire::{Code, Compression, Config, Failure, Priority};
use tokio_util::codec::Decoder;

use super::{Choices, compressed, encode, frame};

const FRAME_BYTES: usize = 16 << 10;

/// A listener that knows no action, and so takes a caller's word for what is essential.
#[derive(Debug)]
pub struct NoActions;

impl Actions for NoActions {
    fn terms_of(&self, _: &[u8]) -> Option<ActionTerms> {
        None
    }

    fn has_priorities(&self) -> bool {
        false
    }

    fn moves_charges(&self) -> bool {
        false
    }
}

pub fn run(input: &[u8]) {
    let mut choices = Choices(input);
    let budget = Breaker::new(128 << 10);
    let config = Config::default()
        .budget(budget.clone())
        .max_frame_bytes(FRAME_BYTES)
        .max_calls(6)
        .max_message_bytes(1 << 20);
    if choices.below(2) == 0 {
        listener(config, &budget, &mut choices)
    } else {
        caller(config, &budget, &mut choices)
    }
    assert_eq!(budget.used(), 0, "a connection that has gone holds nothing");
}

fn listener(config: Config, budget: &Breaker, choices: &mut Choices<'_>) {
    let mut peer = Peer::greet(
        Connection::listen(Arc::new(config), Arc::new(NoActions), Instant::now()),
        choices,
    );
    peer.end.accept();
    let mut handlers = Vec::new();
    while !choices.0.is_empty() {
        let call = Key(1 + choices.below(8) as u64);
        let is_running = handlers.iter().any(|(id, _)| *id == call)
            && peer.end.send_status(call) == SendStatus::Ready;
        match choices.below(12) {
            action @ 0..2 if is_running => {
                let body = Bytes::from(vec![0; choices.number() as usize % 40_000]);
                peer.end.send(
                    peer.now,
                    call,
                    [Kind::Chunk, Kind::Reply][action],
                    body.into(),
                    None,
                );
            }
            2 if is_running => peer.end.fail(
                call,
                &Failure::permanent(Code::INTERNAL, "broken"),
                Flags::NONE,
                None,
            ),
            3 if handlers.pop().is_some() => peer.end.handler_ended(),
            4 if call == Key(8) => peer.end.drain(),
            5 if is_running => match choices.below(8) {
                0 => peer.end.decline_chunks(call),
                1..3 => peer.end.open_intake(peer.now, call, budget),
                _ => {
                    if let Received::Wants(bytes) = peer.end.read(|| peer.now, call)
                        && let Ok(room) = budget.try_reserve(bytes)
                    {
                        peer.end.grant(peer.now, call, room);
                    }
                }
            },
            _ => peer.step(call.0, choices),
        }
        for request in peer.end.take_requests() {
            assert!(handlers.iter().all(|(id, _)| *id != request.call), "a call started twice");
            handlers.push((request.call, request));
        }
        peer.end.take_events();
    }
    peer.finish();
}

fn caller(config: Config, budget: &Breaker, choices: &mut Choices<'_>) {
    let mut peer = Peer::greet(Connection::dial(Arc::new(config), Instant::now()), choices);
    let (mut open, mut kept) = (Vec::new(), Vec::new());
    while !choices.0.is_empty() {
        let call = choices.below(8);
        match (choices.below(12), open.get(call).copied()) {
            (0 | 1, _) if peer.end.is_usable() => {
                let options = CallOptions {
                    admission: if call == 7 { Admission::Essential } else { Admission::Ordinary },
                    deadline: (call == 6).then(|| peer.now + Duration::from_secs(3)),
                    stream: (choices.below(3) > 0).then(|| StreamOptions {
                        window_bytes: choices.number() as usize,
                        chunk_bytes: choices.number() as usize,
                        sizing: match call % 4 {
                            0 | 1 => Sizing::Fixed,
                            _ => Sizing::Automatic { learned_bytes: (call % 2) << 16 },
                        },
                    }),
                    priority: [Priority::Normal, Priority::Urgent, Priority::Bulk][call % 3],
                    compression: [Compression::Off, Compression::Lz4][call % 2],
                    upload: (choices.below(3) == 1)
                        .then_some(UploadOptions { has_ended: call == 5 }),
                    waits_for_room: choices.below(3) == 1,
                    ..CallOptions::new("a", budget.clone())
                };
                let body = Bytes::from(vec![0; choices.number() as usize % 40_000]);
                let prepared = options.prepare(
                    peer.now,
                    peer.end.terms().unwrap().versions,
                    Request::of(&body),
                );
                open.extend(prepared.and_then(|prepared| peer.end.open(peer.now, prepared)));
            }
            (2..5, Some(key)) => match peer.end.read(|| peer.now, key) {
                Received::Chunk(chunk) => kept.push(chunk),
                Received::Reply(_) | Received::Failed(_) => drop(open.remove(call)),
                Received::Wants(bytes) => {
                    budget.try_reserve(bytes).into_iter().for_each(|room| peer.end.grant(key, room))
                }
                Received::Pending => kept.clear(),
            },
            (5, Some(_)) => peer.end.cancel(open.remove(call)),
            (6, Some(key)) if peer.end.handler_start(key) == HandlerStart::Confirmed => {
                match choices.number() {
                    0 => peer.end.end_stream(key),
                    length if peer.end.send_status(key) == SendStatus::Ready => {
                        let body = Bytes::from(vec![0; length as usize % 40_000]);
                        peer.end.send(peer.now, key, Kind::Chunk, body.into(), None);
                    }
                    _ => {}
                }
            }
            _ => peer.step(1 + call as u64, choices),
        }
    }
    peer.finish();
    drop(kept);
    for key in open {
        let last = std::iter::repeat_with(|| peer.end.read(|| peer.now, key))
            .find(|read| !matches!(read, Received::Chunk(_)));
        assert!(
            matches!(last, Some(Received::Reply(_) | Received::Failed(_))),
            "a call outlived its connection"
        );
    }
    // Before the connection is dropped, which would hide a leak.
    assert_eq!(budget.used(), 0);
}

struct Peer<S> {
    end: Connection<S>,
    now: Instant,
    /// All that the end sends must be valid frames.
    codec: FrameCodec,
    /// What the last frame said was still to come.
    remaining: u32,
    compressor: Compressor,
}

impl<S: Side> Peer<S> {
    fn greet(end: Connection<S>, choices: &mut Choices<'_>) -> Self {
        let versions = ((1u32, 4 - choices.below(6).saturating_sub(2) as u32), (1u32, 1u32));
        let hello = encode(&(
            (versions, ("shardwire".to_owned(), String::new())),
            ((4096u32, (30_000u32, 2u32)), 3u32),
        ));
        let mut peer = Self {
            end,
            now: Instant::now(),
            codec: FrameCodec::new(4096),
            remaining: 0,
            compressor: Compressor::default(),
        };
        peer.end.handle_input(peer.now, &[&PREAMBLE[..], &frame(1, 0, 0, 0, &hello)].concat());
        peer
    }

    fn step(&mut self, call: u64, choices: &mut Choices<'_>) {
        let filler = |length: u64| vec![0; length as usize % (FRAME_BYTES + 2)];
        let failure = |code: Code| Failure::temporary(code, "x".repeat(call as usize * 128));
        let bytes = match choices.below(18) as u8 {
            0 => return self.transmit(),
            1 => {
                self.now += Duration::from_secs(choices.below(12) as u64);
                return self.end.handle_timeout(self.now);
            }
            2 => frame(
                2,
                0,
                0,
                0,
                &encode(&(call, failure([Code::DRAINING, Code::CORRUPT][choices.below(2)]))),
            ),
            kind @ 3..6 => {
                let credit = (choices.below(2) == 0).then(|| (choices.number(), 9u32));
                let head = encode(&(("a".to_owned(), Some(choices.number())), (0u32, credit)));
                let upload = (choices.below(2) == 1)
                    .then(|| ((call == 3).then(|| choices.number() as u32), call == 4));
                let waiting = (choices.below(3) == 1).then(|| choices.number() as u32);
                let is_newest =
                    self.end.terms().is_some_and(|terms| terms.versions.transport().get() > 3);
                let more = if is_newest {
                    encode(&((upload, waiting), call as u32))
                } else {
                    Bytes::new()
                };
                let head = if kind == 3 { [head, more].concat() } else { Vec::new() };
                let body = [head, filler(choices.number())].concat();
                self.remaining = if choices.below(3) == 0 { choices.number() as u32 } else { 0 };
                let flags = match (kind, call) {
                    (3, 7) => Flags::ESSENTIAL,
                    (3, 6) => Flags::URGENT,
                    _ => Flags::NONE,
                };
                frame(kind, flags.bits(), call, self.remaining, &body)
            }
            16 => frame(14, 0, call, 0, &[]),
            17 => {
                let kind = 3 + choices.below(4) as u8;
                let part = 100 + choices.number() as u32 % 30_000;
                let rest =
                    if kind == 6 { self.remaining } else { part + choices.number() as u32 % 9000 };
                let (flags, body) = compressed::zeros(part, choices);
                self.remaining = rest.saturating_sub(part);
                frame(kind, flags, call, rest.saturating_sub(body.len() as u32), &body)
            }
            6 => {
                let body = filler(choices.number().min(self.remaining.into()));
                self.remaining -= body.len() as u32;
                frame(6, 0, call, self.remaining, &body)
            }
            7 => frame(7, choices.byte() & 2, call, 0, &encode(&failure(Code::INTERNAL))),
            8 => frame(8, 0, call, 0, &[]),
            kind @ 9..13 => {
                frame(kind, 0, if kind > 10 { 0 } else { call }, 0, &choices.number().to_be_bytes())
            }
            13 => frame(
                choices.byte(),
                choices.byte(),
                choices.number(),
                choices.number() as u32,
                choices.bytes(30),
            ),
            _ => {
                let batch = self.end.poll_transmit(self.now);
                batch.iter().for_each(|batch| self.end.handle_blocked(self.now, batch));
                return batch.into_iter().for_each(|batch| self.check(batch));
            }
        };
        let (first, mut rest) = bytes.split_at(choices.below(40).min(bytes.len()));
        self.end.handle_input(self.now, first);
        if let Some(mut lent) = self.end.lend() {
            lent.space().put_slice(
                rest.split_off(..rest.len() / (1 + choices.below(2))).unwrap_or_default(),
            );
            let spill = self.end.handle_lent(self.now, lent, &mut [0; 26]).to_vec();
            self.end.handle_input(self.now, &spill);
        }
        self.end.handle_input(self.now, rest);
    }

    fn transmit(&mut self) {
        while let Some(batch) = self.end.poll_transmit(self.now) {
            self.check(batch);
        }
    }

    fn check(&mut self, mut batch: shardwire::internals::Transmit) {
        self.compressor.compress(&mut batch, &Breaker::new(1 << 20));
        let mut bytes = BytesMut::from(batch.bytes.copy_to_bytes(batch.bytes.remaining()));
        while self.codec.decode(&mut bytes).unwrap().is_some() {}
        assert!(bytes.is_empty());
    }

    fn finish(&mut self) {
        self.end.close(Failure::temporary(Code::CONNECTION_LOST, "the end"));
        self.transmit();
    }
}
