//! Pages fit their timeout.

use shardwire::search::Pages;
use shardwire::testing::Shape;

use crate::support::KIB;
use crate::support::counting::*;

const DOCUMENTS: u32 = 30_000;

/// At this rate the first page takes a tenth of the timeout.
const NARROW_BYTES_PER_SECOND: u64 = 80_000;

fn open(is_partial: bool) -> (Nodes, Pages<All>) {
    let mut nodes = Nodes::new();
    nodes.add("a", holding([(0, 10..DOCUMENTS)]));
    nodes.add("b", holding([(1, 0..10)]));
    let search = nodes.search(&[&["a"], &["b"]]).timeout(secs(2.0)).two_rounds_from(usize::MAX);
    (nodes, search.allow_partial(is_partial).pages(100_000))
}

fn narrow_the_link(nodes: &Nodes) {
    let shape = Shape::default().rate(NARROW_BYTES_PER_SECOND).buffer_bytes(8 * KIB);
    nodes.network.link("a", COORDINATOR).set_shape(shape);
}

async fn read_sizes(mut pages: Pages<All>) -> Vec<usize> {
    let mut sizes = Vec::new();
    while let Some(page) = pages.next().await.unwrap() {
        sizes.push(page.hits().len());
    }
    sizes
}

#[tokio::test(start_paused = true)]
async fn pages_grow_no_further_than_their_time_allows() {
    for is_partial in [false, true] {
        let (nodes, pages) = open(is_partial);
        narrow_the_link(&nodes);
        let sizes = read_sizes(pages).await;
        assert_eq!(sizes.iter().sum::<usize>(), DOCUMENTS as usize);
        assert!(sizes.iter().all(|&hits| hits < 4096), "{sizes:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_grown_page_that_times_out_shrinks_before_a_shard_is_lost() {
    for is_partial in [false, true] {
        let (nodes, mut pages) = open(is_partial);
        let first = pages.next().await.unwrap().unwrap().hits().len();
        narrow_the_link(&nodes);
        let rest: usize = read_sizes(pages).await.iter().sum();
        assert_eq!(first + rest, DOCUMENTS as usize);
    }
}
