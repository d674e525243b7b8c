//! Dialling: once for many callers, with back-off, over any byte stream.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use shardwire::{Client, Code, Config, Failure};
use tokio::io::DuplexStream;
use tokio::time::{Instant, timeout};

use crate::support::*;

#[tokio::test]
async fn many_callers_and_clones_share_one_dial_that_waits_until_it_is_needed() {
    let link = Link::tcp(service(Config::default()), Config::default()).await;
    assert_eq!((link.client.stats().connections_total, link.node.versions()), (0, None));
    let calls = (0..100)
        .map(|_| link.client.clone().remote(link.node.address()).call(BYTES, 1).into_future());
    assert!(join_all(calls).await.into_iter().all(|reply| reply.is_ok()));
    assert_eq!(link.server.stats().connections_total, 1);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn dials_back_off_and_ask_for_the_address_anew_each_time() {
    let server = service(Config::default()).build().unwrap();
    let dials = Arc::new(Mutex::new(Vec::new()));
    let (far, noted) = (server.clone(), dials.clone());
    let dial = move |address: String| {
        assert_eq!(address, "node-1:7700");
        let mut dials = noted.lock().unwrap();
        dials.push(Instant::now());
        let pipe = (dials.len() > 10).then(|| far.pipe());
        async { pipe.ok_or(io::ErrorKind::ConnectionRefused)?.await }
    };
    let client = Client::builder(Config::default()).dialer(dial).build().unwrap();
    let link = Link::new(server, client, "node-1:7700");
    for _ in 0..10 {
        let failure = link.node.call(BYTES, 1).await.unwrap_err();
        assert!(failure.never_ran());
        assert!(failure.is_temporary());
        assert!(failure.message().contains("node-1:7700"));
        assert!(link.node.is_backing_off());
    }
    link.node.call(BYTES, 1).await.unwrap();
    let pauses: Vec<_> =
        dials.lock().unwrap().windows(2).map(|pair| (pair[1] - pair[0]).as_millis()).collect();
    assert!((20..=41).contains(&pauses[0]), "{pauses:?}");
    assert!((500..=1001).contains(&pauses[9]), "{pauses:?}");
    assert!(!link.node.is_backing_off());
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_dial_is_bounded_by_the_connect_timeout_and_by_the_calls_deadline() {
    let never = |_| std::future::pending::<io::Result<DuplexStream>>();
    let node = Client::builder(Config::default()).dialer(never).build().unwrap().remote("nowhere");
    let started = Instant::now();
    let hasty = node.call(BYTES, 1).timeout(Duration::from_secs(1)).await.unwrap_err();
    assert_eq!(
        (hasty.code(), hasty.never_ran(), started.elapsed().as_secs()),
        (Code::TIMED_OUT, true, 1)
    );
    let patient = node.call(BYTES, 1).await.unwrap_err();
    assert_eq!(
        (patient.code(), patient.never_ran(), started.elapsed().as_secs()),
        (Code::UNAVAILABLE, true, 5)
    );
}

#[tokio::test]
async fn a_client_finds_a_node_that_has_restarted_on_the_same_address() {
    let mut link = Link::tcp(service(Config::default()), Config::default()).await;
    link.node.call(BYTES, 1).await.unwrap();
    link.server.abort().await;
    until("the loss is noticed", || link.node.versions().is_none()).await;
    link.server = service(Config::default()).build().unwrap();
    link.server.listen(link.node.address()).await.unwrap();
    link.node.call(BYTES, 1).await.unwrap();
    link.finish().await;
}

#[tokio::test]
async fn dropping_the_client_closes_its_connections_and_a_closed_one_makes_none() {
    let Link { server, client, node, .. } =
        Link::tcp(service(Config::default()), Config::default()).await;
    node.call(BYTES, 1).await.unwrap();
    let (address, budget) = (node.address().to_owned(), client.budget().clone());
    drop((client, node));
    assert_idle(&server).await;
    until("the client holds nothing", || budget.used() == 0).await;

    let closed = Client::new(Config::default()).unwrap();
    closed.close().await;
    assert_eq!(closed.remote(address).call(BYTES, 1).await.unwrap_err().code(), Code::CANCELLED);
}

#[cfg(unix)]
#[tokio::test]
async fn a_unix_socket_carries_calls_and_streams() {
    let folder = tempfile::tempdir().unwrap();
    let (path, server) =
        (folder.path().join("node.sock"), service(Config::default()).build().unwrap());
    server.listen_unix(&path).unwrap();
    let client = Client::new(Config::default()).unwrap();
    let link = Link::new(server, client, format!("unix:{}", path.display()));
    assert_eq!(*link.node.call(ECHO, bytes(MIB)).await.unwrap(), bytes(MIB));
    assert_eq!(*link.node.stream(CHUNKS, vec![MIB; 3]).await.unwrap().reply().await.unwrap(), 3);
    link.finish().await;
}

#[tokio::test]
async fn a_server_can_refuse_a_peer_at_the_handshake() {
    let admit = |peer: &shardwire::Peer| {
        Err(Failure::permanent(Code::DENIED, format!("{} is retired", peer.node())))
    };
    let link =
        Link::tcp(service(Config::default()).admit(admit), Config::default().node("old")).await;
    let failure = link.node.call(BYTES, 1).await.unwrap_err();
    assert_eq!(failure.code(), Code::DENIED);
    assert!(failure.never_ran());
    assert!(failure.message().ends_with("old is retired"));
    link.finish().await;
}

/// The runtime has one thread, so nothing is accepted while these connect.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_burst_of_dials_waits_in_the_listeners_queue() {
    let server = service(Config::default()).build().unwrap();
    let address = server.listen("127.0.0.1:0").await.unwrap();
    let system_limit = std::fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap();
    for _ in 0..system_limit.trim().parse::<usize>().unwrap().min(500) {
        std::net::TcpStream::connect_timeout(&address, Duration::from_secs(10)).unwrap();
    }
    server.abort().await;
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn a_call_does_not_depend_on_the_runtime_that_dialled() {
    let serving = tokio::runtime::Runtime::new().unwrap();
    let link = serving.block_on(Link::tcp(service(Config::default()), Config::default()));
    let (kept_but_idle, calling) = (runtime(), runtime());
    kept_but_idle.block_on(link.node.connect()).unwrap();
    calling.block_on(async {
        let hasty = link.node.call(BYTES, 1).timeout(Duration::from_millis(20));
        let hasty = timeout(Duration::from_secs(20), hasty).await.expect("it hangs").unwrap_err();
        assert_eq!((hasty.code(), hasty.never_ran()), (Code::TIMED_OUT, true));
        assert_eq!(*link.node.call(BYTES, 5).await.unwrap(), bytes(5));
    });
    assert_eq!(link.client.stats().connections_total, 2);
}

#[test]
fn a_dial_that_stands_still_on_one_runtime_holds_up_no_other() {
    let serving = tokio::runtime::Runtime::new().unwrap();
    let link = serving.block_on(Link::tcp(service(Config::default()), Config::default()));
    let kept_but_idle = runtime();
    assert!(kept_but_idle.block_on(async { link.node.connect().now_or_never() }).is_none());
    let call = link.node.call(BYTES, 5).timeout(Duration::from_secs(20));
    assert_eq!(*runtime().block_on(call.into_future()).unwrap(), bytes(5));
}

#[tokio::test]
async fn sockets_that_the_user_brings_get_the_same_options() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let near = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let far = listener.accept().await.unwrap().0;
    let twins = [&near, &far].map(|stream| socket2::SockRef::from(stream).try_clone().unwrap());

    let server = service(Config::default()).build().unwrap();
    server.accept(far, "far").await;
    let near = std::sync::Mutex::new(Some(near));
    let dial = move |_| std::future::ready(Ok(near.lock().unwrap().take().unwrap()));
    let client = Client::builder(Config::default()).dialer(dial).build().unwrap();
    client.remote("near").call(BYTES, 1).await.unwrap();
    for socket in twins {
        assert!(socket.tcp_nodelay().unwrap());
        #[cfg(target_os = "linux")]
        assert_eq!(socket.tcp_notsent_lowat().unwrap(), 128 << 10);
    }
}

#[test]
fn a_wait_for_the_budget_does_not_depend_on_another_runtime_that_waits_too() {
    let serving = tokio::runtime::Runtime::new().unwrap();
    let link = serving.block_on(Link::tcp(service(Config::default()), with_budget(8 * MIB)));
    serving.block_on(link.node.connect()).unwrap();
    let in_the_way = link.client.budget().try_reserve(6 * MIB).unwrap();
    let large = || link.node.call(BYTES, MIB).wait_for_room(0).into_future();
    let client = &link.client;
    let waiters = |count| until("they queue", move || client.stats().budgets[0].waiters == count);

    let kept_but_idle = runtime();
    kept_but_idle.spawn(large());
    kept_but_idle.block_on(waiters(1));
    runtime().block_on(async {
        let call = tokio::spawn(large());
        waiters(2).await;
        drop(in_the_way);
        timeout(Duration::from_secs(20), call).await.expect("it hangs").unwrap().unwrap();
    });
}

#[test]
fn calls_with_short_timeouts_get_past_a_runtime_that_stands_still() {
    let serving = tokio::runtime::Runtime::new().unwrap();
    let link = serving.block_on(Link::tcp(service(Config::default()), Config::default()));
    let (kept_but_idle, calling) = (runtime(), runtime());
    kept_but_idle.block_on(link.node.connect()).unwrap();
    let call = || link.node.call(BYTES, 1).timeout(Duration::from_millis(400));
    assert!((0..20).any(|_| calling.block_on(async { call().await }).is_ok()));
}

#[test]
fn a_call_that_moves_to_another_runtime_keeps_its_timeout() {
    let serving = tokio::runtime::Runtime::new().unwrap();
    let server = hanging(service(Config::default())).0;
    let link = serving.block_on(Link::tcp(server, Config::default()));
    let kept_but_idle = runtime();
    kept_but_idle.block_on(link.node.connect()).unwrap();
    let mut call = link.node.call(HANG, ()).timeout(Duration::from_millis(300)).into_future();
    assert!(kept_but_idle.block_on(async { (&mut call).now_or_never() }).is_none());
    let end = runtime().block_on(async { timeout(Duration::from_secs(20), call).await });
    assert_eq!(end.expect("it hangs").unwrap_err().code(), Code::TIMED_OUT);
}

#[tokio::test]
async fn an_address_that_is_a_url_is_named_as_the_cause() {
    let node = shardwire::Client::new(Config::default()).unwrap().remote("http://127.0.0.1:1");
    let failure = node.connect().await.unwrap_err().to_string();
    assert!(failure.contains("it is a URL; write the address as HOST:PORT"), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn closing_the_client_fails_a_call_that_is_still_dialling() {
    let never = |_| std::future::pending::<std::io::Result<tokio::io::DuplexStream>>();
    let client = shardwire::Client::builder(Config::default()).dialer(never).build().unwrap();
    let call = tokio::spawn(client.remote("nowhere").call(BYTES, 1).into_future());
    settle().await;
    client.close().await;
    let closed = tokio::time::Instant::now();
    assert!(call.await.unwrap().unwrap_err().never_ran());
    assert!(closed.elapsed().is_zero(), "{:?}", closed.elapsed());
}
