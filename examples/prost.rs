//! prost messages as bodies. `docs/from-tonic.md` sets this beside the same service in tonic.

use std::collections::BTreeMap;
use std::sync::Arc;

use prost::Message;
use shardwire::wire::Prost;
use shardwire::{Action, Client, Code, Config, Failure, Server, StreamAction};

// prost-build makes the same from a `.proto` file.
#[derive(Message)]
struct Key {
    #[prost(string, tag = "1")]
    key: String,
}

#[derive(Message)]
struct Entry {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
}

const GET: Action<Prost<Key>, Prost<Entry>> = Action::new("store/get");
const SCAN: StreamAction<Prost<Key>, Prost<Entry>> = StreamAction::new("store/scan");

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let store = BTreeMap::from([("ash", "grey"), ("aspen", "gold"), ("birch", "white")]);
    let server = Server::builder(Config::default())
        .with_state(Arc::new(store))
        .handle(GET, async |store, Prost(Key { key }), _| {
            let value =
                store.get(&*key).ok_or(Failure::permanent(Code::NOT_FOUND, "no such key"))?;
            Ok(Prost(Entry { key, value: value.to_string() }))
        })
        .handle_stream(SCAN, async |store, prefix, mut chunks, _| {
            for (&key, &value) in store.iter() {
                if key.starts_with(&prefix.key) {
                    chunks.send(Prost(Entry { key: key.into(), value: value.into() })).await?;
                }
            }
            Ok(())
        })
        .build()?;
    let address = server.listen("127.0.0.1:0").await?;

    let node = Client::new(Config::default())?.remote(address);
    let entry = node.call(GET, Prost(Key { key: "birch".into() })).await?;
    assert_eq!(entry.value, "white");
    let entries = node.stream(SCAN, Prost(Key { key: "as".into() })).collect().await?.chunks;
    assert_eq!(entries.len(), 2);
    println!("birch is {}, and {} keys begin with \"as\"", entry.value, entries.len());
    Ok(())
}
