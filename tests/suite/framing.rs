//! The handshake and the framing rules, frame by frame.

use bytes::Bytes;
use shardwire::frame::{Flags, Frame, Kind};
use shardwire::internals::{Key, ListenerEvent, Received};
use shardwire::{Code, Config};

use crate::support::script::{Script, data, goodbye, hello, hello_with, offset, opening, request};
use crate::support::{KIB, MIB};

fn unfinished(call: u64, remaining: u32) -> Frame {
    request(call, "long", None, &()).with_remaining(remaining)
}

/// CON-1
#[test]
fn nothing_may_come_before_hello_and_hello_only_once() {
    let mut early = Script::listening(Config::default());
    early.send([request(1, "early", None, &())]);
    early.assert_closed(Code::PROTOCOL, "REQUEST");

    let mut twice = Script::listener(Config::default());
    twice.send([hello()]);
    twice.assert_closed(Code::PROTOCOL, "HELLO");

    let mut silent = Script::listening(Config::default());
    silent.advance(5);
    silent.assert_closed(Code::CONNECTION_LOST, "no HELLO");
}

/// CON-2, CON-4
#[test]
fn a_newer_hello_may_be_longer_but_must_leave_a_way_to_send() {
    let mut script = Script::listening(Config::default());
    let longer = [hello_with(9, 4096, 1).body(), &b"fields from the future"[..]].concat();
    script.send([Frame::new(Kind::Hello, 0, longer.into())]);
    assert_eq!(script.end.terms().unwrap().versions.transport(), shardwire::wire::Version::LATEST);

    for unusable in [hello_with(3, 4095, 1), hello_with(3, 4096, 0)] {
        let mut script = Script::listening(Config::default());
        script.send([unusable]);
        script.assert_closed(Code::PROTOCOL, "limits");
    }
}

/// FRM-5, FRM-6, FRM-7, FRM-8, CALL-1, CALL-2
#[test]
fn a_broken_framing_rule_closes_the_connection_with_the_reason() {
    let cancel = |call| Frame::new(Kind::Cancel, call, Bytes::new());
    let cases = [
        (vec![unfinished(1, 10), data(Kind::More, 1, 9)], "does not add up"),
        (vec![unfinished(1, 10), request(1, "again", None, &())], "broke into"),
        (vec![unfinished(1, 10), unfinished(2, 10), unfinished(3, 10)], "too many"),
        (vec![request(1, "whole", None, &()), data(Kind::More, 1, 9)], "had not begun"),
        (vec![data(Kind::Reply, 1, 0)], "may not send REPLY"),
        (vec![request(2, "first", None, &()), request(1, "second", None, &())], "do not rise"),
        (vec![cancel(1)], "never opened"),
    ];
    for (frames, words) in cases {
        let mut script = Script::listener(Config::default().max_unfinished(2));
        script.send(frames);
        script.assert_closed(Code::PROTOCOL, words);
        drop(script.requests());
        assert_eq!(script.budget.used(), 0);
    }

    let mut old = Script::listening(Config::default());
    old.send([hello_with(2, 4096, 1)]);
    old.end.accept();
    old.send([offset(Kind::Ack, 1, 0)]);
    old.assert_closed(Code::PROTOCOL, "may not send ACK");
}

/// FRM-2, CALL-2
#[test]
fn frames_of_an_ended_call_are_skipped_and_still_checked() {
    let mut script = Script::caller(Config::default());
    let key = script.open(0, Some((MIB, KIB)));
    script.sent();
    script.end.cancel(key);
    assert_eq!(script.sent_kinds(), [(Kind::Cancel, 1)]);
    let peak = script.budget.peak();
    script.send([
        data(Kind::Chunk, 1, 4000).with_remaining(1 << 30),
        data(Kind::More, 1, 1),
        offset(Kind::Need, 1, 9),
    ]);
    assert_eq!((script.budget.peak(), script.budget.used()), (peak, 0));
    script.assert_open();

    let mut damaged = opening([data(Kind::Reply, 1, 100)]).split_off(8);
    damaged[50] ^= 1;
    script.end.handle_input(script.now, &damaged);
    script.assert_closed(Code::CORRUPT, "checksum");
}

/// CALL-3, CALL-4
#[test]
fn a_header_that_declares_a_huge_message_is_refused_before_anything_is_allocated() {
    for remaining in [100 << 20, u32::MAX] {
        let mut script = Script::listener(Config::default());
        script.send([unfinished(1, remaining)]);
        let refusal = script.sent().remove(0);
        assert_eq!((refusal.kind(), refusal.flags()), (Kind::Failure, Flags::NEVER_RAN));
        assert!(script.budget.peak() < KIB, "only the refusal is charged");
        script.assert_nothing_reserved();
    }
}

#[test]
fn endless_empty_chunks_run_out_of_credit() {
    let mut script = Script::caller(Config::default());
    script.open(0, Some((MIB, 768)));
    script.sent();
    script.send((0..4).map(|_| data(Kind::Chunk, 1, 0)));
    script.assert_open();
    script.send([data(Kind::Chunk, 1, 0)]);
    script.assert_closed(Code::PROTOCOL, "credit");
}

#[test]
fn after_one_large_message_the_connection_holds_nothing() {
    let mut script = Script::listener(Config::default());
    script.send([unfinished(1, 3 << 20)]);
    script
        .send((0..24).rev().map(|left| data(Kind::More, 1, 128 * KIB).with_remaining(left << 17)));
    assert_eq!(script.requests()[0].body.len(), 3 * MIB);
    script.answer(1, Kind::Reply, 3 * MIB);
    assert_eq!(script.sent().len(), 768);
    script.assert_nothing_reserved();
}

/// FRM-9
#[test]
fn a_message_must_keep_arriving_however_lively_its_connection_is() {
    let mut script = Script::listener(Config::default());
    script.send([unfinished(1, 1 << 20)]);
    for left in (8..16).rev() {
        script.advance(9);
        script.send([data(Kind::More, 1, 64 * KIB).with_remaining(left << 16)]);
    }
    for trickled in 1..10 {
        script.advance(1);
        script.send([
            data(Kind::More, 1, 1).with_remaining((8 << 16) - trickled),
            offset(Kind::Ping, 0, 0),
        ]);
    }
    script.assert_open();
    script.advance(1);
    script.assert_closed(Code::CONNECTION_LOST, "min_arrival_bytes");
    assert_eq!(script.budget.used(), 0);
}

/// CON-5
#[test]
fn a_quiet_peer_is_pinged_and_a_silent_one_given_up() {
    let mut script = Script::caller(Config::default());
    script.send((0..10_000).map(|token| offset(Kind::Ping, 0, token)));
    assert_eq!(script.sent(), [offset(Kind::Pong, 0, 9999)]);
    for _ in 0..3 {
        script.advance(5);
        assert_eq!(script.sent_kinds(), [(Kind::Ping, 0)]);
        script.advance(14);
        script.send([offset(Kind::Pong, 0, 0)]);
    }
    script.advance(5);
    script.advance(15);
    script.assert_closed(Code::CONNECTION_LOST, "ping");
}

/// FRM-7, FRM-10, CALL-1
#[test]
fn a_small_call_overtakes_large_ones_and_ids_still_rise() {
    let mut script = Script::caller(Config::default());
    let large: Vec<_> = (0..5).map(|_| script.open(MIB, None)).collect();
    let first = script.next_batch().unwrap();
    assert!(first.iter().all(|frame| frame.call() == 1), "one of the peer's two places is kept");

    let small = script.open(10, None);
    script.end.cancel(large[0]);
    let next = script.next_batch().unwrap();
    assert_eq!((next[0].kind(), next[0].call()), (Kind::Cancel, 1));
    assert_eq!((next[1].kind(), next[1].call(), next[1].remaining()), (Kind::Request, 2, 0));
    let later = next.into_iter().chain(script.sent()).filter(|frame| frame.kind() == Kind::Request);
    assert_eq!(later.map(|frame| frame.call()).collect::<Vec<_>>(), [2, 3, 4, 5, 6]);

    script.send([data(Kind::Reply, 2, 5)]);
    assert!(
        matches!(script.end.read(|| script.now, small), Received::Reply(reply) if reply.len() == 5)
    );
    large.into_iter().for_each(|key| script.end.cancel(key));
    script.assert_nothing_reserved();
}

/// CON-6
#[test]
fn a_draining_listener_finishes_what_it_has_and_takes_no_more() {
    let mut script = Script::listener(Config::default());
    script.send([unfinished(1, 10)]);
    script.end.drain();
    assert_eq!(script.sent()[0].body()[0], 1, "the last call");
    script.send([request(2, "late", None, &()), data(Kind::More, 1, 10)]);
    assert_eq!(script.requests().iter().map(|request| request.call.0).collect::<Vec<_>>(), [1]);
    script.answer(1, Kind::Reply, 0);
    assert_eq!(script.sent_kinds(), [(Kind::Reply, 1)]);
    assert_eq!(script.end.closed().unwrap().failure.code(), Code::DRAINING);
    assert_eq!(script.budget.used(), 0);
}

/// CON-7
#[test]
fn a_goodbye_says_which_calls_never_ran() {
    let mut script = Script::caller(Config::default());
    let written = [(); 2].map(|()| script.open(0, None));
    script.sent();
    let unwritten = script.open(0, None);
    script.send([goodbye(1, Code::CORRUPT)]);
    let never_ran =
        [written[0], written[1], unwritten].map(|key| match script.end.read(|| script.now, key) {
            Received::Failed(failure) => failure.never_ran(),
            other => panic!("{other:?}"),
        });
    assert_eq!((never_ran, script.budget.used()), ([false, true, true], 0));
}

/// CALL-6. The timeout is all that is sent, so no clock of the caller's has any say.
#[test]
fn a_listener_counts_the_timeout_from_the_arrival_of_the_request() {
    let mut script = Script::listener(Config::default());
    script.now += std::time::Duration::from_secs(86_400);
    let head = crate::support::script::encode(&(("slow".to_owned(), Some(2000u64)), (0u32, false)));
    script.send([Frame::new(Kind::Request, 1, head)]);
    drop(script.requests());
    script.advance(1);
    assert!(script.end.take_events().is_empty());
    script.advance(1);
    assert!(matches!(script.end.take_events()[..], [ListenerEvent::Failed(Key(1), _)]));
    assert!(script.sent_kinds().contains(&(Kind::Failure, 1)));
    script.assert_nothing_reserved();
}

/// CON-8
#[test]
fn a_peer_that_does_not_read_gets_no_new_work_and_is_closed() {
    let mut script = Script::listener(Config::default());
    script.send([offset(Kind::Ping, 0, 0)]);
    let stuck = script.end.poll_transmit(script.now).unwrap();
    script.end.handle_blocked(script.now, &stuck);
    script.advance(3);
    script.end.handle_blocked(script.now, &stuck);

    let mut calls = 0;
    while script.end.wants_input() {
        calls += 1;
        assert!(calls < 200, "the listener reads on");
        script.send([request(calls, "more", None, &())]);
        script.end.handle_blocked(script.now, &stuck);
    }
    assert!(script.requests().is_empty());
    script.advance(27);
    script.assert_closed(Code::CONNECTION_LOST, "unread");
    assert_eq!(script.budget.used(), 0);
}

#[test]
fn a_request_that_is_cancelled_before_it_is_written_never_goes_out() {
    let mut script = Script::caller(Config::default());
    let keys = [10, 20, 30].map(|length| script.open(length, None));
    script.end.cancel(keys[1]);
    assert_eq!(script.sent_kinds(), [(Kind::Request, 1), (Kind::Request, 2)]);
    script.send([data(Kind::Reply, 2, 5)]);
    assert!(matches!(script.end.read(|| script.now, keys[2]), Received::Reply(_)));
    script.end.cancel(keys[0]);
    script.assert_nothing_reserved();
}
