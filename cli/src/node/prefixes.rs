//! Builds a query's phrases that end in a prefix, such as `"red w"*`, and limits how many words
//! their prefixes stand for.

use std::collections::HashSet;

use shardwire::{Code, Failure};
use tantivy::schema::Field;
use tantivy::{Searcher, Term};

use super::index_failure;
use super::prefix_phrase::{PrefixPhrase, visit_endings};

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

    /// `text` has at least two words, which Tantivy's parser has checked.
    pub fn phrase(&mut self, field: Field, text: &str) -> Result<PrefixPhrase, Failure> {
        let mut words = self.split(field, text).map_err(index_failure)?;
        let (prefix_position, prefix) = words.pop().expect("the phrase has words");
        let count = self.count_words(&prefix).map_err(index_failure)?;
        self.words_left = self.words_left.checked_sub(count).ok_or_else(|| {
            let prefix = String::from_utf8_lossy(prefix.serialized_value_bytes());
            let message = format!(
                "the query's prefixes stand for more than {MAX_WORDS} words of a shard; make \
                 {prefix:?} longer, or use fewer prefixes"
            );
            Failure::permanent(Code::INVALID_REQUEST, message)
        })?;
        Ok(PrefixPhrase { words, prefix, prefix_position })
    }

    /// Gives each word with its position. A word that the tokenizer drops leaves a gap.
    fn split(&self, field: Field, text: &str) -> tantivy::Result<Vec<(usize, Term)>> {
        let mut tokenizer = self.snapshot.index().tokenizer_for_field(field)?;
        let mut words = Vec::new();
        tokenizer.token_stream(text).process(&mut |token| {
            words.push((token.position, Term::from_field_text(field, &token.text)));
        });
        Ok(words)
    }

    /// A word counts once however many segments have it. Counting stops just above the limit.
    fn count_words(&self, prefix: &Term) -> tantivy::Result<usize> {
        let mut found = HashSet::new();
        for segment in self.snapshot.segment_readers() {
            visit_endings(&*segment.inverted_index(prefix.field())?, prefix, |word, _| {
                found.insert(word.to_vec());
                Ok(found.len() <= self.words_left)
            })?;
        }
        Ok(found.len())
    }
}
