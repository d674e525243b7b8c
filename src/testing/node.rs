//! A place on the network: what serves there, what dials from there, and how it can fail.

use std::io;

use super::state::NodeState;
use super::{Network, Socket};
use crate::connection::Config;
use crate::rpc::{Client, ClientBuilder, Server};

/// A named place on a [`Network`], with at most one server and any number of clients.
#[derive(Clone, Debug)]
pub struct Node {
    network: Network,
    index: usize,
}

impl Node {
    /// Has `server` take the connections that are made to this node from now on.
    pub fn serve(&self, server: &Server) {
        self.change(|node| node.server.replace(server.clone()));
    }

    /// Begins a client that dials from this node. Its addresses are the names of nodes.
    pub fn client(&self, config: Config) -> ClientBuilder {
        let node = self.clone();
        Client::builder(config).dialer(move |address| {
            let node = node.clone();
            async move { node.dial(&address).await }
        })
    }

    /// Opens a bare connection to another node, for a test that plays a peer by hand.
    ///
    /// # Errors
    /// After a round trip, if nothing serves there or that node refuses dials.
    pub async fn dial(&self, address: &str) -> io::Result<Socket> {
        let (target, round_trip) = {
            let mut state = self.network.state();
            let target = state.node_index(address);
            (target, state.round_trip(self.index, target))
        };
        if !round_trip.is_zero() {
            tokio::time::sleep(round_trip).await;
        }
        let (server, name, [there, back]) = {
            let mut state = self.network.state();
            let listener = &state.nodes[target];
            let server = listener.server.clone().filter(|_| !listener.refuses_dials);
            let server = server.ok_or(io::ErrorKind::ConnectionRefused)?;
            (server, state.nodes[self.index].name.clone(), state.connect(self.index, target))
        };
        let near = Socket::new(self.network.clone(), there, back);
        server.accept(Socket::new(self.network.clone(), back, there), name).await;
        Ok(near)
    }

    /// Stops all that goes into or out of the node until [`Node::thaw`]. To its peers it looks like
    /// a stopped process: their dials connect, and nothing answers or closes.
    ///
    /// Unlike a stopped process it keeps its tasks and timers running.
    pub fn freeze(&self) {
        self.change(|node| node.is_frozen = true);
    }

    /// Ends a freeze.
    pub fn thaw(&self) {
        self.change(|node| node.is_frozen = false);
    }

    /// Refuses new connections until [`Node::accept_dials`]. Those that it has go on.
    pub fn refuse_dials(&self) {
        self.change(|node| node.refuses_dials = true);
    }

    /// Takes new connections again.
    pub fn accept_dials(&self) {
        self.change(|node| node.refuses_dials = false);
    }

    /// Resets all the node's connections, those that it dialled too, and aborts its server.
    /// Dials are refused until it [serves](Node::serve) again.
    pub async fn crash(&self) {
        let server = self.network.change(|state| {
            state.reset_where(|_, from| from == self.index);
            state.nodes[self.index].is_frozen = false;
            state.nodes[self.index].server.take()
        });
        if let Some(server) = server {
            server.abort().await;
        }
    }

    /// [Crashes](Node::crash), and comes back at once with another server.
    pub async fn restart(&self, server: &Server) {
        self.crash().await;
        self.serve(server);
    }

    pub(super) fn new(network: Network, index: usize) -> Self {
        Self { network, index }
    }

    fn change<T>(&self, change: impl FnOnce(&mut NodeState) -> T) -> T {
        self.network.change(|state| change(&mut state.nodes[self.index]))
    }
}
