//! What a call keeps for interceptors, observers and prefixes. A call without those has none of it.

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use crate::connection::Config;
use crate::failure::Failure;
use crate::frame::Name;
use crate::rpc::now;
use crate::rpc::served_names::ServedNames;
use crate::send_budget::{Estimate, NO_NAME, NameId};
use crate::util::lock;

pub(super) struct CallExtras {
    /// The name that the caller gave, unless an action has exactly that.
    pub name: Option<Name>,
    pub is_vouched_for: AtomicBool,
    /// Present under a prefix.
    pub estimate: Option<NamedEstimate>,
    /// Set once all interceptors have run.
    pub extensions: OnceLock<Extensions>,
    pub began: Instant,
    pub sent_bytes: AtomicU64,
    pub received_bytes: AtomicU64,
    outcome: Mutex<Option<Result<(), Failure>>>,
}

impl CallExtras {
    pub(super) fn new(
        name: Option<Name>,
        estimate: Option<NamedEstimate>,
        body_bytes: usize,
    ) -> Self {
        Self {
            name,
            is_vouched_for: AtomicBool::new(false),
            estimate,
            extensions: OnceLock::new(),
            began: now(),
            sent_bytes: AtomicU64::new(0),
            received_bytes: AtomicU64::new(body_bytes as u64),
            outcome: Mutex::default(),
        }
    }

    /// Each kept name has flows of its own in the send budget. Two with one checksum share them.
    pub(super) fn name_id(&self) -> NameId {
        let is_kept = self.estimate.as_ref().is_some_and(|it| it.belongs_in.is_none());
        self.name
            .as_ref()
            .filter(|_| is_kept)
            .map_or(NO_NAME, |name| crc32fast::hash(name.as_bytes()))
    }

    /// Records that the name is a real one, so that later calls of it use this call's estimate.
    pub(super) fn keep_name(&self, config: &Config) {
        let was_known = self.is_vouched_for.swap(true, Relaxed);
        if let (Some(name), Some(estimate), false) = (&self.name, &self.estimate, was_known)
            && let Some(names) = &estimate.belongs_in
        {
            names.keep(name.as_bytes(), estimate.value.clone(), config);
        }
    }

    /// The first outcome counts, since that is the one that the caller gets.
    pub(super) fn record_outcome(&self, outcome: impl FnOnce() -> Result<(), Failure>) {
        lock(&self.outcome).get_or_insert_with(outcome);
    }

    pub(super) fn replace_outcome(&self, outcome: Result<(), Failure>) {
        *lock(&self.outcome) = Some(outcome);
    }

    pub(super) fn take_outcome(&self) -> Option<Result<(), Failure>> {
        lock(&self.outcome).take()
    }
}

/// How long the answers of one name are. If a prefix had one estimate, a name with long answers would
/// have the calls of all others wait for room.
pub(super) struct NamedEstimate {
    pub value: Arc<Estimate>,
    /// The map that is to keep the estimate, if the name is not in it yet.
    belongs_in: Option<Arc<Estimates>>,
}

pub(super) type Estimates = ServedNames<Arc<Estimate>>;

impl NamedEstimate {
    pub(super) fn find(estimates: &Arc<Estimates>, name: &Name, declared: &Estimate) -> Self {
        match estimates.get(name.as_bytes()) {
            Some(value) => Self { value, belongs_in: None },
            None => {
                let value = Arc::new(declared.without_history());
                Self { value, belongs_in: Some(estimates.clone()) }
            }
        }
    }
}

/// There are only ever a few, so a list is quicker than a map.
#[derive(Default)]
pub(super) struct Extensions(Vec<Box<dyn Any + Send + Sync>>);

impl Extensions {
    pub(super) fn insert<T: Send + Sync + 'static>(&mut self, value: T) {
        self.0.retain(|other| !other.is::<T>());
        self.0.push(Box::new(value));
    }

    pub(super) fn get<T: 'static>(&self) -> Option<&T> {
        self.0.iter().find_map(|value| value.downcast_ref())
    }
}
