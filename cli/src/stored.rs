//! The small JSON files that outlive a process: reading one by its format version, and replacing one.

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

pub const BOM: &[u8] = b"\xef\xbb\xbf";

/// Looks at the version before the other fields, so that a newer file is not said to be `damaged`.
pub fn parse<T: DeserializeOwned>(
    bytes: &[u8],
    known_format: u64,
    subject: impl Display,
    damaged: impl Fn() -> String,
) -> Result<T> {
    let json: serde_json::Value =
        serde_json::from_slice(without_bom(bytes)).with_context(&damaged)?;
    let format = json["format"].as_u64().with_context(&damaged)?;
    ensure!(
        format == known_format,
        "{subject} has format version {format}, and this release reads version {known_format}; use a newer release"
    );
    serde_json::from_value(json).with_context(damaged)
}

/// An editor may have put a byte order mark before a text.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(BOM).unwrap_or(bytes)
}

/// Writes JSON so that after a crash the file is the old one or the new one.
pub fn replace_file(path: &Path, contents: &impl Serialize) -> io::Result<()> {
    let folder =
        path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(format!("{}\n", serde_json::to_string(contents)?).as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    sync(folder)
}

/// Makes the names in a folder durable. Only Unix can, or needs to.
pub fn sync(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { fs::File::open(folder)?.sync_all() } else { Ok(()) }
}
