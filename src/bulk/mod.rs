//! Bulk writes, and an indexer that neither loses nor miscounts a page.
//!
//! A node stores documents by handling [`BULK`]. An [`Indexer`] reads pages from a [`PageSource`],
//! writes them to a [`PageSink`] such as [`ShardCopies`], and moves the cursor in a [`CursorStore`]
//! only when every item of a page is stored.

mod copies;
mod indexer;
mod job;
mod messages;

pub use self::copies::ShardCopies;
pub use self::indexer::Indexer;
pub use self::job::{
    CursorStore, JobError, Page, PageSink, PageSource, Progress, State, Status, Step,
};
pub use self::messages::{BULK, BulkRequest, BulkResponse, Item};
