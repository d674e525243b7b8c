//! `search`, `tap` and `demo`.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn hits_are_ranked_with_ties_by_shard_and_id_and_pages_fit_together() {
    let cluster = Cluster::mixed();
    // Several loads, so that the shards have several segments and overwritten documents.
    for count in [100, 300, 200] {
        cluster.fill("books.jsonl", books(count));
    }
    let (hits, summary) =
        cluster.search("--size 999 --sort year:desc,tag --count-by tag", "*").found();
    assert_eq!((hits.len(), &summary["total"]), (300, &json!(300)));
    assert_eq!(summary["buckets"], json!({"t0": 60, "t1": 60, "t2": 60, "t3": 60, "t4": 60}));
    let rank = |hit: &Value| {
        let source: Value = serde_json::from_str(hit["source"].as_str().unwrap()).unwrap();
        assert_eq!(
            (&hit["sort"], &hit["id"]),
            (&json!([source["year"], source["tag"]]), &source["id"])
        );
        let id = hit["id"].as_str().unwrap().to_owned();
        assert_eq!(hit["shard"], crc32fast::hash(id.as_bytes()) % 6);
        (
            source["year"].as_i64().map_or(0, |year| -year),
            source["tag"].to_string(),
            hit["shard"].as_u64(),
            id,
        )
    };
    assert!(hits.iter().map(rank).is_sorted());

    for (sort, query) in [("year:desc,tag", "*"), ("price", "*"), ("_score", "red")] {
        let whole = cluster.search(&format!("--size 999 --sort {sort}"), query).found().0;
        for (version, from) in [(1, 0), (2, 7), (3, 150)] {
            let page = cluster.search(
                &format!("--from {from} --size 9 --sort {sort} --max-version {version} --collect"),
                query,
            );
            assert_eq!(page.found().0, whole[from..from + 9]);
        }
    }
    let matches = (0..300).filter(|number| number % 3 < 2 && number % 5 == 1 && number % 7 <= 2);
    assert_eq!(
        cluster.search("--size 0", "red AND tag:t1 AND year:[1990 TO 1992]").found().1["total"],
        matches.count()
    );
    cluster.assert_no_contexts();
}

#[test]
fn a_negation_matches_all_that_its_word_does_not_wherever_it_stands() {
    let cluster = Cluster::single();
    cluster.fill("elements.txt", "water\nfire\nwater fire\nair\n");
    let cases = [
        ("water AND NOT fire", "water"),
        ("NOT fire AND water", "water"),
        ("water NOT fire", "water"),
        ("water AND (NOT fire)^2", "water"),
        ("(water NOT fire)^2", "water"),
        ("water NOT fire^2", "water"),
        ("NOT \"water fire\"", "air,fire,water"),
        ("NOT water", "air,fire"),
        ("water OR NOT fire", "air,water,water fire"),
        ("NOT (water OR fire)", "air"),
        ("NOT NOT air", "air"),
    ];
    for (query, expected) in cases {
        let hits = cluster.search("", query).found().0;
        let mut sources = Vec::from_iter(hits.iter().map(|hit| hit["source"].as_str().unwrap()));
        sources.sort_unstable();
        assert_eq!(sources.join(","), expected, "{query}");
    }
    let score = |query| cluster.search("", query).found().0[0]["sort"].clone();
    assert_eq!(score("water AND NOT fire"), score("water"));
}

#[test]
fn a_query_that_cannot_be_run_gets_the_advice_that_fits_it() {
    let cluster = Cluster::single();
    cluster.search("", "body:sea").assert_fails(1, &["\"body\"", "--mapping"]);
    cluster.search("", "price:low").assert_fails(1, &["not a number"]);
    cluster.search("", &["tag:NOTE"; 100].join(" OR ")).found();
    cluster.search("", &format!("{}sea{}", "(".repeat(64), ")".repeat(64))).found();
    cluster.search("", &format!("{}sea", "(".repeat(64))).assert_fails(1, &["double quotes"]);
}

#[test]
fn numbers_that_are_equal_are_one_value() {
    let cluster = Cluster::single();
    let lines = [r#"{"price": -0.0, "year": 2001.000}"#, r#"{"price": 0}"#, r#"{"price": 1e300}"#];
    cluster.fill("numbers.jsonl", lines.join("\n"));
    let total = |query| cluster.search("", query).found().1["total"].clone();
    assert_eq!([total("price:0"), total("year:2001")], [2, 1]);
    let summary = cluster.search("--count-by price", "*").found().1;
    assert_eq!(summary["buckets"], json!({"0.0": 2, "1e+300": 1}));
}

#[test]
fn too_many_buckets_are_one_error_on_one_line() {
    let cluster = Cluster::mixed();
    cluster.fill(
        "tags.jsonl",
        (0..90).map(|number| format!("{{\"tag\": \"t{number}\"}}\n")).collect::<String>(),
    );
    // The first fails on the nodes, and the second only on the coordinator.
    for limit in [3, 89] {
        for options in ["", "--allow-partial", "--fail-fast", "--max-version 1"] {
            let ran =
                cluster.search(&format!("--count-by tag --max-buckets {limit} {options}"), "*");
            ran.assert_fails(1, &[&format!("bucket limit of {limit};")]);
            assert_eq!((ran.out.as_str(), ran.err.lines().count()), ("", 1));
            cluster.assert_no_contexts();
        }
    }
    cluster.search("--count-by tag --max-buckets 90", "*").found();
}

#[test]
fn copies_stand_in_for_a_node_and_a_shard_without_one_is_named() {
    let mut cluster =
        Cluster::start(&["--shards 0,1 --of 2", "--shards 0 --of 2", "--shards 1 --of 2"]);
    cluster.fill("books.jsonl", books(40));
    let whole = cluster.search("--size 99", "*").found().0;
    cluster.nodes[0].kill();
    let ran = cluster.search("--size 99", "*");
    assert_eq!(ran.found().0, whole);
    assert!(ran.err.contains("warning"), "{}", ran.err);
    assert!(ran.err.contains(&cluster.nodes[0].address), "{}", ran.err);

    cluster.nodes[2].kill();
    cluster.search("", "*").assert_fails(1, &["shard 1", "--allow-partial"]);
    let (hits, summary) = cluster.search("--size 99 --allow-partial", "*").found();
    assert_eq!(summary["missing_shards"], json!([1]));
    assert_eq!(hits, Vec::from_iter(whole.into_iter().filter(|hit| hit["shard"] == 0)));
}

#[test]
fn a_result_larger_than_the_budget_streams_and_trips_when_collected() {
    let cluster = Cluster::single();
    let text: String =
        (0..300).map(|number| format!("{number} {}\n", "-".repeat(20_000))).collect();
    cluster.fill("large.txt", &text);
    for version in [2, 3] {
        let options = format!("--size 300 --budget 2MiB --max-version {version}");
        let hits = cluster.search(&options, "*").found().0;
        let mut sources = Vec::from_iter(hits.iter().map(|hit| hit["source"].as_str().unwrap()));
        sources.sort_unstable();
        assert!(sources == sorted_lines(&text), "all 6 MB must pass through the budget of 2 MiB");
        let ran = cluster.search(&format!("{options} --collect"), "*");
        ran.assert_fails(1, &["2.0 MiB", "as a stream"]);
        assert_eq!(ran.out, "");
        cluster.assert_no_contexts();
    }

    for (name, code) in [("closed pipe", 0), ("INT", 130)] {
        let mut search = cluster.command("search --size 300", "*").spawn().unwrap();
        let mut out = Some(BufReader::new(search.stdout.take().unwrap()));
        out.as_mut().unwrap().read_line(&mut String::new()).unwrap();
        assert_eq!(cluster.nodes[0].stats()["open_contexts"], 1);
        if code == 0 {
            out = None
        } else {
            signal(&search, name)
        }
        let ran = wait(search);
        assert_eq!((ran.code, ran.err.as_str()), (Some(code), ""), "{name}");
        cluster.assert_no_contexts();
        drop(out);
    }
}

#[test]
fn control_characters_are_stored_as_they_are_and_escaped_when_printed() {
    let cluster = Cluster::single();
    cluster.fill("odd.txt", "  bell\x07 \x1b[2J\u{202e} नमस्ते \n");
    assert_eq!(cluster.sources(), ["  bell\x07 \x1b[2J\u{202e} नमस्ते "]);
    let ran = wait(cluster.command("search", "bell").spawn().unwrap());
    assert!(ran.out.contains(r"bell\u{7} \u{1b}[2J\u{202e} नमस्ते"), "{ran:?}");
}

#[test]
fn marks_of_direction_are_escaped_when_printed() {
    let cluster = Cluster::single();
    cluster.fill("a.txt", "1\u{200e} 2\u{200f} 3\u{61c}\n");
    let ran = wait(cluster.command("search", "*").spawn().unwrap());
    assert!(ran.out.contains(r"1\u{200e} 2\u{200f} 3\u{61c}"), "{ran:?}");
}

#[test]
fn a_usage_error_escapes_the_argument_that_it_quotes() {
    for line in ["search a --nodes", "search a --size", ""] {
        let ran = run(line, &["x\u{202e}y"]);
        ran.assert_fails(2, &[r"x\u{202e}y"]);
        assert!(!ran.err.contains('\u{202e}'), "{ran:?}");
    }
}

#[test]
fn a_bad_query_or_option_is_refused_with_its_cause() {
    let cluster = Cluster::single();
    cluster.fill("one.txt", "a");
    cluster.search("", "a AND (").assert_fails(1, &["query is not valid"]);
    cluster.search("", &"(".repeat(5000)).assert_fails(1, &["brackets"]);
    cluster.search("--sort colour", "*").assert_fails(1, &["colour", "--mapping"]);
    for usage in [
        "--sort year:up",
        "--budget lots",
        "--budget 1KiB",
        "--max-version 99",
        "--timeout 0s",
        "--size -1",
    ] {
        cluster.search(usage, "*").assert_fails(2, &["error"]);
    }
}

#[test]
fn a_search_through_tap_is_the_same_and_the_whole_fetch_is_shown() {
    let cluster = Cluster::single();
    cluster.fill(
        "large.txt",
        (0..50).map(|number| format!("{number}\x1b {}\n", "-".repeat(18_000))).collect::<String>(),
    );
    let mut tap = Listener::start(command(
        "tap --json --listen 127.0.0.1:0 --to",
        &[&cluster.nodes[0].address],
    ));
    let through = run("search --json --size 50 --nodes", &[&tap.address, "*"]);
    assert_eq!(through.found().0, cluster.search("--size 50", "*").found().0);
    std::io::Write::write_all(
        &mut std::net::TcpStream::connect(&tap.address).unwrap(),
        b"GET / HTTP/1.1\r\n",
    )
    .unwrap();

    let frames =
        (&mut tap.out).lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let frames: Vec<_> = frames
        .take_while(|frame| !frame["error"].as_str().is_some_and(|error| error.contains("HTTP")))
        .collect();
    let mut kinds: Vec<_> = frames
        .iter()
        .filter(|frame| frame["call"] == 3)
        .map(|frame| frame["kind"].as_str().unwrap())
        .collect();
    assert!(kinds.contains(&"ACK"), "{kinds:?}");
    assert_eq!(frames.iter().find(|frame| !frame["error"].is_null()), None);
    kinds.retain(|kind| !["ACK", "NEED"].contains(kind));
    assert_eq!(kinds, ["REQUEST", "START", "HITS", "HITS", "FINAL"]);
    let start = frames.iter().find(|frame| frame["kind"] == "START").unwrap();
    assert_eq!(start["fields"]["Start"]["total"], 50, "{start}");
    assert!(start["credit"].is_u64(), "{start}");
}

#[test]
fn the_demo_runs_from_any_folder_and_cleans_up_also_when_interrupted() {
    let folder = tempfile::tempdir().unwrap();
    let demo =
        || command("demo", &[]).current_dir(&folder).env("TMPDIR", folder.path()).spawn().unwrap();
    let ran = wait(demo());
    let expected = ["version 1", "version 2", "version 3", "6 of 6 matches", "peak"];
    assert_eq!(ran.code, Some(0), "{ran:?}");
    for words in expected {
        assert!(ran.out.contains(words), "the output lacks {words:?}: {ran:?}");
    }

    let interrupted = demo();
    until("the demo has begun", || folder.path().read_dir().unwrap().count() == 1);
    signal(&interrupted, "INT");
    // The nodes share its standard error, so this returns only when they are gone too.
    assert!(matches!(wait(interrupted).code, Some(0 | 130)));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

fn two_copies() -> Cluster {
    let cluster = Cluster::start(&["--shards 0,1 --of 2"; 2]);
    cluster.fill("books.jsonl", books(300));
    cluster
}

fn attempts(ran: &Ran) -> Vec<&str> {
    ran.err.lines().filter(|line| line.starts_with("attempt: ")).collect()
}

#[test]
fn a_copy_that_is_stopped_before_the_search_is_skipped_after_the_hedge() {
    let cluster = two_copies();
    let expected = cluster.search("--sort year", "red").found().0;
    signal(&cluster.nodes[0].child, "STOP");
    let ran = cluster.search("--sort year", "red");
    assert_eq!(ran.found().0, expected);
    assert!(ran.err.contains("did not answer within 250ms"), "{ran:?}");
}

#[test]
fn a_copy_that_falls_silent_at_the_query_gets_a_backup_which_explain_shows() {
    let cluster = two_copies();
    let expected = cluster.search("--sort year", "red").found().0;
    let (silent, healthy) =
        (silent_from_the_query_on(&cluster.nodes[0].address), &cluster.nodes[1].address);
    // The delay also limits how long a node may take to say which shards it has. It is long, so
    // that a busy machine does not leave the silent node out before the query.
    let ran = run(
        &format!(
            "search red --json --sort year --explain --hedge-after 2s --nodes {silent},{healthy}"
        ),
        &[],
    );
    assert_eq!(ran.found().0, expected);
    let [first, backup] = attempts(&ran)[..] else { panic!("{ran:?}") };
    assert!(first.contains(&format!("asked {silent} for shard 0, shard 1: cancelled")), "{first}");
    assert!(
        backup.contains(&format!("{healthy} for shard 0, shard 1 as a backup: answered")),
        "{backup}"
    );
}

/// A relay for one connection, which passes nothing on from the first query.
fn silent_from_the_query_on(node: &str) -> String {
    use std::io::{Read, Write};
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, mut far) =
        (listener.local_addr().unwrap(), std::net::TcpStream::connect(node).unwrap());
    std::thread::spawn(move || {
        let (mut near, mut buffer) = (listener.accept().unwrap().0, [0; 4096]);
        let (mut from, mut to) = (far.try_clone().unwrap(), near.try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut from, &mut to));
        while let Ok(count @ 1..) = near.read(&mut buffer) {
            if String::from_utf8_lossy(&buffer[..count]).contains("shardwire/query") {
                return drop(std::io::copy(&mut near, &mut std::io::sink()));
            }
            far.write_all(&buffer[..count]).unwrap();
        }
    });
    address.to_string()
}

#[test]
fn a_query_that_does_not_parse_is_tried_on_one_copy_and_reported_once() {
    let cluster = two_copies();
    let ran = cluster.search("--explain --hedge-after off", "(red");
    assert_eq!((ran.code, attempts(&ran).len()), (Some(1), 1), "{ran:?}");
    let error = ran.err.lines().last().unwrap();
    assert!(error.starts_with("error: the query is not valid"), "{error}");
    assert_eq!(error.matches("not valid").count(), 1, "{error}");
    cluster.search("--hedge-after soon", "red").assert_fails(2, &["250ms, or off"]);
}
