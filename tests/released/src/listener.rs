//! The node that answers: plain actions, and a store that takes bulk pages and is searched.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardwire::breaker::Breaker;
use shardwire::bulk::{BULK, Item};
use shardwire::search::{
    Blocking, BlockingEngine, DataNode, ShardQuery, ShardResult, Total, Wanted,
};
use shardwire::{Bytes, Config, Failure, Server};

use crate::Outcome;
use crate::protocol::{
    BUDGET_BYTES, CHUNKS, ECHO, Everything, FAIL, HANG, HANGING, REJECTED, content,
};

/// Each document's shard and source, by its id.
type Documents = BTreeMap<Vec<u8>, (Option<u32>, Bytes)>;

#[derive(Clone, Default)]
struct Store(Arc<Mutex<Documents>>);

impl Store {
    fn put(&self, item: &Item) -> Result<(), Failure> {
        if item.source().is_empty() {
            return Err(Failure::permanent(REJECTED, "the document is empty"));
        }
        let document = (item.shard().to_u32(), Bytes::copy_from_slice(item.source()));
        self.0.lock().unwrap().insert(item.id().to_vec(), document);
        Ok(())
    }
}

impl BlockingEngine for Store {
    type Query = Everything;
    type Context = ();

    fn query(&self, shard: &ShardQuery<Everything>) -> Result<ShardResult<Everything>, Failure> {
        let documents = self.0.lock().unwrap();
        let own = || documents.iter().filter(|(_, (number, _))| *number == shard.shard().to_u32());
        let mut result = ShardResult::new(shard, Total::exact(own().count() as u64));
        own().take(shard.top()).for_each(|(id, _)| result.push(id, id));
        Ok(result.with_context(()))
    }

    fn fetch(&self, wanted: &Wanted<'_, Everything>) -> Result<Option<Bytes>, Failure> {
        Ok(self.0.lock().unwrap().get(wanted.doc()).map(|(_, source)| source.clone()))
    }
}

pub async fn serve(address: &str) -> Outcome {
    let store = Store::default();
    let node = DataNode::new(Blocking::new(store.clone()));
    // Each running handler of HANG holds one more handle.
    let hanging = Arc::new(());
    let counted = Arc::downgrade(&hanging);
    let server = node
        .register(Server::builder(Config::default().budget(Breaker::new(BUDGET_BYTES))))
        .handle(ECHO, |request, _| async { Ok(request) })
        .handle(FAIL, |message, call| async move {
            let tenant = call.header("tenant").unwrap_or_default();
            Err(Failure::temporary(REJECTED, message).with_detail("tenant", tenant))
        })
        .handle(HANG, move |(), _| {
            let handle = hanging.clone();
            async move {
                let _handle = handle;
                std::future::pending().await
            }
        })
        .handle(HANGING, move |(), _| std::future::ready(Ok(counted.strong_count() - 1)))
        .handle_stream(CHUNKS, |sizes, mut chunks, _| async move {
            for &size in &sizes {
                chunks.send(content(size)).await?;
            }
            Ok(sizes.len())
        })
        .handle(BULK, move |request, _| {
            std::future::ready(Ok(request.items().iter().map(|item| store.put(item)).collect()))
        })
        .build()?;
    println!("{}", server.listen(address).await?);

    tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await?;
    assert!(server.drain(Duration::from_secs(30)).await, "the drain did not finish");
    assert_eq!(node.open_contexts(), 0);
    Ok(())
}
