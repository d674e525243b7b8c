//! A caller's stream that is answered by one reply.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;

use bytes::Bytes;
use futures_util::Stream;
use tokio::io::AsyncRead;

use super::DuplexSender;
use super::exchange::{Exchange, KeptRequest};
use crate::breaker::Charged;
use crate::failure::Failure;
use crate::rpc::Message;

/// An open call of an [`UploadAction`](crate::UploadAction). Send its chunks, and then
/// [finish](Upload::finish) it.
///
/// Dropping it before that cancels the handler, so an upload that was cut never looks whole.
///
/// ```
/// # use shardwire::{Bytes, Failure, Remote, UploadAction};
/// const PUT: UploadAction<String, Bytes, u64> = UploadAction::new("file/put");
///
/// async fn put(node: &Remote, file: impl tokio::io::AsyncRead) -> Result<u64, Failure> {
///     let mut upload = node.upload(PUT, "snapshot".to_owned()).await?;
///     upload.send_reader(file).await?;
///     Ok(*upload.finish().await?)
/// }
/// ```
#[must_use = "dropping an upload cancels it"]
pub struct Upload<Chunk, Reply = ()> {
    // Dropped first, so that the call counts as cancelled and not as failed.
    exchange: Box<Exchange>,
    sink: DuplexSender<Chunk>,
    kept_request: Option<KeptRequest>,
    reply: PhantomData<fn() -> Reply>,
}

impl<Chunk: Message, Reply: Message> Upload<Chunk, Reply> {
    /// See [`DuplexSender::send`].
    ///
    /// # Errors
    /// With the call's failure, if it has failed. With [`Code::DECLINED`](crate::Code::DECLINED)
    /// if the handler takes no more chunks: [`Upload::finish`] then gives its reply.
    pub async fn send(&mut self, chunk: Chunk) -> Result<(), Failure> {
        self.sink.send(chunk).await
    }

    /// See [`DuplexSender::send_all`].
    ///
    /// # Errors
    /// If the call fails, or with the stream's first error, which cancels the call.
    pub async fn send_all(
        &mut self,
        chunks: impl Stream<Item = Result<Chunk, Failure>>,
    ) -> Result<(), Failure> {
        self.sink.send_all(chunks).await
    }

    /// Ends the stream, and waits for the reply. Dropping the future cancels the call.
    ///
    /// # Errors
    /// If the call failed, even if sending has given that failure already.
    pub async fn finish(self) -> Result<Charged<Reply>, Failure> {
        let Self { mut exchange, sink, kept_request, .. } = self;
        sink.end();
        poll_fn(|cx| exchange.poll_reply(cx, kept_request.as_ref().map(KeptRequest::request))).await
    }

    pub(super) fn new(
        sink: DuplexSender<Chunk>,
        exchange: Box<Exchange>,
        kept_request: Option<KeptRequest>,
    ) -> Self {
        Self { exchange, sink, kept_request, reply: PhantomData }
    }
}

impl<Reply: Message> Upload<Bytes, Reply> {
    /// See [`DuplexSender::send_reader`].
    ///
    /// # Errors
    /// If the call fails, or with the reader's first error, which cancels the call.
    pub async fn send_reader(&mut self, reader: impl AsyncRead) -> Result<u64, Failure> {
        self.sink.send_reader(reader).await
    }
}

impl<Chunk, Reply> fmt::Debug for Upload<Chunk, Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Upload").field(&self.sink).finish()
    }
}
