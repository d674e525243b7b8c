//! The byte stream under a connection.

use std::any::Any;
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::connection::Config;
use crate::failure::{Code, Failure};

/// ENFILE and EMFILE on every Unix, and WSAEMFILE. `io::ErrorKind` has no name for them.
const OUT_OF_DESCRIPTORS: &[i32] = if cfg!(windows) { &[10024] } else { &[23, 24] };

pub(super) trait Io: Any + AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: Any + AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Keeps a TCP socket from holding small calls back, whoever made it.
pub(super) fn tune(io: &dyn Io, config: &Config) {
    let Some(stream) = (io as &dyn Any).downcast_ref::<TcpStream>() else { return };
    // Frames are batched already, and a small call must not wait for an acknowledgement.
    let tuned = stream.set_nodelay(true).and(limit_unsent(stream, config.unsent_socket_bytes));
    if let Err(error) = tuned {
        tracing::debug!(%error, "cannot set a socket's options");
    }
}

/// The kernel's buffer is a queue in which nothing can overtake, so it is kept short.
#[cfg(any(target_os = "android", target_os = "linux"))]
fn limit_unsent(stream: &TcpStream, bytes: usize) -> io::Result<()> {
    socket2::SockRef::from(stream).set_tcp_notsent_lowat(u32::try_from(bytes).unwrap_or(u32::MAX))
}

#[cfg(not(any(target_os = "android", target_os = "linux")))]
fn limit_unsent(_: &TcpStream, _: usize) -> io::Result<()> {
    Ok(())
}

pub(super) fn is_out_of_descriptors(error: &io::Error) -> bool {
    error.raw_os_error().is_some_and(|code| OUT_OF_DESCRIPTORS.contains(&code))
}

pub(super) fn lost(error: impl fmt::Display) -> Failure {
    Failure::temporary(Code::CONNECTION_LOST, format_args!("the connection was lost: {error}"))
}
