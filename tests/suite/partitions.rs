//! Whole searches on a simulated network, with partitions and restarts.

use std::time::Duration;

use shardwire::search::{DataNode, Search, Shard};
use shardwire::testing::{Network, Shape};
use shardwire::{Config, Server};
use tokio::time::{Instant, sleep};

use crate::support::KIB;
use crate::support::cluster::{Numbers, Toy, all, pinned, run};

const NODES: [&str; 3] = ["a", "b", "c"];
const FAULTS_END: Duration = Duration::from_secs(90);

#[tokio::test(start_paused = true)]
async fn searches_are_right_or_fail_through_partitions_and_restarts_and_nothing_leaks() {
    let (mut right, mut failed) = (0, 0);
    for seed in 0..12 {
        println!("seed {seed}");
        let counts = simulate(seed).await;
        (right, failed) = (right + counts.0, failed + counts.1);
    }
    assert!(right > 100, "only {right} were right");
    assert!(failed > 0, "the faults never struck");
}

async fn simulate(seed: u64) -> (usize, usize) {
    let network = Network::new(Shape::default().delay(Duration::from_millis(30)));
    let start = async |index: usize| {
        let node = DataNode::new(Toy::default());
        let server = node.register(Server::builder(pinned(index as u32 + 1))).build().unwrap();
        network.node(NODES[index]).restart(&server).await;
        (node, server)
    };
    let mut nodes = vec![start(0).await, start(1).await, start(2).await];
    let client = network.node("coordinator").client(Config::default()).build().unwrap();
    let search = || {
        let shards = (0..6)
            .map(|shard| Shard::new(shard as u32, [NODES[shard % 3], NODES[(shard + 1) % 3]]));
        let query = Numbers { documents: 60, shards: 6, ..Numbers::default() };
        run(Search::new(&client, query, shards).size(60), &[12 * KIB])
    };
    let links = |node| [network.link("coordinator", node), network.link(node, "coordinator")];
    let heal = |node| {
        links(node).iter().for_each(|link| link.resume());
        network.node(node).thaw();
    };

    let started = Instant::now();
    let searching = async {
        let (mut right, mut failed) = (0, 0);
        while started.elapsed() < FAULTS_END + Duration::from_secs(30) {
            match search().await {
                Ok(numbers) => {
                    assert_eq!(numbers, all(60));
                    right += 1;
                }
                Err(_) => failed += 1,
            }
            sleep(Duration::from_millis(500)).await;
        }
        (right, failed)
    };
    let faults = async {
        let mut random = fastrand::Rng::with_seed(seed);
        while started.elapsed() < FAULTS_END {
            sleep(Duration::from_millis(random.u64(..6000))).await;
            let index = random.usize(..NODES.len());
            match random.u8(..10) {
                0 => links(NODES[index]).iter().for_each(|link| link.stall()),
                1 => network.node(NODES[index]).freeze(),
                2 => nodes.push(start(index).await),
                _ => heal(NODES[index]),
            }
        }
        NODES.into_iter().for_each(heal);
    };
    let (counts, ()) = tokio::join!(searching, faults);

    assert_eq!(search().await.unwrap(), all(60), "the network has healed");
    client.close().await;
    sleep(Duration::from_secs(60)).await;
    assert_eq!(client.budget().used(), 0);
    for (node, server) in nodes {
        assert_eq!((node.open_contexts(), server.budget().used()), (0, 0));
    }
    counts
}
