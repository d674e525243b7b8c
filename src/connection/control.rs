//! The frames that go out ahead of all messages.

use std::collections::BTreeMap;
use std::mem;

use super::{CallId, Transmit};
use crate::breaker::Reservation;
use crate::frame::{Flags, Header, Kind, PREAMBLE};
use crate::wire::{self, Encode, Payload, Versions};

/// END and NEED frames outlive their calls, and nothing pays for them. Beyond this much of them, a
/// listener whose write is blocked stops reading.
const BACKED_UP_BYTES: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Control {
    encoded: Vec<u8>,
    /// Only the latest ACK of a call and the latest PING and PONG matter, so none can pile up.
    acks: BTreeMap<CallId, u64>,
    ping: Option<u64>,
    pong: Option<u64>,
    preamble_sent: bool,
    /// The charges of calls that have ended, which pay for their last frames until those are
    /// written.
    charge: Option<Reservation>,
}

impl Control {
    /// Queues a HELLO or a GOODBYE.
    pub(super) fn push_hello_or_goodbye(&mut self, kind: Kind, body: &impl Encode) {
        if !mem::replace(&mut self.preamble_sent, true) {
            self.encoded.extend_from_slice(&PREAMBLE);
        }
        self.push(kind, Flags::NONE, CallId::NONE, &encode_control(body).into_bytes());
    }

    pub(super) fn push(&mut self, kind: Kind, flags: Flags, call: CallId, body: &[u8]) {
        self.encoded.extend_from_slice(&Header::whole(kind, flags, call.0, body).to_bytes());
        self.encoded.extend_from_slice(body);
    }

    /// Holds a reservation of the connection's budget until all that waits here is written.
    pub(super) fn keep(&mut self, more: Reservation) {
        Reservation::gather(&mut self.charge, more);
    }

    pub(super) fn push_ack(&mut self, call: CallId, offset: u64) {
        self.acks.insert(call, offset);
    }

    pub(super) fn forget_ack(&mut self, call: CallId) {
        self.acks.remove(&call);
    }

    pub(super) fn push_ping(&mut self, token: u64) {
        self.ping = Some(token);
    }

    pub(super) fn push_pong(&mut self, token: u64) {
        self.pong = Some(token);
    }

    /// Drops what only an open connection needs.
    pub(super) fn close(&mut self) {
        (self.acks, self.ping, self.pong, self.charge) = Default::default();
    }

    pub(super) fn is_backed_up(&self) -> bool {
        self.encoded.len() > BACKED_UP_BYTES
    }

    pub(super) fn is_empty(&self) -> bool {
        self.encoded.is_empty() && self.acks.is_empty() && self.ping.or(self.pong).is_none()
    }

    /// Begins a batch with all that waits here, and with room for `more_bytes`.
    pub(super) fn begin_batch(&mut self, more_bytes: usize) -> Transmit {
        while let Some((call, offset)) = self.acks.pop_first() {
            self.push(Kind::Ack, Flags::NONE, call, &offset.to_be_bytes());
        }
        for (kind, token) in [(Kind::Ping, self.ping.take()), (Kind::Pong, self.pong.take())] {
            if let Some(token) = token {
                self.push(kind, Flags::NONE, CallId::NONE, &token.to_be_bytes());
            }
        }
        let encoded = mem::take(&mut self.encoded);
        let mut batch = Transmit::with_capacity(encoded.len() + more_bytes);
        batch.bytes.put_slice(&encoded);
        self.charge.take().into_iter().for_each(|charge| batch.keep(charge));
        batch
    }
}

pub(super) fn encode_control(body: &impl Encode) -> Payload {
    wire::to_payload(body, Versions::ANY).expect("control bodies are the same in every version")
}
