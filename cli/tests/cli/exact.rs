//! `--all`, `--after`, `--collapse` and `--also`, held against one plain search for everything.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::support::*;

/// Its shards have several segments, which lack some of each other's keywords.
fn loaded() -> Cluster {
    let cluster = Cluster::start(&["--shards 0,2 --of 3", "--shards 1 --of 3"]);
    let book = |number: usize| {
        let tag = (!number.is_multiple_of(11)).then(|| format!("t{}", number / 25 + number % 2));
        let year = (!number.is_multiple_of(7)).then_some(number as i64 % 5 - 2);
        let text = ["red fox", "red red wine", "blue sky", "blue fox"][number % 4];
        let price = (number % 3) as f64 - 0.5;
        format!(
            "{}\n",
            json!({"id": number, "year": year, "tag": tag, "price": price, "text": text})
        )
    };
    let file = cluster.file("a.jsonl", String::from_iter((0..150).map(book)));
    assert_eq!(cluster.load("--page 40", &file).code, Some(0));
    cluster
}

#[test]
fn pages_after_a_cursor_and_all_pages_are_the_plain_ranking() {
    let cluster = loaded();
    for sort in ["_score", "tag", "tag:desc,year", "year:desc,price,_score", "price:desc"] {
        let search =
            |options: &str| cluster.search(&format!("--sort {sort} {options}"), "red fox").found();
        let (expected, whole) = search("--size 1000 --count-by year");
        let (mut paged, mut after) = (Vec::new(), String::new());
        loop {
            let (hits, summary) = search(&format!("--size 17 {after}"));
            assert_eq!(
                (&summary["total"], hits.is_empty()),
                (&whole["total"], summary["next"].is_null())
            );
            paged.extend(hits);
            let Some(next) = summary["next"].as_str() else { break };
            after = format!("--after {next}");
            if paged.len() == 34 {
                assert_eq!(search(&format!("--all {after}")).0, expected[34..]);
            }
        }
        assert_eq!(paged, expected, "{sort}");
        let (all, summary) = search("--all --count-by year");
        assert_eq!(all, expected);
        assert!(["total", "buckets", "next"].iter().all(|key| summary[key] == whole[key]));
    }
    cluster.assert_no_contexts();
}

#[test]
fn a_load_that_runs_meanwhile_does_not_show_in_all() {
    let cluster = Cluster::start(&["--shards 0,1 --of 2"]);
    let lines = books(6000);
    cluster.fill("a.jsonl", &lines);
    let mut search = cluster.command("search --json --all --sort year", "*").spawn().unwrap();
    let mut out = BufReader::new(search.stdout.take().unwrap()).lines().map(Result::unwrap);
    // The first page is longer than a pipe holds, so the second has not been searched for.
    let first = out.next().unwrap();
    cluster.fill("b.jsonl", books(7000).replace("red", "green"));
    let hits =
        [first].into_iter().chain(out).map(|line| serde_json::from_str::<Value>(&line).unwrap());
    let sources =
        String::from_iter(hits.filter_map(|hit| Some(format!("{}\n", hit["source"].as_str()?))));
    assert_eq!(wait(search).code, Some(0));
    assert!(sorted_lines(&sources) == sorted_lines(&lines));
}

#[test]
fn collapse_gives_the_first_hit_of_each_value_and_of_none() {
    let cluster = loaded();
    for (field, sort) in [("tag", "_score"), ("year", "tag:desc"), ("tag", "year,price")] {
        let (mut expected, whole) =
            cluster.search(&format!("--sort {sort} --size 1000"), "fox").found();
        let mut seen = BTreeSet::new();
        expected.retain(|hit| {
            let source: Value = serde_json::from_str(hit["source"].as_str().unwrap()).unwrap();
            seen.insert(source[field].to_string())
        });
        assert!(seen.contains("null"));
        let collapsed = |page| {
            cluster.search(&format!("--sort {sort} --collapse {field} {page}"), "fox").found()
        };
        assert_eq!(collapsed("--size 100").0, expected);
        let (hits, summary) = collapsed("--from 1 --size 3");
        assert_eq!((&hits[..], &summary["total"]), (&expected[1..4], &whole["total"]));
    }
}

#[test]
fn also_fuses_the_best_hits_of_each_query_by_reciprocal_rank() {
    let cluster = loaded();
    let mut sums = BTreeMap::<_, f64>::new();
    for query in ["red", "fox"] {
        for (rank, hit) in (1..).zip(cluster.search("--size 50", query).found().0) {
            let document = (hit["shard"].as_u64().unwrap(), hit["id"].as_str().unwrap().to_owned());
            *sums.entry(document).or_default() += 1.0 / f64::from(60 + rank);
        }
    }
    let mut expected = Vec::from_iter(sums);
    expected.sort_by(|a, b| b.1.total_cmp(&a.1));
    let search =
        |page: &str| cluster.search(&format!("--also fox --window 50 {page}"), "red").found();
    let (hits, summary) = search("--size 1000");
    assert_eq!((hits.len(), &summary["total"]), (expected.len(), &json!(76)));
    for (hit, ((_, id), sum)) in hits.iter().zip(expected) {
        assert_eq!(hit["id"], id);
        assert!((hit["sort"][0].as_f64().unwrap() - sum).abs() < 1e-15, "{hit}");
    }
    let next = search("--size 7").1["next"].take();
    assert_eq!(search(&format!("--after {}", next.as_str().unwrap())).0, hits[7..17]);
}

#[test]
fn what_cannot_be_exact_is_refused_with_the_reason() {
    let cluster = loaded();
    let next = cluster.search("--sort year", "*").found().1["next"].take();
    let next = next.as_str().unwrap();
    for (options, code, words) in [
        (format!("--sort year --collapse tag --after {next}"), 2, "a group would come again"),
        (format!("--sort year:desc --after {next}"), 2, "another order"),
        (format!("--sort year --after {}", &next[2..]), 2, "no cursor"),
        ("--after é1234567".into(), 2, "no cursor"),
        ("--collapse tag --all".into(), 2, "a group would come again"),
        ("--collapse tag --also fox".into(), 2, "differs from list to list"),
        ("--all --also fox".into(), 2, "within --window"),
        ("--all --collect".into(), 2, "page by page"),
        ("--all --size 3".into(), 2, "--size"),
        ("--window 3".into(), 2, "--also"),
        ("--collapse price".into(), 1, "a keyword or an i64"),
        ("--collapse nothing".into(), 1, "--mapping"),
        ("--also (".into(), 1, "not valid"),
        ("--all --max-version 4".into(), 1, "--all needs transport version 5"),
    ] {
        cluster.search(&options, "*").assert_fails(code, &[words]);
    }
}

#[test]
fn an_old_copy_is_passed_over_and_an_old_node_without_another_is_named() {
    let old = "--shards 0 --of 1 --max-version 3";
    let mut cluster = Cluster::start(&[old, "--shards 0 --of 1"]);
    cluster.fill("a.jsonl", books(30));
    assert_eq!(cluster.search("--collapse tag", "*").found().0.len(), 5);
    cluster.nodes.pop();
    let words = ["--collapse needs", &cluster.nodes[0].address, "version 3"];
    cluster.search("--collapse tag --allow-partial", "*").assert_fails(1, &words);
}

#[test]
fn all_from_a_deep_rank_fits_the_budget_that_all_fits() {
    let cluster = Cluster::single();
    let line = |number| format!("{{\"id\": \"{number:0500}\"}}\n");
    cluster.fill("a.jsonl", String::from_iter((0..3000).map(line)));
    let from = |rank| cluster.search(&format!("--all --budget 1MiB --from {rank}"), "*").found();
    let ((all, whole), (last, summary)) = (from(0), from(2900));
    assert_eq!(last, all[2900..]);
    assert_eq!(summary["next"], whole["next"]);
    let (none, summary) = from(3000);
    assert_eq!(none.len(), 0);
    assert_eq!(summary["total"], 3000);
    assert_eq!(summary["next"], Value::Null);
    cluster.assert_no_contexts();
}

#[test]
fn a_slow_copy_is_waited_for_when_the_other_is_too_old() {
    let cluster = Cluster::start(&["--shards 0 --of 1 --max-version 3", "--shards 0 --of 1"]);
    cluster.fill("a.jsonl", books(30));
    signal(&cluster.nodes[1].child, "STOP");
    let search = cluster.command("search --json --all --hedge-after 1ms", "*").spawn().unwrap();
    // Long enough for the old copy to answer, and for a search that does not wait to give up.
    std::thread::sleep(std::time::Duration::from_millis(500));
    signal(&cluster.nodes[1].child, "CONT");
    assert_eq!(wait(search).found().0.len(), 30);
}
