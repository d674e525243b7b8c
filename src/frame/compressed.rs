//! The body of a compressed frame, and the codecs that make it.
//!
//! ```text
//!   | part: u32 | plain: u32 | `plain` bytes as they are | the rest of the part, compressed |
//! ```
//!
//! Each frame is compressed by itself, with a context that is made for it and then dropped. So
//! nothing of one message can show in another, and an idle connection holds nothing.

use byteorder::{BigEndian, ByteOrder};

use super::{Flags, FrameError, Header};

/// The most of a message that one compressed frame may hold, which takes about a millisecond.
pub(crate) const MAX_PART_BYTES: usize = 256 << 10;

/// The length of the two numbers with which the body begins, and where the second of them is.
pub(super) const PREFIX_BYTES: usize = 8;
const PLAIN_LENGTH_AT: usize = 4;

/// A frame is sent compressed only if that saves one part in this many. Less is not worth the time
/// that its receiver takes to inflate it.
const PARTS_FOR_LEAST_SAVING: usize = 5;

/// zstd's quickest ordinary level. Higher ones cost more time than a link is likely to save.
#[cfg(feature = "zstd")]
const ZSTD_LEVEL: i32 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Codec {
    Lz4,
    Zstd,
}

/// A set of codecs, as a HELLO gives it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Codecs(pub u32);

impl Codecs {
    /// Those that this build has.
    pub(crate) const BUILT: Self =
        Self(cfg!(feature = "lz4") as u32 | (cfg!(feature = "zstd") as u32) << 1);

    pub(crate) fn has(self, codec: Codec) -> bool {
        self.0 & 1 << codec as u32 != 0
    }
}

impl Codec {
    pub(crate) fn of(flags: Flags) -> Option<Self> {
        [Self::Lz4, Self::Zstd].into_iter().find(|codec| flags.contains(codec.flag()))
    }

    pub(crate) fn flag(self) -> Flags {
        match self {
            Self::Lz4 => Flags::LZ4,
            Self::Zstd => Flags::ZSTD,
        }
    }

    /// The name of its feature.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        }
    }

    /// The most that its context takes to compress so many bytes.
    pub(crate) fn compressor_bytes(self, bytes: usize) -> usize {
        match self {
            Self::Lz4 => 16 << 10,
            Self::Zstd => (192 << 10) + 4 * bytes.min(128 << 10),
        }
    }

    pub(crate) fn decompressor_bytes(self) -> usize {
        match self {
            Self::Lz4 => 0,
            Self::Zstd => 160 << 10,
        }
    }

    /// Makes the body for a `part` of a message, of which the first `plain_bytes` stay as they are.
    /// Returns `None` unless that saves a fifth of the others.
    pub(crate) fn compress(self, part: &[u8], plain_bytes: usize) -> Option<Vec<u8>> {
        let (plain, rest) = part.split_at(plain_bytes);
        let start = PREFIX_BYTES + plain.len();
        // Either codec may need a little more than its input before it knows that it is no use.
        let mut body = vec![0; start + rest.len() + rest.len() / 8 + 64];
        BigEndian::write_u32(&mut body, part.len() as u32);
        BigEndian::write_u32(&mut body[PLAIN_LENGTH_AT..], plain.len() as u32);
        body[PREFIX_BYTES..start].copy_from_slice(plain);
        let length = self.compress_block(rest, &mut body[start..])?;
        body.truncate(start + length);
        (PREFIX_BYTES + length <= rest.len() - rest.len() / PARTS_FOR_LEAST_SAVING).then(|| {
            body.shrink_to_fit();
            body
        })
    }

    /// Appends the part that a frame holds to `message`. That grows by the length which the frame
    /// declares and by no more, whatever the body would inflate to.
    pub(crate) fn inflate(
        self,
        header: Header,
        body: &[u8],
        message: &mut Vec<u8>,
    ) -> Result<(), FrameError> {
        let malformed = |rule| FrameError::Malformed { kind: header.kind, rule };
        let (part_bytes, plain, compressed) =
            split(header, body).ok_or(malformed("declares lengths that it cannot have"))?;
        let end = message.len() + part_bytes;
        message.extend_from_slice(plain);
        let start = message.len();
        message.resize(end, 0);
        match self.inflate_block(compressed, &mut message[start..]) {
            Some(length) if length == end - start => Ok(()),
            _ => Err(malformed("does not inflate to the length that it declares")),
        }
    }

    #[cfg_attr(not(any(feature = "lz4", feature = "zstd")), expect(unused_variables))]
    fn compress_block(self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        match self {
            #[cfg(feature = "lz4")]
            Self::Lz4 => lz4_flex::block::compress_into(input, output).ok(),
            #[cfg(feature = "zstd")]
            Self::Zstd => zstd::zstd_safe::compress(output, input, ZSTD_LEVEL).ok(),
            #[cfg(not(all(feature = "lz4", feature = "zstd")))]
            _ => None,
        }
    }

    #[cfg_attr(not(any(feature = "lz4", feature = "zstd")), expect(unused_variables))]
    fn inflate_block(self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        match self {
            #[cfg(feature = "lz4")]
            Self::Lz4 => lz4_flex::block::decompress_into(input, output).ok(),
            // In one pass zstd allocates no window, whatever size the data asks for.
            #[cfg(feature = "zstd")]
            Self::Zstd => zstd::zstd_safe::decompress(output, input).ok(),
            #[cfg(not(all(feature = "lz4", feature = "zstd")))]
            _ => None,
        }
    }
}

/// The length of the part that a compressed frame holds, its plain bytes, and its compressed ones.
pub(crate) fn split(header: Header, body: &[u8]) -> Option<(usize, &[u8], &[u8])> {
    let (prefix, rest) = body.split_at_checked(PREFIX_BYTES)?;
    let part_bytes = BigEndian::read_u32(prefix) as usize;
    let (plain, compressed) =
        rest.split_at_checked(BigEndian::read_u32(&prefix[PLAIN_LENGTH_AT..]) as usize)?;
    let is_possible =
        body.len() < part_bytes && part_bytes <= header.message_bytes().min(MAX_PART_BYTES);
    is_possible.then_some((part_bytes, plain, compressed))
}

/// What can be read without inflating, of a frame whose body begins with `start`.
pub(crate) fn plain_start(header: Header, start: &[u8]) -> &[u8] {
    match (Codec::of(header.flags), start.split_at_checked(PREFIX_BYTES)) {
        (None, _) => start,
        (Some(_), Some((prefix, rest))) => {
            &rest[..rest.len().min(BigEndian::read_u32(&prefix[PLAIN_LENGTH_AT..]) as usize)]
        }
        (Some(_), None) => &[],
    }
}

#[cfg(all(test, feature = "zstd"))]
mod tests {
    use zstd::zstd_safe::{CCtx, DCtx};

    use super::*;

    #[test]
    fn a_zstd_context_takes_no_more_than_is_charged_for_it() {
        for bytes in (10..=18).flat_map(|power| [1 << power, (1 << (power - 1)) + 1]) {
            let (mut context, mut output) = (CCtx::create(), vec![0; 1000]);
            context.compress(&mut output[..], &vec![0; bytes], ZSTD_LEVEL).unwrap();
            let (taken, charged) = (context.sizeof(), Codec::Zstd.compressor_bytes(bytes));
            assert!(taken <= charged, "{taken} against {charged}, for {bytes}");
        }
        assert!(DCtx::create().sizeof() <= Codec::Zstd.decompressor_bytes());
    }
}
