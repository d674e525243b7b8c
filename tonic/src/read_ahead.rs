//! Reads a response ahead of its user while the request is still being sent.
//!
//! Many clients send all their messages before they read any answer. A server whose answers have no
//! credit stops reading, so such a call would stand still. HTTP/2's window hides that for megabytes
//! of answers, where credit, which each message pays a fixed cost out of, would not.

use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http_body::{Body, Frame};
use tokio::sync::mpsc;
use tonic::Status;

use crate::response_body::ResponseBody;

/// What a body gives. `None` is its end.
type Next = Option<Result<Frame<Bytes>, Status>>;

/// Dropping it before its end cancels the call.
#[derive(Debug)]
pub struct ReadAhead {
    /// `None` once the last frame has been taken.
    frames: Option<mpsc::Receiver<Next>>,
}

impl ReadAhead {
    /// Starts a task that reads `body`, and joins up to `most_bytes` of its data.
    pub fn start(body: ResponseBody, most_bytes: usize) -> Self {
        let (sender, frames) = mpsc::channel(1);
        tokio::spawn(read(body, sender, most_bytes));
        Self { frames: Some(frames) }
    }
}

impl Body for ReadAhead {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let Some(frames) = &mut self.frames else { return Poll::Ready(None) };
        let cut = || Some(Err(Status::cancelled("the runtime that opened the call has shut down")));
        let next = ready!(frames.poll_recv(cx)).unwrap_or_else(cut);
        if !matches!(&next, Some(Ok(frame)) if frame.is_data()) {
            self.frames = None;
        }
        Poll::Ready(next)
    }
}

/// Ends with `None` if the user has dropped the response.
async fn read(mut body: ResponseBody, user: mpsc::Sender<Next>, most_bytes: usize) -> Option<()> {
    let data = |bytes| Some(Ok(Frame::data(bytes)));
    let mut unread = BytesMut::new();
    let last = loop {
        let may_read = unread.is_empty() || (unread.len() < most_bytes && body.is_request_open());
        tokio::select! {
            biased;
            () = user.closed() => return None,
            place = user.reserve(), if !unread.is_empty() => {
                place.ok()?.send(data(mem::take(&mut unread).freeze()));
            }
            next = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)), if may_read => {
                let Some(bytes) = next.as_ref().and_then(|it| it.as_ref().ok()?.data_ref()) else {
                    break next;
                };
                // A user who keeps up gets the data without a copy.
                match user.try_reserve() {
                    Ok(place) if unread.is_empty() => place.send(next),
                    _ => unread.extend_from_slice(bytes),
                }
            }
        }
    };
    if !unread.is_empty() {
        user.send(data(unread.freeze())).await.ok()?;
    }
    user.send(last).await.ok()
}
