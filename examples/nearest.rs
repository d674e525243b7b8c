//! A hybrid search over an engine of one's own. One list has the nearest points and one those with a
//! word in their names, and the coordinator fuses the two. The aggregation is the mean distance.

use futures_util::TryStreamExt;
use shardwire::search::{
    Abilities, Blocking, BlockingEngine, DataNode, Fusion, Order, Query, Reducer, Search, Shard,
    ShardQuery, ShardResult, SortKey, SortKeyReader, Stage, Total, Wanted,
};
use shardwire::{Bytes, Client, Code, Config, Failure, Server, message};

message! {
    struct Nearest { to: Vec<f32>, word: String }

    #[derive(Default)]
    struct Mean { sum: f64, count: u64 }
}

impl Query for Nearest {
    type Reducer = Mean;
    type FetchOptions = ();
}

impl Reducer<Nearest> for Mean {
    type Aggregation = Self;

    fn new(_: &Nearest, _: Stage) -> Self {
        Self::default()
    }

    fn add(&mut self, part: Self) -> Result<(), Failure> {
        *self = Self { sum: self.sum + part.sum, count: self.count.saturating_add(part.count) };
        Ok(())
    }

    fn finish(self) -> Result<Self, Failure> {
        Ok(self)
    }
}

/// One shard. A document's id is its name.
struct Points(Vec<(String, [f32; 2])>);

impl BlockingEngine for Points {
    type Query = Nearest;
    type Context = ();

    fn abilities(&self) -> Abilities {
        Abilities::LISTS
    }

    fn query(&self, shard: &ShardQuery<Nearest>) -> Result<ShardResult<Nearest>, Failure> {
        let [x, y] = shard.query().to[..] else {
            return Err(Failure::permanent(Code::INVALID_REQUEST, "a point has two coordinates"));
        };
        let mut result = ShardResult::new(shard, Total::exact(self.0.len() as u64));
        let mut mean = Mean::default();
        for (name, point) in &self.0 {
            let distance = (point[0] - x).hypot(point[1] - y);
            result.push(SortKey::new().f32(Some(distance), Order::ASCENDING), name);
            mean.add(Mean { sum: distance.into(), count: 1 })?;
        }
        if shard.lists() > 1 {
            result.select_list(1);
            // The more of a name the word is, the better.
            for (name, _) in self.0.iter().filter(|(name, _)| name.contains(&shard.query().word)) {
                result.push(SortKey::new().u64(Some(name.len() as u64), Order::ASCENDING), name);
            }
        }
        Ok(result.with_aggregation(mean))
    }

    fn fetch(&self, wanted: &Wanted<'_, Nearest>) -> Result<Option<Bytes>, Failure> {
        let found = self.0.iter().find(|(name, _)| name.as_bytes() == wanted.doc());
        Ok(found.map(|(name, point)| format!("{name} at {point:?}").into()))
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut shards = Vec::new();
    for shard in 0..3u8 {
        let points = (shard..30).step_by(3).map(|x| (format!("p{x}"), [x.into(), 0.0]));
        let node = DataNode::new(Blocking::new(Points(points.collect())));
        let server = node.register(Server::builder(Config::default())).build()?;
        shards.push(Shard::new(u32::from(shard), [server.listen("127.0.0.1:0").await?]));
    }

    let client = Client::new(Config::default())?;
    let query = Nearest { to: vec![10.25, 0.0], word: "9".into() };
    let fusion = Fusion::reciprocal_rank(2).window(5);
    let results = Search::new(&client, query, shards).fuse(fusion).size(3).await?;
    let (mut fetch, mut names) = (results.fetch(()), Vec::new());
    while let Some(fetched) = fetch.try_next().await? {
        let hit = fetched.hit();
        let score = SortKeyReader::new(hit.sort_key()).f64(Order::DESCENDING)?;
        println!("{score:.4?}: {}", fetched.source().unwrap_or(b"gone").escape_ascii());
        names.push(String::from_utf8(hit.doc().to_vec())?);
    }
    // p9 is in both lists. p19 and p11 are each second in one, and p19 has the lower shard.
    assert_eq!(names, ["p9", "p10", "p19"]);
    let Mean { sum, count } = results.aggregation();
    assert_eq!((*sum, *count), (243.0, 30));
    println!("mean distance {}", sum / *count as f64);
    client.close().await;
    Ok(())
}
