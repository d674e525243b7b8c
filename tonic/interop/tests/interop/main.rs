//! tonic's generated code over shardwire.

mod bridge;
mod cases;
mod ecosystem;
mod edges;
mod failures;
mod support;
mod unusual;
