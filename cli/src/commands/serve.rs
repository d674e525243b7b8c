//! `shardwire serve`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use shardwire::breaker::Breaker;
use shardwire::bulk::{BULK, BulkRequest, BulkResponse};
use shardwire::search::{Blocking, DataNode};
use shardwire::{CallContext, Code, Failure, Server};
use tokio::task::spawn_blocking;

use crate::arguments::{Serve, wrong_usage};
use crate::node::Node;
use crate::protocol::{DIGEST, INFO, NodeInfo};
use crate::signals::Signals;
use crate::{output, tls};

type Served = DataNode<Blocking<Node>>;

/// A shard's writer ends when it has been idle for between one and two of these.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(serve: Serve) -> Result<()> {
    let shards = Vec::from_iter(BTreeSet::from_iter(serve.shards));
    if let Some(shard) = shards.iter().find(|&&shard| shard >= serve.of) {
        wrong_usage(format_args!(
            "--of {} has the shards 0 to {}, and no shard {shard}",
            serve.of,
            serve.of - 1
        ));
    }
    let names: Vec<_> = shards.iter().take(output::MAX_LISTED_SHARDS).map(u32::to_string).collect();
    let config =
        serve.transport.config().node(format!("shards {} of {}", names.join(","), serve.of));
    let budget = Breaker::new(serve.transport.budget);
    let config = config.budget(budget.clone()).send_budget(budget);
    let server = tls::secure_server(Server::builder(config), &serve.transport)?;

    // Each shard holds a descriptor, for its lock. If this fails, the shard that lacks one says so.
    rlimit::increase_nofile_limit(u64::MAX).ok();
    let node =
        DataNode::new(Blocking::new(Node::open(&serve.data, &shards, serve.of, serve.mapping)?));
    let server = node
        .register(server)
        .serve_description()
        .with_state(node.clone())
        .handle(BULK, store)
        .handle_blocking(DIGEST, |node, shard, call| node.engine().get_ref().digest(shard, &call))
        .handle(INFO, |node, (), call| std::future::ready(Ok(describe(&node, &call.budget()))))
        .build()?;
    tokio::spawn(close_idle_writers(node.clone()));

    let mut signals = Signals::catch()?;
    let address = server.listen(&serve.listen).await.with_context(|| {
        format!("cannot listen on {} (choose another address with --listen)", serve.listen)
    })?;
    output::line(format_args!("listening on {address}"))?;
    if !address.ip().is_loopback() && serve.transport.tls_ca.is_none() {
        tracing::warn!(
            "without --tls-ca, anyone who reaches {address} can read and write every document"
        );
    }
    tracing::info!(
        shards = output::shards(&shards),
        of = serve.of,
        documents = node.engine().get_ref().documents(),
        "serving"
    );

    let stdin_closed =
        async { tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await };
    tokio::select! {
        () = signals.next() => {}
        _ = stdin_closed, if serve.stop_with_stdin => return Ok(()),
    }
    tokio::select! {
        finished = server.drain(serve.drain_timeout) => tracing::info!(finished, "drained"),
        () = signals.next() => tracing::warn!("stopped at once, on a second signal"),
    }
    Ok(())
}

async fn close_idle_writers(served: Served) {
    loop {
        tokio::time::sleep(IDLE_CHECK_INTERVAL).await;
        let served = served.clone();
        spawn_blocking(move || served.engine().get_ref().close_idle_writers()).await.ok();
    }
}

async fn store(
    node: Served,
    request: BulkRequest,
    call: CallContext,
) -> Result<BulkResponse, Failure> {
    // The call stays charged until the work has really ended.
    let storing = spawn_blocking(move || (node.engine().get_ref().store(&request, &call), call));
    let (response, call) =
        storing.await.map_err(|error| Failure::permanent(Code::INTERNAL, error))?;
    let response = response?;
    // The page is stored, so its answer must not be dropped for want of room.
    call.reserve_answer(shardwire::wire::to_bytes(&response, call.peer().versions())?.len())
        .await?;
    Ok(response)
}

fn describe(served: &Served, budget: &Breaker) -> NodeInfo {
    let node = served.engine().get_ref();
    NodeInfo {
        shards: node.numbers(),
        copy_ids: node.copy_ids(),
        of: node.of,
        mapping: node.mapping.to_string(),
        documents: node.documents(),
        open_contexts: served.open_contexts() as u64,
        budget_limit: budget.limit() as u64,
        budget_used: budget.used() as u64,
        budget_peak: budget.peak() as u64,
        budget_trips: budget.stats().first().map_or(0, |stats| stats.trips),
    }
}
