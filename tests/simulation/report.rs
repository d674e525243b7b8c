//! What came of some seeds.

use std::collections::BTreeMap;

/// A promise that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    WrongData,
    /// A call ran twice, or ran although it was said never to have.
    WrongRun,
    /// A connection ended without a fault.
    LostConnection,
    /// The same, because a healthy peer was said not to answer a ping.
    FalsePingTimeout,
    /// The same, because a healthy peer was said to send or read too slowly.
    FalseSlowPeer,
    /// A call failed, for neither a fault nor a limit with its numbers nor a short deadline.
    FailureWithoutCause,
    /// A call waited much longer than its fair share explains.
    Starvation,
    /// A search lacks a shard or a hit that a healthy copy has, or blames such a copy.
    HealthyCopyUnused,
    ReceiveSideOverBound,
    SendSideOverBound,
    /// After the load and the faults had ended, a small call failed.
    NoRecovery,
    NotGivenBack,
    Panic,
}

#[derive(Debug, Default, PartialEq)]
pub struct Report {
    seed: u64,
    pub seeds: u64,
    /// How often each outcome came about.
    pub outcomes: BTreeMap<String, u64>,
    /// A digest of when each outcome came about, to tell whether two runs were the same.
    timing: u64,
    /// The seeds that broke each promise, with the first sign of it.
    violations: BTreeMap<Violation, BTreeMap<u64, String>>,
}

impl Report {
    pub fn for_seed(seed: u64) -> Self {
        Self { seed, seeds: 1, ..Self::default() }
    }

    pub fn count(&mut self, outcome: &str, millis: u64) {
        match self.outcomes.get_mut(outcome) {
            Some(count) => *count += 1,
            None => drop(self.outcomes.insert(outcome.to_owned(), 1)),
        }
        self.timing = self.timing.wrapping_mul(31).wrapping_add(millis + outcome.len() as u64);
    }

    pub fn violate(&mut self, violation: Violation, describe: impl FnOnce() -> String) {
        self.violations.entry(violation).or_default().entry(self.seed).or_insert_with(describe);
    }

    pub fn add(&mut self, other: Self) {
        self.seeds += other.seeds;
        for (outcome, count) in other.outcomes {
            *self.outcomes.entry(outcome).or_default() += count;
        }
        for (violation, seeds) in other.violations {
            self.violations.entry(violation).or_default().extend(seeds);
        }
    }

    pub fn assert_clean(&self) {
        println!("{} seeds: {:#?}", self.seeds, self.outcomes);
        for (violation, seeds) in &self.violations {
            println!("{violation:?} in {} seeds:", seeds.len());
            seeds.iter().take(8).for_each(|(seed, sign)| println!("  SEED={seed}: {sign}"));
        }
        assert!(self.violations.is_empty(), "replay one with SEED=… cargo test --test simulation");
    }
}
