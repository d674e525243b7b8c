//! The client's end: from a call's answers to an HTTP response.

use std::future::poll_fn;
use std::mem;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{OptionFuture, select};
use futures_util::{FutureExt, StreamExt};
use http::{Response, StatusCode};
use http_body::{Body, Frame};
use shardwire::Streaming;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tonic::Status;

use crate::protocol::{Head, Metadata, Part};
use crate::status::status_of;

/// Dropping it before its end cancels the call.
#[derive(Debug)]
pub struct ResponseBody {
    /// `None` once the call has ended.
    answers: Option<Streaming<Part, Part>>,
    /// What has come, and was not yet given out.
    part: Part,
    aftermath: Aftermath,
}

/// What sees a call to its end behind the trailers. The server may still be reading the request
/// then, so the call must not be cancelled by whoever drops the response.
#[derive(Debug)]
pub struct Aftermath {
    pub runtime: Handle,
    /// The task that sends the request, unless all of that went with the headers.
    pub sending: Option<JoinHandle<()>>,
    /// How long to wait for the server once the request has ended.
    pub linger: Duration,
}

impl Aftermath {
    fn see_to_end(&mut self, mut answers: Streaming<Part, Part>) {
        let (sending, linger) = (self.sending.take(), self.linger);
        self.runtime.spawn(async move {
            let giving_up = async {
                OptionFuture::from(sending).await;
                sleep(linger).await;
            };
            select(answers.next(), pin!(giving_up)).await;
        });
    }
}

impl ResponseBody {
    /// Waits for the response's headers.
    pub(crate) async fn open(
        answers: Streaming<Part, Part>,
        aftermath: Aftermath,
    ) -> Result<Response<Self>, Status> {
        let mut body = Self { answers: Some(answers), part: Part::default(), aftermath };
        poll_fn(|cx| body.poll_part(cx)).await?;
        let Head { http_status, headers } = body.part.head.take().ok_or_else(malformed)?;
        let mut response = Response::new(body);
        *response.status_mut() = StatusCode::from_u16(http_status).map_err(|_| malformed())?;
        *response.headers_mut() = *headers.0;
        *response.version_mut() = http::Version::HTTP_2;
        Ok(response)
    }

    /// Whether all of the response has arrived.
    pub(crate) fn is_whole(&self) -> bool {
        self.answers.is_none()
    }

    /// Whether the request is still being sent.
    pub(crate) fn is_request_open(&self) -> bool {
        self.aftermath.sending.as_ref().is_some_and(|sending| !sending.is_finished())
    }

    /// Puts the next part in place.
    fn poll_part(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        let Some(answers) = &mut self.answers else { return Poll::Ready(Ok(())) };
        let answer = match ready!(answers.poll_next_unpin(cx)) {
            Some(Ok(chunk)) => Ok(chunk),
            None | Some(Err(_)) => {
                let ended = self.answers.take().and_then(|answers| answers.reply().now_or_never());
                ended.ok_or_else(malformed)?
            }
        };
        self.part = answer.map_err(status_of)?.into_inner();
        if self.part.trailers.is_none() {
            return Poll::Ready(self.answers.as_ref().map(drop).ok_or_else(malformed));
        }
        // The trailers have the whole status.
        if let Some(answers) = self.answers.take() {
            self.aftermath.see_to_end(answers);
        }
        Poll::Ready(Ok(()))
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        while self.part.data.is_empty() && self.answers.is_some() {
            ready!(self.poll_part(cx))?;
        }
        if !self.part.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(mem::take(&mut self.part.data)))));
        }
        let trailers = self.part.trailers.take().filter(|Metadata(map)| !map.is_empty());
        Poll::Ready(trailers.map(|Metadata(map)| Ok(Frame::trailers(*map))))
    }

    fn is_end_stream(&self) -> bool {
        let has_trailers = self.part.trailers.as_ref().is_some_and(|Metadata(map)| !map.is_empty());
        self.answers.is_none() && self.part.data.is_empty() && !has_trailers
    }
}

fn malformed() -> Status {
    Status::internal("the answer is no whole response; check that the node uses shardwire-tonic")
}
