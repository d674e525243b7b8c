//! Where a load has come to, and the file that keeps it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use shardwire::bulk::CursorStore;
use shardwire::{Code, Failure};

use super::Input;
use crate::arguments::Format;
use crate::cluster::KnownNode;
use crate::protocol::NodeInfo;
use crate::stored::{self, replace_file};

const FORMAT: u64 = 1;

const ADVICE: &str = "name another cursor file, or delete this one to load from the start";

/// The place after a line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub offset: u64,
    pub line: u64,
    /// The checksum of all the bytes before the position. Those after it may change, so that a bad
    /// line can be corrected.
    crc32: u32,
}

impl Position {
    pub(super) fn advance(&mut self, line: &[u8]) {
        self.add(line);
        self.line += 1;
    }

    /// This position in `file` as it is now, and the start of the line that it lies in.
    fn reread(&self, file: impl BufRead) -> io::Result<(Self, Self)> {
        let mut file = file.take(self.offset);
        let (mut found, mut line_start) =
            (Self { line: self.line, ..Self::default() }, Self::default());
        while let bytes @ [_, ..] = file.fill_buf()? {
            let ended = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            found.add(&bytes[..ended]);
            if ended > 0 {
                line_start = found;
            }
            found.add(&bytes[ended..]);
            let length = bytes.len();
            file.consume(length);
        }
        Ok((found, line_start))
    }

    fn add(&mut self, bytes: &[u8]) {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.crc32);
        hasher.update(bytes);
        self.crc32 = hasher.finalize();
        self.offset += bytes.len() as u64;
    }
}

#[derive(Serialize, Deserialize)]
struct StoredCursor {
    format: u64,
    input: String,
    input_format: Format,
    /// The ids of the shards' copies that have every line before the position.
    copies: BTreeSet<String>,
    position: Position,
    /// What the nodes know the load by, through all its runs. Release 0.1.0 did not write it.
    #[serde(default = "new_load_id")]
    load: u64,
}

fn new_load_id() -> u64 {
    fastrand::u64(..)
}

/// Keeps the position in a file, or without one only in memory.
pub struct CursorFile {
    path: Option<PathBuf>,
    stored: StoredCursor,
    written_to: Arc<OnceLock<BTreeSet<String>>>,
}

/// Keeps a load from going on into copies that lack the lines before its cursor.
pub struct CopyCheck {
    lines: u64,
    up_to_date: BTreeSet<String>,
    written_to: Arc<OnceLock<BTreeSet<String>>>,
}

impl CopyCheck {
    /// Checks that the load may go on into `nodes`. From then on, the cursor is valid only for
    /// their copies.
    pub fn admit(&self, nodes: &[KnownNode]) -> Result<(), Failure> {
        let is_behind = |info: &NodeInfo| {
            self.lines > 0 && info.copy_ids.iter().any(|id| !self.up_to_date.contains(id))
        };
        if let Some(node) = nodes.iter().find(|node| is_behind(&node.info)) {
            let message = format!(
                "{} has a shard that did not get the first {} lines, which the cursor file skips; {ADVICE}",
                node.remote.address(),
                self.lines
            );
            return Err(Failure::permanent(Code::INVALID_REQUEST, message));
        }
        self.written_to
            .get_or_init(|| nodes.iter().flat_map(|node| node.info.copy_ids.clone()).collect());
        Ok(())
    }

    /// Fails if `node` has a copy that it did not have when it was admitted.
    pub fn confirm(&self, node: &KnownNode) -> Result<()> {
        let is_known = |id| self.written_to.get().is_none_or(|admitted| admitted.contains(id));
        ensure!(
            node.info.copy_ids.iter().all(is_known),
            "{} came back with another data folder during the load, and lacks the earlier lines; \
             check its --data, and load from the start",
            node.remote.address()
        );
        Ok(())
    }
}

impl CursorFile {
    /// Fails unless the file is absent or belongs to this input.
    pub fn open(path: Option<&Path>, input: &Input) -> Result<Self> {
        let name = input.path.to_string_lossy().into_owned();
        let mut stored = StoredCursor {
            format: FORMAT,
            input: name,
            input_format: input.format,
            copies: BTreeSet::new(),
            position: Position::default(),
            load: new_load_id(),
        };
        let mut real_path = None;
        if let Some(path) = path {
            let unusable = || format!("cannot use the cursor file {}", path.display());
            let path = real_path.insert(path.to_owned());
            if path.is_symlink() || path.try_exists().with_context(unusable)? {
                ensure!(
                    path.is_file(),
                    "{}: it is not a plain file, nor a link to one",
                    unusable()
                );
                // The file is replaced at each save, and a link to it must not be.
                *path = fs::canonicalize(&path).with_context(unusable)?;
                let bytes = fs::read(&path).with_context(unusable)?;
                // `mktemp` and `touch` leave an empty file, and an atomic write never does.
                if !bytes.is_empty() {
                    stored = resume(&bytes, &stored, &input.path).with_context(unusable)?;
                }
            }
            // Writing the file now reports an unusable path before any page is sent.
            replace_file(path, &stored).with_context(unusable)?;
        }
        Ok(Self { path: real_path, stored, written_to: Arc::default() })
    }

    pub fn load_id(&self) -> u64 {
        self.stored.load
    }

    pub fn copy_check(&self) -> CopyCheck {
        CopyCheck {
            lines: self.stored.position.line,
            up_to_date: self.stored.copies.clone(),
            written_to: self.written_to.clone(),
        }
    }
}

fn resume(bytes: &[u8], expected: &StoredCursor, input: &Path) -> Result<StoredCursor> {
    let damaged = || format!("it is damaged, or no cursor file; {ADVICE}");
    let stored: StoredCursor = stored::parse(bytes, FORMAT, "it", damaged)?;
    let StoredCursor { input: ref name, input_format, position, .. } = stored;
    ensure!(*name == expected.input, "it belongs to another input, {name}; {ADVICE}");
    ensure!(
        input_format == expected.input_format,
        "it belongs to a load with another --format; {ADVICE}"
    );

    let mut file = BufReader::new(File::open(input)?);
    let (mut found, line_start) = position.reread(&mut file)?;
    ensure!(
        found == position,
        "it belongs to another input: the first {} lines of {name} have changed; {ADVICE}",
        position.line
    );
    // A last line without a line end may have been half written. If it has grown, it goes again.
    if line_start.offset < found.offset && !file.fill_buf()?.is_empty() {
        found = Position { line: position.line.saturating_sub(1), ..line_start };
    }
    Ok(StoredCursor { position: found, ..stored })
}

impl CursorStore<Position> for CursorFile {
    async fn load(&mut self) -> Result<Option<Position>, Failure> {
        Ok(Some(self.stored.position))
    }

    async fn save(&mut self, position: &Position) -> Result<(), Failure> {
        self.stored.position = *position;
        self.stored.copies = self.written_to.get().cloned().unwrap_or_default();
        let Some(path) = &self.path else { return Ok(()) };
        replace_file(path, &self.stored).map_err(|error| {
            Failure::temporary(
                Code::UNAVAILABLE,
                format!("cannot write the cursor file {}: {error}", path.display()),
            )
        })
    }
}
