//! Volo's Thrift, for small calls, with its unchecked codec and without a timeout.

use std::net::SocketAddr;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use volo::net::incoming::DefaultIncoming;
use volo_thrift::ServerError;

use self::generated::volo_gen::bench::{Echo, EchoClient, EchoClientBuilder, EchoServer};
use super::Stack;
use crate::job::{Peer, REPLY, REQUEST, Setup};

mod generated {
    include!(concat!(env!("OUT_DIR"), "/volo_gen.rs"));
}

struct Service;

impl Echo for Service {
    async fn echo(&self, _: Bytes) -> Result<Bytes, ServerError> {
        Ok(Bytes::from_static(REPLY))
    }
}

pub async fn serve(setup: Setup) -> Result<()> {
    let server = EchoServer::new(Service).multiplex(setup.stack == Stack::VoloMultiplex);
    let incoming = DefaultIncoming::from(setup.link.listen_once()?);
    server.run(incoming).await.map_err(|error| anyhow!(error))
}

#[derive(Clone)]
pub struct Connection(EchoClient);

impl Peer for Connection {
    type Prepared = ();

    async fn connect(address: &str, count: usize, setup: Setup) -> Result<Vec<Self>> {
        let address: SocketAddr = address.parse()?;
        let client = |_| {
            let client = EchoClientBuilder::new("bench").address(address).disable_timeout_layer();
            Self(client.multiplex(setup.stack == Stack::VoloMultiplex).build())
        };
        Ok((0..count).map(client).collect())
    }

    async fn call(&mut self) -> Result<usize> {
        Ok(self.0.echo(Bytes::from_static(REQUEST)).await?.len())
    }
}
