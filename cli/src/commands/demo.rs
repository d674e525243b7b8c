//! `shardwire demo`: the other commands, run as a user would run them.

use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use clap::Parser;
use shardwire::wire::Version;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::{load, search};
use crate::arguments::{self, Arguments, Demo};
use crate::cluster;
use crate::output::{self, escape};
use crate::signals::{Interrupted, Signals};

const TEXT: &str = include_str!("demo.txt");
const VERSIONS: [Version; 3] = [Version::CALLS, Version::REDUCTION_FAILURE, Version::STREAMS];

pub async fn run(demo: Demo) -> Result<()> {
    let mut signals = Signals::catch()?;
    let folder = tempfile::Builder::new()
        .prefix("shardwire-demo-")
        .tempdir()
        .context("cannot make a temporary folder")?;
    let mut nodes = Vec::new();
    let result = tokio::select! {
        biased;
        () = signals.next() => Err(Interrupted.into()),
        result = show(demo, folder.path(), &mut nodes) => result,
    };
    // The folder goes last, when nothing writes to it any more.
    for node in &mut nodes {
        node.kill().await.ok();
    }
    folder.close().context("cannot remove the demo's folder")?;
    result
}

async fn show(demo: Demo, folder: &Path, nodes: &mut Vec<Child>) -> Result<()> {
    let query =
        demo.query.unwrap_or_else(|| if demo.file.is_some() { "*" } else { "light" }.to_owned());
    let file = match demo.file {
        Some(file) => file,
        None => fs::write(folder.join("demo.txt"), TEXT).map(|()| folder.join("demo.txt"))?,
    };
    let mut addresses = Vec::new();
    for (index, version) in VERSIONS.into_iter().enumerate() {
        addresses.push(start(folder, index, version, nodes).await?);
    }
    let all = addresses.join(",");
    let parse = |command: &str, last: OsString| {
        let words = ["shardwire", command, "--nodes", &all, "--"].map(OsString::from);
        Arguments::parse_from(words.into_iter().chain([last])).command
    };
    let (arguments::Command::Load(loading), arguments::Command::Search(searching)) =
        (parse("load", file.into()), parse("search", query.clone().into()))
    else {
        bail!("the demo's own commands do not parse");
    };

    let client = cluster::client(&searching.client)?;
    for (index, address) in addresses.iter().enumerate() {
        let peer = client.remote(address).connect().await?;
        let (shards, version) = (peer.node(), peer.versions().transport());
        output::line(format_args!(
            "node {} at {address} has {shards} and speaks version {version}",
            index + 1
        ))?;
    }
    load::run(loading).await?;
    output::line(format_args!("\nsearching all three for: {}", escape(&query)))?;
    let result = search::search_with(&client, &searching).await;
    client.close().await;
    result
}

/// Starts a node with two shards, and returns its address.
async fn start(
    folder: &Path,
    index: usize,
    version: Version,
    nodes: &mut Vec<Child>,
) -> Result<String> {
    let mut node = Command::new(env::current_exe()?)
        .args([
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--of",
            "6",
            "--log",
            "warn",
            "--stop-with-stdin",
        ])
        .args(["--shards", &format!("{},{}", 2 * index, 2 * index + 1)])
        .args(["--max-version", &version.to_string(), "--data"])
        .arg(folder.join(format!("node-{index}")))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .context("cannot start a node")?;
    let stdout = node.stdout.take().context("a node has no output")?;
    nodes.push(node);
    let first = BufReader::new(stdout).lines().next_line().await?.unwrap_or_default();
    Ok(first.strip_prefix("listening on ").context("a node did not start")?.to_owned())
}
