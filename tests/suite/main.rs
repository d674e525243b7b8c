//! The library's tests that can share a process. `docs/testing.md` says what else there is.

mod api;
mod bulk;
mod bulk_order;
mod bulk_timeouts;
mod calls;
mod clocks;
mod contexts;
mod copies;
mod credit;
mod drain;
mod eviction;
mod failover;
mod faults;
mod fetch;
mod framing;
#[path = "../fuzz_targets/mod.rs"]
mod fuzz_targets;
mod fuzzing;
mod memory;
mod network;
mod overload;
mod pool;
mod query;
mod queue;
mod replica;
mod router;
mod search_errors;
mod search_memory;
mod sending;
mod sending_mixed;
mod spec;
mod support;
mod tls;
mod turns;
mod versions;
mod wire;
