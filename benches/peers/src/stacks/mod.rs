//! The stacks that are compared. Each has a server, and a [`Peer`](crate::job::Peer) or a
//! [`Coordinator`](crate::job::Coordinator) for the client.

mod grpc;
mod grpc_search;
mod raw;
mod shardwire;
mod shardwire_search;
mod tarpc;
mod transports;
mod volo;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::job::{Job, Setup};
use crate::measure::{CALLS_IN_FLIGHT, Measurement};
use crate::meter::Sample;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
pub enum Stack {
    Shardwire,
    /// With `Compression::Auto`.
    ShardwireAuto,
    Tonic,
    TonicTuned,
    /// Tuned, on eight connections.
    #[value(name = "tonic_8")]
    Tonic8,
    TonicGzip,
    TonicZstd,
    /// Tuned, with a search's hits as two packed lists of numbers.
    TonicColumns,
    /// Tuned, with the `TCP_NOTSENT_LOWAT` of shardwire on its listener.
    TonicLowat,
    TonicOverShardwire,
    Tarpc,
    /// With one call at a time on each connection, which is Volo's default. Each caller has a client
    /// of its own, since callers that share a pool keep dialling connections that are then dropped.
    VoloThrift,
    /// With all calls on one connection.
    VoloMultiplex,
    Raw,
    /// shardwire, whose client adds a token that its server checks before it inserts a value.
    Intercepted,
    /// shardwire, with each side adding up the bytes.
    Observed,
    /// shardwire, with each side exporting to Prometheus's recorder.
    Metrics,
}

/// The code that a stack runs on.
enum Family {
    Shardwire,
    PlainGrpc,
    TunedGrpc,
    BridgedGrpc,
    Tarpc,
    Volo,
    Raw,
}

impl Stack {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is skipped").get_name().to_owned()
    }

    /// How many connections its calls are spread over.
    pub fn connections(self) -> usize {
        match self {
            Self::Tonic8 => 8,
            Self::VoloThrift => CALLS_IN_FLIGHT,
            _ => 1,
        }
    }

    fn family(self) -> Family {
        match self {
            Self::Shardwire | Self::ShardwireAuto => Family::Shardwire,
            Self::Intercepted | Self::Observed | Self::Metrics => Family::Shardwire,
            Self::Tonic => Family::PlainGrpc,
            Self::TonicTuned | Self::Tonic8 | Self::TonicColumns => Family::TunedGrpc,
            Self::TonicGzip | Self::TonicZstd | Self::TonicLowat => Family::TunedGrpc,
            Self::TonicOverShardwire => Family::BridgedGrpc,
            Self::Tarpc => Family::Tarpc,
            Self::VoloThrift | Self::VoloMultiplex => Family::Volo,
            Self::Raw => Family::Raw,
        }
    }
}

/// Prints its addresses, and serves until it is killed.
pub async fn serve(setup: Setup) -> Result<()> {
    match (setup.stack.family(), setup.job) {
        (Family::Shardwire, Job::Search { .. }) => shardwire_search::serve(setup).await,
        (_, Job::Search { .. }) => grpc_search::serve(setup).await,
        (Family::Shardwire, _) => shardwire::serve(setup).await,
        (Family::PlainGrpc, _) => grpc::plain::serve(setup).await,
        (Family::TunedGrpc, _) => grpc::tuned::serve(setup).await,
        (Family::BridgedGrpc, _) => grpc::bridged::serve(setup).await,
        (Family::Tarpc, _) => tarpc::serve(setup).await,
        (Family::Volo, _) => volo::serve(setup).await,
        (Family::Raw, _) => raw::serve(setup).await,
    }
}

pub async fn measure(measurement: Measurement) -> Result<Sample> {
    match (measurement.setup.stack.family(), measurement.setup.job) {
        (Family::Shardwire, Job::Search { skip }) => {
            measurement.of_coordinator::<shardwire_search::Cluster>(skip).await
        }
        (_, Job::Search { skip }) => measurement.of_coordinator::<grpc_search::Cluster>(skip).await,
        (Family::Shardwire, _) => measurement.of_peer::<shardwire::Connection>().await,
        (Family::PlainGrpc, _) => measurement.of_peer::<grpc::plain::Connection>().await,
        (Family::TunedGrpc, _) => measurement.of_peer::<grpc::tuned::Connection>().await,
        (Family::BridgedGrpc, _) => measurement.of_peer::<grpc::bridged::Connection>().await,
        (Family::Tarpc, _) => measurement.of_peer::<tarpc::EchoClient>().await,
        (Family::Volo, _) => measurement.of_peer::<volo::Connection>().await,
        (Family::Raw, _) => measurement.of_peer::<raw::Connection>().await,
    }
}
