//! The allowance that jobs which merge streams divide among themselves.

use std::collections::BTreeMap;

use super::Breaker;
use super::ledger::AccountId;

/// The allowances of which some share is out, by their budget.
#[derive(Default)]
pub(super) struct Allowances(BTreeMap<AccountId, Allowance>);

#[derive(Default)]
struct Allowance {
    shared_bytes: usize,
    shares: usize,
}

/// One job's part of a quarter of a budget. Made by [`Breaker::share`], and given back on drop.
///
/// A job that merges streams holds a half-read chunk of each while it waits for another, and only
/// smaller chunks keep many such jobs from filling the budget. A share is a plan, not a
/// reservation: the chunks are charged when they arrive.
#[derive(Debug)]
pub struct Share {
    budget: Breaker,
    bytes: usize,
    /// What it would have if it were alone.
    most_bytes: usize,
}

impl Share {
    /// Takes up to `wanted` bytes: at most half of what remains, and less the more shares are out,
    /// so that the sixtieth job still gets chunks worth sending.
    pub(super) fn take(budget: &Breaker, wanted: usize) -> Self {
        let mut share =
            Self { budget: budget.clone(), bytes: 0, most_bytes: wanted.min(budget.limit() / 8) };
        share.add(|allowance, remaining| {
            allowance.shares += 1;
            remaining / (allowance.shares + 1)
        });
        share
    }

    /// How large the job's chunks may be together.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether others have left it so little that it should try to [grow](Share::grow) later.
    pub fn is_squeezed(&self) -> bool {
        self.bytes < self.most_bytes / 4
    }

    /// Grows towards an equal part of three quarters of the allowance. The rest is for newcomers.
    pub fn grow(&mut self) {
        let (bytes, newcomers_bytes) = (self.bytes, self.budget.limit() / 16);
        self.add(|allowance, remaining| {
            let equal_part = 3 * newcomers_bytes / allowance.shares;
            equal_part.saturating_sub(bytes).min(remaining.saturating_sub(newcomers_bytes))
        });
    }

    fn add(&mut self, more: impl FnOnce(&mut Allowance, usize) -> usize) {
        let mut tree = self.budget.tree();
        let id = tree.ledger.limited(self.budget.0.id);
        let allowance = tree.allowances.0.entry(id).or_default();
        let remaining = self.budget.limit() / 4 - allowance.shared_bytes;
        let more = more(allowance, remaining).min(self.most_bytes - self.bytes);
        allowance.shared_bytes += more;
        self.bytes += more;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut tree = self.budget.tree();
        let id = tree.ledger.limited(self.budget.0.id);
        let allowance = tree.allowances.0.entry(id).or_default();
        allowance.shared_bytes -= self.bytes;
        allowance.shares -= 1;
        if allowance.shares == 0 {
            tree.allowances.0.remove(&id);
        }
    }
}
