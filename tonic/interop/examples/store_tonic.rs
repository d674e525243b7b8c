//! The service of `examples/prost.rs` in tonic, for `docs/from-tonic.md`.

use std::collections::BTreeMap;

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use crate::store_client::StoreClient;
use crate::store_server::{Store, StoreServer};

tonic::include_proto!("store");

struct Service(BTreeMap<&'static str, &'static str>);

#[tonic::async_trait]
impl Store for Service {
    type ScanStream = BoxStream<'static, Result<Entry, Status>>;

    async fn get(&self, request: Request<Key>) -> Result<Response<Entry>, Status> {
        let Key { key } = request.into_inner();
        let value = self.0.get(&*key).ok_or_else(|| Status::not_found("no such key"))?;
        Ok(Response::new(Entry { key, value: value.to_string() }))
    }

    async fn scan(&self, request: Request<Key>) -> Result<Response<Self::ScanStream>, Status> {
        let Key { key: prefix } = request.into_inner();
        let entries = self.0.clone().into_iter().filter(move |(key, _)| key.starts_with(&prefix));
        let entries =
            entries.map(|(key, value)| Ok(Entry { key: key.into(), value: value.into() }));
        Ok(Response::new(stream::iter(entries).boxed()))
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let service = Service([("ash", "grey"), ("aspen", "gold"), ("birch", "white")].into());
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?;
    let address = incoming.local_addr()?;
    tokio::spawn(
        Server::builder().add_service(StoreServer::new(service)).serve_with_incoming(incoming),
    );

    let mut client = StoreClient::connect(format!("http://{address}")).await?;
    let entry = client.get(Key { key: "birch".into() }).await?.into_inner();
    assert_eq!(entry.value, "white");
    let entries: Vec<_> =
        client.scan(Key { key: "as".into() }).await?.into_inner().try_collect().await?;
    assert_eq!(entries.len(), 2);
    println!("birch is {}, and {} keys begin with \"as\"", entry.value, entries.len());
    Ok(())
}
