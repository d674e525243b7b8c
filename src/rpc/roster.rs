//! The connections that are charged to one budget, accepted and dialled alike, and which of them
//! makes way when there is no room for another.
//!
//! A new connection takes the first of these that it can:
//!
//! 1. room below the connections' mark;
//! 2. the place of one whose calls have ended, or that has made none for a second;
//! 3. the last of the budget, so that a full node can still be reached;
//! 4. the place of any that has no call.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::now;
use crate::breaker::{Breaker, Class, Reservation, Trip};
use crate::connection::{Cause, Connection, Side};
use crate::failure::{Code, Failure};
use crate::role::Role;
use crate::util::lock;

/// Fewer connections without a HELLO than this are more likely real callers in mid-handshake than a
/// flood.
const FEW_NEWCOMERS: usize = 8;

/// A connection that was made or used this lately is probably about to be used.
const GRACE: Duration = Duration::from_secs(1);

/// A connection that has been idle this long makes way even for what may be a flood.
const LONG_IDLE: Duration = Duration::from_secs(10);

/// So many evicted connections may stay open, uncharged, until their peers have read all.
const MAX_LINGERING: usize = 16;

/// How often a connection makes way for one newcomer. Others may take the room that comes free.
const MAX_EVICTIONS: usize = 16;

/// A connection that has finished its handshake.
pub(super) trait Member: Send + Sync {
    /// Describes the connection if it is idle, and returns `None` while it has a call.
    fn idle(&self) -> Option<Idle>;

    /// Closes it, unless that would interrupt a call.
    fn evict(&self) -> Option<AfterEviction>;
}

#[derive(Clone, Copy)]
pub(super) struct Idle {
    since: Instant,
    has_had_calls: bool,
    may_hold_replies: bool,
}

/// What an evicted connection has left to do.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AfterEviction {
    Nothing,
    /// It tries once to write its GOODBYE.
    Goodbye,
    /// It stays open, or a request that crosses its GOODBYE would reset it. Its socket may also
    /// hold replies, which closing it would lose.
    Lingers {
        may_hold_replies: bool,
    },
}

impl Idle {
    pub(super) fn of<S: Side>(connection: &Connection<S>) -> Option<Self> {
        // One that is in its handshake has a caller waiting for it.
        let since = connection.terms().and(connection.idle_since())?;
        let has_had_calls = connection.last_used().is_some();
        let is_recent = now().saturating_duration_since(since) < connection.config().write_timeout;
        Some(Self {
            since,
            has_had_calls,
            may_hold_replies: !S::IS_CALLER && has_had_calls && is_recent,
        })
    }
}

/// What [`Member::evict`] does to either end of a connection.
pub(super) fn evict_if_idle<S: Side>(connection: &mut Connection<S>) -> Option<AfterEviction> {
    let after_eviction = match Idle::of(connection)? {
        Idle { may_hold_replies: false, .. } if connection.closed().is_some() => {
            AfterEviction::Nothing
        }
        _ if S::IS_CALLER => AfterEviction::Goodbye,
        Idle { may_hold_replies, .. } => AfterEviction::Lingers { may_hold_replies },
    };
    let message = "the node closed an idle connection to make room";
    connection.close(Cause::Evicted.with(Failure::temporary(Code::DRAINING, message)));
    Some(after_eviction)
}

#[derive(Default)]
pub(super) struct Roster(Mutex<Seats>);

/// Ids rise, so each map has its oldest connection first.
#[derive(Default)]
struct Seats {
    last_id: u64,
    all: BTreeMap<u64, Occupant>,
    /// Accepted connections that have not said HELLO, and when they came.
    newcomers: BTreeMap<u64, Instant>,
    lingering: BTreeMap<u64, Lingerer>,
}

struct Lingerer {
    task: Option<AbortHandle>,
    may_hold_replies: bool,
}

struct Occupant {
    _charge: Reservation,
    task: Option<AbortHandle>,
    member: Option<Weak<dyn Member>>,
    /// Fails when the connection's [`Seat`] has been dropped, and its socket with it.
    gone: oneshot::Receiver<()>,
}

/// What an eviction is meant to free. A connection that lingers frees its memory, but not its socket.
#[derive(Clone, Copy, PartialEq)]
enum Resource {
    Memory,
    Socket,
}

/// How badly room is needed, which decides the connections that may be closed for it.
#[derive(Clone, Copy, PartialEq)]
enum Urgency {
    /// One that has yet to make its first call stays for a second.
    Low,
    /// The latest connection stays for a second, and so do newcomers if they are few.
    Medium,
    High,
}

impl Roster {
    pub(super) fn of(budget: &Breaker) -> Arc<Self> {
        budget.companion()
    }

    /// Finds `bytes` of room for a connection.
    pub(super) async fn seat(
        self: Arc<Self>,
        budget: &Breaker,
        bytes: usize,
    ) -> Result<Seat, Trip> {
        for _ in 0..MAX_EVICTIONS {
            if budget.room(Class::Connection) >= bytes {
                break;
            }
            let has_made_way = self.evict(Urgency::Low, Resource::Memory).await;
            if budget.room(Class::LastConnection) >= bytes
                || !(has_made_way || self.evict(Urgency::High, Resource::Memory).await)
            {
                break;
            }
        }
        let charge = budget.reserve(Class::LastConnection, bytes, 0)?;
        let (present, gone) = oneshot::channel();
        let mut seats = lock(&self.0);
        seats.last_id += 1;
        let id = seats.last_id;
        seats.all.insert(id, Occupant { _charge: charge, task: None, member: None, gone });
        drop(seats);
        Ok(Seat { roster: self, id, _present: present })
    }

    /// Closes a connection for its file descriptor, and returns whether there was one to close.
    /// Linux reports a lack of them right after the last was taken, when nobody may be waiting.
    pub(super) async fn free_a_socket(&self) -> bool {
        self.evict(Urgency::Medium, Resource::Socket).await
    }

    async fn evict(&self, urgency: Urgency, wanted: Resource) -> bool {
        let Some((Occupant { _charge: charge, task, gone, .. }, after_eviction)) =
            self.close_least_needed(urgency)
        else {
            return false;
        };
        if after_eviction == AfterEviction::Nothing {
            task.iter().for_each(AbortHandle::abort);
        }
        let may_stay =
            matches!(after_eviction, AfterEviction::Lingers { .. }) && wanted == Resource::Memory;
        if !may_stay && timeout(GRACE, gone).await.is_err() {
            task.inspect(AbortHandle::abort);
            tokio::task::yield_now().await;
        }
        drop(charge);
        true
    }

    /// Closes the connection that matters least.
    fn close_least_needed(&self, urgency: Urgency) -> Option<(Occupant, AfterEviction)> {
        let now = now();
        let age = |since: Instant| now.saturating_duration_since(since);
        let mut seats = lock(&self.0);
        if seats.newcomers.values().next().is_some_and(|&since| age(since) >= GRACE) {
            return seats.evict_newcomer();
        }
        let (may_be_flood, may_linger) =
            (seats.newcomers.len() >= FEW_NEWCOMERS, seats.may_linger());
        let members =
            seats.all.iter().filter_map(|(&id, occupant)| Some((id, occupant.member.clone()?)));
        let (members, latest) = (Vec::from_iter(members), seats.last_id);
        drop(seats);

        // With no place left to linger, closing it may cut another's replies short.
        let costs_replies = |idle: Idle| idle.may_hold_replies && !may_linger;
        let mut idle: Vec<_> = (members.into_iter())
            .filter_map(|(id, member)| Some((member.upgrade()?.idle()?, id, member)))
            .filter(|&(idle, id, _)| match urgency {
                _ if may_be_flood => age(idle.since) >= LONG_IDLE && !costs_replies(idle),
                Urgency::Low => age(idle.since) >= GRACE || idle.has_had_calls || !may_linger,
                Urgency::Medium => age(idle.since) >= GRACE || id != latest,
                Urgency::High => true,
            })
            .collect();
        idle.sort_unstable_by_key(|&(idle, id, _)| (costs_replies(idle), idle.since, id));
        let closed = idle.into_iter().find_map(|(_, id, member)| {
            let after_eviction = member.upgrade()?.evict()?;
            Some((lock(&self.0).unseat(id, after_eviction)?, after_eviction))
        });
        let takes_newcomer = urgency == Urgency::High || (may_be_flood && urgency != Urgency::Low);
        closed.or_else(|| takes_newcomer.then(|| lock(&self.0).evict_newcomer())?)
    }
}

impl Seats {
    /// Whether there is a place for one more whose replies must not be lost.
    fn may_linger(&self) -> bool {
        self.lingering.values().filter(|lingerer| lingerer.may_hold_replies).count() < MAX_LINGERING
    }

    fn unseat(&mut self, id: u64, after_eviction: AfterEviction) -> Option<Occupant> {
        let occupant = self.all.remove(&id)?;
        if let AfterEviction::Lingers { may_hold_replies } = after_eviction {
            self.lingering.insert(id, Lingerer { task: occupant.task.clone(), may_hold_replies });
        }
        if self.lingering.len() > MAX_LINGERING {
            let cheapest = self.lingering.iter().min_by_key(|(_, other)| other.may_hold_replies);
            let cut_short = cheapest.map(|(&id, _)| id).and_then(|id| self.lingering.remove(&id));
            cut_short.and_then(|lingerer| lingerer.task).inspect(AbortHandle::abort);
        }
        Some(occupant)
    }

    fn evict_newcomer(&mut self) -> Option<(Occupant, AfterEviction)> {
        Some((self.all.remove(&self.newcomers.pop_first()?.0)?, AfterEviction::Nothing))
    }
}

/// A connection's place and its charge, which it holds until it is dropped or evicted.
pub(super) struct Seat {
    roster: Arc<Roster>,
    id: u64,
    _present: oneshot::Sender<()>,
}

impl Seat {
    /// Has `spawn` start the connection's task, which owns the seat from then on. Until it is
    /// [established](Seat::establish), an accepted connection may be stopped to make way.
    pub(super) fn spawn(self, role: Role, spawn: impl FnOnce(Self) -> AbortHandle) {
        let (roster, id) = (self.roster.clone(), self.id);
        let task = spawn(self);
        let seats = &mut *lock(&roster.0);
        if let Some(occupant) = seats.all.get_mut(&id) {
            occupant.task = Some(task);
            if role == Role::Listener && occupant.member.is_none() {
                seats.newcomers.insert(id, now());
            }
        }
    }

    /// From now on, the connection makes way only while it has no call.
    pub(super) fn establish(&self, member: Weak<dyn Member>) {
        let seats = &mut *lock(&self.roster.0);
        seats.newcomers.remove(&self.id);
        if let Some(occupant) = seats.all.get_mut(&self.id) {
            occupant.member = Some(member);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seats = lock(&self.roster.0);
        seats.newcomers.remove(&self.id);
        seats.lingering.remove(&self.id);
        let occupant = seats.all.remove(&self.id);
        drop(seats);
        drop(occupant);
    }
}
