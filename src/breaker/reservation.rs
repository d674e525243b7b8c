//! Bytes that are held against a budget until they are dropped.

use std::ops::{Deref, DerefMut};
use std::task::Waker;
use std::{fmt, mem};

use super::class::Category;
use super::{Breaker, Class, Trip};

/// Bytes held against a budget, and given back on drop.
#[must_use = "a reservation gives its bytes back when it is dropped"]
pub struct Reservation {
    budget: Breaker,
    bytes: usize,
    category: Category,
}

impl Reservation {
    /// How many bytes are held.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Keeps the bytes reserved for as long as `value` is kept.
    pub fn pay_for<T>(self, value: T) -> Charged<T> {
        Charged::new(value, Some(self))
    }

    pub(crate) fn empty(budget: &Breaker) -> Self {
        Self::adopt(budget.clone(), Category::Received, 0)
    }

    /// An empty reservation in the category of `class`. Whatever is merged into it moves to that
    /// category.
    pub(crate) fn empty_for(budget: &Breaker, class: Class) -> Self {
        Self::adopt(budget.clone(), class.category(), 0)
    }

    /// An empty reservation for answers on their way out, which do not count against the streams'
    /// marks.
    pub(crate) fn for_sending(budget: &Breaker) -> Self {
        Self::adopt(budget.clone(), Category::Sending, 0)
    }

    /// Takes ownership of bytes that the ledger has already counted.
    pub(super) fn adopt(budget: Breaker, category: Category, bytes: usize) -> Self {
        Self { budget, bytes, category }
    }

    pub(crate) fn budget(&self) -> &Breaker {
        &self.budget
    }

    /// Adds `bytes`. See [`Breaker::reserve`] for `held`, to which what is here already is added.
    pub(crate) fn grow(&mut self, class: Class, bytes: usize, held: usize) -> Result<(), Trip> {
        let held = held.saturating_add(self.bytes);
        self.budget.tree().ledger.try_add(self.budget.0.id, (class, self.category), bytes, held)?;
        self.bytes += bytes;
        Ok(())
    }

    /// Adds `bytes` if that keeps within the marks of `class`, and returns whether it did. A
    /// refusal does not count as a trip, since the caller can do without.
    pub(crate) fn grow_if_room(&mut self, class: Class, bytes: usize) -> bool {
        let (mut tree, id) = (self.budget.tree(), self.budget.0.id);
        let has_room = tree.ledger.lacking(id, class, bytes).is_none();
        if has_room {
            tree.ledger.add(id, self.category, bytes);
            self.bytes += bytes;
        }
        has_room
    }

    /// Moves up to `bytes` into a reservation of their own.
    pub(crate) fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self::adopt(self.budget.clone(), self.category, bytes)
    }

    pub(crate) fn shrink_to(&mut self, bytes: usize) {
        drop(self.split(self.bytes.saturating_sub(bytes)));
    }

    /// Takes over a reservation of the same budget.
    pub(crate) fn merge(&mut self, mut other: Self) {
        debug_assert!(self.budget.shares_tree_with(&other.budget));
        debug_assert_eq!(self.budget.0.id, other.budget.0.id);
        if self.category != other.category {
            return self.draw_from(&mut other, usize::MAX);
        }
        self.bytes += mem::take(&mut other.bytes);
    }

    /// Merges `more` into what `slot` has, if anything. It is ordinary traffic from then on.
    #[inline]
    pub(crate) fn gather(slot: &mut Option<Self>, more: Self) {
        match slot {
            Some(held) => held.merge(more),
            None if more.category == Category::Received => *slot = Some(more),
            None => slot.insert(Self::empty(&more.budget)).merge(more),
        }
    }

    /// Takes over up to `bytes` of a reservation of the same budget, but of another kind.
    pub(crate) fn draw_from(&mut self, other: &mut Self, bytes: usize) {
        debug_assert_eq!(self.budget.0.id, other.budget.0.id);
        let bytes = bytes.min(other.bytes);
        let mut tree = self.budget.tree();
        tree.ledger.remove(self.budget.0.id, other.category, bytes);
        tree.ledger.add(self.budget.0.id, self.category, bytes);
        other.bytes -= bytes;
        self.bytes += bytes;
    }

    /// Charges the bytes to another budget of the tree. Ancestors that both have never count them twice.
    pub(crate) fn move_to(
        &mut self,
        target: &Breaker,
        class: Class,
        held: usize,
    ) -> Result<(), Trip> {
        debug_assert!(self.budget.shares_tree_with(target));
        let (from, bytes) = (self.budget.0.id, self.bytes);
        let mut tree = target.tree();
        tree.ledger.remove(from, self.category, bytes);
        if let Err(trip) = tree.ledger.try_add(target.0.id, (class, class.category()), bytes, held)
        {
            tree.ledger.add(from, self.category, bytes);
            return Err(trip);
        }
        drop(tree);
        (self.budget, self.category) = (target.clone(), class.category());
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        let mut tree = self.budget.tree();
        tree.ledger.remove(self.budget.0.id, self.category, self.bytes);
        if let Some(timers) = tree.queue.room_came_free() {
            drop(tree);
            timers.into_iter().for_each(Waker::wake);
        }
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}

/// A received value, with the charge for the strings and collections that decoding it built.
///
/// It dereferences to the value, so `clone` gives a copy of that, which is not charged. Any [`Bytes`](bytes::Bytes) in the value are slices of the
/// received buffer, which stays charged by itself until the last of them is dropped.
pub struct Charged<T> {
    value: T,
    charge: Option<Reservation>,
}

impl<T> Charged<T> {
    /// Takes the value out. Its strings and collections no longer count against the budget.
    pub fn into_inner(self) -> T {
        self.value
    }

    /// Turns the value into another, which keeps the charge.
    ///
    /// Call it as `Charged::map(value, ..)`. As a method, it would hide the value's own `map`.
    pub fn map<U>(this: Self, change: impl FnOnce(T) -> U) -> Charged<U> {
        Charged { value: change(this.value), charge: this.charge }
    }

    pub(crate) fn new(value: T, charge: Option<Reservation>) -> Self {
        Self { value, charge }
    }

    pub(crate) fn charged_bytes(&self) -> usize {
        self.charge.as_ref().map_or(0, Reservation::bytes)
    }

    pub(crate) fn into_parts(self) -> (T, Option<Reservation>) {
        (self.value, self.charge)
    }
}

impl<T> Deref for Charged<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Charged<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: fmt::Debug> fmt::Debug for Charged<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}

impl<T: fmt::Display> fmt::Display for Charged<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}
