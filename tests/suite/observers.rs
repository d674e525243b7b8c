//! Observers hear of every call's end, once, on both sides.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, TryStreamExt};
use shardwire::{Action, Bytes, Code, Compression, Config, Failure, ServerBuilder, StreamAction};
use tokio::time::{sleep, timeout};

use crate::support::observed::Observed;
use crate::support::*;

struct Watched {
    link: Link,
    client: Observed,
    server: Observed,
}

impl Watched {
    fn new(builder: ServerBuilder) -> Self {
        let (client, server) = (Observed::default(), Observed::default());
        let link =
            Link::hooked(builder.observe(server.observer()), |it| it.observe(client.observer()));
        Self { link, client, server }
    }

    /// What the client and then the server heard.
    async fn ends(&self) -> [(String, Option<Code>); 2] {
        [self.client.only().await, self.server.only().await].map(|heard| (heard.action, heard.code))
    }
}

fn end(action: &str, code: Code) -> (String, Option<Code>) {
    (action.to_owned(), Some(code))
}

#[tokio::test(start_paused = true)]
async fn both_sides_count_the_same_bytes_for_every_kind_of_call() {
    let watched = Watched::new(service(Config::default()));
    let node = &watched.link.node;
    let expect = async |action: &str, sent: u64, received: u64| {
        let (client, server) = (watched.client.only().await, watched.server.only().await);
        assert_eq!(
            (&*client.action, client.code, client.sent, client.received),
            (action, None, sent, received)
        );
        assert_eq!(
            (&*server.action, server.code, server.received, server.sent),
            (action, None, sent, received)
        );
    };
    node.call(ECHO, bytes(100)).header("not", "counted").await.unwrap();
    expect("echo", 101, 101).await;
    node.call(ECHO, bytes(10_000)).queue_request().await.unwrap();
    expect("echo", 10_002, 10_002).await;
    node.stream(CHUNKS, vec![10, 20]).collect().await.unwrap();
    expect("chunks", 3, 33).await;
    let mut upload = node.upload(PUT, ()).first_chunk(bytes(10)).await.unwrap();
    upload.send(bytes(20)).await.unwrap();
    upload.finish().await.unwrap();
    expect("put", 32, 1).await;
    let (sink, answers) = node.duplex(MIRROR, ()).only_chunk(bytes(10)).await.unwrap();
    sink.end();
    answers.reply().await.unwrap();
    expect("mirror", 11, 12).await;
}

#[tokio::test(start_paused = true)]
async fn observers_at_both_ends_are_told_the_code_of_each_kind_of_failure() {
    let (server, _events) = hanging(service(Config::default().max_message_bytes(MIB)));
    let watched = Watched::new(server);
    let node = &watched.link.node;

    node.call(Action::<(), ()>::new("bytes"), ()).await.unwrap_err();
    assert_eq!(
        watched.ends().await,
        [end("bytes", Code::BAD_MESSAGE), end("bytes", Code::BAD_MESSAGE)]
    );
    node.call(Action::<usize, ()>::new("bytes"), 1).await.unwrap_err();
    assert_eq!(watched.ends().await, [end("bytes", Code::BAD_MESSAGE), ("bytes".into(), None)]);
    node.call(Action::<(), ()>::new("a stranger's"), ()).await.unwrap_err();
    assert_eq!(
        watched.ends().await,
        [end("a stranger's", Code::UNKNOWN_ACTION), end("", Code::UNKNOWN_ACTION)]
    );

    timeout(Duration::from_secs(3), node.call(HANG, ()).into_future()).await.unwrap_err();
    for heard in [watched.client.only().await, watched.server.only().await] {
        assert_eq!(
            (heard.code, heard.duration.as_secs(), heard.has_peer),
            (Some(Code::CANCELLED), 3, true)
        );
    }

    let mut upload = node.upload(PUT, ()).await.unwrap();
    upload.send(bytes(2 * MIB)).await.ok();
    drop(upload);
    assert_eq!(watched.ends().await, [end("put", Code::TOO_LARGE), end("put", Code::CANCELLED)]);

    let mut call = node.call(HANG, ()).timeout(Duration::from_secs(1)).into_future();
    assert!((&mut call).now_or_never().is_none());
    settle().await;
    watched.link.to_server().stall();
    call.await.unwrap_err();
    assert_eq!(watched.ends().await, [end("hang", Code::TIMED_OUT), end("hang", Code::TIMED_OUT)]);

    watched.link.client.remote("nowhere").call(BYTES, 1).await.unwrap_err();
    let heard = watched.client.only().await;
    assert_eq!((heard.code, heard.has_peer), (Some(Code::UNAVAILABLE), false));
}

#[tokio::test(start_paused = true)]
async fn refusals_are_heard_with_their_action_and_add_up_to_the_counters() {
    let (server, _events) = hanging(service(with_budget(MIB).max_calls(2)));
    let watched = Watched::new(server);
    let node = &watched.link.node;
    for compression in [Compression::Off, Compression::Lz4] {
        node.call(ECHO, Bytes::from(vec![0; 2 * MIB])).compression(compression).await.unwrap_err();
        assert_eq!(
            watched.ends().await,
            [end("echo", Code::TOO_LARGE), end("echo", Code::TOO_LARGE)]
        );
    }
    join_all((0..50).map(|_| node.call(HANG, ()).timeout(Duration::from_secs(1)).into_future()))
        .await;
    let heard = watched.server.take().await;
    let refused =
        heard.iter().filter(|it| (&*it.action, it.code) == ("hang", Some(Code::OVER_BUDGET)));
    assert_eq!((heard.len(), refused.count()), (50, 48));
    assert_eq!(watched.link.server.stats().calls_total, 52);
}

#[tokio::test(start_paused = true)]
async fn an_observer_that_panics_costs_no_call_and_no_connection() {
    let server = service(with_budget(MIB)).observe(|_| panic!("on purpose"));
    let link = Link::hooked(server, |client| client.observe(|_| panic!("on purpose")));
    link.node.call(ECHO, bytes(2 * MIB)).await.unwrap_err();
    link.node.stream(CHUNKS, vec![1]).await.unwrap().try_next().await.unwrap();
    link.node.call(BYTES, 1).await.unwrap();
    assert_eq!(link.network.connections_total(), 1);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_call_of_the_wrong_kind_is_heard_with_its_action() {
    let observed = Observed::default();
    let link =
        Link::simulated(service(Config::default()).observe(observed.observer()), Config::default());
    link.node.call(Action::<Vec<usize>, usize>::new("chunks"), vec![]).await.unwrap_err();
    let heard = observed.only().await;
    assert_eq!((&*heard.action, heard.code), ("chunks", Some(Code::BAD_MESSAGE)));
}

#[tokio::test(start_paused = true)]
async fn a_collect_that_outgrows_its_budget_is_heard_with_its_failure() {
    const ONES: StreamAction<(), [u64; 8]> = StreamAction::new("ones");
    let server = service(Config::default()).handle_stream(ONES, async |(), mut chunks, _| {
        loop {
            chunks.send([1; 8]).await?;
        }
    });
    let observed = Observed::default();
    let link = Link::hooked(server, |client| client.observe(observed.observer()));
    let budget = link.client.budget().child("small", MIB);
    let call = link.node.stream(ONES, ()).budget(&budget).window_bytes(16 * KIB);
    let failure = call.collect().await.unwrap_err();
    assert_eq!(observed.only().await.code, Some(failure.code()), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_the_server_cut_is_not_heard_as_given_up_by_its_caller() {
    let observed = Observed::default();
    let (server, _events) = hanging(service(Config::default()).observe(observed.observer()));
    let link = Link::simulated(server, Config::default());
    let call = tokio::spawn(link.node.call(HANG, ()).into_future());
    settle().await;
    link.server.abort().await;
    let failure = call.await.unwrap().unwrap_err();
    assert_eq!(observed.only().await.code, Some(failure.code()));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_fails_after_its_caller_has_gone_is_heard_as_failed() {
    const WRITE: Action<(), ()> = Action::new("write").runs_to_end();
    let observed = Observed::default();
    let server = service(Config::default()).observe(observed.observer());
    let server = server.handle(WRITE, async |(), _| {
        sleep(Duration::from_secs(2)).await;
        Err(Failure::permanent(Code::INTERNAL, "the disk is full"))
    });
    let link = Link::simulated(server, Config::default());
    timeout(Duration::from_secs(1), link.node.call(WRITE, ()).into_future()).await.unwrap_err();
    sleep(Duration::from_secs(2)).await;
    assert_eq!(observed.only().await.code, Some(Code::INTERNAL));
}

#[tokio::test(start_paused = true)]
async fn an_observer_learns_whose_call_a_later_interceptor_refused() {
    struct Tenant(&'static str);
    let heard = Arc::new(Mutex::new(Vec::new()));
    let noted = heard.clone();
    let server = service(Config::default())
        .intercept(|call| {
            call.insert_extension(Tenant("a"));
            Ok(())
        })
        .intercept(|_| Err(Failure::temporary(Code::OVER_BUDGET, "over quota")))
        .observe(move |call| noted.lock().unwrap().push(call.extension::<Tenant>().map(|it| it.0)));
    let link = Link::simulated(server, Config::default());
    link.node.call(BYTES, 1).await.unwrap_err();
    settle().await;
    assert_eq!(*heard.lock().unwrap(), [Some("a")]);
}

#[tokio::test(start_paused = true)]
async fn an_observer_has_the_extensions_of_a_call_whose_interceptor_has_panicked() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let noted = heard.clone();
    let server = service(Config::default())
        .intercept(|call| {
            call.insert_extension(7_u8);
            panic!("the interceptor has a bug")
        })
        .observe(move |call| noted.lock().unwrap().push(call.extension::<u8>().copied()));
    let link = Link::simulated(server, Config::default());
    assert_eq!(link.node.call(BYTES, 1).await.unwrap_err().code(), Code::INTERNAL);
    settle().await;
    assert_eq!(*heard.lock().unwrap(), [Some(7)]);
}
