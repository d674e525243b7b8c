//! What the tests share: a small service, a cluster, a recorder, and a scripted peer.

pub mod cluster;
pub mod counting;
pub mod observed;
pub mod recorder;
pub mod script;
pub mod shelf;

use std::time::Duration;

use futures_util::TryStreamExt;
use shardwire::breaker::Breaker;
use shardwire::testing::{self, Network, Shape};
use shardwire::{
    Action, Bytes, Client, ClientBuilder, Config, DuplexAction, Remote, Server, ServerBuilder,
    StreamAction, UploadAction,
};
use tokio::sync::mpsc;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub const ECHO: Action<Bytes, Bytes> = Action::new("echo");
/// Replies with that many bytes.
pub const BYTES: Action<usize, Bytes> = Action::new("bytes");
/// Streams a chunk of each size, and replies with their number.
pub const CHUNKS: StreamAction<Vec<usize>, Bytes, usize> = StreamAction::new("chunks");

/// Reads every chunk, and replies with the sum of their lengths.
pub const PUT: UploadAction<(), Bytes, usize> = UploadAction::new("put");
/// Sends each chunk back, and replies with their number.
pub const MIRROR: DuplexAction<(), Bytes, Bytes, usize> = DuplexAction::new("mirror");

/// Bytes that differ from place to place, and with their number.
pub fn bytes(length: usize) -> Bytes {
    static PATTERN: std::sync::LazyLock<Bytes> = std::sync::LazyLock::new(|| {
        let tile: Vec<u8> = (0..251).collect();
        tile.repeat(24 * MIB / 251).into()
    });
    PATTERN.slice(length % 251..length % 251 + length)
}

pub fn with_budget(limit: usize) -> Config {
    Config::default().budget(Breaker::new(limit))
}

pub fn service(config: Config) -> ServerBuilder {
    Server::builder(config)
        .handle(ECHO, |request, _| async { Ok(request) })
        .handle(BYTES, |length, _| async move { Ok(bytes(length)) })
        .handle_stream(CHUNKS, |sizes, mut chunks, _| async move {
            for &size in &sizes {
                chunks.send(bytes(size)).await?;
            }
            Ok(sizes.len())
        })
        .handle_upload(PUT, |(), chunks, _| {
            chunks.try_fold(0, |sum, chunk| async move { Ok(sum + chunk.len()) })
        })
        .handle_duplex(MIRROR, |(), mut chunks, mut answers, _| async move {
            let mut count = 0;
            while let Some(chunk) = chunks.try_next().await? {
                answers.send(chunk.into_inner()).await?;
                count += 1;
            }
            Ok(count)
        })
}

/// A server, and a client for it.
pub struct Link {
    pub server: Server,
    pub client: Client,
    pub node: Remote,
    /// Unused over TCP.
    pub network: Network,
}

impl Link {
    pub fn new(server: Server, client: Client, address: impl ToString) -> Self {
        Self { server, node: client.remote(address), client, network: Network::default() }
    }

    pub async fn tcp(server: ServerBuilder, client: Config) -> Self {
        let server = server.build().unwrap();
        let address = server.listen("127.0.0.1:0").await.unwrap();
        let client = Client::new(client).unwrap();
        Self::new(server, client, address)
    }

    /// For tests under a paused clock, which a socket would race.
    pub fn simulated(server: ServerBuilder, client: Config) -> Self {
        Self::shaped(server, client, Shape::default())
    }

    pub fn shaped(server: ServerBuilder, client: Config, shape: Shape) -> Self {
        let (server, network) = (server.build().unwrap(), Network::new(shape));
        network.node("server").serve(&server);
        let client = network.node("client").client(client).build().unwrap();
        Self { network, ..Self::new(server, client, "server") }
    }

    /// Like [`Link::simulated`], for a client with hooks.
    pub fn hooked(
        server: ServerBuilder,
        hook: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Self {
        let (server, network) = (server.build().unwrap(), Network::default());
        network.node("server").serve(&server);
        let client = hook(network.node("client").client(Config::default())).build().unwrap();
        Self { network, ..Self::new(server, client, "server") }
    }

    pub fn to_server(&self) -> testing::Link {
        self.network.link("client", "server")
    }

    pub fn to_client(&self) -> testing::Link {
        self.network.link("server", "client")
    }

    /// Closes the client, and shows that neither side holds anything.
    pub async fn finish(self) {
        self.client.close().await;
        assert_idle(&self.server).await;
        until("the client holds nothing", || self.client.budget().used() == 0).await;
        let stats = self.client.stats();
        assert_eq!((stats.connections, stats.calls, stats.streams), (0, 0, 0));
        assert_eq!((stats.send_budget.used_bytes, stats.send_budget.waiters), (0, 0));
    }
}

pub async fn assert_idle(server: &Server) {
    until("the server holds nothing", || {
        let stats = server.stats();
        (stats.budgets[0].used_bytes, stats.connections, stats.calls, stats.streams) == (0, 0, 0, 0)
    })
    .await;
}

/// Waits for something that has no event to wait on. Its 20 s are less than a lease.
pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = tokio::time::Instant::now() + Duration::from_secs(20);
    while !holds() {
        assert!(tokio::time::Instant::now() < deadline, "it never came true that {what}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Under a paused clock, returns when every other task has done what it can.
pub async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

/// Reports when it is dropped.
pub struct DropSignal(pub mpsc::UnboundedSender<&'static str>);

impl Drop for DropSignal {
    fn drop(&mut self) {
        self.0.send("dropped").ok();
    }
}

pub const HANG: Action<(), ()> = Action::new("hang");

/// Adds a handler that never answers, and reports "started" and "dropped".
pub fn hanging(server: ServerBuilder) -> (ServerBuilder, mpsc::UnboundedReceiver<&'static str>) {
    let (events, received) = mpsc::unbounded_channel();
    let server = server.handle(HANG, move |(), _| {
        events.send("started").ok();
        let signal = DropSignal(events.clone());
        async move {
            let _signal = signal;
            std::future::pending().await
        }
    });
    (server, received)
}
