//! The hits that one node owes a fetch: asking for them, as a stream or in pages, and reading them.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;

use super::assembly::Assembly;
use super::ranking::Ranking;
use super::results::Session;
use crate::breaker::{Breaker, Charged};
use crate::failure::{Code, Failure};
use crate::rpc::{Message, Remote, Streaming};
use crate::search::messages::{
    self, FetchChunk, FetchFinal, FetchPageRequest, FetchRequest, FetchShard,
};
use crate::search::packed::Cursor;
use crate::wire::{Nested, Version};

/// How many hits the first page asks for. Later ones go by how many came.
const FIRST_PAGE_HITS: usize = 256;

/// How many hits a squeezed fetch asks for at first. After each answer it asks for twice as many.
const FIRST_SQUEEZED_HITS: usize = 16;

/// What all the sources of one fetch go by.
pub(super) struct Terms<O> {
    pub session: Arc<Session>,
    pub options: Arc<O>,
    /// What the chunks are charged to.
    pub budget: Breaker,
    pub chunk_bytes: usize,
    pub window_bytes: usize,
    /// Whether other fetches have left these far smaller than they could be. A request's chunks
    /// never grow, so the hits are then asked for in several.
    pub is_squeezed: bool,
    /// For each shard of the search, its source and its index in that source's requests.
    pub routes: Vec<(u32, u32)>,
}

pub(super) struct Source {
    pub node: Remote,
    /// The search's numbers of its shards.
    pub shards: Vec<usize>,
    /// The hits that it owes, in the order in which they are due, after the first `delivered`.
    owed: Cursor,
    pub delivered: usize,
    pub assembly: Assembly<Arc<Ranking>>,
    /// How many hits to ask for at once.
    most_hits: usize,
    asked_hits: usize,
    /// How many hits the last request that was answered in full had.
    answered_hits: usize,
    /// Whether the node turned out to have no streams.
    is_paged: bool,
    state: State,
}

enum State {
    Idle,
    /// Asked before any hit is due, so that the nodes start together.
    Early(AbortOnDropHandle<Result<Opened, Failure>>),
    Streaming(Streaming<FetchChunk, FetchFinal>),
}

enum Opened {
    Stream(Streaming<FetchChunk, FetchFinal>),
    Page(Charged<FetchFinal>),
}

impl Source {
    pub(super) fn new(node: Remote, ranking: &Arc<Ranking>) -> Self {
        let versions = node.versions();
        let mut source = Self {
            node,
            shards: Vec::new(),
            owed: Cursor::default(),
            delivered: 0,
            assembly: Assembly::new(ranking.clone(), 0),
            most_hits: usize::MAX,
            asked_hits: 0,
            answered_hits: 0,
            is_paged: false,
            state: State::Idle,
        };
        if versions.is_some_and(|versions| versions.transport() < Version::STREAMS) {
            source.use_pages();
        }
        source
    }

    /// Replaces what it owes. Call this only while no request is open.
    pub(super) fn owe(&mut self, hits: Cursor) {
        (self.owed, self.delivered) = (hits, 0);
    }

    pub(super) fn is_paged(&self) -> bool {
        self.is_paged
    }

    /// Whether its next hit takes a new request.
    pub(super) fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    pub(super) fn ask_early<O: Message>(&mut self, terms: &Terms<O>) {
        self.state = State::Early(AbortOnDropHandle::new(tokio::spawn(self.ask(terms))));
    }

    /// Gives up an early answer, whose memory another node's needs. It is asked for again when due.
    pub(super) fn forget_early(&mut self) {
        if matches!(self.state, State::Early(_)) {
            self.state = State::Idle;
        }
    }

    /// Asks for half as much from now on. Returns whether there is such a thing.
    pub(super) fn halve(&mut self) -> bool {
        self.most_hits = self.asked_hits / 2;
        self.most_hits > 0
    }

    /// Reads the node's next message, and returns its statistics if it ends a request. After an
    /// error, the next call asks again from the first hit that was not delivered.
    pub(super) async fn advance<O: Message>(
        &mut self,
        terms: &Terms<O>,
    ) -> Result<Option<Bytes>, Failure> {
        let opened = match mem::replace(&mut self.state, State::Idle) {
            State::Streaming(stream) => Ok(Opened::Stream(stream)),
            State::Idle => self.ask(terms).await,
            State::Early(task) => {
                task.await.unwrap_or_else(|error| Err(Failure::permanent(Code::INTERNAL, error)))
            }
        };
        let read = match opened {
            Ok(Opened::Stream(stream)) => self.read(stream).await,
            Ok(Opened::Page(page)) => {
                self.most_hits = page.hits.count().saturating_mul(2);
                self.end(page, true)
            }
            Err(failure) => Err(failure),
        };
        match read {
            Err(failure)
                if !self.is_paged && failure.never_ran() && failure.code() == Code::UNSUPPORTED =>
            {
                self.use_pages();
                Ok(None)
            }
            read => read,
        }
    }

    fn use_pages(&mut self) {
        (self.is_paged, self.most_hits) = (true, self.most_hits.min(FIRST_PAGE_HITS));
    }

    async fn read(
        &mut self,
        mut stream: Streaming<FetchChunk, FetchFinal>,
    ) -> Result<Option<Bytes>, Failure> {
        let Some(chunk) = stream.try_next().await? else {
            return self.end(stream.reply().await?, false);
        };
        self.assembly.push_chunk(chunk.into_inner())?;
        self.state = State::Streaming(stream);
        Ok(None)
    }

    fn end(&mut self, last: Charged<FetchFinal>, is_page: bool) -> Result<Option<Bytes>, Failure> {
        let statistics = last.statistics.clone();
        self.assembly.push_final(last.into_inner(), is_page)?;
        self.answered_hits = self.asked_hits;
        Ok(Some(statistics))
    }

    fn ask<O: Message>(&mut self, terms: &Terms<O>) -> BoxFuture<'static, Result<Opened, Failure>> {
        let Session { settings, kept, .. } = &*terms.session;
        let request = self.request(terms);
        self.asked_hits = request.hits.count();
        self.assembly = Assembly::new(terms.session.ranking.clone(), self.asked_hits);
        if self.is_paged {
            let max_bytes = u32::try_from(terms.chunk_bytes).unwrap_or(u32::MAX);
            let call = self
                .node
                .call(messages::fetch_page(), FetchPageRequest { fetch: request, max_bytes });
            let call =
                settings.apply(call).budget(&terms.budget).keeping(kept).timeout(settings.timeout);
            return Box::pin(async { call.await.map(Opened::Page) });
        }
        let call = settings.apply(self.node.stream(messages::fetch(), request));
        let call = call.budget(&terms.budget).keeping(kept);
        let call = call.chunk_bytes(terms.chunk_bytes).window_bytes(terms.window_bytes);
        Box::pin(async { call.await.map(Opened::Stream) })
    }

    fn request<O>(&mut self, terms: &Terms<O>) -> FetchRequest<Arc<O>> {
        let Session { settings, ranking, answered, lease, .. } = &*terms.session;
        self.owed.split_wanted(mem::take(&mut self.delivered), usize::MAX);
        let most_hits = match terms.is_squeezed {
            true => {
                self.most_hits.min(self.answered_hits.saturating_mul(2).max(FIRST_SQUEEZED_HITS))
            }
            false => self.most_hits,
        };
        let hits = self.owed.clone().split_wanted(most_hits, settings.max_request_bytes.max(1));
        let shards = self.shards.iter().map(|&shard| FetchShard {
            id: ranking.shards[shard].id.clone(),
            params: ranking.shards[shard].params.clone(),
            has_context: answered[shard].as_ref().is_some_and(|answered| answered.has_context),
        });
        FetchRequest {
            search: lease.id,
            shards: shards.collect(),
            options: Nested(terms.options.clone()),
            hits,
        }
    }
}
