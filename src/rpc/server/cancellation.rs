//! Tells a handler, and whatever it has started, that its answer is no longer wanted.
//!
//! This lives inside the call's state. tokio-util's token would be an allocation and four locks
//! for each call.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Poll, Waker};

use futures_util::task::AtomicWaker;
use tokio::sync::Notify;

use crate::failure::Failure;

/// A call, as its connection sees it.
pub(super) trait Cancellable: Send + Sync {
    /// The call has ended with this failure, or without one because its caller gave it up.
    fn cancel(&self, failure: Option<&Failure>);
}

#[derive(Default)]
pub(super) struct Cancellation {
    is_set: AtomicBool,
    task: AtomicWaker,
    others: Notify,
}

impl Cancellation {
    pub(super) fn set(&self) {
        self.is_set.store(true, SeqCst);
        self.task.wake();
        self.others.notify_waiters();
    }

    /// Has the handler's task look at its call again.
    pub(super) fn wake_task(&self) {
        self.task.wake();
    }

    pub(super) fn is_set(&self) -> bool {
        self.is_set.load(SeqCst)
    }

    /// For the handler's own task. Anyone else [waits](Cancellation::wait).
    pub(super) fn poll(&self, task: &Waker) -> Poll<()> {
        self.task.register(task);
        if self.is_set() { Poll::Ready(()) } else { Poll::Pending }
    }

    pub(super) async fn wait(&self) {
        // This hears every `notify_waiters` from the moment that it is made.
        let notified = self.others.notified();
        if !self.is_set() {
            notified.await;
        }
    }
}
