//! Callers that never pause, while their three nodes are upgraded one after the other.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::TryStreamExt;
use shardwire::bulk::{BULK, BulkRequest, Item};
use shardwire::{Bytes, Client, Failure, Remote};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::Outcome;
use crate::process::Listener;
use crate::protocol::{CHUNKS, ECHO, client_config, content};

const NODES: usize = 3;
const CALLERS: usize = 12;

/// So many calls are answered by each node before and after each step.
const CALLS_BETWEEN_STEPS: usize = 50;

#[derive(Default)]
struct Counts {
    answered: [AtomicUsize; NODES],
    sent_elsewhere: AtomicUsize,
    has_ended: AtomicBool,
}

pub async fn check(old: &str, new: &str) -> Outcome {
    let start = |_| Listener::start(old, "127.0.0.1:0");
    let mut listeners = (0..NODES).map(start).collect::<Outcome<Vec<_>>>()?;
    let (client, counts) = (Client::new(client_config())?, Arc::<Counts>::default());
    let nodes = Vec::from_iter(listeners.iter().map(|listener| client.remote(&listener.address)));
    let mut callers: JoinSet<_> =
        (0..CALLERS).map(|caller| keep_calling(caller, nodes.clone(), counts.clone())).collect();

    for listener in &mut listeners {
        until_all_answer(&counts, &mut callers).await?;
        // This blocks only the thread of `main`. The callers run on the runtime's own.
        listener.stop()?;
        *listener = Listener::start(new, &listener.address)?;
    }
    until_all_answer(&counts, &mut callers).await?;
    counts.has_ended.store(true, Relaxed);
    callers.join_all().await.into_iter().collect::<Result<(), _>>()?;
    listeners.iter_mut().try_for_each(Listener::stop)?;

    let answered: usize = counts.answered.iter().map(|count| count.load(Relaxed)).sum();
    let moved = counts.sent_elsewhere.load(Relaxed);
    assert!(moved > 0, "no call met a node that was away");
    println!(
        "{answered} calls answered and none lost; {moved} never ran, and went to the next node"
    );
    Ok(())
}

async fn until_all_answer(counts: &Counts, callers: &mut JoinSet<Result<(), Failure>>) -> Outcome {
    let waiting = async {
        for count in &counts.answered {
            let wanted = count.load(Relaxed) + CALLS_BETWEEN_STEPS;
            while count.load(Relaxed) < wanted {
                sleep(Duration::from_millis(1)).await;
            }
        }
    };
    tokio::select! {
        waited = timeout(Duration::from_secs(60), waiting) => Ok(waited?),
        ended = callers.join_next() => Err(format!("a call was lost: {ended:?}").into()),
    }
}

/// Only a call that is known never to have run is made again, so any other failure is a lost call.
async fn keep_calling(
    caller: usize,
    nodes: Vec<Remote>,
    counts: Arc<Counts>,
) -> Result<(), Failure> {
    let (mut number, mut node) = (caller, caller % NODES);
    while !counts.has_ended.load(Relaxed) {
        match call(&nodes[node], number).await {
            Ok(()) => {
                counts.answered[node].fetch_add(1, Relaxed);
                number += 1;
            }
            Err(failure) if failure.never_ran() && failure.is_temporary() => {
                counts.sent_elsewhere.fetch_add(1, Relaxed);
            }
            Err(failure) => return Err(failure),
        }
        node = (node + 1) % NODES;
    }
    Ok(())
}

async fn call(node: &Remote, number: usize) -> Result<(), Failure> {
    let size = [10, 5000, 70_000, 400_000, 1000][number % 5];
    match number % 4 {
        0 => {
            let mut stream = node.stream(CHUNKS, vec![size; 3]).await?;
            for _ in 0..3 {
                assert!(stream.try_next().await?.as_deref() == Some(&content(size)));
            }
            assert_eq!(*stream.reply().await?, 3);
        }
        1 => {
            let page = BulkRequest::new(Bytes::new(), vec![Item::new(0, "id", content(size))]);
            assert!(node.call(BULK, page).await?.outcomes().all(|outcome| outcome.is_ok()));
        }
        _ => assert!(*node.call(ECHO, content(size)).await? == content(size)),
    }
    Ok(())
}
