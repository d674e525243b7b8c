//! The hits that every server holds in memory. A server process sees one workload, so one set.

use std::sync::OnceLock;

use bytes::Bytes;

pub struct Corpus {
    /// All the hits, end to end.
    pub all: Bytes,
    pub hits: Vec<Bytes>,
}

pub fn get(hits: usize, hit_bytes: usize) -> &'static Corpus {
    static CORPUS: OnceLock<Corpus> = OnceLock::new();
    let corpus = CORPUS.get_or_init(|| {
        let all: Bytes = (0..hits * hit_bytes).map(|index| (index % 251) as u8).collect();
        let hits = (0..hits).map(|hit| all.slice(hit * hit_bytes..(hit + 1) * hit_bytes)).collect();
        Corpus { all, hits }
    });
    assert_eq!((corpus.hits.len(), corpus.all.len()), (hits, hits * hit_bytes));
    corpus
}
