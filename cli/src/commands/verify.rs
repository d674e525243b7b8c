//! `shardwire verify`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use shardwire::{Code, Failure, Remote};

use crate::arguments::Verify;
use crate::cluster::{self, ASK_TIMEOUT, Layout};
use crate::output;
use crate::protocol::{DIGEST, Digest, NodeInfo};

/// How many shards a node reads at once.
const PARALLEL_SHARDS: usize = 2;

const ADVICE: &str = "if no load is running, load the input again without --cursor. If they still \
    differ, stop the nodes, replace the wrong copy's shard folder with the right one's, and delete \
    the copy.json in it";

/// The nodes that have a shard, by what they have in it.
type Variants = Vec<(Digest, Vec<String>)>;

#[derive(Default)]
struct Findings {
    shards: BTreeMap<u32, Variants>,
    /// The nodes with copies that could not be compared, and why.
    unchecked: Vec<(String, String)>,
}

pub async fn run(verify: Verify) -> Result<()> {
    let client = cluster::client(&verify.client)?;
    let answers = cluster::ask(&client, &verify.nodes, verify.timeout.min(ASK_TIMEOUT)).await;
    let (mut nodes, mut findings) = (Vec::new(), Findings::default());
    for (address, answer) in cluster::distinct(&verify.nodes).zip(answers) {
        match answer {
            Ok(node) => nodes.push(node),
            Err(failure) => findings.unchecked.push((address.clone(), failure.to_string())),
        }
    }
    match Layout::of(&nodes) {
        Ok(layout) => {
            warn_of_gaps(&layout, &nodes);
            let read = join_all(nodes.iter().map(|node| digests(node, verify.timeout))).await;
            nodes.iter().zip(read).for_each(|((node, _), digests)| findings.add(node, digests));
        }
        Err(failure) => findings
            .unchecked
            .extend(nodes.iter().map(|(node, _)| (node.address().to_owned(), failure.to_string()))),
    }
    client.close().await;
    // The exit code is the verdict, even if nobody reads the rest.
    let printed = findings.print(verify.json);
    findings.verdict().and(printed)
}

/// Says where there is less to compare than the addresses suggest.
fn warn_of_gaps(layout: &Layout, nodes: &[(Remote, NodeInfo)]) {
    if let Err(failure) = layout.require_all() {
        output::tell("warning", format_args!("{failure}"));
    }
    let mut holders = BTreeMap::new();
    for (node, info) in nodes {
        let address = node.address();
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

/// One for each of the node's shards, up to the first that it does not answer for.
async fn digests(
    (node, info): &(Remote, NodeInfo),
    timeout: Duration,
) -> Vec<(u32, Result<Digest, Failure>)> {
    let ask = async |&shard: &u32| {
        (shard, node.call(DIGEST, shard).timeout(timeout).await.map(|digest| digest.into_inner()))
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
                    self.unchecked.push((address.to_owned(), explain(address, shard, &failure)));
                    continue;
                }
            };
            let variants = self.shards.entry(shard).or_default();
            match variants.iter_mut().find(|(known, _)| *known == digest) {
                Some((_, nodes)) => nodes.push(address.to_owned()),
                None => variants.push((digest, vec![address.to_owned()])),
            }
        }
    }

    fn differing(&self) -> impl Iterator<Item = (&u32, &Variants)> {
        self.shards.iter().filter(|(_, variants)| variants.len() > 1)
    }

    fn print(&self, as_json: bool) -> Result<()> {
        for (shard, variants) in self.differing() {
            let describe = |(digest, nodes): &(Digest, Vec<String>)| {
                let (count, sum) = (digest.documents, &hex(digest)[..8]);
                format!("{count} documents with digest {sum} on {}", nodes.join(" and "))
            };
            let variants = Vec::from_iter(variants.iter().map(describe)).join("; ");
            output::tell("error", format_args!("the copies of shard {shard} differ: {variants}"));
        }
        let reasons = BTreeSet::from_iter(self.unchecked.iter().map(|(_, why)| why));
        reasons.iter().for_each(|why| output::tell("error", format_args!("{why}")));

        let agree = self.verdict().is_ok();
        let agreed = self.shards.values().filter(|variants| variants.len() == 1);
        let documents = agreed.fold(0, |sum: u64, one| sum.saturating_add(one[0].0.documents));
        let all = self.shards.values().flatten();
        let (shards, copies) =
            (self.shards.len(), all.map(|(_, nodes)| nodes.len()).sum::<usize>());
        if as_json {
            let unchecked = |(node, why): &(String, String)| json!({ "node": node, "reason": why });
            output::line(json!({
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

fn difference((shard, variants): (&u32, &Variants)) -> Value {
    let variant = |(digest, nodes): &(Digest, Vec<String>)| json!({ "nodes": nodes, "documents": digest.documents, "digest": hex(digest) });
    json!({ "shard": shard, "copies": Value::from_iter(variants.iter().map(variant)) })
}

fn hex(digest: &Digest) -> String {
    format!("{:032x}", u128::from_be_bytes(digest.sum))
}
