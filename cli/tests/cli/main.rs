//! The binary, run as users run it.

#![cfg(unix)]

mod faults;
mod load;
mod search;
mod serve;
mod support;
