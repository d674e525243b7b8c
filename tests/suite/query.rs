//! The query phase: failed shards, failed nodes and failed reductions.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use shardwire::search::{
    Blocking, BlockingEngine, DataNode, Search, SearchError, Shard, ShardQuery, ShardResult, Total,
    Wanted,
};
use shardwire::wire::Raw;
use shardwire::{Action, Bytes, Code, Config, Failure, Server};

use crate::support::cluster::{Cluster, Numbers, all, read, run};
use crate::support::script::encode;
use crate::support::*;

fn numbers(max_buckets: usize) -> Numbers {
    Numbers { documents: 60, max_buckets, ..Numbers::default() }
}

/// Nodes 0 and 1 cannot reduce their two shards. Node 2 has one, and is held back.
fn two_fail_and_one_is_late(cluster: &Cluster) -> Search<Numbers> {
    cluster.nodes[2].toy().is_held.send_replace(true);
    let shards = (0..5).map(|shard| Shard::new(shard, [shard / 2, 2]));
    Search::new(&cluster.client, Numbers { shards: 5, ..numbers(1) }, shards).allow_partial(true)
}

async fn assert_fails_once_after_the_late_node(
    cluster: Cluster,
    search: Search<Numbers>,
) -> Option<String> {
    let search = tokio::spawn(search.into_future());
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(!search.is_finished());
    cluster.nodes[2].toy().is_held.send_replace(false);
    let Err(SearchError::Reduction { node, failure, .. }) = search.await.unwrap() else { panic!() };
    assert_eq!(failure.code(), Code::REDUCTION_FAILED);
    assert!(
        cluster.nodes.iter().all(|node| node.toy().queries.load(SeqCst) == 1),
        "no other copy is tried"
    );
    cluster.finish().await;
    node
}

/// QRY-5
#[tokio::test(start_paused = true)]
async fn two_reduction_failures_fail_the_search_once_after_the_last_node_has_answered() {
    for coordinator in 1..=3 {
        for version in 1..=3 {
            let cluster = Cluster::simulated(&[version; 3], cluster::pinned(coordinator)).await;
            let search = two_fail_and_one_is_late(&cluster);
            assert!(assert_fails_once_after_the_late_node(cluster, search).await.is_some());
        }
    }
}

/// QRY-5
#[tokio::test(start_paused = true)]
async fn failing_fast_does_not_wait_and_cancels_the_rest() {
    for version in 1..=3 {
        let cluster = Cluster::simulated(&[version; 3], Config::default()).await;
        // Otherwise the search may have failed before the late query is sent.
        cluster.client.remote(2).connect().await.unwrap();
        let error = two_fail_and_one_is_late(&cluster).fail_fast(true).await.unwrap_err();
        assert!(matches!(error, SearchError::Reduction { .. }));
        let late = &cluster.nodes[2].server;
        until("the late query is cancelled", || {
            late.stats().calls_cancelled_total == 1 && late.stats().calls == 0
        })
        .await;
        cluster.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_coordinators_own_reducer_fails_like_a_nodes() {
    for query in [numbers(3), Numbers { fails_at_the_end: true, ..numbers(0) }] {
        let cluster = Cluster::simulated(&[1, 2, 3], Config::default()).await;
        cluster.nodes[2].toy().is_held.send_replace(true);
        let search = cluster.search_for(query, 2).allow_partial(true);
        assert_eq!(assert_fails_once_after_the_late_node(cluster, search).await, None);
    }
}

/// QRY-7
#[tokio::test]
async fn other_copies_answer_for_a_node_that_is_down_refuses_or_fails_a_shard() {
    for fault in ["down", "refuses", "fails"] {
        let cluster = Cluster::tcp(&[3, 2, 1], Config::default()).await;
        let (node, mut full) = (&cluster.nodes[1], None);
        match fault {
            "down" => node.server.abort().await,
            "refuses" => full = node.server.budget().try_reserve(252 * MIB).ok(),
            _ => node.faults().failing_shards = vec![3],
        }
        let results = cluster.search_for(numbers(0), 2).await.unwrap();
        assert_eq!((results.total(), results.aggregation().values().sum()), (Total::exact(60), 60));
        assert_eq!(read(results.fetch(vec![9]), &[9]).await.unwrap(), all(60));

        let lost: &[u32] = if fault == "fails" { &[3] } else { &[2, 3] };
        let error = cluster.search(60).await.unwrap_err();
        assert!(error.is_temporary(), "{error}");
        assert!(error.to_string().contains("shard 3 failed on 1)"), "{error}");
        let partial = cluster.search(60).allow_partial(true).await.unwrap();
        assert!(
            partial
                .missing()
                .iter()
                .map(|missing| missing.shard().to_u32().unwrap())
                .eq(lost.iter().copied())
        );
        let rest: Vec<_> = (0..60).filter(|number| !lost.contains(&(number % 6))).collect();
        assert_eq!(read(partial.fetch(vec![9]), &[9]).await.unwrap(), rest);
        drop((results, partial, full));
        cluster.finish().await;
    }
}

#[tokio::test]
async fn a_search_in_which_every_shard_fails_is_an_error_even_if_partial_results_are_allowed() {
    let cluster = Cluster::tcp(&[3, 3], Config::default()).await;
    cluster.nodes.iter().for_each(|node| node.faults().failing_shards = all(4));
    let error = cluster.search_for(numbers(0), 2).allow_partial(true).await.unwrap_err();
    assert!(matches!(&error, SearchError::Shards { failed, .. } if failed.len() == 4), "{error}");
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_does_not_answer_in_time_counts_as_failed() {
    let cluster = Cluster::simulated(&[3, 3], Config::default()).await;
    cluster.nodes[1].toy().is_held.send_replace(true);
    let results =
        cluster.search(8).timeout(Duration::from_secs(2)).allow_partial(true).await.unwrap();
    assert!(
        results.missing().iter().map(|missing| missing.failure().code()).eq([Code::TIMED_OUT; 2])
    );
    assert_eq!(read(results.fetch(vec![9]), &[9]).await.unwrap(), [0, 1, 4, 5]);
    drop(results);
    cluster.finish().await;
}

/// QRY-7
#[tokio::test(start_paused = true)]
async fn a_ranking_that_outgrows_the_budget_fails_at_once_and_is_not_tried_elsewhere() {
    for version in [2, 3] {
        let cluster = Cluster::simulated(&[version; 3], with_budget(MIB)).await;
        let started = tokio::time::Instant::now();
        let error = cluster
            .search_for(Numbers { documents: 90_000, ..numbers(0) }, 2)
            .allow_partial(true)
            .await
            .unwrap_err();
        assert!(matches!(error, SearchError::Coordinator { .. }), "{error}");
        assert!(error.to_string().contains("raise the budget"), "{error}");
        assert!(started.elapsed() < Duration::from_secs(2));
        assert!(cluster.nodes.iter().all(|node| node.toy().queries.load(SeqCst) == 1));
        cluster.finish().await;
    }
}

/// QRY-6
#[tokio::test]
async fn an_answer_that_is_wrong_is_not_merged_at_all() {
    let hit = |shard: u8, key: u8| [shard, 1, key, 0, 0];
    let answer = |outcomes: u8, hits: &[[u8; 5]]| {
        let done = [0, 99, 1, 0, hits.len() as u8, 5 * hits.len() as u8];
        [
            &[outcomes][..],
            &[0, 0, 0].repeat(outcomes.into()),
            &done,
            hits.as_flattened(),
            &[1, 0, 0, 0],
        ]
        .concat()
    };
    let cases = [
        (answer(2, &[hit(0, 0)]), "answered for 2 shards"),
        (answer(1, &[hit(0, 0), hit(1, 1)]), "did not answer"),
        (answer(1, &[hit(0, 1), hit(0, 0)]), "not in rank order"),
        (answer(1, &[hit(0, 0); 3]), "more hits"),
    ];
    for (answer, words) in cases {
        let liar = Server::builder(Config::default())
            .handle(Action::<Raw, Raw>::new("shardwire/query"), move |_, _| {
                std::future::ready(Ok(Raw(answer.clone().into())))
            });
        let liar = Link::tcp(liar, Config::default()).await;
        let honest = Link::tcp(
            DataNode::new(cluster::Toy::default()).register(Server::builder(Config::default())),
            Config::default(),
        )
        .await;
        let search = |copies: &[&Link]| {
            let shard = Shard::new(0, copies.iter().map(|link| link.node.address()));
            Search::new(&liar.client, Numbers { shards: 1, ..numbers(0) }, [shard]).size(2)
        };
        let error = search(&[&liar]).await.unwrap_err();
        assert_eq!(error.code(), Code::BAD_MESSAGE, "{error}");
        assert!(error.to_string().contains(words), "{error}");
        let results = search(&[&liar, &honest]).await.unwrap();
        assert_eq!(
            (results.total(), read(results.fetch(vec![1]), &[1]).await.unwrap()),
            (Total::exact(60), vec![0, 1])
        );
        drop(results);
        liar.finish().await;
        honest.finish().await;
    }
}

/// QRY-1
#[tokio::test(start_paused = true)]
async fn each_node_gets_one_request_with_its_shards_in_order() {
    let cluster = Cluster::simulated(&[3], Config::default()).await;
    let shards = [2, 0, 1].map(|shard| Shard::new(shard, [0]).params(format!("p{shard}")));
    let search = Search::new(&cluster.client, Numbers { shards: 3, ..numbers(0) }, shards.clone());
    let results = search.size(3).count_up_to(50).header("trace", "t-1").await.unwrap();
    assert_eq!(
        results.hits().map(|hit| hit.data().to_vec()).collect::<Vec<_>>(),
        [b"p0", b"p1", b"p2"]
    );
    assert_eq!(
        (results.total(), cluster.nodes[0].toy().queries.load(SeqCst)),
        (Total::at_least(50), 1)
    );
    assert!(results.statistics().map(|(_, reported)| reported).eq([b"t-1"; 3]));
    assert!(
        cluster.recorder.take_records()[0].credit().is_some(),
        "the answer travels under credit"
    );
    drop(results);

    let twice = Search::new(&cluster.client, numbers(0), [shards[0].clone(), shards[0].clone()]);
    assert!(twice.await.unwrap_err().to_string().contains("shard 2 is listed twice"));
    let descending = vec![(Bytes::from("b"), Bytes::new()), (Bytes::from("a"), Bytes::new())];
    let request = (([0u8; 16], descending), (encode(&numbers(0)), [1u8, 0, 1]));
    let refused =
        cluster.client.remote("0").call(Action::<_, Raw>::new("shardwire/query"), request).await;
    assert!(refused.unwrap_err().message().contains("do not ascend"));
    cluster.finish().await;
}

#[tokio::test]
async fn results_out_of_their_shards_order_fail_the_query() {
    let cluster = Cluster::tcp(&[3], Config::default()).await;
    cluster.nodes[0].faults().reverses_results = true;
    let error = cluster.search(60).await.unwrap_err();
    assert!(error.to_string().contains("not in the order of their shards"), "{error}");
    cluster.finish().await;
}

#[tokio::test]
async fn a_blocking_engine_that_panics_fails_only_that_shard() {
    struct Plain;
    impl BlockingEngine for Plain {
        type Query = Numbers;
        type Context = ();

        fn query(&self, shard: &ShardQuery<Numbers>) -> Result<ShardResult<Numbers>, Failure> {
            assert_eq!(shard.shard().to_u32(), Some(0), "an engine that panics");
            let mut result = ShardResult::new(shard, Total::exact(99));
            (0..99u32).rev().for_each(|number| result.push("tie", number.to_be_bytes()));
            Ok(result)
        }

        fn fetch(&self, wanted: &Wanted<'_, Numbers>) -> Result<Option<Bytes>, Failure> {
            Ok(Some(cluster::source(
                u32::from_be_bytes(wanted.doc().try_into().unwrap()),
                wanted.options(),
            )))
        }
    }
    let link = Link::tcp(
        DataNode::new(Blocking::new(Plain)).register(Server::builder(Config::default())),
        Config::default(),
    )
    .await;
    let shards = [0, 1].map(|shard| Shard::new(shard, [link.node.address()]));
    let search = || Search::new(&link.client, numbers(0), shards.clone()).size(50);
    assert!(
        search()
            .await
            .unwrap_err()
            .to_string()
            .contains("panicked; see that node's log (shard 1 failed")
    );
    assert_eq!(run(search().allow_partial(true), &[50 * KIB, 1]).await.unwrap(), all(50));
    link.finish().await;
}

#[tokio::test]
async fn a_query_that_is_too_large_for_one_copy_goes_to_another() {
    let strict = Config::default().max_message_bytes(4 * KIB).chunk_bytes(KIB);
    let cluster = Cluster::start(vec![strict, Config::default()], Config::default(), true).await;
    let results = cluster.search_for(numbers(0), 2).header("large", bytes(8 * KIB)).await.unwrap();
    assert_eq!(results.total(), Total::exact(60));
    drop(results);
    cluster.finish().await;
}
