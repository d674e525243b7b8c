//! Medians, ranges and ratios.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use crate::stacks::Stack;
use crate::suites::Workload;

/// For each workload and stack, the samples in ascending order.
pub struct Report(Vec<(Workload, BTreeMap<Stack, Vec<f64>>)>);

impl Report {
    pub fn new(workloads: &[Workload]) -> Self {
        Self(workloads.iter().map(|workload| (workload.clone(), BTreeMap::new())).collect())
    }

    pub fn add(&mut self, workload: usize, stack: Stack, sample: f64) {
        let samples = self.0[workload].1.entry(stack).or_default();
        samples.push(sample);
        samples.sort_by(f64::total_cmp);
    }

    pub fn medians(&self) -> Value {
        let by_stack = |stacks: &BTreeMap<Stack, Vec<f64>>| -> Value {
            stacks.iter().map(|(stack, samples)| (stack.name(), median(samples))).collect()
        };
        self.0.iter().map(|(workload, stacks)| (workload.name.clone(), by_stack(stacks))).collect()
    }

    /// For each workload, how many times better than tuned tonic shardwire did.
    pub fn gains(&self) -> Vec<(String, f64)> {
        let gains = self.0.iter().filter_map(|(workload, stacks)| {
            let ratio = ratio(stacks, Stack::TonicTuned)?;
            Some((
                workload.name.clone(),
                if workload.more_is_better() { ratio } else { 1.0 / ratio },
            ))
        });
        gains.collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{:<36}{:<21}{:>10}{:>23}  shardwire / stack",
            "workload", "stack", "median", "range"
        )?;
        for (workload, stacks) in &self.0 {
            let mut title = format!("{} ({})", workload.name, workload.unit);
            for (&stack, samples) in stacks {
                let range = format!("{:.1} - {:.1}", samples[0], samples[samples.len() - 1]);
                let title = std::mem::take(&mut title);
                write!(f, "{title:<36}{:<21}{:>10.1}{range:>23}", stack.name(), median(samples))?;
                if let Some(ratio) = ratio(stacks, stack).filter(|_| stack != Stack::Shardwire) {
                    write!(f, "  {ratio:>6.2}")?;
                    for &(_, target) in workload.targets.iter().filter(|(peer, _)| *peer == stack) {
                        f.write_str(&workload.verdict(ratio, target))?;
                    }
                }
                if let (Stack::TonicOverShardwire, Some(tuned)) =
                    (stack, stacks.get(&Stack::TonicTuned))
                {
                    let ratio = median(samples) / median(tuned);
                    let verdict =
                        workload.bridge_target.map(|target| workload.verdict(ratio, target));
                    write!(f, "  (it / tonic_tuned: {ratio:.2}{})", verdict.unwrap_or_default())?;
                }
                writeln!(f)?;
            }
        }
        Ok(())
    }
}

fn ratio(stacks: &BTreeMap<Stack, Vec<f64>>, peer: Stack) -> Option<f64> {
    Some(median(stacks.get(&Stack::Shardwire)?) / median(stacks.get(&peer)?))
}

fn median(sorted: &[f64]) -> f64 {
    (sorted[sorted.len() / 2] + sorted[(sorted.len() - 1) / 2]) / 2.0
}
