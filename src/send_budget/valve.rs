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

use std::collections::BTreeSet;
use std::sync::Weak;
use std::time::Duration;

use super::Owner;
use super::books::{Books, FlowId, Holding, Stage, Tick, Ticket};
use super::turns::Obstacle;
use crate::breaker::Trip;

/// The step of the budget's clock. Room that receiving frees in a shared budget is found this late.
pub(crate) const TICK: Duration = Duration::from_millis(50);

pub(super) const SECOND: Tick = 20;

/// The valve looks at every holding, so it does that less often than each tick.
const VALVE_TICKS: Tick = SECOND / 4;

/// An answer, or without a `call` a connection, whose room a hard budget takes back.
pub(super) struct Victim {
    pub owner: Weak<dyn Owner>,
    pub call: Option<u64>,
    pub trip: Trip,
}

impl Books {
    pub(super) fn tick(&mut self) -> Vec<Victim> {
        self.now += 1;
        self.serve();
        if !self.now.is_multiple_of(VALVE_TICKS) {
            return Vec::new();
        }
        let wanted_bytes = self.stuck().map(|(_, flow)| self.flows[&flow].wanted_bytes).sum();
        let victims = if wanted_bytes > 0 { self.make_way(wanted_bytes) } else { Vec::new() };
        self.serve();
        let first = self.stuck().next();
        if let Some((ticket, flow)) = first.filter(|_| self.marks.is_nearly_idle(self.held_bytes)) {
            // Requests have filled a shared budget, and only by running do they leave it.
            self.grant(ticket, flow, true);
        }
        victims
    }

    /// The flows that have waited a second for something other than their own connection.
    fn stuck(&self) -> impl Iterator<Item = (Ticket, FlowId)> {
        self.line.iter().map(|&(_, first, flow)| (first, flow)).filter(|&(first, flow)| {
            self.has_waited(flow, first) >= SECOND
                && self.obstacle(flow, self.holdings[&first].bytes) != Some(Obstacle::Connection)
        })
    }

    fn make_way(&mut self, mut wanted_bytes: usize) -> Vec<Victim> {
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

        let (trip, mut victims, mut closed) = (self.trip(wanted_bytes, 0), vec![], BTreeSet::new());
        for (.., ticket) in stale {
            let Holding { flow, stage, .. } = self.holdings[&ticket];
            let owner = self.accounts[flow.account].owner.clone();
            wanted_bytes = wanted_bytes.saturating_sub(weight(self, ticket));
            match stage {
                Stage::Blocked { call, .. } if self.is_hard() => {
                    victims.push(Victim { owner, call: Some(call), trip: trip.clone() });
                }
                Stage::Queued if self.is_hard() => {
                    let victim = Victim { owner, call: None, trip: trip.clone() };
                    victims.extend(closed.insert(flow.account).then_some(victim));
                }
                _ => self.change(ticket, |holding| holding.is_written_off = true),
            }
            if wanted_bytes == 0 {
                break;
            }
        }
        self.trips += victims.len() as u64;
        victims
    }

    fn staleness(&self, holding: &Holding) -> Option<Stale> {
        let (age, peer) = (self.now - holding.since, self.accounts[holding.flow.account].peer);
        let credit_is_overdue = age >= (1 + Tick::from(peer.lag_seconds)) * SECOND;
        match holding.stage {
            _ if !holding.is_held() => None,
            Stage::Claimed if age >= SECOND => Some(Stale::Claim),
            Stage::Blocked { has_asked: true, .. } if credit_is_overdue => {
                Some(Stale::WithoutCredit)
            }
            Stage::Queued | Stage::Blocked { .. } if peer.has_stopped_reading => {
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
