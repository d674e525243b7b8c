//! A primary pushes batches to a replica and reads their acks, until the replica's server drains.
//!
//! One call carries them all, so they arrive in order, and the acks say where to go on elsewhere.

use std::pin::pin;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use shardwire::{Bytes, Client, Config, DuplexAction, Failure, Server, message};

message! {
    struct Batch { position: u64, operations: Bytes }
}

/// Takes the first position and then batches. Each ack is the position of a batch that is applied,
/// and the reply is the position that the replica would want next.
const REPLICATE: DuplexAction<u64, Batch, u64, u64> = DuplexAction::new("shard/replicate");

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let replica = Server::builder(Config::default())
        .handle_duplex(REPLICATE, |mut next, batches, mut acks, call| async move {
            let mut batches = pin!(batches.take_until(call.draining()));
            while let Some(batch) = batches.try_next().await? {
                assert_eq!(batch.position, next);
                acks.send(batch.position).await?;
                next += 1;
            }
            Ok(next)
        })
        .build()?;
    let node = Client::new(Config::default())?.remote(replica.listen("127.0.0.1:0").await?);

    let (mut batches, mut acks) = node.duplex(REPLICATE, 0).await?;
    let pushing = tokio::spawn(async move {
        // Large and small batches alternate. As separate calls, the small ones would overtake.
        for position in 0.. {
            let operations = vec![0; if position % 2 == 0 { 600_000 } else { 100 }].into();
            batches.send(Batch { position, operations }).await?;
        }
        Ok::<_, Failure>(())
    });

    let (mut acked, mut drain) = (0, None);
    while let Some(position) = acks.try_next().await? {
        assert_eq!(*position, acked);
        acked += 1;
        if acked == 400 {
            let replica = replica.clone();
            drain = Some(tokio::spawn(async move { replica.drain(Duration::from_secs(30)).await }));
        }
    }
    let next = *acks.reply().await?;
    assert_eq!(next, acked, "all that was applied was acknowledged");
    assert!(drain.ok_or("the stream ended before the drain")?.await?, "the drain finished in time");
    println!("the replica drained after {acked} batches, in order; go on from position {next}");
    println!("the next send said: {}", pushing.await?.err().ok_or("the pushing had no end")?);
    Ok(())
}
