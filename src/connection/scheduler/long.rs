//! Messages of several frames. The peer takes only a few at once, so the rest queue for a place.
//!
//! Places go to the oldest, except that the last ones are kept for shorter messages, which would
//! otherwise wait for far longer ones.

use std::collections::VecDeque;

use super::limits::Length;
use super::{Limits, Ticket, Waiting};
use crate::connection::{IdMap, Key};

const LENGTHS: [Length; 3] = [Length::OneFullFrame, Length::FewFrames, Length::ManyFrames];

#[derive(Debug, Default)]
pub(super) struct LongMessages {
    /// Those that have a place, in the order of their turns.
    placed: VecDeque<(Ticket, Waiting)>,
    /// For each length.
    queues: [IdMap<Ticket, Waiting>; LENGTHS.len()],
}

impl LongMessages {
    pub(super) fn len(&self) -> usize {
        self.placed.len() + self.queues.iter().map(IdMap::len).sum::<usize>()
    }

    pub(super) fn unfinished(&self) -> usize {
        self.placed.len()
    }

    pub(super) fn queue(&mut self, ticket: Ticket, waiting: Waiting, limits: &Limits) {
        self.queues[limits.length_of(waiting.bytes) as usize].insert(ticket, waiting);
    }

    /// A message that has just had a turn keeps its place.
    pub(super) fn resume(&mut self, ticket: Ticket, waiting: Waiting) {
        self.placed.push_back((ticket, waiting));
    }

    pub(super) fn remove(&mut self, ticket: Ticket) {
        if self.queues.iter_mut().all(|queue| queue.remove(ticket).is_none()) {
            self.placed.retain(|(placed, _)| *placed != ticket);
        }
    }

    /// Places are filled one in each turn, so that a link which turns out to be slow has few.
    pub(super) fn next_turn(&mut self, limits: &Limits) -> Option<Key> {
        if self.placed.len() < limits.places {
            let next = self.next_for_a_place(limits);
            self.placed.extend(next);
        }
        self.placed.pop_front().map(|(_, waiting)| waiting.key)
    }

    fn next_for_a_place(&mut self, limits: &Limits) -> Option<(Ticket, Waiting)> {
        let is_full = |length: Length| {
            let placed =
                self.placed.iter().filter(|(_, placed)| limits.length_of(placed.bytes) >= length);
            placed.count() >= limits.places_for(length)
        };
        let oldest = (LENGTHS.into_iter().take_while(|&length| !is_full(length)))
            .filter_map(|length| Some((self.queues[length as usize].first()?.0, length)))
            .min_by_key(|&(ticket, _)| ticket);
        self.queues[oldest?.1 as usize].pop_first()
    }
}
