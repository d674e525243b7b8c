//! Reports a client or a server to the recorder of the `metrics` crate. `docs/production.md` lists
//! the names.

mod budgets;

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use metrics::{Label, SharedString, Unit, counter, describe_histogram, gauge, histogram};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use self::budgets::{Budget, Series};
use super::observers::{EndedCall, Observers};
use super::stats::{Counters, Stats};
use crate::connection::Config;
use crate::failure::{CODES, Code};
use crate::util::lock;

const SAMPLE_PERIOD: Duration = Duration::from_secs(1);

/// What OpenTelemetry gives a label whose true value is not known to be one of few.
const OTHER: &str = "_OTHER";

pub(super) struct Side {
    name: &'static str,
    duration: &'static str,
    sent: &'static str,
    received: &'static str,
    /// A server's peers choose their own addresses.
    names_address: bool,
}

pub(super) const SERVER: Side = Side {
    name: "server",
    duration: "rpc.server.call.duration",
    sent: "shardwire.server.call.sent_bytes_total",
    received: "shardwire.server.call.received_bytes_total",
    names_address: false,
};

pub(super) const CLIENT: Side = Side {
    name: "client",
    duration: "rpc.client.call.duration",
    sent: "shardwire.client.call.sent_bytes_total",
    received: "shardwire.client.call.received_bytes_total",
    names_address: true,
};

pub(super) fn observe(observers: &mut Observers, config: &Config, side: &'static Side) {
    if config.exports_metrics {
        describe_histogram!(side.duration, Unit::Seconds, "How long calls took");
        let node = node_label(config);
        observers.add(move |call| record(side, &node, call));
    }
}

fn record(side: &Side, node: &Label, call: &EndedCall<'_>) {
    let owned = |text: &str| SharedString::from(Arc::<str>::from(text));
    let method = if call.action.is_empty() { OTHER.into() } else { owned(call.action) };
    let mut labels = Vec::with_capacity(6);
    labels.extend([Label::new("rpc.system.name", "shardwire"), Label::new("rpc.method", method)]);
    labels.push(node.clone());
    labels.extend(side.names_address.then(|| Label::new("server.address", owned(call.address))));
    counter!(side.sent, labels.iter()).increment(call.sent_bytes);
    counter!(side.received, labels.iter()).increment(call.received_bytes);
    let error = call.outcome.err().map(|failure| name_of(failure.code()));
    labels.push(Label::new("rpc.response.status_code", error.unwrap_or("OK")));
    labels.extend(error.map(|name| Label::new("error.type", name)));
    histogram!(side.duration, labels).record(call.duration);
}

/// A peer can send any number as a code, so only the built-in ones are labels.
fn name_of(code: Code) -> &'static str {
    match CODES.iter().find(|(known, ..)| *known == code) {
        Some((_, name, _)) => name,
        None if (Code::application(0)..=Code::application(u16::MAX)).contains(&code) => {
            "APPLICATION"
        }
        None => OTHER,
    }
}

fn node_label(config: &Config) -> Label {
    Label::new("shardwire.node", Arc::<str>::from(config.node.as_str()))
}

/// Reports the counters and budgets of one client or server, since a recorder cannot ask for them.
pub(super) struct Sampler(Option<Arc<Shared>>);

struct Shared {
    state: Mutex<State>,
    task: Mutex<Option<AbortOnDropHandle<()>>>,
}

struct State {
    side: &'static Side,
    node: Label,
    config: Arc<Config>,
    counters: Arc<Counters>,
    /// What was last reported.
    counts: BTreeMap<&'static str, u64>,
    budgets: BTreeMap<Budget, Arc<Series>>,
}

impl Sampler {
    pub(super) fn new(config: &Arc<Config>, counters: &Arc<Counters>, side: &'static Side) -> Self {
        let (node, config, counters) = (node_label(config), config.clone(), counters.clone());
        let (is_wanted, counts, budgets) =
            (config.exports_metrics, BTreeMap::new(), BTreeMap::new());
        let state = Mutex::new(State { side, node, config, counters, counts, budgets });
        let sampler = Self(is_wanted.then(|| Arc::new(Shared { state, task: Mutex::default() })));
        sampler.0.iter().for_each(|shared| lock(&shared.state).report());
        sampler.keep_running();
        sampler
    }

    /// A builder may have had no runtime for the task, and a runtime may end. So every new
    /// connection calls this again.
    pub(super) fn keep_running(&self) {
        let (Some(shared), Ok(runtime)) = (&self.0, Handle::try_current()) else { return };
        let mut task = lock(&shared.task);
        if task.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            *task = Some(AbortOnDropHandle::new(runtime.spawn(run(Arc::downgrade(shared)))));
        }
    }
}

async fn run(shared: Weak<Shared>) {
    while shared.upgrade().map(|shared| lock(&shared.state).report()).is_some() {
        tokio::time::sleep(SAMPLE_PERIOD).await;
    }
}

impl State {
    fn report(&mut self) {
        let stats = self.counters.snapshot(&self.config);
        self.report_budgets(&stats);
        stats.counters().for_each(|(name, count)| self.report_count(name, count));
    }

    /// Reports the change, so that several clients of one node add up.
    fn report_count(&mut self, name: &'static str, count: u64) {
        let before = self.counts.insert(name, count).unwrap_or(0);
        let (metric, labels) =
            (format!("shardwire.{}.{name}", self.side.name), [self.node.clone()]);
        match name.ends_with("_total") {
            true => counter!(metric, labels.iter()).increment(count - before),
            false => gauge!(metric, labels.iter()).increment(count as f64 - before as f64),
        }
    }

    fn report_budgets(&mut self, stats: &Stats) {
        let received = self.config.budget.stats_by_serial();
        let received = received.iter().map(|(serial, it)| (Budget::Receive(*serial), it));
        let is_first = self.budgets.is_empty();
        let mut known = mem::take(&mut self.budgets);
        for (key, budget) in received.chain([(Budget::Send, &stats.send_budget)]) {
            // Trips from before this was built may have been reported by one that is gone.
            let old_trips = if is_first { budget.trips } else { 0 };
            let open = || Series::open(&self.config, key, &budget.path, old_trips);
            let series = known.remove(&key).unwrap_or_else(open);
            series.report(budget);
            self.budgets.insert(key, series);
        }
    }
}

/// Reports the last counts, and takes its calls and connections out of the node's.
impl Drop for State {
    fn drop(&mut self) {
        self.report();
        let levels = self.counts.keys().copied().filter(|name| !name.ends_with("_total"));
        Vec::from_iter(levels).into_iter().for_each(|name| self.report_count(name, 0));
    }
}
