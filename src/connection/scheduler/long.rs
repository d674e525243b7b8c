//! Messages of several frames. The peer takes only a few at once, so the rest queue for a place.
//!
//! Places go to the oldest, except that the last one is kept for messages of a few frames, which
//! would otherwise wait for far longer ones.

use std::collections::VecDeque;

use super::{Limits, Ticket, Waiting};
use crate::connection::{IdMap, Key};

#[derive(Debug, Default)]
pub(super) struct LongMessages {
    /// Those that have a place, in the order of their turns.
    placed: VecDeque<(Ticket, Waiting)>,
    few_frames: IdMap<Ticket, Waiting>,
    many_frames: IdMap<Ticket, Waiting>,
}

impl LongMessages {
    pub(super) fn len(&self) -> usize {
        self.placed.len() + self.few_frames.len() + self.many_frames.len()
    }

    pub(super) fn unfinished(&self) -> usize {
        self.placed.len()
    }

    pub(super) fn queue(&mut self, ticket: Ticket, waiting: Waiting, limits: &Limits) {
        match limits.has_few_frames(waiting.bytes) {
            true => self.few_frames.insert(ticket, waiting),
            false => self.many_frames.insert(ticket, waiting),
        }
    }

    /// A message that has just had a turn keeps its place.
    pub(super) fn resume(&mut self, ticket: Ticket, waiting: Waiting) {
        self.placed.push_back((ticket, waiting));
    }

    pub(super) fn remove(&mut self, ticket: Ticket) {
        if self.few_frames.remove(ticket).or_else(|| self.many_frames.remove(ticket)).is_none() {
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
        let of_many = self.placed.iter().filter(|(_, placed)| !limits.has_few_frames(placed.bytes));
        let many_may_go = of_many.count() < (limits.places - 1).max(1);
        let many = self.many_frames.first().filter(|_| many_may_go);
        match (many, self.few_frames.first()) {
            (Some((many, _)), few) if few.is_none_or(|(few, _)| many < few) => {
                self.many_frames.pop_first()
            }
            _ => self.few_frames.pop_first(),
        }
    }
}
