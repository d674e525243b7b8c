//! Scores documents so that the result does not depend on the segment that holds them.
//!
//! Tantivy rewrites a query for each segment. It drops a part that matches the whole segment, score
//! and all, and adds the others in the order of their cost there, which changes the rounding. So it
//! only finds the matches, and scores single words, phrases and ranges. The sums are made here.

use tantivy::query::{EnableScoring, Occur, Query, Scorer, Weight};
use tantivy::{DocId, Score, SegmentReader};

/// A query's shape, whose leaves are first queries, then weights, and then a segment's scorers.
pub enum Tree<Leaf> {
    Leaf(Leaf),
    Boost(Box<Self>, Score),
    Clause(Vec<(Occur, Self)>),
}

impl<Leaf> Tree<Leaf> {
    fn map<New>(
        &self,
        change: &impl Fn(&Leaf) -> tantivy::Result<New>,
    ) -> tantivy::Result<Tree<New>> {
        Ok(match self {
            Self::Leaf(leaf) => Tree::Leaf(change(leaf)?),
            Self::Boost(inner, boost) => Tree::Boost(Box::new(inner.map(change)?), *boost),
            Self::Clause(parts) => {
                let parts = parts.iter().map(|(occur, part)| Ok((*occur, part.map(change)?)));
                Tree::Clause(parts.collect::<tantivy::Result<_>>()?)
            }
        })
    }
}

impl Tree<Box<dyn Query>> {
    pub fn weights(&self, scoring: EnableScoring<'_>) -> tantivy::Result<Tree<Box<dyn Weight>>> {
        self.map(&|query| query.weight(scoring))
    }
}

impl Tree<Box<dyn Weight>> {
    pub fn scorers(&self, segment: &SegmentReader) -> tantivy::Result<Tree<Box<dyn Scorer>>> {
        self.map(&|weight| weight.scorer(segment, 1.0))
    }
}

impl Tree<Box<dyn Scorer>> {
    /// `None` if the document does not match. Documents must be given in ascending order.
    pub fn score(&mut self, doc: DocId) -> Option<Score> {
        match self {
            Self::Leaf(scorer) => {
                if scorer.doc() < doc {
                    scorer.seek(doc);
                }
                (scorer.doc() == doc).then(|| scorer.score())
            }
            Self::Boost(inner, boost) => inner.score(doc).map(|score| score * *boost),
            Self::Clause(parts) => {
                let mut sum = None;
                for (occur, part) in parts {
                    match (occur, part.score(doc)) {
                        (Occur::Must, None) | (Occur::MustNot, Some(_)) => return None,
                        (_, Some(score)) => sum = Some(sum.unwrap_or(0.0) + score),
                        (_, None) => {}
                    }
                }
                sum
            }
        }
    }
}
