//! The reference node's own messages: its query, its reducer, and what it says about itself.

use std::collections::BTreeMap;
use std::str::FromStr;

use shardwire::search::{Order, Query, Reducer, Stage};
use shardwire::wire::AppVersion;
use shardwire::{Action, Code, Failure, message};

pub const MAX_SHARDS: u32 = 65_536;
pub const MAX_SORT_FIELDS: usize = 4;

/// The version of these messages from which a query can name groups and several lists.
pub const GROUPS_AND_LISTS: AppVersion = AppVersion::new(2);

/// The sort field that stands for relevance.
pub const SCORE: &str = "_score";

/// The parameters of a bulk request whose documents are JSON objects. Without them, they are text.
pub const JSON_PARAMS: &[u8] = b"json";

/// Essential, so that a node with a full budget can still be asked about it.
pub const INFO: Action<(), NodeInfo> = Action::new("reference/info").essential();

/// Reads the whole shard with that number. Nodes of release 0.1.0 do not have it.
pub const DIGEST: Action<u32, Digest> = Action::new("reference/digest");

message! {
    #[derive(Clone, Debug, PartialEq)]
    pub struct Digest {
        pub documents: u64,
        /// Each document gives the first 16 bytes of the SHA-256 of its id's length in 8 bytes, its
        /// id and its source. This is their sum modulo 2^128. All numbers are big-endian.
        pub sum: [u8; 16],
    }

    #[derive(Debug)]
    pub struct NodeInfo {
        pub shards: Vec<u32>,
        /// For each of them, what tells this copy from any other.
        pub copy_ids: Vec<String>,
        pub of: u32,
        pub mapping: String,
        pub documents: u64,
        pub open_contexts: u64,
        pub budget_limit: u64,
        pub budget_used: u64,
        pub budget_peak: u64,
        pub budget_trips: u64,
    }

    #[derive(Debug)]
    pub struct TextQuery {
        pub text: String,
        pub sort: Vec<SortField>,
        pub count_by: Option<String>,
        pub max_buckets: usize,
        /// The field whose least value is a hit's group, if the search is collapsed.
        #[since(GROUPS_AND_LISTS)]
        pub collapse_by: Option<String>,
        /// The queries of the lists after the first.
        #[since(GROUPS_AND_LISTS)]
        pub also: Vec<String>,
    }

    #[derive(Clone, Debug)]
    pub struct SortField {
        pub name: String,
        pub descending: bool,
    }
}

impl Query for TextQuery {
    type Reducer = BucketCounts;
    type FetchOptions = ();
}

impl SortField {
    pub fn order(&self) -> Order {
        if self.descending { Order::DESCENDING } else { Order::ASCENDING }
    }
}

impl FromStr for SortField {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, descending) = match text.trim().rsplit_once(':') {
            None => (text.trim(), text.trim() == SCORE),
            Some((name, order)) if order.eq_ignore_ascii_case("asc") => (name, false),
            Some((name, order)) if order.eq_ignore_ascii_case("desc") => (name, true),
            Some((_, order)) => return Err(format!("the order is asc or desc, not {order:?}")),
        };
        Ok(Self { name: name.to_owned(), descending })
    }
}

pub type Buckets = BTreeMap<String, u64>;

pub struct BucketCounts {
    buckets: Buckets,
    limit: usize,
}

impl Reducer<TextQuery> for BucketCounts {
    type Aggregation = Buckets;

    fn new(query: &TextQuery, _: Stage) -> Self {
        Self { buckets: Buckets::new(), limit: query.max_buckets }
    }

    fn add(&mut self, part: Buckets) -> Result<(), Failure> {
        for (value, count) in part {
            let sum = self.buckets.entry(value).or_default();
            *sum = sum.saturating_add(count);
            if self.buckets.len() > self.limit {
                let message = format!(
                    "--count-by finds more values than the bucket limit of {}; raise --max-buckets, or narrow the query",
                    self.limit
                );
                return Err(Failure::permanent(Code::REDUCTION_FAILED, message));
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<Buckets, Failure> {
        Ok(self.buckets)
    }
}

/// The shard of a document: the CRC-32 of its id, as zlib computes it, modulo the number of shards.
/// Data folders depend on this.
pub fn shard_of(id: &[u8], shards: u32) -> u32 {
    crc32fast::hash(id) % shards
}
