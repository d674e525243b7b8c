//! A shard's writer. It has threads, so it is there only while the shard is written to, and one
//! that has failed is replaced, never rolled back.

use std::mem;
use std::sync::Arc;

use tantivy::indexer::IndexWriterOptions;
use tantivy::{Directory, Index, IndexWriter, TantivyDocument, Term};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::disk::Disk;

const WRITER_BYTES: usize = 32 << 20;

/// How many of a node's shards keep their writers from one page to the next.
const KEPT_WRITERS: usize = 16;

/// The permits to keep a writer, which all the shards of a node share.
#[derive(Clone)]
pub struct WriterSlots(Arc<Semaphore>);

impl Default for WriterSlots {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(KEPT_WRITERS)))
    }
}

pub struct Writer {
    index: Index,
    disk: Disk,
    slots: WriterSlots,
    kept: Option<(IndexWriter, OwnedSemaphorePermit)>,
    was_used: bool,
}

impl Writer {
    pub fn new(index: Index, disk: Disk, slots: WriterSlots) -> Self {
        Self { index, disk, slots, kept: None, was_used: false }
    }

    /// Replaces the document that has each term, in one durable commit.
    pub fn commit(
        &mut self,
        documents: impl Iterator<Item = (Term, TantivyDocument)>,
    ) -> Result<(), String> {
        self.was_used = true;
        // A merge may have failed since the last page.
        if self.disk.failure().is_some() {
            self.close();
            self.disk.resume();
        }
        // The writer is taken out of `self` while it works, so a panic leaves no half-done writer
        // behind.
        let (mut writer, slot) = match self.kept.take() {
            Some((writer, slot)) => (writer, Some(slot)),
            None => {
                let writer = self.open().map_err(|error| self.explain(&error))?;
                (writer, self.slots.0.clone().try_acquire_owned().ok())
            }
        };
        let written = self.write(&mut writer, documents).map_err(|error| self.explain(&error));
        match slot.filter(|_| written.is_ok()) {
            Some(slot) => self.kept = Some((writer, slot)),
            None => finish(writer),
        }
        written
    }

    /// Ends the writer if it has done nothing since this was last called.
    pub fn close_if_idle(&mut self) {
        if !mem::take(&mut self.was_used) && !self.disk.is_writing() {
            self.close();
        }
    }

    /// The system's own error if there was one, and what to do.
    pub fn explain(&self, error: &tantivy::TantivyError) -> String {
        self.disk.failure().unwrap_or_else(|| format!("{error}; see the node's log"))
    }

    fn close(&mut self) {
        if let Some((writer, _slot)) = self.kept.take() {
            finish(writer);
        }
    }

    fn open(&self) -> tantivy::Result<IndexWriter> {
        let options = IndexWriterOptions::builder().memory_budget_per_thread(WRITER_BYTES);
        let writer = self.index.writer_with_options(options.num_merge_threads(1).build())?;
        // A commit that failed has left files, under the very names that its repeat will want.
        writer.garbage_collect_files().wait()?;
        // A new writer gives its first operation the number of the last commit. A merge would take
        // a delete with that number for committed, and drop a document before it is replaced.
        writer.run([])?;
        Ok(writer)
    }

    fn write(
        &self,
        writer: &mut IndexWriter,
        mut documents: impl Iterator<Item = (Term, TantivyDocument)>,
    ) -> tantivy::Result<()> {
        let added = documents.try_for_each(|(id, document)| {
            writer.delete_term(id);
            writer.add_document(document).map(drop)
        });
        // If an add has failed, this joins the thread that died, and gives its error.
        let prepared = writer.prepare_commit()?;
        added?;
        prepared.commit()?;
        // Tantivy syncs the folder before it renames the new `meta.json` into place, but not after.
        Ok(self.disk.sync_directory()?)
    }
}

/// Merges would go on behind a writer that is only dropped, and get in the way of the next.
fn finish(writer: IndexWriter) {
    if let Err(error) = writer.wait_merging_threads() {
        tracing::warn!(%error, "a shard's writer did not end cleanly");
    }
}
