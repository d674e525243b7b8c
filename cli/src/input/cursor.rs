//! Where a load has come to, and the file that keeps it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use shardwire::bulk::CursorStore;
use shardwire::{Code, Failure};

use super::Input;
use crate::arguments::Format;
use crate::node::replace_file;

const FORMAT: u64 = 1;

/// The place after a line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub offset: u64,
    pub line: u64,
    /// Of all the bytes before it. Those after it may change, so that a bad line can be corrected.
    crc32: u32,
}

impl Position {
    pub(super) fn advance(&mut self, line: &[u8]) {
        self.add(line);
        self.line += 1;
    }

    fn add(&mut self, bytes: &[u8]) {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.crc32);
        hasher.update(bytes);
        self.crc32 = hasher.finalize();
        self.offset += bytes.len() as u64;
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u64,
    input: String,
    input_format: Format,
    position: Position,
}

/// Keeps the position in a file, or without one only in memory.
pub struct CursorFile {
    path: Option<PathBuf>,
    stored: Stored,
}

impl CursorFile {
    /// Fails unless the file is absent or belongs to this input.
    pub fn open(path: Option<&Path>, input: &Input) -> Result<Self> {
        let name = input.path.to_string_lossy().into_owned();
        let mut stored = Stored {
            format: FORMAT,
            input: name,
            input_format: input.format,
            position: Position::default(),
        };
        if let Some(path) = path {
            let resumed = match fs::read(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Position::default()),
                // `mktemp` and `touch` leave an empty file, and an atomic write never does.
                Ok(bytes) if bytes.is_empty() => Ok(Position::default()),
                Ok(bytes) => resume(&bytes, &stored, &input.path),
                Err(error) => Err(error.into()),
            };
            stored.position = resumed
                .with_context(|| format!("cannot use the cursor file {}", path.display()))?;
            // Found out now, rather than after the first page.
            replace_file(path, &stored)
                .with_context(|| format!("cannot write the cursor file {}", path.display()))?;
        }
        Ok(Self { path: path.map(Path::to_owned), stored })
    }
}

fn resume(bytes: &[u8], expected: &Stored, input: &Path) -> Result<Position> {
    const ADVICE: &str = "name another cursor file, or delete this one to load from the start";
    let damaged = || format!("it is damaged, or no cursor file; {ADVICE}");
    let json: serde_json::Value = serde_json::from_slice(bytes).with_context(damaged)?;
    let format = json["format"].as_u64().with_context(damaged)?;
    ensure!(
        format == FORMAT,
        "it has format version {format}, and this release reads version {FORMAT}; use a newer release"
    );
    let Stored { input: name, input_format, position, .. } =
        serde_json::from_value(json).with_context(damaged)?;
    ensure!(name == expected.input, "it belongs to another input, {name}; {ADVICE}");
    ensure!(
        input_format == expected.input_format,
        "it belongs to a load with another --format; {ADVICE}"
    );

    let mut file = BufReader::new(File::open(input)?).take(position.offset);
    let (mut found, mut last_byte) =
        (Position { line: position.line, ..Position::default() }, b'\n');
    while let bytes @ [.., last] = file.fill_buf()? {
        last_byte = *last;
        found.add(bytes);
        let length = bytes.len();
        file.consume(length);
    }
    let changed = format!(
        "it belongs to another input: the first {} lines of {name} have changed; {ADVICE}",
        position.line
    );
    ensure!(found == position, changed);
    // The last line had no line end when it was loaded. It may have gained one, and nothing else.
    if last_byte != b'\n' {
        let mut rest = Vec::new();
        file.into_inner().take(2).read_until(b'\n', &mut rest)?;
        ensure!(matches!(&rest[..], b"" | b"\n" | b"\r\n"), changed);
        found.add(&rest);
    }
    Ok(found)
}

impl CursorStore<Position> for CursorFile {
    async fn load(&mut self) -> Result<Option<Position>, Failure> {
        Ok(Some(self.stored.position))
    }

    async fn save(&mut self, position: &Position) -> Result<(), Failure> {
        self.stored.position = *position;
        let Some(path) = &self.path else { return Ok(()) };
        replace_file(path, &self.stored).map_err(|error| {
            Failure::temporary(
                Code::UNAVAILABLE,
                format!("cannot write the cursor file {}: {error}", path.display()),
            )
        })
    }
}
