//! The credit rules, frame by frame.

use shardwire::frame::{Flags, Kind};
use shardwire::internals::{Key, Received, SendStatus};
use shardwire::{Code, Config, Failure};

use crate::support::script::{Script, data, offset, request};
use crate::support::{KIB, MIB};

/// CRED-1, CRED-2
#[test]
fn a_sender_without_credit_asks_once_and_waits() {
    let mut script = Script::listener(Config::default());
    script.send([request(1, "stream", Some(1256), &())]);
    drop(script.requests());
    script.answer(1, Kind::Chunk, 1000);
    script.answer(1, Kind::Reply, 0);
    assert_eq!(script.sent(), [data(Kind::Chunk, 1, 1000), offset(Kind::Need, 1, 1512)]);

    script.send([offset(Kind::Ack, 1, 1511)]);
    assert_eq!((script.sent(), script.end.send_status(Key(1))), (vec![], SendStatus::Blocked));
    script.send([offset(Kind::Ack, 1, 1512)]);
    assert_eq!(script.sent(), [data(Kind::Reply, 1, 0)]);
    script.assert_nothing_reserved();
}

/// CRED-3
#[test]
fn a_failure_needs_no_credit_and_stays_behind_the_chunks() {
    let mut script = Script::listener(Config::default());
    script.send([request(1, "stream", Some(256), &())]);
    drop(script.requests());
    script.answer(1, Kind::Chunk, 0);
    script.answer(1, Kind::Chunk, 0);
    script.end.fail(Key(1), &Failure::permanent(Code::INTERNAL, "broken"), Flags::NONE, None);
    assert_eq!(script.sent_kinds(), [(Kind::Chunk, 1), (Kind::Need, 1), (Kind::Failure, 1)]);
    script.assert_nothing_reserved();
}

/// CRED-2
#[test]
fn a_sender_does_not_wait_for_credit_forever() {
    let mut script =
        Script::listener(Config::default().credit_timeout(std::time::Duration::from_secs(3)));
    script.send([request(1, "stream", Some(0), &())]);
    drop(script.requests());
    script.answer(1, Kind::Chunk, 0);
    script.sent();
    script.advance(3);
    assert_eq!(
        (script.sent_kinds(), script.end.send_status(Key(1))),
        (vec![(Kind::Failure, 1)], SendStatus::Closed)
    );
    script.assert_nothing_reserved();
}

/// CRED-1, CRED-4
#[test]
fn breaking_a_credit_rule_closes_the_connection() {
    for (credit, ack) in [(Some(1000), 999), (None, 1000)] {
        let mut script = Script::listener(Config::default());
        script.send([request(1, "call", credit, &()), offset(Kind::Ack, 1, ack)]);
        script.assert_closed(Code::PROTOCOL, "ACK");
    }
    let stream = Some((MIB, KIB));
    let cases = [
        (stream, vec![data(Kind::Chunk, 1, KIB + 1)], "does not cover"),
        (stream, vec![offset(Kind::Need, 1, 9000), data(Kind::Chunk, 1, 1)], "does not cover"),
        (stream, vec![offset(Kind::Need, 1, 9000), offset(Kind::Need, 1, 9001)], "second NEED"),
        (None, vec![data(Kind::Chunk, 1, 1)], "not a stream"),
        (None, vec![offset(Kind::Need, 1, 1)], "not a stream"),
    ];
    for (stream, frames, words) in cases {
        let mut script = Script::caller(Config::default());
        script.open(0, stream);
        script.sent();
        script.send(frames);
        script.assert_closed(Code::PROTOCOL, words);
    }
}

/// CRED-5, CRED-6
#[test]
fn reading_opens_the_window_and_a_need_that_crossed_an_ack_is_ignored() {
    let mut script = Script::caller(Config::default());
    let key = script.open(0, Some((10_000, 1000)));
    script.sent();
    script.send([data(Kind::Chunk, 1, 1000)]);
    assert_eq!(script.sent(), [], "nothing is granted before the consumer reads");
    assert!(matches!(script.end.read(|| script.now, key), Received::Chunk(_)));
    assert_eq!(script.sent(), [offset(Kind::Ack, 1, 11_256)]);

    script.send([offset(Kind::Need, 1, 2512)]);
    assert!(matches!(script.end.read(|| script.now, key), Received::Pending));
    assert_eq!(script.sent(), []);
    script.end.cancel(key);
    script.assert_nothing_reserved();
}

/// CRED-6
#[test]
fn a_blocked_stream_holds_no_part_while_it_waits_for_the_whole() {
    let mut script = Script::caller(Config::default());
    let key = script.open(0, Some((128 * KIB, 64 * KIB)));
    script.sent();
    script.send([offset(Kind::Need, 1, 200_256)]);
    assert!(script.budget.used() > 64 * KIB);
    assert!(matches!(script.end.read(|| script.now, key), Received::Wants(200_256)));
    assert!(script.budget.used() < 2 * KIB, "only the call itself is left");
    assert_eq!(script.sent(), []);

    script.end.grant(key, script.budget.try_reserve(200_256).unwrap());
    assert_eq!(script.sent(), [offset(Kind::Ack, 1, 200_256)]);
    script.send([data(Kind::Reply, 1, 200_000)]);
    assert!(matches!(script.end.read(|| script.now, key), Received::Reply(_)));
    script.assert_nothing_reserved();
}

#[test]
fn a_stream_opens_without_credit_when_read_ahead_has_no_room() {
    let mut script = Script::caller(Config::default());
    let quarter = script.budget.try_reserve(MIB).unwrap();
    let key = script.open(0, Some((MIB, KIB)));
    assert!(script.sent()[0].body().ends_with(&[1, 0, 0x80, 8, 0]), "credit 0, chunks of 1,024");
    drop(quarter);
    script.end.cancel(key);
    script.assert_nothing_reserved();
}

/// CALL-10
#[test]
fn a_reply_that_waits_for_credit_counts_as_a_running_call() {
    let mut script = Script::listener(Config::default().max_calls(1));
    script.send([request(1, "call", Some(0), &())]);
    drop(script.requests());
    script.answer(1, Kind::Reply, MIB);
    script.end.handler_ended();
    script.send([request(2, "call", Some(0), &())]);
    assert_eq!(script.sent_kinds(), [(Kind::Failure, 2), (Kind::Need, 1)]);
    script.send([data(Kind::Cancel, 1, 0)]);
    script.assert_nothing_reserved();
}
