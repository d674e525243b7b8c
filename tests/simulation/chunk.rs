//! A chunk whose decoding needs room of its own.

use std::time::Duration;

use futures_util::{Stream, TryStreamExt};
use shardwire::breaker::Charged;
use shardwire::wire::{Decode, DecodeError, Encode, EncodeError, Reader, Writer};
use shardwire::{Bytes, Failure};
use tokio::time::Instant;

use crate::report::Violation;
use crate::world::World;

/// How long a budget's queue may stand still.
const QUEUE_WAIT: Duration = Duration::from_secs(10);

/// On the wire it is `Bytes`. One of an odd length is charged as if it were copied in part.
pub struct Chunk(pub Bytes);

impl Encode for Chunk {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        self.0.encode(writer)
    }
}

impl Decode for Chunk {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let bytes = Bytes::decode(reader)?;
        if bytes.len() % 2 == 1 {
            reader.charge(bytes.len() / 4)?;
        }
        Ok(Self(bytes))
    }
}

/// Reads a chunk, and checks that a budget which is full for a moment does not fail its decoding.
pub async fn next(
    world: &World,
    chunks: &mut (impl Stream<Item = Result<Charged<Chunk>, Failure>> + Unpin),
) -> Result<Option<Charged<Chunk>>, Failure> {
    let began = Instant::now();
    chunks.try_next().await.inspect_err(|failure| {
        let is_own = !failure.is_remote() && failure.message().starts_with("decoding");
        if is_own && failure.is_temporary() && began.elapsed() < QUEUE_WAIT {
            world.violate(Violation::FailureWithoutCause, || format!("{failure:?}"));
        }
    })
}
