//! Who gets room next, when streams wait for it. `docs/memory.md` gives the reason for each rule.
//!
//! A `Stream` cannot tell that its consumer has stopped waiting. So room is only *offered*: the
//! bytes are set aside and the waiter is woken, and if it is not polled soon they go to the next
//! one. Time is an argument, and wakers are handed back to be called outside the lock.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::ledger::{AccountId, Ledger};
use super::{Breaker, Class, Trip};
use crate::util::after;

/// A place in the queue. Lower tickets came first.
pub(super) type Ticket = u64;

/// What a stream waits for.
#[derive(Clone, Copy)]
pub(super) struct Want {
    pub account: AccountId,
    pub bytes: usize,
    /// For a collector, the account that holds what it keeps.
    pub keeps: Option<AccountId>,
}

pub(super) struct Queue {
    wait: Duration,
    /// What hold-ups and offers last a fraction of. They must end even if the wait never does.
    pace: Duration,
    next_ticket: Ticket,
    entries: BTreeMap<Ticket, Entry>,
    /// The entries whose consumers are, as far as anyone knows, still waiting.
    line: BTreeSet<Ticket>,
    offers: BTreeSet<(Instant, Ticket)>,
    held_up: Vec<AccountId>,
    /// Waiting collectors, by the account of what they keep.
    collectors: BTreeMap<AccountId, Collector>,
    last_trip: Option<Instant>,
    pub timer: Timer,
}

/// Whoever calls [`Queue::serve`] as time passes and room comes free.
#[derive(Default)]
pub(super) struct Timer {
    pub running: bool,
    pub waker: Option<Waker>,
}

struct Entry {
    want: Want,
    place: Place,
    waker: Option<Waker>,
    waiting_since: Instant,
    /// When an earlier waiter was served, if this entry and those behind it have yet to learn it.
    restart: Option<Instant>,
    missed_offers: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    InLine,
    Offered { until: Instant },
    Expired { at: Instant },
    Absent,
}

struct Collector {
    waiters: usize,
    kept_bytes: usize,
}

impl Queue {
    pub(super) fn new(wait: Duration) -> Self {
        Self {
            wait,
            pace: wait.min(Breaker::DEFAULT_WAIT),
            next_ticket: 0,
            entries: BTreeMap::new(),
            line: BTreeSet::new(),
            offers: BTreeSet::new(),
            held_up: Vec::new(),
            collectors: BTreeMap::new(),
            last_trip: None,
            timer: Timer::default(),
        }
    }

    pub(super) fn wait(&self) -> Duration {
        self.wait
    }

    /// Takes the bytes at once if they fit and nobody is in line.
    pub(super) fn try_skip(&self, ledger: &mut Ledger, want: Want) -> bool {
        let free = self.line.is_empty() && lacking(ledger, want).is_none();
        if free {
            ledger.add(want.account, want.bytes, false);
        }
        free
    }

    /// Hands out a ticket, unless waiting could not help.
    pub(super) fn join(
        &mut self,
        ledger: &mut Ledger,
        now: Instant,
        want: Want,
    ) -> Result<Ticket, Trip> {
        let kept_bytes = want.keeps.map_or(0, |account| ledger[account].used);
        if let Some(account) = want.keeps {
            self.add_collector(ledger, account, kept_bytes);
        }
        let hopeless = ledger.path(want.account).find(|&id| {
            let beside = if want.keeps.is_some() { ledger[id].kept_by_waiters } else { 0 };
            ledger[id].room_when_idle(Class::Stream) < want.bytes.saturating_add(beside)
        });
        if let Some(id) = hopeless {
            self.remove_collector(ledger, want);
            self.last_trip = Some(now);
            return Err(ledger.trip(id, Class::Stream, want.bytes, kept_bytes));
        }
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        let entry = Entry {
            want,
            place: Place::Absent,
            waker: None,
            waiting_since: now,
            restart: None,
            missed_offers: 0,
        };
        self.entries.insert(ticket, entry);
        Ok(ticket)
    }

    /// The consumer is here. On `Ready` the ticket is spent, and on `Ok` its bytes are counted.
    pub(super) fn poll(
        &mut self,
        ledger: &mut Ledger,
        now: Instant,
        ticket: Ticket,
        waker: &Waker,
        wake: &mut Vec<Waker>,
    ) -> Poll<Result<(), Trip>> {
        let Entry { want, place, .. } = self.entries[&ticket];
        match place {
            Place::Expired { at } if now <= after(at, self.pace / 10) => {
                if let Some(id) = lacking(ledger, want) {
                    self.leave(ledger, ticket, wake);
                    self.last_trip = Some(now);
                    return Poll::Ready(Err(ledger.trip(id, Class::Stream, want.bytes, 0)));
                }
                self.enter_line(ledger, now, ticket, wake);
            }
            // Nobody was waiting when the wait ran out, so it starts anew.
            Place::Expired { .. } | Place::Absent => self.enter_line(ledger, now, ticket, wake),
            Place::InLine | Place::Offered { .. } => {}
        }
        let entry = self.entry(ticket);
        if let Place::Offered { until } = entry.place {
            entry.place = Place::Absent;
            self.offers.remove(&(until, ticket));
            self.leave(ledger, ticket, wake);
            return Poll::Ready(Ok(()));
        }
        if !entry.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            wake.extend(entry.waker.replace(waker.clone()));
        }
        Poll::Pending
    }

    pub(super) fn leave(&mut self, ledger: &mut Ledger, ticket: Ticket, wake: &mut Vec<Waker>) {
        self.set_place(ledger, ticket, Place::Absent, wake);
        if let Some(entry) = self.entries.remove(&ticket) {
            self.remove_collector(ledger, entry.want);
        }
        // An account with nobody in line has nobody to hold room for, and may be about to close.
        self.held_up.retain(|&id| {
            ledger[id].held_up = ledger[id].waiters > 0;
            ledger[id].held_up
        });
        wake.extend(self.timer.waker.take());
    }

    /// The timer to wake after a release, if anyone could use the room.
    pub(super) fn room_came_free(&mut self) -> Option<Waker> {
        if self.line.is_empty() { None } else { self.timer.waker.take() }
    }

    pub(super) fn wake_all(&mut self, wake: &mut Vec<Waker>) {
        wake.extend(self.entries.values_mut().filter_map(|entry| entry.waker.take()));
    }

    /// Offers room in order and ends the waits that ran out. Returns when to call again, or `None`
    /// once nobody is in line.
    pub(super) fn serve(
        &mut self,
        ledger: &mut Ledger,
        now: Instant,
        wake: &mut Vec<Waker>,
    ) -> Option<Instant> {
        while let Some(&(_, ticket)) = self.offers.first().filter(|(until, _)| *until <= now) {
            self.entry(ticket).missed_offers += 1;
            self.set_place(ledger, ticket, Place::Absent, wake);
        }
        self.lift_hold_ups(ledger);

        let Self { wait, pace, .. } = *self;
        let trip_made_room = self.last_trip.is_some_and(|at| now <= after(at, pace / 100));
        let mut deadline = None;
        let mut restart = None;
        let mut from = 0;
        while let Some(&ticket) = self.line.range(from..).next() {
            from = ticket + 1;
            let entry = self.entry(ticket);
            restart = restart.max(entry.restart.take());
            entry.waiting_since = entry.waiting_since.max(restart.unwrap_or(entry.waiting_since));
            let Entry { want, waiting_since, missed_offers, .. } = *entry;

            let lacking = lacking(ledger, want);
            let behind_another = ledger.path(want.account).any(|id| ledger[id].held_up);
            let (holds_until, expires) =
                (after(waiting_since, pace / 10), after(waiting_since, wait));
            if lacking.is_none() && !behind_another {
                // A consumer that looks in only now and then gets longer with each miss.
                let claim = (pace / 1000 * 4u32.pow(missed_offers.min(4))).min(pace / 10);
                let until = after(now, claim.max(Duration::from_millis(1)));
                self.set_place(ledger, ticket, Place::Offered { until }, wake);
                if missed_offers == 0 && !trip_made_room {
                    restart = Some(now);
                }
            } else if expires <= now && lacking.is_some() {
                self.set_place(ledger, ticket, Place::Expired { at: now }, wake);
            } else if let Some(id) = lacking.filter(|_| now < holds_until) {
                deadline = earliest(deadline, holds_until);
                if !mem::replace(&mut ledger[id].held_up, true) {
                    self.held_up.push(id);
                }
                if ledger[id].waiters == self.line.len() {
                    // All the rest are held up too, so a long line costs nothing here.
                    self.pass_restart(from, restart);
                    break;
                }
            } else if now < expires {
                deadline = earliest(deadline, expires);
            }
        }
        self.offers.first().map_or(deadline, |&(until, _)| earliest(deadline, until))
    }

    fn enter_line(
        &mut self,
        ledger: &mut Ledger,
        now: Instant,
        ticket: Ticket,
        wake: &mut Vec<Waker>,
    ) {
        self.entry(ticket).waiting_since = now;
        self.set_place(ledger, ticket, Place::InLine, wake);
        self.serve(ledger, now, wake);
        wake.extend(self.timer.waker.take());
    }

    /// Moves an entry, and keeps the line, the offers and the ledger in step with it.
    fn set_place(
        &mut self,
        ledger: &mut Ledger,
        ticket: Ticket,
        place: Place,
        wake: &mut Vec<Waker>,
    ) {
        let entry = self.entry(ticket);
        wake.extend(entry.waker.take());
        let (want, restart) = (entry.want, entry.restart.take());
        match mem::replace(&mut entry.place, place) {
            Place::InLine => {
                self.line.remove(&ticket);
                self.pass_restart(ticket, restart);
                ledger.update_path(want.account, |account| account.waiters -= 1);
            }
            Place::Offered { until } => {
                self.offers.remove(&(until, ticket));
                ledger.remove(want.account, want.bytes, false);
            }
            Place::Expired { .. } | Place::Absent => {}
        }
        match place {
            Place::InLine => {
                self.line.insert(ticket);
                ledger.update_path(want.account, |account| account.waiters += 1);
            }
            Place::Offered { until } => {
                self.offers.insert((until, ticket));
                ledger.add(want.account, want.bytes, false);
            }
            Place::Expired { .. } | Place::Absent => {}
        }
    }

    fn pass_restart(&mut self, from: Ticket, restart: Option<Instant>) {
        if let Some(&next) = self.line.range(from..).next() {
            let entry = self.entry(next);
            entry.restart = entry.restart.max(restart);
        }
    }

    fn lift_hold_ups(&mut self, ledger: &mut Ledger) {
        for id in self.held_up.drain(..) {
            ledger[id].held_up = false;
        }
    }

    /// Counts what a collector keeps once, however many of its streams wait.
    fn add_collector(&mut self, ledger: &mut Ledger, keeps: AccountId, kept_bytes: usize) {
        let fresh = Collector { waiters: 0, kept_bytes: 0 };
        let collector = self.collectors.entry(keeps).or_insert(fresh);
        let before = mem::replace(&mut collector.kept_bytes, kept_bytes);
        collector.waiters += 1;
        ledger.update_path(keeps, |account| {
            account.kept_by_waiters = account.kept_by_waiters - before + kept_bytes;
        });
    }

    fn remove_collector(&mut self, ledger: &mut Ledger, want: Want) {
        let Some(keeps) = want.keeps else { return };
        let Some(collector) = self.collectors.get_mut(&keeps) else { return };
        collector.waiters -= 1;
        if collector.waiters == 0 {
            let kept_bytes = collector.kept_bytes;
            ledger.update_path(keeps, |account| account.kept_by_waiters -= kept_bytes);
            self.collectors.remove(&keeps);
        }
    }

    fn entry(&mut self, ticket: Ticket) -> &mut Entry {
        self.entries.get_mut(&ticket).expect("a ticket has an entry until its waiter leaves")
    }
}

fn lacking(ledger: &Ledger, want: Want) -> Option<AccountId> {
    ledger.lacking(want.account, Class::Stream, want.bytes)
}

fn earliest(known: Option<Instant>, other: Instant) -> Option<Instant> {
    Some(known.map_or(other, |known| known.min(other)))
}
