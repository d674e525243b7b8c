//! Cuts, flipped bits, silence and strangers.

use std::time::Duration;

use futures_util::StreamExt;
use shardwire::{Client, Code, Config, Failure, testing};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;

use crate::support::*;

const SIZES: [usize; 3] = [40, 0, 25];

/// A pair of nodes, and the link to the server and the link back.
fn pair() -> (Link, [testing::Link; 2]) {
    let link = Link::simulated(service(Config::default()), Config::default());
    let directions = [link.to_server(), link.to_client()];
    (link, directions)
}

/// Whatever arrives must be right, and an end without an error must be the whole.
async fn checked_stream(link: &Link) -> Result<(), Failure> {
    let mut stream = link.node.stream(CHUNKS, SIZES.to_vec()).chunk_bytes(50).await?;
    let mut expected = SIZES.iter();
    while let Some(chunk) = stream.next().await {
        assert_eq!(*chunk?, bytes(*expected.next().unwrap()));
    }
    assert_eq!((expected.len(), *stream.reply().await?), (0, 3));
    Ok(())
}

/// Each byte of an exchange without faults, by its direction and its offset.
async fn every_byte() -> Vec<(usize, u64)> {
    let (link, directions) = pair();
    checked_stream(&link).await.unwrap();
    let offsets = |direction: usize| 0..directions[direction].carried_bytes();
    (0..2).flat_map(|direction| offsets(direction).map(move |at| (direction, at))).collect()
}

#[tokio::test(start_paused = true)]
async fn a_cut_at_any_byte_is_an_error_and_never_a_shorter_result() {
    for (direction, at) in every_byte().await {
        let (link, directions) = pair();
        directions[direction].cut_after(at);
        let failure = checked_stream(&link).await.unwrap_err();
        assert_eq!(failure.code(), Code::CONNECTION_LOST, "at {at}");
        checked_stream(&link).await.unwrap();
        link.finish().await;
    }
}

/// FRM-2
#[tokio::test(start_paused = true)]
async fn any_single_flipped_bit_is_detected() {
    for (direction, at) in every_byte().await {
        for bit in 0..8 {
            let (link, directions) = pair();
            directions[direction].corrupt_after(at, bit);
            match checked_stream(&link).await {
                // The listener said that the damaged request never ran, so it was sent again.
                Ok(()) => assert_eq!((direction, link.network.connections_total()), (0, 2)),
                Err(failure) => {
                    assert!(at < 8 || failure.code() == Code::CORRUPT, "{at}: {failure:?}")
                }
            }
            link.finish().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_link_is_noticed_by_ping_and_the_next_call_dials_again() {
    let (link, directions) = pair();
    link.node.call(BYTES, 1).await.unwrap();
    directions.iter().for_each(testing::Link::stall);
    let started = Instant::now();
    let failure = link.node.call(BYTES, 1).await.unwrap_err();
    assert_eq!(failure.code(), Code::CONNECTION_LOST, "{failure:?}");
    assert!(!failure.never_ran(), "{failure:?}");
    assert_eq!(started.elapsed(), Duration::from_secs(20));
    directions.iter().for_each(testing::Link::resume);
    link.node.call(BYTES, 1).await.unwrap();
    assert_eq!(link.network.connections_total(), 2);
    link.finish().await;
}

const STRANGERS: [(&[u8], &str); 8] = [
    (b"GET / HTTP/1.1\r\n", "HTTP"),
    (b"HTTP/1.1 400 Bad Request\r\n", "HTTP"),
    (b"G", "HTTP"),
    (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "HTTP/2"),
    (b"\0\0\x06\x04\0\0\0\0\0", "HTTP/2"),
    (b"\x16\x03\x01\x02\0", "TLS"),
    (b"SSH-2.0-x\r\n", "SSH"),
    (b"*1\r\n", "an unknown protocol"),
];

/// FRM-1
#[tokio::test]
async fn a_stranger_that_dials_is_closed_at_its_first_bytes() {
    let link = Link::tcp(
        service(Config::default().connect_timeout(Duration::from_secs(600))),
        Config::default(),
    )
    .await;
    for (first, _) in STRANGERS {
        let mut stranger = TcpStream::connect(link.node.address()).await.unwrap();
        stranger.write_all(first).await.unwrap();
        assert_eq!(stranger.read(&mut [0]).await.unwrap_or(0), 0);
    }
    assert_eq!(link.server.stats().handshakes_failed_total, STRANGERS.len() as u64);
    link.finish().await;
}

#[tokio::test]
async fn a_client_says_what_it_seems_to_have_dialled() {
    let client = Client::new(Config::default()).unwrap();
    for (first, name) in STRANGERS {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let node = client.remote(listener.local_addr().unwrap());
        let stranger = async {
            let mut socket = listener.accept().await.unwrap().0;
            socket.write_all(first).await.unwrap();
            socket
        };
        let failure = tokio::join!(node.connect(), stranger).0.unwrap_err();
        assert_eq!((failure.code(), failure.is_temporary()), (Code::INCOMPATIBLE, false));
        assert!(failure.message().contains(&format!("seems to speak {name};")), "{failure}");
    }
    client.close().await;
    assert_eq!(client.budget().used(), 0);
}
