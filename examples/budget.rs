//! A result of 64 MiB passes through a budget of 8 MiB as a stream, and trips when it is kept.

use futures_util::TryStreamExt;
use shardwire::breaker::Breaker;
use shardwire::{Bytes, Client, Code, Config, Server, StreamAction};

const EXPORT: StreamAction<usize, Bytes> = StreamAction::new("export");
const MIB: usize = 1 << 20;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let server = Server::builder(Config::default())
        .handle_stream(EXPORT, |mebibytes, mut chunks, _| async move {
            for _ in 0..mebibytes {
                chunks.send(vec![0; MIB].into()).await?;
            }
            Ok(())
        })
        .build()?;
    let address = server.listen("127.0.0.1:0").await?;

    let budget = Breaker::new(8 * MIB);
    let node = Client::new(Config::default().budget(budget.clone()))?.remote(address);
    let (mut export, mut received) = (node.stream(EXPORT, 64).await?, 0);
    while let Some(chunk) = export.try_next().await? {
        received += chunk.len();
    }
    assert_eq!(received, 64 * MIB);
    assert!(budget.peak() < 3 * MIB, "one chunk and one window");
    println!("streamed {received} bytes, holding at most {}", budget.peak());

    let failure = node.stream(EXPORT, 64).collect().await.unwrap_err();
    assert_eq!(failure.code(), Code::TOO_LARGE);
    assert!(budget.peak() < 7 * MIB, "a collector leaves room for other calls");
    println!("collected: {failure}");
    Ok(())
}
