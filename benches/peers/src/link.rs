//! What lies between a client and its server.

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpSocket};

const GIGABIT_BYTES_PER_SECOND: u32 = 125_000_000;
/// Enough for the most connections that a workload opens at once.
const BACKLOG: u32 = 4096;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Link {
    Loopback,
    /// The kernel paces what the server sends to 1 Gbit/s.
    Gigabit,
    /// Through a [relay](crate::delay), with a round trip of 10 ms.
    Delayed,
}

impl Link {
    /// A slow link needs longer for as many calls or windows.
    pub fn measuring_time(self) -> Duration {
        Duration::from_millis(if self == Self::Loopback { 400 } else { 700 })
    }

    /// Listens for so many nodes, and prints their addresses on one line.
    pub fn listen(self, nodes: usize) -> io::Result<Vec<TcpListener>> {
        let listeners = (0..nodes).map(|_| self.bind()).collect::<io::Result<Vec<_>>>()?;
        let addresses = listeners.iter().map(|listener| Ok(listener.local_addr()?.to_string()));
        println!("{}", addresses.collect::<io::Result<Vec<_>>>()?.join(","));
        Ok(listeners)
    }

    pub fn listen_once(self) -> io::Result<TcpListener> {
        Ok(self.listen(1)?.remove(0))
    }

    fn bind(self) -> io::Result<TcpListener> {
        let socket = TcpSocket::new_v4()?;
        if self == Self::Gigabit {
            pace(&socket, GIGABIT_BYTES_PER_SECOND)?;
        }
        socket.bind(([127, 0, 0, 1], 0).into())?;
        socket.listen(BACKLOG)
    }
}

/// The connections that a listener accepts inherit its rate.
fn pace(socket: &TcpSocket, bytes_per_second: u32) -> io::Result<()> {
    let (rate, length) =
        ((&raw const bytes_per_second).cast(), size_of::<u32>() as libc::socklen_t);
    // SAFETY: `rate` points to `length` bytes that outlive the call, which only reads them.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MAX_PACING_RATE,
            rate,
            length,
        )
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
