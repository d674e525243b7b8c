//! Records the frames that cross a simulated network.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use shardwire::frame::Kind;
use shardwire::inspect::{Direction, Inspector, Record};
use shardwire::testing::Network;

#[derive(Default)]
pub struct Recorder(Arc<Mutex<Vec<Record>>>);

impl Recorder {
    pub fn watch(network: &Network) -> Self {
        let recorder = Self::default();
        let (records, mut inspectors) = (recorder.0.clone(), BTreeMap::<_, Inspector>::new());
        network.watch(move |traffic| {
            let direction =
                if traffic.is_from_caller { Direction::ToListener } else { Direction::ToCaller };
            let inspector = inspectors.entry(traffic.connection).or_default();
            records.lock().unwrap().extend(inspector.feed(direction, traffic.bytes));
        });
        recorder
    }

    /// The frames of calls since this was last asked.
    pub fn take_records(&self) -> Vec<Record> {
        let mut records = std::mem::take(&mut *self.0.lock().unwrap());
        records.retain(|record| record.call() != 0);
        records
    }

    pub fn take_kinds(&self) -> Vec<Kind> {
        self.take_records().iter().filter_map(Record::kind).collect()
    }
}
