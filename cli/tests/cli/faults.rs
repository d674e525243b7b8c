//! `search` through a relay that cuts the connection, or flips a bit, and `tap` when one is cut.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::support::*;

#[derive(Default)]
struct Relay {
    /// In which direction, at which byte, and whether it is a cut. It strikes once.
    fault: Mutex<Option<(usize, usize, bool)>>,
    /// The bytes so far, to the node and from it.
    passed: [AtomicUsize; 2],
}

impl Relay {
    /// Each connection goes by the relay that is `current` when it is made.
    fn start(current: Arc<Mutex<Arc<Self>>>, node: String) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(&node) else { return };
                let ends = Arc::new([near, far]);
                for direction in [0, 1] {
                    let (relay, ends) = (current.lock().unwrap().clone(), ends.clone());
                    thread::spawn(move || {
                        relay.pump(direction, &ends[direction], &ends[1 - direction]).ok();
                        ends.iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
                    });
                }
            }
        });
        address
    }

    fn pump(
        &self,
        direction: usize,
        mut from: &TcpStream,
        mut to: &TcpStream,
    ) -> std::io::Result<()> {
        to.set_nodelay(true)?;
        let mut buffer = vec![0; 64 << 10];
        while let length @ 1.. = from.read(&mut buffer)? {
            let start = self.passed[direction].fetch_add(length, SeqCst);
            let fault = self.fault.lock().unwrap().take_if(|(armed, at, _)| {
                *armed == direction && (start..start + length).contains(at)
            });
            match fault {
                Some((_, at, true)) => return to.write_all(&buffer[..at - start]),
                Some((_, at, false)) => buffer[at - start] ^= 1 << (at % 8),
                None => {}
            }
            to.write_all(&buffer[..length])?;
        }
        Ok(())
    }
}

/// `FAULT_STEP=1` tries every offset of the handshake, the query and the start of the fetch.
#[test]
fn a_fault_at_any_offset_ends_in_the_whole_result_or_in_a_right_prefix_and_an_error() {
    let step = std::env::var("FAULT_STEP").map_or(97, |step| step.parse().unwrap());
    let cluster = Cluster::single();
    cluster.fill(
        "large.txt",
        (0..20).map(|number| format!("{number} {}\n", "-".repeat(20_000))).collect::<String>(),
    );
    thread::scope(|scope| {
        for (version, is_cut) in [(2, false), (2, true), (3, false), (3, true)] {
            let node = cluster.nodes[0].address.clone();
            scope.spawn(move || sweep(node, version, is_cut, step));
        }
    });
    cluster.assert_no_contexts();
}

fn sweep(node: String, version: u32, is_cut: bool, step: usize) {
    let current = Arc::new(Mutex::default());
    let address = Relay::start(current.clone(), node);
    let search = |fault| {
        let relay = Arc::new(Relay { fault: Mutex::new(fault), ..Relay::default() });
        *current.lock().unwrap() = relay.clone();
        let ran = run(
            &format!("search --json --size 20 --max-version {version} --nodes {address} *"),
            &[],
        );
        (ran, relay.passed.each_ref().map(|bytes| bytes.load(SeqCst)))
    };
    let (clean, [sent, received]) = search(None);
    let whole = clean.found().0;
    let in_mid_fetch = (2000..received - 100).step_by(step * 311);
    let to_node = (0..sent).step_by(step).map(|at| (0, at));
    for (direction, at) in
        to_node.chain((0..1000).step_by(step).chain(in_mid_fetch).map(|at| (1, at)))
    {
        let (ran, _) = search(Some((direction, at, is_cut)));
        let place = format!(
            "version {version}, direction {direction}, byte {at}, cut {is_cut}: {}",
            ran.err
        );
        match ran.code {
            Some(0) => assert!(ran.found().0 == whole, "{place}"),
            Some(1) => {
                assert!(at < 2000, "a later fault must be recovered from: {place}");
                assert!(whole.starts_with(&ran.lines()), "{place}");
            }
            _ => panic!("{place}"),
        }
    }
}

#[test]
fn tap_passes_on_the_last_bytes_of_an_end_that_it_can_no_longer_write_to() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let to = listener.local_addr().unwrap().to_string();
    let tap = Listener::start(command("tap --listen 127.0.0.1:0 --to", &[&to]));
    // The tap may come to either direction first, so one round could pass by luck.
    for _ in 0..8 {
        let mut caller = TcpStream::connect(&tap.address).unwrap();
        caller.write_all(b"first").unwrap();
        let mut node = listener.accept().unwrap().0;
        node.peek(&mut [0]).unwrap();
        signal(&tap.child, "STOP");
        node.write_all(b"last").unwrap();
        // With bytes unread this resets the connection, so the tap's next write to it fails.
        drop(node);
        caller.write_all(b"second").unwrap();
        signal(&tap.child, "CONT");
        let mut received = String::new();
        caller.read_to_string(&mut received).unwrap();
        assert_eq!(received, "last");
    }
}
