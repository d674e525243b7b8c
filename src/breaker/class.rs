//! The kinds of traffic, and how far each may fill a budget.

/// The longest request or reply that can be essential.
const MAX_ESSENTIAL_BYTES: usize = 4096;

/// An unfinished message of up to this size is admitted as if it had arrived, so that it is not
/// refused merely because it straddles two reads.
const TINY_BYTES: usize = 1024;

/// Up to this size an unfinished message has a mark of its own, so that peers that stall in the
/// middle of long ones do not shut out small calls.
const SMALL_BYTES: usize = 32 << 10;

/// Connections together may take this part of a budget.
const PARTS_FOR_CONNECTIONS: usize = 4;

/// This part of a budget is kept for urgent calls.
const PARTS_FOR_URGENT_RESERVE: usize = 8;

/// The state of the calls that send under credit may take this part of a budget.
const PARTS_FOR_INTAKE: usize = 16;

/// Compressed frames that are not yet written may take this part of a budget.
const PARTS_FOR_COMPRESSED: usize = 16;

/// The [margins](Class::margin) at the top of a budget are counted in so many parts of it.
const MARGIN_PARTS: usize = 128;

/// On what terms a call is let into a budget. It is decided once for each end of a call, and all
/// that the call reserves there follows from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// It is refused when the budget is full.
    Ordinary,
    /// It has a part of the budget that other traffic leaves free.
    Urgent,
    /// It may use the last of the budget, because it frees memory or reports on it.
    Essential,
}

impl Admission {
    pub(crate) fn of(is_essential: bool, priority: super::Priority) -> Self {
        match priority {
            _ if is_essential => Self::Essential,
            super::Priority::Urgent => Self::Urgent,
            super::Priority::Normal | super::Priority::Bulk => Self::Ordinary,
        }
    }

    /// The terms for one of the call's messages. A long one is never essential.
    pub(crate) fn for_message(self, bytes: usize) -> Self {
        if self == Self::Essential && bytes > MAX_ESSENTIAL_BYTES { Self::Ordinary } else { self }
    }

    /// The class of the call's own state, and of what decoding builds.
    pub(crate) fn class(self) -> Class {
        match self {
            Self::Ordinary => Class::Call,
            Self::Urgent => Class::Urgent,
            Self::Essential => Class::Essential,
        }
    }

    /// The class of a request or a single reply, which has `arrived` in full or is yet to.
    pub(crate) fn class_of_message(self, bytes: usize, arrived: bool) -> Class {
        match self.for_message(bytes) {
            Self::Essential => Class::Essential,
            Self::Urgent if arrived || bytes <= SMALL_BYTES => Class::Urgent,
            Self::Urgent => Class::LongUrgent,
            Self::Ordinary if arrived || bytes <= TINY_BYTES => Class::Call,
            Self::Ordinary if bytes <= SMALL_BYTES => Class::SmallUnfinished,
            Self::Ordinary => Class::Unfinished,
        }
    }
}

/// A kind of traffic. Each may fill a budget up to its own mark, so that the kinds further down
/// this list still find room when those above have taken all that they can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// The first credit of a stream that starts with a grown window. It may never be read, so
    /// each gets only a part of what is left: of half of the first credit, and of the next kind.
    GrownFirstCredit,
    /// Credit for a window that has grown: half of the read-ahead.
    GrownReadAhead,
    /// Read-ahead for a stream that may never send. It cannot be taken back, so all that is
    /// unused gets half of the read-ahead.
    FirstCredit,
    /// Credit that no consumer is waiting for yet: up to a quarter.
    ReadAhead,
    /// The message that a stream's consumer is waiting for: up to three quarters.
    Stream,
    /// Frames that were compressed, until they are written: a sixteenth. The rest go as they are.
    Compressed,
    /// A request that has waited in vain for the streams' mark. It leaves the urgent reserve free.
    Overdue,
    /// A request or single reply that has yet to arrive in full.
    Unfinished,
    /// A call on a connection that has many already, or a large answer. It leaves room for others.
    Crowded,
    /// A connection's own state. Connections together get a quarter.
    Connection,
    /// A small request or single reply that has yet to arrive in full.
    SmallUnfinished,
    /// A call's own state, a message that is already here, and what decoding builds.
    Call,
    /// What a listener keeps for a call that sends under credit. These get a sixteenth, so that
    /// such calls cannot take the room that their own messages wait for.
    Intake,
    /// Credit for an urgent stream that no consumer is waiting for yet: half of the reserve.
    UrgentReadAhead,
    /// The eighth that is kept for urgent calls. It does not count against the streams' marks.
    UrgentReserve,
    /// A long urgent message, or one on a crowded connection: the reserve, or else as `Unfinished`.
    LongUrgent,
    /// Anything else of an urgent call: the reserve, or else as `Call`.
    Urgent,
    /// A connection for which nothing else can make way. It may carry an essential call.
    LastConnection,
    /// A small call that frees memory or reports on it. It may use the whole budget, or a full node
    /// could never be emptied.
    Essential,
}

/// A part of a budget that is counted by itself, because some mark is about that part alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Category {
    Received,
    FirstCredit,
    Connections,
    Sending,
    Intake,
    Urgent,
    Compressed,
}

impl Category {
    const COUNT: usize = Self::Compressed as usize + 1;
}

/// What one budget holds.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub total: usize,
    by_category: [usize; Category::COUNT],
    /// How many connections there are. Each has exactly one reservation in
    /// [`Category::Connections`].
    connections: usize,
}

impl Class {
    pub(super) fn category(self) -> Category {
        match self {
            Self::Connection | Self::LastConnection => Category::Connections,
            Self::GrownFirstCredit | Self::FirstCredit => Category::FirstCredit,
            Self::Intake => Category::Intake,
            Self::UrgentReadAhead | Self::UrgentReserve | Self::LongUrgent | Self::Urgent => {
                Category::Urgent
            }
            Self::Compressed => Category::Compressed,
            _ => Category::Received,
        }
    }

    /// How many more bytes this kind may reserve in a budget of `limit` that holds `usage`.
    #[inline]
    pub(super) fn room(self, limit: usize, usage: &Usage) -> usize {
        let read_ahead_mark = limit / 4;
        let stream_mark = 3 * read_ahead_mark;
        let first_credit_mark = read_ahead_mark / 2;
        let grown_mark = read_ahead_mark / 2;
        let first_credit = usage.of(Category::FirstCredit);
        let (urgent, reserve) = (usage.of(Category::Urgent), limit / PARTS_FOR_URGENT_RESERVE);
        let received = usage.of(Category::Received) + first_credit + urgent.saturating_sub(reserve);
        let below_own_mark = match self {
            Self::GrownFirstCredit => {
                let of_first_credit = (first_credit_mark / 2).saturating_sub(first_credit) / 2;
                of_first_credit.min(grown_mark.saturating_sub(received) / 4)
            }
            Self::GrownReadAhead => grown_mark.saturating_sub(received),
            Self::FirstCredit => read_ahead_mark
                .saturating_sub(received)
                .min(first_credit_mark.saturating_sub(first_credit)),
            Self::ReadAhead => read_ahead_mark.saturating_sub(received),
            Self::Stream => {
                // Unsent answers and connections are outside its mark, but take room too.
                let unused_reserve = reserve.saturating_sub(urgent);
                let below_reserve =
                    Self::UrgentReserve.below_top(limit, usage).saturating_sub(unused_reserve);
                stream_mark.saturating_sub(received).min(below_reserve)
            }
            Self::Connection | Self::LastConnection => {
                (limit / PARTS_FOR_CONNECTIONS).saturating_sub(usage.of(Category::Connections))
            }
            Self::Intake => (limit / PARTS_FOR_INTAKE).saturating_sub(usage.of(Category::Intake)),
            Self::UrgentReadAhead => (reserve / 2).saturating_sub(urgent),
            Self::UrgentReserve => reserve.saturating_sub(urgent),
            Self::LongUrgent => {
                reserve.saturating_sub(urgent).max(Self::Unfinished.below_top(limit, usage))
            }
            Self::Urgent => reserve.saturating_sub(urgent).max(Self::Call.below_top(limit, usage)),
            Self::Compressed => {
                (limit / PARTS_FOR_COMPRESSED).saturating_sub(usage.of(Category::Compressed))
            }
            _ => usize::MAX,
        };
        below_own_mark.min(self.below_top(limit, usage))
    }

    #[inline]
    fn below_top(self, limit: usize, usage: &Usage) -> usize {
        (limit - limit / MARGIN_PARTS * self.margin()).saturating_sub(usage.total)
    }

    /// What this kind leaves free at the top of a budget, in [`MARGIN_PARTS`]. The order matters
    /// more than the values: a kind still finds room when all those with a wider margin are refused.
    fn margin(self) -> usize {
        match self {
            // These leave the whole urgent reserve free, and the last part above it.
            Self::Compressed | Self::Overdue => MARGIN_PARTS / PARTS_FOR_URGENT_RESERVE + 1,
            Self::GrownFirstCredit | Self::GrownReadAhead => 6,
            Self::FirstCredit | Self::ReadAhead | Self::Stream => 6,
            Self::Unfinished | Self::Crowded | Self::Intake | Self::UrgentReadAhead => 6,
            Self::Connection => 4,
            Self::SmallUnfinished => 3,
            Self::Call => 2,
            Self::UrgentReserve | Self::LongUrgent | Self::Urgent | Self::LastConnection => 1,
            Self::Essential => 0,
        }
    }
}

impl Usage {
    pub(super) fn of(&self, category: Category) -> usize {
        self.by_category[category as usize]
    }

    pub(super) fn add(&mut self, category: Category, bytes: usize) {
        self.total += bytes;
        self.by_category[category as usize] += bytes;
        self.connections += usize::from(category == Category::Connections);
    }

    pub(super) fn remove(&mut self, category: Category, bytes: usize) {
        self.total -= bytes;
        self.by_category[category as usize] -= bytes;
        self.connections -= usize::from(category == Category::Connections);
    }

    /// What is left when all calls have ended, and all connections but the one that a message needs.
    pub(super) fn when_idle(&self) -> Self {
        let mut idle = Self::default();
        idle.add(Category::Connections, self.of(Category::Connections) / self.connections.max(1));
        idle
    }
}
