//! tarpc over bincode, for the call workloads.

use anyhow::Result;
use futures_util::StreamExt;
use serde_bytes::ByteBuf;
use tarpc::serde_transport::Transport;
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tarpc::{client, context};
use tokio::net::TcpStream;

use crate::job::{Peer, REPLY, REQUEST, Setup};

#[tarpc::service]
pub trait Echo {
    async fn echo(request: ByteBuf) -> ByteBuf;
}

#[derive(Clone)]
struct Service;

impl Echo for Service {
    async fn echo(self, _: context::Context, _: ByteBuf) -> ByteBuf {
        ByteBuf::from(REPLY)
    }
}

pub async fn serve(setup: Setup) -> Result<()> {
    let stream = setup.link.listen_once()?.accept().await?.0;
    stream.set_nodelay(true)?;
    let channel = BaseChannel::with_defaults(Transport::from((stream, Bincode::default())));
    channel.execute(Service.serve()).for_each(|call| async { drop(tokio::spawn(call)) }).await;
    Ok(())
}

impl Peer for EchoClient {
    type Prepared = ();

    async fn connect(address: &str, _: usize, _: Setup) -> Result<Vec<Self>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let transport = Transport::from((stream, Bincode::default()));
        Ok(vec![Self::new(client::Config::default(), transport).spawn()])
    }

    async fn call(&mut self) -> Result<usize> {
        Ok(self.echo(context::current(), ByteBuf::from(REQUEST)).await?.len())
    }
}
