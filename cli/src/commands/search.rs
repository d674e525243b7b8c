//! `shardwire search`.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::{FutureExt, TryStreamExt};
use serde::Serialize;
use serde_json::{Value, json};
use shardwire::Client;
use shardwire::search::{
    self, Fetched, Router, SearchError, SearchResults, Shard, SortKeyError, SortKeyReader,
};

use crate::arguments::{Hedge, Search, wrong_usage};
use crate::cluster::{self, Layout};
use crate::mapping::FieldType;
use crate::output::{self, LISTED, escape, size};
use crate::protocol::{MAX_SORT_FIELDS, SCORE, SortField, TextQuery};
use crate::signals::{Interrupted, Signals};

/// How long an address may take to say which shards it holds, before the others do without it.
const ASK_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn run(search: Search) -> Result<()> {
    if search.sort.len() > MAX_SORT_FIELDS {
        wrong_usage(format_args!("--sort takes {MAX_SORT_FIELDS} fields at most"));
    }
    if search.query.trim().is_empty() {
        wrong_usage("the query is empty; '*' matches everything");
    }
    let client = cluster::client(&search.client)?;
    // A task of its own, because this thread may be stuck writing to a pipe that nobody reads.
    let (mut signals, interrupted) = (Signals::catch()?, client.clone());
    let interruption = tokio::spawn(async move {
        signals.next().await;
        interrupted.close().await;
        std::process::exit(130)
    });
    let result = search_with(&client, &search).await;
    let was_interrupted = client.closing().now_or_never().is_some();
    client.close().await;
    interruption.abort();
    if was_interrupted { Err(Interrupted.into()) } else { result }
}

pub async fn search_with(client: &Client, search: &Search) -> Result<()> {
    let layout = find_shards(client, search).await?;
    let column = |name: &str| layout.mapping.column(name).map_err(|message| anyhow!(message));
    let sort = search
        .sort
        .iter()
        .map(|field| Ok((field, (field.name != SCORE).then(|| column(&field.name)).transpose()?)));
    let mut printer = Printer {
        out: BufWriter::with_capacity(64 << 10, io::stdout().lock()),
        sort: sort.collect::<Result<_>>()?,
        search,
    };
    search.count_by.as_deref().map(column).transpose()?;

    let query = TextQuery {
        text: search.query.clone(),
        sort: search.sort.clone(),
        count_by: search.count_by.clone(),
        max_buckets: search.max_buckets,
    };
    let shards = (0u32..)
        .zip(&layout.copies)
        .map(|(shard, copies)| Shard::new(shard, copies.iter().map(|node| node.address())));
    let mut searching = search::Search::new(client, query, shards)
        .skip(search.from)
        .size(search.size)
        .allow_partial(search.allow_partial)
        .fail_fast(search.fail_fast)
        .timeout(search.timeout);
    if let Hedge::After(delay) = search.hedge_after {
        // A new router keeps the copies in their order, and one search cannot overload a cluster.
        searching = searching.router(&Router::new().hedge_after(delay).backup_share(f64::INFINITY));
    }
    let results = searching.await;
    if search.explain {
        let attempts = results.as_ref().map_or_else(SearchError::attempts, SearchResults::attempts);
        attempts.iter().for_each(|attempt| output::tell("attempt", format_args!("{attempt}")));
    }
    let results = results?;
    for missing in results.missing().iter().take(LISTED) {
        output::tell("warning", format_args!("the results are partial: {missing}"));
    }
    if let more @ 1.. = results.missing().len().saturating_sub(LISTED) {
        output::tell("warning", format_args!("{more} more shards are missing; --json lists all"));
    }

    let mut fetch = results.fetch(());
    if search.collect {
        fetch.collect().await?.iter().try_for_each(|fetched| printer.hit(fetched))?;
    } else {
        loop {
            let next = match fetch.try_next().now_or_never() {
                Some(next) => next,
                None => {
                    printer.out.flush()?;
                    fetch.try_next().await
                }
            };
            let Some(fetched) = next? else { break };
            printer.hit(&fetched)?;
        }
    }
    printer.summary(&results, client)?;
    Ok(printer.out.flush()?)
}

async fn find_shards(client: &Client, search: &Search) -> Result<Layout> {
    let timeout = search.timeout.min(ASK_TIMEOUT);
    let answers = match search.hedge_after {
        Hedge::After(delay) => {
            cluster::ask_until_covered(client, &search.nodes, timeout, delay).await
        }
        Hedge::Off => cluster::ask(client, &search.nodes, timeout).await,
    };
    let mut nodes = Vec::new();
    for answer in answers {
        match answer {
            Ok(node) => nodes.push(node),
            Err(failure) if search.nodes.len() == 1 => return Err(failure.into()),
            Err(failure) => output::tell("warning", format_args!("skipping a node: {failure}")),
        }
    }
    let layout = Layout::of(&nodes)?;
    if !search.allow_partial {
        layout.require_all().map_err(|failure| anyhow!("{failure}, or pass --allow-partial"))?;
    }
    Ok(layout)
}

struct Printer<'a> {
    out: BufWriter<io::StdoutLock<'static>>,
    /// The score has no type.
    sort: Vec<(&'a SortField, Option<FieldType>)>,
    search: &'a Search,
}

#[derive(Serialize)]
struct HitLine<'a> {
    id: &'a str,
    shard: Option<u32>,
    sort: &'a [Value],
    source: &'a str,
}

impl Printer<'_> {
    fn hit(&mut self, fetched: &Fetched) -> Result<()> {
        let hit = fetched.hit();
        let id = String::from_utf8_lossy(hit.doc());
        let source = fetched
            .source()
            .with_context(|| format!("document {id} is gone from its snapshot; search again"))?;
        let (source, sort) = (String::from_utf8_lossy(source), self.sort_values(hit.sort_key())?);
        if self.search.json {
            let line =
                HitLine { id: &id, shard: hit.shard().to_u32(), sort: &sort, source: &source };
            serde_json::to_writer(&mut self.out, &line).map_err(io::Error::from)?;
            return Ok(writeln!(self.out)?);
        }
        let (rank, sort) = (self.search.from + hit.index() + 1, Value::from(sort));
        let title = format!("{rank:>3}. {id}  shard {}  {sort}", hit.shard());
        Ok(writeln!(self.out, "{}\n     {}", escape(&title), escape(&source))?)
    }

    fn sort_values(&self, key: &[u8]) -> Result<Vec<Value>, SortKeyError> {
        let mut key = SortKeyReader::new(key);
        let values = self.sort.iter().map(|(field, kind)| {
            Ok(match kind {
                // By way of its shortest decimal, so that 0.1 does not become 0.10000000149011612.
                None => key
                    .f32(field.order())?
                    .and_then(|score| score.to_string().parse::<f64>().ok())
                    .into(),
                Some(FieldType::I64) => key.i64(field.order())?.into(),
                Some(FieldType::F64) => key.f64(field.order())?.into(),
                Some(_) => key
                    .bytes(field.order())?
                    .map(|text| String::from_utf8_lossy(&text).into_owned())
                    .into(),
            })
        });
        values.collect()
    }

    fn summary(&mut self, results: &SearchResults<TextQuery>, client: &Client) -> io::Result<()> {
        let (total, buckets, budget) =
            (results.total().value(), results.aggregation(), client.budget());
        let missing: Vec<_> =
            results.missing().iter().filter_map(|missing| missing.shard().to_u32()).collect();
        if self.search.json {
            let mut summary =
                json!({ "total": total, "peak_bytes": budget.peak(), "buckets": buckets });
            if !missing.is_empty() {
                summary["missing_shards"] = missing.into();
            }
            return writeln!(self.out, "{}", json!({ "summary": summary }));
        }
        let mut buckets: Vec<_> = buckets.iter().collect();
        buckets.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        for (value, count) in buckets {
            writeln!(self.out, "{count:>9}  {}", escape(value))?;
        }
        let without = match missing.len() {
            0 => String::new(),
            1..=LISTED => format!(", without shards {missing:?}"),
            count => format!(", without {count} shards"),
        };
        let (shown, peak, limit) =
            (results.hits().len(), size(budget.peak()), size(budget.limit()));
        writeln!(
            self.out,
            "{shown} of {total} matches{without}; the budget's peak was {peak} of {limit}"
        )
    }
}
