//! Unusual handlers, peers and loads. Each test with a control runs it first, on tonic's own transport.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use shardwire::breaker::Breaker;
use shardwire::wire::Raw;
use shardwire::{Bytes, Config, DuplexAction, EndedCall, Priority, Server};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::timeout;
use tonic::body::Body;
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status, Streaming};

use crate::support::*;

const BOTH: [(Transport, &str); 2] =
    [(Transport::Tonic, "tonic"), (Transport::Shardwire, "bridge")];

fn plain() -> shardwire::ServerBuilder {
    Server::builder(Config::default())
}

fn piped(server: shardwire::ServerBuilder) -> TestedClient<shardwire_tonic::Channel> {
    let server = server.build().unwrap();
    let client = shardwire::Client::builder(Config::default()).dialer(move |_| server.pipe());
    TestedClient::new(shardwire_tonic::Channel::new(client.build().unwrap().remote("pipe")))
}

/// GRP-1
#[tokio::test(start_paused = true)]
async fn a_query_or_a_fragment_makes_no_new_label() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let noted = heard.clone();
    let server = Server::builder(Config::default().max_prefix_names(2))
        .observe(move |call: &EndedCall<'_>| noted.lock().unwrap().push(call.action().to_owned()));
    let mut link = Simulated::start(server, Config::default()).await;
    for name in ["/interop.Tested/Nothing?stranger", "/interop.Tested/Nothing#\n\x1b[2Jany text"] {
        let action = DuplexAction::<(), Raw, Raw, Raw>::prefix("/");
        let call = link.client.remote("server").duplex(action, ()).named(name);
        let (sink, answers) = call.only_chunk(Raw(Bytes::from_static(&[0; 5]))).await.unwrap();
        sink.end();
        answers.reply().await.ok();
    }
    link.grpc.unary(Ask::default()).await.unwrap();
    let heard = heard.lock().unwrap();
    assert!(heard.iter().all(|it| !it.contains(['?', '#'])), "{heard:?}");
    assert_eq!(heard[2], "/interop.Tested/Unary");
}

#[tokio::test]
async fn much_metadata_from_a_server_does_not_panic_its_caller() {
    let many = |prefix: &str| -> http::HeaderMap {
        let name = |n| http::HeaderName::try_from(format!("{prefix}{n}")).unwrap();
        (0..13_000).map(|n| (name(n), http::HeaderValue::from_static(""))).collect()
    };
    let service = tower::service_fn(move |_: http::Request<Body>| async move {
        let mut trailers = many("t");
        trailers.insert("grpc-status", 0.into());
        let frames = [
            http_body::Frame::data(Bytes::from_static(&[0; 5])),
            http_body::Frame::trailers(trailers),
        ];
        let body = http_body_util::StreamBody::new(stream::iter(frames).map(Ok::<_, Status>));
        let mut response = http::Response::new(body);
        *response.headers_mut() = many("h");
        Ok::<_, Infallible>(response)
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let incoming = tonic::transport::server::TcpIncoming::from(listener);
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
    let channel = tonic::transport::Endpoint::new(address).unwrap().connect().await.unwrap();
    TestedClient::new(channel).nothing(Empty {}).await.unwrap_err();

    let mut client = piped(shardwire_tonic::serve(plain(), service));
    let call = tokio::spawn(async move { client.nothing(Empty {}).await.map(drop) });
    call.await.expect("the bridge's caller panicked").unwrap_err();
}

struct Acknowledging(UnboundedSender<Result<usize, Status>>);

#[tonic::async_trait]
impl Tested for Acknowledging {
    async fn gather(&self, request: Request<Streaming<Ask>>) -> Result<Response<Sum>, Status> {
        let ends = self.0.clone();
        let count = request.into_inner().try_fold(0, async |count, _| Ok(count + 1));
        tokio::spawn(async move { ends.send(count.await) });
        Ok(Response::new(Sum::default()))
    }
}

/// GRP-3
#[tokio::test]
async fn a_handler_that_answers_first_still_gets_the_whole_request_stream() {
    for (transport, name) in BOTH {
        let (ends, mut ended) = unbounded_channel();
        let routes = Routes::new(TestedServer::new(Acknowledging(ends)));
        let mut client = TestedClient::new(transport.connect(routes).await);
        client.gather(stream::repeat(ask(10_000, &[])).take(20)).await.unwrap();
        let count = timeout(Duration::from_secs(5), ended.recv()).await.unwrap().unwrap();
        assert_eq!(count.map_err(|it| it.to_string()), Ok(20), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_may_be_larger_than_a_small_budget_or_message_limit() {
    let budget = |bytes| {
        Config::default()
            .budget(Breaker::new(bytes))
            .chunk_bytes(16 << 10)
            .window_bytes(64 << 10)
            .max_frame_bytes(16 << 10)
    };
    let limit = || {
        Config::default()
            .max_message_bytes(32 << 10)
            .chunk_bytes(16 << 10)
            .max_frame_bytes(16 << 10)
    };
    let mut failed = Vec::new();
    for (what, server, client) in [
        ("client's limit", Config::default(), limit()),
        ("server's budget", budget(512 << 10), Config::default()),
        ("client's budget", Config::default(), budget(512 << 10)),
    ] {
        let mut link = Simulated::start(Server::builder(server), client).await;
        let outcome = link.grpc.unary(ask(1 << 20, &[1 << 20])).await;
        failed.extend(outcome.err().map(|status| format!("{what}: {}", status.message())));
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

#[tokio::test(start_paused = true)]
async fn an_early_status_is_whole_for_every_size_and_priority() {
    for priority in [Priority::Normal, Priority::Bulk, Priority::Urgent] {
        for bytes in [0, 5_000, 40_000, 65_530, 70_000, 1 << 20] {
            for details in [1, 100_000] {
                let config = || {
                    Config::default()
                        .priority_for("/interop.Tested/Unary", priority)
                        .priority_for("/interop.Tested/Gather", priority)
                };
                let refusing = tower::service_fn(move |_: http::Request<Body>| async move {
                    let status =
                        Status::with_details(Code::DataLoss, "no", vec![1; details].into());
                    Err::<http::Response<Body>, _>(status)
                });
                let server = shardwire_tonic::serve(Server::builder(config()), refusing);
                let server = server.build().unwrap();
                let client = shardwire::Client::builder(config()).dialer(move |_| server.pipe());
                let remote = client.build().unwrap().remote("pipe");
                let mut client = TestedClient::new(shardwire_tonic::Channel::new(remote));
                let asks = stream::iter([ask(bytes, &[])]).chain(stream::pending());
                for status in [
                    client.unary(ask(bytes, &[])).await.unwrap_err(),
                    client.gather(asks).await.unwrap_err(),
                ] {
                    let found = (status.message(), status.details().len());
                    assert_eq!(found, ("no", details), "{priority:?} {bytes}");
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_a_handler_keeps_is_no_running_call() {
    struct Queueing(UnboundedSender<Request<Empty>>);

    #[tonic::async_trait]
    impl Tested for Queueing {
        async fn nothing(&self, request: Request<Empty>) -> Result<Response<Empty>, Status> {
            self.0.send(request).unwrap();
            Ok(Response::new(Empty {}))
        }
    }
    let (queue, _kept) = unbounded_channel();
    let server = Server::builder(Config::default().max_calls(8));
    let mut client = piped(shardwire_tonic::serve(server, TestedServer::new(Queueing(queue))));
    for number in 0..20 {
        client.nothing(Empty {}).await.unwrap_or_else(|status| panic!("call {number}: {status}"));
    }
}

#[tokio::test(start_paused = true)]
async fn quiet_streams_stall_no_other_call() {
    const NATIVE: shardwire::Action<(), Bytes> = shardwire::Action::new("native");
    let server = plain().handle(NATIVE, async |(), _| Ok(Bytes::from(vec![0; 10_000])));
    let mut link = Simulated::start(server, Config::default()).await;
    let node = link.client.remote("server");
    node.call(NATIVE, ()).await.unwrap();
    link.grpc.unary(ask(0, &[10_000])).await.unwrap();
    // Each watcher reads its snapshot, and then waits for changes.
    let mut watchers = Vec::new();
    let (mut watch_took, mut unary_took) = (Duration::ZERO, Duration::ZERO);
    for _ in 0..15 {
        let began = tokio::time::Instant::now();
        let watch = async |_| {
            let watch = Ask { hangs: true, ..ask(0, &[200_000]) };
            let mut answers = link.grpc.clone().scatter(watch).await.unwrap().into_inner();
            answers.message().await.unwrap();
            answers
        };
        watchers.push(futures_util::future::join_all((0..100).map(watch)).await);
        watch_took = watch_took.max(began.elapsed());
        // The control: a native action with the same answer is not held up.
        let began = tokio::time::Instant::now();
        node.call(NATIVE, ()).await.unwrap();
        assert_eq!(began.elapsed(), ROUND_TRIP, "native");
        let began = tokio::time::Instant::now();
        link.grpc.unary(ask(0, &[10_000])).await.unwrap();
        unary_took = unary_took.max(began.elapsed());
    }
    assert!(watch_took.max(unary_took) <= 5 * ROUND_TRIP, "{watch_took:?} {unary_took:?}");
}

#[tokio::test]
async fn a_generated_clients_with_interceptor_takes_the_channel() {
    let server = shardwire_tonic::serve(plain(), Routes::new(Obedient::new().0)).build().unwrap();
    let client = shardwire::Client::builder(Config::default()).dialer(move |_| server.pipe());
    let channel = shardwire_tonic::Channel::new(client.build().unwrap().remote("pipe"));
    let mut client = TestedClient::with_interceptor(channel, |mut request: Request<()>| {
        for number in 0..5000 {
            request.metadata_mut().append("a", number.into());
        }
        Ok(request)
    });
    let status = client.nothing(Empty {}).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted, "{status}");
}

#[tokio::test(start_paused = true)]
async fn slow_calls_of_one_method_stall_no_other() {
    let server = Server::builder(Config::default().send_budget(Breaker::new(4 << 20)));
    let mut link = Simulated::start(server, Config::default()).await;
    let mut other = link.grpc.clone();
    let mut time_other = async || {
        let began = tokio::time::Instant::now();
        let answers = other.scatter(ask(0, &[10_000])).await.unwrap().into_inner();
        assert_eq!(answers.count().await, 1);
        began.elapsed()
    };
    time_other().await;
    link.grpc.unary(ask(0, &[20_000])).await.unwrap();
    for mut grpc in std::iter::repeat_n(link.grpc.clone(), 600) {
        tokio::spawn(async move { grpc.unary(Ask { hangs: true, ..ask(0, &[20_000]) }).await });
    }
    tokio::time::sleep(5 * ROUND_TRIP).await;
    assert_eq!(time_other().await, ROUND_TRIP);
}
