//! Frames as values, and a tokio-util codec for them.

use bytes::{Buf, Bytes, BytesMut};
use tokio_util::codec::{Decoder, Encoder};

use super::{Flags, FrameError, HEADER_BYTES, Header, Kind, PREAMBLE, check_preamble};

/// One frame, with its checksums verified or yet to be added.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    header: Header,
    body: Bytes,
}

impl Frame {
    /// A frame without flags that holds a whole body. `call` is 0 for the connection's own frames.
    pub fn new(kind: Kind, call: u64, body: Bytes) -> Self {
        Self { header: Header::whole(kind, Flags::NONE, call, &body), body }
    }

    /// Sets the flags.
    #[must_use]
    pub fn with_flags(mut self, flags: Flags) -> Self {
        self.header.flags = flags;
        self
    }

    /// Says that MORE frames with this many bytes of the same message follow.
    #[must_use]
    pub fn with_remaining(mut self, bytes: u32) -> Self {
        self.header.remaining = bytes;
        self
    }

    /// What the frame is for.
    pub fn kind(&self) -> Kind {
        self.header.kind
    }

    /// The flags.
    pub fn flags(&self) -> Flags {
        self.header.flags
    }

    /// The call that the frame belongs to, or 0.
    pub fn call(&self) -> u64 {
        self.header.call
    }

    /// How many bytes of the message come after this frame. A compressed frame counts what it has
    /// saved too, so that this and the body's length always add up to the rest of the message.
    pub fn remaining(&self) -> u32 {
        self.header.remaining
    }

    /// The body.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    #[cfg(feature = "inspect")]
    pub(crate) fn header(&self) -> Header {
        self.header
    }
}

/// Reads and writes the preamble and then frames, checking each by itself.
///
/// It knows nothing of calls or budgets. It holds at most one frame, whose size it limits.
///
/// ```
/// use bytes::BytesMut;
/// use shardwire::frame::{Frame, FrameCodec, Kind};
/// use tokio_util::codec::{Decoder, Encoder};
///
/// let (mut codec, mut wire) = (FrameCodec::new(1 << 20), BytesMut::new());
/// let frame = Frame::new(Kind::Reply, 7, "body".into());
/// codec.encode(frame.clone(), &mut wire)?;
/// assert_eq!(codec.decode(&mut wire)?, Some(frame));
/// # Ok::<(), shardwire::frame::FrameError>(())
/// ```
#[derive(Clone, Debug)]
pub struct FrameCodec {
    max_frame_bytes: usize,
    preamble_read: bool,
    preamble_written: bool,
}

impl FrameCodec {
    /// A codec for the start of a connection, which refuses bodies over `max_frame_bytes`.
    pub fn new(max_frame_bytes: usize) -> Self {
        let max_frame_bytes = max_frame_bytes.min(i32::MAX as usize);
        Self { max_frame_bytes, preamble_read: false, preamble_written: false }
    }
}

impl Decoder for FrameCodec {
    type Item = Frame;
    type Error = FrameError;

    fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Frame>, FrameError> {
        if !self.preamble_read {
            if check_preamble(0, input)? < PREAMBLE.len() {
                return Ok(None);
            }
            input.advance(PREAMBLE.len());
            self.preamble_read = true;
        }
        let Some(bytes) = input.first_chunk() else { return Ok(None) };
        let header = Header::parse(bytes, self.max_frame_bytes)?;
        let Some(body) = input[HEADER_BYTES..].get(..header.length as usize) else {
            return Ok(None);
        };
        if crc32fast::hash(body) != header.body_crc {
            return Err(FrameError::BodyChecksum);
        }
        input.advance(HEADER_BYTES);
        Ok(Some(Frame { header, body: input.split_to(header.length as usize).freeze() }))
    }
}

impl Encoder<Frame> for FrameCodec {
    type Error = FrameError;

    fn encode(&mut self, frame: Frame, output: &mut BytesMut) -> Result<(), FrameError> {
        frame.header.check(self.max_frame_bytes)?;
        if !self.preamble_written {
            output.extend_from_slice(&PREAMBLE);
            self.preamble_written = true;
        }
        output.extend_from_slice(&frame.header.to_bytes());
        output.extend_from_slice(&frame.body);
        Ok(())
    }
}
