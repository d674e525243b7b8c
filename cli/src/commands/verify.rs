//! `shardwire verify`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use shardwire::{Code, Failure, Remote};

use crate::arguments::Verify;
use crate::cluster::{self, ASK_TIMEOUT, KnownNode, Layout};
use crate::output;
use crate::protocol::{DIGEST, Digest};

/// How many shards a node reads at once.
const PARALLEL_SHARDS: usize = 2;

const ADVICE: &str = "if no load is running, load the input again without --cursor. If they still \
    differ, stop the nodes, replace the wrong copy's shard folder with the right one's, and delete \
    the copy.json in it";

/// The nodes whose copies of one shard have the same contents.
struct Variant {
    digest: Digest,
    nodes: Vec<String>,
}

/// A node with a copy that could not be compared.
struct Unchecked {
    node: String,
    reason: String,
}

#[derive(Default)]
struct Findings {
    shards: BTreeMap<u32, Vec<Variant>>,
    unchecked: Vec<Unchecked>,
}

pub async fn run(verify: Verify) -> Result<()> {
    let client = cluster::client(&verify.client)?;
    let answers = cluster::ask(&client, &verify.nodes, verify.timeout.min(ASK_TIMEOUT)).await;
    let (mut nodes, mut findings) = (Vec::new(), Findings::default());
    for (address, answer) in cluster::distinct(&verify.nodes).zip(answers) {
        match answer {
            Ok(node) => nodes.push(node),
            Err(failure) => findings.add_unchecked(address, failure.to_string()),
        }
    }
    match Layout::of(&nodes) {
        Ok(layout) => {
            warn_of_gaps(&layout, &nodes);
            let read = join_all(nodes.iter().map(|node| digests(node, verify.timeout))).await;
            nodes.iter().zip(read).for_each(|(node, digests)| findings.add(&node.remote, digests));
        }
        Err(failure) => {
            for node in &nodes {
                findings.add_unchecked(node.remote.address(), failure.to_string());
            }
        }
    }
    client.close().await;
    // The exit code is the verdict, even if nobody reads the rest.
    let printed = findings.print(verify.json);
    findings.verdict().and(printed)
}

/// Says where there is less to compare than the addresses suggest.
fn warn_of_gaps(layout: &Layout, nodes: &[KnownNode]) {
    if let Err(failure) = layout.require_all() {
        output::tell("warning", format_args!("{failure}"));
    }
    let mut holders = BTreeMap::new();
    for KnownNode { remote, info } in nodes {
        let address = remote.address();
        if let Some(other) = info.copy_ids.iter().find_map(|id| holders.insert(id, address)) {
            let advice =
                "name each node once, and delete copy.json in a folder that you have copied";
            output::tell(
                "warning",
                format_args!("{other} and {address} have the same copy; {advice}"),
            );
        }
    }
}

/// Asks for the digest of each of the node's shards. It stops at a failure that is not the shard's
/// own.
async fn digests(
    KnownNode { remote, info }: &KnownNode,
    timeout: Duration,
) -> Vec<(u32, Result<Digest, Failure>)> {
    let ask = async |&shard: &u32| {
        (shard, remote.call(DIGEST, shard).timeout(timeout).await.map(|digest| digest.into_inner()))
    };
    let mut answers = stream::iter(&info.shards).map(ask).buffered(PARALLEL_SHARDS);
    let mut all = Vec::new();
    while let Some((shard, answer)) = answers.next().await {
        let goes_on = answer.as_ref().err().is_none_or(|failure| failure.code() == Code::INTERNAL);
        all.push((shard, answer));
        if !goes_on {
            break;
        }
    }
    all
}

impl Findings {
    fn add(&mut self, node: &Remote, digests: Vec<(u32, Result<Digest, Failure>)>) {
        let address = node.address();
        for (shard, digest) in digests {
            let digest = match digest {
                Ok(digest) => digest,
                Err(failure) => {
                    self.add_unchecked(address, explain(address, shard, &failure));
                    continue;
                }
            };
            let variants = self.shards.entry(shard).or_default();
            match variants.iter_mut().find(|variant| variant.digest == digest) {
                Some(variant) => variant.nodes.push(address.to_owned()),
                None => variants.push(Variant { digest, nodes: vec![address.to_owned()] }),
            }
        }
    }

    fn add_unchecked(&mut self, node: &str, reason: String) {
        self.unchecked.push(Unchecked { node: node.to_owned(), reason });
    }

    fn differing(&self) -> impl Iterator<Item = (&u32, &Vec<Variant>)> {
        self.shards.iter().filter(|(_, variants)| variants.len() > 1)
    }

    fn print(&self, as_json: bool) -> Result<()> {
        for (shard, variants) in self.differing() {
            let describe = |Variant { digest, nodes }: &Variant| {
                let (count, sum) = (digest.documents, &hex(digest)[..8]);
                format!("{count} documents with digest {sum} on {}", nodes.join(" and "))
            };
            let variants = Vec::from_iter(variants.iter().map(describe)).join("; ");
            output::tell("error", format_args!("the copies of shard {shard} differ: {variants}"));
        }
        let reasons = BTreeSet::from_iter(self.unchecked.iter().map(|unchecked| &unchecked.reason));
        reasons.iter().for_each(|why| output::tell("error", format_args!("{why}")));

        let agree = self.verdict().is_ok();
        let agreed = self.shards.values().filter(|variants| variants.len() == 1);
        let documents = agreed.fold(0, |sum: u64, one| sum.saturating_add(one[0].digest.documents));
        let all = self.shards.values().flatten();
        let (shards, copies) =
            (self.shards.len(), all.map(|variant| variant.nodes.len()).sum::<usize>());
        if as_json {
            let unchecked =
                |Unchecked { node, reason }: &Unchecked| json!({ "node": node, "reason": reason });
            output::json_line(&json!({
                "agree": agree,
                "shards": shards,
                "copies": copies,
                "documents": documents,
                "differing": Value::from_iter(self.differing().map(difference)),
                "unchecked": Value::from_iter(self.unchecked.iter().map(unchecked)),
            }))?;
        } else if agree {
            output::line(format_args!(
                "the copies agree (shards: {shards}, copies: {copies}, documents: {documents})"
            ))?;
        }
        Ok(())
    }

    fn verdict(&self) -> Result<()> {
        let differing = Vec::from_iter(self.differing().map(|(&shard, _)| shard));
        if !differing.is_empty() {
            bail!("the copies of {} differ; {ADVICE}", output::shards(&differing));
        }
        if !self.unchecked.is_empty() {
            bail!("not every copy could be compared; mend that, or leave its node out of --nodes");
        }
        Ok(())
    }
}

fn explain(address: &str, shard: u32, failure: &Failure) -> String {
    match failure.code() {
        Code::UNKNOWN_ACTION => {
            format!("{address} runs an older release, whose copies cannot be compared; upgrade it")
        }
        Code::TIMED_OUT => {
            format!("{address} took too long to read shard {shard}; raise --timeout")
        }
        _ => format!("{address} could not read shard {shard}: {failure}"),
    }
}

fn difference((shard, variants): (&u32, &Vec<Variant>)) -> Value {
    let variant = |Variant { digest, nodes }: &Variant| {
        let (documents, digest) = (digest.documents, hex(digest));
        json!({ "nodes": nodes, "documents": documents, "digest": digest })
    };
    json!({ "shard": shard, "copies": Value::from_iter(variants.iter().map(variant)) })
}

fn hex(digest: &Digest) -> String {
    format!("{:032x}", u128::from_be_bytes(digest.sum))
}
