//! The cases of gRPC's interoperability test descriptions, with their names and sizes. Each runs over
//! the bridge, and over tonic's own transport as a control.

use std::time::Duration;

use futures_util::stream;
use tonic::codec::CompressionEncoding::Gzip;
use tonic::metadata::BinaryMetadataValue;
use tonic::service::Routes;
use tonic::{Code, Request, Status};

use crate::support::absent_client::AbsentClient;
use crate::support::*;

const REQUEST_BYTES: [usize; 4] = [27_182, 8, 1_828, 45_904];
const ANSWER_BYTES: [u32; 4] = [31_415, 9, 2_653, 58_979];

macro_rules! on_both_transports {
    ($($case:ident),+ $(,)?) => {$(
        mod $case {
            #[tokio::test]
            async fn shardwire() {
                super::$case(super::Transport::Shardwire).await;
            }

            #[tokio::test]
            async fn tonic() {
                super::$case(super::Transport::Tonic).await;
            }
        }
    )+};
}
pub(crate) use on_both_transports;

on_both_transports!(
    empty_unary,
    large_unary,
    client_streaming,
    server_streaming,
    ping_pong,
    empty_stream,
    custom_metadata,
    status_code_and_message,
    special_status_message,
    unimplemented_method,
    unimplemented_service,
    cancel_after_begin,
    cancel_after_first_response,
    timeout_on_sleeping_server,
    compressed_calls,
);

async fn empty_unary(transport: Transport) {
    let (mut client, _) = transport.start().await;
    assert_eq!(client.nothing(Empty {}).await.unwrap().into_inner(), Empty {});
}

async fn large_unary(transport: Transport) {
    let (mut client, _) = transport.start().await;
    let answer = client.unary(ask(271_828, &[314_159])).await.unwrap();
    assert_eq!(answer.into_inner().payload, vec![0; 314_159]);
}

async fn client_streaming(transport: Transport) {
    let (mut client, _) = transport.start().await;
    let sum = client.gather(stream::iter(REQUEST_BYTES.map(|bytes| ask(bytes, &[])))).await;
    assert_eq!(sum.unwrap().into_inner().bytes, 74_922);
}

async fn server_streaming(transport: Transport) {
    let (mut client, _) = transport.start().await;
    let answers = client.scatter(ask(0, &ANSWER_BYTES)).await.unwrap().into_inner();
    assert_eq!(lengths(answers).await.unwrap(), ANSWER_BYTES.map(|bytes| bytes as usize));
}

async fn ping_pong(transport: Transport) {
    let ((mut client, _), (sender, asks)) = (transport.start().await, open_stream());
    // The headers of both sides come before either has a message.
    let mut answers = client.duplex(asks).await.unwrap().into_inner();
    for (request_bytes, answer_bytes) in REQUEST_BYTES.into_iter().zip(ANSWER_BYTES) {
        sender.send(ask(request_bytes, &[answer_bytes])).unwrap();
        assert_eq!(answers.message().await.unwrap().unwrap().payload.len(), answer_bytes as usize);
    }
    drop(sender);
    assert_eq!(answers.message().await.unwrap(), None);
}

async fn empty_stream(transport: Transport) {
    let (mut client, _) = transport.start().await;
    let answers = client.duplex(stream::empty()).await.unwrap().into_inner();
    assert_eq!(lengths(answers).await.unwrap(), [0; 0]);
}

async fn custom_metadata(transport: Transport) {
    fn with_metadata<T>(message: T) -> Request<T> {
        let mut request = Request::new(message);
        for value in ["test_initial_metadata_value", "a second"] {
            request.metadata_mut().append(ECHO_INITIAL, value.parse().unwrap());
        }
        request
            .metadata_mut()
            .insert_bin(ECHO_TRAILING, BinaryMetadataValue::from_bytes(&[0xab; 3]));
        request
    }
    let check = |headers: &tonic::metadata::MetadataMap,
                 trailers: &tonic::metadata::MetadataMap| {
        assert_eq!(
            Vec::from_iter(headers.get_all(ECHO_INITIAL)),
            ["test_initial_metadata_value", "a second"]
        );
        assert_eq!(trailers.get_bin(ECHO_TRAILING).unwrap().to_bytes().unwrap()[..], [0xab; 3]);
    };
    let (mut client, _) = transport.start().await;
    // tonic puts a unary call's trailers with its headers.
    let answer = client.unary(with_metadata(ask(271_828, &[314_159]))).await.unwrap();
    check(answer.metadata(), answer.metadata());

    let answers = client.duplex(with_metadata(stream::iter([ask(271_828, &[314_159])]))).await;
    let (headers, mut answers, _) = answers.unwrap().into_parts();
    assert_eq!(answers.message().await.unwrap().unwrap().payload.len(), 314_159);
    assert!(headers.get_bin(ECHO_TRAILING).is_none());
    check(&headers, &answers.trailers().await.unwrap().unwrap());
}

async fn status_code_and_message(transport: Transport) {
    let failing = Ask { code: 2, message: "test status message".into(), ..Ask::default() };
    let check = |status: Status| {
        assert_eq!((status.code(), status.message()), (Code::Unknown, "test status message"))
    };
    let (mut client, _) = transport.start().await;
    check(client.unary(failing.clone()).await.unwrap_err());
    let answers = client.duplex(stream::iter([failing])).await.unwrap().into_inner();
    check(lengths(answers).await.unwrap_err());
}

async fn special_status_message(transport: Transport) {
    let message = "\t\ntest with whitespace\r\nand Unicode BMP \u{263a} and non-BMP \u{1f608}\t\n";
    let (mut client, _) = transport.start().await;
    let status =
        client.unary(Ask { code: 2, message: message.into(), ..Ask::default() }).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Unknown, message));
}

async fn unimplemented_method(transport: Transport) {
    let (mut client, _) = transport.start().await;
    assert_eq!(client.missing(Empty {}).await.unwrap_err().code(), Code::Unimplemented);
}

async fn unimplemented_service(transport: Transport) {
    let mut client = AbsentClient::new(transport.connect(Routes::new(Obedient::new().0)).await);
    assert_eq!(client.missing(Empty {}).await.unwrap_err().code(), Code::Unimplemented);
}

async fn cancel_after_begin(transport: Transport) {
    let ((mut client, mut events), (_sender, asks)) = (transport.start().await, open_stream());
    let mut request = Request::new(asks);
    let cancellation = request.cancellation_handle();
    let cancelling = async {
        assert_eq!(events.recv().await, Some("started"));
        cancellation.cancel();
    };
    let (sum, ()) = tokio::join!(client.gather(request), cancelling);
    assert_eq!(sum.unwrap_err().code(), Code::Cancelled);
    assert_eq!(events.recv().await, Some("ended"));
}

async fn cancel_after_first_response(transport: Transport) {
    let ((mut client, mut events), (sender, asks)) = (transport.start().await, open_stream());
    let mut request = Request::new(asks);
    let cancellation = request.cancellation_handle();
    sender.send(ask(27_182, &[31_415])).unwrap();
    let mut answers = client.duplex(request).await.unwrap().into_inner();
    assert_eq!(answers.message().await.unwrap().unwrap().payload.len(), 31_415);
    cancellation.cancel();
    assert_eq!(answers.message().await.unwrap_err().code(), Code::Cancelled);
    assert_eq!([events.recv().await, events.recv().await], [Some("started"), Some("ended")]);
}

async fn timeout_on_sleeping_server(transport: Transport) {
    let (mut client, _) = transport.start().await;
    let mut request = Request::new(Ask { hangs: true, ..ask(27_182, &[]) });
    request.set_timeout(Duration::from_millis(1));
    // The description has a duplex call and DEADLINE_EXCEEDED. tonic's own transport times only the
    // wait for the headers, and calls its end CANCELLED.
    let expected =
        if transport == Transport::Tonic { Code::Cancelled } else { Code::DeadlineExceeded };
    assert_eq!(client.unary(request).await.unwrap_err().code(), expected);
    if transport == Transport::Shardwire {
        let (sender, asks) = open_stream();
        sender.send(ask(27_182, &[])).unwrap();
        let mut request = Request::new(asks);
        request.set_timeout(Duration::from_millis(1));
        let ended = async { lengths(client.duplex(request).await?.into_inner()).await };
        assert_eq!(ended.await.unwrap_err().code(), Code::DeadlineExceeded);
    }
}

async fn compressed_calls(transport: Transport) {
    let mut client = transport.start().await.0.send_compressed(Gzip).accept_compressed(Gzip);
    let answer = client.unary(ask(271_828, &[314_159])).await.unwrap();
    assert_eq!(answer.metadata().get("grpc-encoding").unwrap(), "gzip");
    assert_eq!(answer.into_inner().payload.len(), 314_159);
    let answers = client.duplex(stream::iter([ask(27_182, &[31_415, 92_653])])).await.unwrap();
    assert_eq!(lengths(answers.into_inner()).await.unwrap(), [31_415, 92_653]);
}
