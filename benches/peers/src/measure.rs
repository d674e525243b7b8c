//! What a client process does. Every stack goes through this same code.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hdrhistogram::Histogram;
use tokio::task::JoinSet;

use crate::job::{Consumer, Coordinator, Fetch, Job, Load, Metric, Peer, REPLY, Setup};
use crate::meter::{Meter, Sample, peak_resident_mib};
use crate::{corpus, index};

const WARM_UP: Duration = Duration::from_millis(100);
pub const CALLS_IN_FLIGHT: usize = 64;
const SEARCHES_IN_FLIGHT: usize = 16;

pub struct Measurement {
    pub setup: Setup,
    /// With commas between them, if the server has several.
    pub address: String,
    pub server_process: u32,
}

impl Measurement {
    pub async fn of_peer<P: Peer>(&self) -> Result<Sample> {
        let mut peers =
            P::connect(&self.address, self.setup.stack.connections(), self.setup).await?;
        let peer = peers.first().context("no connection")?.clone();
        match self.setup.job {
            Job::Throughput(fetch) => self.megabytes(Fetcher::new(peer, fetch).await?, fetch).await,
            Job::Upload(fetch) => self.megabytes(Uploader(peer, fetch), fetch).await,
            Job::CallMedian => self.latency(peer, 0.5).await,
            Job::CallRate => {
                let callers = peers.into_iter().cycle().take(CALLS_IN_FLIGHT).map(Caller);
                self.rate(callers.collect()).await
            }
            Job::CallTailBeside(fetch, count) => {
                let tail = self.tail_beside(peer, fetch, count).await?;
                Ok(Sample::plain(tail.value))
            }
            Job::Once(load, metric) => {
                peers.clear();
                self.once(peer, load, metric).await.map(Sample::plain)
            }
            Job::Search { .. } => bail!("a search needs a coordinator"),
        }
    }

    pub async fn of_coordinator<C: Coordinator>(&self, skip: usize) -> Result<Sample> {
        let coordinator = C::connect(&Vec::from_iter(self.address.split(',')), self.setup).await?;
        let pages = (0..index::TERMS).map(|term| index::expected_page(term, skip)).collect();
        let searcher = Searcher { coordinator, term: 0, skip, pages };
        // The server makes its index when that is first asked for, which is not to be timed.
        searcher.clone().step().await?;
        let searchers = (0..SEARCHES_IN_FLIGHT).map(|term| Searcher { term, ..searcher.clone() });
        self.rate(searchers.collect()).await
    }

    async fn megabytes(&self, mut worker: impl Worker, fetch: Fetch) -> Result<Sample> {
        // The hits are made when they are first needed, which is not to count as warming up.
        worker.step().await?;
        self.megabytes_for(&mut worker, fetch, WARM_UP).await?;
        self.megabytes_for(&mut worker, fetch, self.setup.link.measuring_time()).await
    }

    async fn megabytes_for(
        &self,
        worker: &mut impl Worker,
        fetch: Fetch,
        duration: Duration,
    ) -> Result<Sample> {
        let (meter, mut bytes) = (Meter::start(self.server_process)?, 0);
        while meter.elapsed() < duration {
            worker.step().await?;
            bytes += fetch.bytes();
        }
        meter.rate(bytes as f64 / 1e6)
    }

    async fn latency(&self, peer: impl Peer, quantile: f64) -> Result<Sample> {
        let mut caller = Caller(peer);
        self.latency_for(&mut caller, quantile, WARM_UP).await?;
        self.latency_for(&mut caller, quantile, self.setup.link.measuring_time()).await
    }

    async fn latency_for(
        &self,
        caller: &mut impl Worker,
        quantile: f64,
        duration: Duration,
    ) -> Result<Sample> {
        let (mut nanos, meter) = (Histogram::<u64>::new(3)?, Meter::start(self.server_process)?);
        while meter.elapsed() < duration {
            let sent = Instant::now();
            caller.step().await?;
            nanos.record(sent.elapsed().as_nanos() as u64)?;
        }
        let value = nanos.value_at_quantile(quantile) as f64 / 1e3;
        Ok(Sample { value, ..meter.rate(nanos.len() as f64)? })
    }

    /// How many steps a second the workers make together.
    async fn rate(&self, workers: Vec<impl Worker>) -> Result<Sample> {
        self.rate_for(workers.clone(), WARM_UP).await?;
        self.rate_for(workers, self.setup.link.measuring_time()).await
    }

    async fn rate_for(&self, workers: Vec<impl Worker>, duration: Duration) -> Result<Sample> {
        let meter = Meter::start(self.server_process)?;
        let crew = Crew::start(workers);
        tokio::time::sleep(duration).await;
        meter.rate(crew.stop().await? as f64)
    }

    async fn tail_beside(&self, peer: impl Peer, fetch: Fetch, count: usize) -> Result<Sample> {
        let mut fetcher = Fetcher::new(peer.clone(), fetch).await?;
        fetcher.step().await?;
        let crew = Crew::start(vec![fetcher; count]);
        let tail = self.latency(peer, 0.99).await?;
        crew.stop().await?;
        Ok(tail)
    }

    async fn once<P: Peer>(&self, mut first: P, load: Load, metric: Metric) -> Result<f64> {
        let Load { fetch, streams, connections } = load;
        if metric == Metric::Millis {
            // The server makes its hits when they are first asked for, which is not to be timed.
            let prepared = first.prepare(fetch).await?;
            Consumer::read(&mut first, &prepared, fetch).await?;
        }
        drop(first);
        let (started, mut fetches) = (Instant::now(), JoinSet::new());
        let peers = P::connect(&self.address, connections, self.setup).await?;
        for mut peer in peers.into_iter().cycle().take(streams) {
            fetches.spawn(async move {
                let prepared = peer.prepare(fetch).await?;
                Consumer::read(&mut peer, &prepared, fetch).await
            });
        }
        fetches.join_all().await.into_iter().collect::<Result<()>>()?;
        match metric {
            Metric::Millis => Ok(started.elapsed().as_secs_f64() * 1e3),
            Metric::PeakResident => peak_resident_mib(),
        }
    }
}

/// Does one thing again and again, and checks the result each time.
trait Worker: Clone + Send + 'static {
    fn step(&mut self) -> impl Future<Output = Result<()>> + Send;
}

#[derive(Clone)]
struct Caller<P>(P);

impl<P: Peer> Worker for Caller<P> {
    async fn step(&mut self) -> Result<()> {
        let bytes = self.0.call().await?;
        ensure!(bytes == REPLY.len(), "a reply had {bytes} bytes");
        Ok(())
    }
}

struct Fetcher<P: Peer> {
    peer: P,
    prepared: Arc<P::Prepared>,
    fetch: Fetch,
}

impl<P: Peer> Fetcher<P> {
    async fn new(mut peer: P, fetch: Fetch) -> Result<Self> {
        Ok(Self { prepared: Arc::new(peer.prepare(fetch).await?), peer, fetch })
    }
}

impl<P: Peer> Clone for Fetcher<P> {
    fn clone(&self) -> Self {
        Self { peer: self.peer.clone(), prepared: self.prepared.clone(), fetch: self.fetch }
    }
}

impl<P: Peer> Worker for Fetcher<P> {
    async fn step(&mut self) -> Result<()> {
        Consumer::read(&mut self.peer, &self.prepared, self.fetch).await
    }
}

#[derive(Clone)]
struct Uploader<P>(P, Fetch);

impl<P: Peer> Worker for Uploader<P> {
    async fn step(&mut self) -> Result<()> {
        let Self(peer, fetch) = self;
        let bytes = peer.upload(&corpus::get(fetch.hits, fetch.hit_bytes).hits).await?;
        ensure!(bytes == fetch.bytes(), "the server counted {bytes} bytes");
        Ok(())
    }
}

#[derive(Clone)]
struct Searcher<C> {
    coordinator: C,
    term: usize,
    skip: usize,
    /// For each term, the documents that must come.
    pages: Arc<[Vec<&'static bytes::Bytes>]>,
}

impl<C: Coordinator> Worker for Searcher<C> {
    async fn step(&mut self) -> Result<()> {
        self.term = (self.term + 1) % index::TERMS;
        let (mut expected, mut is_right) = (self.pages[self.term].iter(), true);
        let mut check =
            |source: &[u8]| is_right &= expected.next().is_some_and(|due| **due == source);
        self.coordinator.search(self.term, self.skip, &mut check).await?;
        ensure!(is_right && expected.next().is_none(), "a search gave other documents");
        Ok(())
    }
}

/// Workers that are running, each as a task.
struct Crew {
    is_stopping: Arc<AtomicBool>,
    tasks: JoinSet<Result<u64>>,
}

impl Crew {
    fn start(workers: Vec<impl Worker>) -> Self {
        let mut crew = Self { is_stopping: Arc::default(), tasks: JoinSet::new() };
        for mut worker in workers {
            let is_stopping = crew.is_stopping.clone();
            crew.tasks.spawn(async move {
                let mut steps = 0;
                while !is_stopping.load(Relaxed) {
                    worker.step().await?;
                    steps += 1;
                }
                Ok(steps)
            });
        }
        crew
    }

    /// Lets each finish its step, and returns how many they have made.
    async fn stop(self) -> Result<u64> {
        self.is_stopping.store(true, Relaxed);
        self.tasks.join_all().await.into_iter().sum()
    }
}
