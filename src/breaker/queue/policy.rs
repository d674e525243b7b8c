//! The queue's rules, each as a question that needs no queue to answer. `docs/memory.md` says what
//! goes wrong without each.

use std::time::{Duration, Instant};

use crate::breaker::ledger::AccountId;
use crate::breaker::{Breaker, Class};
use crate::util::after;

/// A waiter that does not fit holds others up for this part of the base. A longer time would serve
/// large messages sooner, and keep more room idle meanwhile.
const PARTS_FOR_HOLD_UP: u32 = 10;

/// For this part of the base after a trip, room that comes free is taken to be the tripped call's.
const PARTS_FOR_TRIP_AFTERMATH: u32 = 100;

/// A first offer lasts this part of the base. It is short, since the room is idle if the reader has
/// left.
const PARTS_FOR_FIRST_OFFER: u32 = 1000;

/// Each missed offer makes the next one this many times as long.
const OFFER_GROWTH: u32 = 4;

/// After this many missed offers, an offer grows no longer.
const MAX_OFFER_GROWTHS: u32 = 4;

/// The step of tokio's clock. A shorter offer could end before its waiter is woken.
const SHORTEST_OFFER: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(super) struct Policy {
    /// How long a stream waits while the queue ahead of it stands still.
    pub wait: Duration,
    /// The base of the queue's short delays: the wait, capped at the default so that they end even
    /// if the wait never does.
    base: Duration,
}

/// What a waiter needs its room for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    /// The next message of a call that is under way.
    Chunk,
    /// What a chunk that has come decodes to.
    Decoding,
    /// The body of a request that has no deadline.
    Request,
    /// The body of a request whose own deadline ends its wait.
    RequestWithDeadline,
}

impl Purpose {
    pub(crate) fn is_request(self) -> bool {
        matches!(self, Self::Request | Self::RequestWithDeadline)
    }
}

/// How things stand for one waiter in the line.
#[derive(Clone, Copy)]
pub(super) struct WaiterStatus {
    pub purpose: Purpose,
    /// The lowest budget that has no room for it.
    pub lacking: Option<AccountId>,
    /// Whether an earlier waiter has first claim on one of its budgets.
    pub is_held_up: bool,
    pub waiting_since: Instant,
    /// For a request, when its budget last had more room than it had seen so far.
    pub still_since: Instant,
    /// The mark that standing still has [raised](Policy::raised_class) it to.
    pub earned_class: Option<Class>,
    pub missed_offers: u32,
}

/// What becomes of a waiter for now.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// The room is set aside until then, for it to take.
    Offer { until: Instant },
    /// Its wait has run out.
    Expire,
    /// Until then, it has first claim on what comes free in that budget.
    HoldUp { budget: AccountId, until: Instant },
    /// The same, but only among requests. Calls that are under way go on, and free their room.
    HoldUpRequests { budget: AccountId, until: Instant },
    /// It waits on, and must be looked at again by then.
    Wait { until: Option<Instant> },
}

impl Policy {
    pub(super) fn new(wait: Duration) -> Self {
        Self { wait, base: wait.min(Breaker::DEFAULT_WAIT) }
    }

    pub(super) fn judge(&self, now: Instant, status: WaiterStatus) -> Verdict {
        let expires = after(status.waiting_since, self.wait);
        let hold_up_ends = after(status.still_since, self.hold_up_time())
            .min(after(status.waiting_since, self.base));
        let request_hold_up_ends = after(status.still_since, self.base);
        let is_request = status.purpose.is_request();
        match status.lacking {
            None if !status.is_held_up => {
                Verdict::Offer { until: after(now, self.offer_time(status.missed_offers)) }
            }
            Some(_) if expires <= now && status.purpose != Purpose::RequestWithDeadline => {
                Verdict::Expire
            }
            Some(budget) if now < hold_up_ends => Verdict::HoldUp { budget, until: hold_up_ends },
            Some(budget) if is_request && now < request_hold_up_ends => {
                Verdict::HoldUpRequests { budget, until: request_hold_up_ends }
            }
            // Its own deadline ends this wait. It still needs some time here, since the queue's
            // timer stops when it has none, and nobody would then see room come free.
            Some(_) if expires <= now => {
                Verdict::Wait { until: Some(after(now, Breaker::DEFAULT_WAIT)) }
            }
            _ => Verdict::Wait { until: (now < expires).then_some(expires) },
        }
    }

    /// The higher mark that a request of `class` has earned, if any. Waiting must not fail a
    /// request that would have been admitted without waiting, so the longer no room comes free, the
    /// further it may fill the budget.
    pub(super) fn raised_class(
        &self,
        now: Instant,
        class: Class,
        still_since: Instant,
    ) -> Option<Class> {
        match now.saturating_duration_since(still_since) {
            _ if class == Class::Unfinished => None,
            still if still >= self.base => Some(Class::Unfinished),
            still => (still >= self.hold_up_time()).then_some(Class::Overdue),
        }
    }

    /// Whether an offer shows that the queue moves, so that the waits behind it start anew. Room
    /// that a trip has just made does not, and nor does room that is offered once more.
    pub(super) fn restarts_waits(
        &self,
        now: Instant,
        missed_offers: u32,
        last_trip: Option<Instant>,
    ) -> bool {
        missed_offers == 0
            && last_trip
                .is_none_or(|tripped| now > after(tripped, self.base / PARTS_FOR_TRIP_AFTERMATH))
    }

    /// Whether a reader that polls at `now` was still waiting when its wait ran out. If it was not,
    /// it has not been kept waiting, and its wait starts anew.
    pub(super) fn was_awaited(&self, now: Instant, expired: Instant) -> bool {
        now <= after(expired, self.hold_up_time())
    }

    /// How long room stays set aside for a waiter. It grows with each missed offer, so that a
    /// reader that polls only now and then gets its room in the end.
    pub(super) fn offer_time(&self, missed_offers: u32) -> Duration {
        let grown = self.base / PARTS_FOR_FIRST_OFFER
            * OFFER_GROWTH.pow(missed_offers.min(MAX_OFFER_GROWTHS));
        grown.min(self.hold_up_time()).max(SHORTEST_OFFER)
    }

    /// How long one waiter may keep room from the others while nothing moves. It is also the longest
    /// offer, and how late a reader may be polled and still count as having waited.
    fn hold_up_time(&self) -> Duration {
        self.base / PARTS_FOR_HOLD_UP
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn status(lacking: Option<AccountId>) -> (Policy, WaiterStatus, Instant) {
        let start = Instant::now();
        let status = WaiterStatus {
            purpose: Purpose::Chunk,
            lacking,
            is_held_up: false,
            waiting_since: start,
            still_since: start,
            earned_class: None,
            missed_offers: 0,
        };
        (Policy::new(10 * SECOND), status, start)
    }

    #[test]
    fn a_waiter_that_fits_is_offered_room_unless_an_earlier_one_holds_it_up() {
        let (policy, fits, start) = status(None);
        assert_eq!(policy.judge(start, fits), Verdict::Offer { until: start + SECOND / 100 });
        let held_up = WaiterStatus { is_held_up: true, ..fits };
        assert_eq!(
            policy.judge(start, held_up),
            Verdict::Wait { until: Some(start + 10 * SECOND) }
        );
        assert_eq!(policy.judge(start + 10 * SECOND, held_up), Verdict::Wait { until: None });
    }

    #[test]
    fn a_waiter_that_does_not_fit_holds_others_up_then_waits_and_then_expires() {
        let (policy, lacks, start) = status(Some(7));
        let (holds, expires) = (start + SECOND, start + 10 * SECOND);
        assert_eq!(policy.judge(start, lacks), Verdict::HoldUp { budget: 7, until: holds });
        assert_eq!(policy.judge(holds, lacks), Verdict::Wait { until: Some(expires) });
        assert_eq!(policy.judge(expires, lacks), Verdict::Expire);
    }

    #[test]
    fn a_request_goes_on_holding_up_other_requests_and_outlasts_the_wait_if_it_has_a_deadline() {
        let (policy, chunk, start) = status(Some(7));
        let until = start + 10 * SECOND;
        for (purpose, at_the_end) in [
            (Purpose::Request, Verdict::Expire),
            (Purpose::RequestWithDeadline, Verdict::Wait { until: Some(until + 10 * SECOND) }),
        ] {
            let request = WaiterStatus { purpose, ..chunk };
            let verdict = policy.judge(start + SECOND, request);
            assert_eq!(verdict, Verdict::HoldUpRequests { budget: 7, until });
            assert_eq!(policy.judge(until, request), at_the_end);
        }
    }

    #[test]
    fn the_longer_a_request_sees_no_room_come_free_the_higher_its_mark() {
        let (policy, _, start) = status(None);
        let earned = |seconds| policy.raised_class(start + seconds * SECOND, Class::Stream, start);
        assert_eq!([0, 1, 10].map(earned), [None, Some(Class::Overdue), Some(Class::Unfinished)]);
        assert_eq!(policy.raised_class(start + SECOND, Class::Unfinished, start), None);
    }

    #[test]
    fn offers_grow_with_each_miss_and_end_even_if_the_wait_never_does() {
        let times = [0, 1, 2, 3, 4, 99].map(|missed| Policy::new(Duration::MAX).offer_time(missed));
        assert_eq!(times.map(|time| time.as_millis()), [10, 40, 160, 640, 1000, 1000]);
    }

    #[test]
    fn only_a_first_offer_of_room_that_no_trip_made_restarts_the_waits_behind_it() {
        let (policy, _, start) = status(None);
        assert!(policy.restarts_waits(start, 0, None));
        assert!(!policy.restarts_waits(start, 1, None));
        assert!(!policy.restarts_waits(start + SECOND / 10, 0, Some(start)));
        assert!(policy.restarts_waits(start + SECOND, 0, Some(start)));
    }

    #[test]
    fn a_reader_that_comes_back_late_was_not_kept_waiting() {
        let (policy, _, expired) = status(None);
        assert!(policy.was_awaited(expired + SECOND, expired));
        assert!(!policy.was_awaited(expired + 2 * SECOND, expired));
    }
}
