//! A relay between a client and a server that records frames, and can do one thing wrong.

use std::io;
use std::sync::{Arc, Mutex};

use shardwire::frame::Kind;
use shardwire::inspect::{Direction, Inspector, Record};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex, split};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Cut,
    Flip(u8),
    /// Passes nothing more in either direction, and does not close.
    Silence,
}

#[derive(Clone, Default)]
pub struct Relay(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The fault, and after how many more bytes in which direction it strikes.
    armed: Option<(Direction, usize, Fault)>,
    records: Vec<Record>,
    bytes: [usize; 2],
    connections: usize,
}

impl Relay {
    pub fn arm(&self, direction: Direction, after_bytes: usize, fault: Fault) {
        self.0.lock().unwrap().armed = Some((direction, after_bytes, fault));
    }

    pub fn has_struck(&self) -> bool {
        self.0.lock().unwrap().armed.is_none()
    }

    pub fn bytes(&self, direction: Direction) -> usize {
        self.0.lock().unwrap().bytes[direction as usize]
    }

    pub fn connections(&self) -> usize {
        self.0.lock().unwrap().connections
    }

    /// The frames of calls since this was last asked.
    pub fn take_records(&self) -> Vec<Record> {
        let mut records = std::mem::take(&mut self.0.lock().unwrap().records);
        records.retain(|record| record.call() != 0);
        records
    }

    pub fn take_kinds(&self) -> Vec<Kind> {
        self.take_records().iter().filter_map(Record::kind).collect()
    }

    pub fn before(&self, far: impl AsyncRead + AsyncWrite + Send + 'static) -> DuplexStream {
        self.0.lock().unwrap().connections += 1;
        let (client, near) = duplex(64 << 10);
        let relay = self.clone();
        tokio::spawn(async move {
            let ((from_near, to_near), (from_far, to_far)) = (split(near), split(far));
            let inspector = Mutex::default();
            let mut ends = (from_near, to_far, from_far, to_near);
            let ended = tokio::try_join!(
                relay.pump(Direction::ToListener, &mut ends.0, &mut ends.1, &inspector),
                relay.pump(Direction::ToCaller, &mut ends.2, &mut ends.3, &inspector),
            );
            if ended.is_err_and(|error| error.kind() == io::ErrorKind::TimedOut) {
                std::future::pending::<()>().await;
            }
        });
        client
    }

    async fn pump(
        &self,
        direction: Direction,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
        inspector: &Mutex<Inspector>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; 64 << 10];
        while let mut length @ 1.. = from.read(&mut buffer).await? {
            let mut stop = None;
            {
                let state = &mut *self.0.lock().unwrap();
                state.bytes[direction as usize] += length;
                match &mut state.armed {
                    Some((armed, left, _)) if *armed == direction && *left >= length => {
                        *left -= length
                    }
                    &mut Some((armed, at, fault)) if armed == direction => {
                        match fault {
                            Fault::Flip(bit) => buffer[at] ^= 1 << bit,
                            Fault::Cut => {
                                (length, stop) = (at, Some(io::ErrorKind::ConnectionReset))
                            }
                            Fault::Silence => (length, stop) = (at, Some(io::ErrorKind::TimedOut)),
                        }
                        state.armed = None;
                    }
                    _ => {}
                }
                state.records.extend(inspector.lock().unwrap().feed(direction, &buffer[..length]));
            }
            to.write_all(&buffer[..length]).await?;
            stop.map_or(Ok(()), Err)?;
        }
        to.shutdown().await
    }
}
