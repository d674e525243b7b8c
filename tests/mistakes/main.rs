//! Has the compiler check `src/lib.rs`, and holds its errors against the comments there.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

#[test]
fn each_mistake_gets_an_error_at_its_place_that_says_what_to_do() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (source, package) = (
        root.join("tests/mistakes/src/lib.rs"),
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("mistakes"),
    );
    let manifest = format!(
        "package = {{ name = 'mistakes', edition = '2024' }}\nlib.path = {source:?}\n\
         dependencies.shardwire.path = {root:?}\n[workspace]"
    );
    fs::create_dir_all(&package).unwrap();
    fs::write(package.join("Cargo.toml"), manifest).unwrap();
    fs::copy(root.join("Cargo.lock"), package.join("Cargo.lock")).unwrap();
    let checked = Command::new(env!("CARGO"))
        .args(["check", "--offline", "--message-format=json", "--target-dir=target"])
        .current_dir(&package)
        .output()
        .unwrap();

    let mut errors = BTreeMap::<u64, String>::new();
    for line in str::from_utf8(&checked.stdout).unwrap().lines() {
        let message = &serde_json::from_str::<Value>(line).unwrap()["message"];
        let mut spans = message["spans"].as_array().into_iter().flatten();
        if let Some(mut span) =
            spans.find(|span| span["is_primary"] == true && message["level"] == "error")
        {
            while !span["file_name"].as_str().unwrap().ends_with("mistakes/src/lib.rs") {
                span = &span["expansion"]["span"];
            }
            // Not what the compiler renders, since that quotes the comments too.
            let notes = message["children"].as_array().unwrap().iter().chain([message]);
            let text = errors.entry(span["line_start"].as_u64().unwrap()).or_default();
            text.extend(notes.map(|note| note["message"].as_str().unwrap()));
        }
    }
    for (number, line) in (1..).zip(fs::read_to_string(source).unwrap().lines()) {
        let Some((_, expected)) = line.split_once("//~ ") else { continue };
        let error = errors.remove(&number).unwrap_or_else(|| {
            panic!(
                "line {number} has no error: {errors:#?}\n{}",
                String::from_utf8_lossy(&checked.stderr)
            )
        });
        expected.split(" ~ ").for_each(|words| assert!(error.contains(words), "{number}: {error}"));
    }
    assert!(errors.is_empty(), "errors in other places: {errors:#?}");
}
