//! What a node says in its HELLO, and what two HELLOs agree on.

use std::ops::RangeInclusive;

use super::{Config, violation};
use crate::failure::{Code, Failure};
use crate::frame::{Codecs, Greeting, Hello, MAX_CONTROL_BYTES, Offers};
use crate::role::Role;
use crate::wire::{AppVersion, Version, Versions};

/// The terms of an open connection.
#[derive(Clone, Debug)]
pub struct ConnectionTerms {
    pub versions: Versions,
    pub peer_node: String,
    /// The limits on what this side sends.
    pub max_frame_bytes: usize,
    pub max_message_bytes: usize,
    pub max_unfinished: usize,
    /// The codecs that both sides have.
    pub(crate) codecs: Codecs,
}

pub(super) fn greeting(config: &Config) -> Greeting {
    let codecs = if config.max_version >= Version::UPLOADS { Codecs::BUILT.0 } else { 0 };
    Greeting { hello: hello(config), offers: Offers { codecs } }
}

fn hello(config: &Config) -> Hello {
    let narrow = |value: usize| u32::try_from(value).unwrap_or(u32::MAX);
    Hello {
        min_version: config.min_version.get(),
        max_version: config.max_version.get(),
        min_app_version: config.app_versions.start().get(),
        max_app_version: config.app_versions.end().get(),
        cluster: config.cluster.clone(),
        node: config.node.clone(),
        max_frame_bytes: narrow(config.max_frame_bytes),
        max_message_bytes: narrow(config.max_message_bytes),
        max_unfinished: narrow(config.max_unfinished),
    }
}

pub(super) fn agree(
    config: &Config,
    peer: &Greeting,
    role: Role,
) -> Result<ConnectionTerms, Failure> {
    let (own, Greeting { hello: peer, offers }) = (hello(config), peer);
    let versions = match role {
        Role::Caller => negotiate(&own, peer),
        Role::Listener => negotiate(peer, &own),
    }?;
    if (peer.max_frame_bytes as usize) < MAX_CONTROL_BYTES || peer.max_unfinished == 0 {
        return Err(violation("its HELLO sets limits that leave no way to send"));
    }
    let has_codecs = versions.transport() >= Version::UPLOADS;
    Ok(ConnectionTerms {
        codecs: Codecs(if has_codecs { offers.codecs & Codecs::BUILT.0 } else { 0 }),
        versions,
        peer_node: peer.node.clone(),
        max_frame_bytes: own.max_frame_bytes.min(peer.max_frame_bytes) as usize,
        max_message_bytes: peer.max_message_bytes as usize,
        max_unfinished: own.max_unfinished.min(peer.max_unfinished) as usize,
    })
}

/// The highest versions that both speak. A refusal reads the same from either side.
pub(crate) fn negotiate(caller: &Hello, listener: &Hello) -> Result<Versions, Failure> {
    if caller.cluster != listener.cluster {
        return Err(Failure::permanent(
            Code::INCOMPATIBLE,
            format_args!(
                "the caller is of cluster {:?} and the listener of cluster {:?}; check the address \
                 and both names",
                caller.cluster, listener.cluster
            ),
        ));
    }
    let transport = |hello: &Hello| hello.min_version..=hello.max_version;
    let application = |hello: &Hello| hello.min_app_version..=hello.max_app_version;
    let transport = highest("transport", transport(caller), transport(listener))?;
    let application = highest("application", application(caller), application(listener))?;
    let transport = Version::new(transport).ok_or_else(|| {
        let reason = format_args!("transport version {transport} is not known to this release");
        Failure::permanent(Code::INCOMPATIBLE, reason)
    })?;
    Ok(Versions::new(transport, AppVersion::new(application)))
}

fn highest(
    what: &str,
    caller: RangeInclusive<u32>,
    listener: RangeInclusive<u32>,
) -> Result<u32, Failure> {
    let highest = *caller.end().min(listener.end());
    if caller.contains(&highest) && listener.contains(&highest) {
        return Ok(highest);
    }
    Err(Failure::permanent(
        Code::INCOMPATIBLE,
        format_args!(
            "the caller speaks {what} versions {} to {} and the listener {} to {}; upgrade the \
             older node, or lift its pin",
            caller.start(),
            caller.end(),
            listener.start(),
            listener.end()
        ),
    ))
}
