//! Shrinks two Tantivy shards into one from their replicas, without the freshness gate and with it.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use shardwire::replica::{CHECKPOINT, Checkpoint, Gate, PrimaryState, Report};
use shardwire::{Action, Client, Code, Config, Failure, Remote, Server, ShardId};
use tantivy::directory::MmapDirectory;
use tantivy::indexer::{NoMergePolicy, merge_indices};
use tantivy::schema::{Schema, TEXT};
use tantivy::{Directory, Index, IndexWriter, doc};

const TERM: u64 = 1;

/// Replication, at its simplest: the names and contents of the files of a shard's last commit.
const FILES: Action<u32, Vec<(String, shardwire::Bytes)>> = Action::new("example/files");

/// Where an operator sees how far each replica is behind.
const FRESHNESS: Action<(), Report> = Action::new("example/freshness");

/// A copy's checkpoint is its last commit, which Tantivy numbers.
fn checkpoint(index: &Index) -> Result<Checkpoint, Failure> {
    Ok(Checkpoint::new(TERM, index.load_metas().map_err(failed)?.opstamp))
}

fn failed(error: impl std::fmt::Display) -> Failure {
    Failure::temporary(Code::INTERNAL, error)
}

fn number(shard: &ShardId) -> usize {
    shard.to_u32().unwrap_or_default() as usize
}

struct Primary {
    index: Index,
    /// `None` once writes are blocked. Each write is committed before it returns.
    writer: Mutex<Option<IndexWriter>>,
}

impl Primary {
    fn create(path: &Path) -> Result<Self> {
        let mut schema = Schema::builder();
        schema.add_text_field("text", TEXT);
        fs::create_dir(path)?;
        let index = Index::create_in_dir(path, schema.build())?;
        let writer: IndexWriter = index.writer_with_num_threads(1, 15_000_000)?;
        writer.set_merge_policy(Box::new(NoMergePolicy));
        Ok(Self { index, writer: Mutex::new(Some(writer)) })
    }

    fn write(&self, documents: Range<u32>) -> Result<()> {
        let (mut writer, text) =
            (self.writer.lock().unwrap(), self.index.schema().get_field("text")?);
        let writer = writer
            .as_mut()
            .ok_or_else(|| Failure::temporary(Code::BLOCKED, "writes are blocked"))?;
        for number in documents {
            writer.add_document(doc!(text => format!("document {number}")))?;
        }
        Ok(writer.commit().map(drop)?)
    }

    fn state(&self) -> Result<PrimaryState, Failure> {
        let writer = self.writer.lock().unwrap();
        let latest = checkpoint(&self.index)?;
        Ok(if writer.is_some() {
            PrimaryState::writable(latest)
        } else {
            PrimaryState::blocked(latest, 0)
        })
    }

    fn files(&self) -> Result<Vec<(String, shardwire::Bytes)>> {
        let directory = self.index.directory();
        let mut names = Vec::from_iter(directory.list_managed_files());
        names.sort_by_key(|name| name.ends_with("meta.json"));
        let read =
            |name: &PathBuf| Ok((name.display().to_string(), directory.atomic_read(name)?.into()));
        names.iter().map(read).collect()
    }
}

async fn replicate(primary: &Remote, shard: u32, replica: &Path) -> Result<()> {
    fs::create_dir_all(replica)?;
    // `meta.json` is last, and goes in by a rename: a reader sees the old commit or the new one.
    for (name, contents) in primary.call(FILES, shard).await?.iter() {
        fs::write(replica.join("incoming"), contents)?;
        fs::rename(
            replica.join("incoming"),
            replica.join(Path::new(name).file_name().unwrap_or_default()),
        )?;
    }
    Ok(())
}

/// Creates the target from whichever copies are here, and counts its documents.
fn shrink(replicas: &[impl AsRef<Path>], target: &Path) -> Result<u64> {
    let sources = replicas.iter().map(Index::open_in_dir).collect::<Result<Vec<_>, _>>()?;
    fs::create_dir(target)?;
    Ok(merge_indices(&sources, MmapDirectory::open(target)?)?.reader()?.searcher().num_docs())
}

async fn gated_shrink(gate: &Gate, replicas: &[impl AsRef<Path>], target: &Path) -> Result<u64> {
    gate.pass().await?;
    shrink(replicas, target)
}

#[tokio::main]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let at = |name: &str| folder.path().join(name);
    let primaries =
        Arc::new([Primary::create(&at("primary-0"))?, Primary::create(&at("primary-1"))?]);
    let (asked, copied) = (primaries.clone(), primaries.clone());
    let server = Server::builder(Config::default())
        .handle(CHECKPOINT, move |request, _| {
            std::future::ready(asked[number(request.shard())].state())
        })
        .handle(FILES, move |shard, _| {
            std::future::ready(copied[shard as usize].files().map_err(failed))
        })
        .build()?;
    let client = Client::new(Config::default())?;
    let primary = client.remote(server.listen("127.0.0.1:0").await?);

    let replicas = [at("replica-0"), at("replica-1")];
    for (shard, documents) in [0..100, 100..200].into_iter().enumerate() {
        primaries[shard].write(documents)?;
        replicate(&primary, shard as u32, &replicas[shard]).await?;
    }
    primaries[1].write(200..250)?;
    primaries.iter().for_each(|primary| *primary.writer.lock().unwrap() = None);
    println!("the primaries hold 250 documents and block writes; replica 1 missed a checkpoint");

    let ungated = shrink(&replicas, &at("ungated"))?;
    ensure!(ungated == 200);
    println!("without the gate, the shrunken index holds {ungated}");

    let local = replicas.clone();
    let read_replica = move |shard: ShardId| {
        std::future::ready(
            Index::open_in_dir(&local[number(&shard)])
                .map_err(failed)
                .and_then(|index| checkpoint(&index)),
        )
    };
    let new_gate = || {
        let gate = Gate::new(read_replica.clone()).recheck_command(FRESHNESS.name());
        gate.shard(0, primary.clone(), TERM).shard(1, primary.clone(), TERM)
    };
    let served = Arc::new(new_gate());
    let replica_server = Server::builder(Config::default())
        .handle(FRESHNESS, move |(), _| {
            let gate = served.clone();
            async move { Ok(gate.check().await) }
        })
        .build()?;
    let operator = client.remote(replica_server.listen("127.0.0.1:0").await?);

    let (gate, target) = (new_gate().wait(Duration::from_millis(200)), at("shrunken"));
    let refusal = gated_shrink(&gate, &replicas, &target).await.expect_err("a replica is behind");
    ensure!(!target.exists(), "a wait that times out creates nothing");
    println!("with it: {refusal}");

    let report = operator.call(FRESHNESS, ()).await?;
    for shard in report.shards() {
        let (name, lag, uncovered) = (shard.shard(), shard.lag(), shard.uncovered_writes());
        println!("the operator sees shard {name}: lag {lag:?}, uncovered writes {uncovered:?}");
    }
    ensure!(report.shards()[0].lag() == Some(0) && report.shards()[1].lag() > Some(0));

    let gate = gate.wait(Duration::from_secs(30));
    let (documents, ()) = tokio::try_join!(
        gated_shrink(&gate, &replicas, &target),
        replicate(&primary, 1, &replicas[1])
    )?;
    ensure!(documents == 250);
    println!("the replica caught up, the gate passed, and the shrunken index holds {documents}");
    Ok(())
}
