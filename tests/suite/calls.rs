//! Calls: what a handler sees, how it is stopped, and what fails only one of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use shardwire::{Action, Bytes, Client, Code, Config, Failure, Server, StreamAction};
use tokio::sync::{mpsc, watch};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn calls_and_streams_of_every_size_come_back_whole() {
    let link = Link::tcp(service(Config::default()), Config::default()).await;
    let sizes = [0, 1, 127, 4095, 4096, 8191, 32 * KIB, 256 * KIB - 40, 256 * KIB, 3 * MIB + 1];
    let calls = sizes.iter().cycle().take(200).map(|&size| {
        let node = link.node.clone();
        tokio::spawn(async move {
            assert_eq!(*node.call(ECHO, bytes(size)).await.unwrap(), bytes(size));
            let collected = node.stream(CHUNKS, vec![size, 5, size]).collect().await.unwrap();
            assert!(collected.chunks.iter().map(|chunk| &**chunk).eq(&[
                bytes(size),
                bytes(5),
                bytes(size)
            ]));
        })
    });
    join_all(calls).await.into_iter().for_each(Result::unwrap);
    let stats = link.client.stats();
    assert_eq!((stats.connections_total, stats.calls_total, stats.streams_total), (1, 400, 200));
    assert!(link.server.stats().counters().any(|counter| counter == ("calls_total", 400)));
    link.finish().await;
}

#[tokio::test]
async fn a_handler_sees_its_peer_its_headers_and_its_deadline() {
    const DESCRIBE: Action<(), String> = Action::new("describe");
    let server = Server::builder(Config::default()).handle(DESCRIBE, |(), call| async move {
        let (peer, seconds) = (call.peer(), call.time_left().unwrap().as_secs_f32().round());
        Ok(format!(
            "{} {} {:?} {:?} {seconds}",
            peer.node(),
            peer.versions(),
            call.header("tenant"),
            call.headers().last()
        ))
    });
    let link = Link::tcp(server, Config::default().node("caller")).await;
    let call = link.node.call(DESCRIBE, ()).header("tenant", "a").header("raw", &[255][..]);
    assert_eq!(
        *call.timeout(Duration::from_secs(1000)).await.unwrap(),
        r#"caller transport version 5, application version 1 Some("a") Some(("raw", [255])) 1000"#
    );
    link.finish().await;
}

/// CALL-5
#[tokio::test]
async fn dropping_a_call_or_losing_its_connection_cancels_the_handler() {
    let (server, mut events) = hanging(service(Config::default()));
    let link = Link::tcp(server, Config::default()).await;
    let call = tokio::spawn(link.node.call(HANG, ()).into_future());
    assert_eq!(events.recv().await, Some("started"));
    call.abort();
    assert_eq!(events.recv().await, Some("dropped"));

    let call = tokio::spawn(link.node.call(HANG, ()).into_future());
    assert_eq!(events.recv().await, Some("started"));
    link.client.close().await;
    assert_eq!(
        (events.recv().await, call.await.unwrap().unwrap_err().never_ran()),
        (Some("dropped"), false)
    );
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_producer_keeps_pace_with_its_reader_and_stops_when_the_stream_is_dropped() {
    const ENDLESS: StreamAction<(), Bytes> = StreamAction::new("endless");
    let produced = Arc::new(AtomicUsize::new(0));
    let counter = produced.clone();
    let server =
        Server::builder(Config::default()).handle_stream(ENDLESS, move |(), mut chunks, _| {
            let (counter, size) = (counter.clone(), chunks.chunk_bytes() - 2);
            let endless = stream::repeat_with(move || Ok(bytes(size)))
                .inspect(move |_| _ = counter.fetch_add(1, SeqCst));
            async move { chunks.send_all(endless).await }
        });
    let link = Link::simulated(server, Config::default());
    let mut stream = link
        .node
        .stream(ENDLESS, ())
        .chunk_bytes(10 * KIB - 256)
        .window_bytes(50 * KIB)
        .await
        .unwrap();
    for read in 1..50 {
        stream.try_next().await.unwrap();
        settle().await;
        assert!(
            (read + 2..=read + 6).contains(&produced.load(SeqCst)),
            "a window of five, and one in hand"
        );
    }
    drop(stream);
    until("the producer has stopped", || link.server.stats().calls == 0).await;
    link.finish().await;
}

/// CALL-10
#[tokio::test]
async fn a_flood_of_cancelled_calls_leaves_the_connection_alive_and_handlers_bounded() {
    let (release, released) = watch::channel(false);
    let server = service(Config::default().max_calls(100)).handle(HANG, move |(), call| {
        // Work that does not notice its cancellation.
        let mut released = released.clone();
        tokio::spawn(async move {
            released.wait_for(|&released| released).await.map(|_| drop(call)).ok()
        });
        std::future::pending()
    });
    let link = Link::tcp(server, Config::default()).await;
    link.node.connect().await.unwrap();
    for _ in 0..1000 {
        let mut calls: Vec<_> = (0..100).map(|_| link.node.call(HANG, ()).into_future()).collect();
        calls.iter_mut().for_each(|call| assert!(call.now_or_never().is_none()));
        // This answer comes after the others' requests have been read.
        link.node.call(BYTES, 0).await.ok();
        assert!(link.server.stats().calls <= 101);
    }
    let refusal = link.node.call(BYTES, 0).await.unwrap_err();
    assert!(refusal.never_ran());
    assert!(refusal.message().contains("max_calls"));
    release.send_replace(true);
    until("the handlers have ended", || link.server.stats().calls == 0).await;
    link.node.call(BYTES, 0).await.unwrap();
    let stats = link.client.stats();
    assert_eq!((stats.connections_total, stats.calls_cancelled_total), (1, 100_000));
    link.finish().await;
}

#[tokio::test]
async fn blocking_work_sees_the_deadline_and_stays_charged_until_it_ends() {
    let (saw, mut seen) = mpsc::unbounded_channel();
    let finish = Arc::new(std::sync::Barrier::new(2));
    let barrier = finish.clone();
    let server = Server::builder(Config::default()).handle(HANG, move |(), call| {
        let (saw, barrier) = (saw.clone(), barrier.clone());
        let work = move || {
            while !call.is_cancelled() {
                std::thread::yield_now();
            }
            saw.send(call.time_left()).unwrap();
            barrier.wait();
        };
        tokio::task::spawn_blocking(work).then(|_| std::future::pending())
    });
    let link = Link::tcp(server, Config::default()).await;
    link.node.connect().await.unwrap();
    let idle = link.server.budget().used();
    let failure = link.node.call(HANG, ()).timeout(Duration::from_millis(300)).await.unwrap_err();
    assert_eq!(failure.code(), Code::TIMED_OUT);
    assert!(seen.recv().await.unwrap().unwrap() < Duration::from_millis(300));
    assert_eq!(link.server.stats().calls, 1);
    assert!(link.server.budget().used() > idle);
    finish.wait();
    link.finish().await;
}

/// CALL-8, CRED-7
#[tokio::test]
async fn a_bad_body_or_a_panic_fails_only_its_own_call() {
    const PANIC: Action<bool, ()> = Action::new("panic");
    let server = service(Config::default()).handle(PANIC, |at_once, _| {
        assert!(!at_once, "a handler that panics before it returns its future");
        async { panic!("a handler that panics") }
    });
    let link = Link::tcp(server, Config::default()).await;
    let bystander = link.node.stream(CHUNKS, vec![MIB; 4]).await.unwrap();
    let outcome = |failure: Failure| (failure.code(), failure.never_ran());

    let bad_request = link.node.call(Action::<u8, Bytes>::new("echo"), 9).await;
    assert_eq!(outcome(bad_request.unwrap_err()), (Code::BAD_MESSAGE, true));
    let bad_reply = link.node.call(Action::<usize, bool>::new("bytes"), 9).await;
    assert_eq!(outcome(bad_reply.unwrap_err()), (Code::BAD_MESSAGE, false));
    let bad_chunk =
        link.node.stream(StreamAction::<_, bool, usize>::new("chunks"), vec![9usize; 999]).await;
    assert_eq!(outcome(bad_chunk.unwrap().reply().await.unwrap_err()), (Code::BAD_MESSAGE, false));
    let not_as_a_stream = link.node.call(Action::<Vec<usize>, usize>::new("chunks"), vec![1]).await;
    assert_eq!(outcome(not_as_a_stream.unwrap_err()), (Code::BAD_MESSAGE, true));
    for at_once in [false, true] {
        assert_eq!(
            outcome(link.node.call(PANIC, at_once).await.unwrap_err()),
            (Code::INTERNAL, false)
        );
    }
    assert_eq!((*bystander.reply().await.unwrap(), link.client.stats().connections_total), (4, 1));
    link.finish().await;
}

/// CALL-8, ENC-8
#[tokio::test]
async fn an_unknown_code_action_or_header_concerns_that_call_alone() {
    const FAIL: Action<u32, ()> = Action::new("fail");
    let server = service(Config::default()).handle(FAIL, |number, call| async move {
        let bytes = script::encode(&number);
        let code: Code =
            *shardwire::wire::from_bytes(&bytes, script::LATEST, &call.budget()).unwrap();
        Err(Failure::temporary(code, "from the \x1b[31mfuture\n"))
    });
    let link = Link::tcp(server, Config::default()).await;
    let failure = link.node.call(FAIL, 999).await.unwrap_err();
    assert_eq!((failure.code().get(), failure.is_temporary()), (999, true));
    assert_eq!(failure.to_string(), r"from the \u{1b}[31mfuture\n");
    let failure = link.node.call(Action::<(), ()>::new("novel"), ()).await.unwrap_err();
    assert_eq!(failure.code(), Code::UNKNOWN_ACTION);
    assert!(failure.never_ran());
    assert!(failure.message().contains("novel"));
    link.node.call(BYTES, 1).header("novel", "header").await.unwrap();
    assert_eq!(link.client.stats().connections_total, 1);
    link.finish().await;
}

/// CALL-7
#[tokio::test]
async fn a_handler_that_passes_on_a_refusal_is_not_said_never_to_have_run() {
    let far = Link::tcp(service(with_budget(MIB)), Config::default()).await;
    let (writes, next) = (Arc::new(AtomicUsize::new(0)), far.node.clone());
    let written = writes.clone();
    let server = Server::builder(Config::default()).handle(ECHO, move |request, _| {
        written.fetch_add(1, SeqCst);
        let refusal = next.call(ECHO, request).into_future().map(Result::unwrap_err);
        refusal.inspect(|refusal| assert!(refusal.never_ran())).map(Err)
    });
    let near = Link::tcp(server, Config::default()).await;
    let failure = near.node.call(ECHO, bytes(2 * MIB)).await.unwrap_err();
    assert_eq!(
        (failure.code(), failure.never_ran(), writes.load(SeqCst)),
        (Code::TOO_LARGE, false, 1)
    );
    near.finish().await;
    far.finish().await;
}

#[test]
fn a_setting_that_cannot_work_is_refused_with_the_reason() {
    let cases = [
        (with_budget(600 * KIB), "too small for frames of 256.0 KiB; give it at least 1.0 MiB"),
        (Config::default().max_frame_bytes(100), "max_frame_bytes is 100"),
        (Config::default().window_bytes(KIB), "no room for a chunk"),
        (Config::default().chunk_bytes(200 * MIB), "half the budget"),
        (Config::default().max_calls(0), "max_calls is zero"),
        (Config::default().ping_interval(Duration::ZERO), "ping_interval is zero"),
        (cluster::pinned(1).min_version(shardwire::wire::Version::STREAMS), "above max_version"),
        (Config::default().node("n".repeat(256)), "255 bytes"),
    ];
    for (config, words) in cases {
        for error in
            [Client::new(config.clone()).unwrap_err(), Server::builder(config).build().unwrap_err()]
        {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
    let twice = service(Config::default()).handle(ECHO, |request, _| async { Ok(request) });
    assert!(twice.build().unwrap_err().to_string().contains("\"echo\" has two handlers"));
}

#[tokio::test(start_paused = true)]
async fn a_sender_that_outlives_its_handler_is_stopped() {
    const DETACHED: StreamAction<bool, Bytes> = StreamAction::new("detached");
    let server = Server::builder(Config::default()).handle_stream(
        DETACHED,
        |fails, mut chunks, _| async move {
            tokio::spawn(async move { chunks.send(bytes(MIB)).await });
            settle().await;
            if fails { Err(Failure::permanent(Code::INTERNAL, "gave up")) } else { Ok(()) }
        },
    );
    let link = Link::simulated(server, Config::default());
    for fails in [false, true] {
        let stream = link.node.stream(DETACHED, fails).await.unwrap();
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(stream.reply().await.is_err(), fails);
    }
    link.finish().await;
}

/// CALL-9
#[tokio::test]
async fn a_call_cannot_leave_its_budget_or_make_itself_essential() {
    let link = Link::tcp(service(with_budget(MIB)), Config::default()).await;
    let elsewhere = shardwire::breaker::Breaker::new(MIB);
    assert_eq!(
        link.node.call(BYTES, 1).budget(&elsewhere).await.unwrap_err().code(),
        Code::INVALID_REQUEST
    );
    let keeping_elsewhere = link.node.call(BYTES, 1).keeping(&elsewhere.tally());
    assert_eq!(keeping_elsewhere.await.unwrap_err().code(), Code::INVALID_REQUEST);
    link.node.call(BYTES.essential(), 1).await.unwrap();
    let full: Vec<_> = std::iter::from_fn(|| link.server.budget().try_reserve(KIB).ok()).collect();
    assert_eq!(link.node.call(BYTES.essential(), 1).await.unwrap_err().code(), Code::OVER_BUDGET);
    drop(full);
    link.finish().await;
}

/// CALL-9
#[tokio::test]
async fn a_call_that_claims_to_be_essential_counts_against_max_calls() {
    let (server, mut events) = hanging(service(Config::default().max_calls(1)));
    let link = Link::tcp(server, Config::default()).await;
    let only = tokio::spawn(link.node.call(HANG.essential(), ()).into_future());
    assert_eq!(events.recv().await, Some("started"));
    let failure = link.node.call(BYTES.essential(), 1).await.unwrap_err();
    assert!(failure.never_ran(), "{failure}");
    assert!(failure.message().contains("max_calls"), "{failure}");
    only.abort();
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_reply_waits_behind_a_chunk_whose_send_was_given_up() {
    const HASTY: StreamAction<(), Bytes, u32> = StreamAction::new("hasty");
    let server = Server::builder(Config::default()).handle_stream(HASTY, |(), mut chunks, _| {
        assert!(chunks.send(bytes(2 * MIB)).now_or_never().is_none(), "it has no credit yet");
        async { Ok(7) }
    });
    let link = Link::simulated(server, Config::default());
    let stream = link.node.stream(HASTY, ());
    let whole = tokio::time::timeout(Duration::from_secs(1), stream.collect()).await;
    let whole = whole.unwrap().unwrap();
    assert_eq!(whole.chunks.len(), 1);
    assert!(*whole.chunks[0] == bytes(2 * MIB), "the chunk has changed");
    assert_eq!(*whole.reply, 7);
    drop(whole);
    link.finish().await;
}

#[tokio::test]
async fn a_very_long_unknown_name_is_quoted_in_part_and_the_advice_survives() {
    let link = Link::tcp(service(Config::default()), Config::default()).await;
    let name = "é".repeat(100_000).leak();
    let failure = link.node.call(Action::<(), ()>::new(name), ()).await.unwrap_err();
    assert_eq!(failure.code(), Code::UNKNOWN_ACTION);
    assert!(failure.message().ends_with("the node's release"), "{failure}");
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn bytes_that_keep_their_own_call_alive_can_be_thrown_away() {
    struct Pinned(#[expect(dead_code)] shardwire::CallContext, Bytes);

    impl AsRef<[u8]> for Pinned {
        fn as_ref(&self) -> &[u8] {
            &self.1
        }
    }

    let server =
        Server::builder(Config::default().max_calls(1)).handle(BYTES, |size, call| async move {
            Ok(Bytes::from_owner(Pinned(call, bytes(size))))
        });
    let link = Link::simulated(server, Config::default().max_message_bytes(MIB));
    for _ in 0..3 {
        assert_eq!(link.node.call(BYTES, 2 * MIB).await.unwrap_err().code(), Code::TOO_LARGE);
        let unread = link.node.call(BYTES, MIB / 2).wait_for_room(0).into_future();
        let full = link.client.budget().try_reserve(200 * MIB).unwrap();
        tokio::time::timeout(Duration::from_secs(1), unread).await.unwrap_err();
        drop(full);
        settle().await;
    }
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_flat_list_of_large_items_is_within_a_small_max_depth() {
    const BLOCKS: Action<Vec<[u8; 8192]>, ()> = Action::new("blocks");
    let server = service(Config::default().max_depth(8)).handle(BLOCKS, async |_, _| Ok(()));
    let link = Link::simulated(server, Config::default());
    link.node.call(BLOCKS, vec![[0; 8192]]).await.unwrap();
}
