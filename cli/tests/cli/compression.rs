//! `--compress`, as `tap` shows it.

use std::io::{BufRead, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::support::*;

/// Loads and searches through a tap. Returns the hits and the frames.
fn load_and_search(cluster: &Cluster, options: &str) -> (Vec<Value>, Vec<Value>) {
    let file = cluster.file("books.jsonl", books(3000));
    let to = [cluster.nodes[0].address.as_str()];
    let mut tap = Listener::start(command("tap --json --listen 127.0.0.1:0 --to", &to));
    let (address, out) = (tap.address.clone(), &mut tap.out);
    std::thread::scope(|scope| {
        let frames = out.lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let frames = scope.spawn(|| frames.take_while(|frame| frame["error"].is_null()).collect());
        let loaded = run(&format!("load {options} --nodes {address}"), &[file.to_str().unwrap()]);
        let found = run(&format!("search --json --size 3000 {options} --nodes {address}"), &["*"]);
        // Bytes that are no frame end the reading.
        TcpStream::connect(&address).unwrap().write_all(b"the end").unwrap();
        assert_eq!(loaded.code, Some(0), "{loaded:?}");
        (found.found().0, frames.join().unwrap())
    })
}

#[test]
fn each_codec_shrinks_both_directions_and_an_older_node_gets_plain_bytes() {
    let bytes = |frames: &[Value], direction: &str| -> u64 {
        let frames = frames.iter().filter(|frame| frame["direction"] == direction);
        frames.map(|frame| frame["size"].as_u64().unwrap()).sum()
    };
    let (expected, plain) = load_and_search(&Cluster::single(), "--compress off");
    assert_eq!(expected.len(), 3000);
    assert!(plain.iter().all(|frame| frame["compression"].is_null()));
    for codec in ["lz4", "zstd"] {
        let (hits, frames) = load_and_search(&Cluster::single(), &format!("--compress {codec}"));
        assert!(hits == expected);
        for direction in ["to_node", "from_node"] {
            assert!(
                bytes(&frames, direction) < bytes(&plain, direction) / 2,
                "{codec} {direction}"
            );
        }
        let last = frames.iter().find(|frame| frame["kind"] == "FINAL").unwrap();
        assert_eq!(last["compression"], codec);
        assert!(last["fields"]["hits"].is_array(), "{last}");
        let page = frames.iter().find(|frame| frame["fields"]["body"]["items"].is_array()).unwrap();
        assert_eq!(page["direction"], "to_node");
    }

    let old = Cluster::start(&["--shards 0 --of 1 --max-version 3"]);
    let (hits, frames) = load_and_search(&old, "--compress zstd");
    assert_eq!(hits, expected);
    assert_eq!(frames.iter().find(|frame| !frame["compression"].is_null()), None);
    run("search x --nodes a:1 --compress gzip", &[]).assert_fails(2, &["off, auto, lz4, zstd"]);
}
