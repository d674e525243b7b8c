//! Whole searches on a simulated network, with partitions and restarts.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use shardwire::search::{DataNode, Search, Shard};
use shardwire::{Client, Config, Server};
use turmoil::net::{TcpListener, TcpStream};

use crate::support::KIB;
use crate::support::cluster::{Numbers, Toy, all, pinned, run};

const NODES: [&str; 3] = ["a", "b", "c"];
const CALM: Duration = Duration::from_secs(90);

#[test]
fn searches_are_right_or_fail_through_partitions_and_restarts_and_nothing_leaks() {
    let (right, failed) =
        (0..12).map(simulate).fold((0, 0), |sum, run| (sum.0 + run.0, sum.1 + run.1));
    assert!(right > 100 && failed > 0, "{right} were right and {failed} failed");
}

fn simulate(seed: u64) -> (usize, usize) {
    println!("seed {seed}");
    let mut sim = turmoil::Builder::new()
        .rng_seed(seed)
        .tcp_capacity(4096)
        .tick_duration(Duration::from_millis(20))
        .simulation_duration(Duration::from_secs(600))
        .build();
    let nodes = Rc::new(RefCell::new([None, None, None]));
    for (index, name) in NODES.into_iter().enumerate() {
        let nodes = nodes.clone();
        sim.host(name, move || {
            let node = DataNode::new(Toy::default());
            let server = node.register(Server::builder(pinned(index as u32 + 1))).build().unwrap();
            nodes.borrow_mut()[index] = Some((node, server.clone()));
            async move {
                let listener = TcpListener::bind("0.0.0.0:7700").await?;
                loop {
                    let (stream, address) = listener.accept().await?;
                    server.accept(stream, address.to_string()).await;
                }
            }
        });
    }

    let counts = Rc::new(Cell::new((0, 0)));
    let counted = counts.clone();
    sim.client("coordinator", async move {
        let client = Client::builder(Config::default())
            .dialer(|name| TcpStream::connect((name, 7700)))
            .build()?;
        let search = || {
            let shards = (0..6)
                .map(|shard| Shard::new(shard as u32, [NODES[shard % 3], NODES[(shard + 1) % 3]]));
            run(
                Search::new(
                    &client,
                    Numbers { documents: 60, shards: 6, ..Numbers::default() },
                    shards,
                )
                .size(60),
                &[12 * KIB],
            )
        };
        while turmoil::elapsed() < CALM + Duration::from_secs(30) {
            let (right, failed) = counted.get();
            counted.set(search().await.map_or((right, failed + 1), |numbers| {
                assert_eq!(numbers, all(60));
                (right + 1, failed)
            }));
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        assert_eq!(search().await?, all(60), "the network has healed");
        client.close().await;
        tokio::time::sleep(Duration::from_secs(60)).await;
        assert_eq!(client.budget().used(), 0);
        Ok(())
    });

    let mut random = fastrand::Rng::with_seed(seed);
    while !sim.step().unwrap() {
        let node = NODES[random.usize(..3)];
        match random.u32(..1500) {
            _ if sim.elapsed() >= CALM => NODES.iter().for_each(|node| {
                sim.release("coordinator", *node);
                sim.repair("coordinator", *node);
            }),
            0 => sim.partition("coordinator", node),
            1 => sim.hold("coordinator", node),
            2 => sim.bounce(node),
            3..10 => {
                sim.release("coordinator", node);
                sim.repair("coordinator", node);
            }
            _ => {}
        }
    }
    for (node, server) in nodes.borrow().iter().flatten() {
        assert_eq!((node.open_contexts(), server.budget().used()), (0, 0));
    }
    counts.get()
}
