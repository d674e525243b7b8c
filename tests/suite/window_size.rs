//! Windows that size themselves.

use std::time::Duration;

use futures_util::TryStreamExt;
use shardwire::testing::Shape;
use shardwire::{Bytes, Config, Streaming};
use tokio::time::{Instant, sleep};

use crate::support::*;

const ROUND_TRIP: Duration = Duration::from_millis(20);
const CHUNK_BYTES: usize = 250 * KIB;

/// It holds 8 MB in a round trip.
fn distant(client: Config) -> Link {
    let shape = Shape::default().rate(400_000_000).delay(ROUND_TRIP / 2).buffer_bytes(64 * MIB);
    Link::shaped(service(Config::default()), client, shape)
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
    let shape = Shape::default().rate(5_000_000).delay(ROUND_TRIP / 2).buffer_bytes(64 * MIB);
    let link = Link::shaped(service(Config::default()), Config::default(), shape);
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
