//! Frames: what a connection carries after its preamble. `spec/frames.md` has the layout.
//!
//! Nodes never touch these. [`FrameCodec`] is for relays, test peers and other tools that work on
//! frames. The transport itself shares the header code but does not use the codec, because it
//! reserves memory between a header and its body.
//!
//! The codec leaves a compressed frame's body as it is.
//!
//! The codec refuses kinds and flags that this release does not know. A relay that may stand
//! between newer nodes must pass the bytes on, and decode a copy.

mod bodies;
mod codec;
pub(crate) mod compressed;
mod error;
mod header;
mod stranger;

pub(crate) use self::bodies::{
    Goodbye, Greeting, Hello, Name, Offers, RequestHead, StreamTerms, UploadTerms, decode_control,
};
pub use self::codec::{Frame, FrameCodec};
pub(crate) use self::compressed::{Codec, Codecs, MAX_PART_BYTES};
pub use self::error::FrameError;
pub use self::header::{Flags, Kind};
pub(crate) use self::header::{HEADER_BYTES, Header, MAX_CONTROL_BYTES};
pub use self::stranger::Stranger;

/// What each side sends first. No text protocol starts with its first byte, and the line end makes
/// a line-based server answer at once instead of waiting.
pub const PREAMBLE: [u8; 8] = *b"\x89SWIRE\r\n";

/// Checks the next bytes of a preamble of which `seen` have come, and returns how many belong to it.
pub(crate) fn check_preamble(seen: usize, input: &[u8]) -> Result<usize, FrameError> {
    let step = input.len().min(PREAMBLE.len() - seen);
    if input[..step] == PREAMBLE[seen..seen + step] {
        return Ok(step);
    }
    Err(FrameError::Stranger(if seen == 0 { Stranger::guess(input) } else { Stranger::Unknown }))
}
