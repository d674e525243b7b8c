//! Keeps the failures of a search's copies, within a bound however many shards fail.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::failure::{Code, Failure};
use crate::search::error::CopyFailure;
use crate::search::messages::EVERY_COPY_DETAIL;

/// This many different failures are kept whole. As many again are kept if each is the first of its
/// kind, because the earliest failures are often made up for by another copy. Each takes a few KiB
/// at most.
const WHOLE_FAILURES: usize = 64;

/// Further failures are abridged to their [`Kind`]. Beyond this many kinds they lose their codes
/// too.
const KINDS: usize = 1024;

/// All that is kept of a failure beyond the first few.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    node: Arc<str>,
    code: Code,
    is_temporary: bool,
    is_on_every_copy: bool,
}

#[derive(Default)]
pub(super) struct Failures {
    whole: Vec<Arc<CopyFailure>>,
    abridged: BTreeMap<Kind, Arc<CopyFailure>>,
}

impl Failures {
    /// Keeps the failure of a whole request. These need no bound, since each request has one at
    /// most.
    pub(super) fn of_request(node: &Arc<str>, failure: Failure) -> Arc<CopyFailure> {
        let with_node = failure.clone().on_node(node);
        Arc::new(CopyFailure { node: node.clone(), failure: Arc::new(failure), with_node })
    }

    /// Keeps the failure of one shard in a node's answer. Equal failures share one allocation.
    pub(super) fn of_shard(&mut self, node: &Arc<str>, failure: Failure) -> Arc<CopyFailure> {
        let is_same = |known: &&Arc<CopyFailure>| known.node == *node && *known.failure == failure;
        if let Some(known) = self.whole.iter().find(is_same) {
            return known.clone();
        }
        let kind = Kind {
            node: node.clone(),
            code: if self.abridged.len() < KINDS { failure.code() } else { Code::INTERNAL },
            is_temporary: failure.is_temporary(),
            is_on_every_copy: failure.detail(EVERY_COPY_DETAIL).is_some(),
        };
        let is_first_of_kind = !self.whole.iter().any(|known| kind.includes(known));
        if self.whole.len() < if is_first_of_kind { 2 * WHOLE_FAILURES } else { WHOLE_FAILURES } {
            let kept = Self::of_request(node, failure);
            self.whole.push(kept.clone());
            return kept;
        }
        self.abridged
            .entry(kind)
            .or_insert_with_key(|kind| Self::of_request(node, kind.failure()))
            .clone()
    }
}

impl Kind {
    fn includes(&self, known: &CopyFailure) -> bool {
        known.node == self.node && known.failure.code() == self.code
    }

    fn failure(&self) -> Failure {
        let message =
            format!("{}, whose text was left out because so many shards failed", self.code);
        let failure = match self.is_temporary {
            true => Failure::temporary(self.code, message),
            false => Failure::permanent(self.code, message),
        };
        if self.is_on_every_copy { failure.with_detail(EVERY_COPY_DETAIL, true) } else { failure }
    }
}
