//! Finds a phrase that ends in a prefix, such as `"the red w"*`.
//!
//! Tantivy's own query tries every word with the prefix on every document, and overlooks the gap
//! that a dropped word leaves before the prefix. So Tantivy only finds and scores the whole words,
//! `the red`, and this keeps the documents in which a word with the prefix is at its place.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tantivy::postings::{Postings, SegmentPostings, TermInfo};
use tantivy::query::{
    ConstScoreQuery, EmptyScorer, EnableScoring, Explanation, PhraseQuery, Query, Scorer,
    TermQuery, Weight,
};
use tantivy::schema::IndexRecordOption::{Basic, WithFreqsAndPositions};
use tantivy::{
    DocId, DocSet, InvertedIndexReader, Score, SegmentReader, TERMINATED, TantivyError, Term,
};

/// The score of a phrase with one whole word. It is what Tantivy's own query gives.
const ONE_WORD_SCORE: Score = 1.0;

#[derive(Clone, Debug)]
pub struct PrefixPhrase {
    /// The whole words and their positions. There is at least one.
    pub words: Vec<(usize, Term)>,
    pub prefix: Term,
    pub prefix_position: usize,
}

/// Visits each of a segment's words that has `prefix`, for as long as `visit` returns `true`.
pub fn visit_endings(
    index: &InvertedIndexReader,
    prefix: &Term,
    mut visit: impl FnMut(&[u8], &TermInfo) -> tantivy::Result<bool>,
) -> tantivy::Result<()> {
    let prefix = prefix.serialized_value_bytes();
    let mut words = index.terms().range().ge(prefix).into_stream()?;
    while words.advance() && words.key().starts_with(prefix) {
        if !visit(words.key(), words.value())? {
            break;
        }
    }
    Ok(())
}

impl Query for PrefixPhrase {
    fn weight(&self, scoring: EnableScoring<'_>) -> tantivy::Result<Box<dyn Weight>> {
        let start = match &self.words[..] {
            [(_, word)] => {
                let word = Box::new(TermQuery::new(word.clone(), Basic));
                ConstScoreQuery::new(word, ONE_WORD_SCORE).weight(scoring)?
            }
            words => PhraseQuery::new_with_offset(words.to_vec()).weight(scoring)?,
        };
        Ok(Box::new(PhraseWeight { phrase: self.clone(), start }))
    }
}

struct PhraseWeight {
    phrase: PrefixPhrase,
    /// Finds and scores the whole words.
    start: Box<dyn Weight>,
}

impl Weight for PhraseWeight {
    fn scorer(&self, segment: &SegmentReader, boost: Score) -> tantivy::Result<Box<dyn Scorer>> {
        let index = segment.inverted_index(self.phrase.prefix.field())?;
        let mut words = Vec::new();
        for (position, word) in &self.phrase.words {
            let Some(postings) = index.read_postings(word, WithFreqsAndPositions)? else {
                return Ok(Box::new(EmptyScorer));
            };
            let distance = (self.phrase.prefix_position - position) as u32;
            words.push(WholeWord { postings, distance, places: Vec::new() });
        }
        let mut endings = Vec::new();
        visit_endings(&index, &self.phrase.prefix, |_, info| {
            endings.push(index.read_postings_from_terminfo(info, WithFreqsAndPositions)?);
            Ok(true)
        })?;
        let queue = endings.iter().enumerate().map(|(at, ending)| Reverse((ending.doc(), at)));
        let mut matches = Matches {
            start: self.start.scorer(segment, boost)?,
            words,
            queue: queue.collect(),
            endings,
            positions: Vec::new(),
        };
        matches.stop_at_a_match();
        Ok(Box::new(matches))
    }

    fn explain(&self, _: &SegmentReader, _: DocId) -> tantivy::Result<Explanation> {
        Err(TantivyError::InvalidArgument("the node does not explain scores".to_owned()))
    }
}

/// The phrase's matches in one segment.
struct Matches {
    start: Box<dyn Scorer>,
    words: Vec<WholeWord>,
    /// One for each word that has the prefix.
    endings: Vec<SegmentPostings>,
    /// Each ending's next document and its index, with the least document first. A document thus
    /// costs nothing for the endings that are already beyond it.
    queue: BinaryHeap<Reverse<(DocId, usize)>>,
    /// Room for an ending's positions in one document.
    positions: Vec<u32>,
}

struct WholeWord {
    postings: SegmentPostings,
    /// How many positions it stands before the prefix.
    distance: u32,
    /// The positions of the current document at which this word allows an ending, in order.
    places: Vec<u32>,
}

impl Matches {
    /// Moves on to the first match, which may be the current document.
    fn stop_at_a_match(&mut self) -> DocId {
        while self.doc() != TERMINATED && !self.has_ending(self.doc()) {
            self.start.advance();
        }
        self.doc()
    }

    /// Whether `doc`, which has the whole words, has an ending at its place after them.
    fn has_ending(&mut self, doc: DocId) -> bool {
        for word in &mut self.words {
            word.postings.seek(doc);
            word.postings.positions_with_offset(word.distance, &mut word.places);
        }
        let is_allowed = |at| self.words.iter().all(|word| word.places.binary_search(&at).is_ok());
        while let Some(mut first) = self.queue.peek_mut() {
            let Reverse((next, at)) = *first;
            if next > doc {
                break;
            }
            let ending = &mut self.endings[at];
            if next < doc {
                ending.seek(doc);
            } else {
                ending.positions(&mut self.positions);
                if self.positions.iter().copied().any(is_allowed) {
                    return true;
                }
                ending.advance();
            }
            *first = Reverse((ending.doc(), at));
        }
        false
    }
}

impl DocSet for Matches {
    fn advance(&mut self) -> DocId {
        self.start.advance();
        self.stop_at_a_match()
    }

    fn seek(&mut self, target: DocId) -> DocId {
        if target <= self.doc() {
            return self.doc();
        }
        self.start.seek(target);
        self.stop_at_a_match()
    }

    fn doc(&self) -> DocId {
        self.start.doc()
    }

    fn size_hint(&self) -> u32 {
        self.start.size_hint()
    }
}

impl Scorer for Matches {
    fn score(&mut self) -> Score {
        self.start.score()
    }
}
