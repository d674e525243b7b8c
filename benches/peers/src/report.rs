//! Medians, ranges and ratios.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::{Map, Value};

use crate::meter::Sample;
use crate::stacks::Stack;
use crate::suites::{Target, Workload};

pub struct Report(Vec<Results>);

struct Results {
    workload: Workload,
    values: BTreeMap<Stack, Series>,
    processor_micros: BTreeMap<Stack, Series>,
}

/// At least one number, in ascending order.
#[derive(Default)]
struct Series(Vec<f64>);

impl Report {
    pub fn new(workloads: &[Workload]) -> Self {
        let empty = |workload: &Workload| Results {
            workload: workload.clone(),
            values: BTreeMap::new(),
            processor_micros: BTreeMap::new(),
        };
        Self(workloads.iter().map(empty).collect())
    }

    pub fn add(&mut self, workload: usize, stack: Stack, sample: Sample) {
        let results = &mut self.0[workload];
        results.values.entry(stack).or_default().add(sample.value);
        if let Some(micros) = sample.processor_micros {
            results.processor_micros.entry(stack).or_default().add(micros);
        }
    }

    pub fn medians(&self) -> Value {
        let by_stack = |stacks: &BTreeMap<Stack, Series>| -> Value {
            stacks.iter().map(|(stack, series)| (stack.name(), series.median())).collect()
        };
        let mut medians = Map::new();
        for Results { workload, values, processor_micros } in &self.0 {
            medians.insert(workload.name.clone(), by_stack(values));
            if !processor_micros.is_empty() {
                medians.insert(format!("{}_cpu", workload.name), by_stack(processor_micros));
            }
        }
        medians.into()
    }

    /// For each workload, how many times better shardwire did than tuned tonic with its best codec.
    pub fn gains(&self) -> Vec<(String, f64)> {
        let gain = |results: &Results| {
            let tuned = [Stack::TonicTuned, Stack::TonicGzip, Stack::TonicZstd];
            let (_, ratio) = results.ratio_to_best(Stack::Shardwire, &tuned)?;
            let gain = if results.workload.more_is_better() { ratio } else { 1.0 / ratio };
            Some((results.workload.name.clone(), gain))
        };
        self.0.iter().filter_map(gain).collect()
    }
}

impl Results {
    /// The best of those `peers` that have run, and the ratio of `stack` to it.
    fn ratio_to_best(&self, stack: Stack, peers: &[Stack]) -> Option<(Stack, f64)> {
        let own = self.values.get(&stack)?.median();
        let ratios =
            peers.iter().filter_map(|peer| Some((*peer, own / self.values.get(peer)?.median())));
        match self.workload.more_is_better() {
            true => ratios.min_by(|a, b| a.1.total_cmp(&b.1)),
            false => ratios.max_by(|a, b| a.1.total_cmp(&b.1)),
        }
    }

    fn verdict(&self, target: &Target) -> Option<String> {
        let (peer, ratio) = self.ratio_to_best(target.stack, &target.peers)?;
        let (bound, is_met) = match self.workload.more_is_better() {
            true => ("at least", ratio >= target.ratio),
            false => ("at most", ratio <= target.ratio),
        };
        let (stack, peer) = (target.stack.name(), peer.name());
        let verdict = if is_met { "met" } else { "MISSED" };
        Some(format!("{stack} / {peer} is {ratio:.2}; target {bound} {}: {verdict}", target.ratio))
    }
}

impl Series {
    fn add(&mut self, number: f64) {
        self.0.push(number);
        self.0.sort_by(f64::total_cmp);
    }

    fn median(&self) -> f64 {
        (self.0[self.0.len() / 2] + self.0[(self.0.len() - 1) / 2]) / 2.0
    }

    fn range(&self) -> String {
        format!("{:.1} - {:.1}", self.0[0], self.0[self.0.len() - 1])
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stack, median, range, processor) = ("stack", "median", "range", "cpu µs each");
        writeln!(f, "  {stack:<21}{median:>10}{range:>23}{processor:>13}  shardwire / stack")?;
        self.0.iter().try_for_each(|results| write!(f, "{results}"))
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} ({})", self.workload.name, self.workload.unit())?;
        for (&stack, series) in &self.values {
            let (name, median, range) = (stack.name(), series.median(), series.range());
            let processor = self.processor_micros.get(&stack);
            let processor =
                processor.map_or(String::new(), |micros| format!("{:.1}", micros.median()));
            let ratio = self.ratio_to_best(Stack::Shardwire, &[stack]);
            let ratio = ratio.map_or(String::new(), |(_, ratio)| format!("{ratio:.2}"));
            writeln!(f, "  {name:<21}{median:>10.1}{range:>23}{processor:>13}{ratio:>8}")?;
        }
        let mut verdicts = self.workload.targets.iter().filter_map(|target| self.verdict(target));
        verdicts.try_for_each(|verdict| writeln!(f, "    {verdict}"))
    }
}
