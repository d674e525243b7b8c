//! The loop that reads a page, writes it, and moves the cursor, with one handler for every failure.

use std::mem;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use tokio::time::Instant;

use super::batch_size::BatchSize;
use super::severity::Severity;
use super::{CursorStore, Item, JobError, PageSink, PageSource, Progress, State, Status, Step};
use crate::failure::{Code, Failure};
use crate::util::lock;

/// One indexing job.
///
/// A temporary failure has the page read again, with back-off, and sent from the first batch that
/// failed. A timeout also halves the batches, and so do three refusals by a budget in a row. One
/// irrecoverable item fails the job without a retry.
/// No loss is accepted: the job finishes only if every document is stored.
#[derive(Debug)]
#[must_use]
pub struct Indexer {
    max_retries: usize,
    first_pause: Duration,
    longest_pause: Duration,
    progress: Progress,
    batch_size: BatchSize,
    /// The start of the current page, as far as it was stored before a try failed.
    stored: Vec<Item>,
}

/// Where a job stands in its source.
enum Position<Cursor> {
    /// The cursor store has not been read yet. Reading it can fail, and is retried like a page.
    NotLoaded,
    Start,
    After(Cursor),
}

/// How a try that did not fail has ended.
enum Advance {
    PageStored,
    EndOfSource,
}

impl Default for Indexer {
    fn default() -> Self {
        Self {
            max_retries: 25,
            first_pause: Duration::from_millis(100),
            longest_pause: Duration::from_secs(2),
            progress: Progress::default(),
            batch_size: BatchSize::WHOLE_PAGES,
            stored: Vec::new(),
        }
    }
}

impl Indexer {
    /// A job whose retries ride out 40 seconds of failures.
    pub fn new() -> Self {
        Self::default()
    }

    /// How often in a row one page is tried again. Default: 25.
    pub fn max_retries(mut self, count: usize) -> Self {
        self.max_retries = count;
        self
    }

    /// The pause before a page's first retry, and the longest that it doubles to.
    /// Default: 100 ms and 2 s.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        (self.first_pause, self.longest_pause) = (first, longest);
        self
    }

    /// A handle to the job's state and counts.
    pub fn progress(&self) -> Progress {
        self.progress.clone()
    }

    /// Runs the job from the stored cursor to the source's end.
    ///
    /// It may be dropped, or its process killed, at any point: another run goes on from the cursor
    /// and overwrites what this one stored beyond it.
    ///
    /// # Errors
    /// On an irrecoverable failure, or when a page's retries run out.
    pub async fn run<S: PageSource>(
        mut self,
        source: &mut S,
        sink: &mut impl PageSink,
        cursors: &mut impl CursorStore<S::Cursor>,
    ) -> Result<Status, JobError> {
        let _guard = FailOnDrop(self.progress());
        lock(&self.progress.0).state = State::Running;
        let pauses = ExponentialBuilder::new()
            .with_min_delay(self.first_pause)
            .with_max_delay(self.longest_pause)
            .with_max_times(self.max_retries);
        let mut position = Position::NotLoaded;
        let mut backoff = pauses.build().enumerate();
        // The most items of the current page that any try has stored.
        let mut furthest = 0;
        loop {
            match self.next_page(source, sink, cursors, &mut position).await {
                Ok(Advance::PageStored) => (backoff, furthest) = (pauses.build().enumerate(), 0),
                Ok(Advance::EndOfSource) => break,
                Err(error) => {
                    // A try that stored more of the page than any before it is progress, so the
                    // retries start anew.
                    if self.stored.len() > furthest {
                        (backoff, furthest) = (pauses.build().enumerate(), self.stored.len());
                    }
                    tokio::time::sleep(self.handle(error, backoff.next())?).await;
                }
            }
        }
        lock(&self.progress.0).state = State::Finished;
        Ok(self.progress.status())
    }

    /// Counts a failed try, and gives the pause before the next, or the job's error.
    fn handle(
        &self,
        mut error: JobError,
        retry: Option<(usize, Duration)>,
    ) -> Result<Duration, JobError> {
        let mut status = lock(&self.progress.0);
        match error.step {
            Step::Read => status.read_failures += 1,
            Step::Write => status.write_failures += 1,
        }
        error.retries = retry.map_or(self.max_retries, |(earlier, _)| earlier) as u64;
        status.last_failure = Some(error.clone());
        let Some((earlier, pause)) = retry.filter(|_| error.failure.is_temporary()) else {
            status.state = State::Failed;
            return Err(error);
        };
        status.retries += 1;
        drop(status);
        let (retry, of) = (earlier + 1, self.max_retries);
        tracing::warn!("retry {retry} of {of} in {pause:.1?}: {}", error.failure);
        Ok(pause)
    }

    /// Reads the page at `position`, stores it, and saves the cursor after it.
    async fn next_page<S: PageSource>(
        &mut self,
        source: &mut S,
        sink: &mut impl PageSink,
        cursors: &mut impl CursorStore<S::Cursor>,
        position: &mut Position<S::Cursor>,
    ) -> Result<Advance, JobError> {
        let failed = |step| move |failure| JobError::of_page(step, failure);
        if let Position::NotLoaded = position {
            let saved = cursors.load().await.map_err(failed(Step::Read))?;
            *position = saved.map_or(Position::Start, Position::After);
        }
        let cursor = match &*position {
            Position::After(cursor) => Some(cursor),
            Position::NotLoaded | Position::Start => None,
        };
        let Some(page) = source.read(cursor).await.map_err(failed(Step::Read))? else {
            return Ok(Advance::EndOfSource);
        };
        self.write(sink, &page.items).await?;
        cursors.save(&page.end).await.map_err(failed(Step::Write))?;
        *position = Position::After(page.end);
        let mut status = lock(&self.progress.0);
        status.pages += 1;
        status.documents += page.items.len() as u64;
        Ok(Advance::PageStored)
    }

    /// Writes every item, in as few batches as the sink takes, and gives the page's verdict.
    async fn write(&mut self, sink: &mut impl PageSink, items: &[Item]) -> Result<(), JobError> {
        let stored = mem::take(&mut self.stored);
        let mut start = if items.starts_with(&stored) { stored.len() } else { 0 };
        let (mut failed_items, mut worst) = (0, None::<(usize, Failure)>);
        while start < items.len() {
            let batch =
                &items[start..items.len().min(start.saturating_add(self.batch_size.items()))];
            let started = Instant::now();
            let outcomes = write_batch(sink, batch).await;
            let failures = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
            let has = |severity| failures.clone().any(|it| Severity::of(it) == severity);
            if batch.len() > 1 && has(Severity::TooLarge) {
                self.batch_size.was_too_large(batch.len());
                continue;
            }
            let timed_out = failures.clone().any(|it| it.code() == Code::TIMED_OUT);
            let was_refused = has(Severity::Refused);
            for (index, failure) in
                (start..).zip(outcomes).filter_map(|(index, outcome)| Some((index, outcome.err()?)))
            {
                if failed_items == 0 {
                    self.stored = items[..start].to_vec();
                }
                failed_items += 1;
                // One document that can never fit is irrecoverable, whatever the sink thinks.
                let failure = if failure.code() == Code::TOO_LARGE {
                    failure.into_permanent()
                } else {
                    failure
                };
                if worst
                    .as_ref()
                    .is_none_or(|(_, worst)| worst.is_temporary() && !failure.is_temporary())
                {
                    worst = Some((index, failure));
                }
            }
            if timed_out {
                // The try has failed, and each further batch could take as long.
                self.batch_size.timed_out(batch.len(), started.elapsed());
                break;
            }
            if was_refused {
                // A later batch that is stored would make the size grow again.
                self.batch_size.was_refused(batch.len());
                break;
            }
            self.batch_size.was_answered(started.elapsed());
            start += batch.len();
        }
        worst.map_or(Ok(()), |(index, failure)| {
            // A copy, because the job's status must not keep the whole page alive.
            let item = Some((index as u64, Bytes::copy_from_slice(items[index].id())));
            Err(JobError { step: Step::Write, failure, item, failed_items, retries: 0 })
        })
    }
}

/// Exactly one outcome for each item. An item that the sink does not answer for is not stored.
async fn write_batch(sink: &mut impl PageSink, batch: &[Item]) -> Vec<Result<(), Failure>> {
    let failure = match sink.write(batch).await {
        Ok(outcomes) if outcomes.len() == batch.len() => return outcomes,
        Ok(outcomes) => miscounted(outcomes.len(), batch.len()),
        Err(failure) => failure,
    };
    vec![Err(failure); batch.len()]
}

pub(super) fn miscounted(outcomes: usize, items: usize) -> Failure {
    Failure::permanent(
        Code::BAD_MESSAGE,
        format_args!("{outcomes} outcomes came for {items} items"),
    )
}

/// Marks a job as failed if its future is dropped.
struct FailOnDrop(Progress);

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        let mut status = lock(&self.0.0);
        if status.state != State::Running {
            return;
        }
        let failure = Failure::permanent(Code::CANCELLED, "the job was stopped before its end");
        let failure = match &status.last_failure {
            Some(earlier) => failure.with_detail("earlier_failure", earlier),
            None => failure,
        };
        status.state = State::Failed;
        status.last_failure = Some(JobError::of_page(Step::Write, failure));
    }
}
