//! A rolling upgrade of the application's own version: a request gains a field, and no call fails.

use std::error::Error;
use std::time::Duration;

use shardwire::wire::AppVersion;
use shardwire::{Client, Code, Config, Server};

mod old {
    shardwire::message! {
        pub struct List { pub prefix: String }
    }
    pub const LIST: shardwire::Action<List, Vec<String>> = shardwire::Action::new("list");
}

mod new {
    pub const LIMITS: super::AppVersion = super::AppVersion::new(2);
    shardwire::message! {
        pub struct List {
            pub prefix: String,
            #[since(LIMITS)]
            pub limit: Option<usize>,
        }
    }
    pub const LIST: shardwire::Action<List, Vec<String>> = shardwire::Action::new("list");
}

fn list(prefix: &str, limit: usize) -> Vec<String> {
    let trees = ["ash", "aspen", "birch"].into_iter().filter(|tree| tree.starts_with(prefix));
    trees.take(limit).map(String::from).collect()
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let new_config = || Config::default().app_versions(AppVersion::FIRST..=new::LIMITS);
    let (old_client, new_client) = (Client::new(Config::default())?, Client::new(new_config())?);
    let mut nodes = Vec::new();
    for _ in 0..2 {
        let server = Server::builder(Config::default())
            .handle(old::LIST, async |request, _| Ok(list(&request.prefix, usize::MAX)))
            .build()?;
        nodes.push((server.listen("127.0.0.1:0").await?.to_string(), server));
    }

    for (address, old_server) in nodes {
        let (from_old, from_new) = (old_client.remote(&address), new_client.remote(&address));
        let ask = |limit| from_new.call(new::LIST, new::List { prefix: "as".into(), limit });
        assert_eq!(ask(None).await?.len(), 2);
        // The old node would ignore the limit, so the request is not sent at all.
        assert_eq!(ask(Some(1)).await.unwrap_err().code(), Code::UNSUPPORTED);

        assert!(old_server.drain(Duration::from_secs(30)).await);
        let new_server = Server::builder(new_config())
            .handle(new::LIST, async |request, _| {
                Ok(list(&request.prefix, request.limit.unwrap_or(usize::MAX)))
            })
            .build()?;
        new_server.listen(&address).await?;

        assert_eq!(ask(Some(1)).await?.len(), 1);
        assert_eq!(from_old.call(old::LIST, old::List { prefix: "as".into() }).await?.len(), 2);
        println!("{address} now speaks {}", from_new.connect().await?.versions());
    }
    Ok(())
}
