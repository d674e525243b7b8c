//! One end of a simulated connection, as a byte stream.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::Buf;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep_until};

use super::Network;
use super::state::{End, State};
use crate::rpc::now;

/// One end of a connection on a [`Network`].
///
/// As with TCP, bytes that reach a socket that has been dropped reset the connection, and what
/// that socket wrote and has not yet arrived is lost.
#[derive(Debug)]
pub struct Socket {
    network: Network,
    outgoing: usize,
    incoming: usize,
    next_arrival: Option<Pin<Box<Sleep>>>,
}

impl Socket {
    pub(super) fn new(network: Network, outgoing: usize, incoming: usize) -> Self {
        Self { network, outgoing, incoming, next_arrival: None }
    }

    /// Runs `work` under the network's lock, and then wakes whoever it has listed.
    fn with_state<T>(&self, work: impl FnOnce(&mut State, &mut Vec<Waker>) -> T) -> T {
        let mut wake = Vec::new();
        let result = work(&mut self.network.state(), &mut wake);
        wake.into_iter().for_each(Waker::wake);
        result
    }

    fn write(&self, state: &mut State, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        if state.is_writer_frozen(self.outgoing) {
            return Poll::Pending;
        }
        let pipe = &state.pipes[self.outgoing];
        if pipe.end.is_some() {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        if !pipe.has_reader && !state.is_held_up(self.incoming) {
            [self.outgoing, self.incoming].iter().for_each(|&pipe| state.pipes[pipe].reset(now()));
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let room = state.room(self.outgoing);
        if room == 0 {
            return Poll::Pending;
        }
        let mut written = 0;
        for slice in slices {
            let part = &slice[..slice.len().min(room - written)];
            if !part.is_empty() {
                state.send(now(), self.outgoing, part)?;
                written += part.len();
            }
        }
        Poll::Ready(Ok(written))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut next_arrival = None;
            let read = self.with_state(|state, wake| {
                let is_held_up = state.is_held_up(self.incoming);
                let pipe = &mut state.pipes[self.incoming];
                if !is_held_up {
                    next_arrival = pipe.deliver(now());
                }
                if is_held_up
                    || (pipe.arrived_bytes == 0 && (next_arrival.is_some() || pipe.end.is_none()))
                {
                    pipe.reader = Some(cx.waker().clone());
                    return Poll::Pending;
                }
                if pipe.arrived_bytes == 0 && pipe.end == Some(End::Reset) {
                    return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
                }
                while pipe.arrived_bytes > 0 && buffer.remaining() > 0 {
                    let chunk = pipe.bytes.chunk();
                    let length = chunk.len().min(pipe.arrived_bytes).min(buffer.remaining());
                    buffer.put_slice(&chunk[..length]);
                    pipe.bytes.advance(length);
                    pipe.arrived_bytes -= length;
                }
                if state.is_worth_writing(self.incoming) {
                    wake.extend(state.pipes[self.incoming].writer.take());
                }
                Poll::Ready(Ok(()))
            });
            let (Poll::Pending, Some(due)) = (&read, next_arrival) else { return read };
            let timer = self.next_arrival.get_or_insert_with(|| Box::pin(sleep_until(due.into())));
            timer.as_mut().reset(due.into());
            ready!(timer.as_mut().poll(cx));
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.with_state(|state, wake| {
            let written = self.write(state, slices);
            match written {
                Poll::Pending => state.pipes[self.outgoing].writer = Some(cx.waker().clone()),
                Poll::Ready(Ok(_)) => wake.extend(state.pipes[self.outgoing].reader.take()),
                Poll::Ready(Err(_)) => {
                    wake.extend(state.pipes[self.outgoing].take_wakers());
                    wake.extend(state.pipes[self.incoming].take_wakers());
                }
            }
            written
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.with_state(|state, wake| {
            let pipe = &mut state.pipes[self.outgoing];
            pipe.end.get_or_insert(End::Closed);
            wake.extend(pipe.reader.take());
        });
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.with_state(|state, wake| {
            let both = [self.outgoing, self.incoming];
            wake.extend(both.iter().flat_map(|&pipe| state.pipes[pipe].take_wakers()));
            if !state.pipes[self.outgoing].has_reader {
                return both.iter().for_each(|&pipe| drop(state.pipes.remove(pipe)));
            }
            state.pipes[self.incoming].has_reader = false;
            state.pipes[self.outgoing].end.get_or_insert(End::Closed);
            if !state.pipes[self.incoming].bytes.is_empty() {
                both.iter().for_each(|&pipe| state.pipes[pipe].reset(now()));
            }
        });
    }
}
