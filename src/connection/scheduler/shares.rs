//! Divides a link's bytes among a few rivals by their weights.

/// How many bytes each rival is ahead of its share.
#[derive(Debug)]
pub(super) struct Shares<const RIVALS: usize> {
    ahead: [f64; RIVALS],
}

impl<const RIVALS: usize> Default for Shares<RIVALS> {
    fn default() -> Self {
        Self { ahead: [0.0; RIVALS] }
    }
}

impl<const RIVALS: usize> Shares<RIVALS> {
    /// Picks, of the rivals that have anything `waiting`, the one that is least ahead for its
    /// weight. Its lead becomes zero, and those of the others shrink in proportion to their
    /// weights.
    ///
    /// No lead counts as more than `most_ahead`, so that a frame from before the link was known to
    /// be slow does not cost its sender many seconds.
    #[inline]
    pub(super) fn next(
        &mut self,
        waiting: [usize; RIVALS],
        most_ahead: usize,
        weights: impl FnOnce() -> [f64; RIVALS],
    ) -> Option<usize> {
        let mut occupied = (0..RIVALS).filter(|&rival| waiting[rival] > 0);
        let first = occupied.next()?;
        if waiting[first] == waiting.iter().sum::<usize>() {
            *self = Self::default();
            return Some(first);
        }
        self.ahead = self.ahead.map(|ahead| ahead.min(most_ahead as f64));
        let weights = weights();
        let lead = |rival: usize| self.ahead[rival] / weights[rival];
        let next =
            occupied.fold(first, |best, rival| if lead(rival) < lead(best) { rival } else { best });
        let time = lead(next);
        for (ahead, weight) in self.ahead.iter_mut().zip(weights) {
            *ahead = (*ahead - time * weight).max(0.0);
        }
        Some(next)
    }

    #[inline]
    pub(super) fn add(&mut self, rival: usize, bytes: usize) {
        self.ahead[rival] += bytes as f64;
    }
}
