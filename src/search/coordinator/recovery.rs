//! What a fetch does when the node that owes its next hit fails.
//!
//! | failure | remedy |
//! | --- | --- |
//! | a request that the node could never admit | ask for half as much |
//! | no room for now | ask again, for as long as the budget waits |
//! | the node cannot be reached | a copy that has not been tried in this round, or else pause and begin another |
//! | the connection was lost | pause, and ask again |
//! | any other, such as the engine's, or one of these too often | give that copy up, and go to one that has not been |
//!
//! Only shards without a context have other copies. A shard with none left is lost.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use super::nodes::NodeId;
use super::plan::FetchPlan;
use crate::failure::{Code, Failure};
use crate::search::messages::SHARD_DETAIL;

/// A budget often has room again within moments, so the first pause after a refusal is short.
const FIRST_REFUSAL_PAUSE: Duration = Duration::from_millis(2);

/// The first pause after a lost connection. Redials are few, so they start further apart.
const FIRST_REDIAL_PAUSE: Duration = Duration::from_millis(50);

/// Both kinds of pause double up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Recovery {
    /// Built on demand: seeding the jitter is not free, and most chunks arrive without a pause.
    redials: Option<ExponentialBackoff>,
    refusals: Option<ExponentialBackoff>,
    /// The nodes that could not be reached in this round, and in any.
    unreached: Vec<NodeId>,
    ever_unreached: Vec<NodeId>,
    /// The copies, as a shard and a node, that this fetch will not ask again.
    given_up: BTreeSet<(usize, NodeId)>,
}

pub(super) enum Remedy {
    /// Ask whoever owes the hit now, after this pause.
    AskAfter(Duration),
    /// The plan has changed, and the node that owes the hit has not used any of its time.
    AskWithNewTimeout,
}

impl Recovery {
    /// Resets the pauses and rounds, which count anew for each hit that the fetch has to wait for.
    pub(super) fn begin_hit(&mut self) {
        *self = Self { given_up: mem::take(&mut self.given_up), ..Self::default() };
    }

    /// Applies the table at the top of this file. An error is the coordinator's own, and ends the
    /// fetch.
    pub(super) fn handle_failure(
        &mut self,
        plan: &mut FetchPlan,
        failure: Failure,
    ) -> Result<Remedy, Failure> {
        let (query, due) = (plan.query.clone(), plan.due());
        let (node_fetch, settings) = (&mut plan.node_fetches[due], &query.settings);
        let (node, at_once) = (node_fetch.target.node, Ok(Remedy::AskAfter(Duration::ZERO)));
        let pauses = ExponentialBuilder::new().with_jitter().with_max_delay(LONGEST_PAUSE);
        let pause = match failure.code() {
            _ if failure.detail(SHARD_DETAIL).is_some() => None,
            Code::UNSUPPORTED if failure.never_ran() && !node_fetch.is_paged() => {
                node_fetch.use_older_method();
                return at_once;
            }
            Code::TOO_LARGE if failure.never_ran() && node_fetch.halve() => return at_once,
            _ if !failure.is_temporary() => None,
            // A node with a hard send budget also drops an answer that is not read for a while,
            // and this one does the same with ids.
            Code::OVER_BUDGET
                if failure.is_remote()
                    || failure.never_ran()
                    || node_fetch.is_paged()
                    || node_fetch.has_feeder =>
            {
                let pauses = pauses.with_min_delay(FIRST_REFUSAL_PAUSE).without_max_times();
                let pauses = pauses.with_total_delay(Some(settings.budget.wait()));
                self.refusals.get_or_insert_with(|| pauses.build()).next()
            }
            // A stream that trips here has had its wait in the budget's queue.
            Code::OVER_BUDGET => None,
            _ => {
                if failure.never_ran()
                    && let Some(remedy) = self.try_another_copy(plan, node)?
                {
                    return Ok(remedy);
                }
                let pauses = pauses.with_min_delay(FIRST_REDIAL_PAUSE);
                let pauses = pauses.with_max_times(settings.max_redials);
                self.redials.get_or_insert_with(|| pauses.build()).next()
            }
        };
        match pause {
            Some(pause) => Ok(Remedy::AskAfter(pause)),
            None if failure.is_own_trip() => Err(failure),
            None => self.give_up(plan, failure),
        }
    }

    /// The node that is due will not be asked again for the shards that it is blamed for.
    pub(super) fn give_up(
        &mut self,
        plan: &mut FetchPlan,
        failure: Failure,
    ) -> Result<Remedy, Failure> {
        let (node, blamed) = (plan.node_fetches[plan.due()].target.node, plan.blamed_for(&failure));
        self.given_up.extend(blamed.iter().map(|&shard| (shard, node)));
        (self.redials, self.refusals) = (None, None);
        plan.give_up(&blamed, failure, |shard, copy| !self.given_up.contains(&(shard, copy)))?;
        Ok(Remedy::AskWithNewTimeout)
    }

    fn try_another_copy(
        &mut self,
        plan: &mut FetchPlan,
        node: NodeId,
    ) -> Result<Option<Remedy>, Failure> {
        self.unreached.push(node);
        if !self.ever_unreached.contains(&node) {
            self.ever_unreached.push(node);
        }
        let may_use = |shard, copy| {
            !self.unreached.contains(&copy) && !self.given_up.contains(&(shard, copy))
        };
        if !plan.fail_over(may_use)? {
            self.unreached.clear();
            return Ok(None);
        }
        Ok(Some(match self.ever_unreached.contains(&plan.node_fetches[plan.due()].target.node) {
            true => Remedy::AskAfter(Duration::ZERO),
            false => Remedy::AskWithNewTimeout,
        }))
    }
}
