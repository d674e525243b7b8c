//! From an address to a socket.

use std::io;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use crate::rpc::io::Io;

/// How long one address of a name has to itself before the next is tried beside it, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);

/// Names are resolved anew each time, so a node that moved is found.
pub(super) async fn open(address: &str) -> io::Result<Box<dyn Io>> {
    #[cfg(unix)]
    if let Some(path) = address.strip_prefix("unix:") {
        return Ok(Box::new(tokio::net::UnixStream::connect(path).await?));
    }
    if address.contains("://") {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is a URL"));
    }
    let attempts: Vec<_> = lookup_host(address).await?.map(TcpStream::connect).collect();
    Ok(Box::new(first_to_succeed(attempts).await?))
}

/// Starts each attempt when the one before it has failed, or has had its head start.
async fn first_to_succeed<T>(attempts: Vec<impl Future<Output = io::Result<T>>>) -> io::Result<T> {
    let (mut untried, mut running) = (attempts.into_iter(), FuturesUnordered::new());
    let mut last_error = io::Error::other("the name has no address");
    loop {
        running.extend(untried.next());
        match timeout(HEAD_START, running.next()).await {
            Ok(Some(Ok(connected))) => return Ok(connected),
            Ok(Some(Err(error))) => last_error = error,
            Ok(None) => return Err(last_error),
            Err(_still_running) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    /// Each address answers after so many milliseconds, and says whether it takes the dial.
    async fn dial(addresses: &[(u64, bool)]) -> (Option<usize>, u128) {
        let attempt = |(index, &(millis, accepts))| async move {
            sleep(Duration::from_millis(millis)).await;
            if accepts { Ok(index) } else { Err(io::ErrorKind::ConnectionRefused.into()) }
        };
        let started = Instant::now();
        let winner = first_to_succeed(addresses.iter().enumerate().map(attempt).collect()).await;
        (winner.ok(), started.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn an_address_that_drops_packets_does_not_hide_the_next() {
        assert_eq!(dial(&[(100_000, false), (10, true)]).await, (Some(1), 260));
        assert_eq!(dial(&[(10, false), (10, true)]).await, (Some(1), 20));
        assert_eq!(dial(&[(900, true), (10, false)]).await, (Some(0), 900));
        assert_eq!(dial(&[(10, false), (10, false)]).await, (None, 20));
    }
}
