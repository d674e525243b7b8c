//! Renews a search's contexts while it lives, and releases them however it ends.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::future::{join, join_all, select};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::rpc::{Client, Remote};
use crate::search::messages::{RELEASE, RENEW, SURE_LEASE, SearchId};
use crate::util::lock;

/// How long a release is tried. A node that it does not reach lets the lease run out.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

/// By address, the nodes that may hold a context, and for how many queries.
type Holders = Arc<Mutex<BTreeMap<String, (Remote, usize)>>>;

pub(super) struct Lease {
    pub id: SearchId,
    holders: Holders,
    _alive: oneshot::Sender<()>,
}

impl Lease {
    /// The work is done by a task that is there from the start, because a destructor can neither
    /// await nor count on a runtime to spawn on.
    pub(super) fn start(client: &Client, duration: Duration) -> Self {
        // Each `RandomState` has fresh keys, seeded by the system.
        let halves = [0, 1].map(|half: u8| u128::from(RandomState::new().hash_one(half)));
        let id = SearchId { id: (halves[0] << 64 | halves[1]).to_be_bytes() };
        let (alive, dropped) = oneshot::channel();
        let holders = Holders::default();
        let (owner, nodes) = (client.clone(), holders.clone());
        client.spawn(async move {
            {
                let closing = pin!(owner.closing());
                select(select(dropped, closing), pin!(renew_forever(id, &nodes, duration))).await;
            }
            join_all(
                remotes(&nodes)
                    .into_iter()
                    .map(|node| timeout(RELEASE_PATIENCE, release(id, node))),
            )
            .await;
        });
        Self { id, holders, _alive: alive }
    }

    /// Call before a query is sent: its answer may never be seen.
    pub(super) fn may_hold(&self, node: &Remote) {
        lock(&self.holders).entry(node.address().to_owned()).or_insert((node.clone(), 0)).1 += 1;
    }

    /// That query is known to have left no context.
    pub(super) fn holds_none(&self, node: &Remote) {
        if let Some((_, queries)) = lock(&self.holders).get_mut(node.address()) {
            *queries -= 1;
        }
    }
}

fn remotes(holders: &Holders) -> Vec<Remote> {
    lock(holders)
        .values()
        .filter(|(_, queries)| *queries > 0)
        .map(|(node, _)| node.clone())
        .collect()
}

async fn renew_forever(id: SearchId, holders: &Holders, lease: Duration) {
    let interval = (lease.min(SURE_LEASE) / 3).max(Duration::from_millis(1));
    sleep(interval).await;
    loop {
        // One that fails is made up for by the next, or the fetch reports the loss.
        let renewals = remotes(holders)
            .into_iter()
            .map(|node| node.call(RENEW, id).timeout(interval).into_future());
        join(sleep(interval), join_all(renewals)).await;
    }
}

async fn release(id: SearchId, node: Remote) {
    let mut pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(10)).build();
    while let Err(failure) = node.call(RELEASE, id).await {
        let Some(pause) = pauses.next().filter(|_| failure.is_temporary()) else {
            return tracing::debug!(node = node.address(), %failure, "contexts are left to their lease");
        };
        sleep(pause).await;
    }
}
