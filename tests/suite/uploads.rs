//! Streams from the caller, alone and with one back.

use std::io;
use std::time::Duration;

use futures_util::future::{join_all, try_join, try_join_all};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use shardwire::breaker::Breaker;
use shardwire::frame::Kind;
use shardwire::testing::Shape;
use shardwire::{
    Action, Bytes, Code, Config, DuplexAction, Failure, Server, StreamAction, UploadAction,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use crate::support::cluster::pinned;
use crate::support::recorder::Recorder;
use crate::support::*;

const SIZES: [usize; 9] = [0, 1, 4000, 4200, 40_000, 262_000, 263_000, 3_000_000, 7];
const OWN: UploadAction<(), Bytes, usize> = UploadAction::new("own");
const BOTH: DuplexAction<(), Bytes, Bytes, usize> = DuplexAction::new("both");

fn endless() -> impl futures_util::Stream<Item = Result<Bytes, Failure>> {
    stream::repeat(Ok(bytes(100 * KIB)))
}

/// UPL-1, UPL-4
#[tokio::test(flavor = "multi_thread")]
async fn chunks_of_every_size_go_both_ways_in_order_through_small_budgets() {
    let link = Link::tcp(service(with_budget(32 * MIB)), with_budget(32 * MIB)).await;
    let mirror = async |_| {
        let (mut sink, mut answers) = link.node.duplex(MIRROR, ()).await?;
        let sending = tokio::spawn(async move {
            sink.send_all(stream::iter(SIZES.map(bytes).map(Ok))).await.map(|()| sink.end())
        });
        for size in SIZES {
            assert_eq!(answers.try_next().await?.as_deref(), Some(&bytes(size)));
        }
        sending.await.unwrap()?;
        answers.reply().await.map(|count| *count)
    };
    assert_eq!(try_join_all((0..20).map(mirror)).await.unwrap(), [SIZES.len(); 20]);
    link.finish().await;
}

/// UPL-3
#[tokio::test(start_paused = true)]
async fn a_request_carries_the_first_chunk_and_the_end_in_one_frame() {
    let link = Link::simulated(service(Config::default()), Config::default());
    let recorder = Recorder::watch(&link.network);
    let upload = link.node.upload(PUT, ()).only_chunk(bytes(500)).await.unwrap();
    assert_eq!(*upload.finish().await.unwrap(), 500);
    assert_eq!(recorder.take_kinds(), [Kind::Request, Kind::Reply]);

    for waits in [false, true] {
        let call = link.node.duplex(MIRROR, ()).first_chunk(bytes(9000));
        let (mut sink, mut answers) =
            if waits { call.queue_request() } else { call }.await.unwrap();
        assert_eq!(*answers.try_next().await.unwrap().unwrap(), bytes(9000));
        sink.send(bytes(3)).await.unwrap();
        sink.end();
        assert_eq!(*answers.reply().await.unwrap(), 2);
    }
    let errors = recorder.take_records().into_iter().filter(|record| record.error().is_some());
    assert_eq!(errors.count(), 0);
    link.finish().await;
}

/// UPL-4
#[tokio::test(start_paused = true)]
async fn an_upload_that_is_cut_never_looks_whole() {
    let (ends, mut ended) = mpsc::unbounded_channel();
    let server = Server::builder(Config::default()).handle_upload(OWN, move |(), chunks, _| {
        let ends = ends.clone();
        // A task of its own is not dropped with the handler, and so sees how the stream ends.
        let reading = tokio::spawn(async move {
            let mut reader = chunks.into_reader();
            let first = reader.read_to_end(&mut Vec::new()).await.map_err(Failure::from);
            let again = reader.read(&mut [0]).await;
            ends.send((first.map_err(|failure| failure.code()), again.is_err())).unwrap();
        });
        reading.map(|_| Ok(0))
    });
    let link = Link::simulated(server, Config::default());
    for cut in ["dropped", "its source failed", "its link was cut", "its deadline passed"] {
        let call = link.node.upload(OWN, ()).timeout(Duration::from_secs(1));
        let mut upload = call.await.unwrap();
        upload.send(bytes(1000)).await.unwrap();
        settle().await;
        match cut {
            "dropped" => {
                drop(upload);
                assert_eq!(ended.recv().await.unwrap(), (Err(Code::CANCELLED), true));
                continue;
            }
            "its source failed" => {
                let broken = stream::iter([Err::<Bytes, _>(io::Error::other("bad disk"))]);
                let failure = upload.send_reader(tokio_util::io::StreamReader::new(broken)).await;
                assert_eq!(failure.unwrap_err().message(), "bad disk");
            }
            "its link was cut" => link.to_server().cut(),
            _ => sleep(Duration::from_secs(2)).await,
        }
        assert!(!upload.finish().await.unwrap_err().never_ran(), "{cut}");
        assert_eq!(ended.recv().await.unwrap(), (Err(Code::CANCELLED), true), "{cut}");
    }
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn dropping_either_half_of_a_duplex_call_ends_the_other() {
    let link = Link::simulated(service(Config::default()), Config::default());
    let (sink, answers) = link.node.duplex(MIRROR, ()).await.unwrap();
    drop(sink);
    assert!(answers.reply().await.unwrap_err().message().contains("dropped before it was ended"));

    let (mut sink, answers) = link.node.duplex(MIRROR, ()).await.unwrap();
    let sending = tokio::spawn(async move { sink.send_all(endless()).await });
    sleep(Duration::from_secs(1)).await;
    drop(answers);
    assert_eq!(sending.await.unwrap().unwrap_err().code(), Code::CANCELLED);
    link.finish().await;
}

/// UPL-5
#[tokio::test(start_paused = true)]
async fn a_caller_that_is_still_sending_gets_the_failure_or_the_reply() {
    let full = Failure::permanent(Code::BLOCKED, "the disk is full");
    let server = Server::builder(Config::default())
        .handle_upload(OWN, move |(), mut chunks, _| {
            let full = full.clone();
            async move { chunks.try_next().await.and(Err(full)) }
        })
        .handle_duplex(BOTH, |(), mut chunks, mut answers, call| async move {
            chunks.try_next().await?;
            if call.header("declines").is_some() {
                drop(chunks);
                answers.send_all(endless().take(50)).await?;
            }
            Ok(7)
        });
    let link = Link::simulated(server, Config::default());
    let mut upload = link.node.upload(OWN, ()).await.unwrap();
    assert_eq!(upload.send_all(endless()).await.unwrap_err().code(), Code::BLOCKED);
    assert_eq!(upload.finish().await.unwrap_err().code(), Code::BLOCKED);

    // This caller reads nothing until it can send no more, so the answers get no credit.
    for header in ["returns", "declines"] {
        let call = link.node.duplex(BOTH, ()).window_bytes(0).header(header, "yes");
        let (mut sink, answers) = call.await.unwrap();
        let started = Instant::now();
        sink.send_all(endless()).await.unwrap();
        assert_eq!(sink.send(bytes(1)).await.unwrap_err().code(), Code::DECLINED);
        assert!(started.elapsed() < Duration::from_secs(1), "{header}");
        drop(sink);
        assert_eq!(*answers.reply().await.unwrap(), 7);
    }
    link.finish().await;
}

/// UPL-1
#[tokio::test(start_paused = true)]
async fn a_call_of_the_wrong_kind_or_with_a_wrong_chunk_fails_alone() {
    let server = service(Config::default().max_message_bytes(MIB))
        .handle_upload(UploadAction::<(), bool, ()>::new("careless"), |(), chunks, _| {
            chunks.count().map(|_| Ok(()))
        });
    let link = Link::simulated(server, Config::default());
    let as_call = link.node.call(Action::<(), usize>::new(PUT.name()), ()).await.unwrap_err();
    let as_upload = link.node.upload(UploadAction::<usize, ()>::new(BYTES.name()), 1).await;
    for failure in [as_call, as_upload.unwrap_err()] {
        assert_eq!((failure.code(), failure.never_ran()), (Code::BAD_MESSAGE, true));
    }

    let mut upload = link.node.upload(UploadAction::<(), u8>::new("careless"), ()).await.unwrap();
    upload.send(7).await.unwrap();
    assert_eq!(upload.finish().await.unwrap_err().code(), Code::BAD_MESSAGE);
    let mut upload = link.node.upload(PUT, ()).await.unwrap();
    assert_eq!(upload.send(bytes(MIB)).await.unwrap_err().code(), Code::TOO_LARGE);
    assert_eq!(upload.finish().await.unwrap_err().code(), Code::TOO_LARGE);
    assert_eq!(link.network.connections_total(), 1);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_upload_to_an_older_node_fails_unsent_and_names_that_node() {
    let link = Link::simulated(service(pinned(3).node("elder")), Config::default());
    link.node.connect().await.unwrap();
    let before = link.to_server().carried_bytes();
    let failure = link.node.upload(PUT, ()).await.unwrap_err();
    assert_eq!((failure.code(), failure.never_ran()), (Code::UNSUPPORTED, true));
    for words in ["\"elder\" on server", "needs transport version 4", "speaks version 3"] {
        assert!(failure.message().contains(words), "{failure}");
    }
    assert_eq!(link.to_server().carried_bytes(), before);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_handler_sees_the_drain_and_an_upload_that_crossed_with_it_goes_to_the_next_server() {
    let server = || {
        service(Config::default()).handle_upload(OWN, |(), chunks, call| async move {
            Ok(chunks.take_until(call.draining()).count().await)
        })
    };
    let shape = Shape::default().delay(Duration::from_millis(10));
    let mut link = Link::shaped(server(), Config::default(), shape);
    let mut endless = link.node.upload(OWN, ()).await.unwrap();
    endless.send(bytes(5)).await.unwrap();
    sleep(Duration::from_secs(1)).await;

    let old = std::mem::replace(&mut link.server, server().build().unwrap());
    link.network.node("server").serve(&link.server);
    let crossing = async { link.node.upload(PUT, ()).first_chunk(bytes(9)).await?.finish().await };
    let (has_drained, crossed) = tokio::join!(old.drain(Duration::from_secs(5)), crossing);
    assert!(has_drained);
    assert_eq!((*crossed.unwrap(), *endless.finish().await.unwrap()), (9, 1));
    assert_eq!(link.server.stats().calls_total, 1);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_reads_nothing_holds_a_window_and_its_caller_gives_up_in_the_end() {
    let server = Server::builder(Config::default()).handle_upload(OWN, |(), chunks, _| async {
        let _unread = chunks;
        std::future::pending().await
    });
    let link = Link::simulated(server, Config::default());
    let (mut upload, started) = (link.node.upload(OWN, ()).await.unwrap(), Instant::now());
    let failure = upload.send_all(endless()).await.unwrap_err();
    assert_eq!((failure.code(), started.elapsed().as_secs()), (Code::TIMED_OUT, 3600));
    assert!(link.server.budget().peak() < 300 * KIB, "{}", link.server.budget().peak());
    drop(upload);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_uploads_is_refused_or_finishes_and_leaves_their_chunks_room() {
    let link = Link::simulated(service(with_budget(2 * MIB)), Config::default());
    let put = async |_| {
        let mut upload = link.node.upload(PUT, ()).await?;
        sleep(Duration::from_millis(10)).await;
        upload.send(bytes(300 * KIB)).await?;
        upload.finish().await
    };
    let outcomes = join_all((0..2000).map(put)).await;
    let failures = Vec::from_iter(outcomes.iter().filter_map(|outcome| outcome.as_ref().err()));
    assert_eq!(2000 - failures.len(), 128);
    assert_eq!(failures.iter().find(|failure| !failure.never_ran()), None);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_callers_chunks_wait_for_the_send_budget_that_its_server_uses_too() {
    let config = Config::default().send_budget(Breaker::new(4 * MIB));
    let own_server = service(config.clone()).build().unwrap();
    let shape = Shape::default().rate(100_000_000);
    let link = Link::shaped(service(Config::default()), config, shape);
    let put = async |_| {
        let mut upload = link.node.upload(PUT, ()).await?;
        upload.send_reader(&bytes(2 * MIB)[..]).await?;
        upload.finish().await.map(|sum| *sum)
    };
    assert_eq!(try_join_all((0..100).map(put)).await.unwrap(), [2 * MIB; 100]);
    let peak = own_server.stats().send_budget.peak_bytes;
    assert!((2 * MIB..4 * MIB).contains(&peak), "{peak}");
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn chunks_are_charged_to_the_budget_that_the_server_chose() {
    let config = Config::default();
    let root = Breaker::new(64 * MIB);
    let tenant = root.child("tenant", 2 * MIB);
    let server = service(config.budget(root.clone())).charge_to(move |_| Some(tenant.clone()));
    let link = Link::simulated(server, Config::default());
    let put = async |size| {
        let call = link.node.upload(PUT, ()).first_chunk(bytes(size)).queue_request();
        let mut upload = call.await?;
        upload.send_all(endless().take(30)).await?;
        upload.finish().await
    };
    try_join_all([900 * KIB; 20].map(put)).await.unwrap();
    assert!(root.peak() < 2 * MIB + 100 * KIB, "{}", root.peak());
    assert_eq!(put(3 * MIB).await.unwrap_err().code(), Code::TOO_LARGE);
    link.finish().await;
}

#[tokio::test]
async fn a_file_goes_up_and_comes_down_as_a_reader() {
    const SAVE: UploadAction<String, Bytes, u64> = UploadAction::new("save");
    const LOAD: StreamAction<String, Bytes, u64> = StreamAction::new("load");
    let server = Server::builder(Config::default())
        .handle_upload(SAVE, |path, chunks, _| async move {
            let mut file = tokio::fs::File::create(path).await?;
            Ok(tokio::io::copy_buf(&mut chunks.into_reader(), &mut file).await?)
        })
        .handle_stream(LOAD, |path, mut chunks, _| async move {
            chunks.send_reader(tokio::fs::File::open(path).await?).await
        });
    let (link, folder) = (Link::tcp(server, Config::default()).await, tempfile::tempdir().unwrap());
    let path = |name| folder.path().join(name).to_str().unwrap().to_owned();
    let load = async |name| {
        let (mut loaded, chunks) = (Vec::new(), link.node.stream(LOAD, path(name)).await?);
        chunks.into_reader().read_to_end(&mut loaded).await?;
        Ok::<_, Failure>(loaded)
    };
    for length in [0, 1, 255 * KIB - 5, 3 * MIB + 1] {
        let mut upload = link.node.upload(SAVE, path("file")).await.unwrap();
        assert_eq!(upload.send_reader(&bytes(length)[..]).await.unwrap(), length as u64);
        assert_eq!(*upload.finish().await.unwrap(), length as u64);
        assert!(load("file").await.unwrap() == bytes(length));
    }
    let missing = load("missing").await.unwrap_err();
    assert_eq!((missing.code(), missing.is_remote()), (Code::NOT_FOUND, true));
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn what_a_pipe_has_is_sent_without_waiting_for_a_full_chunk() {
    let link = Link::simulated(service(Config::default()), Config::default());
    let (mut sink, mut answers) = link.node.duplex(MIRROR, ()).await.unwrap();
    let (mut writer, reader) = tokio::io::duplex(KIB);
    let typing = async {
        writer.write_all(b"one line").await?;
        let echo = timeout(Duration::from_secs(1), answers.try_next()).await.unwrap()?;
        drop(writer);
        Ok(echo.unwrap().to_vec())
    };
    let (sent, echo) = try_join(sink.send_reader(reader), typing).await.unwrap();
    assert_eq!((sent, &echo[..]), (8, &b"one line"[..]));
    drop((sink, answers));
    link.finish().await;
}
