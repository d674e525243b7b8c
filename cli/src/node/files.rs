//! Checks the files of a shard's segments. Tantivy opens a segment that lacks its positions, and
//! does not look at a file's checksum when it reads it.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use tantivy::directory::META_LOCK;
use tantivy::index::SegmentComponent::{
    Delete, FastFields, FieldNorms, Positions, Postings, Store, Terms,
};
use tantivy::{Directory, Index, SegmentMeta};

const ADVICE: &str = "stop the node, and either replace the shard's folder with another copy's and \
    delete the copy.json in it, or remove the folder and load again";

/// Fails if a file is missing. This reads none of them, so it is quick however large they are.
pub fn check_present(index: &Index) -> Result<()> {
    present_segments(index).map(drop)
}

/// Fails if a file is missing or does not match its checksum.
pub fn check_contents(index: &Index) -> Result<()> {
    let segments = present_segments(index)?;
    for file in segments.iter().flat_map(files_of) {
        let is_intact = index.directory().validate_checksum(&file)?;
        ensure!(is_intact, "the file {} is damaged; {ADVICE}", file.display());
    }
    Ok(())
}

/// Tantivy deletes no file of these segments for as long as they are held.
fn present_segments(index: &Index) -> Result<Vec<SegmentMeta>> {
    // Until they are held, the lock keeps the end of a merge from deleting them.
    let _lock = index.directory().acquire_lock(&META_LOCK)?;
    let segments = index.searchable_segment_metas()?;
    for file in segments.iter().flat_map(files_of) {
        let is_present = index.directory().exists(&file)?;
        ensure!(is_present, "the file {} is missing; {ADVICE}", file.display());
    }
    Ok(segments)
}

fn files_of(segment: &SegmentMeta) -> impl Iterator<Item = PathBuf> {
    [Terms, Postings, Positions, FieldNorms, FastFields, Store]
        .into_iter()
        .chain(segment.has_deletes().then_some(Delete))
        .map(|component| segment.relative_path(component))
}
