//! Who gets room next, when streams and requests wait for it. This file keeps the line,
//! [`tickets`] has its order, [`lanes`] the exceptions to that, and [`policy`] the rules.
//!
//! A `Stream` cannot tell that its consumer has stopped waiting. So room is only *offered*: the
//! bytes are set aside and the waiter is woken, and if it is not polled soon they go to the next
//! one. Time is an argument, and wakers are handed back to be called outside the lock.

mod collectors;
mod lanes;
mod policy;
#[cfg(test)]
mod tests;
mod tickets;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use self::collectors::Collectors;
use self::lanes::Lane;
pub(crate) use self::policy::Purpose;
use self::policy::{Policy, Verdict, WaiterStatus};
pub(super) use self::tickets::QueueTicket;
use self::tickets::Tickets;
use super::class::Category;
use super::ledger::{AccountId, Ledger, RaisedMark, SubtreeSums};
use super::{Class, Priority, Trip};

/// A waiting request has seen progress when its budget's room has grown by this part of what it
/// wants.
const PARTS_OF_PROGRESS: usize = 32;

/// What a stream or a request waits for.
#[derive(Clone, Copy)]
pub(super) struct WantedRoom {
    pub account: AccountId,
    pub bytes: usize,
    /// What its call holds already, and cannot do without.
    pub held_bytes: usize,
    pub class: Class,
    pub priority: Priority,
    pub purpose: Purpose,
    /// For a collector, the account that holds what it keeps.
    pub tally: Option<AccountId>,
}

pub(super) struct Queue {
    policy: Policy,
    tickets: Tickets,
    entries: BTreeMap<QueueTicket, QueuedWaiter>,
    /// The entries whose consumers are, as far as anyone knows, still waiting.
    line: BTreeSet<QueueTicket>,
    /// Those of them that are urgent.
    urgent: BTreeSet<QueueTicket>,
    /// Those of them that wait to decode.
    decoding: BTreeSet<QueueTicket>,
    offers: BTreeSet<(Instant, QueueTicket)>,
    /// How many of the line wait at or below each account.
    waiters: SubtreeSums,
    /// The accounts in which a waiter has first claim on the room that comes free.
    held_up: BTreeSet<AccountId>,
    collectors: Collectors,
    /// What the calls of waiting requests hold already. They free it only by running, so a newcomer
    /// cannot count on it.
    held_by_requests: SubtreeSums,
    last_trip: Option<Instant>,
    pub timers: Timers,
}

/// Those who call [`Queue::serve`] as time passes and room comes free, each with its waker while it
/// sleeps. There is one for each runtime that has a waiter, since any other runtime may stand still.
#[derive(Default)]
pub(super) struct Timers(pub BTreeMap<RuntimeId, Option<Waker>>);

/// Any number that tells the runtimes of a process apart.
pub(crate) type RuntimeId = u64;

impl Timers {
    fn wake(&mut self, wake: &mut Vec<Waker>) {
        wake.extend(self.0.values_mut().filter_map(Option::take));
    }
}

struct QueuedWaiter {
    want: WantedRoom,
    /// The budget in which it competes with other waiters. See [`tickets`].
    contest: AccountId,
    state: WaiterState,
    waker: Option<Waker>,
    waiting_since: Instant,
    /// For a request, the most room that it has seen in this wait.
    most_room: Option<RoomSeen>,
    /// When a waiter ahead of this one was last served, which restarts the waits behind it. The
    /// time is passed down the line only as far as [`Queue::serve`] looks, so that serving one
    /// waiter does not cost a visit to all the others.
    restart: Option<Instant>,
    missed_offers: u32,
}

#[derive(Clone, Copy)]
struct RoomSeen {
    bytes: usize,
    at: Instant,
}

/// ```text
///            polled            there is room             polled in time
///   Absent ────────▶ InLine ──────────────▶ Offered ──────────────────▶ (served)
///     ▲                │ the wait ran out      │ not polled
///     │                ▼                       ▼
///     └─ polled late ─ Expired ─▶ (tripped)  Absent
/// ```
#[derive(Clone, Copy, PartialEq)]
enum WaiterState {
    InLine,
    Offered { until: Instant, category: Category },
    Expired { at: Instant },
    Absent,
}

impl Queue {
    pub(super) fn new(wait: Duration) -> Self {
        Self {
            policy: Policy::new(wait),
            tickets: Tickets::default(),
            entries: BTreeMap::new(),
            line: BTreeSet::new(),
            urgent: BTreeSet::new(),
            decoding: BTreeSet::new(),
            offers: BTreeSet::new(),
            waiters: SubtreeSums::default(),
            held_up: BTreeSet::new(),
            collectors: Collectors::default(),
            held_by_requests: SubtreeSums::default(),
            last_trip: None,
            timers: Timers::default(),
        }
    }

    pub(super) fn wait(&self) -> Duration {
        self.policy.wait
    }

    pub(super) fn waiters(&self) -> &SubtreeSums {
        &self.waiters
    }

    /// Whether a waiter has first claim on this account's room, or an ancestor's.
    fn is_held_up(&self, ledger: &Ledger, account: AccountId) -> bool {
        !self.held_up.is_empty() && ledger.path(account).any(|id| self.held_up.contains(&id))
    }

    /// Whether read-ahead of `class` must leave this account's room to those who wait. Only urgent
    /// waiters have a claim on what is kept for urgent calls.
    pub(super) fn bars_read_ahead(
        &self,
        ledger: &Ledger,
        account: AccountId,
        class: Class,
    ) -> bool {
        let may_pass = class.category() == Category::Urgent && self.urgent.is_empty();
        !may_pass && self.is_held_up(ledger, account)
    }

    /// A stream has got room without waiting, and so has overtaken all who wait.
    pub(super) fn note_read_ahead(&mut self, ledger: &Ledger, account: AccountId, class: Class) {
        if !self.line.is_empty() && class.category() != Category::Urgent {
            self.tickets.note_overtaken(ledger.path(account), self.tickets.behind_all());
        }
    }

    /// Takes the bytes at once if they fit and nobody waits for the same room. Gives the category
    /// in which they have been reserved.
    pub(super) fn try_skip(&self, ledger: &mut Ledger, want: WantedRoom) -> Option<Category> {
        let category = if want.priority == Priority::Urgent
            && self.urgent.is_empty()
            && ledger.lacking(want.account, Class::UrgentReserve, want.bytes).is_none()
        {
            Category::Urgent
        } else if self.line.is_empty() && lacking(ledger, want).is_none() {
            note_mark(ledger, want, None);
            Category::Received
        } else {
            return None;
        };
        ledger.add(want.account, category, want.bytes);
        Some(category)
    }

    /// Hands out a ticket, unless waiting could not help.
    pub(super) fn join(
        &mut self,
        ledger: &mut Ledger,
        now: Instant,
        want: WantedRoom,
    ) -> Result<QueueTicket, Trip> {
        let kept_bytes = want.tally.map_or(want.held_bytes, |account| ledger[account].used());
        if let Some(account) = want.tally {
            self.collectors.add_waiter(ledger, account);
        }
        let room_at_best = |id: AccountId| {
            let (class, beside) = match want.tally {
                Some(_) => (want.class, self.collectors.kept_at(id)),
                None if !want.purpose.is_request() => (want.class, 0),
                // What waiting requests hold counts twice, so that the first in line has a margin
                // for other traffic.
                None => (Class::Unfinished, want.held_bytes + 2 * self.held_by_requests.at(id)),
            };
            (id, class, ledger[id].room_when_idle(class).saturating_sub(beside))
        };
        let hopeless =
            ledger.path(want.account).map(room_at_best).find(|&(.., room)| room < want.bytes);
        if let Some((id, class, room)) = hopeless {
            self.remove_collector(ledger, want);
            self.last_trip = Some(now);
            let mut trip = ledger.trip(id, class, want.bytes, kept_bytes);
            if trip.temporary {
                // It is what the other waiters hold that is in the way.
                trip.room = trip.room.min(room);
            }
            return Err(trip);
        }
        self.held_by_requests.add(ledger, want.account, want.held_bytes);
        let contest = lacking(ledger, want)
            .or_else(|| ledger.path(want.account).find(|&id| self.tickets.is_contested(id)))
            .unwrap_or(want.account);
        let ticket = self.tickets.issue(contest, want.priority);
        let entry = QueuedWaiter {
            want,
            contest,
            state: WaiterState::Absent,
            waker: None,
            waiting_since: now,
            most_room: None,
            restart: None,
            missed_offers: 0,
        };
        self.entries.insert(ticket, entry);
        Ok(ticket)
    }

    /// Polls a waiter on behalf of its consumer. On `Ready` the ticket is spent, and on `Ok` the
    /// bytes have been reserved in the category that is returned.
    pub(super) fn poll(
        &mut self,
        ledger: &mut Ledger,
        now: Instant,
        ticket: QueueTicket,
        waker: &Waker,
        wake: &mut Vec<Waker>,
    ) -> Poll<Result<Category, Trip>> {
        let QueuedWaiter { want, state, .. } = self.entries[&ticket];
        match state {
            WaiterState::Expired { at } if self.policy.was_awaited(now, at) => {
                if let Some(id) = lacking(ledger, want) {
                    self.leave(ledger, ticket, wake);
                    self.last_trip = Some(now);
                    return Poll::Ready(Err(ledger.trip(id, want.class, want.bytes, 0)));
                }
                self.enter_line(ledger, now, ticket, wake);
            }
            // Nobody was waiting when the wait ran out, so it starts anew.
            WaiterState::Expired { .. } | WaiterState::Absent => {
                self.enter_line(ledger, now, ticket, wake)
            }
            WaiterState::InLine | WaiterState::Offered { .. } => {}
        }
        let entry = self.entry(ticket);
        if let WaiterState::Offered { until, category } = entry.state {
            entry.state = WaiterState::Absent;
            self.offers.remove(&(until, ticket));
            self.leave(ledger, ticket, wake);
            return Poll::Ready(Ok(category));
        }
        if !entry.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            wake.extend(entry.waker.replace(waker.clone()));
        }
        Poll::Pending
    }

    pub(super) fn leave(
        &mut self,
        ledger: &mut Ledger,
        ticket: QueueTicket,
        wake: &mut Vec<Waker>,
    ) {
        self.set_state(ledger, ticket, WaiterState::Absent, wake);
        if let Some(entry) = self.entries.remove(&ticket) {
            self.tickets.retire(entry.contest, entry.want.priority);
            self.remove_collector(ledger, entry.want);
            self.held_by_requests.subtract(ledger, entry.want.account, entry.want.held_bytes);
        }
        // An account with nobody in line has nobody to hold room for, and may be about to close.
        self.held_up.retain(|&id| self.waiters.at(id) > 0);
        self.timers.wake(wake);
    }

    /// The timers to wake after a release, if anyone could use the room.
    #[inline]
    pub(super) fn room_came_free(&mut self) -> Option<Vec<Waker>> {
        if self.line.is_empty() {
            return None;
        }
        let mut wake = Vec::new();
        self.timers.wake(&mut wake);
        Some(wake)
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
        self.withdraw_missed_offers(ledger, now, wake);
        self.offer_out_of_turn(ledger, now, Lane::Urgent, wake);
        self.offer_out_of_turn(ledger, now, Lane::Decoding, wake);
        self.held_up.clear();

        let (mut deadline, mut restart, mut from) = (None, None, QueueTicket::default());
        // The accounts in which a request has first claim among requests.
        let mut requests_held_up = BTreeSet::new();
        while let Some(&ticket) = self.line.range(from..).next() {
            from = ticket.successor();
            let status = self.status(ledger, now, ticket, &requests_held_up, &mut restart);
            match self.policy.judge(now, status) {
                Verdict::Offer { until } => {
                    let QueuedWaiter { want, contest, .. } = self.entries[&ticket];
                    if want.purpose != Purpose::Decoding {
                        self.tickets.note_served(contest, ticket);
                        self.tickets.note_overtaken(ledger.path(want.account), ticket);
                    }
                    note_mark(ledger, want, status.earned_class);
                    let offered = WaiterState::Offered { until, category: Category::Received };
                    self.set_state(ledger, ticket, offered, wake);
                    if self.policy.restarts_waits(now, status.missed_offers, self.last_trip) {
                        restart = Some(now);
                        self.note_if_decoded(ledger, now, want);
                    }
                }
                Verdict::Expire => {
                    self.set_state(ledger, ticket, WaiterState::Expired { at: now }, wake)
                }
                Verdict::HoldUp { budget, until } => {
                    deadline = earliest(deadline, until);
                    self.held_up.insert(budget);
                    if self.waiters.at(budget) == self.line.len() {
                        // All the rest are held up too, so a long line costs nothing here.
                        self.pass_restart(from, restart);
                        break;
                    }
                }
                Verdict::HoldUpRequests { budget, until } => {
                    deadline = earliest(deadline, until);
                    requests_held_up.insert(budget);
                }
                Verdict::Wait { until: Some(until) } => deadline = earliest(deadline, until),
                Verdict::Wait { until: None } => {}
            }
        }
        self.offers.first().map_or(deadline, |&(until, _)| earliest(deadline, until))
    }

    fn withdraw_missed_offers(&mut self, ledger: &mut Ledger, now: Instant, wake: &mut Vec<Waker>) {
        while let Some(&(_, ticket)) = self.offers.first().filter(|(until, _)| *until <= now) {
            self.entry(ticket).missed_offers += 1;
            self.set_state(ledger, ticket, WaiterState::Absent, wake);
        }
    }

    /// Gathers what the policy needs to judge a waiter. `restart` is the last time that one ahead
    /// of it was served.
    fn status(
        &mut self,
        ledger: &Ledger,
        now: Instant,
        ticket: QueueTicket,
        requests_held_up: &BTreeSet<AccountId>,
        restart: &mut Option<Instant>,
    ) -> WaiterStatus {
        let policy = self.policy;
        let decoded_ahead = self.tickets.decoded_ahead_of(self.entries[&ticket].contest, ticket);
        let entry = self.entry(ticket);
        *restart = entry.restart.take().max(*restart);
        if let Some(moved) = decoded_ahead.max(*restart).filter(|&at| at > entry.waiting_since) {
            (entry.waiting_since, entry.most_room) = (moved, None);
        }
        let QueuedWaiter { mut want, waiting_since, missed_offers, .. } = *entry;
        let WantedRoom { account, purpose, .. } = want;
        let (mut still_since, mut earned_class) = (waiting_since, None);
        if purpose.is_request() {
            let room = ledger.room(account, Class::Essential);
            let most_room =
                entry.most_room.get_or_insert(RoomSeen { bytes: room, at: waiting_since });
            if room > most_room.bytes.saturating_add(want.bytes / PARTS_OF_PROGRESS) {
                *most_room = RoomSeen { bytes: room, at: now };
            }
            still_since = most_room.at;
            earned_class = policy.raised_class(now, want.class, still_since);
            let raised = ledger[account]
                .raised
                .filter(|raised| room.saturating_add(want.bytes) >= raised.room);
            let classes = [earned_class, raised.map(|raised| raised.class)].into_iter().flatten();
            let widest =
                classes.chain([want.class]).max_by_key(|&class| ledger.room(account, class));
            want.class = widest.unwrap_or(want.class);
        }
        let is_held_up = self.is_held_up(ledger, account)
            || (purpose.is_request()
                && ledger.path(account).any(|id| requests_held_up.contains(&id)));
        WaiterStatus {
            purpose,
            lacking: lacking(ledger, want),
            is_held_up,
            waiting_since,
            still_since,
            earned_class,
            missed_offers,
        }
    }

    fn enter_line(
        &mut self,
        ledger: &mut Ledger,
        now: Instant,
        ticket: QueueTicket,
        wake: &mut Vec<Waker>,
    ) {
        let entry = self.entry(ticket);
        (entry.waiting_since, entry.most_room) = (now, None);
        self.set_state(ledger, ticket, WaiterState::InLine, wake);
        self.serve(ledger, now, wake);
        self.timers.wake(wake);
    }

    /// Moves an entry, and keeps the line, the offers and the ledger in step with it.
    fn set_state(
        &mut self,
        ledger: &mut Ledger,
        ticket: QueueTicket,
        state: WaiterState,
        wake: &mut Vec<Waker>,
    ) {
        let entry = self.entry(ticket);
        wake.extend(entry.waker.take());
        let (want, restart) = (entry.want, entry.restart.take());
        match mem::replace(&mut entry.state, state) {
            WaiterState::InLine => {
                self.line.remove(&ticket);
                self.urgent.remove(&ticket);
                self.decoding.remove(&ticket);
                self.pass_restart(ticket, restart);
                self.waiters.subtract(ledger, want.account, 1);
            }
            WaiterState::Offered { until, category } => {
                self.offers.remove(&(until, ticket));
                ledger.remove(want.account, category, want.bytes);
            }
            WaiterState::Expired { .. } | WaiterState::Absent => {}
        }
        match state {
            WaiterState::InLine => {
                self.line.insert(ticket);
                self.urgent.extend((want.priority == Priority::Urgent).then_some(ticket));
                self.decoding.extend((want.purpose == Purpose::Decoding).then_some(ticket));
                self.waiters.add(ledger, want.account, 1);
            }
            WaiterState::Offered { until, category } => {
                self.offers.insert((until, ticket));
                ledger.add(want.account, category, want.bytes);
            }
            WaiterState::Expired { .. } | WaiterState::Absent => {}
        }
    }

    fn pass_restart(&mut self, from: QueueTicket, restart: Option<Instant>) {
        if let Some(&next) = self.line.range(from..).next() {
            let entry = self.entry(next);
            entry.restart = entry.restart.max(restart);
        }
    }

    fn remove_collector(&mut self, ledger: &Ledger, want: WantedRoom) {
        if let Some(tally) = want.tally {
            self.collectors.remove_waiter(ledger, tally);
        }
    }

    fn entry(&mut self, ticket: QueueTicket) -> &mut QueuedWaiter {
        self.entries.get_mut(&ticket).expect("a ticket has an entry until its waiter leaves")
    }
}

/// Updates the raised mark for a request that is about to get its room. If the request needed a
/// raised mark, later ones may use it at once: the room that is in their way is known not to move.
fn note_mark(ledger: &mut Ledger, want: WantedRoom, earned_class: Option<Class>) {
    if !want.purpose.is_request() {
        return;
    }
    if lacking(ledger, want).is_none() {
        ledger.set_raised(want.account, None);
    } else if let Some(class) = earned_class {
        let room = ledger.room(want.account, Class::Essential);
        ledger.set_raised(want.account, Some(RaisedMark { class, room }));
    }
}

fn lacking(ledger: &Ledger, want: WantedRoom) -> Option<AccountId> {
    ledger.lacking(want.account, want.class, want.bytes)
}

fn earliest(known: Option<Instant>, other: Instant) -> Option<Instant> {
    Some(known.map_or(other, |known| known.min(other)))
}
