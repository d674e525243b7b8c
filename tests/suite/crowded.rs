//! Uploads, waiting requests and priorities, where they get in each other's way.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use shardwire::breaker::Breaker;
use shardwire::bulk::{BULK, Item, PageSink, ShardCopies};
use shardwire::testing::Shape;
use shardwire::{
    Action, Bytes, Code, Config, DuplexAction, Failure, Priority, Server, ServerBuilder,
    UploadAction,
};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::support::cluster::pinned;
use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);
const STORE: Action<Bytes, ()> = Action::new("store");
const LOAD: Action<Bytes, ()> = Action::new("load").priority(Priority::Bulk);
const APPEND: Action<Bytes, ()> = Action::new("append").priority(Priority::Urgent);
const APPENDS: DuplexAction<(), Bytes, ()> =
    DuplexAction::new("appends").priority(Priority::Urgent);
const SNAPSHOT: UploadAction<(), Bytes> = UploadAction::new("snapshot").priority(Priority::Bulk);

/// Handlers that keep their request for a while.
fn keeping(server: ServerBuilder, action: Action<Bytes, ()>, time: Duration) -> ServerBuilder {
    server.handle(action, move |data, _| async move {
        sleep(time).await;
        drop(data);
        Ok(())
    })
}

/// Handlers that keep each chunk for a while.
fn reading(
    server: ServerBuilder,
    action: UploadAction<(), Bytes>,
    time: Duration,
) -> ServerBuilder {
    server.handle_upload(action, move |(), chunks, _| {
        chunks.try_for_each(move |chunk| async move {
            sleep(time).await;
            drop(chunk);
            Ok(())
        })
    })
}

fn with_bulk(config: Config) -> ServerBuilder {
    Server::builder(config).handle(BULK, |_, _| async { Ok([Ok(())].into_iter().collect()) })
}

async fn write_page(link: &Link, length: usize) -> Result<(), Failure> {
    let mut sink = ShardCopies::new().shard(0, [link.node.clone()]);
    sink.write(&[Item::new(0, "id", bytes(length))]).await.unwrap().remove(0)
}

#[tokio::test(start_paused = true)]
async fn an_urgent_request_that_waits_is_woken_when_the_reserve_comes_free() {
    let server = keeping(Server::builder(with_budget(16 * MIB)), APPEND, SECOND / 100);
    let link = Link::simulated(keeping(server, LOAD, 100 * SECOND), Config::default());
    let load = |_| link.node.call(LOAD, bytes(MIB - 4000)).timeout(900 * SECOND).into_future();
    let _loads: JoinSet<_> = (0..12).map(load).collect();
    sleep(SECOND).await;
    let started = Instant::now();
    let append = |_| link.node.call(APPEND, bytes(1200 * KIB)).queue_request().into_future();
    let outcomes = join_all((0..2).map(append)).await;
    assert!(started.elapsed() < SECOND, "{:?}: {outcomes:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn an_urgent_chunk_that_waits_is_woken_when_the_reserve_comes_free() {
    let server = Server::builder(with_budget(16 * MIB)).handle_duplex(
        APPENDS,
        |(), mut chunks, mut acks, _| async move {
            while let Some(chunk) = chunks.try_next().await? {
                sleep(SECOND / 100).await;
                drop(chunk);
                acks.send(()).await?;
            }
            Ok(())
        },
    );
    let link = Link::simulated(keeping(server, LOAD, 100 * SECOND), Config::default());
    let load = |_| link.node.call(LOAD, bytes(MIB - 4000)).timeout(900 * SECOND).into_future();
    let _loads: JoinSet<_> = (0..12).map(load).collect();
    sleep(SECOND).await;
    let started = Instant::now();
    let append = async |_| {
        let (mut sink, acks) = link.node.duplex(APPENDS, ()).await?;
        sink.send(bytes(1200 * KIB)).await?;
        sink.end();
        acks.reply().await
    };
    let outcomes = join_all((0..2).map(append)).await;
    assert!(started.elapsed() < SECOND, "{:?}: {outcomes:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_waits_for_credit_survives_a_reader_in_a_task_of_its_own() {
    const SUM: DuplexAction<(), Bytes, (), Bytes> = DuplexAction::new("sum");
    let server =
        Server::builder(Config::default()).handle_duplex(SUM, |(), chunks, _, _| async move {
            tokio::spawn(chunks.count());
            sleep(SECOND).await;
            Ok(bytes(300 * KIB))
        });
    let shape = Shape::default().delay(SECOND / 1000);
    let link = Link::shaped(server, Config::default(), shape);
    let (_sink, answers) = link.node.duplex(SUM, ()).await.unwrap();
    assert_eq!(answers.reply().await.map(|reply| reply.len()), Ok(300 * KIB));
}

#[tokio::test(start_paused = true)]
async fn a_large_request_is_not_overtaken_for_ever_if_its_room_takes_over_ten_seconds() {
    let head = Arc::new(Mutex::new(()));
    let server = Server::builder(with_budget(16 * MIB)).handle(STORE, move |data: Bytes, _| {
        let head = head.clone();
        async move {
            let _head = head.lock().await;
            sleep(Duration::from_secs_f64(data.len() as f64 / (MIB / 2) as f64)).await;
            Ok(())
        }
    });
    let link = Link::simulated(server, Config::default());
    let write = |_| {
        let node = link.node.clone();
        async move {
            loop {
                node.call(STORE, bytes(MIB)).timeout(600 * SECOND).queue_request().await.unwrap();
            }
        }
    };
    let _writers: JoinSet<()> = (0..24).map(write).collect();
    sleep(48 * SECOND).await;
    link.node.call(STORE, bytes(7 * MIB)).timeout(600 * SECOND).queue_request().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_heads_of_waiting_requests_leave_room_for_one_of_their_bodies() {
    let mut passed = Vec::new();
    for (count, header, body) in [(700, 16 * KIB, MIB), (400, 0, 14 * MIB), (100, 0, 15 * MIB)] {
        let server = keeping(Server::builder(with_budget(16 * MIB)), LOAD, Duration::ZERO);
        let link = Link::shaped(server, Config::default(), Shape::default().delay(SECOND / 1000));
        // The node is full for a second, and then has nothing else to do.
        link.node.connect().await.unwrap();
        let held = link.server.budget().try_reserve(if header > 0 { 0 } else { 2 * MIB }).unwrap();
        let load =
            |_| link.node.call(LOAD, bytes(body)).header("token", bytes(header)).into_future();
        let loads: JoinSet<_> = (0..count).map(load).collect();
        sleep(SECOND).await;
        drop(held);
        let outcomes = loads.join_all().await;
        let timed_out = |outcome: &&Result<_, Failure>| {
            outcome.as_ref().is_err_and(|failure| failure.code() == Code::TIMED_OUT)
        };
        passed.push((count, outcomes.iter().filter(timed_out).count()));
    }
    assert!(passed.iter().all(|&(_, timed_out)| timed_out == 0), "(calls, timed out): {passed:?}");
}

#[tokio::test(start_paused = true)]
async fn a_small_urgent_call_passes_wherever_a_normal_one_does() {
    const BEAT: Action<(), ()> = Action::new("beat").priority(Priority::Urgent);
    let server = service(with_budget(16 * MIB)).handle(BEAT, |(), _| async { Ok(()) });
    let server = keeping(keeping(server, APPEND, 30 * SECOND), STORE, 30 * SECOND);
    let link = Link::simulated(server, Config::default());
    let mut kept = JoinSet::new();
    kept.spawn(link.node.call(APPEND, bytes(2 * MIB)).into_future());
    sleep(SECOND).await;
    for length in [vec![MIB; 14], vec![20 * KIB; 16]].concat() {
        kept.spawn(link.node.call(STORE, bytes(length)).into_future());
        settle().await;
    }
    link.node.call(ECHO, bytes(100)).await.expect("a normal call");
    link.node.call(BEAT, ()).await.expect("an urgent call");
}

#[tokio::test(start_paused = true)]
async fn sending_from_a_quiet_source_ends_when_the_call_does() {
    let link = Link::simulated(service(Config::default()), Config::default());
    let mut upload = link.node.upload(PUT, ()).timeout(SECOND).await.unwrap();
    let (_writer, pipe) = tokio::io::duplex(KIB);
    let by_reader = timeout(7200 * SECOND, upload.send_reader(pipe)).await;
    let mut upload = link.node.upload(PUT, ()).await.unwrap();
    link.to_server().cut();
    let by_stream = timeout(7200 * SECOND, upload.send_all(stream::pending())).await;
    assert_eq!(by_reader.unwrap().unwrap_err().code(), Code::TIMED_OUT);
    assert_eq!(by_stream.unwrap().unwrap_err().code(), Code::CONNECTION_LOST);
}

#[tokio::test(start_paused = true)]
async fn another_tenants_traffic_does_not_undo_the_priorities() {
    let mut waits = Vec::new();
    for other_is_busy in [false, true] {
        let root = Breaker::new(256 * MIB);
        let (a, b) = (root.child("a", 4 * MIB), root.child("b", 4 * MIB));
        let server = Server::builder(Config::default().budget(root))
            .charge_to(move |call| Some(if call.header("b").is_some() { &b } else { &a }.clone()));
        let server = keeping(keeping(server, LOAD, SECOND / 2), STORE, Duration::ZERO);
        let link = Link::simulated(server, Config::default());
        let load = |_| link.node.call(LOAD, bytes(900 * KIB)).into_future();
        let mut loads: JoinSet<_> = (0..100).map(load).collect();
        sleep(SECOND / 10).await;
        if other_is_busy {
            loads.spawn(link.node.call(LOAD, bytes(10 * KIB)).header("b", "").into_future());
        }
        sleep(SECOND / 10).await;
        let started = Instant::now();
        link.node.call(STORE, bytes(900 * KIB)).queue_request().await.unwrap();
        waits.push(started.elapsed());
    }
    assert!(waits[1] < waits[0] + SECOND, "alone, and after one call of another: {waits:?}");
}

#[tokio::test(start_paused = true)]
async fn a_bulk_page_that_is_arriving_is_not_failed_by_the_credit_timeout() {
    for version in [3, 4] {
        let server = with_bulk(pinned(version).credit_timeout(5 * SECOND));
        let link = Link::shaped(server, Config::default(), Shape::default().rate(1_000_000));
        assert_eq!(write_page(&link, 8 * MIB).await, Ok(()), "version {version}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_until_its_deadline_whatever_the_credit_timeout() {
    let client = Config::default().credit_timeout(5 * SECOND);
    let link = Link::simulated(service(with_budget(4 * MIB)), client);
    let held = link.server.budget().try_reserve(3 * MIB).unwrap();
    let call = tokio::spawn(link.node.call(ECHO, bytes(MIB)).queue_request().into_future());
    sleep(8 * SECOND).await;
    drop(held);
    assert_eq!(call.await.unwrap().map(drop), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_bulk_page_that_fits_passes_beside_what_the_application_keeps() {
    for (version, length) in [(3, 7 * MIB), (4, 9 * MIB), (4, 7 * MIB)] {
        let server = with_bulk(pinned(version).budget(Breaker::new(16 * MIB)));
        let link = Link::simulated(server, Config::default());
        let _cache = link.server.budget().try_reserve(6 * MIB).unwrap();
        assert_eq!(write_page(&link, length).await, Ok(()), "{length} at version {version}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_urgent_chunk_does_not_wait_for_the_send_queue_that_bulk_uploads_have_filled() {
    let server = Server::builder(with_budget(1024 * MIB))
        .handle_upload(SNAPSHOT, |(), chunks, _| chunks.try_for_each(|_| async { Ok(()) }))
        .handle_duplex(APPENDS, |(), chunks, mut acks, _| async move {
            acks.send_all(chunks.map_ok(drop)).await
        });
    let link = Link::shaped(server, Config::default(), Shape::default().rate(10_000_000));
    let (mut sink, mut acks) = link.node.duplex(APPENDS, ()).await.unwrap();
    // A second stream of the same action, as a second consensus group has.
    let (mut other, _other_acks) = link.node.duplex(APPENDS, ()).await.unwrap();
    other.send(bytes(100)).await.unwrap();
    let upload = |_| {
        let call = link.node.upload(SNAPSHOT, ());
        async move { call.await?.send_all(stream::repeat(Ok(bytes(4 * MIB)))).await }
    };
    let _uploads: JoinSet<Result<(), Failure>> = (0..16).map(upload).collect();
    let mut times = Vec::new();
    for _ in 0..20 {
        sleep(SECOND / 4).await;
        let started = Instant::now();
        let sent = timeout(30 * SECOND, sink.send(bytes(100))).await;
        sent.unwrap_or_else(|_| panic!("`send` is stuck for 30 s, after {times:?} ms")).unwrap();
        acks.try_next().await.unwrap();
        times.push(started.elapsed().as_millis());
    }
    assert!(times.iter().all(|&time| time < 200), "{times:?} ms");
}

#[tokio::test(start_paused = true)]
async fn the_failure_of_a_send_never_says_that_an_upload_which_ran_never_did() {
    let link = Link::simulated(service(Config::default()), Config::default());
    let absent = shardwire::StreamAction::<(), Bytes>::new("absent");
    let source = link.node.stream(absent, ()).await.unwrap().into_reader();
    let mut upload = link.node.upload(PUT, ()).await.unwrap();
    upload.send(bytes(10)).await.unwrap();
    assert!(!upload.send_reader(source).await.unwrap_err().never_ran());
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_body_was_granted_but_not_sent_never_ran() {
    let server = keeping(Server::builder(Config::default()), LOAD, Duration::ZERO);
    let link = Link::shaped(server, Config::default(), Shape::default().rate(1_000_000));
    let load = |_| link.node.call(LOAD, bytes(4 * MIB)).timeout(SECOND).into_future();
    let outcomes = join_all((0..10).map(load)).await;
    let never_ran = outcomes.iter().filter(|outcome| outcome.as_ref().unwrap_err().never_ran());
    assert!(never_ran.count() >= 6, "only two or three bodies had begun");
}

#[tokio::test(start_paused = true)]
async fn uploads_that_wait_their_turn_in_a_queue_that_moves_survive_a_hard_send_budget() {
    let server = Server::builder(with_budget(2 * MIB)).handle_upload(SNAPSHOT, |(), chunks, _| {
        chunks.try_for_each(|chunk| async move {
            sleep(2 * SECOND).await;
            drop(chunk);
            Ok(())
        })
    });
    let link = Link::simulated(server, Config::default().send_budget(Breaker::new(4 * MIB)));
    let put = async |_| {
        let mut upload = link.node.upload(SNAPSHOT, ()).await?;
        upload.send_reader(&bytes(MIB)[..]).await?;
        upload.finish().await
    };
    let failures =
        Vec::from_iter(join_all((0..30).map(put)).await.into_iter().flat_map(Result::err));
    assert!(failures.is_empty(), "{} of 30: {}", failures.len(), failures[0]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_stuck_in_one_tenant_does_not_put_bulk_before_normal_in_another() {
    let mut waits = Vec::new();
    for one_is_stuck in [false, true] {
        let root = Breaker::new(256 * MIB);
        let (a, b) = (root.child("a", 4 * MIB), root.child("b", 4 * MIB));
        let _held = b.try_reserve(3500 * KIB).unwrap();
        let server = Server::builder(Config::default().budget(root))
            .charge_to(move |call| Some(if call.header("b").is_some() { &b } else { &a }.clone()));
        let server = keeping(keeping(server, LOAD, SECOND / 2), STORE, Duration::ZERO);
        let link = Link::simulated(server, Config::default());
        let mut tasks = JoinSet::new();
        if one_is_stuck {
            let call = link.node.call(LOAD, bytes(MIB)).header("b", "").into_future();
            tasks.spawn(async { drop(call.await) });
        }
        sleep(SECOND / 10).await;
        for _ in 0..2000 {
            link.node.call(STORE, bytes(5 * KIB)).queue_request().await.unwrap();
        }
        for _ in 0..8 {
            let node = link.node.clone();
            tasks.spawn(async move {
                loop {
                    node.call(LOAD, bytes(900 * KIB)).await.unwrap();
                }
            });
        }
        sleep(SECOND).await;
        let started = Instant::now();
        let outcome = link.node.call(STORE, bytes(900 * KIB)).queue_request().await;
        waits.push((started.elapsed(), outcome.map(drop).map_err(|failure| failure.code())));
    }
    assert!(waits[1].0 < waits[0].0 + 2 * SECOND, "without and with: {waits:?}");
}

#[tokio::test(start_paused = true)]
async fn a_request_that_cannot_fit_does_not_stall_streams_while_small_calls_end() {
    let server = reading(Server::builder(with_budget(16 * MIB)), SNAPSHOT, Duration::ZERO);
    let server = keeping(server, LOAD, Duration::ZERO).handle(STORE, |data: Bytes, _| async move {
        sleep(SECOND / 2 * data.len() as u32).await;
        Ok(())
    });
    let link = Link::simulated(server, Config::default());
    let _cache = link.server.budget().try_reserve(3 * MIB).unwrap();
    let mut calls: JoinSet<_> =
        (0..110).map(|n| link.node.call(STORE, bytes(n)).into_future()).collect();
    calls.spawn(link.node.call(LOAD, bytes(13 * MIB)).into_future());
    sleep(SECOND / 10).await;
    let started = Instant::now();
    let mut upload = link.node.upload(SNAPSHOT, ()).await.unwrap();
    upload.send_reader(&bytes(2 * MIB)[..]).await.unwrap();
    upload.finish().await.unwrap();
    assert!(started.elapsed() < 11 * SECOND, "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn bulk_requests_beside_what_the_application_keeps_pass_at_more_than_one_a_second() {
    let mut seen = Vec::new();
    for kept in [11 * MIB, 12 * MIB, 14 * MIB] {
        let server = keeping(Server::builder(with_budget(16 * MIB)), LOAD, Duration::ZERO);
        let link = Link::simulated(server, Config::default());
        let _cache = link.server.budget().try_reserve(kept).unwrap();
        let started = Instant::now();
        let load = |_| link.node.call(LOAD, bytes(8 * KIB)).into_future();
        let failed = join_all((0..100).map(load)).await.iter().filter(|it| it.is_err()).count();
        seen.push((kept / MIB, failed, started.elapsed()));
    }
    assert!(seen.iter().all(|it| it.1 == 0), "(MiB kept, failed of 100, time): {seen:?}");
}

#[tokio::test(start_paused = true)]
async fn urgent_chunks_in_a_line_that_moves_through_the_reserve_do_not_trip() {
    let urgent = SNAPSHOT.priority(Priority::Urgent);
    let server = reading(Server::builder(with_budget(16 * MIB)), urgent, SECOND);
    let link = Link::simulated(server, Config::default());
    let _held = link.server.budget().try_reserve(12 * MIB).unwrap();
    let put = async |_| {
        let mut upload = link.node.upload(urgent, ()).await?;
        upload.send(bytes(1200 * KIB)).await?;
        upload.finish().await
    };
    let failures =
        Vec::from_iter(join_all((0..20).map(put)).await.into_iter().flat_map(Result::err));
    assert!(failures.is_empty(), "{} of 20: {}", failures.len(), failures[0]);
}

#[tokio::test(start_paused = true)]
async fn a_first_chunk_that_is_arriving_is_not_failed_by_the_credit_timeout() {
    let server = reading(Server::builder(Config::default()), SNAPSHOT, Duration::ZERO);
    let client = Config::default().credit_timeout(5 * SECOND);
    let link = Link::shaped(server, client, Shape::default().rate(1_000_000));
    let upload = link.node.upload(SNAPSHOT, ()).first_chunk(bytes(8 * MIB)).await.unwrap();
    upload.finish().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_child_budget_keeps_the_streams_of_a_slow_node_from_starving_those_of_others() {
    let link = Link::simulated(service(Config::default()), with_budget(16 * MIB));
    link.to_client().set_shape(Shape::default().rate(1_000_000));
    let quick = service(Config::default()).build().unwrap();
    link.network.node("quick").serve(&quick);
    let [for_slow, for_quick] = ["slow", "quick"].map(|it| link.client.budget().child(it, 4 * MIB));
    let read = |node: &shardwire::Remote, budget: &Breaker, sizes: Vec<usize>| {
        let opening = node.stream(CHUNKS, sizes).budget(budget);
        async { opening.await?.try_fold(0, async |count, _| Ok::<_, Failure>(count + 1)).await }
    };
    let slow =
        Vec::from_iter((0..11).map(|_| tokio::spawn(read(&link.node, &for_slow, vec![MIB; 3]))));
    sleep(SECOND).await;
    let from_quick = read(&link.client.remote("quick"), &for_quick, vec![2 * MIB; 3]);
    assert_eq!(timeout(SECOND / 2, from_quick).await.unwrap().unwrap(), 3);
    for count in join_all(slow).await {
        assert_eq!(count.unwrap().unwrap(), 3);
    }
}
