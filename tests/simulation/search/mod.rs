//! Searches on a cluster whose nodes turn slow, freeze, restart and drain.

mod engine;
mod judge;
mod plan;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{join, join_all};
use shardwire::search::{DataNode, Router};
use shardwire::testing::{Network, Shape};
use shardwire::wire::Version;
use shardwire::{Client, Code, Config, Failure, Server};
use tokio::time::{Instant, sleep, sleep_until};

use self::engine::Planned;
pub use self::plan::Plan;
use self::plan::{FaultKind, Routing};
use crate::report::{Report, Violation};

/// A simulation that no longer reaches one of these would pass for the wrong reason.
pub const OUTCOMES: &[&str] = &[
    "whole",
    "partial",
    "failed for its shards",
    "failed to reduce",
    "failed for its budget",
    "dropped",
    "a backup won",
    "an answer was not used",
    "fetched",
    "fetched past a faulty node",
    "a hit was missing",
    "a second round",
    "a second round was lost",
    "after a cursor",
    "collapsed",
    "fused",
    "a later page",
    "a snapshot was lost",
];

/// Every node denies a call without this header.
const TENANT_HEADER: &str = "tenant";

type Life = (DataNode<Planned>, Server);

struct Cluster {
    plan: Arc<Plan>,
    started: Instant,
    network: Network,
    client: Client,
    router: Option<Router>,
    /// For each node, all that it has been. A restart loses its contexts.
    lives: Vec<Mutex<Vec<Life>>>,
    report: Mutex<Report>,
}

pub async fn run(seed: u64) -> Report {
    let cluster = Cluster::new(seed);
    let Cluster { plan, client, .. } = &cluster;
    (0..plan.nodes.len()).for_each(|node| cluster.start(node));
    let faults = join_all((0..plan.nodes.len()).map(|node| cluster.strike(node)));
    let searches = async {
        join_all(plan.searches.iter().map(|search| judge::search(&cluster, search))).await;
        // Where every release can arrive, none is left to its lease.
        sleep(Duration::from_secs(1)).await;
        let stays_reachable = |kind| matches!(kind, FaultKind::Slow(_) | FaultKind::Hangs(_));
        cluster.check_no_contexts(|node| {
            plan.nodes[node].faults.iter().all(|fault| stays_reachable(fault.kind))
        });
    };
    join(faults, searches).await;

    sleep(Duration::from_secs(60)).await;
    cluster.check_no_contexts(|_| true);
    client.close().await;
    sleep(Duration::from_secs(60)).await;
    let servers = cluster.lives.iter().flat_map(|lives| lives.lock().unwrap().clone());
    let used =
        client.budget().used() + servers.map(|(_, server)| server.budget().used()).sum::<usize>();
    if used > 0 {
        cluster.violate(Violation::NotGivenBack, || format!("{used} bytes"));
    }
    for node in 0..plan.nodes.len() {
        cluster.network.node(&node.to_string()).crash().await;
    }
    cluster.report.into_inner().unwrap()
}

impl Cluster {
    fn new(seed: u64) -> Self {
        let (plan, network) = (Arc::new(Plan::new(seed)), Network::default());
        for (index, node) in plan.nodes.iter().enumerate() {
            let (name, shape) = (index.to_string(), Shape::default().delay(node.link_delay));
            network.link("coordinator", &name).set_shape(shape);
            network.link(&name, "coordinator").set_shape(shape);
        }
        // Small chunks and windows give faults a middle of the fetch to strike in.
        let config = pinned(plan.coordinator_version).chunk_bytes(16 << 10).window_bytes(32 << 10);
        Self {
            started: Instant::now(),
            client: network.node("coordinator").client(config).build().unwrap(),
            router: match plan.routing {
                Routing::InOrder => None,
                Routing::Learned => Some(Router::new()),
                Routing::HedgeAfter(delay) => {
                    Some(Router::new().hedge_after(delay).backup_share(2.0))
                }
            },
            lives: plan.nodes.iter().map(|_| Mutex::default()).collect(),
            report: Mutex::new(Report::for_seed(seed)),
            network,
            plan,
        }
    }

    fn start(&self, node: usize) {
        let data = DataNode::new(Planned::new(self.plan.clone(), node, self.started));
        let server = data.register(Server::builder(pinned(self.plan.nodes[node].version)));
        let server = server.intercept(|call| match call.header(TENANT_HEADER) {
            Some(_) => Ok(()),
            None => Err(Failure::permanent(Code::DENIED, "name a tenant")),
        });
        let server = server.build().unwrap();
        self.network.node(&node.to_string()).serve(&server);
        self.lives[node].lock().unwrap().push((data, server));
    }

    async fn strike(&self, index: usize) {
        let node = self.network.node(&index.to_string());
        for fault in &self.plan.nodes[index].faults {
            sleep_until(self.started + fault.from).await;
            match fault.kind {
                FaultKind::Slow(_) | FaultKind::Hangs(_) => continue,
                FaultKind::Frozen => node.freeze(),
                FaultKind::Crashed => node.crash().await,
                FaultKind::Draining => {
                    let server = self.lives[index].lock().unwrap().last().unwrap().1.clone();
                    server.drain(fault.until - fault.from).await;
                    node.crash().await;
                }
            }
            sleep_until(self.started + fault.until).await;
            if fault.kind == FaultKind::Frozen { node.thaw() } else { self.start(index) }
        }
    }

    fn check_no_contexts(&self, is_checked: impl Fn(usize) -> bool) {
        for node in (0..self.lives.len()).filter(|&node| is_checked(node)) {
            let open: usize =
                self.lives[node].lock().unwrap().iter().map(|(data, _)| data.open_contexts()).sum();
            if open > 0 {
                self.violate(Violation::NotGivenBack, || {
                    format!("node {node} has {open} contexts")
                });
            }
        }
    }

    fn count(&self, outcome: &str) {
        self.report.lock().unwrap().count(outcome, self.started.elapsed().as_millis() as u64);
    }

    fn violate(&self, violation: Violation, describe: impl FnOnce() -> String) {
        let at = self.started.elapsed();
        self.report.lock().unwrap().violate(violation, || format!("at {at:?}, {}", describe()));
    }
}

fn pinned(version: u32) -> Config {
    Config::default().max_version(Version::new(version).unwrap())
}
