//! Balances over a changing set of nodes, with tower's own retry and concurrency limit.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::future::{Ready, ready};

use futures_util::future::try_join_all;
use futures_util::stream;
use shardwire::breaker::Charged;
use shardwire::{Action, Client, Config, Failure, Server};
use tokio::sync::mpsc;
use tower::balance::p2c::Balance;
use tower::discover::Change;
use tower::load::{CompleteOnResponse, PendingRequestsDiscover};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};

/// Gives the number of the node that answered.
const WHO: Action<(), u32> = Action::new("who");

/// Tries again while the failure says that the same request can succeed.
#[derive(Clone)]
struct Retries(u32);

impl<Request: Clone, Reply> tower::retry::Policy<Request, Reply, BoxError> for Retries {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Request,
        result: &mut Result<Reply, BoxError>,
    ) -> Option<Ready<()>> {
        let failure = result.as_ref().err()?.downcast_ref::<Failure>()?;
        self.0 = self.0.checked_sub(1)?;
        failure.is_temporary().then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Request) -> Option<Request> {
        Some(request.clone())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (changes, mut changed) = mpsc::unbounded_channel();
    let nodes =
        stream::poll_fn(move |cx| changed.poll_recv(cx).map(|it| it.map(Ok::<_, Infallible>)));
    let balance = Balance::new(PendingRequestsDiscover::new(nodes, CompleteOnResponse::default()));
    let cluster =
        ServiceBuilder::new().concurrency_limit(16).retry(Retries(100)).buffer(16).service(balance);
    let who_answers = async || {
        let replies = try_join_all((0..300).map(|_| cluster.clone().oneshot(()))).await?;
        let numbers = BTreeSet::from_iter(replies.into_iter().map(Charged::<u32>::into_inner));
        println!("300 calls were answered by {numbers:?}");
        Ok::<_, BoxError>(Vec::from_iter(numbers))
    };

    let client = Client::new(Config::default())?;
    let join = async |number: u32| {
        let service = service_fn(move |()| ready(Ok::<_, Failure>(number)));
        let server = Server::builder(Config::default()).handle_service(WHO, service).build()?;
        let remote = client.remote(server.listen("127.0.0.1:0").await?);
        let service = remote.service(WHO).with_options(|call| call.fail_fast());
        changes.send(Change::Insert(number, service))?;
        Ok::<_, BoxError>((server, remote))
    };

    let ((first, first_remote), _second) = (join(1).await?, join(2).await?);
    assert_eq!(who_answers().await?, [1, 2]);

    // A node dies before membership notices, so its calls are tried again elsewhere.
    first.abort().await;
    let _third = join(3).await?;
    assert_eq!(who_answers().await?, [2, 3]);

    changes.send(Change::Remove(1))?;
    first_remote.disconnect();
    assert_eq!(who_answers().await?, [2, 3]);
    assert!(first_remote.failed_dial().is_none(), "nothing has dialled it since");
    Ok(())
}
