//! One certificate for both ends of a case, which get it through their environment.

#![allow(deprecated, reason = "any provider will do, and ring builds fastest")]

use std::env;
use std::sync::Arc;

use rustls::crypto::ring::default_provider;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

pub const NAME: &str = "127.0.0.1";

pub fn environment() -> [(&'static str, String); 2] {
    let issued = rcgen::generate_simple_self_signed([NAME.to_owned()]).unwrap();
    [
        ("CERTIFICATE", hex::encode(issued.cert.der())),
        ("KEY", hex::encode(issued.signing_key.serialize_der())),
    ]
}

pub fn server() -> Arc<ServerConfig> {
    let config = ServerConfig::builder_with_provider(default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let key = read("KEY").try_into().unwrap();
    config.with_single_cert(vec![read("CERTIFICATE").into()], key).unwrap().into()
}

pub fn client() -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(read("CERTIFICATE").into()).unwrap();
    let config = ClientConfig::builder_with_provider(default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap();
    config.with_root_certificates(roots).with_no_client_auth().into()
}

fn read(name: &str) -> Vec<u8> {
    hex::decode(env::var(name).unwrap()).unwrap()
}
