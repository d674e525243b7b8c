//! Decides whose frame goes out next.
//!
//! A call that has something to send stands in one line, chosen by the size of its next message. It
//! sends one frame when it reaches the front, and then goes to the back, so that nothing new can
//! overtake it for ever. The lines share the link by weight:
//!
//! | line | weight | so that |
//! | --- | --- | --- |
//! | small messages | all the calls that wait | they have half the link if they want it |
//! | three sizes of single frames | the calls in the line | each call gets as many bytes as another |
//! | long messages | the same, but at least what [`Limits`] asks for | the receiver's arrival clock is met |

mod limits;
mod long;

use std::array;

pub(super) use self::limits::{Limits, Pace};
use self::long::LongMessages;
use super::Key;
use super::framer::Outgoing;
use super::id_map::{Id, IdMap};
use crate::frame::{HEADER_BYTES, MAX_CONTROL_BYTES};

/// The longest message of each line but the last two. Those in one line take equal turns, so their
/// sizes are kept within a factor of four.
const LINE_BYTES: [usize; 3] = [MAX_CONTROL_BYTES, 16 << 10, 64 << 10];

const SMALL: usize = 0;
const LONG: usize = LINE_BYTES.len() + 1;
const LINES: usize = LONG + 1;

/// A call's place among those that wait for a turn. Lower tickets came first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

impl Id for Ticket {
    fn number(self) -> u64 {
        self.0
    }
}

/// A call in a line, and the whole length of the message that it is to send from.
#[derive(Clone, Copy, Debug)]
struct Waiting {
    key: Key,
    bytes: usize,
    ends_its_call: bool,
}

#[derive(Debug, Default)]
pub(super) struct Scheduler {
    pub limits: Limits,
    last_ticket: u64,
    single_frames: [IdMap<Ticket, Waiting>; LONG],
    long: LongMessages,
    /// What the small messages take on the wire.
    small_bytes: usize,
    small_ends: usize,
    /// How many bytes each line is ahead of its share.
    ahead: [f64; LINES],
    /// The line whose turn it is.
    current: usize,
}

impl Scheduler {
    /// Puts a call at the back of the line for its `next` message.
    #[inline]
    pub(super) fn push(&mut self, key: Key, next: &Outgoing) -> Ticket {
        self.last_ticket += 1;
        let ticket = Ticket(self.last_ticket);
        let waiting = Waiting { key, bytes: next.whole_bytes, ends_its_call: next.ends_its_call() };
        if next.has_begun() {
            self.long.resume(ticket, waiting);
        } else if waiting.bytes > self.limits.frame_bytes {
            self.long.queue(ticket, waiting, &self.limits);
        } else {
            let line = LINE_BYTES.iter().take_while(|&&most| waiting.bytes > most).count();
            if line == SMALL {
                self.small_bytes += HEADER_BYTES + waiting.bytes;
                self.small_ends += usize::from(waiting.ends_its_call);
            }
            self.single_frames[line].insert(ticket, waiting);
        }
        ticket
    }

    pub(super) fn remove(&mut self, ticket: Ticket) {
        if let Some(small) = self.single_frames[SMALL].remove(ticket) {
            self.forget_small(small);
        } else if self.single_frames.iter_mut().all(|line| line.remove(ticket).is_none()) {
            self.long.remove(ticket);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.single_frames.iter().all(IdMap::is_empty) && self.long.len() == 0
    }

    /// How many small messages wait that are the last of their calls, and about what they take.
    pub(super) fn small_ends(&self) -> (usize, usize) {
        let mean_bytes = self.small_bytes / self.single_frames[SMALL].len().max(1);
        (self.small_ends, self.small_ends * mean_bytes)
    }

    /// How much of the next batch will be copied into it.
    pub(super) fn copied_bytes(&self) -> usize {
        let headers_of_large_frames = 4 * HEADER_BYTES;
        self.small_bytes.min(self.limits.batch_bytes + MAX_CONTROL_BYTES) + headers_of_large_frames
    }

    /// Takes the call whose turn it is out of its line, unless the batch is full with `batch_bytes`.
    #[inline]
    pub(super) fn next_turn(&mut self, batch_bytes: usize) -> Option<Key> {
        while batch_bytes < self.limits.batch_bytes {
            self.current = self.next_line()?;
            let Some(line) = self.single_frames.get_mut(self.current) else {
                return self.long.next_turn(&self.limits);
            };
            let (ticket, waiting) = line.pop_first()?;
            if self.current == SMALL {
                self.forget_small(waiting);
            }
            if waiting.bytes <= self.limits.frame_bytes {
                return Some(waiting.key);
            }
            // Frames have shrunk since it came.
            self.long.queue(ticket, waiting, &self.limits);
        }
        None
    }

    /// The turn has written a frame with a body of `bytes`.
    #[inline]
    pub(super) fn end_turn(&mut self, bytes: usize) {
        self.ahead[self.current] += (HEADER_BYTES + bytes) as f64;
    }

    fn forget_small(&mut self, small: Waiting) {
        self.small_bytes -= HEADER_BYTES + small.bytes;
        self.small_ends -= usize::from(small.ends_its_call);
    }

    /// The line that is least ahead for its weight. It is level then, and the others catch up by
    /// as much as their weights give them in that time.
    #[inline]
    fn next_line(&mut self) -> Option<usize> {
        let lengths: [usize; LINES] =
            array::from_fn(|line| self.single_frames.get(line).map_or(self.long.len(), IdMap::len));
        let all: usize = lengths.iter().sum();
        let mut occupied = (0..LINES).filter(|&line| lengths[line] > 0);
        let first = occupied.next()?;
        if lengths[first] == all {
            self.ahead = [0.0; LINES];
            return Some(first);
        }

        // A frame from before the link was known to be slow must not cost its line many seconds.
        let most_ahead = (HEADER_BYTES + self.limits.frame_bytes) as f64;
        self.ahead = self.ahead.map(|ahead| ahead.min(most_ahead));

        let mut weights = lengths.map(|calls| calls.max(1) as f64);
        weights[SMALL] = all as f64;
        let others: f64 =
            (0..LONG).filter(|&line| lengths[line] > 0).map(|line| weights[line]).sum();
        let share = self.limits.least_share_of_long(self.long.unfinished());
        weights[LONG] = weights[LONG].max(others * share / (1.0 - share));

        let lead = |line: usize| self.ahead[line] / weights[line];
        let next =
            occupied.fold(first, |best, line| if lead(line) < lead(best) { line } else { best });
        let time = lead(next);
        for (ahead, weight) in self.ahead.iter_mut().zip(weights) {
            *ahead = (*ahead - time * weight).max(0.0);
        }
        Some(next)
    }
}
