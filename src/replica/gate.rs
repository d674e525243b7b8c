//! Asks the primaries, compares, and waits if told to.

use std::fmt;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, sleep, timeout};

use super::{
    CHECKPOINT, Checkpoint, CheckpointRequest, NotCurrent, PrimaryState, Report, ShardReport,
};
use crate::ShardId;
use crate::breaker::{Breaker, Charged};
use crate::failure::{Code, Failure};
use crate::rpc::Remote;

/// How many shards are checked at once.
const PARALLEL_SHARDS: usize = 256;

/// The pauses between the checks of a gate that waits, which double from the first to the longest.
const FIRST_RECHECK_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_RECHECK_PAUSE: Duration = Duration::from_millis(250);

type ReadReplica =
    Box<dyn Fn(ShardId) -> BoxFuture<'static, Result<Checkpoint, Failure>> + Send + Sync>;

/// Checks that this node's replicas hold all that their primaries have acknowledged.
///
/// Each check asks the primaries anew. The last checkpoint that a replica happened to be sent
/// proves nothing: the one after it may have been lost.
#[must_use]
pub struct Gate {
    read_replica: ReadReplica,
    shards: Vec<GatedShard>,
    timeout: Duration,
    wait: Option<Duration>,
    recheck: Option<String>,
    headers: Vec<(String, Bytes)>,
    budget: Option<Breaker>,
}

#[derive(Debug)]
struct GatedShard {
    shard: ShardId,
    primary: Remote,
    expected_term: u64,
}

impl Gate {
    /// A gate that gets the checkpoint of a local replica from `read_replica`.
    pub fn new<F>(read_replica: impl Fn(ShardId) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Checkpoint, Failure>> + Send + 'static,
    {
        Self {
            read_replica: Box::new(move |shard| read_replica(shard).boxed()),
            shards: Vec::new(),
            timeout: Duration::from_secs(10),
            wait: None,
            recheck: None,
            headers: Vec::new(),
            budget: None,
        }
    }

    /// Adds a shard, with its primary and the primary term that the cluster says it is in.
    pub fn shard(mut self, shard: impl Into<ShardId>, primary: Remote, expected_term: u64) -> Self {
        self.shards.push(GatedShard { shard: shard.into(), primary, expected_term });
        self
    }

    /// How long a primary may take to answer, and a replica to be read. Default: 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Has [`Gate::pass`] wait up to this long for the replicas. Default: fail at the first check.
    pub fn wait(mut self, patience: Duration) -> Self {
        self.wait = Some(patience).filter(|limit| !limit.is_zero());
        self
    }

    /// What the error tells an operator to check again with, such as the action or the route at
    /// which the node serves the [`Report`] of [`Gate::check`]. By default it names nothing.
    pub fn recheck_command(mut self, command: impl Into<String>) -> Self {
        self.recheck = Some(command.into());
        self
    }

    /// Adds a header to every question to a primary.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Charges those calls to `budget`, which must be a child of the client's.
    pub fn budget(mut self, budget: &Breaker) -> Self {
        self.budget = Some(budget.clone());
        self
    }

    /// Checks once, as a status report. It changes nothing, and is cancel safe.
    pub async fn check(&self) -> Report {
        self.check_within(Duration::MAX).await
    }

    /// Succeeds as soon as one check finds every replica current. It changes nothing, and is cancel
    /// safe. Call it after writes are blocked, and before anything is created.
    ///
    /// # Errors
    /// If the first check does not, or with [`Gate::wait`], if none does in time.
    pub async fn pass(&self) -> Result<Report, NotCurrent> {
        let started = Instant::now();
        let mut report = self.check_within(self.wait.unwrap_or(Duration::MAX)).await;
        let pauses = ExponentialBuilder::new()
            .with_min_delay(FIRST_RECHECK_PAUSE)
            .with_max_delay(LONGEST_RECHECK_PAUSE)
            .without_max_times();
        if let Some(limit) = self.wait.filter(|_| !self.shards.is_empty()) {
            let rechecks = async {
                for pause in pauses.build() {
                    if report.is_current() {
                        break;
                    }
                    sleep(pause).await;
                    report = self.check().await;
                }
            };
            // A check that the deadline cuts short leaves the last whole report standing.
            timeout(limit.saturating_sub(started.elapsed()), rechecks).await.ok();
        }
        if report.is_current() {
            Ok(report)
        } else {
            Err(NotCurrent { report, recheck: self.recheck.clone() })
        }
    }

    /// Shards that are not checked within `limit` are not known to be current.
    async fn check_within(&self, limit: Duration) -> Report {
        let started = Instant::now();
        let next_timeout = move || self.timeout.min(limit.saturating_sub(started.elapsed()));
        let checks = stream::iter(0..self.shards.len())
            .map(|index| async move { (index, self.check_shard(index, next_timeout).await) });
        // In any order, so that a primary which hangs holds up no shards of the others.
        let mut reports: Vec<_> = checks.buffer_unordered(PARALLEL_SHARDS).collect().await;
        reports.sort_unstable_by_key(|&(index, _)| index);
        Report { shards: reports.into_iter().map(|(_, report)| report).collect() }
    }

    async fn check_shard(&self, index: usize, next_timeout: impl Fn() -> Duration) -> ShardReport {
        let GatedShard { shard, primary, expected_term } = &self.shards[index];
        let primary = match next_timeout() {
            Duration::ZERO => Err(Failure::temporary(
                Code::TIMED_OUT,
                "the gate's time ran out before it was asked; wait longer",
            )),
            left => self.ask(primary, shard, left).await,
        };
        // The replica is read last, so that it is not found behind for having been read too early.
        let read = (self.read_replica)(shard.clone());
        let replica = match next_timeout() {
            Duration::ZERO => read.now_or_never(),
            left => timeout(left, read).await.ok(),
        };
        let too_slow = || Err(Failure::temporary(Code::TIMED_OUT, "it took too long"));
        ShardReport::judge(shard.clone(), *expected_term, primary, replica.unwrap_or_else(too_slow))
    }

    async fn ask(
        &self,
        primary: &Remote,
        shard: &ShardId,
        timeout: Duration,
    ) -> Result<PrimaryState, Failure> {
        let mut call = primary.call(CHECKPOINT, CheckpointRequest::new(shard.clone()));
        for (name, value) in &self.headers {
            call = call.header(name, value.clone());
        }
        if let Some(budget) = &self.budget {
            call = call.budget(budget);
        }
        call.timeout(timeout).await.map(Charged::into_inner)
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").field("shards", &self.shards).finish_non_exhaustive()
    }
}
