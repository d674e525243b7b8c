//! Decides whose frame goes out next.
//!
//! A call that has something to send stands in one line, chosen by its priority and by the size of
//! its next message. It sends one frame when it reaches the front, and then goes to the back, so
//! that nothing new can overtake it for ever. The priorities share the link by their weights, and
//! the lines of each share its part:
//!
//! | line | weight | so that |
//! | --- | --- | --- |
//! | small messages | all the calls that wait | they have half the link if they want it |
//! | three sizes of single frames | the calls in the line | each call gets as many bytes as another |
//! | long messages | the same, but at least what [`Limits`] asks for | the receiver's arrival clock is met |

mod limits;
mod long;
mod shares;

use std::array;

pub(super) use self::limits::{Limits, Pace};
use self::long::LongMessages;
use self::shares::Shares;
use super::Key;
use super::framer::Outgoing;
use super::id_map::{Id, IdMap};
use crate::breaker::Priority;
use crate::frame::{HEADER_BYTES, MAX_CONTROL_BYTES};

/// The longest message of each line but the last two. Those in one line take equal turns, so their
/// sizes are kept within a factor of four.
const LINE_BYTES: [usize; 3] = [MAX_CONTROL_BYTES, 16 << 10, 64 << 10];

const SMALL: usize = 0;
const LONG: usize = LINE_BYTES.len() + 1;
const LINES: usize = LONG + 1;
const PRIORITIES: usize = Priority::ALL.len();

/// A call's place among those that wait for a turn. Lower tickets came first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TurnTicket(u64);

impl Id for TurnTicket {
    fn number(self) -> u64 {
        self.0
    }
}

/// A call in a line, and the whole length of the message that it is to send from.
#[derive(Clone, Copy, Debug)]
struct Waiting {
    key: Key,
    priority: Priority,
    bytes: usize,
    ends_its_call: bool,
}

#[derive(Debug, Default)]
pub(super) struct Scheduler {
    pub limits: Limits,
    /// How many NEEDs were queued since this was last taken.
    pub credit_waits: usize,
    last_ticket: u64,
    lines: [Lines; PRIORITIES],
    long: LongMessages,
    shares: Shares<PRIORITIES>,
    /// What the small messages take on the wire.
    small_bytes: usize,
    small_ends: usize,
    /// The priority and the line whose turn it is.
    current: (Priority, usize),
}

/// The lines of one priority. Its long messages are kept with all others, whose places they share.
#[derive(Debug, Default)]
struct Lines {
    single_frames: [IdMap<TurnTicket, Waiting>; LONG],
    /// How many calls are in them all, the line of long messages included.
    calls: usize,
    shares: Shares<LINES>,
}

impl Scheduler {
    /// Puts a call at the back of the line for its `next` message.
    #[inline]
    pub(super) fn push(&mut self, key: Key, priority: Priority, next: &Outgoing) -> TurnTicket {
        self.last_ticket += 1;
        let ticket = TurnTicket(self.last_ticket);
        let waiting =
            Waiting { key, priority, bytes: next.whole_bytes, ends_its_call: next.is_last };
        let lines = &mut self.lines[priority as usize];
        lines.calls += 1;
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
            lines.single_frames[line].insert(ticket, waiting);
        }
        ticket
    }

    pub(super) fn remove(&mut self, priority: Priority, ticket: TurnTicket) {
        let Lines { single_frames, calls, .. } = &mut self.lines[priority as usize];
        *calls -= 1;
        if let Some(small) = single_frames[SMALL].remove(ticket) {
            self.forget_small(small);
        } else if single_frames.iter_mut().all(|line| line.remove(ticket).is_none()) {
            self.long.remove(priority, ticket);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lines.iter().all(|lines| lines.calls == 0)
    }

    /// How many small messages wait that are the last of their calls, and about what they take.
    pub(super) fn small_ends(&self) -> (usize, usize) {
        let small: usize = self.lines.iter().map(|lines| lines.single_frames[SMALL].len()).sum();
        let mean_bytes = self.small_bytes / small.max(1);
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
            let (priority, line) = self.next_line()?;
            self.current = (priority, line);
            let lines = &mut self.lines[priority as usize];
            let Some(single_frames) = lines.single_frames.get_mut(line) else {
                lines.calls -= 1;
                return self.long.next_turn(priority, &self.limits);
            };
            let (ticket, waiting) = single_frames.pop_first()?;
            if waiting.bytes > self.limits.frame_bytes {
                // Frames have shrunk since it came.
                self.long.queue(ticket, waiting, &self.limits);
                continue;
            }
            lines.calls -= 1;
            if line == SMALL {
                self.forget_small(waiting);
            }
            return Some(waiting.key);
        }
        None
    }

    /// The turn has written a frame with a body of `bytes`.
    #[inline]
    pub(super) fn end_turn(&mut self, bytes: usize) {
        let (priority, line) = self.current;
        self.shares.add(priority as usize, HEADER_BYTES + bytes);
        self.lines[priority as usize].shares.add(line, HEADER_BYTES + bytes);
    }

    fn forget_small(&mut self, small: Waiting) {
        self.small_bytes -= HEADER_BYTES + small.bytes;
        self.small_ends -= usize::from(small.ends_its_call);
    }

    #[inline]
    fn next_line(&mut self) -> Option<(Priority, usize)> {
        let Self { limits, lines, long, shares, .. } = self;
        let calls: usize = lines.iter().map(|lines| lines.calls).sum();
        let normal = &mut lines[Priority::Normal as usize];
        if calls == normal.single_frames[SMALL].len() {
            // Most turns are among small calls alone, and there is nothing to weigh.
            (*shares, normal.shares) = Default::default();
            return (calls > 0).then_some((Priority::Normal, SMALL));
        }
        let lengths_of = |priority: Priority| -> [usize; LINES] {
            let Lines { single_frames, calls, .. } = &lines[priority as usize];
            if *calls == 0 {
                return [0; LINES];
            }
            let ready_long = long.ready(priority, limits);
            array::from_fn(|line| single_frames.get(line).map_or(ready_long, IdMap::len))
        };
        let lengths = Priority::ALL.map(lengths_of);
        let calls = lengths.map(|lengths| lengths.iter().sum());
        let unfinished = || Priority::ALL.map(|priority| long.unfinished(priority));
        let parts = || limits.parts_of_link(calls.map(|calls| calls > 0), unfinished());
        let most_ahead = HEADER_BYTES + limits.frame_bytes;

        let index = shares.next(calls, most_ahead, parts)?;
        let line = lines[index].shares.next(lengths[index], most_ahead, || {
            let share = limits.least_share_of_long(unfinished()[index], parts()[index]);
            line_weights(lengths[index], share)
        })?;
        Some((Priority::ALL[index], line))
    }
}

fn line_weights(lengths: [usize; LINES], least_share_of_long: f64) -> [f64; LINES] {
    let mut weights = lengths.map(|calls| calls.max(1) as f64);
    weights[SMALL] = lengths.iter().sum::<usize>() as f64;
    let others: f64 = (0..LONG).filter(|&line| lengths[line] > 0).map(|line| weights[line]).sum();
    weights[LONG] = weights[LONG].max(others * least_share_of_long / (1.0 - least_share_of_long));
    weights
}
