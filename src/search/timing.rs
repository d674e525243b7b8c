//! How a search divides its timeout. The coordinator and the data node go by the same fractions.

use std::time::Duration;

/// How long one step may take before the search stops counting on it. A third leaves time for
/// another copy or a second round, and for one more try if that fails too.
pub(super) fn overdue_after(timeout: Duration) -> Duration {
    timeout / 3
}
