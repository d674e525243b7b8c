//! A second round that fails or is slow costs no more than its own shards.

use shardwire::breaker::Breaker;
use shardwire::search::{DataNode, Router, Search, SearchResults, Shard};
use shardwire::testing::Shape;
use shardwire::{Code, Config, Server};
use tokio::time::{Instant, sleep};

use crate::support::cluster::{Cluster, Numbers};
use crate::support::counting::*;
use crate::support::{KIB, MIB};

const EIGHT: [&str; 8] = ["0", "1", "2", "3", "4", "5", "6", "7"];

fn one_copy_each() -> Vec<&'static [&'static str]> {
    EIGHT.iter().map(std::slice::from_ref).collect()
}

/// The nodes that were sent a query, in order.
fn queried(results: &SearchResults<All>) -> Vec<&str> {
    results.attempts().iter().filter(|it| !it.is_second_round()).map(|it| it.node()).collect()
}

/// FET-6
#[tokio::test(start_paused = true)]
async fn a_fetch_avoids_a_copy_that_failed_the_shard_before_a_second_round_failed() {
    let mut nodes = Nodes::new();
    let without_contexts = |engine| Counting { keeps_no_context: true, ..engine };
    nodes.add("bad", without_contexts(holding([])));
    nodes.add("good", without_contexts(holding([(0, 990..995)])));
    nodes.add("slow", holding([(2, 0..0)]).taking(1.0));
    let restarted = without_contexts(holding([(1, 0..990)]));
    nodes.add("restarts", restarted.clone());
    let search = nodes.search(&[&["bad", "good"], &["restarts"], &["slow"]]);
    let search = search.router(&Router::new().backup_share(0.0)).skip(990);
    let results = struck(search, 0.5, nodes.restart("restarts", restarted)).await;
    assert_eq!(ids(&results), Vec::from_iter(990..995));
    assert!(results.attempts().iter().any(|it| it.failed_shards().count() == 1));

    nodes.network.node("good").crash().await;
    results.fetch(()).collect().await.expect_err("only the bad copy is left");
}

/// RND-4
#[tokio::test(start_paused = true)]
async fn a_node_that_dies_early_in_a_deep_page_does_not_cost_a_slow_node_its_answer() {
    for (is_partial, is_frozen) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut nodes = Nodes::new();
        nodes.add("dies", holding([(0, 0..995)]));
        nodes.add("copy", holding([(0, 0..995)]));
        nodes.add("slow", holding([(1, 995..2000)]).taking(50.0));
        let search = nodes.search(&[&["dies", "copy"], &["slow"]]).skip(990);
        let node = nodes.network.node("dies");
        let fault = async { if is_frozen { node.freeze() } else { node.crash().await } };
        let results = struck(search.allow_partial(is_partial), 1.0, fault).await;
        assert_eq!(ids(&results), Vec::from_iter(990..1000));
        assert_eq!(results.total().value(), 2000);
        assert_eq!(queried(&results), ["dies", "slow", "copy"]);
    }
}

/// The frozen node's first hits make those of "last" look needless, until the deadline.
#[tokio::test(start_paused = true)]
async fn a_partial_deep_page_is_exact_without_a_node_that_freezes_between_the_rounds() {
    let mut nodes = Nodes::new();
    nodes.add("frozen", holding([(0, 0..1000)]));
    nodes.add("last", holding([(1, 1000..2000)]));
    nodes.add("slow", holding([(2, 0..0)]).taking(1.0));
    let search = nodes.search(&[&["frozen"], &["last"], &["slow"]]).skip(990).size(10);
    let search = search.allow_partial(true).timeout(secs(6.0));
    let results = struck(search, 0.5, async { nodes.network.node("frozen").freeze() }).await;
    assert_eq!(ids(&results), Vec::from_iter(1990..2000));
    assert_eq!(results.total().value(), 1000);
    assert_eq!(results.missing().len(), 1);
}

/// RND-4. The second round of "other" counts on hits that the copy of "dies" does not have.
#[tokio::test(start_paused = true)]
async fn hits_that_a_node_has_dropped_are_never_passed_over() {
    let mut nodes = Nodes::new();
    nodes.add("dies", holding([(0, 0..1000)]));
    nodes.add("empty copy", holding([(0, 0..0)]));
    nodes.add("other", holding([(1, 1000..2000)]));
    nodes.add("slow", holding([(2, 0..0)]).taking(1.0));
    let search = nodes.search(&[&["dies", "empty copy"], &["other"], &["slow"]]).skip(990);
    let (outcome, ()) = tokio::join!(search.into_future(), async {
        sleep(secs(0.5)).await;
        nodes.network.node("dies").crash().await;
    });
    assert_eq!(outcome.unwrap_err().code(), Code::CONTEXT_LOST);
}

/// All the best hits are on one node, whose link needs 0.7 of the timeout for them.
#[tokio::test(start_paused = true)]
async fn a_second_round_that_is_still_arriving_is_not_given_up() {
    for (is_partial, has_copy) in [(false, false), (true, false), (false, true)] {
        let mut nodes = Nodes::new();
        for (shard, name) in (0..).zip(EIGHT) {
            nodes.add(name, holding([(shard, if shard == 0 { 0..40_000 } else { 0..0 })]));
        }
        nodes.add("copy", holding([(0, 0..40_000)]));
        let narrow = Shape::default().rate(640_000 / 7).buffer_bytes(8 * KIB);
        nodes.network.link("0", COORDINATOR).set_shape(narrow);
        nodes.network.link("copy", COORDINATOR).set_shape(narrow);
        let mut copies = one_copy_each();
        if has_copy {
            copies[0] = &["0", "copy"];
        }
        let search = nodes.search(&copies).skip(39_990).timeout(secs(10.0));
        let results = search.allow_partial(is_partial).await.unwrap();
        assert_eq!(ids(&results), Vec::from_iter(39_990..40_000));
    }
}

#[tokio::test(start_paused = true)]
async fn a_router_that_knows_only_first_rounds_lets_a_larger_second_arrive() {
    let mut nodes = Nodes::new();
    for (shard, name) in (0..).zip(EIGHT) {
        nodes.add(name, holding([(shard, shard * 8000..(shard + 1) * 8000)]));
        nodes.network.link(name, COORDINATOR).set_shape(Shape::default().rate(1_000_000));
    }
    let router = Router::new();
    for _ in 0..8 {
        let results = nodes.search(&one_copy_each()).skip(7990).router(&router).await.unwrap();
        assert_eq!(queried(&results), EIGHT);
    }
}

#[tokio::test(start_paused = true)]
async fn a_router_backs_up_a_second_round_early() {
    let mut nodes = Nodes::new();
    nodes.add("frozen", holding([(0, 0..1000)]));
    nodes.add("copy", holding([(0, 0..1000)]));
    nodes.add("slow", holding([(1, 0..0)]).taking(0.2));
    let router = Router::new().hedge_after(secs(0.5)).prefer(|address| address == "frozen");
    let search = nodes.search(&[&["frozen", "copy"], &["slow"]]).skip(990).router(&router);
    let started = Instant::now();
    let results = struck(search, 0.1, async { nodes.network.node("frozen").freeze() }).await;
    assert_eq!(ids(&results), Vec::from_iter(990..1000));
    assert!(started.elapsed() < secs(2.0), "{}", story(results.attempts()));
}

#[tokio::test(start_paused = true)]
async fn a_second_round_claims_room_only_for_what_it_sends() {
    let (mut nodes, sending) = (Nodes::new(), Breaker::new(64 * MIB));
    for (shard, name) in (0u32..).zip(EIGHT) {
        // Shard 0 has 15% of the documents.
        let shard_of = |doc: &u32| if doc % 20 < 3 { 0 } else { 1 + doc % 7 };
        let docs = (0..60_000).filter(|doc| shard_of(doc) == shard).collect();
        let engine = Counting { shards: [(shard.into(), docs)].into(), ..Counting::default() };
        let config = Config::default();
        let config = if shard == 0 { config.send_budget(sending.clone()) } else { config };
        nodes.add_on(name, DataNode::new(engine), Server::builder(config));
    }
    let results = nodes.search(&one_copy_each()).skip(7990).await.unwrap();
    assert!(results.attempts().iter().any(|it| it.is_second_round()));
    let sent = nodes.network.link("0", COORDINATOR).carried_bytes() as usize;
    assert!(sending.peak() < 2 * sent, "it claimed {} bytes, and sent {sent}", sending.peak());
}

/// Each shard has a bucket of its own, and the best hits are all in node 0's shards.
#[tokio::test(start_paused = true)]
async fn an_answer_with_a_large_aggregation_holds_nothing_back() {
    for (shards_per_node, holds_back) in [(300, true), (3000, false)] {
        let cluster = Cluster::simulated(&[5, 5, 5, 5], Config::default()).await;
        let shards = 4 * shards_per_node;
        let listed = (0..shards).map(|id| Shard::new(id, [id / shards_per_node]));
        let query = Numbers { documents: shards, shards, ..Numbers::default() };
        let search = Search::new(&cluster.client, query, listed).size(300);
        let results = search.await.unwrap();
        assert_eq!(results.attempts().iter().any(|it| it.is_second_round()), holds_back);
    }
}

/// RND-4
#[tokio::test(start_paused = true)]
async fn the_only_copy_is_asked_again_at_once_when_its_second_round_loses_its_connection() {
    let mut nodes = Nodes::new();
    nodes.add("only", holding([(0, 0..1000)]).taking(16.0));
    nodes.add("quick", holding([(1, 2000..2010)]));
    nodes.add("slow", holding([(2, 3000..3010)]).taking(45.0));
    let search = nodes.search(&[&["only"], &["quick"], &["slow"]]).skip(990);
    // The second round begins after 20 s.
    let results = struck(search, 19.0, async {
        let answers = nodes.network.link("only", COORDINATOR);
        answers.set_shape(Shape::default().delay(secs(0.5)));
        sleep(secs(1.3)).await;
        answers.cut();
    });
    assert_eq!(ids(&results.await), Vec::from_iter(990..1000));
}

/// RND-4
#[tokio::test(start_paused = true)]
async fn an_answer_is_kept_if_its_missing_hits_cannot_matter_and_no_copy_stands_in() {
    let mut nodes = Nodes::new();
    for (shard, name) in (0..6).zip(EIGHT) {
        nodes.add(name, holding([(shard, shard * 1000..(shard + 1) * 1000)]));
    }
    nodes.add("dies", holding([(6, 9000..10_000)]));
    nodes.add("recovering", holding([]).taking(0.02));
    nodes.add("slow", holding([(7, 0..0)]).taking(25.0));
    nodes.network.link("0", COORDINATOR).set_shape(Shape::default().delay(secs(0.05)));
    let copies = [&one_copy_each()[..6], &[&["dies", "recovering"], &["slow"]]].concat();
    let search = nodes.search(&copies).skip(990).allow_partial(true);
    let results = struck(search, 1.0, nodes.network.node("dies").crash()).await;
    assert_eq!(results.total().value(), 7000);
}

/// The hits that "dies" holds back do not matter, which is known before its copy has answered.
#[tokio::test(start_paused = true)]
async fn a_node_that_is_lost_between_the_rounds_is_not_fetched_from_if_another_query_can_stand_in()
{
    for has_copy in [true, false] {
        let (mut nodes, engine) = (Nodes::new(), holding([(1, 995..2000)]).taking(0.005));
        nodes.add("best", holding([(0, 0..995)]));
        nodes.add("dies", engine.clone());
        nodes.add("copy", engine.clone());
        nodes.add("slow", holding([(2, 0..0)]).taking(1.0));
        nodes.network.link("best", COORDINATOR).set_shape(Shape::default().delay(secs(0.002)));
        let copies: &[&str] = if has_copy { &["dies", "copy"] } else { &["dies"] };
        let search = nodes.search(&[&["best"], copies, &["slow"]]).skip(990);
        let results = match has_copy {
            true => struck(search, 0.5, nodes.network.node("dies").crash()).await,
            false => struck(search, 0.5, nodes.restart("dies", engine)).await,
        };
        assert_eq!(ids(&results), Vec::from_iter(990..1000));
        results.fetch(()).collect().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_partial_deep_page_does_not_wait_for_a_copy_that_is_known_to_be_down() {
    let mut nodes = Nodes::new();
    nodes.add("dies", holding([(0, 0..1000)]));
    nodes.add("down", holding([(0, 0..1000)]));
    nodes.add("slow", holding([(1, 5000..5010)]).taking(1.0));
    nodes.network.node("down").freeze();
    nodes.client.remote("down").connect().await.unwrap_err();
    sleep(secs(2.0)).await;
    let search = nodes.search(&[&["dies", "down"], &["slow"]]).allow_partial(true).skip(990);
    let started = Instant::now();
    let results = struck(search, 0.5, nodes.network.node("dies").crash()).await;
    assert!(started.elapsed() < secs(1.5), "{}", story(results.attempts()));
}

#[tokio::test(start_paused = true)]
async fn a_partial_deep_page_prefers_a_copy_of_one_shard_to_a_lost_nodes_answer_for_two() {
    let mut nodes = Nodes::new();
    nodes.add("best", holding([(0, 0..995)]));
    nodes.add("dies", holding([(1, 995..2000), (2, 9000..9001)]));
    nodes.add("copy", holding([(1, 995..2000)]));
    nodes.add("slow", holding([(3, 0..0), (4, 0..0), (5, 0..0)]).taking(1.0));
    let copies = [&[&["best"][..], &["dies", "copy"], &["dies"]][..], &[&["slow"][..]; 3]].concat();
    let search = nodes.search(&copies).skip(990).allow_partial(true);
    let results = struck(search, 0.5, nodes.network.node("dies").crash()).await;
    assert_eq!(ids(&results), Vec::from_iter(990..1000));
    assert_eq!(results.missing().len(), 1);
    results.fetch(()).collect().await.unwrap();
}
