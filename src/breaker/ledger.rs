//! The arithmetic of a tree of budgets: who holds what, and how far each kind of traffic may go.

use std::iter;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use slab::Slab;

use super::{BudgetStats, Trip};

pub(super) type AccountId = usize;

/// A kind of traffic. Each may fill a budget up to its own mark, so that the kinds further down
/// this list still find room when those above have taken all that they can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Credit that no consumer is waiting for yet: up to a quarter.
    ReadAhead,
    /// The message that a stream's consumer is waiting for: up to three quarters.
    Stream,
    /// A request or single reply that has yet to arrive in full.
    Unfinished,
    /// A connection's own state. Connections together get a quarter.
    Connection,
    /// A small request or single reply that has yet to arrive in full.
    SmallUnfinished,
    /// A call's own state, a message that is already here, and what decoding builds.
    Call,
    /// A connection for which nothing else can make way. It may carry an essential call.
    LastConnection,
    /// What lets a full node empty again.
    Essential,
}

impl Class {
    pub(super) fn is_connection(self) -> bool {
        matches!(self, Self::Connection | Self::LastConnection)
    }

    /// What this kind leaves free at the top of a budget, in 128ths.
    fn margin(self) -> usize {
        match self {
            Self::ReadAhead | Self::Stream | Self::Unfinished => 6,
            Self::Connection => 4,
            Self::SmallUnfinished => 3,
            Self::Call => 2,
            Self::LastConnection => 1,
            Self::Essential => 0,
        }
    }
}

#[derive(Default)]
pub(super) struct Account {
    parent: Option<AccountId>,
    /// `None` for a tally, which has no limit of its own and is not listed.
    name: Option<Arc<str>>,
    limit: usize,
    pub used: usize,
    pub peak: usize,
    /// The part of `used` that connections hold. It does not count against the streams' marks.
    connections: usize,
    trips: u64,
    /// Waiters in line, at or below this account.
    pub waiters: usize,
    /// Whether a waiter has first claim on the room that comes free here.
    pub held_up: bool,
    /// What the collectors that wait at or below this account keep.
    pub kept_by_waiters: usize,
    /// How much of the fetch allowance is taken, and in how many shares.
    pub shared_bytes: usize,
    pub shares: usize,
}

impl Account {
    /// How many more bytes `class` may reserve here, when all but connections hold `traffic`.
    fn room(&self, class: Class, traffic: usize) -> usize {
        if self.name.is_none() {
            return usize::MAX;
        }
        let quarter = self.limit / 4;
        let own_mark = match class {
            Class::ReadAhead if self.held_up => 0,
            Class::ReadAhead => quarter.saturating_sub(traffic),
            Class::Stream => (3 * quarter).saturating_sub(traffic),
            Class::Connection | Class::LastConnection => quarter.saturating_sub(self.connections),
            Class::Unfinished | Class::SmallUnfinished | Class::Call | Class::Essential => {
                usize::MAX
            }
        };
        let top = self.limit - self.limit / 128 * class.margin();
        own_mark.min(top.saturating_sub(traffic + self.connections))
    }

    fn room_now(&self, class: Class) -> usize {
        self.room(class, self.used - self.connections)
    }

    pub(super) fn room_when_idle(&self, class: Class) -> usize {
        self.room(class, 0)
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    accounts: Slab<Account>,
}

impl Ledger {
    pub(super) fn open(
        &mut self,
        parent: Option<AccountId>,
        name: Option<Arc<str>>,
        limit: usize,
    ) -> AccountId {
        self.accounts.insert(Account { parent, name, limit, ..Account::default() })
    }

    pub(super) fn close(&mut self, id: AccountId) {
        self.accounts.remove(id);
    }

    /// `id` and its ancestors, lowest first.
    pub(super) fn path(&self, id: AccountId) -> impl Iterator<Item = AccountId> {
        iter::successors(Some(id), |&id| self[id].parent)
    }

    pub(super) fn update_path(&mut self, id: AccountId, mut update: impl FnMut(&mut Account)) {
        let mut next = Some(id);
        while let Some(id) = next {
            update(&mut self[id]);
            next = self[id].parent;
        }
    }

    /// The nearest account at or above `id` that has a limit of its own.
    pub(super) fn limited(&self, id: AccountId) -> AccountId {
        self.path(id).find(|&id| self[id].name.is_some()).unwrap_or(id)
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
        class: Class,
        bytes: usize,
        held: usize,
    ) -> Result<(), Trip> {
        match self.lacking(id, class, bytes) {
            Some(lacking) => Err(self.trip(lacking, class, bytes, held)),
            None => {
                self.add(id, bytes, class.is_connection());
                Ok(())
            }
        }
    }

    pub(super) fn add(&mut self, id: AccountId, bytes: usize, connection: bool) {
        self.update_path(id, |account| {
            account.used += bytes;
            account.peak = account.peak.max(account.used);
            account.connections += if connection { bytes } else { 0 };
        });
    }

    pub(super) fn remove(&mut self, id: AccountId, bytes: usize, connection: bool) {
        self.update_path(id, |account| {
            account.used -= bytes;
            account.connections -= if connection { bytes } else { 0 };
        });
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
        let hopeless = self
            .path(lacking)
            .find(|&id| !class.is_connection() && self[id].room_when_idle(class) < whole);
        let account = &self[hopeless.unwrap_or(lacking)];
        Trip {
            budget: account.name.clone().unwrap_or_default(),
            wanted: if hopeless.is_some() { whole } else { bytes },
            used: account.used,
            limit: account.limit,
            room: match hopeless {
                Some(_) => account.room_when_idle(class),
                None => account.room_now(class),
            },
            temporary: hopeless.is_none(),
        }
    }

    pub(super) fn stats(&self, top: AccountId) -> Vec<BudgetStats> {
        let listed = self.accounts.iter().filter(|&(id, account)| {
            account.name.is_some() && self.path(id).any(|above| above == top)
        });
        let mut stats: Vec<_> = listed
            .map(|(id, account)| {
                let mut names: Vec<_> =
                    self.path(id).filter_map(|id| self[id].name.as_deref()).collect();
                names.reverse();
                BudgetStats {
                    path: names.join("/"),
                    limit_bytes: account.limit,
                    used_bytes: account.used,
                    peak_bytes: account.peak,
                    waiters: account.waiters,
                    trips: account.trips,
                }
            })
            .collect();
        stats.sort_by(|a, b| a.path.cmp(&b.path));
        stats
    }
}

impl Index<AccountId> for Ledger {
    type Output = Account;

    fn index(&self, id: AccountId) -> &Account {
        &self.accounts[id]
    }
}

impl IndexMut<AccountId> for Ledger {
    fn index_mut(&mut self, id: AccountId) -> &mut Account {
        &mut self.accounts[id]
    }
}
