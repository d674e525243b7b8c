//! A generated gRPC service over shardwire, beside a native action and behind one token.

use shardwire::{Action, Client, Code, Config, Failure};
use tonic::service::Routes;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

const TOKEN: &str = "load this from a secret store";
const DOUBLE: Action<u32, u64> = Action::new("double");

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Any generated server will do, such as `GreeterServer::new(greeter)`.
    let (_reporter, service) = tonic_health::server::health_reporter();
    let builder = shardwire::Server::builder(Config::default())
        .intercept(|call| match call.header("token") == Some(TOKEN) {
            true => Ok(()),
            false => Err(Failure::permanent(Code::DENIED, "give the cluster's token")),
        })
        .handle(DOUBLE, async |number, _call| Ok(u64::from(number) * 2));
    let server = shardwire_tonic::serve(builder, Routes::new(service)).build()?;
    // This returns at once, and the server runs in the background.
    let address = server.listen("127.0.0.1:0").await?;

    let client = Client::builder(Config::default()).intercept(|call| {
        call.add_header("token", TOKEN);
        Ok(())
    });
    let node = client.build()?.remote(address);
    let mut health = HealthClient::new(shardwire_tonic::Channel::new(node.clone()));
    let status = health.check(HealthCheckRequest::default()).await?.into_inner().status();
    println!("the service is {status:?}, and twice 21 is {}", *node.call(DOUBLE, 21).await?);

    let stranger = Client::new(Config::default())?.remote(address);
    let mut health = HealthClient::new(shardwire_tonic::Channel::new(stranger));
    let refusal = health.check(HealthCheckRequest::default()).await.expect_err("it has no token");
    assert_eq!(refusal.code(), tonic::Code::PermissionDenied);
    Ok(())
}
