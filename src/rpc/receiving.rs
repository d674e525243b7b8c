//! A reader's waits for room: for the message that its sender is blocked on, and for what a chunk
//! decodes to. Both ends of a call go through these.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::runtime::Handle;
use tokio::time::sleep_until;

use super::{current_runtime_number, now};
use crate::breaker::waiter::{QueueTimer, Waiter};
use crate::breaker::{Reservation, Trip};
use crate::wire::DecodeError;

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

/// A chunk that has come, but whose decoding found the budget full.
///
/// All that it needs is known only once it is decoded. So it waits for what the failed try had
/// reached, and each try gets further. It fails as any stream does, when the queue stands still.
pub(super) struct UndecodedChunk {
    pub bytes: Bytes,
    /// Why the latest try failed.
    pub error: DecodeError,
    wanted_bytes: usize,
    room_wait: RoomWait,
}

impl UndecodedChunk {
    /// Keeps a chunk after a failed try, unless waiting cannot help.
    pub(super) fn new(bytes: Bytes, error: DecodeError) -> Result<Box<Self>, DecodeError> {
        let Some(wanted_bytes) = error.room_to_wait_for() else { return Err(error) };
        Ok(Box::new(Self { bytes, error, wanted_bytes, room_wait: RoomWait::default() }))
    }

    /// Waits for the room for another try, as the waiter that `begin` makes for so many bytes.
    pub(super) fn poll_room(
        &mut self,
        cx: &mut Context<'_>,
        runtime: &Handle,
        begin: impl FnOnce(usize) -> Waiter,
    ) -> Poll<Result<Reservation, Trip>> {
        self.room_wait.poll(cx, runtime, || begin(self.wanted_bytes))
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
