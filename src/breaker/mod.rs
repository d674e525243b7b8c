//! Byte budgets: the one number that bounds what a node holds of its peers' data.
//!
//! A [`Breaker`] has a limit and may have named children. Bytes are taken as a [`Reservation`],
//! which gives them back when it is dropped. There is no release call to forget.
//!
//! ```
//! use shardwire::breaker::Breaker;
//!
//! let node = Breaker::new(64 << 20);
//! let tenant = node.child("tenant-a", 8 << 20);
//! let held = tenant.try_reserve(6 << 20)?;
//! assert_eq!(node.used(), 6 << 20);
//! assert!(tenant.try_reserve(6 << 20).unwrap_err().is_temporary());
//! drop(held);
//! assert_eq!(node.used(), 0);
//! # Ok::<(), shardwire::breaker::Trip>(())
//! ```

pub(crate) mod class;
mod ledger;
pub(crate) mod priority;
mod queue;
mod reservation;
mod share;
mod trip;
pub(crate) mod waiter;

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub(crate) use self::class::{Admission, Class};
pub(crate) use self::ledger::BudgetSerial;
use self::ledger::{AccountId, Ledger};
pub(crate) use self::priority::Priority;
use self::queue::Queue;
pub use self::reservation::{Charged, Reservation};
use self::share::Allowances;
pub use self::share::Share;
pub use self::trip::Trip;
use crate::util::lock;

/// A byte budget. Clones are handles to the same budget.
#[derive(Clone)]
pub struct Breaker(Arc<Handle>);

impl Breaker {
    /// How long a stream waits for room, unless [`Breaker::with_wait`] says otherwise.
    pub const DEFAULT_WAIT: Duration = Duration::from_secs(10);

    /// A budget named `node`, with no parent.
    pub fn new(limit_bytes: usize) -> Self {
        Self::with_wait(limit_bytes, Self::DEFAULT_WAIT)
    }

    /// Like [`Breaker::new`], with the longest that a stream waits for room while the queue ahead
    /// of it stands still. Children share the wait.
    pub fn with_wait(limit_bytes: usize, wait: Duration) -> Self {
        let mut ledger = Ledger::default();
        let id = ledger.open(None, Some("node".into()), limit_bytes);
        let tree = Tree { ledger, queue: Queue::new(wait), allowances: Allowances::default() };
        let tree = Arc::new(Mutex::new(tree));
        Self(Arc::new(Handle { tree, id, limit_bytes, parent: None, companion: Mutex::default() }))
    }

    /// A budget within this one, for a tenant or a kind of traffic.
    ///
    /// What it reserves also counts here, so the children's limits may add up to more than this
    /// one. It lasts as long as a handle or a reservation refers to it. Each call makes a new one.
    pub fn child(&self, name: &str, limit_bytes: usize) -> Self {
        self.open_child(Some(name.into()), limit_bytes.min(self.limit()))
    }

    /// Reserves `bytes` here and in every ancestor, without waiting.
    ///
    /// # Errors
    /// If a budget lacks the room. The last 1/64 of each limit is kept for control frames and
    /// essential calls, so that a full node can still be told to let go of something.
    pub fn try_reserve(&self, bytes: usize) -> Result<Reservation, Trip> {
        self.reserve(Class::Call, bytes, 0)
    }

    /// The limit, in bytes.
    pub fn limit(&self) -> usize {
        self.0.limit_bytes
    }

    /// The bytes reserved now, children included.
    pub fn used(&self) -> usize {
        self.tree().ledger[self.0.id].used()
    }

    /// The most that was ever reserved at once, children included.
    pub fn peak(&self) -> usize {
        self.tree().ledger[self.0.id].peak
    }

    /// The longest that a stream waits for room while the queue ahead of it stands still.
    pub fn wait(&self) -> Duration {
        self.tree().queue.wait()
    }

    /// The counters of this budget, followed by those of its descendants.
    pub fn stats(&self) -> Vec<BudgetStats> {
        self.stats_by_serial().into_iter().map(|(_, stats)| stats).collect()
    }

    pub(crate) fn stats_by_serial(&self) -> Vec<(BudgetSerial, BudgetStats)> {
        let tree = self.tree();
        tree.ledger.stats(self.0.id, tree.queue.waiters())
    }

    /// A child for one job, with no name or limit of its own. [`Breaker::stats`] does not list it.
    pub fn tally(&self) -> Tally {
        Tally(self.open_child(None, self.limit()))
    }

    /// Up to `wanted_bytes` for a job that merges several streams, to divide among them as their
    /// chunk sizes.
    pub fn share(&self, wanted_bytes: usize) -> Share {
        Share::take(self, wanted_bytes)
    }

    /// Reserves for one kind of traffic. `held` is what the same job has already and cannot do
    /// without: it decides whether a refusal is permanent.
    pub(crate) fn reserve(
        &self,
        class: Class,
        bytes: usize,
        held: usize,
    ) -> Result<Reservation, Trip> {
        self.tree().ledger.try_add(self.0.id, (class, class.category()), bytes, held)?;
        Ok(Reservation::adopt(self.clone(), class.category(), bytes))
    }

    /// Reserves as much of `most` as a kind of read-ahead may have, if that is at least `least`.
    pub(crate) fn read_ahead(
        &self,
        class: Class,
        least: usize,
        most: usize,
    ) -> Option<Reservation> {
        let Tree { ledger, queue, .. } = &mut *self.tree();
        let room = match queue.bars_read_ahead(ledger, self.0.id, class) {
            true => 0,
            false => ledger.room(self.0.id, class),
        };
        let (category, bytes) = (class.category(), room.min(most));
        (bytes >= least).then(|| {
            if bytes > 0 {
                queue.note_read_ahead(ledger, self.0.id, class);
            }
            ledger.add(self.0.id, category, bytes);
            Reservation::adopt(self.clone(), category, bytes)
        })
    }

    /// The one value that a layer above keeps with each budget, for all who share that budget.
    pub(crate) fn companion<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let companion =
            lock(&self.0.companion).get_or_insert_with(|| Arc::new(T::default())).clone();
        companion.downcast().expect("only one type is ever kept with a budget")
    }

    /// How much one kind of traffic could reserve now.
    pub(crate) fn room(&self, class: Class) -> usize {
        self.tree().ledger.room(self.0.id, class)
    }

    /// Whether this is `other`, or a descendant of it.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        self.path().any(|budget| Arc::ptr_eq(&budget.0, &other.0))
    }

    /// The lowest limit that holds for this budget and `other` together, if any does.
    pub(crate) fn common_limit(&self, other: &Self) -> Option<usize> {
        self.path().find(|&above| other.is_within(above)).map(Self::limit)
    }

    /// This budget and its ancestors, lowest first.
    fn path(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |budget| budget.0.parent.as_ref())
    }

    fn open_child(&self, name: Option<Arc<str>>, limit_bytes: usize) -> Self {
        let id = self.tree().ledger.open(Some(self.0.id), name, limit_bytes);
        let tree = self.0.tree.clone();
        Self(Arc::new(Handle {
            tree,
            id,
            limit_bytes,
            parent: Some(self.clone()),
            companion: Mutex::default(),
        }))
    }

    pub(crate) fn shares_tree_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.tree, &other.0.tree)
    }

    fn tree(&self) -> MutexGuard<'_, Tree> {
        lock(&self.0.tree)
    }
}

impl fmt::Debug for Breaker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Breaker").field("limit", &self.limit()).field("used", &self.used()).finish()
    }
}

/// Adds up what one job keeps, for [`Call::keeping`](crate::Call::keeping). Made by [`Breaker::tally`].
#[derive(Debug)]
pub struct Tally(Breaker);

impl Tally {
    /// The budget to which the job charges what it keeps.
    pub fn budget(&self) -> &Breaker {
        &self.0
    }

    /// Reserves `bytes` more for the job, without waiting.
    ///
    /// # Errors
    /// If a budget lacks the room. The trip is permanent if the bytes could never fit beside what
    /// the job keeps already.
    pub fn try_reserve(&self, bytes: usize) -> Result<Reservation, Trip> {
        self.0.reserve(Class::Call, bytes, self.0.used())
    }
}

/// One budget's counters at one moment. Each includes the budget's descendants.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BudgetStats {
    /// The names from the root down, joined by `/`.
    pub path: String,
    /// The limit.
    pub limit_bytes: usize,
    /// What is reserved now.
    pub used_bytes: usize,
    /// The most that was ever reserved at once.
    pub peak_bytes: usize,
    /// Streams and requests that are waiting for room now, and in a send budget handlers too.
    pub waiters: usize,
    /// Reservations refused so far.
    pub trips: u64,
}

struct Handle {
    tree: Arc<Mutex<Tree>>,
    id: AccountId,
    limit_bytes: usize,
    /// An account must outlive those below it.
    parent: Option<Breaker>,
    companion: Mutex<Option<Arc<dyn Any + Send + Sync>>>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        lock(&self.tree).ledger.close(self.id);
    }
}

/// One lock covers a whole tree, so a reservation holds at every level or at none.
struct Tree {
    ledger: Ledger,
    queue: Queue,
    allowances: Allowances,
}
