//! Printing: text stays text on a terminal, and a closed pipe is no error.

use std::fmt::{self, Display};
use std::io::{self, Write};

use bytesize::ByteSize;
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

/// How many shards a message names.
pub const MAX_LISTED_SHARDS: usize = 16;

/// Escapes what a terminal would act on.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if acts_on_a_terminal(c) {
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

/// Writes one line of JSON to standard output, and flushes it.
pub fn json_line(value: &impl Serialize) -> io::Result<()> {
    let mut out = io::stdout().lock();
    write_json_line(&mut out, value)?;
    out.flush()
}

/// Writes what a terminal would act on as `\uXXXX`, which leaves the JSON's value the same.
pub fn write_json_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    value.serialize(&mut Serializer::with_formatter(&mut *out, EscapingFormatter))?;
    writeln!(out)
}

/// Writes one line to standard error. If that is closed, there is nobody left to tell.
pub fn tell(level: &str, message: fmt::Arguments<'_>) {
    writeln!(io::stderr(), "{level}: {}", escape(&message.to_string())).ok();
}

/// Writes clap's message to standard error. It quotes arguments as they are, so it is escaped too.
pub fn tell_usage(error: &clap::Error) {
    let lines = Vec::from_iter(error.render().to_string().split('\n').map(escape));
    write!(io::stderr(), "{}", lines.join("\n")).ok();
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Whether `c` is a control character, or one that reorders text.
fn acts_on_a_terminal(c: char) -> bool {
    let is_direction_mark = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}');
    c.is_control()
        || is_direction_mark
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

struct EscapingFormatter;

impl Formatter for EscapingFormatter {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        fragment: &str,
    ) -> io::Result<()> {
        let mut rest = fragment;
        while let Some((at, c)) = rest.char_indices().find(|&(_, c)| acts_on_a_terminal(c)) {
            write!(out, "{}\\u{:04x}", &rest[..at], u32::from(c))?;
            rest = &rest[at + c.len_utf8()..];
        }
        out.write_all(rest.as_bytes())
    }
}
