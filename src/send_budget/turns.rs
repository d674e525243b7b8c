//! Who gets room next.
//!
//! Within a flow, the oldest claim goes first. Among flows, the one that holds least does. One that
//! does not fit holds up those behind it, or small claims would overtake a large one for ever.

use super::books::{Books, FlowId, Holding, HoldingId, SECOND, Stage, Tick};
use super::marks::SMALL_ANSWER_BYTES;

/// A floor passes those that do not fit, unless it is large and one of them has waited this long.
pub(super) const LONG_WAIT: Tick = 10 * SECOND;

/// What keeps a claim waiting.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Obstacle {
    /// Its own connection has reached its cap. Claims of other connections may pass it.
    Connection,
    /// It has no credit, and the holdings without credit have reached their mark.
    WithoutCredit,
    Budget,
}

/// Which of the flows further down the line must stay behind one that does not fit.
#[derive(Clone, Copy, Default)]
struct HoldUp {
    others: bool,
    floors: bool,
}

impl HoldUp {
    fn applies(self, is_floor: bool, bytes: usize) -> bool {
        if is_floor { self.floors && bytes > SMALL_ANSWER_BYTES } else { self.others }
    }
}

impl Books {
    /// Grants claims until none can go.
    pub(super) fn serve(&mut self) {
        while let Some((holding_id, flow, bytes)) = self.next_in_line() {
            if !self.pay(bytes) {
                // What the node receives has filled the budget. The clock tries again.
                return;
            }
            self.grant(holding_id, flow, |claim| claim.bytes = bytes);
        }
    }

    pub(super) fn grant(
        &mut self,
        holding_id: HoldingId,
        flow: FlowId,
        adjust: impl FnOnce(&mut Holding),
    ) {
        self.flows.entry(flow).or_default().last_served = self.now;
        self.change(holding_id, |holding| {
            holding.stage = Stage::Claimed;
            adjust(holding);
        });
    }

    /// Reserves for a claim that has nobody ahead of it, if nothing is in its way. Returns whether
    /// it has.
    pub(super) fn pay_for_claim(&mut self, flow: FlowId, bytes: usize) -> bool {
        self.obstacle(flow, bytes).is_none() && self.pay(bytes)
    }

    pub(super) fn obstacle(&self, flow: FlowId, bytes: usize) -> Option<Obstacle> {
        let (marks, weight) = (&self.marks, self.marks.weight(bytes));
        let has_floor = |id: FlowId| {
            self.flows
                .get(&id)
                .is_none_or(|flow| marks.above_floor(id.priority, flow.held_bytes) == 0)
        };
        let is_floor = has_floor(flow);
        // What is claimed without credit ends up in the other flow, and so would never use up its floor.
        let passes_cap =
            is_floor && (flow.has_credit || has_floor(FlowId { has_credit: true, ..flow }));
        let exceeds =
            |held, mark| weight > 0 && !marks.is_nearly_idle(held) && held + weight > mark;
        if !passes_cap && self.is_capped(flow) {
            Some(Obstacle::Connection)
        } else if !flow.has_credit
            && exceeds(self.held_without_credit, marks.without_credit(is_floor))
        {
            Some(Obstacle::WithoutCredit)
        } else if self.uncharged_holdings > 0 && marks.is_too_large(bytes) {
            // Only one answer at a time is outside the budget.
            Some(Obstacle::Budget)
        } else {
            exceeds(self.held_bytes, marks.for_claim(weight, is_floor)).then_some(Obstacle::Budget)
        }
    }

    /// For how long a flow has had a waiter and has not been served.
    pub(super) fn has_waited(&self, flow: FlowId, first: HoldingId) -> Tick {
        self.now - self.holdings[&first].since.max(self.flows[&flow].last_served)
    }

    fn next_in_line(&self) -> Option<(HoldingId, FlowId, usize)> {
        let (mut all, mut without_credit) = (HoldUp::default(), HoldUp::default());
        for &(above_floor, holding_id, flow) in &self.line {
            let (is_floor, bytes) = (above_floor == 0, self.holdings[&holding_id].wanted_bytes());
            if all.others && !is_floor {
                break;
            }
            if all.applies(is_floor, bytes)
                || (!flow.has_credit && without_credit.applies(is_floor, bytes))
            {
                continue;
            }
            let hold_up = match self.obstacle(flow, bytes) {
                None => return Some((holding_id, flow, bytes)),
                Some(Obstacle::Connection) => continue,
                Some(Obstacle::WithoutCredit) => &mut without_credit,
                Some(Obstacle::Budget) => &mut all,
            };
            hold_up.others = true;
            hold_up.floors |= self.has_waited(flow, holding_id) >= LONG_WAIT;
        }
        None
    }
}
