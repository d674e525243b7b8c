//! prost messages as bodies. `docs/from-tonic.md` sets this beside the same service in tonic.

use std::collections::BTreeMap;

use futures_util::{TryStreamExt, stream};
use prost::Message;
use shardwire::{Action, Bytes, Client, Code, Config, Failure, Server, StreamAction};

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

const GET: Action<Bytes, Bytes> = Action::new("store/get");
const SCAN: StreamAction<Bytes, Bytes> = StreamAction::new("store/scan");

fn encode(message: impl Message) -> Bytes {
    message.encode_to_vec().into()
}

fn decode<T: Message + Default>(body: &Bytes) -> Result<T, Failure> {
    T::decode(body.clone()).map_err(|error| Failure::permanent(Code::BAD_MESSAGE, error))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let store = BTreeMap::from([("ash", "grey"), ("aspen", "gold"), ("birch", "white")]);
    let store: &BTreeMap<_, _> = Box::leak(Box::new(store));
    let server = Server::builder(Config::default())
        .handle(GET, move |body, _| async move {
            let Key { key } = decode(&body)?;
            let value =
                store.get(&*key).ok_or(Failure::permanent(Code::NOT_FOUND, "no such key"))?;
            Ok(encode(Entry { key, value: value.to_string() }))
        })
        .handle_stream(SCAN, move |body, mut chunks, _| async move {
            let Key { key: prefix } = decode(&body)?;
            let entries =
                store.clone().into_iter().filter(move |(key, _)| key.starts_with(&prefix));
            let entries =
                entries.map(|(key, value)| Entry { key: key.into(), value: value.into() });
            chunks.send_all(stream::iter(entries.map(encode).map(Ok))).await
        })
        .build()?;
    let address = server.listen("127.0.0.1:0").await?;

    let node = Client::new(Config::default())?.remote(address);
    let entry: Entry = decode(&*node.call(GET, encode(Key { key: "birch".into() })).await?)?;
    assert_eq!(entry.value, "white");
    let bodies = node.stream(SCAN, encode(Key { key: "as".into() })).await?;
    let entries: Vec<Entry> = bodies.and_then(async |body| decode(&body)).try_collect().await?;
    assert_eq!(entries.len(), 2);
    println!("birch is {}, and {} keys begin with \"as\"", entry.value, entries.len());
    Ok(())
}
