//! Printing for people: text stays text, and a closed pipe is no error.

use std::fmt::{self, Display};
use std::io::{self, Write};

use bytesize::ByteSize;

/// How many shards a message names.
pub const MAX_LISTED_SHARDS: usize = 16;

/// Escapes what a terminal would act on: control characters, and those that reorder text.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

pub fn size(bytes: impl TryInto<u64>) -> impl Display {
    ByteSize(bytes.try_into().unwrap_or(u64::MAX)).display().iec()
}

/// Names the first few shards, and counts the others.
pub fn shards(numbers: &[u32]) -> String {
    let named = numbers.iter().take(MAX_LISTED_SHARDS).map(|number| format!("shard {number}"));
    let named = Vec::from_iter(named).join(", ");
    match numbers.len().saturating_sub(MAX_LISTED_SHARDS) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// Writes one line to standard output, and flushes it.
pub fn line(text: impl Display) -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "{text}")?;
    out.flush()
}

/// Writes one line to standard error. If that is closed, there is nobody left to tell.
pub fn tell(level: &str, message: fmt::Arguments<'_>) {
    writeln!(io::stderr(), "{level}: {}", escape(&message.to_string())).ok();
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
