//! Failures of the transport as statuses, and cancellation from either side.

use std::error::Error;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use shardwire::wire::{Raw, Version};
use shardwire::{Bytes, Config, DuplexAction, Failure, Server, ServerBuilder};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Request, Response, Status, Streaming};

use crate::support::*;

fn plain() -> ServerBuilder {
    Server::builder(Config::default())
}

fn hanging() -> Ask {
    Ask { hangs: true, ..ask(0, &[1]) }
}

/// A client of any server, through a pipe.
fn client_of(server: ServerBuilder) -> TestedClient<shardwire_tonic::Channel> {
    let server = server.build().unwrap();
    let client = shardwire::Client::builder(Config::default()).dialer(move |_| server.pipe());
    TestedClient::new(shardwire_tonic::Channel::new(client.build().unwrap().remote("pipe")))
}

#[tokio::test(start_paused = true)]
async fn a_lost_or_missing_node_is_unavailable() {
    let mut link = Simulated::start(plain(), Config::default()).await;
    let mut answers = link.grpc.scatter(hanging()).await.unwrap().into_inner();
    answers.message().await.unwrap();
    link.network.node("server").crash().await;
    assert_eq!(answers.message().await.unwrap_err().code(), Code::Unavailable);
    let status = link.grpc.nothing(Empty {}).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    assert!(status.source().unwrap().downcast_ref::<Failure>().unwrap().never_ran());
}

#[tokio::test(start_paused = true)]
async fn a_full_budget_is_resource_exhausted() {
    let mut link = Simulated::start(plain(), Config::default()).await;
    let budget = link.server.budget().clone();
    let _all = Vec::from_iter(std::iter::from_fn(|| budget.try_reserve(4096).ok()));
    let status = link.grpc.unary(ask(10_000, &[])).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted, "{status}");
}

#[tokio::test(start_paused = true)]
async fn a_node_without_the_bridge_or_too_old_for_it_is_unimplemented() {
    let old = Server::builder(Config::default().max_version(Version::STREAMS));
    for server in [plain(), shardwire_tonic::serve(old, Obedient::new().0)] {
        assert_eq!(
            client_of(server).nothing(Empty {}).await.unwrap_err().code(),
            Code::Unimplemented
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_ends_the_whole_call_on_both_sides_and_without_one_there_is_no_deadline() {
    let mut link = Simulated::start(plain(), Config::default()).await;
    for seconds in [3, 1000] {
        let (mut request, began) = (Request::new(hanging()), Instant::now());
        request.set_timeout(Duration::from_secs(seconds));
        let status =
            lengths(link.grpc.scatter(request).await.unwrap().into_inner()).await.unwrap_err();
        assert_eq!((status.code(), began.elapsed().as_secs()), (Code::DeadlineExceeded, seconds));
        assert_eq!(
            [link.events.recv().await, link.events.recv().await],
            [Some("started"), Some("ended")]
        );
    }
    timeout(Duration::from_secs(600), link.grpc.unary(hanging())).await.unwrap_err();
    link.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn dropping_a_call_at_any_stage_stops_its_handler_and_frees_its_request_stream() {
    let mut link = Simulated::start(plain(), Config::default()).await;
    for millis in [0, 5, 15, 25, 1000] {
        let (sender, asks) = open_stream();
        sender.send(Ask { hangs: true, ..ask(500_000, &[500_000]) }).unwrap();
        let call = async { lengths(link.grpc.duplex(asks).await?.into_inner()).await };
        timeout(Duration::from_millis(millis), call).await.unwrap_err();
        link.assert_idle().await;
        assert!(sender.is_closed(), "after {millis} ms");
    }
    let events = Vec::from_iter(std::iter::from_fn(|| link.events.try_recv().ok()));
    assert!(events.len() >= 8, "{events:?}");
    assert!(events.chunks(2).all(|pair| pair == ["started", "ended"]), "{events:?}");
}

#[tokio::test(start_paused = true)]
async fn a_server_that_ends_a_call_stops_the_requests_that_keep_coming() {
    let mut link = Simulated::start(plain(), Config::default()).await;
    let cancelling =
        Ask { code: Code::Cancelled.into(), message: "enough".into(), ..Ask::default() };
    let asks = stream::iter([ask(0, &[1]), cancelling]).chain(stream::repeat(ask(100_000, &[])));
    let mut answers = link.grpc.duplex(asks).await.unwrap().into_inner();
    sleep(Duration::from_secs(1)).await;
    answers.message().await.unwrap().unwrap();
    let status = answers.message().await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Cancelled, "enough"));
    link.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_request_stream_that_was_cut_never_looks_whole() {
    struct Spawning(tokio::sync::mpsc::UnboundedSender<Result<Option<Ask>, Status>>);

    #[tonic::async_trait]
    impl Tested for Spawning {
        async fn gather(&self, request: Request<Streaming<Ask>>) -> Result<Response<Sum>, Status> {
            let ends = self.0.clone();
            tokio::spawn(async move { ends.send(request.into_inner().message().await) }).await.ok();
            Ok(Response::new(Sum::default()))
        }
    }
    let (ends, mut ended) = tokio::sync::mpsc::unbounded_channel();
    let mut client = client_of(shardwire_tonic::serve(plain(), TestedServer::new(Spawning(ends))));
    timeout(Duration::from_secs(1), client.gather(stream::pending())).await.unwrap_err();
    assert_eq!(ended.recv().await.unwrap().unwrap_err().code(), Code::Aborted);
}

#[tokio::test(start_paused = true)]
async fn a_layers_error_and_a_handlers_panic_fail_one_call() {
    let failing = tower::service_fn(async |request: http::Request<tonic::body::Body>| {
        assert!(request.uri().path().ends_with("Nothing"), "on purpose");
        Err::<http::Response<tonic::body::Body>, _>(Status::unavailable("shed"))
    });
    let mut client = client_of(shardwire_tonic::serve(plain(), failing));
    assert_eq!(client.missing(Empty {}).await.unwrap_err().code(), Code::Internal);
    let status = client.nothing(Empty {}).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Unavailable, "shed"));
}

/// GRP-4
#[tokio::test(start_paused = true)]
async fn answers_that_are_no_whole_response_are_an_error() {
    let head = [1, 0xc8, 1, 0];
    let cases: [(&str, Vec<u8>); 5] = [
        ("no head", vec![0, 0, 1, 0]),
        ("no trailers", [&head[..], &[0, 0]].concat()),
        ("no such HTTP status", vec![1, 5, 0, 0, 1, 0]),
        ("a name that HTTP forbids", [&head[..], &[0, 1, 1, 1, b' ', 0]].concat()),
        (
            "more headers than a map holds",
            [
                &[1, 0xc8, 1, 0xff, 0xff, 3][..],
                &(0..65_535).flat_map(|n| format!("\x05{n:05}\0").into_bytes()).collect::<Vec<_>>(),
                &[0, 1, 0],
            ]
            .concat(),
        ),
    ];
    for (what, reply) in cases {
        let (action, reply) =
            (DuplexAction::<(), Raw, Raw, Raw>::prefix("/"), Raw(Bytes::from(reply)));
        let server =
            plain().handle_duplex(action, move |(), _, _, _| std::future::ready(Ok(reply.clone())));
        assert_eq!(
            client_of(server).nothing(Empty {}).await.unwrap_err().code(),
            Code::Internal,
            "{what}"
        );
    }
}
