//! The fetch as its caller sees it: a stream of hits in the order asked.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use futures_util::future::BoxFuture;
use futures_util::{Stream, TryStreamExt};

use super::fetcher::{Fetcher, Statistics};
use super::finished_query::FinishedQuery;
use super::plan::FetchPlan;
use super::{FetchBatch, Fetched, MissingHit};
use crate::breaker::{Charged, Tally};
use crate::failure::Failure;
use crate::search::{Query, SearchError};

/// The documents of a search's hits, in the order asked, as they arrive.
///
/// Only the node that owes the next hit is read, so a result far larger than the budget passes
/// through, as long as the hits are dropped. After a lost connection it dials again and goes on
/// from the next hit, on another copy if the shard has no context. A stream that ends without an error is complete, and after an error it yields
/// nothing more. Dropping it stops the nodes. Reading is cancel safe.
#[must_use = "a fetch does nothing until it is read"]
pub struct Fetch<Q: Query> {
    state: State<Q::FetchOptions>,
    statistics: Vec<Statistics>,
    batch: FetchBatch,
    kept: Arc<Tally>,
}

type Refill<O> = BoxFuture<'static, Result<Box<Fetcher<O>>, SearchError>>;

enum State<O> {
    Ready(Box<Fetcher<O>>),
    /// The future owns the state, so that a read that is given up loses nothing.
    Refilling(Refill<O>),
    Ended,
    Failed(Box<SearchError>),
}

impl<Q: Query> Fetch<Q> {
    /// The next hits that have arrived, borrowed, or `None` at the end. For small documents this is
    /// quicker than the stream, whose hits each count as a reference to their chunk. Cancel safe.
    ///
    /// # Errors
    /// Those of the stream.
    pub async fn next_batch(&mut self) -> Result<Option<&FetchBatch>, SearchError> {
        let take =
            |plan: &mut FetchPlan, batch: &mut FetchBatch| plan.take_batch(batch).then_some(());
        match poll_fn(|cx| self.poll_slowly(cx, take)).await.transpose()? {
            Some(Ok(())) => Ok(Some(&self.batch)),
            Some(Err(missing)) => Err(self.fail(missing.into())),
            None => Ok(None),
        }
    }

    /// Reads all the hits and keeps them. Dropping the future stops the nodes. To have the
    /// [statistics](Fetch::statistics) too, read the stream instead.
    ///
    /// # Errors
    /// If the fetch fails or has failed, and at once if the result outgrows the budget.
    pub async fn collect(mut self) -> Result<Charged<Vec<Fetched>>, SearchError> {
        if let State::Refilling(refill) = &mut self.state {
            self.state = State::Ready(refill.await?);
        }
        let count = match &mut self.state {
            State::Ready(fetcher) => {
                fetcher.keep_all();
                fetcher.plan.left()
            }
            State::Failed(error) => return Err((**error).clone()),
            State::Refilling(_) | State::Ended => 0,
        };
        let reserved = self.kept.try_reserve(count.saturating_mul(size_of::<Fetched>()));
        let too_many =
            |trip| SearchError::coordinator(Failure::tripped("keeping every hit", &trip));
        let mut all = reserved.map_err(too_many)?.pay_for(Vec::with_capacity(count));
        while let Some(fetched) = self.try_next().await? {
            all.push(fetched);
        }
        Ok(all)
    }

    /// Goes on past a node that is lost, or a shard whose engine fails, and yields each hit that it
    /// then lacks as a [`MissingHit`]. Other copies and redials are tried first, as always.
    /// A fetch that has failed already gives that error again.
    pub fn allow_partial(mut self) -> PartialFetch<Q> {
        if let State::Failed(error) = self.state {
            self.state = State::Refilling(Box::pin(async { Err(*error) }));
        }
        PartialFetch(self)
    }

    /// What the engines [reported](crate::search::FetchWindow::set_statistics) in the replies so
    /// far, each with its node's address. A node below version 3 replies once for each page.
    pub fn statistics(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.statistics.iter().map(|reported| (reported.node.as_str(), &reported.bytes[..]))
    }

    pub(super) fn new(
        query: Arc<FinishedQuery>,
        options: Q::FetchOptions,
        order: Option<Vec<usize>>,
    ) -> Self {
        Self {
            kept: query.kept.clone(),
            state: State::Ready(Box::new(Fetcher::new(query, options, order))),
            statistics: Vec::new(),
            batch: FetchBatch::empty(),
        }
    }

    /// The path for when no hit is at hand: refills the plan until `take` gives something, a hit is
    /// known to be missing, or the fetch ends.
    #[cold]
    fn poll_slowly<T>(
        &mut self,
        cx: &mut Context<'_>,
        take: impl Fn(&mut FetchPlan, &mut FetchBatch) -> Option<T>,
    ) -> Poll<Option<Result<Result<T, MissingHit>, SearchError>>> {
        self.batch.clear();
        loop {
            match &mut self.state {
                State::Ended | State::Failed(_) => return Poll::Ready(None),
                State::Ready(fetcher) => {
                    let plan = &mut fetcher.plan;
                    if let Some(next) =
                        take(plan, &mut self.batch).map(Ok).or_else(|| plan.take_missing().map(Err))
                    {
                        return Poll::Ready(Some(Ok(next)));
                    }
                    if let State::Ready(fetcher) = mem::replace(&mut self.state, State::Ended)
                        && fetcher.plan.left() > 0
                    {
                        self.state = State::Refilling(Box::pin(fetcher.refill()));
                    }
                }
                State::Refilling(refill) => {
                    let mut fetcher =
                        ready!(refill.as_mut().poll(cx)).map_err(|error| self.fail(error))?;
                    self.statistics.append(&mut fetcher.statistics);
                    self.state = State::Ready(fetcher);
                }
            }
        }
    }

    fn fail(&mut self, error: SearchError) -> SearchError {
        self.state = State::Failed(Box::new(error.clone()));
        error
    }
}

impl<Q: Query> Stream for Fetch<Q> {
    type Item = Result<Fetched, SearchError>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let State::Ready(fetcher) = &mut self.state
            && let Some(fetched) = fetcher.plan.take()
        {
            return Poll::Ready(Some(Ok(fetched)));
        }
        let next = ready!(self.poll_slowly(cx, |plan, _| plan.take())?);
        Poll::Ready(next.map(|next| next.map_err(|missing| self.fail(missing.into()))))
    }
}

impl<Q: Query> fmt::Debug for Fetch<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_ended = matches!(self.state, State::Ended | State::Failed(_));
        f.debug_struct("Fetch").field("has_ended", &has_ended).finish_non_exhaustive()
    }
}

/// A [`Fetch`] that goes on without the hits that it cannot get. Made by [`Fetch::allow_partial`].
///
/// It yields every hit once and in order, with its document or with the reason why it has none. It
/// fails only for a cause on this node, such as its budget.
#[must_use = "a fetch does nothing until it is read"]
pub struct PartialFetch<Q: Query>(Fetch<Q>);

impl<Q: Query> PartialFetch<Q> {
    /// See [`Fetch::statistics`].
    pub fn statistics(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.statistics()
    }
}

impl<Q: Query> Stream for PartialFetch<Q> {
    type Item = Result<Result<Fetched, MissingHit>, SearchError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_slowly(cx, |plan, _| plan.take())
    }
}

impl<Q: Query> fmt::Debug for PartialFetch<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PartialFetch").field(&self.0).finish()
    }
}
