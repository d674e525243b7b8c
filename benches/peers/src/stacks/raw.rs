//! Plain TCP that moves the same bytes, with no framing, checks or hits to tell apart.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;

use crate::corpus;
use crate::job::{Consumer, Fetch, Peer, REPLY, REQUEST};

pub async fn serve(listener: TcpListener) -> Result<()> {
    let mut stream = listener.accept().await?.0;
    stream.set_nodelay(true)?;
    // Room to spare, so that tokio sees a short read and does not try another.
    let mut request = [0; 1024];
    loop {
        match stream.read(&mut request).await? {
            0 => return Ok(()),
            8 => {
                let number =
                    |at: usize| u32::from_be_bytes([0, 1, 2, 3].map(|byte| request[at + byte]));
                stream.write_all(&corpus::get(number(0) as usize, number(4) as usize).all).await?;
            }
            _ => stream.write_all(REPLY).await?,
        }
    }
}

#[derive(Clone)]
pub struct Connection(Arc<Mutex<(TcpStream, Vec<u8>)>>);

impl Connection {
    async fn exchange(&self, request: &[u8], reply_bytes: usize) -> Result<usize> {
        let (stream, buffer) = &mut *self.0.lock().await;
        stream.write_all(request).await?;
        let mut received = 0;
        while received < reply_bytes {
            let bytes = stream.read(buffer).await?;
            ensure!(bytes > 0, "the server closed the connection");
            received += bytes;
        }
        Ok(received)
    }
}

impl Peer for Connection {
    type Prepared = Fetch;

    async fn connect(address: &str, _: usize, _: Fetch) -> Result<Vec<Self>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(vec![Self(Arc::new(Mutex::new((stream, vec![0; 256 << 10]))))])
    }

    async fn call(&mut self) -> Result<usize> {
        self.exchange(REQUEST, REPLY.len()).await
    }

    async fn prepare(&mut self, fetch: Fetch) -> Result<Fetch> {
        Ok(fetch)
    }

    async fn fetch(&mut self, fetch: &Fetch, consumer: &mut Consumer) -> Result<()> {
        let request = [fetch.hits as u32, fetch.hit_bytes as u32].map(u32::to_be_bytes);
        let bytes = self.exchange(request.as_flattened(), fetch.hits * fetch.hit_bytes).await?;
        consumer.take(bytes / fetch.hit_bytes, bytes);
        Ok(())
    }
}
