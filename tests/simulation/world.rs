//! One run: its nodes, what its judges share, and the checks at its end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use shardwire::Server;
use shardwire::testing::Network;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::fairness::Crowd;
use crate::memory::Held;
use crate::node::{self, Node, PROBE};
use crate::plan::{Flow, KIB, Kind, Plan};
use crate::report::{Report, Violation};
use crate::{faults, load};

/// How often in a run the budgets are asked whether anyone waits for them.
const SAMPLES: u32 = 300;

pub struct World {
    pub plan: Plan,
    pub network: Network,
    pub nodes: Vec<Node>,
    started: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    report: Report,
    servers: BTreeMap<usize, Server>,
    calls: u64,
    /// The calls that have run, or were said never to have.
    settled: BTreeSet<u64>,
    /// By caller and listener.
    crowds: BTreeMap<(usize, usize), Crowd>,
    everyone: Crowd,
    /// When each node last had a stream waiting for room to receive.
    waited_to_receive: BTreeMap<usize, Instant>,
    /// The same, for a handler and room to send.
    waited_to_send: BTreeMap<usize, Instant>,
}

pub async fn run(seed: u64) -> Report {
    let (plan, network) = (Plan::new(seed), Network::default());
    let nodes = plan.nodes.iter().enumerate().map(|(index, node)| Node::new(index, node, &network));
    let state = Mutex::new(State { report: Report::for_seed(seed), ..State::default() });
    let world =
        Arc::new(World { nodes: nodes.collect(), plan, network, started: Instant::now(), state });
    faults::mend(&world);
    for node in 0..world.nodes.len() {
        world.restart(node).await;
    }

    let (mut tasks, mut random) = (JoinSet::new(), Rng::with_seed(!seed));
    for flow in 0..world.plan.flows.len() {
        tasks.spawn(load::run(world.clone(), flow, random.fork()));
    }
    if world.plan.has_faults {
        tasks.spawn(faults::strike(world.clone(), random.fork()));
    }
    // The handshake takes two round trips, which on a quick link is longer than the load.
    while world.started.elapsed() < world.plan.duration + Duration::from_millis(10) {
        sleep(world.plan.duration / SAMPLES).await;
        world.sample();
    }
    tasks.shutdown().await;

    world.check_recovery().await;
    world.check_nothing_is_left().await;
    let mut state = world.state();
    // The servers hold the world.
    state.servers.clear();
    std::mem::take(&mut state.report)
}

impl World {
    pub fn count(&self, outcome: &str) {
        self.state().report.count(outcome, self.started.elapsed().as_millis() as u64);
    }

    pub fn violate(&self, violation: Violation, describe: impl FnOnce() -> String) {
        let at = self.started.elapsed();
        self.state().report.violate(violation, || format!("at {at:?}, {}", describe()));
    }

    pub fn server(&self, node: usize) -> Server {
        self.state().servers[&node].clone()
    }

    pub async fn restart(self: &Arc<Self>, node: usize) {
        let server = node::server(self, node);
        self.network.node(&self.nodes[node].name).restart(&server).await;
        self.state().servers.insert(node, server);
    }

    pub fn next_call(&self) -> u64 {
        let mut state = self.state();
        state.calls += 1;
        state.calls
    }

    /// A call has run, or is said never to have. Only one of the two may happen, and only once.
    pub fn note_run(&self, call: u64) {
        if !self.state().settled.insert(call) {
            self.violate(Violation::WrongRun, || format!("call {call}"));
        }
    }

    pub fn hold_received(&self, node: usize, bytes: usize) -> Held {
        let (gauge, bound) = (&self.nodes[node].received, self.plan.nodes[node].budget_bytes);
        let held = gauge.hold(bytes);
        if gauge.get() > bound {
            self.violate(Violation::ReceiveSideOverBound, || {
                format!("node {node} holds {} bytes that it received, against {bound}", gauge.get())
            });
        }
        held
    }

    /// Runs `visit` on the calls of the flow's connection, and then on those of the cluster.
    pub fn with_crowds<T>(&self, flow: &Flow, visit: impl FnMut(&mut Crowd) -> T) -> [T; 2] {
        let state = &mut *self.state();
        [state.crowds.entry((flow.caller, flow.listener)).or_default(), &mut state.everyone]
            .map(visit)
    }

    /// Whether something may hold room in the node's send budget for a second without moving.
    pub fn may_stand_still(&self, node: usize) -> bool {
        let sends =
            |flow: &&Flow| flow.listener == node || (flow.caller == node && flow.is_upload());
        self.plan.has_faults
            || self.plan.flows.iter().filter(sends).any(|flow| {
                let pause = flow.handler_wait * (1 + u32::from(flow.is_upload()));
                let is_slow = pause.max(flow.reader_pause) > Duration::from_millis(500);
                // Its handler reads on only when its last answer has had its turn.
                let is_slow = is_slow || (flow.caller == node && flow.answers_with_chunks());
                let has_queued = |node| self.state().waited_to_receive.contains_key(node);
                // Credit may then lie unread for 10 s.
                let is_unheard = self.may_have_stopped_reading(flow.caller, flow.listener)
                    && self.plan.links[flow.listener][flow.caller].rate < 1e6;
                is_slow
                    || is_unheard
                    || has_queued(&flow.caller)
                    || (flow.is_upload() && has_queued(&flow.listener))
            })
    }

    /// Whether a budget has had a queue, since then, that the flow's calls would stand in.
    pub fn may_have_queued(&self, flow: &Flow, since: Instant) -> bool {
        let state = self.state();
        let is_since = |last: Option<&Instant>| last.is_some_and(|&last| last >= since);
        (flow.kind != Kind::Reply && is_since(state.waited_to_receive.get(&flow.caller)))
            || (flow.sends_under_credit() && is_since(state.waited_to_receive.get(&flow.listener)))
            || (flow.is_upload() && is_since(state.waited_to_send.get(&flow.caller)))
            || (flow.needs_room_to_send() && is_since(state.waited_to_send.get(&flow.listener)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn sample(&self) {
        for node in 0..self.nodes.len() {
            let stats = self.server(node).stats();
            if stats.budgets[0].waiters > 0 {
                self.count("waited for room to receive");
                self.state().waited_to_receive.insert(node, Instant::now());
            }
            if stats.send_budget.waiters > 0 {
                self.count("waited for room to send");
                self.state().waited_to_send.insert(node, Instant::now());
            }
        }
    }

    async fn check_recovery(self: &Arc<Self>) {
        let pairs: BTreeSet<_> =
            self.plan.flows.iter().map(|flow| (flow.caller, flow.listener)).collect();
        if self.plan.has_faults {
            faults::mend(self);
            // The run may have ended in the middle of a drain.
            for node in 0..self.nodes.len() {
                self.network.node(&self.nodes[node].name).serve(&node::server(self, node));
            }
        }
        sleep(faults::RECOVERY).await;
        let (flooded, others): (Vec<_>, Vec<_>) =
            pairs.iter().partition(|pair| self.may_have_stopped_reading(pair.0, pair.1));
        for &(caller, listener) in others.iter().chain(&flooded) {
            if flooded.contains(&(caller, listener)) {
                self.wait_for_unread_requests(caller, listener).await;
            }
            let remote = self.nodes[caller].client.remote(listener);
            let mut probe = remote.call(PROBE, ()).await;
            // Each direction may have had one last fault ahead.
            for _ in (0..2).filter(|_| self.plan.has_faults) {
                probe = remote.call(PROBE, ()).await.or(probe);
            }
            if let Err(failure) = probe {
                let stats = self.server(listener).stats();
                self.violate(Violation::NoRecovery, || format!("{failure:?} {stats:?}"));
            }
        }
        let connections = self.network.connections_total();
        if !self.plan.has_faults && connections != pairs.len() as u64 {
            self.violate(Violation::LostConnection, || {
                format!("{connections} for {} pairs", pairs.len())
            });
        }
    }

    /// Whether small replies can have piled up on the connection.
    fn may_have_stopped_reading(&self, caller: usize, listener: usize) -> bool {
        let has_small_replies = self.plan.flows.iter().any(|flow| {
            (flow.caller, flow.listener) == (caller, listener)
                && (256..6 * KIB).contains(&flow.answer_bytes)
                && !flow.answers_with_chunks()
        });
        let most_calls = self.state().crowds.get(&(caller, listener)).map(|it| it.most_since(0));
        has_small_replies && most_calls.is_some_and(|calls| calls > 64)
    }

    /// A listener that has stopped reading sees the cancellations only when it has answered the
    /// requests before them. That may take a slow link minutes, in which it must keep busy.
    async fn wait_for_unread_requests(&self, caller: usize, listener: usize) {
        let (started, server) = (Instant::now(), self.server(listener));
        while server.stats().send_budget.used_bytes > 0 && started.elapsed() < 6 * faults::RECOVERY
        {
            let before = server.stats().sent_bytes_total;
            sleep(Duration::from_secs(10)).await;
            let rate = (server.stats().sent_bytes_total - before) as f64 / 10.0;
            if rate < 0.3 * self.plan.links[listener][caller].rate {
                break;
            }
        }
    }

    /// Looks before any connection is closed, which would hide what it holds, and then again.
    async fn check_nothing_is_left(&self) {
        let connection_bytes = shardwire::internals::CONNECTION_BYTES;
        let check = |most_connections: usize| {
            for (index, node) in self.nodes.iter().enumerate() {
                let (client, server) = (node.client.stats(), self.server(index).stats());
                let used = node.client.budget().used();
                let is_clean = used % connection_bytes == 0
                    && used / connection_bytes <= most_connections
                    && node.received.get() + node.unsent.get() == 0
                    && server.send_budget.used_bytes + server.send_budget.waiters == 0
                    && client.calls + server.calls == 0;
                if !is_clean {
                    self.violate(Violation::NotGivenBack, || format!("{client:?} {server:?}"));
                }
            }
        };
        sleep(faults::RECOVERY).await;
        check(2 * (self.nodes.len() - 1));
        for node in &self.nodes {
            node.client.close().await;
        }
        sleep(faults::RECOVERY).await;
        check(0);
        for node in &self.nodes {
            self.network.node(&node.name).crash().await;
        }
    }
}
