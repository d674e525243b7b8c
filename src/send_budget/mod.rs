//! The send budget: one bound on the answers that a node has encoded and not yet written. The
//! chunks that it sends as a caller count as answers do.
//!
//! Nobody knows how long an answer is until it has been made, and by then it takes memory. So room
//! is *claimed* before, by an estimate, and a handler or a producer waits for its claim. The answer
//! then takes the claim's place, and holds the room until it is written.
//!
//! ```text
//!              there is room            the answer is made
//!    Waiting ────────────────▶ Claimed ────────────────────▶ Queued ──▶ (written)
//!                                                             │  ▲
//!                                                   no credit ▼  │ an ACK covers it
//!                                                            Blocked
//! ```
//!
//! [`marks`] has the sizes, [`books`] the counters, [`turns`] the order among those who wait, and
//! [`stalls`] what happens when nothing moves.

mod books;
mod estimate;
mod marks;
mod stalls;
#[cfg(test)]
mod tests;
mod turns;

use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, Waker};

use self::books::{Books, FlowId, Holding, HoldingId, PriorityIndex, Stage};
pub(crate) use self::books::{Need, TICK};
pub(crate) use self::estimate::Estimate;
use self::marks::Marks;
pub(crate) use self::marks::SMALL_ANSWER_BYTES;
pub(crate) use self::stalls::Command;
use crate::breaker::{Admission, Breaker, BudgetStats, Priority, Trip};
use crate::role::Role;
use crate::util::lock;

/// A node's send budget. Clones are handles to the same.
#[derive(Clone)]
pub(crate) struct SendBudget(Arc<Mutex<Books>>);

impl SendBudget {
    /// Without a `hard` budget, it is soft. `connection_bytes` caps what one connection has queued.
    pub(crate) fn new(receive: &Breaker, hard: Option<&Breaker>, connection_bytes: usize) -> Self {
        let marks = Marks::new(receive, hard, connection_bytes);
        Self(Arc::new(Mutex::new(Books::new(marks, receive, hard))))
    }

    pub(crate) fn open_account(&self, owner: Weak<dyn AccountOwner>, role: Role) -> Account {
        let id = self.with_books(|books| books.open_account(owner, role));
        Account(Arc::new(AccountHandle { budget: self.clone(), id }))
    }

    pub(crate) fn stats(&self) -> BudgetStats {
        lock(&self.0).stats()
    }

    /// Wakers are called outside the lock.
    fn with_books<T>(&self, work: impl FnOnce(&mut Books) -> T) -> T {
        let mut books = lock(&self.0);
        let result = work(&mut books);
        let woken = std::mem::take(&mut books.woken);
        drop(books);
        woken.into_iter().for_each(Waker::wake);
        result
    }
}

impl fmt::Debug for SendBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendBudget").finish_non_exhaustive()
    }
}

/// A connection, as the budget sees it when it must take room back.
pub(crate) trait AccountOwner: Send + Sync {
    fn handle_command(&self, command: Command);
}

/// What a connection says of its peer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PeerReading {
    pub(crate) has_stopped_reading: bool,
    /// The token of the latest [`Command::Ping`] that it has answered.
    pub(crate) answered_ping: u64,
}

/// What a caller's connection says of its requests that wait for room, by the keys of their calls.
/// Until those that were promised room have arrived, the listener may give its chunks no credit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WaitingRequests {
    pub(crate) newest: u64,
    /// For each priority, the oldest that has got its room, and is not yet written.
    pub(crate) oldest_promised: [Option<u64>; Priority::ALL.len()],
}

/// A request for room for an answer that has yet to be made.
#[derive(Debug)]
pub(crate) struct WantedClaim {
    pub action: &'static str,
    pub name: NameId,
    pub priority: Priority,
    pub bytes: usize,
    /// What a call that has not started holds of the receive budget while it waits.
    pub unstarted_bytes: usize,
    /// Where `bytes` came from, if the claim is to shrink with that while it waits.
    pub estimate: Option<Arc<Estimate>>,
}

/// Tells apart the names that a server has kept under one prefix.
pub(crate) type NameId = u32;

/// The [`NameId`] of every call whose name is not kept under a prefix.
pub(crate) const NO_NAME: NameId = 0;

/// On what terms a call answers.
#[derive(Clone, Copy)]
pub(crate) struct SendTerms {
    pub action: &'static str,
    pub name: NameId,
    pub admission: Admission,
    pub priority: Priority,
    /// What its request holds of the receive budget.
    pub request_bytes: usize,
}

impl SendTerms {
    /// A claim of a call that has started.
    pub(crate) fn want(self, bytes: usize) -> WantedClaim {
        let Self { action, name, priority, .. } = self;
        WantedClaim { action, name, priority, bytes, unstarted_bytes: 0, estimate: None }
    }
}

/// One connection's part of the budget.
#[derive(Clone)]
pub(crate) struct Account(Arc<AccountHandle>);

struct AccountHandle {
    budget: SendBudget,
    id: usize,
}

impl Account {
    /// Asks for room, which [`Room::poll`] says when it has come. An `earlier` claim of the same
    /// call is given back unless it is enough, and its place in the line is kept.
    ///
    /// Fails if a call that has not started would wait, and too many do already.
    pub(crate) fn claim(
        &self,
        earlier: Option<Room>,
        want: WantedClaim,
        has_credit: bool,
    ) -> Result<Room, Trip> {
        let room = earlier.unwrap_or_else(|| self.new_room());
        let flow = FlowId {
            account: self.0.id,
            action: want.action,
            name: want.name,
            priority: want.priority as PriorityIndex,
            has_credit,
        };
        self.with_books(|books| books.claim(room.holding_id, flow, want))?;
        Ok(room)
    }

    /// Finds room for an answer that has been made, in place of its `claim`. Only a hard budget fails.
    pub(crate) fn hold(
        &self,
        claim: Option<Room>,
        terms: SendTerms,
        bytes: usize,
    ) -> Result<Room, Trip> {
        let room = claim.unwrap_or_else(|| self.new_room());
        let flow = FlowId {
            account: self.0.id,
            action: terms.action,
            name: terms.name,
            priority: terms.priority as PriorityIndex,
            has_credit: true,
        };
        self.with_books(|books| books.hold(room.holding_id, flow, bytes, terms))?;
        Ok(room)
    }

    pub(crate) fn set_peer(&self, peer: PeerReading) {
        self.with_books(|books| books.accounts[self.0.id].peer = peer);
    }

    pub(crate) fn set_waiting_requests(&self, requests: WaitingRequests) {
        self.with_books(|books| books.accounts[self.0.id].waiting_requests = requests);
    }

    /// The budget's clock, unless someone is running it already. It must run while a claim waits.
    pub(crate) fn clock(&self) -> Option<Clock> {
        let is_running = self.with_books(|books| std::mem::replace(&mut books.has_clock, true));
        (!is_running).then(|| Clock { budget: self.0.budget.clone(), has_finished: false })
    }

    fn new_room(&self) -> Room {
        Room { account: self.clone(), holding_id: self.with_books(Books::next_holding_id) }
    }

    fn with_books<T>(&self, work: impl FnOnce(&mut Books) -> T) -> T {
        self.0.budget.with_books(work)
    }
}

impl Drop for AccountHandle {
    fn drop(&mut self) {
        self.budget.with_books(|books| books.accounts.remove(self.id));
    }
}

/// Room for one answer, or a place in the line for it. It is given back on drop.
pub struct Room {
    account: Account,
    holding_id: HoldingId,
}

impl Room {
    /// Ready once the claim has been granted.
    pub(crate) fn poll(&self, waker: &Waker) -> Poll<()> {
        self.account.with_books(|books| books.poll(self.holding_id, waker))
    }

    /// Moves a claim among those that have credit, if `covers` says so of its length.
    pub(crate) fn note_credit(&self, covers: impl FnOnce(usize) -> bool) {
        self.change(|holding| holding.flow.has_credit = covers(holding.bytes));
    }

    /// Records that the answer must wait for the credit of `call`.
    pub(crate) fn block(&self, call: u64, need: Need) {
        let account = self.account.0.id;
        let last_request_ahead =
            self.account.with_books(|books| books.accounts[account].waiting_requests.newest);
        let stage = Stage::Blocked { call, need, last_request_ahead };
        self.change(|holding| holding.enter(stage, false));
    }

    pub(crate) fn unblock(&self) {
        self.account.with_books(|books| books.accounts[self.account.0.id].last_credit = books.now);
        self.change(|holding| holding.enter(Stage::Queued, true));
    }

    fn change(&self, change: impl FnOnce(&mut Holding)) {
        self.account.with_books(|books| {
            books.change(self.holding_id, change);
            books.serve();
        });
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.account.with_books(|books| books.release(self.holding_id));
    }
}

impl fmt::Debug for Room {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Room").field(&self.holding_id).finish()
    }
}

/// The budget's clock. Whoever holds it must call [`Clock::tick`] for as long as any claim waits.
pub(crate) struct Clock {
    budget: SendBudget,
    has_finished: bool,
}

impl Clock {
    /// Call this after each [`TICK`], holding no lock, until it returns `false`.
    pub(crate) fn tick(&mut self) -> bool {
        let commands = self.budget.with_books(|books| {
            let commands = books.tick();
            books.has_clock = books.waiters > 0;
            self.has_finished = !books.has_clock;
            commands
        });
        for (owner, command) in commands {
            if let Some(owner) = owner.upgrade() {
                owner.handle_command(command);
            }
        }
        !self.has_finished
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        // Its runtime has shut down. Waiters on other runtimes start a new one.
        if !self.has_finished {
            self.budget.with_books(|books| {
                books.has_clock = false;
                books.wake_all();
            });
        }
    }
}
