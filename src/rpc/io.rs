//! The byte stream under a connection.

use std::fmt;

use tokio::io::{AsyncRead, AsyncWrite};

use crate::failure::{Code, Failure};

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

pub(super) fn lost(error: impl fmt::Display) -> Failure {
    Failure::temporary(Code::CONNECTION_LOST, format_args!("the connection was lost: {error}"))
}
