//! The data folder: `shardwire.json`, which says what it holds, and a Tantivy index for each shard.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::mapping::Mapping;

const DESCRIPTION: &str = "shardwire.json";

/// Covers this file, the shards' schema and folder names, and the hash that picks a shard.
const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Description {
    format: u64,
    of: u32,
    mapping: String,
}

/// Makes the folder or checks it, and returns its mapping.
pub fn open(data: &Path, of: u32, mapping: Option<Mapping>) -> Result<Mapping> {
    let (path, name) = (data.join(DESCRIPTION), data.display());
    let text = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let mapping = mapping.unwrap_or_default();
            create(data, of, &mapping)
                .with_context(|| format!("cannot make the data folder {name}"))?;
            return Ok(mapping);
        }
        text => text.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let damaged =
        || format!("{} is damaged; restore it, or load into a new folder", path.display());
    let json: serde_json::Value = serde_json::from_slice(&text).with_context(damaged)?;
    ensure!(
        json["format"] == FORMAT,
        "{name} has format version {}, and this release reads version {FORMAT}; use a newer release",
        json["format"]
    );
    let stored: Description = serde_json::from_value(json).with_context(damaged)?;
    let stored_mapping: Mapping =
        stored.mapping.parse().map_err(|error| anyhow!("{error}")).with_context(damaged)?;
    ensure!(
        stored.of == of,
        "{name} was made with --of {}, not --of {of}; give that, or use a new folder",
        stored.of
    );
    if let Some(other) = mapping.filter(|mapping| *mapping != stored_mapping) {
        anyhow::bail!(
            "{name} was made with --mapping \"{stored_mapping}\", not \"{other}\"; give that, or use a new folder"
        );
    }
    Ok(stored_mapping)
}

fn create(data: &Path, of: u32, mapping: &Mapping) -> Result<()> {
    fs::create_dir_all(data)?;
    for entry in fs::read_dir(data)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        ensure!(
            !name.starts_with("shard-"),
            "it has {name} but no {DESCRIPTION}; restore that, or use a new folder"
        );
    }
    let description = Description { format: FORMAT, of, mapping: mapping.to_string() };
    replace_file(&data.join(DESCRIPTION), &description)?;
    Ok(sync(fs::canonicalize(data)?.parent().unwrap_or(data))?)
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
