//! Prints a search's hits and its summary.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Value, json};
use shardwire::breaker::Breaker;
use shardwire::search::{Cursor, Hit, Order, SearchResults, SortKeyError, SortKeyReader};

use crate::arguments::Search;
use crate::bookmark::Bookmark;
use crate::mapping::{FieldType, Mapping};
use crate::output::{MAX_LISTED_SHARDS, escape, size, write_json_line};
use crate::protocol::{Buckets, SCORE, TextQuery};

/// As much as a pipe holds on Linux, so that one write can fill it.
const OUTPUT_BUFFER_BYTES: usize = 64 << 10;

pub struct Printer<'a> {
    out: BufWriter<io::StdoutLock<'static>>,
    /// The order and the type of each value in a sort key. The score has no field type.
    sort: Vec<(Order, Option<FieldType>)>,
    search: &'a Search,
    summary: Summary,
}

/// What the pages so far add up to.
#[derive(Default)]
struct Summary {
    shown: usize,
    total: u64,
    /// The buckets of the first page. Like the total, they cover all matches.
    buckets: Option<Buckets>,
    missing: Vec<u32>,
    last: Option<Cursor>,
}

#[derive(Serialize)]
struct HitLine<'a> {
    id: &'a str,
    shard: Option<u32>,
    sort: &'a [Value],
    source: &'a str,
}

impl<'a> Printer<'a> {
    pub fn new(search: &'a Search, mapping: &Mapping) -> Result<Self, String> {
        let mut sort = Vec::new();
        for field in &search.sort {
            let kind = (field.name != SCORE).then(|| mapping.column(&field.name)).transpose()?;
            sort.push((field.order(), kind));
        }
        if !search.also.is_empty() {
            sort = vec![(Order::DESCENDING, Some(FieldType::F64))];
        }
        let out = BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, io::stdout().lock());
        Ok(Self { out, sort, search, summary: Summary::default() })
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    pub fn missing_count(&self) -> usize {
        self.summary.missing.len()
    }

    pub fn hit(&mut self, hit: &Hit, source: Option<&[u8]>) -> Result<()> {
        self.summary.shown += 1;
        let id = String::from_utf8_lossy(hit.doc());
        let source = source
            .with_context(|| format!("document {id} is gone from its snapshot; search again"))?;
        let (source, sort) = (String::from_utf8_lossy(source), self.sort_values(hit.sort_key())?);
        if self.search.json {
            let line =
                HitLine { id: &id, shard: hit.shard().to_u32(), sort: &sort, source: &source };
            return Ok(write_json_line(&mut self.out, &line)?);
        }
        let (rank, sort) = (self.search.from + self.summary.shown, Value::from(sort));
        let title = format!("{rank:>3}. {id}  shard {}  {sort}", hit.shard());
        Ok(writeln!(self.out, "{}\n     {}", escape(&title), escape(&source))?)
    }

    fn sort_values(&self, key: &[u8]) -> Result<Vec<Value>, SortKeyError> {
        let mut key = SortKeyReader::new(key);
        let values = self.sort.iter().map(|&(order, kind)| {
            Ok(match kind {
                // By way of its shortest decimal, so that 0.1 does not become 0.10000000149011612.
                None => {
                    key.f32(order)?.and_then(|score| score.to_string().parse::<f64>().ok()).into()
                }
                Some(FieldType::I64) => key.i64(order)?.into(),
                Some(FieldType::F64) => key.f64(order)?.into(),
                Some(_) => {
                    key.bytes(order)?.map(|text| String::from_utf8_lossy(&text).into_owned()).into()
                }
            })
        });
        values.collect()
    }

    /// The first `skipped` hits of the page were not printed.
    pub fn end_page(
        &mut self,
        results: SearchResults<TextQuery>,
        skipped: usize,
    ) -> io::Result<()> {
        let Summary { total, buckets, missing, last, .. } = &mut self.summary;
        *total = results.total().value();
        *missing = results.missing().iter().filter_map(|it| it.shard().to_u32()).collect();
        missing.sort_unstable();
        *last = results.hits().skip(skipped).next_back().map(|hit| hit.cursor()).or(last.take());
        buckets.get_or_insert_with(|| results.into_aggregation());
        self.flush()
    }

    pub fn finish(mut self, budget: &Breaker) -> io::Result<()> {
        self.print_summary(budget)?;
        self.flush()
    }

    fn print_summary(&mut self, budget: &Breaker) -> io::Result<()> {
        let Summary { shown, total, buckets, missing, last } = std::mem::take(&mut self.summary);
        let buckets = buckets.unwrap_or_default();
        if self.search.json {
            let mut summary =
                json!({ "total": total, "peak_bytes": budget.peak(), "buckets": buckets });
            if !missing.is_empty() {
                summary["missing_shards"] = missing.into();
            }
            if let Some(last) = last.filter(|_| self.search.collapse.is_none()) {
                summary["next"] = Bookmark::new(last, self.search).to_string().into();
            }
            return write_json_line(&mut self.out, &json!({ "summary": summary }));
        }
        let mut buckets: Vec<_> = buckets.iter().collect();
        buckets.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        for (value, count) in buckets {
            writeln!(self.out, "{count:>9}  {}", escape(value))?;
        }
        let without = match missing.len() {
            0 => String::new(),
            1..=MAX_LISTED_SHARDS => format!(", without shards {missing:?}"),
            count => format!(", without {count} shards"),
        };
        let (peak, limit) = (size(budget.peak()), size(budget.limit()));
        writeln!(
            self.out,
            "{shown} of {total} matches{without}; the budget's peak was {peak} of {limit}"
        )
    }
}
