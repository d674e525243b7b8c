//! The smallest server and client: a call and a stream, with messages of their own.

use futures_util::TryStreamExt;
use shardwire::{Action, Client, Config, Message, Server, StreamAction};

#[derive(Message)]
struct Greeting {
    name: String,
    times: u32,
}

const GREET: Action<Greeting, String> = Action::new("greet");
const CHEER: StreamAction<Greeting, String> = StreamAction::new("cheer");

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let server = Server::builder(Config::default())
        .handle(GREET, |greeting, _call| async move { Ok(format!("hello, {}", greeting.name)) })
        .handle_stream(CHEER, |greeting, mut chunks, _call| async move {
            for round in 1..=greeting.times {
                chunks.send(format!("cheer {round} for {}", greeting.name)).await?;
            }
            Ok(())
        })
        .build()?;
    let address = server.listen("127.0.0.1:0").await?;

    let node = Client::new(Config::default())?.remote(address);
    let reply = node.call(GREET, Greeting { name: "world".into(), times: 1 }).await?;
    assert_eq!(*reply, "hello, world");

    let cheers = node.stream(CHEER, Greeting { name: "shards".into(), times: 3 }).await?;
    let cheers: Vec<_> = cheers.try_collect().await?;
    assert_eq!(*cheers[2], "cheer 3 for shards");
    println!("{reply}: {cheers:?}");
    Ok(())
}
