//! A fetch whose ids go to the node as they are needed, and one that is read in batches.

use std::sync::atomic::Ordering::SeqCst;

use futures_util::TryStreamExt;
use shardwire::frame::Kind;
use shardwire::wire::Raw;
use shardwire::{Code, DuplexAction};

use crate::support::cluster::{Cluster, all, pinned, read, source};
use crate::support::*;

/// FET-8
#[tokio::test(start_paused = true)]
async fn a_node_holds_few_ids_for_a_reader_that_has_paused() {
    let mut held = Vec::new();
    for version in [4, 5] {
        let config = pinned(version).chunk_bytes(16 * KIB).window_bytes(64 * KIB);
        let cluster = Cluster::simulated(&[5], config).await;
        let mut fetch = cluster.search(200_000).await.unwrap().fetch(vec![20]);
        cluster.recorder.take_records();
        fetch.try_next().await.unwrap();
        settle().await;
        // No part of the ids is made before its time, to then wait for credit in the send budget.
        let records = cluster.recorder.take_records();
        let ids =
            records.iter().filter(|it| it.kind() == Some(Kind::Chunk) && it.fetch_part().is_none());
        assert!(ids.map(|it| it.bytes()).sum::<usize>() < 100 * KIB);
        held.push(cluster.nodes[0].server.budget().used());
        assert!(cluster.nodes[0].toy().documents_read.load(SeqCst) < 20_000);
        assert_eq!(read(fetch, &[20]).await.unwrap(), all(200_000)[1..]);
        cluster.finish().await;
    }
    assert!(held[1] * 4 < held[0], "{held:?}");
}

/// FET-8
#[tokio::test(start_paused = true)]
async fn ids_that_do_not_add_up_to_their_announced_number_fail_the_fetch() {
    const FETCH: DuplexAction<Raw, Raw, Raw, Raw> = DuplexAction::new("shardwire/fetch-long");
    let cluster = Cluster::simulated(&[5], pinned(5)).await;
    cluster.nodes[0].faults().keeps_no_context = true;
    let ids =
        |count: u8| [vec![count, 6 * count], [0, 4, 0, 0, 0, 0].repeat(count.into())].concat();
    let shards_and_options = [1, 4, 0, 0, 0, 0, 0, 0, 2, 1, 9];
    let request = [&[0; 16][..], &shards_and_options, &ids(1), &[2]].concat();
    for (parts, is_right) in
        [(&[1, 1][..], true), (&[2], true), (&[1], false), (&[0, 2], false), (&[1, 2], false)]
    {
        let call = cluster.client.remote(0).duplex(FETCH, Raw(request.clone().into()));
        let (mut sink, answers) = call.await.unwrap();
        for &count in parts {
            sink.send(Raw(ids(count).into())).await.ok();
        }
        sink.end();
        let outcome = answers.reply().await.map(drop).map_err(|failure| failure.code());
        assert_eq!(outcome, if is_right { Ok(()) } else { Err(Code::BAD_MESSAGE) }, "{parts:?}");
    }
    cluster.finish().await;
}

#[tokio::test(start_paused = true)]
async fn batches_have_the_hits_of_the_stream_and_may_be_mixed_with_it() {
    let cluster = Cluster::simulated(&[5, 3, 1], pinned(5).chunk_bytes(16 * KIB)).await;
    let sizes = [0, 10, 900];
    let (mut fetch, mut next) = (cluster.search(9000).await.unwrap().fetch(sizes.into()), 0);
    while let Some(batch) = fetch.next_batch().await.unwrap() {
        for hit in batch.iter() {
            assert_eq!(
                (hit.hit().index(), hit.source()),
                (next, Some(&source(next as u32, &sizes)[..]))
            );
            next += 1;
        }
        if let Some(fetched) = fetch.try_next().await.unwrap() {
            assert_eq!(fetched.hit().index(), next);
            next += 1;
        }
    }
    assert_eq!(next, 9000);
    drop(fetch);
    cluster.finish().await;
}
