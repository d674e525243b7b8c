//! A node whose source builds against every release. What is newer is behind the feature `unreleased`.
//!
//! `serve ADDRESS` prints its address, and drains when its standard input closes. `call PROGRAM`
//! starts `PROGRAM serve`, and checks every kind of traffic against it. `roll OLD NEW` keeps calling
//! three nodes while they are upgraded.

mod caller;
mod listener;
mod process;
mod protocol;
mod rolling;
#[cfg(feature = "unreleased")]
mod unreleased;

use std::error::Error;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

#[tokio::main]
async fn main() -> Outcome {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [role, address] if role == "serve" => listener::serve(address).await,
        [role, program] if role == "call" => caller::check(program).await,
        [role, old, new] if role == "roll" => rolling::check(old, new).await,
        _ => Err("expected `serve ADDRESS`, `call PROGRAM` or `roll OLD NEW`".into()),
    }
}
