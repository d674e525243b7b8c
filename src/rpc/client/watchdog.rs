//! Guards a call whose connection is driven by another runtime.
//!
//! A connection's task keeps the timeouts of its calls, and runs where the connection was dialled.
//! That runtime may be kept but idle, as one is between two calls of `block_on`. So a call from
//! elsewhere keeps its own time.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::time::{Sleep, sleep_until};

use super::outbound::Outbound;
use crate::connection::{Config, Key};
use crate::rpc::now;
use crate::util::after;

/// How long a connection's task may leave a request unwritten, without having had a turn.
const PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Watchdog {
    timer: Pin<Box<Sleep>>,
    /// The task's count of turns, and since when it has been that.
    turns: u64,
    still_since: Instant,
}

pub(super) enum Alarm {
    DeadlinePassed,
    /// The task has neglected the request, or has not run for as long as it takes to give up a
    /// silent peer.
    Dormant,
}

impl Watchdog {
    pub(super) fn new(outbound: &Outbound, key: Key) -> Self {
        let (turns, still_since) = (outbound.progress(key).0, now());
        Self { timer: Box::pin(sleep_until(still_since.into())), turns, still_since }
    }

    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        (outbound, key): (&Outbound, Key),
        config: &Config,
        deadline: Option<Instant>,
    ) -> Poll<Alarm> {
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let (now, (turns, is_neglected)) = (now(), outbound.progress(key));
            if turns != self.turns {
                (self.turns, self.still_since) = (turns, now);
            }
            let still_for = now.saturating_duration_since(self.still_since);
            let patience = match is_neglected {
                true => PATIENCE,
                false => config.ping_interval.saturating_add(config.ping_timeout),
            };
            if deadline.is_some_and(|deadline| deadline <= now) {
                return Poll::Ready(Alarm::DeadlinePassed);
            } else if still_for >= patience {
                return Poll::Ready(Alarm::Dormant);
            }
            let next = after(now, PATIENCE);
            self.timer.as_mut().reset(deadline.map_or(next, |deadline| deadline.min(next)).into());
        }
    }
}
