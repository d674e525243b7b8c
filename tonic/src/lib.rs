//! Runs tonic's generated clients and servers over [shardwire], unchanged.
//!
//! ```
//! use shardwire::{Client, Config, Server};
//! use tonic::service::Routes;
//! use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
//!
//! # tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
//! let (_reporter, health) = tonic_health::server::health_reporter();
//! let server = shardwire_tonic::serve(Server::builder(Config::default()), Routes::new(health)).build()?;
//! let address = server.listen("127.0.0.1:0").await?;
//!
//! let client = Client::new(Config::default())?;
//! let mut health = HealthClient::new(shardwire_tonic::Channel::new(client.remote(address)));
//! health.check(HealthCheckRequest::default()).await?;
//! # Ok::<(), Box<dyn std::error::Error>>(()) })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Both ends must use this crate: what goes between them is not HTTP/2. Each method is a call whose
//! name is its path, such as `/helloworld.Greeter/SayHello`, and whose headers are its metadata.
//! shardwire's `docs/from-tonic.md` says what the budget covers, and how to move a running cluster.

#![warn(missing_docs)]

mod channel;
mod protocol;
mod read_ahead;
mod response_body;
mod server;
mod status;

pub use crate::channel::Channel;
pub use crate::server::{CallInfo, serve};

type BoxError = Box<dyn std::error::Error + Send + Sync>;
