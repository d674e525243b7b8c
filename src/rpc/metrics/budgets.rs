//! The metrics of one budget. It counts once however many clients and servers share it, and
//! budgets with the same labels add up.

use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use metrics::{Label, counter, gauge};

use super::node_label;
use crate::breaker::{BudgetSerial, BudgetStats};
use crate::connection::Config;
use crate::util::lock;

const GAUGES: [&str; 4] = [
    "shardwire.budget.limit_bytes",
    "shardwire.budget.used_bytes",
    "shardwire.budget.peak_bytes",
    "shardwire.budget.waiters",
];

/// Those of the whole process, as its recorder is.
static OPEN: Mutex<Vec<Weak<Series>>> = Mutex::new(Vec::new());

/// One of the budgets of a [`Config`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Budget {
    Receive(BudgetSerial),
    Send,
}

pub(super) struct Series {
    config: Arc<Config>,
    budget: Budget,
    labels: [Label; 3],
    reported: Mutex<Reported>,
}

struct Reported {
    gauges: [usize; GAUGES.len()],
    trips: u64,
}

impl Series {
    /// The one that this budget has, or a new one that does not count its `old_trips`.
    pub(super) fn open(
        config: &Arc<Config>,
        budget: Budget,
        path: &str,
        old_trips: u64,
    ) -> Arc<Self> {
        let word = if budget == Budget::Send { "send" } else { "receive" };
        let labels = [
            node_label(config),
            Label::new("budget", path.to_owned()),
            Label::new("direction", word),
        ];
        let mut open = lock(&OPEN);
        open.retain(|series| series.strong_count() > 0);
        let is_it = |series: &Arc<Self>| {
            series.budget == budget && series.labels == labels && series.is_of(config)
        };
        open.iter().filter_map(Weak::upgrade).find(is_it).unwrap_or_else(|| {
            let reported = Mutex::new(Reported { gauges: Default::default(), trips: old_trips });
            let series = Arc::new(Self { config: config.clone(), budget, labels, reported });
            open.push(Arc::downgrade(&series));
            series
        })
    }

    pub(super) fn report(&self, stats: &BudgetStats) {
        let mut reported = lock(&self.reported);
        let trips = stats.trips.saturating_sub(reported.trips);
        reported.trips += trips;
        counter!("shardwire.budget.trips_total", self.labels.iter()).increment(trips);
        self.move_gauges(
            &mut reported,
            [stats.limit_bytes, stats.used_bytes, stats.peak_bytes, stats.waiters],
        );
    }

    fn move_gauges(&self, reported: &mut Reported, values: [usize; GAUGES.len()]) {
        for ((name, before), value) in GAUGES.into_iter().zip(reported.gauges).zip(values) {
            gauge!(name, self.labels.iter()).increment(value as f64 - before as f64);
        }
        reported.gauges = values;
    }

    fn is_of(&self, config: &Config) -> bool {
        match self.budget {
            Budget::Receive(_) => self.config.budget.shares_tree_with(&config.budget),
            Budget::Send => ptr::eq(self.config.shared_send_budget(), config.shared_send_budget()),
        }
    }
}

impl Drop for Series {
    fn drop(&mut self) {
        self.move_gauges(&mut lock(&self.reported), Default::default());
    }
}
