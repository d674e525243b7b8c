//! An engine whose every shard has a few thousand documents of 1 KiB.

use shardwire::search::{Engine, FetchWindow, Query, ShardQuery, ShardResult, Sources, Total};
use shardwire::{Failure, message};

pub const DOCUMENTS: u16 = 2000;

message! {
    pub struct Everything {}
}

impl Query for Everything {
    type Reducer = ();
    type FetchOptions = ();
}

pub struct Pages;

impl Engine for Pages {
    type Query = Everything;
    type Context = ();

    async fn query(
        &self,
        shards: Vec<ShardQuery<Everything>>,
    ) -> Vec<Result<ShardResult<Everything>, Failure>> {
        let mut result = ShardResult::new(&shards[0], Total::exact(DOCUMENTS.into()));
        (0..DOCUMENTS).map(u16::to_be_bytes).for_each(|doc| result.push(doc, doc));
        vec![Ok(result)]
    }

    async fn fetch(
        &self,
        window: FetchWindow<Everything>,
        sources: &mut Sources,
    ) -> Result<(), Failure> {
        window.documents().for_each(|_| sources.push(&[1; 1024]));
        Ok(())
    }
}
