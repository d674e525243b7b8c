//! The node scans a query before Tantivy's grammar does, and must see it in the same way.

use serde_json::Value;
use tantivy::query_grammar::{UserInputAst, parse_query};

#[allow(dead_code)]
#[path = "../../src/node/syntax.rs"]
mod syntax;

const WORDS: &[&str] = &[
    "a", "SPAIN", "IN", "o'b", "'90s", "'a b'", "\"c d\"", r"a\ >", r"a\\", r"a\'", r"\[", "x^2",
    "'['", "\"'\"", "a>b", "a-b", "I", "=", "*", r"'a\' b'", "a+<",
];

fn part(random: &mut fastrand::Rng, depth: u32) -> String {
    let [one, other] = [(); 2].map(|()| random.choice(WORDS).unwrap());
    let before = random.choice(["", "", "+", "-", "NOT ", "f:", "f: ", "+f:"]).unwrap();
    let value = match random.u8(..if depth == 0 { 7 } else { 9 }) {
        0 => format!("[{one} TO {other}]"),
        1 => format!("{{ {one} TO {other} }}"),
        2 => format!("IN [{one} {other}]"),
        3 => format!("{}{one}", random.choice([">", ">=", "<= "]).unwrap()),
        4..7 => one.to_string(),
        _ => format!("({})", clause(random, depth - 1)),
    };
    format!("{before}{value}{}", random.choice(["", "", "^2", "^0.5", "~2", "*"]).unwrap())
}

fn clause(random: &mut fastrand::Rng, depth: u32) -> String {
    let mut text = part(random, depth);
    for _ in 0..random.u8(..3) {
        text += random.choice(["", " ", " AND ", " OR "]).unwrap();
        text += &part(random, depth);
    }
    text
}

/// The values of a tree, with spaces in place of tabs. Repeats are left out, as the node does.
fn values(tree: &UserInputAst, all: &mut Vec<String>) {
    match tree {
        UserInputAst::Leaf(leaf) => {
            let text = syntax::reveal(&serde_json::to_string(leaf).unwrap()).replace('\t', " ");
            if !all.contains(&text) {
                all.push(text);
            }
        }
        UserInputAst::Boost(inner, _) => values(inner, all),
        UserInputAst::Clause(parts) => parts.iter().for_each(|(_, part)| values(part, all)),
    }
}

/// Parts without a space between them can make a field's name that no mapping has, such as `>af`.
fn has_odd_field(tree: &Value) -> bool {
    let is_odd = |name: &str| !["f", "g", "p"].contains(&name);
    match tree {
        Value::Object(fields) => fields.iter().any(|(key, value)| {
            (key.starts_with("field") && value.as_str().is_some_and(is_odd)) || has_odd_field(value)
        }),
        Value::Array(items) => items.iter().any(has_odd_field),
        _ => false,
    }
}

/// A tab is a space between parts, and stays a tab within a value.
#[test]
fn a_query_has_the_same_values_whatever_its_whitespace() {
    let mut compared = 0;
    for seed in 0..20_000 {
        // The last part shows whether the scan has lost its place before it.
        let query = format!("g:({}) p:\"-1 e\"", clause(&mut fastrand::Rng::with_seed(seed), 1));
        let Ok(tree) = parse_query(&query) else { continue };
        let (mut expected, mut found) = (Vec::new(), Vec::new());
        values(&tree, &mut expected);
        if has_odd_field(&serde_json::to_value(&tree).unwrap()) {
            continue;
        }
        let tree = syntax::parse(&query.replace(' ', "\t"));
        values(&tree.unwrap_or_else(|| panic!("{query} is refused")), &mut found);
        assert_eq!(found, expected, "{query}");
        compared += 1;
    }
    assert!(compared > 1000, "the grammar took only {compared} queries");
}
