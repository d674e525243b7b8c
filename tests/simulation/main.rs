//! Connections and budgets under a seeded scheduler and a simulated clock.
//!
//! `SEEDS=100000` runs that many, and `SEED=7` replays one.

mod channel;
mod plan;
mod world;

use std::env;
use std::panic::catch_unwind;

use crate::world::{Tally, World};

#[test]
fn every_seed_keeps_every_invariant() {
    let number = |name| env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let seeds = number("SEED").map_or(0..number("SEEDS").unwrap_or(300), |seed| seed..seed + 1);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let run = |first| {
        let mut tally = Tally::default();
        for seed in seeds.clone().skip(first).step_by(threads) {
            let ran = catch_unwind(|| World::new(seed).run());
            tally.add(&ran.unwrap_or_else(|_| {
                panic!("replay this with SEED={seed} cargo test --test simulation")
            }));
        }
        tally
    };
    let mut tally = Tally::default();
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|first| scope.spawn(move || run(first))).collect();
        workers.into_iter().for_each(|worker| tally.add(&worker.join().unwrap()));
    });
    println!("{} seeds: {:?}", seeds.end - seeds.start, tally.0);
    if seeds.end - seeds.start >= 300 {
        // A simulation that no longer reaches these would pass for the wrong reason.
        for outcome in [
            "replied",
            "waited",
            "tripped",
            "cancelled",
            "CORRUPT",
            "CONNECTION_LOST",
            "TIMED_OUT",
            "OVER_BUDGET",
            "TOO_LARGE",
        ] {
            assert!(tally.0.contains_key(outcome), "no call {outcome}");
        }
    }
}
