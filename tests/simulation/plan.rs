//! What one seed sets out to do.

use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use shardwire::breaker::Breaker;

pub const WAIT: Duration = Breaker::DEFAULT_WAIT;

/// One call, from both ends.
pub struct Plan {
    pub connection: usize,
    pub starts_after: Duration,
    pub request_bytes: usize,
    /// The window and the largest chunk, for a stream.
    pub stream: Option<(usize, usize)>,
    /// The chunks' sizes, and last the reply's.
    pub answers: Vec<usize>,
    /// How long the consumer holds each message.
    pub pause: Duration,
    pub in_child_budget: bool,
    pub mischief: Mischief,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mischief {
    None,
    CancelsAfter(Duration),
    Deadline(Duration),
    /// The handler fails instead of sending this message.
    FailsAt(usize),
    /// The consumer goes away for a long time the first time that it would wait for room.
    Wanders,
    KeepsEverything,
}

/// A size up to `most`, as likely to be near 100 as near 100,000.
pub fn size(random: &mut Rng, most: usize) -> usize {
    let bits = random.u32(..=most.ilog2());
    random.usize(..=(2 << bits).min(most))
}

/// The bytes of one message, which differ for each call and each place in it.
pub fn content(call: usize, message: usize, length: usize) -> Bytes {
    static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
        let mut noise = vec![0; 4 << 20];
        Rng::with_seed(0).fill(&mut noise);
        noise.into()
    });
    let start = (call * 977 + message * 31) % (1 << 20);
    NOISE.slice(start..start + length)
}

impl Plan {
    /// In a `calm` run each message fits its share, and consumers read in time and keep nothing.
    pub fn new(
        random: &mut Rng,
        calm: bool,
        connection: usize,
        has_streams: bool,
        limit: usize,
    ) -> Self {
        let in_child_budget = random.u8(..4) == 0;
        let share = if in_child_budget { limit / 2 } else { limit };
        let most = if calm { share / 3 } else { share + share / 8 };
        let stream = (has_streams && random.u8(..4) > 0)
            .then(|| (256 + size(random, share), size(random, share / 4)));
        let count = if stream.is_some() { random.usize(1..7) } else { 1 };
        let mut time = |most: Duration| most.mul_f64(random.f64().powi(3));
        let (starts_after, pause, soon) = (time(WAIT / 2), time(WAIT / 4), time(WAIT));
        let mischief = match random.u8(..if calm { 16 } else { 8 }) {
            0 => Mischief::CancelsAfter(soon),
            1 => Mischief::Deadline(soon),
            2 => Mischief::FailsAt(random.usize(..count)),
            3 if !calm => Mischief::Wanders,
            4 if !calm => Mischief::KeepsEverything,
            _ => Mischief::None,
        };
        let is_heavy = random.u8(..4) == 0;
        let answers = (0..count)
            .map(|_| if is_heavy { random.usize(..=most) } else { size(random, most) })
            .collect();
        Self {
            connection,
            starts_after,
            request_bytes: size(random, most),
            stream,
            answers,
            pause,
            in_child_budget,
            mischief,
        }
    }
}
