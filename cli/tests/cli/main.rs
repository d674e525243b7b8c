//! The binary, run as users run it.

#![cfg(unix)]

mod call;
mod compression;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod crashes;
mod damage;
mod exact;
mod faults;
mod grammar;
mod load;
mod load_order;
mod queries;
mod ranking;
mod search;
mod serve;
mod support;
mod verify;
