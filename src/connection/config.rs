//! A node's identity, budget and limits.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::{Compression, MESSAGE_BYTES, Sizing};
use crate::breaker::{Breaker, Priority};
use crate::frame::MAX_CONTROL_BYTES;
use crate::send_budget::SendBudget;
use crate::util::size;
use crate::wire::{AppVersion, DEFAULT_MAX_DEPTH, Version};

pub(crate) const MAX_NAME_BYTES: usize = 255;
const MIN_BUDGET_BYTES: usize = 512 << 10;
const MIN_SEND_BUDGET_BYTES: usize = 128 << 10;

/// A node's identity, budget and limits. The defaults serve without tuning.
///
/// Clones share the budget. Give a node's [`Server`](crate::Server) and [`Client`](crate::Client)
/// clones of one `Config`, and one number bounds them both.
///
/// ```
/// use shardwire::{Config, breaker::Breaker};
///
/// let config = Config::default().cluster("logs").node("node-1").budget(Breaker::new(64 << 20));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) budget: Breaker,
    pub(crate) send_budget: Option<Breaker>,
    /// Made when it is first needed, and shared by clones until a setting that it follows changes.
    send_books: Arc<OnceLock<SendBudget>>,
    pub(crate) cluster: String,
    pub(crate) node: String,
    pub(crate) app_versions: RangeInclusive<AppVersion>,
    pub(crate) min_version: Version,
    pub(crate) max_version: Version,
    pub(crate) compression: Compression,
    pub(crate) priorities: Priorities,
    #[cfg(feature = "metrics")]
    pub(crate) exports_metrics: bool,
    pub(crate) max_prefix_names: usize,
    pub(crate) max_frame_bytes: usize,
    pub(crate) max_message_bytes: usize,
    pub(crate) max_unfinished: usize,
    pub(crate) max_calls: usize,
    pub(crate) max_depth: usize,
    pub(crate) chunk_bytes: usize,
    pub(crate) window_bytes: usize,
    is_window_fixed: bool,
    pub(crate) send_queue_bytes: usize,
    pub(crate) unsent_socket_bytes: usize,
    pub(crate) min_arrival_bytes: usize,
    pub(crate) arrival_period: Duration,
    pub(crate) call_timeout: Duration,
    pub(crate) credit_timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) max_dial_backoff: Duration,
    pub(crate) max_idle: Duration,
    pub(crate) max_connection_age: Duration,
    pub(crate) ping_interval: Duration,
    pub(crate) ping_timeout: Duration,
    pub(crate) write_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            budget: Breaker::new(256 << 20),
            send_budget: None,
            send_books: Arc::default(),
            cluster: "shardwire".to_owned(),
            node: String::new(),
            app_versions: AppVersion::FIRST..=AppVersion::FIRST,
            min_version: Version::OLDEST,
            max_version: Version::LATEST,
            compression: Compression::Off,
            priorities: Priorities::default(),
            #[cfg(feature = "metrics")]
            exports_metrics: false,
            max_prefix_names: 4096,
            max_frame_bytes: 256 << 10,
            max_message_bytes: 1 << 30,
            max_unfinished: 4,
            max_calls: 16_384,
            max_depth: DEFAULT_MAX_DEPTH,
            chunk_bytes: 255 << 10,
            window_bytes: 1 << 20,
            is_window_fixed: false,
            send_queue_bytes: 32 << 20,
            unsent_socket_bytes: 128 << 10,
            min_arrival_bytes: 64 << 10,
            arrival_period: Duration::from_secs(10),
            call_timeout: Duration::from_secs(60),
            credit_timeout: Duration::from_secs(3600),
            connect_timeout: Duration::from_secs(5),
            max_dial_backoff: Duration::from_secs(1),
            max_idle: Duration::MAX,
            max_connection_age: Duration::MAX,
            ping_interval: Duration::from_secs(5),
            ping_timeout: Duration::from_secs(15),
            write_timeout: Duration::from_secs(30),
        }
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])+ $name:ident: $type:ty,)+) => {$(
        $(#[$doc])+
        pub fn $name(mut self, value: $type) -> Self {
            self.$name = value;
            self
        }
    )+};
}

impl Config {
    /// The cluster's name. Nodes of different clusters refuse each other. Default: `shardwire`.
    pub fn cluster(mut self, name: impl Into<String>) -> Self {
        self.cluster = name.into();
        self
    }

    /// The name that this node gives its peers. They cannot verify it. Default: empty.
    pub fn node(mut self, name: impl Into<String>) -> Self {
        self.node = name.into();
        self
    }

    /// Makes the bound on the node's unwritten answers and chunks hard, and charges them to `budget`.
    ///
    /// Handlers and producers wait for room either way. By default the send budget is as large as
    /// [`budget`](Self::budget) or [`send_queue_bytes`](Self::send_queue_bytes), whichever is more,
    /// and soft: an answer that does not fit is kept anyway. With a hard one it is dropped, and its
    /// call fails with a temporary [`Code::OVER_BUDGET`](crate::Code::OVER_BUDGET). So does an answer
    /// that nobody reads while others wait for its room.
    ///
    /// Give it the node's own budget, or a child of that, and one number bounds both directions.
    ///
    /// ```
    /// use shardwire::{Config, breaker::Breaker};
    ///
    /// let budget = Breaker::new(64 << 20);
    /// let config = Config::default().budget(budget.clone()).send_budget(budget);
    /// ```
    pub fn send_budget(mut self, budget: Breaker) -> Self {
        (self.send_budget, self.send_books) = (Some(budget), Arc::default());
        self
    }

    /// What bounds the memory that this node holds of what it receives. Default: 256 MiB.
    pub fn budget(mut self, value: Breaker) -> Self {
        (self.budget, self.send_books) = (value, Arc::default());
        self
    }

    /// How many bytes of answers and chunks of one priority may wait to be written to one connection,
    /// before its next handlers and producers wait too. One message counts for an eighth at most.
    /// Default: 32 MiB.
    pub fn send_queue_bytes(mut self, value: usize) -> Self {
        (self.send_queue_bytes, self.send_books) = (value, Arc::default());
        self
    }

    /// Fixes how far a stream may run ahead of its consumer.
    ///
    /// By default a window starts at 1 MiB, and sizes itself from its reader's pace and the round
    /// trip, up to a sixteenth of its budget.
    pub fn window_bytes(mut self, value: usize) -> Self {
        (self.window_bytes, self.is_window_fixed) = (value, true);
        self
    }

    /// Gives the calls of exactly this name a priority, in place of the one that their action declares.
    ///
    /// This is for a name that is [known only at run time](crate::Action::prefix), or an action that
    /// another crate declares. Set it on the caller and on the node that answers.
    pub fn priority_for(mut self, name: &str, priority: Priority) -> Self {
        self.priorities.0.insert(name.as_bytes().into(), priority);
        self
    }

    /// Has the clients and servers that are built from this report to the recorder of the `metrics`
    /// crate: each call as it ends, and their budgets and [counters](crate::Stats) once a second.
    #[cfg(feature = "metrics")]
    pub fn export_metrics(mut self) -> Self {
        self.exports_metrics = true;
        self
    }

    setters! {
        /// The versions of the application's own messages that this node speaks. Default: 1 only.
        app_versions: RangeInclusive<AppVersion>,
        /// The oldest transport version to speak. Default: [`Version::OLDEST`].
        min_version: Version,
        /// The newest transport version to speak. Default: [`Version::LATEST`].
        max_version: Version,
        /// How a client's calls are compressed, unless a call says otherwise. A server does what
        /// each caller asks. Default: [`Compression::Off`].
        compression: Compression,
        /// How many names under [prefixes](crate::Action::prefix) a client or a server keeps. Calls of
        /// further names are observed by their prefix, and share its estimate of an answer's length.
        /// Default: 4,096.
        max_prefix_names: usize,
        /// The longest frame, which is how much of one call another may have to wait for.
        /// Default: 256 KiB.
        max_frame_bytes: usize,
        /// The longest message to accept, even if the budget has room. Default: 1 GiB.
        max_message_bytes: usize,
        /// How many messages of several frames may be on their way at once, in each direction of
        /// a connection. Default: 4.
        max_unfinished: usize,
        /// How many calls one connection may have running, or waiting for credit. More are
        /// refused. Default: 16,384.
        max_calls: usize,
        /// How deeply the lists, maps and boxes of a message may nest. Default: 128.
        max_depth: usize,
        /// The chunk that a stream asks for or cuts from a reader, and its first credit. Default: 255 KiB, so that
        /// four fit the default window with what each costs beyond its length.
        chunk_bytes: usize,
        /// How much a TCP socket takes beyond what it has sent (`TCP_NOTSENT_LOWAT`, on Linux). A
        /// small call waits behind this much. Default: 128 KiB.
        unsent_socket_bytes: usize,
        /// How much of an unfinished message must arrive in each
        /// [`arrival_period`](Self::arrival_period), or the connection is closed. Default: 64 KiB.
        min_arrival_bytes: usize,
        /// See [`min_arrival_bytes`](Self::min_arrival_bytes). Default: 10 s.
        arrival_period: Duration,
        /// The deadline of a call with a single reply, unless the call sets one. Default: 60 s.
        call_timeout: Duration,
        /// How long a stream, in either direction, waits for credit before it fails. Default: 1 hour.
        credit_timeout: Duration,
        /// How long dialling and the handshake may take, on either side. Default: 5 s.
        connect_timeout: Duration,
        /// The longest pause between dials of an address that keeps failing. Default: 1 s.
        max_dial_backoff: Duration,
        /// How long a client keeps a connection that has no calls. It may be half as long again.
        /// Default: for ever.
        max_idle: Duration,
        /// How long a client opens calls on one connection. Later calls dial anew, and so follow a
        /// name that has changed in DNS. Open calls go on to their end. Default: for ever.
        max_connection_age: Duration,
        /// How long a connection may be quiet before it is pinged. Default: 5 s.
        ping_interval: Duration,
        /// How long after a ping a silent connection is given up. Default: 15 s.
        ping_timeout: Duration,
        /// How long a peer may take to read one write, or `min_arrival_bytes` of it, before its
        /// connection is closed. While it has read nothing for a tenth of that, its new calls are
        /// refused. Default: 30 s.
        write_timeout: Duration,
    }

    /// For a stream that has no window of its own.
    pub(crate) fn sizing(&self, learned_bytes: usize) -> Sizing {
        if self.is_window_fixed { Sizing::Fixed } else { Sizing::Automatic { learned_bytes } }
    }

    /// The one send budget of the clients and servers that have clones of this.
    pub(crate) fn shared_send_budget(&self) -> &SendBudget {
        let Self { budget, send_budget: hard, send_queue_bytes, .. } = self;
        self.send_books.get_or_init(|| SendBudget::new(budget, hard.as_ref(), *send_queue_bytes))
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let budget = self.budget.limit();
        let least_budget = MIN_BUDGET_BYTES.max(self.max_frame_bytes.saturating_mul(4));
        let send_limit = self.send_budget.as_ref().map(Breaker::limit);
        let wire_limit = i32::MAX as usize;
        let counts = [
            ("max_unfinished", self.max_unfinished),
            ("max_calls", self.max_calls),
            ("max_depth", self.max_depth),
            ("chunk_bytes", self.chunk_bytes),
            ("send_queue_bytes", self.send_queue_bytes),
            ("unsent_socket_bytes", self.unsent_socket_bytes),
            ("min_arrival_bytes", self.min_arrival_bytes),
        ];
        let durations = [
            ("the budget's wait", self.budget.wait()),
            ("arrival_period", self.arrival_period),
            ("call_timeout", self.call_timeout),
            ("credit_timeout", self.credit_timeout),
            ("connect_timeout", self.connect_timeout),
            ("max_idle", self.max_idle),
            ("max_connection_age", self.max_connection_age),
            ("ping_interval", self.ping_interval),
            ("ping_timeout", self.ping_timeout),
            ("write_timeout", self.write_timeout),
        ];
        let zero_count = counts.iter().find(|(_, count)| *count == 0).map(|(name, _)| name);
        let zero_time = durations.iter().find(|(_, time)| time.is_zero()).map(|(name, _)| name);

        let reason = if let Some(name) = zero_count.or(zero_time) {
            format!("{name} is zero; give it a positive value")
        } else if !(MAX_CONTROL_BYTES..=wire_limit).contains(&self.max_frame_bytes) {
            let bytes = self.max_frame_bytes;
            format!("max_frame_bytes is {bytes}; it must be at least 4 KiB, and less than 2 GiB")
        } else if !(MAX_CONTROL_BYTES..=wire_limit).contains(&self.max_message_bytes) {
            let bytes = self.max_message_bytes;
            format!("max_message_bytes is {bytes}; it must be at least 4 KiB, and less than 2 GiB")
        } else if budget < least_budget {
            format!(
                "a budget of {} is too small for frames of {}; give it at least {}",
                size(budget),
                size(self.max_frame_bytes),
                size(least_budget)
            )
        } else if let Some(limit) = send_limit.filter(|&limit| limit < MIN_SEND_BUDGET_BYTES) {
            let (limit, least) = (size(limit), size(MIN_SEND_BUDGET_BYTES));
            format!("a send_budget of {limit} is too small; give it at least {least}")
        } else if self.chunk_bytes > (budget / 2).min(self.max_message_bytes) {
            format!(
                "chunk_bytes is {}; it must be at most half the budget of {}, and at most \
                 max_message_bytes",
                size(self.chunk_bytes),
                size(budget)
            )
        } else if self.window_bytes < self.chunk_bytes + MESSAGE_BYTES {
            format!(
                "a window of {} bytes has no room for a chunk of {}; give it at least {}",
                self.window_bytes,
                self.chunk_bytes,
                self.chunk_bytes + MESSAGE_BYTES
            )
        } else if self.min_version > self.max_version {
            format!("min_version {} is above max_version {}", self.min_version, self.max_version)
        } else if self.app_versions.is_empty() {
            "app_versions is empty; give the oldest version first".to_owned()
        } else if self.cluster.len().max(self.node.len()) > MAX_NAME_BYTES {
            format!("the cluster's and the node's name may have {MAX_NAME_BYTES} bytes each")
        } else {
            return self.compression.check_built().map_err(ConfigError);
        };
        Err(ConfigError(reason))
    }
}

/// The priorities that are given by name.
#[derive(Clone, Debug, Default)]
pub(crate) struct Priorities(BTreeMap<Box<[u8]>, Priority>);

impl Priorities {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn of(&self, name: &[u8]) -> Option<Priority> {
        self.0.get(name).copied()
    }
}

/// A setting that cannot work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(crate) String);
