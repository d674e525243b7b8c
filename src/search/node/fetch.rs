//! Answers a fetch: asks the engine for windows of documents, and cuts them into chunks.

use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::contexts::Hold;
use super::engine::FetchJob;
use super::{DataNode, Engine, FetchWindow};
use crate::failure::{Code, Failure};
use crate::rpc::{ChunkSender, Context};
use crate::search::Query;
use crate::search::messages::{
    FetchChunk, FetchFinal, FetchHits, FetchPageRequest, FetchRequest, FetchStart,
};
use crate::search::packed::{Cursor, Document, Packed, take_wanted};
use crate::util::lock;
use crate::wire::{DecodeError, Payload};

/// The most that a chunk's own fields take, statistics aside.
const ENVELOPE_BYTES: usize = 48;

/// The first window is small, because nothing is known yet of how large the documents are.
const FIRST_WINDOW_HITS: usize = 16;
const MAX_WINDOW_HITS: usize = 4096;

/// A visit to the engine is worth this much, however small the chunks are.
const MIN_WINDOW_BYTES: usize = 16 << 10;

type Window<E> = FetchWindow<<E as Engine>::Query, <E as Engine>::Context>;
type Options<E> = <<E as Engine>::Query as Query>::FetchOptions;

pub(super) async fn stream<E: Engine>(
    node: DataNode<E>,
    request: FetchRequest<Options<E>>,
    mut chunks: ChunkSender<FetchChunk>,
    call: Context,
) -> Result<FetchFinal, Failure> {
    let total = request.hits.count() as u64;
    let mut producer = Producer::new(node, request, chunks.chunk_bytes(), call)?;
    let mut position = 0;
    loop {
        let hits = producer.next_chunk().await?;
        let end = position + hits.count() as u64;
        let chunk = match position {
            _ if end == total => return Ok(producer.finish(position, hits)),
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
    call: Context,
) -> Result<FetchFinal, Failure> {
    let mut producer = Producer::new(node, request.fetch, request.max_bytes as usize, call)?;
    let hits = producer.next_chunk().await?;
    Ok(producer.finish(0, hits))
}

struct Producer<E: Engine> {
    engine: Arc<E>,
    job: Arc<FetchJob<E::Query, E::Context>>,
    _hold: Hold<E::Context>,
    /// The hits that the engine has not been asked for, or has left for later.
    unread: Cursor,
    /// The last window, its documents, and how many of them are in a chunk already.
    window: Option<Window<E>>,
    ready: Vec<Result<Option<Bytes>, Failure>>,
    taken: usize,
    room_bytes: usize,
    /// The mean size of the documents in the last chunk.
    document_bytes: Option<usize>,
}

impl<E: Engine> Producer<E> {
    fn new(
        node: DataNode<E>,
        request: FetchRequest<Options<E>>,
        chunk_bytes: usize,
        call: Context,
    ) -> Result<Self, Failure> {
        let hold = node.contexts.hold(request.search);
        let shards = request.shards.into_iter().map(|shard| match hold.get(&shard.id) {
            _ if !shard.has_context => Ok((shard, None)),
            Some(open) => Ok((shard, Some(open))),
            None => {
                let message =
                    "its context is gone, as its lease ran out or the node restarted; search again";
                Err(name_shard(Failure::temporary(Code::CONTEXT_LOST, message), &shard.id))
            }
        });
        let shards = shards.collect::<Result<_, _>>()?;
        let chunk_bytes = chunk_bytes.min(node.max_chunk_bytes);
        let job = FetchJob {
            shards,
            options: request.options.0,
            call,
            enough_bytes: chunk_bytes.max(MIN_WINDOW_BYTES),
            statistics: Mutex::default(),
        };
        Ok(Self {
            engine: node.engine,
            job: Arc::new(job),
            _hold: hold,
            unread: request.hits.into_cursor(),
            window: None,
            ready: Vec::new(),
            taken: 0,
            room_bytes: chunk_bytes.saturating_sub(ENVELOPE_BYTES),
            document_bytes: None,
        })
    }

    /// The hits that fit a chunk, and at least one if any is left.
    async fn next_chunk(&mut self) -> Result<Packed<Document>, Failure> {
        let copied_bytes = self.document_bytes.filter(|&bytes| bytes < Payload::BY_REFERENCE_BYTES);
        let mut hits =
            Packed::<Document>::with_capacity(copied_bytes.map_or(0, |_| self.room_bytes));
        while self.fill(&mut hits)? && self.unread.left > 0 {
            self.read_window().await?;
        }
        Ok(hits.sealed())
    }

    /// Moves documents that are ready into the chunk. Returns whether it has room for more.
    fn fill(&mut self, hits: &mut Packed<Document>) -> Result<bool, Failure> {
        let room_bytes = self.room_bytes.saturating_sub(Packed::<Document>::OVERHEAD_BYTES);
        let first = self.taken;
        let mut has_room = true;
        for document in &self.ready[first..] {
            let source = document.as_ref().map_err(|failure| self.blame(failure.clone()))?;
            has_room = hits.count() == 0
                || hits.bytes() + source.as_ref().map_or(0, Bytes::len) <= room_bytes;
            if !has_room {
                break;
            }
            hits.push(source.as_ref());
            self.taken += 1;
        }
        // What has been copied is not held while the chunk waits for credit.
        self.ready[first..self.taken].fill_with(|| Ok(None));
        has_room &= hits.count() == 0 || hits.bytes() < room_bytes;
        self.document_bytes = hits.bytes().checked_div(hits.count()).or(self.document_bytes);
        Ok(has_room)
    }

    async fn read_window(&mut self) -> Result<(), Failure> {
        let hits =
            self.document_bytes.map_or(FIRST_WINDOW_HITS, |bytes| self.job.enough_bytes / bytes);
        let count = hits.clamp(1, MAX_WINDOW_HITS).min(self.unread.left);
        let bytes = self.measure(count)?;
        let window =
            FetchWindow { job: self.job.clone(), hits: self.unread.bytes.slice(..bytes), count };
        let sources = self.engine.fetch(window.clone()).await;
        let given = sources.len();
        if !(1..=count).contains(&given) {
            let message = format_args!("the engine gave {given} documents for a window of {count}");
            return Err(Failure::permanent(Code::INTERNAL, message));
        }
        let bytes = if given == count { bytes } else { self.measure(given)? };
        self.unread.advance(given, bytes).map_err(|error| bad_list(&error))?;
        self.window = Some(window);
        (self.ready, self.taken) = (sources, 0);
        Ok(())
    }

    /// Checks the next `count` hits of the request, and returns how many bytes they take.
    fn measure(&self, count: usize) -> Result<usize, Failure> {
        let mut rest = &self.unread.bytes[..];
        for _ in 0..count {
            let (shard, _) = take_wanted(&mut rest).map_err(|error| bad_list(&error))?;
            if shard >= self.job.shards.len() {
                return Err(bad_list(&DecodeError::invalid(
                    "a hit names a shard that is not listed",
                )));
            }
        }
        Ok(self.unread.bytes.len() - rest.len())
    }

    /// Names the shard of the next document that is ready.
    fn blame(&self, failure: Failure) -> Failure {
        let window = self.window.as_ref();
        match window.and_then(|window| window.documents().nth(self.taken)) {
            Some(wanted) => name_shard(failure, wanted.shard()),
            None => failure,
        }
    }

    fn finish(&self, position: u64, hits: Packed<Document>) -> FetchFinal {
        let (count, statistics) =
            (position + hits.count() as u64, lock(&self.job.statistics).clone());
        FetchFinal { position, hits, count, statistics }
    }
}

fn name_shard(failure: Failure, shard: &crate::ShardId) -> Failure {
    failure.with_context(format_args!("shard {shard}")).with_first_detail("shard", shard)
}

fn bad_list(error: &DecodeError) -> Failure {
    Failure::undecodable("the fetch's list of hits", error)
}
