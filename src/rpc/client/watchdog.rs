//! Guards a call whose connection is driven by another runtime.
//!
//! A connection's task keeps the timeouts of its calls, and runs where the connection was dialled.
//! That runtime may be kept but idle, as one is between two calls of `block_on`. So a call from
//! elsewhere keeps its own time.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::runtime;
use tokio::time::{Sleep, sleep_until};

use super::connection::{CallerConnection, DriverActivity};
use crate::connection::{Config, Key, timed_out};
use crate::rpc::io::lost;
use crate::rpc::{current_runtime, now};
use crate::util::after;

/// How long a connection's task may leave a request unwritten, without having had a turn.
const PATIENCE: Duration = Duration::from_millis(500);

/// A watchdog that is made only when its call is polled on another runtime than its connection's.
#[derive(Default)]
pub(super) struct LazyWatchdog(Option<Box<Watchdog>>);

impl LazyWatchdog {
    /// Is ready once the watchdog has failed the call.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        (connection, key): (&CallerConnection, Key),
        config: &Config,
        (action, deadline): (&str, Option<Instant>),
    ) -> Poll<()> {
        // A call may move from one runtime to another.
        let Some(here) = current_runtime().filter(|&here| here != connection.runtime.id()) else {
            return Poll::Pending;
        };
        self.0.take_if(|watchdog| watchdog.runtime != here);
        let watchdog = self.0.get_or_insert_with(|| Box::new(Watchdog::new(here)));
        let failure = match ready!(watchdog.poll(cx, (connection, key), config, deadline)) {
            Alarm::DeadlinePassed => timed_out(action),
            Alarm::Dormant => {
                connection.retire();
                lost("the runtime that dialled it is not running; keep that runtime going")
            }
        };
        connection.update(|connection| connection.interrupt(key, &failure));
        Poll::Ready(())
    }
}

struct Watchdog {
    /// Where its timer runs.
    runtime: runtime::Id,
    timer: Pin<Box<Sleep>>,
    /// The task's count of turns, and since when it has been that.
    turns: u64,
    still_since: Instant,
}

enum Alarm {
    DeadlinePassed,
    /// The task has neglected the request, or has not run for as long as it takes to give up a
    /// silent peer.
    Dormant,
}

impl Watchdog {
    fn new(runtime: runtime::Id) -> Self {
        // The timer fires at once, so the first poll learns the real count of turns.
        Self { runtime, timer: Box::pin(sleep_until(now().into())), turns: 0, still_since: now() }
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        (connection, key): (&CallerConnection, Key),
        config: &Config,
        deadline: Option<Instant>,
    ) -> Poll<Alarm> {
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let now = now();
            let DriverActivity { turns, neglected_since } = connection.driver_activity(now, key);
            if turns != self.turns {
                (self.turns, self.still_since) = (turns, now);
            }
            let gives_up = match neglected_since {
                Some(since) => after(since, PATIENCE),
                None => after(
                    self.still_since,
                    config.ping_interval.saturating_add(config.ping_timeout),
                ),
            };
            if deadline.is_some_and(|deadline| deadline <= now) {
                return Poll::Ready(Alarm::DeadlinePassed);
            } else if gives_up <= now {
                return Poll::Ready(Alarm::Dormant);
            }
            let next = gives_up.min(after(now, PATIENCE));
            self.timer.as_mut().reset(deadline.map_or(next, |deadline| deadline.min(next)).into());
        }
    }
}
