//! What Linux says that the two processes have used.

use std::time::{Duration, Instant};
use std::{fs, process};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// The result of one measurement.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    pub value: f64,
    /// The processor time of both processes for each call, search or MB.
    pub processor_micros: Option<f64>,
}

impl Sample {
    pub fn plain(value: f64) -> Self {
        Self { value, processor_micros: None }
    }
}

/// Runs on the client from when it is started.
pub struct Meter {
    server: u32,
    started: Instant,
    used: Duration,
}

impl Meter {
    pub fn start(server: u32) -> Result<Self> {
        Ok(Self { server, used: used_by_both(server)?, started: Instant::now() })
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// The rate at which so many `units` were done.
    pub fn rate(self, units: f64) -> Result<Sample> {
        let value = units / self.elapsed().as_secs_f64();
        let used = used_by_both(self.server)?.saturating_sub(self.used);
        Ok(Sample { value, processor_micros: Some(used.as_secs_f64() * 1e6 / units) })
    }
}

/// In user code and in the kernel, by all threads.
fn used_by_both(server: u32) -> Result<Duration> {
    let mut nanos = 0;
    for process in [server, process::id()] {
        for thread in fs::read_dir(format!("/proc/{process}/task"))? {
            let statistics = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanos += statistics.split(' ').next().context("no time")?.parse::<u64>()?;
        }
    }
    Ok(Duration::from_nanos(nanos))
}

pub fn peak_resident_mib() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
