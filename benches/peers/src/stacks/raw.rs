//! Plain TCP that moves the same bytes, with no framing, checks or hits to tell apart.

use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use crate::corpus;
use crate::job::{Consumer, Fetch, Job, Peer, REPLY, REQUEST, Setup};

pub async fn serve(setup: Setup) -> Result<()> {
    let mut socket = Socket::new(setup.link.listen_once()?.accept().await?.0)?;
    let (request_bytes, reply) = match setup.job {
        Job::Throughput(fetch) => {
            (REQUEST.len(), &corpus::get(fetch.hits, fetch.hit_bytes).all[..])
        }
        Job::Upload(fetch) => (fetch.bytes(), REPLY),
        _ => (REQUEST.len(), REPLY),
    };
    while socket.read(request_bytes).await.is_ok() {
        socket.stream.write_all(reply).await?;
    }
    Ok(())
}

struct Socket {
    stream: TcpStream,
    buffer: Vec<u8>,
}

impl Socket {
    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, buffer: vec![0; 256 << 10] })
    }

    /// Reads at least so many bytes, and returns how many there were.
    async fn read(&mut self, expected_bytes: usize) -> Result<usize> {
        let mut received = 0;
        while received < expected_bytes {
            let bytes = self.stream.read(&mut self.buffer).await?;
            ensure!(bytes > 0, "the peer closed the connection");
            received += bytes;
        }
        Ok(received)
    }
}

#[derive(Clone)]
pub struct Connection(Arc<Mutex<Socket>>, Fetch);

impl Connection {
    async fn exchange(&self, request: &[u8], reply_bytes: usize) -> Result<usize> {
        let mut socket = self.0.lock().await;
        socket.stream.write_all(request).await?;
        socket.read(reply_bytes).await
    }
}

impl Peer for Connection {
    type Prepared = Fetch;

    async fn connect(address: &str, _: usize, setup: Setup) -> Result<Vec<Self>> {
        let socket = Socket::new(TcpStream::connect(address).await?)?;
        Ok(vec![Self(Arc::new(Mutex::new(socket)), setup.job.fetch())])
    }

    async fn call(&mut self) -> Result<usize> {
        self.exchange(REQUEST, REPLY.len()).await
    }

    async fn prepare(&mut self, fetch: Fetch) -> Result<Fetch> {
        Ok(fetch)
    }

    async fn fetch(&mut self, fetch: &Fetch, consumer: &mut Consumer) -> Result<()> {
        let bytes = self.exchange(REQUEST, fetch.bytes()).await?;
        consumer.take(bytes / fetch.hit_bytes, bytes);
        Ok(())
    }

    /// The server replies once it has counted them all.
    async fn upload(&mut self, _: &'static [Bytes]) -> Result<usize> {
        let all = &corpus::get(self.1.hits, self.1.hit_bytes).all;
        self.exchange(all, REPLY.len()).await.map(|_| all.len())
    }
}
