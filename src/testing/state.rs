//! All that a network knows, behind its one lock: nodes, links, and the bytes on their way.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::task::Waker;
use std::time::{Duration, Instant};

use slab::Slab;

use super::{Shape, Traffic};
use crate::rpc::Server;

/// The step of tokio's clock.
const TICK: Duration = Duration::from_millis(1);

/// Bytes arrive in packets of a tick's worth, but no smaller ones than this, so that a slow link
/// does not wake its reader for every few bytes.
const MIN_PACKET_BYTES: usize = 4096;

type Watcher = Box<dyn FnMut(Traffic<'_>) + Send>;

#[derive(Default)]
pub(super) struct State {
    default_shape: Shape,
    pub nodes: Vec<NodeState>,
    node_indexes: BTreeMap<String, usize>,
    pub links: Vec<LinkState>,
    link_indexes: BTreeMap<(usize, usize), usize>,
    pub pipes: Slab<Pipe>,
    pub connections_total: u64,
    pub watcher: Option<Watcher>,
}

#[derive(Default)]
pub(super) struct NodeState {
    pub name: String,
    pub server: Option<Server>,
    pub is_frozen: bool,
    pub refuses_dials: bool,
}

#[derive(Default)]
pub(super) struct LinkState {
    from: usize,
    to: usize,
    pub shape: Shape,
    pub is_stalled: bool,
    pub carried_bytes: u64,
    /// The next fault, and the value of `carried_bytes` at which it strikes.
    pub fault: Option<(u64, Fault)>,
    /// When the last byte so far has left.
    busy_until: Option<Instant>,
}

#[derive(Clone, Copy)]
pub(super) enum Fault {
    Cut,
    Flip(u8),
}

/// One direction of one connection.
#[derive(Default)]
pub(super) struct Pipe {
    link: usize,
    /// The pipe of the other direction.
    twin: usize,
    connection: u64,
    is_from_caller: bool,
    /// Written and not yet read. The first `arrived_bytes` can be.
    pub bytes: VecDeque<u8>,
    pub arrived_bytes: usize,
    /// When each further part arrives, and its length.
    packets: VecDeque<(Instant, usize)>,
    pub end: Option<End>,
    pub has_reader: bool,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
}

/// What a reader finds after the last byte.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    Closed,
    Reset,
}

impl State {
    pub(super) fn new(default_shape: Shape) -> Self {
        Self { default_shape, ..Self::default() }
    }

    pub(super) fn node_index(&mut self, name: &str) -> usize {
        *self.node_indexes.entry(name.to_owned()).or_insert_with(|| {
            self.nodes.push(NodeState { name: name.to_owned(), ..NodeState::default() });
            self.nodes.len() - 1
        })
    }

    pub(super) fn link_index(&mut self, (from, to): (usize, usize)) -> usize {
        *self.link_indexes.entry((from, to)).or_insert_with(|| {
            self.links.push(LinkState {
                from,
                to,
                shape: self.default_shape,
                ..Default::default()
            });
            self.links.len() - 1
        })
    }

    pub(super) fn round_trip(&mut self, one: usize, other: usize) -> Duration {
        let links = [(one, other), (other, one)].map(|ends| self.link_index(ends));
        links.iter().map(|&link| self.links[link].shape.delay).sum()
    }

    /// Makes a connection, and returns the pipe to the listener and the pipe back.
    pub(super) fn connect(&mut self, caller: usize, listener: usize) -> [usize; 2] {
        self.connections_total += 1;
        let [there, back] = [(caller, listener), (listener, caller)].map(|ends| {
            let (link, connection) = (self.link_index(ends), self.connections_total);
            self.pipes.insert(Pipe { link, connection, has_reader: true, ..Pipe::default() })
        });
        self.pipes[there].is_from_caller = true;
        (self.pipes[there].twin, self.pipes[back].twin) = (back, there);
        [there, back]
    }

    /// Whether a stall or a freeze keeps the pipe's reader from seeing anything.
    pub(super) fn is_held_up(&self, pipe: usize) -> bool {
        let link = &self.links[self.pipes[pipe].link];
        link.is_stalled || self.nodes[link.from].is_frozen || self.nodes[link.to].is_frozen
    }

    pub(super) fn is_writer_frozen(&self, pipe: usize) -> bool {
        self.nodes[self.links[self.pipes[pipe].link].from].is_frozen
    }

    /// How many more bytes the pipe takes.
    pub(super) fn room(&self, pipe: usize) -> usize {
        let pipe = &self.pipes[pipe];
        let Shape { rate, delay, buffer_bytes } = self.links[pipe.link].shape;
        // The writer and the reader may each be a tick late.
        let under_way = rate.map_or(0.0, |rate| rate as f64 * (delay + 2 * TICK).as_secs_f64());
        buffer_bytes.saturating_add(under_way as usize).saturating_sub(pipe.bytes.len())
    }

    /// Like a socket, a pipe wakes its writer only when a good part of its buffer is free.
    pub(super) fn is_worth_writing(&self, pipe: usize) -> bool {
        self.room(pipe) > self.links[self.pipes[pipe].link].shape.buffer_bytes / 3
    }

    /// Sends bytes for which there is room. Fails if the link's fault cuts the connection.
    pub(super) fn send(&mut self, now: Instant, index: usize, bytes: &[u8]) -> io::Result<()> {
        let pipe = &mut self.pipes[index];
        let link = &mut self.links[pipe.link];
        let start = link.carried_bytes;
        let fault = link.fault.take_if(|(at, _)| *at < start + bytes.len() as u64);
        let mut damaged;
        let bytes = match fault {
            Some((at, Fault::Cut)) => &bytes[..(at - start) as usize],
            Some((at, Fault::Flip(bit))) => {
                damaged = bytes.to_vec();
                damaged[(at - start) as usize] ^= 1 << bit;
                &damaged
            }
            None => bytes,
        };
        link.carried_bytes += bytes.len() as u64;
        pipe.bytes.extend(bytes);
        link.schedule(now, bytes.len(), &mut pipe.packets);
        if let Some(watcher) = &mut self.watcher {
            let Pipe { connection, is_from_caller, .. } = *pipe;
            watcher(Traffic { connection, is_from_caller, bytes });
        }
        if matches!(fault, Some((_, Fault::Cut))) {
            pipe.end = Some(End::Reset);
            let twin = pipe.twin;
            self.pipes[twin].reset(now);
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        Ok(())
    }

    /// Resets the connections that have a pipe whose link and writing node `is_chosen` picks.
    pub(super) fn reset_where(&mut self, is_chosen: impl Fn(usize, usize) -> bool) {
        let chosen =
            self.pipes.iter().filter(|(_, pipe)| is_chosen(pipe.link, self.links[pipe.link].from));
        let chosen: Vec<usize> = chosen.flat_map(|(index, pipe)| [index, pipe.twin]).collect();
        let now = crate::rpc::now();
        chosen.into_iter().for_each(|pipe| self.pipes[pipe].reset(now));
    }

    pub(super) fn take_wakers(&mut self) -> Vec<Waker> {
        self.pipes.iter_mut().flat_map(|(_, pipe)| pipe.take_wakers()).collect()
    }
}

impl LinkState {
    /// Works out when `bytes` arrive, behind those that the link is carrying.
    fn schedule(
        &mut self,
        now: Instant,
        mut bytes: usize,
        packets: &mut VecDeque<(Instant, usize)>,
    ) {
        let Some(rate) = self.shape.rate else {
            return packets.push_back((now + self.shape.delay, bytes));
        };
        let packet_bytes = ((rate as f64 * TICK.as_secs_f64()) as usize).max(MIN_PACKET_BYTES);
        while bytes > 0 {
            let length = bytes.min(packet_bytes);
            let starts = self.busy_until.map_or(now, |busy_until| busy_until.max(now));
            let leaves = starts + Duration::from_secs_f64(length as f64 / rate as f64);
            packets.push_back((leaves + self.shape.delay, length));
            self.busy_until = Some(leaves);
            bytes -= length;
        }
    }
}

impl Pipe {
    /// Makes readable what has arrived by now, and returns when more will have.
    pub(super) fn deliver(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&(arrives, length)) = self.packets.front() {
            if arrives > now {
                return Some(arrives);
            }
            self.arrived_bytes += length;
            self.packets.pop_front();
        }
        None
    }

    /// Loses what has not arrived.
    pub(super) fn reset(&mut self, now: Instant) {
        self.deliver(now);
        self.packets.clear();
        self.bytes.truncate(self.arrived_bytes);
        self.end = Some(End::Reset);
    }

    pub(super) fn take_wakers(&mut self) -> impl Iterator<Item = Waker> + use<> {
        self.reader.take().into_iter().chain(self.writer.take())
    }
}
