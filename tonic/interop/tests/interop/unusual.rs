//! What the bridge promises when a peer, a setting or a thread is unusual.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderName};
use http_body_util::{BodyExt, Full};
use shardwire::breaker::Breaker;
use shardwire::wire::Raw;
use shardwire::{Bytes, Client, Config, DuplexAction, Failure, Remote, Server, ServerBuilder};
use shardwire_tonic::Channel;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tonic::body::Body;
use tonic::codegen::BoxStream;
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status, Streaming};
use tower::{ServiceExt, service_fn};

use crate::support::*;

const METHOD: DuplexAction<(), Raw, Raw, Raw> = DuplexAction::prefix("/");
const LONG: Duration = Duration::from_secs(120);

fn plain() -> ServerBuilder {
    Server::builder(Config::default())
}

fn piped(server: ServerBuilder, client: Config) -> (Client, Remote) {
    let server = server.build().unwrap();
    let client = Client::builder(client).dialer(move |_| server.pipe()).build().unwrap();
    let remote = client.remote("pipe");
    (client, remote)
}

fn status(code: u16) -> HeaderMap {
    HeaderMap::from_iter([(HeaderName::from_static("grpc-status"), code.into())])
}

fn padded_response(
    header_bytes: usize,
    data_bytes: usize,
    trailers: HeaderMap,
) -> http::Result<http::Response<Body>> {
    let body = Full::new(Bytes::from(vec![7; data_bytes]));
    let body = body.with_trailers(async { Some(Ok(trailers)) });
    http::Response::builder().header("padding", "x".repeat(header_bytes)).body(Body::new(body))
}

async fn any_call(channel: Channel) -> Result<Body, Status> {
    let request = http::Request::post("/any/Method").body(Body::empty()).unwrap();
    Ok(channel.oneshot(request).await?.into_body())
}

/// Notes the tenant that its metadata names.
struct Tenants(Arc<Mutex<Vec<String>>>);

#[tonic::async_trait]
impl Tested for Tenants {
    async fn nothing(&self, request: Request<Empty>) -> Result<Response<Empty>, Status> {
        let tenant = request.metadata().get("tenant").map(|it| it.to_str().unwrap().to_owned());
        self.0.lock().unwrap().extend(tenant);
        Ok(Response::new(Empty {}))
    }
}

#[tokio::test(start_paused = true)]
async fn grp_1_a_handler_sees_the_header_that_the_interceptor_has_checked() {
    let served = Arc::new(Mutex::new(Vec::new()));
    let server = plain().intercept(|call| match call.header("tenant").map(str::trim) {
        Some("mine") => Ok(()),
        _ => Err(Failure::permanent(shardwire::Code::DENIED, "not your tenant")),
    });
    let server = shardwire_tonic::serve(server, TestedServer::new(Tenants(served.clone())));
    let (_client, node) = piped(server, Config::default());
    let cases: [&[(&str, &str)]; 4] = [
        &[("tenant", "mine")],
        &[("tenant", "refused")],
        &[("Tenant", "other-by-case"), ("tenant", "mine")],
        &[("tenant", "mine\n"), ("tenant", "other-by-dropping")],
    ];
    for headers in cases {
        let mut call = node.duplex(METHOD, ()).named("/interop.Tested/Nothing");
        for &(name, value) in headers {
            call = call.header(name, value);
        }
        let (sink, answers) = call.only_chunk(Raw(Bytes::from_static(&[0; 5]))).await.unwrap();
        sink.end();
        timeout(LONG, answers.reply()).await.unwrap().ok();
    }
    let served = served.lock().unwrap();
    assert_eq!(*served, ["mine"]);
}

async fn large_call(server: Config, client: Config) {
    let mut link = Simulated::start(Server::builder(server), client).await;
    let answer = timeout(LONG, link.grpc.unary(ask(3 << 20, &[3 << 20]))).await.unwrap();
    answer.map(drop).map_err(|it| format!("{:?}: {}", it.code(), it.message())).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_large_response_passes_when_the_clients_chunk_is_its_message_limit() {
    let client = Config::default().max_message_bytes(128 << 10).chunk_bytes(128 << 10);
    large_call(Config::default(), client).await;
}

#[tokio::test(start_paused = true)]
async fn a_large_responses_first_piece_is_as_long_as_the_next() {
    for header_bytes in [0, 1000, 20_000] {
        let service =
            service_fn(move |_| async move { padded_response(header_bytes, 100_000, status(0)) });
        let server = shardwire_tonic::serve(plain(), service);
        let (_client, node) = piped(server, Config::default().chunk_bytes(16 << 10));
        // Reading ahead would join the pieces.
        let body = any_call(Channel::new(node).read_ahead_bytes(0)).await.unwrap();
        let lengths: Vec<_> = body.into_data_stream().map(|it| it.unwrap().len()).collect().await;
        assert_eq!(lengths.iter().sum::<usize>(), 100_000);
        assert_eq!(lengths[0], lengths[1], "with a header of {header_bytes} bytes");
    }
}

#[tokio::test(start_paused = true)]
async fn headers_and_trailers_pass_if_each_fits_a_message() {
    for data_bytes in [0, 1, 100_000] {
        let service = service_fn(move |_| async move {
            let mut trailers = status(5);
            trailers.insert("grpc-message", "y".repeat(10_000).parse().unwrap());
            padded_response(10_000, data_bytes, trailers)
        });
        let client = Config::default().max_message_bytes(16 << 10).chunk_bytes(16 << 10);
        let (_client, node) = piped(shardwire_tonic::serve(plain(), service), client);
        let body = any_call(Channel::new(node)).await.unwrap().collect().await.unwrap();
        assert_eq!(body.trailers().unwrap()["grpc-message"].len(), 10_000);
        assert_eq!(body.to_bytes().len(), data_bytes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_response_passes_a_small_hard_send_budget() {
    let server = Config::default().send_budget(Breaker::new(128 << 10)).chunk_bytes(16 << 10);
    large_call(server, Config::default()).await;
}

#[tokio::test(start_paused = true)]
async fn a_large_request_passes_a_small_hard_send_budget() {
    large_call(Config::default(), Config::default().send_budget(Breaker::new(128 << 10))).await;
}

#[tokio::test(start_paused = true)]
async fn a_large_request_passes_a_small_budget_whatever_the_clients_chunks() {
    let client = Config::default().chunk_bytes(1 << 20).window_bytes(4 << 20);
    large_call(Config::default().budget(Breaker::new(1 << 20)), client).await;
}

/// Opens `rounds` times `each` streams that send one message and go quiet.
async fn beside_quiet_request_streams(client: Config, rounds: usize, each: usize) {
    let mut link = Simulated::start(plain(), client).await;
    let began = Instant::now();
    link.grpc.unary(ask(300_000, &[])).await.unwrap();
    let alone = began.elapsed();
    let (mut quiet, mut slowest, mut most_held) = (Vec::new(), Duration::ZERO, 0);
    for _ in 0..rounds {
        let began = Instant::now();
        let open = async |_| {
            let (sender, asks) = open_stream();
            sender.send(ask(300_000, &[1])).unwrap();
            let mut answers = link.grpc.clone().duplex(asks).await.unwrap().into_inner();
            answers.message().await.unwrap();
            (sender, answers)
        };
        let opening = futures_util::future::join_all((0..each).map(open));
        quiet.push(timeout(LONG, opening).await.unwrap());
        slowest = slowest.max(began.elapsed());
        most_held = most_held.max(link.client.stats().send_budget.used_bytes);
        let began = Instant::now();
        timeout(LONG, link.grpc.unary(ask(300_000, &[]))).await.unwrap().unwrap();
        slowest = slowest.max(began.elapsed());
    }
    let what = format!("alone {alone:?}, at worst {slowest:?}, with {most_held} bytes claimed");
    assert!(slowest <= alone + 10 * ROUND_TRIP, "{what}");
}

#[tokio::test(start_paused = true)]
async fn quiet_request_streams_stall_no_other_call() {
    beside_quiet_request_streams(Config::default(), 7, 100).await;
}

#[tokio::test(start_paused = true)]
async fn quiet_request_streams_stall_no_other_call_with_one_budget() {
    let budget = Breaker::new(32 << 20);
    let client = Config::default().budget(budget.clone()).send_budget(budget);
    beside_quiet_request_streams(client, 10, 10).await;
}

#[tokio::test(start_paused = true)]
async fn calls_that_have_returned_hold_nothing_whatever_the_server_does() {
    // A whole, successful response as a chunk, and then never a reply.
    let part = [&[1, 0xc8, 1, 0, 5, 0, 0, 0, 0, 0, 1, 1, 11][..], b"grpc-status", &[1, b'0']];
    let part = Raw(Bytes::from(part.concat()));
    let stuck = plain().handle_duplex(METHOD, move |(), _, mut answers, _| {
        let part = part.clone();
        async move {
            answers.send(part).await?;
            answers.release_reserved();
            std::future::pending::<Result<Raw, Failure>>().await
        }
    });
    let (stuck, healthy) = (stuck.build().unwrap(), plain());
    let healthy = shardwire_tonic::serve(healthy, Obedient::new().0).build().unwrap();
    let client = Client::builder(Config::default().budget(Breaker::new(2 << 20)))
        .dialer(move |address| if &*address == "stuck" { stuck.pipe() } else { healthy.pipe() });
    let client = client.build().unwrap();
    let grpc = |address| TestedClient::new(Channel::new(client.remote(address)));
    grpc("healthy").nothing(Empty {}).await.unwrap();
    let mut returned = 0;
    while returned < 100
        && matches!(timeout(LONG, grpc("stuck").nothing(Empty {})).await, Ok(Ok(_)))
    {
        returned += 1;
    }
    assert!(returned > 0);
    sleep(LONG).await;
    let other = timeout(LONG, grpc("healthy").nothing(Empty {})).await.unwrap();
    let other = other.map(drop).map_err(|it| it.message().to_owned());
    assert_eq!((client.stats().calls, other), (0, Ok(())), "two minutes after {returned} calls");
}

fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Arc::new(Unpark(std::thread::current())).into();
    let (mut future, began) = (std::pin::pin!(future), std::time::Instant::now());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        assert!(began.elapsed() < Duration::from_secs(20), "it hangs");
        std::thread::park_timeout(Duration::from_secs(1));
    }
}

/// tonic's clients work on any thread, as under `futures::executor::block_on`.
#[tokio::test]
async fn a_client_on_a_thread_of_its_own_gets_an_error_status() {
    for (transport, name) in [(Transport::Tonic, "tonic"), (Transport::Shardwire, "bridge")] {
        let (mut client, _events) = transport.start().await;
        client.nothing(Empty {}).await.unwrap();
        let (done, ended) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || {
            block_on(client.unary(ask(1, &[1]))).unwrap();
            let failing = Ask { code: Code::NotFound.into(), ..Ask::default() };
            done.send(block_on(client.unary(failing)).unwrap_err().code()).unwrap();
        });
        assert_eq!(timeout(LONG, ended).await.unwrap().ok(), Some(Code::NotFound), "{name}");
    }
}

/// A handler that drops its request stream has the caller's chunks declined.
#[tokio::test(start_paused = true)]
async fn declined_chunks_are_no_error_for_a_grpc_caller() {
    struct First;

    #[tonic::async_trait]
    impl Tested for First {
        async fn gather(&self, request: Request<Streaming<Ask>>) -> Result<Response<Sum>, Status> {
            request.into_inner().message().await?;
            sleep(Duration::from_secs(1)).await;
            Ok(Response::new(Sum { bytes: 7 }))
        }
    }
    let server = shardwire_tonic::serve(plain(), TestedServer::new(First));
    let (client, node) = piped(server, Config::default());
    let mut grpc = TestedClient::new(Channel::new(node));
    let sum = timeout(LONG, grpc.gather(stream::repeat(ask(100_000, &[])))).await.unwrap();
    assert_eq!(sum.unwrap().into_inner().bytes, 7);
    sleep(Duration::from_secs(1)).await;
    assert_eq!((client.stats().calls, client.stats().calls_failed_total), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_request_stream_that_was_read_to_its_end_and_is_kept_is_no_running_call() {
    struct Keeping(Mutex<Vec<Request<Streaming<Ask>>>>);

    #[tonic::async_trait]
    impl Tested for Keeping {
        async fn gather(&self, mut it: Request<Streaming<Ask>>) -> Result<Response<Sum>, Status> {
            while it.get_mut().message().await?.is_some() {}
            self.0.lock().unwrap().push(it);
            Ok(Response::new(Sum::default()))
        }
    }
    let server = Server::builder(Config::default().max_calls(8));
    let server = shardwire_tonic::serve(server, TestedServer::new(Keeping(Mutex::default())));
    let (_client, node) = piped(server, Config::default());
    let mut grpc = TestedClient::new(Channel::new(node));
    for number in 0..20 {
        let sum = timeout(LONG, grpc.gather(stream::iter([ask(1, &[])]))).await.unwrap();
        sum.unwrap_or_else(|status| panic!("call {number}: {}", status.message()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_reads_only_after_it_has_sent_all_does_not_stand_still() {
    for (count, request_bytes, answer_bytes) in [(1000, 10_000, 1), (1500, 2000, 1000)] {
        let mut link = Simulated::start(plain(), Config::default()).await;
        let (sender, mut receiver) = mpsc::channel(1);
        let asks = stream::poll_fn(move |cx| receiver.poll_recv(cx));
        let answers = link.grpc.duplex(asks).await.unwrap().into_inner();
        for _ in 0..count {
            let sending = sender.send(ask(request_bytes, &[answer_bytes]));
            timeout(LONG, sending).await.expect("it stands still").unwrap();
        }
        drop(sender);
        assert_eq!(lengths(answers).await.unwrap(), vec![answer_bytes as usize; count]);
        link.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_large_responses_waits_for_a_hard_send_budget() {
    let budget = Breaker::new(8 << 20);
    let server = Server::builder(Config::default().budget(budget.clone()).send_budget(budget));
    let link = Simulated::start(server, Config::default()).await;
    for answer_bytes in [10_000, 300_000] {
        let call = async |_| link.grpc.clone().unary(ask(0, &[answer_bytes])).await;
        try_join_all((0..64).map(call)).await.unwrap();
    }
}

/// Makes 400 calls at once to a server with a hard send budget of 128 KiB, and then does so again,
/// when the server knows the method. Each response has that many bytes of headers, data and trailers.
async fn bursts(chunk_bytes: usize, sizes @ [header_bytes, data_bytes, trailer_bytes]: [usize; 3]) {
    for code in [0, 5] {
        let service = service_fn(move |_| async move {
            sleep(Duration::from_millis(10)).await;
            let mut trailers = status(code);
            trailers.insert("padding", "y".repeat(trailer_bytes).parse().unwrap());
            padded_response(header_bytes, data_bytes, trailers)
        });
        let server = Config::default().send_budget(Breaker::new(128 << 10)).chunk_bytes(16 << 10);
        let server = shardwire_tonic::serve(Server::builder(server), service);
        let (_client, node) = piped(server, Config::default().chunk_bytes(chunk_bytes));
        for burst in ["first", "second"] {
            let call = async |_| any_call(Channel::new(node.clone())).await?.collect().await;
            let bodies = try_join_all((0..400).map(call)).await.unwrap_or_else(|status| {
                panic!(
                    "{burst} burst, code {code}, {sizes:?} in {chunk_bytes}: {}",
                    status.message()
                )
            });
            for body in bodies {
                assert_eq!(body.trailers().unwrap()["padding"].len(), trailer_bytes);
                assert_eq!(body.to_bytes().len(), data_bytes);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn bursts_of_large_responses_wait_for_a_small_hard_send_budget() {
    bursts(256 << 10, [3000, 300_000, 0]).await;
}

#[tokio::test(start_paused = true)]
async fn bursts_of_large_responses_in_small_chunks_wait_for_a_small_hard_send_budget() {
    for chunk_bytes in [1024, 3000, 4096] {
        bursts(chunk_bytes, [2000, 20_000, 0]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn bursts_of_long_trailers_wait_for_a_small_hard_send_budget() {
    for sizes in [[0, 0, 5000], [3000, 0, 20_000], [0, 3000, 20_000], [0, 0, 300_000]] {
        bursts(256 << 10, sizes).await;
    }
}

/// Each unary call puts its payload into the stream that was opened last, as a write does to a watch.
#[derive(Default)]
struct Watched(Mutex<Option<mpsc::Sender<Result<Answer, Status>>>>);

#[tonic::async_trait]
impl Tested for Watched {
    async fn scatter(&self, _: Request<Ask>) -> Result<Response<BoxStream<Answer>>, Status> {
        let (events, mut receiver) = mpsc::channel(16);
        *self.0.lock().unwrap() = Some(events);
        Ok(Response::new(stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed()))
    }

    async fn unary(&self, write: Request<Ask>) -> Result<Response<Answer>, Status> {
        let events = self.0.lock().unwrap().clone().unwrap();
        events.send(Ok(Answer { payload: write.into_inner().payload })).await.unwrap();
        Ok(Response::new(Answer::default()))
    }
}

#[tokio::test]
async fn a_stream_that_is_read_only_later_does_not_hold_up_its_producer() {
    for (count, event_bytes) in [(1000, 10), (80, 10_000)] {
        let routes = Routes::new(TestedServer::new(Watched::default()));
        let mut client = TestedClient::new(Transport::Shardwire.connect(routes).await);
        let events = client.scatter(ask(0, &[])).await.unwrap().into_inner();
        for _ in 0..count {
            let write = client.unary(ask(event_bytes, &[]));
            timeout(LONG, write).await.expect("it stands still").unwrap();
        }
        let lengths = events.take(count).map(|event| event.unwrap().payload.len());
        assert_eq!(lengths.collect::<Vec<_>>().await, vec![event_bytes; count]);
    }
}
