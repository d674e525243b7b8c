//! What a call keeps for interceptors, observers and prefixes. A call without those has none of it.

use std::any::Any;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use crate::failure::Failure;
use crate::frame::Name;
use crate::rpc::now;
use crate::util::lock;

pub(super) struct Details {
    /// The name that the caller gave, unless an action has exactly that.
    pub name: Option<Name>,
    /// Set once all interceptors have run.
    pub values: OnceLock<Values>,
    pub began: Instant,
    pub sent_bytes: AtomicU64,
    pub received_bytes: AtomicU64,
    outcome: Mutex<Option<Result<(), Failure>>>,
}

impl Details {
    pub(super) fn new(name: Option<Name>, body_bytes: usize) -> Self {
        Self {
            name,
            values: OnceLock::new(),
            began: now(),
            sent_bytes: AtomicU64::new(0),
            received_bytes: AtomicU64::new(body_bytes as u64),
            outcome: Mutex::default(),
        }
    }

    /// The first outcome counts, since that is the one that the caller gets.
    pub(super) fn settle(&self, outcome: impl FnOnce() -> Result<(), Failure>) {
        lock(&self.outcome).get_or_insert_with(outcome);
    }

    pub(super) fn overrule(&self, outcome: Result<(), Failure>) {
        *lock(&self.outcome) = Some(outcome);
    }

    pub(super) fn take_outcome(&self) -> Option<Result<(), Failure>> {
        lock(&self.outcome).take()
    }
}

/// There are only ever a few, so a list is quicker than a map.
#[derive(Default)]
pub(super) struct Values(Vec<Box<dyn Any + Send + Sync>>);

impl Values {
    pub(super) fn insert<T: Send + Sync + 'static>(&mut self, value: T) {
        self.0.retain(|other| !other.is::<T>());
        self.0.push(Box::new(value));
    }

    pub(super) fn get<T: 'static>(&self) -> Option<&T> {
        self.0.iter().find_map(|value| value.downcast_ref())
    }
}
