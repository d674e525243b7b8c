//! What the application has given a server: its routes and its hooks.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures_util::future::BoxFuture;
use tokio_util::task::TaskTracker;

use super::context::CallContext;
use super::extras::Estimates;
use super::interceptor::Interceptor;
use super::route::Routes;
use crate::breaker::Breaker;
use crate::connection::{ActionTerms, Actions, Priorities};
use crate::failure::Failure;
use crate::rpc::Peer;
use crate::rpc::observers::Observers;

type Admit = Box<dyn Fn(&Peer) -> Result<(), Failure> + Send + Sync>;
type ChooseBudget = Box<dyn Fn(&CallContext) -> Option<Breaker> + Send + Sync>;
type Hook = Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>;

#[derive(Default)]
pub(super) struct Setup {
    pub routes: Routes,
    pub has_priorities: bool,
    pub priorities: Priorities,
    /// For the names under all prefixes.
    pub estimates: Arc<Estimates>,
    pub interceptors: Vec<Interceptor>,
    pub observers: Observers,
    /// The handlers that may outlive their connections: those that run to their end, or block.
    pub running_to_end: TaskTracker,
    pub has_begun_to_drain: Arc<AtomicBool>,
    #[cfg(feature = "schema")]
    pub description: Arc<std::sync::OnceLock<Arc<crate::schema::Description>>>,
    pub admit: Option<Admit>,
    pub choose_budget: Option<ChooseBudget>,
    pub before_drain: Vec<Hook>,
    #[cfg(feature = "tls")]
    pub tls: Option<Arc<crate::rpc::tls::ServerConfig>>,
}

impl Setup {
    pub(super) fn has_tls(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }
}

impl Actions for Setup {
    fn terms_of(&self, name: &[u8]) -> Option<ActionTerms> {
        let mut action = self.routes.serving(name)?.action;
        action.priority = self.priorities.of(name).unwrap_or(action.priority);
        let (admission, priority) = (action.admission(), action.priority);
        Some(ActionTerms { name: action.name, admission, priority })
    }

    fn has_priorities(&self) -> bool {
        self.has_priorities
    }

    fn moves_charges(&self) -> bool {
        self.choose_budget.is_some()
    }

    fn is_observed(&self) -> bool {
        !self.observers.is_empty()
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.routes.iter().map(|route| route.action.name)).finish()
    }
}
