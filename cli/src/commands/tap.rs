//! `shardwire tap`.

use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;
use shardwire::inspect::{Direction, Inspector, Record};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::arguments::Tap;
use crate::output::{self, escape};

/// The most bytes that one read passes on.
const RELAY_BUFFER_BYTES: usize = 64 << 10;

/// A failed accept usually means a lack of descriptors, which a retry at once would meet again.
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_secs(1);

pub async fn run(tap: Tap) -> Result<()> {
    let listener = TcpListener::bind(&tap.listen)
        .await
        .with_context(|| format!("cannot listen on {}", tap.listen))?;
    output::line(format_args!("listening on {}", listener.local_addr()?))?;
    let (started, mut number, mut relays) = (Instant::now(), 0, JoinSet::new());
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((caller, _)) => {
                    number += 1;
                    let relay = Relay { number, started, json: tap.json, inspector: Mutex::default() };
                    relays.spawn(relay.run(caller, tap.to.clone()));
                }
                Err(error) => {
                    output::tell("warning", format_args!("cannot accept a connection: {error}"));
                    tokio::time::sleep(ACCEPT_RETRY_PAUSE).await;
                }
            },
            Some(ended) = relays.join_next() => ended??,
        }
    }
}

struct Relay {
    number: u64,
    started: Instant,
    json: bool,
    inspector: Mutex<Inspector>,
}

impl Relay {
    /// Fails only if standard output does.
    async fn run(self, mut caller: TcpStream, to: String) -> io::Result<()> {
        let mut listener = match TcpStream::connect(&to).await {
            Ok(listener) => listener,
            Err(error) => {
                output::tell("warning", format_args!("cannot connect to {to}: {error}"));
                return Ok(());
            }
        };
        // Without this, the relay would add delays of its own. It fails only on a dead socket.
        caller.set_nodelay(true).and(listener.set_nodelay(true)).ok();
        let ((from_caller, to_caller), (from_listener, to_listener)) =
            (caller.split(), listener.split());
        tokio::try_join!(
            self.pump(Direction::ToListener, from_caller, to_listener),
            self.pump(Direction::ToCaller, from_listener, to_caller),
        )?;
        Ok(())
    }

    /// Relays until `from` ends. If `to` is gone it reads on, because closing `from` would lose the
    /// last bytes of the other direction, whose end then tells `from`.
    async fn pump(
        &self,
        direction: Direction,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; RELAY_BUFFER_BYTES];
        let mut is_open = true;
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            // Printed before it is passed on, so that no answer is printed before its question.
            self.print(direction, &buffer[..length])?;
            is_open = is_open && to.write_all(&buffer[..length]).await.is_ok();
        }
        // This fails only if `to` is gone already.
        to.shutdown().await.ok();
        Ok(())
    }

    fn print(&self, direction: Direction, bytes: &[u8]) -> io::Result<()> {
        let mut inspector = self.inspector.lock().unwrap_or_else(PoisonError::into_inner);
        inspector
            .feed(direction, bytes)
            .iter()
            .try_for_each(|record| self.print_record(direction, record))
    }

    fn print_record(&self, direction: Direction, record: &Record) -> io::Result<()> {
        let time = self.started.elapsed().as_micros() as f64 / 1e6;
        let frame = record.kind().map(|kind| kind.to_string());
        let kind = record.fetch_part().or(frame.as_deref()).unwrap_or("UNDECODABLE");
        let (name, arrow) = match direction {
            Direction::ToListener => ("to_node", "->"),
            Direction::ToCaller => ("from_node", "<-"),
        };
        if self.json {
            let line = json!({
                "time": time,
                "connection": self.number,
                "direction": name,
                "call": record.call(),
                "kind": kind,
                "frame": frame,
                "size": record.bytes(),
                "compression": record.compression(),
                "credit": record.credit(),
                "fields": record.fields(),
                "error": record.error(),
            });
            return output::json_line(&line);
        }
        let credit = record.credit().map_or("-".to_owned(), |credit| credit.to_string());
        let fields =
            Some(record.fields()).filter(|fields| !fields.is_null()).map(ToString::to_string);
        let details = Vec::from_iter(record.error().into_iter().chain(fields.as_deref()));
        let details = escape(&details.join(" "));
        let (number, call, bytes) = (self.number, record.call(), record.bytes());
        let codec = record.compression().map(|codec| format!("({codec}) ")).unwrap_or_default();
        let line = format!(
            "{time:>10.6} #{number} {arrow} call {call:<3} {kind:<7} {bytes:>7} B  credit {credit:<7} {codec}{details}"
        );
        output::line(line.trim_end())
    }
}
