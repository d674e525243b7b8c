//! The node that asks, and checks each answer.

use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::{join_all, try_join_all};
use shardwire::bulk::{Item, PageSink, ShardCopies};
use shardwire::search::{Search, Shard};
use shardwire::{Client, Code, Failure, Remote};
use tokio::time::{sleep, timeout};

use crate::Outcome;
use crate::process::Listener;
use crate::protocol::{
    BUDGET_BYTES, CHUNKS, ECHO, Everything, FAIL, HANG, HANGING, REJECTED, SHARDS, client_config,
    content,
};

/// On both sides of each size at which a message is handled in another way.
const SIZES: [usize; 9] = [0, 1, 4000, 4200, 40_000, 262_000, 263_000, 700_000, 3_000_000];
const DOCUMENTS: u32 = 3000;

pub async fn check(program: &str) -> Outcome {
    let mut listener = Listener::start(program, "127.0.0.1:0")?;
    let client = Client::new(client_config())?;
    let node = client.remote(&listener.address);

    timeout(Duration::from_secs(120), async {
        calls(&node).await?;
        streams(&node).await?;
        cancellation(&node).await?;
        bulk_pages(&node).await?;
        search(&client, &node).await?;
        #[cfg(feature = "unreleased")]
        crate::unreleased::check(&client, &node).await?;
        assert_eq!(client.stats().connections_total, 1, "a connection was lost");

        // A stream that is open when its node begins to drain ends whole.
        let mut stream = node.stream(CHUNKS, vec![500_000; 20]).await?;
        stream.try_next().await?;
        listener.begin_drain();
        assert_eq!(*stream.reply().await?, 20);
        Outcome::Ok(())
    })
    .await??;
    client.close().await;
    listener.stop()?;
    assert_eq!(client.budget().used(), 0);
    println!("calls, streams, cancellation, bulk pages, a search and a drain: ok");
    Ok(())
}

async fn calls(node: &Remote) -> Outcome {
    let echo = async |size: usize| {
        assert_eq!(*node.call(ECHO, content(size)).await?, content(size));
        assert_eq!(*node.call(ECHO, content(size)).wait_for_room(100).await?, content(size));
        Ok::<_, Failure>(())
    };
    try_join_all([SIZES; 2].concat().into_iter().map(echo)).await?;

    let failure = node.call(FAIL, "over quota".to_owned()).header("tenant", "a").await.unwrap_err();
    assert_eq!((failure.code(), failure.message()), (REJECTED, "over quota"));
    assert_eq!((failure.is_temporary(), failure.detail("tenant")), (true, Some("a")));

    let refusal = node.call(ECHO, content(BUDGET_BYTES)).await.unwrap_err();
    assert_eq!((refusal.code(), refusal.never_ran()), (Code::TOO_LARGE, true));
    Ok(())
}

/// Together these want more than the budget, so some open without credit and wait for room.
async fn streams(node: &Remote) -> Outcome {
    let read = async |_| {
        let mut stream = node.stream(CHUNKS, SIZES.to_vec()).await?;
        for size in SIZES {
            assert_eq!(stream.try_next().await?.as_deref(), Some(&content(size)));
        }
        assert_eq!(*stream.reply().await?, SIZES.len());
        Ok::<_, Failure>(())
    };
    try_join_all((0..20).map(read)).await?;
    Ok(())
}

async fn cancellation(node: &Remote) -> Outcome {
    let until_hanging = async |count: usize| {
        while *node.call(HANGING, ()).await? != count {
            sleep(Duration::from_millis(1)).await;
        }
        Ok::<_, Failure>(())
    };
    let calls = join_all((0..10).map(|_| node.call(HANG, ()).into_future()));
    tokio::select! {
        ends = calls => panic!("{ends:?}"),
        hanging = until_hanging(10) => hanging?,
    }
    until_hanging(0).await?;
    let late = node.call(HANG, ()).timeout(Duration::from_millis(20)).await.unwrap_err();
    assert_eq!(late.code(), Code::TIMED_OUT);
    Ok(until_hanging(0).await?)
}

fn document(number: u32) -> Item {
    Item::new(number % SHARDS, number.to_be_bytes().to_vec(), content(1 + number as usize * 5))
}

async fn bulk_pages(node: &Remote) -> Outcome {
    let mut copies =
        (0..SHARDS).fold(ShardCopies::new(), |copies, shard| copies.shard(shard, [node.clone()]));
    for page in Vec::from_iter((0..DOCUMENTS).map(document)).chunks(300) {
        let outcomes = copies.write(page).await?;
        assert_eq!(outcomes, vec![Ok(()); page.len()]);
    }
    let outcomes = copies.write(&[document(0), Item::new(0, "empty", "")]).await?;
    let codes = outcomes.into_iter().map(|outcome| outcome.map_err(|failure| failure.code()));
    assert_eq!(Vec::from_iter(codes), [Ok(()), Err(REJECTED)]);
    Ok(())
}

/// The documents together are larger than the budget.
async fn search(client: &Client, node: &Remote) -> Outcome {
    let shards = (0..SHARDS).map(|shard| Shard::new(shard, [node.address()]));
    let results = Search::new(client, Everything {}, shards).size(DOCUMENTS as usize).await?;
    assert_eq!(results.total().value(), u64::from(DOCUMENTS));
    let mut fetch = results.fetch(());
    for expected in (0..DOCUMENTS).map(document) {
        let fetched = fetch.try_next().await?.ok_or("the fetch ended early")?;
        assert_eq!(fetched.hit().doc(), expected.id());
        assert_eq!(fetched.source(), Some(&expected.source()[..]));
    }
    assert!(fetch.try_next().await?.is_none());
    Ok(())
}
