//! What an indexing job is given, and what it reports.

use std::fmt;
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::Item;
use crate::failure::Failure;
use crate::message;
use crate::util::{lock, saturating_usize};

/// Where pages come from.
pub trait PageSource: Send {
    /// A position between two pages.
    type Cursor: Send + Sync;

    /// The page after `cursor`, or the first, or `None` at the end.
    ///
    /// After a temporary failure the same cursor comes again, and its documents must have the same ids.
    fn read(
        &mut self,
        cursor: Option<&Self::Cursor>,
    ) -> impl Future<Output = Result<Option<Page<Self::Cursor>>, Failure>> + Send;
}

/// Some documents, and the position after them.
#[derive(Clone, Debug)]
pub struct Page<Cursor> {
    pub(super) items: Vec<Item>,
    pub(super) end: Cursor,
}

impl<Cursor> Page<Cursor> {
    /// A page of `items`, after which the next begins at `end`.
    pub fn new(items: Vec<Item>, end: Cursor) -> Self {
        Self { items, end }
    }
}

/// Where pages go.
pub trait PageSink: Send {
    /// Stores `items`, and gives each one's outcome, in order. `Ok` means durable. An outer error
    /// is that of every item.
    ///
    /// For items that fail with [`Code::TOO_LARGE`](crate::Code::TOO_LARGE) or
    /// [`Code::TIMED_OUT`](crate::Code::TIMED_OUT), the indexer tries fewer at a time. So it does
    /// after three tries in a row at which a budget has refused. After a timeout or a refusal, that
    /// is sure to help only if the page reads the same each time.
    fn write(
        &mut self,
        items: &[Item],
    ) -> impl Future<Output = Result<Vec<Result<(), Failure>>, Failure>> + Send;
}

/// Where the cursor is kept between runs. An `Option` keeps it in memory.
pub trait CursorStore<Cursor>: Send {
    /// The cursor that was last saved, if any.
    fn load(&mut self) -> impl Future<Output = Result<Option<Cursor>, Failure>> + Send;

    /// Replaces it, atomically. Every document before it is stored.
    fn save(&mut self, cursor: &Cursor) -> impl Future<Output = Result<(), Failure>> + Send;
}

impl<Cursor: Clone + Send + Sync> CursorStore<Cursor> for Option<Cursor> {
    async fn load(&mut self) -> Result<Option<Cursor>, Failure> {
        Ok(self.clone())
    }

    async fn save(&mut self, cursor: &Cursor) -> Result<(), Failure> {
        *self = Some(cursor.clone());
        Ok(())
    }
}

/// A handle from which a job's [`Status`] can be read while it runs, and after.
#[derive(Clone, Debug, Default)]
pub struct Progress(pub(super) Arc<Mutex<Status>>);

impl Progress {
    /// The job's state and counts now.
    pub fn status(&self) -> Status {
        lock(&self.0).clone()
    }
}

message! {
    /// A job's state and counts at one moment. The counts are of this run alone.
    ///
    /// It is a message, so a node can serve it as the reply of an action.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    #[non_exhaustive]
    pub struct Status {
        /// What the job is doing.
        pub state: State,
        /// The documents of the pages that the cursor has moved past.
        pub documents: u64,
        /// Those pages.
        pub pages: u64,
        /// How often a page was not stored, or its cursor not saved. One try counts once, however
        /// many of its items failed.
        pub write_failures: u64,
        /// How often a page, or the cursor, could not be read.
        pub read_failures: u64,
        /// How often a page was tried again.
        pub retries: u64,
        /// The last try that failed, also if a retry then succeeded. In a job that has failed, it is
        /// the cause.
        pub last_failure: Option<JobError>,
    }

    /// What a job is doing.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub enum State {
        /// It has not been run yet.
        0 => Waiting,
        /// It is reading or writing, or pausing before a retry.
        1 => Running,
        /// Every document is stored.
        2 => Finished,
        /// It has ended with an error, or its future was dropped.
        3 => Failed,
    }

    /// What a job was doing when it failed.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub enum Step {
        /// Loading the cursor, or reading a page.
        0 => Read,
        /// Writing a page, or saving the cursor.
        1 => Write,
    }

    /// Why a job failed. Its cursor stands before the page, and nothing was rolled back.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct JobError {
        /// What the job was doing.
        pub(super) step: Step,
        /// What went wrong.
        pub(super) failure: Failure,
        /// The index in its page, and the id, of the item that had that failure.
        pub(super) item: Option<(u64, Bytes)>,
        /// How many items of the page failed.
        pub(super) failed_items: u64,
        /// How often the page had been tried again.
        pub(super) retries: u64,
    }
}

#[expect(clippy::derivable_impls, reason = "`message!` takes no `#[default]`")]
impl Default for State {
    fn default() -> Self {
        Self::Waiting
    }
}

impl JobError {
    /// What the job was doing.
    pub fn step(&self) -> Step {
        self.step
    }

    /// The page's first irrecoverable failure, or else its first. If it is temporary and ended
    /// the job, the retries ran out.
    pub fn failure(&self) -> &Failure {
        &self.failure
    }

    /// The index in its page, and the id, of the item that had that failure.
    pub fn item(&self) -> Option<(usize, &[u8])> {
        self.item.as_ref().map(|(index, id)| (saturating_usize(*index), &id[..]))
    }

    /// How many items of the page failed.
    pub fn failed_items(&self) -> usize {
        saturating_usize(self.failed_items)
    }

    /// A failure of the page as a whole.
    pub(super) fn of_page(step: Step, failure: Failure) -> Self {
        Self { step, failure, item: None, failed_items: 0, retries: 0 }
    }
}

impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.item(), self.step) {
            (Some((_, id)), _) => write!(f, "document \"{}\" was not stored", id.escape_ascii())?,
            (None, Step::Read) => f.write_str("a page was not read")?,
            (None, Step::Write) => f.write_str("a page was not written")?,
        }
        if self.failure.is_temporary() {
            write!(f, " after {} retries", self.retries)?;
        }
        write!(f, ": {}", self.failure)
    }
}

impl std::error::Error for JobError {}
