//! A cursor as `search` prints and takes it. It knows the order that it is a place in, because in any
//! other it would give wrong hits without an error.

use std::fmt;
use std::str::FromStr;

use shardwire::search::{Cursor, CursorError};

use crate::arguments::Search;

/// The library's text, and then the checksum of the order in this many hex digits.
const ORDER_DIGITS: usize = 8;

#[derive(Clone)]
pub struct Bookmark {
    cursor: Cursor,
    order: String,
}

impl Bookmark {
    pub fn new(cursor: Cursor, search: &Search) -> Self {
        Self { cursor, order: order_of(search) }
    }

    /// `None` if `search` has another order.
    pub fn cursor_for(&self, search: &Search) -> Option<&Cursor> {
        self.order.eq_ignore_ascii_case(&order_of(search)).then_some(&self.cursor)
    }
}

/// Users store cursors, so this never changes for options that exist.
fn order_of(search: &Search) -> String {
    let mut order = crc32fast::Hasher::new();
    for field in &search.sort {
        order.update(field.name.as_bytes());
        order.update(if field.descending { b":desc," } else { b":asc," });
    }
    if !search.also.is_empty() {
        order.update(format!("{} lists of {}", search.also.len() + 1, search.window).as_bytes());
    }
    format!("{:0ORDER_DIGITS$x}", order.finalize())
}

impl fmt::Display for Bookmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.cursor, self.order)
    }
}

impl FromStr for Bookmark {
    type Err = CursorError;

    fn from_str(text: &str) -> Result<Self, CursorError> {
        let text = text.trim();
        let parts = text.split_at_checked(text.len().saturating_sub(ORDER_DIGITS));
        let (cursor, order) = parts.unwrap_or_default();
        Ok(Self { cursor: cursor.parse()?, order: order.to_owned() })
    }
}
