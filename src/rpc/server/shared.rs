//! What a server's handles, listeners and connections share.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::registry::Registry;
use super::setup::Setup;
use super::warnings::Warnings;
use crate::connection::Config;
#[cfg(feature = "metrics")]
use crate::rpc::metrics;
use crate::rpc::stats::Counters;

pub(super) struct Shared {
    pub setup: Arc<Setup>,
    pub config: Arc<Config>,
    pub counters: Arc<Counters>,
    pub registry: Registry,
    pub warnings: Warnings,
    /// Cancelled when no more connections are taken.
    pub stopping: CancellationToken,
    /// Cancelled once every caller has been told to go elsewhere.
    pub draining: CancellationToken,
    /// The listeners and the connections.
    pub tasks: TaskTracker,
    #[cfg(feature = "metrics")]
    pub sampler: metrics::Sampler,
}

impl Shared {
    pub(super) fn new(config: Config, setup: Setup) -> Self {
        let (config, counters) = (Arc::new(config), Arc::default());
        Self {
            #[cfg(feature = "metrics")]
            sampler: metrics::Sampler::new(&config, &counters, &metrics::SERVER),
            setup: Arc::new(setup),
            config,
            counters,
            registry: Registry::default(),
            warnings: Warnings::default(),
            stopping: CancellationToken::new(),
            draining: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }
}
