//! What a client knows of a peer, and how it lets go of one.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::join_all;
use shardwire::testing::Shape;
use shardwire::{Client, Code, Config, HEALTH, Health, Remote, RemoteState};
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Keeps each state that a watcher is told of.
fn watch(node: &Remote) -> impl AsyncFn() -> Vec<RemoteState> + use<> {
    let (states, node) = (Arc::new(Mutex::new(Vec::new())), node.clone());
    let (noted, mut state) = (states.clone(), node.state());
    tokio::spawn(async move {
        loop {
            state = node.state_changed(state).await;
            noted.lock().unwrap().push(state);
        }
    });
    async move || {
        sleep(seconds(1)).await;
        std::mem::take(&mut *states.lock().unwrap())
    }
}

#[tokio::test(start_paused = true)]
async fn a_watcher_hears_of_a_dial_a_loss_and_a_drain() {
    use RemoteState::*;
    let (server, _events) = hanging(service(Config::default()));
    let link =
        Link::shaped(server, Config::default(), Shape::default().delay(Duration::from_millis(5)));
    let told = watch(&link.node);
    assert_eq!((link.node.state(), told().await), (Idle, vec![]));
    link.node.connect().await.unwrap();
    assert_eq!(told().await, [Connecting, Connected]);

    link.network.node("server").freeze();
    sleep(seconds(30)).await;
    assert_eq!(told().await, [Down]);
    link.node.connect().await.unwrap_err();
    link.node.connect().await.unwrap_err();
    assert_eq!(told().await, [Connecting, Down]);
    link.network.node("server").thaw();
    let call = tokio::spawn(link.node.call(HANG, ()).into_future());
    sleep(seconds(1)).await;
    assert_eq!(told().await, [Connected]);

    let server = link.server.clone();
    tokio::spawn(async move { server.drain(seconds(60)).await });
    assert_eq!(told().await, [Draining]);
    call.abort();
    assert_eq!(told().await, [Idle]);
}

#[tokio::test(start_paused = true)]
async fn disconnecting_fails_calls_and_dials_at_once_and_sends_nothing_again() {
    let (server, mut events) = hanging(service(Config::default()));
    let link = Link::simulated(server, Config::default().max_connection_age(seconds(2)));
    let hang = || tokio::spawn(link.node.call(HANG, ()).into_future());
    let on_old_connection = hang();
    sleep(seconds(3)).await;
    let on_new_connection = hang();
    settle().await;
    let mut unsent = link.node.stream(CHUNKS, vec![1]).await.unwrap();
    assert_eq!((link.node.calls_in_flight(), link.client.stats().connections), (3, 2));

    let began = Instant::now();
    link.node.disconnect();
    let failures = [
        on_old_connection.await.unwrap().unwrap_err(),
        on_new_connection.await.unwrap().unwrap_err(),
    ];
    for failure in failures.into_iter().chain(unsent.try_next().await.err()) {
        assert_eq!((failure.code(), failure.is_temporary()), (Code::CONNECTION_LOST, true));
    }
    assert_eq!(began.elapsed(), Duration::ZERO);
    assert_idle(&link.server).await;
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| events.try_recv().ok())).len(), 4);
    assert_eq!((link.node.state(), link.network.connections_total()), (RemoteState::Idle, 2));

    link.network.node("server").freeze();
    let dialling = hang();
    settle().await;
    let began = Instant::now();
    link.node.disconnect();
    assert!(dialling.await.unwrap().unwrap_err().never_ran());
    assert_eq!((began.elapsed(), link.node.state()), (Duration::ZERO, RemoteState::Idle));
    link.network.node("server").thaw();
    link.node.call(BYTES, 1).await.unwrap();
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_idle_connection_is_closed_but_not_one_that_has_a_call_or_has_just_had_one() {
    let (server, _events) = hanging(service(Config::default()));
    let link = Link::simulated(server, Config::default().max_idle(seconds(10)));
    link.node.call(HANG, ()).timeout(seconds(44)).await.unwrap_err();
    for _ in 0..5 {
        sleep(seconds(9)).await;
        link.node.call(BYTES, 1).await.unwrap();
    }
    assert_eq!(link.network.connections_total(), 1);
    sleep(seconds(16)).await;
    assert_eq!((link.server.stats().connections, link.node.state()), (0, RemoteState::Idle));
    link.node.call(BYTES, 1).await.unwrap();
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_old_connection_gives_way_to_a_changed_name_and_no_call_fails() {
    let [old, new] = [(); 2].map(|()| service(Config::default()).build().unwrap());
    let named = Arc::new(Mutex::new(old.clone()));
    let resolved = named.clone();
    let client = Client::builder(Config::default().max_connection_age(seconds(10)));
    let node =
        client.dialer(move |_| resolved.lock().unwrap().pipe()).build().unwrap().remote("name");
    let lasting = node.stream(CHUNKS, vec![200 * KIB; 20]).await.unwrap();
    *named.lock().unwrap() = new.clone();
    for _ in 0..150 {
        node.call(BYTES, 1).await.unwrap();
        sleep(Duration::from_millis(100)).await;
    }
    assert!((49..=51).contains(&new.stats().calls_total), "{:?}", new.stats());
    assert_eq!(*lasting.reply().await.unwrap(), 20);
    assert_idle(&old).await;
}

#[tokio::test(start_paused = true)]
async fn the_round_trip_follows_the_link_while_it_is_busy_and_grows_while_it_is_dead() {
    let delayed = |millis| Shape::default().delay(Duration::from_millis(millis));
    let link = Link::shaped(service(Config::default()), Config::default(), delayed(10));
    assert_eq!(link.node.round_trip(), None);
    link.node.connect().await.unwrap();
    assert_eq!(link.node.round_trip(), Some(Duration::from_millis(20)));
    link.to_server().set_shape(delayed(90));
    for _ in 0..15 {
        link.node.call(BYTES, 1).await.unwrap();
        link.node.round_trip();
    }
    assert_eq!(link.node.round_trip(), Some(Duration::from_millis(100)));
    link.to_server().stall();
    sleep(seconds(1)).await;
    link.node.round_trip();
    sleep(seconds(2)).await;
    assert!(link.node.round_trip().unwrap() >= seconds(2));
}

#[tokio::test(start_paused = true)]
async fn a_call_can_fail_at_once_while_its_node_is_down_and_passes_when_that_is_back() {
    let link = Link::simulated(service(Config::default()), Config::default());
    let time_to_fail = async || {
        let began = Instant::now();
        let failure = link.node.call(BYTES, 1).fail_fast().await.unwrap_err();
        assert!(failure.never_ran(), "{failure:?}");
        assert!(failure.is_temporary(), "{failure:?}");
        began.elapsed().as_secs()
    };
    link.network.node("server").freeze();
    assert_eq!(time_to_fail().await, 5);
    for _ in 0..30 {
        assert_eq!(time_to_fail().await, 0);
        sleep(seconds(1)).await;
    }
    link.network.node("server").thaw();
    sleep(seconds(10)).await;
    link.node.call(BYTES, 1).fail_fast().await.unwrap();

    // An old failure says nothing of the node now.
    link.node.disconnect();
    link.network.node("server").refuse_dials();
    time_to_fail().await;
    link.network.node("server").accept_dials();
    sleep(seconds(60)).await;
    link.node.call(BYTES, 1).fail_fast().await.unwrap();
    link.finish().await;
}

/// DSC-4
#[tokio::test(start_paused = true)]
async fn health_says_when_a_node_drains_and_is_answered_at_a_full_budget() {
    let server = service(with_budget(MIB)).before_drain(|| sleep(seconds(5)));
    let link = Link::simulated(server, Config::default());
    assert_eq!(*link.node.call(HEALTH, ()).await.unwrap(), Health::Serving);
    let budget = link.server.budget();
    let _all = Vec::from_iter(std::iter::from_fn(|| budget.try_reserve(KIB).ok()));
    link.node.call(BYTES, 1).await.unwrap_err();
    let server = link.server.clone();
    tokio::spawn(async move { server.drain(seconds(60)).await });
    settle().await;
    assert_eq!(*link.node.call(HEALTH, ()).await.unwrap(), Health::Draining);
}

#[tokio::test(start_paused = true)]
async fn fail_fast_ignores_an_hour_old_failure_for_every_call_of_a_burst() {
    let shape = Shape::default().delay(Duration::from_millis(5));
    let link = Link::shaped(service(Config::default()), Config::default(), shape);
    link.network.node("server").refuse_dials();
    link.node.connect().await.unwrap_err();
    link.network.node("server").accept_dials();
    sleep(seconds(3600)).await;
    let calls = (0..10).map(|_| link.node.call(BYTES, 1).fail_fast().into_future());
    let failed = join_all(calls).await.iter().filter(|it| it.is_err()).count();
    assert_eq!(failed, 0, "the node has been up for an hour");
}

#[tokio::test(start_paused = true)]
async fn a_watcher_hears_when_an_old_connection_with_a_call_is_retired() {
    let (server, _events) = hanging(service(Config::default()));
    let link = Link::simulated(server, Config::default().max_connection_age(seconds(1)));
    let _call = tokio::spawn(link.node.call(HANG, ()).into_future());
    settle().await;
    let node = link.node.clone();
    let watcher = tokio::spawn(async move { node.state_changed(RemoteState::Connected).await });
    sleep(seconds(3)).await;
    let state = link.node.state();
    assert!(
        state == RemoteState::Connected || watcher.is_finished(),
        "{state:?}, and nobody heard"
    );
}

#[tokio::test(start_paused = true)]
async fn a_node_that_dies_with_a_call_on_an_old_connection_is_down() {
    let (server, _events) = hanging(service(Config::default()));
    let link = Link::simulated(server, Config::default().max_connection_age(seconds(1)));
    let call = tokio::spawn(link.node.call(HANG, ()).into_future());
    sleep(seconds(2)).await;
    link.server.abort().await;
    assert_eq!(call.await.unwrap().unwrap_err().code(), Code::CONNECTION_LOST);
    assert_eq!(link.node.state(), RemoteState::Down);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_cut_off_while_it_drains_is_down() {
    let (server, _events) = hanging(service(Config::default()));
    let link = Link::simulated(server, Config::default());
    let call = tokio::spawn(link.node.call(HANG, ()).into_future());
    settle().await;
    assert!(!link.server.drain(seconds(1)).await);
    assert_eq!(call.await.unwrap().unwrap_err().code(), Code::CONNECTION_LOST);
    assert_eq!(link.node.state(), RemoteState::Down);
}

#[tokio::test(start_paused = true)]
async fn a_watcher_hears_of_a_dial_whose_dialer_panicked() {
    let client = Client::builder(Config::default()).dialer(|_| async {
        sleep(seconds(1)).await;
        panic_on_purpose()
    });
    let node = client.build().unwrap().remote("a");
    let dialling = node.clone();
    tokio::spawn(async move { dialling.connect().await });
    settle().await;
    assert_eq!(node.state(), RemoteState::Connecting);
    let began = Instant::now();
    timeout(seconds(60), node.state_changed(RemoteState::Connecting)).await.ok();
    assert!(began.elapsed() < seconds(2), "it is {:?}, and nobody heard", node.state());
}

fn panic_on_purpose() -> std::io::Result<tokio::io::DuplexStream> {
    panic!("on purpose")
}
