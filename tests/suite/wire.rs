//! The encoding: properties of every message and type, and its limits.

use std::collections::BTreeMap;
use std::fmt::Debug;

use bytes::{Bytes, BytesMut};
use quickcheck::{Gen, QuickCheck, Testable};
use shardwire::breaker::Breaker;
use shardwire::frame::{Frame, FrameCodec, Kind};
use shardwire::internals::{Received, built_in_messages};
use shardwire::search::{Order, SortKey, SortKeyReader};
use shardwire::wire::{self, AppVersion, Decode, DecodeErrorKind, Encode, Version, Versions};
use shardwire::{Code, Config, Failure, message};
use tokio_util::codec::Decoder;

use crate::fuzz_targets::{Choices, all_versions, valid_message};
use crate::support::script::{LATEST, Script, encode, opening};

fn check(property: impl Testable) {
    QuickCheck::new().rng(Gen::from_size_and_seed(200, 7)).tests(150).quickcheck(property);
}

fn decode<T: Decode>(bytes: &[u8]) -> Result<T, DecodeErrorKind> {
    let decoded =
        wire::from_bytes::<T>(&Bytes::copy_from_slice(bytes), LATEST, &Breaker::new(1 << 20));
    decoded.map(|value| value.into_inner()).map_err(|error| error.kind())
}

fn pieces(mut bytes: &[u8], lengths: &[u8]) -> Vec<Vec<u8>> {
    let lengths = lengths.iter().map(|&length| usize::from(length % 40)).chain([1]).cycle();
    let next = |length: usize| {
        (!bytes.is_empty()).then(|| bytes.split_off(..length.min(bytes.len())).unwrap().to_vec())
    };
    lengths.map_while(next).collect()
}

#[test]
fn every_message_survives_at_every_version_however_frames_and_reads_split_it() {
    fn property(choices: Vec<u8>, frame_lengths: Vec<u8>, read_lengths: Vec<u8>) {
        for versions in all_versions() {
            for built_in in built_in_messages() {
                let Some(sent) = valid_message(&built_in.schema, versions, &mut Choices(&choices))
                    .filter(|sent| !sent.is_empty())
                else {
                    continue;
                };
                let (mut remaining, mut frames) = (sent.len(), Vec::new());
                for piece in
                    pieces(&sent, &frame_lengths).into_iter().filter(|piece| !piece.is_empty())
                {
                    remaining -= piece.len();
                    let kind = if frames.is_empty() { Kind::Reply } else { Kind::More };
                    frames.push(Frame::new(kind, 1, piece.into()).with_remaining(remaining as u32));
                }
                let stream = opening(frames.clone());

                let (mut codec, mut buffer, mut decoded) =
                    (FrameCodec::new(4096), BytesMut::new(), Vec::new());
                for read in pieces(&stream, &read_lengths) {
                    buffer.extend_from_slice(&read);
                    decoded.extend(std::iter::from_fn(|| codec.decode(&mut buffer).unwrap()));
                }
                assert_eq!(decoded, frames);

                let mut script = Script::caller(Config::default());
                let key = script.open(0, None);
                script.sent();
                pieces(&stream[8..], &read_lengths)
                    .iter()
                    .for_each(|read| script.end.handle_input(script.now, read));
                let Received::Reply(received) = script.end.read(|| script.now, key) else {
                    panic!("no reply")
                };
                assert_eq!((built_in.recode)(&received, versions, &script.budget).unwrap(), sent);
                drop(received);
                script.assert_nothing_reserved();
            }
        }
    }
    check(property as fn(_, _, _));
}

#[test]
fn every_type_survives_a_round_trip() {
    fn property<T: Encode + Decode + PartialEq + Debug>(value: T) {
        assert_eq!(decode(&encode(&value)), Ok(value));
    }
    check(property::<((u8, i8), ((u16, i16), (u32, i32)))> as fn(_));
    check(property::<((u64, i64), ((u128, i128), (usize, bool)))> as fn(_));
    check(property::<(Vec<Option<String>>, BTreeMap<i64, Box<String>>)> as fn(_));
    check(
        (|bits: u64| decode::<f64>(&encode(&f64::from_bits(bits))).unwrap().to_bits() == bits)
            as fn(u64) -> bool,
    );
    assert_eq!(
        encode(&((300u32, -2i64), (1.5f32, Some("é".to_owned())))),
        b"\xac\x02\x03\x3f\xc0\0\0\x01\x02\xc3\xa9"[..]
    );
}

/// ENC-2, ENC-3
#[test]
fn a_count_that_lies_and_keys_that_do_not_ascend_are_refused() {
    assert_eq!(decode::<Vec<()>>(&[0xff, 0xff, 0xff, 0xff, 0x0f]), Err(DecodeErrorKind::Truncated));
    assert!(wire::to_bytes(&vec![(); 3], LATEST).is_err());
    for keys in [[2, 1], [1, 1]] {
        assert_eq!(
            decode::<BTreeMap<u8, ()>>(&[2, keys[0], keys[1]]),
            Err(DecodeErrorKind::Invalid)
        );
    }
}

message! {
    #[derive(Debug, PartialEq)]
    enum Tree {
        0 => Leaf,
        1 => Not(Box<Tree>),
        2 => All(Vec<Tree>),
        #[until(AppVersion::new(2))]
        7 => Retired(u8),
    }

    #[derive(Debug, PartialEq)]
    struct Window {
        #[since(AppVersion::new(2))]
        #[until(AppVersion::new(3))]
        during: u8,
    }
}

/// ENC-10
#[test]
fn nesting_is_limited_before_the_stack_is() {
    let nested =
        |step: &[u8], depth| decode::<Tree>(&[step.repeat(depth), vec![0]].concat()).map(drop);
    for step in [&[1][..], &[2, 1]] {
        assert_eq!(
            (nested(step, 128), nested(step, 1_000_000)),
            (Ok(()), Err(DecodeErrorKind::TooDeep))
        );
    }
}

/// ENC-4, ENC-5
#[test]
fn a_member_exists_from_since_and_below_until() {
    let at = |version| Versions::new(Version::LATEST, AppVersion::new(version));
    let lengths = |during| {
        [1, 2, 3].map(|version| {
            wire::to_bytes(&Window { during }, at(version)).ok().map(|bytes| bytes.len())
        })
    };
    assert_eq!((lengths(0), lengths(9)), ([Some(0), Some(1), Some(0)], [None, Some(1), None]));
    let retired = wire::to_bytes(&Tree::Retired(1), at(1)).unwrap();
    assert!(wire::to_bytes(&Tree::Retired(1), at(2)).is_err());
    let error = wire::from_bytes::<Tree>(&retired, at(2), &Breaker::new(1 << 20)).unwrap_err();
    assert_eq!(error.to_string(), "Tree has no variant 7");
}

/// ENC-9
#[test]
fn a_failure_is_cut_to_what_the_wire_allows() {
    let long = Failure::permanent(Code::INTERNAL, "€".repeat(1000));
    let long = (0..40).fold(long, |failure, index| failure.with_detail("n", "€".repeat(index * 9)));
    let decoded: Failure = decode(&encode(&long)).unwrap();
    assert_eq!(decoded.message().len(), 1023);
    assert!(decoded.details().eq(long.details()));
}

/// KEY-1
#[test]
fn sort_keys_compare_as_their_values_do_and_give_them_back() {
    type Values = (Option<Vec<bool>>, Option<i64>, Option<f64>, Option<f32>);
    fn property(one: Values, mut other: Values, shared: u8, descending: bool, missing_first: bool) {
        // The later values only matter after a tie.
        (!shared.is_multiple_of(4)).then(|| other.0 = one.0.clone());
        (shared % 4 > 1).then(|| other.1 = one.1);
        (shared % 4 > 2).then(|| other.2 = one.2);
        let order = if descending { Order::DESCENDING } else { Order::ASCENDING };
        let order = if missing_first { order.missing_first() } else { order };
        let text = |values: &Values| {
            values.0.as_ref().map(|bits| {
                bits.iter().take(bits.len() % 4).map(|&bit| 255 * u8::from(bit)).collect::<Vec<_>>()
            })
        };
        let key = |values: &Values| {
            SortKey::new()
                .bytes(text(values).as_deref(), order)
                .i64(values.1, order)
                .f64(values.2, order)
                .f32(values.3, order)
                .clone()
        };
        let (key, other_key) = (key(&one), key(&other));
        let [one, other] = [one, other].map(|(text, number, wide, narrow)| {
            (text, number, wide.filter(|x| !x.is_nan()), narrow.filter(|x| !x.is_nan()))
        });
        let rank = |present: (bool, bool), values: Option<std::cmp::Ordering>| match values {
            Some(ordering) => {
                if descending {
                    ordering.reverse()
                } else {
                    ordering
                }
            }
            None => {
                if missing_first {
                    present.0.cmp(&present.1)
                } else {
                    present.1.cmp(&present.0)
                }
            }
        };
        let expected = rank(
            (one.0.is_some(), other.0.is_some()),
            text(&one).zip(text(&other)).map(|(a, b)| a.cmp(&b)),
        )
        .then(rank(
            (one.1.is_some(), other.1.is_some()),
            one.1.zip(other.1).map(|(a, b)| a.cmp(&b)),
        ))
        .then(rank(
            (one.2.is_some(), other.2.is_some()),
            one.2.zip(other.2).map(|(a, b)| a.total_cmp(&b)),
        ))
        .then(rank(
            (one.3.is_some(), other.3.is_some()),
            one.3.zip(other.3).map(|(a, b)| a.total_cmp(&b)),
        ));
        assert_eq!(key.cmp(&other_key), expected);

        let mut reader = SortKeyReader::new(key.as_ref());
        assert_eq!((reader.bytes(order), reader.i64(order)), (Ok(text(&one)), Ok(one.1)));
        assert_eq!(reader.f64(order).unwrap().map(f64::to_bits), one.2.map(f64::to_bits));
        assert_eq!(reader.f32(order).unwrap().map(f32::to_bits), one.3.map(f32::to_bits));
        assert!(reader.u64(order).is_err());
    }
    check(property as fn(_, _, _, _, _));

    let (up, down) = (Order::ASCENDING, Order::DESCENDING);
    let mut key = SortKey::new();
    key.i64(Some(-2), up)
        .f32(Some(2.5), down)
        .bytes(Some(b"a\0"), up)
        .u64(None, up)
        .f64(None, down.missing_first());
    assert_eq!(hex::encode(&key), "017ffffffffffffffe013fdfffff016100ff00000200");
    key.clear().f32(Some(f32::NAN), down).f64(Some(-f64::NAN), up);
    assert_eq!(hex::encode(&key), "0202");
}

#[test]
fn many_strings_are_charged_exactly_and_fit_a_budget_that_has_just_the_room() {
    let encoded = wire::to_bytes(&vec!["a".repeat(10); 10_000], LATEST).unwrap();
    let built_bytes = 10_000 * (size_of::<String>() + 10 + 16);
    let roomy = Breaker::new(64 << 20);
    let decoded = wire::from_bytes::<Vec<String>>(&encoded, LATEST, &roomy).unwrap();
    let charged_bytes = roomy.used();
    assert!((built_bytes..built_bytes * 3 / 2).contains(&charged_bytes), "{charged_bytes}");
    assert!(roomy.peak() > charged_bytes, "nothing was charged ahead");
    assert!(roomy.peak() <= charged_bytes + (64 << 10));
    drop(decoded);

    let tight = Breaker::new(64 << 20);
    let _others = tight.try_reserve((63 << 20) - charged_bytes).unwrap();
    let _decoded = wire::from_bytes::<Vec<String>>(&encoded, LATEST, &tight).unwrap();
    assert_eq!(tight.used(), 63 << 20);
    assert_eq!(tight.stats()[0].trips, 0);
}

/// How deeply `T` can nest on the stack of one of tokio's workers. Each level is `data_bytes` of zeros and
/// then `link`, and the last has a zero in place of that.
fn deepest<T: Decode>(data_bytes: usize, link: &'static [u8]) -> usize {
    let too_deep = move |&depth: &usize| {
        let mut message = [&vec![0; data_bytes], link].concat().repeat(depth);
        message.resize(message.len() + data_bytes + 1, 0);
        let decoded = wire::from_bytes::<T>(&message.into(), LATEST, &Breaker::new(64 << 20));
        decoded.inspect_err(|error| assert_eq!(error.kind(), DecodeErrorKind::TooDeep)).is_err()
    };
    let worker = std::thread::Builder::new().stack_size(2 << 20);
    worker.spawn(move || (1..).find(too_deep).unwrap() - 1).unwrap().join().unwrap()
}

#[test]
fn no_depth_of_a_large_recursive_type_overflows_the_stack() {
    #[derive(shardwire::Message)]
    struct Map<const N: usize>([u8; N], BTreeMap<u8, Map<N>>);
    #[derive(shardwire::Message)]
    struct Wrapped<const N: usize>(Wrapper<Wrapper<Wrapper<Fields<N>>>>);
    type Fields<const N: usize> = ([u8; N], Vec<Option<Wrapped<N>>>);
    #[derive(shardwire::Message)]
    struct Wrapper<T>(T);

    assert!(deepest::<Map<960>>(960, &[1, 0]) >= 16);
    assert!(deepest::<Wrapped<960>>(960, &[1, 1]) >= 16);
    assert!((1..128).contains(&deepest::<Map<16_000>>(16_000, &[1, 0])));
    assert!((1..128).contains(&deepest::<Wrapped<16_000>>(16_000, &[1, 1])));
}

#[test]
fn an_enum_of_many_variants_nests_to_the_full_depth() {
    macro_rules! tree {
        ($($variant:ident)*) => {
            #[derive(shardwire::Message)]
            enum Tree {
                Leaf,
                Node(Box<Tree>),
                $($variant([u8; 200], String, String),)*
            }
        };
    }
    tree!(A B C D E F G H I J K L M N O P Q R S T U V W X Y Z);
    assert_eq!(deepest::<Tree>(0, &[1]), 128);
}

#[test]
fn a_list_whose_items_take_no_bytes_is_refused() {
    let message = Bytes::from_static(&[1, 7]);
    let decoded = wire::from_bytes::<(Vec<()>, u8)>(&message, LATEST, &Breaker::new(1 << 20));
    assert_eq!(decoded.unwrap_err().kind(), DecodeErrorKind::Invalid);
}
