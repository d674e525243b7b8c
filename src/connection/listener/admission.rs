//! From a request's first header to a call: whether it fits, and on what terms.
//!
//! Room must be reserved before the action's name has been read. So a request is first admitted on
//! the terms that its flags claim, and then held to those that the listener gives its action.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::intake::{INTAKE_BYTES, Intake};
use super::{Listener, ListenerCall};
use crate::breaker::{Admission, Charged, Class, Priority, Reservation, Trip};
use crate::connection::buffer::Buffer;
use crate::connection::common::CommonState;
use crate::connection::compression::{CallCompression, Compression};
use crate::connection::send_half::SendHalf;
use crate::connection::timers::CallClock;
use crate::connection::{ANSWER_BYTES, CallId, Key, MESSAGE_BYTES, check_length, violation};
use crate::failure::{Code, Failure};
use crate::frame::compressed::plain_start;
use crate::frame::{Flags, Header, Kind, RequestHead};
use crate::util::{after, lock};
use crate::wire::{Reader, take_bytes};

/// A connection with more calls than this leaves the last of the budget to other peers.
const CROWDED_CALLS: usize = 64;

/// So many calls of one connection can be essential at once. Further ones are ordinary, so that one
/// peer cannot take the last of the budget with calls whose replies it never accepts.
const MAX_ESSENTIAL_CALLS: usize = 64;

/// What a call costs until its handler has ended: the task, its context, and a small future.
const HANDLER_BYTES: usize = 1536;

/// What a call costs beyond its request's buffer.
const CALL_BYTES: usize = ANSWER_BYTES + HANDLER_BYTES;

/// Urgent calls may exceed `max_calls` by this part of it.
const PARTS_OF_MAX_CALLS: usize = 8;

/// The name that observers get for a call whose action is unknown, or has not been read.
const UNKNOWN_ACTION: &str = "";

/// What a listener must know of its actions to admit their calls. This runs under its lock.
pub trait Actions: fmt::Debug + Send + Sync {
    /// The terms that the listener gives an action, if it has one of that name.
    fn terms_of(&self, action: &[u8]) -> Option<ActionTerms>;

    /// Whether any action has a priority but the normal one.
    fn has_priorities(&self) -> bool;

    /// Whether calls may move to other budgets, and so need an [`Incoming::buffer_charge`].
    fn moves_charges(&self) -> bool;

    /// Whether anyone wants to hear of each call that is refused.
    fn is_observed(&self) -> bool {
        false
    }
}

/// A call that was refused before it became [`Incoming`].
#[derive(Debug)]
pub struct Refused {
    id: CallId,
    /// The name that the listener gives its action, or [`UNKNOWN_ACTION`].
    pub action: &'static str,
    /// No reservation pays for this, so the calls of one read that fail with the same code share
    /// the first one's failure.
    pub failure: Arc<Failure>,
}

#[derive(Clone, Copy, Debug)]
pub struct ActionTerms {
    pub name: &'static str,
    pub admission: Admission,
    pub priority: Priority,
}

/// A request that was admitted and has arrived. Start a handler for it, and call
/// [`Connection::handler_ended`](crate::connection::Connection::handler_ended) when that has really
/// ended.
#[derive(Debug)]
pub struct Incoming {
    pub call: Key,
    pub head: Charged<RequestHead>,
    /// Empty if the body waits for room. It is then the call's first chunk.
    pub body: Bytes,
    /// The charge for the buffer that the head and the body are slices of, if it may have to move.
    pub buffer_charge: Option<Arc<Mutex<Reservation>>>,
    pub deadline: Option<Instant>,
    pub admission: Admission,
    pub priority: Priority,
    /// The handler's part of the call's cost.
    pub charge: Reservation,
    /// All that the call holds once its body has come, and before that is decoded.
    pub held_bytes: usize,
}

impl Listener {
    pub(super) fn admit_request(
        &mut self,
        common: &mut CommonState,
        header: Header,
        arrived: bool,
    ) -> Result<Option<Reservation>, Failure> {
        let id = CallId(header.call);
        if id <= self.last_seen {
            return Err(violation("its call ids do not rise"));
        }
        self.last_seen = id;
        if self.draining {
            // GOODBYE has told the caller that this one never runs.
            return Ok(None);
        }
        let claimed = match claim_of(header) {
            Admission::Essential if !self.has_room_for_essential() => Admission::Ordinary,
            claimed => claimed,
        };
        match self.try_admit(common, header, claimed, arrived) {
            Ok(mut whole) => {
                self.essential.extend((claimed == Admission::Essential).then_some(Key(id.0)));
                let call = ListenerCall {
                    claimed,
                    has_started: false,
                    intake: None,
                    sending: SendHalf::default(),
                    charge: whole.split(CALL_BYTES),
                    clock: CallClock::default(),
                };
                self.calls.insert(Key(id.0), Box::new(call));
                self.open += 1;
                Ok(Some(whole))
            }
            Err(refusal) => self.refuse(common, (id, UNKNOWN_ACTION), &refusal).map(|()| None),
        }
    }

    pub(super) fn take_request(
        &mut self,
        common: &mut CommonState,
        now: Instant,
        header: Header,
        buffer: Buffer,
    ) -> Result<(), Failure> {
        let action =
            if self.actions.is_observed() { self.name_of(buffer.as_ref()) } else { UNKNOWN_ACTION };
        self.start(common, now, header, buffer).or_else(|refusal| {
            self.abandon(common, Key(header.call));
            self.refuse(common, (CallId(header.call), action), &refusal)
        })
    }

    pub(super) fn name_last_refusal(&mut self, header: Header, start: &[u8]) {
        if header.kind == Kind::Request
            && let Some(last) = self.observed_refusals.len().checked_sub(1)
            && self.observed_refusals[last].id.0 == header.call
        {
            let start = &start[..start.len().min(header.length as usize)];
            self.observed_refusals[last].action = self.name_of(plain_start(header, start));
        }
    }

    fn name_of(&self, mut request: &[u8]) -> &'static str {
        let terms = take_bytes(&mut request).ok().and_then(|name| self.actions.terms_of(name));
        terms.map_or(UNKNOWN_ACTION, |terms| terms.name)
    }

    fn refuse(
        &mut self,
        common: &mut CommonState,
        (id, action): (CallId, &'static str),
        refusal: &Failure,
    ) -> Result<(), Failure> {
        self.refused += 1;
        if self.actions.is_observed() {
            let alike =
                self.observed_refusals.iter().rfind(|it| it.failure.code() == refusal.code());
            let first = || Arc::new(refusal.clone().with_never_ran(true));
            let failure = alike.map_or_else(first, |alike| alike.failure.clone());
            self.observed_refusals.push(Refused { id, action, failure });
        }
        common.refusals.push(&common.config.budget, id, refusal)
    }

    fn has_room_for_essential(&mut self) -> bool {
        self.essential.retain(|&key| self.calls.get(key).is_some());
        self.essential.len() < MAX_ESSENTIAL_CALLS
    }

    fn try_admit(
        &self,
        common: &CommonState,
        header: Header,
        claimed: Admission,
        arrived: bool,
    ) -> Result<Reservation, Failure> {
        let (config, bytes) = (&common.config, header.message_bytes());
        check_length("the request", bytes, config.max_message_bytes)?;
        self.check_capacity(common, claimed, self.open)?;
        let class = self.unless_crowded(claimed.class_of_message(bytes, arrived));
        config.budget.reserve(class, bytes + MESSAGE_BYTES + CALL_BYTES, 0).map_err(no_room)
    }

    fn unless_crowded(&self, class: Class) -> Class {
        let is_crowded = self.running.max(self.calls.len()) > CROWDED_CALLS;
        match class {
            _ if !is_crowded => class,
            Class::Essential => class,
            Class::Urgent | Class::LongUrgent => Class::LongUrgent,
            _ => Class::Crowded,
        }
    }

    /// Whether the connection takes a call, beside `open` others.
    fn check_capacity(
        &self,
        common: &CommonState,
        admission: Admission,
        open: usize,
    ) -> Result<(), Failure> {
        let max_calls = common.config.max_calls;
        let with_urgent = max_calls.saturating_add(max_calls.div_ceil(PARTS_OF_MAX_CALLS));
        let most = match admission {
            Admission::Ordinary => max_calls,
            Admission::Urgent => with_urgent,
            Admission::Essential => with_urgent.saturating_add(MAX_ESSENTIAL_CALLS),
        };
        // A reply that waits for credit outlives its handler, and holds memory as one does.
        let running = self.running.max(open);
        if running >= most {
            let message = format_args!(
                "the connection has {running} calls running, which is the node's max_calls; retry later"
            );
            return Err(Failure::temporary(Code::OVER_BUDGET, message));
        }
        if admission != Admission::Essential && common.writing.peer_has_stopped() {
            let message = "the caller is not reading its answers; retry when it has caught up";
            return Err(Failure::temporary(Code::OVER_BUDGET, message));
        }
        Ok(())
    }

    /// The terms for a request, by the name with which it begins. One that has no handler keeps
    /// what it has claimed, since it is about to be refused.
    fn terms_of(&self, claimed: Admission, mut request: &[u8]) -> ActionTerms {
        let unchanged =
            ActionTerms { name: UNKNOWN_ACTION, admission: claimed, priority: Priority::Normal };
        if claimed == Admission::Ordinary && !self.actions.has_priorities() {
            return unchanged;
        }
        match take_bytes(&mut request).ok().and_then(|name| self.actions.terms_of(name)) {
            Some(terms)
                if terms.admission == Admission::Essential && claimed != terms.admission =>
            {
                ActionTerms { admission: Admission::Ordinary, ..terms }
            }
            terms => terms.unwrap_or(unchanged),
        }
    }

    /// Admits a call again, on the terms that its action really has. Its caller has claimed better
    /// ones, and must gain nothing by that.
    fn readmit(
        &mut self,
        common: &CommonState,
        key: Key,
        admission: Admission,
        buffer_charge: &Mutex<Reservation>,
    ) -> Result<(), Failure> {
        self.check_capacity(common, admission, self.open - 1)?;
        let (budget, class) = (&common.config.budget, self.unless_crowded(admission.class()));
        lock(buffer_charge).move_to(budget, class, CALL_BYTES).map_err(no_room)?;
        let Some(call) = self.calls.get_mut(key) else { return Ok(()) };
        call.charge.move_to(budget, class, 0).map_err(no_room)
    }

    /// Reads the head of a request that has arrived, and settles the call's terms.
    fn start(
        &mut self,
        common: &mut CommonState,
        now: Instant,
        header: Header,
        buffer: Buffer,
    ) -> Result<(), Failure> {
        let key = Key(header.call);
        let Some(claimed) = self.calls.get(key).map(|call| call.claimed) else { return Ok(()) };
        let ActionTerms { admission, priority, .. } = self.terms_of(claimed, buffer.as_ref());
        let is_demoted = claimed != Admission::Ordinary && admission != claimed;
        let (bytes, buffer_charge) = match is_demoted || self.actions.moves_charges() {
            true => buffer.into_movable(),
            false => (Bytes::from_owner(buffer), None),
        };
        if let Some(buffer_charge) = buffer_charge.as_ref().filter(|_| is_demoted) {
            self.readmit(common, key, admission, buffer_charge)?;
        }
        let (config, mut held_bytes) = (&common.config, bytes.len() + MESSAGE_BYTES + CALL_BYTES);
        let (head, body) = Reader::new(&bytes, common.versions(), Some(&config.budget))
            .received(config.max_depth, admission, held_bytes)
            .split::<RequestHead>()
            .map_err(|error| Failure::undecodable("the request's head", &error))?;
        let waiting_bytes = head.waiting_bytes.map_or(0, |bytes| bytes as usize);
        check_length(
            "the request",
            bytes.len().saturating_add(waiting_bytes),
            config.max_message_bytes,
        )?;
        check_lengths_agree(&head, body.len())?;
        let mut intake_bytes = INTAKE_BYTES;
        if head.waiting_bytes.is_some() {
            // A long head counts against the share for waiting calls too, so that fewer such calls
            // can wait.
            intake_bytes += (bytes.len() + head.charged_bytes()).min(config.budget.limit() / 32);
            held_bytes += head.charged_bytes() + intake_bytes + waiting_bytes + MESSAGE_BYTES;
        }
        let (head_admission, admission) = (admission, admission.for_message(waiting_bytes));
        if admission != head_admission {
            self.check_capacity(common, admission, self.open - 1)?;
        }

        let Some(call) = self.calls.get_mut(key) else { return Ok(()) };
        call.intake =
            Intake::for_request(&config.budget, intake_bytes, &head, priority).map_err(no_room)?;
        call.has_started = true;
        call.sending.priority = priority;
        let compression = Compression::from_number(head.compression);
        call.sending.compression = CallCompression::new(compression, head.action.as_bytes());
        common.prepare_for(call.sending.compression);
        call.clock.deadline = head.timeout_ms.map(|ms| after(now, Duration::from_millis(ms)));
        call.set_timer(common, key);
        if let Some(terms) = head.stream {
            call.sending.limit_to(terms.credit);
        }
        self.running += 1;
        self.last_started = self.last_started.max(CallId(header.call));
        if self.requests.is_empty() {
            self.requests.reserve_exact(self.last_requests.max(1));
        }
        self.requests.push(Incoming {
            call: key,
            head,
            body,
            buffer_charge,
            deadline: call.clock.deadline,
            admission,
            priority,
            charge: call.charge.split(HANDLER_BYTES),
            held_bytes,
        });
        Ok(())
    }
}

/// The terms that a request asks for.
fn claim_of(header: Header) -> Admission {
    let as_essential = Admission::Essential.for_message(header.message_bytes());
    if header.flags.contains(Flags::ESSENTIAL) && as_essential == Admission::Essential {
        Admission::Essential
    } else if header.flags.contains(Flags::URGENT) {
        Admission::Urgent
    } else {
        Admission::Ordinary
    }
}

/// Checks the lengths that a head declares against the `body_bytes` that follow it.
fn check_lengths_agree(head: &RequestHead, body_bytes: usize) -> Result<(), Failure> {
    let first_chunk_bytes = head.upload.and_then(|upload| upload.first_chunk_bytes).unwrap_or(0);
    let fault = match head.waiting_bytes {
        Some(_) if body_bytes > 0 => "says that its body waits, but has one",
        waiting
            if first_chunk_bytes as usize > waiting.map_or(body_bytes, |bytes| bytes as usize) =>
        {
            "has a first chunk that is longer than its body"
        }
        _ => return Ok(()),
    };
    Err(Failure::permanent(Code::BAD_MESSAGE, format_args!("the request {fault}")))
}

fn no_room(trip: Trip) -> Failure {
    Failure::tripped("the request", &trip)
}
