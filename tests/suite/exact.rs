//! Cursors, snapshots, groups and fusion, held against a plain computation over all the documents.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use quickcheck::{Gen, QuickCheck};
use shardwire::search::{Cursor, Fusion, SearchResults, Total};
use shardwire::{Code, Config};

use crate::support::cluster::{Cluster, pinned};
use crate::support::shelf::{Book, ByValue, Library};
use crate::support::*;

/// Many values tie or are missing, and some shards have far more books, or far better ones.
fn random_library(random: &mut fastrand::Rng, coordinator: Config) -> (Library, Vec<Book>) {
    let (nodes, shards) = (random.usize(1..=6), random.u32(1..=12));
    let (spread, skew, groups) = (random.i64(1..30), random.i64(0..3).pow(4), random.u8(1..60));
    let books = Vec::from_iter((0..random.u32(..400)).map(|id| {
        let shard = random.u32(..shards).min(random.u32(..shards));
        let values = [(); 3].map(|()| {
            (random.u8(..6) > 0).then(|| random.i64(-spread..spread) + skew * i64::from(shard))
        });
        Book { shard, id, values, group: (random.u8(..8) > 0).then(|| random.u8(..groups)) }
    }));
    let homes = (0..shards).map(|_| random.usize(..nodes)).collect();
    let delays = Vec::from_iter((0..nodes).map(|_| random.u64(..40)));
    (Library::open(books.clone(), homes, &delays, coordinator), books)
}

fn ranked(books: &[Book], list: usize) -> Vec<&Book> {
    let mut ranked = Vec::from_iter(books);
    ranked
        .sort_by_key(|book| (book.values[list].is_none(), book.values[list], book.shard, book.id));
    ranked
}

async fn assert_hits(results: &SearchResults<ByValue>, expected: impl IntoIterator<Item = &Book>) {
    let fetched = results.fetch(()).map_ok(|fetched| {
        assert_eq!(fetched.hit().data(), b"data");
        String::from_utf8(fetched.source().unwrap().to_vec()).unwrap()
    });
    let expected = expected.into_iter().map(|book| String::from_utf8(book.source()).unwrap());
    assert_eq!(fetched.try_collect::<Vec<_>>().await.unwrap(), Vec::from_iter(expected));
}

macro_rules! property {
    (|$random:ident, $library:ident, $books:ident| $check:block) => {{
        fn holds(seed: u64) {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_all().start_paused(true).build().unwrap().block_on(async {
                let $random = &mut fastrand::Rng::with_seed(seed);
                let ($library, $books) = random_library($random, Config::default());
                $check;
                $library.finish().await;
            });
        }
        QuickCheck::new()
            .rng(Gen::from_size_and_seed(100, 5))
            .tests(60)
            .quickcheck(holds as fn(u64));
    }};
}

/// RND-1, RND-2, RND-3
#[test]
fn a_deep_page_in_two_rounds_is_that_of_a_plain_sort() {
    property!(|random, library, books| {
        let (skip, size) = (random.usize(..200), random.usize(..40));
        let search = library.search().two_rounds_from(0).max_request_bytes(random.usize(8..200));
        let results = search.skip(skip).size(size).await.unwrap();
        assert_hits(&results, ranked(&books, 0).into_iter().skip(skip).take(size)).await;
    });
}

/// OPT-2
#[test]
fn pages_after_a_cursor_skip_no_tie_and_repeat_none() {
    property!(|random, library, books| {
        let size = random.usize(10..90);
        let mut search = library.search();
        for page in ranked(&books, 0).chunks(size).chain([&[][..]]) {
            let results = search.two_rounds_from(0).size(size).await.unwrap();
            assert_eq!(results.total(), Total::exact(books.len() as u64));
            assert_hits(&results, page.iter().copied()).await;
            let Some(last) = results.hits().next_back() else { break };
            search = library.search().after(last.cursor().to_string().parse().unwrap());
        }
    });
}

/// OPT-3
#[test]
fn all_pages_are_of_one_snapshot_whatever_is_written_meanwhile() {
    property!(|random, library, books| {
        let mut pages = library.search().two_rounds_from(0).pages(random.usize(10..90));
        let mut expected = ranked(&books, 0).into_iter();
        while let Some(page) = pages.next().await.unwrap() {
            let changed = books.iter().step_by(2).map(|it| Book { values: [Some(0); 3], ..*it });
            *library.books.lock().unwrap() = Arc::new(changed.collect());
            assert_eq!(page.total(), Total::exact(books.len() as u64));
            assert_hits(&page, expected.by_ref().take(page.hits().len())).await;
            // Longer than a lease.
            tokio::time::sleep(Duration::from_secs(random.u64(..45))).await;
        }
        assert_eq!(expected.len(), 0);
    });
}

/// OPT-4
#[test]
fn a_collapsed_page_has_the_best_hit_of_each_of_its_groups() {
    property!(|random, library, books| {
        let (skip, size, mut seen) = (random.usize(..10), random.usize(..20), BTreeSet::new());
        let best = ranked(&books, 0).into_iter().filter(|book| seen.insert(book.group));
        let expected = Vec::from_iter(best.skip(skip).take(size));
        let search = library.search().two_rounds_from(0).collapse();
        let results = search.skip(skip).size(size).await.unwrap();
        let groups = results.hits().map(|hit| hit.group().map(|group| group[0]));
        assert!(groups.eq(expected.iter().map(|book| book.group)));
        assert_eq!(results.total(), Total::exact(books.len() as u64));
        assert_hits(&results, expected).await;
    });
}

/// OPT-5
#[test]
fn a_fusion_is_that_of_the_lists_over_all_shards() {
    property!(|random, library, books| {
        let (lists, window, size) = (random.usize(1..=3), random.usize(..60), random.usize(1..30));
        let mut ranks = BTreeMap::<_, Vec<_>>::new();
        for list in 0..lists {
            for (rank, book) in (1..).zip(ranked(&books, list)).take(window) {
                ranks.entry((book.shard, book.id)).or_default().push(rank);
            }
        }
        let mut fused = Vec::from_iter(ranks.into_iter().map(|((_, id), mut ranks)| {
            ranks.sort_unstable();
            let sum: f64 = ranks.into_iter().map(|rank| 1.0 / f64::from(60 + rank)).sum();
            (sum, &books[id as usize])
        }));
        fused.sort_by(|a, b| b.0.total_cmp(&a.0));
        let page = |skip| fused.iter().map(|&(_, book)| book).skip(skip).take(size);

        let search = || library.search().fuse(Fusion::reciprocal_rank(lists).window(window));
        let first = search().size(size).await.unwrap();
        assert_hits(&first, page(0)).await;
        assert_hits(&search().skip(size).size(size).await.unwrap(), page(size)).await;
        if let Some(last) = first.hits().next_back() {
            assert_hits(&search().after(last.cursor()).size(size).await.unwrap(), page(size)).await;
        }
    });
}

#[tokio::test(start_paused = true)]
async fn a_caller_fuses_in_its_own_way() {
    let (library, books) = random_library(&mut fastrand::Rng::with_seed(3), Config::default());
    let by_second = Fusion::new(2, |places| places.rank(1).map_or(f64::NAN, |it| -(it as f64)));
    let results = library.search().fuse(by_second.window(20)).size(20).await.unwrap();
    assert_eq!(results.hits().len(), 20);
    assert_hits(&results, ranked(&books, 1).into_iter().take(20)).await;
}

#[tokio::test(start_paused = true)]
async fn pages_shrink_to_a_budget_that_the_first_does_not_fit() {
    let book = |id| Book { shard: id % 2, id, values: [Some((id % 7).into()); 3], group: None };
    let books = Vec::from_iter((0..3000).map(book));
    let library = Library::open(books.clone(), vec![0, 1], &[0, 0], Config::default());
    // Where a first page of the usual size fits these at all, it leaves little room for its fetch.
    for kib in [24, 32, 40, 48, 64] {
        let budget = library.client.budget().child("small", kib * KIB);
        let mut pages = library.search().budget(&budget).pages(usize::MAX);
        let mut expected = ranked(&books, 0).into_iter();
        while let Some(page) = pages.next().await.unwrap() {
            assert_hits(&page, expected.by_ref().take(page.hits().len())).await;
        }
        assert_eq!(expected.len(), 0);
    }
    library.finish().await;
}

/// OPT-3
#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_a_point_in_time_and_serves_it() {
    let book = |id| Book { shard: 0, id, values: [None; 3], group: None };
    let library = Library::open((0..5).map(book).collect(), vec![0], &[0], Config::default());
    let first = library.search().keep_snapshots().size(0).await.unwrap();
    let point = first.point_in_time().unwrap();
    drop(first);
    let server = library.nodes[0].1.clone();
    let draining = tokio::spawn(async move { server.drain(Duration::from_secs(600)).await });
    settle().await;
    assert_eq!(library.search().await.unwrap_err().code(), Code::DRAINING);
    assert_eq!(library.search().at(&point).await.unwrap().hits().len(), 5);
    assert!(!draining.is_finished());
    drop(point);
    tokio::time::timeout(Duration::from_secs(10), draining).await.unwrap().unwrap();
}

/// OPT-1
#[tokio::test(start_paused = true)]
async fn an_old_node_and_an_engine_that_has_not_opted_in_say_so() {
    for (version, words) in [(4, "version 5"), (5, "Abilities::")] {
        let cluster = Cluster::simulated(&[version], pinned(5)).await;
        let cursor = cluster.search(9).await.unwrap().hits().next().unwrap().cursor();
        for search in [
            cluster.search(9).after(cursor),
            cluster.search(9).keep_snapshots(),
            cluster.search(9).collapse(),
            cluster.search(9).fuse(Fusion::reciprocal_rank(2)),
        ] {
            let error = search.await.unwrap_err();
            assert_eq!(error.code(), Code::UNSUPPORTED, "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }
        cluster.finish().await;
    }
}

const STORED_CURSOR: &str = "01010204000000010400000007b8782a15";

#[tokio::test(start_paused = true)]
async fn what_could_not_be_exact_is_refused() {
    let library = Library::open(Vec::new(), vec![0], &[0], Config::default());
    let (search, fusion) = (|| library.search(), || Fusion::reciprocal_rank(2));
    for error in [
        search().collapse().after(STORED_CURSOR.parse().unwrap()).await.unwrap_err(),
        search().collapse().fuse(fusion()).await.unwrap_err(),
        search().collapse().pages(10).next().await.unwrap_err(),
        search().fuse(fusion()).pages(10).next().await.unwrap_err(),
        search().fuse(Fusion::reciprocal_rank(65)).await.unwrap_err(),
    ] {
        assert_eq!(error.code(), Code::INVALID_REQUEST, "{error}");
    }
}

/// OPT-6
#[tokio::test(start_paused = true)]
async fn a_stored_cursor_keeps_its_text_and_a_damaged_one_is_refused() {
    let book = Book { shard: 1, id: 7, values: [None; 3], group: None };
    let library = Library::open(vec![book], vec![0, 0], &[0], Config::default());
    let cursor = library.search().await.unwrap().hits().next().unwrap().cursor();
    assert_eq!(cursor.to_string(), STORED_CURSOR);
    assert_eq!(format!("{STORED_CURSOR}\r\n").parse(), Ok(cursor));
    for at in 0..STORED_CURSOR.len() {
        let (before, after) = STORED_CURSOR.split_at(at);
        let other = if after.starts_with('0') { '1' } else { '0' };
        assert!(before.parse::<Cursor>().is_err());
        assert!(format!("{before}{other}{}", &after[1..]).parse::<Cursor>().is_err());
    }
}
