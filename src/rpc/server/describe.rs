//! A server's description of itself, and the action that serves it.

use std::future::ready;
use std::sync::Arc;

use super::setup::Setup;
use super::{Server, ServerBuilder};
use crate::connection::Config;
use crate::rpc::Action;
use crate::schema::Description;

/// Asks a node for its description. It has one only if it
/// [chose to serve it](ServerBuilder::serve_description).
pub const DESCRIBE: Action<(), Description> = Action::new("shardwire/describe");

impl ServerBuilder {
    /// The actions that were added so far, with their messages.
    pub fn describe(&self) -> Description {
        describe(&self.config, &self.setup)
    }

    /// Answers [`DESCRIBE`], so that `shardwire describe` and `shardwire call` work on this node.
    ///
    /// That gives any caller whom the interceptors let pass the names of all actions, types and fields.
    pub fn serve_description(self) -> Self {
        let finished = self.setup.description.clone();
        self.handle(Action::<(), Arc<Description>>::new(DESCRIBE.name()), move |(), _call| {
            ready(Ok(finished.get().expect("building the server sets it").clone()))
        })
    }

    pub(super) fn finish_description(&self) {
        if self.setup.routes.named(DESCRIBE.name().as_bytes()).is_some() {
            self.setup.description.get_or_init(|| Arc::new(self.describe()));
        }
    }
}

impl Server {
    /// The server's actions, with their messages.
    pub fn describe(&self) -> Description {
        describe(&self.0.config, &self.0.setup)
    }
}

fn describe(config: &Config, setup: &Setup) -> Description {
    let transport = [config.min_version.get(), config.max_version.get()];
    let application = [config.app_versions.start().get(), config.app_versions.end().get()];
    let routes = setup.routes.iter();
    let actions = routes.map(|route| (route.action.name, route.signature, route.action.is_prefix));
    Description::new([transport, application], actions)
}
