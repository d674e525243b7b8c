//! Mutual TLS: only callers with the cluster's certificates connect, and one of them is revoked.

use std::error::Error;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use shardwire::{Action, Client, Code, Config, Failure, Server};

const CHAIN_LENGTH: Action<(), usize> = Action::new("chain-length");

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // A real node reads these from files.
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
    let issue = |name: &str| -> Result<Identity, rcgen::Error> {
        let key = KeyPair::generate()?;
        Ok((
            vec![CertificateParams::new([name.to_owned()])?.signed_by(&key, &authority)?.into()],
            key.into(),
        ))
    };
    let (own, trusted, revoked) = (issue("127.0.0.1")?, issue("node-2")?, issue("node-3")?);
    let mut roots = RootCertStore::empty();
    roots.add(authority.der().clone())?;
    let roots = Arc::new(roots);

    #[allow(deprecated, reason = "ring builds fast; for post-quantum key exchange, use aws_lc_rs")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
    let tls = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let tls = tls.with_client_cert_verifier(verifier).with_single_cert(own.0, own.1)?;
    let revoked_chain = revoked.0.clone();
    let server = Server::builder(Config::default())
        .tls(Arc::new(tls))
        .admit(move |peer| match peer.certificates() == revoked_chain {
            true => Err(Failure::permanent(Code::DENIED, "this certificate is revoked")),
            false => Ok(()),
        })
        .handle(CHAIN_LENGTH, async |(), call| Ok(call.peer().certificates().len()))
        .build()?;
    let address = server.listen("127.0.0.1:0").await?.to_string();

    for (identity, expected) in
        [(Some(trusted), Ok(1)), (Some(revoked), Err(Code::DENIED)), (None, Err(Code::DENIED))]
    {
        let tls = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?;
        let tls = tls.with_root_certificates(roots.clone());
        let tls = match identity {
            Some((chain, key)) => tls.with_client_auth_cert(chain, key)?,
            None => tls.with_no_client_auth(),
        };
        let client = Client::builder(Config::default()).tls(Arc::new(tls), None).build()?;
        let reply = client.remote(&address).call(CHAIN_LENGTH, ()).await;
        println!("{}", reply.as_ref().map_or_else(Failure::to_string, |_| "admitted".to_owned()));
        assert_eq!(reply.map(|length| *length).map_err(|failure| failure.code()), expected);
    }
    Ok(())
}
