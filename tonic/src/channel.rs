//! The client's end: from an HTTP request to a call.

use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use futures_util::stream;
use http::{Request, Response};
use http_body::Body as _;
use shardwire::wire::Raw;
use shardwire::{Call, DuplexAction, DuplexSender, Failure, Remote};
use tokio::runtime::Handle;
use tonic::body::Body;
use tonic::{GrpcMethod, Status};
use tower_service::Service;

use crate::protocol::{IMPLIED_HEADERS, METHOD, Part, next_chunk};
use crate::read_ahead::ReadAhead;
use crate::response_body::{Aftermath, ResponseBody};
use crate::status::{failure_of, parse_timeout, status_of};

/// How much of a request's body goes with its headers. The rest waits for credit.
const FIRST_CHUNK_BYTES: usize = 64 << 10;

/// How much of a response may come unasked. Nothing tells a unary call from a stream, and first
/// credit is reserved, so a whole chunk would leave many calls at once without any.
const FIRST_CREDIT_BYTES: usize = 32 << 10;

/// The longest chunk of a request's body. The client does not know the server's budget, and the
/// default chunk fits any that a `Config` takes.
const MAX_CHUNK_BYTES: usize = 255 << 10;

const DEFAULT_LINGER: Duration = Duration::from_secs(60);

/// As much as the window of tonic's own channel.
const DEFAULT_READ_AHEAD_BYTES: usize = 2 << 20;

/// What a generated client takes in place of tonic's own `Channel`. Cheap to clone.
///
/// It is always ready, and dials when it is first used. A call has no deadline but its
/// `grpc-timeout`, though a stream that nobody reads ends after
/// [`credit_timeout`](shardwire::Config::credit_timeout). The status for a failure of the transport has that [`Failure`] as its source.
/// Dropping a response before reading its status cancels the call, unless the status has been
/// [read ahead](Self::read_ahead_bytes).
#[derive(Clone, Debug)]
pub struct Channel {
    remote: Remote,
    linger: Duration,
    read_ahead_bytes: usize,
    /// The runtime on which it was made. It serves calls from threads that have none.
    runtime: Option<Handle>,
}

impl Channel {
    /// A channel to a node that [serves](crate::serve) gRPC methods.
    ///
    /// Make it within a tokio runtime if it is to be called from threads that have none. Otherwise
    /// such a call panics.
    pub fn new(remote: Remote) -> Self {
        Self {
            remote,
            linger: DEFAULT_LINGER,
            read_ahead_bytes: DEFAULT_READ_AHEAD_BYTES,
            runtime: Handle::try_current().ok(),
        }
    }

    /// How long a server that has sent its status may go on reading a request that has ended. The
    /// call is then cancelled, since nobody waits for it any more. The default is 60 s.
    #[must_use]
    pub fn linger(self, linger: Duration) -> Self {
        Self { linger, ..self }
    }

    /// How much of a response is read ahead of its user while the request is still being sent. A
    /// client that sends everything before it reads stands still beyond that. No budget counts these
    /// bytes, and a slow reader can have twice as many. The default is 2 MiB.
    ///
    /// Once the request has ended, only a response's first 128 KiB are read ahead, or this many if
    /// that is less. The rest waits in the stream's [window](shardwire::Config::window_bytes).
    #[must_use]
    pub fn read_ahead_bytes(self, read_ahead_bytes: usize) -> Self {
        Self { read_ahead_bytes, ..self }
    }

    fn prepare(&self, head: &http::request::Parts) -> Call<DuplexAction<(), Raw, Part, Part>, ()> {
        let mut call = self
            .remote
            .duplex(METHOD, ())
            .named(head.uri.path())
            .first_credit_bytes(FIRST_CREDIT_BYTES);
        // A generated client has put this there, so the path is not one that a relay was given.
        if head.extensions.get::<GrpcMethod<'static>>().is_some() {
            call = call.vouch_for_name();
        }
        let implied = IMPLIED_HEADERS;
        for (name, value) in &head.headers {
            if !implied.iter().any(|implied| (&implied.0, &implied.1) == (name, value)) {
                call = call.header(name.as_str(), Bytes::copy_from_slice(value.as_bytes()));
            }
        }
        match head.headers.get("grpc-timeout").and_then(parse_timeout) {
            Some(timeout) => call.timeout(timeout),
            None => call,
        }
    }
}

impl Service<Request<Body>> for Channel {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Self::Response, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (head, body) = request.into_parts();
        let call = self.prepare(&head);
        let mut body = RequestBody { body: Some(body), data: Bytes::new() };
        let Self { linger, read_ahead_bytes, .. } = *self;
        let runtime = self.runtime.clone();
        let mut responding = Box::pin(async move {
            let first = poll_fn(|cx| Poll::Ready(body.take_ready(cx))).await?;
            let is_whole = body.has_ended();
            let call = if is_whole { call.only_chunk(first) } else { call.first_chunk(first) };
            let (sink, answers) = call.await.map_err(status_of)?;
            let mut aftermath = Aftermath { runtime: Handle::current(), sending: None, linger };
            if is_whole {
                sink.end();
            } else {
                // The body goes on while nobody reads the response. The task ends with the call.
                aftermath.sending = Some(tokio::spawn(body.send_rest(sink)));
            }
            let response = ResponseBody::open(answers, aftermath).await?;
            Ok(response.map(|body| match body.is_whole() {
                true => Body::new(body),
                false => Body::new(ReadAhead::start(body, read_ahead_bytes)),
            }))
        });
        Box::pin(poll_fn(move |cx| {
            let _entered =
                runtime.as_ref().filter(|_| Handle::try_current().is_err()).map(Handle::enter);
            responding.as_mut().poll(cx)
        }))
    }
}

struct RequestBody {
    /// `None` once it has ended.
    body: Option<Body>,
    /// What it has given, and is not yet sent.
    data: Bytes,
}

impl RequestBody {
    fn has_ended(&self) -> bool {
        self.body.is_none() && self.data.is_empty()
    }

    /// Takes the data that is ready now, which can go with the headers without delaying them.
    fn take_ready(&mut self, cx: &mut Context<'_>) -> Result<Raw, Status> {
        let mut first = Bytes::new();
        while first.len() < FIRST_CHUNK_BYTES && self.poll_data(cx)? == Poll::Ready(true) {
            let more = self.data.split_to(self.data.len().min(FIRST_CHUNK_BYTES - first.len()));
            first = if first.is_empty() {
                more
            } else {
                let mut joined = BytesMut::from(mem::take(&mut first));
                joined.extend_from_slice(&more);
                joined.freeze()
            };
        }
        Ok(Raw(first))
    }

    async fn send_rest(mut self, mut sink: DuplexSender<Raw>) {
        let chunk_bytes = sink.chunk_bytes().min(MAX_CHUNK_BYTES);
        let chunks = stream::poll_fn(|cx| {
            let has_data = ready!(self.poll_data(cx)).map_err(cancelled_by)?;
            Poll::Ready(has_data.then(|| Ok(Raw(next_chunk(&mut self.data, chunk_bytes)))))
        });
        // A failure is the call's, and whoever reads the response gets it.
        if sink.send_all(chunks).await.is_ok() {
            sink.end();
        }
    }

    /// Gives true when there is data, and false when the body has ended. A gRPC request has no
    /// trailers.
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, Status>> {
        while let Some(body) = self.body.as_mut().filter(|_| self.data.is_empty()) {
            match ready!(Pin::new(body).poll_frame(cx)) {
                Some(frame) => self.data = frame?.into_data().unwrap_or_default(),
                None => self.body = None,
            }
        }
        Poll::Ready(Ok(!self.data.is_empty()))
    }
}

fn cancelled_by(status: Status) -> Failure {
    failure_of(status.code(), status.message())
}
