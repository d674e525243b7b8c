//! A snapshot of 1 GiB goes from one node to another, each of which has a budget of 16 MiB.

use shardwire::breaker::Breaker;
use shardwire::{Bytes, Client, Config, Priority, Server, UploadAction};
use tokio::io::{self, AsyncReadExt};

/// Takes a snapshot's name and then its bytes, and replies with how many it has stored.
const INSTALL: UploadAction<String, Bytes, u64> =
    UploadAction::new("snapshot/install").priority(Priority::Bulk);

const SNAPSHOT_BYTES: u64 = 1 << 30;
const BUDGET_BYTES: usize = 16 << 20;

/// One number for both directions.
fn config(budget: &Breaker) -> Config {
    Config::default().budget(budget.clone()).send_budget(budget.clone())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [sender, receiver] = [(); 2].map(|()| Breaker::new(BUDGET_BYTES));
    let server = Server::builder(config(&receiver))
        .handle_upload(INSTALL, |_name, chunks, _call| async move {
            // A real node writes to `tokio::fs::File::create(..).await?`, and renames it afterwards.
            let mut file = io::sink();
            Ok(io::copy_buf(&mut chunks.into_reader(), &mut file).await?)
        })
        .build()?;
    let node = Client::new(config(&sender))?.remote(server.listen("127.0.0.1:0").await?);

    // Any reader will do, such as `tokio::fs::File::open(..).await?`.
    let file = io::repeat(7).take(SNAPSHOT_BYTES);
    let mut upload = node.upload(INSTALL, "shard-0".to_owned()).await?;
    upload.send_reader(file).await?;
    let stored = *upload.finish().await?;

    assert_eq!(stored, SNAPSHOT_BYTES);
    let peaks = [sender.peak(), receiver.peak()];
    assert!(peaks.iter().all(|&peak| peak < 2 << 20), "little more than a window: {peaks:?}");
    println!(
        "stored {stored} bytes; the sender held at most {} and the receiver {}",
        peaks[0], peaks[1]
    );
    Ok(())
}
