//! The real heap of a process that holds only one end, under a counting allocator.
//!
//! Each case runs in a fresh process, with its peer in another, at one and at ten times the load.
//! That is why this test has no harness.

mod cases;
mod engine;
mod peers;
mod tls;

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};

use peak_alloc::PeakAlloc;

use crate::cases::{CASES, Case, DEFAULT_LIMIT, LIMIT, Measured, PRODUCER_BYTES};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const MIB: f64 = (1 << 20) as f64;
const THREADS: usize = 2;
const MOST_EXCESS: usize = 2 << 20;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    if let [role, name, scale, address] = &arguments[..]
        && role.starts_with("as-")
    {
        rlimit::increase_nofile_limit(16_384).unwrap();
        let case = CASES.iter().find(|case| case.name == name).unwrap();
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(THREADS)
            .enable_all()
            .build()
            .unwrap();
        runtime.block_on(cases::play(
            case,
            role == "as-server",
            case.load * scale.parse::<usize>().unwrap(),
            address,
        ));
        return ExitCode::SUCCESS;
    }
    if arguments.iter().any(|argument| argument == "--list") {
        // For test runners that ask first.
        arguments.iter().all(|argument| argument != "--ignored").then(|| println!("heap: test"));
        return ExitCode::SUCCESS;
    }
    let filters = || arguments.iter().filter(|argument| !argument.starts_with('-'));
    let is_chosen =
        |case: &&Case| filters().all(|filter| format!("heap {}", case.name).contains(filter));
    if !CASES.iter().any(|case| is_chosen(&case)) {
        return ExitCode::SUCCESS;
    }

    println!("in MiB, with a budget of {}:", LIMIT as f64 / MIB);
    println!(
        "{:<20}{:>7}{:>9}{:>9}{:>9}{:>9}",
        "case", "load", "heap", "charged", "excess", "bound"
    );
    let verdicts: Vec<_> = CASES
        .iter()
        .filter(is_chosen)
        .flat_map(|case| [1, 10].map(|scale| check(case, scale)))
        .collect();
    let passed = verdicts.iter().filter(|&&passed| passed).count();
    println!("{passed} passed, {} failed", verdicts.len() - passed);
    if passed == verdicts.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// The excess is over what was charged, not over the limit, so a leak cannot hide in unused budget.
fn check(case: &Case, scale: usize) -> bool {
    let (heap, charged) = measure(case, scale);
    let load = case.load * scale;
    let bound = match case.measured {
        Measured::Server | Measured::Client => MOST_EXCESS,
        Measured::Producers => MOST_EXCESS + load * PRODUCER_BYTES,
        // Each thread may have just made an answer for which there is no room.
        Measured::BothWays(answer_bytes) => MOST_EXCESS + THREADS * answer_bytes,
        Measured::DefaultServer => DEFAULT_LIMIT,
    };
    let passed = heap <= charged + bound && charged > 1 << 17;
    let [heap, charged, bound] = [heap, charged, bound].map(|bytes| bytes as f64 / MIB);
    let verdict = if passed { "" } else { "  FAILED" };
    println!(
        "{:<20}{load:>7}{heap:>9.2}{charged:>9.2}{:>9.2}{bound:>9.2}{verdict}",
        case.name,
        heap - charged
    );
    passed
}

/// The peaks of the heap and of the budget.
fn measure(case: &Case, scale: usize) -> (usize, usize) {
    let environment = tls::environment();
    let command = |role: &str, address: &str| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([role, case.name, &scale.to_string(), address]).stderr(Stdio::inherit());
        command.envs(environment.clone());
        command
    };
    let mut server = command("as-server", "127.0.0.1:0")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let client = command("as-client", &lines.next().unwrap().unwrap()).output().unwrap();
    assert!(server.wait().unwrap().success(), "{} failed", case.name);
    assert!(client.status.success(), "{} failed", case.name);
    let report = match case.measured {
        Measured::Client => String::from_utf8(client.stdout).unwrap(),
        _ => lines.next().unwrap().unwrap(),
    };
    let (heap, charged) = report.trim().split_once(' ').unwrap();
    (heap.parse().unwrap(), charged.parse().unwrap())
}
