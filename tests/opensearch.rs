//! Merge cases, run through the real sort keys, the nodes' reduction and the coordinator's merge.
//!
//! `MERGE_CASES` names a file of cases, such as answers recorded from OpenSearch. Without it, those
//! in `merge-cases.jsonl` run. `docs/testing.md` has the format.

use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use serde::Deserialize;
use serde_json::Value;
use shardwire::search::{
    DataNode, Engine, FetchWindow, Order, Query, Search, Shard, ShardQuery, ShardResult, SortKey,
    Sources, Total,
};
use shardwire::testing::Network;
use shardwire::wire::Version;
use shardwire::{Config, Failure, Server};

#[derive(Deserialize)]
struct Case {
    name: String,
    from: usize,
    size: usize,
    count_up_to: Option<u64>,
    sort: Vec<Key>,
    shards: Vec<ShardAnswer>,
    expected: Expected,
}

#[derive(Deserialize)]
struct Key {
    r#type: String,
    order: String,
    missing: Option<String>,
}

#[derive(Deserialize)]
struct ShardAnswer {
    shard: u32,
    total: Count,
    max_score: Option<f32>,
    hits: Vec<ShardHit>,
}

#[derive(Deserialize)]
struct ShardHit {
    doc: u64,
    sort: Vec<Value>,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Expected {
    total: Count,
    max_score: Option<f32>,
    hits: Vec<Place>,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Count {
    value: u64,
    exact: bool,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Place {
    shard: u32,
    doc: u64,
}

shardwire::message! {
    struct Replay {}
}

impl Query for Replay {
    type Reducer = ();
    type FetchOptions = ();
}

/// Gives the recorded answers, after a delay on the paused clock that sets its place in the order.
struct Recorded(Arc<Case>, Duration);

impl Engine for Recorded {
    type Query = Replay;
    type Context = ();

    async fn query(
        &self,
        shards: Vec<ShardQuery<Replay>>,
    ) -> Vec<Result<ShardResult<Replay>, Failure>> {
        tokio::time::sleep(self.1).await;
        let answer = |request: &ShardQuery<Replay>| {
            let shard = self
                .0
                .shards
                .iter()
                .find(|known| Some(known.shard) == request.shard().to_u32())
                .unwrap();
            let total = if shard.total.exact { Total::exact } else { Total::at_least };
            let mut result = ShardResult::new(request, total(shard.total.value)).with_context(());
            shard.hits.iter().for_each(|hit| {
                result.push(sort_key(&self.0.sort, &hit.sort), hit.doc.to_be_bytes())
            });
            Ok(shard.max_score.into_iter().fold(result, ShardResult::with_best_score))
        };
        shards.iter().map(answer).collect()
    }

    async fn fetch(
        &self,
        window: FetchWindow<Replay>,
        sources: &mut Sources,
    ) -> Result<(), Failure> {
        window.documents().for_each(|_| sources.push_gone());
        Ok(())
    }
}

fn sort_key(keys: &[Key], values: &[Value]) -> SortKey {
    assert_eq!(keys.len(), values.len(), "a hit needs one value for each key");
    let mut bytes = SortKey::new();
    for (key, value) in keys.iter().zip(values) {
        let order = if key.order == "desc" { Order::DESCENDING } else { Order::ASCENDING };
        let order =
            if key.missing.as_deref() == Some("first") { order.missing_first() } else { order };
        let value = Some(value).filter(|value| !value.is_null());
        // JSON has no number for an infinity, so that may come as a string.
        let float =
            || value.map(|value| value.as_f64().or_else(|| value.as_str()?.parse().ok()).unwrap());
        match key.r#type.as_str() {
            "score" => bytes.f32(float().map(|score| score as f32), order),
            "f64" => bytes.f64(float(), order),
            "i64" => bytes.i64(value.map(|value| value.as_i64().unwrap()), order),
            "bytes" => bytes.bytes(value.map(|value| value.as_str().unwrap().as_bytes()), order),
            other => panic!("{other} is not a type of key"),
        };
    }
    bytes
}

async fn search(case: &Arc<Case>, nodes: usize, random: &mut fastrand::Rng) -> Expected {
    let mut delays: Vec<_> = (0..nodes as u64).map(Duration::from_millis).collect();
    random.shuffle(&mut delays);
    let start = |delay| {
        let node = DataNode::new(Recorded(case.clone(), delay));
        let config = Config::default().max_version(Version::new(random.u32(1..=3)).unwrap());
        (node.register(Server::builder(config)).build().unwrap(), node)
    };
    let (servers, data_nodes): (Vec<_>, Vec<_>) = delays.into_iter().map(start).unzip();
    let network = Network::default();
    for (index, server) in servers.iter().enumerate() {
        network.node(&index.to_string()).serve(server);
    }
    let client = network.node("coordinator").client(Config::default()).build().unwrap();

    let mut numbers: Vec<_> = case.shards.iter().map(|answer| answer.shard).collect();
    random.shuffle(&mut numbers);
    let shards =
        numbers.into_iter().enumerate().map(|(index, shard)| Shard::new(shard, [index % nodes]));
    let search = Search::new(&client, Replay {}, shards).skip(case.from).size(case.size);
    let results = case.count_up_to.into_iter().fold(search, Search::count_up_to).await.unwrap();
    let hits = results.hits().map(|hit| Place {
        shard: hit.shard().to_u32().unwrap(),
        doc: u64::from_be_bytes(hit.doc().try_into().unwrap()),
    });
    let total = Count { value: results.total().value(), exact: results.total().is_exact() };
    let found = Expected { total, max_score: results.best_score(), hits: hits.collect() };
    drop(results);
    client.close().await;
    assert!(data_nodes.iter().all(|node| node.open_contexts() == 0));
    assert_eq!(client.budget().used(), 0);
    found
}

/// QRY-2, QRY-3
#[tokio::test(start_paused = true)]
async fn every_case_gives_its_expected_answer_however_shards_are_grouped_and_ordered() {
    let path = env::var_os("MERGE_CASES")
        .unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/merge-cases.jsonl").into());
    let text =
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {path:?}: {error}"));
    let lines = (1..)
        .zip(text.trim_start_matches('\u{feff}').lines())
        .filter(|(_, line)| !line.trim().is_empty());
    let parse = |(number, line)| {
        serde_json::from_str(line)
            .unwrap_or_else(|error| panic!("{path:?}, line {number}: {error}"))
    };
    let cases: Vec<Arc<Case>> = lines.map(parse).map(Arc::new).collect();
    assert!(!cases.is_empty(), "{path:?} has no cases");

    let mut random = fastrand::Rng::with_seed(1);
    for case in &cases {
        for nodes in [1, 2, 3, 5, case.shards.len().max(1)].repeat(3) {
            assert_eq!(
                search(case, nodes, &mut random).await,
                case.expected,
                "{} on {nodes} nodes",
                case.name
            );
        }
    }
    println!("{} cases match", cases.len());
}
