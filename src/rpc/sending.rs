//! Between whoever makes a call's messages and its connection: the wait for the call's own queue
//! and credit, and for room in the send budget. Both ends of a call go through this.

use std::mem;
use std::task::{Poll, Waker};

use tokio::runtime::Handle;
use tokio::task::yield_now;

use super::driver::register;
use super::now;
use crate::breaker::Trip;
use crate::connection::{Cause, Connection, Key, MESSAGE_BYTES, SendStatus, Side};
use crate::failure::Failure;
use crate::frame::Kind;
use crate::send_budget::{Account, Clock, Command, Need, Room, SendTerms, TICK, WantedClaim};
use crate::wire::Payload;

/// A reply or a failure of up to this length is paid for by its call, and needs no room.
pub(super) const FREE_ANSWER_BYTES: usize = 512;

/// After a chunk of this length, its producer lets others run.
const LARGE_CHUNK_BYTES: usize = 32 << 10;

/// How a wait to send has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sendable {
    /// What was waited for has happened, and the call was still open.
    Open,
    /// The call can send no more, because it has ended or its receiver has declined the rest.
    Stopped,
}

/// Identifies a sending call, and carries the terms on which the send budget treats it.
#[derive(Clone, Copy)]
pub(super) struct SendingCall {
    pub key: Key,
    pub terms: SendTerms,
}

/// A chunk or a reply that has been made, and is not yet with the connection.
pub(super) struct Encoded {
    pub kind: Kind,
    payload: Payload,
    room: Option<Room>,
    /// Whether it stands behind a chunk that waits for credit, and so does that itself.
    is_blocked: bool,
}

impl Encoded {
    pub(super) fn new(kind: Kind, mut payload: Payload) -> Self {
        payload.trim();
        Self { kind, payload, room: None, is_blocked: false }
    }

    pub(super) fn len(&self) -> usize {
        self.payload.len()
    }

    /// What it counts for in the send budget, and in an estimate. It must follow from the length alone,
    /// because handlers reserve by that, and credit is compared with it.
    pub(super) fn cost(&self) -> usize {
        self.payload.len() + if self.kind == Kind::Chunk { MESSAGE_BYTES } else { 0 }
    }

    fn set_blocked(&mut self, key: Key, is_blocked: bool) {
        match (&self.room, mem::replace(&mut self.is_blocked, is_blocked), is_blocked) {
            (Some(room), false, true) => room.block(key.0, Need::Written),
            (Some(room), true, false) => room.unblock(),
            _ => {}
        }
    }

    fn lacks_room(&self) -> bool {
        self.room.is_none() && (self.kind == Kind::Chunk || self.cost() > FREE_ANSWER_BYTES)
    }
}

/// The state of a call's sender. It is kept under the connection's lock.
#[derive(Default)]
pub(super) struct SendState {
    /// Who waits for the call's own queue or credit.
    waker: Option<Waker>,
    /// The room for the call's next message.
    pub claim: Option<Room>,
}

impl SendState {
    /// Claims the room in `want`, if anything is there, and waits for the call's claim. Gives
    /// `Stopped` if the call can send no more, and fails if it has not started and may not wait.
    ///
    /// While this is pending, the budget must [keep time](run_budget_clock).
    pub(super) fn poll_claim<S: Side>(
        &mut self,
        (connection, account): (&Connection<S>, &Account),
        waker: &Waker,
        key: Key,
        want: &mut Option<WantedClaim>,
    ) -> Poll<Result<Sendable, Trip>> {
        if connection.send_status(key) == SendStatus::Closed {
            return Poll::Ready(Ok(Sendable::Stopped));
        }
        if let Some(want) = want.take() {
            let has_credit = has_credit(connection, key, want.bytes);
            self.claim = Some(account.claim(self.claim.take(), want, has_credit)?);
        }
        self.claim
            .as_ref()
            .map_or(Poll::Ready(()), |claim| claim.poll(waker))
            .map(|()| Ok(Sendable::Open))
    }

    pub(super) fn release_claim(&mut self) {
        self.claim = None;
    }

    /// Once the call's own queue and credit allow, sends what is in `message`, if anything. Gives
    /// `Stopped` if the call can send no more, as when a hard send budget has no room for the message.
    #[inline]
    pub(super) fn poll_send<S: Side>(
        &mut self,
        (connection, account): (&mut Connection<S>, &Account),
        waker: &Waker,
        SendingCall { key, terms }: SendingCall,
        message: &mut Option<Encoded>,
    ) -> Poll<Sendable> {
        let may_send = match connection.send_status(key) {
            SendStatus::Ready => true,
            SendStatus::Blocked => false,
            SendStatus::Closed => return Poll::Ready(Sendable::Stopped),
        };
        if let Some(message) = message {
            let claim = self.claim.take();
            if message.lacks_room() {
                match account.hold(claim, terms, message.cost()) {
                    Ok(room) => message.room = Some(room),
                    Err(trip) => {
                        let what = if S::IS_CALLER { "a chunk of" } else { "an answer to" };
                        let what = format_args!("{what} {:?}", terms.action);
                        connection.interrupt(key, &Failure::tripped(what, &trip));
                        return Poll::Ready(Sendable::Stopped);
                    }
                }
            }
            message.set_blocked(key, !may_send && connection.waits_for_credit(key));
        }
        if !may_send {
            self.wake_on_change(waker);
            return Poll::Pending;
        }
        if let Some(Encoded { kind, payload, room, .. }) = message.take() {
            connection.send(now(), key, kind, payload, room);
        }
        Poll::Ready(Sendable::Open)
    }

    pub(super) fn wake_on_change(&mut self, waker: &Waker) {
        register(&mut self.waker, Some(waker));
    }

    /// The call has more room or credit, or can send no more. Returns whom to wake.
    pub(super) fn update<S: Side>(
        &mut self,
        connection: &Connection<S>,
        key: Key,
    ) -> Option<Waker> {
        self.claim.take_if(|_| connection.send_status(key) == SendStatus::Closed);
        if let Some(claim) = &self.claim {
            claim.note_credit(|bytes| has_credit(connection, key, bytes));
        }
        self.waker.take()
    }
}

/// Carries out a command of the send budget, if its reason still holds.
pub(super) fn handle_command<S: Side>(connection: &mut Connection<S>, command: &Command) {
    let failure =
        |what: &str, trip| Failure::tripped("what waits for room", trip).with_context(what);
    match command {
        &Command::Ping(token) => connection.ping(token),
        Command::DropAnswer { call, trip } if connection.waits_for_credit(Key(*call)) => {
            let what = match S::IS_CALLER {
                true => "this node dropped a chunk that was not being read",
                false => "the node dropped an answer that was not being read",
            };
            connection.interrupt(Key(*call), &failure(what, trip));
        }
        Command::Close(trip) if connection.peer_reading().has_stopped_reading => {
            let what = match S::IS_CALLER {
                true => "this node closed a connection whose chunks were not being read",
                false => "the node closed a connection whose answers were not being read",
            };
            connection.close(Cause::Evicted.with(failure(what, trip)));
        }
        Command::DropAnswer { .. } | Command::Close(_) => {}
    }
}

/// Runs the send budget's clock, unless it is running. A producer that has a thread of its own
/// borrows the connection's `runtime`.
pub(super) fn run_budget_clock(account: &Account, runtime: &Handle) {
    if let Some(clock) = account.clock() {
        Handle::try_current().as_ref().unwrap_or(runtime).spawn(run_clock(clock));
    }
}

/// A producer and a driver that wake each other in turn would keep the runtime from looking at its
/// sockets. The first pause lets it see anyone else's request, and the second lets the answer go
/// out before the next chunk is made.
pub(super) async fn pause_after(chunk_bytes: usize) {
    if chunk_bytes >= LARGE_CHUNK_BYTES {
        yield_now().await;
        yield_now().await;
    }
}

/// Whether the call's credit covers a message of about this cost.
fn has_credit<S: Side>(connection: &Connection<S>, key: Key, cost: usize) -> bool {
    connection.has_credit_for(key, cost.saturating_sub(MESSAGE_BYTES))
}

async fn run_clock(mut clock: Clock) {
    loop {
        tokio::time::sleep(TICK).await;
        if !clock.tick() {
            return;
        }
    }
}
