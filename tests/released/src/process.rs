//! A listener in a process of its own.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::Outcome;

pub struct Listener {
    child: Child,
    pub address: String,
}

impl Listener {
    pub fn start(program: &str, address: &str) -> Outcome<Self> {
        let mut command = Command::new(program);
        command.args(["serve", address]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let mut lines = BufReader::new(child.stdout.take().ok_or("no output")?).lines();
        Ok(Self { child, address: lines.next().ok_or("no address")?? })
    }

    pub fn begin_drain(&mut self) {
        drop(self.child.stdin.take());
    }

    /// Drains it, and blocks until it has ended.
    pub fn stop(&mut self) -> Outcome {
        assert!(self.child.wait()?.success(), "the listener failed");
        Ok(())
    }
}
