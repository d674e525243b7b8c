//! The few helpers that every layer needs.

use std::fmt::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Locks a mutex whether or not a thread panicked with it. These locks are also taken in
/// destructors, where a second panic would abort the process.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `now + duration`, for durations that a peer or a user chose and that could overflow the clock.
pub(crate) fn after(now: Instant, duration: Duration) -> Instant {
    const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
    now + duration.min(TEN_YEARS)
}

/// Whole milliseconds, rounded up so that a peer never gives up before the sender does.
pub(crate) fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX)
}

/// A number from the wire as a size. One that this platform cannot hold exceeds every limit.
#[inline]
pub(crate) fn saturating_usize(number: u64) -> usize {
    usize::try_from(number).unwrap_or(usize::MAX)
}

/// A size as people read it, such as `3.1 MiB`.
pub(crate) fn size(bytes: usize) -> impl fmt::Display {
    bytesize::ByteSize(bytes as u64).display().iec()
}

/// As much of `text` as fits in `bytes`, without ever holding the rest.
#[cfg(feature = "json")]
pub(crate) fn start_of(text: impl fmt::Display, bytes: usize) -> String {
    let mut buffer = vec![0; bytes];
    let mut unwritten = &mut buffer[..];
    // Writing fails when the buffer is full, and keeps what has fitted.
    std::io::Write::write_fmt(&mut unwritten, format_args!("{text}")).ok();
    let written = bytes - unwritten.len();
    String::from_utf8_lossy(&buffer[..written]).into_owned()
}

/// Prints a peer's text on one line, with nothing that a terminal would act on.
pub(crate) struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            // Line separators, and the characters that reorder text.
            '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => c.escape_default().fmt(f),
            _ if c.is_control() => c.escape_default().fmt(f),
            _ => f.write_char(c),
        })
    }
}

/// Whether a handler for `prefix` answers to `name`. None stands in for a built-in action, since
/// callers rely on being told that a node lacks one.
pub(crate) fn prefix_covers(prefix: &str, name: &[u8]) -> bool {
    name.starts_with(prefix.as_bytes()) && !name.starts_with(b"shardwire/")
}
