//! Readers as streams of `Bytes`, and such streams as readers.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncReadExt, ReadBuf};

use crate::breaker::Charged;
use crate::failure::Failure;

/// The most that encoding adds to `Bytes`, which is their length.
const LENGTH_BYTES: usize = 5;

/// The next chunk of a reader, of at most `chunk_bytes` when it is encoded, or `None` at the end.
/// It waits for the first byte only, so that a pipe's data is not held back.
pub(super) async fn read_chunk(
    reader: &mut (impl AsyncRead + Unpin),
    chunk_bytes: usize,
) -> io::Result<Option<Bytes>> {
    let mut chunk = Vec::with_capacity(chunk_bytes.saturating_sub(LENGTH_BYTES).max(1));
    let mut last_read = reader.read_buf(&mut chunk).await?;
    while last_read > 0 && chunk.len() < chunk.capacity() {
        last_read = reader.read_buf(&mut chunk).now_or_never().transpose()?.unwrap_or(0);
    }
    // The send budget counts the length, so that must be all that it holds.
    chunk.shrink_to_fit();
    Ok((!chunk.is_empty()).then(|| chunk.into()))
}

/// Unlike tokio-util's `StreamReader`, this frees each chunk before it waits for room for the next,
/// and repeats its failure, so that a cut stream never seems to have ended.
pub(super) struct ChunkReader<S> {
    chunks: S,
    current: Result<Bytes, Failure>,
}

impl<S> ChunkReader<S> {
    pub(super) fn new(chunks: S, failure: Option<Failure>) -> Self {
        Self { chunks, current: failure.map_or(Ok(Bytes::new()), Err) }
    }
}

impl<S: Stream<Item = Result<Charged<Bytes>, Failure>> + Unpin> AsyncBufRead for ChunkReader<S> {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        while this.current.as_ref().is_ok_and(Bytes::is_empty) {
            let Some(next) = ready!(this.chunks.poll_next_unpin(cx)) else { break };
            this.current = next.map(Charged::into_inner);
            Pin::new(&mut *this).consume(0);
        }
        Poll::Ready(this.current.as_deref().map_err(|failure| io::Error::other(failure.clone())))
    }

    fn consume(mut self: Pin<&mut Self>, bytes: usize) {
        match &mut self.current {
            Ok(chunk) if bytes < chunk.len() => chunk.advance(bytes),
            Ok(chunk) => *chunk = Bytes::new(),
            Err(_) => {}
        }
    }
}

impl<S: Stream<Item = Result<Charged<Bytes>, Failure>> + Unpin> AsyncRead for ChunkReader<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let ready = ready!(self.as_mut().poll_fill_buf(cx))?;
        let bytes = ready.len().min(buffer.remaining());
        buffer.put_slice(&ready[..bytes]);
        self.consume(bytes);
        Poll::Ready(Ok(()))
    }
}
