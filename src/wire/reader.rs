//! The reading half of the encoding. It cannot read past the end or allocate beyond the budget.

use std::{hint, mem, ptr};

use bytes::Bytes;

use super::{Decode, DecodeError, DecodeErrorKind, Versions};
use crate::breaker::{Admission, Breaker, Charged, Class, Reservation};
use crate::util::saturating_usize;

pub(crate) const DEFAULT_MAX_DEPTH: usize = 128;

/// Decoding may take this much stack for each level of `max_depth`, or of the default depth if that
/// is more. By default that is half of a thread's usual 2 MiB. The rest is for the callers, and for
/// the one level by which decoding can exceed this.
const STACK_BYTES_PER_LEVEL: usize = 8 << 10;

/// What an allocator spends on each allocation, beyond the bytes asked for.
const ALLOCATION_OVERHEAD_BYTES: usize = 16;

/// From its second allocation on, a message is charged ahead by about what it has built so far,
/// within these bounds. The budget's lock is then not taken for each string.
const MIN_CHARGED_AHEAD_BYTES: usize = 1024;
const MAX_CHARGED_AHEAD_BYTES: usize = 64 << 10;

/// A message being read. Read from it with the [`Decode`] of other types.
#[derive(Debug)]
pub struct Reader<'a> {
    source: &'a Bytes,
    rest: &'a [u8],
    versions: Versions,
    depth_left: usize,
    /// The [`stack_position`] at which decoding began, and how far from it a level may begin.
    stack_start: usize,
    max_stack_bytes: usize,
    /// `None` for the few messages whose size has a small fixed limit.
    budget: Option<&'a Breaker>,
    admission: Admission,
    /// What the message holds apart from `charge`.
    held_bytes: usize,
    charge: Option<Reservation>,
    /// The part of `charge` that nothing has used yet.
    spare_bytes: usize,
}

impl<'a> Reader<'a> {
    /// The versions that the sender wrote.
    pub fn versions(&self) -> Versions {
        self.versions
    }

    /// Charges the budget for an allocation that the decoded value is about to make.
    ///
    /// # Errors
    /// If the budget has no room.
    #[inline]
    pub fn charge(&mut self, bytes: usize) -> Result<(), DecodeError> {
        let Some(budget) = self.budget.filter(|_| bytes > 0) else { return Ok(()) };
        let bytes = bytes.saturating_add(ALLOCATION_OVERHEAD_BYTES);
        match self.spare_bytes.checked_sub(bytes) {
            Some(spare_bytes) => self.spare_bytes = spare_bytes,
            None => self.charge_more(budget, bytes - self.spare_bytes)?,
        }
        Ok(())
    }

    /// Runs `read` one level deeper. A hand-written decoder that calls itself does so through this.
    ///
    /// # Errors
    /// If the message nests deeper than [`Config::max_depth`](crate::Config::max_depth) or its part
    /// of the stack allows, or `read` fails.
    #[inline]
    pub fn descend<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, DecodeError>,
    ) -> Result<T, DecodeError> {
        self.check_depth()?;
        self.depth_left -= 1;
        let value = read(self);
        self.depth_left += 1;
        value
    }

    /// Reads the `count` items of a list or a map, one level deeper.
    #[inline]
    pub(super) fn descend_into_list<T>(
        &mut self,
        count: usize,
        read: impl FnOnce(&mut Self) -> Result<T, DecodeError>,
    ) -> Result<T, DecodeError> {
        let most_bytes_after = self.rest.len() - count;
        let items = self.descend(read)?;
        // Lists of items without bytes could each claim the whole rest of the message as their count.
        if self.rest.len() > most_bytes_after {
            return Err(DecodeError::invalid("a list's items take no bytes"));
        }
        Ok(items)
    }

    pub(crate) fn new(source: &'a Bytes, versions: Versions, budget: Option<&'a Breaker>) -> Self {
        Self {
            source,
            rest: source,
            versions,
            depth_left: DEFAULT_MAX_DEPTH,
            stack_start: stack_position(),
            max_stack_bytes: DEFAULT_MAX_DEPTH * STACK_BYTES_PER_LEVEL,
            budget,
            admission: Admission::Ordinary,
            held_bytes: source.len(),
            charge: None,
            spare_bytes: 0,
        }
    }

    /// For a message from a connection, which holds `held_bytes` before anything is decoded.
    pub(crate) fn received(
        self,
        max_depth: usize,
        admission: Admission,
        held_bytes: usize,
    ) -> Self {
        let max_stack_bytes =
            max_depth.max(DEFAULT_MAX_DEPTH).saturating_mul(STACK_BYTES_PER_LEVEL);
        Self { depth_left: max_depth, max_stack_bytes, admission, held_bytes, ..self }
    }

    /// Has what is built use up `room` first.
    pub(crate) fn with_room(self, room: Option<Reservation>) -> Self {
        Self { spare_bytes: room.as_ref().map_or(0, Reservation::bytes), charge: room, ..self }
    }

    /// Reads a value that must be all that is left.
    pub(crate) fn finish<T: Decode>(self) -> Result<Charged<T>, DecodeError> {
        self.finish_with(T::decode)
    }

    #[inline]
    pub(crate) fn finish_with<T>(
        mut self,
        read: impl FnOnce(&mut Self) -> Result<T, DecodeError>,
    ) -> Result<Charged<T>, DecodeError> {
        let value = read(&mut self)?;
        self.expect_end()?;
        Ok(Charged::new(value, self.into_charge()))
    }

    /// Reads a value, and returns it with the bytes that follow.
    pub(crate) fn split<T: Decode>(mut self) -> Result<(Charged<T>, Bytes), DecodeError> {
        let value = T::decode(&mut self)?;
        let rest = self.take_rest();
        Ok((Charged::new(value, self.into_charge()), rest))
    }

    pub(crate) fn expect_end(&self) -> Result<(), DecodeError> {
        match self.rest.len() {
            0 => Ok(()),
            left => Err(DecodeError::trailing(left)),
        }
    }

    #[inline]
    pub(crate) fn varint(&mut self) -> Result<u64, DecodeError> {
        take_varint(&mut self.rest)
    }

    /// The length of a list. Each item takes a byte or more, which bounds what a peer can declare.
    pub(crate) fn count(&mut self) -> Result<usize, DecodeError> {
        let count = saturating_usize(self.varint()?);
        if count > self.rest.len() { Err(DecodeError::truncated()) } else { Ok(count) }
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (array, rest) = self.rest.split_first_chunk().ok_or_else(DecodeError::truncated)?;
        self.rest = rest;
        Ok(*array)
    }

    /// A length, then that many bytes.
    #[inline]
    pub(crate) fn slice(&mut self) -> Result<&'a [u8], DecodeError> {
        take_bytes(&mut self.rest)
    }

    pub(crate) fn take(&mut self, length: usize) -> Result<&'a [u8], DecodeError> {
        self.rest.split_off(..length).ok_or_else(DecodeError::truncated)
    }

    pub(crate) fn text(&mut self) -> Result<&'a str, DecodeError> {
        str::from_utf8(self.slice()?).map_err(|_| DecodeError::invalid("a string is not UTF-8"))
    }

    /// Like [`Reader::slice`], as a handle that keeps the received buffer.
    pub(crate) fn shared(&mut self) -> Result<Bytes, DecodeError> {
        Ok(self.source.slice_ref(self.slice()?))
    }

    pub(crate) fn take_rest(&mut self) -> Bytes {
        self.source.slice_ref(mem::take(&mut self.rest))
    }

    /// Reads a length, and then a value that must take exactly that many bytes.
    pub(crate) fn delimited<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, DecodeError>,
    ) -> Result<T, DecodeError> {
        let inner = self.slice()?;
        let after = mem::replace(&mut self.rest, inner);
        let value = read(self)?;
        self.expect_end()?;
        self.rest = after;
        Ok(value)
    }

    /// The stack is measured, since what a level takes of it depends on the type and on the compiler's
    /// settings, and can be thirty times the type's size.
    fn check_depth(&self) -> Result<(), DecodeError> {
        let reason = if self.depth_left == 0 {
            "the message nests deeper than the receiver's max_depth"
        } else if self.stack_start.saturating_sub(stack_position()) > self.max_stack_bytes {
            "the message's large values take more stack than the receiver's max_depth allows"
        } else {
            return Ok(());
        };
        Err(DecodeError::new(DecodeErrorKind::TooDeep, reason))
    }

    /// Nothing is charged ahead in a budget that is filling up, where that could have others refused.
    fn charge_more(&mut self, budget: &Breaker, lacking_bytes: usize) -> Result<(), DecodeError> {
        let class = self.admission.class();
        let charge = self.charge.get_or_insert_with(|| Reservation::empty_for(budget, class));
        let ahead_bytes = charge.bytes().clamp(MIN_CHARGED_AHEAD_BYTES, MAX_CHARGED_AHEAD_BYTES);
        let is_ahead = charge.bytes() > 0
            && charge.grow_if_room(Class::Stream, lacking_bytes.saturating_add(ahead_bytes));
        if !is_ahead {
            let needed_bytes = charge.bytes().saturating_add(lacking_bytes);
            let grown = charge.grow(class, lacking_bytes, self.held_bytes);
            grown.map_err(|trip| DecodeError::over_budget(trip, needed_bytes))?;
        }
        self.spare_bytes = if is_ahead { ahead_bytes } else { 0 };
        Ok(())
    }

    /// The charge for exactly what was built.
    #[inline]
    fn into_charge(self) -> Option<Reservation> {
        let mut charge = self.charge?;
        if self.spare_bytes > 0 {
            charge.shrink_to(charge.bytes() - self.spare_bytes);
        }
        Some(charge)
    }
}

/// The address of a local, which falls as the stack grows. It is always the same function's, because
/// AddressSanitizer moves locals to places that depend on the size of their frame.
#[inline(never)]
fn stack_position() -> usize {
    let local = 0_u8;
    ptr::from_ref(hint::black_box(&local)).addr()
}

#[inline(always)]
pub(crate) fn take_varint(rest: &mut &[u8]) -> Result<u64, DecodeError> {
    match rest.split_first() {
        Some((&byte, tail)) if byte < 0x80 => {
            *rest = tail;
            Ok(byte.into())
        }
        Some((&low, [high @ 1..0x80, tail @ ..])) => {
            *rest = tail;
            Ok(u64::from(low & 0x7f) | u64::from(*high) << 7)
        }
        _ => {
            let (number, length) = long_varint(rest)?;
            *rest = &rest[length..];
            Ok(number)
        }
    }
}

#[inline(always)]
pub(crate) fn take_bytes<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8], DecodeError> {
    let length = saturating_usize(take_varint(rest)?);
    rest.split_off(..length).ok_or_else(DecodeError::truncated)
}

/// Only the shortest form is valid, so that a value has one encoding.
fn long_varint(bytes: &[u8]) -> Result<(u64, usize), DecodeError> {
    let mut number = 0;
    for (index, &byte) in bytes.iter().enumerate() {
        if index == 9 && byte > 1 {
            return Err(DecodeError::invalid("a number has more than 64 bits"));
        }
        number |= u64::from(byte & 0x7f) << (7 * index);
        match byte {
            0 => return Err(DecodeError::invalid("a number is not in its shortest form")),
            1..0x80 => return Ok((number, index + 1)),
            _ => {}
        }
    }
    Err(DecodeError::truncated())
}
