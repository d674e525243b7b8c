//! The real heap against what decoding and encoding charge. It is one test, so that nothing else allocates.

use std::collections::{HashMap, HashSet};
use std::future::pending;
use std::time::Duration;

use futures_util::future::try_join_all;
use peak_alloc::PeakAlloc;
use serde_json::{Value, json};
use shardwire::breaker::Breaker;
use shardwire::inspect::DescribedAction;
use shardwire::schema::Description;
use shardwire::wire::{self, AppVersion, Encode, Json, Raw, Version, Versions};
use shardwire::{Action, Bytes, Client, Config, Message, Server, StreamAction};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const VERSIONS: Versions = Versions::new(Version::LATEST, AppVersion::FIRST);

#[test]
fn decoding_and_encoding_allocate_no_more_than_they_charge() {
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

    an_error_keeps_no_copy_of_the_json();
    let text = |bytes| "x".repeat(bytes);
    let shared = || Bytes::from(vec![0; 4096]);
    an_unread_answer_takes_only_its_length(move || Json(text(1 << 20)));
    an_unread_answer_takes_only_its_length(move || (text(1 << 20), shared(), 7_u8));
    an_unread_answer_takes_only_its_length(move || {
        Vec::from_iter((0..250).map(|_| (text(500), shared())))
    });
}

fn an_error_keeps_no_copy_of_the_json() {
    let bytes = wire::to_bytes(&Json("x".repeat(1 << 20)), VERSIONS).unwrap();
    let error =
        wire::from_bytes::<Json<u32>>(&bytes, VERSIONS, &Breaker::new(1 << 30)).unwrap_err();
    assert!(error.to_string().len() < 4096, "{} bytes", error.to_string().len());
}

#[track_caller]
fn an_unread_answer_takes_only_its_length<T: Message>(
    make: impl Fn() -> T + Send + Sync + 'static,
) {
    let action = StreamAction::<(), T>::new("a");
    let server =
        Server::builder(Config::default()).handle_stream(action, move |(), mut chunks, _| {
            let answer = make();
            async move { chunks.send(answer).await }
        });
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let server = server.build().unwrap();
        let piped = server.clone();
        let client =
            Client::builder(Config::default()).dialer(move |_| piped.pipe()).build().unwrap();
        let (node, before) = (client.remote("server"), HEAP.current_usage());
        let opening = (0..16).map(|_| node.stream(action, ()).into_future());
        let _unread = try_join_all(opening).await.unwrap();
        tokio::time::sleep(Duration::from_secs(1)).await;
        let (heap, charged) =
            (HEAP.current_usage() - before, server.stats().send_budget.used_bytes);
        assert!(charged >= 16 << 20, "only {charged} bytes wait");
        assert!(heap <= charged + (1 << 20), "allocated {heap}, charged {charged}");
    });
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
