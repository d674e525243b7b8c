//! TLS under a connection, with the configuration that the user brings.

use std::io;
use std::sync::Arc;

use tokio::io::AsyncReadExt;
pub(super) use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{AlertDescription, Error};
pub(super) use tokio_rustls::rustls::{ClientConfig, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::io::{Io, lost};
use crate::connection::Close;
use crate::failure::{Code, Failure};
use crate::frame::{FrameError, PREAMBLE, Stranger};

/// Part of [`TLS_SESSION_BYTES`](super::TLS_SESSION_BYTES).
const SEND_BUFFER_BYTES: usize = 32 << 10;

pub(super) struct Connector {
    pub config: Arc<ClientConfig>,
    pub server_name: Option<ServerName<'static>>,
}

impl Connector {
    pub(super) async fn connect(
        &self,
        address: &str,
        io: Box<dyn Io>,
    ) -> Result<Box<dyn Io>, Failure> {
        let name = self.server_name.clone().map_or_else(|| host_of(address), Ok)?;
        let connecting =
            TlsConnector::from(self.config.clone()).connect_with(name, io, |session| {
                session.set_buffer_limit(Some(SEND_BUFFER_BYTES))
            });
        Ok(Box::new(connecting.await.map_err(handshake_failed)?))
    }
}

/// Returns the session, and the peer's certificates.
pub(super) async fn accept(
    config: Arc<ServerConfig>,
    mut io: Box<dyn Io>,
) -> Result<(Box<dyn Io>, Vec<CertificateDer<'static>>), Close> {
    // The first bytes say what a stranger is, which rustls would not.
    let mut first = [0; 16];
    let length = io.read(&mut first).await.map_err(lost)?;
    let mut first = &first[..length];
    match Stranger::guess(first) {
        _ if first.is_empty() => return Err(lost("the peer closed it").into()),
        Stranger::Tls => {}
        // rustls answers this with an alert, from which that node learns what is wrong.
        _ if first[0] == PREAMBLE[0] => {}
        stranger => return Err(FrameError::Stranger(stranger).into()),
    }
    let mut replayed = Ok(0);
    let accepting = TlsAcceptor::from(config).accept_with(io, |session| {
        session.set_buffer_limit(Some(SEND_BUFFER_BYTES));
        replayed = session.read_tls(&mut first);
    });
    replayed.map_err(handshake_failed)?;
    let stream = accepting.await.map_err(handshake_failed)?;
    let certificates = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
    Ok((Box::new(stream), certificates))
}

/// A refusal of this side's certificate, which under TLS 1.3 comes with the first read. Ask this
/// only until the peer's HELLO has come: a later alert is about a damaged record.
pub(super) fn refusal(error: &io::Error) -> Option<Failure> {
    let alert = cause(error).filter(|cause| matches!(cause, Error::AlertReceived(_)))?;
    (!is_damage(alert)).then(|| denied(alert))
}

fn handshake_failed(error: io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::InvalidData if !cause(&error).is_some_and(is_damage) => denied(error),
        _ => lost(format_args!("{error}, in the TLS handshake; check that both ends have TLS on")),
    }
}

fn cause(error: &io::Error) -> Option<&Error> {
    error.get_ref()?.downcast_ref()
}

/// Whether a record changed on its way, in either direction.
fn is_damage(error: &Error) -> bool {
    matches!(error, Error::DecryptError | Error::AlertReceived(AlertDescription::BadRecordMac))
}

fn denied(error: impl std::fmt::Display) -> Failure {
    let message = format_args!(
        "the TLS handshake failed: {error}; check that both ends have TLS on, and their certificates"
    );
    Failure::permanent(Code::DENIED, message)
}

fn host_of(address: &str) -> Result<ServerName<'static>, Failure> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).ok();
    name.filter(|_| !address.starts_with("unix:")).ok_or_else(|| {
        let message = "the address has no host to check the certificate against; set a server name";
        Failure::permanent(Code::INVALID_REQUEST, message)
    })
}
