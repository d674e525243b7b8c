//! No context outlives its search.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use futures_util::StreamExt;
use shardwire::search::{DataNode, Search, Shard};
use shardwire::testing::Network;
use shardwire::wire::Raw;
use shardwire::{Action, Bytes, Code, Config, Server};
use tokio::time::{Instant, sleep};

use crate::support::cluster::{Cluster, Numbers, Toy, all, read, run};
use crate::support::script::encode;
use crate::support::*;

/// CTX-2
#[tokio::test(start_paused = true)]
async fn a_search_that_is_dropped_at_any_await_leaves_no_context() {
    for nodes_get_ahead in [false, true] {
        let mut awaits = 0;
        loop {
            let cluster = Cluster::simulated(&[1, 2, 3], Config::default()).await;
            let (mut search, mut left) = (Box::pin(run(cluster.search(30), &[120 * KIB])), awaits);
            let finished = poll_fn(|cx| match search.as_mut().poll(cx) {
                Poll::Ready(numbers) => Poll::Ready(Some(numbers.unwrap())),
                Poll::Pending if left == 0 => Poll::Ready(None),
                Poll::Pending => {
                    left -= 1;
                    Poll::Pending
                }
            })
            .await;
            if nodes_get_ahead {
                // They answer, and the search never sees it.
                settle().await;
            }
            drop(search);
            let dropped = Instant::now();
            settle().await;
            cluster.finish().await;
            assert!(dropped.elapsed() < Duration::from_secs(1));
            if let Some(numbers) = finished {
                assert_eq!(numbers, all(30), "{awaits}");
                assert!(awaits > 8, "{awaits}");
                break;
            }
            awaits += 1;
        }
    }
}

/// CTX-3
#[tokio::test(start_paused = true)]
async fn a_query_that_finishes_after_the_release_registers_nothing() {
    let cluster = Cluster::simulated(&[3], Config::default()).await;
    let (node, remote) = (&cluster.nodes[0], cluster.client.remote("0"));
    node.toy().is_held.send_replace(true);
    // No CANCEL comes, as when the release takes a new connection and the old one hangs.
    let shards = vec![(Bytes::from(vec![0; 4]), Bytes::new())];
    let query = encode(&Numbers { documents: 9, shards: 1, ..Numbers::default() });
    let request = (([7u8; 16], shards), (query, ((9u64, false), 30_000u64)));
    let query =
        tokio::spawn(remote.call(Action::<_, Raw>::new("shardwire/query"), request).into_future());
    settle().await;
    remote.call(Action::<_, ()>::new("shardwire/release"), [7u8; 16]).await.unwrap();
    node.toy().is_held.send_replace(false);
    query.await.unwrap().unwrap();
    assert!(node.holds_nothing());
    cluster.finish().await;
}

/// CTX-2
#[tokio::test(start_paused = true)]
async fn a_context_whose_answer_was_lost_is_released_over_a_new_connection() {
    let cluster = Cluster::simulated(&[3], Config::default()).await;
    cluster.client.remote("0").connect().await.unwrap();
    cluster.answers_of_first_node().cut_after(10);
    assert_eq!(cluster.search(9).await.unwrap_err().code(), Code::CONNECTION_LOST);
    assert_eq!(cluster.nodes[0].data.open_contexts(), 2);
    cluster.client.close().await;
    assert!(cluster.nodes[0].holds_nothing(), "closing sends the releases that are owed");
    cluster.finish().await;
}

/// CTX-4
#[tokio::test(start_paused = true)]
async fn the_leases_of_a_coordinator_that_died_run_out() {
    let node = DataNode::new(Toy::default());
    let server = node.register(Server::builder(Config::default())).build().unwrap();
    let network = Network::default();
    network.node("node").serve(&server);
    let client = network.node("coordinator").client(Config::default()).build().unwrap();
    let query = Numbers { documents: 9, shards: 1, ..Numbers::default() };
    let results = Search::new(&client, query, [Shard::new(0, ["node"])]).await.unwrap();
    network.node("node").refuse_dials();
    network.link("coordinator", "node").cut();

    sleep(Duration::from_secs(29)).await;
    assert_eq!(node.open_contexts(), 1);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(node.open_contexts(), 0);
    assert_idle(&server).await;
    drop(results);
}

/// CTX-4
#[tokio::test(start_paused = true)]
async fn contexts_last_as_long_as_their_search_is_held() {
    let cluster = Cluster::simulated(&[1, 3], Config::default()).await;
    let results = cluster.search(40).lease(Duration::from_secs(3)).await.unwrap();
    sleep(Duration::from_secs(100)).await;
    let mut fetch = results.fetch(vec![100 * KIB]);
    drop(results);
    fetch.next().await.unwrap().unwrap();
    sleep(Duration::from_secs(100)).await;
    assert_eq!(read(fetch, &[100 * KIB]).await.unwrap().len(), 39);
    cluster.finish().await;
}

/// CTX-4
#[tokio::test(start_paused = true)]
async fn a_lease_that_the_node_shortens_is_still_renewed_in_time() {
    let node = DataNode::new(Toy::default()).max_lease(Duration::from_secs(5));
    let link =
        Link::simulated(node.register(Server::builder(Config::default())), Config::default());
    let query = Numbers { documents: 9, shards: 1, ..Numbers::default() };
    let search = Search::new(&link.client, query, [Shard::new(0, ["server"])]);
    let results = search.lease(Duration::MAX).await.unwrap();
    sleep(Duration::from_secs(200)).await;
    assert_eq!(read(results.fetch(vec![1]), &[1]).await.unwrap(), all(9));
    drop(results);
    link.finish().await;
}

/// CTX-4
#[tokio::test(start_paused = true)]
async fn a_renewal_that_goes_unanswered_does_not_put_off_the_next() {
    let (renewed, mut renewals) = tokio::sync::mpsc::unbounded_channel();
    let server = Server::builder(Config::default())
        .handle(Action::<Raw, ()>::new("shardwire/query"), |_, _| std::future::pending())
        .handle(Action::<Raw, ()>::new("shardwire/renew"), move |_, _| {
            renewed.send(Instant::now()).unwrap();
            std::future::pending()
        });
    let (link, started) = (Link::simulated(server, Config::default()), Instant::now());
    let search = Search::new(&link.client, Numbers::default(), [Shard::new(0, ["server"])]);
    search.timeout(Duration::from_secs(35)).await.unwrap_err();
    let times = std::iter::from_fn(|| renewals.try_recv().ok()).map(|at| (at - started).as_secs());
    assert_eq!(Vec::from_iter(times), [10, 20, 30]);
    link.finish().await;
}

/// CTX-1
#[tokio::test]
async fn a_node_keeps_only_the_contexts_that_its_top_hits_need() {
    let cluster = Cluster::tcp(&[3], Config::default()).await;
    for size in [0, 1, 2] {
        let results = cluster.search(100).size(size).await.unwrap();
        assert_eq!((cluster.nodes[0].data.open_contexts(), results.total().value()), (size, 100));
        let kept: Vec<_> = results.hits().collect();
        drop(results);
        cluster.assert_no_contexts().await;
        assert_eq!(kept.len(), size, "hits do not hold contexts");
    }
    cluster.finish().await;
}

#[tokio::test]
async fn a_node_opens_no_more_contexts_than_its_limit() {
    let node = DataNode::new(Toy::default()).max_contexts(1);
    let link =
        Link::tcp(node.register(Server::builder(Config::default())), Config::default()).await;
    let shards = [0, 1].map(|shard| Shard::new(shard, [link.node.address()]));
    let query = Numbers { documents: 9, shards: 2, ..Numbers::default() };
    let error = Search::new(&link.client, query, shards).await.unwrap_err();
    assert!(error.is_temporary(), "{error}");
    assert!(error.to_string().contains("max_contexts"), "{error}");
    link.finish().await;
    assert_eq!(node.open_contexts(), 0);
}

/// CTX-2
#[tokio::test(start_paused = true)]
async fn a_release_outlasts_a_short_outage() {
    let cluster = Cluster::simulated(&[3], Config::default()).await;
    let results = cluster.search(9).await.unwrap();
    cluster.network.node("0").refuse_dials();
    cluster.requests_to_first_node().cut();
    drop(results);
    sleep(Duration::from_millis(600)).await;
    cluster.network.node("0").accept_dials();
    sleep(Duration::from_millis(1400)).await;
    assert!(cluster.nodes[0].holds_nothing());
    cluster.finish().await;
}

/// CTX-5
#[tokio::test(start_paused = true)]
async fn a_drain_concerns_only_the_searches_of_its_own_server() {
    let node = DataNode::new(Toy::default());
    let serve =
        || Link::simulated(node.register(Server::builder(Config::default())), Config::default());
    let search = |link: &Link| {
        let query = Numbers { documents: 9, shards: 1, ..Numbers::default() };
        Search::new(&link.client, query, [Shard::new(0, ["server"])])
    };
    let (drained, beside) = (serve(), serve());
    let held = search(&beside).await.unwrap();
    assert!(drained.server.drain(Duration::from_secs(5)).await);
    assert_eq!(run(search(&serve()), &[1]).await.unwrap(), all(9));
    drop(held);
    beside.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_shard_that_needs_no_context_is_not_failed_for_want_of_one() {
    let node = DataNode::new(Toy::default()).max_contexts(1);
    let link =
        Link::simulated(node.register(Server::builder(Config::default())), Config::default());
    // Shard 100 has the documents from 100 on, and so none of the best two, with shard 1 or without.
    let shards = [0, 1, 100].map(|shard| Shard::new(shard, ["server"]));
    let query = Numbers { documents: 200, shards: 2, ..Numbers::default() };
    let results =
        Search::new(&link.client, query, shards).size(2).allow_partial(true).await.unwrap();
    assert_eq!(
        Vec::from_iter(results.missing().iter().map(|lost| lost.shard().to_u32())),
        [Some(1)]
    );
}
