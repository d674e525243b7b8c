//! One shard's copies during a query: which have failed, and which is worth asking next.

use std::sync::Arc;

use super::nodes::{NodeId, Nodes};
use crate::failure::{Code, Failure};
use crate::search::error::CopyFailure;

pub(super) struct Copies {
    all: Vec<(NodeId, Standing)>,
    /// The last of each copy, in the order in which they came.
    pub failures: Vec<Arc<CopyFailure>>,
}

/// In the order in which copies are asked.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    Fresh,
    /// It did not take the query. A node that is restarting may be back after the other copies.
    TurnedAway,
    /// It did not answer, which says nothing against its documents.
    Unreachable,
    /// It cannot serve the shard. A fetch from it could find every document gone.
    Unfit,
}

impl Standing {
    /// That of a copy whose whole request has failed.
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
        let all = nodes.into_iter().map(|node| (node, Standing::Fresh)).collect();
        Self { all, failures: Vec::new() }
    }

    /// Those that may still be asked.
    pub(super) fn left(&self) -> impl Iterator<Item = NodeId> {
        let left = self.all.iter().filter(|(_, standing)| *standing <= Standing::TurnedAway);
        left.map(|&(node, _)| node)
    }

    /// The copy to ask next. Nodes that are down go last, and second tries just before them.
    pub(super) fn next(&self, nodes: &Nodes, is_busy: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        let ranked: Vec<_> = (self.all.iter())
            .filter(|&&(node, standing)| standing <= Standing::TurnedAway && !is_busy(node))
            .map(|&(node, standing)| (node, (nodes.is_down(node), standing)))
            .collect();
        let best = ranked.iter().map(|&(_, rank)| rank).min()?;
        let equals = ranked.iter().filter(|&&(_, rank)| rank == best).map(|&(node, _)| node);
        nodes.choose(&Vec::from_iter(equals))
    }

    pub(super) fn fail(&mut self, node: NodeId, standing: Standing, failure: &Arc<CopyFailure>) {
        for (_, known) in self.all.iter_mut().filter(|(copy, _)| *copy == node) {
            *known = match (*known, standing) {
                (Standing::TurnedAway, Standing::TurnedAway) => Standing::Unreachable,
                (known, standing) => known.max(standing),
            };
        }
        self.failures.retain(|known| known.node != failure.node);
        self.failures.push(failure.clone());
    }

    /// Those that a fetch without a context may use, the likeliest first.
    pub(super) fn fit_for_fetch(&self, is_slow: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
        let mut fit = self.all.clone();
        fit.retain(|&(_, standing)| standing != Standing::Unfit);
        fit.sort_by_key(|&(node, standing)| (standing, is_slow(node)));
        fit.into_iter().map(|(node, _)| node).collect()
    }
}
