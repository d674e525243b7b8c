//! Bulk writes, and an indexer that neither loses nor miscounts a page.
//!
//! A node stores documents by handling [`BULK`]. An [`Indexer`] reads pages from a [`PageSource`],
//! writes them to a [`PageSink`] such as [`ShardCopies`], and moves the cursor in a [`CursorStore`]
//! only when every item of a page is stored. A [`CopyGuard`] keeps a node from storing a page that
//! is late, or meant for another copy.
//!
//! ```
//! use shardwire::bulk::{BULK, Indexer, Item, Page, PageSource, ShardCopies};
//! use shardwire::{Client, Config, Failure, Server};
//!
//! /// Pages of one line. The cursor is the number of lines that are done.
//! struct Lines(Vec<&'static str>);
//!
//! impl PageSource for Lines {
//!     type Cursor = usize;
//!
//!     async fn read(&mut self, cursor: Option<&usize>) -> Result<Option<Page<usize>>, Failure> {
//!         let at = cursor.copied().unwrap_or(0);
//!         let page = |line| Page::new(vec![Item::new(0, at.to_string(), line)], at + 1);
//!         Ok(self.0.get(at).copied().map(page))
//!     }
//! }
//!
//! # fn store(_: &Item) -> Result<(), Failure> { Ok(()) }
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let server = Server::builder(Config::default())
//!     .handle(BULK, |page, _call| async move { Ok(page.items().iter().map(store).collect()) })
//!     .build()?;
//! let node = Client::new(Config::default())?.remote(server.listen("127.0.0.1:0").await?);
//!
//! let (mut sink, mut cursor) = (ShardCopies::new().shard(0, [node]), None);
//! let status = Indexer::new().run(&mut Lines(vec!["ash", "elm"]), &mut sink, &mut cursor).await?;
//! assert_eq!((status.documents, cursor), (2, Some(2)));
//! # Ok(()) }
//! ```

mod batch_size;
mod copies;
mod guard;
mod indexer;
mod job;
mod messages;
mod severity;

pub use self::copies::ShardCopies;
pub use self::guard::{CopyGuard, PageStamp};
pub use self::indexer::Indexer;
pub use self::job::{
    CursorStore, JobError, Page, PageSink, PageSource, Progress, State, Status, Step,
};
pub use self::messages::{BULK, BulkRequest, BulkResponse, Item};
