//! Starts the two processes of one measurement, and sets each up from within.

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use tokio::runtime::Builder;

use crate::delay::Relay;
use crate::job::{Job, Metric, Setup};
use crate::link::Link;
use crate::meter::Sample;
use crate::stacks::Stack;
use crate::suites::Workload;

pub fn measure(workload: &Workload, stack: Stack, multi_thread: bool) -> Result<Sample> {
    let program = env::current_exe()?;
    let setup = serde_json::to_string(&Setup { stack, job: workload.job, link: workload.link })?;
    let command = |role: &str| {
        let mut command = Command::new(&program);
        command.args([role, &setup]).args(multi_thread.then_some("--multi-thread"));
        // With an allocator that gives memory back at once, page faults halve tonic's speed.
        if !matches!(workload.job, Job::Once(_, Metric::PeakResident)) {
            command.env("MALLOC_TRIM_THRESHOLD_", (256 << 20).to_string());
            command.env("MALLOC_MMAP_THRESHOLD_", (32 << 20).to_string());
        }
        command
    };
    let mut server = Server(command("server").stdout(Stdio::piped()).spawn()?);
    let mut address = String::new();
    BufReader::new(server.0.stdout.take().context("no pipe")?).read_line(&mut address)?;
    let relay =
        (workload.link == Link::Delayed).then(|| Relay::start(address.trim())).transpose()?;
    let address = relay.as_ref().map_or(address.trim(), |relay| &relay.address);

    let server_process = server.0.id().to_string();
    let client =
        command("client").args([address, &server_process]).stderr(Stdio::inherit()).output()?;
    ensure!(client.status.success(), "{} failed on {}", stack.name(), workload.name);
    Ok(serde_json::from_slice(&client.stdout)?)
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

/// Runs `work` as a task, on the `core`th core alone or on two unpinned workers.
pub fn run_on<T: Send + 'static>(
    core: usize,
    multi_thread: bool,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let runtime = if multi_thread {
        Builder::new_multi_thread().worker_threads(2).enable_all().build()?
    } else {
        let cores = core_affinity::get_core_ids().unwrap_or_default();
        let core = *cores.get(core).context("the benchmark needs two cores")?;
        ensure!(core_affinity::set_for_current(core), "cannot pin to a core");
        Builder::new_current_thread().enable_all().build()?
    };
    runtime.block_on(runtime.spawn(work))?
}
