//! What a caller keeps for one of its calls.

use std::time::Instant;

use crate::breaker::{Admission, Breaker, Class, Reservation};
use crate::connection::common::CommonState;
use crate::connection::compression::CallCompression;
use crate::connection::framer::Outgoing;
use crate::connection::receive_half::ReceiveHalf;
use crate::connection::send_half::SendHalf;
use crate::connection::timers::CallClock;
use crate::connection::window::Window;
use crate::connection::{ActionName, CallId, CallOptions, Key, MESSAGE_BYTES, check_length};
use crate::failure::Failure;
use crate::frame::Header;

/// What an open call costs its caller.
pub const CALLER_BYTES: usize = 1536;

/// How much of a failure's text [`CALLER_BYTES`] pays for: enough for a refusal with its numbers.
const FREE_FAILURE_BYTES: usize = 512;

#[derive(Debug)]
pub(in crate::connection) struct CallerCall {
    pub(super) sending: SendHalf,
    pub(super) receiving: ReceiveHalf,
    pub(super) stage: Stage,
    pub(super) sends_chunks: bool,
    pub(super) id: Option<CallId>,
    pub(super) action: ActionName,
    admission: Admission,
    pub(super) clock: CallClock,
    charge: Reservation,
    tally: Option<Breaker>,
}

/// A call with its memory reserved and its request encoded. Making one needs no connection, so
/// that no lock is held while a user's encoder runs.
#[derive(Debug)]
pub struct PreparedCall {
    pub(in crate::connection) call: Box<CallerCall>,
    pub(in crate::connection) request: Outgoing,
    pub(in crate::connection) head_bytes: usize,
    /// The request's body, if that waits for room.
    pub(in crate::connection) waiting: Option<Box<Outgoing>>,
}

impl PreparedCall {
    /// The length of the request and of any first chunk, without the head.
    pub fn body_bytes(&self) -> usize {
        let waiting_bytes = self.waiting.as_ref().map_or(0, |body| body.whole_bytes);
        self.request.whole_bytes - self.head_bytes + waiting_bytes
    }
}

/// How far a call is with what it sends under the listener's credit.
///
/// ```text
///                an ACK covers it             it is in a batch               an ACK, or END
///    AwaitsRoom ─────────────────▶ SendsBody ─────────────────▶ AwaitsStart ───────────────▶ Started
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// It sends nothing but a whole REQUEST.
    WithoutCredit,
    AwaitsRoom,
    SendsBody,
    AwaitsStart,
    Started,
}

impl CallerCall {
    pub(in crate::connection) fn new(
        options: &CallOptions,
        window: Option<Window>,
        charge: Reservation,
    ) -> Self {
        let (mut sending, mut clock) = (SendHalf::new(options.priority), CallClock::default());
        sending.compression = CallCompression::new(options.compression, options.action.as_bytes());
        clock.deadline = options.deadline;
        Self {
            sending,
            receiving: ReceiveHalf::new(window),
            stage: Stage::WithoutCredit,
            sends_chunks: options.sends_chunks(),
            id: None,
            action: options.action.clone(),
            admission: options.admission,
            clock,
            charge,
            tally: options.tally.clone(),
        }
    }

    /// Whether it waits for credit, with nothing but the credit timeout to end that.
    pub(super) fn waits_for_credit(&self) -> bool {
        match self.stage {
            Stage::WithoutCredit | Stage::SendsBody | Stage::AwaitsStart => false,
            Stage::AwaitsRoom => self.clock.deadline.is_none(),
            Stage::Started => self.sending.is_blocked(),
        }
    }

    pub(super) fn update_timer(&mut self, common: &mut CommonState, now: Instant, key: Key) {
        if self.clock.note_blocked(&common.config, now, self.waits_for_credit()) {
            self.clock.set(&mut common.timers, key, None);
        }
    }

    /// Pays for a failure's text, or cuts it down to what the call has paid for.
    pub(super) fn keep_failure(&mut self, mut failure: Failure) -> Failure {
        let beyond = failure.text_bytes().saturating_sub(FREE_FAILURE_BYTES);
        if beyond > 0 && self.charge.grow(Class::Essential, beyond, 0).is_err() {
            failure.abridge(FREE_FAILURE_BYTES);
        }
        let never_ran = failure.never_ran()
            || self.id.is_none()
            || matches!(self.stage, Stage::AwaitsRoom | Stage::SendsBody);
        failure.with_never_ran(never_ran)
    }

    pub(super) fn admit_whole(
        &self,
        header: Header,
        arrived: bool,
    ) -> Result<Reservation, Failure> {
        let class = self.admission.class_of_message(header.message_bytes(), arrived);
        let cost = header.message_bytes().saturating_add(MESSAGE_BYTES);
        let held = self.tally.as_ref().map_or(0, Breaker::used).max(self.charge.bytes());
        let charge = self.charge.budget().reserve(class, cost, held);
        charge
            .map_err(|trip| Failure::tripped(format_args!("the reply to {:?}", self.action), &trip))
    }

    pub(super) fn check_length(&self, common: &CommonState, bytes: usize) -> Result<(), Failure> {
        let what = format_args!("an answer to {:?}", self.action);
        check_length(what, bytes, common.config.max_message_bytes)
    }
}
