//! `#[derive(Message)]`, and the encodings of the types that it builds on.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt::Debug;
use std::time::Duration;

use quickcheck::{Gen, QuickCheck};
use serde::{Deserialize, Serialize};
use shardwire::breaker::Breaker;
use shardwire::wire::{self, AppVersion, DecodeErrorKind, Json, Prost, Version, Versions};
use shardwire::{Bytes, Message, message};

const SECOND: AppVersion = AppVersion::new(2);

fn at(version: u32) -> Versions {
    Versions::new(Version::LATEST, AppVersion::new(version))
}

fn decode<T: Message>(bytes: &[u8], version: u32) -> Result<T, DecodeErrorKind> {
    let decoded =
        wire::from_bytes::<T>(&bytes.to_vec().into(), at(version), &Breaker::new(1 << 20));
    decoded.map(|value| value.into_inner()).map_err(|error| error.kind())
}

#[track_caller]
fn assert_bytes<T: Message + PartialEq + Debug>(value: T, version: u32, expected: &[u8]) {
    assert_eq!(wire::to_bytes(&value, at(version)).unwrap(), expected);
    assert_eq!(decode(expected, version), Ok(value));
}

#[derive(Message, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Shape<T: Copy> {
    #[serde(rename = "dot")]
    Point,
    Line(T, T),
    #[number(7)]
    Circle {
        #[serde(skip)]
        r#type: u8,
        #[allow(dead_code)]
        #[since(SECOND)]
        radius: u32,
    },
    #[since(SECOND)]
    Group(Vec<Shape<T>>),
}

#[test]
fn every_form_of_a_type_has_its_members_in_order() {
    #[derive(Message, Debug, PartialEq)]
    struct Unit;
    #[derive(Message, Debug, PartialEq)]
    struct Pair<const N: usize>(#[until(SECOND)] u8, [i16; N]);
    #[derive(Message, Debug, PartialEq)]
    enum Level {
        Low = 5,
        High,
    }
    assert_bytes(Unit, 1, b"");
    assert_bytes(Pair(9, [-1, 1]), 1, &[9, 1, 2]);
    assert_bytes(Pair(0, [-1]), 2, &[1]);
    assert_bytes((Level::Low, Level::High), 1, &[5, 6]);
    assert_bytes(Shape::Line(3_u8, 4), 1, &[1, 3, 4]);
    assert_bytes(Shape::<u8>::Circle { r#type: 1, radius: 0 }, 1, &[7, 1]);
    assert_bytes(Shape::<u8>::Circle { r#type: 1, radius: 2 }, 2, &[7, 1, 2]);
    assert_bytes(Shape::<u8>::Group(vec![Shape::Point]), 2, &[8, 1, 0]);
}

#[test]
fn what_a_version_lacks_is_neither_sent_nor_read() {
    let error = wire::to_bytes(&Shape::<u8>::Circle { r#type: 1, radius: 2 }, at(1)).unwrap_err();
    assert!(error.to_string().starts_with("Shape::Circle::radius does not exist"), "{error}");
    assert!(wire::to_bytes(&Shape::<u8>::Group(Vec::new()), at(1)).is_err());
    assert_eq!(decode::<Shape<u8>>(&[8, 0], 1), Err(DecodeErrorKind::UnknownVariant));
}

#[test]
fn the_message_macro_gives_the_same_bytes_as_the_derive() {
    message! {
        #[derive(Debug, PartialEq)]
        enum Numbered { 1 => Line(Ends), 0 => Point }
        #[derive(Debug, PartialEq)]
        struct Ends { from: u8, to: u8 }
    }
    assert_bytes(Numbered::Line(Ends { from: 3, to: 4 }), 1, &[1, 3, 4]);
    assert_bytes(Numbered::Point, 1, &[0]);
}

/// ENC-3, ENC-11
#[test]
fn the_standard_types_have_one_encoding_each() {
    assert_bytes(HashMap::from([(300_u32, true), (2, false)]), 1, &[2, 2, 0, 0xac, 2, 1]);
    assert_bytes(HashSet::from([3_u8, 1, 2]), 1, &[3, 1, 2, 3]);
    assert_bytes(BTreeSet::from([3_u8, 1]), 1, &[2, 1, 3]);
    assert_bytes([Ok(1_u8), Err("e".to_owned())], 1, &[0, 1, 1, 1, b'e']);
    assert_bytes(Duration::new(2, 5), 1, &[2, 5]);
    assert_bytes((1_u8, 2_u32, -2_i32, true, (5_u8,)), 1, &[1, 2, 3, 1, 5]);
    assert_bytes(
        vec![1_u8, 200],
        1,
        &wire::to_bytes(&Bytes::from_static(&[1, 200]), at(1)).unwrap(),
    );
    for disordered in [[2, 5, 5], [2, 5, 4]] {
        assert_eq!(decode::<HashSet<u8>>(&disordered, 1), Err(DecodeErrorKind::Invalid));
        assert_eq!(decode::<BTreeSet<u8>>(&disordered, 1), Err(DecodeErrorKind::Invalid));
        assert_eq!(decode::<HashMap<u8, ()>>(&disordered, 1), Err(DecodeErrorKind::Invalid));
    }
    let overflowing = wire::to_bytes(&(u64::MAX, 1_000_000_000_u32), at(1)).unwrap();
    assert_eq!(decode::<Duration>(&overflowing, 1), Err(DecodeErrorKind::Invalid));
    assert_eq!(decode::<Result<(), ()>>(&[2], 1), Err(DecodeErrorKind::UnknownVariant));
}

#[test]
fn a_hash_map_is_sent_as_a_tree_is_and_charged_for_its_table() {
    fn property(map: HashMap<i32, u64>) -> bool {
        let (bytes, budget) = (wire::to_bytes(&map, at(1)).unwrap(), Breaker::new(1 << 20));
        let decoded = wire::from_bytes::<HashMap<i32, u64>>(&bytes, at(1), &budget).unwrap();
        assert!(budget.used() >= decoded.capacity() * (size_of::<(i32, u64)>() + 1) * 8 / 7);
        assert_eq!(*decoded, map);
        decode(&bytes, 1) == Ok(BTreeMap::from_iter(map))
    }
    QuickCheck::new().rng(Gen::from_size_and_seed(300, 7)).quickcheck(property as fn(_) -> _);
}

#[test]
fn prost_and_json_are_bytes_and_text_and_are_charged_by_their_length() {
    #[derive(prost::Message, PartialEq)]
    struct Key {
        #[prost(string, tag = "1")]
        key: String,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Settings {
        a: u8,
    }
    assert_bytes(Prost(Key { key: "k".into() }), 1, &[3, 0x0a, 1, b'k']);
    assert_bytes(Json(Settings { a: 1 }), 1, b"\x07{\"a\":1}");
    assert_eq!(decode::<Prost<Key>>(&[2, 0x0a, 1], 1), Err(DecodeErrorKind::Invalid));
    assert_eq!(decode::<Json<Settings>>(b"\x02{}", 1), Err(DecodeErrorKind::Invalid));

    let long = "x".repeat(2 << 20);
    let bytes = wire::to_bytes(&Json(&long), at(1)).unwrap();
    assert_eq!(decode::<Json<String>>(&bytes, 1), Err(DecodeErrorKind::OverBudget));
    let bytes = wire::to_bytes(&Prost(Key { key: long }), at(1)).unwrap();
    assert_eq!(decode::<Prost<Key>>(&bytes, 1), Err(DecodeErrorKind::OverBudget));
}

#[test]
fn a_type_that_nests_through_a_large_array_is_refused_before_the_stack_is_full() {
    #[derive(Message, Debug, PartialEq)]
    struct Trie([Option<Box<Trie>>; 256]);
    assert_eq!(decode::<Trie>(&[1; 200], 1), Err(DecodeErrorKind::TooDeep));
    let ten_deep = [vec![1; 9], vec![0; 256 + 9 * 255]].concat();
    assert!(decode::<Trie>(&ten_deep, 1).is_ok());
}

#[test]
#[forbid(deprecated)]
fn a_parameter_need_not_be_a_message_and_may_be_in_a_versioned_field() {
    trait Engine {
        type Query;
    }
    #[derive(Debug, PartialEq)]
    struct Text;
    impl Engine for Text {
        type Query = Box<str>;
    }
    #[derive(Message, Debug, PartialEq)]
    #[message(bound(E::Query: Message))]
    struct Ask<E: Engine>(E::Query, std::marker::PhantomData<E>);
    #[derive(Message, Debug, PartialEq)]
    struct Page<T>(#[since(SECOND)] Option<T>);
    assert_bytes(Ask::<Text>("a".into(), Default::default()), 1, &[1, b'a']);
    assert_bytes(Page(Some(3_u8)), 2, &[1, 3]);
}
