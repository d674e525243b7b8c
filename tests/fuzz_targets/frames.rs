//! The frame decoder, and the inspector on top of it.

use bytes::BytesMut;
use shardwire::frame::{Frame, FrameCodec, PREAMBLE};
use shardwire::inspect::{Direction, Inspector};
use tokio_util::codec::{Decoder, Encoder};

use super::{Choices, frame};

pub fn run(input: &[u8]) {
    let mut choices = Choices(input);
    let read_bytes = 1 + choices.below(64);
    let mut stream = PREAMBLE.to_vec();
    while !choices.0.is_empty() {
        match choices.below(32) {
            31 => stream.extend(choices.bytes(40)),
            30 => {
                let at = choices.number() as usize % stream.len();
                stream[at] ^= 1 << choices.below(8);
            }
            kind => {
                let (flags, remaining) = if kind < 16 {
                    (0, 0)
                } else {
                    (choices.below(64) as u8, choices.number() as u32)
                };
                stream.extend(frame(
                    kind as u8 % 16,
                    flags,
                    choices.below(3) as u64,
                    remaining,
                    choices.bytes(80),
                ));
            }
        }
    }

    let (frames, error) = decode(&stream, stream.len());
    let (in_pieces, other_error) = decode(&stream, read_bytes);
    assert_eq!((&frames, error), (&in_pieces, other_error));

    let (mut codec, mut encoded) = (FrameCodec::new(64), BytesMut::new());
    frames.into_iter().for_each(|frame| codec.encode(frame, &mut encoded).unwrap());
    assert!(stream.starts_with(&encoded));

    let mut inspector = Inspector::new();
    let described = [Direction::ToListener, Direction::ToCaller]
        .map(|direction| inspector.feed(direction, &stream).len());
    assert_eq!(described[0], described[1]);
    assert!(described[0] >= in_pieces.len());
}

fn decode(stream: &[u8], read_bytes: usize) -> (Vec<Frame>, bool) {
    let (mut codec, mut buffer, mut frames) = (FrameCodec::new(64), BytesMut::new(), Vec::new());
    for read in stream.chunks(read_bytes) {
        buffer.extend_from_slice(read);
        loop {
            match codec.decode(&mut buffer) {
                Ok(Some(frame)) => frames.push(frame),
                Ok(None) => break,
                Err(_) => return (frames, true),
            }
        }
    }
    (frames, false)
}
