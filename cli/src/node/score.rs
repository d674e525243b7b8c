//! Scores documents so that the result does not depend on the segment that holds them.
//!
//! Tantivy rewrites a query for each segment. It drops a part that matches the whole segment, score
//! and all, and adds the others in the order of their cost there, which changes the rounding. So it
//! only finds the matches, and scores single words, phrases and ranges. The sums are made here.

use tantivy::query::{BooleanQuery, EnableScoring, Occur, Query, Scorer, Weight};
use tantivy::{DocId, Score, SegmentReader};

/// A query's shape, whose leaves are first queries, then weights, and then a segment's scorers.
pub enum ScoreTree<Leaf> {
    Leaf(Leaf),
    Boost(Box<Self>, Score),
    Clause(Vec<(Occur, Self)>),
}

impl<Leaf> ScoreTree<Leaf> {
    fn map<New>(
        &self,
        change: &impl Fn(&Leaf) -> tantivy::Result<New>,
    ) -> tantivy::Result<ScoreTree<New>> {
        Ok(match self {
            Self::Leaf(leaf) => ScoreTree::Leaf(change(leaf)?),
            Self::Boost(inner, boost) => ScoreTree::Boost(Box::new(inner.map(change)?), *boost),
            Self::Clause(parts) => {
                let parts = parts.iter().map(|(occur, part)| Ok((*occur, part.map(change)?)));
                ScoreTree::Clause(parts.collect::<tantivy::Result<_>>()?)
            }
        })
    }
}

impl ScoreTree<Box<dyn Query>> {
    /// The query that finds the tree's matches. Its scores are not used, so it has no boosts.
    pub fn matches(&self) -> Box<dyn Query> {
        match self {
            Self::Leaf(query) => query.box_clone(),
            Self::Boost(inner, _) => inner.matches(),
            Self::Clause(parts) => {
                let parts = parts.iter().map(|(occur, part)| (*occur, part.matches()));
                Box::new(BooleanQuery::new(parts.collect()))
            }
        }
    }

    pub fn weights(
        &self,
        scoring: EnableScoring<'_>,
    ) -> tantivy::Result<ScoreTree<Box<dyn Weight>>> {
        self.map(&|query| query.weight(scoring))
    }
}

impl ScoreTree<Box<dyn Weight>> {
    pub fn scorers(&self, segment: &SegmentReader) -> tantivy::Result<ScoreTree<Box<dyn Scorer>>> {
        self.map(&|weight| weight.scorer(segment, 1.0))
    }
}

impl ScoreTree<Box<dyn Scorer>> {
    /// Gives the index and the score of each of `docs` that matches. Documents must ascend, also
    /// from call to call. With many at once, a part costs little for those that it does not match.
    pub fn score(&mut self, docs: &[DocId], found: &mut dyn FnMut(usize, Score)) {
        match self {
            Self::Leaf(scorer) => {
                let mut at = 0;
                while let Some(&doc) = docs.get(at) {
                    let next = if scorer.doc() < doc { scorer.seek(doc) } else { scorer.doc() };
                    if next == doc {
                        found(at, scorer.score());
                    }
                    at += 1 + docs[at + 1..].partition_point(|&later| later < next);
                }
            }
            Self::Boost(inner, boost) => {
                inner.score(docs, &mut |at, score| found(at, score * *boost))
            }
            Self::Clause(parts) => {
                let mut sums = vec![Sum::default(); docs.len()];
                for (occur, part) in parts.iter_mut() {
                    part.score(docs, &mut |at, score| sums[at].add(*occur, score));
                }
                let musts = parts.iter().filter(|(occur, _)| *occur == Occur::Must).count();
                for (at, sum) in sums.into_iter().enumerate() {
                    if let Some(score) =
                        sum.score.filter(|_| sum.musts == musts && !sum.is_excluded)
                    {
                        found(at, score);
                    }
                }
            }
        }
    }
}

/// What the parts of a clause have found of one document.
#[derive(Clone, Default)]
struct Sum {
    score: Option<Score>,
    musts: usize,
    is_excluded: bool,
}

impl Sum {
    fn add(&mut self, occur: Occur, score: Score) {
        self.score = Some(self.score.unwrap_or(0.0) + score);
        self.musts += usize::from(occur == Occur::Must);
        self.is_excluded |= occur == Occur::MustNot;
    }
}
