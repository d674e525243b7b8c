//! Three openraft nodes commit entries and send a snapshot, first alone and then beside uploads that
//! fill their links and their budgets. Links and the clock are simulated, so no figure depends on
//! the machine.

mod store;
mod transport;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{TryStreamExt, stream};
use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, SnapshotPolicy};
use shardwire::breaker::Breaker;
use shardwire::testing::{Network, Shape};
use shardwire::{Bytes, Client, Config, Failure, Priority, Server, UploadAction};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::store::{Raft, Store, Write};
use crate::transport::{AppendTimes, Peers};

type Outcome<T> = Result<T, Box<dyn Error>>;

const LINK_BYTES_PER_SECOND: u64 = 125_000_000;
const BUDGET_BYTES: usize = 16 << 20;
const ENTRY_BYTES: usize = 100_000;
/// So many are committed before the snapshot, and as many after it.
const ENTRIES: usize = 200;
const UPLOADS: usize = 32;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(10));

const LOAD: UploadAction<(), Bytes> = UploadAction::new("load").priority(Priority::Bulk);

struct Node {
    raft: Raft,
    store: Store,
    client: Client,
    server: Server,
}

/// What a run saw.
#[derive(Debug, Default)]
struct Figures {
    p99_append: Duration,
    p99_commit: Duration,
    /// How full the emptier of the leader's two links was, from 0 to 1.
    link_use: f64,
    /// For how many of the commits the second node had a queue for its budget, from 0 to 1.
    budget_full: f64,
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Outcome<()> {
    let alone = run(0).await?;
    println!("alone: {alone:.2?}");
    let loaded = run(UPLOADS).await?;
    println!("beside {UPLOADS} uploads: {loaded:.2?}");
    assert!(loaded.link_use > 0.9, "the uploads must fill the links");
    assert!(loaded.budget_full > 0.5, "the uploads must fill the budgets");
    let allowed = |alone: Duration| (5 * alone).max(Duration::from_millis(20));
    assert!(loaded.p99_append <= allowed(alone.p99_append));
    assert!(loaded.p99_commit <= allowed(alone.p99_commit));
    Ok(())
}

async fn run(uploads: usize) -> Outcome<Figures> {
    let shape = Shape::default().rate(LINK_BYTES_PER_SECOND).delay(Duration::from_micros(200));
    let (network, appends) = (Network::new(shape), AppendTimes::default());
    let mut nodes = Vec::new();
    for id in 0..3 {
        nodes.push(start(&network, id, &appends).await?);
    }
    let leader = &nodes[0].raft;
    leader.initialize(BTreeMap::from([0, 1].map(|id| (id, BasicNode::new(id))))).await?;
    leader.wait(PATIENCE).applied_index_at_least(Some(1), "the first leader").await?;
    let vote = leader.metrics().borrow_watched().vote;

    let mut load = start_uploads(&nodes, uploads);
    sleep(Duration::from_millis(200)).await;
    let carried = || ["1", "2"].map(|follower| network.link("0", follower).carried_bytes());
    let (started, carried_before) = (Instant::now(), carried());
    let (mut commits, mut queued) = (Vec::new(), 0);
    for entry in 0..2 * ENTRIES {
        if entry == ENTRIES {
            add_third_node(leader).await?;
        }
        let began = Instant::now();
        leader.client_write(Write(vec![entry as u8; ENTRY_BYTES].into())).await?;
        commits.push(began.elapsed());
        queued += usize::from(nodes[1].server.stats().budgets[0].waiters > 0);
    }
    let least_carried = (carried()[0] - carried_before[0]).min(carried()[1] - carried_before[1]);
    let rate = least_carried as f64 / started.elapsed().as_secs_f64();

    let last = leader.metrics().borrow_watched().last_log_index;
    for node in &nodes {
        let metrics = node.raft.wait(PATIENCE).applied_index_at_least(last, "all entries").await?;
        // Any election would have raised the term in this.
        assert_eq!(metrics.vote, vote, "the leader has changed");
        let state = node.store.lock().state.clone();
        let expected = (0..2 * ENTRIES).map(|entry| vec![entry as u8; ENTRY_BYTES]);
        assert!(state == Vec::from_iter(expected).concat(), "a node has other data");
        assert_eq!(node.server.stats().calls_failed_total, 0);
    }
    assert_eq!(nodes[2].store.lock().installed_bytes, Some(ENTRIES * ENTRY_BYTES));
    if let Some(ended) = load.try_join_next() {
        return Err(format!("an upload has ended: {ended:?}").into());
    }
    load.shutdown().await;
    for node in &nodes {
        node.raft.shutdown().await?;
        node.server.abort().await;
    }
    let appends = mem::take(&mut *appends.lock().expect("nothing panics with the lock"));
    Ok(Figures {
        p99_append: p99(appends),
        budget_full: queued as f64 / commits.len() as f64,
        p99_commit: p99(commits),
        link_use: rate / LINK_BYTES_PER_SECOND as f64,
    })
}

async fn start(network: &Network, id: u64, appends: &AppendTimes) -> Outcome<Node> {
    let budget = Breaker::new(BUDGET_BYTES);
    let config = Config::default().budget(budget);
    let (place, store) = (network.node(&id.to_string()), Store::default());
    let client = place.client(config.clone()).build()?;
    // The timeouts are openraft's own: a heartbeat every 50 ms, and an election after 150 to 300.
    let settings = openraft::Config {
        // An append must cross the link within one heartbeat, which the default of 300 cannot.
        max_payload_entries: 4,
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 0,
        ..openraft::Config::default()
    };
    let peers = Peers(client.clone(), appends.clone());
    let raft =
        Raft::new(id, Arc::new(settings.validate()?), peers, store.clone(), store.clone()).await?;
    let server = transport::register(Server::builder(config), &raft)
        .handle_upload(LOAD, |(), mut chunks, _| async move {
            while let Some(_being_written) = chunks.try_next().await? {
                sleep(Duration::from_millis(18)).await;
            }
            Ok(())
        })
        .build()?;
    place.serve(&server);
    Ok(Node { raft, store, client, server })
}

/// Endless uploads in both directions between all the nodes, over the connections that raft uses.
fn start_uploads(nodes: &[Node], count: usize) -> JoinSet<Result<(), Failure>> {
    let chunk = Bytes::from(vec![0; 2_000_000]);
    let ways = [(0, 1), (0, 2), (1, 0), (2, 0), (1, 2), (2, 1)];
    let upload = |(from, to): (usize, usize)| {
        let (call, chunk) = (nodes[from].client.remote(to).upload(LOAD, ()), chunk.clone());
        async move { call.await?.send_all(stream::repeat(Ok(chunk))).await }
    };
    ways.into_iter().cycle().take(count).map(upload).collect()
}

/// The log is purged first, so the new node can only catch up by a snapshot.
async fn add_third_node(leader: &Raft) -> Outcome<()> {
    let applied = leader.metrics().borrow_watched().last_applied.ok_or("nothing is applied")?;
    leader.trigger().snapshot().await?;
    leader.wait(PATIENCE).metrics(|now| now.purged >= Some(applied), "the purge").await?;
    leader.add_learner(2, BasicNode::new(2), true).await?;
    leader.change_membership(BTreeSet::from([0, 1, 2]), false).await?;
    Ok(())
}

fn p99(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() * 99 / 100]
}
