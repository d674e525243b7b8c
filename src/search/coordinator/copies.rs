//! One shard's copies during a query: which have failed, and which is worth asking next.

use std::sync::Arc;

use super::nodes::{NodeId, Nodes};
use crate::failure::{Code, Failure};
use crate::search::error::CopyFailure;

pub(super) struct Copies {
    all: Vec<(NodeId, CopyState)>,
    /// The last failure of each copy, in the order in which they came.
    pub failures: Vec<Arc<CopyFailure>>,
}

/// What the query has learned of a copy. The variants are in the order in which copies are asked.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum CopyState {
    /// It has not failed.
    Fresh,
    /// It did not take the query. A node that is restarting may be back after the other copies.
    TurnedAway,
    /// It did not answer, which says nothing against its documents.
    Unreachable,
    /// It cannot serve the shard. A fetch from it could find every document gone.
    Unfit,
}

impl CopyState {
    /// The state of a copy whose whole request has failed.
    pub(super) fn after(failure: &Failure) -> Self {
        match failure.is_temporary() {
            true if was_turned_away(failure) => Self::TurnedAway,
            true => Self::Unreachable,
            false => Self::Unfit,
        }
    }
}

pub(super) fn was_turned_away(failure: &Failure) -> bool {
    failure.never_ran() || failure.code() == Code::DRAINING
}

impl Copies {
    pub(super) fn new(nodes: Vec<NodeId>) -> Self {
        let all = nodes.into_iter().map(|node| (node, CopyState::Fresh)).collect();
        Self { all, failures: Vec::new() }
    }

    /// The copies that may still be asked.
    pub(super) fn left(&self) -> impl Iterator<Item = NodeId> {
        let left = self.all.iter().filter(|(_, copy_state)| *copy_state <= CopyState::TurnedAway);
        left.map(|&(node, _)| node)
    }

    /// The copy to ask next. Nodes that are down go last, and second tries just before them.
    pub(super) fn next(&self, nodes: &Nodes, is_busy: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        let ranked: Vec<_> = (self.all.iter())
            .filter(|&&(node, copy_state)| copy_state <= CopyState::TurnedAway && !is_busy(node))
            .map(|&(node, copy_state)| (node, (nodes.is_down(node), copy_state)))
            .collect();
        let best = ranked.iter().map(|&(_, rank)| rank).min()?;
        let equals = ranked.iter().filter(|&&(_, rank)| rank == best).map(|&(node, _)| node);
        nodes.choose(&Vec::from_iter(equals))
    }

    /// Records a failure. A copy that turns the query away twice is not asked a third time.
    pub(super) fn fail(&mut self, node: NodeId, copy_state: CopyState, failure: &Arc<CopyFailure>) {
        for (_, known) in self.all.iter_mut().filter(|(copy, _)| *copy == node) {
            *known = match (*known, copy_state) {
                (CopyState::TurnedAway, CopyState::TurnedAway) => CopyState::Unreachable,
                (known, copy_state) => known.max(copy_state),
            };
        }
        self.failures.retain(|known| known.node != failure.node);
        self.failures.push(failure.clone());
    }

    /// The copies that a fetch without a context may use, the most promising first.
    pub(super) fn fit_for_fetch(&self, is_slow: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
        let mut fit = self.all.clone();
        fit.retain(|&(_, copy_state)| copy_state != CopyState::Unfit);
        fit.sort_by_key(|&(node, copy_state)| (copy_state, is_slow(node)));
        fit.into_iter().map(|(node, _)| node).collect()
    }
}
