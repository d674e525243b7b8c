//! Accepts connections from TCP and Unix sockets, whatever errors come between them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, ToSocketAddrs};
use tokio::time::sleep;

use super::listener_task;
use super::shared::Shared;
use crate::rpc::io::{Io, is_out_of_descriptors};
use crate::rpc::roster::Roster;

/// How long a listener rests after an error that closing an idle connection cannot mend.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(super) async fn bind(address: impl ToSocketAddrs) -> io::Result<TcpListener> {
    let socket = TcpListener::bind(address).await?;
    // A node that restarts is dialled by all its peers at once, and those beyond tokio's queue of
    // 128 would wait a second to try again. The system cuts this number to its own limit.
    socket2::SockRef::from(&socket).listen(i32::MAX)?;
    Ok(socket)
}

/// No error of `accept` ends a listener: each is about one connection, or about a shortage that passes.
pub(super) async fn accept_forever(shared: &Arc<Shared>, socket: impl ListeningSocket) {
    use io::ErrorKind::{ConnectionAborted, ConnectionReset, Interrupted};
    loop {
        match socket.next().await {
            Ok((io, address)) => listener_task::start(shared, io, address).await,
            Err(error)
                if matches!(error.kind(), ConnectionAborted | ConnectionReset | Interrupted) => {}
            Err(error) => {
                shared.warnings.warn("accept", format_args!("cannot accept a connection: {error}"));
                let roster = Roster::of(&shared.config.budget);
                if !(is_out_of_descriptors(&error) && roster.free_a_socket().await) {
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}

pub(super) trait ListeningSocket: Send + Sync + 'static {
    fn next(&self) -> impl Future<Output = io::Result<(Box<dyn Io>, String)>> + Send;
}

impl ListeningSocket for TcpListener {
    async fn next(&self) -> io::Result<(Box<dyn Io>, String)> {
        let (stream, address) = self.accept().await?;
        Ok((Box::new(stream), address.to_string()))
    }
}

#[cfg(unix)]
impl ListeningSocket for tokio::net::UnixListener {
    async fn next(&self) -> io::Result<(Box<dyn Io>, String)> {
        Ok((Box::new(self.accept().await?.0), "unix".to_owned()))
    }
}
