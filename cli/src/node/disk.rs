//! A shard's folder as Tantivy sees it, with two things that Tantivy does not do by itself.
//!
//! - The folder is locked for as long as the node serves it, whether or not it has a writer.
//! - The first error of the system is kept, because Tantivy's threads pass on only that they died.
//!   From then on nothing is written, so a merge cannot publish half of a commit that has failed.

use std::fmt;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::bail;
use tantivy::directory::error::{DeleteError, LockError, OpenReadError, OpenWriteError};
use tantivy::directory::{
    AntiCallToken, Directory, DirectoryLock, FileHandle, INDEX_WRITER_LOCK, Lock, MmapDirectory,
    TerminatingWrite, WatchCallback, WatchHandle, WritePtr,
};

#[derive(Clone)]
pub struct Disk {
    files: MmapDirectory,
    error: FirstError,
    /// How many files are being written.
    open_files: Arc<AtomicUsize>,
    _lock: Arc<DirectoryLock>,
}

#[derive(Clone, Default)]
struct FirstError(Arc<Mutex<Option<Arc<io::Error>>>>);

struct OpenFile {
    file: Box<dyn TerminatingWrite + Send + Sync>,
    error: FirstError,
    open_files: Arc<AtomicUsize>,
}

impl Disk {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let files = MmapDirectory::open(path)?;
        let lock = match files.acquire_lock(&INDEX_WRITER_LOCK) {
            Ok(lock) => Arc::new(lock),
            Err(LockError::LockBusy) => {
                bail!("another node is serving it; stop that one, or use another folder")
            }
            Err(LockError::IoError(error)) => bail!("{}", explain(&error)),
        };
        Ok(Self { files, error: FirstError::default(), open_files: Arc::default(), _lock: lock })
    }

    /// The system's first error since [`Disk::resume`], and what to do about it.
    pub fn failure(&self) -> Option<String> {
        self.error.slot().as_deref().map(explain)
    }

    /// Allows writes again. No writer from before the failure may be left.
    pub fn resume(&self) {
        *self.error.slot() = None;
    }

    pub fn is_writing(&self) -> bool {
        self.open_files.load(Relaxed) > 0
    }

    fn note_read(&self, error: &OpenReadError) {
        if let OpenReadError::IoError { io_error, .. } = error {
            self.error.note(io_error);
        }
    }
}

fn explain(error: &io::Error) -> String {
    use io::ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    // This error has no kind, and loses its number on the way through Tantivy's temporary files.
    let lacks_descriptors = error.to_string().contains("open files");
    let advice = match error.kind() {
        StorageFull | QuotaExceeded => "make room on the node's disk",
        PermissionDenied | ReadOnlyFilesystem => "let the node write to its data folder",
        _ if lacks_descriptors => "raise the node's limit of open files (ulimit -n)",
        _ => "check the node's disk",
    };
    format!("{error}; {advice}")
}

impl FirstError {
    fn slot(&self) -> MutexGuard<'_, Option<Arc<io::Error>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, error: &Arc<io::Error>) {
        self.slot().get_or_insert_with(|| error.clone());
    }

    fn check(&self) -> io::Result<()> {
        self.slot().clone().map_or(Ok(()), |error| Err(io::Error::other(error)))
    }

    fn watch<T>(&self, write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.check()?;
        write().map_err(|error| {
            let (kind, error) = (error.kind(), Arc::new(error));
            if kind != io::ErrorKind::Interrupted {
                self.note(&error);
            }
            io::Error::new(kind, error)
        })
    }
}

impl Directory for Disk {
    fn get_file_handle(&self, path: &Path) -> Result<Arc<dyn FileHandle>, OpenReadError> {
        self.files.get_file_handle(path).inspect_err(|error| self.note_read(error))
    }

    fn atomic_read(&self, path: &Path) -> Result<Vec<u8>, OpenReadError> {
        self.files.atomic_read(path).inspect_err(|error| self.note_read(error))
    }

    fn exists(&self, path: &Path) -> Result<bool, OpenReadError> {
        self.files.exists(path).inspect_err(|error| self.note_read(error))
    }

    fn open_write(&self, path: &Path) -> Result<WritePtr, OpenWriteError> {
        let wrap = |error| OpenWriteError::wrap_io_error(error, path.to_owned());
        self.error.check().map_err(wrap)?;
        let opened = self.files.open_write(path).inspect_err(|error| {
            if let OpenWriteError::IoError { io_error, .. } = error {
                self.error.note(io_error);
            }
        })?;
        let file = opened.into_inner().map_err(|error| wrap(error.into_error()))?;
        self.open_files.fetch_add(1, Relaxed);
        let (error, open_files) = (self.error.clone(), self.open_files.clone());
        Ok(BufWriter::new(Box::new(OpenFile { file, error, open_files })))
    }

    fn atomic_write(&self, path: &Path, data: &[u8]) -> io::Result<()> {
        self.error.watch(|| self.files.atomic_write(path, data))
    }

    fn sync_directory(&self) -> io::Result<()> {
        self.error.watch(|| self.files.sync_directory())
    }

    fn delete(&self, path: &Path) -> Result<(), DeleteError> {
        // After a failed commit, the files that its writer takes for garbage may be the live ones.
        self.error.check().map_err(|error| DeleteError::IoError {
            io_error: Arc::new(error),
            filepath: path.to_owned(),
        })?;
        self.files.delete(path)
    }

    fn acquire_lock(&self, lock: &Lock) -> Result<DirectoryLock, LockError> {
        if lock.filepath == INDEX_WRITER_LOCK.filepath {
            return Ok(Box::new(()).into());
        }
        self.files.acquire_lock(lock).inspect_err(|error| {
            if let LockError::IoError(error) = error {
                self.error.note(error);
            }
        })
    }

    fn watch(&self, callback: WatchCallback) -> tantivy::Result<WatchHandle> {
        self.files.watch(callback)
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.fmt(f)
    }
}

impl Write for OpenFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.error.watch(|| self.file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.error.watch(|| self.file.flush())
    }
}

impl TerminatingWrite for OpenFile {
    fn terminate_ref(&mut self, token: AntiCallToken) -> io::Result<()> {
        self.error.watch(|| self.file.terminate_ref(token))
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.open_files.fetch_sub(1, Relaxed);
    }
}
