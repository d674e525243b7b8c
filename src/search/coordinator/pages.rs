//! Every match of a search, as a run of searches that each go on where the last one ended.

use std::fmt;
use std::time::Duration;

use super::{Search, SearchResults, Snapshots, now};
use crate::failure::{Code, Failure};
use crate::search::timing::overdue_after;
use crate::search::{Query, SearchError, ShardFailure, Total};

/// The first page is small, because nothing is known yet of how long the hits are.
const FIRST_PAGE_HITS: usize = 1024;

/// Pages grow by this factor until one is too large, so that a few searches find the right size.
const FAST_GROWTH_FACTOR: usize = 16;

/// After that they grow by an eighth, because each page that is too large wastes a search.
const SLOW_GROWTH_DIVISOR: usize = 8;

/// A page's ranking may keep this part of the budget. Making it takes about three times as much, and
/// its fetch and the page before it need room too.
const PARTS_OF_BUDGET: usize = 8;

/// About what a ranking keeps for a hit beside its key, its id and its data.
const HIT_OVERHEAD_BYTES: usize = 24;

/// Every match of a search, in rank order, from one snapshot of each shard. See [`Search::pages`].
#[must_use = "pages do nothing until they are read"]
pub struct Pages<Q: Query> {
    /// The search for the next page, or `None` after the last.
    next: Option<Search<Q>>,
    max_hits: usize,
    /// Whether a page has ever been too large or too slow, after which they grow slowly.
    has_tripped: bool,
    /// The total of the first page. Later pages do not count their matches.
    total: Option<Total>,
    missing: Vec<ShardFailure>,
}

impl<Q: Query> Pages<Q> {
    /// The next page, or `None` after the last. One is empty only if it is the first, or
    /// has lost a shard.
    ///
    /// Each has the first page's total, and lacks the shards that any page so far has lacked. Its
    /// aggregation is made anew. Cancel safe.
    ///
    /// # Errors
    /// If the page's search fails. Calling this again tries that page again.
    pub async fn next(&mut self) -> Result<Option<SearchResults<Q>>, SearchError> {
        let Some(search) = &mut self.next else { return Ok(None) };
        if search.fusion.is_some() {
            let message = "a fusion has only the hits within its window; search for those at once";
            return Err(SearchError::coordinator(Failure::permanent(
                Code::INVALID_REQUEST,
                message,
            )));
        }
        search.check_exact(true)?;
        let mut has_timed_out = false;
        let (mut page, fitting, elapsed) = loop {
            let started = now();
            let searched = search.duplicate().await;
            if search.size > 1 && is_too_large(&searched) {
                (search.size, self.has_tripped) = (search.size / 2, true);
                continue;
            }
            if search.size > FIRST_PAGE_HITS && is_too_slow(&searched) {
                // Each try at a node that is frozen costs a timeout, so there is only one halving.
                let half = (search.size / 2).max(FIRST_PAGE_HITS);
                search.size = if has_timed_out { FIRST_PAGE_HITS } else { half };
                (has_timed_out, self.has_tripped) = (true, true);
                continue;
            }
            let page = searched?;
            let fitting = fitting_hits(search, &page);
            if page.hits().len().div_ceil(2) <= fitting {
                break (page, fitting, now() - started);
            }
            // It fits, but may leave its fetch no room.
            search.size = fitting;
        };
        let (count, is_first) = (page.hits().len(), self.total.is_none());
        let has_news = is_first || count > 0 || !page.missing.is_empty();
        search.shards.retain(|shard| page.missing.iter().all(|lost| *lost.shard() != shard.id));
        self.missing.append(&mut page.missing);
        (page.missing, page.total) = (self.missing.clone(), *self.total.get_or_insert(page.total));

        let last = page.hits().next_back().filter(|_| count == search.size);
        let (Some(last), Some(point)) = (last, page.point_in_time()) else {
            self.next = None;
            return Ok(has_news.then_some(page));
        };
        let grown = if self.has_tripped {
            count + count.div_ceil(SLOW_GROWTH_DIVISOR)
        } else {
            count.saturating_mul(FAST_GROWTH_FACTOR)
        };
        let timely = timely_hits(count, elapsed, search.settings.timeout);
        search.size = fitting.min(grown).min(timely).min(self.max_hits);
        (search.after, search.snapshots) = (Some(last.cursor()), Snapshots::At(point));
        (search.from, search.count_up_to) = (0, Some(0));
        Ok(Some(page))
    }

    pub(super) fn new(search: Search<Q>, max_hits: usize) -> Self {
        let max_hits = max_hits.max(1);
        let search = search.size(max_hits.min(FIRST_PAGE_HITS)).keep_snapshots();
        Self { next: Some(search), max_hits, has_tripped: false, total: None, missing: Vec::new() }
    }
}

/// Whether the page was too large for the coordinator's budget, or for one message.
fn is_too_large<Q: Query>(searched: &Result<SearchResults<Q>, SearchError>) -> bool {
    matches!(searched, Err(SearchError::Coordinator { failure }) if failure.is_own_trip())
        || has_lost_shard(searched, Code::TOO_LARGE)
}

fn is_too_slow<Q: Query>(searched: &Result<SearchResults<Q>, SearchError>) -> bool {
    has_lost_shard(searched, Code::TIMED_OUT)
}

/// Whether the page lacks a shard of which any copy has failed with `code`.
fn has_lost_shard<Q: Query>(searched: &Result<SearchResults<Q>, SearchError>, code: Code) -> bool {
    let lost = match searched {
        Ok(page) => &page.missing,
        Err(SearchError::Shards { failed, .. }) => failed,
        Err(_) => return false,
    };
    lost.iter().flat_map(ShardFailure::copies).any(|(_, failure)| failure.code() == code)
}

/// How many hits would come before a search is overdue, if `count` took `elapsed`. It is at least
/// `count`, since the time may be the query's own, which fewer hits would not shorten.
fn timely_hits(count: usize, elapsed: Duration, timeout: Duration) -> usize {
    let hits = overdue_after(timeout).as_nanos().saturating_mul(count as u128);
    usize::try_from(hits / elapsed.as_nanos().max(1)).unwrap_or(usize::MAX).max(count)
}

/// How many hits like those of `page` fit a page's part of the budget, and at least one. What a page
/// keeps beside its hits does not count, since fewer hits would not make that smaller.
fn fitting_hits<Q: Query>(search: &Search<Q>, page: &SearchResults<Q>) -> usize {
    let bytes = page
        .hits()
        .map(|hit| hit.sort_key().len() + hit.doc().len() + hit.data().len() + HIT_OVERHEAD_BYTES);
    let hit_bytes = bytes.sum::<usize>().div_ceil(page.hits().len().max(1)).max(1);
    (search.settings.budget.limit() / PARTS_OF_BUDGET / hit_bytes).max(1)
}

impl<Q: Query> fmt::Debug for Pages<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pages").field("next", &self.next).finish_non_exhaustive()
    }
}
