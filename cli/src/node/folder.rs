//! The data folder: `shardwire.json`, which says what it holds, and a Tantivy index for each shard.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::mapping::Mapping;
use crate::output::shards;
use crate::stored::{self, replace_file, sync};

const DESCRIPTION: &str = "shardwire.json";
const COPY: &str = "copy.json";
const SHARD_PREFIX: &str = "shard-";

/// Covers these files, the shards' schema and folder names, and the hash that picks a shard.
const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Description {
    format: u64,
    of: u32,
    mapping: String,
}

#[derive(Serialize, Deserialize)]
struct ShardCopy {
    id: String,
}

/// Makes the folder or checks it, and returns its mapping.
pub fn open(data: &Path, of: u32, mapping: Option<Mapping>) -> Result<Mapping> {
    if data.join(DESCRIPTION).try_exists().unwrap_or(true) {
        return check(data, of, mapping.as_ref());
    }
    let mapping = mapping.unwrap_or_default();
    create(data, of, &mapping)
        .with_context(|| format!("cannot make the data folder {}", data.display()))?;
    Ok(mapping)
}

/// Checks a folder that has been made, and returns its mapping. It writes nothing.
pub fn check(data: &Path, of: u32, mapping: Option<&Mapping>) -> Result<Mapping> {
    let (path, name) = (data.join(DESCRIPTION), data.display());
    let text = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let damaged =
        || format!("{} is damaged; restore it, or load into a new folder", path.display());
    let stored: Description = stored::parse(&text, FORMAT, &name, damaged)?;
    let stored_mapping: Mapping =
        stored.mapping.parse().map_err(|error| anyhow!("{error}")).with_context(damaged)?;
    ensure!(
        stored.of == of,
        "{name} was made with --of {}, not --of {of}; give that, or use a new folder",
        stored.of
    );
    if let Some(other) = mapping.filter(|&mapping| *mapping != stored_mapping) {
        bail!(
            "{name} was made with --mapping \"{stored_mapping}\", not \"{other}\"; give that, or use a new folder"
        );
    }
    Ok(stored_mapping)
}

/// Each shard's folder. A new one is refused while another is left out: it would serve nothing in
/// place of that one's documents.
pub fn shard_paths(data: &Path, numbers: &[u32]) -> Result<Vec<PathBuf>> {
    let names: Vec<_> = numbers.iter().map(|number| format!("{SHARD_PREFIX}{number}")).collect();
    let (found, served) = (shard_names(data)?, BTreeSet::from_iter(&names));
    let left_out = found.iter().find(|name| !served.contains(name));
    let new = numbers.iter().zip(&names).filter(|(_, name)| !found.contains(*name));
    let new = Vec::from_iter(new.map(|(&number, _)| number));
    if let (Some(number), Some(other)) = (new.first(), left_out) {
        bail!(
            "{} has {other} but no shard {number}; check --shards and --data, or move {other} away",
            data.display()
        );
    }
    if !new.is_empty() && !found.is_empty() {
        let verb = if new.len() == 1 { "is" } else { "are" };
        tracing::warn!("{} {verb} new, and empty until everything is loaded again", shards(&new));
    }
    Ok(names.iter().map(|name| data.join(name)).collect())
}

/// Makes a shard's folder, or checks it. Without `meta.json`, Tantivy would begin an empty index
/// there and delete the old one's files.
pub fn prepare_shard(path: &Path) -> Result<()> {
    fs::create_dir_all(path)?;
    let files = names(path)?;
    ensure!(
        files.contains("meta.json")
            || !files.iter().any(|name| name == COPY || name.ends_with(".store")),
        "it has been used but has no meta.json; restore that, or remove the folder and load again"
    );
    Ok(())
}

/// The id of the shard in `path`, whose index exists. It is made at random when first asked for.
pub fn copy_id(path: &Path) -> Result<String> {
    if let Some(id) = stored_copy_id(path)? {
        return Ok(id);
    }
    let copy = ShardCopy { id: format!("{:016x}", fastrand::u64(..)) };
    replace_file(&path.join(COPY), &copy)?;
    Ok(copy.id)
}

/// The id of the shard in `path`, if one has been made.
pub fn stored_copy_id(path: &Path) -> Result<Option<String>> {
    let file = path.join(COPY);
    if !file.try_exists()? {
        return Ok(None);
    }
    let copy: ShardCopy = serde_json::from_slice(stored::without_bom(&fs::read(file)?))
        .with_context(|| format!("{COPY} is damaged; delete it, and a new one is made"))?;
    Ok(Some(copy.id))
}

fn shard_names(data: &Path) -> io::Result<BTreeSet<String>> {
    Ok(names(data)?.into_iter().filter(|name| name.starts_with(SHARD_PREFIX)).collect())
}

fn names(folder: &Path) -> io::Result<BTreeSet<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

fn create(data: &Path, of: u32, mapping: &Mapping) -> Result<()> {
    fs::create_dir_all(data)?;
    if let Some(name) = shard_names(data)?.first() {
        bail!("it has {name} but no {DESCRIPTION}; restore that, or use a new folder");
    }
    let description = Description { format: FORMAT, of, mapping: mapping.to_string() };
    replace_file(&data.join(DESCRIPTION), &description)?;
    Ok(sync(fs::canonicalize(data)?.parent().unwrap_or(data))?)
}
