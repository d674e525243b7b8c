//! The codec, the merge and the breaker, each by itself: `cargo bench --bench parts`.

use std::hint::black_box;
use std::thread;
use std::time::Instant;

use bytes::{Bytes, BytesMut};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use shardwire::breaker::Breaker;
use shardwire::bulk::{BulkRequest, Item};
use shardwire::frame::{Frame, FrameCodec, Kind};
use shardwire::internals::rank;
use shardwire::wire::{self, AppVersion, Version, Versions};
use tokio_util::codec::{Decoder, Encoder};

fn codec(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("codec");
    for bytes in [128, 4 << 10, 256 << 10] {
        let (mut codec, mut buffer) = (FrameCodec::new(1 << 20), BytesMut::new());
        let body = Bytes::from(vec![7; bytes]);
        group.throughput(Throughput::Bytes(bytes as u64)).bench_function(
            BenchmarkId::new("frame", bytes),
            |bencher| {
                bencher.iter(|| {
                    codec.encode(Frame::new(Kind::Reply, 1, body.clone()), &mut buffer).unwrap();
                    codec.decode(&mut buffer).unwrap()
                });
            },
        );
    }
    let (versions, budget) =
        (Versions::new(Version::LATEST, AppVersion::FIRST), Breaker::new(64 << 20));
    let items = (0..1000).map(|id| Item::new(id % 6, id.to_string(), vec![7; 200]));
    let request = BulkRequest::new(Bytes::new(), items.collect());
    let encoded = wire::to_bytes(&request, versions).unwrap();
    group.throughput(Throughput::Elements(1000));
    group.bench_function("encode_bulk", |bencher| {
        bencher.iter(|| wire::to_bytes(&request, versions).unwrap())
    });
    group.bench_function("decode_bulk", |bencher| {
        bencher.iter(|| wire::from_bytes::<BulkRequest>(&encoded, versions, &budget).unwrap());
    });
}

fn merge(criterion: &mut Criterion) {
    const HITS: u32 = 1000;
    let mut group = criterion.benchmark_group("merge");
    for nodes in [3, 30, 300] {
        // A packed hit: shard 0, a key of four bytes, no document id and no data.
        let hit = |key: u32| [&[0, 4][..], &key.to_be_bytes(), &[0, 0]].concat();
        let answer =
            |node| (HITS as usize, (0..HITS).flat_map(|rank| hit(rank * nodes + node)).collect());
        let (answers, budget): (Vec<(usize, Bytes)>, _) =
            ((0..nodes).map(answer).collect(), Breaker::new(64 << 20));
        group.throughput(Throughput::Elements((HITS * nodes).into()));
        group.bench_function(BenchmarkId::new("top_1000_of_nodes", nodes), |bencher| {
            bencher.iter(|| assert_eq!(rank(&answers, HITS as usize, &budget), Ok(HITS as usize)));
        });
    }
}

fn breaker(criterion: &mut Criterion) {
    let node = Breaker::new(64 << 20);
    let child = node.child("tenant", 32 << 20);
    let mut group = criterion.benchmark_group("breaker");
    for (name, budget, threads) in
        [("root", &node, 1), ("child", &child, 1), ("root_from_two_threads", &node, 2)]
    {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|rounds| {
                let started = Instant::now();
                let work = || (0..rounds).for_each(|_| drop(black_box(budget.try_reserve(4096))));
                thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
                started.elapsed()
            });
        });
    }
}

criterion_group!(benches, codec, merge, breaker);
criterion_main!(benches);
