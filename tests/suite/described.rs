//! Messages as JSON and back, by their description alone.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::time::Duration;

use serde_json::{Value, json};
use shardwire::breaker::Breaker;
use shardwire::inspect::{DescribedAction, DescribedMessage, Direction, Inspector};
use shardwire::internals::BUILT_IN_ACTIONS;
use shardwire::schema::Description;
use shardwire::wire::{self, AppVersion, DecodeErrorKind, Json, Raw};
use shardwire::{Action, Bytes, Config, Message, Server};

use crate::support::script::LATEST;
use crate::support::*;

#[derive(Message)]
struct Id(u64);

#[derive(Message)]
enum Filter {
    Live,
    Between { from: i8, to: i128 },
    Near(f32, f64),
}

#[derive(Message)]
struct Everything {
    id: Id,
    name: Option<String>,
    filters: Vec<Filter>,
    counts: BTreeMap<String, u16>,
    by_number: BTreeMap<i32, Bytes>,
    tags: BTreeSet<u32>,
    rest: ([u8; 2], [bool; 1], Result<(), Duration>, Json<Value>),
    #[since(AppVersion::new(2))]
    later: u8,
}

fn description() -> Description {
    let action = Action::<Everything, ()>::prefix("put/");
    Server::builder(Config::default()).handle(action, |_, _| pending()).describe()
}

fn as_json() -> Value {
    json!({
        "id": 7,
        "name": null,
        "filters": [{"Live": null}, {"Between": {"from": -1, "to": "-2"}}, {"Near": [0.1, "NaN"]}],
        "counts": {"a": 1, "b": 2},
        "by_number": [[-5, "00ff"], [10, ""]],
        "tags": [9, 10],
        "rest": ["0102", [true], {"Err": {"secs": 1, "nanos": 0}}, {"any": [1]}],
    })
}

/// DSC-3
#[test]
fn json_gives_the_bytes_of_the_declared_type_and_back() {
    let value = Everything {
        id: Id(7),
        name: None,
        filters: vec![
            Filter::Live,
            Filter::Between { from: -1, to: -2 },
            Filter::Near(0.1, f64::NAN),
        ],
        counts: [("a".into(), 1), ("b".into(), 2)].into(),
        by_number: [(-5, Bytes::from_static(&[0, 255])), (10, Bytes::new())].into(),
        tags: [9, 10].into(),
        rest: ([1, 2], [true], Err(Duration::from_secs(1)), Json(json!({"any": [1]}))),
        later: 0,
    };
    let (description, bytes) = (description(), Raw(wire::to_bytes(&value, LATEST).unwrap()));
    let request = DescribedAction::find(&description, "put/any").unwrap().request;
    assert_eq!(*request.decode(&bytes, LATEST, &Breaker::new(MIB)).unwrap(), as_json());
    assert_eq!(request.encode(&as_json(), LATEST).unwrap(), bytes);

    let mut loose = as_json();
    loose.as_object_mut().unwrap().remove("name");
    (loose["filters"][0], loose["tags"]) = (json!("Live"), json!([10, 9]));
    (loose["counts"], loose["by_number"]) =
        (json!({"b": 2, "a": 1}), json!({"10": "", "-5": "00FF"}));
    assert_eq!(request.encode(&loose, LATEST).unwrap(), bytes);
}

#[test]
fn json_that_does_not_fit_is_refused_with_the_name_of_its_field() {
    let description = description();
    let request = DescribedAction::find(&description, "put/any").unwrap().request;
    let cases = [
        ("id", json!(-1), "`id` must be a number that fits u64, not -1"),
        ("name", json!(1), "`name` must be a string"),
        ("nmae", json!(1), "`nmae` is unknown; the fields are: id, name,"),
        ("later", json!(1), "`later` does not exist at"),
        ("filters", json!(["Dead"]), "`filters[0]` must be {\"VARIANT\": value}, for one of Live,"),
        ("filters", json!([{"Between": {"from": 1}}]), "`filters[0].Between.to` is missing"),
        (
            "filters",
            json!([{"Near": [1e60, 0]}]),
            "`filters[0].Near[0]` must be a number that fits f32",
        ),
        ("counts", json!({"a": 70_000}), "`counts[\"a\"]` must be a number that fits u16"),
        ("by_number", json!([[1, "xy"]]), "`by_number[1]` must be bytes"),
        ("tags", json!([1, 1]), "`tags[1]` is there twice"),
        ("rest", json!([]), "`rest` must be a list of 4"),
    ];
    for (field, value, expected) in cases {
        let mut json = as_json();
        json[field] = value;
        let error = request.encode(&json, LATEST).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert!(DescribedAction::find(&description, "get").is_none());
    assert!(
        DescribedAction::find(&BUILT_IN_ACTIONS, "shardwire/fetch")
            .unwrap()
            .handler_chunk
            .is_some()
    );
}

#[test]
fn a_peers_description_cannot_make_endless_or_countless_values_of_no_bytes() {
    let endless = (json!({"named": "T"}), DecodeErrorKind::TooDeep);
    let countless = (json!({"array": ["unit", u32::MAX]}), DecodeErrorKind::OverBudget);
    for (field, expected) in [endless, countless] {
        let text = json!({
            "format": 1, "transport_versions": [1, 4], "app_versions": [1, 1],
            "actions": {"a": {"request": {"named": "T"}, "reply": "unit"}},
            "types": {"T": {"struct": [{"name": "0", "type": field}]}},
        });
        let description = Description::from_json(&text.to_string()).unwrap();
        let request = DescribedAction::find(&description, "a").unwrap().request;
        let error = request.decode(&Raw::default(), LATEST, &Breaker::new(MIB)).unwrap_err();
        assert_eq!(error.kind(), expected);
        assert!(request.encode(&Value::Null, LATEST).is_err());
        assert_eq!(description.breaking_changes(&description), []);
    }
}

#[tokio::test(start_paused = true)]
async fn the_inspector_shows_bodies_that_it_cannot_decode_in_hex() {
    let link = Link::simulated(service(Config::default()), Config::default());
    let (mut inspector, (records, mut seen)) =
        (Inspector::new(), tokio::sync::mpsc::unbounded_channel());
    link.network.watch(move |traffic| {
        let direction =
            if traffic.is_from_caller { Direction::ToListener } else { Direction::ToCaller };
        inspector.feed(direction, traffic.bytes).into_iter().for_each(|it| drop(records.send(it)));
    });
    link.node.call(ECHO, Bytes::from_static(b"hi")).await.unwrap();
    link.node.call(BYTES, 1000).await.unwrap();
    link.node.call(Action::<u8, ()>::new("shardwire/release"), 0xab).await.unwrap_err();
    let records = Vec::from_iter(std::iter::from_fn(|| seen.try_recv().ok()).skip(2));
    assert_eq!(records[0].fields()["body"]["hex"], "026869");
    assert_eq!(records[1].fields()["hex"], "026869");
    assert!(records[3].fields()["hex"].as_str().unwrap().ends_with("... 1002 bytes"));
    assert!(records[4].error().is_some());
    assert!(records[4].fields()["hex"].as_str().unwrap().ends_with("ab"));
}

fn taking<T: Message>() -> Description {
    Server::builder(Config::default())
        .handle(Action::<T, ()>::new("a"), |_, _| pending())
        .describe()
}

fn request(description: &Description) -> DescribedMessage<'_> {
    DescribedAction::find(description, "a").unwrap().request
}

fn read<T: Message>(bytes: &shardwire::Bytes) -> Result<T, wire::DecodeError> {
    wire::from_bytes::<T>(bytes, LATEST, &Breaker::new(1 << 30)).map(|it| it.into_inner())
}

fn document(request: Value, types: Value) -> String {
    json!({
        "format": 1, "transport_versions": [1, 4], "app_versions": [1, 1],
        "actions": {"a": {"request": request, "reply": "unit"}}, "types": types,
    })
    .to_string()
}

#[test]
fn a_description_ignores_a_key_that_it_does_not_know() {
    let text = document(json!({"named": "T"}), json!({"T": {"struct": [], "doc": "new"}}));
    assert!(Description::from_json(&text).unwrap().to_string().contains("struct T"));
}

#[test]
fn json_round_trips_an_option_of_an_option() {
    #[derive(Message)]
    struct Patch {
        ttl: Option<Option<u32>>,
    }
    let (description, budget) = (taking::<Patch>(), Breaker::new(1 << 20));
    let bytes = Raw(wire::to_bytes(&Patch { ttl: Some(None) }, LATEST).unwrap());
    let json = request(&description).decode(&bytes, LATEST, &budget).unwrap();
    assert_eq!(request(&description).encode(&json, LATEST).unwrap(), bytes, "{}", *json);
}

#[test]
fn keys_are_sorted_through_wrappers_and_told_apart_by_their_bytes() {
    #[derive(Message, PartialEq, Eq, PartialOrd, Ord)]
    struct Name(String);
    let description = taking::<(BTreeMap<Name, u8>, BTreeMap<bool, u8>, BTreeMap<u8, u8>)>();
    let encode = |json| request(&description).encode(&json, LATEST);
    let sent = encode(json!([{"b": 1, "a": 2}, {"true": 3, "false": 4}, {}])).unwrap();
    assert_eq!(sent.0[..], [2, 1, b'a', 2, 1, b'b', 1, 2, 0, 4, 1, 3, 0]);
    assert!(encode(json!([{}, {}, {"1": 1, "01": 2}])).unwrap_err().to_string().contains("twice"));
}

#[test]
fn a_peers_text_is_escaped_in_a_decode_error() {
    #[derive(serde::Serialize, serde::Deserialize, Debug)]
    enum Mode {
        Fast,
    }
    let in_json =
        read::<Json<Mode>>(&wire::to_bytes(&Json("\x1b[2J"), LATEST).unwrap()).unwrap_err();
    let text = document(json!("\x1b[2J"), json!({}));
    let in_description = read::<Description>(&wire::to_bytes(&text, LATEST).unwrap()).unwrap_err();
    let text = document(json!({"named": "\x1b[2J"}), json!({"\x1b[2J": {"enum": []}}));
    let description = Description::from_json(&text).unwrap();
    let in_answer =
        request(&description).decode(&Raw(vec![0].into()), LATEST, &Breaker::new(1 << 20));
    let all = [in_json, in_description, in_answer.unwrap_err()];
    assert_eq!(all.map(|error| error.to_string().contains('\x1b')), [false; 3]);
}

#[test]
fn looking_at_fields_that_the_version_lacks_uses_up_the_budget() {
    let absent = json!({"name": "f", "type": "u8", "since": {"application": 9}});
    let text = document(
        json!({"array": [{"named": "T"}, 200]}),
        json!({"T": {"struct": vec![absent; 10_000]}}),
    );
    let description = Description::from_json(&text).unwrap();
    let error =
        request(&description).decode(&Raw::default(), LATEST, &Breaker::new(MIB)).unwrap_err();
    assert_eq!(error.kind(), DecodeErrorKind::OverBudget);
}

#[test]
fn a_check_follows_a_peers_long_chain_of_types_without_using_the_stack() {
    let wrapper = |n: u32| {
        let inner = if n == 20_000 { json!("u8") } else { json!({"named": (n + 1).to_string()}) };
        (n.to_string(), json!({"struct": [{"name": "0", "type": inner}]}))
    };
    let text = document(json!({"named": "0"}), Value::from_iter((0..=20_000).map(wrapper)));
    let served = read::<Description>(&wire::to_bytes(&text, LATEST).unwrap()).unwrap();
    assert_eq!(taking::<u8>().breaking_changes(&served), []);
}
