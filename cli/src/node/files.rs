//! Checks the files of a shard's segments. Tantivy opens a segment that lacks its positions, and
//! does not look at a file's checksum when it reads it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use shardwire::CallContext;
use tantivy::directory::footer::Footer;
use tantivy::directory::{FileSlice, META_LOCK};
use tantivy::index::SegmentComponent::{
    Delete, FastFields, FieldNorms, Positions, Postings, Store, Terms,
};
use tantivy::schema::Schema;
use tantivy::{Directory, Index, ReloadPolicy, Searcher, SegmentMeta};

use super::shard::ID;
use super::still_wanted;

pub const ADVICE: &str = "stop the node, and either replace the shard's folder with another copy's and \
    delete the copy.json in it, or remove the folder and load again";

/// How much is read between two looks at whether the check is still wanted. A footer fits in it.
const BLOCK_BYTES: u64 = 256 << 10;

/// A footer ends in its length and a magic number. Tantivy panics on a file too short for them.
const MIN_FILE_BYTES: u64 = 8;

/// Fails if a file is missing, or if the columns that [`check_counts`] will parse are damaged. Tantivy can
/// loop without end on such a file. The larger ones are not read, so that a start stays quick.
pub fn check_at_start(index: &Index, folder: &Path) -> Result<()> {
    let segments = present_segments(index)?;
    let mut files = segments.iter().map(|segment| segment.relative_path(FastFields));
    files.try_for_each(|file| check_file(folder, &file, None))
}

/// Fails if a file in `folder` is missing or does not match its checksum. Each is opened anew, since
/// a running node goes on reading the old one after a file has been replaced.
pub fn check_contents(index: &Index, folder: &Path, call: &CallContext) -> Result<()> {
    let segments = present_segments(index)?;
    segments.iter().flat_map(files_of).try_for_each(|file| check_file(folder, &file, Some(call)))
}

/// What a restart would serve from `folder`.
pub fn reopen(folder: &Path, schema: &Schema) -> Result<Searcher> {
    let reader = Index::open_in_dir(folder)
        .and_then(|index| index.reader_builder().reload_policy(ReloadPolicy::Manual).try_into())
        .map_err(|error| anyhow!("a restart could not open it: {error}; {ADVICE}"))?;
    ensure!(reader.searcher().schema() == schema, "the file meta.json is damaged; {ADVICE}");
    check_counts(&reader.searcher())?;
    Ok(reader.searcher())
}

/// Fails if a count in `meta.json`, which has no checksum, is not that of its segment's files. A
/// writer would drop a segment whose documents all seem deleted.
pub fn check_counts(snapshot: &Searcher) -> Result<()> {
    let metas = snapshot.index().searchable_segment_metas()?;
    for segment in snapshot.segment_readers() {
        let ids = segment.fast_fields().str(ID).ok().flatten().map(|ids| ids.ords().num_docs());
        let is_its_own = |meta: &&SegmentMeta| {
            (meta.id(), meta.delete_opstamp()) == (segment.segment_id(), segment.delete_opstamp())
        };
        // A merge may have replaced the segment since the snapshot was taken.
        let deleted = metas.iter().find(is_its_own).map(SegmentMeta::num_deleted_docs);
        ensure!(
            ids == Some(segment.max_doc())
                && deleted.is_none_or(|deleted| deleted == segment.num_deleted_docs())
                && segment.delete_opstamp().is_some() == segment.has_deletes(),
            "meta.json or a file of the segment {} is damaged; {ADVICE}",
            segment.segment_id().uuid_string()
        );
    }
    Ok(())
}

/// Runs `read`, which reads a shard's files. Tantivy panics on some damaged ones.
pub fn catch_damage<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(read))
        .unwrap_or_else(|_| Err(anyhow!("one of its files is damaged; {ADVICE}")))
}

fn check_file(folder: &Path, file: &Path, call: Option<&CallContext>) -> Result<()> {
    let is_intact = matches_checksum(&folder.join(file), call)
        .with_context(|| format!("the file {} was not checked", file.display()))?;
    ensure!(is_intact, "the file {} is damaged; {ADVICE}", file.display());
    Ok(())
}

fn matches_checksum(path: &Path, call: Option<&CallContext>) -> Result<bool> {
    let mut file = File::open(path)?;
    let Some((checksum, mut bytes_left)) = read_footer(&mut file)? else { return Ok(false) };
    file.rewind()?;
    let (mut hasher, mut block) = (crc32fast::Hasher::new(), Vec::new());
    while bytes_left > 0 {
        call.map(still_wanted).transpose()?;
        block.resize(bytes_left.min(BLOCK_BYTES) as usize, 0);
        file.read_exact(&mut block)?;
        hasher.update(&block);
        bytes_left -= block.len() as u64;
    }
    Ok(hasher.finalize() == checksum)
}

/// Gives the file's checksum and how many bytes that covers, or `None` if the footer is damaged.
fn read_footer(file: &mut File) -> io::Result<Option<(u32, u64)>> {
    let length = file.metadata()?.len();
    if length < MIN_FILE_BYTES {
        return Ok(None);
    }
    let tail_start = file.seek(SeekFrom::Start(length.saturating_sub(BLOCK_BYTES)))?;
    let mut tail = vec![0; (length - tail_start) as usize];
    file.read_exact(&mut tail)?;
    let parts = Footer::extract_footer(FileSlice::from(tail)).ok();
    let parts = parts.filter(|(footer, _)| footer.is_compatible().is_ok());
    Ok(parts.map(|(footer, before)| (footer.crc, tail_start + before.num_bytes().get_bytes())))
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
