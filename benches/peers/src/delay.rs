//! A relay for one connection that holds every byte back for half a round trip.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

const ONE_WAY: Duration = Duration::from_millis(5);

pub struct Relay {
    pub address: String,
}

impl Relay {
    /// Its threads end with the connection.
    pub fn start(target: &str) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let (address, target) = (listener.local_addr()?.to_string(), target.to_owned());
        thread::spawn(move || -> io::Result<()> {
            let near = listener.accept()?.0;
            let far = TcpStream::connect(target)?;
            forward(near.try_clone()?, far.try_clone()?)?;
            forward(far, near)
        });
        Ok(Self { address })
    }
}

/// The queue needs no bound of its own: the stack's window is one.
fn forward(mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(bytes @ 1..) = from.read(&mut buffer) {
            sender.send((Instant::now() + ONE_WAY, buffer[..bytes].to_vec())).ok();
        }
    });
    thread::spawn(move || {
        for (due, bytes) in receiver {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Write)
    });
    Ok(())
}
