//! How far each kind of claim and answer may fill a send budget.
//!
//! | what | mark | so that |
//! | --- | --- | --- |
//! | claims and answers without credit | 1/2 of `planned` | they leave room for what could be written |
//! | any claim | 3/4 of `planned` | there is room for floors |
//! | a *floor*: the one claim of a flow that holds nothing | `planned` | slow readers hold up no quick one |
//! | a large answer, once it is made | 15/16 of `ceiling` | an estimate may be too low |
//! | a small answer | `ceiling` | small calls pass whatever large ones do |

use crate::breaker::{Breaker, Priority};

/// An action whose replies are no longer than this never waits for room.
pub(crate) const SMALL_ANSWER_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub(super) struct Marks {
    pub ceiling: usize,
    planned: usize,
    /// The most that one answer counts for. A longer one could never fit, so the rest of it is
    /// outside the budget.
    largest: usize,
    pub connection_bytes: usize,
    /// The limit of a budget that also receives.
    shared: Option<usize>,
}

impl Marks {
    pub(super) fn new(receive: &Breaker, hard: Option<&Breaker>, connection_bytes: usize) -> Self {
        let limit = hard.map_or(receive.limit().max(connection_bytes), Breaker::limit);
        let (mut ceiling, mut planned) = (limit, limit - limit / 8);
        let shared = hard.and_then(|hard| hard.common_limit(receive));
        if let Some(both) = shared {
            // The rest is for receiving, or two full nodes would wait for each other.
            (ceiling, planned) = (ceiling.min(both / 4 * 3), planned.min(both / 2));
        }
        // A soft budget need not charge an answer in full, and keeps its floors beside a huge one.
        let largest = if hard.is_some() { ceiling - ceiling / 8 } else { planned / 4 * 3 };
        Self { ceiling, planned, largest, connection_bytes, shared }
    }

    pub(super) fn weight(&self, bytes: usize) -> usize {
        bytes.min(self.largest)
    }

    /// Whether a part of such an answer is outside the budget.
    pub(super) fn is_too_large(&self, bytes: usize) -> bool {
        bytes > self.largest
    }

    /// What a flow holds beyond its floor. An urgent one keeps its floor beside a few other claims.
    pub(super) fn above_floor(&self, priority: usize, held_bytes: usize) -> usize {
        let is_urgent = priority == Priority::Urgent as usize;
        held_bytes.saturating_sub(if is_urgent { self.planned / 16 } else { 0 })
    }

    /// One long answer must not make a connection's other calls wait, so it counts for an eighth.
    pub(super) fn weight_on_connection(&self, bytes: usize) -> usize {
        bytes.min(self.connection_bytes.div_ceil(8))
    }

    /// Whether an answer's own request, and as much again for decoding it, leave it no room.
    pub(super) fn is_crowded_out(&self, bytes: usize, request_bytes: usize) -> bool {
        let together = self.weight(bytes).saturating_add(request_bytes.saturating_mul(2));
        self.shared.is_some_and(|limit| together > limit - limit / 16)
    }

    /// Whether so little is held that any one claim fits.
    pub(super) fn is_nearly_idle(&self, held_bytes: usize) -> bool {
        held_bytes <= self.ceiling / 16
    }

    pub(super) fn for_claim(&self, weight: usize, is_floor: bool) -> usize {
        match is_floor {
            true => self.planned.max((weight + self.planned / 2).min(self.for_large_answer())),
            false => self.planned / 4 * 3,
        }
    }

    pub(super) fn without_credit(&self, is_floor: bool) -> usize {
        self.planned / 4 * if is_floor { 3 } else { 2 }
    }

    pub(super) fn for_large_answer(&self) -> usize {
        self.ceiling - self.ceiling / 16
    }
}
