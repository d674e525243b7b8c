//! Makes a flow's calls, and judges how each of them goes.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::try_join;
use futures_util::{TryStreamExt, stream};
use shardwire::{Action, Bytes, Code, DuplexAction, Failure, Remote, StreamAction, UploadAction};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::chunk::{self, Chunk};
use crate::fairness::{fair_wait, wait_for_a_budget};
use crate::memory::content;
use crate::node::{ACTIONS, HANDLER_FAILED, REQUEST, Request, SENT, pause};
use crate::plan::{Arrivals, Flow, Kind, Mischief, SendBudget};
use crate::report::Violation;
use crate::world::World;

/// Runs until it is dropped, which cancels the calls that are left.
pub async fn run(world: Arc<World>, flow: usize, mut random: Rng) {
    let Flow { arrivals, most_calls, .. } = world.plan.flows[flow];
    let mut calls = JoinSet::new();
    match arrivals {
        Arrivals::Open { mean_gap } => {
            let mut due = Instant::now();
            for _ in 0..2 * most_calls {
                calls.spawn(one_call(world.clone(), flow));
                due += mean_gap.mul_f64(-(1.0 - random.f64()).ln());
                sleep_until(due).await;
            }
        }
        Arrivals::Closed { callers } => {
            for _ in 0..callers {
                let world = world.clone();
                calls.spawn(async move {
                    for _ in 0..most_calls.div_ceil(callers) {
                        one_call(world.clone(), flow).await;
                    }
                });
            }
        }
        Arrivals::Burst { after } => {
            sleep(after).await;
            (0..most_calls).for_each(|_| drop(calls.spawn(one_call(world.clone(), flow))));
        }
    }
    while let Some(joined) = calls.join_next().await {
        if joined.is_err() {
            world.violate(Violation::Panic, || "a caller panicked".to_owned());
        }
    }
}

async fn one_call(world: Arc<World>, flow: usize) {
    let mut call = Call::begin(&world, flow);
    let outcome = match call.flow.mischief_of(call.number) {
        Mischief::CancelsAfter(time) => timeout(time, call.make()).await.ok(),
        _ => Some(call.make().await),
    };
    match outcome {
        None => world.count("cancelled"),
        Some(Ok(())) => world.count("answered"),
        Some(Err(failure)) => {
            call.judge_failure(&failure);
            drop(call);
            // A caller that is refused at once must not keep the clock from moving.
            sleep(world.plan.duration / 100).await;
        }
    }
}

struct Call<'a> {
    world: &'a World,
    flow: &'a Flow,
    action: &'static str,
    number: u64,
    wait: Option<Wait>,
}

/// A wait for a call's next message.
struct Wait {
    since: Instant,
    /// The same moment, for the calls of its connection and for those of the cluster.
    moments: [u64; 2],
}

impl<'a> Call<'a> {
    fn begin(world: &'a World, index: usize) -> Self {
        let flow = &world.plan.flows[index];
        world.with_crowds(flow, |crowd| crowd.join());
        Self { world, flow, action: ACTIONS[index], number: world.next_call(), wait: None }
    }

    async fn make(&mut self) -> Result<(), Failure> {
        let (flow, node) = (self.flow, &self.world.nodes[self.flow.caller]);
        let remote = node.client.remote(flow.listener);
        let request = (self.number, content(self.number, REQUEST, flow.request_bytes).into());
        let mischief = flow.mischief_of(self.number);
        self.begin_waiting();

        if let Kind::Upload { chunks, window_bytes } = flow.kind {
            return self.upload(&remote, request, chunks, window_bytes).await;
        }
        let Kind::Stream { chunks, window_bytes } = flow.kind else {
            let action = Action::<Request, Bytes>::new(self.action).priority(flow.priority);
            let mut call = self.with_options(remote.call(action, request));
            if flow.kind == Kind::ReplyThatWaitsForRoom {
                call = call.wait_for_room(flow.answer_bytes / 8 * (self.number % 10) as usize);
            }
            if let Mischief::Deadline(time) = mischief {
                call = call.timeout(time);
            }
            let reply = call.await?;
            self.take(0, &reply).await;
            return Ok(());
        };
        let action = StreamAction::<Request, Chunk>::new(self.action).priority(flow.priority);
        let call = self.with_options(remote.stream(action, request));
        // One that sizes itself is never less than 1 MiB, and so keeps up with any of these.
        let sizes_itself = ((256 << 10)..=(1 << 20)).contains(&window_bytes);
        let call = if sizes_itself { call } else { call.window_bytes(window_bytes) };
        let mut received = 0;
        if mischief == Mischief::Collects {
            // Only the whole is seen, so no single wait can be judged.
            self.wait = None;
            for chunk in call.collect().await?.chunks.iter() {
                self.check(received, &chunk.0);
                received += 1;
            }
        } else {
            let mut stream = call.await?;
            while let Some(chunk) = chunk::next(self.world, &mut stream).await? {
                self.take(received, &chunk.0).await;
                received += 1;
                self.begin_waiting();
            }
        }
        if received != chunks {
            self.world.violate(Violation::WrongData, || format!("{received} of {chunks} chunks"));
        }
        Ok(())
    }

    async fn upload(
        &mut self,
        remote: &Remote,
        request: Request,
        chunks: usize,
        window_bytes: Option<usize>,
    ) -> Result<(), Failure> {
        let (flow, number) = (self.flow, self.number);
        let chunk = move |index| Bytes::from(content(number, SENT + index, flow.request_bytes));
        let Some(window_bytes) = window_bytes else {
            let action = UploadAction::<_, _, Bytes>::new(self.action).priority(flow.priority);
            let call = self.with_options(remote.upload(action, request));
            let (call, sent) = match (number % 2, chunks) {
                (0, _) => (call, 0),
                (_, 1) => (call.only_chunk(chunk(0)), 1),
                _ => (call.first_chunk(chunk(0)), 1),
            };
            let mut upload = call.await?;
            for index in sent..chunks {
                self.end_waiting();
                self.begin_waiting();
                upload.send(chunk(index)).await?;
            }
            // The handler may have a whole window left to work off.
            self.end_waiting();
            self.take(0, &*upload.finish().await?).await;
            return Ok(());
        };
        let action = DuplexAction::<_, _, Bytes>::new(self.action).priority(flow.priority);
        let call = self.with_options(remote.duplex(action, request)).window_bytes(window_bytes);
        let (mut sink, mut answers) = call.await?;
        // Any failure is the reader's too.
        let sending = async move {
            if sink.send_all(stream::iter((0..chunks).map(chunk).map(Ok))).await.is_ok() {
                sink.end();
            }
            Ok(())
        };
        let reading = async {
            let mut received = 0;
            self.end_waiting();
            self.begin_waiting();
            while let Some(answer) = answers.try_next().await? {
                self.take(received, &answer).await;
                received += 1;
                self.begin_waiting();
            }
            Ok::<_, Failure>(received)
        };
        let ((), received) = try_join(sending, reading).await?;
        if received != chunks {
            self.world.violate(Violation::WrongData, || format!("{received} of {chunks} answers"));
        }
        Ok(())
    }

    fn with_options<A>(&self, call: shardwire::Call<A, Request>) -> shardwire::Call<A, Request> {
        let (flow, node) = (self.flow, &self.world.nodes[self.flow.caller]);
        let budget = if flow.in_child_budget { &node.child_budget } else { node.client.budget() };
        let call = call.budget(budget).compression(flow.compression);
        if flow.queues_for_room { call.queue_request() } else { call }
    }

    async fn take(&mut self, message: usize, bytes: &Bytes) {
        self.end_waiting();
        self.check(message, bytes);
        let _held = self.world.hold_received(self.flow.caller, bytes.len());
        pause(self.flow.reader_pause).await;
    }

    fn check(&self, message: usize, bytes: &Bytes) {
        if bytes != content(self.number, message, self.flow.answer_bytes) {
            self.world
                .violate(Violation::WrongData, || format!("call {} got other bytes", self.number));
        }
    }

    fn begin_waiting(&mut self) {
        let moments = self.world.with_crowds(self.flow, |crowd| crowd.moment());
        self.wait = Some(Wait { since: Instant::now(), moments });
    }

    /// However a wait ends, it must not have been too long. That covers deadlines too.
    fn end_waiting(&mut self) {
        let (world, flow) = (self.world, self.flow);
        let Some(wait) = self.wait.take().filter(|_| !world.plan.has_faults) else { return };
        let mut moments = wait.moments.into_iter();
        let [crowd, everyone] =
            world.with_crowds(flow, |crowd| crowd.most_since(moments.next().unwrap()));
        let mut explained: Duration = fair_wait(&world.plan, flow, crowd);
        if world.may_have_queued(flow, wait.since) {
            explained += wait_for_a_budget(&world.plan, everyone);
        } else {
            world.count("was judged by its fair share");
        }
        let waited = wait.since.elapsed();
        if waited > explained {
            world.violate(Violation::Starvation, || {
                let action = self.action;
                format!("{action:?} waited {waited:?} among {crowd}, which explain {explained:?}")
            });
        }
    }

    fn judge_failure(&self, failure: &Failure) {
        let world = self.world;
        if failure.never_ran() {
            world.note_run(self.number);
        }
        let mischief = self.flow.mischief_of(self.number);
        let number = |name| failure.detail(name).and_then(|text| text.parse::<usize>().ok());
        let sender = if failure.is_remote() { self.flow.listener } else { self.flow.caller };
        let is_hard = world.plan.nodes[sender].send_budget != SendBudget::Soft;
        let was_unread = failure.message().contains("not being read");
        if failure.detail("budget") == Some("send") {
            world.count(if was_unread { "was dropped unread" } else { "found no room to send" });
        }
        let has_cause = match failure.code() {
            HANDLER_FAILED if mischief == Mischief::HandlerFails => {
                return world.count("failed as planned");
            }
            Code::PROTOCOL | Code::INTERNAL | Code::BAD_MESSAGE => false,
            _ if matches!(failure.detail("budget"), Some("send" | "waiting calls")) && !is_hard => {
                false
            }
            _ if world.plan.has_faults => true,
            _ if was_unread && !world.may_stand_still(sender) => false,
            Code::OVER_BUDGET | Code::TOO_LARGE => {
                match ["wanted", "used", "allowed"].map(number) {
                    [Some(wanted), Some(used), Some(allowed)] => wanted + used > allowed,
                    _ => failure.message().contains("max_calls"),
                }
            }
            Code::TIMED_OUT => {
                let waited = self.wait.as_ref().map_or(Duration::ZERO, |wait| wait.since.elapsed());
                match mischief {
                    Mischief::Deadline(time) if !self.flow.answers_with_chunks() => waited >= time,
                    _ => waited >= Duration::from_secs(60),
                }
            }
            _ => false,
        };
        world.count(&failure.code().to_string());
        if !has_cause {
            let says = |words| failure.message().contains(words);
            let violation = match failure.code() {
                _ if says("ping") && says("unanswered") => Violation::FalsePingTimeout,
                _ if says("min_arrival_bytes") || says("not reading") => Violation::FalseSlowPeer,
                Code::CONNECTION_LOST => Violation::LostConnection,
                _ => Violation::FailureWithoutCause,
            };
            world.violate(violation, || format!("{failure:?}"));
        }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.end_waiting();
        self.world.with_crowds(self.flow, |crowd| crowd.leave());
    }
}
