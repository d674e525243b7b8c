//! What the searches run on: for each term and shard, its matches in rank order.
//!
//! They are ranked beforehand, so that an engine costs next to nothing and the stacks are measured.

use std::sync::LazyLock;

use bytes::Bytes;
use fastrand::Rng;

use crate::corpus;

/// Each has one shard.
pub const NODES: usize = 10;
pub const TERMS: usize = 16;
pub const PAGE_HITS: usize = 10;
pub const MATCHES: usize = 10_000;
const DOCUMENT_BYTES: usize = 1024;

/// The lower key is the better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Match {
    pub key: u64,
    pub doc: u32,
}

/// The best `top` of a shard's matches.
pub fn best(term: usize, shard: usize, top: usize) -> &'static [Match] {
    static ALL: LazyLock<Vec<Match>> = LazyLock::new(|| {
        let mut rng = Rng::with_seed(2);
        let mut all = Vec::new();
        for _ in 0..TERMS * NODES {
            // Exponential gaps spread the best hits over the shards as chance would.
            let mut key = 0;
            all.extend((0..MATCHES).map(|_| {
                key += 1 + (-(1.0 - rng.f64()).ln() * 1e12) as u64;
                Match { key, doc: rng.u32(..MATCHES as u32) }
            }));
        }
        all
    });
    &ALL[(term * NODES + shard) * MATCHES..][..top.min(MATCHES)]
}

pub fn document(doc: u32) -> Option<&'static Bytes> {
    corpus::get(MATCHES, DOCUMENT_BYTES).hits.get(doc as usize)
}

/// The documents that a search must give, found by sorting all its matches.
pub fn expected_page(term: usize, skip: usize) -> Vec<&'static Bytes> {
    let all = (0..NODES).flat_map(|shard| best(term, shard, skip + PAGE_HITS));
    let mut all = Vec::from_iter(all);
    all.sort();
    all[skip..][..PAGE_HITS].iter().filter_map(|found| document(found.doc)).collect()
}
