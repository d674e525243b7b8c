//! The documents that every server holds in memory. A process sees one workload, so one set.

use std::sync::OnceLock;

use bytes::Bytes;
use fastrand::Rng;

/// The text repeats after this much, which is further back than any codec here looks.
const DISTINCT_BYTES: usize = 3 << 20;
const VOCABULARY: usize = 2000;
/// Roughly as often as English has them.
const LETTERS: &[u8] = b"eeeeeetttttaaaaooooiiiinnnnsssshhhrrrddllccuummwfgypbvk";

pub struct Corpus {
    /// All the hits, end to end.
    pub all: Bytes,
    pub hits: Vec<Bytes>,
}

pub fn get(hits: usize, hit_bytes: usize) -> &'static Corpus {
    static CORPUS: OnceLock<Corpus> = OnceLock::new();
    let corpus = CORPUS.get_or_init(|| {
        let (text, bytes) = (log_lines(), hits * hit_bytes);
        let all = Bytes::from(text.repeat(bytes.div_ceil(text.len()))).slice(..bytes);
        let hits = (0..hits).map(|hit| all.slice(hit * hit_bytes..(hit + 1) * hit_bytes)).collect();
        Corpus { all, hits }
    });
    assert_eq!((corpus.hits.len(), corpus.all.len()), (hits, hits * hit_bytes));
    corpus
}

/// Lines of JSON as a log has them, which LZ4 halves. A word's frequency follows Zipf's law.
fn log_lines() -> Vec<u8> {
    let mut rng = Rng::with_seed(1);
    let word = |rank: usize| -> String {
        let letters = 2 + (rank + 1).ilog2() as usize / 2 + rng.usize(..3);
        (0..letters).map(|_| char::from(LETTERS[rng.usize(..LETTERS.len())])).collect()
    };
    let words = Vec::from_iter((0..VOCABULARY).map(word));
    let (mut text, mut time) = (String::new(), 1_700_000_000_000_u64);
    while text.len() < DISTINCT_BYTES {
        time += rng.u64(..50);
        let (host, status) = (rng.u8(..40), [200, 200, 200, 304, 404, 500][rng.usize(..6)]);
        text += &format!(r#"{{"time":{time},"host":"web-{host}","status":{status},"message":""#);
        for _ in 0..rng.usize(8..24) {
            text += &words[(VOCABULARY as f64).powf(rng.f64()) as usize - 1];
            text.push(' ');
        }
        text += "\"}\n";
    }
    text.into_bytes()
}
