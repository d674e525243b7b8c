//! What the sender of a stream is told when no more of its chunks are taken.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use shardwire::wire::{Decode, DecodeError, Encode, EncodeError, Reader, Writer};
use shardwire::{Code, Config, Server, UploadAction};
use tokio::time::sleep;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn chunks_after_the_only_chunk_are_refused() {
    let link = Link::simulated(service(Config::default()), Config::default());
    let mut upload = link.node.upload(PUT, ()).only_chunk(bytes(1)).await.unwrap();
    let failure = upload.send_all(stream::iter([Ok(bytes(100))])).await.unwrap_err();
    assert_eq!(failure.code(), Code::INVALID_REQUEST);
    assert_eq!(*upload.finish().await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_lost_a_chunk_to_its_encoder_does_not_look_whole() {
    struct Unwritable;

    impl Encode for Unwritable {
        fn encode(&self, _: &mut Writer) -> Result<(), EncodeError> {
            Err(EncodeError::new("it cannot be written"))
        }
    }

    impl Decode for Unwritable {
        fn decode(_: &mut Reader<'_>) -> Result<Self, DecodeError> {
            Ok(Self)
        }
    }

    let link = Link::simulated(service(Config::default()), Config::default());
    let action = UploadAction::<(), Unwritable, usize>::new("put");
    let mut upload = link.node.upload(action, ()).await.unwrap();
    upload.send_all(stream::iter([Ok(Unwritable)])).await.unwrap_err();
    upload.finish().await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn declined_never_names_a_call_that_has_failed() {
    const STORE: UploadAction<(), Bytes, usize> = UploadAction::new("store");
    let back =
        Server::builder(Config::default()).handle_upload(STORE, async |(), mut chunks, _| {
            chunks.try_next().await?;
            Ok(1)
        });
    let back = Link::simulated(back, Config::default());
    let next = back.node.clone();
    let relay =
        Server::builder(Config::default()).handle_upload(STORE, move |(), mut chunks, _| {
            let next = next.clone();
            async move {
                let mut upload = next.upload(STORE, ()).await?;
                while let Some(chunk) = chunks.try_next().await? {
                    upload.send(chunk.into_inner()).await?;
                }
                Ok(*upload.finish().await?)
            }
        });
    let front = Link::simulated(relay, Config::default());
    let mut upload = front.node.upload(STORE, ()).await.unwrap();
    let failure = loop {
        if let Err(failure) = upload.send(bytes(100 * KIB)).await {
            break failure;
        }
        sleep(Duration::from_millis(10)).await;
    };
    assert_eq!(failure.code(), Code::INTERNAL);
}
