//! How a search divides its timeout. The coordinator and the data node go by the same fractions.

use std::time::Duration;

/// How long one step may take before the search stops counting on it. A third leaves time for
/// another copy or a second round, and for one more try if that fails too.
pub(super) fn overdue_after(timeout: Duration) -> Duration {
    timeout / 3
}

/// The least time that must be left for a search to start over in one round.
pub(super) fn time_to_start_over(timeout: Duration) -> Duration {
    timeout / 5
}

/// How long a partial search with a failed second round waits for its other answers. The quarter
/// that remains is more than [`time_to_start_over`], so the search can still do that.
pub(super) fn start_over_by(timeout: Duration) -> Duration {
    timeout / 4 * 3
}
