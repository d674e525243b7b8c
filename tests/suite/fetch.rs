//! The fetch phase: its shape on the wire, and what interrupts it.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use shardwire::frame::Kind;
use shardwire::search::{
    Blocking, BlockingEngine, DataNode, Search, SearchError, Shard, ShardQuery, ShardResult, Total,
    Wanted,
};
use shardwire::{Bytes, Code, Config, Failure, Server};

use crate::support::cluster::{Cluster, Numbers, all, number, pinned, read, run};
use crate::support::*;

/// FET-2
#[tokio::test(start_paused = true)]
async fn a_result_that_fits_one_chunk_is_one_request_and_one_reply() {
    let cluster = Cluster::simulated(&[3], Config::default()).await;
    let results = cluster.search(100).await.unwrap();
    assert_eq!(cluster.recorder.take_kinds(), [Kind::Request, Kind::Reply]);
    assert_eq!(read(results.fetch(vec![KIB]), &[KIB]).await.unwrap(), all(100));
    assert_eq!(cluster.recorder.take_kinds(), [Kind::Request, Kind::Reply]);
    drop(results);
    cluster.finish().await;
}

/// FET-1, FET-2
#[tokio::test(start_paused = true)]
async fn a_larger_result_is_start_hits_and_final_and_a_large_hit_travels_alone() {
    let cluster = Cluster::simulated(&[3], Config::default().chunk_bytes(10_000)).await;
    let sizes = [4000, 4000, 4000, 50_000, 10, 10];
    assert_eq!(run(cluster.search(6), &sizes).await.unwrap(), all(6));
    let records = cluster.recorder.take_records();
    let parts: Vec<_> = records
        .iter()
        .filter_map(|record| Some((record.fetch_part()?, record.bytes() / 1000)))
        .collect();
    assert_eq!(parts, [("START", 8), ("HITS", 4), ("HITS", 50), ("FINAL", 0)]);
    cluster.finish().await;
}

/// CRED-6
#[tokio::test(start_paused = true)]
async fn a_slow_consumer_has_no_more_in_flight_than_the_window_or_one_message() {
    for hit_bytes in [20 * KIB, 700 * KIB] {
        let cluster = Cluster::simulated(
            &[3],
            Config::default().chunk_bytes(32 * KIB).window_bytes(256 * KIB),
        )
        .await;
        let mut fetch = cluster.search(40).await.unwrap().fetch(vec![hit_bytes]);
        let received = || cluster.answers_of_first_node().carried_bytes() as usize;
        let (before, mut most) = (received(), 0);
        for read in 1..=40 {
            fetch.next().await.unwrap().unwrap();
            settle().await;
            most = most.max(received() - before - read * hit_bytes);
        }
        assert!(most <= (256 * KIB).max(hit_bytes), "{most}");
        assert!(hit_bytes > 256 * KIB || most > 128 * KIB, "the window is used");
        drop(fetch);
        cluster.finish().await;
    }
}

/// FET-4
#[tokio::test]
async fn an_engine_that_fails_in_mid_fetch_stops_and_the_coordinator_hears_why() {
    for version in [1, 3] {
        let cluster = Cluster::tcp(&[version], Config::default()).await;
        cluster.nodes[0].faults().failing_document = Some(801);
        let mut outcomes: Vec<_> = cluster
            .search(5000)
            .await
            .unwrap()
            .fetch(vec![KIB])
            .map_ok(|hit| number(&hit))
            .collect()
            .await;
        let Some(Err(SearchError::Fetch { failure, .. })) = outcomes.pop() else { panic!() };
        assert_eq!(
            (failure.message(), failure.detail("shard")),
            ("shard 1: the disk is gone", Some("1"))
        );
        assert!(outcomes.len() > 500);
        assert!((0..).zip(outcomes).all(|(due, number)| number.unwrap() == due));
        assert!(cluster.nodes[0].toy().documents_read.load(SeqCst) < 1400);
        cluster.finish().await;
    }
}

/// FET-6
#[tokio::test(start_paused = true)]
async fn after_a_cut_or_a_flipped_bit_the_fetch_goes_on_from_the_next_hit() {
    for version in [2, 3] {
        let places = [(true, 13), (true, 700_001), (true, 1_400_000), (false, 50), (false, 900)];
        for (is_cut, (in_answers, at)) in
            [true, false].into_iter().flat_map(|is_cut| places.map(|place| (is_cut, place)))
        {
            let cluster = Cluster::simulated(&[version; 2], Config::default()).await;
            let results = cluster.search(300).await.unwrap();
            let link = match in_answers {
                true => cluster.answers_of_first_node(),
                false => cluster.requests_to_first_node(),
            };
            if is_cut {
                link.cut_after(at)
            } else {
                link.corrupt_after(at, 3)
            }
            assert_eq!(read(results.fetch(vec![10_000]), &[10_000]).await.unwrap(), all(300));
            assert!(!link.has_fault_ahead(), "byte {at} was never sent");
            drop(results);
            cluster.finish().await;
        }
    }
}

/// FET-5
#[tokio::test(start_paused = true)]
async fn a_fetch_with_a_context_dials_a_bounded_number_of_times_and_never_another_copy() {
    let cluster = Cluster::simulated(&[3, 3], Config::default()).await;
    let results =
        cluster.search_for(Numbers { documents: 8, ..Numbers::default() }, 2).await.unwrap();
    cluster.nodes[0].server.abort().await;
    let error = read(results.fetch(vec![1]), &[1]).await.unwrap_err();
    assert!(matches!(&error, SearchError::Fetch { node, .. } if node == "0"), "{error}");
    assert!((2 + 5..=2 + 6).contains(&cluster.network.connections_total()));

    // The other node's contexts go behind the search's back.
    let search = cluster.recorder.take_records()[1].fields()["body"]["search"]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let id: [u8; 16] = hex::decode(search).unwrap().try_into().unwrap();
    cluster
        .client
        .remote("1")
        .call(shardwire::Action::<_, ()>::new("shardwire/release"), id)
        .await
        .unwrap();
    assert_eq!(
        read(results.fetch_only([2], vec![1]), &[1]).await.unwrap_err().code(),
        Code::CONTEXT_LOST
    );
    drop(results);
    tokio::time::sleep(Duration::from_secs(31)).await;
    cluster.finish().await;
}

/// FET-6
#[tokio::test]
async fn without_a_context_another_copy_serves_the_fetch_and_reports_what_is_gone() {
    for read_first in [0, 20] {
        let cluster = Cluster::tcp(&[3, 1, 3], Config::default()).await;
        cluster.nodes.iter().for_each(|node| node.faults().keeps_no_context = true);
        cluster.nodes[1].faults().deleted_document = Some(294);
        let mut fetch = cluster
            .search_for(Numbers { documents: 300, ..Numbers::default() }, 2)
            .await
            .unwrap()
            .fetch(vec![100 * KIB]);
        for due in 0..300 {
            if due == read_first {
                cluster.nodes[0].server.abort().await;
            }
            let fetched = fetch.next().await.unwrap().unwrap();
            let source = (due != 294).then(|| cluster::source(due, &[100 * KIB]));
            assert_eq!(number(&fetched), due, "hit {due}");
            assert_eq!(fetched.source_bytes(), source, "hit {due}");
        }
        drop(fetch);
        cluster.finish().await;
    }
}

#[tokio::test]
async fn any_of_the_hits_can_be_fetched_in_any_order_and_more_than_once() {
    let cluster = Cluster::tcp(&[1, 3], Config::default()).await;
    let results = cluster.search(50).header("trace", "t-2").await.unwrap();
    assert_eq!(
        read(results.fetch_only([49, 3, 3, 0, 22], vec![9]), &[9]).await.unwrap(),
        [49, 3, 3, 0, 22]
    );
    assert_eq!(read(results.fetch_only([], vec![9]), &[9]).await.unwrap(), [0; 0]);
    let mut fetch = results.fetch(vec![9]);
    while fetch.try_next().await.unwrap().is_some() {}
    assert!(fetch.statistics().eq([("0", &b"t-2"[..]), ("1", b"t-2")]));
    assert!(results.fetch(vec![9]).collect().await.unwrap().iter().map(number).eq(0..50));
    drop((results, fetch));
    cluster.finish().await;
}

#[tokio::test]
async fn a_list_of_ids_that_a_node_could_never_admit_goes_in_parts() {
    let small_node =
        pinned(3).budget(shardwire::breaker::Breaker::new(512 * KIB)).max_frame_bytes(64 * KIB);
    let cluster = Cluster::start(vec![small_node], Config::default(), true).await;
    assert_eq!(run(cluster.search(100_000), &[1]).await.unwrap(), all(100_000));
    assert_eq!(cluster.nodes[0].server.stats().budgets[0].trips, 1);
    assert_eq!(run(cluster.search(50).max_request_bytes(20), &[1]).await.unwrap(), all(50));
    cluster.finish().await;
}

/// FET-7
#[tokio::test(start_paused = true)]
async fn a_page_that_is_refused_for_now_is_asked_for_again() {
    let cluster = Cluster::simulated(&[2], with_budget(4 * MIB)).await;
    let fetch = cluster.search(3).await.unwrap().fetch(vec![2 * MIB]);
    let in_the_way = cluster.client.budget().try_reserve(3 * MIB).unwrap();
    let make_room = async {
        tokio::time::sleep(Duration::from_secs(3)).await;
        drop(in_the_way);
    };
    assert_eq!(tokio::join!(read(fetch, &[2 * MIB]), make_room).0.unwrap(), all(3));
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_gives_up_and_comes_back_late_is_not_timed_out() {
    let cluster = Cluster::simulated(&[3], Config::default()).await;
    let mut fetch = cluster.search(3).await.unwrap().fetch(vec![MIB]);
    assert!(futures_util::FutureExt::now_or_never(fetch.next()).is_none());
    tokio::time::sleep(Duration::from_secs(200)).await;
    assert_eq!(read(fetch, &[MIB]).await.unwrap(), all(3));
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_fetch_that_began_in_a_crowd_gets_whole_chunks_once_the_crowd_has_gone() {
    let cluster = Cluster::simulated(&[3, 3], with_budget(16 * MIB)).await;
    let results = cluster.search(3000).await.unwrap();
    let mut crowd = Vec::new();
    for _ in 0..40 {
        crowd.push(results.fetch_only([0, 2], vec![10]));
        crowd.last_mut().unwrap().next().await.unwrap().unwrap();
    }
    let chunk_sizes = || {
        let records = cluster.recorder.take_records().into_iter();
        Vec::from_iter(records.filter_map(|record| record.fetch_part().map(|_| record.bytes())))
    };
    let mut fetch = results.fetch(vec![KIB]);
    assert_eq!(number(&fetch.next().await.unwrap().unwrap()), 0);
    assert!(chunk_sizes().iter().all(|&bytes| bytes < 8 * KIB));

    drop(crowd);
    assert_eq!(read(fetch, &[KIB]).await.unwrap(), all(3000)[1..]);
    let later = chunk_sizes();
    assert!(later.len() < 40, "{later:?}");
    assert!(later.iter().any(|&bytes| bytes > 250 * KIB), "{later:?}");
    drop(results);
    cluster.finish().await;
}

#[tokio::test]
async fn an_engine_that_gives_no_documents_or_too_many_fails_the_fetch() {
    for (given, is_right) in [(0, false), (1, true), (2, false)] {
        let cluster = Cluster::tcp(&[3], Config::default()).await;
        cluster.nodes[0].faults().gone_in_each_window = Some(given);
        let fetched = cluster.search(1).await.unwrap().fetch(vec![KIB]).collect().await;
        match fetched {
            Ok(hits) => {
                assert!(is_right);
                assert!(hits[0].source().is_none());
            }
            Err(error) => {
                assert!(!is_right, "{error}");
                assert!(error.to_string().contains("for a window of 1"), "{error}");
            }
        }
        cluster.finish().await;
    }
}

#[tokio::test]
async fn ids_of_any_length_reach_the_engine_with_their_shard_however_many_shards_a_node_has() {
    struct Echo;

    impl BlockingEngine for Echo {
        type Query = Numbers;
        type Context = ();

        fn query(&self, shard: &ShardQuery<Numbers>) -> Result<ShardResult<Numbers>, Failure> {
            let mut result = ShardResult::new(shard, Total::exact(2));
            result.push([0], bytes(shard.shard().to_u32().unwrap() as usize));
            result.push([1], bytes(3));
            Ok(result)
        }

        fn fetch(&self, wanted: &Wanted<'_, Numbers>) -> Result<Option<Bytes>, Failure> {
            Ok(Some([wanted.shard().as_bytes(), wanted.doc()].concat().into()))
        }
    }

    let server = DataNode::new(Blocking::new(Echo)).register(Server::builder(Config::default()));
    let link = Link::simulated(server, Config::default());
    let shards = (0..300).map(|shard| Shard::new(shard, ["server"]));
    let results = Search::new(&link.client, Numbers::default(), shards).size(600).await.unwrap();
    let all = results.fetch(Vec::new()).collect().await.unwrap();
    assert_eq!(all.len(), 600);
    for fetched in all.iter() {
        let hit = fetched.hit();
        assert_eq!(fetched.source().unwrap(), [hit.shard().as_bytes(), hit.doc()].concat());
    }
    drop((all, results));
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_asked_for_tiny_chunks_does_not_build_thousands_at_once() {
    let cluster =
        Cluster::simulated(&[3], Config::default().chunk_bytes(16).window_bytes(KIB)).await;
    let mut fetch = cluster.search(5000).await.unwrap().fetch(vec![0]);
    for _ in 0..20 {
        fetch.next().await.unwrap().unwrap();
    }
    assert!(cluster.nodes[0].toy().documents_read.load(SeqCst) < 100);
    drop(fetch);
    cluster.finish().await;
}
