//! Decides whose frame goes out next.
//!
//! Small messages go first. The rest take turns, a frame at a time, and only a few messages are
//! unfinished at once.

use std::collections::BTreeSet;

use super::framer::Outgoing;
use super::id_map::{Id, IdMap};
use super::{Key, Terms};
use crate::frame::{Kind, MAX_CONTROL_BYTES};

/// A batch is closed once it has this much, so a frame that comes later waits for little.
const BATCH_BYTES: usize = 192 << 10;

/// How much of a batch small messages may take.
const SMALL_BYTES: usize = 64 << 10;

/// A call's place among those that wait for a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64, Key);

impl Id for Ticket {
    fn number(self) -> u64 {
        self.0
    }
}

#[derive(Debug, Default)]
pub(super) struct Scheduler {
    frame_bytes: usize,
    max_unfinished: usize,
    tickets: u64,
    small: IdMap<Ticket, Key>,
    short: Turns,
    long: Turns,
    unfinished: Turns,
    unfinished_is_next: bool,
    pub weight: usize,
}

#[derive(Debug, Default)]
struct Turns {
    keys: BTreeSet<Key>,
    last: Key,
}

impl Turns {
    fn take_next(&mut self) -> Option<Key> {
        let later = self.keys.range(Key(self.last.0.saturating_add(1))..).next();
        self.last = *later.or(self.keys.first())?;
        self.keys.take(&self.last)
    }
}

impl Scheduler {
    pub(super) fn set_terms(&mut self, terms: &Terms) {
        (self.frame_bytes, self.max_unfinished) = (terms.max_frame_bytes, terms.max_unfinished);
    }

    pub(super) fn frame_bytes(&self) -> usize {
        self.frame_bytes
    }

    pub(super) fn push(&mut self, key: Key, next: &Outgoing) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(self.tickets, key);
        if next.has_begun() {
            self.unfinished.keys.insert(key);
        } else if next.whole_bytes > self.frame_bytes {
            self.long.keys.insert(key);
        } else if next.whole_bytes > MAX_CONTROL_BYTES
            || matches!(next.kind, Kind::Chunk | Kind::Need)
        {
            self.short.keys.insert(key);
        } else {
            self.small.insert(ticket, key);
        }
        ticket
    }

    pub(super) fn remove(&mut self, ticket: Ticket) {
        self.small.remove(ticket);
        for turns in [&mut self.short, &mut self.long, &mut self.unfinished] {
            turns.keys.remove(&ticket.1);
        }
    }

    pub(super) fn clear(&mut self) {
        *self = Self::default();
    }

    pub(super) fn small_messages(&self) -> usize {
        self.small.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.small.is_empty()
            && [&self.short, &self.long, &self.unfinished].iter().all(|turns| turns.keys.is_empty())
    }

    /// Whose turn it is, in a batch that has `batch_bytes` so far.
    pub(super) fn next_turn(&mut self, batch_bytes: usize) -> Option<Key> {
        if batch_bytes >= BATCH_BYTES {
            return None;
        }
        if batch_bytes < SMALL_BYTES && !self.small.is_empty() {
            return self.small.pop_first().map(|(_, key)| key);
        }
        while self.unfinished.keys.len() < self.max_unfinished {
            let Some(key) = self.long.take_next() else { break };
            self.unfinished.keys.insert(key);
        }
        self.unfinished_is_next = !self.unfinished_is_next;
        if self.unfinished_is_next {
            self.unfinished.take_next().or_else(|| self.short.take_next())
        } else {
            self.short.take_next().or_else(|| self.unfinished.take_next())
        }
    }

    pub(super) fn end_turn(&mut self, _bytes: usize) {}
}
