//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand, ValueEnum};
use shardwire::breaker::Breaker;
use shardwire::wire::{AppVersion, Version};
use shardwire::{Compression, Config};
use tracing::level_filters::LevelFilter;

use crate::bookmark::Bookmark;
use crate::mapping::Mapping;
use crate::protocol::{GROUPS_AND_LISTS, MAX_SHARDS, SortField};

/// The least that `--budget` accepts.
const MIN_BUDGET_BYTES: usize = 1 << 20;

/// A small sharded search engine that shows the shardwire transport at work.
#[derive(Parser)]
#[command(name = "shardwire", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// What to log to standard error: off, error, warn, info, debug or trace
    #[arg(long, global = true, value_name = "LEVEL")]
    pub log: Option<LevelFilter>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start three nodes of different versions, load some text, and search it
    Demo(Demo),
    /// Serve shards from a data folder
    Serve(Serve),
    /// Load a file into the nodes, one document for each line
    Load(Load),
    /// Search the nodes, and print the hits as they arrive
    Search(Box<Search>),
    /// Check that the copies of each shard hold the same documents
    Verify(Verify),
    /// Show a node's documents, contexts and budget
    Stats(Stats),
    /// Show a node's actions and their messages
    Describe(Describe),
    /// Call one of a node's actions, and print each message of its answer as a line of JSON
    Call(Call),
    /// Relay connections to a node, and print each frame
    Tap(Tap),
}

#[derive(Args)]
pub struct Demo {
    /// What to load, instead of a built-in text
    pub file: Option<PathBuf>,
    /// What to search for [default: `light` in the built-in text, `*` in a file]
    #[arg(long)]
    pub query: Option<String>,
}

#[derive(Args)]
pub struct Serve {
    /// The data folder, which is made if it does not exist
    #[arg(long, value_name = "DIR")]
    pub data: PathBuf,
    /// The shards to serve, numbered from 0
    #[arg(long, required = true, value_delimiter = ',', value_name = "0,1")]
    pub shards: Vec<u32>,
    /// How many shards there are on all nodes together
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_SHARDS)))]
    pub of: u32,
    /// Where to listen. Without TLS, anyone who reaches it is trusted
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7700", value_parser = address)]
    pub listen: String,
    /// The types of JSON fields: i64, f64, keyword or text [default: the data folder's]
    #[arg(long, value_name = "year:i64,tag:keyword")]
    pub mapping: Option<Mapping>,
    /// How long to finish running work after SIGTERM or Ctrl-C
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    pub drain_timeout: Duration,
    /// Stop when standard input closes, so that the node cannot outlive its parent
    #[arg(long, hide = true)]
    pub stop_with_stdin: bool,
    #[command(flatten)]
    pub transport: Transport,
}

#[derive(Args)]
pub struct Load {
    /// UTF-8 text, or JSON lines if it ends in .jsonl, .ndjson or .json
    pub file: PathBuf,
    /// Every node's address. Each copy of a shard is written
    #[arg(long, required = true, value_delimiter = ',', value_name = "A,B,C", value_parser = address)]
    pub nodes: Vec<String>,
    /// The most documents in a page. A page also ends at 4 MiB
    #[arg(long, value_name = "DOCS", default_value = "10000")]
    pub page: NonZeroUsize,
    /// Keep the position in this file, so that a load that is killed goes on where it was
    #[arg(long, value_name = "FILE")]
    pub cursor: Option<PathBuf>,
    /// How to read the file, whatever its name
    #[arg(long, value_enum)]
    pub format: Option<Format>,
    /// The longest line to accept
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = size)]
    pub max_line: usize,
    /// How often to try a page again. The default rides out a node that is away for 40 s
    #[arg(long, value_name = "N", default_value_t = 25)]
    pub retries: usize,
    /// How long a node may take to store a page. One that takes longer is halved and sent again
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = timeout)]
    pub timeout: Duration,
    /// End with a line of JSON that has the state and the counts
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub client: ClientOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Text,
    Jsonl,
}

#[derive(Args)]
pub struct Search {
    /// Words, "a phrase", field:value, AND, OR, or * for everything
    pub query: String,
    /// The nodes' addresses. Of a shard's copies, the first that answers is used
    #[arg(long, required = true, value_delimiter = ',', value_name = "A,B,C", value_parser = address)]
    pub nodes: Vec<String>,
    /// How many of the best hits to skip
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub from: usize,
    /// How many hits to print. A million need --budget 256MiB, or --all
    #[arg(long, value_name = "N", default_value_t = 10)]
    pub size: usize,
    /// Print every match, from one snapshot of each shard, in pages that fit any --budget
    #[arg(long, conflicts_with = "size")]
    pub all: bool,
    /// Print the hits after this one. It is "next" in the summary of --json
    #[arg(long, value_name = "CURSOR")]
    pub after: Option<Bookmark>,
    /// Print only the best hit for each value of this mapped keyword or i64 field
    #[arg(long, value_name = "FIELD")]
    pub collapse: Option<String>,
    /// Rank by this query too, and fuse the lists by reciprocal rank. Repeatable
    #[arg(long, value_name = "QUERY", allow_hyphen_values = true)]
    pub also: Vec<String>,
    /// How many hits of each list --also fuses
    #[arg(long, value_name = "N", default_value = "100", requires = "also")]
    pub window: NonZeroUsize,
    /// Up to four mapped fields or _score, each with :asc or :desc. Missing values go last
    #[arg(long, value_delimiter = ',', value_name = "year:desc", default_value = "_score")]
    pub sort: Vec<SortField>,
    /// Count all matches by the values of this mapped field
    #[arg(long, value_name = "FIELD")]
    pub count_by: Option<String>,
    /// Fail if --count-by finds more values than this
    #[arg(long, value_name = "N", default_value_t = 65_536)]
    pub max_buckets: usize,
    /// Keep the whole result before printing it. It must fit the budget
    #[arg(long)]
    pub collect: bool,
    /// Fail as soon as failure is certain, without waiting for the other nodes
    #[arg(long)]
    pub fail_fast: bool,
    /// Go on without shards of which no copy answers, and name them
    #[arg(long)]
    pub allow_partial: bool,
    /// How long the query may take, and then each wait for more hits
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = timeout)]
    pub timeout: Duration,
    /// Also ask the next copy when one has not answered in this time, or `off`
    #[arg(long, value_name = "TIME", default_value = "250ms", value_parser = hedge)]
    pub hedge_after: Hedge,
    /// List on standard error which node was asked for what, and how that ended
    #[arg(long)]
    pub explain: bool,
    /// Print a line of JSON for each hit, and then a summary
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub client: ClientOptions,
}

#[derive(Clone, Copy)]
pub enum Hedge {
    After(Duration),
    Off,
}

#[derive(Args)]
pub struct Verify {
    /// The addresses of the nodes to compare
    #[arg(long, required = true, value_delimiter = ',', value_name = "A,B,C", value_parser = address)]
    pub nodes: Vec<String>,
    /// How long a node may take to read one shard
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = timeout)]
    pub timeout: Duration,
    /// Print one line of JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub client: ClientOptions,
}

#[derive(Args)]
pub struct Stats {
    /// The node's address
    #[arg(value_name = "ADDR", value_parser = address)]
    pub node: String,
    /// Print one line of JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub client: ClientOptions,
}

#[derive(Args)]
pub struct Describe {
    #[command(flatten)]
    pub target: Target,
    /// Print one line of JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Call {
    #[command(flatten)]
    pub target: Target,
    /// The action's name. If it takes chunks, they are read from standard input, one on each line
    pub action: String,
    /// The request, with bytes in hex
    #[arg(value_name = "JSON", default_value = "null", allow_negative_numbers = true)]
    pub request: String,
    /// How long the call may take [default: 60s for a single reply, and else no limit]
    #[arg(long, value_name = "TIME", value_parser = timeout)]
    pub timeout: Option<Duration>,
}

/// A node of any application.
#[derive(Args)]
pub struct Target {
    /// The node's address
    #[arg(value_name = "ADDR", value_parser = address)]
    pub node: String,
    /// A header to send, such as a token. Repeat it for more
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = header)]
    pub headers: Vec<(String, String)>,
    #[command(flatten)]
    pub client: ClientOptions,
}

#[derive(Args)]
pub struct Tap {
    /// Where to listen
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub listen: String,
    /// The node to relay to
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub to: String,
    /// Print a line of JSON for each frame
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Transport")]
pub struct ClientOptions {
    /// How to compress, in both directions. With an older node nothing is
    #[arg(long, value_enum, value_name = "HOW", default_value = "auto")]
    pub compress: Compress,
    #[command(flatten)]
    pub transport: Transport,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Compress {
    /// Never
    Off,
    /// While the link is slower than the codec
    Auto,
    /// Always, with the quicker codec
    Lz4,
    /// Always, with the codec that shrinks more
    Zstd,
}

impl ClientOptions {
    pub fn config(&self) -> Config {
        self.transport.config().compression(match self.compress {
            Compress::Off => Compression::Off,
            Compress::Auto => Compression::Auto,
            Compress::Lz4 => Compression::Lz4,
            Compress::Zstd => Compression::Zstd,
        })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Transport")]
pub struct Transport {
    /// The most memory to hold of what peers send, and on a node also of its unsent answers
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = budget)]
    pub budget: usize,
    /// The newest transport version to speak
    #[arg(long, value_name = "V", default_value_t = Version::LATEST, value_parser = version)]
    pub max_version: Version,
    /// The cluster's name, which all its nodes and clients must give
    #[arg(long, value_name = "NAME", default_value = "shardwire")]
    pub cluster: String,
    /// The certificate chain to present, in PEM. On a node this turns TLS on
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// The authorities to trust, in PEM. A client then speaks TLS, and a node demands a certificate
    #[arg(long, value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// The name that nodes' certificates must have [default: the host in the address]
    #[arg(long, value_name = "NAME", requires = "tls_ca")]
    pub tls_server_name: Option<String>,
}

impl Transport {
    pub fn config(&self) -> Config {
        Config::default()
            .budget(Breaker::new(self.budget))
            .max_version(self.max_version)
            .app_versions(AppVersion::FIRST..=GROUPS_AND_LISTS)
            .cluster(&self.cluster)
    }
}

fn size(text: &str) -> Result<usize, String> {
    let size: ByteSize = text.parse().map_err(|_| "expected a size such as 64MiB or 1GiB")?;
    usize::try_from(size.as_u64()).map_err(|error| error.to_string())
}

fn header(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

fn budget(text: &str) -> Result<usize, String> {
    Some(size(text)?)
        .filter(|&bytes| bytes >= MIN_BUDGET_BYTES)
        .ok_or("a budget must be at least 1MiB".into())
}

fn timeout(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).ok().filter(|time| !time.is_zero());
    time.ok_or("expected a time above zero, such as 20s or 500ms".into())
}

fn hedge(text: &str) -> Result<Hedge, String> {
    match text.eq_ignore_ascii_case("off") {
        true => Ok(Hedge::Off),
        false => humantime::parse_duration(text)
            .map(Hedge::After)
            .map_err(|_| "expected a time such as 250ms, or off".into()),
    }
}

fn version(text: &str) -> Result<Version, String> {
    let version = text.parse().ok().and_then(Version::new);
    version.ok_or_else(|| format!("the versions are {} to {}", Version::OLDEST, Version::LATEST))
}

fn address(text: &str) -> Result<String, String> {
    match text.trim().rsplit_once(':') {
        Some((host, port))
            if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
        {
            Ok(text.trim().to_owned())
        }
        _ => Err("expected HOST:PORT, such as 127.0.0.1:7700".into()),
    }
}

/// Ends the process as clap does for wrong usage.
pub fn wrong_usage(message: impl std::fmt::Display) -> ! {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{message}\n")).exit()
}
