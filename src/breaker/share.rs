//! The allowance that jobs which merge streams divide among themselves.

use std::collections::BTreeMap;

use super::Breaker;
use super::ledger::AccountId;

/// Beyond its allowance, a budget lends this many 16ths of itself to shares that have found too little
/// of that left. With the read-ahead's quarter, a 16th of the streams' three quarters is still free.
const LENT_SIXTEENTHS: usize = 3;

/// The allowances of which some share is out, by their budget. A share counts in that of its own
/// budget and in those of all its ancestors.
#[derive(Default)]
pub(super) struct Allowances(BTreeMap<AccountId, Allowance>);

#[derive(Default)]
struct Allowance {
    shared_bytes: usize,
    lent_bytes: usize,
    shares: usize,
}

/// One job's part of what a budget sets aside for chunks. Made by [`Breaker::share`], and given back on drop.
///
/// A job that merges streams holds a half-read chunk of each while it waits for another, and only
/// smaller chunks keep many such jobs from filling the budget. A share is a plan, not a
/// reservation: the chunks are charged when they arrive. How the parts are worked out may change
/// in any release.
#[derive(Debug)]
pub struct Share {
    budget: Breaker,
    bytes: usize,
    /// The part of `bytes` that is from beyond the allowance.
    borrowed_bytes: usize,
    /// The size that the share would have if no other were out.
    most_bytes: usize,
}

impl Share {
    /// Takes up to `wanted` bytes: at most half of what remains, and less the more shares are out,
    /// so that the sixtieth job still gets chunks worth sending.
    pub(super) fn take(budget: &Breaker, wanted: usize) -> Self {
        let mut share = Self {
            budget: budget.clone(),
            bytes: 0,
            borrowed_bytes: 0,
            most_bytes: wanted.min(budget.limit() / 8),
        };
        let mut tree = budget.tree();
        for level in budget.path() {
            tree.allowances.0.entry(level.0.id).or_default().shares += 1;
        }
        share.add(&mut tree.allowances, |shares, remaining, _| remaining / (shares + 1));
        drop(tree);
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

    /// Takes more, if others have given some back or this share has far less than they have.
    pub fn grow(&mut self) {
        // The goal is an equal part of three quarters of the allowance, and the rest is for newcomers.
        // Shares never shrink, so earlier ones may have left nothing. This one then borrows.
        let (bytes, budget) = (self.bytes, self.budget.clone());
        let allowances = &mut budget.tree().allowances;
        self.add(allowances, |shares, remaining, whole| {
            let newcomers_bytes = whole / 4;
            let equal_part = (whole - newcomers_bytes) / shares;
            equal_part.saturating_sub(bytes).min(remaining.saturating_sub(newcomers_bytes))
        });
        self.borrow(allowances);
    }

    fn borrow(&mut self, allowances: &mut Allowances) {
        let at_each_level = self.budget.path().map(|level| {
            let (allowance, whole) =
                (&allowances.0[&level.0.id], level.limit() / 16 * LENT_SIXTEENTHS);
            (whole / allowance.shares).saturating_sub(self.bytes).min(whole - allowance.lent_bytes)
        });
        let more = at_each_level.fold(self.most_bytes - self.bytes, usize::min);
        for level in self.budget.path() {
            allowances.0.entry(level.0.id).or_default().lent_bytes += more;
        }
        (self.bytes, self.borrowed_bytes) = (self.bytes + more, self.borrowed_bytes + more);
    }

    /// Grows the share by the least that `more` allows at any level of the tree. `more` gets that
    /// level's number of shares, the bytes that remain of its allowance, and the whole allowance.
    fn add(&mut self, allowances: &mut Allowances, more: impl Fn(usize, usize, usize) -> usize) {
        let at_each_level = self.budget.path().map(|level| {
            let (allowance, whole) = (&allowances.0[&level.0.id], level.limit() / 4);
            more(allowance.shares, whole - allowance.shared_bytes, whole)
        });
        let more = at_each_level.fold(self.most_bytes - self.bytes, usize::min);
        for level in self.budget.path() {
            allowances.0.entry(level.0.id).or_default().shared_bytes += more;
        }
        self.bytes += more;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let allowances = &mut self.budget.tree().allowances.0;
        for level in self.budget.path() {
            let allowance = allowances.entry(level.0.id).or_default();
            allowance.shared_bytes -= self.bytes - self.borrowed_bytes;
            allowance.lent_bytes -= self.borrowed_bytes;
            allowance.shares -= 1;
            if allowance.shares == 0 {
                allowances.remove(&level.0.id);
            }
        }
    }
}
