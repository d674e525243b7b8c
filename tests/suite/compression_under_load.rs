//! Compression beside stalls, full budgets and data of mixed kinds.

use std::time::Duration;

use bytes::{Buf, BytesMut};
use shardwire::frame::{Flags, Frame, FrameCodec, Kind};
use shardwire::internals::{CallOptions, Compressor};
use shardwire::testing::{Network, Shape};
use shardwire::{Action, Bytes, Compression, Config, Priority, StreamAction};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tokio_util::codec::Decoder;

use crate::support::recorder::Recorder;
use crate::support::script::{Head, Script, encode, hello_offering, opening};
use crate::support::*;

fn noise(length: usize) -> Vec<u8> {
    let mut noise = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut noise);
    noise
}

/// Data of which about `percent` remains.
fn shrinking_to(percent: usize, length: usize) -> Bytes {
    let mut data = noise(length);
    data.chunks_mut(1000).for_each(|run| run.iter_mut().skip(10 * percent).for_each(|b| *b = 0));
    data.into()
}

fn zstd_frame(kind: Kind, call: u64, part: &[u8], after: usize) -> Frame {
    let block = zstd::bulk::compress(part, 1).unwrap();
    let body = [&(part.len() as u32).to_be_bytes()[..], &[0; 4], &block].concat();
    let remaining = (part.len() - body.len() + after) as u32;
    Frame::new(kind, call, body.into()).with_flags(Flags::ZSTD).with_remaining(remaining)
}

#[tokio::test(start_paused = true)]
async fn a_stalled_process_does_not_blame_a_peer_whose_frames_are_compressed() {
    let server = service(Config::default())
        .handle(Action::<Bytes, ()>::new("test"), |_, _| async { Ok(()) });
    let mut socket = server.build().unwrap().pipe().await.unwrap();
    let message = Head::default().request(1, &encode(&Bytes::from(vec![7; 600_000])));
    let (first, rest) = message.body().split_at(100);
    let begin = |call| {
        Frame::new(Kind::Request, call, first.to_vec().into()).with_remaining(rest.len() as u32)
    };
    for bytes in [&opening([hello_offering(3)])[..], &opening([begin(1), begin(2)])[8..]] {
        socket.write_all(bytes).await.unwrap();
        settle().await;
    }

    // All the rest is there when the connection's task next runs, but its clock has run out by then.
    let (mut frames, mut after) = (Vec::new(), rest.len());
    for part in rest.chunks(210_000) {
        after -= part.len();
        frames.extend([1, 2].map(|call| zstd_frame(Kind::More, call, part, after)));
    }
    socket.write_all(&opening(frames)[8..]).await.unwrap();
    tokio::time::advance(Duration::from_secs(11)).await;
    settle().await;

    let (mut codec, mut wire) = (FrameCodec::new(MIB), BytesMut::with_capacity(10_000));
    socket.read_buf(&mut wire).await.unwrap();
    let kinds = std::iter::from_fn(|| codec.decode(&mut wire).unwrap()).map(|frame| frame.kind());
    let kinds = Vec::from_iter(kinds.filter(|&kind| kind != Kind::Ping));
    assert_eq!(kinds, [Kind::Hello, Kind::Reply, Kind::Reply]);
}

#[tokio::test(start_paused = true)]
async fn compressed_bulk_streams_to_slow_readers_leave_room_for_an_urgent_request() {
    const SNAPSHOT: StreamAction<(), Bytes, ()> =
        StreamAction::new("snapshot").priority(Priority::Bulk);
    const APPEND: Action<Bytes, ()> = Action::new("append").priority(Priority::Urgent);
    for compression in [Compression::Off, Compression::Lz4] {
        let chunk = shrinking_to(70, 250 * KIB);
        let server =
            service(with_budget(16 * MIB).send_budget(shardwire::breaker::Breaker::new(256 * MIB)))
                .handle(APPEND, |_, _| async { Ok(()) })
                .handle_stream(SNAPSHOT, move |(), mut chunks, _| {
                    let chunk = chunk.clone();
                    async move {
                        loop {
                            chunks.send(chunk.clone()).await?;
                        }
                    }
                })
                .build()
                .unwrap();
        let network = Network::new(Shape::default().buffer_bytes(16 * KIB));
        network.node("server").serve(&server);
        let mut held = Vec::new();
        for index in 0..100 {
            let name = format!("reader {index}");
            let client = network.node(&name).client(Config::default().compression(compression));
            let client = client.build().unwrap();
            let node = client.remote("server");
            node.connect().await.unwrap();
            network.link("server", &name).stall();
            held.push((
                client,
                tokio::spawn(async move {
                    let _stream = node.stream(SNAPSHOT, ()).await;
                    std::future::pending::<()>().await;
                }),
            ));
            settle().await;
        }
        let used = server.stats().budgets[0].used_bytes;
        let leader = network.node("leader").client(Config::default()).build().unwrap();
        let started = tokio::time::Instant::now();
        let result = leader.remote("server").call(APPEND, bytes(1500 * KIB)).await.map(drop);
        let took = started.elapsed();
        assert_eq!(result, Ok(()), "{compression:?}, with {used} bytes used");
        assert!(took < Duration::from_secs(1), "{took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn text_that_alternates_with_noise_is_sometimes_compressed() {
    let link = Link::simulated(
        service(Config::default()),
        Config::default().compression(Compression::Lz4),
    );
    let recorder = Recorder::watch(&link.network);
    let mut noisy = link.node.upload(PUT, ()).await.unwrap();
    let mut zeros = link.node.upload(PUT, ()).await.unwrap();
    for _ in 0..500 {
        noisy.send(noise(8 * KIB).into()).await.unwrap();
        settle().await;
        zeros.send(vec![0; 8 * KIB].into()).await.unwrap();
        settle().await;
    }
    let compressed =
        recorder.take_records().iter().filter(|record| record.compression().is_some()).count();
    assert!(compressed > 0, "none of 500 chunks of zeros was compressed");
}

#[tokio::test(start_paused = true)]
async fn a_compressed_request_that_has_wholly_arrived_is_admitted_as_a_plain_one_is() {
    let take = Action::<Bytes, ()>::new("take");
    let budget = shardwire::breaker::Breaker::new(64 * MIB);
    let server =
        service(Config::default().budget(budget.clone())).handle(take, |_, _| async { Ok(()) });
    let link = Link::simulated(server, Config::default());
    link.node.connect().await.unwrap();
    let mut held = Vec::new();
    while budget.used() < 64 * MIB / 128 * 125 {
        held.push(budget.try_reserve(16 * KIB).unwrap());
    }
    for compression in [Compression::Off, Compression::Lz4] {
        let result =
            link.node.call(take, vec![0; 2000].into()).compression(compression).await.map(drop);
        assert!(result.is_ok(), "{compression:?}: {result:?}");
    }
}

#[test]
fn auto_does_not_use_zstd_on_a_link_that_is_quicker_than_zstd() {
    let mut script = Script::caller_with(Config::default(), hello_offering(2));
    let options = CallOptions {
        compression: Compression::Auto,
        ..CallOptions::new("test", script.budget.clone())
    };
    // Each batch waits for a link of 300 MB/s.
    for _ in 0..2000 {
        script.open_with(&options, 3000);
        let batch = script.end.poll_transmit(script.now).unwrap();
        script.end.handle_blocked(script.now, &batch);
        script.now += Duration::from_secs_f64(batch.bytes.remaining() as f64 / 300e6);
    }
    script.open_with(&options, 3000);
    let mut batch = script.end.poll_transmit(script.now).unwrap();
    Compressor::default().compress(&mut batch, &script.budget);
    assert_eq!(batch.bytes.chunk()[1], Flags::NONE.bits());
}

#[tokio::test(start_paused = true)]
async fn auto_stops_soon_after_one_hiccup_on_a_quick_link() {
    let link = Link::simulated(
        service(Config::default()),
        Config::default().compression(Compression::Auto),
    );
    let zeros = Bytes::from(vec![0; 4 * MIB]);
    let mut upload = link.node.upload(PUT, ()).await.unwrap();
    upload.send(zeros.slice(..255 * KIB)).await.unwrap();
    upload.finish().await.unwrap();
    link.to_server().stall();
    let call = tokio::spawn(link.node.call(ECHO, zeros.clone()).into_future());
    sleep(Duration::from_millis(500)).await;
    link.to_server().resume();
    call.await.unwrap().unwrap();
    // The link takes everything at once from here on.
    sleep(Duration::from_secs(3600)).await;
    for _ in 0..50 {
        link.node.call(ECHO, zeros.clone()).await.unwrap();
    }
    let before = link.to_server().carried_bytes();
    link.node.call(ECHO, zeros.clone()).await.unwrap();
    let carried = link.to_server().carried_bytes() - before;
    assert!(
        carried as usize > zeros.len(),
        "an hour and 200 MiB later, 4 MiB went as {carried} bytes"
    );
}
