//! TLS, with certificates that are right, wrong and missing.

#![allow(deprecated, reason = "any provider will do, and ring builds fastest")]

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::crypto::ring::default_provider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use shardwire::{Action, Bytes, Client, Code, Config, Failure, ServerBuilder};

use crate::support::*;

const WHO: Action<(), Bytes> = Action::new("who");

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self, name: &str) -> Identity {
        let key = KeyPair::generate().unwrap();
        let certificate =
            CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &self.0).unwrap();
        (vec![certificate.into()], key.into())
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        roots.into()
    }

    fn server(&self, name: &str) -> ServerBuilder {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(self.roots(), default_provider().into());
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions();
        let (chain, key) = self.issue(name);
        let config = config
            .unwrap()
            .with_client_cert_verifier(verifier.build().unwrap())
            .with_single_cert(chain, key);
        let who = |(), call: shardwire::CallContext| async move {
            Ok(call.peer().certificates()[0].to_vec().into())
        };
        service(Config::default()).handle(WHO, who).tls(config.unwrap().into())
    }

    fn client(&self, identity: Option<Identity>) -> Client {
        Client::builder(Config::default()).tls(self.client_config(identity), None).build().unwrap()
    }

    fn client_config(&self, identity: Option<Identity>) -> Arc<ClientConfig> {
        let config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions();
        let config = config.unwrap().with_root_certificates(self.roots());
        let config = match identity {
            Some((chain, key)) => config.with_client_auth_cert(chain, key).unwrap(),
            None => config.with_no_client_auth(),
        };
        config.into()
    }
}

async fn join(server: ServerBuilder, client: Client) -> Link {
    let plain = Link::tcp(server, Config::default()).await;
    Link { node: client.remote(plain.node.address()), client, ..plain }
}

async fn refusal(server: ServerBuilder, client: Client) -> Failure {
    let link = join(server, client).await;
    let failure = link.node.call(BYTES, 1).await.unwrap_err();
    assert!(failure.never_ran());
    assert_eq!(link.server.stats().calls_total, 0);
    link.finish().await;
    failure
}

#[tokio::test]
async fn mutual_tls_carries_large_messages_and_shows_the_handler_the_certificate() {
    let authority = Authority::new();
    let identity = authority.issue("caller");
    let certificate = identity.0[0].to_vec();
    let link = join(authority.server("127.0.0.1"), authority.client(Some(identity))).await;
    assert_eq!(*link.node.call(WHO, ()).await.unwrap(), certificate);
    assert_eq!(*link.node.call(ECHO, bytes(9 * MIB)).await.unwrap(), bytes(9 * MIB));
    assert_eq!(*link.node.stream(CHUNKS, vec![MIB; 9]).await.unwrap().reply().await.unwrap(), 9);
    link.finish().await;
}

#[tokio::test]
async fn a_wrong_or_missing_certificate_is_refused_with_the_reason() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let cases = [
        (ours.server("127.0.0.1"), ours.client(None)),
        (ours.server("127.0.0.1"), ours.client(Some(theirs.issue("caller")))),
        (theirs.server("127.0.0.1"), ours.client(Some(theirs.issue("caller")))),
        (ours.server("another.example"), ours.client(Some(ours.issue("caller")))),
    ];
    for (server, client) in cases {
        let failure = refusal(server, client).await;
        assert_eq!(failure.code(), Code::DENIED, "{failure:?}");
        assert!(failure.message().contains("certificate"), "{failure:?}");
    }
}

#[tokio::test]
async fn tls_at_one_end_only_is_named_as_the_cause() {
    let authority = Authority::new();
    let plain_client =
        refusal(authority.server("127.0.0.1"), Client::new(Config::default()).unwrap()).await;
    assert!(plain_client.message().contains("seems to speak TLS"), "{plain_client}");
    let plain_server = refusal(service(Config::default()), authority.client(None)).await;
    assert!(plain_server.message().contains("both ends have TLS on"), "{plain_server}");
}

#[tokio::test(start_paused = true)]
async fn a_record_that_is_damaged_on_an_open_connection_is_a_temporary_failure() {
    let authority = Authority::new();
    let tls = authority.client_config(Some(authority.issue("caller")));
    // Its type, its version, and its contents.
    for (offset, is_to_server) in [0, 1, 20].into_iter().flat_map(|at| [(at, true), (at, false)]) {
        let link = Link::simulated(authority.server("server"), Config::default());
        let client = link.network.node("client").client(Config::default()).tls(tls.clone(), None);
        let node = client.build().unwrap().remote("server");
        node.call(BYTES, 1).await.unwrap();
        if is_to_server { link.to_server() } else { link.to_client() }.corrupt_after(offset, 6);
        let failure = node.call(BYTES, 1).await.unwrap_err();
        assert_eq!((failure.code(), failure.is_temporary()), (Code::CONNECTION_LOST, true));
        node.call(BYTES, 1).await.unwrap();
    }
}
