//! The simulated network itself, which other tests take at its word.

use std::io::ErrorKind;
use std::time::Duration;

use futures_util::future::join_all;
use shardwire::testing::Shape;
use shardwire::{Code, Config};
use tokio::time::{Instant, timeout};

use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

fn shaped(shape: Shape) -> Link {
    Link::shaped(service(Config::default()), Config::default(), shape)
}

#[tokio::test(start_paused = true)]
async fn a_link_carries_its_rate_from_a_modem_to_ten_gigabits() {
    for rate in [50_000, 10_000_000, 1_250_000_000] {
        let link = shaped(Shape::default().rate(rate as u64).delay(SECOND / 1000));
        link.node.connect().await.unwrap();
        let (started, length) = (Instant::now(), rate.min(20_000_000));
        let calls = (0..4).map(|_| link.node.call(BYTES, length).into_future());
        assert!(join_all(calls).await.iter().all(Result::is_ok));
        let ratio = started.elapsed().as_secs_f64() * rate as f64 / (4 * length) as f64;
        assert!((1.0..1.1).contains(&ratio), "{ratio} at {rate}");
        link.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn each_direction_has_its_own_delay_and_connections_share_the_rate() {
    let link = shaped(Shape::default());
    let second = link.network.node("client").client(Config::default()).build().unwrap();
    let nodes = [link.node.clone(), second.remote("server")];
    join_all(nodes.iter().map(|node| node.connect())).await;
    link.to_server().set_shape(Shape::default().delay(SECOND));
    link.to_client().set_shape(Shape::default().rate(1_000_000));
    let started = Instant::now();
    join_all(nodes.iter().map(|node| node.call(BYTES, 2_000_000).into_future())).await;
    assert_eq!(started.elapsed().as_secs(), 1 + 4);
    second.close().await;
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_stall_holds_one_direction_up_to_its_buffer_and_loses_nothing() {
    let link = shaped(Shape::default().buffer_bytes(10_000));
    link.node.connect().await.unwrap();
    let before = link.to_client().carried_bytes();
    link.to_client().stall();
    let mut call = link.node.call(BYTES, MIB).into_future();
    timeout(SECOND, &mut call).await.unwrap_err();
    assert_eq!(link.to_client().carried_bytes() - before, 10_000);
    link.to_client().resume();
    assert_eq!(*call.await.unwrap(), bytes(MIB));
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_frozen_node_hears_nothing_until_it_thaws() {
    let link = shaped(Shape::default());
    link.node.connect().await.unwrap();
    link.network.node("server").freeze();
    let mut call = link.node.call(BYTES, 1).into_future();
    timeout(SECOND, &mut call).await.unwrap_err();
    assert_eq!(link.server.stats().calls_total, 0);
    link.network.node("server").thaw();
    call.await.unwrap();
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_node_can_refuse_dials_and_restart() {
    let (server, mut events) = hanging(service(Config::default()));
    let mut link = Link::simulated(server, Config::default());
    let hung = tokio::spawn(link.node.call(HANG, ()).into_future());
    assert_eq!(events.recv().await, Some("started"));
    let (near, far) = (link.network.node("client"), link.network.node("server"));
    far.refuse_dials();
    assert_eq!(near.dial("server").await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    link.node.call(BYTES, 1).await.unwrap();

    far.accept_dials();
    link.server = service(Config::default()).build().unwrap();
    far.restart(&link.server).await;
    assert_eq!(hung.await.unwrap().unwrap_err().code(), Code::CONNECTION_LOST);
    link.node.call(BYTES, 1).await.unwrap();
    assert_eq!(link.server.stats().calls_total, 1);
    link.finish().await;
}
