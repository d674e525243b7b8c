//! How long a call may wait for its next message.
//!
//! If `n` calls share a link evenly, a message of `s` bytes has crossed it when `n × s` have. A
//! long message queues behind other long ones, so it counts as the longest that it may queue behind.

use std::time::Duration;

use shardwire::Priority;

use crate::plan::{Flow, KIB, Kind, Plan};

/// How many times its fair share a call may take before it counts as starved.
const TOLERANCE: f64 = 3.0;

/// Messages up to this size take turns as equals.
const SMALL_BYTES: usize = 4 * KIB;

/// The calls in flight on one connection, and the most that there were since any earlier moment.
#[derive(Default)]
pub struct Crowd {
    now: usize,
    moment: u64,
    /// Each count that no later one has reached, with its moment.
    peaks: Vec<(u64, usize)>,
}

impl Crowd {
    pub fn join(&mut self) {
        self.now += 1;
        self.moment();
    }

    pub fn leave(&mut self) {
        self.now -= 1;
    }

    /// Marks this moment, for [`Crowd::most_since`].
    pub fn moment(&mut self) -> u64 {
        self.moment += 1;
        while self.peaks.pop_if(|(_, count)| *count <= self.now).is_some() {}
        self.peaks.push((self.moment, self.now));
        self.moment
    }

    pub fn most_since(&self, moment: u64) -> usize {
        self.peaks[self.peaks.partition_point(|(at, _)| *at < moment)].1
    }
}

/// The longest wait that sharing a connection with `crowd` calls explains.
pub fn fair_wait(plan: &Plan, flow: &Flow, crowd: usize) -> Duration {
    let [there, back] =
        [&plan.links[flow.caller][flow.listener], &plan.links[flow.listener][flow.caller]];
    // The connection that the listener has dialled uses the same links.
    let is_shared = plan
        .flows
        .iter()
        .any(|other| (other.listener, other.caller) == (flow.caller, flow.listener));
    let rate = there.rate.min(back.rate) / if is_shared { 3.0 } else { 1.0 };
    let ends = [&plan.nodes[flow.caller], &plan.nodes[flow.listener]];
    let frame_bytes = ends[0].max_frame_bytes.min(ends[1].max_frame_bytes);
    // On a slow link frames shrink, and then one place is kept for what had been a single frame.
    let short_bytes = frame_bytes.min((rate / 100.0) as usize).max(SMALL_BYTES);
    let kept_places = match ends[0].max_unfinished.min(ends[1].max_unfinished) - 1 {
        _ if rate < 30_000.0 => 0,
        spare if rate < 100_000.0 => spare.min(1),
        spare => spare,
    };
    // Priorities have rules of their own for the places.
    let kept_places = if plan.has_priorities { 0 } else { kept_places };
    let keeps_one_for_few = kept_places > usize::from(short_bytes < frame_bytes);

    let neighbours = || {
        plan.flows
            .iter()
            .filter(|other| (other.caller, other.listener) == (flow.caller, flow.listener))
    };
    let counts_as = |size: fn(&Flow) -> usize| match size(flow) + 32 {
        bytes if bytes <= SMALL_BYTES => SMALL_BYTES,
        bytes if bytes <= short_bytes => 2 * bytes,
        bytes => {
            let rivals_bytes = match bytes.div_ceil(frame_bytes) {
                1 if kept_places > 0 => frame_bytes,
                ..=4 if keeps_one_for_few => 4 * frame_bytes,
                _ => usize::MAX,
            };
            let ahead = neighbours().map(size).filter(|other| other / 4 * 3 <= rivals_bytes);
            ahead.fold(bytes, usize::max)
        }
    };
    // A send may wait behind all the small chunks that its own call has queued.
    let turns =
        if flow.is_upload() { 2 + 32 * KIB / (flow.request_bytes / 4 * 3 + 256) } else { 1 };
    let [request, answer] =
        [counts_as(|flow| flow.request_bytes), counts_as(|flow| flow.answer_bytes)];
    // A long message may have to wait for a place that one of the lightest priority holds.
    let weight = if request.max(answer) > 2 * short_bytes { 1 } else { weight_of(flow.priority) };
    let outweighed = if plan.has_priorities { 21_usize.div_ceil(weight) } else { 1 };
    let shared_bytes = crowd * outweighed * (turns * request + answer);
    // The request, a wish for credit, the credit and the answer each wait for a buffer and a batch.
    let largest = neighbours().map(|other| other.request_bytes.max(other.answer_bytes)).max();
    let batch_bytes = 192 * KIB + largest.unwrap_or(0).min(frame_bytes);
    let queued_bytes = 2 * (there.buffer_bytes + back.buffer_bytes + batch_bytes);
    let ticks = Duration::from_millis(20);
    let exchanges = if flow.sends_under_credit() { 2 } else { 1 };
    let pauses = match flow.kind {
        // A sender that is out of credit may wait until its handler has worked off all that it has.
        Kind::Upload { chunks, window_bytes: None } => (chunks as u32 + 1) * flow.handler_wait,
        Kind::Upload { .. } => 2 * (flow.handler_wait + flow.reader_pause),
        _ => Duration::ZERO,
    };
    Duration::from_secs_f64(TOLERANCE * shared_bytes as f64 / rate)
        + exchanges
            * (Duration::from_secs_f64(queued_bytes as f64 / rate) + 4 * (there.delay + back.delay))
        + ticks
        + 2 * flow.handler_wait
        + pauses
        + Duration::from_secs_f64((outweighed * promised_ahead(plan, flow, crowd)) as f64 / rate)
}

/// What may have to arrive before a call is promised room, if its neighbours can take all that
/// their connection may be promised.
fn promised_ahead(plan: &Plan, flow: &Flow, crowd: usize) -> usize {
    let is_rival = |other: &&Flow| {
        (other.caller, other.listener, other.priority)
            == (flow.caller, flow.listener, flow.priority)
            && other.sends_under_credit()
    };
    let longest = plan.flows.iter().filter(is_rival).map(|other| other.request_bytes).max();
    let (longest, quarter) = (longest.unwrap_or(0), plan.nodes[flow.listener].budget_bytes / 4);
    let may_be_held_back = flow.sends_under_credit() && (crowd - 1) * longest >= quarter;
    if may_be_held_back { quarter / 2 + longest } else { 0 }
}

fn weight_of(priority: Priority) -> usize {
    match priority {
        Priority::Urgent => 16,
        Priority::Normal => 4,
        _ => 1,
    }
}

/// The longest wait for a call that has queued for a budget. Any call in the cluster may hold that
/// room, and at worst they all go one after the other.
pub fn wait_for_a_budget(plan: &Plan, crowd: usize) -> Duration {
    let one_call = |flow| fair_wait(plan, flow, 1) + flow.reader_pause;
    let slowest = plan.flows.iter().map(one_call).max().unwrap_or_default();
    slowest * crowd as u32 + Duration::from_secs(3)
}
