//! What a caller sends under credit, frame by frame.

use shardwire::frame::{Flags, Frame, Kind};
use shardwire::internals::{
    CallOptions, Caller, HandlerStart, Key, Listener, Received, SendStatus, UploadOptions,
};
use shardwire::{Bytes, Code, Config};

use crate::support::script::*;
use crate::support::{KIB, bytes};

const FIRST_CREDIT: u64 = 255 * 1024 + 256;

fn end(call: u64) -> Frame {
    Frame::new(Kind::End, call, Bytes::new())
}

fn listener() -> Script<Listener> {
    Script::listener_with(Config::default(), hello_offering(0))
}

/// A listener whose handler of call 1 has started.
fn started(head: Head) -> Script<Listener> {
    let mut script = listener();
    script.send([head.request(1, &[])]);
    assert_eq!((script.requests().len(), script.sent()), (1, vec![]));
    script.end.open_intake(script.now, Key(1), &script.budget.clone());
    assert_eq!(script.sent(), [offset(Kind::Ack, 1, FIRST_CREDIT)]);
    script
}

fn grant(script: &mut Script<Listener>, call: u64) {
    let Received::Wants(bytes) = script.end.read(|| script.now, Key(call)) else {
        panic!("it wants nothing")
    };
    script.end.grant(script.now, Key(call), script.budget.try_reserve(bytes).unwrap());
}

fn caller(options: impl FnOnce(&mut CallOptions), length: usize) -> (Script<Caller>, Key) {
    let mut script = Script::caller_with(Config::default(), hello_offering(0));
    let mut chosen = CallOptions::new("test", script.budget.clone());
    options(&mut chosen);
    let key = script.open_with(&chosen, length);
    assert_eq!(script.sent_kinds(), [(Kind::Request, 1)]);
    (script, key)
}

fn uploading() -> (Script<Caller>, Key) {
    caller(|options| options.upload = Some(UploadOptions::default()), 0)
}

/// UPL-1, UPL-2, UPL-4
#[test]
fn a_listener_reads_chunks_under_its_credit_and_then_the_end() {
    let mut script = started(Head::UPLOAD);
    script.send([data(Kind::Chunk, 1, 100), offset(Kind::Need, 1, 356 + 2_000_256)]);
    assert!(
        matches!(script.end.read(|| script.now, Key(1)), Received::Chunk(chunk) if chunk == bytes(100))
    );
    grant(&mut script, 1);
    assert_eq!(script.sent(), [offset(Kind::Ack, 1, 356 + 2_000_256)]);
    for part in (0..10).rev() {
        let kind = if part == 9 { Kind::Chunk } else { Kind::More };
        script.send([data(kind, 1, 200_000).with_remaining(part * 200_000)]);
    }
    script.send([end(1)]);
    assert!(
        matches!(script.end.read(|| script.now, Key(1)), Received::Chunk(chunk) if chunk.len() == 2_000_000)
    );
    assert!(matches!(script.end.read(|| script.now, Key(1)), Received::Reply(_)));
    script.answer(1, Kind::Reply, 5);
    assert_eq!(script.sent(), [data(Kind::Reply, 1, 5)]);
    script.assert_nothing_reserved();
}

/// UPL-2, UPL-4
#[test]
fn a_caller_asks_once_and_its_end_waits_behind_the_blocked_chunk() {
    let (mut script, key) = uploading();
    assert_eq!(script.end.handler_start(key), HandlerStart::Awaited);
    script.send([offset(Kind::Ack, 1, 0)]);
    assert_eq!(script.end.handler_start(key), HandlerStart::Confirmed);
    script.end.send(script.now, key, Kind::Chunk, bytes(100).into(), None);
    script.end.end_stream(key);
    assert_eq!(script.sent(), [offset(Kind::Need, 1, 356)]);
    script.send([offset(Kind::Ack, 1, 356)]);
    assert_eq!(script.sent(), [data(Kind::Chunk, 1, 100), end(1)]);
    script.send([offset(Kind::Ack, 1, 9999), data(Kind::Reply, 1, 0)]);
    assert!(matches!(script.end.read(|| script.now, key), Received::Reply(_)));
    script.assert_nothing_reserved();
}

/// UPL-2, UPL-4, UPL-6, CRED-1
#[test]
fn a_caller_that_breaks_a_rule_of_its_stream_is_closed() {
    let unfinished = data(Kind::Chunk, 1, 10).with_remaining(10);
    for (frames, words) in [
        (vec![data(Kind::Chunk, 1, 255 * KIB + 1)], "credit does not cover"),
        (vec![end(1), data(Kind::Chunk, 1, 1)], "takes no chunks"),
        (vec![end(1), end(1)], "takes no chunks"),
        (vec![unfinished, end(1)], "announced"),
        (vec![offset(Kind::Need, 1, 1 << 20), end(1)], "announced"),
        (vec![Head::UPLOAD.request(2, &[]), data(Kind::Chunk, 2, 0)], "takes no chunks"),
        (vec![Head::UPLOAD.request(2, &[]), offset(Kind::Need, 2, 300)], "takes no chunks"),
        (vec![Head::default().request(2, &[]), end(2)], "takes no chunks"),
        (vec![end(2)], "never opened"),
    ] {
        let mut script = started(Head::UPLOAD);
        script.send(frames);
        script.assert_closed(Code::PROTOCOL, words);
    }
    for (frame, words) in [
        (data(Kind::Chunk, 1, 1), "another message"),
        (offset(Kind::Need, 1, 2 << 20), "NEED before"),
        (end(1), "announced"),
    ] {
        let mut script = started(Head::UPLOAD);
        script.send([offset(Kind::Need, 1, 1 << 20)]);
        grant(&mut script, 1);
        script.send([frame]);
        script.assert_closed(Code::PROTOCOL, words);
    }
}

/// UPL-2, FRM-8
#[test]
fn the_frames_of_uploads_close_the_connection_in_a_plain_call_or_at_version_3() {
    for frame in [offset(Kind::Ack, 1, 5), end(1)] {
        let (mut script, _) = caller(|_| {}, 0);
        script.send([frame]);
        script.assert_closed(Code::PROTOCOL, "sends no chunks");
    }
    let urgent = request(2, "test", None, &()).with_flags(Flags::URGENT);
    for frame in [data(Kind::Chunk, 1, 1), offset(Kind::Need, 1, 5), end(1), urgent] {
        let mut script = Script::listener(Config::default());
        script.send([request(1, "test", Some(0), &()), frame]);
        script.assert_closed(Code::PROTOCOL, "may not send");
    }
}

/// UPL-3, WAIT-1
#[test]
fn a_head_that_lies_about_its_body_fails_that_call_alone() {
    let first_chunk = |bytes| Head { upload: Some((Some(bytes), false)), ..Head::default() };
    let mut script = listener();
    script.send([
        first_chunk(4).request(1, b"abc"),
        Head { waiting_bytes: Some(3), ..first_chunk(4) }.request(2, b""),
        Head { waiting_bytes: Some(3), ..Head::default() }.request(3, b"a"),
        Head { waiting_bytes: Some(u32::MAX), ..Head::default() }.request(4, b""),
    ]);
    let refusals = script.sent();
    let codes = refusals.iter().map(|frame| (frame.flags(), u32::from(frame.body()[0])));
    let expected = [Code::BAD_MESSAGE, Code::BAD_MESSAGE, Code::BAD_MESSAGE, Code::TOO_LARGE];
    assert!(codes.eq(expected.map(|code| (Flags::NEVER_RAN, code.get()))), "{refusals:?}");
    script.assert_nothing_reserved();
}

/// UPL-5, FRM-6
#[test]
fn a_reply_that_waits_for_credit_stops_the_caller_in_the_middle_of_a_chunk() {
    let mut script = started(Head { credit: Some(0), ..Head::UPLOAD });
    script.send([data(Kind::Chunk, 1, 10).with_remaining(20)]);
    script.answer(1, Kind::Reply, 5);
    assert_eq!(script.sent(), [end(1), offset(Kind::Need, 1, 261)]);
    assert!(script.budget.used() < 4 * KIB, "the credit and the chunk are given back");
    script.send([
        data(Kind::More, 1, 20),
        data(Kind::Chunk, 1, 1),
        end(1),
        offset(Kind::Ack, 1, 261),
    ]);
    assert_eq!(script.sent(), [data(Kind::Reply, 1, 5)]);
    script.assert_nothing_reserved();

    let (mut script, key) = uploading();
    script.send([offset(Kind::Ack, 1, 1 << 20)]);
    script.end.send(script.now, key, Kind::Chunk, bytes(900 * KIB).into(), None);
    script.next_batch().unwrap();
    script.send([end(1), offset(Kind::Ack, 1, 2 << 20)]);
    assert_eq!((script.end.send_status(key), script.sent()), (SendStatus::Closed, vec![]));
    script.send([data(Kind::Reply, 1, 5)]);
    assert!(matches!(script.end.read(|| script.now, key), Received::Reply(_)));
    script.assert_nothing_reserved();
}

/// WAIT-1, WAIT-3
#[test]
fn a_waiting_body_goes_once_an_ack_covers_it_and_until_then_never_ran() {
    for (credit, never_ran) in [(5257, true), (5258, false)] {
        let (mut script, key) = caller(|options| options.waits_for_room = true, 5000);
        script.send([offset(Kind::Ack, 1, credit)]);
        let body = if never_ran { vec![] } else { vec![(Kind::Chunk, 1), (Kind::More, 1)] };
        assert_eq!(script.sent_kinds(), body);
        script.send([goodbye(1, Code::CONNECTION_LOST)]);
        let Received::Failed(failure) = script.end.read(|| script.now, key) else { panic!() };
        assert_eq!(failure.never_ran(), never_ran);
    }
}

/// UPL-6
#[test]
fn room_for_a_body_that_does_not_come_is_taken_back_unless_the_link_is_busy() {
    let config = Config::default().ping_interval(std::time::Duration::from_secs(9999));
    let mut script = Script::listener_with(config, hello_offering(0));
    script.send([Head { waiting_bytes: Some(900_000), ..Head::default() }.request(1, &[])]);
    script.requests();
    grant(&mut script, 1);
    assert_eq!(script.sent(), [offset(Kind::Ack, 1, 900_256)]);
    for call in 2..5 {
        script.send([Head::default().request(call, &bytes(100 * KIB))]);
        script.advance(30);
        assert_eq!(script.sent(), []);
    }
    script.advance(30);
    assert_eq!(script.sent_kinds(), [(Kind::Failure, 1)]);
    assert!(script.budget.used() < 400 * KIB, "{}", script.budget.used());
}

/// CON-8
#[test]
fn a_listener_that_pauses_its_reading_to_answer_is_not_held_to_have_stopped() {
    let (mut script, _) = uploading();
    script.open(0, None);
    let batch = script.end.poll_transmit(script.now).unwrap();
    script.end.handle_blocked(script.now, &batch);
    script.advance(2);
    script.send([data(Kind::Reply, 1, 0)]);
    script.advance(2);
    assert_eq!(script.end.peer_reading(), Default::default());
    script.advance(2);
    assert_ne!(script.end.peer_reading(), Default::default());
}
