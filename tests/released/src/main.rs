//! A node that uses only what was released, so that the same source builds against every release.
//!
//! `serve` prints its address, and drains when its standard input closes. `call PROGRAM` starts
//! `PROGRAM serve`, and checks every kind of traffic against it.

mod caller;
mod listener;
mod protocol;

use std::error::Error;

type Outcome = Result<(), Box<dyn Error>>;

#[tokio::main]
async fn main() -> Outcome {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [role] if role == "serve" => listener::serve().await,
        [role, program] if role == "call" => caller::check(program).await,
        _ => Err("expected `serve`, or `call PROGRAM`".into()),
    }
}
