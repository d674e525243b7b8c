//! What happens when claims wait, and what holds the room does not move.
//!
//! A handler may hold its claim while it calls another that needs one, and a reader may want the
//! first chunk of every stream before it takes a second of any. Waiting would then never end. So
//! after a second, what has stood still gives way, the oldest first and no more than is wanted:
//!
//! | what has stood still | in a soft budget | in a hard one |
//! | --- | --- | --- |
//! | a claim | it lapses | it lapses |
//! | an answer that waits for credit | it is kept, but no longer counts | its call fails |
//! | answers to a peer that does not read | the same | its connection is closed |
//!
//! On a slow link a NEED and its ACK can take seconds. So an answer stands still only once the peer
//! has answered a PING that was sent well after the NEED.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Weak;
use std::time::Duration;

use super::Owner;
use super::books::{Books, FlowId, Holding, Stage, Tick, Ticket};
use super::marks::SMALL_ANSWER_BYTES;
use super::turns::{LONG_WAIT, Obstacle};
use crate::breaker::Trip;

/// The step of the budget's clock. Room that receiving frees in a shared budget is found this late.
pub(crate) const TICK: Duration = Duration::from_millis(50);

pub(super) const SECOND: Tick = 20;

/// The valve looks at every holding, so it does that less often than each tick.
const VALVE_TICKS: Tick = SECOND / 4;

/// How long after a NEED the PING goes out, which is how long its reader has to grant the credit.
const PING_AFTER: Tick = SECOND - VALVE_TICKS;

/// After this long, no PONG is waited for.
const LONGEST_ROUND_TRIP: Tick = 10 * SECOND;

/// What the budget has a connection do.
pub(crate) enum Order {
    /// Send a PING with this token.
    Ping(u64),
    /// Fail the call, if its answer still waits for credit.
    DropAnswer { call: u64, trip: Trip },
    /// Close, if the peer is still not reading.
    Close(Trip),
}

type Addressed = (Weak<dyn Owner>, Order);

impl Books {
    pub(super) fn tick(&mut self) -> Vec<Addressed> {
        self.now += 1;
        self.serve();
        if !self.now.is_multiple_of(VALVE_TICKS) {
            return Vec::new();
        }
        let wanted_bytes = self.stuck().map(|(_, flow)| self.flows[&flow].wanted_bytes).sum();
        let mut orders = if wanted_bytes > 0 { self.make_way(wanted_bytes) } else { Vec::new() };
        orders.extend(self.pings());
        self.restore_floors();
        self.serve();
        if self.marks.is_nearly_idle(self.held_bytes) {
            self.let_one_through();
        }
        orders
    }

    /// A flow that holds a claim has no floor, so an idle stream could keep its flow waiting for as
    /// long as other flows move.
    fn restore_floors(&mut self) {
        let waits: BTreeMap<_, _> = self
            .line
            .iter()
            .map(|&(_, first, flow)| (flow, self.has_waited(flow, first)))
            .collect();
        let is_in_the_way = |holding: &Holding| {
            let patience = if holding.bytes <= SMALL_ANSWER_BYTES { SECOND } else { LONG_WAIT };
            waits.get(&holding.flow).is_some_and(|&waited| waited >= patience)
                && self.staleness(holding) == Some(Stale::Claim)
        };
        let idle = self.holdings.iter().filter(|(_, holding)| is_in_the_way(holding));
        for ticket in Vec::from_iter(idle.map(|(&ticket, _)| ticket)) {
            self.write_off(ticket);
        }
    }

    /// Requests have filled a shared budget, and only by running do they leave it. A handler that
    /// has asked for room relies on it, so it waits until it can go alone.
    fn let_one_through(&mut self) {
        let goes_alone = self.going_alone == 0;
        let has_started =
            |ticket| self.holdings[&ticket].stage == Stage::Waiting { unstarted_bytes: 0 };
        let first = self.stuck().find(|&(ticket, _)| goes_alone || !has_started(ticket));
        if let Some((ticket, flow)) = first {
            self.grant(ticket, flow, |claim| {
                (claim.goes_alone, claim.is_written_off) = (goes_alone, !goes_alone)
            });
        }
    }

    fn write_off(&mut self, ticket: Ticket) {
        self.change(ticket, |holding| (holding.is_written_off, holding.goes_alone) = (true, false));
    }

    /// For the connections that have an answer which is about to count as standing still.
    fn pings(&self) -> Vec<Addressed> {
        let is_doubtful = |holding: &&Holding| {
            matches!(holding.stage, Stage::Blocked { has_asked: true, .. })
                && !holding.is_written_off
                && self.now >= holding.since + PING_AFTER
                && !self.has_had_its_chance(holding)
        };
        let doubtful = self.holdings.values().filter(is_doubtful);
        let accounts: BTreeSet<_> = doubtful.map(|holding| holding.flow.account).collect();
        let ping = |account: usize| (self.accounts[account].owner.clone(), Order::Ping(self.now));
        accounts.into_iter().map(ping).collect()
    }

    /// Whether the credit that an answer has asked for could have come by now.
    fn has_had_its_chance(&self, holding: &Holding) -> bool {
        let answered_ping = self.accounts[holding.flow.account].peer.answered_ping;
        answered_ping >= holding.since + PING_AFTER
            || self.now >= holding.since + LONGEST_ROUND_TRIP
    }

    /// The flows that have waited a second for something other than their own connection.
    fn stuck(&self) -> impl Iterator<Item = (Ticket, FlowId)> {
        self.line.iter().map(|&(_, first, flow)| (first, flow)).filter(|&(first, flow)| {
            self.has_waited(flow, first) >= SECOND
                && self.obstacle(flow, self.holdings[&first].wanted_bytes())
                    != Some(Obstacle::Connection)
        })
    }

    fn make_way(&mut self, mut wanted_bytes: usize) -> Vec<Addressed> {
        let mut stale: Vec<_> = (self.holdings.iter())
            .filter_map(|(&ticket, holding)| {
                Some((self.staleness(holding)?, holding.since, ticket))
            })
            .collect();
        let weight = |books: &Self, ticket| books.marks.weight(books.holdings[&ticket].bytes);
        let stale_bytes: usize = stale.iter().map(|&(.., ticket)| weight(self, ticket)).sum();
        if stale_bytes < self.held_bytes / 2 {
            // Most of it moves, however slowly, so room will come.
            return Vec::new();
        }
        stale.sort_unstable();

        let (trip, mut orders, mut closed) = (self.trip(wanted_bytes, 0), vec![], BTreeSet::new());
        for (.., ticket) in stale {
            let Holding { flow, stage, .. } = self.holdings[&ticket];
            let owner = self.accounts[flow.account].owner.clone();
            wanted_bytes = wanted_bytes.saturating_sub(weight(self, ticket));
            match stage {
                Stage::Blocked { call, .. } if self.is_hard() => {
                    orders.push((owner, Order::DropAnswer { call, trip: trip.clone() }));
                }
                Stage::Queued if self.is_hard() => {
                    let order = (owner, Order::Close(trip.clone()));
                    orders.extend(closed.insert(flow.account).then_some(order));
                }
                _ => self.write_off(ticket),
            }
            if wanted_bytes == 0 {
                break;
            }
        }
        self.trips += orders.len() as u64;
        orders
    }

    fn staleness(&self, holding: &Holding) -> Option<Stale> {
        let (age, account) = (self.now - holding.since, &self.accounts[holding.flow.account]);
        // A caller's chunks wait their turn on the listener, and nothing could send them again.
        let takes_turns = self.is_hard()
            && account.is_caller
            && self.now < holding.since.max(account.last_credit) + LONG_WAIT;
        let credit_is_overdue = age >= SECOND && self.has_had_its_chance(holding) && !takes_turns;
        match holding.stage {
            _ if holding.is_written_off => None,
            Stage::Claimed if age >= SECOND => Some(Stale::Claim),
            Stage::Blocked { has_asked: true, .. } if credit_is_overdue => {
                Some(Stale::WithoutCredit)
            }
            Stage::Queued | Stage::Blocked { .. } if account.peer.has_stopped_reading => {
                Some(Stale::Unread)
            }
            _ => None,
        }
    }
}

/// In the order in which they give way, which is by the harm that it does.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Stale {
    Claim,
    WithoutCredit,
    Unread,
}
