//! `load` while its nodes, its pages or its file are not what they were at its start.

use std::fs;
use std::process::Child;

use shardwire::bulk::{Item, PageSink, ShardCopies};
use shardwire::{Client, Code, Config};

use crate::support::*;

const SHARD: &str = "--shards 0 --of 1";

fn numbered(word: &str, count: usize) -> String {
    (0..count).map(|number| format!("{word} {number}\n")).collect()
}

/// Starts a load of `a.txt`, and stops its process when it has stored a page.
fn stopped_in_mid_load(cluster: &Cluster, text: &str) -> (Child, String) {
    let (file, cursor) = (cluster.file("a.txt", text), cluster.file("cursor", ""));
    let options = format!("--page 2 --cursor {}", cursor.display());
    let load = cluster.command(&format!("load {options}"), file.to_str().unwrap()).spawn().unwrap();
    until("a page is stored", || fs::read_to_string(&cursor).unwrap().contains("\"copies\":[\""));
    signal(&load, "STOP");
    (load, options)
}

#[test]
fn a_node_on_another_folder_gets_no_page_and_the_load_goes_on_with_the_right_one() {
    let (mut cluster, text) = (Cluster::single(), numbered("line", 300));
    let (load, options) = stopped_in_mid_load(&cluster, &text);
    cluster.restart(0, "other", SHARD);
    signal(&load, "CONT");
    wait(load).assert_fails(1, &[&cluster.nodes[0].address, "another data folder"]);
    assert_eq!(cluster.sources(), [""; 0]);

    cluster.restart(0, "0", SHARD);
    let options = options.replace("--page 2", "");
    assert_eq!(cluster.load(&options, &cluster.folder.path().join("a.txt")).code, Some(0));
    assert_eq!(cluster.sources(), sorted_lines(&text));
}

#[test]
fn a_file_that_is_cut_short_or_rewritten_fails_the_load_and_no_half_line_is_stored() {
    let text = numbered("line", 100);
    let (at_a_line_end, within_a_line) = (numbered("line", 90), &text[..text.len() - 20]);
    let changes = [
        ("", "cut short"),
        (&at_a_line_end, "cut short"),
        (within_a_line, "cut short"),
        (&numbered("another, longer line", 200), "rewritten"),
        (&(numbered("line", 80) + &numbered("corrected", 20)), "rewritten"),
    ];
    for (changed, cause) in changes {
        let cluster = Cluster::single();
        let (load, _) = stopped_in_mid_load(&cluster, &text);
        cluster.file("a.txt", changed);
        signal(&load, "CONT");
        wait(load).assert_fails(1, &["a.txt", cause]);
        let is_whole = |source: &String| text.lines().any(|line| line == source);
        assert!(cluster.sources().iter().all(is_whole));
    }
}

#[test]
fn a_page_that_takes_longer_than_the_timeout_is_sent_again_and_the_option_is_named() {
    let cluster = Cluster::single();
    let file = cluster.file("a.txt", numbered("line", 10));
    let ran = cluster.load("--timeout 1ns --retries 2", &file);
    ran.assert_fails(1, &["timed out", "2 retries", "--timeout"]);
    assert_eq!(cluster.load("--timeout 1m", &file).lines()[0]["documents"], 10);
}

#[tokio::test]
async fn a_page_of_an_earlier_run_does_not_overwrite_what_the_resumed_load_has_stored() {
    let cluster = Cluster::single();
    let cursor = cluster.file("cursor", "");
    let options = format!("--cursor {}", cursor.display());
    let stored = || serde_json::from_slice::<serde_json::Value>(&fs::read(&cursor).unwrap());
    let (old, new) = ("{\"id\": 1, \"text\": \"old\"}", "{\"id\": 1, \"text\": \"new\"}");
    cluster.load(&options, &cluster.file("a.jsonl", format!("{old}\n")));
    let load = stored().unwrap()["load"].as_u64().unwrap();
    let between = std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64;
    cluster.load(&options, &cluster.file("a.jsonl", format!("{old}\n{new}\n")));

    let node = Client::new(Config::default()).unwrap().remote(&cluster.nodes[0].address);
    let mut late = ShardCopies::new().shard(0, [node]).params("json").continue_load(load, between);
    let outcome = late.write(&[Item::new(0, "1", old)]).await.unwrap().remove(0);
    assert_eq!(
        (outcome.unwrap_err().code(), cluster.sources()),
        (Code::CONFLICT, vec![new.into()])
    );
}

#[tokio::test]
async fn a_load_resumes_after_the_clock_was_set_back() {
    let cluster = Cluster::single();
    let cursor = cluster.file("cursor", "");
    let options = format!("--retries 3 --cursor {}", cursor.display());
    cluster.load(&options, &cluster.file("a.txt", "one\n"));
    let stored: serde_json::Value = serde_json::from_slice(&fs::read(&cursor).unwrap()).unwrap();
    // What the first run would have sent with a clock that was an hour ahead.
    let ahead = std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64 + 3_600_000_000;
    let node = Client::new(Config::default()).unwrap().remote(&cluster.nodes[0].address);
    let mut first =
        ShardCopies::new().shard(0, [node]).continue_load(stored["load"].as_u64().unwrap(), ahead);
    first.write(&[Item::new(0, "1", "one")]).await.unwrap().remove(0).unwrap();

    let ran = cluster.load(&options, &cluster.file("a.txt", "one\ntwo\n"));
    assert_eq!(ran.code, Some(0), "{ran:?}");
}
