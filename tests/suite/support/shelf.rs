//! An engine with every ability, over documents that a test deals out as it likes.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardwire::search::{
    Abilities, DataNode, Engine, FetchWindow, Order, Query, Search, Shard, ShardQuery, ShardResult,
    SortKey, Sources, Total,
};
use shardwire::testing::{Network, Shape};
use shardwire::{Client, Config, Failure, Server, message};

use super::recorder::Recorder;

message! {
    /// Matches everything. Each list ranks by one of a book's values.
    pub struct ByValue {}
}

impl Query for ByValue {
    type Reducer = ();
    type FetchOptions = ();
}

#[derive(Clone, Debug)]
pub struct Book {
    pub shard: u32,
    pub id: u32,
    pub values: [Option<i64>; 3],
    pub group: Option<u8>,
}

impl Book {
    pub fn source(&self) -> Vec<u8> {
        format!("{self:?}").into_bytes()
    }

    fn key(&self, list: usize) -> SortKey {
        let mut key = SortKey::new();
        key.i64(self.values[list], Order::ASCENDING);
        key
    }
}

pub type Books = Arc<Vec<Book>>;

pub struct Shelf(Arc<Mutex<Books>>);

impl Shelf {
    /// It cuts as early as it may, so that a node which cut too early would show.
    fn query_one(&self, request: &ShardQuery<ByValue>) -> ShardResult<ByValue, Books> {
        let books =
            self.snapshot_of(request).cloned().unwrap_or_else(|| self.0.lock().unwrap().clone());
        let own = books.iter().filter(|book| Some(book.shard) == request.shard().to_u32());
        let mut result = ShardResult::new(request, Total::exact(own.clone().count() as u64));
        for list in 0..request.lists() {
            let mut hits =
                Vec::from_iter(own.clone().map(|it| (it.key(list), it.id.to_be_bytes(), it)));
            hits.retain(|(key, id, _)| request.after().is_none_or(|after| after.admits(key, id)));
            hits.sort_by(|a, b| (a.0.as_ref(), a.1).cmp(&(b.0.as_ref(), b.1)));
            let mut groups = BTreeSet::new();
            hits.retain(|(.., book)| !request.is_collapsed() || groups.insert(book.group));
            result.select_list(list);
            for (key, id, book) in hits.iter().take(request.top()) {
                result.push_in_group(
                    book.group.as_ref().map(std::slice::from_ref),
                    key,
                    id,
                    "data",
                );
            }
        }
        result.with_context(books)
    }
}

impl Engine for Shelf {
    type Query = ByValue;
    type Context = Books;

    fn abilities(&self) -> Abilities {
        Abilities::CURSORS | Abilities::SNAPSHOTS | Abilities::GROUPS | Abilities::LISTS
    }

    async fn query(
        &self,
        shards: Vec<ShardQuery<ByValue>>,
    ) -> Vec<Result<ShardResult<ByValue, Books>, Failure>> {
        shards.iter().map(|shard| Ok(self.query_one(shard))).collect()
    }

    async fn fetch(
        &self,
        window: FetchWindow<ByValue, Books>,
        sources: &mut Sources,
    ) -> Result<(), Failure> {
        for wanted in window.documents() {
            let id = u32::from_be_bytes(wanted.doc().try_into().unwrap());
            let books = wanted.context().unwrap();
            sources.push(&books[books.binary_search_by_key(&id, |book| book.id).unwrap()].source());
        }
        Ok(())
    }
}

pub struct Library {
    /// In the order of their ids.
    pub books: Arc<Mutex<Books>>,
    pub nodes: Vec<(DataNode<Shelf>, Server)>,
    pub client: Client,
    pub recorder: Recorder,
    pub network: Network,
    /// For each shard.
    homes: Vec<usize>,
}

impl Library {
    /// There is a node for each delay.
    pub fn open(books: Vec<Book>, homes: Vec<usize>, delays: &[u64], coordinator: Config) -> Self {
        let (books, network) = (Arc::new(Mutex::new(Arc::new(books))), Network::default());
        let start = |(index, &delay): (usize, _)| {
            let data = DataNode::new(Shelf(books.clone()));
            let server = data.register(Server::builder(Config::default())).build().unwrap();
            let shape = Shape::default().delay(Duration::from_millis(delay));
            network.link(&index.to_string(), "coordinator").set_shape(shape);
            network.node(&index.to_string()).serve(&server);
            (data, server)
        };
        let nodes = delays.iter().enumerate().map(start).collect();
        let client = network.node("coordinator").client(coordinator).build().unwrap();
        Self { books, nodes, client, recorder: Recorder::watch(&network), network, homes }
    }

    pub fn search(&self) -> Search<ByValue> {
        let shards = (0..).zip(&self.homes).map(|(shard, home)| Shard::new(shard, [home]));
        Search::new(&self.client, ByValue {}, shards)
    }

    /// Shows that nothing stays behind, long before a lease ends.
    pub async fn finish(self) {
        let is_idle = |(data, _): &(DataNode<Shelf>, _)| data.open_contexts() == 0;
        super::until("no context is open", || self.nodes.iter().all(is_idle)).await;
        self.client.close().await;
        for (_, server) in &self.nodes {
            super::assert_idle(server).await;
        }
        super::until("the coordinator holds nothing", || self.client.budget().used() == 0).await;
    }
}
