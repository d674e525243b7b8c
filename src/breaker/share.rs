//! The allowance that fetches divide among themselves.
//!
//! A fetch holds a half-read chunk of every node while it waits for another, and only smaller
//! chunks keep many fetches from filling the budget with those. A share is a plan, not a
//! reservation: the chunks are charged when they arrive.

use super::Breaker;

/// A part of a quarter of the budget, given back on drop.
#[derive(Debug)]
pub(crate) struct Share {
    budget: Breaker,
    bytes: usize,
}

impl Share {
    /// Takes up to `wanted` bytes: at most half of what remains, and less the more shares are out,
    /// so that the sixtieth fetch still gets chunks worth sending.
    pub(crate) fn take(budget: &Breaker, wanted: usize) -> Self {
        let mut tree = budget.tree();
        let id = tree.ledger.limited(budget.0.id);
        let account = &mut tree.ledger[id];
        let remaining = budget.limit() / 4 - account.shared_bytes;
        let bytes = wanted.min(remaining / (account.shares + 2));
        account.shared_bytes += bytes;
        account.shares += 1;
        Self { budget: budget.clone(), bytes }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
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
