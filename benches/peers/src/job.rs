//! What a measurement is, and what a stack must be able to do for it.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::link::Link;
use crate::stacks::Stack;

pub const REQUEST: &[u8] = &[7; 128];
pub const REPLY: &[u8] = &[9; 256];

const SLOW_STEP_BYTES: usize = 256 << 10;
const SLOW_PAUSE: Duration = Duration::from_millis(50);

/// What both processes of one measurement are told.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Setup {
    pub stack: Stack,
    pub job: Job,
    pub link: Link,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Job {
    Throughput(Fetch),
    /// Sends each hit as a chunk.
    Upload(Fetch),
    CallMedian,
    CallRate,
    /// Small calls beside so many fetches.
    CallTailBeside(Fetch, usize),
    /// Whole searches, for the page after so many hits.
    Search {
        skip: usize,
    },
    /// Runs a load once, from connecting to the last hit.
    Once(Load, Metric),
}

impl Job {
    /// Its hits, if it has any.
    pub fn fetch(self) -> Fetch {
        match self {
            Self::Throughput(fetch) | Self::Upload(fetch) | Self::CallTailBeside(fetch, _) => fetch,
            Self::Once(load, _) => load.fetch,
            Self::CallMedian | Self::CallRate | Self::Search { .. } => Fetch::default(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Metric {
    Millis,
    PeakResident,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Fetch {
    pub hits: usize,
    pub hit_bytes: usize,
    pub shards: usize,
    pub is_slow: bool,
    /// Whether shardwire has `Compression::Auto`.
    pub may_compress: bool,
    pub budget_bytes: Option<usize>,
    /// The window of both stacks, if not their usual one.
    pub window_bytes: Option<usize>,
}

impl Fetch {
    pub fn new(hits: usize, hit_bytes: usize) -> Self {
        Self { hits, hit_bytes, shards: 1, ..Self::default() }
    }

    pub fn bytes(self) -> usize {
        self.hits * self.hit_bytes
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Load {
    pub fetch: Fetch,
    pub streams: usize,
    pub connections: usize,
}

/// One connection of a stack. Clones share it.
pub trait Peer: Clone + Send + Sync + 'static {
    /// What a stack does once before it can fetch the same hits again and again.
    type Prepared: Send + Sync + 'static;

    fn connect(
        address: &str,
        count: usize,
        setup: Setup,
    ) -> impl Future<Output = Result<Vec<Self>>> + Send;

    /// Sends [`REQUEST`], and returns the length of the reply.
    fn call(&mut self) -> impl Future<Output = Result<usize>> + Send;

    fn prepare(&mut self, _: Fetch) -> impl Future<Output = Result<Self::Prepared>> + Send {
        async { bail!("this stack has no streams") }
    }

    /// Shows every hit to the consumer.
    fn fetch(
        &mut self,
        _: &Self::Prepared,
        _: &mut Consumer,
    ) -> impl Future<Output = Result<()>> + Send {
        async { bail!("this stack has no streams") }
    }

    /// Returns how many bytes the server has counted.
    fn upload(&mut self, _chunks: &'static [Bytes]) -> impl Future<Output = Result<usize>> + Send {
        async { bail!("this stack has no streams") }
    }
}

/// A stack's coordinator, with one connection to each node. Clones share them.
pub trait Coordinator: Clone + Send + Sync + 'static {
    fn connect(addresses: &[&str], setup: Setup) -> impl Future<Output = Result<Self>> + Send;

    /// Queries, shows `check` each document of the page after `skip` hits, and has the nodes release
    /// their contexts.
    fn search(
        &mut self,
        term: usize,
        skip: usize,
        check: &mut (impl FnMut(&[u8]) + Send),
    ) -> impl Future<Output = Result<()>> + Send;
}

/// Counts what arrives, and is slow if told to be.
pub struct Consumer {
    hits: usize,
    bytes: usize,
    next_pause_bytes: usize,
}

impl Consumer {
    /// Fetches once, and checks that everything came.
    pub async fn read<P: Peer>(peer: &mut P, prepared: &P::Prepared, fetch: Fetch) -> Result<()> {
        let next_pause_bytes = if fetch.is_slow { SLOW_STEP_BYTES } else { usize::MAX };
        let mut consumer = Self { hits: 0, bytes: 0, next_pause_bytes };
        peer.fetch(prepared, &mut consumer).await?;
        let Self { hits, bytes, .. } = consumer;
        ensure!((hits, bytes) == (fetch.hits, fetch.bytes()), "{hits} hits of {bytes} bytes came");
        Ok(())
    }

    /// Returns whether to [pause](Consumer::pause).
    #[inline]
    pub fn take(&mut self, hits: usize, bytes: usize) -> bool {
        self.hits += hits;
        self.bytes += bytes;
        self.bytes >= self.next_pause_bytes
    }

    pub async fn pause(&mut self) {
        self.next_pause_bytes += SLOW_STEP_BYTES;
        tokio::time::sleep(SLOW_PAUSE).await;
    }
}
