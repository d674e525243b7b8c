//! The allowance that fetches divide among themselves.
//!
//! A fetch holds a half-read chunk of every node while it waits for another, and only smaller
//! chunks keep many fetches from filling the budget with those. A share is a plan, not a
//! reservation: the chunks are charged when they arrive.

use super::Breaker;
use super::ledger::Account;

/// A part of a quarter of the budget, given back on drop.
#[derive(Debug)]
pub(crate) struct Share {
    budget: Breaker,
    bytes: usize,
    /// What it would have if it were alone.
    most_bytes: usize,
}

impl Share {
    /// Takes up to `wanted` bytes: at most half of what remains, and less the more shares are out,
    /// so that the sixtieth fetch still gets chunks worth sending.
    pub(crate) fn take(budget: &Breaker, wanted: usize) -> Self {
        let mut share =
            Self { budget: budget.clone(), bytes: 0, most_bytes: wanted.min(budget.limit() / 8) };
        share.add(|account, remaining| {
            account.shares += 1;
            remaining / (account.shares + 1)
        });
        share
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether others have left it so little that it should try to [grow](Share::grow) later.
    pub(crate) fn is_squeezed(&self) -> bool {
        self.bytes < self.most_bytes / 4
    }

    /// Grows towards an equal part of three quarters of the allowance. The rest is for newcomers.
    pub(crate) fn grow(&mut self) {
        let (bytes, newcomers_bytes) = (self.bytes, self.budget.limit() / 16);
        self.add(|account, remaining| {
            let equal_part = 3 * newcomers_bytes / account.shares;
            equal_part.saturating_sub(bytes).min(remaining.saturating_sub(newcomers_bytes))
        });
    }

    fn add(&mut self, more: impl FnOnce(&mut Account, usize) -> usize) {
        let mut tree = self.budget.tree();
        let id = tree.ledger.limited(self.budget.0.id);
        let account = &mut tree.ledger[id];
        let remaining = self.budget.limit() / 4 - account.shared_bytes;
        let more = more(account, remaining).min(self.most_bytes - self.bytes);
        account.shared_bytes += more;
        self.bytes += more;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut tree = self.budget.tree();
        let id = tree.ledger.limited(self.budget.0.id);
        tree.ledger[id].shared_bytes -= self.bytes;
        tree.ledger[id].shares -= 1;
    }
}
