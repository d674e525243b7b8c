//! Shutting down in an orderly way, and upgrading one node at a time.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use shardwire::frame::{Frame, Kind};
use shardwire::search::{DataNode, Search, Shard};
use shardwire::{Action, Client, Code, Config, Server};
use tokio::io::AsyncWriteExt;

use crate::support::cluster::{Cluster, Numbers, Toy, all, pinned, read, run};
use crate::support::script::{encode, hello, opening};
use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(30);

#[tokio::test(flavor = "multi_thread")]
async fn during_a_drain_each_call_finishes_or_is_marked_as_never_run() {
    const NOTE: Action<(usize, shardwire::Bytes), ()> = Action::new("note");
    for round in 0..20 {
        let ran = Arc::new(Mutex::new(BTreeSet::new()));
        let noted = ran.clone();
        let server = Server::builder(Config::default()).handle(NOTE, move |(id, _), _| {
            assert!(noted.lock().unwrap().insert(id), "call {id} ran twice");
            async {
                tokio::task::yield_now().await;
                Ok(())
            }
        });
        let link = Link::tcp(server, Config::default()).await;
        let callers = [0, 1, 2, 3, 4, 5, 6, 7].map(|caller| {
            let node = link.node.clone();
            tokio::spawn(async move {
                let mut finished = Vec::new();
                for id in (caller..).step_by(8) {
                    match node.call(NOTE, (id, bytes(caller * 60 * KIB))).await {
                        Ok(_) => finished.push(id),
                        Err(failure) if failure.never_ran() => break,
                        Err(failure) => panic!("{failure:?}"),
                    }
                }
                finished
            })
        });
        until("calls are under way", || ran.lock().unwrap().len() > round).await;
        assert!(link.server.drain(PATIENCE).await);
        let finished: BTreeSet<_> =
            join_all(callers).await.into_iter().flat_map(Result::unwrap).collect();
        assert_eq!(finished, *ran.lock().unwrap());
        link.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_lets_a_stream_finish_and_cuts_what_outlasts_its_patience() {
    let (server, mut events) = hanging(service(Config::default()));
    let link = Link::simulated(server, Config::default());
    let stream = link.node.stream(CHUNKS, vec![MIB; 5]).await.unwrap();
    let hung = tokio::spawn(link.node.call(HANG, ()).into_future());
    events.recv().await;
    let (all_finished, count) = tokio::join!(link.server.drain(PATIENCE), stream.reply());
    assert_eq!((all_finished, *count.unwrap(), events.recv().await), (false, 5, Some("dropped")));
    assert!(!hung.await.unwrap().unwrap_err().never_ran());
    drop(events);
    link.finish().await;
}

/// CTX-5
#[tokio::test(start_paused = true)]
async fn a_search_that_is_between_query_and_fetch_outlives_the_start_of_a_drain() {
    let cluster = Cluster::simulated(&[3, 3], Config::default()).await;
    let query = Numbers { documents: 40, ..Numbers::default() };
    let results = cluster.search_for(query.clone(), 2).await.unwrap();
    let server = cluster.nodes[0].server.clone();
    let draining = tokio::spawn(async move { server.drain(PATIENCE).await });
    settle().await;

    assert_eq!(run(cluster.search_for(query, 2), &[100]).await.unwrap(), all(40));
    assert_eq!(cluster.search(40).await.unwrap_err().code(), Code::DRAINING);
    assert_eq!(cluster.nodes[0].toy().queries.load(SeqCst), 1);
    assert_eq!(read(results.fetch(vec![100]), &[100]).await.unwrap(), all(40));
    assert!(!draining.is_finished());
    drop(results);
    assert!(draining.await.unwrap());
    cluster.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_search_fails_while_each_node_in_turn_is_upgraded() {
    let start = async |address: &str, version| {
        let node = DataNode::new(Toy::default());
        let server = node.register(Server::builder(pinned(version))).build().unwrap();
        let address = server.listen(address).await.unwrap().to_string();
        (node, server, address)
    };
    let mut nodes = join_all([(); 3].map(|()| start("127.0.0.1:0", 1))).await;
    let client = Client::new(Config::default()).unwrap();
    let shards: Vec<_> = (0..6)
        .map(|shard| Shard::new(shard as u32, [0, 1].map(|copy| &nodes[(shard + copy) % 3].2)))
        .collect();
    let (searches, stop) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let load = [(); 4].map(|()| {
        let (client, shards, searches, stop) =
            (client.clone(), shards.clone(), searches.clone(), stop.clone());
        tokio::spawn(async move {
            while !stop.load(SeqCst) {
                let query = Numbers { documents: 60, shards: 6, ..Numbers::default() };
                let search = Search::new(&client, query, shards.clone()).size(60);
                assert_eq!(run(search, &[20 * KIB]).await.unwrap(), all(60));
                searches.fetch_add(1, SeqCst);
            }
        })
    });
    let more_searches = async || {
        let before = searches.load(SeqCst);
        until("searches go on", || searches.load(SeqCst) > before + 8).await;
    };
    for version in [2, 3] {
        for node in &mut nodes {
            more_searches().await;
            assert!(node.1.drain(PATIENCE).await);
            assert_eq!(node.0.open_contexts(), 0);
            more_searches().await;
            *node = start(&node.2, version).await;
        }
    }
    let speaks_3 = |address| {
        client.remote(address).versions().is_some_and(|versions| versions.transport().get() == 3)
    };
    until("every node is in use again", || nodes.iter().all(|(.., address)| speaks_3(address)))
        .await;
    stop.store(true, SeqCst);
    join_all(load).await.into_iter().for_each(Result::unwrap);
    client.close().await;
    for (node, server, _) in nodes {
        assert_idle(&server).await;
        assert_eq!(node.open_contexts(), 0);
    }
}

#[tokio::test]
async fn a_server_that_has_stopped_does_not_pretend_to_listen() {
    let server = service(Config::default()).build().unwrap();
    server.abort().await;
    let error = server.listen("127.0.0.1:0").await.unwrap_err();
    assert!(error.to_string().contains("build a new one"), "{error}");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn replies_that_came_before_the_peer_closed_are_read_although_a_write_fails() {
    let (near, mut far) = tokio::net::UnixStream::pair().unwrap();
    let near = Mutex::new(Some(near));
    let dial = move |_| std::future::ready(Ok(near.lock().unwrap().take().unwrap()));
    let client = Client::builder(Config::default()).dialer(dial).build().unwrap();
    let node = client.remote("far");
    far.write_all(&opening([hello()])).await.unwrap();
    let calls = tokio::spawn(join_all((0..100).map(|_| node.call(BYTES, KIB).into_future())));
    until("the requests are written", || client.stats().sent_bytes_total > 100 * 32).await;

    // The runtime does not look at its sockets between here and the next call's write.
    let replies = (1..=100).map(|call| Frame::new(Kind::Reply, call, encode(&bytes(KIB))));
    std::io::Write::write_all(&mut far.into_std().unwrap(), &opening(replies)[8..]).unwrap();
    assert_eq!(node.call(BYTES, 1).await.unwrap_err().code(), Code::CONNECTION_LOST);
    assert!(calls.await.unwrap().iter().all(Result::is_ok));
}
