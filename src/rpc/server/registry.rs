//! A server's connections, so that it can drain or cut them all.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::task::AbortHandle;

use super::connection::ListenerConnection;
use crate::connection::Connection;
use crate::util::lock;

#[derive(Default)]
pub(super) struct Registry(Mutex<Connections>);

#[derive(Default)]
struct Connections {
    last_id: u64,
    entries: BTreeMap<u64, RegisteredConnection>,
    is_closed: bool,
}

struct RegisteredConnection {
    connection: Arc<ListenerConnection>,
    task: Option<AbortHandle>,
}

impl Registry {
    /// Returns the connection's id, unless the server has stopped.
    pub(super) fn insert(&self, connection: Arc<ListenerConnection>) -> Option<u64> {
        let mut all = lock(&self.0);
        if all.is_closed {
            return None;
        }
        all.last_id += 1;
        let id = all.last_id;
        all.entries.insert(id, RegisteredConnection { connection, task: None });
        Some(id)
    }

    pub(super) fn set_task(&self, id: u64, task: AbortHandle) {
        let all = &mut *lock(&self.0);
        match all.entries.get_mut(&id) {
            Some(entry) if !all.is_closed => entry.task = Some(task),
            _ => task.abort(),
        }
    }

    pub(super) fn remove(&self, id: u64) {
        let entry = lock(&self.0).entries.remove(&id);
        drop(entry);
    }

    pub(super) fn drain_all(&self) {
        let mut connections = Vec::new();
        self.close(|entry| connections.push(entry.connection.clone()));
        connections.iter().for_each(|connection| connection.update(Connection::drain));
    }

    pub(super) fn abort_all(&self) {
        self.close(|entry| entry.task.iter().for_each(AbortHandle::abort));
    }

    fn close(&self, visit: impl FnMut(&RegisteredConnection)) {
        let mut all = lock(&self.0);
        all.is_closed = true;
        all.entries.values().for_each(visit);
    }
}
