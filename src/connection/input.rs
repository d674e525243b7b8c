//! A connection's input: from bytes to frames, and from each frame to whoever it is for.

use std::time::Instant;

use byteorder::{BigEndian, ByteOrder};

use super::common::Phase;
use super::compressor::{Deflated, Inflated};
use super::deframer::{Lent, Step};
use super::round_trip::PeerResponse;
use super::{CallId, Cause, Close, Connection, Notice, Side, control_body, handshake, violation};
use crate::failure::Failure;
use crate::frame::{Codec, Codecs, Goodbye, HEADER_BYTES, Header, Kind, compressed};

/// What [`Connection::handle_frames`] has done with its input.
#[derive(Debug, Default)]
pub struct InputOutcome {
    /// How many messages it completed or refused.
    pub messages: usize,
    /// A frame at which the input has stopped, until that is [inflated](Connection::handle_inflated).
    pub deflated: Option<Deflated>,
}

impl<S: Side> Connection<S> {
    /// Records that `bytes` have been read, and are about to be
    /// [handled](Connection::handle_frames).
    pub fn handle_read(&mut self, now: Instant, bytes: usize) {
        if bytes > 0 {
            self.common.heard(now, bytes);
        }
    }

    /// Takes in `input`: all of it, or up to the end of a compressed frame.
    pub fn handle_frames(&mut self, now: Instant, input: &mut &[u8]) -> InputOutcome {
        let (mut outcome, mut has_failure) = (InputOutcome::default(), false);
        while self.closed().is_none() {
            let handled = match self.common.deframer.next(&self.common.config, now, input) {
                Ok(None) => break,
                Ok(Some(Step::Deflated(deflated))) => {
                    outcome.deflated = Some(deflated);
                    break;
                }
                Ok(Some(Step::Header(header))) => self
                    .handle_header(now, header, input)
                    .map(|whole| outcome.messages += usize::from(whole)),
                Ok(Some(Step::Control(header, body))) => {
                    has_failure |= header.kind == Kind::Failure;
                    self.handle_control(now, header, &body).map_err(Close::from)
                }
                Ok(Some(Step::Message(header, body))) => {
                    outcome.messages += 1;
                    self.side
                        .handle_message(&mut self.common, now, header, body)
                        .map_err(Close::from)
                }
                Err(close) => Err(close),
            };
            if let Err(close) = handled {
                self.close(close);
            }
        }
        if outcome.messages > 0 || has_failure {
            self.note_answer(now);
        }
        outcome
    }

    /// Returns whether the frame completed a message.
    pub fn handle_inflated(&mut self, now: Instant, inflated: Inflated) -> bool {
        let handled = match self.common.deframer.take_inflated(&self.common.config, now, inflated) {
            Ok(None) => return false,
            Ok(Some((header, body))) => {
                self.note_answer(now);
                self.side.handle_message(&mut self.common, now, header, body).map_err(Close::from)
            }
            Err(close) => Err(close),
        };
        handled.map_err(|close| self.close(close)).is_ok()
    }

    /// The buffer that a large body is due in. Give it back before any other input.
    pub fn lend(&mut self) -> Option<Lent> {
        self.common.deframer.lend()
    }

    /// Takes a lent buffer back. Returns what was read beyond its frame, at the front of `spill`.
    /// [Handle](Connection::handle_frames) that even if it is empty, to finish the frame.
    pub fn handle_lent<'a>(
        &mut self,
        now: Instant,
        lent: Lent,
        spill: &'a mut [u8; HEADER_BYTES],
    ) -> &'a [u8] {
        self.handle_read(now, lent.read_bytes());
        self.common.deframer.give_back(&self.common.config, now, lent, spill)
    }

    /// Takes in all of `input`, as a driver would that had no lock to release.
    #[cfg(feature = "unstable-internals")]
    pub fn handle_input(&mut self, now: Instant, mut input: &[u8]) {
        self.handle_read(now, input.len());
        while let Some(deflated) = self.handle_frames(now, &mut input).deflated {
            self.handle_inflated(now, deflated.inflate());
        }
    }

    /// Restarts a caller's write timeout when an answer comes. A listener may stop reading for as
    /// long as it has answers to send, so a blocked write is no fault of its own meanwhile.
    fn note_answer(&mut self, now: Instant) {
        if S::IS_CALLER {
            self.common.writing.restart_clock(&self.common.config, now);
        }
    }

    /// Returns whether it has dealt with a message: taken all of it from `input`, or refused it.
    fn handle_header(
        &mut self,
        now: Instant,
        header: Header,
        input: &mut &[u8],
    ) -> Result<bool, Close> {
        let common = &mut self.common;
        let is_open = matches!(common.phase, Phase::Open);
        let allowed = match header.kind {
            Kind::Goodbye => true,
            Kind::Hello => common.terms.is_none(),
            _ if !is_open || common.versions().transport() < header.since(S::ROLE.peer()) => false,
            Kind::Request | Kind::Cancel => !S::IS_CALLER,
            Kind::Reply | Kind::Failure => S::IS_CALLER,
            Kind::Chunk | Kind::Ack | Kind::Need | Kind::End => true,
            Kind::More | Kind::Ping | Kind::Pong => true,
        };
        if !allowed {
            return Err(violation(format_args!("it may not send {} here", header.kind)).into());
        }
        if let Some(codec) = Codec::of(header.flags).filter(|&codec| !Codecs::BUILT.has(codec)) {
            return Err(
                violation(format_args!("it used {}, which was not offered", codec.name())).into()
            );
        }
        if header.kind == Kind::More {
            if self.side.is_open(CallId(header.call))?
                && !common.deframer.is_receiving(CallId(header.call))
            {
                return Err(violation("it continued a message that it had not begun").into());
            }
        } else if header.kind.carries_message() {
            let is_compressed = Codec::of(header.flags).is_some();
            let arrived =
                input.get(..header.length as usize).is_some_and(|body| match is_compressed {
                    true => compressed::split(header, body)
                        .is_some_and(|(part, ..)| part == header.message_bytes()),
                    false => header.remaining == 0,
                });
            match self.side.admit(common, header, arrived)? {
                Some(charge) if arrived && !is_compressed => {
                    let body = common.deframer.accept_whole(header, charge, input)?;
                    self.side.handle_message(common, now, header, body)?;
                    return Ok(true);
                }
                Some(charge) => common.deframer.accept(&common.config, now, header, charge),
                None => {
                    self.side.note_refused(header, input);
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn handle_control(&mut self, now: Instant, header: Header, body: &[u8]) -> Result<(), Failure> {
        let common = &mut self.common;
        match header.kind {
            Kind::Hello => {
                let hello = control_body(header, body)?;
                let terms = handshake::agree(&common.config, &hello, S::ROLE)?;
                common.set_terms(terms);
                common.answered(
                    now,
                    if S::IS_CALLER { PeerResponse::Hello } else { PeerResponse::Other },
                );
                if S::IS_CALLER {
                    common.phase = Phase::Open;
                }
            }
            Kind::Goodbye => {
                let goodbye: Goodbye = control_body(header, body)?;
                if !self.side.handle_goodbye(common, &goodbye) {
                    self.finish(Cause::PeerLeft.with(goodbye.reason), Notice::Silent);
                }
            }
            Kind::Ping => common.control.push_pong(BigEndian::read_u64(body)),
            Kind::Pong => common.handle_pong(now, BigEndian::read_u64(body).into()),
            _ => self.side.handle_control(common, now, header, body)?,
        }
        Ok(())
    }
}
