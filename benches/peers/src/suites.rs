//! The workloads, with their targets.

use crate::job::{Fetch, Job, Load, Metric};
use crate::stacks::Stack::{self, Raw, Shardwire, Tarpc, Tonic, TonicOverShardwire, TonicTuned};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Suite {
    /// shardwire beside its peers.
    Peers,
    /// Time and memory at ten times the hits, streams, connections and shards.
    Growth,
    /// One fetch over a round trip of 10 ms, with several windows.
    Delay,
    /// Small calls with an interceptor, an observer or metrics on both sides.
    Hooks,
}

#[derive(Clone)]
pub struct Workload {
    pub name: String,
    pub unit: &'static str,
    pub job: Job,
    pub stacks: Vec<Stack>,
    /// The ratio of shardwire to each of these that is to be reached.
    pub targets: Vec<(Stack, f64)>,
    /// The same for the ratio of tonic over shardwire to tuned tonic.
    pub bridge_target: Option<f64>,
    pub is_delayed: bool,
}

impl Workload {
    fn new(name: impl Into<String>, job: Job, stacks: &[Stack], targets: &[(Stack, f64)]) -> Self {
        let unit = match job {
            Job::Throughput(_) => "MB/s",
            Job::CallRate => "calls/s",
            Job::CallMedian | Job::CallTailBeside(_) => "µs",
            Job::Once(_, Metric::Millis) => "ms",
            Job::Once(_, Metric::PeakResident) => "MiB",
        };
        Self {
            name: name.into(),
            unit,
            job,
            stacks: stacks.to_vec(),
            targets: targets.to_vec(),
            bridge_target: None,
            is_delayed: false,
        }
    }

    fn with_bridge_target(self, target: f64) -> Self {
        Self { bridge_target: Some(target), ..self }
    }

    pub fn verdict(&self, ratio: f64, target: f64) -> String {
        let is_met = if self.more_is_better() { ratio >= target } else { ratio <= target };
        format!("  target {target}: {}", if is_met { "met" } else { "MISSED" })
    }

    pub fn more_is_better(&self) -> bool {
        matches!(self.job, Job::Throughput(_) | Job::CallRate)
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
                vec![Workload::new("call_rate", Job::CallRate, &stacks, &[])]
            }
        }
    }
}

fn peers() -> Vec<Workload> {
    let fetch = |name, hits, hit_bytes, to_tonic, to_raw| {
        let job = Job::Throughput(Fetch::new(hits, hit_bytes));
        Workload::new(
            name,
            job,
            &[Shardwire, Tonic, TonicTuned, TonicOverShardwire, Raw],
            &[(TonicTuned, to_tonic), (Raw, to_raw)],
        )
    };
    let streaming = [Shardwire, Tonic, TonicTuned, TonicOverShardwire];
    let slow_consumers = Load {
        fetch: Fetch { is_slow: true, budget_bytes: Some(16 * MIB), ..Fetch::new(1024, 16 * KIB) },
        streams: 64,
        connections: 8,
    };
    vec![
        fetch("fetch_1k", 10_000, KIB, 1.2, 0.7).with_bridge_target(0.9),
        fetch("fetch_100b", 100_000, 100, 2.5, 0.6),
        fetch("fetch_256k", 200, 256 * KIB, 1.05, 0.9),
        Workload::new(
            "call_p50",
            Job::CallMedian,
            &[Shardwire, Tonic, TonicTuned, TonicOverShardwire, Tarpc, Raw],
            &[(TonicTuned, 0.35), (Raw, 1.3)],
        ),
        Workload::new(
            "call_rate",
            Job::CallRate,
            &[Shardwire, Tonic, TonicTuned, TonicOverShardwire, Tarpc],
            &[(TonicTuned, 12.0), (Tarpc, 1.4)],
        )
        .with_bridge_target(3.5),
        Workload::new(
            "call_p99_beside_fetch",
            Job::CallTailBeside(Fetch::new(10_000, KIB)),
            &streaming,
            &[(TonicTuned, 0.35)],
        ),
        Workload::new(
            "peak_rss",
            Job::Once(slow_consumers, Metric::PeakResident),
            &streaming,
            &[(TonicTuned, 0.3)],
        ),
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
                workloads.push(Workload::new(name, Job::Once(load, metric), &[Shardwire], &[]));
            }
        }
    }
    workloads
}

fn delay() -> Vec<Workload> {
    let with_window = |mib: usize| {
        let job =
            Job::Throughput(Fetch { window_bytes: Some(mib * MIB), ..Fetch::new(50_000, KIB) });
        let workload =
            Workload::new(format!("window_{mib}mib"), job, &[Shardwire, TonicTuned], &[]);
        Workload { is_delayed: true, ..workload }
    };
    [1, 4, 16].map(with_window).into()
}
