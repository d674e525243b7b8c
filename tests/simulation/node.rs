//! A node's settings and handlers, and the bounds on what it holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use shardwire::breaker::Breaker;
use shardwire::{Action, Bytes, Client, Code, Config, Failure, Server, StreamAction};

use crate::memory::{Gauge, Held, content};
use crate::plan::{KIB, Kind, MAX_FLOWS, Mischief, NodePlan};
use crate::report::Violation;
use crate::world::World;

pub const HANDLER_FAILED: Code = Code::application(1);
pub const PROBE: Action<(), ()> = Action::new("probe");

/// A call's number, and its content.
pub type Request = (u64, Bytes);

/// Which of a call's messages is its request.
pub const REQUEST: usize = 1000;

/// Each flow has an action of its own.
pub const ACTIONS: [&str; MAX_FLOWS] = ["a", "b", "c", "d", "e", "f"];

pub struct Node {
    pub name: String,
    pub config: Config,
    pub client: Client,
    pub child_budget: Breaker,
    /// Requests that its handlers hold, and answers that its readers hold.
    pub received: Gauge,
    /// Answers that its handlers have made, and that are not yet written.
    pub unsent: Gauge,
}

impl Node {
    pub fn new(index: usize, plan: &NodePlan, network: &shardwire::testing::Network) -> Self {
        let budget = Breaker::new(plan.budget_bytes);
        let config = Config::default()
            .budget(budget.clone())
            .max_version(plan.version)
            .max_frame_bytes(plan.max_frame_bytes)
            .max_unfinished(plan.max_unfinished)
            .max_calls(plan.max_calls)
            .send_queue_bytes(plan.send_queue_bytes);
        let name = index.to_string();
        Self {
            client: network.node(&name).client(config.clone()).build().unwrap(),
            child_budget: budget.child("child", plan.budget_bytes / 2),
            name,
            config,
            received: Gauge::default(),
            unsent: Gauge::default(),
        }
    }
}

pub fn server(world: &Arc<World>, node: usize) -> Server {
    let mut server =
        Server::builder(world.nodes[node].config.clone()).handle(PROBE, |(), _| async { Ok(()) });
    for (index, flow) in world.plan.flows.iter().enumerate() {
        let handler =
            Arc::new(Handler { world: world.clone(), flow: index, is_known: false.into() });
        server = match flow.kind {
            Kind::Stream { chunks, .. } => server.handle_stream(
                StreamAction::<Request, Bytes>::new(ACTIONS[index]),
                move |request, mut sender, _| {
                    let (handler, call) = (handler.clone(), handler.begin(request));
                    async move {
                        for chunk in 0..chunks {
                            sender.send(handler.answer(&call, chunk).await?).await?;
                        }
                        Ok(())
                    }
                },
            ),
            Kind::Reply | Kind::ReplyThatWaitsForRoom => {
                server.handle(Action::<Request, Bytes>::new(ACTIONS[index]), move |request, _| {
                    let (handler, call) = (handler.clone(), handler.begin(request));
                    async move { handler.answer(&call, 0).await }
                })
            }
        };
    }
    server.build().unwrap()
}

struct Handler {
    world: Arc<World>,
    flow: usize,
    /// Whether the action has answered on this server, which then knows how large its answers are.
    is_known: AtomicBool,
}

struct Running {
    request: Request,
    was_foreseen: bool,
    _held: Held,
}

impl Handler {
    fn begin(&self, request: Request) -> Running {
        let (world, (call, bytes)) = (&self.world, &request);
        let flow = &world.plan.flows[self.flow];
        if bytes != content(*call, REQUEST, flow.request_bytes) {
            world.violate(Violation::WrongData, || format!("the request of call {call} changed"));
        }
        world.note_run(*call);
        let held = world.hold_received(flow.listener, bytes.len());
        Running { request, was_foreseen: self.is_known.load(Relaxed), _held: held }
    }

    async fn answer(&self, running: &Running, message: usize) -> Result<Bytes, Failure> {
        let (world, call) = (&self.world, running.request.0);
        let flow = &world.plan.flows[self.flow];
        pause(flow.handler_wait).await;
        if flow.mischief_of(call) == Mischief::HandlerFails {
            return Err(Failure::permanent(HANDLER_FAILED, "as planned"));
        }
        self.is_known.store(true, Relaxed);
        let content = content(call, message, flow.answer_bytes);
        if !running.was_foreseen && message == 0 {
            // A soft budget keeps what it could not foresee.
            return Ok(Bytes::from_static(content));
        }
        self.check_send_side();
        Ok(world.nodes[flow.listener].unsent.lend(content))
    }

    fn check_send_side(&self) {
        let world = &self.world;
        let index = world.plan.flows[self.flow].listener;
        let (plan, unsent) = (&world.plan.nodes[index], world.nodes[index].unsent.get());
        let flows = || world.plan.flows.iter().filter(|flow| flow.listener == index);
        // One answer that could never fit goes alone, and small ones never wait.
        let beyond = flows().map(|flow| flow.answer_bytes).max().unwrap_or(0).max(4 * KIB);
        let bound = plan.budget_bytes.max(plan.send_queue_bytes) + beyond;
        let may_stand_still = world.plan.has_faults
            || flows().any(|flow| {
                let is_slow = flow.handler_wait.max(flow.reader_pause) > Duration::from_millis(500);
                is_slow || world.has_waited_to_receive(flow.caller)
            });
        if unsent > bound && !may_stand_still {
            world.violate(Violation::SendSideOverBound, || {
                format!("node {index} holds {unsent} bytes of answers, against {bound}")
            });
        }
    }
}

/// Unlike `sleep`, this does not wait for the clock's next tick when it is given no time.
pub async fn pause(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}
