//! Sends a long fetch its ids as they are needed, so that a node never holds many for a reader that
//! has paused.

use tokio::sync::{oneshot, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::rpc::DuplexSender;
use crate::search::messages::MoreIds;
use crate::search::packed::Items;

/// The most bytes of ids in one message of a long fetch.
pub(super) const PART_BYTES: usize = 64 << 10;

/// The reader's handle to the task that sends the ids. Dropping it before all are sent cancels the
/// call.
pub(super) struct Feeder {
    /// How many hits of the request may have been asked for by now.
    allowed: watch::Sender<usize>,
    hits: usize,
    bytes: usize,
    _task: AbortOnDropHandle<()>,
}

/// The ids of a long fetch that did not go with its request.
pub(super) struct UnsentIds {
    /// The ids come through a channel, because they may be listed only after the request has gone.
    pub ids: oneshot::Receiver<Items>,
    /// How many ids went with the request, and how many are to follow.
    pub sent_hits: usize,
    pub more_hits: usize,
    pub part_bytes: usize,
}

impl Feeder {
    pub(super) fn start(sink: DuplexSender<MoreIds>, unsent: UnsentIds) -> Self {
        let (allowed, heard) = watch::channel(unsent.sent_hits);
        let task = AbortOnDropHandle::new(tokio::spawn(feed(sink, unsent, heard)));
        Self { allowed, hits: 0, bytes: 0, _task: task }
    }

    /// The reader has come to a chunk. The node may have the ids for two windows beyond it.
    pub(super) fn note_chunk(&mut self, hits: usize, bytes: usize, window_bytes: usize) {
        (self.hits, self.bytes) = (self.hits + hits, self.bytes + bytes);
        let ahead = window_bytes.saturating_mul(2) / (self.bytes / self.hits.max(1)).max(1);
        let allowed = self.hits.saturating_add(ahead);
        self.allowed.send_modify(|known| *known = allowed.max(*known));
    }
}

/// Sends the ids in parts, as far as `allowed`. It ignores a failure, which the reader of the call
/// gets too.
async fn feed(
    mut sink: DuplexSender<MoreIds>,
    unsent: UnsentIds,
    mut allowed: watch::Receiver<usize>,
) {
    let UnsentIds { ids, mut sent_hits, part_bytes, .. } = unsent;
    let Ok(mut ids) = ids.await else { return };
    while ids.left > 0 {
        if allowed.wait_for(|&allowed| sent_hits <= allowed).await.is_err() {
            return;
        }
        let hits = ids.split_wanted(usize::MAX, part_bytes);
        sent_hits += hits.count();
        if sink.send(MoreIds { hits }).await.is_err() {
            return;
        }
    }
    sink.end();
}
