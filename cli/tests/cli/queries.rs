//! Queries that Tantivy by itself would get wrong, or take too long over.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::*;

/// Each text is a document, and each `page` of them a segment.
fn loaded(page: usize, texts: &[impl AsRef<str>]) -> Cluster {
    let line = |(id, text): (usize, &str)| format!("{}\n", json!({"id": id, "text": text}));
    let lines = String::from_iter(texts.iter().map(AsRef::as_ref).enumerate().map(line));
    let cluster = Cluster::single();
    let ran = cluster.load(&format!("--page {page}"), &cluster.file("a.jsonl", lines));
    assert_eq!(ran.code, Some(0), "{ran:?}");
    cluster
}

fn total(cluster: &Cluster, query: &str) -> Value {
    cluster.search("", query).found().1["total"].take()
}

fn ids(cluster: &Cluster, query: &str) -> Vec<Value> {
    cluster.search("", query).found().0.iter().map(|hit| hit["id"].clone()).collect()
}

fn many_words_after_red(page: usize) -> Cluster {
    loaded(page, &Vec::from_iter((0..120).map(|number| format!("the red w{number:03}"))))
}

#[test]
fn a_phrase_with_a_prefix_finds_every_match_however_pages_cut_the_shard() {
    let clusters = [40, 120].map(many_words_after_red);
    for (query, count) in [
        ("\"red w\"*", 120),
        ("\"the red W\"*", 120),
        ("(\"red w\"* AND the)^2", 120),
        ("\"red w1\"*", 20),
        ("\"red x\"*", 0),
        ("the NOT \"red w\"*", 0),
    ] {
        let [cut, whole] = clusters.each_ref().map(|it| it.search("--size 200", query).found().0);
        assert_eq!(whole.len(), count, "{query}");
        assert_eq!(cut, whole, "{query}");
    }
}

#[test]
fn a_word_that_is_dropped_keeps_its_place_in_a_phrase_with_a_prefix() {
    let long = "x".repeat(40);
    let cluster = loaded(9, &[format!("fixed in {long} yesterday"), "fixed in yellow".to_owned()]);
    for start in ["fixed in", "in"] {
        assert_eq!(ids(&cluster, &format!("\"{start} {long} ye\"*")), ["0"], "{start}");
        assert_eq!(ids(&cluster, &format!("\"{start} ye\"*")), ["1"], "{start}");
    }
    assert_eq!(ids(&cluster, &format!("\"fixed {long} {long} ye\"*")), ["0"]);
}

#[test]
fn a_phrase_with_a_prefix_matches_exactly_the_texts_that_hold_it() {
    const WORDS: [&str; 5] = ["a", "ab", "abc", "b", "ba"];
    let mut random = fastrand::Rng::with_seed(1);
    let mut text = || String::from_iter((0..8).map(|_| format!(" {}", WORDS[random.usize(..5)])));
    let texts = Vec::from_iter((0..900).map(|_| text()));
    let cluster = loaded(600, &texts);
    for phrase in ["a a", "b ab", "a a a", "ab b b", "abc ba a ab"] {
        let holders = texts.iter().filter(|text| text.contains(&format!(" {phrase}")));
        let with_ba = holders.clone().filter(|text| text.contains(" ba")).count();
        let count = holders.count();
        assert_eq!(total(&cluster, &format!("\"{phrase}\"*")), count, "{phrase}");
        assert_eq!(total(&cluster, &format!("ba AND \"{phrase}\"*")), with_ba, "{phrase}");
        assert_eq!(total(&cluster, &format!("NOT \"{phrase}\"*")), texts.len() - count, "{phrase}");
    }
}

#[test]
fn a_phrase_with_a_prefix_scores_as_its_whole_words_do() {
    let cluster = loaded(9, &["the red wine", "the red fox and the red wolf", "the end"]);
    let hits = |query| cluster.search("", query).found().0;
    assert_eq!(hits("\"the red w\"*"), hits("\"the red\""));
    assert_eq!(hits("\"red w\"*")[0]["sort"], json!([1.0]));
}

/// If each document tried each word, this search would outlast its timeout.
#[test]
fn a_prefix_may_stand_for_another_word_in_each_of_many_documents() {
    const DOCUMENTS: usize = 60_000;
    let cluster = Cluster::single();
    let lines = String::from_iter((0..DOCUMENTS).map(|number| format!("red w{number}\n")));
    let ran = cluster.load(&format!("--page {DOCUMENTS}"), &cluster.file("a.txt", lines));
    assert_eq!(ran.code, Some(0), "{ran:?}");
    assert_eq!(total(&cluster, "\"red w\"*"), DOCUMENTS);
}

#[test]
fn prefixes_that_stand_for_too_many_words_are_refused() {
    let cluster = many_words_after_red(120);
    let phrases = |count| String::from_iter((0..count).map(|number| format!("\"a{number} w\"* ")));
    let most = 65_536 / 120;
    assert_eq!(total(&cluster, &phrases(most)), 0);
    cluster.search("", &phrases(most + 1)).assert_fails(1, &["65536 words", "\"w\" longer"]);
}

#[test]
fn a_part_that_is_repeated_within_brackets_does_not_become_required_outside_them() {
    let cluster = loaded(9, &["a", "b", "a b"]);
    for query in ["a (b AND b)", "a (+b +b)", "a ((b AND b) (b AND b))"] {
        assert_eq!(total(&cluster, query), 3, "{query}");
    }
    assert_eq!(total(&cluster, "a (NOT b NOT b)"), 1);
}

#[test]
fn a_word_that_is_repeated_is_scored_once() {
    let cluster = loaded(9, &["a", "b", "a b"]);
    assert_eq!(cluster.search("", "a b a").found().0, cluster.search("", "a b").found().0);
}

#[test]
fn brackets_that_close_before_they_open_are_refused() {
    let cluster = loaded(9, &["a"]);
    for query in ["a) (b", "a)^2 (a", "a\\"] {
        cluster.search("", query).assert_fails(1, &["not valid"]);
    }
}

#[test]
fn unclosed_brackets_are_refused_at_once_whatever_separates_them() {
    let cluster = loaded(9, &["a"]);
    // The last two open no quote for the grammar.
    for start in ["", "tag:>'a ", "/\"/ "] {
        for space in ["\n", "\t", "\r", "\r\n", "\u{a0}"] {
            let query = format!("{start}{}a", format!("NOT{space}t:(").repeat(30));
            cluster.search("--timeout 5s", &query).assert_fails(1, &["not valid"]);
        }
    }
}

#[test]
fn any_whitespace_separates_parts_unless_it_is_quoted_or_escaped() {
    let cluster = Cluster::single();
    let tags = ["x\ty", "x y", "x\\"].map(|tag| json!({"tag": tag, "year": 1, "text": "a"}));
    cluster.fill("a.jsonl", format!("{}\n{}\n{}\n{{\"tag\": \"x y\"}}", tags[0], tags[1], tags[2]));
    for (query, count) in [
        ("a\nAND\nyear:1", 3),
        ("a\u{3000}tag:'x y'", 4),
        ("tag:\"x\ty\"", 1),
        ("tag:x\\\ty", 1),
        ("tag:\"x\\\\\"\nAND\na", 1),
        ("tag:>o'brien\nAND\na", 3),
    ] {
        assert_eq!(total(&cluster, query), count, "{query:?}");
    }
}

#[test]
fn a_negative_number_can_be_boosted() {
    let cluster = Cluster::single();
    cluster.fill("a.jsonl", r#"{"year": -4, "price": -1e5}"#);
    for query in ["year:>-5^2", "price:<=-1.5^2", "year:-4^2", "price:-1e5^2"] {
        assert_eq!(total(&cluster, query), 1, "{query}");
    }
}

#[test]
fn boosts_that_could_overflow_a_score_are_refused() {
    let cluster = loaded(9, &["a"]);
    let [large, huge] = [20, 50].map(|digits| "9".repeat(digits));
    assert!(cluster.search("", &format!("a^{large}")).found().0[0]["sort"][0].is_f64());
    for query in [format!("a^{huge}"), format!("(a^{large})^{large}"), format!("(a^{huge})^0")] {
        cluster.search("", &query).assert_fails(1, &["boosts", "1e30"]);
    }
}

#[test]
fn single_quotes_around_the_bounds_of_a_range_are_not_part_of_them() {
    let cluster = Cluster::single();
    let line = |year: i64| format!("{}\n", json!({"tag": format!("t{}", year + 2), "year": year}));
    cluster.fill("a.jsonl", String::from_iter((-2..3).map(line)));
    for query in ["tag:['t1' TO 't3']", "tag:>'t1'", "tag:{* TO 't3'}", "year:['-1' TO '1']"] {
        assert_eq!(total(&cluster, query), 3, "{query}");
    }
}

#[test]
fn a_quoted_bound_has_the_escapes_of_any_quoted_value_and_is_never_an_open_end() {
    let cluster = Cluster::single();
    let line = |tag| format!("{}\n", json!({"tag": tag, "text": "red"}));
    let tagged = String::from_iter(["#", "*", "o'brien", "t1"].map(line));
    cluster.fill("a.jsonl", tagged + r#"{"text": "red"}"#);
    assert_eq!(total(&cluster, r"tag:['o\'brien' TO 'p']"), 1);
    assert_eq!(total(&cluster, "red AND tag:>*"), 4);
    for query in ["tag:>='*'", r"red AND tag:['#' TO '\*']"] {
        cluster.search("", query).assert_fails(1, &["quoted star"]);
    }
}

#[test]
fn a_boost_is_never_taken_for_a_part_of_a_bound() {
    let cluster = Cluster::single();
    cluster.fill("a.jsonl", "{\"tag\": \"a\"}\n{\"tag\": \"b\"}\n");
    for query in ["tag:>=b^2", "tag:>='b'^0.5", "tag:>='b'~2"] {
        cluster.search("", query).assert_fails(1, &["boost"]);
    }
    assert_eq!(total(&cluster, "(tag:>=b)^2"), 1);
    for query in ["tag:>='a^2'", "tag:[a^2 TO b^2]^2", "tag:{^1.0 TO b}", "tag:>^1.0 AND tag:<b"] {
        assert_eq!(total(&cluster, query), 1, "{query}");
    }
}

#[test]
fn no_bound_changes_how_the_rest_of_its_query_is_read() {
    let cluster = Cluster::single();
    let line = |(id, (tag, year))| format!("{}\n", json!({"id": id, "tag": tag, "year": year}));
    let documents = [("'90s", 1), ("a", 2), ("b", 3), ("x^2", 4), ("y", -100_000), ("z", 6)];
    cluster.fill("a.jsonl", String::from_iter((0..).zip(documents).map(line)));
    let found =
        |query: &str| BTreeSet::from_iter(ids(&cluster, query).iter().map(Value::to_string));
    let bounds = ["'90s", "'n'roll", "o'b", r"a\^2", "a\\", "x^2", "^1", "-1", "'a'", "IN"];
    let ranges =
        bounds.iter().flat_map(|it| [format!("tag:[{it} TO b]"), format!("tag:{{# TO {it}}}")]);
    let comparisons = ["tag:<'90s", "tag:<= o'b", "tag:<a\\", "tag:<'n'roll"].map(str::to_owned);
    let rest = "tag:'b'\tOR tag:z^2 OR year: IN [-100000]";
    let of_rest = found(rest);
    assert_eq!(of_rest.len(), 3);
    for range in ranges.chain(comparisons) {
        assert_eq!(found(&format!("{range} OR {rest}")), &found(&range) | &of_rest, "{range}");
    }
}

#[test]
fn what_follows_a_negative_value_is_a_part_of_it_only_in_a_bound() {
    let cluster = Cluster::single();
    let line = |(tag, year)| format!("{}\n", json!({"tag": tag, "year": year}));
    cluster.fill(
        "a.jsonl",
        String::from_iter([("-1", -5), ("-1x", 1), ("a\tb", 2), ("z", 3)].map(line)),
    );
    for (query, count) in [
        ("nothing tag:<=-1*", 1),
        ("tag:>=-1~", 2),
        ("year:>=-5^2", 4),
        ("year:-5^2", 1),
        ("tag:IN [-1* z]", 1),
        ("tag:(q tag:-1~2>=y'b) tag:'a\tb'", 3),
        ("tag:(q year:<=-1^0.5'a\tb')", 2),
    ] {
        assert_eq!(total(&cluster, query), count, "{query}");
    }
}
