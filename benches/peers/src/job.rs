//! What a client process measures. Every stack goes through this same code.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

pub const REQUEST: &[u8] = &[7; 128];
pub const REPLY: &[u8] = &[9; 256];

const WARM_UP: Duration = Duration::from_millis(100);
const MEASURE: Duration = Duration::from_millis(400);
const CALLS_IN_FLIGHT: usize = 64;
const SLOW_STEP_BYTES: usize = 256 << 10;
const SLOW_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Job {
    Throughput(Fetch),
    CallMedian,
    CallRate,
    CallTailBeside(Fetch),
    /// Runs a load once, from connecting to the last hit.
    Once(Load, Metric),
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
    pub budget_bytes: Option<usize>,
    pub window_bytes: Option<usize>,
}

impl Fetch {
    pub fn new(hits: usize, hit_bytes: usize) -> Self {
        Self { hits, hit_bytes, shards: 1, ..Self::default() }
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
        fetch: Fetch,
    ) -> impl Future<Output = Result<Vec<Self>>> + Send;

    /// Sends [`REQUEST`], and returns the length of the reply.
    fn call(&mut self) -> impl Future<Output = Result<usize>> + Send;

    fn prepare(&mut self, fetch: Fetch) -> impl Future<Output = Result<Self::Prepared>> + Send;

    /// Shows every hit to the consumer.
    fn fetch(
        &mut self,
        prepared: &Self::Prepared,
        consumer: &mut Consumer,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// Counts what arrives, and is slow if told to be.
pub struct Consumer {
    hits: usize,
    bytes: usize,
    next_pause_bytes: usize,
}

impl Consumer {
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

pub async fn measure<P: Peer>(address: &str, job: Job) -> Result<f64> {
    let connect = async |fetch| P::connect(address, 1, fetch).await?.pop().context("no connection");
    match job {
        Job::Throughput(fetch) => throughput(connect(fetch).await?, fetch).await,
        Job::CallMedian => latency(connect(Fetch::default()).await?, 0.5).await,
        Job::CallRate => call_rate(connect(Fetch::default()).await?).await,
        Job::CallTailBeside(fetch) => tail_beside(connect(fetch).await?, fetch).await,
        Job::Once(load, metric) => once::<P>(address, load, metric).await,
    }
}

async fn checked_call(peer: &mut impl Peer) -> Result<()> {
    let bytes = peer.call().await?;
    ensure!(bytes == REPLY.len(), "a reply had {bytes} bytes");
    Ok(())
}

async fn checked_fetch<P: Peer>(peer: &mut P, prepared: &P::Prepared, fetch: Fetch) -> Result<()> {
    let next_pause_bytes = if fetch.is_slow { SLOW_STEP_BYTES } else { usize::MAX };
    let mut consumer = Consumer { hits: 0, bytes: 0, next_pause_bytes };
    peer.fetch(prepared, &mut consumer).await?;
    let Consumer { hits, bytes, .. } = consumer;
    ensure!(
        (hits, bytes) == (fetch.hits, fetch.hits * fetch.hit_bytes),
        "{hits} hits of {bytes} bytes came"
    );
    Ok(())
}

async fn throughput(mut peer: impl Peer, fetch: Fetch) -> Result<f64> {
    let prepared = peer.prepare(fetch).await?;
    let mut megabytes_per_second = 0.0;
    for duration in [WARM_UP, MEASURE] {
        let (started, mut bytes) = (Instant::now(), 0);
        while started.elapsed() < duration {
            checked_fetch(&mut peer, &prepared, fetch).await?;
            bytes += fetch.hits * fetch.hit_bytes;
        }
        megabytes_per_second = bytes as f64 / 1e6 / started.elapsed().as_secs_f64();
    }
    Ok(megabytes_per_second)
}

async fn latency(mut peer: impl Peer, quantile: f64) -> Result<f64> {
    let mut nanos = Histogram::<u64>::new(3)?;
    for duration in [WARM_UP, MEASURE] {
        nanos.reset();
        let started = Instant::now();
        while started.elapsed() < duration {
            let sent = Instant::now();
            checked_call(&mut peer).await?;
            nanos.record(sent.elapsed().as_nanos() as u64)?;
        }
    }
    Ok(nanos.value_at_quantile(quantile) as f64 / 1e3)
}

async fn call_rate(peer: impl Peer) -> Result<f64> {
    let mut rate = 0.0;
    for duration in [WARM_UP, MEASURE] {
        let (stop, mut callers) = (Arc::new(AtomicBool::new(false)), JoinSet::new());
        let started = Instant::now();
        for _ in 0..CALLS_IN_FLIGHT {
            let (mut peer, stop) = (peer.clone(), stop.clone());
            callers.spawn(async move {
                let mut calls = 0;
                while !stop.load(Ordering::Relaxed) {
                    checked_call(&mut peer).await?;
                    calls += 1;
                }
                Ok(calls)
            });
        }
        tokio::time::sleep(duration).await;
        stop.store(true, Ordering::Relaxed);
        let calls: u64 = callers.join_all().await.into_iter().sum::<Result<_>>()?;
        rate = calls as f64 / started.elapsed().as_secs_f64();
    }
    Ok(rate)
}

async fn tail_beside(mut peer: impl Peer, fetch: Fetch) -> Result<f64> {
    let prepared = peer.prepare(fetch).await?;
    checked_fetch(&mut peer, &prepared, fetch).await?;
    let (caller, stop) = (peer.clone(), Arc::new(AtomicBool::new(false)));
    let stopped = stop.clone();
    let fetching = tokio::spawn(async move {
        while !stopped.load(Ordering::Relaxed) {
            checked_fetch(&mut peer, &prepared, fetch).await?;
        }
        anyhow::Ok(())
    });
    let tail = latency(caller, 0.99).await?;
    stop.store(true, Ordering::Relaxed);
    fetching.await??;
    Ok(tail)
}

async fn once<P: Peer>(address: &str, load: Load, metric: Metric) -> Result<f64> {
    let Load { fetch, streams, connections } = load;
    if metric == Metric::Millis {
        // The server makes its hits when they are first asked for, which is not to be timed.
        let mut peers = P::connect(address, 1, fetch).await?;
        let prepared = peers[0].prepare(fetch).await?;
        checked_fetch(&mut peers[0], &prepared, fetch).await?;
    }
    let started = Instant::now();
    let mut fetches = JoinSet::new();
    for mut peer in P::connect(address, connections, fetch).await?.into_iter().cycle().take(streams)
    {
        fetches.spawn(async move {
            let prepared = peer.prepare(fetch).await?;
            checked_fetch(&mut peer, &prepared, fetch).await
        });
    }
    fetches.join_all().await.into_iter().collect::<Result<()>>()?;
    match metric {
        Metric::Millis => Ok(started.elapsed().as_secs_f64() * 1e3),
        Metric::PeakResident => peak_resident_mib(),
    }
}

fn peak_resident_mib() -> Result<f64> {
    let status =
        fs::read_to_string("/proc/self/status").context("peak memory is read on Linux only")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
