//! Refusals that are yet to be written.
//!
//! A refused call holds nothing that could pay for its refusal, and refusals come just when the
//! budget is full. So they are kept as runs of ids with one failure for each run, and become frames
//! only a few at a time. However many there are, they never cost the connection.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use bytes::Bytes;

use super::control::encode_control;
use super::{CallId, Transmit};
use crate::breaker::{Breaker, Class, Reservation};
use crate::failure::Failure;
use crate::frame::{Flags, HEADER_BYTES, Header, Kind};

/// What a run costs beyond its failure. A queue may be twice as large as its contents.
const RUN_BYTES: usize = 2 * size_of::<Run>();

/// This many bytes of refusals in a batch need no reservation. They are part of the connection's
/// fixed cost.
const FREE_FRAME_BYTES: usize = 1024;

/// This many runs that the budget cannot pay for are part of the fixed cost too. A caller whose ids
/// have no gaps needs only one.
const MAX_UNPAID_RUNS: usize = 32;

/// A listener whose write is blocked stops reading at this many runs, or bytes of frames.
const BACKED_UP_RUNS: usize = 8;
const BACKED_UP_BYTES: usize = 16 << 10;

#[derive(Debug, Default)]
pub(super) struct Refusals {
    runs: VecDeque<Run>,
    /// How many bytes all the runs will take on the wire.
    frame_bytes: usize,
    unpaid_runs: usize,
    /// The one failure of all unpaid runs.
    unpaid_body: Option<Bytes>,
}

#[derive(Debug)]
struct Run {
    ids: RangeInclusive<u64>,
    body: Bytes,
    charge: Option<Reservation>,
}

impl Refusals {
    pub(super) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub(super) fn is_backed_up(&self) -> bool {
        self.runs.len() > BACKED_UP_RUNS || self.frame_bytes > BACKED_UP_BYTES
    }

    /// If the budget cannot pay for this failure, the caller is told that instead. Fails only for
    /// a caller whose ids keep jumping even then.
    pub(super) fn push(
        &mut self,
        budget: &Breaker,
        id: CallId,
        failure: &Failure,
    ) -> Result<(), Failure> {
        let body = encode_control(failure).into_bytes();
        if self.extend_last_run(id, &body) {
            return Ok(());
        }
        let (body, charge) = match budget.reserve(Class::Essential, RUN_BYTES + body.len(), 0) {
            Ok(charge) => (Bytes::copy_from_slice(&body), Some(charge)),
            Err(trip) => {
                let full = Failure::tripped("a refusal", &trip);
                let encode = || encode_control(&full).into_bytes();
                let body = self.unpaid_body.get_or_insert_with(encode).clone();
                if self.extend_last_run(id, &body) {
                    return Ok(());
                }
                if self.unpaid_runs == MAX_UNPAID_RUNS {
                    return Err(full);
                }
                self.unpaid_runs += 1;
                (body, None)
            }
        };
        self.frame_bytes += HEADER_BYTES + body.len();
        self.runs.push_back(Run { ids: id.0..=id.0, body, charge });
        Ok(())
    }

    /// Adds about `most_bytes` of the oldest to a batch, or a few if the budget has no room for that.
    pub(super) fn write(&mut self, budget: &Breaker, most_bytes: usize, batch: &mut Transmit) {
        let mut bytes = self.frame_bytes.min(most_bytes);
        let mut charge = Reservation::empty(budget);
        // Take no more than half of what is left, so that essential calls still find room.
        bytes = bytes.min(FREE_FRAME_BYTES.max(budget.room(Class::Essential) / 2));
        if bytes > FREE_FRAME_BYTES && !charge.grow_if_room(Class::Essential, bytes) {
            bytes = FREE_FRAME_BYTES;
        }
        batch.keep(charge);
        let end = batch.bytes.len() + bytes;
        let spare_bytes = batch.bytes.end().capacity() - batch.bytes.end().len();
        batch.bytes.end().reserve_exact(spare_bytes + bytes + FREE_FRAME_BYTES);
        while let Some(run) = self.runs.front_mut().filter(|_| batch.bytes.len() < end) {
            if let Some(id) = run.ids.next() {
                let header = Header::whole(Kind::Failure, Flags::NEVER_RAN, id, &run.body);
                batch.bytes.put_slice(&header.to_bytes());
                batch.bytes.put_slice(&run.body);
                self.frame_bytes -= HEADER_BYTES + run.body.len();
            }
            if run.ids.is_empty() {
                self.unpaid_runs -= usize::from(run.charge.is_none());
                self.runs.pop_front();
            }
        }
        if self.runs.is_empty() {
            debug_assert_eq!((self.frame_bytes, self.unpaid_runs), (0, 0));
            *self = Self::default();
        }
    }

    fn extend_last_run(&mut self, id: CallId, body: &Bytes) -> bool {
        let is_next =
            |run: &&mut Run| run.ids.end().checked_add(1) == Some(id.0) && run.body == body;
        let Some(run) = self.runs.back_mut().filter(is_next) else { return false };
        run.ids = *run.ids.start()..=id.0;
        self.frame_bytes += HEADER_BYTES + body.len();
        true
    }
}
