//! A log and a state machine in memory. The state is all that was ever written, end to end.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};
use std::io;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, IOFlushed, LogState, RaftLogStorage, RaftStateMachine};
use openraft::type_config::alias::{
    EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf, VoteOf,
};
use openraft::{EntryPayload, RaftLogReader, RaftSnapshotBuilder};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Write(pub Bytes);

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

openraft::declare_raft_types!(pub Types: D = Write, R = ());

pub type Raft = openraft::Raft<Types, Store>;
pub type Snapshot = SnapshotOf<Types, Bytes>;

#[derive(Clone, Default)]
pub struct Store(Arc<Mutex<Stored>>);

#[derive(Default)]
pub struct Stored {
    vote: Option<VoteOf<Types>>,
    log: BTreeMap<u64, EntryOf<Types>>,
    purged: Option<LogIdOf<Types>>,
    applied: SnapshotMetaOf<Types>,
    snapshot: Option<Snapshot>,
    pub state: Vec<u8>,
    /// The length of the snapshot that came from a leader, if one has.
    pub installed_bytes: Option<usize>,
}

impl Store {
    pub fn lock(&self) -> MutexGuard<'_, Stored> {
        self.0.lock().expect("nothing panics with the lock")
    }
}

impl RaftLogReader<Types> for Store {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        Ok(self.lock().log.range(range).map(|(_, entry)| entry.clone()).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.lock().vote)
    }
}

impl RaftLogStorage<Types> for Store {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let stored = self.lock();
        let last = stored.log.values().next_back().map(|entry| entry.log_id);
        Ok(LogState { last_purged_log_id: stored.purged, last_log_id: last.or(stored.purged) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.lock().vote = Some(*vote);
        Ok(())
    }

    async fn append<I: IntoIterator<Item = EntryOf<Types>> + Send>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        self.lock().log.extend(entries.into_iter().map(|entry| (entry.log_id.index, entry)));
        flushed.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.lock().log.retain(|&index, _| last.is_some_and(|last| index <= last.index));
        Ok(())
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        let mut stored = self.lock();
        stored.log.retain(|&index, _| index > last.index);
        stored.purged = Some(last);
        Ok(())
    }
}

impl RaftStateMachine<Types> for Store {
    type SnapshotData = Bytes;
    type SnapshotBuilder = Self;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let applied = self.lock().applied.clone();
        Ok((applied.last_log_id, applied.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let mut stored = self.lock();
            stored.applied.last_log_id = Some(entry.log_id);
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(Write(data)) => stored.state.extend_from_slice(&data),
                EntryPayload::Membership(members) => {
                    stored.applied.last_membership =
                        StoredMembershipOf::<Types>::new(Some(entry.log_id), members);
                }
            }
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        data: Bytes,
    ) -> io::Result<()> {
        let mut stored = self.lock();
        (stored.applied, stored.state) = (meta.clone(), data.to_vec());
        stored.installed_bytes = Some(data.len());
        stored.snapshot = Some(Snapshot { meta: meta.clone(), snapshot: data });
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.lock().snapshot.clone())
    }
}

impl RaftSnapshotBuilder<Types> for Store {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let mut stored = self.lock();
        let snapshot =
            Snapshot { meta: stored.applied.clone(), snapshot: stored.state.clone().into() };
        Ok(stored.snapshot.insert(snapshot).clone())
    }
}
