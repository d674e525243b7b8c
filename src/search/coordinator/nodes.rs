//! The nodes that one search may ask, and what the client and the router know of them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::Shard;
use crate::rpc::{Client, FailedDial, Remote};
use crate::search::router::{Candidate, InFlight, Router};

/// A node's index among those of its search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeId(usize);

pub(super) struct Nodes {
    all: Vec<Node>,
    /// The router, and the number that it gave this search.
    router: Option<(Router, u64)>,
}

struct Node {
    remote: Remote,
    address: Arc<str>,
    is_preferred: bool,
}

impl Nodes {
    /// Collects the nodes of `shards`. Also gives each shard's copies, in their order and without
    /// repeats.
    pub(super) fn of(
        client: &Client,
        shards: &[Shard],
        router: Option<Router>,
    ) -> (Self, Vec<Vec<NodeId>>) {
        let (mut all, mut by_address) = (Vec::new(), HashMap::new());
        let mut copies = vec![Vec::new(); shards.len()];
        for (shard, copies) in shards.iter().zip(&mut copies) {
            for address in &shard.copies {
                let node = *by_address.entry(address).or_insert_with(|| {
                    all.push(Node {
                        remote: client.remote(address),
                        address: address.as_str().into(),
                        is_preferred: router.as_ref().is_some_and(|by| by.is_preferred(address)),
                    });
                    NodeId(all.len() - 1)
                });
                if !copies.contains(&node) {
                    copies.push(node);
                }
            }
        }
        let number = router.as_ref().map(|router| router.begin_search(shards.len()));
        (Self { all, router: router.zip(number) }, copies)
    }

    /// Has the nodes that are down dialled in the background, or they would go last for ever.
    pub(super) fn dial_those_down(&self) {
        for node in self.all.iter().filter(|node| node.remote.failed_dial().is_some()) {
            node.remote.connect().now_or_never();
        }
    }

    pub(super) fn remote(&self, node: NodeId) -> &Remote {
        &self.all[node.0].remote
    }

    pub(super) fn address(&self, node: NodeId) -> &Arc<str> {
        &self.all[node.0].address
    }

    pub(super) fn failed_dial(&self, node: NodeId) -> Option<FailedDial> {
        self.remote(node).failed_dial()
    }

    pub(super) fn is_down(&self, node: NodeId) -> bool {
        self.failed_dial(node).is_some()
    }

    /// The router's choice, or else the first.
    pub(super) fn choose(&self, copies: &[NodeId]) -> Option<NodeId> {
        let Some((router, search)) = self.router.as_ref().filter(|_| copies.len() > 1) else {
            return copies.first().copied();
        };
        let candidates = copies.iter().map(|node| {
            let Node { address, is_preferred, .. } = &self.all[node.0];
            Candidate { address, is_preferred: *is_preferred }
        });
        Some(copies[router.choose(*search, &Vec::from_iter(candidates))])
    }

    pub(super) fn begin_attempt(&self, node: NodeId) -> Option<InFlight> {
        let (router, search) = self.router.as_ref()?;
        Some(router.begin_attempt(*search, self.address(node)))
    }

    pub(super) fn hedge_delay(&self) -> Option<Duration> {
        self.router.as_ref()?.0.hedge_delay()
    }

    pub(super) fn pay_for_backup(&self, shards: usize) -> bool {
        self.router.as_ref().is_none_or(|(router, _)| router.pay_for_backup(shards))
    }

    /// Whether the node is known to be so slow that a backup on it, after `waited`, is of little
    /// use.
    pub(super) fn is_as_slow(&self, node: NodeId, waited: Duration) -> bool {
        let address = self.address(node);
        self.router.as_ref().is_some_and(|(router, _)| router.is_as_slow(address, waited))
    }
}
