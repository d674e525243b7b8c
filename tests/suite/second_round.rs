//! Deep pages: what two rounds save, and what happens when the second fails.

use std::time::Duration;

use shardwire::search::SearchResults;
use shardwire::wire::Raw;
use shardwire::{Action, Code, Config, Server};

use crate::support::cluster::pinned;
use crate::support::shelf::{Book, ByValue, Library};
use crate::support::*;

/// Books rank by their ids. Each shard is on a node of its own.
fn library(count: u32, shard_of: impl Fn(u32) -> u32, delays: &[u64], config: Config) -> Library {
    let book = |id| Book { shard: shard_of(id), id, values: [Some(id.into()); 3], group: None };
    Library::open((0..count).map(book).collect(), (0..delays.len()).collect(), delays, config)
}

fn ids(results: &SearchResults<ByValue>) -> Vec<u32> {
    results.hits().map(|hit| u32::from_be_bytes(hit.doc().try_into().unwrap())).collect()
}

fn second_rounds(results: &SearchResults<ByValue>) -> Vec<&str> {
    results.attempts().iter().filter(|it| it.is_second_round()).map(|it| it.node()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_deep_page_of_eight_nodes_moves_under_a_quarter_of_the_bytes_in_one_round() {
    let mut moved = Vec::new();
    for version in [3, 5] {
        let library = library(48_000, |id| id % 8, &[0; 8], pinned(version));
        let results = library.search().skip(4990).await.unwrap();
        assert_eq!((ids(&results), second_rounds(&results)), ((4990..5000).collect(), vec![]));
        moved.push(library.recorder.take_records().iter().map(|it| it.bytes()).sum::<usize>());
        drop(results);
        library.finish().await;
    }
    assert!(moved[1] * 4 < moved[0], "{moved:?}");
}

/// RND-2
#[tokio::test(start_paused = true)]
async fn all_the_best_hits_on_one_node_take_two_rounds() {
    let library = library(8000, |id| (id / 1000 + 3) % 8, &[0; 8], Config::default());
    let results = library.search().skip(990).await.unwrap();
    assert_eq!(ids(&results), Vec::from_iter(990..1000));
    // The first round of the other two reached past the best thousand.
    assert_eq!(second_rounds(&results), ["3", "4", "5", "6", "7", "0"]);
    let records = library.recorder.take_records();
    let tapped = records.iter().filter(|it| it.fields().to_string().contains("held_back"));
    assert_eq!(tapped.count(), 8);
    drop(results);
    library.finish().await;
}

/// RND-4
#[tokio::test(start_paused = true)]
async fn a_node_is_queried_again_when_its_held_hits_have_made_way() {
    let mut library = library(4000, |id| id / 1000, &[0, 0, 0, 500], Config::default());
    let data = library.nodes[0].0.clone().max_held_hits_bytes(30_000);
    let server = data.register(Server::builder(Config::default())).build().unwrap();
    library.network.node("0").serve(&server);
    library.nodes[0] = (data, server);
    let deep = async || library.search().skip(990).await.unwrap();
    let mut requests = Vec::new();
    for results in futures_util::future::join_all([deep(), deep(), deep()]).await {
        assert_eq!(ids(&results), Vec::from_iter(990..1000));
        requests.push(results.attempts().len());
    }
    requests.sort_unstable();
    assert_eq!((requests[0], requests[2]), (4 + 3, 4 + 3 + 1));
    library.finish().await;
}

/// RND-4
#[tokio::test(start_paused = true)]
async fn a_node_that_dies_between_the_rounds_is_named_and_leaves_no_gap() {
    let library = library(4000, |id| id / 1000, &[0, 0, 0, 500], Config::default());
    let search = library.search().skip(990).allow_partial(true).into_future();
    let (results, ()) = tokio::join!(search, async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        library.network.node("0").crash().await;
    });
    let results = results.unwrap();
    assert_eq!((ids(&results), results.missing().len()), ((1990..2000).collect(), 1));
}

/// RND-3
#[tokio::test(start_paused = true)]
async fn a_second_round_that_does_not_go_on_from_the_first_is_not_merged() {
    let hit = |key: u8| [0, 1, key, 0, 0];
    let list = |hits: &[[u8; 5]]| {
        [&[hits.len() as u8, 5 * hits.len() as u8], hits.as_flattened()].concat()
    };
    let answer = [&[1, 0, 0, 0, 0, 99, 1, 0][..], &list(&[hit(5)]), &[0, 0, 2]].concat();
    for (more, is_right) in [
        (list(&[hit(6), hit(7)]), true),
        (list(&[hit(4), hit(7)]), false),
        (list(&[hit(6)]), false),
        (list(&[hit(6), hit(7), hit(8)]), false),
    ] {
        let replying =
            |bytes: Vec<u8>| move |_, _| std::future::ready(Ok(Raw(bytes.clone().into())));
        let liar = Server::builder(Config::default())
            .handle(Action::<Raw, Raw>::new("shardwire/query"), replying(answer.clone()))
            .handle(Action::<Raw, Raw>::new("shardwire/more-hits"), replying(more));
        let link = Link::simulated(liar, Config::default());
        let shard = shardwire::search::Shard::new(0, [link.node.address()]);
        let search = shardwire::search::Search::new(&link.client, ByValue {}, [shard]);
        let outcome = search.two_rounds_from(0).await.map(|it| it.hits().len());
        let expected = if is_right { Ok(3) } else { Err(Code::BAD_MESSAGE) };
        assert_eq!(outcome.map_err(|error| error.code()), expected);
    }
}
