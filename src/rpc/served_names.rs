//! The names under prefixes that are known to be real, and so may be kept.

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};

use crate::connection::{Config, MAX_NAME_BYTES};

/// A value for each name. A name is added only once it has been served, and only up to a limit, so
/// that a stranger cannot fill the map.
pub(super) struct ServedNames<T>(RwLock<HashMap<Box<[u8]>, T>>);

impl<T: Clone> ServedNames<T> {
    pub(super) fn get(&self, name: &[u8]) -> Option<T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).get(name).cloned()
    }

    /// Returns whether the name is kept now. One that was there keeps its value.
    pub(super) fn keep(&self, name: &[u8], value: T, config: &Config) -> bool {
        if name.len() > MAX_NAME_BYTES {
            return false;
        }
        let mut names = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if names.len() < config.max_prefix_names {
            names.entry(name.into()).or_insert(value);
        }
        names.contains_key(name)
    }
}

impl<T> Default for ServedNames<T> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}
