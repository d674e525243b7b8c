//! What the application has given a server: its routes and its hooks.

use std::fmt;

use futures_util::future::BoxFuture;

use super::context::CallContext;
use super::route::Routes;
use crate::breaker::Breaker;
use crate::connection::{ActionTerms, Actions};
use crate::failure::Failure;
use crate::rpc::Peer;

type Admit = Box<dyn Fn(&Peer) -> Result<(), Failure> + Send + Sync>;
type ChooseBudget = Box<dyn Fn(&CallContext) -> Option<Breaker> + Send + Sync>;
type Hook = Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>;

#[derive(Default)]
pub(super) struct Setup {
    pub routes: Routes,
    pub has_priorities: bool,
    pub admit: Option<Admit>,
    pub choose_budget: Option<ChooseBudget>,
    pub before_drain: Vec<Hook>,
    #[cfg(feature = "tls")]
    pub tls: Option<std::sync::Arc<crate::rpc::tls::ServerConfig>>,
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
    fn terms_of(&self, action: &[u8]) -> Option<ActionTerms> {
        let action = self.routes.named(action)?.action;
        Some(ActionTerms { admission: action.admission(), priority: action.priority })
    }

    fn has_priorities(&self) -> bool {
        self.has_priorities
    }

    fn moves_charges(&self) -> bool {
        self.choose_budget.is_some()
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.routes.names()).finish()
    }
}
