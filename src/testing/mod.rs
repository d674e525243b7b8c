//! An in-memory network on which real clients and servers run, for testing nodes.
//!
//! A [`Network`] has [`Node`]s, whose names are their addresses, and a [`Link`] from each to each
//! other. A link has a [`Shape`], and can be cut, stalled or corrupted. A node can freeze, crash,
//! restart or refuse dials. To test a handler or an engine alone, see [`TestCall`].
//!
//! Run it under tokio's paused clock, where minutes of traffic take milliseconds and nothing
//! depends on the machine's speed.
//!
//! ```
//! use std::time::Duration;
//!
//! use shardwire::testing::{Network, Shape};
//! use shardwire::{Action, Bytes, Code, Config, Server};
//!
//! const READ: Action<usize, Bytes> = Action::new("read");
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let network = Network::new(Shape::default().rate(1_000_000).delay(Duration::from_millis(5)));
//! let server = Server::builder(Config::default())
//!     .handle(READ, |length, _call| async move { Ok(vec![0; length].into()) })
//!     .build()?;
//! network.node("store").serve(&server);
//! let store = network.node("front").client(Config::default()).build()?.remote("store");
//!
//! let started = tokio::time::Instant::now();
//! store.call(READ, 3_000_000).await?;
//! assert_eq!(started.elapsed().as_secs(), 3);
//!
//! network.link("store", "front").corrupt_after(100, 0);
//! assert_eq!(store.call(READ, 1000).await.unwrap_err().code(), Code::CORRUPT);
//! # Ok(()) }
//! ```

mod call;
mod link;
mod node;
mod query;
mod socket;
mod state;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

pub use self::call::{OpenCall, TestCall};
pub use self::link::{Link, Shape};
pub use self::node::Node;
pub use self::query::{TestQuery, ranked_docs};
pub use self::socket::Socket;
use self::state::State;
use crate::util::lock;

/// Nodes and the links between them. Clones are handles to the same network.
#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<State>>);

impl Network {
    /// A network whose links have this shape, until [`Link::set_shape`] gives one another.
    pub fn new(shape: Shape) -> Self {
        Self(Arc::new(Mutex::new(State::new(shape))))
    }

    /// The node with this name, which is also its address. It exists from its first mention.
    pub fn node(&self, name: &str) -> Node {
        let index = self.state().node_index(name);
        Node::new(self.clone(), index)
    }

    /// What carries bytes from one node to another. The way back is a link of its own.
    pub fn link(&self, from: &str, to: &str) -> Link {
        let mut state = self.state();
        let ends = (state.node_index(from), state.node_index(to));
        Link::new(self.clone(), state.link_index(ends))
    }

    /// How many connections were ever made.
    pub fn connections_total(&self) -> u64 {
        self.state().connections_total
    }

    /// Shows `watcher` all bytes as they enter a link, in place of any earlier watcher.
    ///
    /// It runs under the network's lock, so it must not use the network.
    pub fn watch(&self, watcher: impl FnMut(Traffic<'_>) + Send + 'static) {
        self.state().watcher = Some(Box::new(watcher));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// Changes the network, and has every socket look again at what it waits for.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = change(&mut state);
        let wakers = state.take_wakers();
        drop(state);
        wakers.into_iter().for_each(std::task::Waker::wake);
        result
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").finish_non_exhaustive()
    }
}

/// Bytes that enter a link, as [`Network::watch`] shows them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Traffic<'a> {
    /// The connection's number. The first is 1.
    pub connection: u64,
    /// Whether the side that dialled wrote them.
    pub is_from_caller: bool,
    /// The bytes, with any damage that the link does to them.
    pub bytes: &'a [u8],
}
