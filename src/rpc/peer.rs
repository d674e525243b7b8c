//! Who is at the other end of a connection.

use crate::wire::Versions;

/// The node at the other end of a connection.
#[derive(Clone, Debug)]
pub struct Peer {
    address: String,
    node: String,
    versions: Versions,
    #[cfg(feature = "tls")]
    certificates: Vec<crate::rpc::tls::CertificateDer<'static>>,
}

impl Peer {
    /// Where the connection goes to or comes from.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The name that the peer gave itself. Nothing vouches for it.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// The versions that the connection uses.
    pub fn versions(&self) -> Versions {
        self.versions
    }

    /// The chain that a caller presented and rustls verified, its own certificate first. It is
    /// empty without mutual TLS, and for a node that this one dialled.
    #[cfg(feature = "tls")]
    pub fn certificates(&self) -> &[crate::rpc::tls::CertificateDer<'static>] {
        &self.certificates
    }

    #[cfg(feature = "tls")]
    pub(super) fn with_certificates(
        self,
        certificates: Vec<crate::rpc::tls::CertificateDer<'static>>,
    ) -> Self {
        Self { certificates, ..self }
    }

    pub(super) fn new(address: String, node: String, versions: Versions) -> Self {
        Self {
            address,
            node,
            versions,
            #[cfg(feature = "tls")]
            certificates: Vec::new(),
        }
    }
}
