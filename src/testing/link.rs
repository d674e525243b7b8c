//! One direction between two nodes: how fast it is, and what can go wrong on it.

use std::time::Duration;

use super::Network;
use super::state::{Fault, LinkState};

/// A link's rate, delay and buffer. The default has no limit on its rate, and no delay.
///
/// tokio's clock counts milliseconds, so bytes that do not arrive at once take at least one. It
/// also stands still while any task has work: give a link a rate before sending on it without end.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Shape {
    pub(super) rate: Option<u64>,
    pub(super) delay: Duration,
    pub(super) buffer_bytes: usize,
}

impl Default for Shape {
    fn default() -> Self {
        Self { rate: None, delay: Duration::ZERO, buffer_bytes: 128 << 10 }
    }
}

impl Shape {
    /// How many bytes the link carries in a second, for all its connections together. At least 1.
    pub fn rate(mut self, bytes_per_second: u64) -> Self {
        self.rate = Some(bytes_per_second.max(1));
        self
    }

    /// How long a byte travels, one way.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    /// The size of a socket's buffers: how much a connection can write, beyond what is in flight,
    /// before a write blocks. At least 1. Default: 128 KiB.
    pub fn buffer_bytes(mut self, bytes: usize) -> Self {
        self.buffer_bytes = bytes.max(1);
        self
    }
}

/// One direction between two nodes, shared by all the connections between them.
#[derive(Clone, Debug)]
pub struct Link {
    network: Network,
    index: usize,
}

impl Link {
    /// Gives the link another shape, for the bytes that are written from now on.
    pub fn set_shape(&self, shape: Shape) {
        self.change(|link| link.shape = shape);
    }

    /// Delivers nothing until [`Link::resume`]. Nothing is lost, and no connection is closed.
    ///
    /// Stall both directions for a partition.
    pub fn stall(&self) {
        self.change(|link| link.is_stalled = true);
    }

    /// Ends a stall.
    pub fn resume(&self) {
        self.change(|link| link.is_stalled = false);
    }

    /// Resets every connection between the two nodes. New ones can be made.
    pub fn cut(&self) {
        self.network.change(|state| state.reset_where(|link, _| link == self.index));
    }

    /// Delivers `bytes` more, and then resets the connection that writes the next one.
    pub fn cut_after(&self, bytes: u64) {
        self.change(|link| link.fault = Some((link.carried_bytes + bytes, Fault::Cut)));
    }

    /// Carries `bytes` more, and then flips one bit, from 0 to 7, of the next byte.
    pub fn corrupt_after(&self, bytes: u64, bit: u8) {
        self.change(|link| link.fault = Some((link.carried_bytes + bytes, Fault::Flip(bit % 8))));
    }

    /// Whether the last [cut](Link::cut_after) or [corruption](Link::corrupt_after) is yet to come.
    /// Each replaces one that is.
    pub fn has_fault_ahead(&self) -> bool {
        self.network.state().links[self.index].fault.is_some()
    }

    /// How many bytes have entered the link.
    pub fn carried_bytes(&self) -> u64 {
        self.network.state().links[self.index].carried_bytes
    }

    pub(super) fn new(network: Network, index: usize) -> Self {
        Self { network, index }
    }

    fn change(&self, change: impl FnOnce(&mut LinkState)) {
        self.network.change(|state| change(&mut state.links[self.index]));
    }
}
