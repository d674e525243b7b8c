//! `load`.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn a_page_with_bad_documents_fails_once_and_its_good_ones_are_stored() {
    let cluster = Cluster::mixed();
    let line = |number| {
        format!(
            "{{\"id\": {number}, \"year\": {}}}\n",
            if number % 60 == 0 { "\"soon\"" } else { "2000" }
        )
    };
    let ran = cluster
        .load("--page 500", &cluster.file("years.jsonl", (1..=500).map(line).collect::<String>()));
    ran.assert_fails(1, &["line 60:", "\"year\"", "\"soon\"", "8 lines"]);
    let counts = json!({"state": "failed", "documents": 0, "pages": 0, "write_failures": 1, "read_failures": 0, "retries": 0});
    assert_eq!((ran.lines(), cluster.sources().len()), (vec![counts], 492));
}

#[test]
fn files_as_people_save_them_load_like_clean_ones() {
    let lines = [
        r#"{"id": 1, "year": "2001"}"#,
        r#"{"id": 2, "year": null, "n": {"deep": ["word"]}}"#,
        r#" {"id": 3} "#,
    ];
    let saved = [
        ("clean.jsonl", lines.join("\n") + "\n"),
        ("windows.JSONL", format!("\u{feff}{}\r\n", lines.join("\r\n"))),
        ("gaps.ndjson", format!("\n{}", lines.join("\n \t\n\r\n"))),
    ];
    for (name, contents) in saved {
        let cluster = Cluster::single();
        cluster.fill(name, contents);
        let hits = cluster.search("--sort year", "*").found().0;
        assert!(hits.iter().map(|hit| &hit["source"]).eq(lines), "{name}");
        assert_eq!((&hits[0]["sort"], &hits[1]["sort"]), (&json!([2001]), &json!([null])));
        assert_eq!(cluster.search("", "word").found().0[0]["id"], "2");
    }
}

#[test]
fn a_line_that_cannot_be_read_is_refused_with_its_number_and_cause() {
    let cluster = Cluster::single();
    let utf16: Vec<_> = "\u{feff}two words\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let long = format!("short\n{}\n", "x".repeat(1025));
    let cases: [(&str, &[u8], [&str; 2]); 6] = [
        ("cut.jsonl", b"{}\n\n{\"id\": ", ["line 3:", "JSON"]),
        ("array.json", b"[\n{}\n]\n", ["line 1:", "one object on each line"]),
        ("latin1.txt", b"tea\ncaf\xe9\n", ["line 2:", "UTF-8"]),
        ("utf16.txt", &utf16, ["line 1:", "UTF-16"]),
        ("mac.txt", b"one\rtwo\r", ["line 1:", "CR alone"]),
        ("long.txt", long.as_bytes(), ["line 2:", "--max-line"]),
    ];
    for (name, contents, words) in cases {
        let ran = cluster.load("--max-line 1KiB", &cluster.file(name, contents));
        ran.assert_fails(1, &words);
        assert_eq!(
            (&ran.lines()[0]["read_failures"], &ran.lines()[0]["retries"]),
            (&json!(1), &json!(0))
        );
    }
    assert_eq!(cluster.sources(), ["short", "tea", "{}"]);
    let missing = cluster.load("", &cluster.folder.path().join("missing.txt"));
    assert_eq!(missing.lines()[0]["state"], "failed");
    assert!(missing.err.contains("missing.txt"), "{missing:?}");

    let half = Cluster::start(&["--shards 0 --of 2"]);
    half.load("", &half.file("any.txt", "word")).assert_fails(1, &["shard 1"]);
}

#[test]
fn every_line_is_stored_once_although_the_node_and_the_load_are_killed() {
    let mut cluster = Cluster::start(&["--shards 0 --of 2", "--shards 1 --of 2"]);
    let text: String = (0..1500).map(|number| format!("line {number}\n")).collect();
    let (file, cursor) = (cluster.file("lines.txt", &text), cluster.folder.path().join("cursor"));
    let options = format!("--page 20 --cursor {}", cursor.display());
    let start = |cluster: &Cluster| {
        cluster.command(&format!("load --json {options}"), file.to_str().unwrap()).spawn().unwrap()
    };
    let line = || {
        fs::read(&cursor).map_or(0, |bytes| {
            serde_json::from_slice::<serde_json::Value>(&bytes).unwrap()["position"]["line"]
                .as_u64()
                .unwrap()
        })
    };

    let mut killed = start(&cluster);
    until("the load is under way", || line() >= 100);
    killed.kill().unwrap();
    killed.wait().unwrap();
    let before = line();
    let resumed = start(&cluster);
    until("the load goes on", || line() >= before + 100);
    cluster.restart(1, "1", "--shards 1 --of 2");

    let counts = wait(resumed).lines().remove(0);
    assert_eq!(counts["state"], "finished", "{counts}");
    assert_eq!(counts["documents"], 1500 - before, "{counts}");
    assert_eq!(cluster.sources(), sorted_lines(&text));
}

#[test]
fn a_cursor_belongs_to_its_input_and_lets_a_bad_line_be_corrected() {
    let cluster = Cluster::single();
    let options = format!("--page 1 --cursor {}", cluster.folder.path().join("cursor").display());
    let load = |name, contents: &str| cluster.load(&options, &cluster.file(name, contents));
    load("a.jsonl", "{\"id\": 1}\n{broken").assert_fails(1, &["line 2"]);
    assert_eq!(load("a.jsonl", "{\"id\": 1}\n{\"id\": 2}").lines()[0]["documents"], 1);
    load("b.jsonl", "{\"id\": 1}\n{\"id\": 2}").assert_fails(1, &["another input"]);
    load("a.jsonl", "{\"id\": 7}\n{\"id\": 2}").assert_fails(1, &["have changed"]);
    assert_eq!(load("a.jsonl", "{\"id\": 1}\n{\"id\": 2}").lines()[0]["documents"], 0);
    assert_eq!(
        load("a.jsonl", "{\"id\": 1}\n{\"id\": 2}\n{\"id\": 3}\n").lines()[0]["documents"],
        2
    );
    cluster.file("cursor", r#"{"format": 2}"#);
    load("a.jsonl", "{}").assert_fails(1, &["format version 2"]);
    assert_eq!(cluster.sources().len(), 3);
}

#[test]
fn a_cursor_is_refused_for_copies_that_lack_the_lines_before_it() {
    let mut cluster = Cluster::start(&["--shards 0 --of 1"; 3]);
    let options = format!("--cursor {}", cluster.folder.path().join("cursor").display());
    let late = cluster.nodes.pop().unwrap();
    assert_eq!(cluster.load(&options, &cluster.file("a.txt", "one\n")).code, Some(0));
    let (file, left_out) = (cluster.file("a.txt", "one\ntwo\n"), cluster.nodes.pop().unwrap());
    assert_eq!(cluster.load(&options, &file).lines()[0]["documents"], 1);
    for node in [late, left_out] {
        cluster.nodes.push(node);
        cluster
            .load(&options, &file)
            .assert_fails(1, &[&cluster.nodes[1].address, "first 2 lines"]);
        cluster.nodes.pop();
    }
}

#[test]
fn a_cursor_is_kept_behind_a_link_and_replaces_nothing_but_a_file() {
    let cluster = Cluster::single();
    let (file, target) = (cluster.file("a.txt", "one\n"), cluster.file("target", ""));
    let [link, socket] = ["link", "socket"].map(|name| cluster.folder.path().join(name));
    std::os::unix::fs::symlink(&target, &link).unwrap();
    assert_eq!(cluster.load(&format!("--cursor {}", link.display()), &file).code, Some(0));
    assert!(link.is_symlink());
    assert!(fs::metadata(target).unwrap().len() > 0);
    std::os::unix::net::UnixListener::bind(&socket).unwrap();
    let ran = cluster.load(&format!("--cursor {}", socket.display()), &file);
    ran.assert_fails(1, &["not a plain file"]);
}

#[test]
fn what_is_appended_during_a_load_is_left_for_the_next() {
    let cluster = Cluster::single();
    let (file, cursor) = (cluster.file("a.txt", "one\ntw"), cluster.folder.path().join("cursor"));
    signal(&cluster.nodes[0].child, "STOP");
    let line = format!("load --cursor {}", cursor.display());
    let load = cluster.command(&line, file.to_str().unwrap()).spawn().unwrap();
    until("the load has opened its files", || cursor.exists());
    cluster.file("a.txt", "one\ntwo\nthree\n");
    signal(&cluster.nodes[0].child, "CONT");
    assert_eq!((wait(load).code, cluster.sources()), (Some(0), vec!["one".into(), "tw".into()]));
    wait(cluster.command(&line, file.to_str().unwrap()).spawn().unwrap());
    assert_eq!(cluster.sources(), ["one", "three", "two"]);
}

#[test]
fn a_cursor_file_of_format_1_is_read() {
    let cluster = Cluster::of_format_1();
    let file = fs::canonicalize(cluster.file("a.txt", "one\ntwo\n")).unwrap();
    let cursor = json!({
        "format": 1,
        "input": file,
        "input_format": "text",
        "copies": ["5d1c0e7a9b3f4862", "c48b21f6e07d953a"],
        "position": {"offset": 4, "line": 1, "crc32": 4_162_300_063u32},
    });
    let cursor = cluster.file("cursor", cursor.to_string());
    let ran = cluster.load(&format!("--cursor {}", cursor.display()), &file);
    assert_eq!(ran.lines()[0]["documents"], 1);
    assert_eq!(cluster.search("", "one two").found().0[0]["source"], "two");
}

#[tokio::test]
async fn a_node_refuses_an_input_format_that_it_does_not_know() {
    use shardwire::bulk::{BULK, BulkRequest, Item};
    use shardwire::{Client, Code, Config};

    let cluster = Cluster::single();
    let node = Client::new(Config::default()).unwrap().remote(&cluster.nodes[0].address);
    let request = BulkRequest::new("csv".into(), vec![Item::new(0, "1", "a,b")]);
    let response = node.call(BULK, request).await.unwrap();
    let codes: Vec<_> = response.outcomes().map(|outcome| outcome.unwrap_err().code()).collect();
    assert_eq!((codes, cluster.sources().len()), (vec![Code::UNSUPPORTED], 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_finished_cursor_is_not_accepted_while_a_node_is_away() {
    use shardwire::{Action, Code, Config, Failure, Server};

    let away = Server::builder(Config::default())
        .handle(Action::<(), ()>::new("reference/info"), async |(), _| {
            Err(Failure::temporary(Code::UNAVAILABLE, "it is away"))
        })
        .build()
        .unwrap();
    let away_address = away.listen("127.0.0.1:0").await.unwrap();
    let cluster = Cluster::start(&["--shards 0 --of 1"; 2]);
    let (file, cursor) = (cluster.file("a.txt", "a\nb\n"), cluster.folder.path().join("cursor"));
    let load = |nodes: &str| {
        let last = [cursor.to_str().unwrap(), file.to_str().unwrap()];
        run(&format!("load --nodes {nodes} --cursor"), &last)
    };
    let [full, empty] = [0, 1].map(|node| &cluster.nodes[node].address);
    assert_eq!(load(full).code, Some(0));
    load(&format!("{full},{empty},{away_address}"))
        .assert_fails(1, &["could not be checked", "it is away"]);
    assert_eq!(load(full).code, Some(0));
}

#[test]
fn utf_16_without_a_mark_is_refused_whatever_its_first_line() {
    let cluster = Cluster::single();
    for text in ["\nhello\nworld\n", "\n\n\nhello\n", "привет мир\nпока\n", "привет\nпока", "hello"]
    {
        for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes = Vec::from_iter(text.encode_utf16().flat_map(to_bytes));
            cluster.load("", &cluster.file("a.txt", bytes)).assert_fails(1, &["UTF-16"]);
        }
    }
    assert_eq!(cluster.nodes[0].stats()["documents"], 0);
}

#[test]
fn a_stray_zero_byte_is_part_of_its_document() {
    let (cluster, text) = (Cluster::single(), "first\0line\nsecond\0line\n");
    cluster.fill("a.txt", text);
    assert_eq!(cluster.sources(), sorted_lines(text));
}

#[test]
fn lines_that_end_in_cr_are_refused_whatever_is_around_them() {
    let cluster = Cluster::single();
    for text in [
        "one\rtwo\rthree\r\n",
        "one\rtwo\n\n",
        "\none\rtwo\r",
        "\n \n\r\none\rtwo\r",
        "\r\rone\r\r",
    ] {
        cluster.load("", &cluster.file("a.txt", text)).assert_fails(1, &["CR alone"]);
    }
    cluster.fill("a.txt", "one\r\r\ntwo\r\r\n50%\r100%\0\n");
    assert_eq!(cluster.sources().len(), 3);
}

#[test]
fn lines_that_end_in_cr_are_named_as_the_cause_of_a_line_that_is_too_long() {
    let cluster = Cluster::single();
    let file = cluster.file("a.txt", format!("\n\n{}\nlast\n", "one\r".repeat(1000)));
    cluster.load("--max-line 1KiB", &file).assert_fails(1, &["line 3:", "CR alone"]);
}

#[test]
fn a_cr_in_one_of_several_lines_is_part_of_the_document() {
    for text in ["10%\r100%\n\ndone\n", "starting\n10%\r100%\n", "a\rb\nc\rd"] {
        let cluster = Cluster::single();
        let ran = cluster.load("--page 1", &cluster.file("a.txt", text));
        assert_eq!(ran.code, Some(0), "{ran:?}");
        assert_eq!(cluster.sources(), sorted_lines(&text.replace("\n\n", "\n")));
    }
}

#[test]
fn half_a_surrogate_pair_is_named_as_the_cause_in_any_field() {
    let cluster = Cluster::single();
    for field in ["text", "tag", "id", "year"] {
        let file = cluster.file("a.jsonl", format!(r#"{{"{field}": "a\ud83d"}}"#));
        cluster.load("", &file).assert_fails(1, &[field, "surrogate"]);
    }
}
