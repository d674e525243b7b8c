//! One run: a caller and a listener with a few connections, their consumers and their handlers.
//!
//! Nobody is polled without a cause, so a lost wake-up shows as a call that never ends.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use fastrand::Rng;
use shardwire::breaker::Breaker;
use shardwire::frame::Kind;
use shardwire::internals::{
    Answerer, AnswererEvent, CallOptions, Caller, Connection, Incoming, Key, MESSAGE_BYTES,
    QueueTimer, Raw, Received, Waiter,
};
use shardwire::wire::Version;
use shardwire::{Code, Config, Failure};

use crate::channel::Channel;
use crate::plan::{Mischief, Plan, WAIT, content, size};

const HANDLER_FAILED: Code = Code::application(1);

/// How often each outcome came about.
#[derive(Default)]
pub struct Tally(pub BTreeMap<String, u64>);

impl Tally {
    pub fn add(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(outcome, count)| *self.0.entry(outcome.clone()).or_default() += count);
    }

    fn count(&mut self, outcome: impl ToString) {
        *self.0.entry(outcome.to_string()).or_default() += 1;
    }
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

struct Link {
    caller: Connection<Caller>,
    listener: Connection<Answerer>,
    up: Channel,
    down: Channel,
    /// The plan behind each of the caller's keys.
    consumers: BTreeMap<Key, usize>,
    handlers: BTreeMap<u64, Handler>,
    /// By call id: the plan, the credit that the listener has been told of, and what it has used.
    credit: BTreeMap<u64, (usize, u64, u64)>,
    /// ACKs on their way: where each ends in the stream, its call and its offset.
    acks: VecDeque<(usize, u64, u64)>,
}

struct Handler {
    plan: usize,
    sent: usize,
    is_awake: bool,
    _request: Incoming,
}

#[derive(Default)]
struct Consumer {
    key: Option<Key>,
    has_ended: bool,
    has_run: bool,
    has_wandered: bool,
    awake: Arc<Flag>,
    sleeps_until: Option<Instant>,
    cancels_at: Option<Instant>,
    waiter: Option<Waiter>,
    budget: Option<Breaker>,
    held: Vec<Bytes>,
    received: usize,
    consumed_bytes: u64,
}

pub struct World {
    random: Rng,
    calm: bool,
    started: Instant,
    now: Instant,
    /// The caller's, its child, and the listener's.
    budgets: [Breaker; 3],
    links: Vec<Link>,
    plans: Vec<Plan>,
    consumers: Vec<Consumer>,
    timer: Option<(QueueTimer, Instant)>,
    timer_awake: Arc<Flag>,
    tally: Tally,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (calm, now, limit) =
            (random.bool(), Instant::now(), (512 << 10) + size(&mut random, 1 << 20));
        let own = Breaker::new(limit);
        let budgets = [own.clone(), own.child("child", limit / 2), Breaker::new(limit)];
        let (mut links, mut have_streams) = (Vec::new(), Vec::new());
        for _ in 0..random.usize(1..4) {
            let versions = [(); 2].map(|()| Version::new(random.u32(1..20).min(3)).unwrap());
            let [near, far] = [(0, versions[0]), (2, versions[1])].map(|(budget, version)| {
                let config = Config::default().budget(budgets[budget].clone()).max_version(version);
                Arc::new(
                    config
                        .max_frame_bytes(4096 << random.u8(..6))
                        .max_unfinished(random.usize(1..5)),
                )
            });
            have_streams.push(versions == [Version::STREAMS; 2]);
            links.push(Link {
                caller: Connection::dial(near, now),
                listener: Connection::listen(far, now),
                up: Channel::new(&mut random, calm),
                down: Channel::new(&mut random, calm),
                consumers: BTreeMap::new(),
                handlers: BTreeMap::new(),
                credit: BTreeMap::new(),
                acks: VecDeque::new(),
            });
        }
        let plans: Vec<_> = (0..=size(&mut random, 60))
            .map(|_| {
                let connection = random.usize(..links.len());
                Plan::new(&mut random, calm, connection, have_streams[connection], limit)
            })
            .collect();
        let consumers = plans.iter().map(|plan| Consumer {
            sleeps_until: Some(now + plan.starts_after),
            ..Consumer::default()
        });
        let (consumers, timer_awake, tally) =
            (consumers.collect(), Arc::default(), Tally::default());
        Self {
            random,
            calm,
            started: now,
            now,
            budgets,
            links,
            plans,
            consumers,
            timer: None,
            timer_awake,
            tally,
        }
    }

    pub fn run(mut self) -> Tally {
        let mut actors: Vec<_> = (0..5 * self.links.len() + self.plans.len() + 1).collect();
        while self.consumers.iter().any(|consumer| !consumer.has_ended) {
            self.random.shuffle(&mut actors);
            let mut anything_happened = false;
            for &actor in &actors {
                // Some go without a turn, so that others get far ahead.
                if self.random.u8(..8) == 0 || self.act(actor) {
                    anything_happened = true;
                    assert!(self.budgets.iter().all(|budget| budget.used() <= budget.limit()));
                }
            }
            if !anything_happened || self.random.u8(..8) == 0 {
                while actors.iter().fold(false, |any, &actor| self.act(actor) | any) {}
                self.advance_clock();
            }
        }
        self.finish()
    }

    fn act(&mut self, actor: usize) -> bool {
        let (now, links) = (self.now, self.links.len());
        let Some(link) = self.links.get_mut(actor / 5) else {
            let index = actor - 5 * links;
            return if index < self.plans.len() { self.consume(index) } else { self.serve_queue() };
        };
        let happened = match actor % 5 {
            0 => link.up.write(now, &mut link.caller, |frame| {
                link.acks.extend((frame.kind == Kind::Ack as u8).then_some((
                    frame.ends_at,
                    frame.call,
                    frame.offset,
                )));
            }),
            1 => link.up.read(now, &mut link.listener, &mut self.random),
            2 => link.down.write(now, &mut link.listener, |frame| {
                let is_message = [Kind::Chunk as u8, Kind::Reply as u8].contains(&frame.kind);
                if let Some((plan, limit, sent)) =
                    link.credit.get_mut(&frame.call).filter(|_| is_message)
                {
                    let cost = frame.message_bytes + MESSAGE_BYTES as u64;
                    *sent += cost;
                    assert!(sent <= limit, "a sender is past its credit");
                    let window = self.plans[*plan].stream.unwrap().0 as u64;
                    assert!(
                        *sent - self.consumers[*plan].consumed_bytes <= window.max(cost),
                        "more than a window is in flight"
                    );
                }
            }),
            3 => link.down.read(now, &mut link.caller, &mut self.random),
            _ => produce(link, now, &self.plans),
        };
        self.dispatch(actor / 5);
        happened
    }

    /// Does what the tokio layer does after it has touched a connection.
    fn dispatch(&mut self, link: usize) {
        let link = &mut self.links[link];
        link.listener.accept();
        for key in link.caller.take_ready() {
            self.consumers[link.consumers[&key]].awake.0.store(true, Relaxed);
        }
        for event in link.listener.take_events() {
            match event {
                AnswererEvent::Request(request) => {
                    let plan = usize::from(request.body[0]);
                    assert!(
                        request.body[1..] == content(plan, 99, self.plans[plan].request_bytes),
                        "a request changed"
                    );
                    assert!(
                        !std::mem::replace(&mut self.consumers[plan].has_run, true),
                        "a call ran twice, or after it never ran"
                    );
                    link.credit.extend(
                        request.head.stream.map(|terms| (request.call, (plan, terms.credit, 0))),
                    );
                    link.handlers.insert(
                        request.call,
                        Handler { plan, sent: 0, is_awake: true, _request: request },
                    );
                }
                AnswererEvent::Cancelled(call) | AnswererEvent::Room(call) => {
                    link.handlers.entry(call).and_modify(|handler| handler.is_awake = true);
                }
            }
        }
        while let Some((_, call, offset)) =
            link.acks.front().copied().filter(|(end, ..)| *end <= link.up.read)
        {
            link.credit.entry(call).and_modify(|credit| credit.1 = offset);
            link.acks.pop_front();
        }
    }

    fn consume(&mut self, index: usize) -> bool {
        let (now, plan, consumer) = (self.now, &self.plans[index], &mut self.consumers[index]);
        let link = &mut self.links[plan.connection];
        if consumer.has_ended {
            return false;
        }
        if let Some(key) =
            consumer.key.filter(|_| consumer.cancels_at.is_some_and(|due| due <= now))
        {
            link.caller.cancel(key);
            return self.end(index, "cancelled");
        }
        let has_slept = consumer.sleeps_until.take_if(|due| *due <= now).is_some();
        if consumer.sleeps_until.is_some() || !(consumer.awake.0.swap(false, Relaxed) || has_slept)
        {
            return false;
        }
        let Some(key) = consumer.key else { return self.open(index) };
        let keeps = consumer.budget.as_ref().filter(|_| plan.mischief == Mischief::KeepsEverything);
        if keeps.is_none() {
            consumer.held.clear();
        }
        let (message, is_reply) = match link.caller.read(key) {
            Received::Pending => return true,
            Received::Chunk(chunk) => (chunk, false),
            Received::Reply(reply) => (reply, true),
            Received::Failed(failure) => return self.fail(index, &failure),
            Received::Wants(bytes) => {
                let waiter = consumer.waiter.get_or_insert_with(|| {
                    Waiter::new(consumer.budget.as_ref().unwrap(), bytes, keeps)
                });
                match waiter.poll(now, &Waker::from(consumer.awake.clone())) {
                    Poll::Ready(Ok(room)) => {
                        link.caller.grant(key, room);
                        consumer.waiter = None;
                    }
                    Poll::Ready(Err(trip)) => {
                        assert!(!self.calm, "a healthy stream tripped: {trip}");
                        link.caller.cancel(key);
                        return self.end(index, "tripped");
                    }
                    Poll::Pending => {
                        self.tally.count("waited");
                        self.timer = self.timer.take().or(waiter.timer().map(|timer| (timer, now)));
                        if plan.mischief == Mischief::Wanders
                            && !std::mem::replace(&mut consumer.has_wandered, true)
                        {
                            consumer.sleeps_until = Some(now + 3 * WAIT);
                        }
                    }
                }
                return true;
            }
        };
        assert!(
            message == content(index, consumer.received, plan.answers[consumer.received]),
            "a message changed"
        );
        consumer.received += 1;
        consumer.consumed_bytes += (message.len() + MESSAGE_BYTES) as u64;
        assert_eq!(is_reply, consumer.received == plan.answers.len());
        consumer.held.push(message);
        consumer.sleeps_until = Some(now + plan.pause);
        !is_reply || self.end(index, "replied")
    }

    fn open(&mut self, index: usize) -> bool {
        let (now, plan, consumer) = (self.now, &self.plans[index], &mut self.consumers[index]);
        let link = &mut self.links[plan.connection];
        let Some(versions) = link.caller.terms().map(|terms| terms.versions) else {
            consumer.sleeps_until = Some(now + Duration::from_millis(5));
            return link
                .caller
                .close_reason()
                .cloned()
                .is_none_or(|reason| self.fail(index, &reason));
        };
        let budget = &self.budgets[usize::from(plan.in_child_budget)];
        let budget = if plan.mischief == Mischief::KeepsEverything {
            budget.child("kept", usize::MAX)
        } else {
            budget.clone()
        };
        let options = CallOptions {
            action: "planned",
            essential: false,
            deadline: if let Mischief::Deadline(time) = plan.mischief {
                Some(now + time)
            } else {
                None
            },
            headers: Vec::new(),
            budget: consumer.budget.insert(budget).clone(),
            keeps: None,
            stream: plan.stream,
        };
        consumer.cancels_at =
            if let Mischief::CancelsAfter(time) = plan.mischief { Some(now + time) } else { None };
        let request = (index as u8, Raw(content(index, 99, plan.request_bytes)));
        match options
            .prepare(now, versions, &request)
            .and_then(|prepared| link.caller.open(now, prepared))
        {
            Ok(key) => {
                link.consumers.insert(*consumer.key.insert(key), index);
                true
            }
            Err(failure) => self.fail(index, &failure),
        }
    }

    fn fail(&mut self, index: usize, failure: &Failure) -> bool {
        let (plan, consumer) = (&self.plans[index], &mut self.consumers[index]);
        if failure.never_ran() {
            assert!(!std::mem::replace(&mut consumer.has_run, true), "a call that never ran did");
        }
        let has_cause = match (failure.code(), plan.mischief) {
            (HANDLER_FAILED, mischief) => mischief == Mischief::FailsAt(consumer.received),
            (Code::TIMED_OUT, mischief) => matches!(mischief, Mischief::Deadline(_)),
            // Requests and single replies are refused rather than delayed.
            (Code::OVER_BUDGET, _) => failure.never_ran() || plan.stream.is_none(),
            (code, _) => !self.calm && code != Code::PROTOCOL,
        };
        assert!(has_cause, "{failure:?}");
        self.end(index, failure.code())
    }

    fn end(&mut self, index: usize, outcome: impl ToString) -> bool {
        let Consumer { has_run, consumed_bytes, has_ended, .. } =
            std::mem::take(&mut self.consumers[index]);
        assert!(!has_ended, "a call ended twice");
        self.consumers[index] =
            Consumer { has_ended: true, has_run, consumed_bytes, ..Consumer::default() };
        self.tally.count(outcome);
        true
    }

    fn serve_queue(&mut self) -> bool {
        let is_awake = self.timer_awake.0.swap(false, Relaxed);
        let Some((mut timer, _)) = self.timer.take_if(|(_, due)| is_awake || *due <= self.now)
        else {
            return false;
        };
        self.timer =
            timer.poll(self.now, &Waker::from(self.timer_awake.clone())).map(|due| (timer, due));
        true
    }

    fn advance_clock(&mut self) {
        let now = self.now;
        let links = self.links.iter().flat_map(|link| {
            [
                link.caller.poll_timeout(),
                link.listener.poll_timeout(),
                link.up.next_arrival(now),
                link.down.next_arrival(now),
            ]
        });
        let consumers =
            self.consumers.iter().flat_map(|consumer| [consumer.sleeps_until, consumer.cancels_at]);
        let next = links
            .chain(consumers)
            .chain([self.timer.as_ref().map(|(_, due)| *due)])
            .flatten()
            .min();
        self.now = next.unwrap_or(now + WAIT).max(now);
        assert!(self.now - self.started < 100 * WAIT, "a call never ends");
        for link in 0..self.links.len() {
            self.links[link].caller.handle_timeout(self.now);
            self.links[link].listener.handle_timeout(self.now);
            self.dispatch(link);
        }
    }

    /// Lets the last cancellations arrive, and then looks before any connection is closed.
    fn finish(mut self) -> Tally {
        let until = self.now + 4 * WAIT;
        while self.now < until {
            while (0..5 * self.links.len())
                .fold(self.serve_queue(), |any, actor| self.act(actor) | any)
            {}
            self.advance_clock();
        }
        assert!(
            self.links.iter().all(|link| link.handlers.is_empty()),
            "a handler was never stopped"
        );
        assert!(
            !self.calm || self.links.iter().all(|link| link.caller.is_usable()),
            "a healthy connection closed"
        );
        assert_eq!(self.budgets.each_ref().map(Breaker::used), [0; 3]);
        assert!(self.budgets.iter().all(|budget| budget.peak() <= budget.limit()));
        self.tally
    }
}

/// Gives each handler that has been woken one step.
fn produce(link: &mut Link, now: Instant, plans: &[Plan]) -> bool {
    let (listener, mut happened) = (&mut link.listener, false);
    link.handlers.retain(|&call, handler| {
        if !std::mem::take(&mut handler.is_awake) {
            return true;
        }
        happened = true;
        let plan = &plans[handler.plan];
        match listener.has_room(call) {
            Some(false) => return true,
            Some(true) if plan.mischief == Mischief::FailsAt(handler.sent) => {
                listener.fail(call, &Failure::permanent(HANDLER_FAILED, "as planned"), false);
            }
            Some(true) => {
                let is_last = handler.sent + 1 == plan.answers.len();
                let message = content(handler.plan, handler.sent, plan.answers[handler.sent]);
                listener.send(
                    now,
                    call,
                    if is_last { Kind::Reply } else { Kind::Chunk },
                    message.into(),
                );
                (handler.sent, handler.is_awake) = (handler.sent + 1, true);
                if !is_last {
                    return true;
                }
            }
            None => {}
        }
        listener.handler_ended();
        false
    });
    happened
}
