//! `shardwire search`.

mod printer;

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures_util::FutureExt;
use shardwire::search::{self, Fusion, Router, SearchError, SearchResults, Shard};
use shardwire::wire::Version;
use shardwire::{Client, Remote};

use self::printer::Printer;
use crate::arguments::{Hedge, Search, wrong_usage};
use crate::cluster::{self, Layout};
use crate::output::{self, MAX_LISTED_SHARDS};
use crate::protocol::{MAX_SORT_FIELDS, TextQuery};
use crate::signals::{INTERRUPTED_EXIT_CODE, Interrupted, Signals};

/// The most hits in a page of `--all`. A node has so many of each shard in memory while it ranks.
const MAX_PAGE_HITS: usize = 100_000;

/// How long an address may take to say which shards it holds, before the others do without it.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn run(search: Search) -> Result<()> {
    check_usage(&search);
    let client = cluster::client(&search.client)?;
    // A task of its own, because this thread may be stuck writing to a pipe that nobody reads.
    let (mut signals, interrupted) = (Signals::catch()?, client.clone());
    let interruption = tokio::spawn(async move {
        signals.next().await;
        interrupted.close().await;
        std::process::exit(INTERRUPTED_EXIT_CODE.into())
    });
    let result = search_with(&client, &search).await;
    let was_interrupted = client.closing().now_or_never().is_some();
    client.close().await;
    interruption.abort();
    if was_interrupted { Err(Interrupted.into()) } else { result }
}

fn check_usage(search: &Search) {
    if search.sort.len() > MAX_SORT_FIELDS {
        wrong_usage(format_args!("--sort takes {MAX_SORT_FIELDS} fields at most"));
    }
    let (is_collapsed, is_fused) = (search.collapse.is_some(), !search.also.is_empty());
    let mut queries = search.also.iter().chain([&search.query]);
    let refusals = [
        (
            queries.any(|query| query.trim().is_empty()),
            "the query is empty; '*' matches everything",
        ),
        (
            is_collapsed && (search.all || search.after.is_some()),
            "--collapse cannot be exact with --after or --all, since a group would come again on a \
             later page; use --from and --size",
        ),
        (
            is_collapsed && is_fused,
            "--collapse cannot be exact with --also, since a group's best hit differs from list to list",
        ),
        (
            search.all && is_fused,
            "--all cannot be used with --also, which ranks only the hits within --window; use --size",
        ),
        (
            search.all && search.collect,
            "--all prints page by page, so it cannot --collect; use --size",
        ),
        (
            search.after.as_ref().is_some_and(|after| after.cursor_for(search).is_none()),
            "the cursor is a place in another order; give --after the --sort, --also and --window \
             of the search that printed it",
        ),
    ];
    if let Some((_, reason)) = refusals.iter().find(|(applies, _)| *applies) {
        wrong_usage(reason);
    }
}

pub async fn search_with(client: &Client, search: &Search) -> Result<()> {
    let mut layout = find_shards(client, search).await?;
    leave_out_old_copies(&mut layout, search)?;
    let mut printer = Printer::new(search, &layout.mapping).map_err(|message| anyhow!(message))?;
    let searching = prepare(client, search, &layout).map_err(|message| anyhow!(message))?;
    if search.all {
        // The skipped hits are paged through like the others, since all at once they may not fit.
        let (mut pages, mut left_to_skip) = (searching.pages(MAX_PAGE_HITS), search.from);
        while let Some(page) = pages.next().await.transpose() {
            let skipped = page.as_ref().map_or(0, |page| page.hits().len().min(left_to_skip));
            left_to_skip -= skipped;
            print_page(page, skipped, search, &mut printer).await?;
        }
    } else {
        print_page(searching.skip(search.from).await, 0, search, &mut printer).await?;
    }
    Ok(printer.finish(client.budget())?)
}

fn prepare(
    client: &Client,
    search: &Search,
    layout: &Layout,
) -> Result<search::Search<TextQuery>, String> {
    search.count_by.as_deref().map(|name| layout.mapping.column(name)).transpose()?;
    let query = TextQuery {
        text: search.query.clone(),
        sort: search.sort.clone(),
        count_by: search.count_by.clone(),
        max_buckets: search.max_buckets,
        collapse_by: search.collapse.clone(),
        also: search.also.clone(),
    };
    let shards = (0u32..)
        .zip(&layout.copies)
        .map(|(shard, copies)| Shard::new(shard, copies.iter().map(|node| node.address())));
    let mut searching = search::Search::new(client, query, shards)
        .size(search.size)
        .allow_partial(search.allow_partial)
        .fail_fast(search.fail_fast)
        .timeout(search.timeout);
    if let Hedge::After(delay) = search.hedge_after {
        // A new router keeps the copies in their order, and one search cannot overload a cluster.
        searching = searching.router(&Router::new().hedge_after(delay).backup_share(f64::INFINITY));
    }
    if let Some(cursor) = search.after.as_ref().and_then(|after| after.cursor_for(search)) {
        searching = searching.after(cursor.clone());
    }
    if let Some(name) = &search.collapse {
        layout.mapping.groups(name)?;
        searching = searching.collapse();
    }
    if !search.also.is_empty() {
        let fusion = Fusion::reciprocal_rank(search.also.len() + 1);
        searching = searching.fuse(fusion.window(search.window.get()));
    }
    Ok(searching)
}

/// The first `skipped` hits are neither fetched nor printed.
async fn print_page(
    results: Result<SearchResults<TextQuery>, SearchError>,
    skipped: usize,
    search: &Search,
    printer: &mut Printer<'_>,
) -> Result<()> {
    if search.explain {
        let attempts = results.as_ref().map_or_else(SearchError::attempts, SearchResults::attempts);
        attempts.iter().for_each(|attempt| output::tell("attempt", format_args!("{attempt}")));
    }
    let results = results?;
    // A page lists first the shards that earlier ones have lacked.
    let newly_missing = results.missing().get(printer.missing_count()..).unwrap_or_default();
    for missing in newly_missing.iter().take(MAX_LISTED_SHARDS) {
        output::tell("warning", format_args!("the results are partial: {missing}"));
    }
    if let more @ 1.. = newly_missing.len().saturating_sub(MAX_LISTED_SHARDS) {
        output::tell("warning", format_args!("{more} more shards are missing; --json lists all"));
    }

    let mut fetch = match skipped {
        0 => results.fetch(()),
        _ => results.fetch_only(skipped..results.hits().len(), ()),
    };
    if search.collect {
        let all = fetch.collect().await?;
        all.iter().try_for_each(|fetched| printer.hit(&fetched.hit(), fetched.source()))?;
    } else {
        loop {
            let next = match fetch.next_batch().now_or_never() {
                Some(next) => next,
                None => {
                    printer.flush()?;
                    fetch.next_batch().await
                }
            };
            let Some(batch) = next? else { break };
            batch.iter().try_for_each(|fetched| printer.hit(&fetched.hit(), fetched.source()))?;
        }
    }
    Ok(printer.end_page(results, skipped)?)
}

/// Leaves out the copies whose transport version is too old for the search's options. Fails if that
/// leaves a shard without a copy.
fn leave_out_old_copies(layout: &mut Layout, search: &Search) -> Result<()> {
    let Some(option) = option_that_needs_cursors(search) else { return Ok(()) };
    for (shard, copies) in layout.copies.iter_mut().enumerate() {
        let old = copies.iter().find_map(|node| Some((node.clone(), old_version(node)?)));
        copies.retain(|node| old_version(node).is_none());
        if let Some((node, version)) = old.filter(|_| copies.is_empty()) {
            bail!(
                "{option} needs transport version {}, but {}, which has shard {shard}, is spoken to in \
                 version {version}; upgrade it, and leave out --max-version",
                Version::CURSORS,
                node.address()
            );
        }
    }
    Ok(())
}

/// The first of the search's options that old transport versions do not have.
fn option_that_needs_cursors(search: &Search) -> Option<&'static str> {
    let options = [
        (search.all, "--all"),
        (search.after.is_some(), "--after"),
        (search.collapse.is_some(), "--collapse"),
        (!search.also.is_empty(), "--also"),
    ];
    options.into_iter().find_map(|(is_given, option)| is_given.then_some(option))
}

/// The transport version in which `node` is spoken to, if that has no cursors.
fn old_version(node: &Remote) -> Option<Version> {
    node.versions().map(|agreed| agreed.transport()).filter(|&version| version < Version::CURSORS)
}

async fn find_shards(client: &Client, search: &Search) -> Result<Layout> {
    let timeout = search.timeout.min(DISCOVERY_TIMEOUT);
    let answers = match search.hedge_after {
        Hedge::After(delay) => {
            let takes_any_version = option_that_needs_cursors(search).is_none();
            let is_usable = |node: &Remote| takes_any_version || old_version(node).is_none();
            cluster::ask_until_covered(client, &search.nodes, timeout, delay, is_usable).await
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
