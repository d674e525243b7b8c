//! Requests that wait for room instead of being refused.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{join, join_all, pending, try_join, try_join_all};
use futures_util::{FutureExt, TryStreamExt, stream};
use shardwire::breaker::Breaker;
use shardwire::bulk::{BULK, Item, PageSink, ShardCopies};
use shardwire::frame::Kind;
use shardwire::testing::Shape;
use shardwire::{
    Action, Bytes, Code, Config, Failure, Priority, Remote, Server, ServerBuilder, UploadAction,
};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::support::cluster::pinned;
use crate::support::recorder::Recorder;
use crate::support::*;

const STORE: Action<Bytes, ()> = Action::new("store");
const GIGABIT: u64 = 125_000_000;

/// Writes one thing at a time.
struct Disk {
    bytes_per_second: f64,
    head: Mutex<()>,
    stored_bytes: AtomicUsize,
}

impl Disk {
    fn serve(bytes_per_second: usize, config: Config) -> (Arc<Self>, ServerBuilder) {
        let bytes_per_second = bytes_per_second as f64;
        let disk =
            Arc::new(Self { bytes_per_second, head: Mutex::default(), stored_bytes: 0.into() });
        let (one, other) = (disk.clone(), disk.clone());
        let server = service(config)
            .handle(STORE, move |data, _| {
                let disk = one.clone();
                async move {
                    disk.write(&data).await;
                    Ok(())
                }
            })
            .handle(BULK, move |page, _| {
                let disk = other.clone();
                async move {
                    disk.write(page.items()[0].source()).await;
                    Ok([Ok(())].into_iter().collect())
                }
            });
        (disk, server)
    }

    async fn write(&self, data: &[u8]) {
        let _head = self.head.lock().await;
        sleep(Duration::from_secs_f64(data.len() as f64 / self.bytes_per_second)).await;
        self.stored_bytes.fetch_add(data.len(), Relaxed);
    }
}

fn writers(nodes: impl IntoIterator<Item = Remote>, writes: usize) -> JoinSet<()> {
    let write = move |node: Remote| async move {
        for _ in 0..writes {
            let call = node.call(STORE, bytes(MIB)).timeout(Duration::from_secs(600));
            call.queue_request().await.unwrap();
        }
    };
    nodes.into_iter().map(write).collect()
}

/// WAIT-1, WAIT-2
#[tokio::test(start_paused = true)]
async fn a_large_request_among_writers_passes_on_its_first_try_and_nothing_is_sent_twice() {
    for (disk_rate, connections) in [(64 * MIB, 1), (64 * MIB, 24), (MIB / 2, 24)] {
        let (disk, server) = Disk::serve(disk_rate, with_budget(16 * MIB));
        let shape = Shape::default().rate(GIGABIT).delay(Duration::from_micros(200));
        let link = Link::shaped(server, Config::default(), shape);
        let dial = |_| link.network.node("client").client(Config::default()).build().unwrap();
        let clients = Vec::from_iter((0..connections).map(dial));
        let writers =
            writers(clients.iter().cycle().take(24).map(|client| client.remote("server")), 8);
        let round = Duration::from_secs_f64((24 * MIB) as f64 / disk_rate as f64);
        sleep(round).await;

        let started = Instant::now();
        let large = clients[0].remote("server").call(STORE, bytes(4 * MIB));
        large.timeout(Duration::from_secs(600)).queue_request().await.unwrap();
        assert!(started.elapsed() < round * 3 / 2, "{:?} against {round:?}", started.elapsed());
        writers.join_all().await;
        let (sent, stored) = (link.to_server().carried_bytes(), disk.stored_bytes.load(Relaxed));
        println!("sent {sent} to store {stored}");
        assert_eq!((stored, link.server.stats().calls_failed_total), ((24 * 8 + 4) * MIB, 0));
        assert!(sent as f64 <= stored as f64 * 1.02, "{sent} for {stored}");
        drop(clients);
        link.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn bulk_pages_wait_where_the_node_can_and_are_refused_by_an_older_one() {
    for (version, all_pass) in [(4, true), (3, false)] {
        let config = pinned(version).budget(shardwire::breaker::Breaker::new(16 * MIB));
        let link = Link::simulated(Disk::serve(64 * MIB, config).1, Config::default());
        let write = async |_| {
            let mut sink = ShardCopies::new().shard(0, [link.node.clone()]);
            sink.write(&[Item::new(0, "id", bytes(MIB))]).await.unwrap()[0].is_ok()
        };
        assert_eq!(join_all((0..40).map(write)).await.iter().all(|&ok| ok), all_pass);
        link.finish().await;
    }
}

/// WAIT-2, WAIT-3
#[tokio::test(start_paused = true)]
async fn a_request_waits_until_its_deadline_and_then_says_that_it_never_ran() {
    let link = Link::simulated(service(with_budget(4 * MIB)), Config::default());
    let held = link.server.budget().try_reserve(3 * MIB).unwrap();
    let echo = |seconds| {
        link.node.call(ECHO, bytes(MIB)).queue_request().timeout(Duration::from_secs(seconds))
    };
    let started = Instant::now();
    let failure = echo(45).await.unwrap_err();
    assert_eq!((failure.code(), failure.never_ran()), (Code::TIMED_OUT, true));
    assert!(failure.message().contains("waited for room"), "{failure}");
    assert_eq!(started.elapsed().as_secs(), 45);
    assert!(link.to_server().carried_bytes() < 2000);

    let release = async {
        sleep(Duration::from_secs(33)).await;
        drop(held);
    };
    let (reply, ()) = tokio::join!(echo(45).into_future(), release);
    assert_eq!((reply.unwrap().len(), started.elapsed().as_secs()), (MIB, 45 + 33));
    link.finish().await;
}

/// WAIT-2
#[tokio::test(start_paused = true)]
async fn what_could_never_run_is_refused_before_its_body_is_sent_and_all_else_still_fits() {
    let link = Link::simulated(service(with_budget(4 * MIB)), Config::default());
    for (action, code) in [(ECHO, Code::TOO_LARGE), (Action::new("absent"), Code::UNKNOWN_ACTION)] {
        let failure = link.node.call(action, bytes(4 * MIB)).queue_request().await.unwrap_err();
        assert_eq!((failure.code(), failure.never_ran()), (code, true));
    }
    assert!(link.to_server().carried_bytes() < 1000);
    link.node.call(ECHO, bytes(4 * MIB / 100 * 94)).queue_request().await.unwrap();
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_small_request_and_one_to_an_old_node_go_at_once() {
    for (version, length) in [(4, 4000), (3, 100_000)] {
        let link = Link::simulated(service(pinned(version)), Config::default());
        let recorder = Recorder::watch(&link.network);
        assert_eq!(
            *link.node.call(ECHO, bytes(length)).queue_request().await.unwrap(),
            bytes(length)
        );
        assert_eq!(recorder.take_kinds(), [Kind::Request, Kind::Reply]);
        link.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_on_a_slow_link_cannot_keep_the_budget_from_a_quick_one() {
    let (_, server) = Disk::serve(1024 * MIB, with_budget(16 * MIB));
    let link = Link::simulated(server, Config::default());
    link.network.link("slow", "server").set_shape(Shape::default().rate(200_000));
    let slow = link.network.node("slow").client(Config::default()).build().unwrap();
    let slow_writers = writers(vec![slow.remote("server"); 24], 1);
    sleep(Duration::from_secs(1)).await;
    let started = Instant::now();
    writers([link.node.clone()], 20).join_all().await;
    assert!(started.elapsed() < Duration::from_secs(1), "{:?}", started.elapsed());
    slow_writers.join_all().await;
    drop(slow);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_upload_whose_every_chunk_takes_all_that_is_promised_starves_no_other_call() {
    const SLUGGISH: UploadAction<(), Bytes, ()> = UploadAction::new("sluggish");
    let shape = Shape::default().rate(10_000_000);
    let server = service(with_budget(4 * MIB)).handle(STORE, |_, _| async { Ok(()) });
    // It never looks in the moment in which it is woken, and so loses each race for the room.
    let server = server.handle_upload(SLUGGISH, |(), mut chunks, _| async move {
        while chunks.try_next().now_or_never().is_none() {
            sleep(Duration::from_millis(37)).await;
        }
        Ok(())
    });
    let link = Link::shaped(server, Config::default(), shape);
    let mut upload = link.node.upload(PUT, ()).await.unwrap();
    let uploading = tokio::spawn(async move {
        upload.send_all(stream::repeat(Ok::<_, Failure>(bytes(MIB + KIB)))).await
    });
    for _ in 0..10 {
        sleep(Duration::from_millis(330)).await;
        let call = link.node.call(STORE, bytes(20 * KIB)).queue_request();
        call.timeout(Duration::from_millis(300)).await.unwrap();
        let call = link.node.upload(SLUGGISH, ()).timeout(Duration::from_millis(700));
        let mut sluggish = call.await.unwrap();
        sluggish.send(bytes(600 * KIB)).await.unwrap();
        sluggish.finish().await.unwrap();
    }
    assert!(!uploading.is_finished());
    uploading.abort();
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_chunk_that_waits_behind_its_connections_promised_requests_is_not_dropped() {
    let shape = Shape::default().rate(100_000);
    let server = service(with_budget(16 * MIB)).handle(STORE, |_, _| async { Ok(()) });
    let link = Link::shaped(server, Config::default().send_budget(Breaker::new(MIB)), shape);
    let put = async |_| {
        let mut upload = link.node.upload(PUT, ()).await?;
        upload.send(bytes(400 * KIB)).await?;
        upload.finish().await.map(|sum| *sum)
    };
    // The promised ones in turn wait for the link, behind those that were sent at once.
    let store = async |number| {
        let call = link.node.call(STORE, bytes(400 * KIB)).timeout(Duration::from_secs(300));
        if number < 8 { call.await } else { call.queue_request().await }
    };
    let all = try_join(try_join_all((0..20).map(store)), try_join_all((0..3).map(put)));
    assert_eq!(all.await.unwrap().1, [400 * KIB; 3]);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_unread_upload_gives_way_beside_newer_requests_and_those_of_another_priority() {
    const UNREAD: UploadAction<(), Bytes, ()> = UploadAction::new("unread");
    const LOAD: Action<Bytes, ()> = Action::new("load").priority(Priority::Bulk);
    let server = service(with_budget(64 * MIB))
        .handle(STORE, |_, _| async { Ok(()) })
        .handle(LOAD, |_, _| async { Ok(()) })
        .handle_upload(UNREAD, |(), chunks, _| async move {
            let _unread = chunks;
            pending().await
        });
    let shape = Shape::default().rate(2_000_000);
    let link = Link::shaped(server, Config::default().send_budget(Breaker::new(MIB)), shape);
    let _writers = writers(vec![link.node.clone(); 2], 1000);
    let _backlog =
        JoinSet::from_iter((0..50).map(|_| link.node.call(LOAD, bytes(MIB)).into_future()));
    let unread = async {
        let mut upload = link.node.upload(UNREAD, ()).await?;
        upload.send_all(stream::repeat(Ok::<_, Failure>(bytes(600 * KIB)))).await
    };
    let healthy = async {
        sleep(Duration::from_secs(3)).await;
        let mut upload = link.node.upload(PUT, ()).await?;
        upload.send(bytes(600 * KIB)).await?;
        upload.finish().await.map(|sum| *sum)
    };
    let (unread, healthy) = timeout(Duration::from_secs(20), join(unread, healthy)).await.unwrap();
    assert_eq!((unread.unwrap_err().code(), healthy.unwrap()), (Code::OVER_BUDGET, 600 * KIB));
}

/// WAIT-3
#[tokio::test(start_paused = true)]
async fn requests_that_were_waiting_when_their_node_went_are_sent_to_its_successor() {
    let mut link = Link::simulated(service(with_budget(4 * MIB)), Config::default());
    let _held = link.server.budget().try_reserve(3 * MIB).unwrap();
    let calls = (0..5).map(|_| link.node.call(ECHO, bytes(MIB)).queue_request().into_future());
    let calls = tokio::spawn(try_join_all(calls));
    sleep(Duration::from_secs(1)).await;
    link.server = Server::builder(Config::default())
        .handle(ECHO, |data, _| async { Ok(data) })
        .build()
        .unwrap();
    link.network.node("server").serve(&link.server);
    link.to_server().cut();
    assert_eq!(calls.await.unwrap().unwrap().len(), 5);
    link.finish().await;
}
