//! Which frames are compressed, and with what.

use crate::frame::{Codec, Codecs};

/// LZ4 compresses at about this rate, so it gains nothing on a link that is quicker.
const AUTO_LZ4_BYTES_PER_SECOND: f64 = 320e6;

/// zstd keeps a link of this rate full with time to spare, and shrinks data more.
const AUTO_ZSTD_BYTES_PER_SECOND: f64 = 40e6;

/// Whether a call's messages are compressed, in both directions. The caller chooses.
///
/// Both nodes need the codec's feature and [`Version::UPLOADS`](crate::wire::Version::UPLOADS).
/// Naming a codec that this build lacks is an error. With a peer that lacks either, messages go as
/// they are. So do small ones, and data that shrinks
/// by less than a fifth. Budgets, credit and limits count what a message inflates to.
///
/// Compressing a secret in one message with a stranger's text can leak it through the length,
/// even under TLS. Headers are never compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// Nothing is compressed.
    #[default]
    Off,
    /// Each node compresses while its writes wait for the link: with LZ4 below 320 MB/s, and with
    /// zstd below 40 MB/s. It needs at least one of their features.
    Auto,
    /// LZ4, which is quick. It needs the feature `lz4`.
    Lz4,
    /// zstd at level 1, which shrinks data more. It needs the feature `zstd`.
    Zstd,
}

impl Compression {
    /// Each is at the index of its number on the wire.
    const ALL: [Self; 4] = [Self::Off, Self::Auto, Self::Lz4, Self::Zstd];

    pub(super) fn from_number(number: u32) -> Self {
        Self::ALL.get(number as usize).copied().unwrap_or_default()
    }

    pub(super) fn number(self) -> u32 {
        self as u32
    }

    /// Fails, with what to do, if this build lacks the codec that is named, or has none to choose from.
    pub(super) fn check_built(self) -> Result<(), String> {
        if self == Self::Auto && Codecs::BUILT.0 == 0 {
            return Err(
                "compression needs shardwire's feature \"lz4\" or \"zstd\"; turn one on".into()
            );
        }
        let missing = self.named_codec().filter(|&codec| !Codecs::BUILT.has(codec));
        missing.map_or(Ok(()), |codec| {
            let name = codec.name();
            Err(format!("compression with {name} needs shardwire's feature \"{name}\"; turn it on"))
        })
    }

    fn named_codec(self) -> Option<Codec> {
        match self {
            Self::Off | Self::Auto => None,
            Self::Lz4 => Some(Codec::Lz4),
            Self::Zstd => Some(Codec::Zstd),
        }
    }
}

/// The compression that a call has asked for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallCompression {
    compression: Compression,
    /// Calls of one action have data of one kind, so they learn together whether it shrinks.
    pub lane: u8,
}

impl CallCompression {
    pub(super) fn new(compression: Compression, action: &[u8]) -> Self {
        let lane = if compression == Compression::Off { 0 } else { crc32fast::hash(action) as u8 };
        Self { compression, lane }
    }

    pub(super) fn is_off(self) -> bool {
        self.compression == Compression::Off
    }
}

/// The codecs that a connection's calls can use at the link's present pace.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct AvailableCodecs {
    agreed: Codecs,
    for_auto: Option<Codec>,
}

impl AvailableCodecs {
    /// `bytes_per_second` is how quickly the link takes what is written.
    pub(super) fn new(agreed: Codecs, bytes_per_second: f64) -> Self {
        let in_order: &[Codec] = match bytes_per_second {
            ..AUTO_ZSTD_BYTES_PER_SECOND => &[Codec::Zstd, Codec::Lz4],
            ..AUTO_LZ4_BYTES_PER_SECOND => &[Codec::Lz4],
            _ => &[],
        };
        Self { agreed, for_auto: in_order.iter().copied().find(|&codec| agreed.has(codec)) }
    }

    #[inline]
    pub(super) fn codec_for(self, wanted: CallCompression) -> Option<Codec> {
        match wanted.compression {
            Compression::Auto => self.for_auto,
            named => named.named_codec().filter(|&codec| self.agreed.has(codec)),
        }
    }
}
