//! Which connection makes way for another, and what that may cost.

use std::time::Duration;

use futures_util::future::join_all;
use shardwire::testing::{Network, Shape};
use shardwire::{Action, Client, Config};
use tokio::time::{Instant, sleep};

use crate::support::*;

const ESSENTIAL: Action<(), ()> = Action::new("essential").essential();

/// A budget of 1 MiB has room for this many connections.
const SEATS: usize = 32;

fn client(network: &Network, name: &str) -> Client {
    network.node(name).client(Config::default()).build().unwrap()
}

async fn connect(network: &Network, count: usize) -> Vec<Client> {
    let clients: Vec<_> = (0..count).map(|_| client(network, "idle")).collect();
    for client in &clients {
        client.remote("server").connect().await.unwrap();
    }
    clients
}

#[tokio::test(start_paused = true)]
async fn accepted_and_dialled_connections_make_way_for_each_other() {
    let config = with_budget(MIB);
    let link = Link::simulated(service(config.clone()), Config::default());
    let _accepted = connect(&link.network, SEATS).await;
    let own = link.network.node("server").client(config).build().unwrap();
    let other = service(Config::default()).build().unwrap();
    for address in (0..2 * SEATS).map(|index| index.to_string()) {
        link.network.node(&address).serve(&other);
        own.remote(address).call(BYTES, 1).await.unwrap();
    }
    link.node.call(BYTES, 1).await.unwrap();
    assert!(link.server.budget().peak() < MIB / 4 + 8 * KIB);
}

#[tokio::test(start_paused = true)]
async fn the_connection_that_was_used_longest_ago_goes_first() {
    let link = Link::simulated(service(with_budget(MIB)), Config::default());
    link.node.connect().await.unwrap();
    let idle = connect(&link.network, SEATS - 1).await;
    sleep(Duration::from_secs(2)).await;
    link.node.call(BYTES, 1).await.unwrap();
    let _newcomer = connect(&link.network, 1).await;
    settle().await;
    assert!(link.node.versions().is_some());
    assert!(idle[0].remote("server").versions().is_none());
}

/// CALL-9
#[tokio::test(start_paused = true)]
async fn new_peers_do_not_evict_each_other_at_a_full_budget() {
    let server = service(with_budget(64 * MIB)).handle(ESSENTIAL, |(), _| async { Ok(()) });
    let shape = Shape::default().delay(Duration::from_millis(5));
    let link = Link::shaped(server, Config::default(), shape);
    let _full = link.server.budget().try_reserve(63 * MIB).unwrap();
    let call = |_| client(&link.network, "new").remote("server").call(ESSENTIAL, ()).into_future();
    for end in join_all((0..30).map(call)).await {
        end.unwrap();
    }
    assert_eq!(link.network.connections_total(), 30);
}

/// CON-6
#[tokio::test(start_paused = true)]
async fn an_eviction_loses_no_reply_that_is_still_on_its_way() {
    let link = Link::simulated(service(with_budget(MIB)), Config::default());
    link.to_client().set_shape(Shape::default().rate(100_000).buffer_bytes(MIB));
    let first = tokio::spawn(link.node.call(BYTES, 500_000).into_future());
    sleep(Duration::from_millis(100)).await;
    let _others = connect(&link.network, SEATS).await;
    // This crosses with the GOODBYE, and would reset a socket that had been closed.
    let second = link.node.call(BYTES, 1).await;
    assert_eq!(*first.await.unwrap().unwrap(), bytes(500_000));
    assert_eq!(*second.unwrap(), bytes(1));
    assert_eq!(link.client.stats().connections_total, 2, "it was evicted");
}

#[tokio::test(start_paused = true)]
async fn sockets_without_a_call_do_not_hold_up_a_drain() {
    let link = Link::simulated(service(Config::default()), Config::default());
    let _silent = link.network.node("silent").dial("server").await.unwrap();
    let started = Instant::now();
    assert!(link.server.drain(Duration::from_secs(20)).await);
    assert_eq!(started.elapsed(), Duration::ZERO);

    let link = Link::simulated(service(Config::default()), Config::default());
    link.node.connect().await.unwrap();
    link.network.node("client").freeze();
    assert!(link.server.drain(Duration::from_secs(2)).await);
}

/// The limit on descriptors is the process's, so the test starts itself again in one of its own.
#[cfg(unix)]
#[tokio::test]
async fn idle_connections_give_their_descriptors_to_new_ones() {
    if std::env::var_os("OWN_PROCESS").is_none() {
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        let name = "eviction::idle_connections_give_their_descriptors_to_new_ones";
        let output = again.args(["--exact", name]).env("OWN_PROCESS", "1").output().unwrap();
        let output = String::from_utf8_lossy(&output.stdout);
        return assert!(output.contains("1 passed"), "{output}");
    }
    let link = Link::tcp(service(Config::default()), Config::default()).await;
    link.node.connect().await.unwrap();
    rlimit::Resource::NOFILE.set(64, 64).unwrap();
    let mut files: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    files.pop();
    let newcomer = Client::new(Config::default()).unwrap();
    newcomer.remote(link.node.address()).call(BYTES, 1).await.unwrap();
    assert!(link.node.versions().is_none());
}

#[tokio::test(start_paused = true)]
async fn many_evictions_lose_no_reply_that_is_still_on_its_way() {
    let link = Link::simulated(service(with_budget(MIB)), Config::default());
    let mut calls = Vec::new();
    for name in (0..SEATS).map(|index| format!("far-{index}")) {
        let shape = Shape::default().rate(50_000).buffer_bytes(MIB);
        link.network.link("server", &name).set_shape(shape);
        let node = client(&link.network, &name).remote("server");
        calls.push(tokio::spawn(node.call(BYTES, 500_000).into_future()));
        sleep(Duration::from_millis(20)).await;
    }
    let _others = connect(&link.network, 24).await;
    let ends = join_all(calls).await.into_iter().map(Result::unwrap);
    let lost: Vec<_> = ends.filter_map(Result::err).collect();
    assert!(lost.is_empty(), "{} replies lost: {}", lost.len(), lost[0]);
}

#[tokio::test(start_paused = true)]
async fn a_first_call_that_crosses_an_eviction_is_sent_again() {
    let link = Link::simulated(service(with_budget(MIB)), Config::default());
    let far = Shape::default().delay(Duration::from_millis(20));
    link.to_client().set_shape(far);
    link.to_server().set_shape(far);
    link.node.connect().await.unwrap();
    let _idle = connect(&link.network, SEATS - 1).await;
    sleep(Duration::from_secs(2)).await;
    let call = tokio::spawn(link.node.call(BYTES, 1).into_future());
    sleep(Duration::from_millis(5)).await;
    let _newcomer = connect(&link.network, 1).await;
    call.await.unwrap().unwrap();
    assert_eq!(link.client.stats().connections_total, 2, "the first one must have been evicted");
}

#[tokio::test(start_paused = true)]
async fn new_peers_do_not_evict_each_other_while_idle_connections_could_go() {
    let shape = Shape::default().delay(Duration::from_millis(5));
    let link = Link::shaped(service(with_budget(MIB)), Config::default(), shape);
    let idle = connect(&link.network, SEATS).await;
    for client in &idle {
        client.remote("server").call(BYTES, 1).await.unwrap();
    }
    sleep(Duration::from_secs(60)).await;
    let call = |_| client(&link.network, "new").remote("server").call(BYTES, 1).into_future();
    let failed: Vec<_> =
        join_all((0..24).map(call)).await.into_iter().filter_map(Result::err).collect();
    let kept = idle.iter().filter(|idle| idle.remote("server").versions().is_some()).count();
    assert!(failed.is_empty(), "{} failed, {kept} idle kept: {}", failed.len(), failed[0]);
}
