//! A sink that writes each item to every copy of its shard.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::future::join_all;

use super::indexer::miscounted;
use super::{BULK, BulkRequest, Item, PageSink};
use crate::ShardId;
use crate::failure::{Code, Failure};
use crate::rpc::Remote;

/// A [`PageSink`] that sends each node one [`BULK`] request for a page. An item is stored when
/// every copy of its shard has it.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ShardCopies {
    copies: BTreeMap<ShardId, Vec<Remote>>,
    params: Bytes,
}

impl ShardCopies {
    /// A sink that knows no shard yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Says that these nodes hold `shard`, beside any that were named for it before.
    pub fn shard(
        mut self,
        shard: impl Into<ShardId>,
        copies: impl IntoIterator<Item = Remote>,
    ) -> Self {
        let known = self.copies.entry(shard.into()).or_default();
        for copy in copies {
            if known.iter().all(|node| node.address() != copy.address()) {
                known.push(copy);
            }
        }
        self
    }

    /// Sets the [parameters](BulkRequest::params) of every request.
    pub fn params(mut self, params: impl Into<Bytes>) -> Self {
        self.params = params.into();
        self
    }
}

impl PageSink for ShardCopies {
    async fn write(&mut self, items: &[Item]) -> Result<Vec<Result<(), Failure>>, Failure> {
        let mut outcomes = vec![Ok(()); items.len()];
        let mut nodes = BTreeMap::new();
        for (index, item) in items.iter().enumerate() {
            let copies = self.copies.get(item.shard()).map_or(&[][..], Vec::as_slice);
            if copies.is_empty() {
                let message = format!("no node holds shard {}; name one that does", item.shard());
                outcomes[index] = Err(Failure::permanent(Code::NOT_FOUND, message));
            }
            for node in copies {
                nodes.entry(node.address()).or_insert((node, Vec::new())).1.push(index);
            }
        }
        let calls = nodes.values().map(|(node, indexes)| {
            let items = indexes.iter().map(|&index| items[index].clone()).collect();
            node.call(BULK, BulkRequest::new(self.params.clone(), items)).into_future()
        });
        let responses = join_all(calls).await;
        for ((node, indexes), response) in nodes.values().zip(responses) {
            let response = response.and_then(|response| {
                let count = response.outcomes().len();
                if count == indexes.len() {
                    Ok(response)
                } else {
                    Err(miscounted(count, indexes.len()))
                }
            });
            let mut note = |index: usize, failure: &Failure| {
                if outcomes[index]
                    .as_ref()
                    .err()
                    .is_none_or(|known| gravity(failure) > gravity(known))
                {
                    outcomes[index] = Err(failure.clone().on_node(node.address()));
                }
            };
            match &response {
                Err(failure) => indexes.iter().for_each(|&index| note(index, failure)),
                Ok(response) => {
                    for (&index, outcome) in indexes.iter().zip(response.outcomes()) {
                        outcome.unwrap_or_else(|failure| note(index, failure));
                    }
                }
            }
        }
        Ok(outcomes)
    }
}

/// Where copies disagree, the failure that decides what the indexer does next is the one to keep.
fn gravity(failure: &Failure) -> (bool, bool) {
    (failure.code() == Code::TOO_LARGE, !failure.is_temporary())
}
