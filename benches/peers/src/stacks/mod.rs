//! The stacks that are compared. Each has a server, and a [`Peer`](crate::job::Peer) for the client.

mod grpc;
mod raw;
mod shardwire;
mod tarpc;
mod transports;

use anyhow::Result;
use clap::ValueEnum;
use tokio::net::TcpListener;

use self::shardwire::{HOOK, Hook};
use crate::job::{Job, measure};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Stack {
    Shardwire,
    Tonic,
    TonicTuned,
    TonicOverShardwire,
    Tarpc,
    Raw,
    Intercepted,
    Observed,
    Metrics,
}

impl Stack {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is skipped").get_name().to_owned()
    }

    /// Prints its address, and serves until it is killed.
    pub async fn serve(self) -> Result<()> {
        self.choose_hook();
        match self {
            Self::Shardwire | Self::Intercepted | Self::Observed | Self::Metrics => {
                shardwire::serve().await
            }
            Self::Tonic => grpc::plain::serve().await,
            Self::TonicTuned => grpc::tuned::serve().await,
            Self::TonicOverShardwire => grpc::bridged::serve().await,
            Self::Tarpc => tarpc::serve(listen().await?).await,
            Self::Raw => raw::serve(listen().await?).await,
        }
    }

    pub async fn measure(self, address: String, job: Job) -> Result<f64> {
        self.choose_hook();
        match self {
            Self::Shardwire | Self::Intercepted | Self::Observed | Self::Metrics => {
                measure::<shardwire::Connection>(&address, job).await
            }
            Self::Tonic => measure::<grpc::plain::Connection>(&address, job).await,
            Self::TonicTuned => measure::<grpc::tuned::Connection>(&address, job).await,
            Self::TonicOverShardwire => measure::<grpc::bridged::Connection>(&address, job).await,
            Self::Tarpc => measure::<tarpc::EchoClient>(&address, job).await,
            Self::Raw => measure::<raw::Connection>(&address, job).await,
        }
    }

    fn choose_hook(self) {
        let hook = match self {
            Self::Intercepted => Hook::Interceptor,
            Self::Observed => Hook::Observer,
            Self::Metrics => Hook::Metrics,
            _ => return,
        };
        HOOK.get_or_init(|| hook);
    }
}

async fn listen() -> Result<TcpListener> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("{}", listener.local_addr()?);
    Ok(listener)
}
