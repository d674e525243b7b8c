//! The memory of a received message.

use std::sync::{Arc, Mutex};

use bytes::Bytes;

use crate::breaker::Reservation;

/// A message's memory and its charge, which live and die together.
#[derive(Debug)]
pub struct Buffer<Charge = Reservation> {
    pub(super) bytes: Vec<u8>,
    pub(super) charge: Charge,
}

impl Buffer {
    /// The message, and a handle by which its charge can be moved to another budget.
    pub(super) fn into_movable(self) -> (Bytes, Option<Arc<Mutex<Reservation>>>) {
        let charge = Arc::new(Mutex::new(self.charge));
        (Bytes::from_owner(Buffer { bytes: self.bytes, charge: charge.clone() }), Some(charge))
    }
}

impl<Charge> AsRef<[u8]> for Buffer<Charge> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
