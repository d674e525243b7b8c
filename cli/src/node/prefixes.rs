//! Makes a phrase that ends in a prefix, such as `"red w"*`, find every match.
//!
//! Tantivy tries only a set number of each segment's words for the prefix, and allocates room for
//! that many. So the words are counted first.

use std::collections::HashSet;

use shardwire::{Code, Failure};
use tantivy::Searcher;
use tantivy::query::PhrasePrefixQuery;
use tantivy::schema::Field;

use super::index_failure;

/// How many of a shard's words the prefixes of one query may stand for together. Each takes a few
/// KiB while the query runs.
const MAX_WORDS: usize = 65_536;

/// The prefixes of one query on one shard.
pub struct Prefixes<'a> {
    snapshot: &'a Searcher,
    words_left: usize,
}

impl<'a> Prefixes<'a> {
    pub fn new(snapshot: &'a Searcher) -> Self {
        Self { snapshot, words_left: MAX_WORDS }
    }

    /// Lets `query`, which was built from `phrase`, try all the words that have its prefix.
    pub fn widen(&mut self, query: &mut PhrasePrefixQuery, phrase: &str) -> Result<(), Failure> {
        let prefix = self.last_word(query.field(), phrase).map_err(index_failure)?;
        let words = self.count_words(query.field(), &prefix).map_err(index_failure)?;
        self.words_left = self.words_left.checked_sub(words).ok_or_else(|| {
            let message = format!(
                "the query's prefixes stand for more than {MAX_WORDS} words of a shard; make \
                 {prefix:?} longer, or use fewer prefixes"
            );
            Failure::permanent(Code::INVALID_REQUEST, message)
        })?;
        query.set_max_expansions(words as u32);
        Ok(())
    }

    fn last_word(&self, field: Field, phrase: &str) -> tantivy::Result<String> {
        let mut tokenizer = self.snapshot.index().tokenizer_for_field(field)?;
        let mut last = String::new();
        tokenizer.token_stream(phrase).process(&mut |token| last.clone_from(&token.text));
        Ok(last)
    }

    /// A word counts once however many segments have it. Counting stops just above the limit.
    fn count_words(&self, field: Field, prefix: &str) -> tantivy::Result<usize> {
        let mut found = HashSet::new();
        for segment in self.snapshot.segment_readers() {
            let index = segment.inverted_index(field)?;
            let mut words = index.terms().range().ge(prefix).into_stream()?;
            while found.len() <= self.words_left
                && words.advance()
                && words.key().starts_with(prefix.as_bytes())
            {
                found.insert(words.key().to_vec());
            }
        }
        Ok(found.len())
    }
}
