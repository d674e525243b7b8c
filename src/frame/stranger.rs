//! Says what a peer that is not shardwire seems to be, from its first bytes.

use std::fmt;

/// What a peer that did not send the preamble seems to speak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Stranger {
    /// HTTP/1.
    Http,
    /// HTTP/2, which includes gRPC.
    Http2,
    /// TLS.
    Tls,
    /// SSH.
    Ssh,
    /// None of the others.
    Unknown,
}

impl Stranger {
    pub(crate) fn guess(first: &[u8]) -> Self {
        // An old server answers what it cannot parse with a bare HTML page.
        const HTTP: &str = "HTTP/ GET POST PUT HEAD DELETE OPTIONS PATCH CONNECT TRACE <!DOC <html";
        let begins =
            |word: &str| first.starts_with(word.as_bytes()) || word.as_bytes().starts_with(first);
        match first {
            // A handshake record, or an alert.
            [0x15 | 0x16] | [0x15 | 0x16, 3, ..] => Self::Tls,
            // A server's SETTINGS or GOAWAY frame.
            [0, 0, _, 4 | 7, ..] => Self::Http2,
            _ if HTTP.split(' ').any(begins) => Self::Http,
            _ if begins("PRI * HTTP/2") => Self::Http2,
            _ if begins("SSH-") => Self::Ssh,
            _ => Self::Unknown,
        }
    }

    pub(crate) fn advice(self) -> &'static str {
        match self {
            Self::Tls => "turn TLS on at both ends or at neither",
            _ => "check the address and the port",
        }
    }
}

impl fmt::Display for Stranger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Http => "HTTP",
            Self::Http2 => "HTTP/2",
            Self::Tls => "TLS",
            Self::Ssh => "SSH",
            Self::Unknown => "an unknown protocol",
        })
    }
}
