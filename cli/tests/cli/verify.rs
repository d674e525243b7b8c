//! `verify`.

use serde_json::json;
use shardwire::wire::Raw;
use shardwire::{Action, Client, Config, Server};

use crate::support::*;

const BOTH: &str = "--shards 0,1 --of 2";

/// Loads into one node alone, as one of two loads at once does when it comes last there.
fn load_into(cluster: &Cluster, node: usize, options: &str, lines: &str) {
    let file = cluster.file("one.jsonl", lines);
    let line = format!("load {options} --nodes {}", cluster.nodes[node].address);
    assert_eq!(run(&line, &[file.to_str().unwrap()]).code, Some(0));
}

#[test]
fn copies_agree_whatever_their_segments_and_history() {
    let cluster = Cluster::start(&[BOTH, BOTH, "--shards 1 --of 2"]);
    assert_eq!(cluster.verify().lines()[0]["documents"], 0);
    load_into(&cluster, 0, "--page 3", &books(30).replace("red", "green"));
    cluster.fill("books.jsonl", books(40));
    load_into(&cluster, 1, "--page 7", &books(20));
    let ran = cluster.verify();
    let agreed = json!({"agree": true, "shards": 2, "copies": 5, "documents": 40, "differing": [], "unchecked": []});
    assert_eq!((ran.code, ran.lines(), &*ran.err), (Some(0), vec![agreed], ""));
}

#[test]
fn a_source_or_an_id_that_differs_is_named_by_shard_and_nodes_and_a_new_load_mends_it() {
    let cluster = Cluster::start(&[BOTH; 3]);
    let [first, odd, third] = [0, 1, 2].map(|node| &*cluster.nodes[node].address);
    cluster.fill("books.jsonl", books(10));
    load_into(&cluster, 1, "", &books(1).replace("fox", "fix"));
    let ran = cluster.verify();
    let shard = crc32fast::hash(b"b0") % 2;
    let named = [&format!("shard {shard} differ"), &format!("{first} and {third}"), odd, "load"];
    ran.assert_fails(1, &named);
    let differing = ran.lines()[0]["differing"].take();
    assert_eq!((differing.as_array().unwrap().len(), &differing[0]["shard"]), (1, &json!(shard)));
    assert_eq!(differing[0]["copies"][1]["nodes"], json!([odd]));
    cluster.fill("books.jsonl", books(10));
    assert_eq!(cluster.verify().code, Some(0));

    // The same source under two ids, which are made from the line's number.
    let cluster = Cluster::start(&["--shards 0 --of 1"; 2]);
    load_into(&cluster, 0, "", "{}");
    load_into(&cluster, 1, "", "\n{}");
    cluster.verify().assert_fails(1, &["shard 0 differ"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_is_down_or_of_the_first_release_is_named() {
    const INFO: Action<(), Raw> = Action::new("reference/info");
    let mut cluster = Cluster::start(&[BOTH; 2]);
    let real = Client::new(Config::default()).unwrap().remote(&cluster.nodes[0].address);
    let server = Server::builder(Config::default()).handle(INFO, move |(), _| {
        let asking = real.call(INFO, ());
        async { Ok(asking.await?.into_inner()) }
    });
    let server = server.build().unwrap();
    let old = server.listen("127.0.0.1:0").await.unwrap();
    let ran = run(&format!("verify --nodes {},{old}", cluster.nodes[0].address), &[]);
    ran.assert_fails(1, &[&format!("{old} runs an older release")]);

    cluster.nodes[1].kill();
    let ran = cluster.verify();
    ran.assert_fails(1, &[&cluster.nodes[1].address]);
    assert_eq!(ran.lines()[0]["unchecked"][0]["node"], *cluster.nodes[1].address);
}

#[test]
fn one_node_under_two_names_is_warned_of() {
    let cluster = Cluster::single();
    let address = &cluster.nodes[0].address;
    let alias = address.replace("127.0.0.1", "localhost");
    let ran = run(&format!("verify --json --nodes {address},{alias}"), &[]);
    assert_eq!(ran.code, Some(0), "{ran:?}");
    assert!(ran.err.contains("have the same copy"), "{ran:?}");
}

#[test]
fn nodes_of_different_indexes_are_not_compared() {
    let ran = Cluster::start(&["--shards 0 --of 1", "--shards 0,1 --of 2"]).verify();
    ran.assert_fails(1, &["--of 1", "--of 2"]);
    assert_eq!(ran.lines()[0]["unchecked"].as_array().unwrap().len(), 2);
}
