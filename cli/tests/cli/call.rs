//! `describe` and `call`, on the reference node and on another application's.

use std::io::Write;
use std::process::Stdio;

use futures_util::TryStreamExt;
use serde_json::json;
use shardwire::schema::Description;
use shardwire::wire::AppVersion;
use shardwire::{
    Action, Code, Config, DuplexAction, Failure, Message, Server, StreamAction, UploadAction,
};
use tokio::runtime::Runtime;

use crate::support::*;

#[test]
fn the_reference_node_breaks_no_released_peer() {
    let cluster = Cluster::single();
    let described = run("describe --json", &[&cluster.nodes[0].address]);
    assert_eq!(described.lines().len(), 1);
    Description::from_json(&described.out).unwrap().assert_compatible("tests/released-schema.json");
}

#[test]
fn the_specification_has_each_field_of_the_reference_nodes_own_messages_in_order() {
    let cluster = Cluster::single();
    let description = run("describe --json", &[&cluster.nodes[0].address]).lines().remove(0);
    let page = std::fs::read_to_string("../spec/reference-node.md").unwrap();
    for name in ["NodeInfo", "Digest", "TextQuery", "SortField"] {
        let section = page.split("\n## ").find(|section| section.starts_with(name)).unwrap();
        let listed = section.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        let fields = description["types"][name]["struct"].as_array().unwrap();
        let described = fields.iter().map(|field| field["name"].as_str().unwrap());
        assert_eq!(Vec::from_iter(listed), Vec::from_iter(described));
    }
}

#[test]
fn the_reference_node_is_described_and_called() {
    let cluster = Cluster::single();
    cluster.fill("lines.txt", "one\ntwo\nthree\n");
    let address = &cluster.nodes[0].address;
    assert_eq!(run("call", &[address, "reference/info"]).lines()[0]["documents"], 3);
    assert_eq!(run("call", &[address, "shardwire/health"]).lines(), [json!({"Serving": null})]);
    let text = run("describe", &[address]).out;
    assert!(text.contains("call reference/digest\n  request: u32\n  reply: Digest"), "{text}");
    assert!(text.contains("query: nested(TextQuery)"), "{text}");

    run("call", &[address, "reference/digest", "-1"]).assert_fails(1, &["fits u32"]);
    run("call", &[address, "reference/digest", "{"]).assert_fails(1, &["not JSON"]);
    run("call", &[address, "reference/nothing"]).assert_fails(1, &["no action", "reference/info"]);
    run("call", &[address, "shardwire/release", r#"{"id": "00"}"#])
        .assert_fails(1, &["`id`", "16 bytes"]);
}

#[test]
fn every_kind_of_action_is_called_at_the_nodes_own_version_and_with_its_headers() {
    #[derive(Message)]
    struct Count {
        #[since(AppVersion::new(7))]
        up_to: u32,
    }
    let runtime = Runtime::new().unwrap();
    let server =
        Server::builder(Config::default().app_versions(AppVersion::new(6)..=AppVersion::new(7)))
            .intercept(|call| {
                call.header("token").map(drop).ok_or(Failure::permanent(Code::DENIED, "no token"))
            })
            .handle(Action::prefix("name/"), async |(), call| Ok(call.name().to_owned()))
            .handle_stream(StreamAction::new("count"), async |count: Count, mut chunks, _| {
                chunks.send_all(futures_util::stream::iter((0..count.up_to).map(Ok))).await
            })
            .handle_upload(UploadAction::<(), i32, i32>::new("sum"), |(), chunks, _| {
                chunks.try_fold(0, async |sum, chunk| Ok(sum + *chunk))
            })
            .handle_duplex(
                DuplexAction::<(), i32, i32, bool>::new("negate"),
                async |(), mut chunks, mut answers, _| {
                    while let Some(chunk) = chunks.try_next().await?.filter(|chunk| **chunk != 0) {
                        answers.send(-*chunk).await?;
                    }
                    Ok(true)
                },
            );
    let listen =
        |server: Server| runtime.block_on(server.listen("127.0.0.1:0")).unwrap().to_string();
    let address = listen(server.serve_description().build().unwrap());
    let start = |last: &[&str], input: &str| {
        let mut call = command(&format!("call --header token=a=b {address}"), last);
        let mut child = call.stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
        child
    };
    let call = |last: &[&str], input: &str| wait(start(last, input));
    assert_eq!(call(&["name/x"], "").lines(), ["name/x"]);
    assert_eq!(call(&["count", r#"{"up_to": 3}"#], "").lines(), [0, 1, 2]);
    assert_eq!(call(&["sum"], "\u{feff}1\r\n\r\n2").lines(), [3]);
    assert_eq!(call(&["negate"], "1\n-2\n").lines(), [json!(-1), json!(2), json!(true)]);
    for action in ["sum", "negate"] {
        call(&[action], "\n\"x\"\n").assert_fails(1, &["line 2", "fits i32"]);
    }
    let mut with_open_input = start(&["negate"], "0\n");
    let _input = with_open_input.stdin.take();
    assert_eq!(wait(with_open_input).lines(), [true]);

    run("describe", &[&address]).assert_fails(1, &["no token"]);
    let silent = listen(Server::builder(Config::default()).build().unwrap());
    run("describe", &[&silent]).assert_fails(1, &["serve_description"]);
}

#[test]
fn json_output_escapes_what_a_terminal_would_act_on() {
    const TEXT: &str = "é\u{9b}31m\u{7f}\u{202e}\u{1b}.";
    const ESCAPED: &str = r"é\u009b31m\u007f\u202e\u001b.";
    let runtime = Runtime::new().unwrap();
    let server = Server::builder(Config::default())
        .handle(Action::new("text"), async |(), _| Ok(TEXT.to_owned()))
        .serve_description()
        .build()
        .unwrap();
    let address = runtime.block_on(server.listen("127.0.0.1:0")).unwrap().to_string();
    let called = run("call", &[&address, "text"]);
    assert_eq!(called.out, format!("\"{ESCAPED}\"\n"));
    assert_eq!(called.lines(), [TEXT]);

    let cluster = Cluster::single();
    cluster.fill("a.jsonl", json!({"id": TEXT, "tag": TEXT}).to_string());
    let searched = cluster.search("--count-by tag", "*");
    assert_eq!(searched.out.lines().filter(|line| line.contains(ESCAPED)).count(), 2);
    assert!(!searched.out.contains(['\u{9b}', '\u{7f}', '\u{202e}']), "{searched:?}");
}
