//! The coordinator: fans a query out, merges the answers, and fetches the hits.
//!
//! Each phase is a state machine that decides, and a shell that makes the calls and keeps the time.
//!
//! | phase | decides | shell |
//! | --- | --- | --- |
//! | query | [`attempts`], over each shard's [`copies`]; [`second_round`] | [`fan_out`] |
//! | fetch | [`plan`], over each [`node_fetch`]; [`recovery`] | [`fetcher`], [`feeder`] |
//!
//! The query phase hands a [`finished_query`] to the fetch phase. In both, a shard is named by its
//! index in the search's list of shards, which is sorted by id.

#[allow(missing_docs, clippy::missing_errors_doc, reason = "public only through `internals`")]
pub(crate) mod assembly;
mod attempts;
mod batch;
mod copies;
mod failures;
mod fan_out;
mod feeder;
mod fetch;
mod fetched;
mod fetcher;
mod finished_query;
mod fusion;
mod lease;
mod merger;
mod node_fetch;
mod nodes;
mod pages;
mod plan;
mod point_in_time;
pub(crate) mod ranking;
mod recovery;
mod results;
mod second_round;
mod stall_timer;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tracing::Instrument;

pub use self::batch::{BorrowedHit, FetchBatch};
pub use self::fetch::{Fetch, PartialFetch};
pub use self::fetched::{Fetched, MissingHit};
pub use self::fusion::{Fusion, Ranks};
pub use self::pages::Pages;
pub use self::point_in_time::PointInTime;
pub use self::ranking::Hit;
pub use self::results::SearchResults;
use super::merge::Cut;
use super::{Cursor, Query, Router, SearchError};
use crate::ShardId;
use crate::breaker::Breaker;
use crate::failure::{Code, Failure};
use crate::rpc::{Call, Client};

/// One search. Set it up, then await it for the [`SearchResults`].
///
/// Each node gets one request for all its shards. A shard that fails is tried on its other copies,
/// and so is one whose copy has used up a third of the time.
/// However the search ends, dropped futures included, its contexts are released.
///
/// ```no_run
/// # use shardwire::search::{Query, Search, Shard};
/// # shardwire::message! { struct Everything {} }
/// # impl Query for Everything { type Reducer = (); type FetchOptions = (); }
/// # async fn run(client: shardwire::Client) -> Result<(), shardwire::search::SearchError> {
/// use futures_util::TryStreamExt;
///
/// let shards = [Shard::new(0, ["a:7700", "b:7700"]), Shard::new(1, ["b:7700", "a:7700"])];
/// let results = Search::new(&client, Everything {}, shards).size(100).await?;
/// let mut fetch = results.fetch(());
/// while let Some(fetched) = fetch.try_next().await? {
///     println!("{:?}", fetched.source());
/// }
/// # Ok(()) }
/// ```
#[must_use = "a search does nothing until it is awaited"]
pub struct Search<Q> {
    query: Arc<Q>,
    shards: Vec<Shard>,
    from: usize,
    size: usize,
    after: Option<Cursor>,
    snapshots: Snapshots,
    is_collapsed: bool,
    fusion: Option<Fusion>,
    two_rounds_from: usize,
    count_up_to: Option<u64>,
    allow_partial: bool,
    fail_fast: bool,
    lease: Duration,
    router: Option<Router>,
    settings: Settings,
}

/// Which state of its shards a search sees, and keeps.
#[derive(Clone)]
enum Snapshots {
    /// It sees the present state, and keeps that for the shards that have hits.
    ForFetch,
    /// It sees the present state, and keeps that for all shards.
    Keep,
    /// It sees what an earlier search has kept.
    At(PointInTime),
}

/// What the query and the fetches of a search have in common.
#[derive(Clone)]
struct Settings {
    client: Client,
    budget: Breaker,
    headers: Vec<(String, Bytes)>,
    timeout: Duration,
    chunk_bytes: usize,
    window_bytes: usize,
    max_redials: usize,
    max_request_bytes: usize,
}

impl<Q: Query> Search<Q> {
    /// A search for the ten best hits of `query` in `shards`.
    pub fn new(client: &Client, query: Q, shards: impl IntoIterator<Item = Shard>) -> Self {
        let config = client.config();
        let settings = Settings {
            client: client.clone(),
            budget: config.budget.clone(),
            headers: Vec::new(),
            timeout: config.call_timeout,
            chunk_bytes: config.chunk_bytes,
            window_bytes: config.window_bytes,
            max_redials: 5,
            max_request_bytes: 4 << 20,
        };
        Self {
            query: Arc::new(query),
            shards: shards.into_iter().collect(),
            from: 0,
            size: 10,
            after: None,
            snapshots: Snapshots::ForFetch,
            is_collapsed: false,
            fusion: None,
            two_rounds_from: 256,
            count_up_to: None,
            allow_partial: false,
            fail_fast: false,
            lease: Duration::from_secs(30),
            router: None,
            settings,
        }
    }

    /// How many of the best hits to skip. Default: 0.
    pub fn skip(mut self, hits: usize) -> Self {
        self.from = hits;
        self
    }

    /// How many hits to return. Their sort keys and ids must fit the budget. Default: 10.
    pub fn size(mut self, hits: usize) -> Self {
        self.size = hits;
        self
    }

    /// Returns only hits that rank after `cursor`. The total and the aggregation are still those of
    /// all matches. The engines need [`Abilities::CURSORS`](super::Abilities::CURSORS), unless the
    /// search is a fusion.
    ///
    /// Documents that change between the two searches may be missed or come twice, unless both are
    /// [at](Search::at) one point in time.
    pub fn after(mut self, cursor: Cursor) -> Self {
        self.after = Some(cursor);
        self
    }

    /// Has the nodes keep the snapshot of every shard, for [`SearchResults::point_in_time`]. The
    /// engines need [`Abilities::SNAPSHOTS`](super::Abilities::SNAPSHOTS).
    ///
    /// A search [at](Search::at) a point in time stays at that point, whose snapshots are kept already.
    pub fn keep_snapshots(mut self) -> Self {
        if let Snapshots::ForFetch = self.snapshots {
            self.snapshots = Snapshots::Keep;
        }
        self
    }

    /// Searches the shards as they were at `point`, each on the node that has its snapshot. A shard
    /// that it lacks counts as failed.
    pub fn at(mut self, point: &PointInTime) -> Self {
        self.snapshots = Snapshots::At(point.clone());
        self
    }

    /// Returns only the best hit of each group, so that `skip` and `size` count groups. The total
    /// still counts documents. The engines need [`Abilities::GROUPS`](super::Abilities::GROUPS).
    ///
    /// With a cursor or a fusion the result could not be exact, so such a search fails.
    pub fn collapse(mut self) -> Self {
        self.is_collapsed = true;
        self
    }

    /// Has each shard give several ranked lists, and returns their fusion. The engines need
    /// [`Abilities::LISTS`](super::Abilities::LISTS).
    pub fn fuse(mut self, fusion: Fusion) -> Self {
        self.fusion = Some(fusion);
        self
    }

    /// Reads every match, in pages that size themselves to the budget and the timeout, up to `max_hits` each.
    ///
    /// Each page is a search [after](Search::after) the last, [at](Search::at) the first one's point
    /// in time, so the engines need both of those abilities. `skip` holds for the first page, and
    /// `size` is not used.
    ///
    /// ```no_run
    /// # use shardwire::search::{Query, Search, SearchError};
    /// # async fn run<Q: Query<FetchOptions = ()>>(search: Search<Q>) -> Result<(), SearchError> {
    /// let mut pages = search.pages(100_000);
    /// while let Some(page) = pages.next().await? {
    ///     let mut fetch = page.fetch(());
    ///     while let Some(batch) = fetch.next_batch().await? {
    ///         batch.iter().for_each(|hit| println!("{:?}", hit.source()));
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn pages(self, max_hits: usize) -> Pages<Q> {
        Pages::new(self, max_hits)
    }

    /// When `skip` and `size` add up to at least `hits`, each node first sends only a part of its
    /// hits, and the rest if they could matter. The result is the same. `usize::MAX` turns this off.
    /// Default: 256.
    pub fn two_rounds_from(mut self, hits: usize) -> Self {
        self.two_rounds_from = hits;
        self
    }

    /// Lets the total stop at this count, as a lower bound. Default: count exactly.
    pub fn count_up_to(mut self, count: u64) -> Self {
        self.count_up_to = Some(count);
        self
    }

    /// Whether to succeed without shards of which no copy answers, if any other does. They are
    /// then in [`SearchResults::missing`]. Such a search does not wait for a node that is
    /// [known to be down](crate::Remote::failed_dial). Default: false.
    pub fn allow_partial(mut self, allow: bool) -> Self {
        self.allow_partial = allow;
        self
    }

    /// Whether to fail as soon as failure is certain, cancelling the queries that still run,
    /// instead of when every node has answered. Default: false.
    pub fn fail_fast(mut self, fail_fast: bool) -> Self {
        self.fail_fast = fail_fast;
        self
    }

    /// How long the query may take, and then how long a node may keep a fetch waiting for its next
    /// hits.
    /// Default: [`Config::call_timeout`](crate::Config::call_timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// How long nodes keep their contexts if this coordinator dies. While the results or a fetch
    /// are held, the lease is renewed. Default: 30 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// Has `router` choose among the copies, and back up queries that are late.
    pub fn router(mut self, router: &Router) -> Self {
        self.router = Some(router.clone());
        self
    }

    /// Adds a header to every call of the search, including those that renew and release its
    /// contexts. A credential must therefore stay valid for as long as the results are held.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.settings.headers.push((name.into(), value.into()));
        self
    }

    /// Charges the search to `budget`, which must be a child of the client's.
    pub fn budget(mut self, budget: &Breaker) -> Self {
        self.settings.budget = budget.clone();
        self
    }

    /// How often in a row, without a hit between, a fetch tries a lost node again. Default: 5.
    pub fn max_redials(mut self, count: usize) -> Self {
        self.settings.max_redials = count;
        self
    }

    /// The most bytes of document ids in one fetch request. A longer list goes in several, one
    /// after another, as does one that the node could never admit. From transport version 5 it goes
    /// in one call instead, in parts of at most this and at most 64 KiB. Default: 4 MiB.
    pub fn max_request_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_request_bytes = bytes;
        self
    }
}

impl<Q> Search<Q> {
    /// Refuses a search whose result could not be exact. `uses_cursor` says whether it goes on
    /// after a cursor, now or in a later page.
    fn check_exact(&self, uses_cursor: bool) -> Result<(), SearchError> {
        let reason = if !self.is_collapsed {
            return Ok(());
        } else if self.fusion.is_some() {
            "a fusion cannot be collapsed, since a group's best hit differs from list to list"
        } else if uses_cursor {
            "a collapsed search cannot go on after a cursor, since groups would come again; use `skip`"
        } else {
            return Ok(());
        };
        Err(SearchError::coordinator(Failure::permanent(Code::INVALID_REQUEST, reason)))
    }

    fn duplicate(&self) -> Self {
        Self {
            query: self.query.clone(),
            shards: self.shards.clone(),
            after: self.after.clone(),
            snapshots: self.snapshots.clone(),
            fusion: self.fusion.clone(),
            router: self.router.clone(),
            settings: self.settings.clone(),
            ..*self
        }
    }

    /// How many hits are ranked in the end, the skipped ones included.
    fn top(&self) -> usize {
        if self.size == 0 { 0 } else { self.from.saturating_add(self.size) }
    }

    /// Which hits of each list the nodes are asked for.
    fn cut(&self) -> Cut {
        let window = self.fusion.as_ref().filter(|_| self.size > 0).map(|fusion| fusion.window);
        Cut { top: window.unwrap_or(self.top()), is_collapsed: self.is_collapsed }
    }

    /// The cursor to send to the nodes. A fusion's cursor is a place among the fused hits, which
    /// only the coordinator knows.
    fn cursor_for_nodes(&self) -> Option<&Cursor> {
        self.after.as_ref().filter(|_| self.fusion.is_none())
    }

    fn lists(&self) -> usize {
        self.fusion.as_ref().map_or(1, |fusion| fusion.lists)
    }
}

impl<Q: Query> IntoFuture for Search<Q> {
    type Output = Result<SearchResults<Q>, SearchError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        let span = tracing::debug_span!("search", shards = self.shards.len());
        Box::pin(fan_out::run(self).instrument(span))
    }
}

impl<Q> fmt::Debug for Search<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Search").field("shards", &self.shards).finish_non_exhaustive()
    }
}

impl Settings {
    fn apply<A, Request>(&self, call: Call<A, Request>) -> Call<A, Request> {
        with_headers(call.budget(&self.budget), &self.headers)
    }
}

fn with_headers<A, Request>(
    call: Call<A, Request>,
    headers: &[(String, Bytes)],
) -> Call<A, Request> {
    headers.iter().fold(call, |call, (name, value)| call.header(name, value.clone()))
}

/// A shard to search, and the addresses of the nodes that hold a copy of it.
#[derive(Clone, Debug)]
pub struct Shard {
    id: ShardId,
    params: Bytes,
    copies: Vec<String>,
}

impl Shard {
    /// The copies are tried in this order, except that one whose last dial failed goes last. Rotate
    /// them to spread the load, or use a [`Router`]. A shard without a copy counts as failed.
    pub fn new(id: impl Into<ShardId>, copies: impl IntoIterator<Item = impl ToString>) -> Self {
        let copies = copies.into_iter().map(|address| address.to_string()).collect();
        Self { id: id.into(), params: Bytes::new(), copies }
    }

    /// Sets bytes that the engine gets with this shard, such as where its files are.
    #[must_use]
    pub fn params(mut self, params: impl Into<Bytes>) -> Self {
        self.params = params.into();
        self
    }
}

/// The time by tokio's clock, which tests can pause.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
