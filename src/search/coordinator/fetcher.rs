//! The fetch's shell: it makes the requests that the [`FetchPlan`] calls for, reads their answers,
//! and keeps the time.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryStreamExt};
use tokio::task::yield_now;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::feeder::Feeder;
use super::finished_query::FinishedQuery;
use super::node_fetch::FetchMethod;
use super::plan::FetchPlan;
use super::recovery::{Recovery, Remedy};
use super::stall_timer::StallTimer;
use crate::breaker::{Breaker, Charged, Share};
use crate::failure::{Code, Failure};
use crate::rpc::{Message, Streaming};
use crate::search::SearchError;
use crate::search::messages::{
    self, FetchChunk, FetchFinal, FetchHits, FetchPageRequest, FetchStart, LongFetchRequest,
};

/// A smaller chunk would save less than its call costs.
const MIN_CHUNK_BYTES: usize = 1024;

/// How many hits for each node are listed before a long fetch's requests go out.
const FIRST_LISTED_HITS: usize = 4096;

/// A fetch starts before all its ids are listed only if it has this many times the first hits.
const EARLY_START_FACTOR: usize = 4;

pub(super) type Statistics = Charged<NodeStatistics>;

/// What the engine of one node reported.
pub(super) struct NodeStatistics {
    pub node: String,
    pub bytes: Bytes,
}

pub(super) struct Fetcher<O> {
    pub plan: FetchPlan,
    options: Arc<O>,
    /// One item for each of the plan's node fetches.
    requests: Vec<Request>,
    recovery: Recovery,
    /// What the chunks are charged to.
    budget: Breaker,
    share: Option<Share>,
    is_collecting: bool,
    pub statistics: Vec<Statistics>,
}

#[derive(Default)]
enum Request {
    #[default]
    Idle,
    /// Made before any of its hits is due, so that the nodes start together.
    Early(EarlyRequest),
    /// The stream is dropped first, so that its call counts as cancelled.
    Streaming(Streaming<FetchChunk, FetchFinal>, Option<Feeder>),
}

/// A request that is being opened. On an existing connection that takes no time, and so needs no
/// task.
enum EarlyRequest {
    Done(Result<Opened, Failure>),
    Running(AbortOnDropHandle<Result<Opened, Failure>>),
}

impl EarlyRequest {
    fn start(mut request: BoxFuture<'static, Result<Opened, Failure>>) -> Self {
        match (&mut request).now_or_never() {
            Some(opened) => Self::Done(opened),
            None => Self::Running(AbortOnDropHandle::new(tokio::spawn(request.in_current_span()))),
        }
    }

    async fn opened(self) -> Result<Opened, Failure> {
        match self {
            Self::Done(opened) => opened,
            Self::Running(task) => {
                task.await.map_err(|error| Failure::permanent(Code::INTERNAL, error))?
            }
        }
    }
}

enum Opened {
    Stream(Streaming<FetchChunk, FetchFinal>, Option<Feeder>),
    /// A page, or the end of a stream.
    Final(Charged<FetchFinal>),
}

impl<O: Message> Fetcher<O> {
    pub(super) fn new(query: Arc<FinishedQuery>, options: O, order: Option<Vec<usize>>) -> Self {
        Self {
            budget: query.settings.budget.clone(),
            plan: FetchPlan::new(query, order),
            options: Arc::new(options),
            requests: Vec::new(),
            recovery: Recovery::default(),
            share: None,
            is_collecting: false,
            statistics: Vec::new(),
        }
    }

    /// Counts the chunks from here on among what the search keeps.
    pub(super) fn keep_all(&mut self) {
        self.is_collecting = true;
        self.budget = self.plan.query.kept.budget().clone();
    }

    /// Waits until the plan has the next hit, or has given it up.
    pub(super) async fn refill(mut self: Box<Self>) -> Result<Box<Self>, SearchError> {
        if self.plan.node_fetches.is_empty() {
            self.begin().await.map_err(SearchError::coordinator)?;
        }
        let timeout = self.plan.query.settings.timeout;
        let mut timer = StallTimer::new(timeout);
        self.recovery.begin_hit();
        let (mut pause, mut own_trip) = (Duration::ZERO, None);
        loop {
            self.requests.resize_with(self.plan.node_fetches.len(), Request::default);
            let remedy = match timer.wait(self.await_due(pause)).await {
                Some(Ok(())) => return Ok(self),
                Some(Err(failure)) => {
                    self.end_failed_request(&failure);
                    own_trip = failure.is_own_trip().then(|| failure.clone());
                    self.recovery.handle_failure(&mut self.plan, failure)
                }
                None => self
                    .time_out(timeout, own_trip.take())
                    .and_then(|failure| self.recovery.give_up(&mut self.plan, failure)),
            };
            pause = match remedy.map_err(|failure| self.own_error(failure))? {
                Remedy::AskAfter(pause) => pause,
                Remedy::AskWithNewTimeout => {
                    timer.restart();
                    Duration::ZERO
                }
            };
        }
    }

    async fn begin(&mut self) -> Result<(), Failure> {
        self.plan.begin()?;
        let (settings, count) = (&self.plan.query.settings, self.plan.node_fetches.len());
        let mut share = settings.budget.share(settings.chunk_bytes.saturating_mul(count));
        if share.is_squeezed() {
            share.grow();
        }
        self.share = Some(share);
        // The nodes of a long fetch get to work on its first ids while the others are listed.
        let first_hits = FIRST_LISTED_HITS.saturating_mul(count);
        let starts_early = self.plan.left() / EARLY_START_FACTOR > first_hits
            && !self.share.as_ref().is_some_and(Share::is_squeezed)
            && self
                .plan
                .node_fetches
                .iter()
                .all(|node_fetch| node_fetch.method == FetchMethod::LongStream);
        self.plan.list_ids(if starts_early { first_hits } else { usize::MAX });
        let due = self.plan.due();
        self.requests.resize_with(count, Request::default);
        // The one that is due goes first, so that it is the last to find no room.
        for node_fetch in (due..count).chain(0..due) {
            self.requests[node_fetch] = Request::Early(EarlyRequest::start(self.ask(node_fetch)));
        }
        if starts_early {
            yield_now().await;
            self.plan.list_ids(usize::MAX);
        }
        Ok(())
    }

    /// Decides whose fault a timeout is. `Ok` has the failure to charge to the node that is due. An
    /// error means that the coordinator's own budget was the cause, and ends the fetch.
    fn time_out(
        &mut self,
        timeout: Duration,
        own_trip: Option<Failure>,
    ) -> Result<Failure, Failure> {
        let timed_out = |why: &str| {
            Failure::temporary(Code::TIMED_OUT, format_args!("timed out after {timeout:?} {why}"))
        };
        match (&self.requests[self.plan.due()], own_trip) {
            (Request::Streaming(stream, _), _) if stream.is_waiting_for_room() => {
                Err(timed_out("of waiting for room in the search's budget; keep less, or raise it"))
            }
            (Request::Idle, Some(refusal)) => Err(refusal),
            _ => {
                let failure = timed_out("without a hit; check the node, or allow more time");
                self.end_failed_request(&failure);
                Ok(failure)
            }
        }
    }

    /// Reads the node fetch that is due, until it has a hit.
    async fn await_due(&mut self, pause: Duration) -> Result<(), Failure> {
        if !pause.is_zero() {
            sleep(pause).await;
        }
        let due = self.plan.due();
        while self.plan.node_fetches[due].lost.is_none()
            && !self.plan.node_fetches[due].assembly.has_hits()
        {
            if let Request::Streaming(stream, feeder) = &mut self.requests[due]
                && let Some(chunk) = stream.try_next().await?
            {
                let (FetchChunk::Start(FetchStart { hits, .. })
                | FetchChunk::Hits(FetchHits { hits, .. })) = &*chunk;
                if let Some(feeder) = feeder {
                    feeder.note_chunk(hits.count(), hits.bytes(), stream.window_bytes());
                }
                self.plan.node_fetches[due].assembly.push_chunk(chunk.into_inner())?;
                continue;
            }
            let opened = match mem::take(&mut self.requests[due]) {
                Request::Streaming(ended, _) => Opened::Final(ended.reply().await?),
                Request::Early(early) => early.opened().await?,
                Request::Idle => {
                    self.share.iter_mut().filter(|share| share.is_squeezed()).for_each(Share::grow);
                    self.ask(due).await?
                }
            };
            match opened {
                Opened::Stream(stream, feeder) => {
                    self.requests[due] = Request::Streaming(stream, feeder)
                }
                Opened::Final(last) => {
                    self.keep_statistics(due, &last.statistics)?;
                    self.plan.node_fetches[due].handle_final(last.into_inner())?;
                }
            }
        }
        self.plan.node_fetches[due].assembly.check()
    }

    fn ask(&mut self, node_fetch: usize) -> BoxFuture<'static, Result<Opened, Failure>> {
        let (chunk_bytes, window_bytes) = self.chunk_and_window_bytes();
        let is_squeezed = self.share.as_ref().is_some_and(Share::is_squeezed);
        let (query, node_fetch) = (&*self.plan.query, &mut self.plan.node_fetches[node_fetch]);
        let FinishedQuery { settings, nodes, kept, .. } = query;
        let node = nodes.remote(node_fetch.target.node);
        let (fetch, unsent) = node_fetch.request(query, self.options.clone(), is_squeezed);
        if node_fetch.is_paged() {
            let max_bytes = u32::try_from(chunk_bytes).unwrap_or(u32::MAX);
            let call = settings
                .apply(node.call(messages::fetch_page(), FetchPageRequest { fetch, max_bytes }));
            let call = call.budget(&self.budget).keeping(kept).timeout(settings.timeout);
            return Box::pin(async { call.await.map(Opened::Final) });
        }
        if let Some(unsent) = unsent {
            let request = LongFetchRequest { fetch, more_hits: unsent.more_hits as u64 };
            let call = settings.apply(node.duplex(messages::fetch_long(), request));
            let call = call.budget(&self.budget).keeping(kept).chunk_bytes(chunk_bytes);
            let call = if let Some(bytes) = window_bytes { call.window_bytes(bytes) } else { call };
            return Box::pin(async move {
                let (sink, stream) = call.await?;
                Ok(Opened::Stream(stream, Some(Feeder::start(sink, unsent))))
            });
        }
        let call = settings.apply(node.stream(messages::fetch(), fetch));
        let call = call.budget(&self.budget).keeping(kept).chunk_bytes(chunk_bytes);
        let call = if let Some(bytes) = window_bytes { call.window_bytes(bytes) } else { call };
        Box::pin(async { call.await.map(|stream| Opened::Stream(stream, None)) })
    }

    /// Divides the fetch's share among its nodes. With whole chunks, a stream has the usual window.
    fn chunk_and_window_bytes(&self) -> (usize, Option<usize>) {
        let settings = &self.plan.query.settings;
        let each = self.share.as_ref().map_or(0, Share::bytes) / self.plan.node_fetches.len();
        let chunk_bytes = each.max(MIN_CHUNK_BYTES).min(settings.chunk_bytes);
        // The window shrinks with the chunks, so that no one search takes all the read-ahead.
        let window_bytes =
            settings.window_bytes as u128 * chunk_bytes as u128 / settings.chunk_bytes as u128;
        (chunk_bytes, (chunk_bytes < settings.chunk_bytes).then_some(window_bytes as usize))
    }

    fn end_failed_request(&mut self, failure: &Failure) {
        let due = self.plan.due();
        let node = self.plan.query.nodes.address(self.plan.node_fetches[due].target.node);
        tracing::debug!(node = &**node, %failure, "a fetch was interrupted");
        self.requests[due] = Request::Idle;
        if failure.is_own_trip() {
            // Early answers give their memory to the one that is due, and are asked for again.
            let early = self.requests.iter_mut().filter(|other| matches!(other, Request::Early(_)));
            early.for_each(|request| *request = Request::Idle);
        }
    }

    fn own_error(&self, failure: Failure) -> SearchError {
        let advice = "the whole result does not fit the budget; read it as a stream instead";
        SearchError::coordinator(if self.is_collecting {
            failure.with_context(advice)
        } else {
            failure
        })
    }

    fn keep_statistics(&mut self, node_fetch: usize, statistics: &[u8]) -> Result<(), Failure> {
        if !statistics.is_empty() {
            let address =
                self.plan.query.nodes.address(self.plan.node_fetches[node_fetch].target.node);
            // The size counts twice, because a `Vec` may have as much spare capacity as contents.
            let bytes = 2 * size_of::<Statistics>() + address.len() + statistics.len();
            // A copy, because a slice would keep the whole chunk.
            let copy = NodeStatistics {
                node: address.to_string(),
                bytes: Bytes::copy_from_slice(statistics),
            };
            self.statistics.push(self.budget.try_reserve(bytes)?.pay_for(copy));
        }
        Ok(())
    }
}
