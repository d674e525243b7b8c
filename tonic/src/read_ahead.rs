//! Reads a response ahead of its user, for as long as its credit would fall short of HTTP/2's window.
//!
//! Many clients open a stream and read it only later, or send all their messages before they read
//! any answer. HTTP/2's window takes megabytes of answers meanwhile. Credit starts small and grows
//! only as it is used, and each message pays a fixed cost out of it, so such calls would stand still.

use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http_body::{Body, Frame};
use tokio::sync::mpsc;
use tonic::Status;

use crate::response_body::ResponseBody;

/// A stream that has sent this much gets the credit of a whole window, which a budget counts.
const FULL_WINDOW_AFTER_BYTES: usize = 128 << 10;

/// What a body gives. `None` is its end.
type Next = Option<Result<Frame<Bytes>, Status>>;

/// Dropping it before its status has been read, by the user or by its task, cancels the call.
#[derive(Debug)]
pub struct ReadAhead(Source);

#[derive(Debug)]
enum Source {
    Task(mpsc::Receiver<FromTask>),
    Body(Box<ResponseBody>),
    Ended,
}

enum FromTask {
    Data(Bytes),
    /// The rest needs no reading ahead.
    Rest(Box<ResponseBody>),
    Last(Next),
}

impl ReadAhead {
    /// Starts a task that reads `body`, and joins up to `most_bytes` of its data.
    pub fn start(body: ResponseBody, most_bytes: usize) -> Self {
        let (sender, receiver) = mpsc::channel(1);
        tokio::spawn(read(Box::new(body), sender, most_bytes));
        Self(Source::Task(receiver))
    }
}

impl Body for ReadAhead {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let last = loop {
            let received = match &mut self.0 {
                Source::Task(receiver) => ready!(receiver.poll_recv(cx)),
                Source::Body(body) => return Pin::new(body).poll_frame(cx),
                Source::Ended => return Poll::Ready(None),
            };
            match received {
                Some(FromTask::Data(data)) => return Poll::Ready(Some(Ok(Frame::data(data)))),
                Some(FromTask::Rest(body)) => self.0 = Source::Body(body),
                Some(FromTask::Last(last)) => break last,
                None => {
                    let cut = Status::cancelled("the runtime that opened the call has shut down");
                    break Some(Err(cut));
                }
            }
        };
        self.0 = Source::Ended;
        Poll::Ready(last)
    }
}

/// Ends with `None` if the user has dropped the response.
async fn read(
    mut body: Box<ResponseBody>,
    user: mpsc::Sender<FromTask>,
    most_bytes: usize,
) -> Option<()> {
    // The data is copied, or responses that nobody reads would keep the budget from those who do.
    let mut unread = BytesMut::new();
    let mut bytes_to_go = FULL_WINDOW_AFTER_BYTES.min(most_bytes);
    let last = loop {
        if bytes_to_go == 0 && !body.is_request_open() {
            break FromTask::Rest(body);
        }
        let may_read = unread.is_empty() || unread.len() < most_bytes;
        tokio::select! {
            biased;
            () = user.closed() => return None,
            place = user.reserve(), if !unread.is_empty() => {
                place.ok()?.send(FromTask::Data(mem::take(&mut unread).freeze()));
            }
            next = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)), if may_read => {
                let Some(data) = next.as_ref().and_then(|it| it.as_ref().ok()?.data_ref()) else {
                    break FromTask::Last(next);
                };
                bytes_to_go = bytes_to_go.saturating_sub(data.len());
                unread.extend_from_slice(data);
            }
        }
    };
    if !unread.is_empty() {
        user.send(FromTask::Data(unread.freeze())).await.ok()?;
    }
    user.send(last).await.ok()
}
