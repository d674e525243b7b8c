//! Moves bytes between a byte stream and a connection's state machine, and keeps its clock.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};
use std::{io, mem};

use bytes::Buf;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{Sleep, sleep_until, timeout};
use tokio_util::io::{poll_read_buf, poll_write_buf};

use super::io::{Io, lost};
use super::now;
use super::stats::Counters;
use crate::breaker::{Breaker, Charged, Class, Reservation};
use crate::connection::{Cause, Close, Compressor, Connection, Side, Transmit};
use crate::frame::HEADER_BYTES;

const SCRATCH_BYTES: usize = 32 << 10;
const MIN_READ_BYTES: usize = 2 << 10;

/// A read aims at this many messages, and they are worked off before the next. With all that is
/// waiting in one batch, the two ends would take turns instead of working at the same time.
const TURN_MESSAGES: usize = 24;

/// After moving this much in one direction, the driver lets other tasks run.
const TURN_BYTES: usize = 64 << 10;

/// How long a connection that ends in an error tries to tell its peer why, or to hear it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

thread_local! {
    /// The state machine takes in all that a read brings, so connections need no read buffers of
    /// their own, and one for each thread serves them all.
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A state machine behind its lock.
pub(super) trait Endpoint {
    type Side: Side;

    /// Runs `work` under the lock, and then acts on what came of it. A `driver` is woken when
    /// anyone else gives it something to do.
    fn drive<T>(
        &self,
        driver: Option<&Waker>,
        work: impl FnOnce(&mut Connection<Self::Side>) -> T,
    ) -> T;

    fn counters(&self) -> &Counters;
}

/// Runs a connection to its end, and returns why it ended.
pub(super) async fn run<E: Endpoint>(endpoint: &E, io: Box<dyn Io>) -> Close {
    let timer = Box::pin(sleep_until(now().into()));
    let mut driver = Driver {
        endpoint,
        io,
        budget: endpoint.drive(None, |connection| connection.config().budget.clone()),
        batch: None,
        compressor: Compressor::default(),
        backlog: None,
        inflated_bytes: 0,
        timer,
        read_bytes: SCRATCH_BYTES,
        messages: 0,
        is_paused: false,
        is_broken: false,
    };
    loop {
        match poll_fn(|cx| driver.poll_turn(cx)).await {
            // Unlike waking itself, this has the runtime look at its sockets before it comes back.
            Turn::Yield => tokio::task::yield_now().await,
            Turn::Unwritable(error) => {
                timeout(CLOSE_TIMEOUT, driver.read_remaining_input()).await.ok();
                driver.fail(&error);
            }
            Turn::Closed(close) => {
                driver.close_gracefully(close.cause).await;
                return close;
            }
        }
    }
}

struct Driver<'a, E> {
    endpoint: &'a E,
    io: Box<dyn Io>,
    budget: Breaker,
    /// What is being written, until it is flushed.
    batch: Option<Transmit>,
    compressor: Compressor,
    /// What was read, and is left for the next turn because this one has inflated so much.
    backlog: Option<Charged<Vec<u8>>>,
    /// What inflating has added to this turn's input.
    inflated_bytes: usize,
    timer: Pin<Box<Sleep>>,
    /// How much the next read may bring, and how many messages this turn's have.
    read_bytes: usize,
    messages: usize,
    /// Whether the last read was left out, so that the stream will not wake this task.
    is_paused: bool,
    is_broken: bool,
}

enum Turn {
    Yield,
    Unwritable(io::Error),
    Closed(Close),
}

impl<E: Endpoint> Driver<'_, E> {
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Turn> {
        // On a multi-thread runtime, the first of many calls to wake this task has it run next. From
        // the back of the queue, it finds what the others have to send too, and one write does.
        if mem::take(&mut self.messages) > 1 {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        // Reading comes before the clock, so that a process that was stalled does not blame its peer.
        let more_to_read = self.read_turn(cx);
        if let Err(error) = self.write_turn(cx) {
            return Poll::Ready(Turn::Unwritable(error));
        }

        let now = now();
        let (closed, deadline, woke) = self.endpoint.drive(Some(cx.waker()), |connection| {
            if self.batch.is_none() {
                connection.handle_written(now);
            }
            let expired = connection.poll_timeout().is_some_and(|deadline| deadline <= now);
            if expired {
                if more_to_read {
                    connection.handle_unread_input(now);
                }
                connection.handle_timeout(now);
            }
            // A call may have queued something since the last write.
            let has_more = self.batch.is_none() && connection.has_output();
            let woke = expired || has_more || (self.is_paused && connection.wants_input());
            (connection.closed().cloned(), connection.poll_timeout(), woke)
        });
        match closed {
            Some(reason) => Poll::Ready(Turn::Closed(reason)),
            None if more_to_read || woke => Poll::Ready(Turn::Yield),
            None => self.poll_timer(cx, now, deadline).map(|()| Turn::Yield),
        }
    }

    /// Deadlines mostly move later. The timer is left to fire early then, which is cheaper.
    fn poll_timer(&mut self, cx: &mut Context<'_>, now: Instant, due: Option<Instant>) -> Poll<()> {
        let armed = self.timer.deadline().into_std();
        if let Some(due) = due.filter(|&due| due < armed || armed <= now) {
            self.timer.as_mut().reset(due.into());
        }
        self.timer.as_mut().poll(cx)
    }

    /// Returns whether it stopped with more to read.
    fn read_turn(&mut self, cx: &mut Context<'_>) -> bool {
        let mut total = 0;
        self.inflated_bytes = 0;
        if let Some(backlog) = self.backlog.take() {
            self.messages += self.feed(&backlog, 0);
        }
        while total + self.inflated_bytes < TURN_BYTES && self.messages < TURN_MESSAGES / 2 {
            match self.poll_read(cx) {
                Poll::Pending => return false,
                Poll::Ready(Ok(0)) => return self.fail(&io::Error::other("the peer closed it")),
                Poll::Ready(Err(error)) => return self.fail(&error),
                Poll::Ready(Ok(bytes)) => {
                    self.endpoint.counters().received_bytes_total.add(bytes);
                    total += bytes;
                }
            }
        }
        true
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let endpoint = self.endpoint;
        let wanted = endpoint.drive(None, |connection| {
            (connection.wants_input() && connection.closed().is_none()).then(|| connection.lend())
        });
        // Input is only unwanted behind a blocked write, whose progress wakes this task.
        self.is_paused = wanted.is_none();
        let Some(lent) = wanted else { return Poll::Pending };
        let io = Pin::new(&mut self.io);
        if let Some(mut lent) = lent {
            let read = poll_read_buf(io, cx, &mut lent.space());
            let spill = &mut [0; HEADER_BYTES];
            let spill =
                endpoint.drive(None, |connection| connection.handle_lent(now(), lent, spill));
            if read.is_ready() {
                self.feed(spill, 0);
            }
            return read;
        }
        let mut scratch = SCRATCH.take();
        scratch.resize(SCRATCH_BYTES, 0);
        let mut buffer = ReadBuf::new(&mut scratch[..self.read_bytes]);
        let read = io.poll_read(cx, &mut buffer).map_ok(|()| buffer.filled().len());
        if !buffer.filled().is_empty() {
            let messages = self.feed(buffer.filled(), buffer.filled().len());
            self.messages += messages;
            // Only a flood is read in small steps: a message that has wholly arrived is admitted
            // more readily, and must not look unfinished because of how it was read.
            let is_flood = messages >= TURN_MESSAGES / 4;
            let step = if is_flood {
                buffer.filled().len() * TURN_MESSAGES / messages
            } else {
                SCRATCH_BYTES
            };
            self.read_bytes = step.clamp(MIN_READ_BYTES, SCRATCH_BYTES);
        }
        SCRATCH.set(scratch);
        read
    }

    /// Hands over `input`, of which `new_bytes` have just been read, and inflates its frames outside
    /// the lock. Returns how many messages it completed or refused.
    fn feed(&mut self, mut input: &[u8], new_bytes: usize) -> usize {
        let mut outcome = self.endpoint.drive(None, |connection| {
            let now = now();
            connection.handle_read(now, new_bytes);
            connection.handle_frames(now, &mut input)
        });
        let mut messages = outcome.messages;
        while let Some(deflated) = outcome.deflated {
            let inflated = deflated.inflate();
            self.inflated_bytes += inflated.saved_bytes();
            // A few bytes can inflate to a great many, which other tasks must not wait for.
            let mut charge = Reservation::empty(&self.budget);
            let pauses = self.inflated_bytes >= TURN_BYTES && !input.is_empty();
            if pauses && charge.grow_if_room(Class::Essential, input.len()) {
                self.backlog = Some(charge.pay_for(mem::take(&mut input).to_vec()));
            }
            outcome = self.endpoint.drive(None, |connection| {
                let now = now();
                messages += usize::from(connection.handle_inflated(now, inflated));
                connection.handle_frames(now, &mut input)
            });
            messages += outcome.messages;
        }
        messages
    }

    fn write_turn(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        let (mut total, mut compressed_bytes) = (0, 0);
        while total + compressed_bytes < TURN_BYTES && !self.is_broken {
            if self.batch.is_none() {
                self.batch =
                    self.endpoint.drive(None, |connection| connection.poll_transmit(now()));
                if let Some(batch) = self.batch.as_mut().filter(|batch| batch.has_compressible()) {
                    compressed_bytes += batch.bytes.len();
                    self.compressor.compress(batch, &self.budget);
                    self.endpoint.drive(None, |connection| connection.handle_compressed(batch));
                }
            }
            let Some(batch) = &mut self.batch else { break };
            let before = batch.bytes.len();
            let flushed = poll_batch(&mut self.io, cx, batch)?;
            total += before - batch.bytes.len();
            if flushed.is_pending() {
                self.endpoint.drive(None, |connection| connection.handle_blocked(now(), batch));
                break;
            }
            self.batch = None;
        }
        self.endpoint.counters().sent_bytes_total.add(total);
        Ok(())
    }

    /// Reads what is left after a write has failed, since a peer that has closed may have sent
    /// answers first, and said why. A write can fail before the runtime knows that there is
    /// anything to read, so a caller reads on to the end. A listener could not answer more
    /// requests, and looks only once.
    async fn read_remaining_input(&mut self) {
        let mut turn = |cx: &mut Context<'_>| {
            self.messages = 0;
            let has_more = self.read_turn(cx);
            let is_open = self.endpoint.drive(None, |connection| connection.closed().is_none());
            match has_more {
                _ if !(is_open && E::Side::IS_CALLER) => Poll::Ready(false),
                true => Poll::Ready(true),
                false => Poll::Pending,
            }
        };
        while poll_fn(&mut turn).await {
            tokio::task::yield_now().await;
        }
    }

    /// Ends the connection after an I/O error. It always returns `false`, which tells
    /// [`Driver::read_turn`]'s caller that there is no more to read.
    fn fail(&mut self, error: &io::Error) -> bool {
        self.is_broken = true;
        self.endpoint.drive(None, |connection| {
            #[cfg(feature = "tls")]
            if let Some(refusal) = super::tls::refusal(error)
                && connection.terms().is_none()
            {
                return connection.handle_lost(refusal);
            }
            connection.handle_lost(lost(error));
        });
        false
    }

    /// Writes what is left, and waits for the peer to close. Closing with unread input would reset
    /// the connection, and a reset discards what the peer has not read yet.
    async fn close_gracefully(mut self, cause: Cause) {
        let (last, is_greeted, unread_for) = self.endpoint.drive(None, |connection| {
            // For this long, the socket may still hold answers that the peer is entitled to read.
            let unread_for = connection.last_used().filter(|_| !E::Side::IS_CALLER).map(|used| {
                let idle = now().saturating_duration_since(used);
                connection.config().write_timeout.saturating_sub(idle)
            });
            (connection.poll_transmit(now()), connection.terms().is_some(), unread_for)
        });
        if self.is_broken || matches!(cause, Cause::Stranger(_)) {
            return;
        }
        let patience = match (cause, unread_for) {
            (Cause::Evicted, _) if self.batch.is_some() => Duration::ZERO,
            (Cause::Evicted | Cause::Drained, Some(unread_for)) => unread_for.max(CLOSE_TIMEOUT),
            (Cause::Evicted, None) if E::Side::IS_CALLER => Duration::ZERO,
            (Cause::Drained, None) if !is_greeted => Duration::ZERO,
            _ => CLOSE_TIMEOUT,
        };
        let closing = async {
            for mut batch in self.batch.take().into_iter().chain(last) {
                poll_fn(|cx| poll_batch(&mut self.io, cx, &mut batch)).await?;
            }
            self.io.shutdown().await?;
            // A caller has sent nothing that its peer still needs to read.
            let mut unwanted = Box::new([0; 512]);
            while !E::Side::IS_CALLER && self.io.read(&mut *unwanted).await? > 0 {}
            io::Result::Ok(())
        };
        if let Ok(Err(error)) = timeout(patience, closing).await {
            tracing::trace!(%error, "the peer left before the connection was closed");
        }
    }
}

fn poll_batch(
    io: &mut Box<dyn Io>,
    cx: &mut Context<'_>,
    batch: &mut Transmit,
) -> Poll<io::Result<()>> {
    while !batch.bytes.is_empty() {
        let (io, bytes) = (Pin::new(&mut *io), &mut batch.bytes);
        // A plain write takes a shorter way through the kernel than a vectored one.
        let written = if bytes.chunk().len() == bytes.len() {
            ready!(io.poll_write(cx, bytes.chunk())).inspect(|&written| bytes.advance(written))
        } else {
            ready!(poll_write_buf(io, cx, bytes))
        };
        if written? == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
    }
    // TLS keeps what it has encrypted until it is flushed.
    Pin::new(io).poll_flush(cx)
}

/// Remembers `waker`, without cloning it again if it is the one that is known.
pub(super) fn register(slot: &mut Option<Waker>, waker: Option<&Waker>) {
    match (slot.as_mut(), waker) {
        (Some(known), Some(waker)) => known.clone_from(waker),
        (None, Some(waker)) => *slot = Some(waker.clone()),
        (_, None) => {}
    }
}
