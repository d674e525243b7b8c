//! How long an action's next answer is likely to be.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::rpc::action::Declaration;
use crate::send_budget::SMALL_ANSWER_BYTES;

/// The longest of the latest answers, or what the action declares if that is more.
#[derive(Debug)]
pub(super) struct Estimate {
    declared: usize,
    learned: AtomicUsize,
    /// A single reply of up to this length is not worth a claim. A stream's chunks add up, so any is.
    negligible: usize,
}

impl Estimate {
    pub(super) fn new(action: Declaration) -> Self {
        let negligible = if action.is_stream { 0 } else { SMALL_ANSWER_BYTES };
        Self { declared: action.answer_bytes, learned: AtomicUsize::new(0), negligible }
    }

    pub(super) fn without_history(&self) -> Self {
        Self { learned: AtomicUsize::new(0), ..*self }
    }

    /// The room to claim, if any.
    #[inline]
    pub(super) fn get(&self) -> Option<usize> {
        Some(self.learned.load(Relaxed).max(self.declared)).filter(|&bytes| bytes > self.negligible)
    }

    /// A longer answer counts at once, and each shorter one takes off an eighth. Threads that race
    /// here may lose an answer, which does no harm.
    #[inline]
    pub(super) fn learn(&self, bytes: usize) {
        let known = self.learned.load(Relaxed);
        if bytes != known && bytes.max(known) > self.negligible {
            self.learned.store(bytes.max(known - known / 8), Relaxed);
        }
    }
}
