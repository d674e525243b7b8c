//! The specification and its vectors, held against the code.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Debug, Write};
use std::fs;
use std::path::{Path, PathBuf};

use bytes::{Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde_json::Value;
use shardwire::breaker::Breaker;
use shardwire::frame::{FrameCodec, FrameError, PREAMBLE};
use shardwire::internals::{
    BUILT_IN_ACTIONS, BuiltIn, CODES, Received, Style, built_in_messages, to_json,
};
use shardwire::search::{Order, SortKey};
use shardwire::wire::schema::Schema;
use shardwire::wire::{self, AppVersion, Decode, Encode, Version, Versions};
use shardwire::{Code, Config, Server, ShardId, StreamAction};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::codec::Decoder;

use crate::fuzz_targets::{Choices, all_versions, valid_message};
use crate::support::script::{Script, hello_offering, opening};

fn path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative)
}

/// Each line of a file of vectors, once for each of its versions, with its bytes.
fn vectors(name: &str) -> Vec<(Value, Versions, Bytes)> {
    let text = fs::read_to_string(path(&format!("spec/vectors/{name}.jsonl"))).unwrap();
    let mut all = Vec::new();
    for line in text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        for version in line["versions"].as_array().unwrap() {
            let versions = Versions::new(
                Version::new(version.as_u64().unwrap() as u32).unwrap(),
                AppVersion::FIRST,
            );
            all.push((
                line.clone(),
                versions,
                hex::decode(line["hex"].as_str().unwrap()).unwrap().into(),
            ));
        }
    }
    assert!(!all.is_empty());
    all
}

fn built_in(vector: &Value) -> BuiltIn {
    built_in_messages()
        .into_iter()
        .find(|known| vector["message"] == spelled(&known.schema))
        .unwrap()
}

#[test]
fn every_message_has_a_vector_at_every_version_that_decodes_to_its_meaning_and_back() {
    let mut covered = BTreeSet::new();
    for (vector, versions, bytes) in vectors("messages") {
        let BuiltIn { schema, recode } = built_in(&vector);
        assert_eq!(to_json(&schema, &bytes, versions, Style::Full).unwrap(), vector["value"]);
        assert_eq!(
            recode(&bytes, versions, &Breaker::new(1 << 20)).unwrap(),
            bytes,
            "{}",
            vector["name"]
        );
        covered.insert((spelled(&schema), versions.transport()));
    }
    for BuiltIn { schema, .. } in built_in_messages() {
        for versions in
            all_versions().filter(|&at| valid_message(&schema, at, &mut Choices(&[])).is_some())
        {
            assert!(
                covered.contains(&(spelled(&schema), versions.transport())),
                "{} at {versions}",
                spelled(&schema)
            );
        }
    }
}

#[test]
fn every_kind_of_frame_has_a_vector_that_decodes_to_its_meaning_and_back() {
    let mut covered = BTreeSet::new();
    for (vector, versions, bytes) in vectors("frames") {
        let stream = [&PREAMBLE[..], &bytes].concat();
        let frame =
            FrameCodec::new(4096).decode(&mut BytesMut::from(&stream[..])).unwrap().unwrap();
        let meaning = serde_json::json!([
            frame.kind().to_string(),
            frame.flags().bits(),
            frame.call(),
            frame.remaining(),
            hex::encode(frame.body())
        ]);
        assert_eq!(
            meaning,
            Value::from_iter(
                ["kind", "flags", "call", "remaining", "body"].map(|field| vector[field].clone())
            )
        );
        covered.insert((frame.kind() as u8, versions.transport()));
        assert_eq!(opening([frame]), stream);
    }
    assert_eq!(covered.len(), 9 + 9 + 12 + 13 + 13);
}

/// CON-4
#[test]
fn a_listener_accepts_the_vector_of_a_hello_that_has_grown() {
    let is_grown =
        |(vector, ..): &(Value, _, _)| vector["name"] == "hello of version 9 that has grown";
    let (_, _, hello) = vectors("frames").into_iter().find(is_grown).unwrap();
    let mut script = Script::listening(Config::default().cluster("logs"));
    script.end.handle_input(script.now, &[&PREAMBLE[..], &hello].concat());
    assert_eq!(script.end.terms().unwrap().versions.transport(), Version::LATEST);
}

#[test]
fn each_value_encodes_to_its_vector_and_back() {
    fn check<T: Encode + Decode + PartialEq + Debug>(value: T, versions: Versions, bytes: &Bytes) {
        assert_eq!(wire::to_bytes(&value, versions).unwrap(), bytes);
        assert_eq!(*wire::from_bytes::<T>(bytes, versions, &Breaker::new(1 << 20)).unwrap(), value);
    }
    fn map<K: DeserializeOwned + Ord, V: DeserializeOwned>(pairs: &Value) -> BTreeMap<K, V> {
        BTreeMap::from_iter(serde_json::from_value::<Vec<(K, V)>>(pairs.clone()).unwrap())
    }
    for (vector, versions, bytes) in vectors("values") {
        let value = &vector["value"];
        match vector["type"].as_str().unwrap() {
            "i64" => check(value.as_i64().unwrap(), versions, &bytes),
            "f64" => check(value.as_f64().unwrap(), versions, &bytes),
            "map(string, u64)" => check(map::<String, u64>(value), versions, &bytes),
            "map(i64, bool)" => check(map::<i64, bool>(value), versions, &bytes),
            other => panic!("no check for {other}"),
        }
    }
}

/// KEY-1
#[test]
fn each_sort_key_is_built_as_its_vector_has_it() {
    for (vector, _, bytes) in vectors("sort-keys") {
        let mut key = SortKey::new();
        for part in vector["values"].as_array().unwrap() {
            let order = if part["order"] == "desc" { Order::DESCENDING } else { Order::ASCENDING };
            let order = if part["missing"] == "first" { order.missing_first() } else { order };
            let value = &part["value"];
            match part["type"].as_str().unwrap() {
                "u64" => key.u64(value.as_u64(), order),
                "i64" => key.i64(value.as_i64(), order),
                "f32" => key.f32(value.as_f64().map(|value| value as f32), order),
                "f64" => key.f64(value.as_f64(), order),
                _ => key.bytes(value.as_str().map(|it| hex::decode(it).unwrap()).as_deref(), order),
            };
        }
        assert_eq!(key.as_ref(), bytes, "{vector}");
    }
}

/// FET-4
#[test]
fn a_shards_id_is_the_text_that_the_specification_gives() {
    assert_eq!(ShardId::from(258).to_string(), "258");
    assert_eq!(ShardId::from("logs").to_string(), "logs");
    assert_eq!(ShardId::from("a\\'\"\t\n\ré").to_string(), r#"a\\\'\"\t\n\r\xc3\xa9"#);
}

/// ENC-1, ENC-2, ENC-6, ENC-7, ENC-9
#[test]
fn each_invalid_message_gives_its_error() {
    for (vector, versions, bytes) in vectors("invalid-messages") {
        let error =
            (built_in(&vector).recode)(&bytes, versions, &Breaker::new(1 << 20)).unwrap_err();
        assert_eq!(
            format!("{:?}", error.kind()).to_lowercase(),
            vector["error"].as_str().unwrap().replace('_', ""),
            "{vector}"
        );
    }
}

/// FRM-1, FRM-2, FRM-3, FRM-4, FRM-5
#[test]
fn each_invalid_frame_gives_its_error() {
    for (vector, _, bytes) in vectors("invalid-frames") {
        let error = match FrameCodec::new(4096).decode(&mut bytes.into()).unwrap_err() {
            FrameError::Stranger(_) => "stranger",
            FrameError::HeaderChecksum => "header_checksum",
            FrameError::BodyChecksum => "body_checksum",
            FrameError::UnknownKind(_) => "unknown_kind",
            FrameError::Malformed { .. } => "malformed",
            FrameError::TooLong { .. } => "too_long",
            other => panic!("{other}"),
        };
        assert_eq!(error, vector["error"], "{vector}");
    }
}

/// CMP-1, CMP-2
#[test]
fn each_compressed_frame_inflates_to_its_part_or_ends_its_connection() {
    for (vector, _, bytes) in vectors("compressed") {
        let mut script = Script::caller_with(Config::default(), hello_offering(3));
        let key = script.open(0, None);
        script.sent();
        script.end.handle_input(script.now, &bytes);
        match (script.end.read(|| script.now, key), vector["message"].as_str()) {
            (Received::Reply(reply), Some(message)) => assert_eq!(hex::encode(reply), message),
            (Received::Failed(failure), None) => {
                assert_eq!(failure.code(), Code::PROTOCOL, "{vector}")
            }
            (received, _) => panic!("{received:?} for {vector}"),
        }
        assert_eq!(script.budget.used(), 0, "{vector}");
        assert!(script.budget.peak() < 1 << 20, "{vector}");
    }
}

#[tokio::test]
async fn the_annotated_exchange_is_what_a_real_server_does() {
    const WORDS: StreamAction<String, String, u64> = StreamAction::new("words");
    let server =
        Server::builder(Config::default().cluster("demo").node("b").max_version(Version::STREAMS))
            .handle_stream(WORDS, |text, mut words, _| async move {
                for word in text.split(' ') {
                    words.send(word.to_owned()).await?;
                }
                Ok(text.split(' ').count() as u64)
            });
    let address = server.build().unwrap().listen("127.0.0.1:0").await.unwrap();
    let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
    let page = fs::read_to_string(path("spec/exchange.md")).unwrap();
    let lines: Vec<_> = page.lines().filter(|line| line.starts_with(['<', '>'])).collect();
    assert!(lines.len() > 50);
    for line in lines {
        let bytes = hex::decode(line[2..].split("  ").next().unwrap().replace(' ', "")).unwrap();
        if line.starts_with('>') {
            socket.write_all(&bytes).await.unwrap();
        } else {
            let mut received = vec![0; bytes.len()];
            socket.read_exact(&mut received).await.unwrap();
            assert_eq!(received, bytes, "{line}");
        }
    }
}

#[test]
fn the_message_tables_are_those_of_the_declarations() {
    let mut page = "# Messages\n\nThese tables are made from the declarations, and a test fails when they differ. \
                    [encoding.md](encoding.md)\nsays how each type is written.\n"
        .to_owned();
    let mut listed = BTreeSet::new();
    built_in_messages()
        .iter()
        .for_each(|message| tabulate(&message.schema, &mut listed, &mut page));
    page += "\n## Failure codes\n\nCodes from 65,536 to 131,071 are the application's.\n\n| code | name | meaning |\n| --- | --- | --- |\n";
    CODES.iter().for_each(|(code, name, meaning)| {
        writeln!(page, "| {} | `{name}` |{meaning} |", code.get()).unwrap()
    });
    if std::env::var_os("UPDATE_SPEC").is_some() {
        fs::write(path("spec/messages.md"), &page).unwrap();
    }
    let stored = fs::read_to_string(path("spec/messages.md")).unwrap();
    assert!(
        stored.lines().eq(page.lines()),
        "spec/messages.md is out of date; run this test with UPDATE_SPEC=1"
    );
}

#[test]
fn the_description_of_the_built_in_actions_is_that_of_the_declarations() {
    BUILT_IN_ACTIONS.assert_compatible(path("spec/actions.json"));
    if std::env::var_os("UPDATE_SPEC").is_some() {
        fs::write(path("spec/actions.json"), BUILT_IN_ACTIONS.to_json() + "\n").unwrap();
    }
    let stored = fs::read_to_string(path("spec/actions.json")).unwrap();
    assert!(
        stored.lines().eq(BUILT_IN_ACTIONS.to_json().lines()),
        "spec/actions.json is out of date; run this test with UPDATE_SPEC=1"
    );
}

/// A type as `spec/encoding.md` spells it.
fn spelled(schema: &Schema) -> String {
    match schema {
        Schema::Named(name) => (*name).to_owned(),
        Schema::Struct(path, _, _) | Schema::Enum(path, _, _) => {
            path.split('<').next().unwrap().rsplit("::").next().unwrap().to_owned()
        }
        Schema::Array(item, length) if spelled(item) == "u8" => format!("fixed({length})"),
        Schema::Option(inner) => format!("option({})", spelled(inner)),
        Schema::List(inner) => format!("list({})", spelled(inner)),
        Schema::Packed(inner) => format!("packed({})", spelled(inner)),
        Schema::Nested(_) => "nested".to_owned(),
        Schema::Tuple(items) => {
            format!("tuple({})", Vec::from_iter(items.iter().map(spelled)).join(", "))
        }
        other => panic!("the specification has no word for {other:?}"),
    }
}

fn tabulate(schema: &Schema, listed: &mut BTreeSet<String>, page: &mut String) {
    let (name, members, first_column) = match schema {
        Schema::Struct(_, members, _) => (spelled(schema), members(), "field"),
        Schema::Enum(_, members, _) => (spelled(schema), members(), "variant"),
        Schema::Option(inner) | Schema::List(inner) | Schema::Packed(inner) => {
            return tabulate(inner, listed, page);
        }
        Schema::Tuple(items) => return items.iter().for_each(|item| tabulate(item, listed, page)),
        _ => return,
    };
    if !listed.insert(name.clone()) {
        return;
    }
    writeln!(
        page,
        "\n## {name}\n\n| {first_column} | type | versions | meaning |\n| --- | --- | --- | --- |"
    )
    .unwrap();
    for member in &members {
        let tag = member.tag.map(|tag| format!("{tag} ")).unwrap_or_default();
        let kind = member.schema.as_ref().map_or("unit".to_owned(), spelled);
        let since = member.since.map_or("all".to_owned(), |version| format!("since {version}"));
        let until = member.until.map(|version| format!(", until {version}")).unwrap_or_default();
        let ignorable = if member.ignorable { ", ignorable" } else { "" };
        writeln!(
            page,
            "| {tag}`{}` | `{kind}` | {since}{until}{ignorable} |{} |",
            member.name, member.doc
        )
        .unwrap();
    }
    members
        .iter()
        .flat_map(|member| &member.schema)
        .for_each(|inner| tabulate(inner, listed, page));
}

#[test]
fn the_rules_and_the_ids_that_tests_name_are_the_same() {
    let ids = |folders: &[&str], is_naming: fn(&str) -> bool| -> BTreeSet<String> {
        let files = folders.iter().flat_map(|folder| fs::read_dir(path(folder)).unwrap());
        let text: String =
            files.filter_map(|entry| fs::read_to_string(entry.unwrap().path()).ok()).collect();
        let words = text
            .lines()
            .filter(|line| is_naming(line))
            .flat_map(|line| line.split([' ', ',', '.', '*']));
        let is_id = |word: &&str| {
            word.split_once('-').is_some_and(|(group, number)| {
                group != "UTF"
                    && group.len() > 2
                    && group.chars().all(|c| c.is_ascii_uppercase())
                    && number.parse::<u8>().is_ok()
            })
        };
        words.filter(is_id).map(str::to_owned).collect()
    };
    let rules = ids(&["spec"], |line| line.starts_with("- **"));
    assert!(rules.len() > 60);
    assert_eq!(
        rules,
        ids(&["tests", "tests/suite", "tonic/interop/tests/interop"], |line| line
            .starts_with("/// "))
    );
}
