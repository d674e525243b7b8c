//! rustls configurations from the certificate options.

use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use shardwire::{ClientBuilder, ServerBuilder};

use crate::arguments::{Transport, wrong_usage};

const MISMATCH: &str = "--tls-cert and --tls-key do not go together";

pub fn secure_server(server: ServerBuilder, options: &Transport) -> Result<ServerBuilder> {
    let Some((chain, key)) = identity(options)? else {
        if options.tls_ca.is_some() {
            wrong_usage("--tls-ca on a node needs --tls-cert and --tls-key");
        }
        return Ok(server);
    };
    let verifier = match &options.tls_ca {
        Some(path) => {
            WebPkiClientVerifier::builder_with_provider(authorities(path)?, provider()).build()?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key);
    Ok(server.tls(Arc::new(config.context(MISMATCH)?)))
}

pub fn secure_client(client: ClientBuilder, options: &Transport) -> Result<ClientBuilder> {
    let Some(path) = &options.tls_ca else {
        if options.tls_cert.is_some() {
            wrong_usage("--tls-cert on a client needs --tls-ca, to check the nodes' certificates");
        }
        return Ok(client);
    };
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(authorities(path)?);
    let config = match identity(options)? {
        Some((chain, key)) => config.with_client_auth_cert(chain, key).context(MISMATCH)?,
        None => config.with_no_client_auth(),
    };
    let name = options.tls_server_name.clone().map(ServerName::try_from).transpose();
    Ok(client.tls(Arc::new(config), name.context("--tls-server-name is not a host name")?))
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds far faster than aws-lc"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn identity(
    options: &Transport,
) -> Result<Option<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>> {
    let Some((chain, key)) = options.tls_cert.as_ref().zip(options.tls_key.as_ref()) else {
        return Ok(None);
    };
    let unreadable =
        || format!("cannot read an unencrypted private key in PEM from {}", key.display());
    let chain = certificates(chain)?;
    let pem = read_pem(key).with_context(unreadable)?;
    Ok(Some((chain, PrivateKeyDer::from_pem_slice(pem.as_bytes()).with_context(unreadable)?)))
}

fn authorities(path: &Path) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
        roots
            .add(certificate)
            .with_context(|| format!("{} has a bad certificate", path.display()))?;
    }
    Ok(Arc::new(roots))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let unreadable = || format!("cannot read certificates from {}", path.display());
    let pem = read_pem(path).with_context(unreadable)?;
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let all = all.with_context(unreadable)?;
    ensure!(
        !all.is_empty(),
        "{} has no certificate; it must be PEM, in UTF-8 and not indented",
        path.display()
    );
    Ok(all)
}

/// A byte order mark would hide the section after it, and files that were concatenated have several.
fn read_pem(path: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).replace('\u{feff}', ""))
}
