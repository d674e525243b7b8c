//! How the indexer finds a size of batch that is in time, and finds room.

use std::future::ready;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use shardwire::bulk::{BULK, Indexer, Item, Page, PageSink, PageSource, ShardCopies};
use shardwire::testing::Network;
use shardwire::{Code, Config, Failure, Server};

const TIMEOUT: Duration = Duration::from_secs(60);

/// So many pages of 10,000 documents.
struct Pages(usize);

impl PageSource for Pages {
    type Cursor = usize;

    async fn read(&mut self, cursor: Option<&usize>) -> Result<Option<Page<usize>>, Failure> {
        let page = cursor.copied().unwrap_or(0);
        let items = (0..10_000).map(|number| Item::new(0, number.to_string(), "x"));
        Ok((page < self.0).then(|| Page::new(items.collect(), page + 1)))
    }
}

/// `takes` gets the number of the request, and its items.
struct Timed<F> {
    takes: F,
    sizes: Vec<usize>,
}

impl<F: Fn(usize, &[Item]) -> Duration + Send> PageSink for Timed<F> {
    async fn write(&mut self, items: &[Item]) -> Result<Vec<Result<(), Failure>>, Failure> {
        let took = (self.takes)(self.sizes.len(), items);
        self.sizes.push(items.len());
        tokio::time::sleep(took.min(TIMEOUT)).await;
        match took < TIMEOUT {
            true => Ok(vec![Ok(()); items.len()]),
            false => Err(Failure::temporary(Code::TIMED_OUT, "timed out")),
        }
    }
}

/// BULK-3. The last 100 documents take a second each, so any 50 of them are in time.
#[tokio::test(start_paused = true)]
async fn halving_saves_a_page_whose_slow_documents_come_last() {
    let cost = |item: &Item| {
        let number: usize = str::from_utf8(item.id()).unwrap().parse().unwrap();
        Duration::from_millis(if number >= 9_900 { 1_000 } else { 1 })
    };
    let mut sink = Timed { takes: |_, items: &[Item]| items.iter().map(cost).sum(), sizes: vec![] };
    let result = Indexer::new().run(&mut Pages(1), &mut sink, &mut None).await;
    assert!(result.is_ok(), "{result:?}: {:?}", sink.sizes);
    assert!(sink.sizes.len() < 50, "{result:?}: {:?}", sink.sizes);
}

/// A request takes 31 s whatever its size, but for a stall at the start.
#[tokio::test(start_paused = true)]
async fn the_size_recovers_from_a_stall_when_a_commit_takes_over_half_the_timeout() {
    let takes = |request, _: &[Item]| if request < 13 { TIMEOUT } else { Duration::from_secs(31) };
    let mut sink = Timed { takes, sizes: vec![] };
    Indexer::new().run(&mut Pages(3), &mut sink, &mut None).await.unwrap();
    assert!(sink.sizes.len() < 1_000, "{} requests for 3 pages", sink.sizes.len());
}

/// A node cannot always tell that what it builds from a page will never fit beside that page.
#[tokio::test(start_paused = true)]
async fn a_page_that_keeps_finding_no_room_is_halved() {
    struct Small(usize);

    impl PageSink for Small {
        async fn write(&mut self, items: &[Item]) -> Result<Vec<Result<(), Failure>>, Failure> {
            // Only the first half of a page has large documents.
            let is_large =
                |item: &&Item| str::from_utf8(item.id()).unwrap().parse::<u32>().unwrap() < 5000;
            if items.iter().filter(is_large).count() > 3000 {
                return Err(
                    Failure::temporary(Code::OVER_BUDGET, "no room").with_detail("wanted", 1)
                );
            }
            self.0 += items.len();
            Ok(vec![Ok(()); items.len()])
        }
    }

    let mut sink = Small(0);
    Indexer::new().run(&mut Pages(3), &mut sink, &mut None).await.unwrap();
    assert!(sink.0 >= 30_000, "{} items were stored", sink.0);
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_is_busy_does_not_hide_that_another_has_no_room() {
    let network = Network::default();
    let requests = AtomicUsize::new(0);
    let busy = Server::builder(Config::default()).handle(BULK, move |page, _| {
        ready(match requests.fetch_add(1, Relaxed) % 3 {
            2 => Err(Failure::temporary(Code::UNAVAILABLE, "it is merging")),
            _ => Ok(page.items().iter().map(|_| Ok(())).collect()),
        })
    });
    let small = Server::builder(Config::default()).handle(BULK, |page, _| {
        ready(match page.items().len() {
            ..=6000 => Ok(page.items().iter().map(|_| Ok(())).collect()),
            _ => Err(Failure::temporary(Code::OVER_BUDGET, "no room").with_detail("wanted", 1)),
        })
    });
    let servers = [busy.build().unwrap(), small.build().unwrap()];
    network.node("a").serve(&servers[0]);
    network.node("b").serve(&servers[1]);
    let client = network.node("loader").client(Config::default()).build().unwrap();
    let mut sink = ShardCopies::new().shard(0, ["a", "b"].map(|name| client.remote(name)));
    Indexer::new().run(&mut Pages(1), &mut sink, &mut None).await.unwrap();
}
