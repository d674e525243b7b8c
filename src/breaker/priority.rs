//! How much an action's calls weigh against others.

/// How an action's calls share a link and a budget with others. None ever starves.
///
/// | priority | weight | in a budget |
/// | --- | --- | --- |
/// | urgent | 16 | has an eighth that others leave free while they can wait |
/// | normal | 4 | is refused when there is no room |
/// | bulk | 1 | its requests [wait for room](crate::Call::queue_request) |
///
/// The weights divide the bytes of a connection, and the turns in a budget's queue, among the
/// priorities that want them, however many calls each has. Declare one with
/// [`Action::priority`](crate::Action::priority). A listener goes by its own declaration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// For calls that are few and must not be late, such as a consensus append or a vote.
    Urgent,
    /// For everything else, such as a search.
    #[default]
    Normal,
    /// For data that may take its time, such as a snapshot or a load.
    Bulk,
}

impl Priority {
    /// Each is at the index of its own number.
    pub(crate) const ALL: [Self; 3] = [Self::Urgent, Self::Normal, Self::Bulk];

    pub(crate) const fn weight(self) -> u32 {
        match self {
            Self::Urgent => 16,
            Self::Normal => 4,
            Self::Bulk => 1,
        }
    }
}
