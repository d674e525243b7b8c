//! Runs a query on one shard: its best hits, its exact total, and its buckets.
//!
//! Tantivy's own collectors break ties by document address, which merges change. This one breaks
//! them by id, so that pages fit together and copies of a shard agree.

use std::collections::{HashMap, HashSet};

use shardwire::search::{ShardQuery, ShardResult, SortKey, Total};
use shardwire::{CallContext, Code, Failure};
use tantivy::query::{EnableScoring, Scorer, Weight};
use tantivy::{
    DocId, DocSet, Searcher, SegmentReader, TERMINATED, TantivyError, f64_to_u64, u64_to_f64,
    u64_to_i64,
};

use super::after::SegmentCursor;
use super::candidate::{Candidate, SortValue, oriented};
use super::query::ParsedQuery;
use super::score::ScoreTree;
use super::shard::ID;
use super::values::{FieldValues, Keywords};
use super::{index_failure, still_wanted};
use crate::mapping::{FieldType, Mapping};
use crate::protocol::{Buckets, MAX_SORT_FIELDS, SCORE, SortField, TextQuery};

/// How many matches are scored at once, and between two looks at whether the search is still wanted.
const BATCH_DOCS: usize = 256;

/// Fewer candidates than this are not cut to the best, so that a small page is not cut at every
/// batch.
const MIN_CANDIDATES_TO_CUT: usize = 1024;

/// Runs one query for each list. The total and the buckets are those of the `first`.
pub fn run(
    snapshot: &Searcher,
    first: &ParsedQuery,
    others: &[ParsedQuery],
    mapping: &Mapping,
    request: &ShardQuery<TextQuery>,
) -> Result<ShardResult<TextQuery, Searcher>, Failure> {
    if request.lists() != others.len() + 1 {
        return Err(Failure::permanent(Code::INVALID_REQUEST, "each list needs one query"));
    }
    let segments = scan(snapshot, first, mapping, request, request.query().count_by.as_deref())?;
    let total = Total::exact(segments.iter().map(|segment| segment.total).sum());
    let mut result = ShardResult::new(request, total);
    let mut buckets = Buckets::new();
    for segment in segments {
        segment.push_hits(&mut result)?;
        segment.add_buckets(&mut buckets)?;
    }
    for (list, query) in (1..).zip(others) {
        result.select_list(list);
        for segment in scan(snapshot, query, mapping, request, None)? {
            segment.push_hits(&mut result)?;
        }
    }
    Ok(result.with_aggregation(buckets))
}

fn scan<'a>(
    snapshot: &Searcher,
    query: &ParsedQuery,
    mapping: &Mapping,
    request: &'a ShardQuery<TextQuery>,
    count_by: Option<&str>,
) -> Result<Vec<SegmentScan<'a>>, Failure> {
    let TextQuery { sort, collapse_by, .. } = request.query();
    let invalid = |message| Failure::permanent(Code::INVALID_REQUEST, message);
    if sort.len() > MAX_SORT_FIELDS {
        return Err(invalid(format!("a search can sort by {MAX_SORT_FIELDS} fields at most")));
    }
    let scoring = EnableScoring::enabled_from_searcher(snapshot);
    // Without scores, Tantivy lets the words of a phrase stand further apart than its slop allows.
    let matching =
        if query.has_slop { scoring } else { EnableScoring::disabled_from_searcher(snapshot) };
    let matches = query.matches.weight(matching);
    let needs_scores = request.top() > 0 && sort.iter().any(|field| field.name == SCORE);
    let weights = needs_scores.then(|| query.scores.weights(scoring));
    let (matches, weights) =
        (matches.map_err(cannot_run)?, weights.transpose().map_err(cannot_run)?);

    let mut segments = Vec::new();
    for reader in snapshot.segment_readers() {
        let open =
            |name: &str| FieldValues::open(reader, name, mapping.column(name).map_err(invalid)?);
        let columns =
            sort.iter().map(|field| (field.name != SCORE).then(|| open(&field.name)).transpose());
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        let ids = FieldValues::open(reader, ID, FieldType::Keyword)?;
        let after =
            request.after().map(|after| SegmentCursor::of_cursor(after, sort, &columns, &ids));
        let groups = collapse_by
            .as_deref()
            .filter(|_| request.is_collapsed())
            .map(|name| FieldValues::open(reader, name, mapping.groups(name).map_err(invalid)?));
        let mut segment = SegmentScan {
            sort,
            scorers: weights
                .as_ref()
                .map(|tree| tree.scorers(reader))
                .transpose()
                .map_err(index_failure)?,
            columns,
            ids,
            after: after.transpose()?,
            groups: groups.transpose()?,
            counted: count_by.map(open).transpose()?,
            best: Vec::new(),
            counts: HashMap::new(),
            total: 0,
        };
        segment.scan(reader, &*matches, request.top(), request.call())?;
        // The scorers of a prefix are large, so only one segment has them at a time.
        segment.scorers = None;
        segments.push(segment);
    }
    Ok(segments)
}

/// Blames the query only for what every copy would refuse, so that another copy is asked otherwise.
fn cannot_run(error: TantivyError) -> Failure {
    match error {
        TantivyError::SchemaError(_)
        | TantivyError::FieldNotFound(_)
        | TantivyError::InvalidArgument(_) => {
            Failure::permanent(Code::INVALID_REQUEST, format!("the query cannot be run: {error}"))
        }
        _ => index_failure(error),
    }
}

struct SegmentScan<'a> {
    sort: &'a [SortField],
    scorers: Option<ScoreTree<Box<dyn Scorer>>>,
    /// The column of each sort field, or `None` for the score.
    columns: Vec<Option<FieldValues>>,
    ids: FieldValues,
    after: Option<SegmentCursor>,
    /// Present if the search is collapsed.
    groups: Option<FieldValues>,
    counted: Option<FieldValues>,
    best: Vec<Candidate>,
    counts: HashMap<u64, u64>,
    total: u64,
}

impl SegmentScan<'_> {
    fn scan(
        &mut self,
        reader: &SegmentReader,
        weight: &dyn Weight,
        top: usize,
        call: &CallContext,
    ) -> Result<(), Failure> {
        let mut matches = weight.scorer(reader, 1.0).map_err(index_failure)?;
        let mut docs = Vec::with_capacity(BATCH_DOCS);
        while matches.doc() != TERMINATED {
            still_wanted(call)?;
            docs.clear();
            while matches.doc() != TERMINATED && docs.len() < BATCH_DOCS {
                docs.extend(Some(matches.doc()).filter(|&doc| !reader.is_deleted(doc)));
                matches.advance();
            }
            self.count(&docs);
            if top > 0 {
                self.add_candidates(&docs);
            }
            if self.best.len() >= top.saturating_mul(2).max(MIN_CANDIDATES_TO_CUT) {
                self.keep_best(top);
            }
        }
        self.keep_best(top);
        self.best.sort_unstable();
        Ok(())
    }

    fn count(&mut self, docs: &[DocId]) {
        self.total += docs.len() as u64;
        let Some(counted) = &self.counted else { return };
        let mut distinct = Vec::new();
        for &doc in docs {
            distinct.clear();
            distinct.extend(counted.of(doc));
            distinct.sort_unstable();
            distinct.dedup();
            distinct.iter().for_each(|&value| *self.counts.entry(value).or_default() += 1);
        }
    }

    fn add_candidates(&mut self, docs: &[DocId]) {
        let mut scores = [0.0; BATCH_DOCS];
        if let Some(tree) = &mut self.scorers {
            tree.score(docs, &mut |at, score| scores[at] = score);
        }
        for (&doc, score) in docs.iter().zip(scores) {
            let candidate = self.candidate(doc, score);
            if self.after.as_ref().is_none_or(|after| after.precedes(&candidate)) {
                self.best.push(candidate);
            }
        }
    }

    fn candidate(&self, doc: DocId, score: f32) -> Candidate {
        let mut values = [SortValue::default(); MAX_SORT_FIELDS];
        for ((field, column), value) in self.sort.iter().zip(&self.columns).zip(&mut values) {
            // Of several values, the one that ranks best counts.
            let best = match column {
                Some(column) => column.of(doc).map(|value| oriented(value, field)).min(),
                None => Some(oriented(f64_to_u64(score.into()), field)),
            };
            *value = SortValue::new(best);
        }
        Candidate { values, id: self.ids.of(doc).next().unwrap_or(0), doc }
    }

    fn keep_best(&mut self, top: usize) {
        if let Some(groups) = &self.groups {
            self.best.sort_unstable();
            let mut seen = HashSet::new();
            self.best.retain(|best| seen.len() < top && seen.insert(groups.of(best.doc).min()));
        } else if self.best.len() > top {
            self.best.select_nth_unstable(top);
            self.best.truncate(top);
        }
    }

    fn push_hits(&self, result: &mut ShardResult<TextQuery, Searcher>) -> Result<(), Failure> {
        let value = |candidate: &Candidate, at: usize| {
            candidate.values[at].get().map(|value| oriented(value, &self.sort[at]))
        };
        let ids = self.ids.terms(self.best.iter().map(|candidate| candidate.id))?;
        let terms = self.columns.iter().enumerate().map(|(at, column)| match column {
            Some(column) => {
                column.terms(self.best.iter().filter_map(|candidate| value(candidate, at)))
            }
            None => Ok(Keywords::default()),
        });
        let terms = terms.collect::<Result<Vec<_>, _>>()?;
        let group = |candidate: &Candidate| self.groups.as_ref()?.of(candidate.doc).min();
        let keywords = self.groups.as_ref().filter(|groups| groups.kind == FieldType::Keyword);
        let keywords =
            keywords.map(|groups| groups.terms(self.best.iter().filter_map(group))).transpose()?;
        let mut key = SortKey::new();
        for candidate in &self.best {
            key.clear();
            for (at, (field, column)) in self.sort.iter().zip(&self.columns).enumerate() {
                let (value, order) = (value(candidate, at), field.order());
                match column.as_ref().map(|column| column.kind) {
                    None => key.f32(value.map(|score| u64_to_f64(score) as f32), order),
                    Some(FieldType::I64) => key.i64(value.map(u64_to_i64), order),
                    Some(FieldType::F64) => key.f64(value.map(u64_to_f64), order),
                    Some(_) => key.bytes(value.map(|ordinal| terms[at].get(ordinal)), order),
                };
            }
            let number = group(candidate).map(|number| (number, number.to_be_bytes()));
            let group = number.as_ref().map(|(number, bytes)| {
                keywords.as_ref().map_or(&bytes[..], |keywords| keywords.get(*number))
            });
            result.push_in_group(group, &key, ids.get(candidate.id), []);
        }
        Ok(())
    }

    fn add_buckets(&self, buckets: &mut Buckets) -> Result<(), Failure> {
        let Some(counted) = &self.counted else { return Ok(()) };
        let terms = counted.terms(self.counts.keys().copied())?;
        for (&value, count) in &self.counts {
            let name = match counted.kind {
                FieldType::I64 => u64_to_i64(value).to_string(),
                FieldType::F64 => serde_json::Value::from(u64_to_f64(value)).to_string(),
                _ => String::from_utf8_lossy(terms.get(value)).into_owned(),
            };
            *buckets.entry(name).or_default() += count;
        }
        Ok(())
    }
}
