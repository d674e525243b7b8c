//! The server's end: from a call to an HTTP request, and from its response to the call's answers.

use std::future::poll_fn;
use std::mem;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, Method, Request, Response, StatusCode};
use http_body::{Body as HttpBody, Frame};
use shardwire::wire::Raw;
use shardwire::{CallContext, ChunkReceiver, ChunkSender, Code, Failure, ServerBuilder};
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;
use tonic::Status;
use tonic::body::Body;
use tonic::transport::server::TcpConnectInfo;
use tower_service::Service;

use crate::BoxError;
use crate::protocol::{
    GRPC_STATUS, Head, IMPLIED_HEADERS, MAX_METADATA_ENTRIES, METHOD, Metadata, Part, append,
    next_chunk,
};
use crate::status::{failure_of, status_of};

/// Up to this much data is held for as long as it takes to see whether the trailers are ready too.
const MAX_HELD_BYTES: usize = 16 << 10;

/// A reply up to this length needs no room reserved, and `reserve_answer` reserves only for more.
const SMALL_REPLY_BYTES: usize = 4096;

/// The send budget counts a chunk as 256 bytes more than its length.
const SMALL_CHUNK_BYTES: usize = SMALL_REPLY_BYTES - 256;

/// The chunk length that a caller asks for is clamped to this range.
const MIN_CHUNK_BYTES: usize = 1 << 10;
const MAX_CHUNK_BYTES: usize = 1 << 20;

/// Adds the gRPC methods of `service` to a server. That is tonic's `Routes`, one generated server,
/// or either in tower layers.
///
/// They share the server's port, connections and budget with its other actions, and take every name
/// that begins with `/`. So call this once, with all services.
///
/// A handler finds its caller's address with `Request::remote_addr`. The request's extensions also
/// have a [`CallInfo`].
pub fn serve<S, B>(server: ServerBuilder, service: S) -> ServerBuilder
where
    S: Service<Request<Body>, Response = Response<B>> + Clone + Send + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send,
    B: HttpBody<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    // tonic's own server takes services that are not `Sync`.
    let service = Mutex::new(service);
    server.handle_duplex(METHOD, move |(), chunks, answers, call| {
        let mut service = service.lock().unwrap_or_else(PoisonError::into_inner).clone();
        async move {
            let call = Arc::new(call);
            let (reading, request_end) = oneshot::channel();
            let responding = {
                let ready = poll_fn(|cx| service.poll_ready(cx)).await.map_err(into_status);
                let request =
                    request_of(&call, RequestBody(Some(Reading { chunks, _end: reading })))?;
                ready.map(|()| service.call(request))
            };
            let (head, body) = {
                let response = match responding {
                    Ok(responding) => responding.await.map_err(into_status),
                    Err(status) => Err(status),
                };
                split_response(
                    response.map_or_else(Status::into_http, |it| it.map(Body::new)),
                    &call,
                )
            };
            send_response(head, body, answers, &call, request_end).await
        }
    })
}

/// The shardwire call that carries a gRPC request. It is among the request's extensions.
#[derive(Clone, Debug)]
pub struct CallInfo(Weak<CallContext>);

impl CallInfo {
    /// The call's context, which has the caller's certificates and what shardwire's interceptors have
    /// inserted. It is `None` once the call has ended, so a request that is kept does not keep that running.
    pub fn context(&self) -> Option<CallContext> {
        self.0.upgrade().map(Arc::unwrap_or_clone)
    }
}

fn into_status(error: impl Into<BoxError>) -> Status {
    Status::from_error(error.into())
}

fn request_of(call: &Arc<CallContext>, body: RequestBody) -> Result<Request<Body>, Failure> {
    // A router ignores a query or a fragment, so either would give a method endless other names.
    let path = PathAndQuery::try_from(call.name()).ok().filter(|it| it.path() == call.name());
    let path = path.ok_or_else(|| {
        Failure::permanent(
            Code::UNKNOWN_ACTION,
            "no method has such a name: it is not a plain path",
        )
    })?;
    if call.headers().nth(MAX_METADATA_ENTRIES).is_some() {
        let message =
            format_args!("the metadata has over {MAX_METADATA_ENTRIES} entries; send fewer");
        return Err(Failure::permanent(Code::TOO_LARGE, message));
    }
    let mut request = Request::new(Body::new(body));
    *request.method_mut() = Method::POST;
    *request.version_mut() = http::Version::HTTP_2;
    *request.uri_mut() = path.into();
    *request.headers_mut() = metadata_of(call);
    let remote_addr = call.peer().address().parse().ok();
    request.extensions_mut().insert(TcpConnectInfo { local_addr: None, remote_addr });
    request.extensions_mut().insert(CallInfo(Arc::downgrade(call)));
    Ok(request)
}

/// The call's headers as gRPC metadata.
///
/// A header that HTTP/2 forbids is meant for a shardwire interceptor. It is left out together with
/// all others of its name in either case, so that a handler never reads another value than an interceptor checked.
fn metadata_of(call: &CallContext) -> HeaderMap {
    let (mut metadata, mut left_out) = (HeaderMap::new(), Vec::new());
    for (name, value) in call.headers() {
        if append(&mut metadata, name.as_bytes(), value).is_err() {
            left_out.extend(HeaderName::from_bytes(name.as_bytes()));
        }
    }
    for name in left_out {
        metadata.remove(name);
    }
    for (name, value) in IMPLIED_HEADERS {
        metadata.try_entry(name).ok().map(|entry| entry.or_try_insert(value).is_ok());
    }
    metadata
}

/// The first part of a response, and its body.
fn split_response(response: Response<Body>, call: &CallContext) -> (Part, Body) {
    let (http::response::Parts { status: http_status, headers, .. }, body) = response.into_parts();
    // A layer that refuses any path, such as a router or a token check, puts its status in the
    // headers. Any other response shows that the method exists, so its name is safe to use as a
    // label.
    if http_status == StatusCode::OK && !headers.contains_key(GRPC_STATUS) {
        call.vouch_for_name();
    }
    let head = Head { http_status: http_status.as_u16(), headers: headers.into() };
    (Part { head: Some(head), ..Part::default() }, body)
}

/// Sends the response, and returns its last part as the call's reply. In two cases the last part
/// goes as a chunk instead:
///
/// If its status is an error, the call fails after that chunk. Observers then see the outcome, and
/// the caller still gets the whole status, which a failure could not hold.
///
/// If the request is still being read, the reply waits for its end, because it would cut the
/// request off.
async fn send_response(
    mut part: Part,
    body: Body,
    mut answers: ChunkSender<Part>,
    call: &CallContext,
    mut request_end: oneshot::Receiver<()>,
) -> Result<Part, Failure> {
    let early_code = part.head.as_ref().and_then(|head| code_in(&head.headers.0));
    let trailers = send_data(body, &mut part, &mut answers, call).await?;
    let code = early_code.or_else(|| code_in(&trailers)).unwrap_or(tonic::Code::Unknown);
    let trailers = Metadata::from(trailers);
    let is_too_long = part.most_bytes() + trailers.most_bytes() > part_bytes(&answers);
    // A head that only the end would follow, as when it has the status, is not sent ahead of that.
    let is_head_alone = part.data.is_empty() && trailers.0.is_empty();
    if is_too_long && !part.is_empty() && !is_head_alone {
        send(&mut answers, &mut part, trailers.most_bytes(), call).await?;
    }
    part.trailers = Some(trailers);
    if code == tonic::Code::Ok && request_end.try_recv() != Err(TryRecvError::Empty) {
        if part.most_bytes() > SMALL_REPLY_BYTES {
            Box::pin(call.reserve_answer(part.most_bytes())).await?;
        }
        return Ok(part);
    }
    send(&mut answers, &mut part, 0, call).await?;
    if code != tonic::Code::Ok {
        return Err(failure_of(code, code.description()));
    }
    answers.release_reserved();
    request_end.await.ok();
    Ok(Part::default())
}

/// Sends the body and returns its trailers. What is to go out with the trailers is left in `part`.
async fn send_data(
    body: Body,
    part: &mut Part,
    answers: &mut ChunkSender<Part>,
    call: &CallContext,
) -> Result<HeaderMap, Failure> {
    let chunk_bytes = part_bytes(answers);
    // Later parts get no more data than fits beside the head, unless that is little. tonic sizes its
    // buffer by the first data, and would double the buffer when longer data followed.
    let data_bytes = chunk_bytes.saturating_sub(part.most_bytes()).max(chunk_bytes / 2);
    let mut body = pin!(body);
    loop {
        let frame = match poll_fn(|cx| Poll::Ready(body.as_mut().poll_frame(cx))).await {
            Poll::Ready(frame) => frame,
            Poll::Pending if part.is_empty() => {
                // A stream may now be quiet for hours.
                answers.release_reserved();
                poll_fn(|cx| body.as_mut().poll_frame(cx)).await
            }
            Poll::Pending => {
                send(answers, part, 0, call).await?;
                continue;
            }
        };
        let mut data = match frame {
            None => return Ok(HeaderMap::new()),
            Some(Err(status)) => return Ok(status.into_http::<()>().into_parts().0.headers),
            Some(Ok(frame)) => match frame.into_data() {
                Ok(data) => data,
                Err(frame) => return Ok(frame.into_trailers().unwrap_or_default()),
            },
        };
        while !data.is_empty() {
            if !part.data.is_empty() || part.most_bytes() >= chunk_bytes {
                send(answers, part, data.len(), call).await?;
            }
            part.data = next_chunk(&mut data, data_bytes.min(chunk_bytes - part.most_bytes()));
        }
        if part.data.len() > MAX_HELD_BYTES {
            send(answers, part, 0, call).await?;
        }
    }
}

/// How long a part may be. Only metadata that is longer by itself makes one exceed this.
fn part_bytes(answers: &ChunkSender<Part>) -> usize {
    answers.chunk_bytes().clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES)
}

/// Takes `part`, after which `later_bytes` are ready to be sent.
///
/// The future is boxed, since a unary call never needs it, and a handler's own future is copied and
/// charged by its size.
fn send<'a>(
    answers: &'a mut ChunkSender<Part>,
    part: &mut Part,
    later_bytes: usize,
    call: &'a CallContext,
) -> BoxFuture<'a, Result<(), Failure>> {
    let part = mem::take(part);
    Box::pin(async move {
        // A gRPC method cannot declare how long its answers are, and a hard send budget drops one
        // that finds no room. Even a short part waits if much follows it, or a burst of those would
        // take the room that is kept for small answers.
        let own_bytes = part.most_bytes();
        if own_bytes + later_bytes > SMALL_CHUNK_BYTES {
            call.reserve_answer(own_bytes.max(SMALL_REPLY_BYTES + 1)).await?;
        }
        answers.send(part).await
    })
}

fn code_in(metadata: &HeaderMap) -> Option<tonic::Code> {
    metadata.get(GRPC_STATUS).map(|code| tonic::Code::from_bytes(code.as_bytes()))
}

/// Empty once the request has ended, so that a request which is kept does not keep its call running.
struct RequestBody(Option<Reading>);

struct Reading {
    chunks: ChunkReceiver<Raw>,
    /// Dropping it says that nobody reads the chunks any more.
    _end: oneshot::Sender<()>,
}

impl HttpBody for RequestBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(reading) = &mut self.0 else { return Poll::Ready(None) };
        let chunk = reading.chunks.poll_next_unpin(cx);
        if matches!(chunk, Poll::Ready(None | Some(Err(_)))) {
            self.0 = None;
        }
        chunk.map_ok(|chunk| Frame::data(chunk.into_inner().0)).map_err(|failure| {
            match failure.code() {
                // tonic takes `Cancelled` for the end of the stream, so a cut one would look whole.
                Code::CANCELLED => Status::aborted("the call ended before its request did"),
                _ => status_of(failure),
            }
        })
    }
}
