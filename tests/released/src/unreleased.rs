//! What today's caller can ask for and a released node cannot do. Each must fall back, or fail
//! before anything is sent.

use shardwire::{Bytes, Client, Code, Priority, Remote, UploadAction};

use crate::Outcome;
use crate::protocol::{ECHO, content};

const PUT: UploadAction<(), Bytes> = UploadAction::new("put");

pub async fn check(client: &Client, node: &Remote) -> Outcome {
    let (size, before) = (500_000, client.stats().sent_bytes_total);
    for priority in [Priority::Urgent, Priority::Bulk] {
        let call = node.call(ECHO.priority(priority), content(size)).queue_request();
        assert!(*call.await? == content(size));
    }
    assert!(client.stats().sent_bytes_total - before > 2 * size as u64, "they went as they are");

    let failure = node.upload(PUT, ()).await.unwrap_err();
    assert_eq!((failure.code(), failure.never_ran()), (Code::UNSUPPORTED, true));
    assert!(failure.message().contains(node.address()), "{failure}");
    Ok(())
}
