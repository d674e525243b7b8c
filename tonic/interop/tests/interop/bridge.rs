//! What the bridge promises beyond gRPC: round trips, credit, names and peers.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use shardwire::breaker::Breaker;
use shardwire::inspect::{Direction, Inspector};
use shardwire::{Action, Client, Code, Config, EndedCall, Failure, Priority, Server};
use tokio::time::{Instant, sleep};
use tonic::Request;
use tonic::service::interceptor::InterceptedService;

use crate::support::*;

const MIB: usize = 1 << 20;

fn plain() -> shardwire::ServerBuilder {
    Server::builder(Config::default())
}

#[test]
fn the_bridge_breaks_no_released_peer() {
    let server = shardwire_tonic::serve(plain(), Obedient::new().0);
    server.describe().assert_compatible("../../spec/grpc.json");
}

/// GRP-1, GRP-2, GRP-3
#[tokio::test(start_paused = true)]
async fn a_small_unary_call_is_one_frame_each_way_and_an_error_one_more() {
    let mut link = Simulated::start(plain(), Config::default()).await;
    link.client.remote("server").disconnect();
    let (frames, mut inspector) = (Arc::new(Mutex::new(Vec::new())), Inspector::new());
    let noted = frames.clone();
    link.network.watch(move |traffic| {
        let direction =
            if traffic.is_from_caller { Direction::ToListener } else { Direction::ToCaller };
        let records = (traffic.connection == 2).then(|| inspector.feed(direction, traffic.bytes));
        noted.lock().unwrap().extend(records.into_iter().flatten());
    });
    link.grpc.unary(ask(1, &[1])).await.unwrap();
    let began = Instant::now();
    link.grpc.unary(ask(10_000, &[10_000])).await.unwrap();
    link.grpc.unary(Ask { code: 5, ..Ask::default() }).await.unwrap_err();
    assert_eq!(began.elapsed(), 2 * ROUND_TRIP);
    link.assert_idle().await;

    let frames = frames.lock().unwrap();
    let kinds =
        Vec::from_iter(frames.iter().skip(2).map(|frame| frame.kind().unwrap().to_string()));
    assert_eq!(kinds, ["REQUEST", "REPLY", "REQUEST", "REPLY", "REQUEST", "CHUNK", "FAILURE"]);
    let (request, reply) = (frames[2].fields(), frames[3].fields()["hex"].as_str().unwrap());
    assert_eq!(request["action"], "/interop.Tested/Unary");
    assert_eq!(request["headers"].as_array().unwrap().len(), 0);
    assert_eq!(request["body"]["hex"], "00000000060a0100120101");
    let head = "01c801010c636f6e74656e742d74797065106170706c69636174696f6e2f67727063";
    assert_eq!(reply, [head, "0800000000030a0100", "01010b677270632d7374617475730130"].concat());
}

#[tokio::test(start_paused = true)]
async fn a_thousand_calls_at_once_take_one_round_trip_even_after_a_stream_of_large_chunks() {
    let mut link = Simulated::start(plain(), Config::default()).await;
    lengths(link.grpc.scatter(ask(0, &[200_000; 20])).await.unwrap().into_inner()).await.unwrap();
    let call = async |ask| link.grpc.clone().unary(ask).await;
    let slow = join_all((0..500).map(|_| call(Ask { hangs: true, ..Ask::default() })));
    let quick = async {
        let began = Instant::now();
        join_all((0..500).map(|_| call(ask(100, &[100]))))
            .await
            .into_iter()
            .for_each(|it| drop(it.unwrap()));
        began.elapsed()
    };
    tokio::select! {
        biased;
        _ = slow => panic!("they hang"),
        took = quick => assert_eq!(took, ROUND_TRIP),
    }
    link.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn messages_and_streams_larger_than_both_budgets_pass_under_credit() {
    let small = || {
        let budget = Breaker::new(2 * MIB);
        Config::default().budget(budget.clone()).send_budget(budget)
    };
    let mut link = Simulated::start(Server::builder(small()), small()).await;
    let answer = link.grpc.unary(ask(10 * MIB, &[10 << 20])).await.unwrap();
    assert_eq!(answer.into_inner().payload.len(), 10 * MIB);

    // Nobody reads the answers, so the handler stops reading, and so the requests stop being made.
    let made = Arc::new(Mutex::new(0));
    let counted = made.clone();
    let asks = stream::repeat(ask(100_000, &[100_000]))
        .take(300)
        .inspect(move |_| *counted.lock().unwrap() += 1);
    let answers = link.grpc.duplex(asks).await.unwrap().into_inner();
    sleep(Duration::from_secs(5)).await;
    // The read-ahead takes 21 of them, and the windows of both budgets about ten.
    assert!(*made.lock().unwrap() < 40, "{made:?}");
    assert_eq!(lengths(answers).await.unwrap(), [100_000; 300]);
    link.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_status_keeps_details_of_any_size_and_comes_behind_the_answers() {
    let mut link = Simulated::start(plain(), Config::default()).await;
    let failing =
        Ask { code: 9, message: "é".repeat(5000), detail_bytes: 3 << 20, ..ask(0, &[5]) };
    let mut answers = link.grpc.scatter(failing.clone()).await.unwrap().into_inner();
    assert_eq!(answers.message().await.unwrap().unwrap().payload.len(), 5);
    for status in
        [answers.message().await.unwrap_err(), link.grpc.unary(failing.clone()).await.unwrap_err()]
    {
        assert_eq!(
            (status.code(), status.message()),
            (tonic::Code::FailedPrecondition, &*failing.message)
        );
        assert_eq!(status.details(), vec![7; 3 << 20]);
    }
    link.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn interceptors_and_observers_see_each_method_by_its_name_and_with_its_outcome() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let observer = |side: &'static str| {
        let heard = heard.clone();
        move |call: &EndedCall<'_>| {
            let code =
                call.outcome().map_or_else(|failure| failure.code().to_string(), |()| "OK".into());
            heard.lock().unwrap().push(format!("{side} {} {code}", call.action()));
        }
    };
    let server = plain().observe(observer("server")).intercept(|call| {
        assert_eq!(call.header("sent-as"), Some(call.name()));
        match call.header("deny") {
            Some(_) => Err(Failure::permanent(Code::DENIED, "no")),
            None => Ok(()),
        }
    });
    let mut link = Simulated::with_client(server, Config::default(), |client| {
        client.observe(observer("client")).intercept(|call| {
            call.add_header("sent-as", call.name().to_owned());
            call.add_header("not for HTTP", vec![0, 10]);
            Ok(())
        })
    })
    .await;
    link.grpc.nothing(Empty {}).await.unwrap();
    let mut denied = Request::new(Empty {});
    denied.metadata_mut().insert("deny", "".parse().unwrap());
    assert_eq!(link.grpc.nothing(denied).await.unwrap_err().code(), tonic::Code::PermissionDenied);
    link.grpc.missing(Empty {}).await.unwrap_err();
    lengths(link.grpc.scatter(Ask { code: 5, ..ask(0, &[1]) }).await.unwrap().into_inner())
        .await
        .unwrap_err();
    drop(link.grpc.duplex(stream::pending()).await.unwrap());
    link.assert_idle().await;
    let expected = [
        "server /interop.Tested/Nothing OK",
        "client /interop.Tested/Nothing OK",
        "server /interop.Tested/Nothing DENIED",
        "client /interop.Tested/Nothing DENIED",
        "server / UNKNOWN_ACTION",
        "client /interop.Tested/Missing UNKNOWN_ACTION",
        "server /interop.Tested/Scatter NOT_FOUND",
        "client /interop.Tested/Scatter NOT_FOUND",
        "client /interop.Tested/Duplex CANCELLED",
        "server /interop.Tested/Duplex CANCELLED",
    ];
    assert_eq!(*heard.lock().unwrap(), expected);
}

#[tokio::test(start_paused = true)]
async fn a_method_has_its_own_priority_and_shares_its_connection_with_native_actions() {
    const HANG: Action<(), ()> = Action::new("hang");
    let config =
        || Config::default().max_calls(8).priority_for("/interop.Tested/Nothing", Priority::Urgent);
    let server = Server::builder(config()).handle(HANG, |(), _| std::future::pending());
    let mut link = Simulated::start(server, config()).await;
    let node = link.client.remote("server");
    let _running = [(); 8].map(|()| tokio::spawn(node.call(HANG, ()).into_future()));
    sleep(ROUND_TRIP).await;
    let refusal = link.grpc.unary(Ask::default()).await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::ResourceExhausted);
    link.grpc.nothing(Empty {}).await.unwrap();
    assert_eq!(link.network.connections_total(), 1);
}

#[tokio::test]
#[allow(deprecated, reason = "these take the one provider that is built")]
async fn a_handler_gets_its_callers_address_and_certificates() {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let chain = vec![identity.cert.der().clone()];
    let key =
        || rustls::pki_types::PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    let mut roots = rustls::RootCertStore::empty();
    roots.add(chain[0].clone()).unwrap();
    let verifier = rustls::server::WebPkiClientVerifier::builder(roots.clone().into()).build();
    let server_tls = rustls::ServerConfig::builder().with_client_cert_verifier(verifier.unwrap());
    let client_tls = rustls::ClientConfig::builder().with_root_certificates(roots);
    let server_tls = server_tls.with_single_cert(chain.clone(), key()).unwrap();
    let client_tls = client_tls.with_client_auth_cert(chain.clone(), key()).unwrap();

    let (peers, mut seen) = tokio::sync::mpsc::unbounded_channel();
    let service = InterceptedService::new(Obedient::new().0, move |request: Request<()>| {
        let call = request.extensions().get::<shardwire_tonic::CallInfo>().unwrap();
        let call = call.context().unwrap();
        let peer = call.peer();
        peers.send((request.remote_addr(), peer.certificates().to_vec())).unwrap();
        Ok(request)
    });
    let server = shardwire_tonic::serve(plain().tls(server_tls.into()), service).build().unwrap();
    let address = server.listen("127.0.0.1:0").await.unwrap();
    let client = Client::builder(Config::default()).tls(client_tls.into(), None).build().unwrap();
    TestedClient::new(shardwire_tonic::Channel::new(client.remote(address)))
        .nothing(Empty {})
        .await
        .unwrap();
    let (caller, certificates) = seen.recv().await.unwrap();
    assert_eq!((caller.unwrap().ip(), certificates), (address.ip(), chain));
}
