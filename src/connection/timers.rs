//! The calls' timeouts, earliest first. A call has at most one.

use std::collections::BTreeSet;
use std::time::Instant;

use super::{Config, IdMap, Key};
use crate::util::after;

#[derive(Debug, Default)]
pub(super) struct Timers {
    /// Calls with the same timeout are due in the order of their keys, and need no tree.
    in_order: IdMap<Key, Instant>,
    /// The last timer that was put into `in_order`. Only a later key with a later time may follow
    /// it.
    latest: Option<(Key, Instant)>,
    others: BTreeSet<(Instant, Key)>,
}

/// The two times that can end a call, and its one timer.
#[derive(Debug, Default)]
pub(super) struct CallClock {
    pub deadline: Option<Instant>,
    /// When its sending half gives up, while that waits for credit.
    pub gives_up: Option<Instant>,
    timer: Option<Instant>,
}

impl CallClock {
    /// Starts or ends the wait for credit. Returns whether the timer must be [set](CallClock::set).
    #[inline]
    pub(super) fn note_blocked(&mut self, config: &Config, now: Instant, is_blocked: bool) -> bool {
        let has_changed = is_blocked != self.gives_up.is_some();
        if has_changed {
            self.gives_up = is_blocked.then(|| after(now, config.credit_timeout));
        }
        has_changed
    }

    /// Sets the timer to the earlier of the two times, or to `other` if that is earlier still.
    #[inline]
    pub(super) fn set(&mut self, timers: &mut Timers, key: Key, other: Option<Instant>) {
        let due = self.deadline.into_iter().chain(self.gives_up).chain(other).min();
        timers.set(key, &mut self.timer, due);
    }

    #[inline]
    pub(super) fn stop(&mut self, timers: &mut Timers, key: Key) {
        timers.set(key, &mut self.timer, None);
    }
}

impl Timers {
    /// Moves a call's timer from `*timer` to `due`.
    fn set(&mut self, key: Key, timer: &mut Option<Instant>, due: Option<Instant>) {
        if let Some(old) = timer.take() {
            self.remove(old, key);
        }
        let Some(due) = due else { return };
        *timer = Some(due);
        let latest = self.latest.filter(|_| !self.in_order.is_empty());
        if latest.is_none_or(|(last_key, last_due)| last_key < key && last_due <= due) {
            self.in_order.insert(key, due);
            self.latest = Some((key, due));
        } else {
            self.others.insert((due, key));
        }
    }

    pub(super) fn first(&self) -> Option<(Instant, Key)> {
        match (self.in_order.first().map(|(key, &due)| (due, key)), self.others.first()) {
            (Some(one), Some(&other)) => Some(one.min(other)),
            (one, other) => one.or(other.copied()),
        }
    }

    /// Takes out a call whose time has come.
    pub(super) fn pop(&mut self, now: Instant) -> Option<Key> {
        let (due, key) = self.first().filter(|&(due, _)| due <= now)?;
        self.remove(due, key);
        Some(key)
    }

    fn remove(&mut self, due: Instant, key: Key) {
        if self.in_order.remove(key).is_none() {
            self.others.remove(&(due, key));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn timers_fire_by_their_time_whatever_the_order_of_their_calls() {
        let start = Instant::now();
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut timers, mut calls) = (Timers::default(), [None; 30]);
            for step in 0..60 {
                let key = if step < calls.len() { step } else { random.usize(..calls.len()) };
                let due = start + Duration::from_secs(step as u64 + random.u64(..=seed % 40));
                timers.set(Key(key as u64), &mut calls[key], (random.u8(..5) > 0).then_some(due));
            }
            let mut expected: Vec<_> =
                calls.iter().zip(0..).filter_map(|(due, key)| Some(((*due)?, Key(key)))).collect();
            expected.sort();
            for (due, key) in expected {
                assert_eq!(timers.pop(due - Duration::from_nanos(1)), None, "seed {seed}");
                assert_eq!(timers.pop(due), Some(key), "seed {seed}");
            }
            assert_eq!(timers.first(), None);
        }
    }
}
