//! A server's connections, and which of them makes way when there is no room for another.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::task::JoinHandle;

use super::inbound::Inbound;
use crate::breaker::Reservation;
use crate::connection::{Cause, Connection};
use crate::failure::{Code, Failure};
use crate::util::lock;

/// So few connections without a HELLO are more likely real callers in mid-handshake than a flood.
const FEW_NEWCOMERS: usize = 8;

/// Whom [`Registry::evict`] leaves alone even when no other connection can go.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spare {
    Nobody,
    /// The one that was accepted last, and those in mid-handshake if they are few.
    Latest,
}

#[derive(Default)]
pub(super) struct Registry(Mutex<Connections>);

/// Ids rise, so each map has its oldest connection first.
#[derive(Default)]
struct Connections {
    last_id: u64,
    newcomers: BTreeMap<u64, Entry>,
    established: BTreeMap<u64, Entry>,
    is_closed: bool,
}

struct Entry {
    inbound: Arc<Inbound>,
    task: Option<JoinHandle<()>>,
    charge: Reservation,
}

impl Registry {
    /// Returns the connection's id, unless the server has stopped.
    pub(super) fn insert(&self, inbound: Arc<Inbound>, charge: Reservation) -> Option<u64> {
        let mut all = lock(&self.0);
        if all.is_closed {
            return None;
        }
        all.last_id += 1;
        let id = all.last_id;
        all.newcomers.insert(id, Entry { inbound, task: None, charge });
        Some(id)
    }

    pub(super) fn set_task(&self, id: u64, task: JoinHandle<()>) {
        let all = &mut *lock(&self.0);
        match all.newcomers.get_mut(&id).or(all.established.get_mut(&id)) {
            Some(entry) if !all.is_closed => entry.task = Some(task),
            _ => task.abort(),
        }
    }

    pub(super) fn establish(&self, id: u64) {
        let mut all = lock(&self.0);
        if let Some(entry) = all.newcomers.remove(&id) {
            all.established.insert(id, entry);
        }
    }

    pub(super) fn remove(&self, id: u64) {
        let mut all = lock(&self.0);
        let entry = all.newcomers.remove(&id).or_else(|| all.established.remove(&id));
        drop(all);
        drop(entry);
    }

    /// Closes the connection that matters least, and returns its charge once its socket is gone:
    /// one that has not said HELLO, or else one without a call.
    pub(super) async fn evict(&self, spare: Spare) -> Option<Reservation> {
        let (entry, says_goodbye) = {
            let all = &mut *lock(&self.0);
            let are_few = all.newcomers.len() < FEW_NEWCOMERS;
            let spared = (spare == Spare::Latest).then_some(all.last_id);
            let mut candidates = all.established.iter().take_while(|_| are_few);
            let closed = candidates.find_map(|(&id, entry)| {
                Some((id, (Some(id) != spared).then(|| evict_if_idle(&entry.inbound))??))
            });
            match closed {
                Some((id, was_open)) => (all.established.remove(&id)?, was_open),
                None if are_few && spare == Spare::Latest => return None,
                None => (all.newcomers.pop_first()?.1, false),
            }
        };
        if let Some(task) = entry.task {
            // An established connection gets one try at writing its GOODBYE.
            if !says_goodbye {
                task.abort();
            }
            task.await.ok();
        }
        Some(entry.charge)
    }

    pub(super) fn drain_all(&self) {
        let mut inbounds = Vec::new();
        self.close(|entry| inbounds.push(entry.inbound.clone()));
        inbounds.iter().for_each(|inbound| inbound.update(Connection::drain));
    }

    pub(super) fn abort_all(&self) {
        self.close(|entry| entry.task.iter().for_each(JoinHandle::abort));
    }

    fn close(&self, visit: impl FnMut(&Entry)) {
        let mut all = lock(&self.0);
        all.is_closed = true;
        all.newcomers.values().chain(all.established.values()).for_each(visit);
    }
}

/// Closes a connection unless that would interrupt a call, and then returns whether there is a
/// GOODBYE to write.
fn evict_if_idle(inbound: &Inbound) -> Option<bool> {
    inbound.update(|connection| {
        connection.is_idle().then(|| {
            let was_open = connection.closed().is_none();
            let message = "the node closed an idle connection to make room";
            connection.close(Cause::Evicted.with(Failure::temporary(Code::DRAINING, message)));
            was_open
        })
    })
}
