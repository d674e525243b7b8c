//! The clock by which a fetch gives up on a node.
//!
//! A fetch moves only while its reader polls it, and a reader may look in now and then. The time
//! between a wake-up and the next poll is the reader's, so it does not count against the node.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use tokio::time::sleep_until;

use super::now;
use crate::util::{after, lock};

/// A timeout that runs only while the reader is waiting for the node.
pub(super) struct StallTimer {
    timeout: Duration,
    deadline: Instant,
    relay: Arc<Relay>,
}

/// Passes wake-ups on to the reader, and notes the first since its last poll.
#[derive(Default)]
struct Relay {
    reader: AtomicWaker,
    woken: Mutex<Option<Instant>>,
}

impl StallTimer {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { timeout, deadline: after(now(), timeout), relay: Arc::default() }
    }

    pub(super) fn restart(&mut self) {
        self.deadline = after(now(), self.timeout);
        *lock(&self.relay.woken) = None;
    }

    /// Gives `None` if the time runs out first. What is left of it holds for the next wait.
    pub(super) async fn wait<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, mut timer) = (pin!(work), pin!(sleep_until(self.deadline.into())));
        let waker = Waker::from(self.relay.clone());
        poll_fn(|cx| {
            self.relay.reader.register(cx.waker());
            if let Some(woken) = lock(&self.relay.woken).take() {
                self.deadline += now().saturating_duration_since(woken);
            }
            if let Poll::Ready(output) = work.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Poll::Ready(Some(output));
            }
            if timer.deadline() != self.deadline.into() {
                timer.as_mut().reset(self.deadline.into());
            }
            timer.as_mut().poll(cx).map(|()| None)
        })
        .await
    }
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        lock(&self.woken).get_or_insert_with(now);
        self.reader.wake();
    }
}
