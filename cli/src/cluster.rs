//! Finds out which of the given addresses holds which shard.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use shardwire::{Client, Code, Failure, Remote};
use tokio::time::sleep;

use crate::arguments::ClientOptions;
use crate::mapping::Mapping;
use crate::protocol::{INFO, MAX_SHARDS, NodeInfo};
use crate::{output, tls};

/// How long an address may take to say what it holds, where no other can stand in for it.
pub const ASK_TIMEOUT: Duration = Duration::from_secs(10);

pub fn client(options: &ClientOptions) -> anyhow::Result<Client> {
    Ok(tls::secure_client(Client::builder(options.config()), &options.transport)?.build()?)
}

/// A node that has answered, and what it said about itself.
pub struct KnownNode {
    pub remote: Remote,
    pub info: NodeInfo,
}

pub type InfoReply = Result<KnownNode, Failure>;

/// What each address says about itself. One that is given twice is asked once.
pub async fn ask(client: &Client, addresses: &[String], timeout: Duration) -> Vec<InfoReply> {
    join_all(distinct(addresses).map(|address| ask_one(client, address, timeout))).await
}

/// Like [`ask`], but once `hedge_delay` has passed it goes on as soon as every shard has a copy
/// on a node that `is_usable`.
pub async fn ask_until_covered(
    client: &Client,
    addresses: &[String],
    timeout: Duration,
    hedge_delay: Duration,
    is_usable: impl Fn(&Remote) -> bool,
) -> Vec<InfoReply> {
    let addresses = Vec::from_iter(distinct(addresses));
    let question = async |index: usize| (index, ask_one(client, addresses[index], timeout).await);
    let mut questions: FuturesUnordered<_> = (0..addresses.len()).map(question).collect();
    let (mut answers, mut time) = (BTreeMap::<usize, InfoReply>::new(), pin!(sleep(hedge_delay)));
    loop {
        let usable = answers.values().flatten().filter(|node| is_usable(&node.remote));
        let is_covered = covers_every_shard(usable);
        tokio::select! {
            biased;
            next = questions.next() => match next {
                Some((index, answer)) => drop(answers.insert(index, answer)),
                None => break,
            },
            () = &mut time, if is_covered => break,
        }
    }
    let late = |address: &str| {
        let message = format!(
            "{address} did not answer within {hedge_delay:?}, and every shard has another copy"
        );
        Err(Failure::temporary(Code::TIMED_OUT, message))
    };
    (0..addresses.len())
        .map(|index| answers.remove(&index).unwrap_or_else(|| late(addresses[index])))
        .collect()
}

pub fn distinct(addresses: &[String]) -> impl Iterator<Item = &String> {
    let first =
        addresses.iter().enumerate().filter(|(at, address)| !addresses[..*at].contains(address));
    first.map(|(_, address)| address)
}

async fn ask_one(client: &Client, address: &str, timeout: Duration) -> InfoReply {
    let node = client.remote(address);
    match node.call(INFO, ()).timeout(timeout).await {
        Ok(info) => Ok(KnownNode { remote: node, info: info.into_inner() }),
        Err(failure) if failure.message().contains(address) => Err(failure),
        Err(failure) => {
            let make = if failure.is_temporary() { Failure::temporary } else { Failure::permanent };
            Err(make(failure.code(), format!("{address} did not answer: {failure}")))
        }
    }
}

fn covers_every_shard<'a>(nodes: impl Iterator<Item = &'a KnownNode>) -> bool {
    let infos = Vec::from_iter(nodes.map(|node| &node.info));
    let held: BTreeSet<_> = infos.iter().flat_map(|info| &info.shards).collect();
    infos.first().is_some_and(|info| held.len() >= info.of as usize)
}

/// The shards of one index, and where they are.
pub struct Layout {
    pub mapping: Mapping,
    /// For each shard, the nodes that hold it, in the order in which they were given.
    pub copies: Vec<Vec<Remote>>,
}

impl Layout {
    pub fn of(nodes: &[KnownNode]) -> Result<Self, Failure> {
        let invalid = |message: String| Failure::permanent(Code::INVALID_REQUEST, message);
        let Some(KnownNode { remote: first, info: index }) = nodes.first() else {
            return Err(invalid(
                "no node answered; check --nodes, and that they are running".into(),
            ));
        };
        let mut copies = vec![Vec::new(); index.of.min(MAX_SHARDS) as usize];
        for KnownNode { remote: node, info } in nodes {
            if (info.of, &info.mapping) != (index.of, &index.mapping) {
                let [one, other] = [(first, index), (node, info)].map(|(node, info)| {
                    format!("{} has --of {} --mapping {:?}", node.address(), info.of, info.mapping)
                });
                return Err(invalid(format!("{one}, but {other}; name the nodes of one index")));
            }
            if info.copy_ids.len() != info.shards.len() {
                return Err(invalid(format!("{} lacks the ids of its copies", node.address())));
            }
            for &shard in &info.shards {
                let unknown =
                    || invalid(format!("{} claims shard {shard} of {}", node.address(), info.of));
                copies.get_mut(shard as usize).ok_or_else(unknown)?.push(node.clone());
            }
        }
        if copies.is_empty() {
            return Err(invalid(format!("{} claims an index without shards", first.address())));
        }
        Ok(Self { mapping: index.mapping.parse().map_err(invalid)?, copies })
    }

    /// The shards that have no copy.
    pub fn missing(&self) -> Vec<u32> {
        let shards = (0..).zip(&self.copies);
        shards.filter(|(_, copies)| copies.is_empty()).map(|(shard, _)| shard).collect()
    }

    /// Fails if any shard has no copy, and names those shards.
    pub fn require_all(&self) -> Result<(), Failure> {
        let missing = self.missing();
        if missing.is_empty() {
            return Ok(());
        }
        let message = format!(
            "no node that answered holds {}; add its address to --nodes",
            output::shards(&missing)
        );
        Err(Failure::permanent(Code::NOT_FOUND, message))
    }
}
