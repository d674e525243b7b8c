//! The reference node: shards in Tantivy, behind shardwire's search and bulk actions.

mod after;
mod candidate;
mod digest;
mod disk;
mod files;
mod folder;
mod numbers;
mod prefix_phrase;
mod prefixes;
mod query;
mod rank;
mod score;
mod shard;
mod syntax;
mod values;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;
use shardwire::bulk::{BulkRequest, BulkResponse, Item, PageStamp};
use shardwire::search::{Abilities, BlockingEngine, ShardQuery, ShardResult, Wanted};
use shardwire::{Bytes, CallContext, Code, Failure, ShardId};
use tantivy::Searcher;

use self::shard::{Page, Shard};
use self::writer::WriterSlots;
use crate::mapping::Mapping;
use crate::protocol::{Digest, JSON_PARAMS, TextQuery, shard_of};
use crate::stored;

/// A new shard mostly waits for its files to be synced, and a disk syncs many as fast as one.
const OPENING_THREADS: usize = 16;

/// How much of an unknown input format an error shows.
const SHOWN_PARAMS_BYTES: usize = 64;

pub struct Node {
    pub of: u32,
    pub mapping: Mapping,
    data: PathBuf,
    shards: BTreeMap<u32, Shard>,
}

impl Node {
    pub fn open(
        data: &Path,
        numbers: &[u32],
        of: u32,
        mapping: Option<Mapping>,
    ) -> anyhow::Result<Self> {
        let mapping = folder::open(data, of, mapping)?;
        let (paths, slots) = (folder::shard_paths(data, numbers)?, WriterSlots::default());
        let open = |(&number, path): (&u32, &PathBuf)| {
            let shard = files::catch_damage(|| Shard::open(number, path, &mapping, &slots));
            Ok((number, shard.with_context(|| format!("cannot open {}", path.display()))?))
        };
        let threads = ThreadPoolBuilder::new().num_threads(OPENING_THREADS.min(numbers.len()));
        let shards = threads
            .build()?
            .install(|| numbers.par_iter().zip(&paths).map(open).collect::<anyhow::Result<_>>())?;
        stored::sync(data)?;
        Ok(Self { of, mapping, data: data.to_owned(), shards })
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.shards.keys().copied().collect()
    }

    pub fn copy_ids(&self) -> Vec<String> {
        self.shards.values().map(|shard| shard.copy_id.clone()).collect()
    }

    pub fn documents(&self) -> u64 {
        self.shards.values().map(|shard| shard.snapshot().num_docs()).sum()
    }

    pub fn digest(&self, shard: u32, call: &CallContext) -> Result<Digest, Failure> {
        folder::check(&self.data, self.of, Some(&self.mapping)).map_err(digest::damaged)?;
        digest::of(self.shard(&shard.into())?, call)
    }

    /// Ends the writers that have done nothing since this was last called.
    pub fn close_idle_writers(&self) {
        self.shards.values().for_each(Shard::close_idle_writer);
    }

    /// Stores the good items durably, whatever becomes of the others.
    pub fn store(
        &self,
        request: &BulkRequest,
        call: &CallContext,
    ) -> Result<BulkResponse, Failure> {
        let is_json = request.params() == JSON_PARAMS;
        if !is_json && !request.params().is_empty() {
            let message = format!(
                "the node does not know the input format \"{}\"; upgrade it",
                request.params()[..request.params().len().min(SHOWN_PARAMS_BYTES)].escape_ascii()
            );
            let unknown = Failure::permanent(Code::UNSUPPORTED, message);
            return Ok(request.items().iter().map(|_| Err(unknown.clone())).collect());
        }
        let page = Page { call, stamp: PageStamp::of(call)?, is_json, mapping: &self.mapping };
        let mut by_shard = BTreeMap::<u32, Vec<_>>::new();
        let mut outcomes = vec![Ok(()); request.items().len()];
        for (index, item) in request.items().iter().enumerate() {
            match self.route(item) {
                Ok(number) => by_shard.entry(number).or_default().push((index, item)),
                Err(failure) => outcomes[index] = Err(failure),
            }
        }
        for (number, items) in by_shard {
            let (indexes, items): (Vec<_>, Vec<_>) = items.into_iter().unzip();
            let stored = self.shards[&number].store(&items, &page);
            indexes.into_iter().zip(stored).for_each(|(index, outcome)| outcomes[index] = outcome);
        }
        Ok(outcomes.into_iter().collect())
    }

    fn route(&self, item: &Item) -> Result<u32, Failure> {
        let number = shard_of(item.id(), self.of);
        if item.shard().to_u32() != Some(number) {
            let message = format!(
                "it belongs in shard {number} of {}, not in shard {}",
                self.of,
                item.shard()
            );
            return Err(Failure::permanent(Code::INVALID_REQUEST, message));
        }
        self.shard(item.shard()).map(|_| number)
    }

    fn shard(&self, id: &ShardId) -> Result<&Shard, Failure> {
        let unknown =
            || Failure::permanent(Code::NOT_FOUND, format!("the node does not serve shard {id}"));
        id.to_u32().and_then(|number| self.shards.get(&number)).ok_or_else(unknown)
    }
}

impl BlockingEngine for Node {
    type Query = TextQuery;
    type Context = Searcher;

    fn query(
        &self,
        request: &ShardQuery<TextQuery>,
    ) -> Result<ShardResult<TextQuery, Searcher>, Failure> {
        let shard = self.shard(request.shard())?;
        // All the nodes of an index have one mapping, so a query is valid on all or on none.
        let skip_failover = |failure: Failure| match failure.code() {
            Code::INVALID_REQUEST => request.without_failover(failure),
            _ => failure,
        };
        let snapshot = self.snapshot_of(request).cloned().unwrap_or_else(|| shard.snapshot());
        let TextQuery { text, also, .. } = request.query();
        let first = shard.parse(&snapshot, text).map_err(skip_failover)?;
        let others = also.iter().take(request.lists()).map(|text| shard.parse(&snapshot, text));
        let others = others.collect::<Result<Vec<_>, _>>().map_err(skip_failover)?;
        Ok(rank::run(&snapshot, &first, &others, &self.mapping, request)
            .map_err(skip_failover)?
            .with_context(snapshot))
    }

    fn abilities(&self) -> Abilities {
        Abilities::CURSORS | Abilities::SNAPSHOTS | Abilities::GROUPS | Abilities::LISTS
    }

    fn fetch(&self, wanted: &Wanted<'_, TextQuery, Searcher>) -> Result<Option<Bytes>, Failure> {
        let shard = self.shard(wanted.shard())?;
        match wanted.context() {
            Some(snapshot) => shard.source(snapshot, wanted.doc()),
            None => shard.source(&shard.snapshot(), wanted.doc()),
        }
        .map_err(index_failure)
    }
}

/// A failure of the index or its disk, which an operator can mend.
fn index_failure(error: impl std::fmt::Display) -> Failure {
    Failure::temporary(Code::INTERNAL, format!("the node's index failed: {error}; check its disk"))
}

fn still_wanted(call: &CallContext) -> Result<(), Failure> {
    match call.is_cancelled() {
        true => Err(Failure::temporary(Code::CANCELLED, "the call was cancelled or timed out")),
        false => Ok(()),
    }
}
