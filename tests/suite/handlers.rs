//! Handlers that run to their end, block, are tower services, or are tested alone.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use shardwire::search::{Engine, ShardResult, Ties, Total};
use shardwire::testing::{TestCall, ranked_docs};
use shardwire::{Action, Bytes, Code, Config, Failure, Server, wire};
use tokio::time::{Instant, sleep};
use tower::{BoxError, ServiceBuilder, ServiceExt};

use crate::support::cluster::{Numbers, Toy};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_write_runs_to_its_end_without_its_caller_and_a_drain_waits_for_it() {
    const WRITE: Action<(), ()> = Action::new("write").runs_to_end();
    const READ: Action<(), ()> = Action::new("read");
    let work = async |done: Arc<AtomicU32>, (), _| {
        sleep(Duration::from_secs(10)).await;
        done.fetch_add(1, SeqCst);
        Ok(())
    };
    let done = Arc::new(AtomicU32::new(0));
    let server = Server::builder(Config::default()).with_state(done.clone());
    let link = Link::simulated(
        server.handle(WRITE, work).handle(READ, work).into_builder(),
        Config::default(),
    );
    let began = Instant::now();
    for action in [WRITE, READ] {
        link.node.call(action, ()).timeout(Duration::from_secs(1)).await.unwrap_err();
    }
    link.client.close().await;
    settle().await;
    assert_eq!((link.server.stats().calls, link.server.stats().connections), (1, 0));
    assert!(link.server.budget().used() > 0);
    assert!(link.server.drain(Duration::from_secs(60)).await);
    assert_eq!((done.load(SeqCst), began.elapsed().as_secs()), (1, 10));
    link.finish().await;
}

#[tokio::test]
async fn a_blocking_handler_holds_up_no_other_call_and_counts_until_it_returns() {
    const BLOCK: Action<(), ()> = Action::new("block");
    const OPEN: Action<String, u64> = Action::new("open");
    let (release, released) = mpsc::channel::<()>();
    let (released, (start, mut started)) =
        (Mutex::new(released), tokio::sync::mpsc::unbounded_channel());
    let server = service(Config::default())
        .handle_blocking(BLOCK, move |(), call| {
            start.send(()).unwrap();
            drop(call);
            released.lock().unwrap().recv().ok();
            Ok(())
        })
        .handle_blocking(OPEN, |path, _| match path.is_empty() {
            true => panic!("on purpose"),
            false => Ok(std::fs::metadata(path)?.len()),
        });
    let link = Link::tcp(server, Config::default()).await;
    let blocked = tokio::spawn(link.node.call(BLOCK, ()).into_future());
    started.recv().await;
    blocked.abort();
    until("the call is cancelled", || link.server.stats().calls_cancelled_total == 1).await;
    let code = async |path: &str| link.node.call(OPEN, path.into()).await.unwrap_err().code();
    assert_eq!((code("no such file").await, code("").await), (Code::NOT_FOUND, Code::INTERNAL));
    assert!(link.server.stats().calls >= 1);
    drop(release);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_answers_an_action_when_it_is_ready_and_an_action_is_a_service() {
    const CHECK: Action<u8, u8> = Action::new("check");
    let service = ServiceBuilder::new().concurrency_limit(1).service_fn(async |number| {
        sleep(Duration::from_secs(1)).await;
        match number {
            0 => Err(BoxError::from(Failure::temporary(Code::BLOCKED, "later"))),
            1 => Err("something else".into()),
            _ => Ok(number),
        }
    });
    let link = Link::simulated(
        Server::builder(Config::default()).handle_service(CHECK, service),
        Config::default(),
    );
    let (remote, began) = (link.node.service(CHECK), Instant::now());
    let call =
        async |number| remote.clone().oneshot(number).await.map(|it| *it).map_err(|it| it.code());
    assert_eq!(
        tokio::join!(call(0), call(1), call(2)),
        (Err(Code::BLOCKED), Err(Code::INTERNAL), Ok(2))
    );
    assert_eq!(began.elapsed().as_secs(), 3);
    let hasty = remote.with_options(|call| call.timeout(Duration::from_millis(1)));
    assert_eq!(hasty.oneshot(2).await.unwrap_err().code(), Code::TIMED_OUT);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_handler_and_an_engine_can_be_tested_alone() {
    let call =
        TestCall::new("get").header("tenant", "a").extension(7_u8).timeout(Duration::from_secs(9));
    let call = call.open().await;
    let context = call.context();
    assert_eq!(
        (context.action(), context.header("tenant"), context.extension()),
        ("get", Some("a"), Some(&7_u8))
    );
    assert_eq!(context.time_left(), Some(Duration::from_secs(9)));

    let query = Numbers { documents: 6, shards: 2, ..Numbers::default() };
    let result =
        Toy::default().query(vec![call.query(1, query).top(3).build()]).await.remove(0).unwrap();
    assert_eq!((result.total(), ranked_docs(&result, 0).len()), (Total::exact(3), 3));
    assert!(!context.is_cancelled());
    call.cancel().await;
    assert!(context.is_cancelled());

    let (mut chunks, call) = TestCall::new("scan/").named("scan/a").open_stream().await;
    assert_eq!(call.context().name(), "scan/a");
    for _ in 0..20 {
        chunks.send(bytes(200 * KIB)).await.unwrap();
    }
    assert_eq!(call.chunks().await.unwrap().len(), 20);
}

#[tokio::test(start_paused = true)]
async fn a_small_field_that_is_kept_holds_its_request_unless_it_is_detached() {
    const STORE: Action<(bool, Bytes, Bytes), ()> = Action::new("store");
    let kept = Arc::new(Mutex::new(Vec::new()));
    let server = Server::builder(with_budget(8 * MIB)).with_state(kept.clone());
    let server = server.handle(STORE, async |kept, (detaches, key, _value), _| {
        kept.lock().unwrap().push(if detaches { wire::detach(&key) } else { key });
        Ok(())
    });
    let link = Link::simulated(server.into_builder(), Config::default());
    let store_many = async |detaches| {
        for _ in 0..20 {
            link.node.call(STORE, (detaches, bytes(16), bytes(MIB))).await?;
        }
        Ok::<_, Failure>(())
    };
    store_many(true).await.unwrap();
    let refusal = store_many(false).await.unwrap_err();
    assert!(refusal.message().contains("wire::detach"), "{refusal}");
    kept.lock().unwrap().clear();
    link.finish().await;
}

#[tokio::test]
async fn a_drain_does_not_say_that_all_finished_while_a_blocking_handler_runs() {
    const WORK: Action<(), ()> = Action::new("work");
    let (started, mut has_started) = tokio::sync::mpsc::unbounded_channel();
    let (_stop, stopped) = std::sync::mpsc::channel::<()>();
    let stopped = Mutex::new(stopped);
    let server = service(Config::default()).handle_blocking(WORK, move |(), _| {
        started.send(()).ok();
        stopped.lock().unwrap().recv_timeout(Duration::from_secs(5)).ok();
        Ok(())
    });
    let link = Link::simulated(server, Config::default());
    let call = tokio::spawn(link.node.call(WORK, ()).into_future());
    has_started.recv().await;
    call.abort();
    let all_finished = link.server.drain(Duration::from_millis(500)).await;
    assert_eq!((link.server.stats().calls, all_finished), (1, false));
}

#[tokio::test(start_paused = true)]
async fn a_test_query_gives_an_engine_each_of_its_options() {
    let call = TestCall::new("query").open().await;
    let shard = call.query(1, Numbers::default()).params("p").count_up_to(5).collapse().lists(3);
    let shard = shard.after("key", 1, "doc").build();
    assert_eq!((shard.top(), shard.params(), shard.count_up_to()), (10, &b"p"[..], Some(5)));
    assert_eq!((shard.is_collapsed(), shard.lists()), (true, 3));
    let after = shard.after().unwrap();
    assert_eq!((after.sort_key(), after.ties()), (&b"key"[..], Ties::AfterDoc(b"doc")));
}

#[tokio::test(start_paused = true)]
async fn hits_of_a_list_that_the_caller_did_not_ask_for_are_dropped() {
    let call = TestCall::new("query").open().await;
    let shard = call.query(0, Numbers::default()).build();
    let mut result: ShardResult<Numbers> = ShardResult::new(&shard, Total::exact(2));
    result.push("1", "wanted");
    result.select_list(1);
    result.push("0", "not wanted");
    assert_eq!(ranked_docs(&result, 0), [b"wanted"]);
}

#[tokio::test(start_paused = true)]
async fn a_services_io_error_keeps_the_failure_that_it_holds() {
    let failing = tower::service_fn(async |_: Bytes| {
        Err::<Bytes, _>(std::io::Error::other(Failure::temporary(Code::UNAVAILABLE, "retry")))
    });
    let server = Server::builder(Config::default()).handle_service(ECHO, failing);
    let link = Link::simulated(server, Config::default());
    let failure = link.node.call(ECHO, Bytes::new()).await.unwrap_err();
    assert_eq!((failure.code(), failure.is_temporary()), (Code::UNAVAILABLE, true));
}
