//! One module for each command.

pub mod call;
pub mod demo;
pub mod describe;
pub mod load;
pub mod search;
pub mod serve;
pub mod stats;
pub mod tap;
pub mod verify;
