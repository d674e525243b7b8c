//! The counters of a tree of budgets: who holds what.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Index;
use std::sync::Arc;

use slab::Slab;

use super::class::{Category, Class, Usage};
use super::{BudgetStats, Trip};

pub(super) type AccountId = usize;

/// Tells the budgets of one tree apart. Unlike an [`AccountId`], it is never used again.
pub(crate) type BudgetSerial = u64;

#[derive(Default)]
pub(super) struct Account {
    parent: Option<AccountId>,
    serial: BudgetSerial,
    /// `None` for a tally, which has no limit of its own and is not listed.
    name: Option<Arc<str>>,
    limit: usize,
    usage: Usage,
    pub peak: usize,
    trips: u64,
    pub raised: Option<RaisedMark>,
}

/// A mark above that of streams, which a waiting request has earned because no room came free.
/// Later requests may use it at once, but only while the account has about the `room` that it had
/// then. Otherwise they would fill the budget up to the higher mark.
#[derive(Clone, Copy)]
pub(super) struct RaisedMark {
    pub class: Class,
    pub room: usize,
}

impl Account {
    pub(super) fn used(&self) -> usize {
        self.usage.total
    }

    pub(super) fn room_when_idle(&self, class: Class) -> usize {
        self.room(class, &self.usage.when_idle())
    }

    #[inline]
    fn room_now(&self, class: Class) -> usize {
        self.room(class, &self.usage)
    }

    #[inline]
    fn room(&self, class: Class, usage: &Usage) -> usize {
        if self.name.is_some() { class.room(self.limit, usage) } else { usize::MAX }
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    accounts: Slab<Account>,
    last_serial: BudgetSerial,
}

impl Ledger {
    pub(super) fn open(
        &mut self,
        parent: Option<AccountId>,
        name: Option<Arc<str>>,
        limit: usize,
    ) -> AccountId {
        self.last_serial += 1;
        let serial = self.last_serial;
        self.accounts.insert(Account { parent, serial, name, limit, ..Account::default() })
    }

    pub(super) fn close(&mut self, id: AccountId) {
        self.accounts.remove(id);
    }

    pub(super) fn set_raised(&mut self, id: AccountId, raised: Option<RaisedMark>) {
        self.accounts[id].raised = raised;
    }

    /// `id` and its ancestors, lowest first.
    pub(super) fn path(&self, id: AccountId) -> impl Iterator<Item = AccountId> {
        iter::successors(Some(id), |&id| self[id].parent)
    }

    fn update_path(&mut self, id: AccountId, mut update: impl FnMut(&mut Account)) {
        let mut next = Some(id);
        while let Some(id) = next {
            update(&mut self.accounts[id]);
            next = self[id].parent;
        }
    }

    pub(super) fn room(&self, id: AccountId, class: Class) -> usize {
        self.path(id).map(|id| self[id].room_now(class)).min().unwrap_or(0)
    }

    /// The lowest account at or above `id` that has no room for `bytes`.
    pub(super) fn lacking(&self, id: AccountId, class: Class, bytes: usize) -> Option<AccountId> {
        self.path(id).find(|&id| self[id].room_now(class) < bytes)
    }

    pub(super) fn try_add(
        &mut self,
        id: AccountId,
        (class, category): (Class, Category),
        bytes: usize,
        held: usize,
    ) -> Result<(), Trip> {
        match self.lacking(id, class, bytes) {
            Some(lacking) => Err(self.trip(lacking, class, bytes, held)),
            None => {
                self.add(id, category, bytes);
                Ok(())
            }
        }
    }

    pub(super) fn add(&mut self, id: AccountId, category: Category, bytes: usize) {
        self.update_path(id, |account| {
            account.usage.add(category, bytes);
            account.peak = account.peak.max(account.used());
        });
    }

    pub(super) fn remove(&mut self, id: AccountId, category: Category, bytes: usize) {
        self.update_path(id, |account| account.usage.remove(category, bytes));
    }

    /// Counts and describes a refusal by the account `lacking`.
    pub(super) fn trip(
        &mut self,
        lacking: AccountId,
        class: Class,
        bytes: usize,
        held: usize,
    ) -> Trip {
        self.update_path(lacking, |account| account.trips += 1);
        let whole = bytes.saturating_add(held);
        let hopeless = self.path(lacking).find(|&id| {
            class.category() != Category::Connections && self[id].room_when_idle(class) < whole
        });
        let account = &self[hopeless.unwrap_or(lacking)];
        Trip {
            budget: account.name.clone().unwrap_or_default(),
            wanted: if hopeless.is_some() { whole } else { bytes },
            used: account.used(),
            limit: account.limit,
            room: match hopeless {
                Some(_) => account.room_when_idle(class),
                None => account.room_now(class),
            },
            temporary: hopeless.is_none(),
        }
    }

    pub(super) fn stats(
        &self,
        top: AccountId,
        waiters: &SubtreeSums,
    ) -> Vec<(BudgetSerial, BudgetStats)> {
        let listed = self.accounts.iter().filter(|&(id, account)| {
            account.name.is_some() && self.path(id).any(|above| above == top)
        });
        let mut stats: Vec<_> = listed
            .map(|(id, account)| {
                let mut names: Vec<_> =
                    self.path(id).filter_map(|id| self[id].name.as_deref()).collect();
                names.reverse();
                let stats = BudgetStats {
                    path: names.join("/"),
                    limit_bytes: account.limit,
                    used_bytes: account.used(),
                    peak_bytes: account.peak,
                    waiters: waiters.at(id),
                    trips: account.trips,
                };
                (account.serial, stats)
            })
            .collect();
        stats.sort_by(|(_, a), (_, b)| a.path.cmp(&b.path));
        stats
    }
}

impl Index<AccountId> for Ledger {
    type Output = Account;

    fn index(&self, id: AccountId) -> &Account {
        &self.accounts[id]
    }
}

/// For each account, the sum of some number over itself and its descendants.
#[derive(Default)]
pub(super) struct SubtreeSums(BTreeMap<AccountId, usize>);

impl SubtreeSums {
    pub(super) fn at(&self, id: AccountId) -> usize {
        self.0.get(&id).copied().unwrap_or(0)
    }

    pub(super) fn add(&mut self, ledger: &Ledger, id: AccountId, amount: usize) {
        for id in ledger.path(id).filter(|_| amount > 0) {
            *self.0.entry(id).or_default() += amount;
        }
    }

    /// Sums of zero are forgotten, since their accounts may close.
    pub(super) fn subtract(&mut self, ledger: &Ledger, id: AccountId, amount: usize) {
        for id in ledger.path(id) {
            match self.at(id) - amount {
                0 => self.0.remove(&id),
                rest => self.0.insert(id, rest),
            };
        }
    }
}
