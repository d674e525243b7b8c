//! Lists of shards and nodes for people to read, whose length has a bound.

use std::fmt;

use crate::ShardId;
use crate::util::Escaped;

const NAMED_ITEMS: usize = 8;
const ITEM_CHARS: usize = 100;

/// Prints as `a, b, c and 97 more`.
#[derive(Default)]
pub(super) struct Listing {
    named: Vec<String>,
    more: usize,
}

impl Listing {
    pub(super) fn of_shards<'a>(shards: impl Iterator<Item = &'a ShardId>) -> Self {
        let mut listing = Self::default();
        shards.for_each(|shard| listing.push_shard(shard));
        listing
    }

    pub(super) fn push_shard(&mut self, shard: &ShardId) {
        self.push(format_args!("shard {shard}"));
    }

    pub(super) fn push(&mut self, item: impl fmt::Display) {
        if self.named.len() == NAMED_ITEMS {
            self.more += 1;
            return;
        }
        let mut name = item.to_string();
        if let Some((end, _)) = name.char_indices().nth(ITEM_CHARS) {
            name.replace_range(end.., "…");
        }
        self.named.push(name);
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Escaped(&self.named.join(", ")).fmt(f)?;
        if self.more > 0 { write!(f, " and {} more", self.more) } else { Ok(()) }
    }
}
