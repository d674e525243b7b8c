//! `shardwire load`.

use std::mem;
use std::time::UNIX_EPOCH;

use anyhow::{Result, anyhow};
use indicatif::ProgressStyle;
use serde_json::json;
use shardwire::bulk::{Indexer, Item, JobError, PageSink, ShardCopies, Status};
use shardwire::{Client, Code, Failure};

use crate::arguments::{Format, Load};
use crate::cluster::{self, ASK_TIMEOUT, KnownNode, Layout};
use crate::input::{CopyCheck, CursorFile, Input};
use crate::output;
use crate::protocol::{JSON_PARAMS, shard_of};

pub async fn run(load: Load) -> Result<()> {
    let indexer = Indexer::new().max_retries(load.retries);
    let progress = indexer.progress();
    let result = index(&load, indexer).await;
    let Status { documents, pages, write_failures, read_failures, retries, .. } = progress.status();
    let printed = if load.json {
        output::json_line(&json!({
            "state": if result.is_ok() { "finished" } else { "failed" },
            "documents": documents,
            "pages": pages,
            "write_failures": write_failures,
            "read_failures": read_failures,
            "retries": retries,
        }))
    } else if result.is_ok() {
        output::line(format_args!(
            "loaded {documents} documents (pages: {pages}, retries: {retries})"
        ))
    } else {
        Ok(())
    };
    result.and(printed.map_err(Into::into))
}

async fn index(load: &Load, indexer: Indexer) -> Result<()> {
    let client = cluster::client(&load.client)?;
    let mut input = Input::open(load)?;
    let mut cursor = CursorFile::open(load.cursor.as_deref(), &input)?;
    let mut nodes = ClusterSink {
        client: &client,
        addresses: &load.nodes,
        template: Some(sink_template(load, input.format, cursor.load_id())?),
        id: cursor.load_id(),
        check: cursor.copy_check(),
        discovered: None,
    };
    // A permanent failure is reported now. A node that is only away is left to the first page's
    // retries.
    let unanswered = match nodes.discover().await {
        Ok(_) => None,
        Err(failure) if failure.is_temporary() => Some(failure),
        Err(failure) => return Err(failure.into()),
    };
    input
        .progress
        .set_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?);
    let result = indexer.run(&mut input, &mut nodes, &mut cursor).await;
    input.progress.finish_and_clear();
    let outcome = match (result, unanswered) {
        (Ok(_), Some(failure)) if nodes.discovered.is_none() => Err(anyhow!(
            "nothing is left to load, but the copies could not be checked: {failure}; load again \
             when every node answers"
        )),
        (Ok(_), _) => nodes.confirm().await,
        (Err(error), _) => Err(explain(&error, &input, load, nodes.discovered.is_some())),
    };
    client.close().await;
    outcome
}

fn sink_template(load: &Load, format: Format, id: u64) -> Result<ShardCopies> {
    // Pages are numbered from the current time, so a resumed load's come after those of its earlier
    // runs.
    let first_page = UNIX_EPOCH.elapsed()?.as_micros().try_into()?;
    let params = if format == Format::Jsonl { JSON_PARAMS } else { b"" };
    Ok(ShardCopies::new().params(params).timeout(load.timeout).continue_load(id, first_page))
}

fn explain(error: &JobError, input: &Input, load: &Load, has_sent: bool) -> anyhow::Error {
    let (file, failure) = (load.file.display(), error.failure());
    let place = match error.item() {
        Some((index, _)) => format!("{file}, line {}:", input.lines[index]),
        None => format!("{file},"),
    };
    let more = match error.failed_items() {
        _ if has_sent && failure.code() == Code::TIMED_OUT => {
            format!(" (gave up after {} retries; a longer --timeout may help)", load.retries)
        }
        _ if failure.detail("wanted_copy").is_some() => {
            "; it runs on another data folder, so check its --data, and load again".to_owned()
        }
        _ if failure.is_temporary() => format!(" (gave up after {} retries)", load.retries),
        count @ 2.. if failure.code() == Code::INVALID_DOCUMENT => {
            format!(" ({count} lines of its page failed)")
        }
        _ => String::new(),
    };
    anyhow!("{place} {failure}{more}")
}

/// The nodes as a sink. It needs an answer from every address before it writes anything.
struct ClusterSink<'a> {
    client: &'a Client,
    addresses: &'a [String],
    /// The sink before it knows the copies.
    template: Option<ShardCopies>,
    id: u64,
    check: CopyCheck,
    /// This is `None` until every address has answered.
    discovered: Option<Discovered>,
}

/// What the nodes have said about the index.
struct Discovered {
    shards: u32,
    sink: ShardCopies,
}

impl ClusterSink<'_> {
    /// Checks that the nodes are the ones that the load began with, which is all that can be done
    /// for those of release 0.1.0. One that is away now has stored all that it was sent.
    async fn confirm(&self) -> Result<()> {
        let answers = cluster::ask(self.client, self.addresses, ASK_TIMEOUT).await;
        answers.iter().flatten().try_for_each(|node| self.check.confirm(node))
    }

    async fn discover(&mut self) -> Result<&mut Discovered, Failure> {
        let discovered = match self.discovered.take() {
            Some(discovered) => discovered,
            None => {
                let mut answers = cluster::ask(self.client, self.addresses, ASK_TIMEOUT).await;
                // If there is a failure that waiting cannot mend, that is the one to report.
                answers.sort_by_key(|answer| answer.as_ref().is_err_and(Failure::is_temporary));
                let nodes = answers.into_iter().collect::<Result<Vec<_>, _>>()?;
                let layout = Layout::of(&nodes)?;
                layout.require_all()?;
                self.check.admit(&nodes)?;
                let mut sink = self.template.take().unwrap_or_default();
                for KnownNode { remote, info } in &nodes {
                    for (&shard, id) in info.shards.iter().zip(&info.copy_ids) {
                        sink = sink.shard_copy(shard, remote.clone(), id);
                    }
                }
                Discovered { shards: layout.copies.len() as u32, sink }
            }
        };
        Ok(self.discovered.insert(discovered))
    }
}

impl PageSink for ClusterSink<'_> {
    async fn write(&mut self, items: &[Item]) -> Result<Vec<Result<(), Failure>>, Failure> {
        let id = self.id;
        let Discovered { shards, sink } = self.discover().await?;
        let route = |item: &Item| {
            Item::new(shard_of(item.id(), *shards), item.id().clone(), item.source().clone())
        };
        let outcomes = sink.write(&items.iter().map(route).collect::<Vec<_>>()).await?;
        // If the clock was set back, an earlier run has used higher numbers.
        let latest = |outcome: &Result<(), Failure>| {
            outcome.as_ref().err()?.detail("latest_page")?.parse::<u64>().ok()
        };
        if let Some(latest) = outcomes.iter().filter_map(latest).max() {
            *sink = mem::take(sink).continue_load(id, latest.saturating_add(1));
        }
        Ok(outcomes)
    }
}
