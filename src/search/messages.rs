//! The messages of a search. `spec/search.md` has their rules and `spec/messages.md` their tables.
//!
//! [`Search`](super::Search) and [`DataNode`](super::DataNode) send and answer these by themselves.
//! The answers can be decoded from captured frames with [`wire`](crate::wire).

use std::time::Duration;

use bytes::Bytes;

use super::merge::Cut;
use super::packed::{Document, Packed, RankedHit, WantedHit};
use super::{Abilities, Cursor, Total};
use crate::failure::Failure;
use crate::rpc::{Action, DuplexAction, StreamAction};
use crate::util::saturating_usize;
use crate::wire::Nested;
use crate::wire::schema::Threshold;
use crate::{ShardId, message};

pub(crate) const QUERY: &str = "shardwire/query";
pub(crate) const FETCH: &str = "shardwire/fetch";
pub(crate) const FETCH_PAGE: &str = "shardwire/fetch-page";
pub(crate) const FETCH_LONG: &str = "shardwire/fetch-long";
pub(crate) const MORE_HITS: Action<MoreHitsRequest, MoreHits> = Action::new("shardwire/more-hits");
pub(crate) const RENEW: Action<SearchId, ()> = Action::new("shardwire/renew").essential();
pub(crate) const RELEASE: Action<SearchId, ()> = Action::new("shardwire/release").essential();

/// The header of a query whose search may be partial. Its value is empty.
pub(super) const PARTIAL_HEADER: &str = "shardwire/partial";

/// The detail of a shard's failure that every copy would give.
pub(super) const EVERY_COPY_DETAIL: &str = "every_copy";

/// The detail of a fetch's failure that names the shard at fault.
pub(super) const SHARD_DETAIL: &str = "shard";

/// The detail that gives that shard's index in the request, since two ids can have the same text.
pub(super) const SHARD_INDEX_DETAIL: &str = "shard_index";

/// A node may shorten a lease without saying so, but not to less than this.
pub(super) const GUARANTEED_LEASE: Duration = Duration::from_secs(30);

pub(super) const fn query<Q, A>() -> Action<NodeQueryRequest<Q>, NodeQueryResponse<A>> {
    Action::new(QUERY)
}

pub(super) const fn fetch<O>() -> StreamAction<FetchRequest<O>, FetchChunk, FetchFinal> {
    StreamAction::new(FETCH)
}

pub(super) const fn fetch_long<O>()
-> DuplexAction<LongFetchRequest<O>, MoreIds, FetchChunk, FetchFinal> {
    DuplexAction::new(FETCH_LONG)
}

pub(super) const fn fetch_page<O>() -> Action<FetchPageRequest<O>, FetchFinal> {
    Action::new(FETCH_PAGE)
}

message! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub(crate) struct SearchId {
        /// Chosen by the coordinator, and unlike any other search's.
        pub id: [u8; 16],
    }

    /// A coordinator's one query for all the shards that it wants of a node.
    #[derive(Clone, Debug, PartialEq)]
    pub struct NodeQueryRequest<Q> {
        /// The key of the contexts that the query opens.
        pub(crate) search: SearchId,
        /// In ascending order of their ids, without repeats.
        pub(crate) shards: Vec<QueryShard>,
        /// The application's query.
        pub(crate) query: Nested<Q>,
        /// How many of the best hits to return: from + size.
        pub(crate) top: u64,
        /// Where counting may stop. If absent, the total is exact.
        pub(crate) count_up_to: Option<u64>,
        /// How long the contexts last without being used or renewed, in milliseconds.
        pub(crate) lease_ms: u64,
        /// If present, only hits that rank after this are wanted.
        #[since(Threshold::CURSORS)]
        pub(crate) after: Option<Cursor>,
        /// Whether to keep the context of every shard, so that later queries can use it.
        #[since(Threshold::CURSORS)]
        pub(crate) keeps_snapshots: bool,
        /// Whether only the best hit of each group is wanted.
        #[since(Threshold::CURSORS)]
        pub(crate) is_collapsed: bool,
        /// How many ranked lists are wanted beside the first, each of `top` hits.
        #[since(Threshold::CURSORS)]
        pub(crate) more_lists: u32,
        /// If present, the node may send only so many hits, and hold the rest back.
        #[since(Threshold::CURSORS)]
        #[ignorable]
        pub(crate) first_round: Option<u64>,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub(crate) struct QueryShard {
        /// The shard.
        pub id: ShardId,
        /// The application's own.
        pub params: Bytes,
        /// If present, the query is to see the context that this search has kept of the shard.
        #[since(Threshold::CURSORS)]
        pub snapshot: Option<SearchId>,
    }

    /// A data node's answer for all the shards that it was asked about.
    #[derive(Clone, Debug, PartialEq)]
    pub struct NodeQueryResponse<A> {
        /// One for each shard of the request, in its order.
        pub(crate) shards: Vec<ShardOutcome>,
        /// What came of merging those that answered.
        pub(crate) reduction: Reduction<A>,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub(crate) enum ShardOutcome {
        /// The shard was queried.
        0 => Answered(ShardAnswer),
        /// It was not. Another copy may be.
        1 => Failed(Failure),
    }

    #[derive(Clone, Debug, PartialEq)]
    pub(crate) struct ShardAnswer {
        /// Whether the node holds a context for it, which a fetch must use.
        pub has_context: bool,
        /// The engine's own.
        pub statistics: Bytes,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub(crate) enum Reduction<A> {
        /// The node's share of the result.
        0 => Done(Reduced<A>),
        /// The node could not reduce, and holds no context for this query.
        #[since(Threshold::REDUCTION_FAILURE)]
        1 => Failed(Failure),
    }

    #[derive(Clone, Debug, PartialEq)]
    pub(crate) struct Reduced<A> {
        /// The sum over the shards that answered.
        pub total: Total,
        /// The greatest of their best scores.
        pub best_score: Option<f32>,
        /// At most `top`, in rank order.
        pub hits: Packed<RankedHit>,
        /// The application's aggregation, partly reduced.
        pub aggregation: Nested<A>,
        /// The lists beside the first, each as `hits` is.
        #[since(Threshold::CURSORS)]
        pub more_lists: Vec<Packed<RankedHit>>,
        /// How many more of its `top` hits the node has kept for a second round.
        #[since(Threshold::CURSORS)]
        pub held_back: u64,
    }

    #[derive(Clone, Copy, Debug, PartialEq)]
    pub(crate) struct MoreHitsRequest {
        /// The search whose hits were held back.
        pub search: SearchId,
        /// How many of them are wanted.
        pub count: u64,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub(crate) struct MoreHits {
        /// Those that follow the first round's, with their shards numbered as there.
        pub hits: Packed<RankedHit>,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub(crate) struct FetchRequest<O> {
        /// The search whose contexts are meant.
        pub search: SearchId,
        /// The shards that `hits` refer to.
        pub shards: Vec<FetchShard>,
        /// The application's fetch options.
        pub options: Nested<O>,
        /// The documents to return, in this order.
        pub hits: Packed<WantedHit>,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub(crate) struct FetchShard {
        /// The shard.
        pub id: ShardId,
        /// As in the query.
        pub params: Bytes,
        /// Whether to read from the search's context, rather than from the shard as it is now.
        pub has_context: bool,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub(crate) struct LongFetchRequest<O> {
        /// Its hits are the first of those that are wanted.
        pub fetch: FetchRequest<O>,
        /// How many more follow, in the caller's chunks.
        #[since(Threshold::CURSORS)]
        pub more_hits: u64,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub(crate) struct MoreIds {
        /// The next hits that are wanted, and at least one.
        pub hits: Packed<WantedHit>,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub(crate) struct FetchPageRequest<O> {
        /// The node returns a leading part of these hits.
        pub fetch: FetchRequest<O>,
        /// The longest reply that is wanted, unless the first hit alone is longer.
        pub max_bytes: u32,
    }

    /// A CHUNK of a fetch.
    #[derive(Clone, Debug, PartialEq)]
    #[non_exhaustive]
    pub enum FetchChunk {
        /// The first.
        #[since(Threshold::STREAMS)]
        0 => Start(FetchStart),
        /// Each later one.
        #[since(Threshold::STREAMS)]
        1 => Hits(FetchHits),
    }

    /// START: the first chunk of a fetch that does not fit one.
    #[derive(Clone, Debug, PartialEq)]
    pub struct FetchStart {
        /// How many hits will come in all.
        pub(crate) total: u64,
        /// The first of them. At least one.
        pub(crate) hits: Packed<Document>,
    }

    /// HITS: a chunk between the first and the last.
    #[derive(Clone, Debug, PartialEq)]
    pub struct FetchHits {
        /// How many hits came before these.
        pub(crate) position: u64,
        /// At least one.
        pub(crate) hits: Packed<Document>,
    }

    /// FINAL: the reply that ends a fetch, or that is all of a small one or of one page.
    #[derive(Clone, Debug, PartialEq)]
    pub struct FetchFinal {
        /// How many hits came before these.
        pub(crate) position: u64,
        /// The last hits.
        pub(crate) hits: Packed<Document>,
        /// How many hits came in all.
        pub(crate) count: u64,
        /// The engine's own.
        pub(crate) statistics: Bytes,
    }
}

impl<Q> NodeQueryRequest<Q> {
    /// The application's query.
    pub fn query(&self) -> &Q {
        &self.query.0
    }

    /// The shards to query.
    pub fn shards(&self) -> impl ExactSizeIterator<Item = &ShardId> {
        self.shards.iter().map(|shard| &shard.id)
    }
}

impl<Q> NodeQueryRequest<Q> {
    /// A query of one list, with nothing that came with version 5.
    pub(crate) fn plain(search: SearchId, shards: Vec<QueryShard>, query: Q, top: usize) -> Self {
        Self {
            search,
            shards,
            query: Nested(query),
            top: top as u64,
            count_up_to: None,
            lease_ms: 0,
            after: None,
            keeps_snapshots: false,
            is_collapsed: false,
            more_lists: 0,
            first_round: None,
        }
    }

    pub(super) fn uses_snapshots(&self) -> bool {
        self.shards.iter().any(|shard| shard.snapshot.is_some())
    }

    /// What its engine must be able to do.
    pub(super) fn needs(&self) -> Abilities {
        let needs = [
            (self.after.is_some(), Abilities::CURSORS),
            (self.keeps_snapshots || self.uses_snapshots(), Abilities::SNAPSHOTS),
            (self.is_collapsed, Abilities::GROUPS),
            (self.more_lists > 0, Abilities::LISTS),
        ];
        needs.into_iter().filter(|need| need.0).fold(Abilities::NONE, |all, need| all | need.1)
    }

    pub(super) fn cut(&self) -> Cut {
        Cut { top: saturating_usize(self.top), is_collapsed: self.is_collapsed }
    }
}

impl<A> NodeQueryResponse<A> {
    /// For each shard of the request, whether it was queried.
    pub fn outcomes(&self) -> impl ExactSizeIterator<Item = Result<(), &Failure>> {
        self.shards.iter().map(|outcome| match outcome {
            ShardOutcome::Answered(_) => Ok(()),
            ShardOutcome::Failed(failure) => Err(failure),
        })
    }

    /// Whether its node keeps anything that must be released.
    pub(super) fn needs_release(&self) -> bool {
        let has_context = |outcome| {
            matches!(outcome, &ShardOutcome::Answered(ShardAnswer { has_context: true, .. }))
        };
        let holds_hits = matches!(&self.reduction, Reduction::Done(done) if done.held_back > 0);
        holds_hits || self.shards.iter().any(has_context)
    }

    /// The node's aggregation.
    ///
    /// # Errors
    /// The reduction failure, if there was one.
    pub fn reduction(&self) -> Result<&A, &Failure> {
        match &self.reduction {
            Reduction::Done(reduced) => Ok(&reduced.aggregation.0),
            Reduction::Failed(failure) => Err(failure),
        }
    }
}

impl FetchStart {
    /// How many hits will come in all.
    pub fn total(&self) -> u64 {
        self.total
    }
}

impl FetchHits {
    /// How many hits came before this chunk.
    pub fn position(&self) -> u64 {
        self.position
    }
}

impl FetchFinal {
    /// How many hits came in all.
    pub fn count(&self) -> u64 {
        self.count
    }
}
