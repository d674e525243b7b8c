//! What calls that were admitted can count on while others fill the budget.

use std::future::pending;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{TryStreamExt, stream};
use shardwire::breaker::{Breaker, Reservation};
use shardwire::{Action, Code, Config, Priority, ServerBuilder, StreamAction, UploadAction};
use tokio::time::{Instant, sleep};

use crate::support::*;

const HOLD: Action<Bytes, ()> = Action::new("hold");
const VOTE: Action<Bytes, ()> = Action::new("vote").priority(Priority::Urgent);
// Decoding these copies their chunks.
const PUT_COPIES: UploadAction<(), Vec<u8>, usize> = UploadAction::new("put-copies");
const GET_COPY: StreamAction<(), Vec<u8>> = StreamAction::new("get-copy");
const PUT_NUMBERS: UploadAction<(), Vec<u64>, ()> = UploadAction::new("put-numbers");

const CHUNK_BYTES: usize = 200 * KIB;
const MOMENT: Duration = Duration::from_millis(200);

fn serve(config: Config) -> ServerBuilder {
    service(config)
        .handle(HOLD, async |_kept, _| pending().await)
        .handle(VOTE, async |_, _| Ok(()))
        .handle_upload(PUT_COPIES, |(), chunks, _| {
            chunks.try_fold(0, async |sum, chunk| Ok(sum + chunk.len()))
        })
        .handle_upload(PUT_NUMBERS, |(), chunks, _| {
            chunks.try_for_each(async |_kept| {
                sleep(Duration::from_millis(10)).await;
                Ok(())
            })
        })
        .handle_stream(GET_COPY, async |(), mut chunks, _| {
            chunks.send(vec![0; CHUNK_BYTES]).await?;
            pending().await
        })
}

fn fill(budget: &Breaker) -> Vec<Reservation> {
    std::iter::from_fn(|| budget.try_reserve(KIB).ok()).collect()
}

fn fill_for_a_moment(budget: &Breaker) {
    let all = fill(budget);
    tokio::spawn(async move {
        sleep(MOMENT).await;
        drop(all);
    });
}

#[tokio::test(start_paused = true)]
async fn a_callers_chunk_waits_for_room_to_be_decoded() {
    let link = Link::simulated(serve(with_budget(4 * MIB)), Config::default());
    let mut upload = link.node.upload(PUT_COPIES, ()).await.unwrap();
    fill_for_a_moment(link.server.budget());
    upload.send(vec![0; CHUNK_BYTES]).await.unwrap();
    assert_eq!(*upload.finish().await.unwrap(), CHUNK_BYTES);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_listeners_chunk_waits_for_room_to_be_decoded() {
    let link = Link::simulated(serve(Config::default()), with_budget(4 * MIB));
    let mut chunks = link.node.stream(GET_COPY, ()).await.unwrap();
    fill_for_a_moment(link.client.budget());
    assert_eq!(chunks.try_next().await.unwrap().unwrap().len(), CHUNK_BYTES);
}

#[tokio::test(start_paused = true)]
async fn the_wait_to_decode_a_chunk_ends_with_the_queues_wait_or_the_calls_deadline() {
    for (timeout, code, seconds) in [(60, Code::OVER_BUDGET, 10), (3, Code::TIMED_OUT, 3)] {
        let link = Link::simulated(serve(Config::default()), with_budget(4 * MIB));
        let (began, call) = (Instant::now(), link.node.stream(GET_COPY, ()));
        let mut chunks = call.timeout(Duration::from_secs(timeout)).await.unwrap();
        let _all = fill(link.client.budget());
        assert_eq!(chunks.try_next().await.unwrap_err().code(), code);
        assert_eq!(began.elapsed().as_secs(), seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_requests_leave_the_urgent_reserve_free_beside_unsent_answers() {
    let budget = Breaker::new(16 * MIB);
    let config = Config::default().budget(budget.clone()).send_budget(budget);
    let link = Link::simulated(serve(config), Config::default());
    let mut unread = Vec::new();
    for _ in 0..5 {
        unread.push(link.node.stream(CHUNKS, vec![MIB]).await.unwrap());
    }
    sleep(MOMENT).await;
    for _ in 0..80 {
        tokio::spawn(link.node.call(HOLD, bytes(256 * KIB)).queue_request().into_future());
    }
    sleep(MOMENT).await;
    link.node.call(VOTE, bytes(MIB)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_caller_holds_no_room_between_its_chunks() {
    let link = Link::simulated(serve(Config::default()), Config::default());
    let mut upload = link.node.upload(PUT, ()).await.unwrap();
    upload.send(bytes(CHUNK_BYTES)).await.unwrap();
    sleep(MOMENT).await;
    assert_eq!(link.client.stats().send_budget.used_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn chunks_that_wait_to_be_decoded_do_not_block_each_other() {
    let link = Link::simulated(serve(with_budget(4 * MIB)), Config::default());
    let began = Instant::now();
    let upload = async |number: usize| {
        let client = link.network.node(&number.to_string()).client(Config::default()).build()?;
        let mut upload = client.remote("server").upload(PUT_NUMBERS, ()).await?;
        // Each decodes to eight times its length, which is a sixth of the budget.
        upload.send_all(stream::iter([(); 3].map(|()| Ok(vec![1; 90_000])))).await?;
        Ok::<_, Box<dyn std::error::Error>>(upload.finish().await?)
    };
    try_join_all((0..40).map(upload)).await.unwrap();
    assert!(began.elapsed() < Duration::from_secs(5), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_request_queues_in_a_budget_that_has_no_limit() {
    let budget = Breaker::new(usize::MAX);
    let tenant = budget.child("tenant", 128 * KIB);
    let _held = tenant.try_reserve(90 * KIB).unwrap();
    let server = serve(Config::default().budget(budget))
        .charge_to(move |call| (call.action() == "hold").then(|| tenant.clone()));
    let link = Link::simulated(server, Config::default());
    tokio::spawn(link.node.call(HOLD, bytes(50 * KIB)).queue_request().into_future());
    sleep(MOMENT).await;
    link.node.call(ECHO, bytes(8 * MIB)).queue_request().await.unwrap();
}
