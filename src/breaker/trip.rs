//! A budget's refusal, with its numbers.

use std::fmt;
use std::sync::Arc;

use crate::util::size;

/// A budget had no room for a reservation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trip {
    pub(super) budget: Arc<str>,
    pub(super) wanted: usize,
    pub(super) used: usize,
    pub(super) limit: usize,
    /// What this kind of traffic could have had: now, or at best if the trip is permanent.
    pub(super) room: usize,
    pub(super) temporary: bool,
}

impl Trip {
    /// The name of the budget that lacked room.
    pub fn budget(&self) -> &str {
        &self.budget
    }

    /// The bytes that were asked for.
    pub fn wanted(&self) -> usize {
        self.wanted
    }

    /// The bytes that the budget held at the time.
    pub fn used(&self) -> usize {
        self.used
    }

    /// The budget's limit, in bytes.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Whether the same bytes would fit once other work has ended.
    pub fn is_temporary(&self) -> bool {
        self.temporary
    }

    /// A refusal by a limit that no [`Breaker`](super::Breaker) keeps.
    pub(crate) fn temporary(
        budget: &str,
        wanted: usize,
        used: usize,
        limit: usize,
        room: usize,
    ) -> Self {
        Self { budget: budget.into(), wanted, used, limit, room, temporary: true }
    }

    /// What the refused bytes would have exceeded: the limit, or else the lower mark that holds for
    /// their kind of traffic.
    pub(crate) fn allowed(&self) -> usize {
        let beside = if self.temporary { self.used } else { 0 };
        if self.wanted.saturating_add(beside) > self.limit {
            self.limit
        } else {
            beside + self.room
        }
    }

    /// Says what needed the bytes, what was there, and what to do.
    pub(crate) fn describe(&self, what: impl fmt::Display) -> String {
        let (budget, limit) = (&self.budget, size(self.limit));
        let [mut wanted, mut room] = [self.wanted, self.room].map(|bytes| size(bytes).to_string());
        if wanted == room {
            [wanted, room] = [self.wanted, self.room].map(|bytes| format!("{bytes} bytes"));
        }
        if self.temporary {
            format!(
                "{what} needs {wanted}, but budget {budget:?} has {room} free for it, with {} of \
                 {limit} in use; retry later, raise the budget, or keep less: a `Bytes` field holds \
                 its whole message unless it is copied with `wire::detach`",
                size(self.used)
            )
        } else {
            format!(
                "{what} needs {wanted}, but budget {budget:?} of {limit} can never give it more \
                 than {room}; move the data in smaller parts, or raise the budget"
            )
        }
    }
}

impl fmt::Display for Trip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe("a reservation"))
    }
}

impl std::error::Error for Trip {}
