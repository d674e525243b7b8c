//! How many of a page's items the sink is given at once.

use std::time::Duration;

/// A size that has come near the time limit grows only after this many answers.
const SLOW_ANSWERS: u32 = 8;

/// A batch that has found no room this many times in a row may never find any: a receiver cannot
/// always tell that what it builds from a request will not fit beside that request.
const REFUSALS_BEFORE_HALVING: u32 = 3;

/// The size is halved when a batch is too large, too slow or keeps being refused, and grows by a
/// quarter after each that is answered. So one large document or one slow moment does not hold back the rest of the job.
#[derive(Debug)]
pub(super) struct BatchSize {
    items: usize,
    /// How long the last batch that timed out had taken.
    time_limit: Duration,
    slow_answers: u32,
    refusals: u32,
}

impl BatchSize {
    pub(super) const WHOLE_PAGES: Self =
        Self { items: usize::MAX, time_limit: Duration::MAX, slow_answers: 0, refusals: 0 };

    pub(super) fn items(&self) -> usize {
        self.items
    }

    pub(super) fn was_too_large(&mut self, items: usize) {
        (self.items, self.refusals) = ((items / 2).max(1), 0);
    }

    pub(super) fn timed_out(&mut self, items: usize, took: Duration) {
        self.was_too_large(items);
        (self.time_limit, self.slow_answers) = (took, 0);
    }

    pub(super) fn was_refused(&mut self, items: usize) {
        self.refusals += 1;
        if self.refusals == REFUSALS_BEFORE_HALVING {
            self.was_too_large(items);
        }
    }

    pub(super) fn was_answered(&mut self, took: Duration) {
        self.refusals = 0;
        self.slow_answers += 1;
        if took <= self.time_limit / 2 || self.slow_answers == SLOW_ANSWERS {
            self.items = self.items.saturating_add(self.items.div_ceil(4));
            self.slow_answers = 0;
        }
    }
}
