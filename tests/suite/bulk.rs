//! The page indexer, against a node that stores what it is not told to fail.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use shardwire::bulk::{
    BULK, Indexer, Item, JobError, Page, PageSink, PageSource, ShardCopies, State, Status, Step,
};
use shardwire::{Action, Bytes, Code, Config, Failure, Server};

use crate::support::*;

/// Documents 0 to `count`, 500 to a page.
struct Numbered {
    count: usize,
    size: fn(usize) -> usize,
    failures: Vec<Failure>,
}

fn numbered(count: usize) -> Numbered {
    Numbered { count, size: |_| 10, failures: Vec::new() }
}

impl PageSource for Numbered {
    type Cursor = usize;

    async fn read(&mut self, cursor: Option<&usize>) -> Result<Option<Page<usize>>, Failure> {
        self.failures.pop().map_or(Ok(()), Err)?;
        let start = cursor.copied().unwrap_or(0);
        let end = self.count.min(start + 500);
        let items =
            (start..end).map(|number| Item::new(0, number.to_string(), bytes((self.size)(number))));
        Ok((start < end).then(|| Page::new(items.collect(), end)))
    }
}

#[derive(Default)]
struct Stored {
    documents: BTreeMap<usize, Bytes>,
    /// The number of items in each request.
    requests: Vec<usize>,
}

struct Store {
    link: Link,
    stored: Arc<Mutex<Stored>>,
    cursor: Option<usize>,
}

impl Store {
    /// `fails` gets the number of the request, from 0, and that of the document.
    fn new(
        config: Config,
        fails: impl Fn(usize, usize) -> Option<Failure> + Send + Sync + 'static,
    ) -> Self {
        let stored = Arc::new(Mutex::new(Stored::default()));
        let shared = stored.clone();
        let server = Server::builder(config).handle(BULK, move |request, _| {
            let Stored { documents, requests } = &mut *shared.lock().unwrap();
            let outcomes = request.items().iter().map(|item| {
                let number = str::from_utf8(item.id()).unwrap().parse().unwrap();
                fails(requests.len(), number).map_or(Ok(()), Err)?;
                documents.insert(number, Bytes::copy_from_slice(item.source()));
                Ok(())
            });
            let response = outcomes.collect();
            requests.push(request.items().len());
            std::future::ready(Ok(response))
        });
        Self { link: Link::simulated(server, Config::default()), stored, cursor: None }
    }

    async fn index(
        &mut self,
        indexer: Indexer,
        mut source: Numbered,
    ) -> (Result<Status, JobError>, Status) {
        let (progress, mut sink) =
            (indexer.progress(), ShardCopies::new().shard(0, [self.link.node.clone()]));
        (indexer.run(&mut source, &mut sink, &mut self.cursor).await, progress.status())
    }

    /// Returns how many documents are stored, and the requests' sizes.
    async fn finish(self) -> (usize, Vec<usize>) {
        self.link.finish().await;
        let stored = self.stored.lock().unwrap();
        (stored.documents.len(), stored.requests.clone())
    }
}

fn busy() -> Failure {
    Failure::temporary(Code::OVER_BUDGET, "the write queue is full")
}

fn conflict() -> Failure {
    Failure::permanent(Code::INVALID_DOCUMENT, "not a number")
}

fn counts(status: &Status) -> (State, [u64; 5]) {
    (
        status.state,
        [
            status.documents,
            status.pages,
            status.write_failures,
            status.read_failures,
            status.retries,
        ],
    )
}

/// BULK-2
#[tokio::test(start_paused = true)]
async fn a_page_with_temporary_failures_counts_once_and_is_sent_again_whole() {
    let mut store = Store::new(Config::default(), |request, number| {
        (request == 0 && number % 63 == 0).then(busy)
    });
    let (result, _) = store.index(Indexer::new(), numbered(500)).await;
    assert_eq!(
        (counts(&result.unwrap()), store.cursor),
        ((State::Finished, [500, 1, 1, 0, 1]), Some(500))
    );
    assert_eq!(store.finish().await, (500, vec![500, 500]));
}

/// BULK-2
#[tokio::test(start_paused = true)]
async fn one_irrecoverable_item_fails_the_job_without_a_retry() {
    type Fails = fn(usize, usize) -> Option<Failure>;
    let every: Fails = |_, _| Some(conflict());
    let one_among_temporary: Fails =
        |_, number| if number == 77 { Some(conflict()) } else { (number < 9).then(busy) };
    for (fails, first, failed) in [(every, 0, 500), (one_among_temporary, 77, 10)] {
        let mut store = Store::new(Config::default(), fails);
        let (result, status) = store.index(Indexer::new(), numbered(2000)).await;
        let error = result.unwrap_err();
        assert_eq!((counts(&status), store.cursor), ((State::Failed, [0, 0, 1, 0, 0]), None));
        assert_eq!((error.item().unwrap().0, error.failed_items()), (first, failed));
        assert_eq!(
            error.to_string(),
            format!("document \"{first}\" was not stored: on server: not a number")
        );
        assert_eq!(store.finish().await, (500 - failed, vec![500]));
    }
}

#[tokio::test(start_paused = true)]
async fn retries_run_out_and_a_clean_page_resets_their_count() {
    let mut store =
        Store::new(Config::default(), |request, _| (request % 4 != 3 || request > 8).then(busy));
    let started = tokio::time::Instant::now();
    let (result, status) = store.index(Indexer::new().max_retries(3), numbered(2000)).await;
    assert!(result.unwrap_err().to_string().contains("after 3 retries"));
    assert_eq!((counts(&status), store.cursor), ((State::Failed, [1000, 2, 10, 0, 9]), Some(1000)));
    assert_eq!(started.elapsed().as_millis() / 100, 3 * (1 + 2 + 4));
    store.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_killed_at_any_point_and_run_again_stores_every_document() {
    for awaits in 0.. {
        let mut store = Store::new(Config::default(), |request, _| (request == 1).then(busy));
        let indexer = Indexer::new();
        let (progress, mut left) = (indexer.progress(), awaits);
        let mut job = Box::pin(store.index(indexer, numbered(1600)));
        let finished = poll_fn(|cx| match job.as_mut().poll(cx) {
            Poll::Pending if left > 0 => {
                assert_eq!(progress.status().state, State::Running);
                left -= 1;
                Poll::Pending
            }
            polled => Poll::Ready(polled.is_ready()),
        })
        .await;
        drop(job);
        assert!(store.stored.lock().unwrap().documents.len() >= store.cursor.unwrap_or(0));
        let second = store.index(Indexer::new(), numbered(1600)).await.0.unwrap();
        assert_eq!(
            (progress.status().documents + second.documents, store.finish().await.0),
            (1600, 1600)
        );
        if finished {
            return assert!(awaits > 5);
        }
        assert_eq!(progress.status().state, State::Failed);
    }
}

/// BULK-3
#[tokio::test(start_paused = true)]
async fn a_page_that_can_never_fit_is_halved_down_to_one_document() {
    let mut store = Store::new(with_budget(MIB), |_, _| None);
    let (result, _) = store
        .index(Indexer::new().max_retries(0), Numbered { size: |_| 10 * KIB, ..numbered(1000) })
        .await;
    assert_eq!(counts(&result.unwrap()), (State::Finished, [1000, 2, 0, 0, 0]));
    assert_eq!(store.finish().await.0, 1000);

    // Whatever its size, a document fits or is refused for good, and is never retried in vain.
    let mut store = Store::new(with_budget(MIB), |_, _| None);
    let (result, status) = store
        .index(
            Indexer::new(),
            Numbered { size: |number| 900 * KIB + number * 300, ..numbered(500) },
        )
        .await;
    let error = result.unwrap_err();
    assert_eq!(
        (error.failure().code(), counts(&status)),
        (Code::TOO_LARGE, (State::Failed, [0, 0, 1, 0, 0]))
    );
    assert_eq!(store.finish().await.0, error.item().unwrap().0);
}

#[tokio::test(start_paused = true)]
async fn a_failed_read_is_handled_like_a_failed_write_and_counted_apart() {
    let mut store = Store::new(Config::default(), |_, _| None);
    let (result, status) = store
        .index(Indexer::new(), Numbered { failures: vec![conflict(), busy()], ..numbered(9) })
        .await;
    assert_eq!(
        (result.unwrap_err().step(), counts(&status)),
        (Step::Read, (State::Failed, [0, 0, 0, 2, 1]))
    );
    let (result, _) = store
        .index(Indexer::new(), Numbered { failures: vec![busy(), busy()], ..numbered(9) })
        .await;
    assert_eq!(counts(&result.unwrap()), (State::Finished, [9, 1, 0, 2, 2]));
    assert_eq!(store.finish().await, (9, vec![9]));
}

/// BULK-1
#[tokio::test]
async fn an_item_is_stored_only_when_every_copy_says_so() {
    let good = Store::new(Config::default(), |_, _| None);
    let mute = Server::builder(Config::default())
        .handle(BULK, |_, _| async { Ok([Ok(())].into_iter().collect()) });
    let mute = Link::tcp(mute, Config::default()).await;
    let mut sink = ShardCopies::new()
        .shard(0, [mute.node.clone(), good.link.node.clone()])
        .shard(0, [good.link.node.clone()]);
    let outcomes = sink
        .write(&[Item::new(0, "1", ""), Item::new(0, "2", ""), Item::new(9, "3", "")])
        .await
        .unwrap();
    assert!(outcomes[0].as_ref().unwrap_err().message().contains(mute.node.address()));
    let codes: Vec<_> = outcomes.into_iter().map(|outcome| outcome.unwrap_err().code()).collect();
    assert_eq!(codes, [Code::BAD_MESSAGE, Code::BAD_MESSAGE, Code::NOT_FOUND]);
    mute.finish().await;
    assert_eq!(good.finish().await, (2, vec![2]));
}

/// Failures that OpenSearch 3.5.0 gave to provoked bulk requests: a name, the status, one of our
/// codes, and whether the same page can succeed later. That last column is model-labelled.
const RECORDED: [(&str, u16, Code, bool); 35] = [
    ("mapping-conflict", 400, Code::INVALID_DOCUMENT, false),
    ("mapping-conflict-object", 400, Code::INVALID_DOCUMENT, false),
    ("number-out-of-range", 400, Code::INVALID_DOCUMENT, false),
    ("keyword-too-long", 400, Code::INVALID_DOCUMENT, false),
    ("document-not-json", 400, Code::INVALID_DOCUMENT, false),
    ("mapping-conflict-8-of-500", 400, Code::INVALID_DOCUMENT, false),
    ("strict-mapping", 400, Code::INVALID_DOCUMENT, false),
    ("field-limit", 400, Code::INVALID_DOCUMENT, false),
    ("routing-missing", 400, Code::INVALID_REQUEST, false),
    ("version-conflict-create", 409, Code::CONFLICT, false),
    ("version-conflict-sequence", 409, Code::CONFLICT, false),
    ("version-conflict-external", 409, Code::CONFLICT, false),
    ("update-missing-document", 404, Code::NOT_FOUND, false),
    ("script-compile-error", 400, Code::INVALID_REQUEST, false),
    ("script-runtime-error", 400, Code::INVALID_REQUEST, false),
    ("invalid-index-name", 400, Code::INVALID_REQUEST, false),
    ("id-too-long", 400, Code::INVALID_REQUEST, false),
    ("unknown-action", 400, Code::INVALID_REQUEST, false),
    ("no-final-newline", 400, Code::INVALID_REQUEST, false),
    ("missing-index", 404, Code::NOT_FOUND, true),
    ("shard-limit", 400, Code::OVER_BUDGET, true),
    ("write-block", 403, Code::BLOCKED, true),
    ("read-only-block", 403, Code::BLOCKED, true),
    ("cluster-read-only", 403, Code::BLOCKED, true),
    ("closed-index", 400, Code::BLOCKED, true),
    ("missing-pipeline", 400, Code::NOT_FOUND, true),
    ("unassigned-primary", 503, Code::UNAVAILABLE, true),
    ("too-few-copies", 503, Code::UNAVAILABLE, true),
    ("circuit-breaker-in-flight", 429, Code::OVER_BUDGET, true),
    ("circuit-breaker-parent", 429, Code::OVER_BUDGET, true),
    ("script-compile-rate", 400, Code::OVER_BUDGET, true),
    ("indexing-pressure-page-too-big", 429, Code::TOO_LARGE, true),
    ("indexing-pressure", 429, Code::OVER_BUDGET, true),
    ("write-queue-full", 429, Code::OVER_BUDGET, true),
    ("disk-flood-block", 429, Code::BLOCKED, true),
];

#[tokio::test(start_paused = true)]
async fn exactly_the_temporary_failures_are_sent_again_whatever_their_status() {
    for (name, status, code, is_temporary) in RECORDED {
        let make = if is_temporary { Failure::temporary } else { Failure::permanent };
        let failure = make(code, name).with_detail("status", status);
        let mut store = Store::new(Config::default(), move |request, _| {
            (request == 0).then(|| failure.clone())
        });
        let (result, counted) =
            store.index(Indexer::new().backoff(Duration::ZERO, Duration::ZERO), numbered(4)).await;
        // A page that is too large goes again in halves, which uses up no retry.
        let retries = u64::from(is_temporary && code != Code::TOO_LARGE);
        assert_eq!((result.is_ok(), counted.retries), (is_temporary, retries), "{name}");
        let (documents, requests) = store.finish().await;
        assert_eq!((documents == 4, requests.len() > 1), (is_temporary, is_temporary), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_can_serve_why_its_job_stopped() {
    const JOB: Action<(), Status> = Action::new("job");
    let mut store = Store::new(Config::default(), |request, number| match (request, number) {
        (0, 3) => Some(busy()),
        (2, 507) => Some(conflict()),
        _ => None,
    });
    let (_, mended) = store.index(Indexer::new(), numbered(500)).await;
    assert_eq!(mended.last_failure.unwrap().failure().code(), Code::OVER_BUDGET);

    let (result, status) = store.index(Indexer::new(), numbered(1000)).await;
    let server = Server::builder(Config::default())
        .handle(JOB, move |(), _| std::future::ready(Ok(status.clone())));
    let link = Link::simulated(server, Config::default());
    let served = link.node.call(JOB, ()).await.unwrap().into_inner();
    assert_eq!((served.state, served.last_failure), (State::Failed, result.err()));
}

/// BULK-3
#[tokio::test(start_paused = true)]
async fn a_page_that_times_out_is_halved_until_it_is_in_time_and_stays_so() {
    let sizes = Arc::new(Mutex::new(Vec::new()));
    let seen = sizes.clone();
    let server = Server::builder(Config::default()).handle(BULK, move |request, _| {
        seen.lock().unwrap().push(request.items().len());
        async move {
            tokio::time::sleep(Duration::from_millis(7) * request.items().len() as u32).await;
            Ok(request.items().iter().map(|_| Ok(())).collect())
        }
    });
    let link = Link::simulated(server, Config::default());
    let mut sink = ShardCopies::new().shard(0, [link.node.clone()]).timeout(Duration::from_secs(1));
    let status = Indexer::new().run(&mut numbered(1000), &mut sink, &mut None).await.unwrap();
    assert_eq!(counts(&status), (State::Finished, [1000, 2, 2, 0, 2]));
    assert_eq!(*sizes.lock().unwrap(), [&[500, 250][..], &[125; 8]].concat());
}
