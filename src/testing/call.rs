//! The arguments of a handler or an engine, so that one can be tested alone.
//!
//! They are real: a server in memory takes a call, and its handler hands them over and waits.

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::{Either, select};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::TestQuery;
use crate::breaker::Charged;
use crate::util::lock;
use crate::{
    CallContext, ChunkSender, Client, Config, Failure, Message, Server, ServerBuilder, ShardId,
    StreamAction,
};

/// Says what a call is to be like, and then [opens](TestCall::open) it.
///
/// ```
/// use shardwire::testing::TestCall;
/// use shardwire::{CallContext, ChunkSender, Failure};
///
/// async fn greet(mut lines: ChunkSender<String>, call: CallContext) -> Result<(), Failure> {
///     lines.send(format!("hello, {}", call.header("name").unwrap_or("stranger"))).await
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Failure> {
/// let (lines, call) = TestCall::new("greet").header("name", "a").open_stream().await;
/// greet(lines, call.context()).await?;
/// assert_eq!(call.chunks().await?, ["hello, a"]);
/// # Ok(()) }
/// ```
#[must_use]
pub struct TestCall {
    action: &'static str,
    name: Option<String>,
    config: Config,
    headers: Vec<(String, Bytes)>,
    timeout: Option<Duration>,
    values: Vec<Box<dyn FnOnce(ServerBuilder) -> ServerBuilder + Send>>,
}

impl TestCall {
    /// A call of the action with this name.
    pub fn new(action: &'static str) -> Self {
        let (config, headers, timeout, values) = Default::default();
        Self { action, name: None, config, headers, timeout, values }
    }

    /// Makes the action a [prefix](crate::Action::prefix), and gives the call this name under it.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// The settings of both ends, and with them the budget and the versions.
    pub fn config(mut self, config: Config) -> Self {
        self.config = config;
        self
    }

    /// Adds a header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Gives the call a deadline. Without this it has none.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Adds a value for [`CallContext::extension`], as an interceptor would.
    pub fn extension<T: Clone + Send + Sync + 'static>(mut self, value: T) -> Self {
        self.values.push(Box::new(|server| {
            server.intercept(move |call| {
                call.insert_extension(value.clone());
                Ok(())
            })
        }));
        self
    }

    /// Opens the call.
    ///
    /// # Panics
    /// Like [`TestCall::open_stream`].
    pub async fn open(self) -> OpenCall {
        self.open_stream().await.1
    }

    /// Opens the call, and gives the sender of its chunks too. They are read as fast as they come.
    ///
    /// # Panics
    /// If the settings cannot work, or do not allow a stream.
    pub async fn open_stream<Chunk: Message>(self) -> (ChunkSender<Chunk>, OpenCall<Chunk>) {
        let declare = if self.name.is_some() { StreamAction::prefix } else { StreamAction::new };
        let action: StreamAction<(), Chunk> = declare(self.action);
        let (hand_over, handed) = oneshot::channel();
        let (hand_over, ended) = (Mutex::new(Some(hand_over)), CancellationToken::new());
        let end = ended.clone();
        let server =
            Server::builder(self.config.clone()).handle_stream(action, move |(), chunks, call| {
                lock(&hand_over).take().map(|hand_over| hand_over.send((chunks, call)));
                let ended = ended.clone();
                async move {
                    ended.cancelled().await;
                    Ok(())
                }
            });
        let server = self.values.into_iter().fold(server, |server, add| add(server));
        let server = server.build().expect("the call's settings must work");
        let client = Client::builder(self.config).dialer(move |_| server.pipe()).build();
        let call = client.expect("the server took the same").remote("test").stream(action, ());
        let call =
            self.headers.into_iter().fold(call, |call, (name, value)| call.header(name, value));
        let call = self.name.into_iter().fold(call, |call, name| call.named(name));
        let call = self.timeout.into_iter().fold(call, |call, timeout| call.timeout(timeout));
        let mut reading = AbortOnDropHandle::new(tokio::spawn(async {
            call.await?.map_ok(Charged::into_inner).try_collect().await
        }));
        let (chunks, context) = match select(handed, &mut reading).await {
            Either::Left((handed, _)) => handed.expect("the server keeps its handler"),
            Either::Right((read, _)) => {
                panic!("the call did not open: {:?}", read.map(Result::err))
            }
        };
        (chunks, OpenCall { context, end, reading })
    }
}

impl fmt::Debug for TestCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestCall").field("action", &self.action).finish_non_exhaustive()
    }
}

/// The caller of a [`TestCall`]. Keep it while the handler runs: dropping it cancels the call.
#[must_use = "dropping it cancels the call"]
pub struct OpenCall<Chunk = ()> {
    context: CallContext,
    end: CancellationToken,
    reading: AbortOnDropHandle<Result<Vec<Chunk>, Failure>>,
}

impl<Chunk> OpenCall<Chunk> {
    /// What the handler gets.
    pub fn context(&self) -> CallContext {
        self.context.clone()
    }

    /// Begins what an engine gets for `shard` in this call.
    pub fn query<Q>(&self, shard: impl Into<ShardId>, query: Q) -> TestQuery<Q> {
        TestQuery::new(self.context(), shard.into(), query)
    }

    /// Gives the call up, and returns when its context knows that.
    pub async fn cancel(self) {
        drop(self.reading);
        self.context.cancelled().await;
    }

    /// Ends the call, and gives the chunks that were sent.
    ///
    /// # Errors
    /// If the call has failed, as at its deadline.
    ///
    /// # Panics
    /// If the decoding of a chunk did.
    pub async fn chunks(self) -> Result<Vec<Chunk>, Failure> {
        self.end.cancel();
        self.reading.await.expect("decoding a chunk panicked")
    }
}

impl<Chunk> fmt::Debug for OpenCall<Chunk> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OpenCall").field(&self.context).finish()
    }
}
