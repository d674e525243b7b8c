//! What waiting collectors keep. A collector frees nothing until it has ended, so one whose message
//! cannot fit beside what they all keep would wait for room that only they could free.

use std::collections::BTreeMap;

use crate::breaker::ledger::{AccountId, Ledger, SubtreeSums};

#[derive(Default)]
pub(super) struct Collectors {
    /// By the account that holds what it keeps.
    waiting: BTreeMap<AccountId, Collector>,
    kept: SubtreeSums,
}

#[derive(Default)]
struct Collector {
    waiters: usize,
    kept_bytes: usize,
}

impl Collectors {
    /// What the collectors that wait at or below an account keep.
    pub(super) fn kept_at(&self, account: AccountId) -> usize {
        self.kept.at(account)
    }

    /// Counts what a collector keeps once, however many of its streams wait.
    pub(super) fn add_waiter(&mut self, ledger: &Ledger, tally: AccountId) {
        let collector = self.waiting.entry(tally).or_default();
        self.kept.subtract(ledger, tally, collector.kept_bytes);
        collector.kept_bytes = ledger[tally].used();
        collector.waiters += 1;
        self.kept.add(ledger, tally, collector.kept_bytes);
    }

    pub(super) fn remove_waiter(&mut self, ledger: &Ledger, tally: AccountId) {
        let Some(collector) = self.waiting.get_mut(&tally) else { return };
        collector.waiters -= 1;
        if collector.waiters == 0 {
            self.kept.subtract(ledger, tally, collector.kept_bytes);
            self.waiting.remove(&tally);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::breaker::class::Category;

    #[test]
    fn a_collector_with_two_waiting_streams_counts_once_until_both_have_left() {
        let (mut ledger, mut collectors) = (Ledger::default(), Collectors::default());
        let node = ledger.open(None, Some("node".into()), 1000);
        let tally = ledger.open(Some(node), None, 1000);
        for more in [100, 50] {
            ledger.add(tally, Category::Received, more);
            collectors.add_waiter(&ledger, tally);
        }
        for kept in [150, 150, 0] {
            assert_eq!(collectors.kept_at(node), kept);
            collectors.remove_waiter(&ledger, tally);
        }
    }
}
