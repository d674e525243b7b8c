//! The real heap against what decoding charges. It is one test, so that nothing else allocates.

use std::collections::{HashMap, HashSet};
use std::future::pending;

use peak_alloc::PeakAlloc;
use serde_json::{Value, json};
use shardwire::breaker::Breaker;
use shardwire::inspect::DescribedAction;
use shardwire::schema::Description;
use shardwire::wire::{self, AppVersion, Encode, Json, Raw, Version, Versions};
use shardwire::{Action, Config, Message, Server};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const VERSIONS: Versions = Versions::new(Version::LATEST, AppVersion::FIRST);

#[test]
fn decoding_allocates_no_more_than_it_charges() {
    #[derive(Message, Clone)]
    struct Hit {
        id: u8,
    }
    // One more than seven eighths of a power of two, where a table is emptiest.
    let numbers = Vec::from_iter(0..57_345_u64);
    as_type::<HashSet<u64>>(&numbers);
    as_type::<HashMap<u64, Vec<u8>>>(&Vec::from_iter(numbers.iter().map(|key| (key, "a"))));

    let nested = vec![(0..50).fold(json!(0), |inner, _| json!([inner])); 1000];
    for mut field in
        [json!({"type": "u8", "later": nested}), json!({"type": {"tuple": vec!["u8"; 65_537]}})]
    {
        field["name"] = "a".into();
        let description = json!({
            "format": 1, "transport_versions": [1, 4], "app_versions": [1, 1],
            "actions": {}, "types": {"T": {"struct": [field]}},
        });
        as_type::<Description>(&description.to_string());
    }

    as_json(Ok::<_, ()>(vec![Hit { id: 1 }; 20_000]));
    as_json(vec![Ok::<_, ()>((1_u8,)); 20_000]);
    as_json(HashMap::<u64, bool>::from_iter(numbers.into_iter().map(|key| (key, true))));
    as_json(Json::<Value>(nested.into()));
}

#[track_caller]
fn as_type<T: Message>(sent: &impl Encode) {
    let bytes = wire::to_bytes(sent, VERSIONS).unwrap();
    assert_charged(|budget| wire::from_bytes::<T>(&bytes, VERSIONS, budget).unwrap());
}

#[track_caller]
fn as_json<T: Message>(sent: T) {
    let server =
        Server::builder(Config::default()).handle(Action::<T, ()>::new("a"), |_, _| pending());
    let (description, bytes) = (server.describe(), Raw(wire::to_bytes(&sent, VERSIONS).unwrap()));
    let request = DescribedAction::find(&description, "a").unwrap().request;
    assert_charged(|budget| request.decode(&bytes, VERSIONS, budget).unwrap());
}

#[track_caller]
fn assert_charged<T>(decode: impl FnOnce(&Breaker) -> T) {
    let (budget, before) = (Breaker::new(1 << 30), HEAP.current_usage());
    HEAP.reset_peak_usage();
    let _kept = decode(&budget);
    let (heap, charged) = (HEAP.peak_usage() - before, budget.peak());
    assert!(heap <= charged + (1 << 16), "allocated {heap}, charged {charged}");
}
