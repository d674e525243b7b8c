//! The queue's rules together, with no runtime and a clock that the test moves.

use super::*;
use crate::breaker::waiter::Waiter;
use crate::breaker::{Breaker, Reservation};

const KIB: usize = 1 << 10;
const WAIT: Duration = Duration::from_secs(10);

/// A budget in which streams have `room` bytes left below their mark.
fn budget_with_room(room: usize) -> (Breaker, Reservation) {
    let budget = Breaker::with_wait(1024 * KIB, WAIT);
    let held = budget.reserve(Class::Stream, budget.room(Class::Stream) - room, 0).unwrap();
    (budget, held)
}

/// A stream that has been polled once, and found no room.
fn waiting(budget: &Breaker, now: Instant, bytes: usize) -> Waiter {
    let mut waiter = Waiter::new(budget, bytes, Priority::Normal, Purpose::Chunk);
    assert!(waiter.poll(now, Waker::noop()).is_pending());
    waiter
}

fn serve(budget: &Breaker, now: Instant) {
    let tree = &mut *budget.tree();
    tree.queue.serve(&mut tree.ledger, now, &mut Vec::new());
}

#[test]
fn a_waiter_that_does_not_fit_holds_up_a_smaller_one_only_for_a_while() {
    let ((budget, _held), start) = (budget_with_room(10 * KIB), Instant::now());
    let _large = waiting(&budget, start, 100 * KIB);
    let mut small = waiting(&budget, start, KIB);
    serve(&budget, start + WAIT / 20);
    assert!(small.poll(start + WAIT / 20, Waker::noop()).is_pending());
    serve(&budget, start + WAIT / 10);
    assert!(matches!(small.poll(start + WAIT / 10, Waker::noop()), Poll::Ready(Ok(_))));
}

#[test]
fn room_that_is_offered_and_not_taken_goes_to_the_next_waiter() {
    let ((budget, mut held), start) = (budget_with_room(0), Instant::now());
    let [_absent, mut next] = [(); 2].map(|()| waiting(&budget, start, 100 * KIB));
    drop(held.split(100 * KIB));
    serve(&budget, start);
    assert!(next.poll(start, Waker::noop()).is_pending());
    serve(&budget, start + WAIT / 100);
    assert!(matches!(next.poll(start + WAIT / 100, Waker::noop()), Poll::Ready(Ok(_))));
}

#[test]
fn a_wait_that_runs_out_trips_only_a_reader_that_is_still_there() {
    let ((budget, _held), start) = (budget_with_room(0), Instant::now());
    let [mut present, mut late] = [(); 2].map(|()| waiting(&budget, start, KIB));
    serve(&budget, start + WAIT);
    assert!(matches!(present.poll(start + WAIT, Waker::noop()), Poll::Ready(Err(_))));
    assert!(late.poll(start + 2 * WAIT, Waker::noop()).is_pending());
}
