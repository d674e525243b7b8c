//! The bytes of messages, and a count of what each node holds of them that owes nothing to its budget.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;

use crate::plan::MIB;

/// The bytes of one message, which differ for each call and each place in it.
pub fn content(call: u64, message: usize, longest: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; 3 * MIB];
        fastrand::Rng::with_seed(0).fill(&mut noise);
        // Every other stripe repeats itself, so that some frames are worth compressing.
        for stripe in noise.chunks_mut(200_000).step_by(2) {
            (100..stripe.len())
                .filter(|at| at % 100 > 8)
                .for_each(|at| stripe[at] = stripe[at - 100]);
        }
        noise
    });
    let start = (call as usize * 977 + message * 7919) % MIB;
    &NOISE[start..][..longest - start % (longest / 4 + 1)]
}

/// Bytes that a node holds now.
#[derive(Clone, Default)]
pub struct Gauge(Arc<AtomicUsize>);

impl Gauge {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn hold(&self, bytes: usize) -> Held {
        self.0.fetch_add(bytes, Relaxed);
        Held(self.clone(), bytes)
    }

    /// Counts `content` until the transport has let go of its last slice.
    pub fn lend(&self, content: &'static [u8]) -> Bytes {
        Bytes::from_owner(Lent { content, _held: self.hold(content.len()) })
    }
}

pub struct Held(Gauge, usize);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Relaxed);
    }
}

struct Lent {
    content: &'static [u8],
    _held: Held,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.content
    }
}
