//! How long an action's next answer is likely to be.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::SMALL_ANSWER_BYTES;

/// Each shorter answer lowers the estimate by this part, so that one long answer is soon forgotten.
const PARTS_FORGOTTEN: usize = 8;

/// The longest of the latest answers, or what the action declares if that is more.
#[derive(Debug)]
pub(crate) struct Estimate {
    declared: usize,
    /// Zero until there has been an answer that is not negligible.
    learned: AtomicUsize,
    /// A single reply of up to this length is not worth a claim. A stream's chunks add up, so any is.
    negligible: usize,
}

impl Estimate {
    pub(crate) fn new(declared: usize, is_stream: bool) -> Self {
        let negligible = if is_stream { 0 } else { SMALL_ANSWER_BYTES };
        Self { declared, learned: AtomicUsize::new(0), negligible }
    }

    pub(crate) fn without_history(&self) -> Self {
        Self { learned: AtomicUsize::new(0), ..*self }
    }

    /// The room to claim, if any. An action whose answers are large only now and then claims zero
    /// bytes, so that it still waits while its connection is at its cap.
    #[inline]
    pub(crate) fn get(&self) -> Option<usize> {
        let learned = self.learned.load(Relaxed);
        let bytes = Some(learned.max(self.declared)).filter(|&bytes| bytes > self.negligible);
        bytes.or((learned > 0).then_some(0))
    }

    /// A longer answer counts at once, and each shorter one takes off an eighth. Threads that race
    /// here may lose an answer, which does no harm.
    #[inline]
    pub(crate) fn learn(&self, bytes: usize) {
        let known = self.learned.load(Relaxed);
        if bytes != known && bytes.max(known) > self.negligible {
            self.learned.store(bytes.max(known - known / PARTS_FORGOTTEN), Relaxed);
        }
    }
}
