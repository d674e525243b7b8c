//! What a page says of its place in a load, and the check of that on a node.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use crate::ShardId;
use crate::breaker::Charged;
use crate::failure::{Code, Failure};
use crate::rpc::CallContext;
use crate::wire;

pub(super) const COPIES: &str = "shardwire/copies";
pub(super) const LOAD: &str = "shardwire/load";
pub(super) const PAGE: &str = "shardwire/page";

/// The value of [`COPIES`]: for each shard, the id of the copy that the request is meant for.
pub(super) type CopyIds = BTreeMap<ShardId, String>;

/// What the headers of a [`BULK`](super::BULK) call say: which copies it is meant for, and where
/// it stands in its load. An older sender says neither.
#[derive(Debug)]
pub struct PageStamp {
    copies: Option<Charged<CopyIds>>,
    page_id: Option<PageId>,
}

/// Which load a page belongs to, and its number there.
#[derive(Clone, Copy, Debug)]
struct PageId {
    load: u64,
    page: u64,
}

impl PageStamp {
    /// Reads the headers of `call`.
    ///
    /// # Errors
    /// If one of them is malformed, or the call's budget has no room for it.
    pub fn of(call: &CallContext) -> Result<Self, Failure> {
        let header =
            |name| call.headers().find(|(known, _)| *known == name).map(|(_, value)| value);
        let copies = header(COPIES).map(|value| {
            wire::from_bytes(&Bytes::copy_from_slice(value), call.peer().versions(), &call.budget())
                .map_err(|error| Failure::undecodable(format_args!("the header {COPIES}"), &error))
        });
        let number = |name| {
            let text = call.header(name).unwrap_or_default();
            u64::from_str_radix(text, 16).map_err(|_| {
                let message = format_args!("the header {name} must be a number of 64 bits in hex");
                Failure::permanent(Code::BAD_MESSAGE, message)
            })
        };
        let page_id = match (header(LOAD), header(PAGE)) {
            (Some(_), _) => Some(PageId { load: number(LOAD)?, page: number(PAGE)? }),
            // A page of no load has no order, but its number must be well formed all the same.
            (None, Some(_)) => number(PAGE).map(|_| None)?,
            (None, None) => None,
        };
        Ok(Self { copies: copies.transpose()?, page_id })
    }
}

/// Keeps one copy of a shard from storing a page that is meant for another copy, or that a later
/// page of its load has overtaken.
///
/// Put it **under the shard's write lock**, and hold that lock from [`CopyGuard::admit`] until the
/// page is stored: a page that has timed out may still be running when its repeat arrives. The guard
/// need not be saved to disk, because no call outlives the process that it was sent to.
///
/// ```
/// use std::sync::Mutex;
///
/// use shardwire::bulk::{CopyGuard, Item, PageStamp};
/// use shardwire::{CallContext, Failure};
///
/// struct Shard {
///     guard: CopyGuard,
///     documents: Vec<Item>,
/// }
///
/// fn store(shard: &Mutex<Shard>, items: &[Item], call: &CallContext) -> Result<(), Failure> {
///     let stamp = PageStamp::of(call)?;
///     let mut shard = shard.lock().unwrap();
///     shard.guard.admit(&stamp)?;
///     shard.documents.extend_from_slice(items);
///     Ok(())
/// }
/// ```
#[derive(Debug)]
#[must_use]
pub struct CopyGuard {
    shard: ShardId,
    copy_id: String,
    max_loads: usize,
    /// The latest page of each load. The load that wrote last is at the front.
    latest: VecDeque<PageId>,
}

impl CopyGuard {
    /// A guard for the copy of `shard` that senders know as `copy_id`. Give a copy a new id
    /// whenever it may have lost writes, such as when it begins empty.
    pub fn new(shard: impl Into<ShardId>, copy_id: impl Into<String>) -> Self {
        let (shard, copy_id) = (shard.into(), copy_id.into());
        Self { shard, copy_id, max_loads: 4096, latest: VecDeque::new() }
    }

    /// How many loads to remember, at 16 bytes each. A late page is let in once this many others
    /// have written since its own load did. Default: 4,096.
    pub fn max_loads(mut self, count: usize) -> Self {
        self.max_loads = count;
        self
    }

    /// Says whether the page's items for this shard may be stored, and from then on refuses the
    /// earlier pages of its load.
    ///
    /// # Errors
    /// Permanent [`Code::CONFLICT`] with the details `copy` and `wanted_copy`, if the page is meant
    /// for another copy. Temporary [`Code::CONFLICT`] with the detail `latest_page`, if it is late.
    pub fn admit(&mut self, stamp: &PageStamp) -> Result<(), Failure> {
        let wanted = stamp.copies.as_ref().and_then(|copies| copies.get(&self.shard));
        if let Some(wanted) = wanted.filter(|wanted| **wanted != self.copy_id) {
            return Err(self.other_copy(wanted));
        }
        let Some(page_id) = stamp.page_id else { return Ok(()) };
        if let Some(at) = self.latest.iter().position(|latest| latest.load == page_id.load) {
            if page_id.page < self.latest[at].page {
                return Err(self.overtaken(page_id, self.latest[at]));
            }
            self.latest.remove(at);
        }
        self.latest.truncate(self.max_loads.saturating_sub(1));
        self.latest.push_front(page_id);
        Ok(())
    }

    fn other_copy(&self, wanted: &str) -> Failure {
        let message = format_args!(
            "the node has another copy of shard {} than the one that the load began with \
             ({}, not {wanted})",
            self.shard, self.copy_id
        );
        Failure::permanent(Code::CONFLICT, message)
            .with_detail("copy", &self.copy_id)
            .with_detail("wanted_copy", wanted)
    }

    fn overtaken(&self, late: PageId, latest: PageId) -> Failure {
        let message = format_args!(
            "page {} came to shard {} after page {} of its load; \
             check that no other sender has the load's id",
            late.page, self.shard, latest.page
        );
        Failure::temporary(Code::CONFLICT, message).with_detail("latest_page", latest.page)
    }
}
