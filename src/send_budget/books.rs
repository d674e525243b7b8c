//! The counters of a send budget. Every change to a holding takes it out of all the sums, and puts
//! it back in, so that they cannot drift apart.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use slab::Slab;

use super::marks::{Marks, SMALL_ANSWER_BYTES};
use super::{AccountOwner, Estimate, NameId, PeerReading, SendTerms, WaitingRequests, WantedClaim};
use crate::breaker::{Admission, Breaker, BudgetStats, Class, Priority, Reservation, Trip};
use crate::role::Role;

/// No message is longer, so a larger claim counts as this.
const MAX_CLAIM_BYTES: usize = 1 << 31;

/// Identifies a holding. Ids rise, so a lower one came first.
pub(super) type HoldingId = u64;

/// The step of the budget's clock. Room that receiving frees in a shared budget is found this late.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// Time, counted in steps of [`TICK`]. It passes only while a claim waits.
pub(super) type Tick = u64;

pub(super) const SECOND: Tick = (1000 / TICK.as_millis()) as Tick;

/// A priority's number. Unlike [`Priority`] itself, it can be part of a key.
pub(super) type PriorityIndex = usize;

/// Room is shared out among flows: the calls of one action on one connection, with or without credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FlowId {
    pub account: usize,
    pub has_credit: bool,
    pub action: &'static str,
    pub name: NameId,
    pub priority: PriorityIndex,
}

#[derive(Default)]
pub(super) struct Flow {
    pub held_bytes: usize,
    pub waiting: BTreeSet<HoldingId>,
    pub wanted_bytes: usize,
    pub last_served: Tick,
}

pub(super) struct Holding {
    pub flow: FlowId,
    pub bytes: usize,
    pub stage: Stage,
    pub since: Tick,
    pub counting: Counting,
    estimate: Option<Arc<Estimate>>,
    wakers: Vec<Waker>,
}

/// Whether a holding's bytes count against the marks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Counting {
    Counted,
    /// It has stood still for so long that it may no longer keep others waiting. It counts again
    /// once it moves.
    WrittenOff,
    /// Requests leave it no room in a hard budget, so it is let through without a charge. Only one
    /// holding at a time may be, which bounds the excess.
    Uncharged,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    Waiting {
        unstarted_bytes: usize,
    },
    Claimed,
    Queued,
    /// The answer waits for the credit of `call`.
    Blocked {
        call: u64,
        need: Need,
        /// The connection's newest [waiting request](WaitingRequests) when the answer was blocked.
        last_request_ahead: u64,
    },
}

/// How far the NEED for a blocked answer has got. Until it is written, the wait is not the reader's
/// doing, so the answer does not count as standing still.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Need {
    Queued,
    Written,
}

pub(super) struct AccountBooks {
    pub owner: Weak<dyn AccountOwner>,
    pub peer: PeerReading,
    pub waiting_requests: WaitingRequests,
    pub role: Role,
    /// When credit last came for anything that was blocked.
    pub last_credit: Tick,
    /// Each priority has its own, so that none waits for what another has queued.
    queues: [SendQueue; Priority::ALL.len()],
    unstarted_bytes: usize,
}

#[derive(Clone, Copy, Default)]
struct SendQueue {
    queued_bytes: usize,
    /// The bytes of the claims that were granted in `fresh_tick`.
    fresh_bytes: usize,
    fresh_tick: Tick,
}

pub(super) struct Books {
    pub marks: Marks,
    receive: Breaker,
    /// What a hard budget has reserved, which is `held_bytes` between calls.
    charge: Option<Reservation>,
    pub accounts: Slab<AccountBooks>,
    pub holdings: BTreeMap<HoldingId, Holding>,
    pub flows: BTreeMap<FlowId, Flow>,
    /// The flows in which someone waits: by what they hold above their floor, and then by their first waiter.
    pub line: BTreeSet<(usize, HoldingId, FlowId)>,
    /// The sum of the [weights](Marks::weight) of all counted holdings. This is what the marks
    /// limit.
    pub held_bytes: usize,
    pub held_without_credit: usize,
    /// The sum of the real lengths, including answers that do not count. Only the stats use it.
    used_bytes: usize,
    peak_bytes: usize,
    pub trips: u64,
    pub waiters: usize,
    pub uncharged_holdings: usize,
    unstarted_bytes: usize,
    last_holding_id: HoldingId,
    pub now: Tick,
    pub has_clock: bool,
    pub woken: Vec<Waker>,
}

impl Holding {
    pub(super) fn enter(&mut self, stage: Stage, has_credit: bool) {
        (self.stage, self.flow.has_credit) = (stage, has_credit);
        if self.is_written_off() {
            self.counting = Counting::Counted;
        }
    }

    pub(super) fn is_written_off(&self) -> bool {
        self.counting == Counting::WrittenOff
    }

    fn is_uncharged(&self) -> bool {
        self.counting == Counting::Uncharged
    }

    pub(super) fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Waiting { .. })
    }

    /// Whether it counts against the marks.
    pub(super) fn is_held(&self) -> bool {
        !self.is_waiting() && self.counting == Counting::Counted
    }

    /// What a claim that waits needs by now.
    pub(super) fn wanted_bytes(&self) -> usize {
        let estimated = self.estimate.as_ref().and_then(|estimate| estimate.get());
        estimated.map_or(self.bytes, |bytes| bytes.min(self.bytes))
    }
}

impl Books {
    pub(super) fn new(marks: Marks, receive: &Breaker, hard: Option<&Breaker>) -> Self {
        Self {
            marks,
            receive: receive.clone(),
            charge: hard.map(Reservation::for_sending),
            accounts: Slab::new(),
            holdings: BTreeMap::new(),
            flows: BTreeMap::new(),
            line: BTreeSet::new(),
            held_bytes: 0,
            held_without_credit: 0,
            used_bytes: 0,
            peak_bytes: 0,
            trips: 0,
            waiters: 0,
            uncharged_holdings: 0,
            unstarted_bytes: 0,
            last_holding_id: 0,
            now: 0,
            has_clock: false,
            woken: Vec::new(),
        }
    }

    pub(super) fn is_hard(&self) -> bool {
        self.charge.is_some()
    }

    pub(super) fn open_account(&mut self, owner: Weak<dyn AccountOwner>, role: Role) -> usize {
        let (peer, waiting_requests, last_credit, queues, unstarted_bytes) = Default::default();
        self.accounts.insert(AccountBooks {
            owner,
            peer,
            waiting_requests,
            role,
            last_credit,
            queues,
            unstarted_bytes,
        })
    }

    pub(super) fn next_holding_id(&mut self) -> HoldingId {
        self.last_holding_id += 1;
        self.last_holding_id
    }

    pub(super) fn claim(
        &mut self,
        holding_id: HoldingId,
        flow: FlowId,
        want: WantedClaim,
    ) -> Result<(), Trip> {
        let WantedClaim { bytes, unstarted_bytes, estimate, .. } = want;
        let bytes = bytes.min(MAX_CLAIM_BYTES);
        let is_enough = |held: &Holding| held.bytes >= bytes && !held.is_written_off();
        if self.holdings.get(&holding_id).is_some_and(is_enough)
            || (bytes == 0 && !self.is_capped(flow))
        {
            return Ok(());
        }
        if self.line.is_empty()
            && !self.holdings.contains_key(&holding_id)
            && self.pay_for_claim(flow, bytes)
        {
            self.put(holding_id, flow, bytes, Stage::Claimed, Counting::Counted);
            return Ok(());
        }
        self.put(holding_id, flow, bytes, Stage::Waiting { unstarted_bytes }, Counting::Counted);
        self.holdings.entry(holding_id).and_modify(|holding| holding.estimate = estimate);
        self.serve();
        if unstarted_bytes > 0 && self.is_hard() && self.holdings[&holding_id].is_waiting() {
            self.check_unstarted(flow.account, unstarted_bytes).inspect_err(|_| self.trips += 1)?;
        }
        Ok(())
    }

    pub(super) fn hold(
        &mut self,
        holding_id: HoldingId,
        flow: FlowId,
        bytes: usize,
        SendTerms { admission, request_bytes, .. }: SendTerms,
    ) -> Result<(), Trip> {
        let was_let_through = self.holdings.get(&holding_id).is_some_and(Holding::is_uncharged);
        let mut counting = Counting::Counted;
        let claim = self.holdings.get(&holding_id).filter(|claim| claim.is_held());
        let claimed = claim.map_or(0, |claim| self.marks.weight(claim.bytes));
        let more = self.marks.weight(bytes).saturating_sub(claimed);
        if let Some(charge) = self.charge.as_mut().filter(|_| more > 0) {
            let (mark, class) = match admission.for_message(bytes) {
                Admission::Essential => (usize::MAX, Class::Essential),
                _ if bytes <= SMALL_ANSWER_BYTES => (self.marks.ceiling, Class::Call),
                _ => (self.marks.for_large_answer(), Class::Crowded),
            };
            let room = mark.saturating_sub(self.held_bytes);
            let is_second_outside = self.marks.is_too_large(bytes)
                && self.uncharged_holdings > usize::from(was_let_through);
            let is_paid = more <= room
                && !is_second_outside
                && (charge.grow_if_room(class, more)
                    || (admission == Admission::Urgent
                        && charge.grow_if_room(Class::Urgent, more)));
            if !is_paid {
                counting = Counting::Uncharged;
            }
            let may_be_uncharged = was_let_through
                || (self.uncharged_holdings == 0
                    && self.marks.is_nearly_idle(self.held_bytes - claimed)
                    && self.marks.is_crowded_out(bytes, request_bytes));
            if !is_paid && !may_be_uncharged {
                let room = room.min(charge.budget().room(class)).min(more - 1);
                self.trips += 1;
                return Err(self.trip(bytes, room + claimed));
            }
        }
        self.put(holding_id, flow, bytes, Stage::Queued, counting);
        self.serve();
        Ok(())
    }

    pub(super) fn poll(&mut self, holding_id: HoldingId, waker: &Waker) -> Poll<()> {
        let Some(holding) = self.holdings.get_mut(&holding_id).filter(|held| held.is_waiting())
        else {
            return Poll::Ready(());
        };
        if !holding.wakers.iter().any(|known| known.will_wake(waker)) {
            holding.wakers.push(waker.clone());
        }
        Poll::Pending
    }

    pub(super) fn release(&mut self, holding_id: HoldingId) {
        if let Some(mut holding) = self.holdings.remove(&holding_id) {
            self.count(holding_id, &holding, Sign::Minus);
            self.woken.append(&mut holding.wakers);
            self.release_unused(holding.flow);
            self.serve();
        }
    }

    pub(super) fn change(&mut self, holding_id: HoldingId, change: impl FnOnce(&mut Holding)) {
        let Some(mut holding) = self.holdings.remove(&holding_id) else { return };
        self.count(holding_id, &holding, Sign::Minus);
        let (flow, stage) = (holding.flow, holding.stage);
        change(&mut holding);
        if holding.stage != stage {
            holding.since = self.now;
            self.woken.append(&mut holding.wakers);
        }
        self.count(holding_id, &holding, Sign::Plus);
        self.holdings.insert(holding_id, holding);
        self.release_unused(flow);
    }

    /// Has a hard budget reserve for a claim that is about to be granted.
    pub(super) fn pay(&mut self, bytes: usize) -> bool {
        let weight = self.marks.weight(bytes);
        self.charge.as_mut().is_none_or(|charge| charge.grow_if_room(Class::Crowded, weight))
    }

    /// Whether the connection has reached its cap for the flow's priority. Queued answers count,
    /// and so do the claims of this tick. Older claims do not, since their handlers may wait for
    /// each other, or for ever.
    pub(super) fn is_capped(&self, flow: FlowId) -> bool {
        let SendQueue { queued_bytes, fresh_bytes, fresh_tick } =
            self.accounts[flow.account].queues[flow.priority];
        queued_bytes + if fresh_tick == self.now { fresh_bytes } else { 0 }
            >= self.marks.connection_bytes
    }

    pub(super) fn wake_all(&mut self) {
        self.holdings.values_mut().for_each(|holding| self.woken.append(&mut holding.wakers));
    }

    pub(super) fn trip(&self, wanted: usize, room: usize) -> Trip {
        Trip::temporary("send", wanted, self.held_bytes, self.marks.ceiling, room)
    }

    pub(super) fn stats(&self) -> BudgetStats {
        BudgetStats {
            path: "send".to_owned(),
            limit_bytes: self.marks.ceiling,
            used_bytes: self.used_bytes,
            peak_bytes: self.peak_bytes,
            waiters: self.waiters,
            trips: self.trips,
        }
    }

    /// Calls that wait to start must leave the receive budget to those that can run: one connection's
    /// may take three eighths of it, and all together half. `bytes` of them have just come.
    fn check_unstarted(&self, account: usize, bytes: usize) -> Result<(), Trip> {
        let (limit, own) = (self.receive.limit(), self.accounts[account].unstarted_bytes);
        let is_nearly_full = self.receive.room(Class::Crowded) == 0;
        let room = match (own - bytes, self.unstarted_bytes - bytes) {
            _ if is_nearly_full => 0,
            (0, all) if all < limit / 2 => return Ok(()),
            (own, all) => (limit / 8 * 3).saturating_sub(own).min((limit / 2).saturating_sub(all)),
        };
        if bytes <= room {
            return Ok(());
        }
        Err(Trip::temporary("waiting calls", bytes, self.unstarted_bytes - bytes, limit / 2, room))
    }

    /// Makes a holding, or gives one that exists these values.
    fn put(
        &mut self,
        holding_id: HoldingId,
        flow: FlowId,
        bytes: usize,
        stage: Stage,
        counting: Counting,
    ) {
        if self.holdings.contains_key(&holding_id) {
            return self.change(holding_id, |holding| {
                (holding.bytes, holding.counting) = (bytes, counting);
                holding.enter(stage, flow.has_credit);
            });
        }
        let (since, wakers) = (self.now, Vec::new());
        let holding = Holding { flow, bytes, stage, since, counting, estimate: None, wakers };
        self.count(holding_id, &holding, Sign::Plus);
        self.holdings.insert(holding_id, holding);
    }

    fn count(&mut self, holding_id: HoldingId, holding: &Holding, sign: Sign) {
        let (id, weight) = (holding.flow, self.marks.weight(holding.bytes));
        let (account, flow) = (&mut self.accounts[id.account], self.flows.entry(id).or_default());
        if let Some(&first) = flow.waiting.first() {
            self.line.remove(&(self.marks.above_floor(id.priority, flow.held_bytes), first, id));
        }
        let queue = &mut account.queues[id.priority];
        let on_connection = self.marks.weight_on_connection(holding.bytes);
        match holding.stage {
            Stage::Waiting { unstarted_bytes } => {
                match sign {
                    Sign::Plus => flow.waiting.insert(holding_id),
                    Sign::Minus => flow.waiting.remove(&holding_id),
                };
                sign.apply(&mut flow.wanted_bytes, weight);
                sign.apply(&mut self.waiters, 1);
                sign.apply(&mut account.unstarted_bytes, unstarted_bytes);
                sign.apply(&mut self.unstarted_bytes, unstarted_bytes);
            }
            Stage::Claimed if holding.since == self.now => {
                if queue.fresh_tick != self.now {
                    (queue.fresh_tick, queue.fresh_bytes) = (self.now, 0);
                }
                sign.apply(&mut queue.fresh_bytes, on_connection);
            }
            Stage::Queued => sign.apply(&mut queue.queued_bytes, on_connection),
            Stage::Claimed | Stage::Blocked { .. } => {}
        }
        sign.apply(&mut self.uncharged_holdings, usize::from(holding.is_uncharged()));
        if holding.is_held() {
            sign.apply(&mut flow.held_bytes, weight);
            sign.apply(&mut self.held_bytes, weight);
            sign.apply(&mut self.held_without_credit, if id.has_credit { 0 } else { weight });
        }
        if holding.is_held() || matches!(holding.stage, Stage::Queued | Stage::Blocked { .. }) {
            sign.apply(&mut self.used_bytes, holding.bytes);
            self.peak_bytes = self.peak_bytes.max(self.used_bytes);
        }
        if let Some(&first) = flow.waiting.first() {
            self.line.insert((self.marks.above_floor(id.priority, flow.held_bytes), first, id));
        }
    }

    /// Lets go of what a change has left without a use.
    fn release_unused(&mut self, flow: FlowId) {
        if self.flows.get(&flow).is_some_and(|flow| flow.held_bytes == 0 && flow.waiting.is_empty())
        {
            self.flows.remove(&flow);
        }
        if let Some(charge) = &mut self.charge {
            debug_assert!(charge.bytes() >= self.held_bytes);
            charge.shrink_to(self.held_bytes);
        }
    }
}

#[derive(Clone, Copy)]
enum Sign {
    Plus,
    Minus,
}

impl Sign {
    fn apply(self, sum: &mut usize, amount: usize) {
        match self {
            Self::Plus => *sum += amount,
            Self::Minus => *sum -= amount,
        }
    }
}
