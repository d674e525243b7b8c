//! Breaks links and nodes at random, and mends them.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use shardwire::testing::Shape;
use tokio::time::sleep;

use crate::plan::{MIB, between};
use crate::world::World;

/// Runs until it is dropped.
pub async fn strike(world: Arc<World>, mut random: Rng) {
    let (network, nodes) = (&world.network, world.nodes.len());
    loop {
        sleep(world.plan.duration.mul_f64(random.f64() / 4.0)).await;
        let flow = &world.plan.flows[random.usize(..world.plan.flows.len())];
        let mut ends = [flow.caller, flow.listener];
        random.shuffle(&mut ends);
        let [one, other] = ends.map(|node| &world.nodes[node].name);
        let (link, node) = (network.link(one, other), network.node(one));
        match random.u8(..11) {
            0 => link.cut(),
            1 => link.cut_after(between(&mut random, 1, MIB) as u64),
            2 => link.corrupt_after(between(&mut random, 1, MIB) as u64, random.u8(..8)),
            3 => link.stall(),
            4 => {
                // What is in its buffer keeps that rate, and must be through before the recovery.
                let rate = between(&mut random, 2000, MIB) as u64;
                link.set_shape(Shape::default().rate(rate).buffer_bytes(16 << 10));
            }
            5 => node.freeze(),
            6 => node.refuse_dials(),
            7 => world.restart(ends[0]).await,
            8 => {
                let draining = random.usize(..nodes);
                world.server(draining).drain(world.plan.duration / 10).await;
                world.restart(draining).await;
            }
            _ => mend(&world),
        }
    }
}

/// Ends all that lasts, and restores the links' shapes. A cut or a flipped bit may still be ahead.
pub fn mend(world: &World) {
    for (one, links) in world.nodes.iter().zip(&world.plan.links) {
        let node = world.network.node(&one.name);
        node.thaw();
        node.accept_dials();
        for (other, plan) in world.nodes.iter().zip(links) {
            let link = world.network.link(&one.name, &other.name);
            let shape = Shape::default().rate(plan.rate as u64).delay(plan.delay);
            link.set_shape(shape.buffer_bytes(plan.buffer_bytes));
            link.resume();
        }
    }
}

/// Longer than any timeout that a fault can set off.
pub const RECOVERY: Duration = Duration::from_secs(100);
