//! Measures shardwire beside tonic, tarpc, Volo and plain TCP. `docs/performance.md` has the method.
//!
//! This process only conducts. Each measurement is a fresh server process and a fresh client process.

mod chart;
mod corpus;
mod delay;
mod index;
mod job;
mod link;
mod measure;
mod meter;
mod process;
mod report;
mod stacks;
mod suites;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::job::{Job, Setup};
use crate::measure::Measurement;
use crate::report::Report;
use crate::stacks::Stack;
use crate::suites::{Suite, Workload};

/// The most rounds of a workload that runs to its end, and not for a fixed time.
const SLOW_ROUNDS: u32 = 5;

#[derive(Parser)]
#[command(about)]
struct Arguments {
    /// Which workloads to run.
    #[arg(long, value_enum, default_value = "peers")]
    suite: Suite,
    /// Only the workloads whose name contains one of these.
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Only these stacks.
    #[arg(long, value_delimiter = ',')]
    stacks: Vec<Stack>,
    /// Many short rounds see more of a shared machine's moods than a few long ones.
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Use tokio's multi-thread runtime with two workers on each side, unpinned.
    #[arg(long, global = true)]
    multi_thread: bool,
    /// End with a line of `{workload: {stack: median}}`. Processor times are in `<workload>_cpu`.
    #[arg(long)]
    json: bool,
    /// Draw the ratios to tuned tonic into this SVG file.
    #[arg(long)]
    chart: Option<PathBuf>,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Server { setup: String },
    #[command(hide = true)]
    Client { setup: String, address: String, server_process: u32 },
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    match arguments.role {
        Some(Role::Server { setup }) => {
            let setup: Setup = serde_json::from_str(&setup)?;
            process::run_on(0, arguments.multi_thread, stacks::serve(setup))
        }
        Some(Role::Client { setup, address, server_process }) => {
            let setup = serde_json::from_str(&setup)?;
            let measuring = stacks::measure(Measurement { setup, address, server_process });
            let sample = process::run_on(1, arguments.multi_thread, measuring)?;
            println!("{}", serde_json::to_string(&sample)?);
            Ok(())
        }
        None => conduct(&arguments),
    }
}

fn conduct(arguments: &Arguments) -> Result<()> {
    let mut workloads = arguments.suite.workloads();
    let Arguments { only, stacks, .. } = arguments;
    workloads
        .retain(|workload| only.is_empty() || only.iter().any(|part| workload.name.contains(part)));
    for workload in &mut workloads {
        workload.stacks.retain(|stack| stacks.is_empty() || stacks.contains(stack));
    }
    let mut report = Report::new(&workloads);
    for round in 0..arguments.rounds {
        eprintln!("round {} of {}", round + 1, arguments.rounds);
        let is_due =
            |workload: &Workload| round < SLOW_ROUNDS || !matches!(workload.job, Job::Once(..));
        for (index, workload) in
            workloads.iter().enumerate().filter(|(_, workload)| is_due(workload))
        {
            // No stack always runs first.
            let order =
                workload.stacks.iter().cycle().skip(round as usize).take(workload.stacks.len());
            for &stack in order {
                report.add(
                    index,
                    stack,
                    process::measure(workload, stack, arguments.multi_thread)?,
                );
            }
        }
    }
    print!("{report}");
    if let Some(path) = &arguments.chart {
        chart::draw(path, &report.gains())?;
    }
    if arguments.json {
        println!("{}", report.medians());
    }
    Ok(())
}
