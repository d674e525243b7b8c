//! Starts nodes and runs commands.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub const MAPPING: &str = "year:i64,tag:keyword,price:f64";

/// The words of `line` are the arguments, and then those of `last` as they are.
pub fn command(line: &str, last: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardwire"));
    command.args(line.split_whitespace()).args(last).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

pub fn run(line: &str, last: &[&str]) -> Ran {
    wait(command(line, last).spawn().unwrap())
}

pub fn wait(child: Child) -> Ran {
    let output = child.wait_with_output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { code: output.status.code(), out, err }
}

impl Ran {
    #[track_caller]
    pub fn lines(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The hits and the summary of a search that succeeded.
    #[track_caller]
    pub fn found(&self) -> (Vec<Value>, Value) {
        assert_eq!(self.code, Some(0), "{}", self.err);
        let mut hits = self.lines();
        let summary = hits.pop().unwrap()["summary"].take();
        (hits, summary)
    }

    #[track_caller]
    pub fn assert_fails(&self, code: i32, words: &[&str]) {
        assert_eq!(self.code, Some(code), "{self:?}");
        for word in words {
            assert!(self.err.contains(word), "the error lacks {word:?}: {self:?}");
        }
    }
}

/// A process that prints `listening on ADDR`, and is killed when this is dropped.
pub struct Listener {
    pub child: Child,
    pub address: String,
    pub out: BufReader<std::process::ChildStdout>,
}

impl Listener {
    pub fn start(mut command: Command) -> Self {
        let mut child = command.spawn().unwrap();
        let (mut out, mut first) = (BufReader::new(child.stdout.take().unwrap()), String::new());
        out.read_line(&mut first).unwrap();
        let Some(address) = first.trim().strip_prefix("listening on ") else {
            panic!("{:?}", wait(child))
        };
        Self { address: address.to_owned(), child, out }
    }

    /// Kills it, and returns what it logged.
    pub fn kill(&mut self) -> String {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        let mut log = String::new();
        self.child.stderr.take().map(|mut stderr| stderr.read_to_string(&mut log));
        log
    }

    pub fn stats(&self) -> Value {
        run("stats --json", &[&self.address]).lines().remove(0)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.kill();
    }
}

pub fn signal(child: &Child, name: &str) {
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -{name} {}", child.id())])
            .status()
            .unwrap()
            .success()
    );
}

pub fn copy_folder(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
}

pub fn serve(data: &Path, options: &str) -> Listener {
    let listen = if options.contains("--listen") { "" } else { "--listen 127.0.0.1:0" };
    Listener::start(command(&format!("serve {listen} {options} --data"), &[data.to_str().unwrap()]))
}

pub struct Cluster {
    pub nodes: Vec<Listener>,
    pub folder: TempDir,
}

impl Cluster {
    /// One node for each set of options.
    pub fn start(nodes: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let start = |(index, options): (usize, _)| {
            serve(&folder.path().join(index.to_string()), &format!("{options} --mapping {MAPPING}"))
        };
        Self { nodes: nodes.iter().enumerate().map(start).collect(), folder }
    }

    pub fn mixed() -> Self {
        Self::start(&[
            "--shards 0,1 --of 6 --max-version 1",
            "--shards 2,3 --of 6 --max-version 2",
            "--shards 4,5 --of 6",
        ])
    }

    pub fn single() -> Self {
        Self::start(&["--shards 0 --of 1"])
    }

    /// The folder in `tests/format-1` never changes. Every later release must open it whole.
    pub fn of_format_1() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let frozen = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1");
        let data = folder.path().join("data");
        copy_folder(&frozen, &data);
        Self { nodes: vec![serve(&data, "--shards 0,1 --of 2")], folder }
    }

    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::write(&path, contents).unwrap();
        path
    }

    pub fn command(&self, line: &str, last: &str) -> Command {
        let nodes: Vec<_> = self.nodes.iter().map(|node| node.address.as_str()).collect();
        command(line, &["--nodes", &nodes.join(","), last])
    }

    pub fn load(&self, options: &str, file: &Path) -> Ran {
        wait(
            self.command(&format!("load --json {options}"), file.to_str().unwrap())
                .spawn()
                .unwrap(),
        )
    }

    pub fn fill(&self, name: &str, contents: impl AsRef<[u8]>) {
        let ran = self.load("", &self.file(name, contents));
        assert_eq!(ran.code, Some(0), "{ran:?}");
    }

    pub fn search(&self, options: &str, query: &str) -> Ran {
        wait(self.command(&format!("search --json {options}"), query).spawn().unwrap())
    }

    pub fn verify(&self) -> Ran {
        wait(self.command("verify", "--json").spawn().unwrap())
    }

    /// Kills a node, and starts it at the same address on the folder of that name.
    pub fn restart(&mut self, node: usize, folder: &str, options: &str) {
        self.nodes[node].kill();
        let options = format!("{options} --listen {}", self.nodes[node].address);
        self.nodes[node] = serve(&self.folder.path().join(folder), &options);
    }

    pub fn sources(&self) -> Vec<String> {
        let hits = self.search("--size 1000000", "*").found().0;
        let mut sources: Vec<_> =
            hits.iter().map(|hit| hit["source"].as_str().unwrap().to_owned()).collect();
        sources.sort();
        sources
    }

    pub fn assert_no_contexts(&self) {
        for node in &self.nodes {
            assert_eq!(node.stats()["open_contexts"], 0, "on {}", node.address);
        }
    }
}

/// JSON lines with many ties and some missing values.
pub fn books(count: usize) -> String {
    let book = |number: usize| {
        let year =
            if number % 10 == 9 { "null".to_owned() } else { (1990 + number % 7).to_string() };
        let text = ["red fox", "red red wine", "blue sky"][number % 3];
        format!(
            "{{\"id\": \"b{number}\", \"year\": {year}, \"tag\": \"t{}\", \"price\": {}.5, \"text\": \"{text}\"}}\n",
            number % 5,
            number % 4
        )
    };
    (0..count).map(book).collect()
}

pub fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(20), "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
