//! Queries take turns by the size of their answers.
//!
//! An engine makes its hits before anything can charge them, and a peer chooses how many. So each
//! query first waits for its estimated part of an allowance, and keeps that until the send budget
//! has room for its answer.
//!
//! | estimate | the query |
//! | --- | --- |
//! | up to [`SMALL_BYTES`] | never waits |
//! | up to half the allowance | waits for that much, first come, first served |
//! | more | is the only one of its kind, and takes half, so that the others go on beside it |

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// An ordinary page of hits costs less than this, and must not queue behind deep ones.
const SMALL_BYTES: usize = 32 << 10;

/// A hit is taken to be at least this long, for what the engine holds besides its key and id.
const LEAST_HIT_BYTES: usize = 64;

/// What a node keeps for each shard of a query, and for each list of a shard, beside the hits.
const SHARD_BYTES: usize = 256;
const LIST_BYTES: usize = 128;

/// The allowance is counted in parts, because its size depends on the call's budget.
const PARTS: u32 = 1 << 16;

pub(super) struct Turns {
    parts: Arc<Semaphore>,
    too_large: Arc<Semaphore>,
    /// The longest that hits have lately been on average.
    hit_bytes: AtomicUsize,
}

/// The permission to make an answer. It ends when this is dropped.
pub(super) struct Turn {
    _parts: Option<OwnedSemaphorePermit>,
    _alone: Option<OwnedSemaphorePermit>,
}

impl Default for Turns {
    fn default() -> Self {
        Self {
            parts: Arc::new(Semaphore::new(PARTS as usize)),
            too_large: Arc::new(Semaphore::new(1)),
            hit_bytes: AtomicUsize::new(LEAST_HIT_BYTES),
        }
    }
}

impl Turns {
    /// Waits for the turn of a query that wants `top` hits in each of the `lists` of its `shards`.
    pub(super) async fn take(
        &self,
        shards: usize,
        lists: usize,
        top: usize,
        allowance_bytes: usize,
    ) -> Option<Turn> {
        let list_bytes =
            top.saturating_mul(self.hit_bytes.load(Relaxed)).saturating_add(LIST_BYTES);
        let shard_bytes = lists.saturating_mul(list_bytes).saturating_add(SHARD_BYTES);
        let bytes = shards.saturating_mul(shard_bytes);
        if bytes <= SMALL_BYTES {
            return None;
        }
        let parts = (bytes as u128 * u128::from(PARTS)).div_ceil(allowance_bytes.max(1) as u128);
        let (parts, alone) = match u32::try_from(parts) {
            Ok(parts) if parts <= PARTS / 2 => (parts, None),
            _ => (PARTS / 2, self.too_large.clone().acquire_owned().await.ok()),
        };
        // Neither semaphore is ever closed.
        Some(Turn {
            _parts: self.parts.clone().acquire_many_owned(parts).await.ok(),
            _alone: alone,
        })
    }

    /// Updates the estimate of a hit's size. Longer hits raise it at once, and each answer with
    /// shorter ones lowers it by an eighth at most.
    pub(super) fn learn(&self, hits: usize, bytes: usize) {
        let Some(mean_bytes) = bytes.checked_div(hits) else { return };
        let known = self.hit_bytes.load(Relaxed);
        self.hit_bytes.store(mean_bytes.max(known - known / 8).max(LEAST_HIT_BYTES), Relaxed);
    }
}
