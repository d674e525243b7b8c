//! tonic's own crates and interceptors, as they are.

use futures_util::stream;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::{Code, Request, Status};
use tonic_health::ServingStatus;
use tonic_health::pb::health_check_response::ServingStatus as Heard;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::cases::on_both_transports;
use crate::support::*;

on_both_transports!(health, reflection, interceptors);

async fn health(transport: Transport) {
    let (reporter, service) = tonic_health::server::health_reporter();
    reporter.set_service_status("store", ServingStatus::Serving).await;
    let mut client = HealthClient::new(transport.connect(Routes::new(service)).await);
    let about = |service: &str| HealthCheckRequest { service: service.into() };
    assert_eq!(client.check(about("store")).await.unwrap().into_inner().status(), Heard::Serving);
    assert_eq!(client.check(about("other")).await.unwrap_err().code(), Code::NotFound);

    let mut changes = client.watch(about("store")).await.unwrap().into_inner();
    assert_eq!(changes.message().await.unwrap().unwrap().status(), Heard::Serving);
    reporter.set_service_status("store", ServingStatus::NotServing).await;
    assert_eq!(changes.message().await.unwrap().unwrap().status(), Heard::NotServing);
}

async fn reflection(transport: Transport) {
    let service = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(tonic::include_file_descriptor_set!("interop"));
    let channel = transport.connect(Routes::new(service.build_v1().unwrap())).await;
    let questions = [
        MessageRequest::ListServices(String::new()),
        MessageRequest::FileContainingSymbol("interop.Tested.Duplex".into()),
    ];
    let questions = questions
        .map(|it| ServerReflectionRequest { host: String::new(), message_request: Some(it) });
    let answers =
        ServerReflectionClient::new(channel).server_reflection_info(stream::iter(questions)).await;
    let mut answers = answers.unwrap().into_inner();
    let mut next = async || answers.message().await.unwrap().and_then(|it| it.message_response);
    let Some(MessageResponse::ListServicesResponse(list)) = next().await else { panic!("no list") };
    assert!(list.service.iter().any(|service| service.name == "interop.Tested"));
    let Some(MessageResponse::FileDescriptorResponse(files)) = next().await else {
        panic!("no file")
    };
    assert_eq!(files.file_descriptor_proto.len(), 1);
    assert_eq!(next().await, None);
}

async fn interceptors(transport: Transport) {
    let check = |request: Request<()>| {
        assert!(request.remote_addr().unwrap().ip().is_loopback());
        match request.metadata().get("authorization") {
            Some(token) if token == "right" => Ok(request),
            _ => Err(Status::unauthenticated("no token")),
        }
    };
    let channel =
        transport.connect(Routes::new(InterceptedService::new(Obedient::new().0, check))).await;
    let refusal = TestedClient::new(channel.clone()).gather(open_stream().1).await.unwrap_err();
    assert_eq!((refusal.code(), refusal.message()), (Code::Unauthenticated, "no token"));
    let mut client = TestedClient::with_interceptor(channel, |mut request: Request<()>| {
        request.metadata_mut().insert("authorization", "right".parse().unwrap());
        Ok(request)
    });
    client.nothing(Empty {}).await.unwrap();
}
