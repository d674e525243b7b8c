//! Why bytes are not a frame. Each of these ends its connection.

use std::io;

use super::{Kind, Stranger};
use crate::failure::{Code, Failure};

/// Bytes that are not a valid frame, or a stream that failed under the codec.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// The stream does not begin with the preamble.
    #[error("the peer is not a shardwire node: it seems to speak {0}; {advice}", advice = .0.advice())]
    Stranger(Stranger),
    /// A header does not match its checksum.
    #[error("a frame header failed its checksum; if this recurs, check the network and the memory")]
    HeaderChecksum,
    /// A body does not match its checksum.
    #[error("a frame body failed its checksum; if this recurs, check the network and the memory")]
    BodyChecksum,
    /// No version has a frame of this kind.
    #[error("frame kind {0} is unknown")]
    UnknownKind(u8),
    /// A frame breaks a rule of its kind.
    #[error("a {kind} frame {rule}")]
    #[non_exhaustive]
    Malformed {
        /// The frame's kind.
        kind: Kind,
        /// What is wrong with it.
        rule: &'static str,
    },
    /// A body is longer than the receiver allows.
    #[error("a frame of {length} bytes is over the limit of {limit}")]
    #[non_exhaustive]
    TooLong {
        /// The body's length.
        length: usize,
        /// The limit.
        limit: usize,
    },
    /// The stream failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<FrameError> for Failure {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::Stranger(stranger) => {
                Self::permanent(Code::INCOMPATIBLE, error).with_detail("stranger", stranger)
            }
            FrameError::HeaderChecksum | FrameError::BodyChecksum => {
                Self::temporary(Code::CORRUPT, error)
            }
            FrameError::Io(_) => Self::temporary(Code::CONNECTION_LOST, error),
            _ => Self::permanent(Code::PROTOCOL, error),
        }
    }
}
