//! What programs can come to rely on without any signature saying so.

use std::error::Error;

use shardwire::breaker::{Breaker, Charged, Reservation, Share, Tally, Trip};
use shardwire::bulk::{CopyGuard, Indexer, JobError, PageStamp, Progress, ShardCopies};
use shardwire::frame::FrameError;
use shardwire::replica::{Gate, NotCurrent};
use shardwire::schema::SchemaError;
use shardwire::search::{
    Attempt, Cursor, CursorError, DataNode, Fetch, FetchBatch, FetchWindow, Fetched, Fusion, Hit,
    MissingHit, Pages, PartialFetch, PointInTime, Router, Search, SearchError, SearchResults,
    ShardQuery, ShardResult, SortKeyError, Sources, Wanted,
};
use shardwire::testing::{Link, Network, Node, OpenCall, Shape, Socket, TestCall, TestQuery};
use shardwire::wire::{DecodeError, EncodeError};
use shardwire::{
    Action, Call, CallContext, ChunkReceiver, ChunkSender, Client, ClientBuilder, Config,
    ConfigError, DuplexSender, FailedDial, Failure, Remote, RemoteService, Server, ServerBuilder,
    Streaming, Upload,
};

use crate::support::cluster::{Numbers, Toy};

// These fail by not compiling.
const _: fn() = || {
    fn shared<T: Send + Sync + Unpin>() {}
    fn movable<T: Send + Unpin>() {}
    fn error<T: Error + Send + Sync + 'static>() {}

    shared::<(Breaker, Charged<String>, Reservation, Tally, Config)>();
    shared::<(Client, ClientBuilder, Remote, Call<Action<(), ()>, ()>)>();
    shared::<(Server, ServerBuilder, CallContext, ChunkSender<()>)>();
    shared::<(DataNode<Toy>, ShardQuery<Numbers>, ShardResult<Numbers>, Sources)>();
    shared::<(FetchWindow<Numbers>, Wanted<'_, Numbers>)>();
    shared::<(Search<Numbers>, SearchResults<Numbers>, Hit, Fetched)>();
    shared::<(Indexer, Progress, ShardCopies, CopyGuard, PageStamp, Gate)>();
    shared::<(Router, Attempt, MissingHit, Share, FailedDial)>();
    shared::<(PointInTime, Cursor, Fusion, FetchBatch, RemoteService<(), ()>)>();
    shared::<(Network, Node, Link, Shape)>();
    movable::<(Upload<()>, DuplexSender<()>, ChunkReceiver<()>, Pages<Numbers>)>();
    movable::<(Socket, TestCall, OpenCall, TestQuery<Numbers>)>();
    movable::<(Streaming<()>, Fetch<Numbers>, PartialFetch<Numbers>)>();

    error::<Failure>();
    error::<Trip>();
    error::<ConfigError>();
    error::<DecodeError>();
    error::<EncodeError>();
    error::<FrameError>();
    error::<SearchError>();
    error::<SortKeyError>();
    error::<CursorError>();
    error::<SchemaError>();
    error::<JobError>();
    error::<NotCurrent>();
};
