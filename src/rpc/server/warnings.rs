//! Warnings that peers can cause. The first of each kind is logged, and repeats are held back.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::rpc::now;
use crate::util::lock;

const QUIET: Duration = Duration::from_secs(60);

/// For each kind, when it was last logged and how many were held back since.
#[derive(Default)]
pub(super) struct Warnings(Mutex<BTreeMap<String, (Instant, u64)>>);

impl Warnings {
    /// `kind` comes from a fixed set, never from a peer.
    pub(super) fn warn(&self, kind: &str, message: fmt::Arguments<'_>) {
        let now = now();
        let mut kinds = lock(&self.0);
        if let Some((_, held_back)) =
            kinds.get_mut(kind).filter(|(logged, _)| now < *logged + QUIET)
        {
            *held_back += 1;
            return;
        }
        let before = kinds.insert(kind.to_owned(), (now, 0));
        drop(kinds);
        match before {
            Some((_, held_back @ 1..)) => tracing::warn!("{message} (and {held_back} like it)"),
            _ => tracing::warn!("{message}"),
        }
    }
}
