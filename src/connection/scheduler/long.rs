//! Messages of several frames. The peer takes only a few at once, so the rest queue for a place.
//!
//! Places go to the oldest of a priority, with these exceptions:
//!
//! | rule | so that |
//! | --- | --- |
//! | The last places are kept for shorter messages. | they do not wait for far longer ones |
//! | Bulk messages have at most half of the places. | others need not wait for one to finish |
//! | One urgent message may have any free place. | it does not either |
//! | A priority without a place goes before newer messages of the others. | none starves |

use std::collections::VecDeque;

use super::limits::Length;
use super::{Limits, PRIORITIES, TurnTicket, Waiting};
use crate::breaker::Priority;
use crate::connection::{IdMap, Key};

const LENGTHS: [Length; 3] = [Length::OneFullFrame, Length::FewFrames, Length::ManyFrames];

#[derive(Debug, Default)]
pub(super) struct LongMessages([OfPriority; PRIORITIES]);

#[derive(Debug, Default)]
struct OfPriority {
    /// Those that have a place, in the order of their turns.
    placed: VecDeque<(TurnTicket, Waiting)>,
    /// The messages that wait for a place, in one queue for each [`Length`].
    queues: [IdMap<TurnTicket, Waiting>; LENGTHS.len()],
}

impl LongMessages {
    /// How many messages of this priority wait for a turn. It is zero while none of them has a
    /// place or could get one.
    #[inline]
    pub(super) fn ready(&self, priority: Priority, limits: &Limits) -> usize {
        let OfPriority { placed, queues } = &self.0[priority as usize];
        match (placed.len(), queues.iter().map(IdMap::len).sum()) {
            (0, 0) => 0,
            (0, _) if self.next_for_a_place(priority, limits).is_none() => 0,
            (placed, queued) => placed + queued,
        }
    }

    pub(super) fn unfinished(&self, priority: Priority) -> usize {
        self.0[priority as usize].placed.len()
    }

    pub(super) fn queue(&mut self, ticket: TurnTicket, waiting: Waiting, limits: &Limits) {
        let queues = &mut self.0[waiting.priority as usize].queues;
        queues[limits.length_of(waiting.bytes) as usize].insert(ticket, waiting);
    }

    /// A message that has just had a turn keeps its place.
    pub(super) fn resume(&mut self, ticket: TurnTicket, waiting: Waiting) {
        self.0[waiting.priority as usize].placed.push_back((ticket, waiting));
    }

    pub(super) fn remove(&mut self, priority: Priority, ticket: TurnTicket) {
        let OfPriority { placed, queues } = &mut self.0[priority as usize];
        if queues.iter_mut().all(|queue| queue.remove(ticket).is_none()) {
            placed.retain(|(placed, _)| *placed != ticket);
        }
    }

    /// Places are filled one in each turn, so that a link which turns out to be slow has few.
    pub(super) fn next_turn(&mut self, priority: Priority, limits: &Limits) -> Option<Key> {
        let next = self.next_for_a_place(priority, limits);
        let OfPriority { placed, queues } = &mut self.0[priority as usize];
        placed.extend(next.and_then(|length| queues[length as usize].pop_first()));
        placed.pop_front().map(|(_, waiting)| waiting.key)
    }

    /// The queue whose first message gets a place now, if any does.
    fn next_for_a_place(&self, priority: Priority, limits: &Limits) -> Option<Length> {
        let (ticket, length) = self.oldest_that_fits(priority, limits)?;
        let goes_first = |other: Priority| {
            self.unfinished(other) == 0
                && self.oldest_that_fits(other, limits).is_some_and(|(older, _)| older < ticket)
        };
        (!Priority::ALL.into_iter().any(goes_first)).then_some(length)
    }

    fn oldest_that_fits(
        &self,
        priority: Priority,
        limits: &Limits,
    ) -> Option<(TurnTicket, Length)> {
        let own = self.unfinished(priority);
        if priority == Priority::Bulk && own >= limits.places.div_ceil(2) {
            return None;
        }
        let is_full = |length: Length| {
            let takes_any = priority == Priority::Urgent && own == 0;
            let length = if takes_any { Length::OneFullFrame } else { length };
            let placed = self.0.iter().flat_map(|of_priority| &of_priority.placed);
            let as_long = placed.filter(|(_, placed)| limits.length_of(placed.bytes) >= length);
            as_long.count() >= limits.places_for(length)
        };
        let queues = &self.0[priority as usize].queues;
        (LENGTHS.into_iter().take_while(|&length| !is_full(length)))
            .filter_map(|length| Some((queues[length as usize].first()?.0, length)))
            .min_by_key(|&(ticket, _)| ticket)
    }
}
