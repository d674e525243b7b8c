//! A reader's wait for room for the message that its sender is blocked on. Both ends of a call go
//! through this.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, ready};

use tokio::runtime::Handle;
use tokio::time::sleep_until;

use super::{current_runtime_number, now};
use crate::breaker::waiter::{QueueTimer, Waiter};
use crate::breaker::{Reservation, Trip};

/// A place in the budget's queue, while there is a message to wait for.
#[derive(Default)]
pub(super) struct RoomWait(Option<Box<Waiter>>);

impl RoomWait {
    pub(super) fn is_waiting(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn give_up(&mut self) {
        self.0 = None;
    }

    /// Waits for room for the whole message, as the waiter that `begin` makes. A reader that has a
    /// thread of its own borrows the connection's `runtime`.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        runtime: &Handle,
        begin: impl FnOnce() -> Waiter,
    ) -> Poll<Result<Reservation, Trip>> {
        let waiter = self.0.get_or_insert_with(|| Box::new(begin()));
        let reserved = waiter.poll(now(), cx.waker());
        if reserved.is_ready() {
            self.give_up();
        } else if let Some(timer) = waiter.timer(current_runtime_number()) {
            Handle::try_current().as_ref().unwrap_or(runtime).spawn(serve_queue(timer));
        }
        reserved
    }
}

/// Moves a budget's queue along, for as long as anyone is in it.
async fn serve_queue(mut timer: QueueTimer) {
    let mut sleep = pin!(sleep_until(now().into()));
    poll_fn(|cx| {
        while let Some(deadline) = timer.poll(now(), cx.waker()) {
            sleep.as_mut().reset(deadline.into());
            ready!(sleep.as_mut().poll(cx));
        }
        Poll::Ready(())
    })
    .await;
}
