//! `shardwire`: a small search node on Tantivy that shows the transport at work, and its tools.

mod arguments;
mod bookmark;
mod cluster;
mod commands;
mod document;
mod input;
mod mapping;
mod node;
mod output;
mod protocol;
mod signals;
mod stored;
mod tls;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use crate::arguments::{Arguments, Command};

const USAGE_EXIT_CODE: u8 = 2;

fn main() -> ExitCode {
    let Arguments { command, log } = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) if error.use_stderr() => {
            output::tell_usage(&error);
            return ExitCode::from(USAGE_EXIT_CODE);
        }
        Err(help_or_version) => help_or_version.exit(),
    };
    let default =
        if matches!(command, Command::Serve(_)) { LevelFilter::INFO } else { LevelFilter::WARN };
    let level = log.unwrap_or(default);
    // Tantivy tells of every commit at the info level, and of a merge that failed as a warning.
    let levels =
        Targets::new().with_default(level).with_target("tantivy", level.min(LevelFilter::WARN));
    let lines = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    tracing_subscriber::registry().with(levels).with(lines).init();
    match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) if error.is::<signals::Interrupted>() => {
            ExitCode::from(signals::INTERRUPTED_EXIT_CODE)
        }
        Err(error) => {
            output::tell("error", format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// A command runs on the main thread, where it may block on files and on standard output. The
/// connections are on the workers, and go on answering pings meanwhile.
fn run(command: Command) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(async {
        match command {
            Command::Demo(demo) => commands::demo::run(demo).await,
            Command::Serve(serve) => commands::serve::run(serve).await,
            Command::Load(load) => commands::load::run(load).await,
            Command::Search(search) => commands::search::run(*search).await,
            Command::Verify(verify) => commands::verify::run(verify).await,
            Command::Stats(stats) => commands::stats::run(stats).await,
            Command::Describe(describe) => commands::describe::run(describe).await,
            Command::Call(call) => commands::call::run(call).await,
            Command::Tap(tap) => commands::tap::run(tap).await,
        }
    });
    // A name lookup or a read of standard input may never return.
    runtime.shutdown_background();
    result
}
