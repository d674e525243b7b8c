//! The workloads, with their targets.

use crate::job::{Fetch, Job, Load, Metric};
use crate::link::Link;
use crate::stacks::Stack::{
    self, Raw, Shardwire, ShardwireAuto, Tarpc, Tonic, Tonic8, TonicColumns, TonicGzip, TonicLowat,
    TonicOverShardwire, TonicTuned, TonicZstd, VoloMultiplex, VoloThrift,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Suite {
    /// shardwire beside its peers.
    Peers,
    /// Time and memory at ten times the hits, streams, connections and shards.
    Growth,
    /// One fetch over a round trip of 10 ms, with several fixed windows.
    Delay,
    /// Small calls with an interceptor, an observer or metrics on both sides.
    Hooks,
}

#[derive(Clone)]
pub struct Workload {
    pub name: String,
    pub job: Job,
    pub link: Link,
    pub stacks: Vec<Stack>,
    pub targets: Vec<Target>,
}

/// A ratio that is to be reached: that of `stack` to the best of `peers`.
#[derive(Clone)]
pub struct Target {
    pub stack: Stack,
    pub peers: Vec<Stack>,
    pub ratio: f64,
}

impl Workload {
    fn new(name: impl Into<String>, job: Job, stacks: &[Stack]) -> Self {
        let (link, stacks) = (Link::Loopback, stacks.to_vec());
        Self { name: name.into(), job, link, stacks, targets: Vec::new() }
    }

    fn over(self, link: Link) -> Self {
        Self { link, ..self }
    }

    fn target(self, peers: &[Stack], ratio: f64) -> Self {
        self.target_of(Shardwire, peers, ratio)
    }

    /// Also adds the stacks that the workload lacks for it.
    fn target_of(mut self, stack: Stack, peers: &[Stack], ratio: f64) -> Self {
        self.stacks.extend(peers.iter().chain([&stack]));
        self.stacks.sort();
        self.stacks.dedup();
        self.targets.push(Target { stack, peers: peers.to_vec(), ratio });
        self
    }

    pub fn unit(&self) -> &'static str {
        match self.job {
            Job::Throughput(_) | Job::Upload(_) => "MB/s",
            Job::CallRate => "calls/s",
            Job::Search { .. } => "searches/s",
            Job::CallMedian | Job::CallTailBeside(..) => "µs",
            Job::Once(_, Metric::Millis) => "ms",
            Job::Once(_, Metric::PeakResident) => "MiB",
        }
    }

    pub fn more_is_better(&self) -> bool {
        self.unit().ends_with("/s")
    }
}

impl Suite {
    pub fn workloads(self) -> Vec<Workload> {
        match self {
            Self::Peers => peers(),
            Self::Growth => growth(),
            Self::Delay => delay(),
            Self::Hooks => {
                let stacks = [Shardwire, Stack::Intercepted, Stack::Observed, Stack::Metrics];
                vec![Workload::new("call_rate", Job::CallRate, &stacks)]
            }
        }
    }
}

fn peers() -> Vec<Workload> {
    let others = [Tonic, TonicOverShardwire];
    let hits_1k = Fetch::new(10_000, KIB);
    let hits_256k = Fetch::new(200, 256 * KIB);
    let stream = |name, job, to_tonic, to_raw| {
        Workload::new(name, job, &others).target(&[TonicTuned], to_tonic).target(&[Raw], to_raw)
    };
    let search = |name, skip| {
        Workload::new(name, Job::Search { skip }, &[])
            .target(&[TonicTuned], 4.0)
            .target(&[TonicColumns], 4.0)
    };
    let text = Fetch { may_compress: true, ..Fetch::new(5000, KIB) };
    let slow_consumers = Load {
        fetch: Fetch { is_slow: true, budget_bytes: Some(16 * MIB), ..Fetch::new(1024, 16 * KIB) },
        streams: 64,
        connections: 8,
    };
    vec![
        stream("fetch_1k", Job::Throughput(hits_1k), 1.2, 0.75)
            .target_of(ShardwireAuto, &[Shardwire], 0.9)
            .target_of(TonicOverShardwire, &[TonicTuned], 0.9),
        stream("fetch_100b", Job::Throughput(Fetch::new(100_000, 100)), 1.5, 0.7),
        stream("fetch_256k", Job::Throughput(hits_256k), 1.05, 0.85),
        stream("upload_256k", Job::Upload(hits_256k), 1.05, 0.85),
        Workload::new("call_p50", Job::CallMedian, &[Tonic, TonicTuned, TonicOverShardwire, Tarpc])
            .target(&[Raw], 1.2),
        Workload::new("call_rate", Job::CallRate, &others)
            .target(&[TonicTuned], 12.0)
            .target(&[Tonic8, Tarpc, VoloThrift, VoloMultiplex], 1.1)
            .target_of(TonicOverShardwire, &[TonicTuned], 3.5),
        Workload::new("call_p99_beside_fetch", Job::CallTailBeside(hits_1k, 1), &others)
            .target(&[TonicTuned], 0.3),
        Workload::new("peak_rss", Job::Once(slow_consumers, Metric::PeakResident), &others)
            .target(&[TonicTuned], 0.3),
        search("search_top10", 0),
        search("search_deep", 9990),
        Workload::new("fetch_text_1gbit", Job::Throughput(text), &[])
            .over(Link::Gigabit)
            .target(&[TonicTuned, TonicGzip, TonicZstd], 1.0)
            .target(&[Raw], 1.8),
        Workload::new(
            "call_p99_on_1gbit",
            Job::CallTailBeside(Fetch::new(5000, KIB), 4),
            &[TonicLowat],
        )
        .over(Link::Gigabit)
        .target(&[TonicTuned], 0.25),
        Workload::new("fetch_10ms", Job::Throughput(Fetch::new(50_000, KIB)), &[])
            .over(Link::Delayed)
            .target(&[TonicTuned], 0.9),
    ]
}

fn growth() -> Vec<Workload> {
    let load = |hits, hit_bytes, shards, streams, connections| Load {
        fetch: Fetch { shards, ..Fetch::new(hits, hit_bytes) },
        streams,
        connections,
    };
    let mut workloads = Vec::new();
    for dimension in
        ["hits", "streams", "streams_budget", "connections", "connections_budget", "shards"]
    {
        for (metric, suffix) in [(Metric::Millis, "time"), (Metric::PeakResident, "rss")] {
            for scale in [1, 10] {
                let mut load = match dimension.trim_end_matches("_budget") {
                    "hits" => load(100_000 * scale, 100, 1, 1, 1),
                    "streams" => load(256, 4 * KIB, 1, 200 * scale, 1),
                    "connections" => load(256, 4 * KIB, 1, 100 * scale, 100 * scale),
                    _ => load(10_000 * scale, 100, 1000 * scale, 1, 1),
                };
                if dimension.ends_with("_budget") {
                    load.fetch.budget_bytes = Some(256 * MIB * scale);
                }
                let name = format!("{dimension}_x{scale}_{suffix}");
                workloads.push(Workload::new(name, Job::Once(load, metric), &[Shardwire]));
            }
        }
    }
    workloads
}

fn delay() -> Vec<Workload> {
    let with_window = |mib: usize| {
        let job =
            Job::Throughput(Fetch { window_bytes: Some(mib * MIB), ..Fetch::new(50_000, KIB) });
        Workload::new(format!("window_{mib}mib"), job, &[Shardwire, TonicTuned]).over(Link::Delayed)
    };
    [1, 4, 16].map(with_window).into()
}
