//! Every call of a search carries its headers, so an interceptor can demand them.

use shardwire::search::{DataNode, SearchResults};
use shardwire::{Code, Config, Failure, Server};
use tokio::time::sleep;

use crate::support::KIB;
use crate::support::counting::*;

/// With the second, a request is too long to be essential.
const HEADER_LENGTHS: [usize; 2] = [1, 6 * KIB];

async fn search_as_tenant(length: usize) -> (Nodes, DataNode<Counting>, SearchResults<All>) {
    let server = Server::builder(Config::default()).intercept(|call| {
        call.header("tenant").map(drop).ok_or(Failure::permanent(Code::DENIED, "name a tenant"))
    });
    let mut nodes = Nodes::new();
    let node = nodes.add_on("a", DataNode::new(holding([(0, 0..10)])), server);
    let results = nodes.search(&[&["a"]]).header("tenant", "t".repeat(length)).await.unwrap();
    (nodes, node, results)
}

/// CTX-6
#[tokio::test(start_paused = true)]
async fn a_search_with_a_header_keeps_its_contexts_while_it_is_held() {
    for length in HEADER_LENGTHS {
        let (_nodes, _node, results) = search_as_tenant(length).await;
        sleep(secs(100.0)).await;
        assert_eq!(results.fetch(()).collect().await.unwrap().len(), 10);
    }
}

/// CTX-6
#[tokio::test(start_paused = true)]
async fn a_search_with_a_header_releases_its_contexts() {
    for length in HEADER_LENGTHS {
        let (_nodes, node, results) = search_as_tenant(length).await;
        drop(results);
        sleep(secs(1.0)).await;
        assert_eq!(node.open_contexts(), 0);
    }
}
