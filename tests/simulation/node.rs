//! A node's settings and handlers, and the bounds on what it holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use shardwire::breaker::Breaker;
use shardwire::{
    Action, Bytes, CallContext, ChunkReceiver, ChunkSender, Client, Code, Config, DuplexAction,
    Failure, Server, StreamAction, UploadAction,
};

use crate::chunk::{self, Chunk};
use crate::memory::{Gauge, Held, content};
use crate::plan::{Foresight, KIB, Kind, MAX_FLOWS, Mischief, NodePlan, SendBudget};
use crate::report::Violation;
use crate::world::World;

pub const HANDLER_FAILED: Code = Code::application(1);
pub const PROBE: Action<(), ()> = Action::new("probe");

/// A call's number, and its content.
pub type Request = (u64, Bytes);

/// Which of a call's messages is its request.
pub const REQUEST: usize = 1000;

/// Which of them is the first chunk that its caller sends.
pub const SENT: usize = REQUEST + 1;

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
        let config = match plan.send_budget {
            SendBudget::Soft => config,
            SendBudget::Separate(limit) => config.send_budget(Breaker::new(limit)),
            SendBudget::Within(limit) if limit == budget.limit() => {
                config.send_budget(budget.clone())
            }
            SendBudget::Within(limit) => config.send_budget(budget.child("send", limit)),
        };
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
        let declared =
            if flow.foresight == Foresight::Declared { flow.answer_bytes + 8 } else { 0 };
        server = match flow.kind {
            Kind::Stream { chunks, .. } => server.handle_stream(
                StreamAction::<Request, Bytes>::new(ACTIONS[index])
                    .large_answers(declared)
                    .priority(flow.priority),
                move |request, mut sender, context| {
                    let (handler, call) = (handler.clone(), handler.begin(request, context));
                    async move {
                        for chunk in 0..chunks {
                            sender.send(handler.answer(&call, chunk).await?).await?;
                        }
                        Ok(())
                    }
                },
            ),
            Kind::Upload { window_bytes: None, .. } => {
                let action = UploadAction::new(ACTIONS[index]).large_answers(declared);
                server.handle_upload(
                    action.priority(flow.priority),
                    move |request, chunks, context| {
                        let (handler, call) = (handler.clone(), handler.begin(request, context));
                        async move {
                            handler.receive(&call, chunks, None).await?;
                            handler.answer(&call, 0).await
                        }
                    },
                )
            }
            Kind::Upload { window_bytes: Some(_), .. } => {
                let action = DuplexAction::new(ACTIONS[index]).large_answers(declared);
                let action = action.priority(flow.priority);
                server.handle_duplex(action, move |request, chunks, answers, context| {
                    let (handler, call) = (handler.clone(), handler.begin(request, context));
                    async move { handler.receive(&call, chunks, Some(answers)).await }
                })
            }
            Kind::Reply | Kind::ReplyThatWaitsForRoom => {
                let action = Action::<Request, Bytes>::new(ACTIONS[index]).large_answers(declared);
                server.handle(action.priority(flow.priority), move |request, context| {
                    let (handler, call) = (handler.clone(), handler.begin(request, context));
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
    context: CallContext,
    was_foreseen: bool,
    _held: Held,
}

impl Handler {
    fn begin(&self, request: Request, context: CallContext) -> Running {
        let (world, (call, bytes)) = (&self.world, &request);
        let flow = &world.plan.flows[self.flow];
        if bytes != content(*call, REQUEST, flow.request_bytes) {
            world.violate(Violation::WrongData, || format!("the request of call {call} changed"));
        }
        world.note_run(*call);
        let held = world.hold_received(flow.listener, bytes.len());
        let was_foreseen = flow.foresight != Foresight::Learned || self.is_known.load(Relaxed);
        Running { request, context, was_foreseen, _held: held }
    }

    /// Reads the caller's chunks, and answers each if there is a way to.
    async fn receive(
        &self,
        running: &Running,
        mut chunks: ChunkReceiver<Chunk>,
        mut answers: Option<ChunkSender<Bytes>>,
    ) -> Result<(), Failure> {
        let (world, call) = (&self.world, running.request.0);
        let (flow, mut count) = (&world.plan.flows[self.flow], 0);
        while let Some(chunk) = chunk::next(world, &mut chunks).await? {
            if chunk.0 != content(call, SENT + count, flow.request_bytes) {
                world.violate(Violation::WrongData, || format!("a chunk of call {call} changed"));
            }
            let held = world.hold_received(flow.listener, chunk.0.len());
            pause(flow.handler_wait).await;
            drop((held, chunk));
            if let Some(answers) = &mut answers {
                answers.send(self.answer(running, count).await?).await?;
            }
            count += 1;
        }
        if !matches!(flow.kind, Kind::Upload { chunks, .. } if chunks == count) {
            world.violate(Violation::WrongData, || format!("call {call} looked whole at {count}"));
        }
        world.count("was uploaded whole");
        Ok(())
    }

    async fn answer(&self, running: &Running, message: usize) -> Result<Bytes, Failure> {
        let (world, call) = (&self.world, running.request.0);
        let flow = &world.plan.flows[self.flow];
        pause(flow.handler_wait).await;
        if flow.mischief_of(call) == Mischief::HandlerFails {
            return Err(Failure::permanent(HANDLER_FAILED, "as planned"));
        }
        let content = content(call, message, flow.answer_bytes);
        if flow.foresight == Foresight::HandlerAsks {
            running.context.reserve_answer(content.len() + 8).await?;
        }
        self.is_known.store(true, Relaxed);
        let is_stream = flow.answers_with_chunks();
        let is_bounded = match world.plan.nodes[flow.listener].send_budget {
            // It keeps what it could not foresee, and what is too small to wait.
            SendBudget::Soft if running.was_foreseen => {
                flow.answer_bytes / 4 * 3 > 4 * KIB || message > 0
            }
            SendBudget::Soft => message > 0,
            // The shortest replies are part of their call's cost.
            _ => is_stream || content.len() > 512,
        };
        if !is_bounded {
            return Ok(Bytes::from_static(content));
        }
        self.check_send_side();
        Ok(world.nodes[flow.listener].unsent.lend(content))
    }

    fn check_send_side(&self) {
        let world = &self.world;
        let index = world.plan.flows[self.flow].listener;
        let (plan, node) = (&world.plan.nodes[index], &world.nodes[index]);
        let flows = world.plan.flows.iter().filter(|flow| flow.listener == index);
        let longest_request = flows.clone().map(|flow| flow.request_bytes).max().unwrap_or(0);
        let longest = flows.map(|flow| flow.answer_bytes).max().unwrap_or(0);
        let check = |what: &str, held: usize, limit: usize| {
            // One answer that could never fit goes alone.
            let bound = limit + if longest > limit / 2 { longest } else { 0 };
            if held > bound {
                world.violate(Violation::SendSideOverBound, || {
                    format!("node {index} holds {held} bytes {what}, against {bound}")
                });
            }
        };
        let unsent = node.unsent.get();
        match plan.send_budget {
            SendBudget::Soft if world.may_stand_still(index) => {}
            SendBudget::Soft => {
                check("to send", unsent, plan.budget_bytes.max(plan.send_queue_bytes))
            }
            SendBudget::Separate(limit) => check("to send", unsent, limit),
            SendBudget::Within(limit) => {
                check("to send", unsent, limit);
                // So does one for which a request leaves no room.
                if longest <= limit / 2 && longest + longest_request <= plan.budget_bytes {
                    let received = node.received.get();
                    // And one for which many requests leave none.
                    let is_crowded = received + longest > plan.budget_bytes / 16 * 15;
                    let limit = plan.budget_bytes + if is_crowded { longest } else { 0 };
                    check("in both directions", unsent + received, limit);
                }
            }
        }
    }
}

/// Unlike `sleep`, this does not wait for the clock's next tick when it is given no time.
pub async fn pause(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}
