//! Which node owes a fetch its next hit, and what to do when that node fails.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout};

use super::Fetched;
use super::results::Session;
use super::source::{Source, Terms};
use crate::breaker::{Charged, Reservation, Share};
use crate::failure::{Code, Failure};
use crate::rpc::{Message, Remote};
use crate::search::SearchError;
use crate::search::packed::{Cursor, wanted_capacity, wanted_len};

/// A smaller chunk would save less than its call costs.
const MIN_CHUNK_BYTES: usize = 1024;

pub(super) struct Gather<O> {
    terms: Terms<O>,
    /// The hits to yield, if not all of them in rank order.
    order: Option<Vec<usize>>,
    count: usize,
    yielded: usize,
    /// Empty until the first hit is waited for.
    sources: Vec<Source>,
    /// For each shard, how many other copies it has been moved to.
    moves: Vec<usize>,
    is_collecting: bool,
    pub statistics: Vec<Charged<(String, Bytes)>>,
    /// For the lists of document ids.
    charges: Vec<Reservation>,
    share: Option<Share>,
}

impl<O: Message> Gather<O> {
    pub(super) fn new(session: Arc<Session>, options: O, order: Option<Vec<usize>>) -> Self {
        let shards = session.ranking.shards.len();
        let settings = &session.settings;
        Self {
            count: order.as_ref().map_or(session.ranking.len(), Vec::len),
            terms: Terms {
                options: Arc::new(options),
                budget: settings.budget.clone(),
                chunk_bytes: settings.chunk_bytes,
                window_bytes: settings.window_bytes,
                is_squeezed: false,
                routes: vec![(u32::MAX, 0); shards],
                session,
            },
            order,
            yielded: 0,
            sources: Vec::new(),
            moves: vec![0; shards],
            is_collecting: false,
            statistics: Vec::new(),
            charges: Vec::new(),
            share: None,
        }
    }

    pub(super) fn left(&self) -> usize {
        self.count - self.yielded
    }

    /// Counts the chunks from here on among what the search keeps. Returns how many hits are left.
    pub(super) fn keep_all(&mut self) -> usize {
        self.is_collecting = true;
        self.terms.budget = self.terms.session.kept.budget().clone();
        self.left()
    }

    /// The next hit, if it has arrived.
    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<Fetched> {
        let (index, source) = (self.yielded < self.count).then(|| self.due())?;
        let source = self.sources.get_mut(source)?;
        let document = source.assembly.take()?;
        source.delivered += 1;
        self.yielded += 1;
        Some(Fetched { document, index })
    }

    /// Waits until [`Gather::take`] has the next hit.
    pub(super) async fn refill(mut self: Box<Self>) -> Result<Box<Self>, SearchError> {
        if self.sources.is_empty() {
            self.plan().map_err(SearchError::coordinator)?;
        } else if self.terms.is_squeezed
            && self.sources[self.due().1].is_idle()
            && let Some(mut share) = self.share.take()
        {
            share.grow();
            self.size_chunks(share);
        }
        let patience = self.terms.session.settings.timeout;
        let failure = match while_awaited(patience, self.await_due()).await {
            Some(Ok(())) => return Ok(self),
            Some(Err(failure)) if self.is_collecting && failure.is_own_trip() => {
                let advice =
                    "the whole result does not fit the budget; read it as a stream instead";
                return Err(SearchError::coordinator(failure.with_context(advice)));
            }
            Some(Err(failure)) if failure.is_own_trip() => {
                return Err(SearchError::coordinator(failure));
            }
            Some(Err(failure)) => failure,
            None => Failure::temporary(
                Code::TIMED_OUT,
                format_args!(
                    "timed out after {patience:?} without a hit; check the node, or allow more time"
                ),
            ),
        };
        Err(fetch_error(&self.sources[self.due().1].node, failure))
    }

    /// The next hit, and the source that owes it.
    #[inline]
    fn due(&self) -> (usize, usize) {
        let hit = self.hit_at(self.yielded);
        if self.sources.len() == 1 {
            return (hit, 0);
        }
        (hit, self.terms.routes[self.terms.session.ranking.shard_of(hit)].0 as usize)
    }

    #[inline]
    fn hit_at(&self, position: usize) -> usize {
        self.order.as_ref().map_or(position, |order| order[position])
    }

    /// Deals the hits out to the nodes that answered for them, sizes the chunks, and asks.
    fn plan(&mut self) -> Result<(), Failure> {
        let session = self.terms.session.clone();
        let Session { answered, settings, .. } = &*session;
        let ids = self.count_ids();
        let mut by_address = HashMap::new();
        for (shard, answered) in answered.iter().enumerate().filter(|&(shard, _)| ids[shard].0 > 0)
        {
            answered.iter().for_each(|answered| self.route(&mut by_address, shard, &answered.node));
        }
        self.deal(&ids, |_| true)?;

        let nodes = self.sources.len().max(1);
        self.size_chunks(settings.budget.share(settings.chunk_bytes.saturating_mul(nodes)));

        let due = self.due().1;
        for (_, source) in self.sources.iter_mut().enumerate().filter(|&(index, _)| index != due) {
            source.ask_early(&self.terms);
        }
        Ok(())
    }

    /// Divides the fetch's share among its nodes, for the requests that are made from now on.
    fn size_chunks(&mut self, share: Share) {
        let settings = &self.terms.session.settings;
        let each = share.bytes() / self.sources.len().max(1);
        let chunk_bytes = each.max(MIN_CHUNK_BYTES).min(settings.chunk_bytes);
        // The window shrinks with the chunks, so that no one search takes all the read-ahead.
        let window_bytes =
            settings.window_bytes as u128 * chunk_bytes as u128 / settings.chunk_bytes as u128;
        self.terms.window_bytes = window_bytes as usize;
        self.terms.chunk_bytes = chunk_bytes;
        self.terms.is_squeezed = share.is_squeezed();
        self.share = Some(share);
    }

    async fn await_due(&mut self) -> Result<(), Failure> {
        let settings = &self.terms.session.settings;
        let pauses =
            ExponentialBuilder::new().with_jitter().with_max_delay(Duration::from_millis(500));
        let new_redials =
            pauses.with_min_delay(Duration::from_millis(50)).with_max_times(settings.max_redials);
        let patience = Some(settings.budget.wait());
        let refusals = pauses
            .with_min_delay(Duration::from_millis(2))
            .without_max_times()
            .with_total_delay(patience);
        // Built on demand: seeding the jitter is not free, and most chunks arrive without a pause.
        let (mut redials, mut retries) = (None, None);
        loop {
            let due = self.due().1;
            let source = &mut self.sources[due];
            if source.assembly.has_hits() {
                return source.assembly.check();
            }
            let failure = match source.advance(&self.terms).await {
                Ok(statistics) => {
                    statistics
                        .map_or(Ok(()), |statistics| self.keep_statistics(due, &statistics))?;
                    continue;
                }
                Err(failure) => failure,
            };
            tracing::debug!(node = source.node.address(), %failure, "a fetch was interrupted");
            let pause = match failure.code() {
                // The engine has failed, or the snapshot is gone. Asking again would not help.
                _ if failure.detail("shard").is_some() => None,
                Code::TOO_LARGE if failure.never_ran() && source.halve() => continue,
                _ if !failure.is_temporary() => None,
                // A node with a hard send budget also drops an answer that is not read for a while.
                Code::OVER_BUDGET
                    if failure.is_remote() || failure.never_ran() || source.is_paged() =>
                {
                    if failure.is_own_trip() {
                        self.sources.iter_mut().for_each(Source::forget_early);
                    }
                    retries.get_or_insert_with(|| refusals.build()).next()
                }
                // A stream that trips here has had its wait in the budget's queue.
                Code::OVER_BUDGET => None,
                _ if failure.never_ran() && self.move_to_other_copies(due)? => continue,
                _ => redials.get_or_insert_with(|| new_redials.build()).next(),
            };
            sleep(pause.ok_or(failure)?).await;
        }
    }

    /// Moves the source's shards that have no context to their next copy. Returns whether the hit
    /// that is due has moved.
    fn move_to_other_copies(&mut self, failed: usize) -> Result<bool, Failure> {
        let session = self.terms.session.clone();
        let Session { ranking, answered, settings, .. } = &*session;
        let mut by_address = HashMap::new();
        for shard in self.sources[failed].shards.clone() {
            let is_here = self.terms.routes[shard].0 as usize == failed;
            let Some(first) =
                answered[shard].as_ref().filter(|first| is_here && !first.has_context)
            else {
                continue;
            };
            let mut others =
                ranking.shards[shard].copies.iter().filter(|copy| *copy != first.node.address());
            if let Some(copy) = others.nth(self.moves[shard]) {
                self.moves[shard] += 1;
                let node = settings.client.remote(copy);
                self.route(&mut by_address, shard, &node);
            }
        }
        if !by_address.is_empty() {
            self.deal(&self.count_ids(), |source| {
                source == failed || by_address.values().any(|&new| new == source)
            })?;
        }
        Ok(self.due().1 != failed)
    }

    /// Gives a shard to the source for `node` among those in `by_address`, or to a new one.
    fn route(&mut self, by_address: &mut HashMap<String, usize>, shard: usize, node: &Remote) {
        let source = *by_address.entry(node.address().to_owned()).or_insert_with(|| {
            self.sources.push(Source::new(node.clone(), &self.terms.session.ranking));
            self.sources.len() - 1
        });
        let shards = &mut self.sources[source].shards;
        self.terms.routes[shard] = (source as u32, shards.len() as u32);
        shards.push(shard);
    }

    fn count_ids(&self) -> Vec<(usize, usize)> {
        let ranking = &self.terms.session.ranking;
        if self.order.is_none() && self.yielded == 0 {
            return ranking.all_ids.clone();
        }
        ranking.count_ids((self.yielded..self.count).map(|at| self.hit_at(at)))
    }

    /// Tells the chosen sources which of the hits that are left they owe.
    fn deal(
        &mut self,
        ids: &[(usize, usize)],
        is_chosen: impl Fn(usize) -> bool,
    ) -> Result<(), Failure> {
        let Session { ranking, kept, .. } = &*self.terms.session;
        let mut owed = vec![(0, 0); self.sources.len()];
        for (&(hits, bytes), &(source, shard)) in ids.iter().zip(&self.terms.routes) {
            if hits > 0 && is_chosen(source as usize) {
                owed[source as usize].0 += hits;
                owed[source as usize].1 += wanted_len(shard, hits, bytes);
            }
        }
        let capacity =
            |&(hits, bytes): &(usize, usize)| if hits > 0 { wanted_capacity(bytes) } else { 0 };
        let charge = kept.try_reserve(owed.iter().map(capacity).sum());
        let charge = charge.map_err(|trip| {
            Failure::tripped(format_args!("fetching {} hits", self.count), &trip)
        })?;

        let mut lists: Vec<_> = owed.iter().map(capacity).map(Vec::with_capacity).collect();
        let routes = &self.terms.routes;
        match &self.order {
            None => ranking.deal(self.yielded..self.count, routes, &mut lists),
            Some(order) => ranking.deal(order[self.yielded..].iter().copied(), routes, &mut lists),
        }
        for (index, (list, (left, _))) in lists.into_iter().zip(owed).enumerate() {
            if is_chosen(index) {
                self.sources[index].owe(Cursor { left, bytes: list.into() });
            }
        }
        self.charges.push(charge);
        Ok(())
    }

    fn keep_statistics(&mut self, source: usize, statistics: &[u8]) -> Result<(), Failure> {
        if !statistics.is_empty() {
            let address = self.sources[source].node.address().to_owned();
            let charge = self.terms.budget.try_reserve(
                2 * size_of::<Charged<(String, Bytes)>>() + address.len() + statistics.len(),
            )?;
            // A copy, because a slice would keep the whole chunk.
            self.statistics.push(charge.pay_for((address, Bytes::copy_from_slice(statistics))));
        }
        Ok(())
    }
}

/// A timeout that starts anew if nobody was there when it ran out: a reader who gave up and has
/// come back has not been kept waiting by the node.
async fn while_awaited<T>(patience: Duration, work: impl Future<Output = T>) -> Option<T> {
    let mut work = std::pin::pin!(work);
    loop {
        let started = Instant::now();
        let outcome = timeout(patience, &mut work).await.ok();
        if outcome.is_some() || started.elapsed().saturating_sub(patience) < Duration::from_secs(1)
        {
            return outcome;
        }
    }
}

#[cold]
fn fetch_error(node: &Remote, failure: Failure) -> SearchError {
    SearchError::Fetch { node: node.address().to_owned(), failure }
}
