//! Real clients and servers on a simulated network, under loads that a seed decides.
//!
//! Each seed has a run of calls and a run of searches. `SEEDS=20000` runs that many, `SEED_SECONDS=60` as many as fit, and `SEED=7` replays one.

mod chunk;
mod fairness;
mod faults;
mod load;
mod memory;
mod node;
mod plan;
mod report;
mod search;
mod world;

use std::env;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::plan::Plan;
use crate::report::{Report, Violation};

const DEFAULT_SEEDS: u64 = 120;

/// A simulation that no longer reaches one of these would pass for the wrong reason.
const CALL_OUTCOMES: &[&str] = &[
    "answered",
    "was uploaded whole",
    "cancelled",
    "failed as planned",
    "CONNECTION_LOST",
    "OVER_BUDGET",
    "TIMED_OUT",
    "waited for room to receive",
    "waited for room to send",
    "found no room to send",
    "was dropped unread",
    "was judged by its fair share",
];

#[test]
fn calls_keep_every_promise() {
    check_seeds(|seed| format!("{:#?}", Plan::new(seed)), world::run, CALL_OUTCOMES);
}

#[test]
fn searches_keep_every_promise() {
    check_seeds(|seed| format!("{:#?}", search::Plan::new(seed)), search::run, search::OUTCOMES);
}

#[test]
fn a_seed_does_the_same_each_time() {
    for seed in 0..12 {
        assert_eq!(run(seed, world::run), run(seed, world::run), "seed {seed}");
    }
    for seed in 0..DEFAULT_SEEDS {
        assert_eq!(run(seed, search::run), run(seed, search::run), "seed {seed}");
    }
}

fn check_seeds<F: Future<Output = Report>>(
    plan: fn(u64) -> String,
    world: fn(u64) -> F,
    outcomes: &[&str],
) {
    let number = |name| env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    if let Some(seed) = number("SEED") {
        println!("{}", plan(seed));
        return run(seed, world).assert_clean();
    }
    let (started, seconds) = (Instant::now(), number("SEED_SECONDS"));
    let seeds = number("SEEDS").unwrap_or(if seconds.is_some() { u64::MAX } else { DEFAULT_SEEDS });
    let (next_seed, total) = (AtomicU64::new(0), Mutex::new(Report::default()));
    let work = || {
        while seconds.is_none_or(|seconds| started.elapsed().as_secs() < seconds) {
            let seed = next_seed.fetch_add(1, Relaxed);
            if seed >= seeds {
                break;
            }
            let report = run(seed, world);
            total.lock().unwrap().add(report);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let total = total.into_inner().unwrap();
    total.assert_clean();
    for outcome in outcomes.iter().filter(|_| total.seeds >= DEFAULT_SEEDS) {
        assert!(total.outcomes.contains_key(*outcome), "no seed had the outcome {outcome:?}");
    }
}

fn run<F: Future<Output = Report>>(seed: u64, world: fn(u64) -> F) -> Report {
    let ran = catch_unwind(|| {
        // The jitter of the client's back-off comes from this thread's generator.
        fastrand::seed(seed);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(world(seed))
    });
    ran.unwrap_or_else(|_| {
        let mut report = Report::for_seed(seed);
        report.violate(Violation::Panic, || "see above".to_owned());
        report
    })
}
