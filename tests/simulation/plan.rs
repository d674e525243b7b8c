//! What one seed sets out to do: its nodes, the links between them, and the flows of calls.

use std::time::Duration;

use fastrand::Rng;
use shardwire::wire::Version;
use shardwire::{Compression, Priority};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const MAX_FLOWS: usize = 6;

/// Keeps a seed quick, whatever its load.
const MAX_CALLS: usize = 4000;

#[derive(Debug)]
pub struct Plan {
    /// How long the loads go on.
    pub duration: Duration,
    /// What the flows offer together, as a multiple of what the slowest link carries.
    pub load: f64,
    pub has_faults: bool,
    pub has_priorities: bool,
    pub nodes: Vec<NodePlan>,
    /// By the node that it leaves, and the node that it reaches.
    pub links: Vec<Vec<LinkPlan>>,
    pub flows: Vec<Flow>,
}

#[derive(Debug)]
pub struct NodePlan {
    pub budget_bytes: usize,
    pub version: Version,
    pub max_frame_bytes: usize,
    pub max_unfinished: usize,
    pub max_calls: usize,
    pub send_queue_bytes: usize,
    pub send_budget: SendBudget,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SendBudget {
    Soft,
    /// A hard one of this size, apart from the node's budget.
    Separate(usize),
    /// A child of the node's budget, or that itself if it is as large.
    Within(usize),
}

/// How a server comes to know the length of a flow's answers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Foresight {
    Learned,
    Declared,
    HandlerAsks,
}

#[derive(Debug)]
pub struct LinkPlan {
    pub rate: f64,
    pub delay: Duration,
    pub buffer_bytes: usize,
}

/// Calls of one action, all alike, from one node to another.
#[derive(Debug)]
pub struct Flow {
    pub caller: usize,
    pub listener: usize,
    /// The longest request and answer. Each call's are up to a quarter shorter.
    pub request_bytes: usize,
    pub answer_bytes: usize,
    pub kind: Kind,
    pub priority: Priority,
    pub queues_for_room: bool,
    pub compression: Compression,
    pub arrivals: Arrivals,
    pub most_calls: usize,
    /// How long the handler waits before each answer, and how long the reader keeps each.
    pub handler_wait: Duration,
    pub reader_pause: Duration,
    pub in_child_budget: bool,
    pub foresight: Foresight,
    /// What becomes of every fourth call.
    pub mischief: Mischief,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Reply,
    ReplyThatWaitsForRoom,
    Stream {
        chunks: usize,
        window_bytes: usize,
    },
    /// Its chunks are as long as its request. With a window, each is answered by a chunk.
    Upload {
        chunks: usize,
        window_bytes: Option<usize>,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Arrivals {
    /// At random times, however many calls are waiting already.
    Open { mean_gap: Duration },
    /// Each caller makes its next call when its last one has ended.
    Closed { callers: usize },
    /// All at once, part of the way through the run.
    Burst { after: Duration },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mischief {
    None,
    CancelsAfter(Duration),
    Deadline(Duration),
    HandlerFails,
    /// The reader of a stream keeps every chunk.
    Collects,
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let count = [2, 2, 3, 4][random.usize(..4)];
        // The slowest links are where the clocks go wrong, so they come up more often.
        let fastest = if random.u8(..3) == 0 { 200_000 } else { 1_250_000_000 };
        let rate = between(random, 50_000, fastest) as f64;
        let link = |random: &mut Rng| LinkPlan {
            rate: (rate * [1.0, 1.0, 1.5, 4.0][random.usize(..4)]).min(1.25e9),
            delay: Duration::from_micros(between(random, 10, 20_000) as u64),
            buffer_bytes: between(random, 16 * KIB, 128 * KIB),
        };
        let links = (0..count).map(|_| (0..count).map(|_| link(random)).collect()).collect();
        let mut plan = Self {
            duration: Duration::from_secs_f64(between(random, 3 * MIB, 24 * MIB) as f64 / rate),
            load: [0.5, 1.0, 10.0][random.usize(..3)],
            has_faults: random.u8(..4) == 0,
            has_priorities: random.u8(..3) == 0,
            nodes: (0..count).map(|_| NodePlan::new(random)).collect(),
            links,
            flows: Vec::new(),
        };
        let flows = random.usize(1..=MAX_FLOWS);
        plan.flows = (0..flows).map(|_| Flow::new(random, &plan, rate, flows)).collect();
        if plan.load > 1.0 && random.u8(..3) == 0 {
            plan.flows[0].make_relentless(random);
        }
        plan
    }
}

impl NodePlan {
    fn new(random: &mut Rng) -> Self {
        let budget_bytes = between(random, MIB, 256 * MIB);
        Self {
            budget_bytes,
            send_budget: match random.u8(..8) {
                0 => SendBudget::Separate(between(random, 256 * KIB, 64 * MIB)),
                1 => SendBudget::Within(between(random, 256 * KIB, budget_bytes)),
                2 | 3 => SendBudget::Within(budget_bytes),
                _ => SendBudget::Soft,
            },
            version: Version::new(random.u32(1..20)).unwrap_or(Version::LATEST),
            max_frame_bytes: (4 * KIB) << random.u8(..16).min(6),
            max_unfinished: random.usize(1..10).min(4),
            max_calls: if random.u8(..8) == 0 { between(random, 4, 500) } else { 16_384 },
            send_queue_bytes: between(random, 256 * KIB, 32 * MIB),
        }
    }
}

impl Flow {
    fn new(random: &mut Rng, plan: &Plan, rate: f64, flows: usize) -> Self {
        // Most flows meet on one connection.
        let nodes = plan.nodes.len();
        let (caller, listener) = if random.u8(..3) > 0 {
            (0, 1)
        } else {
            let caller = random.usize(..nodes);
            (caller, (caller + random.usize(1..nodes)) % nodes)
        };
        let size = |random: &mut Rng| match random.u8(..4) {
            0 => between(random, 1, 4000),
            1 => between(random, 2000, 4000),
            2 => between(random, 4 * KIB, 128 * KIB),
            _ => between(random, 16 * KIB, 2 * MIB),
        };
        let (mut request_bytes, mut answer_bytes) = match random.u8(..6) {
            0 => (size(random), 8),
            1 => (size(random), size(random)),
            _ => (8, size(random)),
        };
        let version = plan.nodes[caller].version.min(plan.nodes[listener].version);
        let (chunks, window_bytes) = (between(random, 1, 400), between(random, 4 * KIB, 4 * MIB));
        let kind = match random.u8(..8) {
            0 | 1 if version >= Version::STREAMS => Kind::Stream { chunks, window_bytes },
            2 | 3 if version >= Version::UPLOADS => {
                Kind::Upload { chunks, window_bytes: random.bool().then_some(window_bytes) }
            }
            4 => Kind::ReplyThatWaitsForRoom,
            _ => Kind::Reply,
        };
        let queues_for_room = random.u8(..4) == 0;
        if queues_for_room || matches!(kind, Kind::Upload { .. }) {
            (request_bytes, answer_bytes) = (answer_bytes, request_bytes);
        }

        let (sent, answers) = match kind {
            Kind::Stream { .. } => (1, chunks),
            Kind::Upload { window_bytes, .. } => (1 + chunks, window_bytes.map_or(1, |_| chunks)),
            Kind::Reply | Kind::ReplyThatWaitsForRoom => (1, 1),
        };
        let call_bytes = (request_bytes * sent).max(answer_bytes * answers) + 64;
        let calls_per_second = plan.load * rate / flows as f64 / call_bytes as f64;
        let most_calls = MAX_CALLS / flows / answers.max(sent).div_ceil(20);
        let mean_gap = Duration::from_secs_f64(1.0 / calls_per_second);
        let arrivals = match random.u8(..5) {
            0 if plan.load > 1.0 => {
                Arrivals::Burst { after: plan.duration.mul_f64(random.f64() / 2.0) }
            }
            1 | 2 if plan.load >= 1.0 => Arrivals::Closed { callers: between(random, 1, 100) },
            _ => Arrivals::Open { mean_gap: mean_gap.max(plan.duration / most_calls as u32) },
        };
        let time = |random: &mut Rng| plan.duration.mul_f64(0.3 * random.f64().powi(4));
        let sometimes =
            |random: &mut Rng| if random.bool() { time(random) } else { Duration::ZERO };
        Self {
            caller,
            listener,
            request_bytes,
            answer_bytes,
            kind,
            priority: match plan.has_priorities {
                true => [Priority::Urgent, Priority::Normal, Priority::Bulk][random.usize(..3)],
                false => Priority::Normal,
            },
            queues_for_room,
            compression: match random.u8(..12) {
                0 => Compression::Auto,
                1 => Compression::Lz4,
                2 => Compression::Zstd,
                _ => Compression::Off,
            },
            arrivals,
            most_calls,
            handler_wait: sometimes(random),
            reader_pause: sometimes(random),
            in_child_budget: random.u8(..5) == 0,
            foresight: match random.u8(..5) {
                0 => Foresight::Declared,
                1 => Foresight::HandlerAsks,
                _ => Foresight::Learned,
            },
            mischief: match random.u8(..10) {
                0 => Mischief::CancelsAfter(time(random)),
                1 if answers.max(sent) == 1 => Mischief::Deadline(time(random)),
                2 => Mischief::HandlerFails,
                3 => Mischief::Collects,
                _ => Mischief::None,
            },
        }
    }

    /// Has many callers keep answers of a modest size queued for the whole run. Their fair shares
    /// are then far shorter than the run, so that a call which is passed over stands out.
    fn make_relentless(&mut self, random: &mut Rng) {
        let answer_bytes = between(random, 3 * KIB, 24 * KIB);
        let callers = between(random, 300 * KIB, 2 * MIB) / answer_bytes;
        (self.kind, self.arrivals) = (Kind::Reply, Arrivals::Closed { callers });
        (self.request_bytes, self.answer_bytes, self.most_calls) = (8, answer_bytes, MAX_CALLS);
        self.handler_wait = self.handler_wait.min(Duration::from_millis(100));
        self.reader_pause = Duration::ZERO;
    }

    /// Whether its calls may have to wait for the listener's send budget.
    pub fn needs_room_to_send(&self) -> bool {
        self.answer_bytes + 8 > 4 * KIB || self.answers_with_chunks()
    }

    pub fn answers_with_chunks(&self) -> bool {
        matches!(self.kind, Kind::Stream { .. } | Kind::Upload { window_bytes: Some(_), .. })
    }

    pub fn is_upload(&self) -> bool {
        matches!(self.kind, Kind::Upload { .. })
    }

    /// Whether its calls may have to wait for the listener's budget.
    pub fn sends_under_credit(&self) -> bool {
        self.is_upload() || self.queues_for_room || self.priority == Priority::Bulk
    }

    pub fn mischief_of(&self, call: u64) -> Mischief {
        if call % 4 == 3 { self.mischief } else { Mischief::None }
    }
}

/// A number that is as likely to be near 100 as near 100,000, if both are in the range.
pub fn between(random: &mut Rng, least: usize, most: usize) -> usize {
    (least as f64 * (most as f64 / least as f64).powf(random.f64())) as usize
}
