//! Counters of a client or a server.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::breaker::BudgetStats;
use crate::connection::Config;

macro_rules! counters {
    ($($(#[$doc:meta])+ $name:ident,)+) => {
        /// A client's or a server's counters at one moment.
        ///
        /// Those that end in `_total` only grow. The others say how many there are now.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            /// The node's budget, followed by its descendants.
            pub budgets: Vec<BudgetStats>,
            /// The node's unwritten answers and chunks, and the room that is claimed for those being made.
            pub send_budget: BudgetStats,
            $($(#[$doc])+ pub $name: u64,)+
        }

        impl Stats {
            /// Every counter but the budgets', by its field's name, for a metrics crate.
            pub fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),+].into_iter()
            }
        }

        #[derive(Debug, Default)]
        pub(super) struct Counters {
            $(pub $name: Counter,)+
        }

        impl Counters {
            pub(super) fn snapshot(&self, config: &Config) -> Stats {
                Stats {
                    budgets: config.budget.stats(),
                    send_budget: config.shared_send_budget().stats(),
                    $($name: self.$name.0.load(Relaxed),)+
                }
            }
        }
    };
}

counters! {
    /// Connections, those still in their handshake included.
    connections,
    /// Connections that were dialled or accepted.
    connections_total,
    /// Connections that did not get through their handshake.
    handshakes_failed_total,
    /// Calls, streams included. On a server, a call counts until its handler has really ended.
    calls,
    /// Calls that were opened, or on a server admitted or refused.
    calls_total,
    /// Those of them that ended in a failure, refusals and timeouts included.
    calls_failed_total,
    /// Those of them that their caller gave up.
    calls_cancelled_total,
    /// Calls whose answer travels under credit, or whose caller sends chunks.
    streams,
    /// Such calls that were opened or admitted.
    streams_total,
    /// Bytes written, before any encryption.
    sent_bytes_total,
    /// Bytes read, after any decryption.
    received_bytes_total,
    /// The failed calls that [never ran](crate::Failure::never_ran).
    calls_refused_total,
    /// Chunks and replies that had to wait for their receiver's credit.
    credit_waits_total,
    /// A client's calls that were [counted as hedges](crate::Call::count_as_hedge), as a search's backup queries are.
    hedges_total,
}

impl Counters {
    pub(super) fn call_began(&self, is_stream: bool) {
        self.calls.add(1);
        self.calls_total.add(1);
        if is_stream {
            self.streams.add(1);
            self.streams_total.add(1);
        }
    }

    /// For calls that never began.
    #[inline]
    pub(super) fn calls_refused(&self, count: usize) {
        if count > 0 {
            self.calls_total.add(count);
            self.calls_failed_total.add(count);
            self.calls_refused_total.add(count);
        }
    }

    #[inline]
    pub(super) fn waited_for_credit(&self, count: usize) {
        if count > 0 {
            self.credit_waits_total.add(count);
        }
    }

    pub(super) fn call_failed(&self, never_ran: bool) {
        self.calls_failed_total.add(1);
        self.calls_refused_total.add(never_ran.into());
    }

    pub(super) fn call_ended(&self, is_stream: bool) {
        self.calls.decrement();
        if is_stream {
            self.streams.decrement();
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub(super) fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    pub(super) fn decrement(&self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
