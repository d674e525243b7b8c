//! `shardwire stats`.

use anyhow::{Context, Result};
use serde_json::json;

use crate::arguments::Stats;
use crate::cluster::{self, KnownNode};
use crate::output::{self, escape, size};

pub async fn run(stats: Stats) -> Result<()> {
    let client = cluster::client(&stats.client)?;
    let answer = cluster::ask(&client, &[stats.node], cluster::ASK_TIMEOUT).await.pop();
    let KnownNode { remote, info } = answer.context("no node was asked")??;
    let version = remote.connect().await?.versions().transport().get();
    client.close().await;
    if stats.json {
        return Ok(output::json_line(&json!({
            "documents": info.documents,
            "open_contexts": info.open_contexts,
            "budget": {
                "limit": info.budget_limit,
                "used": info.budget_used,
                "peak": info.budget_peak,
                "trips": info.budget_trips,
            },
            "shards": info.shards,
            "of": info.of,
            "mapping": info.mapping,
            "transport_version": version,
        }))?);
    }
    let [used, peak, limit] = [info.budget_used, info.budget_peak, info.budget_limit].map(size);
    let rows = [
        ("documents", info.documents.to_string()),
        ("shards", format!("{:?} of {}", info.shards, info.of)),
        (
            "mapping",
            if info.mapping.is_empty() { "none".to_owned() } else { escape(&info.mapping) },
        ),
        ("open contexts", info.open_contexts.to_string()),
        (
            "budget",
            format!("{used} used, {peak} at its peak, limit {limit}, {} trips", info.budget_trips),
        ),
        ("transport", version.to_string()),
    ];
    Ok(rows.iter().try_for_each(|(name, value)| output::line(format_args!("{name:<15}{value}")))?)
}
