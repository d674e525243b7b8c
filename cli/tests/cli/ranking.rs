//! What a query matches, and that its ranking does not depend on segments.

use serde_json::{Value, json};

use crate::support::*;

fn loaded(page: usize, lines: &str) -> Cluster {
    let folder = tempfile::tempdir().unwrap();
    let options = format!("--shards 0 --of 1 --mapping {MAPPING},title:text");
    let cluster = Cluster { nodes: vec![serve(&folder.path().join("0"), &options)], folder };
    assert_eq!(
        cluster.load(&format!("--page {page}"), &cluster.file("a.jsonl", lines)).code,
        Some(0)
    );
    cluster
}

fn ids(cluster: &Cluster, query: &str) -> Vec<String> {
    let hits = cluster.search("", query).found().0;
    hits.iter().map(|hit| hit["id"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_range_that_covers_a_segment_keeps_its_score_there() {
    let lines = r#"{"id":"best","year":1995,"t":"water water"}
        {"id":"x","year":1996,"t":"fire"}
        {"id":"worse","year":1995,"t":"water and more words"}
        {"id":"y","year":2020,"t":"fire"}"#;
    assert_eq!(ids(&loaded(2, lines), "water AND year:[1990 TO 1999]"), ["best", "worse"]);
}

#[test]
fn the_ranking_is_the_same_however_pages_cut_the_documents_into_segments() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut words = |most: usize| {
        let count = random.usize(1..=most);
        Vec::from_iter((0..count).map(|_| ["a", "b", "c", "d", "e"][random.usize(..5)])).join(" ")
    };
    let line = |id: usize| {
        let (year, price) = (1990 + id / 3, (id % 7 < 5).then_some(id % 4));
        let (tag, title, text) = (format!("t{}", id / 10), words(3), words(9));
        format!(
            "{}\n",
            json!({"id": id, "year": year, "price": price, "tag": tag, "title": title, "text": text})
        )
    };
    let lines: String = (0..60).map(line).collect();
    let clusters = [60, 1, 2, 9, 25].map(|page| loaded(page, &lines));

    let leaves = [
        "a",
        "b",
        "c",
        "e",
        "title:d",
        "\"a b\"",
        "*",
        "year:[1990 TO 1999]",
        "year:>1996",
        "price:[* TO *]",
        "price:<2",
        "tag:t1",
        "tag:[t0 TO t3]",
        "year: IN [1991 1992]",
    ];
    let mut queries =
        ["a b c d e", "* a", "* AND NOT a", "NOT year:<1995"].map(String::from).to_vec();
    for _ in 0..40 {
        let mut pick = |from: &[&'static str]| from[random.usize(..from.len())];
        let [a, b, c] = [(); 3].map(|()| pick(&leaves));
        let [inner, outer] = [(); 2].map(|()| pick(&["", "AND", "OR", "AND NOT", "NOT"]));
        queries.push(format!("({a} {inner} {b}){} {outer} {c}", pick(&["", "^0.3", "^7"])));
    }
    let mut scored = 0;
    for query in queries {
        let found =
            clusters.each_ref().map(|cluster| cluster.search("--size 60", &query).found().0);
        assert!(found.iter().all(|hits| *hits == found[0]), "{query}");
        scored += usize::from(found[0].first().map(score) > found[0].last().map(score));
    }
    assert!(scored > 20, "{scored}");
}

fn score(hit: &Value) -> f64 {
    hit["sort"][0].as_f64().unwrap()
}

#[test]
fn a_score_is_the_sum_of_the_parts_that_match() {
    let cluster =
        loaded(9, "{\"id\": 1, \"year\": 5, \"text\": \"a b\"}\n{\"id\": 2, \"text\": \"c\"}");
    let best = |query| score(&cluster.search("", query).found().0[0]);
    let word = best("a");
    let sums = [
        ("a b", 2.0 * word),
        ("a AND year:[1 TO 9]^3", word + 3.0),
        ("a (b AND c)", word),
        ("a (b -year:5)", word),
        ("a AND NOT c", word),
        ("a (+b +\"!\")", 2.0 * word),
    ];
    for (query, sum) in sums {
        assert!((best(query) - sum).abs() < 1e-5, "{query}");
    }
}

#[test]
fn negative_numbers_zeros_and_open_ranges_match_what_they_say() {
    let lines = r#"{"id": "far", "price": -1e5, "tag": "-1x", "text": "moon"}
        {"id": "half", "price": -0.5, "title": "0"}
        {"id": "none", "text": "e5 5"}
        {"id": "one", "price": -1, "year": -9223372036854775808, "text": "earth"}
        {"id": "zero", "price": -0.0, "year": 3, "title": "é"}"#;
    let cluster = loaded(2, lines);
    let cases = [
        ("price:-0.0", "zero"),
        ("price: IN [-0 -1e5]", "far zero"),
        ("price:[-1e0 TO -0.0]", "half one zero"),
        ("price:>-0.0", ""),
        ("price:<-1.5e0", "far"),
        ("price:-.5", "half"),
        ("earth price:-1e5", "far one"),
        ("tag:-1x", "far"),
        ("e5 earth -5", "one"),
        ("e5 \"[\" -5", ""),
        ("year:[* TO *]", "one zero"),
        ("tag:{* TO *}", "far"),
        ("title:[* TO *]", "half zero"),
        ("NOT price:[* TO *]", "none"),
    ];
    for (query, expected) in cases {
        let mut found = ids(&cluster, query);
        found.sort();
        assert_eq!(found.join(" "), expected, "{query}");
    }
    cluster.search("", "other:[* TO *]").assert_fails(1, &["--mapping"]);
}

fn texts(texts: &[&str]) -> String {
    let line = |(id, text)| format!("{{\"id\": {id}, \"text\": \"{text}\"}}\n");
    texts.iter().enumerate().map(line).collect()
}

#[test]
fn a_phrase_matches_within_its_slop_however_the_hits_are_sorted() {
    let cluster = loaded(9, &texts(&["a b c", "a x b x c", "a x x b x x c"]));
    assert_eq!(ids(&cluster, "\"a b c\"~2"), ["0", "1"]);
    assert_eq!(cluster.search("--sort year", "\"a b c\"~2").found().1["total"], 2);
}

#[test]
fn a_clause_with_a_range_can_be_negated() {
    let found = loaded(100, &books(40)).search("", "red AND NOT (year:>1992 AND NOT fox)").found();
    let is_excluded = |number: &usize| number % 10 != 9 && number % 7 > 2 && number % 3 == 1;
    let red = (0..40).filter(|number| number % 3 != 2);
    assert_eq!(found.1["total"], red.filter(|number| !is_excluded(number)).count());
}

#[test]
fn a_minus_that_is_no_sign_still_excludes() {
    let cluster = loaded(9, &texts(&["a b", "a b 404"]));
    let found = ["a -404", "a= -404", "a> -404", "'a [b' -404"].map(|query| ids(&cluster, query));
    assert_eq!(found, [["0"]; 4]);
}
