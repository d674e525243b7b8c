//! Keeps what observers hear.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardwire::{Code, EndedCall};

#[derive(Clone, Debug, PartialEq)]
pub struct Heard {
    pub action: String,
    pub code: Option<Code>,
    pub sent: u64,
    pub received: u64,
    pub duration: Duration,
    pub has_peer: bool,
}

#[derive(Clone, Default)]
pub struct Observed(Arc<Mutex<Vec<Heard>>>);

impl Observed {
    pub fn observer(&self) -> impl Fn(&EndedCall<'_>) + Send + Sync + use<> {
        let all = self.0.clone();
        move |call| {
            all.lock().unwrap().push(Heard {
                action: call.action().to_owned(),
                code: call.outcome().err().map(|failure| failure.code()),
                sent: call.sent_bytes(),
                received: call.received_bytes(),
                duration: call.duration(),
                has_peer: call.peer().is_some(),
            });
        }
    }

    pub async fn take(&self) -> Vec<Heard> {
        super::settle().await;
        std::mem::take(&mut self.0.lock().unwrap())
    }

    pub async fn only(&self) -> Heard {
        let [heard] = self.take().await.try_into().expect("one call has ended");
        heard
    }
}
