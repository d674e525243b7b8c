//! Answers a fetch: asks the engine for windows of documents, and cuts them into chunks.

use std::sync::{Arc, Mutex};

use futures_util::{FutureExt, TryStreamExt};

use super::contexts::{SearchGuard, context_lost};
use super::engine::{FetchJob, ShardToFetch};
use super::sources::ENVELOPE_BYTES;
use super::{DataNode, Engine, FetchWindow, Sources};
use crate::failure::{Code, Failure};
use crate::rpc::{CallContext, ChunkReceiver, ChunkSender};
use crate::search::Query;
use crate::search::messages::{
    FetchChunk, FetchFinal, FetchHits, FetchPageRequest, FetchRequest, FetchStart,
    LongFetchRequest, MoreIds, SHARD_DETAIL, SHARD_INDEX_DETAIL,
};
use crate::search::packed::{Document, Items, Packed, skip_alike, take_wanted};
use crate::util::lock;
use crate::wire::DecodeError;

type Options<E> = <<E as Engine>::Query as Query>::FetchOptions;

pub(super) async fn stream<E: Engine>(
    node: DataNode<E>,
    request: FetchRequest<Options<E>>,
    chunks: ChunkSender<FetchChunk>,
    call: CallContext,
) -> Result<FetchFinal, Failure> {
    send_all(FetchResponder::new(node, request, chunks.chunk_bytes(), call)?, chunks).await
}

pub(super) async fn long_stream<E: Engine>(
    node: DataNode<E>,
    request: LongFetchRequest<Options<E>>,
    ids: ChunkReceiver<MoreIds>,
    chunks: ChunkSender<FetchChunk>,
    call: CallContext,
) -> Result<FetchFinal, Failure> {
    let mut responder = FetchResponder::new(node, request.fetch, chunks.chunk_bytes(), call)?;
    (responder.ids, responder.hits_to_come) = (Some(Box::new(ids)), request.more_hits);
    send_all(responder, chunks).await
}

async fn send_all<E: Engine>(
    mut responder: FetchResponder<E>,
    mut chunks: ChunkSender<FetchChunk>,
) -> Result<FetchFinal, Failure> {
    let total = responder.hits_to_come.saturating_add(responder.unread.left as u64);
    let mut position = 0;
    loop {
        let hits = responder.next_chunk().await?;
        let end = position + hits.count() as u64;
        let chunk = match position {
            _ if end == total => return Ok(responder.finish(position, hits)),
            0 => FetchChunk::Start(FetchStart { total, hits }),
            _ => FetchChunk::Hits(FetchHits { position, hits }),
        };
        chunks.send(chunk).await?;
        position = end;
    }
}

pub(super) async fn page<E: Engine>(
    node: DataNode<E>,
    request: FetchPageRequest<Options<E>>,
    call: CallContext,
) -> Result<FetchFinal, Failure> {
    let mut responder = FetchResponder::new(node, request.fetch, request.max_bytes as usize, call)?;
    let hits = responder.next_chunk().await?;
    Ok(responder.finish(0, hits))
}

/// Makes the chunks of one fetch. It holds the search, so that the lease cannot run out meanwhile.
struct FetchResponder<E: Engine> {
    engine: Arc<E>,
    job: Arc<FetchJob<E::Query, E::Context>>,
    _hold: SearchGuard<E::Context>,
    /// The hits that the engine has not been asked for, or has left for later.
    unread: Items,
    /// In a long fetch, where more hits come from, and how many.
    ids: Option<Box<ChunkReceiver<MoreIds>>>,
    hits_to_come: u64,
    sources: Sources,
    /// The room to wait for before any document is read. Each `send` waits for the next chunk's.
    first_claim: Option<usize>,
}

impl<E: Engine> FetchResponder<E> {
    fn new(
        node: DataNode<E>,
        request: FetchRequest<Options<E>>,
        chunk_bytes: usize,
        call: CallContext,
    ) -> Result<Self, Failure> {
        let hold = node.contexts.hold(request.search);
        // A search that fetches has finished its query, so it needs no hits that were held back.
        drop(hold.take_held_hits());
        let shards = request.shards.into_iter().enumerate().map(|(index, shard)| {
            match hold.get(&shard.id) {
                _ if !shard.has_context => Ok(ShardToFetch { shard, context: None }),
                Some(open) => Ok(ShardToFetch { shard, context: Some(open) }),
                None => Err(name_shard(context_lost(), &shard.id, index)),
            }
        });
        let shards = shards.collect::<Result<_, _>>()?;
        let job =
            FetchJob { shards, options: request.options.0, call, statistics: Mutex::default() };
        let chunk_bytes = chunk_bytes.min(node.max_chunk_bytes);
        Ok(Self {
            engine: node.engine,
            job: Arc::new(job),
            _hold: hold,
            unread: request.hits.into_items(),
            ids: None,
            hits_to_come: 0,
            sources: Sources::new(chunk_bytes),
            first_claim: Some(chunk_bytes),
        })
    }

    /// The hits that fit a chunk, and at least one if any is left.
    async fn next_chunk(&mut self) -> Result<Packed<Document>, Failure> {
        if let Some(bytes) = self.first_claim.take() {
            self.job.call.reserve_answer(bytes).await?;
        }
        let hits = loop {
            if self.unread.left == 0 {
                self.take_more_ids().now_or_never().transpose()?;
            }
            // The caller may wait for the documents so far before it sends more ids, so those go
            // out first.
            let is_starved = self.unread.left == 0 && self.hits_to_come > 0;
            match self.sources.take_chunk(self.unread.left == 0) {
                Some(hits) if is_starved && hits.count() == 0 => self.take_more_ids().await?,
                Some(hits) => break hits,
                None => self.read_window().await?,
            }
        };
        // One long document makes a chunk longer than any before it.
        let envelope_bytes = ENVELOPE_BYTES + lock(&self.job.statistics).len();
        self.job.call.reserve_answer(hits.bytes() + envelope_bytes).await?;
        Ok(hits)
    }

    /// Does nothing if no more are to come. Cancel safe.
    async fn take_more_ids(&mut self) -> Result<(), Failure> {
        let Some(ids) = self.ids.as_mut().filter(|_| self.hits_to_come > 0) else { return Ok(()) };
        let more = ids.try_next().await?.map(|ids| ids.into_inner().hits.into_items());
        let is_due = |more: &Items| (1..=self.hits_to_come).contains(&(more.left as u64));
        self.unread = more.filter(is_due).ok_or_else(|| {
            bad_list(&DecodeError::invalid(
                "its parts do not add up to the number that it announced",
            ))
        })?;
        self.hits_to_come -= self.unread.left as u64;
        Ok(())
    }

    async fn read_window(&mut self) -> Result<(), Failure> {
        let count = self.sources.begin_window(self.unread.left);
        let bytes = self.measure(count)?;
        let window =
            FetchWindow { job: self.job.clone(), hits: self.unread.bytes.slice(..bytes), count };
        let read = self.engine.fetch(window.clone(), &mut self.sources).await;
        let given = self.sources.count();
        read.map_err(|failure| match window.documents().nth(given.min(count - 1)) {
            Some(wanted) => name_shard(failure, wanted.shard(), wanted.shard),
            None => failure,
        })?;
        if !(1..=count).contains(&given) {
            let message = format_args!("the engine gave {given} documents for a window of {count}");
            return Err(Failure::permanent(Code::INTERNAL, message));
        }
        let bytes = if given == count { bytes } else { self.measure(given)? };
        self.unread.advance(given, bytes).map_err(|error| bad_list(&error))
    }

    /// Checks the next `count` hits of the request, and returns how many bytes they take.
    fn measure(&self, count: usize) -> Result<usize, Failure> {
        let mut rest = &self.unread.bytes[..];
        let shards = self.job.shards.len();
        for _ in skip_alike(&mut rest, count, shards)..count {
            let (shard, _) = take_wanted(&mut rest).map_err(|error| bad_list(&error))?;
            if shard >= shards {
                return Err(bad_list(&DecodeError::invalid(
                    "a hit names a shard that is not listed",
                )));
            }
        }
        Ok(self.unread.bytes.len() - rest.len())
    }

    fn finish(&self, position: u64, hits: Packed<Document>) -> FetchFinal {
        let (count, statistics) =
            (position + hits.count() as u64, lock(&self.job.statistics).clone());
        FetchFinal { position, hits, count, statistics }
    }
}

fn name_shard(failure: Failure, shard: &crate::ShardId, index: usize) -> Failure {
    failure
        .with_context(format_args!("shard {shard}"))
        .with_first_detail(SHARD_INDEX_DETAIL, index)
        .with_first_detail(SHARD_DETAIL, shard)
}

fn bad_list(error: &DecodeError) -> Failure {
    Failure::undecodable("the fetch's list of hits", error)
}
