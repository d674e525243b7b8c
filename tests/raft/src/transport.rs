//! openraft's three calls as shardwire actions. This is all that an application needs to write.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{Either, select};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::VoteOf;
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use serde::Serialize;
use serde::de::DeserializeOwned;
use shardwire::{
    Action, Bytes, Client, Code, Failure, Priority, Remote, ServerBuilder, UploadAction,
};
use tokio::io::AsyncReadExt;
use tokio::time::Instant;

use crate::store::{Raft, Snapshot, Types};

const APPEND: Action<Bytes, Bytes> = Action::new("raft/append").priority(Priority::Urgent);
const VOTE: Action<Bytes, Bytes> = Action::new("raft/vote").priority(Priority::Urgent);
const SNAPSHOT: UploadAction<Bytes, Bytes, Bytes> = UploadAction::new("raft/snapshot");

pub fn register(server: ServerBuilder, raft: &Raft) -> ServerBuilder {
    let (appending, voting, installing) = (raft.clone(), raft.clone(), raft.clone());
    server
        .handle(APPEND, move |request, _| {
            let raft = appending.clone();
            async move { encode(&raft.append_entries(decode(&request)?).await.map_err(stopped)?) }
        })
        .handle(VOTE, move |request, _| {
            let raft = voting.clone();
            async move { encode(&raft.vote(decode(&request)?).await.map_err(stopped)?) }
        })
        .handle_upload(SNAPSHOT, move |request, chunks, _| {
            let raft = installing.clone();
            async move {
                let ((vote, meta), mut data) = (decode(&request)?, Vec::new());
                chunks.into_reader().read_to_end(&mut data).await?;
                let snapshot = Snapshot { meta, snapshot: data.into() };
                encode(&raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)?)
            }
        })
}

/// How long each append that had entries took, whether or not it succeeded.
pub type AppendTimes = Arc<Mutex<Vec<Duration>>>;

pub struct Peers(pub Client, pub AppendTimes);

pub struct Peer(Remote, AppendTimes);

impl RaftNetworkFactory<Types> for Peers {
    type Network = Peer;

    async fn new_client(&mut self, _: u64, node: &BasicNode) -> Peer {
        Peer(self.0.remote(&node.addr), self.1.clone())
    }
}

impl Peer {
    async fn call<Reply: DeserializeOwned>(
        &self,
        action: Action<Bytes, Bytes>,
        request: impl Serialize,
        option: RPCOption,
    ) -> Result<Reply, Failure> {
        let call = self.0.call(action, encode(&request)?).timeout(option.hard_ttl());
        decode(&*call.await?)
    }

    async fn send_snapshot(
        &self,
        vote: VoteOf<Types>,
        snapshot: Snapshot,
    ) -> Result<SnapshotResponse<Types>, Failure> {
        let mut upload = self.0.upload(SNAPSHOT, encode(&(vote, snapshot.meta))?).await?;
        upload.send_reader(&snapshot.snapshot[..]).await?;
        decode(&*upload.finish().await?)
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let (started, has_entries) = (Instant::now(), !request.entries.is_empty());
        let appended = self.call(APPEND, request, option).await;
        self.1
            .lock()
            .expect("nothing panics with the lock")
            .extend(has_entries.then(|| started.elapsed()));
        appended.map_err(|failure| Unreachable::new(&failure).into())
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.call(VOTE, request, option).await.map_err(|failure| Unreachable::new(&failure).into())
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        match select(Box::pin(self.send_snapshot(vote, snapshot)), Box::pin(cancel)).await {
            Either::Left((sent, _)) => sent.map_err(|failure| Unreachable::new(&failure).into()),
            Either::Right((closed, _)) => Err(closed.into()),
        }
    }
}

fn encode(value: &impl Serialize) -> Result<Bytes, Failure> {
    let bytes =
        postcard::to_stdvec(value).map_err(|error| Failure::permanent(Code::INTERNAL, error));
    Ok(bytes?.into())
}

fn decode<T: DeserializeOwned>(bytes: &Bytes) -> Result<T, Failure> {
    postcard::from_bytes(bytes).map_err(|error| Failure::permanent(Code::BAD_MESSAGE, error))
}

fn stopped(error: impl std::fmt::Display) -> Failure {
    Failure::temporary(Code::UNAVAILABLE, error)
}
