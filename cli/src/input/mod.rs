//! A file of lines as a source of pages.

mod cursor;
mod unchanged;

use std::fs::{self, File};
use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use sha2::{Digest, Sha256};
use shardwire::bulk::{Item, Page, PageSource};
use shardwire::{Code, Failure};

pub use self::cursor::{CopyCheck, CursorFile, Position};
use self::unchanged::UnchangedFile;
use crate::arguments::{Format, Load};
use crate::document::Object;
use crate::output::size;
use crate::stored::{BOM, without_bom};

const PAGE_BYTES: usize = 4 << 20;

/// How much of the hash of the file's path goes into the ids of its lines. Stored ids depend on it.
const ID_PREFIX_BYTES: usize = 6;

pub struct Input {
    pub path: PathBuf,
    pub format: Format,
    reader: UnchangedFile,
    /// What the ids of lines without one begin with.
    id_prefix: String,
    page_documents: usize,
    max_line_bytes: usize,
    /// The line numbers of the last page's documents.
    pub lines: Vec<u64>,
    pub progress: ProgressBar,
}

impl Input {
    pub fn open(load: &Load) -> Result<Self> {
        let unreadable = || format!("cannot read {}", load.file.display());
        let metadata = fs::metadata(&load.file).with_context(unreadable)?;
        ensure!(
            metadata.is_file(),
            "{} is not a plain file, which a retry must be able to read again",
            load.file.display()
        );
        let path = fs::canonicalize(&load.file).with_context(unreadable)?;
        let hash = Sha256::digest(path.as_os_str().as_encoded_bytes());
        let reader = File::open(&path).and_then(UnchangedFile::new).with_context(unreadable)?;
        Ok(Self {
            format: load.format.unwrap_or_else(|| format_of(&load.file)),
            id_prefix: hash[..ID_PREFIX_BYTES].iter().map(|byte| format!("{byte:02x}")).collect(),
            page_documents: load.page.get(),
            max_line_bytes: load.max_line,
            lines: Vec::new(),
            progress: ProgressBar::new(reader.length()),
            reader,
            path,
        })
    }

    /// Reads up to the next document, and moves `position` past it. `None` is the end.
    fn next_item(&mut self, position: &mut Position) -> Result<Option<Item>, Failure> {
        // A page ends after a document, so only the first one is read from the file's start.
        let is_first = position.offset == 0;
        while let Some(line) = self.read_line()? {
            let (number, content) = (position.line + 1, line.content());
            let refuse = |cause: &str| {
                Failure::permanent(Code::INVALID_DOCUMENT, format!("line {number}: {cause}"))
            };
            if number == 1 && self.begins_as_utf_16(content)? {
                return Err(refuse("it has the zero bytes of UTF-16; save the file as UTF-8"));
            }
            let is_too_long = line.is_cut || content.len() > self.max_line_bytes;
            // Among other lines, a CR is part of a document, as in the log of a progress bar.
            let has_no_lf = number == 1 && !line.raw.ends_with(b"\n");
            let inner = if has_no_lf { content } else { content.trim_ascii() };
            if is_first
                && inner.contains(&b'\r')
                && (is_too_long || self.is_blank_from(position.offset + line.raw.len() as u64)?)
            {
                return Err(refuse(
                    "it has lines that end in CR alone; save the file with LF or CRLF",
                ));
            }
            if is_too_long {
                return Err(refuse(&format!(
                    "it is longer than the limit of {}; split it, or raise --max-line",
                    size(self.max_line_bytes)
                )));
            }
            let item = self.parse(content, number).map_err(|cause| refuse(&cause))?;
            position.advance(&line.raw);
            if item.is_some() {
                return Ok(item);
            }
        }
        Ok(None)
    }

    fn read_line(&mut self) -> Result<Option<Line>, Failure> {
        let mut raw = Vec::new();
        let most = self.max_line_bytes.saturating_add(BOM.len() + b"\r\n".len());
        self.reader.by_ref().take(most as u64).read_until(b'\n', &mut raw).map_err(unreadable)?;
        let is_cut = raw.len() == most && !raw.ends_with(b"\n");
        Ok((!raw.is_empty()).then_some(Line { raw, is_cut }))
    }

    /// Whether the file is UTF-16 without a byte order mark, judged after its first line. UTF-16
    /// has a zero byte just before or after each LF. A stray one is part of a document.
    fn begins_as_utf_16(&mut self, first_line: &[u8]) -> Result<bool, Failure> {
        let zeros = first_line.iter().filter(|&&byte| byte == 0).count();
        Ok(zeros * 3 > first_line.len()
            || first_line.ends_with(&[0])
            || self.reader.fill_buf().map_err(unreadable)?.starts_with(&[0]))
    }

    /// Whether only blank lines follow `offset`. The reader is there before and after.
    fn is_blank_from(&mut self, offset: u64) -> Result<bool, Failure> {
        while let Some(line) = self.read_line()? {
            if !str::from_utf8(line.content()).is_ok_and(|text| text.trim().is_empty()) {
                self.reader.go_to(offset);
                return Ok(false);
            }
        }
        self.reader.go_to(offset);
        Ok(true)
    }

    /// A blank line is no document.
    fn parse(&self, line: &[u8], number: u64) -> Result<Option<Item>, String> {
        let text = str::from_utf8(line).map_err(|error| {
            format!(
                "byte {} is not UTF-8; unpack the file if it is compressed, and save it as UTF-8",
                error.valid_up_to() + 1
            )
        })?;
        if text.trim().is_empty() {
            return Ok(None);
        }
        let id = if self.format == Format::Jsonl { Object::parse(text)?.id()? } else { None };
        let id = id.unwrap_or_else(|| format!("{}-{number}", self.id_prefix));
        // The sink picks the shard, once it knows how many there are.
        Ok(Some(Item::new(0, id, line.to_vec())))
    }
}

impl PageSource for Input {
    type Cursor = Position;

    async fn read(&mut self, cursor: Option<&Position>) -> Result<Option<Page<Position>>, Failure> {
        let mut position = cursor.copied().unwrap_or_default();
        self.progress.set_position(position.offset);
        self.reader.go_to(position.offset);
        self.lines.clear();
        let (mut items, mut bytes) = (Vec::new(), 0);
        while items.len() < self.page_documents && bytes < PAGE_BYTES {
            match self.next_item(&mut position) {
                Ok(Some(item)) => {
                    bytes += item.source().len() + item.id().len();
                    items.push(item);
                    self.lines.push(position.line);
                }
                Err(failure) if items.is_empty() => return Err(failure),
                // What came before a bad line is stored first, and the next read meets it again.
                Ok(None) | Err(_) => break,
            }
        }
        Ok((!items.is_empty()).then(|| Page::new(items, position)))
    }
}

struct Line {
    /// The bytes as the file has them.
    raw: Vec<u8>,
    /// Whether reading stopped before the line's end, because it is too long.
    is_cut: bool,
}

impl Line {
    /// Leaves out the line end. A byte order mark is dropped on any line, since files that were
    /// concatenated have several.
    fn content(&self) -> &[u8] {
        let line = self.raw.strip_suffix(b"\n").unwrap_or(&self.raw);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        without_bom(line)
    }
}

fn format_of(path: &Path) -> Format {
    let extension = path.extension().unwrap_or_default();
    let is_json =
        ["jsonl", "ndjson", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known));
    if is_json { Format::Jsonl } else { Format::Text }
}

fn unreadable(error: std::io::Error) -> Failure {
    error.downcast().unwrap_or_else(|error| {
        Failure::temporary(Code::UNAVAILABLE, format!("cannot read the file: {error}"))
    })
}
