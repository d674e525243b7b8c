//! The actions, and the bytes that both ends expect.

use shardwire::breaker::Breaker;
use shardwire::search::Query;
use shardwire::{Action, Bytes, Code, Config, StreamAction, message};

pub const BUDGET_BYTES: usize = 16 << 20;
pub const SHARDS: u32 = 3;
pub const REJECTED: Code = Code::application(7);

pub const ECHO: Action<Bytes, Bytes> = Action::new("echo");
/// Fails with its request as the message, and the header `tenant` as a detail.
pub const FAIL: Action<String, ()> = Action::new("fail");
pub const HANG: Action<(), ()> = Action::new("hang");
/// How many handlers of [`HANG`] are running.
pub const HANGING: Action<(), usize> = Action::new("hanging").essential();
/// Streams a chunk of each size, and replies with their number.
pub const CHUNKS: StreamAction<Vec<usize>, Bytes, usize> = StreamAction::new("chunks");

message! {
    /// Matches every stored document. They rank by their ids.
    pub struct Everything {}
}

impl Query for Everything {
    type Reducer = ();
    type FetchOptions = ();
}

pub fn client_config() -> Config {
    let config = Config::default().budget(Breaker::new(BUDGET_BYTES));
    #[cfg(feature = "unreleased")]
    let config = config.compression(shardwire::Compression::Zstd);
    config
}

/// Bytes that differ from place to place, and with their number.
pub fn content(length: usize) -> Bytes {
    let tile: Vec<u8> = (0..251).collect();
    Bytes::from(tile.repeat(length / 251 + 2)).slice(length % 251..length % 251 + length)
}
