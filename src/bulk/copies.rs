//! A sink that writes each item to every copy of its shard.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;

use super::guard::{COPIES, CopyIds, LOAD, PAGE};
use super::indexer::miscounted;
use super::severity::Severity;
use super::{BULK, BulkRequest, BulkResponse, Item, PageSink};
use crate::ShardId;
use crate::breaker::{Breaker, Charged};
use crate::failure::{Code, Failure};
use crate::rpc::Remote;
use crate::wire::{self, AppVersion, Version, Versions};

/// A [`PageSink`] that sends each node one [`BULK`] request for a page. An item is stored when
/// every copy of its shard has it.
///
/// It numbers its requests, so that a node's [`CopyGuard`](super::CopyGuard) can refuse one that
/// its repeat has overtaken. Each sink is a load of its own, and so is each clone.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ShardCopies {
    copies: BTreeMap<ShardId, Vec<ShardCopy>>,
    params: Bytes,
    headers: Vec<(String, Bytes)>,
    budget: Option<Breaker>,
    timeout: Option<Duration>,
    load: Load,
}

#[derive(Clone, Debug)]
struct ShardCopy {
    node: Remote,
    id: Option<String>,
}

#[derive(Debug)]
struct Load {
    id: u64,
    next_page: u64,
}

/// What one node gets of a page.
struct NodePage<'a> {
    node: &'a Remote,
    /// The items' places in the page.
    indexes: Vec<usize>,
    copy_ids: CopyIds,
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
        for node in copies {
            if known.iter().all(|copy| copy.node.address() != node.address()) {
                known.push(ShardCopy { node, id: None });
            }
        }
        self
    }

    /// Says that `node` holds the copy of `shard` that has this id. A node with a
    /// [`CopyGuard`](super::CopyGuard) then refuses each request that finds another copy there.
    pub fn shard_copy(
        mut self,
        shard: impl Into<ShardId>,
        node: Remote,
        id: impl Into<String>,
    ) -> Self {
        let known = self.copies.entry(shard.into()).or_default();
        known.retain(|copy| copy.node.address() != node.address());
        known.push(ShardCopy { node, id: Some(id.into()) });
        self
    }

    /// Continues the load `id`, as after a restart, so that nodes refuse the pages that the earlier
    /// process still has on their way.
    ///
    /// Each write takes a page number, and `first_page` must be above all that the load has used. The
    /// time in microseconds will do. By default, and in a clone, the id is random and pages count from 0.
    pub fn continue_load(mut self, id: u64, first_page: u64) -> Self {
        self.load = Load { id, next_page: first_page };
        self
    }

    /// Sets the [parameters](BulkRequest::params) of every request.
    pub fn params(mut self, params: impl Into<Bytes>) -> Self {
        self.params = params.into();
        self
    }

    /// Adds a header to every request.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Charges the calls to `budget`, which must be a child of the client's.
    pub fn budget(mut self, budget: &Breaker) -> Self {
        self.budget = Some(budget.clone());
        self
    }

    /// How long a node may take to store a request's items.
    /// Default: [`Config::call_timeout`](crate::Config::call_timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Groups the items by node, and fails those whose shard has no copy.
    fn split(&self, items: &[Item], outcomes: &mut [Result<(), Failure>]) -> Vec<NodePage<'_>> {
        let mut pages = BTreeMap::new();
        for (index, item) in items.iter().enumerate() {
            let copies = self.copies.get(item.shard()).map_or(&[][..], Vec::as_slice);
            if copies.is_empty() {
                let message = format!("no node holds shard {}; name one that does", item.shard());
                outcomes[index] = Err(Failure::permanent(Code::NOT_FOUND, message));
            }
            for ShardCopy { node, id } in copies {
                let empty = || NodePage { node, indexes: Vec::new(), copy_ids: CopyIds::new() };
                let page = pages.entry(node.address()).or_insert_with(empty);
                page.indexes.push(index);
                if let Some(id) = id {
                    page.copy_ids.entry(item.shard().clone()).or_insert_with(|| id.clone());
                }
            }
        }
        pages.into_values().collect()
    }

    async fn send(
        &self,
        page: &NodePage<'_>,
        number: u64,
        items: &[Item],
    ) -> Result<Charged<BulkResponse>, Failure> {
        let items = page.indexes.iter().map(|&index| items[index].clone()).collect();
        let mut call = page
            .node
            .call(BULK, BulkRequest::new(self.params.clone(), items))
            .header(LOAD, format!("{:016x}", self.load.id))
            .header(PAGE, format!("{number:x}"));
        if !page.copy_ids.is_empty() {
            // A map is written alike at every version.
            let versions = Versions::new(Version::OLDEST, AppVersion::FIRST);
            call = call.header(COPIES, wire::to_bytes(&page.copy_ids, versions)?);
        }
        for (name, value) in &self.headers {
            call = call.header(name, value.clone());
        }
        if let Some(budget) = &self.budget {
            call = call.budget(budget);
        }
        if let Some(timeout) = self.timeout {
            call = call.timeout(timeout);
        }
        let response = call.await?;
        let count = response.outcomes().len();
        if count != page.indexes.len() {
            return Err(miscounted(count, page.indexes.len()));
        }
        Ok(response)
    }
}

impl PageSink for ShardCopies {
    async fn write(&mut self, items: &[Item]) -> Result<Vec<Result<(), Failure>>, Failure> {
        let number = self.load.next_page;
        self.load.next_page = number.saturating_add(1);
        let mut outcomes = vec![Ok(()); items.len()];
        let pages = self.split(items, &mut outcomes);
        let responses = join_all(pages.iter().map(|page| self.send(page, number, items))).await;
        for (NodePage { node, indexes, .. }, response) in pages.iter().zip(responses) {
            let mut note = |index: usize, failure: &Failure| {
                let known = outcomes[index].as_ref().err();
                if known.is_none_or(|known| Severity::of(failure) > Severity::of(known)) {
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

impl Default for Load {
    fn default() -> Self {
        Self { id: RandomState::new().hash_one(()), next_page: 0 }
    }
}

/// Clones that write at once would overtake each other, so they share no id.
impl Clone for Load {
    fn clone(&self) -> Self {
        Self::default()
    }
}
