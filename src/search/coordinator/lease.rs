//! Renews the contexts of one attempt while they are wanted, and releases them however it ends.
//!
//! Each attempt has a search id of its own. A node may lose one attempt of a search and win
//! another, and the loser's contexts then neither replace the winner's nor take them along.

use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use futures_util::future::{Either, join, select};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::{Settings, with_headers};
use crate::rpc::{Client, Remote};
use crate::search::messages::{GUARANTEED_LEASE, RELEASE, RENEW, SearchId};

/// How long a release is tried. A node that it does not reach lets the lease run out.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a release to a node that never answered can hold up a client that closes. It is enough
/// for a node that is well, and little to lose for one that is frozen.
const UNANSWERED_RELEASE_TIMEOUT: Duration = Duration::from_millis(200);

/// With three renewals in the time of a lease, one may be lost and the next still comes in time.
const RENEWALS_PER_LEASE: u32 = 3;

/// The pauses between the tries of a release, which double from the first to the longest.
const FIRST_RELEASE_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_RELEASE_PAUSE: Duration = Duration::from_millis(200);

/// Dropping it releases the contexts.
pub(super) struct Lease {
    pub id: SearchId,
    was_answered: Arc<AtomicBool>,
    holds_nothing: Option<oneshot::Sender<()>>,
}

impl Lease {
    /// Call before the query is sent: its answer may never be seen.
    ///
    /// The work is done by a task that is there from the start, because a destructor can neither
    /// await nor count on a runtime to spawn on.
    pub(super) fn start(settings: &Settings, node: &Remote, duration: Duration) -> Self {
        let Settings { client, headers, .. } = settings;
        // Each `RandomState` has fresh keys, seeded by the system.
        let halves = [0, 1].map(|half: u8| u128::from(RandomState::new().hash_one(half)));
        let id = SearchId { id: (halves[0] << 64 | halves[1]).to_be_bytes() };
        let (holds_nothing, ended) = oneshot::channel();
        let was_answered = Arc::<AtomicBool>::default();
        let task = LeaseTask {
            id,
            client: client.clone(),
            node: node.clone(),
            headers: headers.clone(),
            was_answered: was_answered.clone(),
        };
        client.spawn(task.run(duration, ended));
        Self { id, was_answered, holds_nothing: Some(holds_nothing) }
    }

    pub(super) fn note_answer(&self) {
        self.was_answered.store(true, Relaxed);
    }

    /// Ends the lease without a release. Call it if the query is known to have left no context.
    pub(super) fn forget(&mut self) {
        self.holds_nothing.take().map(|task| task.send(()));
    }
}

struct LeaseTask {
    id: SearchId,
    client: Client,
    node: Remote,
    /// The search's headers, without which an interceptor may deny a call. Its budget is not used,
    /// because a release must go out even when that is full.
    headers: Vec<(String, Bytes)>,
    was_answered: Arc<AtomicBool>,
}

impl LeaseTask {
    async fn run(self, duration: Duration, ended: oneshot::Receiver<()>) {
        {
            let (closing, renewing) = (pin!(self.client.closing()), pin!(self.renew(duration)));
            if let Either::Left((Ok(()), _)) = select(ended, select(closing, renewing)).await {
                return;
            }
        }
        let releasing = pin!(timeout(RELEASE_TIMEOUT, self.release()));
        if self.was_answered.load(Relaxed) {
            releasing.await.ok();
        } else {
            select(releasing, pin!(join(sleep(UNANSWERED_RELEASE_TIMEOUT), self.client.closing())))
                .await;
        }
    }

    /// Renews the lease until the future is dropped.
    async fn renew(&self, lease: Duration) {
        let interval =
            (lease.min(GUARANTEED_LEASE) / RENEWALS_PER_LEASE).max(Duration::from_millis(1));
        sleep(interval).await;
        let mut has_warned = false;
        loop {
            let renewal = with_headers(self.node.call(RENEW, self.id), &self.headers);
            let ((), renewed) =
                join(sleep(interval), renewal.timeout(interval).into_future()).await;
            // A temporary failure is made up for by the next renewal, or the fetch reports the loss.
            if let Some(failure) = renewed.err().filter(|it| !it.is_temporary() && !has_warned) {
                let node = self.node.address();
                tracing::warn!(node, %failure, "a renewal was refused, so a search will lose its contexts");
                has_warned = true;
            }
        }
    }

    async fn release(&self) {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(FIRST_RELEASE_PAUSE)
            .with_max_delay(LONGEST_RELEASE_PAUSE)
            .without_max_times();
        for pause in pauses.build() {
            let release = with_headers(self.node.call(RELEASE, self.id), &self.headers);
            let Err(failure) = release.await else { return };
            tracing::debug!(node = self.node.address(), %failure, "a release failed");
            if !failure.is_temporary() {
                return;
            }
            sleep(pause).await;
        }
    }
}
