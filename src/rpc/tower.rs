//! An action on a remote as a tower service, and a tower service as a handler.

use std::error::Error;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use tower_service::Service;

use super::{Action, Call, Message, Remote, ServerBuilder};
use crate::breaker::Charged;
use crate::failure::{Code, Failure};

type Unary<Request, Reply> = Call<Action<Request, Reply>, Request>;
type Prepare<Request, Reply> = Arc<dyn Fn(Request) -> Unary<Request, Reply> + Send + Sync>;

/// The calls of one action to one node, as a tower `Service`. [`Remote::service`] makes one.
///
/// It is always ready: each call dials and waits for room by itself.
pub struct RemoteService<Request, Reply>(Prepare<Request, Reply>);

impl Remote {
    /// This node's `action` as a tower `Service`.
    pub fn service<Request: Message, Reply: Message>(
        &self,
        action: Action<Request, Reply>,
    ) -> RemoteService<Request, Reply> {
        let remote = self.clone();
        RemoteService(Arc::new(move |request| remote.call(action, request)))
    }
}

impl<Request: Message, Reply: Message> RemoteService<Request, Reply> {
    /// Sets the options of each call, as in `.with_options(|call| call.fail_fast())`.
    #[must_use]
    pub fn with_options(
        self,
        set: impl Fn(Unary<Request, Reply>) -> Unary<Request, Reply> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |request| set((self.0)(request))))
    }
}

impl<Request: Message, Reply: Message> Service<Request> for RemoteService<Request, Reply> {
    type Response = Charged<Reply>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Charged<Reply>, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        (self.0)(request).into_future()
    }
}

impl<Request, Reply> Clone for RemoteService<Request, Reply> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Request, Reply> fmt::Debug for RemoteService<Request, Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteService").finish_non_exhaustive()
    }
}

impl ServerBuilder {
    /// Answers `action` with a tower `Service`. Each call takes a clone, and waits until that is ready.
    ///
    /// An error that is a [`Failure`], or has one as a source, reaches the caller as that. Any other
    /// is [`Code::INTERNAL`], so map those of layers that a caller should retry after.
    pub fn handle_service<Request, Reply, S>(
        self,
        action: Action<Request, Reply>,
        service: S,
    ) -> Self
    where
        Request: Message,
        Reply: Message,
        S: Service<Request, Response = Reply> + Clone + Send + Sync + 'static,
        S::Error: Into<Box<dyn Error + Send + Sync>>,
        S::Future: Send,
    {
        self.handle(action, move |request, _call| {
            let mut service = service.clone();
            async move {
                poll_fn(|cx| service.poll_ready(cx)).await.map_err(into_failure)?;
                service.call(request).await.map_err(into_failure)
            }
        })
    }
}

fn into_failure(error: impl Into<Box<dyn Error + Send + Sync>>) -> Failure {
    let error = error.into();
    let mut causes = std::iter::successors(Some(&*error as &dyn Error), |&cause| {
        // The source of an I/O error is not the error that it holds, but the source of that.
        let held = cause.downcast_ref().and_then(std::io::Error::get_ref);
        held.map(|held| held as &dyn Error).or_else(|| cause.source())
    });
    let failure = causes.find_map(|cause| cause.downcast_ref().cloned());
    failure.unwrap_or_else(|| Failure::permanent(Code::INTERNAL, &error))
}
