//! Compressed messages: when they are, what they save, and what they are charged.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use shardwire::frame::{Flags, Frame, Kind};
use shardwire::internals::{CallOptions, Compressor, Received};
use shardwire::testing::Shape;
use shardwire::{Action, Bytes, Code, Compression, Config};
use tokio::time::Instant;

use crate::support::cluster::pinned;
use crate::support::recorder::Recorder;
use crate::support::script::{Script, hello_offering, hello_with};
use crate::support::*;

const CODECS: [(Compression, &str); 2] = [(Compression::Lz4, "lz4"), (Compression::Zstd, "zstd")];

fn text(length: usize) -> Bytes {
    let words = ["shard ", "budget ", "the ", "of ", "credit ", "replica ", "frame\n", "node "];
    let mut random = fastrand::Rng::with_seed(length as u64);
    let words = std::iter::repeat_with(|| words[random.usize(..words.len())]);
    words.flat_map(str::bytes).take(length).collect()
}

fn noise(length: usize) -> Bytes {
    let mut noise = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise.into()
}

fn carried(link: &Link) -> [f64; 2] {
    [link.to_server(), link.to_client()].map(|link| link.carried_bytes() as f64)
}

/// The codecs of the frames since this was last asked, each once.
fn codecs_used(recorder: &Recorder) -> Vec<&'static str> {
    let records = recorder.take_records();
    assert_eq!(records.iter().find_map(|record| record.error()), None);
    let mut codecs = Vec::from_iter(records.iter().filter_map(|record| record.compression()));
    codecs.sort();
    codecs.dedup();
    codecs
}

/// CMP-2, CMP-3
#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_message_arrives_unchanged_with_each_codec_and_frame_limit() {
    let lengths = [0, 1023, 1024, 5000, 255 * KIB, 256 * KIB + 1, 1_500_000];
    let mixed =
        [noise(300_000), text(600_000), noise(100), vec![0; 900_000].into()].concat().into();
    let bodies = Vec::from_iter(lengths.map(text).into_iter().chain([noise(70_000), mixed]));
    for (compression, _) in CODECS {
        for (frame_bytes, places) in [(4 * KIB, 4), (256 * KIB, 1), (2 * MIB, 4)] {
            let config = || Config::default().max_frame_bytes(frame_bytes).max_unfinished(places);
            let link = Link::tcp(service(config()), config().compression(compression)).await;
            let check = async |body: &Bytes| {
                assert!(
                    *link.node.call(ECHO, body.clone()).header("long", text(9000)).await? == body
                );
                assert!(*link.node.call(ECHO, body.clone()).queue_request().await? == body);
                let (mut sink, mut answers) = link.node.duplex(MIRROR, ()).await?;
                sink.send(body.clone()).await?;
                sink.end();
                assert!(answers.try_next().await?.as_deref() == Some(body));
                answers.reply().await
            };
            try_join_all(bodies.iter().map(check)).await.unwrap();
            assert_eq!(link.client.stats().connections_total, 1);
            link.finish().await;
        }
    }
}

/// CMP-4
#[tokio::test(start_paused = true)]
async fn the_caller_chooses_for_both_directions_and_the_default_is_off() {
    let server = service(Config::default().compression(Compression::Zstd));
    let link = Link::simulated(server, Config::default());
    let recorder = Recorder::watch(&link.network);
    link.node.call(ECHO, text(MIB)).await.unwrap();
    assert_eq!(codecs_used(&recorder), [""; 0]);
    for (compression, name) in CODECS {
        let before = carried(&link);
        link.node.call(ECHO, text(MIB)).compression(compression).await.unwrap();
        assert_eq!(codecs_used(&recorder), [name]);
        for (after, before) in carried(&link).into_iter().zip(before) {
            assert!(after - before < 0.5 * MIB as f64, "{name}: {}", after - before);
        }
        link.node.call(ECHO, text(900)).compression(compression).await.unwrap();
        assert_eq!(codecs_used(&recorder), [""; 0], "small messages go as they are");
    }
    link.finish().await;
}

/// CMP-5
#[tokio::test(start_paused = true)]
async fn headers_are_never_compressed_even_when_they_take_several_frames() {
    for frame_bytes in [4 * KIB, 256 * KIB] {
        let config = Config::default().max_frame_bytes(frame_bytes).compression(Compression::Zstd);
        let link = Link::simulated(service(Config::default()), config);
        let seen = Arc::new(Mutex::new(0));
        let counted = seen.clone();
        link.network.watch(move |traffic| {
            *counted.lock().unwrap() += traffic.bytes.iter().filter(|&&byte| byte == b'S').count();
        });
        let call =
            link.node.call(ECHO, vec![0; 100_000].into()).header("secret", vec![b'S'; 10_000]);
        call.await.unwrap();
        assert!(*seen.lock().unwrap() >= 10_000);
        assert!(carried(&link)[0] < 14_000.0, "{:?}", carried(&link));
        link.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn noise_goes_as_it_is_and_does_not_keep_another_action_from_being_compressed() {
    for (compression, name) in CODECS {
        let link =
            Link::simulated(service(Config::default()), Config::default().compression(compression));
        let recorder = Recorder::watch(&link.network);
        for _ in 0..64 {
            link.node
                .upload(PUT, ())
                .only_chunk(noise(MIB / 8))
                .await
                .unwrap()
                .finish()
                .await
                .unwrap();
        }
        let mut upload = link.node.upload(PUT, ()).await.unwrap();
        upload.send_reader(&noise(12 * MIB)[..]).await.unwrap();
        upload.finish().await.unwrap();
        assert_eq!(codecs_used(&recorder), [""; 0]);
        assert!(carried(&link)[0] < 1.001 * (20 * MIB) as f64);
        link.node.call(ECHO, text(5000)).await.unwrap();
        assert_eq!(codecs_used(&recorder), [name]);

        // The action that had noise is tried less often, but not given up.
        let mut compressed = Vec::new();
        for _ in 0..70 {
            link.node.upload(PUT, ()).only_chunk(text(5000)).await.unwrap().finish().await.unwrap();
            compressed.push(!codecs_used(&recorder).is_empty());
        }
        assert!(compressed.is_sorted(), "{compressed:?}");
        assert!(!compressed[10], "{compressed:?}");
        assert!(compressed[64], "{compressed:?}");
        link.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn auto_compresses_only_while_the_link_holds_the_sender_up() {
    let config = Config::default().compression(Compression::Auto);
    let link = Link::simulated(service(Config::default()), config);
    let (recorder, body) = (Recorder::watch(&link.network), text(8 * MIB));
    for (rate, expected) in [
        (None, None),
        (Some(100_000_000), Some("lz4")),
        (Some(2_000_000), Some("zstd")),
        (None, None),
    ] {
        let shape = rate.map_or(Shape::default(), |rate| Shape::default().rate(rate));
        [link.to_server(), link.to_client()].iter().for_each(|link| link.set_shape(shape));
        for _ in 0..4 {
            link.node.call(ECHO, body.clone()).await.unwrap();
        }
        recorder.take_records();
        let started = Instant::now();
        link.node.call(ECHO, body.clone()).await.unwrap();
        assert_eq!(codecs_used(&recorder), Vec::from_iter(expected), "at {rate:?}");
        let plain = rate.map_or(0.0, |rate| 2.0 * body.len() as f64 / rate as f64);
        assert!(
            started.elapsed() <= Duration::from_secs_f64(0.6 * plain),
            "{:?}",
            started.elapsed()
        );
    }
    link.finish().await;
}

/// CMP-3
#[tokio::test(start_paused = true)]
async fn a_message_that_inflates_a_thousandfold_is_charged_as_what_it_becomes() {
    let used = Action::<Bytes, usize>::new("used");
    let server = service(with_budget(16 * MIB)).handle(used, |zeros, call| async move {
        let used = call.budget().used();
        drop(zeros);
        Ok(used)
    });
    let link = Link::simulated(server, Config::default().compression(Compression::Zstd));
    assert!(*link.node.call(used, vec![0; 12 * MIB].into()).await.unwrap() > 12 * MIB);
    assert!(carried(&link)[0] < (12 * MIB / 1000) as f64, "{:?}", carried(&link));
    let refusal = link.node.call(used, vec![0; 17 * MIB].into()).await.unwrap_err();
    assert_eq!((refusal.code(), refusal.never_ran()), (Code::TOO_LARGE, true));
    assert_eq!(link.network.connections_total(), 1);
    link.finish().await;
}

#[tokio::test]
async fn inflating_a_few_bytes_to_a_great_many_lets_other_tasks_run_even_at_a_full_budget() {
    let (turns, counter) = tokio::sync::watch::channel(0);
    let zeros = Action::<(), Bytes>::new("zeros");
    let server =
        service(Config::default()).handle(zeros, |(), _| async { Ok(vec![0; 32 * MIB].into()) });
    let link = Link::simulated(server, Config::default().compression(Compression::Zstd));
    link.node.connect().await.unwrap();
    // All of the reply is then there for one read.
    link.to_client().stall();
    let (before, reply) = (
        link.server.stats().sent_bytes_total,
        tokio::spawn(link.node.call(zeros, ()).into_future()),
    );
    until("the reply is written", || {
        let stats = link.server.stats();
        stats.sent_bytes_total > before && stats.send_budget.used_bytes == 0
    })
    .await;
    link.to_client().resume();
    let budget = link.client.budget().clone();
    let other = tokio::spawn(async move {
        let mut held = Vec::new();
        loop {
            for bytes in [MIB, KIB].into_iter().filter(|_| budget.used() > 32 * MIB) {
                held.extend(std::iter::from_fn(|| budget.try_reserve(bytes).ok()));
            }
            turns.send_modify(|turns| *turns += 1);
            tokio::task::yield_now().await;
        }
    });
    assert_eq!(reply.await.unwrap().unwrap().len(), 32 * MIB);
    assert!(*counter.borrow() >= 100, "{}", *counter.borrow());
    other.abort();
    link.finish().await;
}

/// CMP-1, CON-4
#[test]
fn only_a_codec_that_the_peer_has_offered_is_used() {
    let grown_at_3 = [hello_with(3, 4096, 2).body(), &[3][..]].concat();
    for (hello, expected) in [
        (hello_with(9, 4096, 2), [Flags::NONE; 2]),
        (Frame::new(Kind::Hello, 0, grown_at_3.into()), [Flags::NONE; 2]),
        (hello_offering(1), [Flags::LZ4, Flags::NONE]),
        (hello_offering(2 + 64), [Flags::NONE, Flags::ZSTD]),
    ] {
        let mut script = Script::caller_with(Config::default(), hello);
        for ((compression, _), flags) in CODECS.into_iter().zip(expected) {
            let options =
                CallOptions { compression, ..CallOptions::new("test", script.budget.clone()) };
            script.open_with(&options, 3000);
            let mut batch = script.end.poll_transmit(script.now).unwrap();
            Compressor::default().compress(&mut batch, &script.budget);
            assert_eq!(bytes::Buf::chunk(&batch.bytes)[1], flags.bits());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_node_and_a_full_budget_get_plain_bytes() {
    for (server, held) in [(pinned(3), 0), (Config::default(), 15 * MIB)] {
        let client = with_budget(16 * MIB).compression(Compression::Zstd);
        let link = Link::simulated(service(server), client);
        let (recorder, held) =
            (Recorder::watch(&link.network), link.client.budget().try_reserve(held));
        link.node.call(Action::<Bytes, Bytes>::new("absent"), text(100_000)).await.unwrap_err();
        assert_eq!(codecs_used(&recorder), [""; 0]);
        drop(held);
        link.finish().await;
    }
}

/// CMP-3, FRM-7
#[test]
fn a_compressed_frame_counts_as_unfinished_only_if_more_follows() {
    let compressed = |call, after: u32| {
        let block = zstd::bulk::compress(&[7; 2000], 1).unwrap();
        let body = [&2000u32.to_be_bytes()[..], &[0; 4], &block].concat();
        let remaining = 2000 - body.len() as u32 + after;
        Frame::new(Kind::Reply, call, body.into()).with_flags(Flags::ZSTD).with_remaining(remaining)
    };
    let mut script = Script::caller_with(Config::default().max_unfinished(1), hello_offering(3));
    let keys = [(); 3].map(|()| script.open(0, None));
    script.sent();
    script.send([compressed(1, 5), compressed(2, 0)]);
    assert!(
        matches!(script.end.read(|| script.now, keys[1]), Received::Reply(reply) if reply == [7; 2000][..])
    );
    script.send([compressed(3, 5)]);
    script.assert_closed(Code::PROTOCOL, "too many");
}
