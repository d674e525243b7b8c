//! What a budget admits, refuses and keeps charged.

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt};
use shardwire::breaker::Breaker;
use shardwire::frame::{Flags, Kind};
use shardwire::{Action, Bytes, Client, Code, Config, Server};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use crate::support::cluster::{Cluster, all, read, run};
use crate::support::script::{hello, hello_with, offset, opening, request};
use crate::support::*;

#[tokio::test]
async fn a_result_of_40_mb_passes_through_a_budget_of_8_mib() {
    for version in [2, 3] {
        let cluster = Cluster::tcp(&[version; 3], with_budget(8 * MIB)).await;
        assert_eq!(run(cluster.search(4000), &[10_000]).await.unwrap(), all(4000));
        assert!(cluster.client.budget().peak() <= 4 * MIB);
        cluster.finish().await;
    }
}

#[tokio::test]
async fn two_hundred_fetches_of_one_large_hit_share_16_mib() {
    for version in [2, 3] {
        let cluster = Cluster::tcp(&[version], with_budget(16 * MIB)).await;
        for numbers in join_all((0..200).map(|_| run(cluster.search(1), &[MIB]))).await {
            assert_eq!(numbers.unwrap(), [0]);
        }
        let peak = cluster.client.budget().peak();
        assert!(peak < 14 * MIB, "the fetches must leave room for other calls: {peak}");
        cluster.finish().await;
    }
}

#[tokio::test]
async fn a_kept_slice_keeps_its_whole_chunk_charged() {
    let link = Link::tcp(service(Config::default()), Config::default()).await;
    let stream = link.node.stream(CHUNKS, vec![100 * KIB; 10]).await.unwrap();
    let mut slices: Vec<_> = stream.map_ok(|chunk| chunk.slice(..1)).try_collect().await.unwrap();
    while !slices.is_empty() {
        assert_eq!(link.client.budget().used() / (100 * KIB), slices.len());
        slices.pop();
    }
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_call_that_ends_in_any_way_at_any_point_leaves_nothing_reserved() {
    for way in ["drop", "deadline", "abort", "drain", "close"] {
        for turns in 0..60 {
            let link = Link::simulated(service(Config::default()), with_budget(2 * MIB));
            let node = link.node.clone();
            let timeout = Duration::from_secs(if way == "deadline" { 1 } else { 1000 });
            let work = tokio::spawn(async move {
                node.call(ECHO, bytes(600 * KIB)).timeout(timeout).await?;
                let mut stream =
                    node.stream(CHUNKS, vec![KIB, 700 * KIB, KIB]).timeout(timeout).await?;
                while stream.try_next().await?.is_some() {}
                stream.reply().await.map(|count| assert_eq!(*count, 3))
            });
            for _ in 0..turns {
                tokio::task::yield_now().await;
            }
            match way {
                "drop" => work.abort(),
                "deadline" => tokio::time::advance(timeout).await,
                "abort" => link.server.abort().await,
                "drain" => drop(link.server.drain(Duration::ZERO).await),
                _ => link.client.close().await,
            }
            assert!(!work.await.is_err_and(|error| error.is_panic()));
            link.finish().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn two_collectors_that_cannot_both_fit_do_not_hang() {
    for version in [2, 3] {
        let cluster = Cluster::simulated(&[version; 2], with_budget(8 * MIB)).await;
        let collect = || async {
            cluster.search(500).await?.fetch(vec![10_000]).collect().await.map(|all| all.len())
        };
        let started = Instant::now();
        let outcomes = join_all([collect(), collect()]).await;
        assert!(outcomes.iter().all(|outcome| outcome.as_ref().map_or_else(
            |error| error.to_string().contains("as a stream"),
            |count| *count == 500
        )));
        if version == 3 {
            assert!(outcomes.iter().any(Result::is_ok));
            assert!(started.elapsed() < Duration::from_secs(2));
        }
        cluster.finish().await;
    }
}

#[tokio::test]
async fn many_streams_that_outgrow_their_first_credit_all_finish() {
    let link = Link::tcp(service(Config::default()), with_budget(4 * MIB)).await;
    let streams = (0..100)
        .map(|_| async { link.node.stream(CHUNKS, vec![MIB, 300 * KIB]).await?.reply().await });
    assert!(join_all(streams).await.into_iter().all(|count| *count.unwrap() == 2));
    link.finish().await;
}

/// CALL-3
#[tokio::test]
async fn a_message_larger_than_the_budget_is_refused_for_good_and_the_connection_lives() {
    let link = Link::tcp(service(with_budget(4 * MIB)), with_budget(4 * MIB)).await;
    let request = link.node.call(ECHO, bytes(5 * MIB)).await.unwrap_err();
    let reply = link.node.call(BYTES, 5 * MIB).await.unwrap_err();
    let chunk = link.node.stream(CHUNKS, vec![5 * MIB]).await.unwrap().reply().await.unwrap_err();
    for failure in [&request, &reply, &chunk] {
        assert_eq!((failure.code(), failure.is_temporary()), (Code::TOO_LARGE, false));
        assert_eq!(failure.detail("allowed"), Some("4194304"));
        assert!(failure.to_string().contains("needs 5.0 MiB"), "{failure}");
    }
    assert!(request.never_ran());
    assert!(request.is_remote());
    assert!(!reply.never_ran());
    assert!(!reply.is_remote());
    assert_eq!(*link.node.call(ECHO, bytes(MIB)).await.unwrap(), bytes(MIB));
    assert_eq!(link.client.stats().connections_total, 1);
    link.finish().await;
}

/// CALL-4
#[tokio::test]
async fn a_message_over_its_receivers_limit_is_not_sent() {
    let limited = || Config::default().max_message_bytes(MIB);
    let link = Link::tcp(service(limited()), limited()).await;
    for failure in [
        link.node.call(ECHO, bytes(MIB)).await.unwrap_err(),
        link.node.call(BYTES, MIB).await.unwrap_err(),
    ] {
        assert_eq!(failure.code(), Code::TOO_LARGE);
        assert!(failure.message().contains("max_message_bytes"));
    }
    assert!(link.client.stats().sent_bytes_total + link.server.stats().sent_bytes_total < 4096);
    link.finish().await;
}

/// CALL-9
#[tokio::test(start_paused = true)]
async fn control_frames_and_releases_pass_at_a_full_budget() {
    let cluster = Cluster::simulated(&[3], with_budget(8 * MIB)).await;
    let (results, unread) =
        (cluster.search(100).await.unwrap(), cluster.search(100).await.unwrap());
    let (mut fetch, mut cancelled) = (results.fetch(vec![50 * KIB]), unread.fetch(vec![50 * KIB]));
    fetch.next().await.unwrap().unwrap();
    cancelled.next().await.unwrap().unwrap();
    let fill = |budget: &Breaker| {
        let sizes = (0..29).rev().map(|bits| 1 << bits);
        sizes.filter_map(|bytes| budget.try_reserve(bytes).ok()).collect::<Vec<_>>()
    };
    let node = &cluster.nodes[0];
    let full = fill(node.server.budget());
    assert_eq!(cluster.search(1).await.unwrap_err().code(), Code::OVER_BUDGET);

    // Pings and renewals, for longer than a silent link or a lease would last.
    tokio::time::sleep(Duration::from_secs(100)).await;
    drop((cancelled, unread));
    until("the cancel has come", || node.server.stats().streams == 1).await;
    assert_eq!(read(fetch, &[50 * KIB]).await.unwrap().len(), 99, "acks pass");
    let both_full = (fill(node.server.budget()), fill(cluster.client.budget()));
    drop(results);
    cluster.assert_no_contexts().await;
    assert_eq!(cluster.network.connections_total(), 1);
    drop((full, both_full));
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn streams_that_nobody_reads_hold_nobody_up() {
    let link = Link::simulated(service(Config::default()), with_budget(8 * MIB));
    let unread =
        join_all((0..50).map(|_| link.node.stream(CHUNKS, vec![100 * KIB; 100]).into_future()))
            .await;
    settle().await;
    let started = Instant::now();
    assert_eq!(link.node.call(BYTES, MIB).await.unwrap().len(), MIB);
    assert_eq!(*link.node.stream(CHUNKS, vec![MIB; 20]).await.unwrap().reply().await.unwrap(), 20);
    assert_eq!(started.elapsed(), Duration::ZERO);
    drop(unread);
    link.finish().await;
}

#[tokio::test]
async fn a_small_request_that_would_decode_to_much_more_is_refused() {
    const COUNT: Action<Vec<String>, usize> = Action::new("count");
    let server =
        service(with_budget(4 * MIB)).handle(COUNT, |words, _| async move { Ok(words.len()) });
    let link = Link::tcp(server, Config::default()).await;
    let failure = link.node.call(COUNT, vec![String::new(); 500_000]).await.unwrap_err();
    assert_eq!(failure.code(), Code::TOO_LARGE, "{failure:?}");
    assert!(failure.never_ran(), "{failure:?}");
    assert!(link.server.budget().peak() < MIB);
    assert_eq!(*link.node.call(COUNT, vec![String::new(); 50_000]).await.unwrap(), 50_000);
    assert!(link.server.budget().peak() > MIB, "what is decoded is charged");
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn peers_that_stall_are_bounded_and_timed_out_while_others_are_served() {
    let link = Link::simulated(service(with_budget(16 * MIB)), Config::default());
    let mut stalled = Vec::new();
    for remaining in (0..300).map(|index| (1 << 20) >> (index / 30)) {
        let mut pipe = link.server.pipe().await.unwrap();
        pipe.write_all(&opening([hello()])).await.unwrap();
        pipe.read_u8().await.unwrap();
        pipe.write_all(&opening([request(1, "echo", None, &()).with_remaining(remaining)])[8..])
            .await
            .unwrap();
        stalled.push(pipe);
    }
    settle().await;
    assert!(link.server.budget().used() > 15 * MIB);
    assert_eq!(*link.node.call(ECHO, bytes(8 * KIB)).await.unwrap(), bytes(8 * KIB));
    tokio::time::sleep(Duration::from_secs(12)).await;
    assert_eq!(link.node.call(ECHO, bytes(12 * MIB)).await.unwrap().len(), 12 * MIB);
    drop(stalled);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_sends_and_never_reads_is_bounded_and_closed() {
    // Calls with large replies wait to start, and may fill the budget up to a crowded connection's mark.
    let cases =
        [("bytes", 200, 4 * MIB), ("bytes", MIB, 15 * MIB + MIB / 2), ("unknown", 0, 4 * MIB)];
    for (action, size, most_received) in cases {
        let server = service(with_budget(16 * MIB)).build().unwrap();
        let mut pipe = server.pipe().await.unwrap();
        pipe.write_all(&opening([hello()])).await.unwrap();
        pipe.read_u8().await.unwrap();
        let started = Instant::now();
        for call in 1..200_000 {
            let frames = opening([request(call, action, None, &size), offset(Kind::Ping, 0, call)]);
            if pipe.write_all(&frames[8..]).await.is_err() {
                break;
            }
        }
        assert_idle(&server).await;
        assert!((20..=32).contains(&started.elapsed().as_secs()), "{:?}", started.elapsed());
        let peak = server.budget().peak();
        assert!(peak < most_received, "{action} of {size}: {peak} received");
        let unwritten = server.stats().send_budget.peak_bytes;
        assert!(unwritten < 34 * MIB, "{action} of {size}: {unwritten} unwritten");
    }
}

#[tokio::test(start_paused = true)]
async fn handlers_wait_while_many_large_replies_are_unwritten() {
    let started = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let counter = started.clone();
    let server = Server::builder(Config::default()).handle(BYTES, move |length, _| {
        counter.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        async move { Ok(bytes(length)) }
    });
    let mut pipe = server.build().unwrap().pipe().await.unwrap();
    pipe.write_all(&opening([hello()])).await.unwrap();
    pipe.read_u8().await.unwrap();
    pipe.write_all(&opening((1..=100).map(|call| request(call, "bytes", None, &MIB)))[8..])
        .await
        .unwrap();
    settle().await;
    assert_eq!(started.load(std::sync::atomic::Ordering::SeqCst), 32);
    pipe.read_exact(&mut vec![0; 100 * MIB]).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_read_that_is_dropped_while_waiting_for_memory_loses_nothing() {
    let link = Link::simulated(service(Config::default()), with_budget(4 * MIB));
    let mut stream = link.node.stream(CHUNKS, vec![64 * KIB, 2 * MIB]).await.unwrap();
    assert_eq!(*stream.next().await.unwrap().unwrap(), bytes(64 * KIB));
    let in_the_way = link.client.budget().try_reserve(2 * MIB).unwrap();
    for _ in 0..3 {
        tokio::time::timeout(Duration::from_secs(1), stream.next()).await.unwrap_err();
    }
    assert!(
        link.client.stats().received_bytes_total < 65 * KIB as u64,
        "nothing unreserved has come"
    );
    drop(in_the_way);
    assert_eq!(*stream.next().await.unwrap().unwrap(), bytes(2 * MIB));
    drop(stream);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn wide_searches_read_in_rank_order_do_not_trip() {
    for version in [2, 3] {
        let cluster = Cluster::simulated(&[version; 50], with_budget(16 * MIB)).await;
        for numbers in join_all((0..20).map(|_| run(cluster.search(1000), &[4 * KIB]))).await {
            assert_eq!(numbers.unwrap(), all(1000));
        }
        cluster.finish().await;
        for hit_bytes in [MIB, 4 * MIB] {
            let cluster = Cluster::simulated(&[version; 14], with_budget(16 * MIB)).await;
            assert_eq!(run(cluster.search(40), &[hit_bytes]).await.unwrap(), all(40));
            cluster.finish().await;
        }
    }
}

#[tokio::test]
async fn a_server_charges_each_call_to_the_budget_that_it_chooses() {
    const USED: Action<Bytes, usize> = Action::new("used");
    let node = Breaker::new(64 * MIB);
    let tenant = node.child("tenant-a", MIB);
    let server = Server::builder(Config::default().budget(node))
        .charge_to(move |call| (call.header("tenant") == Some("a")).then(|| tenant.clone()))
        .handle(USED, |request, call| async move { Ok(call.budget().used() - request.len()) });
    let link = Link::tcp(server, Config::default()).await;
    assert!(*link.node.call(USED, bytes(MIB / 2)).header("tenant", "a").await.unwrap() < 4 * KIB);
    let failure = link.node.call(USED, bytes(2 * MIB)).header("tenant", "a").await.unwrap_err();
    assert_eq!((failure.detail("budget"), failure.never_ran()), (Some("tenant-a"), true));
    link.node.call(USED, bytes(2 * MIB)).header("tenant", "b").await.unwrap();
    let child = &link.server.stats().budgets[1];
    assert_eq!((child.path.as_str(), child.trips), ("node/tenant-a", 1));
    link.finish().await;
}

#[tokio::test]
async fn thousands_of_idle_sockets_stay_within_the_budget_and_keep_nobody_out() {
    assert!(rlimit::increase_nofile_limit(16_384).unwrap() >= 8192, "this needs 8,192 open files");
    let config = with_budget(4 * MIB).connect_timeout(Duration::from_secs(600));
    let link = Link::tcp(service(config), Config::default()).await;
    link.node.connect().await.unwrap();
    let mut idle = Vec::new();
    for _ in 0..2000 {
        idle.push(TcpStream::connect(link.node.address()).await.unwrap());
    }
    let newcomer = Client::new(Config::default()).unwrap();
    newcomer.remote(link.node.address()).call(BYTES, 1).await.unwrap();
    link.node.call(BYTES, 1).await.unwrap();
    assert_eq!(link.client.stats().connections_total, 1, "those without a HELLO go first");

    // Saying HELLO and nothing more does not keep anyone out either.
    for _ in 0..500 {
        let mut socket = TcpStream::connect(link.node.address()).await.unwrap();
        socket.write_all(&opening([hello()])).await.unwrap();
        socket.read_u8().await.unwrap();
        idle.push(socket);
    }
    link.node.call(BYTES, 1).await.unwrap();
    assert!(link.server.budget().peak() <= MIB + 16 * KIB);
    drop((idle, newcomer));
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn peers_that_say_goodbye_and_stay_do_not_hold_up_new_connections() {
    let link = Link::simulated(service(with_budget(MIB)), Config::default());
    let (started, mut lingering) = (Instant::now(), Vec::new());
    for _ in 0..100 {
        let mut pipe = link.server.pipe().await.unwrap();
        pipe.write_all(&opening([hello()])).await.unwrap();
        pipe.read_u8().await.unwrap();
        pipe.write_all(&opening([script::goodbye(0, Code::DRAINING)])[8..]).await.unwrap();
        lingering.push(pipe);
    }
    link.node.call(BYTES, 1).await.unwrap();
    assert_eq!(started.elapsed(), Duration::ZERO);
    link.finish().await;
}

/// A connection whose peer has made `calls` calls, and read none of their replies.
async fn slow_reader(server: &Server, calls: u64, reply_bytes: usize) -> DuplexStream {
    let mut pipe = server.pipe().await.unwrap();
    pipe.write_all(&opening([hello_with(3, MIB as u32, 2)])).await.unwrap();
    pipe.read_u8().await.unwrap();
    let requests = (1..=calls).map(|call| request(call, "bytes", None, &reply_bytes));
    pipe.write_all(&opening(requests)[8..]).await.unwrap();
    settle().await;
    pipe
}

/// Reads until nothing more comes, and says how much did.
async fn catch_up(pipe: &mut DuplexStream) -> usize {
    let (mut total, mut buffer) = (0, vec![0; MIB]);
    while let Ok(Ok(bytes @ 1..)) = timeout(Duration::from_millis(1), pipe.read(&mut buffer)).await
    {
        total += bytes;
    }
    total
}

#[tokio::test(start_paused = true)]
async fn a_connection_whose_last_reply_is_half_written_is_not_closed_to_make_room() {
    let server = service(with_budget(4 * MIB).max_frame_bytes(MIB)).build().unwrap();
    let mut pipe = slow_reader(&server, 1, 500 * KIB).await;
    let mut others = Vec::new();
    for _ in 0..200 {
        others.push(slow_reader(&server, 1, 0).await);
    }
    assert!(server.stats().connections < 200);
    assert!(catch_up(&mut pipe).await > 500 * KIB);
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_has_caught_up_with_its_reading_is_served_again() {
    let server = service(Config::default().max_frame_bytes(MIB)).build().unwrap();
    let mut pipe = slow_reader(&server, 1, 500 * KIB).await;
    tokio::time::sleep(Duration::from_secs(4)).await;
    pipe.read_u8().await.unwrap();
    settle().await;
    catch_up(&mut pipe).await;
    pipe.write_all(&opening([request(2, "bytes", None, &(10 * KIB))])[8..]).await.unwrap();
    assert!(catch_up(&mut pipe).await > 10 * KIB);
}

#[tokio::test(start_paused = true)]
async fn calls_that_claim_to_be_essential_cannot_wait_in_the_room_of_those_that_are() {
    let server = service(with_budget(16 * MIB).send_queue_bytes(MIB)).build().unwrap();
    let mut pipe = slow_reader(&server, 20, MIB).await;
    for call in 21..3000 {
        let claim = request(call, "bytes", None, &bytes(4000)).with_flags(Flags::ESSENTIAL);
        timeout(Duration::from_millis(1), pipe.write_all(&opening([claim])[8..])).await.ok();
        settle().await;
    }
    // Of what a crowded connection leaves, only the refusals that wait to be written take some.
    let free_bytes = 16 * MIB - server.budget().used();
    assert!((704 * KIB..776 * KIB).contains(&free_bytes), "{free_bytes}");
}
