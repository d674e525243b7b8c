//! A page reaches the copy that it was meant for, and never overwrites what came after it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardwire::bulk::{BULK, BulkRequest, CopyGuard, Item, PageSink, PageStamp, ShardCopies};
use shardwire::{Code, Config, Failure, Server};
use tokio::time::sleep;

use crate::support::*;

/// A node with the copy "here" of shard 0, which holds one document.
struct Guarded {
    link: Link,
    shard: Arc<Mutex<(CopyGuard, String)>>,
}

impl Guarded {
    /// The source "slow" takes ten seconds to reach the lock, and is not stopped by a timeout.
    fn new(max_loads: usize) -> Self {
        let guard = CopyGuard::new(0, "here").max_loads(max_loads);
        let shard = Arc::new(Mutex::new((guard, String::new())));
        let shared = shard.clone();
        let server = Server::builder(Config::default()).handle(BULK, move |request, call| {
            let shard = shared.clone();
            let storing = tokio::spawn(async move {
                let source = str::from_utf8(request.items()[0].source()).unwrap();
                let stamp = PageStamp::of(&call)?;
                sleep(Duration::from_secs(if source == "slow" { 10 } else { 0 })).await;
                let (guard, document) = &mut *shard.lock().unwrap();
                let signed = format!("{source}{}", call.header("signature").unwrap_or_default());
                Ok([guard.admit(&stamp).map(|()| *document = signed)].into_iter().collect())
            });
            async { storing.await.unwrap() }
        });
        Self { link: Link::simulated(server, Config::default()), shard }
    }

    fn sink(&self, copy: &str) -> ShardCopies {
        ShardCopies::new()
            .shard_copy(0, self.link.node.clone(), copy)
            .timeout(Duration::from_secs(1))
    }

    fn document(&self) -> String {
        self.shard.lock().unwrap().1.clone()
    }
}

async fn write(sink: &mut ShardCopies, source: &'static str) -> Result<(), Failure> {
    sink.write(&[Item::new(0, "id", source)]).await?.remove(0)
}

/// BULK-4
#[tokio::test(start_paused = true)]
async fn a_page_for_another_copy_is_refused_and_one_that_names_none_is_stored() {
    let node = Guarded::new(8);
    write(&mut ShardCopies::new().shard(0, [node.link.node.clone()]), "any").await.unwrap();
    let refusal = write(&mut node.sink("there"), "lost").await.unwrap_err();
    assert_eq!((refusal.code(), refusal.is_temporary()), (Code::CONFLICT, false));
    assert_eq!(
        ["copy", "wanted_copy"].map(|name| refusal.detail(name).unwrap()),
        ["here", "there"]
    );
    assert_eq!(node.document(), "any");
}

/// BULK-5
#[tokio::test(start_paused = true)]
async fn a_page_that_has_timed_out_does_not_overwrite_the_next_even_of_a_resumed_load() {
    for is_resumed in [false, true] {
        let node = Guarded::new(8);
        let mut sink = node.sink("here").continue_load(7, 0);
        assert_eq!(write(&mut sink, "slow").await.unwrap_err().code(), Code::TIMED_OUT);
        if is_resumed {
            sink = node.sink("here").continue_load(7, 100);
        }
        write(&mut sink, "next").await.unwrap();
        sleep(Duration::from_secs(20)).await;
        assert_eq!(node.document(), "next");
    }
}

/// BULK-5
#[tokio::test(start_paused = true)]
async fn loads_have_no_order_between_them_and_the_one_that_wrote_longest_ago_is_forgotten() {
    let node = Guarded::new(2);
    let page =
        async |load, page| write(&mut node.sink("here").continue_load(load, page), "a").await;
    for (load, number) in [(1, 50), (2, 5), (1, 51), (3, 0)] {
        page(load, number).await.unwrap();
    }
    let late = page(1, 50).await.unwrap_err();
    assert_eq!((late.is_temporary(), late.detail("latest_page")), (true, Some("51")));
    page(2, 4).await.unwrap();

    let mut original = node.sink("here");
    let mut clone = original.clone();
    write(&mut original, "a").await.and(write(&mut original, "b").await).unwrap();
    write(&mut clone, "c").await.unwrap();
}

/// BULK-6
#[tokio::test(start_paused = true)]
async fn a_request_without_the_headers_is_stored_and_one_with_a_malformed_header_is_not() {
    let node = Guarded::new(8);
    let call = |source: &'static str| {
        node.link.node.call(BULK, BulkRequest::new("".into(), vec![Item::new(0, "id", source)]))
    };
    call("plain").await.unwrap();
    for (name, value) in [("load", "7"), ("load", "seven"), ("page", "seven"), ("copies", "\x09")] {
        let failure = call("bad").header(format!("shardwire/{name}"), value).await.unwrap_err();
        assert_eq!(failure.code(), Code::BAD_MESSAGE, "{failure}");
    }
    assert_eq!(node.document(), "plain");
}

#[tokio::test(start_paused = true)]
async fn a_sink_sends_its_headers_and_charges_its_own_budget() {
    let node = Guarded::new(8);
    write(&mut node.sink("here").header("signature", " by me"), "text").await.unwrap();
    assert_eq!(node.document(), "text by me");
    let budget = node.link.client.budget().child("load", MIB);
    write(&mut node.sink("here").budget(&budget), "text").await.unwrap();
    assert!(budget.peak() > 0);
}
