//! `shardwire describe`.

use anyhow::{Result, bail};
use shardwire::schema::Description;
use shardwire::wire::AppVersion;
use shardwire::{Client, Code, DESCRIBE, Remote};

use crate::arguments::{Describe, Target};
use crate::cluster::ASK_TIMEOUT;
use crate::{output, tls};

pub async fn run(describe: Describe) -> Result<()> {
    let client = client_for(&describe.target)?;
    let description = ask(&client.remote(&describe.target.node)).await?;
    client.close().await;
    if describe.json {
        return Ok(output::json_line(&description.to_json().parse::<serde_json::Value>()?)?);
    }
    Ok(description.to_string().split('\n').map(output::escape).try_for_each(output::line)?)
}

/// It speaks whatever application version the node does, since it goes by the node's description.
pub fn client_for(target: &Target) -> Result<Client> {
    let config =
        target.client.config().app_versions(AppVersion::new(0)..=AppVersion::new(u32::MAX));
    let headers = target.headers.clone();
    let client = Client::builder(config).intercept(move |call| {
        headers.iter().for_each(|(name, value)| call.add_header(name, value.clone()));
        Ok(())
    });
    Ok(tls::secure_client(client, &target.client.transport)?.build()?)
}

pub async fn ask(node: &Remote) -> Result<Description> {
    match node.call(DESCRIBE, ()).timeout(ASK_TIMEOUT).await {
        Ok(description) => Ok(description.into_inner()),
        Err(failure) if failure.code() == Code::UNKNOWN_ACTION => bail!(
            "{} does not serve its description; build it with `ServerBuilder::serve_description`",
            node.address()
        ),
        Err(failure) => Err(failure.into()),
    }
}
