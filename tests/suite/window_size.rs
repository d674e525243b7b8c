//! Windows that size themselves.

use std::time::Duration;

use futures_util::TryStreamExt;
use shardwire::testing::Shape;
use shardwire::{Bytes, Config, Streaming};
use tokio::time::{Instant, sleep};

use crate::support::*;

const ROUND_TRIP: Duration = Duration::from_millis(20);
const CHUNK_BYTES: usize = 250 * KIB;

fn shape(rate: u64, round_trip: Duration) -> Shape {
    Shape::default().rate(rate).delay(round_trip / 2).buffer_bytes(64 * MIB)
}

fn link_of(shape: Shape) -> Link {
    Link::shaped(service(Config::default()), Config::default(), shape)
}

/// It holds 8 MB in a round trip.
fn distant(client: Config) -> Link {
    Link::shaped(service(Config::default()), client, shape(400_000_000, ROUND_TRIP))
}

async fn open(link: &Link, mib: usize) -> Streaming<Bytes, usize> {
    link.node.connect().await.unwrap();
    link.node.stream(CHUNKS, vec![CHUNK_BYTES; mib * MIB / CHUNK_BYTES]).await.unwrap()
}

/// Returns the largest window that the stream has had.
async fn read(stream: &mut Streaming<Bytes, usize>, chunks: usize, pause: Duration) -> usize {
    let mut largest = stream.window_bytes();
    for _ in 0..chunks {
        if stream.try_next().await.unwrap().is_none() {
            break;
        }
        largest = largest.max(stream.window_bytes());
        if !pause.is_zero() {
            sleep(pause).await;
        }
    }
    largest
}

async fn round_trips_to_fetch(link: &Link, mib: usize) -> f64 {
    let mut stream = open(link, mib).await;
    let started = Instant::now();
    read(&mut stream, usize::MAX, Duration::ZERO).await;
    started.elapsed().div_duration_f64(ROUND_TRIP)
}

async fn round_trips_to_upload(link: &Link, mib: usize) -> f64 {
    let (mut upload, chunk) = (link.node.upload(PUT, ()).await.unwrap(), bytes(CHUNK_BYTES));
    let started = Instant::now();
    for _ in 0..mib * MIB / CHUNK_BYTES {
        upload.send(chunk.clone()).await.unwrap();
    }
    upload.finish().await.unwrap();
    started.elapsed().div_duration_f64(ROUND_TRIP)
}

#[tokio::test(start_paused = true)]
async fn a_quick_reader_fills_a_distant_link_and_the_next_stream_starts_at_that_pace() {
    let link = distant(Config::default());
    let first = round_trips_to_fetch(&link, 64).await;
    assert!(first < 16.0, "{first}; a window of 1 MiB takes 64");
    let second = round_trips_to_fetch(&link, 8).await;
    assert!(second < 2.5, "{second}; the link takes 2");
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn the_window_of_an_upload_sizes_itself_too() {
    let link = distant(Config::default());
    let first = round_trips_to_upload(&link, 64).await;
    assert!(first < 18.0, "{first}; a window of 1 MiB takes 64");
    let second = round_trips_to_upload(&link, 8).await;
    assert!(second < 2.5, "{second}; the link takes 2");
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_window_that_is_set_keeps_its_size() {
    let link = distant(Config::default().window_bytes(MIB));
    assert_eq!(read(&mut open(&link, 16).await, usize::MAX, Duration::ZERO).await, MIB);
    link.finish().await;

    let link = distant(Config::default());
    round_trips_to_fetch(&link, 32).await;
    let call = link.node.stream(CHUNKS, vec![CHUNK_BYTES; 64]).window_bytes(2 * MIB);
    assert_eq!(read(&mut call.await.unwrap(), usize::MAX, Duration::ZERO).await, 2 * MIB);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn the_window_of_a_slow_reader_never_grows() {
    for (burst_chunks, pause) in [(1, ROUND_TRIP), (3, 10 * ROUND_TRIP), (4, 50 * ROUND_TRIP)] {
        let link = distant(Config::default());
        let mut stream = open(&link, 16).await;
        for _ in 0..12 {
            assert_eq!(read(&mut stream, burst_chunks, Duration::ZERO).await, MIB, "{pause:?}");
            sleep(pause).await;
        }
        drop(stream);
        link.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_window_shrinks_with_its_readers_pace_and_gives_its_memory_back() {
    let link = distant(Config::default());
    let mut stream = open(&link, 128).await;
    assert_eq!(read(&mut stream, 256, Duration::ZERO).await, 16 * MIB);
    read(&mut stream, 100, ROUND_TRIP).await;
    assert_eq!(stream.window_bytes(), MIB);
    assert!(link.client.budget().used() < MIB + 64 * KIB);
    drop(stream);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_connection_forgets_a_window_that_no_stream_needs() {
    let link = distant(Config::default());
    round_trips_to_fetch(&link, 64).await;
    assert_eq!(open(&link, 1).await.window_bytes(), 16 * MIB);
    sleep(Duration::from_secs(25)).await;
    assert_eq!(open(&link, 1).await.window_bytes(), MIB);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_window_does_not_grow_with_the_queue_of_a_slow_link() {
    let link = link_of(shape(5_000_000, ROUND_TRIP));
    assert_eq!(read(&mut open(&link, 32).await, usize::MAX, Duration::ZERO).await, MIB);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn grown_windows_that_nobody_reads_leave_other_streams_their_usual_one() {
    let link = distant(Config::default());
    let mut paused = Vec::new();
    for _ in 0..5 {
        paused.push(open(&link, 128).await);
        read(paused.last_mut().unwrap(), 128, Duration::ZERO).await;
    }
    let round_trips = round_trips_to_fetch(&link, 8).await;
    assert!(round_trips < 12.0, "{round_trips}; a chunk at a time takes 33");
    drop(paused);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_uploads_window_does_not_grow_with_the_queue_of_a_slow_link() {
    let link = link_of(shape(5_000_000, ROUND_TRIP));
    let (mut upload, mut peak) = (link.node.upload(PUT, ()).await.unwrap(), 0);
    for _ in 0..256 {
        upload.send(bytes(CHUNK_BYTES)).await.unwrap();
        peak = peak.max(link.server.stats().budgets[0].used_bytes);
    }
    let started = Instant::now();
    link.node.call(ECHO, bytes(1)).await.unwrap();
    let call = started.elapsed();
    assert!(
        peak < MIB + 300 * KIB,
        "the listener reserved {} KiB; a call took {call:?}",
        peak / KIB
    );
}

#[tokio::test(start_paused = true)]
async fn one_late_hello_does_not_inflate_the_window() {
    let link = link_of(shape(5_000_000, ROUND_TRIP));
    let back = link.to_client();
    back.stall();
    tokio::spawn(async move {
        sleep(Duration::from_millis(500)).await;
        back.resume();
    });
    let mut stream = open(&link, 128).await;
    read(&mut stream, 400, Duration::ZERO).await;
    let (window, started) = (stream.window_bytes(), Instant::now());
    link.node.call(ECHO, bytes(1)).await.unwrap();
    assert!(window == MIB, "{} KiB after 20 s; a call took {:?}", window / KIB, started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_window_follows_a_round_trip_that_has_risen() {
    let link = link_of(shape(400_000_000, Duration::from_millis(2)));
    round_trips_to_fetch(&link, 8).await;
    link.to_client().set_shape(shape(400_000_000, ROUND_TRIP));
    link.to_server().set_shape(shape(400_000_000, ROUND_TRIP));
    sleep(Duration::from_secs(600)).await;
    round_trips_to_fetch(&link, 64).await;
    let round_trips = round_trips_to_fetch(&link, 64).await;
    assert!(round_trips < 16.0, "{round_trips} round trips, ten minutes after the change");
}

#[tokio::test(start_paused = true)]
async fn a_window_shrinks_by_an_eighth_in_each_round_trip() {
    let link = distant(Config::default());
    round_trips_to_fetch(&link, 64).await;
    let mut stream = open(&link, 128).await;
    read(&mut stream, 6, Duration::from_secs(1)).await;
    assert!(
        stream.window_bytes() == MIB,
        "{} KiB after 300 round trips",
        stream.window_bytes() / KIB
    );
}

#[tokio::test(start_paused = true)]
async fn two_streams_that_were_never_read_do_not_hold_a_quick_one_back() {
    let link = distant(Config::default());
    round_trips_to_fetch(&link, 64).await;
    let mut unread = Vec::new();
    for _ in 0..2 {
        unread.push(open(&link, 64).await);
        sleep(10 * ROUND_TRIP).await;
    }
    sleep(Duration::from_secs(60)).await;
    let held = link.client.budget().used() / KIB;
    let round_trips = round_trips_to_fetch(&link, 64).await;
    assert!(round_trips < 16.0, "{round_trips} round trips, while they hold {held} KiB");
}

#[tokio::test(start_paused = true)]
async fn a_silent_stream_does_not_make_all_later_ones_start_small() {
    let link = distant(Config::default());
    round_trips_to_fetch(&link, 64).await;
    let _silent = link.node.duplex(MIRROR, ()).await.unwrap();
    sleep(Duration::from_secs(60)).await;
    let held = link.client.budget().used() / KIB;
    round_trips_to_fetch(&link, 64).await;
    let round_trips = round_trips_to_fetch(&link, 8).await;
    assert!(round_trips < 3.2, "{round_trips} round trips, while it holds {held} KiB");
}

#[tokio::test(start_paused = true)]
async fn quick_streams_share_the_room_to_grow() {
    let link = link_of(shape(4_000_000_000, ROUND_TRIP));
    let mut counts = Vec::new();
    let mut tasks = Vec::new();
    let end = Instant::now() + Duration::from_millis(600);
    for _ in 0..4 {
        let mut stream = open(&link, 1024).await;
        tasks.push(tokio::spawn(async move {
            let mut chunks = 0;
            while Instant::now() < end {
                stream.try_next().await.unwrap();
                chunks += usize::from(end - Instant::now() < Duration::from_millis(200));
            }
            chunks
        }));
        sleep(4 * ROUND_TRIP).await;
    }
    for task in tasks {
        counts.push(task.await.unwrap());
    }
    let (least, most) = (counts.iter().min().unwrap(), counts.iter().max().unwrap());
    assert!(least * 3 > *most, "chunks in the last 10 round trips: {counts:?}");
}
