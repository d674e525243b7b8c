//! A reply in one compressed frame, whose lengths and data may be anything.

use std::sync::Arc;
use std::time::Instant;

use shardwire::breaker::Breaker;
use shardwire::frame::{Flags, PREAMBLE};
use shardwire::internals::{CallOptions, Connection, Received, Request};
use shardwire::{Code, Config};

use super::{Choices, encode, frame};

/// What a call, a frame's copy and a codec's context may take beside the message.
const OVERHEAD_BYTES: usize = 180 << 10;

pub fn run(input: &[u8]) {
    let mut choices = Choices(input);
    let part = 100 + choices.number() as u32 % 300_000;
    let (flags, mut body) = zeros(part, &mut choices);
    let valid = body.clone();
    match choices.below(4) {
        0 => {}
        1 => body.truncate(body.len().saturating_sub(1 + choices.below(20))),
        2 => {
            let at = choices.below(body.len());
            body[at] ^= choices.byte();
        }
        _ => drop(body.splice(8.., choices.0.iter().copied())),
    }

    let (budget, now) = (Breaker::new(4 << 20), Instant::now());
    let mut end = Connection::dial(Arc::new(Config::default().budget(budget.clone())), now);
    let hello = encode(&(
        ([1u8, 4, 1, 1], ("shardwire".to_owned(), String::new())),
        ((4096u32, 4096u32), [1u8, 3]),
    ));
    end.handle_input(now, &[&PREAMBLE[..], &frame(1, 0, 0, 0, &hello)].concat());
    let options = CallOptions::new("a", budget.clone());
    let prepared = options.prepare(now, end.terms().unwrap().versions, Request::of(&()));
    let key = end.open(now, prepared.unwrap()).unwrap();
    end.poll_transmit(now);
    end.handle_input(now, &frame(5, flags, 1, part.saturating_sub(body.len() as u32), &body));

    let must_pass = body == valid && part <= 256 << 10;
    match end.read(Instant::now, key) {
        Received::Reply(reply) => {
            assert_eq!(reply.len(), part as usize);
            assert!(body != valid || reply.iter().all(|&byte| byte == 0));
        }
        Received::Failed(failure) => {
            assert_eq!(failure.code(), Code::PROTOCOL, "{failure}");
            assert!(!must_pass, "{failure}");
        }
        // The frame has come to hold less than the whole message, and inflated to just that.
        Received::Pending => assert!(body[..4] < valid[..4]),
        other => panic!("{other:?}"),
    }
    assert!(budget.peak() <= part as usize + body.len() + OVERHEAD_BYTES);
    end.cancel(key);
    assert_eq!(budget.used(), 0);
}

/// The flags and the body of a frame that inflates to `part` zeros, of which there are 100 or more.
pub fn zeros(part: u32, choices: &mut Choices<'_>) -> (u8, Vec<u8>) {
    let mut body = [part.to_be_bytes(), [0; 4]].concat();
    if choices.below(2) == 0 {
        // One literal, a match that repeats it, and the twelve literals with which a block ends.
        let beyond_token = part as usize - 1 - 12 - 19;
        body.extend([0x1f, 0, 1, 0]);
        body.extend(std::iter::repeat_n(255, beyond_token / 255));
        body.extend([(beyond_token % 255) as u8, 0xc0]);
        body.extend([0; 12]);
        return (Flags::LZ4.bits(), body);
    }
    // The magic number, a window of 2 MiB, and blocks that each repeat one byte.
    body.extend([0x28, 0xb5, 0x2f, 0xfd, 0, 0x58]);
    let mut left = part;
    while left > 0 {
        let length = left.min(128 << 10);
        left -= length;
        body.extend((length << 3 | 2 | u32::from(left == 0)).to_le_bytes());
    }
    (Flags::ZSTD.bits(), body)
}
