//! The service that is tested, and the two transports that it runs on.

use std::convert::Infallible;
use std::future::pending;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use shardwire::testing::{Network, Shape};
use shardwire::{Client, Config, Server, ServerBuilder};
use tokio::net::TcpListener;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tonic::body::Body;
use tonic::codec::CompressionEncoding::Gzip;
use tonic::metadata::MetadataMap;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};
use tower::util::BoxCloneService;
use tower::{BoxError, Service, ServiceExt};

pub use self::generated::tested_client::TestedClient;
pub use self::generated::tested_server::{Tested, TestedServer};
pub use self::generated::*;

mod generated {
    tonic::include_proto!("interop");
}

pub const ECHO_INITIAL: &str = "x-grpc-test-echo-initial";
pub const ECHO_TRAILING: &str = "x-grpc-test-echo-trailing-bin";

pub type AnyChannel = BoxCloneService<http::Request<Body>, http::Response<Body>, Status>;

/// Reports "started" for each handler that takes an `Ask`, and "ended" when that is gone.
#[derive(Clone)]
pub struct Obedient(UnboundedSender<&'static str>);

struct Running(UnboundedSender<&'static str>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.send("ended").ok();
    }
}

impl Obedient {
    pub fn new() -> (TestedServer<Self>, UnboundedReceiver<&'static str>) {
        let (events, received) = unbounded_channel();
        let server = TestedServer::new(Self(events)).max_decoding_message_size(usize::MAX);
        (server.accept_compressed(Gzip).send_compressed(Gzip), received)
    }

    fn start(&self) -> Running {
        self.0.send("started").ok();
        Running(self.0.clone())
    }

    fn answer_all(
        &self,
        request: Request<impl Stream<Item = Result<Ask, Status>> + Send + 'static>,
    ) -> Response<BoxStream<'static, Result<Answer, Status>>> {
        let (running, (metadata, _, asks)) = (self.start(), request.into_parts());
        let answers = asks.map_ok(answers).try_flatten().inspect(move |_| _ = &running);
        echoing(&metadata, answers.boxed())
    }
}

#[tonic::async_trait]
impl Tested for Obedient {
    async fn nothing(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        Ok(Response::new(Empty {}))
    }

    async fn unary(&self, request: Request<Ask>) -> Result<Response<Answer>, Status> {
        let (_running, (metadata, _, ask)) = (self.start(), request.into_parts());
        let all: Vec<_> = answers(ask).try_collect().await?;
        Ok(echoing(&metadata, all.into_iter().next().unwrap_or_default()))
    }

    async fn gather(&self, request: Request<Streaming<Ask>>) -> Result<Response<Sum>, Status> {
        let _running = self.start();
        let lengths = request.into_inner().map_ok(|ask| ask.payload.len() as u64);
        Ok(Response::new(Sum {
            bytes: lengths.try_fold(0, async |sum, more| Ok(sum + more)).await?,
        }))
    }

    async fn scatter(
        &self,
        request: Request<Ask>,
    ) -> Result<Response<tonic::codegen::BoxStream<Answer>>, Status> {
        Ok(self.answer_all(request.map(|ask| stream::iter([Ok(ask)]))))
    }

    async fn duplex(
        &self,
        request: Request<Streaming<Ask>>,
    ) -> Result<Response<tonic::codegen::BoxStream<Answer>>, Status> {
        Ok(self.answer_all(request))
    }
}

fn answers(ask: Ask) -> impl Stream<Item = Result<Answer, Status>> {
    let details = vec![7; ask.detail_bytes as usize].into();
    let status =
        (ask.code != 0).then(|| Err(Status::with_details(ask.code.into(), ask.message, details)));
    let answers =
        ask.answer_bytes.into_iter().map(|bytes| Ok(Answer { payload: vec![0; bytes as usize] }));
    stream::iter(answers.chain(status)).chain(pending().into_stream().take(ask.hangs.into()))
}

fn echoing<T>(asked: &MetadataMap, message: T) -> Response<T> {
    let mut response = Response::new(message);
    for value in asked.get_all(ECHO_INITIAL) {
        response.metadata_mut().append(ECHO_INITIAL, value.clone());
    }
    response
}

/// A tower layer that echoes a header as a trailer, which a handler cannot do when it succeeds.
#[derive(Clone)]
pub struct EchoTrailer(pub Routes);

impl Service<http::Request<Body>> for EchoTrailer {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = futures_util::future::BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let echoed = request.headers().get(ECHO_TRAILING).cloned();
        let add = move |mut frame: http_body::Frame<_>| {
            if let Some((trailers, value)) = frame.trailers_mut().zip(echoed.clone()) {
                trailers.insert(ECHO_TRAILING, value);
            }
            frame
        };
        let responding = self.0.clone().oneshot(request);
        Box::pin(async move {
            Ok(responding
                .await?
                .map(|body| Body::new(http_body_util::BodyExt::map_frame(body, add))))
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Shardwire,
    Tonic,
}

impl Transport {
    /// Serves `routes` on a loopback port.
    pub async fn connect(self, routes: Routes) -> AnyChannel {
        let service = EchoTrailer(routes);
        if self == Self::Shardwire {
            let server = shardwire_tonic::serve(Server::builder(Config::default()), service);
            let address = server.build().unwrap().listen("127.0.0.1:0").await.unwrap();
            let remote = Client::new(Config::default()).unwrap().remote(address);
            return boxed(
                shardwire_tonic::Channel::new(remote).map_response(|it| it.map(Body::new)),
            );
        }
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
        boxed(tonic::transport::Endpoint::new(address).unwrap().connect().await.unwrap())
    }

    pub async fn start(self) -> (TestedClient<AnyChannel>, UnboundedReceiver<&'static str>) {
        let (service, events) = Obedient::new();
        (TestedClient::new(self.connect(Routes::new(service)).await), events)
    }
}

fn boxed<S>(channel: S) -> AnyChannel
where
    S: Service<http::Request<Body>, Response = http::Response<Body>> + Clone + Send + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send,
{
    BoxCloneService::new(channel.map_err(|error| Status::from_error(error.into())))
}

/// The bridge on a simulated link with a round trip of 20 ms, for a paused clock.
pub struct Simulated {
    pub grpc: TestedClient<shardwire_tonic::Channel>,
    pub events: UnboundedReceiver<&'static str>,
    pub server: Server,
    pub client: Client,
    pub network: Network,
}

pub const ROUND_TRIP: Duration = Duration::from_millis(20);

impl Simulated {
    pub async fn start(server: ServerBuilder, client: Config) -> Self {
        Self::with_client(server, client, |client| client).await
    }

    pub async fn with_client(
        server: ServerBuilder,
        client: Config,
        hook: impl FnOnce(shardwire::ClientBuilder) -> shardwire::ClientBuilder,
    ) -> Self {
        let (service, events) = Obedient::new();
        let server = shardwire_tonic::serve(server, Routes::new(service)).build().unwrap();
        let network = Network::new(Shape::default().delay(ROUND_TRIP / 2).buffer_bytes(8 << 20));
        network.node("server").serve(&server);
        let client = hook(network.node("client").client(client)).build().unwrap();
        client.remote("server").connect().await.unwrap();
        let grpc = TestedClient::new(shardwire_tonic::Channel::new(client.remote("server")));
        Self { grpc: grpc.max_decoding_message_size(usize::MAX), events, server, client, network }
    }

    /// Shows that neither side has a call, a task, or anything but its connection reserved.
    pub async fn assert_idle(&self) {
        tokio::time::sleep(Duration::from_secs(1)).await;
        for stats in [self.server.stats(), self.client.stats()] {
            assert_eq!((stats.calls, stats.send_budget.used_bytes), (0, 0));
            assert!(stats.budgets[0].used_bytes <= 8 << 10, "{stats:?}");
        }
        // The two ends of the connection, and the simulated listener.
        assert!(tokio::runtime::Handle::current().metrics().num_alive_tasks() <= 3);
    }
}

pub fn ask(payload_bytes: usize, answer_bytes: &[u32]) -> Ask {
    Ask { payload: vec![0; payload_bytes], answer_bytes: answer_bytes.to_vec(), ..Ask::default() }
}

/// A request stream that ends when its sender is dropped.
pub fn open_stream() -> (UnboundedSender<Ask>, impl Stream<Item = Ask> + Send) {
    let (sender, mut receiver) = unbounded_channel();
    (sender, stream::poll_fn(move |cx| receiver.poll_recv(cx)))
}

pub async fn lengths(answers: Streaming<Answer>) -> Result<Vec<usize>, Status> {
    answers.map_ok(|answer| answer.payload.len()).try_collect().await
}
