//! Peers that stall, trickle, or never read.

use bytes::BytesMut;
use shardwire::Bytes;
use shardwire::frame::{Frame, FrameCodec, Kind};
use shardwire::wire::{self, AppVersion, Encode, Version, Versions};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::time::{sleep, timeout};
use tokio_util::codec::Encoder;

use crate::cases::{Case, HOLD, LATE, REPLY_BYTES, bytes};
use crate::tls;

/// Being closed is what such a peer has coming, so an error is no failure of the case.
pub async fn misbehave(case: &Case, address: &str) -> std::io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_recv_buffer_size(4096)?;
    let mut socket = socket.connect(address.parse().unwrap()).await?;
    if !case.has_tls() {
        return play(case.name, &mut socket).await;
    }
    let connector = tokio_rustls::TlsConnector::from(tls::client());
    play(case.name, &mut connector.connect(tls::NAME.try_into().unwrap(), socket).await?).await
}

async fn play<S: AsyncRead + AsyncWrite + Unpin>(
    name: &str,
    socket: &mut S,
) -> std::io::Result<()> {
    fn encode(value: &impl Encode) -> Bytes {
        wire::to_bytes(value, Versions::new(Version::CALLS, AppVersion::FIRST)).unwrap()
    }
    let mut codec = FrameCodec::new(1 << 20);
    let mut send = async |socket: &mut S, frames: Vec<Frame>| {
        let mut wire = BytesMut::new();
        frames.into_iter().for_each(|frame| codec.encode(frame, &mut wire).unwrap());
        socket.write_all(&wire).await?;
        socket.flush().await
    };
    let request = |call, action: &str| {
        Frame::new(Kind::Request, call, encode(&((action.to_owned(), [0u8; 2]), 200usize)))
    };

    let hello =
        (([1u8; 4], ("shardwire".to_owned(), String::new())), (4096u32, (1u32 << 30, 4u32)));
    send(socket, vec![Frame::new(Kind::Hello, 0, encode(&hello))]).await?;
    socket.read_u8().await?;
    if name.ends_with("unread replies") {
        let body = encode(&((LATE.name().to_owned(), [0u8; 2]), REPLY_BYTES));
        send(socket, (1..=200).map(|call| Frame::new(Kind::Request, call, body.clone())).collect())
            .await?;
        // Long enough to be found not reading, and to have its room go to others.
        sleep(15 * HOLD).await;
        return Ok(());
    }
    if name == "unreading peers" {
        let flood = async {
            for batch in 0..40 {
                let calls = (batch * 1000 + 1..=batch * 1000 + 1000)
                    .map(|call| request(call, ["bytes", "unknown"][call as usize % 2]));
                send(socket, calls.collect()).await?;
            }
            Ok(())
        };
        return timeout(10 * HOLD, flood).await.unwrap_or(Ok(()));
    }
    send(socket, (1..=4).map(|call| request(call, "keep").with_remaining(100_000)).collect())
        .await?;
    for sent in 1..=30 {
        sleep(HOLD / 10).await;
        if name == "trickling peers" {
            send(socket, vec![Frame::new(Kind::More, 1, bytes(1)).with_remaining(100_000 - sent)])
                .await?;
        }
    }
    Ok(())
}
