//! A clock that blames the peer runs only while the peer could have made progress.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use shardwire::frame::{Frame, FrameCodec, Kind};
use shardwire::testing::Shape;
use shardwire::{Action, Bytes, Code, Config};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep};
use tokio_util::codec::FramedRead;

use crate::support::script::{Script, data, request};
use crate::support::*;

const PATIENT: Duration = Duration::from_secs(3600);

fn slow_link(server: shardwire::ServerBuilder, rate: u64) -> Link {
    let shape = Shape::default().rate(rate).buffer_bytes(64 * KIB);
    Link::shaped(server, Config::default().call_timeout(PATIENT), shape)
}

/// CON-8
#[tokio::test(start_paused = true)]
async fn neither_side_blames_the_other_while_the_listener_has_paused_its_reading() {
    const LATE: Action<Bytes, Bytes> = Action::new("late");
    let server = service(with_budget(64 * MIB)).handle(LATE, |_, _| async {
        sleep(Duration::from_secs(2)).await;
        Ok(bytes(4000))
    });
    let link = slow_link(server, 400_000);
    // The replies take a minute, and for all that time a long request stands half-sent.
    let replies: Vec<_> =
        (0..6000).map(|_| tokio::spawn(link.node.call(LATE, bytes(0)).into_future())).collect();
    sleep(Duration::from_millis(1900)).await;
    link.node.call(LATE, bytes(2 * MIB)).await.unwrap();
    for reply in join_all(replies).await {
        reply.unwrap().unwrap();
    }
    assert_eq!(link.network.connections_total(), 1);
    link.finish().await;
}

/// CON-8, FRM-9
#[tokio::test(start_paused = true)]
async fn a_slow_and_steady_link_fails_no_call() {
    for rate in [20_000, 50_000, 70_000] {
        let link = slow_link(service(Config::default()), rate);
        let large = [(); 5].map(|()| tokio::spawn(link.node.call(ECHO, bytes(MIB)).into_future()));
        while !large.iter().all(|call| call.is_finished()) {
            link.node.call(ECHO, bytes(10)).await.unwrap();
            sleep(Duration::from_millis(300)).await;
        }
        for reply in join_all(large).await {
            reply.unwrap().unwrap();
        }
        assert_eq!(link.network.connections_total(), 1);
        link.finish().await;
    }
}

/// FRM-9. A receiver of release 0.1.0 counts only a message's own bytes.
#[tokio::test(start_paused = true)]
async fn on_a_slow_link_each_unfinished_message_keeps_the_pace_by_itself() {
    let link = slow_link(service(Config::default()), 50_000);
    let mut socket = link.network.node("old").dial("server").await.unwrap();
    socket.write_all(&script::opening([script::hello_with(3, 256 << 10, 4)])).await.unwrap();
    sleep(Duration::from_millis(100)).await;
    let sizes = [MIB; 4].into_iter().chain([3000; 300]).chain([7000; 300]);
    let requests = sizes.zip(1..).map(|(size, call)| request(call, "bytes", None, &size));
    socket.write_all(&script::opening(requests)[8..]).await.unwrap();

    let mut frames = FramedRead::new(socket, FrameCodec::new(MIB));
    let (mut owed, mut finished) = (BTreeMap::new(), 0);
    while finished < 4 {
        let frame = frames.next().await.unwrap().unwrap();
        if frame.kind() == Kind::Ping {
            let pong = script::opening([script::offset(Kind::Pong, 0, 0)]);
            frames.get_mut().write_all(&pong[8..]).await.unwrap();
        } else if (1..=4).contains(&frame.call()) {
            let (since, arrived) = owed.entry(frame.call()).or_insert((Instant::now(), 0));
            assert!(since.elapsed().as_secs() < 10, "{arrived} bytes in {:?}", since.elapsed());
            *arrived += frame.body().len();
            if *arrived >= 64 * KIB {
                (*since, *arrived) = (Instant::now(), 0);
            }
            finished += usize::from(frame.remaining() == 0);
        }
    }
}

/// FRM-9
#[test]
fn a_message_may_wait_for_its_turn_while_others_arrive_but_not_for_ever() {
    let mut script = Script::listener(Config::default());
    script.send([request(1, "waits", None, &()).with_remaining(1000)]);
    let mut calls = 1;
    while script.end.closed().is_none() {
        calls += 1;
        script
            .send([request(calls, "other", None, &bytes(200 * KIB)), data(Kind::Cancel, calls, 0)]);
        drop(script.requests());
        script.end.handler_ended();
        script.advance(4);
    }
    // Sixteen rounds of four full frames.
    assert!((82..=86).contains(&calls), "{calls}");
    script.assert_closed(Code::CONNECTION_LOST, "min_arrival_bytes");
}

/// CON-8
#[tokio::test(start_paused = true)]
async fn failures_that_arrive_restart_a_callers_write_clock() {
    const LATE: Action<Bytes, Bytes> = Action::new("late");
    let server = service(with_budget(64 * MIB)).handle(LATE, |_, _| async {
        sleep(Duration::from_secs(2)).await;
        Err(shardwire::Failure::permanent(Code::INVALID_REQUEST, "x".repeat(1000)))
    });
    let link = slow_link(server, 100_000);
    let ends: Vec<_> =
        (0..6000).map(|_| tokio::spawn(link.node.call(LATE, bytes(0)).into_future())).collect();
    sleep(Duration::from_millis(1900)).await;
    let long = link.node.call(ECHO, bytes(2 * MIB)).await.map(drop);
    let ends = join_all(ends).await.into_iter().map(|end| end.unwrap().unwrap_err());
    let lost = ends.filter(|end| end.code() == Code::CONNECTION_LOST).count();
    assert_eq!((lost, long), (0, Ok(())));
}

#[test]
fn a_late_pong_is_not_taken_for_that_of_a_later_probe() {
    let mut script = Script::caller(Config::default());
    let ping_after_quiet = |script: &mut Script<_>| {
        script.send([script::offset(Kind::Ping, 0, 0)]);
        script.sent();
        script.advance(5);
        let [ping] = &script.sent()[..] else { panic!("expected one PING") };
        Frame::new(Kind::Pong, 0, ping.body().clone())
    };
    let [first, second] = [(); 2].map(|()| ping_after_quiet(&mut script));
    script.send([first]);
    let third = ping_after_quiet(&mut script);
    script.advance(1);
    script.send([second]);
    script.advance(6);
    script.send([third]);
    assert_eq!(script.end.round_trip(script.now).as_secs(), 7);
}
