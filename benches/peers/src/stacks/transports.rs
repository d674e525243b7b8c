//! What tonic's generated code can run on.

use anyhow::Result;
use shardwire::{Client, Config};
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};

use crate::job::Setup;
use crate::link::Link;

const MIB: u32 = 1 << 20;

pub trait Transport {
    type Channel;

    async fn serve(listener: TcpListener, routes: Routes) -> Result<()>;

    /// Each channel is a connection of its own.
    async fn connect(address: &str, count: usize, setup: Setup) -> Result<Vec<Self::Channel>>;
}

/// tonic's own.
pub struct Http2<const IS_TUNED: bool>;

impl<const IS_TUNED: bool> Transport for Http2<IS_TUNED> {
    type Channel = tonic::transport::Channel;

    async fn serve(listener: TcpListener, routes: Routes) -> Result<()> {
        let mut server = Server::builder();
        if IS_TUNED {
            server = server
                .initial_stream_window_size(MIB)
                .initial_connection_window_size(4 * MIB)
                .max_frame_size(MIB);
        }
        // This is tonic's default too, which it applies only to listeners of its own.
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        Ok(server.add_routes(routes).serve_with_incoming(incoming).await?)
    }

    async fn connect(address: &str, count: usize, setup: Setup) -> Result<Vec<Self::Channel>> {
        let mut endpoint = Endpoint::from_shared(format!("http://{address}"))?;
        if IS_TUNED {
            let usual = if setup.link == Link::Delayed { 16 * MIB } else { MIB };
            let window = setup.job.fetch().window_bytes.map_or(usual, |bytes| bytes as u32);
            endpoint = endpoint
                .tcp_nodelay(true)
                .initial_stream_window_size(window)
                .initial_connection_window_size(4 * window)
                .max_frame_size(MIB);
        }
        let mut channels = Vec::new();
        for _ in 0..count {
            channels.push(endpoint.connect().await?);
        }
        Ok(channels)
    }
}

/// shardwire-tonic, with default settings.
pub struct Bridge;

impl Transport for Bridge {
    type Channel = shardwire_tonic::Channel;

    async fn serve(listener: TcpListener, routes: Routes) -> Result<()> {
        let server = shardwire_tonic::serve(shardwire::Server::builder(Config::default()), routes);
        super::shardwire::accept_all(server.build()?, listener).await
    }

    async fn connect(address: &str, count: usize, setup: Setup) -> Result<Vec<Self::Channel>> {
        let config = super::shardwire::client_config(setup)?;
        let channel = |_| Ok(Self::Channel::new(Client::new(config.clone())?.remote(address)));
        (0..count).map(channel).collect()
    }
}
