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

use super::AccountOwner;
use super::books::{Books, Counting, FlowId, Holding, HoldingId, Need, SECOND, Stage, Tick};
use super::marks::SMALL_ANSWER_BYTES;
use super::turns::{LONG_WAIT, Obstacle};
use crate::breaker::Trip;
use crate::role::Role;

/// The check for stalls visits every holding, so it runs only once in this many ticks.
const STALL_CHECK_TICKS: Tick = SECOND / 4;

/// How long after a NEED the PING goes out, which is how long its reader has to grant the credit.
const PING_AFTER: Tick = SECOND - STALL_CHECK_TICKS;

/// After this long, no PONG is waited for.
const LONGEST_ROUND_TRIP: Tick = 10 * SECOND;

/// What the budget has a connection do.
pub(crate) enum Command {
    /// Send a PING with this token.
    Ping(u64),
    /// Fail the call, if its answer still waits for credit.
    DropAnswer { call: u64, trip: Trip },
    /// Close, if the peer is still not reading.
    Close(Trip),
}

type AddressedCommand = (Weak<dyn AccountOwner>, Command);

impl Books {
    pub(super) fn tick(&mut self) -> Vec<AddressedCommand> {
        self.now += 1;
        self.serve();
        if !self.now.is_multiple_of(STALL_CHECK_TICKS) {
            return Vec::new();
        }
        self.excuse_chunks_behind_requests();
        let wanted_bytes =
            self.stalled_flows().map(|(_, flow)| self.flows[&flow].wanted_bytes).sum();
        let mut commands = if wanted_bytes > 0 { self.make_way(wanted_bytes) } else { Vec::new() };
        commands.extend(self.pings());
        self.restore_floors();
        self.serve();
        if self.marks.is_nearly_idle(self.held_bytes) {
            self.let_one_through();
        }
        commands
    }

    /// A caller's chunk does not stand still while an older request of its connection and priority is
    /// on its way into promised room. Newer ones do not count, or they could keep it for ever.
    fn excuse_chunks_behind_requests(&mut self) {
        if !self.is_hard() {
            return;
        }
        for holding in self.holdings.values_mut() {
            let FlowId { account, priority, .. } = holding.flow;
            let oldest = self.accounts[account].waiting_requests.oldest_promised[priority];
            if let Stage::Blocked { last_request_ahead, .. } = holding.stage
                && oldest.is_some_and(|oldest| oldest <= last_request_ahead)
            {
                holding.since = self.now;
            }
        }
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
        for holding_id in Vec::from_iter(idle.map(|(&holding_id, _)| holding_id)) {
            self.write_off(holding_id);
        }
    }

    /// Grants one stalled claim beyond the budget. Requests have filled a budget that both
    /// directions share, and they leave it only by running. While another holding is uncharged, the
    /// claim waits, since nothing could keep room for its answer. That holding either moves or gives way.
    fn let_one_through(&mut self) {
        let first = self.stalled_flows().next().filter(|_| self.uncharged_holdings == 0);
        if let Some((holding_id, flow)) = first {
            self.grant(holding_id, flow, |claim| claim.counting = Counting::Uncharged);
        }
    }

    fn write_off(&mut self, holding_id: HoldingId) {
        self.change(holding_id, |holding| holding.counting = Counting::WrittenOff);
    }

    /// The PINGs for the connections that have an answer which is about to count as standing still.
    fn pings(&self) -> Vec<AddressedCommand> {
        let is_doubtful = |holding: &&Holding| {
            matches!(holding.stage, Stage::Blocked { need: Need::Written, .. })
                && !holding.is_written_off()
                && self.now >= holding.since + PING_AFTER
                && !self.could_have_credit_by_now(holding)
        };
        let doubtful = self.holdings.values().filter(is_doubtful);
        let accounts: BTreeSet<_> = doubtful.map(|holding| holding.flow.account).collect();
        let ping = |account: usize| (self.accounts[account].owner.clone(), Command::Ping(self.now));
        accounts.into_iter().map(ping).collect()
    }

    /// Whether the credit that an answer has asked for could have come by now.
    fn could_have_credit_by_now(&self, holding: &Holding) -> bool {
        let answered_ping = self.accounts[holding.flow.account].peer.answered_ping;
        answered_ping >= holding.since + PING_AFTER
            || self.now >= holding.since + LONGEST_ROUND_TRIP
    }

    /// The flows that have waited a second for something other than their own connection.
    fn stalled_flows(&self) -> impl Iterator<Item = (HoldingId, FlowId)> {
        self.line.iter().map(|&(_, first, flow)| (first, flow)).filter(|&(first, flow)| {
            self.has_waited(flow, first) >= SECOND
                && self.obstacle(flow, self.holdings[&first].wanted_bytes())
                    != Some(Obstacle::Connection)
        })
    }

    fn make_way(&mut self, mut wanted_bytes: usize) -> Vec<AddressedCommand> {
        let mut stale: Vec<_> = (self.holdings.iter())
            .filter_map(|(&holding_id, holding)| {
                Some((self.staleness(holding)?, holding.since, holding_id))
            })
            .collect();
        let weight =
            |books: &Self, holding_id| books.marks.weight(books.holdings[&holding_id].bytes);
        let stale_bytes: usize =
            stale.iter().map(|&(.., holding_id)| weight(self, holding_id)).sum();
        if stale_bytes < self.held_bytes / 2 {
            // Most of it moves, however slowly, so room will come.
            return Vec::new();
        }
        stale.sort_unstable();

        let (trip, mut commands, mut closed) =
            (self.trip(wanted_bytes, 0), vec![], BTreeSet::new());
        for (.., holding_id) in stale {
            let Holding { flow, stage, .. } = self.holdings[&holding_id];
            let owner = self.accounts[flow.account].owner.clone();
            wanted_bytes = wanted_bytes.saturating_sub(weight(self, holding_id));
            match stage {
                Stage::Blocked { call, .. } if self.is_hard() => {
                    commands.push((owner, Command::DropAnswer { call, trip: trip.clone() }));
                }
                Stage::Queued if self.is_hard() => {
                    let command = (owner, Command::Close(trip.clone()));
                    commands.extend(closed.insert(flow.account).then_some(command));
                }
                _ => self.write_off(holding_id),
            }
            if wanted_bytes == 0 {
                break;
            }
        }
        self.trips += commands.len() as u64;
        commands
    }

    fn staleness(&self, holding: &Holding) -> Option<Stale> {
        let (age, account) = (self.now - holding.since, &self.accounts[holding.flow.account]);
        // A caller's chunks wait their turn on the listener, and nothing could send them again.
        let takes_turns = self.is_hard()
            && account.role == Role::Caller
            && self.now < holding.since.max(account.last_credit) + LONG_WAIT;
        let credit_is_overdue =
            age >= SECOND && self.could_have_credit_by_now(holding) && !takes_turns;
        match holding.stage {
            _ if holding.is_written_off() => None,
            Stage::Claimed if age >= SECOND => Some(Stale::Claim),
            Stage::Blocked { need: Need::Written, .. } if credit_is_overdue => {
                Some(Stale::WithoutCredit)
            }
            Stage::Queued | Stage::Blocked { .. } if account.peer.has_stopped_reading => {
                Some(Stale::Unread)
            }
            _ => None,
        }
    }
}

/// Why a holding counts as standing still. The variants are in the order in which they give way,
/// from the least harm to the most.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Stale {
    Claim,
    WithoutCredit,
    Unread,
}
